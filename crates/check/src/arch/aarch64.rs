//! aarch64. Pages have 4, 16 or 64 KiB, as the kernel was built.
//!
//! Which instructions glibc may use follows from the auxiliary vector and from the size of the block
//! that `dc zva` clears. It also reads the core's model, but only to choose among routines that all
//! work. That is left out, or a machine with two kinds of core would miss on one of them.

use core::arch::asm;

use forelink_format::name::THREAD_MARKER;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    __NR_clone, __NR_exit, __NR_faccessat, __NR_mprotect, __NR_readlinkat, AT_FDCWD, stat,
};

pub const ELF_MACHINE: u16 = 183;
/// Where the loader may be.
pub const INTERPRETERS: [&core::ffi::CStr; 1] = [c"/lib/ld-linux-aarch64.so.1"];

/// Stands among a snapshot's system calls for the instruction that sets the thread pointer.
pub const SET_THREAD_POINTER: u32 = u32::MAX;

pub const LARGEST_PAGE: u64 = 64 << 10;

/// In the runtime, which has nowhere to keep the answer, this costs a system call or two.
pub fn page_size() -> u64 {
    #[cfg(not(feature = "image"))]
    {
        use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
        static KNOWN: AtomicU64 = AtomicU64::new(0);
        if KNOWN.load(Relaxed) == 0 {
            KNOWN.store(ask_page_size(), Relaxed);
        }
        KNOWN.load(Relaxed)
    }
    #[cfg(feature = "image")]
    ask_page_size()
}

/// `mprotect`, a call of ld.so's own, checks the alignment even of an empty range.
fn ask_page_size() -> u64 {
    // SAFETY: the range is empty.
    let protect = |address| unsafe { syscall(__NR_mprotect, [address, 0, 0, 0, 0, 0]) };
    [4 << 10, 16 << 10]
        .into_iter()
        .find(|&it| protect(it) != -i64::from(EINVAL))
        .unwrap_or(LARGEST_PAGE)
}

/// Returns the kernel's result: a value, or a negated error number.
///
/// # Safety
/// The call must not break what Rust assumes about the memory that it names.
#[inline(always)]
pub unsafe fn syscall(number: u32, [a, b, c, d, e, f]: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller vouches for the call.
    unsafe {
        asm!(
            "svc 0",
            in("x8") u64::from(number),
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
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
            "svc 0",
            "cbnz x0, 2f",
            "mov x0, x6",
            "blr x7",
            "mov x8, {exit}",
            "mov x0, 0",
            "svc 0",
            "udf 0",
            "2:",
            exit = const __NR_exit,
            in("x8") u64::from(__NR_clone),
            inlateout("x0") u64::from(flags) => result,
            in("x1") stack, in("x2") id, in("x4") id, in("x5") THREAD_MARKER,
            in("x6") argument, in("x7") function,
        );
    }
    result
}

/// The call by which ld.so tests a path.
pub(crate) fn access_call(path: u64, mode: u64) -> (u32, [u64; 3]) {
    (__NR_faccessat, [AT_FDCWD as u64, path, mode])
}

/// The call by which ld.so reads a link.
pub(crate) fn read_link_call(path: u64, buffer: u64, size: u64) -> (u32, [u64; 6]) {
    (__NR_readlinkat, [AT_FDCWD as u64, path, buffer, size, 0, 0])
}

pub(crate) fn stat_times(status: &stat) -> [[i64; 2]; 2] {
    [[status.st_mtime, status.st_mtime_nsec as i64], [status.st_ctime, status.st_ctime_nsec as i64]]
}

pub fn get_processor_digest() -> u64 {
    let zeroed_block;
    // SAFETY: any process may read this register.
    unsafe { asm!("mrs {}, dczid_el0", out(reg) zeroed_block, options(nomem, nostack)) };
    zeroed_block
}

/// How many bytes [`decode_loader_entry`] reads.
pub const ENTRY_CODE: usize = 20;

/// From the code at ld.so's entry point: the distances to `_dl_start`, which does all the loading
/// when given the stack, and to where it returns.
pub fn decode_loader_entry(code: &[u8; ENTRY_CODE]) -> Option<(i64, u64)> {
    /// `nop`, `bti c`, and the clearing of the frame pointer and the link register.
    const PREAMBLE: [u32; 4] = [0xd503_201f, 0xd503_245f, 0xd280_001d, 0xd280_001e];
    const PASS_STACK: u32 = 0x9100_03e0;
    const CALL: u32 = 0b10_0101;
    let words = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let mut rest = (0..).step_by(4).zip(words).skip_while(|(_, word)| PREAMBLE.contains(word));
    let ((_, first), (at, call)) = (rest.next()?, rest.next()?);
    let distance = i64::from((call << 6) as i32 >> 4);
    (first == PASS_STACK && call >> 26 == CALL).then_some((at + distance, at as u64 + 4))
}
