//! aarch64. The kernel enters with the argument count at a 16-byte aligned stack pointer.
//!
//! The runtime's code is guarded by BTI wherever the processor has it, so the build gives each
//! function a landing pad. It signs no return address, and it leaves ld.so's frames only where ld.so
//! starts afresh, so pointer authentication asks nothing of it. It never writes code.

use core::arch::asm;

use forelink_check::arch::{SET_THREAD_POINTER, syscall};
use forelink_format::snapshot::ResolverArguments;

pub const BREAKPOINT: &[u8] = &0xd420_0000_u32.to_le_bytes();
pub const R_RELATIVE: u32 = 1027;
pub const R_IRELATIVE: u32 = 1032;
pub const RSEQ_SIGNATURE: u64 = 0xd428_bc00;
pub const RSEQ_UNREGISTER: u64 = 1;

/// Defines the image's two entry points, and the functions that the compiler expects of libc.
#[cfg(feature = "image")]
macro_rules! define_entry_points {
    ($from_kernel:path, $as_auditor:path) => {
        core::arch::global_asm!(
            ".macro function name",
            ".section .text.\\name, \"ax\"",
            ".balign 4",
            ".globl \\name",
            ".hidden \\name",
            ".type \\name, @function",
            "\\name:",
            ".endm",
            "function forelink_start",
            "mov x0, sp",
            "bl {from_kernel}",
            "function forelink_init",
            "b {as_auditor}",
            // The compiler expects these of libc.
            "function memcpy",
            "mov x3, x0",
            "2: subs x2, x2, 32",
            "b.lo 3f",
            "ldp q0, q1, [x1], 32",
            "stp q0, q1, [x3], 32",
            "b 2b",
            "3: adds x2, x2, 32",
            "4: cbz x2, 5f",
            "sub x2, x2, 1",
            "ldrb w4, [x1, x2]",
            "strb w4, [x3, x2]",
            "b 4b",
            "5: ret",
            "function memmove",
            "mov x3, 0",
            "cmp x0, x1",
            "b.hi 3f",
            "2: cmp x3, x2",
            "b.eq 4f",
            "ldrb w4, [x1, x3]",
            "strb w4, [x0, x3]",
            "add x3, x3, 1",
            "b 2b",
            "3: cbz x2, 4f",
            "sub x2, x2, 1",
            "ldrb w4, [x1, x2]",
            "strb w4, [x0, x2]",
            "b 3b",
            "4: ret",
            "function memset",
            "mov x3, x0",
            "dup v0.16b, w1",
            "2: subs x2, x2, 32",
            "b.lo 3f",
            "stp q0, q0, [x3], 32",
            "b 2b",
            "3: adds x2, x2, 32",
            "4: cbz x2, 5f",
            "sub x2, x2, 1",
            "strb w1, [x3, x2]",
            "b 4b",
            "5: ret",
            "function strlen",
            "add x2, x0, 1",
            "2: ldrb w1, [x0], 1",
            "cbnz w1, 2b",
            "sub x0, x0, x2",
            "ret",
            "function bcmp",
            "mov w3, 0",
            "2: cbz x2, 3f",
            "sub x2, x2, 1",
            "ldrb w3, [x0, x2]",
            "ldrb w4, [x1, x2]",
            "subs w3, w3, w4",
            "b.eq 2b",
            "3: mov w0, w3",
            "ret",
            // libgcc's would ask a writable flag whether the processor has a single instruction for it.
            "function __aarch64_ldadd8_relax",
            "mov x16, x0",
            "2: ldxr x0, [x1]",
            "add x17, x0, x16",
            "stxr w15, x17, [x1]",
            "cbnz w15, 2b",
            "ret",
            // GNU_PROPERTY_AARCH64_FEATURE_1_AND with BTI and GCS, for ld.so to guard it as an auditor.
            ".section .note.gnu.property, \"a\", @note",
            ".balign 8",
            ".long 4, 16, 5",
            ".asciz \"GNU\"",
            ".long 0xc0000000, 4, 5, 0",
            from_kernel = sym $from_kernel,
            as_auditor = sym $as_auditor,
        );
    };
}
#[cfg(feature = "image")]
pub(crate) use define_entry_points;

/// Whether ld.so goes on if the program's pages cannot get this protection. systemd's
/// `MemoryDenyWriteExecute` filter refuses the call that turns BTI on.
pub fn may_be_refused(protection: u32) -> bool {
    const PROT_BTI: u32 = 0x10;
    protection & PROT_BTI != 0
}

/// Goes on at `target` on the process's first stack, as if a function had returned `result`.
///
/// # Safety
/// `target` must expect that.
pub unsafe fn jump(target: u64, stack: u64, result: u64) -> ! {
    // SAFETY: the caller vouches for the target. Unlike a branch, a return needs no landing pad, and
    // ld.so turns the shadow stack on only later.
    unsafe {
        asm!(
            "mov sp, x1",
            "mov x29, 0",
            "mov x30, x2",
            "ret",
            in("x2") target, in("x1") stack, in("x0") result,
            options(noreturn),
        )
    }
}

/// # Safety
/// `function` must be an ifunc resolver in a relocated object.
pub unsafe fn resolve(function: u64, arguments: &ResolverArguments) -> u64 {
    type Resolver = extern "C" fn(u64, *const u64) -> u64;
    let [capabilities, structure @ ..] = *arguments;
    // SAFETY: these are what ld.so passed, on a machine with the same auxiliary vector.
    unsafe { core::mem::transmute::<u64, Resolver>(function)(capabilities, structure.as_ptr()) }
}

/// Repeats one of a snapshot's calls.
///
/// # Safety
/// As for [`syscall`], and nothing may be using thread-local storage.
pub unsafe fn repeat_call(number: u32, arguments: [u64; 6]) -> i64 {
    // SAFETY: the caller vouches for both.
    unsafe {
        if number != SET_THREAD_POINTER {
            return syscall(number, arguments);
        }
        asm!("msr tpidr_el0, {}", in(reg) arguments[0], options(nostack));
    }
    0
}

/// # Safety
/// ld.so must have set up TLS.
pub unsafe fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack)) };
    pointer
}

pub fn trap() -> ! {
    // SAFETY: it only raises SIGILL.
    unsafe { asm!("udf 0", options(noreturn)) }
}

/// More than a read from memory takes, and less than one from any disk.
pub const STORAGE_TICKS: u64 = 25_000;

/// About nanoseconds. The counter's rate differs a thousandfold between machines.
pub fn ticks() -> u64 {
    let (count, rate): (u64, u64);
    // SAFETY: it only reads the counter that the vDSO reads.
    unsafe {
        asm!("isb", "mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) count, out(reg) rate, options(nostack));
    }
    count.wrapping_mul((1_000_000_000 / rate.max(1)).max(1))
}

/// A page that the runtime has no use for. Writable memory that is mapped over it is the one place
/// which a function that ld.so calls without arguments can find.
pub fn spare_page() -> u64 {
    let page;
    // SAFETY: it only computes an address, which image.ld defines.
    unsafe { asm!("adrp {}, forelink_spare", out(reg) page, options(pure, nomem, nostack)) };
    page
}

/// The word of an object's GOT that ld.so sets just before it relocates the object lazily.
///
/// # Safety
/// `table` must be the address in the object's `DT_PLTGOT`.
pub unsafe fn lazy_marker(table: u64) -> u64 {
    // SAFETY: the table starts with three reserved words.
    unsafe { (table as *const u64).add(1).read_unaligned() }
}
