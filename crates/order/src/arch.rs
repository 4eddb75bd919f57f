//! What differs by processor, beside the breakpoint that `forelink_trace` provides.

use object::Architecture;

/// The only code that this machine's breakpoint fits into. An emulator may map other code.
#[cfg(target_arch = "x86_64")]
pub const HOST: Architecture = Architecture::X86_64;
#[cfg(target_arch = "aarch64")]
pub const HOST: Architecture = Architecture::Aarch64;

/// The functions of the C start-up files that have a size. `call_weak_fn` is aarch64's.
pub const START_FUNCTIONS: [&str; 2] = ["_start", "call_weak_fn"];
