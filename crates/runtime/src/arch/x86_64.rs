//! x86-64. The kernel enters with the argument count at a 16-byte aligned stack pointer.

use core::arch::asm;

/// Repeats one of a snapshot's calls.
pub use forelink_check::arch::syscall as repeat_call;
use forelink_format::snapshot::ResolverArguments;

pub const BREAKPOINT: &[u8] = &[0xcc];
pub const R_RELATIVE: u32 = 8;
pub const R_IRELATIVE: u32 = 37;
pub const RSEQ_SIGNATURE: u64 = 0x5305_3053;
pub const RSEQ_UNREGISTER: u64 = 1;

/// Defines the image's two entry points, and the functions that the compiler expects of libc.
#[cfg(feature = "image")]
macro_rules! define_entry_points {
    ($from_kernel:path, $as_auditor:path) => {
        core::arch::global_asm!(
            ".macro function name",
            ".section .text.\\name, \"ax\"",
            ".globl \\name",
            ".hidden \\name",
            ".type \\name, @function",
            "\\name:",
            ".endm",
            "function forelink_start",
            "mov rdi, rsp",
            "call {from_kernel}",
            "function forelink_init",
            "jmp {as_auditor}",
            // The compiler expects these of libc.
            "function memcpy",
            "mov rax, rdi",
            "mov rcx, rdx",
            "rep movsb",
            "ret",
            "function memmove",
            "mov rax, rdi",
            "sub rax, rsi",
            "cmp rax, rdx",
            "jae memcpy",
            "2: mov al, [rsi + rdx - 1]",
            "mov [rdi + rdx - 1], al",
            "sub rdx, 1",
            "jnz 2b",
            "mov rax, rdi",
            "ret",
            "function memset",
            "mov r8, rdi",
            "mov eax, esi",
            "mov rcx, rdx",
            "rep stosb",
            "mov rax, r8",
            "ret",
            "function strlen",
            "mov rax, -1",
            "2: inc rax",
            "cmp byte ptr [rdi + rax], 0",
            "jne 2b",
            "ret",
            "function bcmp",
            "xor eax, eax",
            "2: sub rdx, 1",
            "jc 3f",
            "mov al, [rdi + rdx]",
            "xor al, [rsi + rdx]",
            "jz 2b",
            "3: ret",
            from_kernel = sym $from_kernel,
            as_auditor = sym $as_auditor,
        );
    };
}
#[cfg(feature = "image")]
pub(crate) use define_entry_points;

/// Whether ld.so goes on if the program's pages cannot get this protection.
pub fn may_be_refused(_protection: u32) -> bool {
    false
}

/// Goes on at `target` on the process's first stack, as if a function had returned `result`.
///
/// # Safety
/// `target` must expect that.
pub unsafe fn jump(target: u64, stack: u64, result: u64) -> ! {
    // SAFETY: the caller vouches for the target. The registers that it may keep are as the kernel
    // leaves them.
    unsafe {
        asm!(
            "mov rsp, rsi",
            "xor ebx, ebx",
            "xor ebp, ebp",
            "xor edx, edx",
            "xor r12d, r12d",
            "xor r13d, r13d",
            "xor r14d, r14d",
            "xor r15d, r15d",
            "jmp rcx",
            in("rcx") target, in("rsi") stack, in("rax") result,
            options(noreturn),
        )
    }
}

/// # Safety
/// `function` must be an ifunc resolver in a relocated object.
pub unsafe fn resolve(function: u64, _: &ResolverArguments) -> u64 {
    // SAFETY: resolvers take no arguments here.
    unsafe { core::mem::transmute::<u64, extern "C" fn() -> u64>(function)() }
}

/// # Safety
/// ld.so must have set up TLS.
pub unsafe fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the control block starts with its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly)) };
    pointer
}

pub fn trap() -> ! {
    // SAFETY: it only raises SIGILL.
    unsafe { asm!("ud2", options(noreturn)) }
}

/// 12 to 25 µs: more than a read from memory takes, and less than one from any disk.
pub const STORAGE_TICKS: u64 = 50_000;

pub fn ticks() -> u64 {
    // SAFETY: it only reads a counter, which ld.so reads as well.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// A page that the runtime has no use for. Writable memory that is mapped over it is the one place
/// which a function that ld.so calls without arguments can find.
pub fn spare_page() -> u64 {
    let page;
    // SAFETY: it only computes an address, which image.ld defines.
    unsafe { asm!("lea {}, [rip + forelink_spare]", out(reg) page, options(pure, nomem, nostack)) };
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
