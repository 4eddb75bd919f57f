//! x86-64. glibc chooses its string and maths routines, and sizes its register save area, from
//! CPUID and XCR0. In a virtual machine each CPUID leaves the guest, so only the leaves that tell
//! one processor from another are read.

use core::arch::asm;
use core::arch::x86_64::__cpuid_count;

use forelink_format::digest;
use forelink_format::name::THREAD_MARKER;
use linux_raw_sys::general::{__NR_access, __NR_clone, __NR_exit, __NR_readlink, stat};
use zerocopy::IntoBytes;

pub const ELF_MACHINE: u16 = 62;
/// Where the loader may be: at the ABI's path, or where Yocto puts it.
pub const INTERPRETERS: [&core::ffi::CStr; 2] =
    [c"/lib64/ld-linux-x86-64.so.2", c"/lib/ld-linux-x86-64.so.2"];

const INTEL_CACHES: u32 = 4;
const AMD_CACHES: u32 = 0x8000_0006;

pub const LARGEST_PAGE: u64 = 4096;

pub fn page_size() -> u64 {
    LARGEST_PAGE
}

/// Returns the kernel's result: a value, or a negated error number.
///
/// # Safety
/// The call must not break what Rust assumes about the memory that it names.
#[inline(always)]
pub unsafe fn syscall(number: u32, [a, b, c, d, e, f]: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller vouches for the call; the instruction itself clobbers rcx and r11.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") u64::from(number) => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// Starts a thread that calls `function` and ends. `id` is where the kernel keeps the thread's id,
/// as `flags` ask. Returns that id, or a negated error number.
///
/// # Safety
/// `flags` must share the memory, and `stack` must be the aligned end of memory for the thread alone.
pub(crate) unsafe fn spawn(
    flags: u32,
    stack: u64,
    id: *mut u32,
    function: extern "C" fn(u64),
    argument: u64,
) -> i64 {
    let result;
    // SAFETY: the new thread starts with a copy of the registers, and never leaves this block.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r8",
            "mov eax, {exit}",
            "xor edi, edi",
            "syscall",
            "ud2",
            "2:",
            exit = const __NR_exit,
            inlateout("rax") u64::from(__NR_clone) => result,
            in("rdi") u64::from(flags), in("rsi") stack, in("rdx") id, in("r10") id,
            in("r8") function, in("r9") THREAD_MARKER, in("r12") argument,
            out("rcx") _, out("r11") _,
        );
    }
    result
}

/// The call by which ld.so tests a path.
pub(crate) fn access_call(path: u64, mode: u64) -> (u32, [u64; 3]) {
    (__NR_access, [path, mode, 0])
}

/// The call by which ld.so reads a link.
pub(crate) fn read_link_call(path: u64, buffer: u64, size: u64) -> (u32, [u64; 6]) {
    (__NR_readlink, [path, buffer, size, 0, 0, 0])
}

pub(crate) fn stat_times(status: &stat) -> [[i64; 2]; 2] {
    [
        [status.st_mtime as i64, status.st_mtime_nsec as i64],
        [status.st_ctime as i64, status.st_ctime_nsec as i64],
    ]
}

/// Returns EAX, EBX, ECX and EDX.
pub fn read_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let result = __cpuid_count(leaf, subleaf);
    [result.eax, result.ebx, result.ecx, result.edx]
}

/// `model` is this processor's CPUID leaf 1. Returns zero if that reports no `xgetbv`.
pub fn read_xcr0(model: [u32; 4]) -> u64 {
    const HAS_XGETBV: u32 = 1 << 27;
    let (mut low, mut high) = (0u32, 0u32);
    if model[2] & HAS_XGETBV != 0 {
        // SAFETY: the processor has said that it has this instruction.
        unsafe {
            asm!("xgetbv", in("ecx") 0, out("eax") low, out("edx") high, options(nomem, nostack));
        }
    }
    u64::from(high) << 32 | u64::from(low)
}

pub fn get_processor_digest() -> u64 {
    digest_cpuid(read_cpuid, read_xcr0)
}

/// The parameters stand for [`read_cpuid`] and [`read_xcr0`] on some processor.
pub fn digest_cpuid(
    mut read_leaf: impl FnMut(u32, u32) -> [u32; 4],
    read_xcr0: impl FnOnce([u32; 4]) -> u64,
) -> u64 {
    const APIC_ID: u32 = 0xff00_0000;
    let mut model = read_leaf(1, 0);
    model[1] &= !APIC_ID;
    let features = [read_leaf(7, 0), read_leaf(7, 1), read_leaf(0x8000_0001, 0)];
    // AMD repeats the FPU bit in the extended leaf and Intel does not, which saves reading the vendor.
    let cache_info_leaf = if features[2][3] & 1 == 0 { INTEL_CACHES } else { AMD_CACHES };
    let caches = read_leaf(cache_info_leaf, 3);
    digest([model, caches].as_bytes(), digest(features.as_bytes(), read_xcr0(model)))
}

/// How many bytes [`decode_loader_entry`] reads.
pub const ENTRY_CODE: usize = 12;

/// From the code at ld.so's entry point: the distances to `_dl_start`, which does all the loading
/// when given the stack, and to where it returns.
pub fn decode_loader_entry(code: &[u8; ENTRY_CODE]) -> Option<(i64, u64)> {
    const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const PASS_STACK_AND_CALL: &[u8] = &[0x48, 0x89, 0xe7, 0xe8];
    let code = code.strip_prefix(END_BRANCH).unwrap_or(code).strip_prefix(PASS_STACK_AND_CALL)?;
    let (distance, rest) = code.split_first_chunk()?;
    let resume = (ENTRY_CODE - rest.len()) as u64;
    Some((resume as i64 + i64::from(i32::from_le_bytes(*distance)), resume))
}
