//! x86-64. It keeps the older system calls that take a path alone, and the return address on the
//! stack.

mod processor;

use anyhow::Result;
use forelink_format::elf::{Relocation, Symbol};
use forelink_format::snapshot::ResolverArguments;
use forelink_trace::Tracee;
use forelink_trace::arch::Registers;

use crate::syscall::{RawCall, Syscall};
pub use processor::*;

pub const R_COPY: u32 = 5;
pub const R_JUMP_SLOT: u32 = 7;
pub const R_IRELATIVE: u32 = 37;

/// The size of the addresses that the kernel hands out.
pub fn address_space() -> u64 {
    1 << 47
}

/// The calls that only this processor has.
pub fn classify(number: i64, arguments: [u64; 6]) -> Syscall {
    const ARCH_SET_FS: u64 = 0x1002;
    const ARCH_CET_STATUS: u64 = 0x3001;
    match (number, arguments[0]) {
        (libc::SYS_access, path) => Syscall::Access { path },
        (libc::SYS_stat, path) => Syscall::Stat { path, status: arguments[1] },
        (libc::SYS_readlink, path) => Syscall::ReadLink { path, answer: arguments[1] },
        (libc::SYS_arch_prctl, ARCH_SET_FS) => Syscall::Replayed { arguments: 2 },
        // No released kernel has this, and glibc before 2.39 asks for it.
        (libc::SYS_arch_prctl, ARCH_CET_STATUS) => Syscall::Unsupported,
        _ => Syscall::Unknown,
    }
}

/// What stands for setting the thread pointer, where no system call does. Here one does.
pub fn unseen_call(_thread_pointer: u64) -> Option<RawCall> {
    None
}

/// Makes reading the time stamp counter fault. It only makes a system call.
pub fn trap_clock() -> std::io::Result<()> {
    // SAFETY: this call takes no pointer.
    let result = unsafe { libc::prctl(libc::PR_SET_TSC, libc::PR_TSC_SIGSEGV as libc::c_ulong) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// If the thread faulted on reading the clock, answers zero. ld.so keeps timings in its data.
pub fn skip_clock_read(tracee: &Tracee, registers: &mut Registers) -> Result<bool> {
    let mut code = [0; 3];
    tracee.read(registers.pc(), &mut code)?;
    let length = match code {
        [0x0f, 0x31, _] => 2,
        [0x0f, 0x01, 0xf9] => 3,
        _ => return Ok(false),
    };
    (registers.0.rax, registers.0.rdx) = (0, 0);
    registers.0.rip += length;
    Ok(true)
}

/// Resolvers take no arguments here.
pub fn resolver_arguments(_: &Tracee, _: &Registers) -> Result<ResolverArguments> {
    Ok(ResolverArguments::default())
}

/// At a function's first instruction: returns `value` from it.
pub fn return_from_call(tracee: &Tracee, registers: &mut Registers, value: u64) -> Result<()> {
    registers.set_pc(tracee.read_word(registers.sp())?);
    registers.0.rsp += 8;
    registers.set_result(value);
    Ok(())
}

/// Readies a call of `function` that returns to `back`, well below the present stack.
pub fn begin_call(
    tracee: &Tracee,
    registers: &mut Registers,
    function: u64,
    arguments: [u64; 2],
    back: u64,
) -> Result<()> {
    [registers.0.rdi, registers.0.rsi] = arguments;
    registers.0.rsp = (registers.sp() - 256) / 16 * 16 - 8;
    registers.set_pc(function);
    tracee.write(registers.sp(), &back.to_ne_bytes())
}

/// At a function's first instruction.
pub fn call_arguments(registers: &Registers) -> [u64; 3] {
    [registers.0.rdi, registers.0.rsi, registers.0.rdx]
}

/// What a relocation adds to its symbol's address, if that sum is the word that it stores.
pub fn address_addend(relocation: &Relocation, _: &Symbol) -> Option<i64> {
    const R_64: u32 = 1;
    const R_GLOB_DAT: u32 = 6;
    match relocation.kind {
        R_64 => Some(relocation.addend),
        R_GLOB_DAT | R_JUMP_SLOT => Some(0),
        _ => None,
    }
}

pub fn set_stack_pointer(registers: &mut Registers, address: u64) {
    registers.0.rsp = address;
}

/// The addresses that static TLS of up to `size` bytes takes: here it ends at the thread pointer.
pub fn static_tls(thread_pointer: u64, size: u64) -> std::ops::Range<u64> {
    thread_pointer.saturating_sub(size)..thread_pointer
}
