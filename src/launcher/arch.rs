//! forelink's entry point: it offers the first stack to [`launch_if_prepared`], then starts libc as the
//! kernel would have.

use std::arch::naked_asm;

use forelink_install::launch_if_prepared;

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn forelink_entry() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rdi, rsp", "call {}", "xor edx, edx", "jmp _start", sym launch_if_prepared);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x0, sp", "bl {}", "mov x0, 0", "b _start", sym launch_if_prepared);
}
