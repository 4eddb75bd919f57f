//! Messages on standard error.

use forelink_check::system;
use forelink_format::{Miss, Reason};
use linux_raw_sys::general::{__NR_exit_group, __NR_write};

use crate::arch;
use crate::stack::Stack;

pub fn print(first: &[u8], second: &[u8]) {
    for text in [first, second] {
        // SAFETY: the kernel only reads the text.
        let _ = unsafe { system::call(__NR_write, [2, text.as_ptr() as u64, text.len() as u64]) };
    }
}

pub fn exit_with_message(message: &[u8], status: u8) -> ! {
    print(message, b"");
    // SAFETY: the process ends here.
    let _ = unsafe { system::call(__NR_exit_group, [status.into()]) };
    arch::trap()
}

/// Ends a start that was required to hit.
pub fn exit_with_miss(stack: &Stack, miss: Miss) -> ! {
    print(b"forelink: ", stack.executed_path().to_bytes());
    let [reason, separator, detail, detail_suffix] = miss.message();
    print(b" is not accelerated: ", reason);
    print(separator, detail);
    print(detail_suffix, b"");
    if miss.reason == Reason::NotPreparedForVariables {
        stack.get_loader_variables().skip(1).for_each(|variable| print(b", ", variable));
    }
    exit_with_message(b"; `forelink explain` tells more\n", Miss::STATUS)
}
