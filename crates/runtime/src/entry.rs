//! The symbols that the runtime's image exports, apart from the assembly in `arch`.

use crate::{arch, auditor, copy};

arch::define_entry_points!(copy::enter_from_kernel, auditor::enter_as_auditor);

/// Version zero makes ld.so unload an auditor silently. It calls this only if the constructor
/// could not take over.
#[unsafe(no_mangle)]
extern "C" fn la_version(_: u32) -> u32 {
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::trap()
}
