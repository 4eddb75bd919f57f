//! aarch64. The return address is in a register, unsigned until a function's first instruction has
//! run. The thread pointer is set without a system call, and ld.so reads no clock.

mod processor;

use std::sync::LazyLock;

use anyhow::Result;
use forelink_check::arch::SET_THREAD_POINTER;
use forelink_format::elf::{Relocation, Symbol};
use forelink_format::snapshot::ResolverArguments;
use forelink_trace::Tracee;
use forelink_trace::arch::Registers;
use zerocopy::IntoBytes;

use crate::decline;
use crate::syscall::{RawCall, Syscall};
pub use processor::*;

pub const R_COPY: u32 = 1024;
pub const R_JUMP_SLOT: u32 = 1026;
pub const R_IRELATIVE: u32 = 1032;

const LINK_REGISTER: usize = 30;

/// The size of the addresses that the kernel hands out: 39 to 48 bits, as it was built.
pub fn address_space() -> u64 {
    static SIZE: LazyLock<u64> = LazyLock::new(|| {
        // SAFETY: this call takes no pointer.
        let on_first_stack = unsafe { libc::getauxval(libc::AT_RANDOM) };
        on_first_stack.next_power_of_two()
    });
    *SIZE
}

/// The calls that only this processor has.
pub fn classify(number: i64, arguments: [u64; 6]) -> Syscall {
    match (number, arguments[0] as i32) {
        // The `glibc.mem.tagging` tunable turns MTE on. Only libc's own heap gets tags, and later.
        (libc::SYS_prctl, libc::PR_SET_TAGGED_ADDR_CTRL) => Syscall::Replayed { arguments: 4 },
        _ => Syscall::Unknown,
    }
}

/// What stands for setting the thread pointer, where no system call does.
pub fn unseen_call(thread_pointer: u64) -> Option<RawCall> {
    Some(RawCall { number: SET_THREAD_POINTER.into(), arguments: vec![thread_pointer], result: 0 })
}

pub fn trap_clock() -> std::io::Result<()> {
    Ok(())
}

pub fn skip_clock_read(_: &Tracee, _: &mut Registers) -> Result<bool> {
    Ok(false)
}

/// At a resolver's first instruction: the capabilities, and a structure that starts with its size.
pub fn resolver_arguments(tracee: &Tracee, registers: &Registers) -> Result<ResolverArguments> {
    const HAS_STRUCTURE: u64 = 1 << 62;
    let [capabilities, structure, _] = call_arguments(registers);
    let mut arguments = ResolverArguments::default();
    arguments[0] = capabilities;
    if capabilities & HAS_STRUCTURE != 0 {
        let size = tracee.read_word(structure)? as usize;
        let Some(buffer) = arguments[1..].as_mut_bytes().get_mut(..size) else {
            decline!("the loader calls ifunc resolvers in a way that forelink does not know")
        };
        tracee.read(structure, buffer)?;
    }
    Ok(arguments)
}

/// At a function's first instruction: returns `value` from it.
pub fn return_from_call(_: &Tracee, registers: &mut Registers, value: u64) -> Result<()> {
    registers.set_pc(registers.0.regs[LINK_REGISTER]);
    registers.set_result(value);
    Ok(())
}

/// Readies a call of `function` that returns to `back`, well below the present stack.
pub fn begin_call(
    _: &Tracee,
    registers: &mut Registers,
    function: u64,
    arguments: [u64; 2],
    back: u64,
) -> Result<()> {
    registers.0.regs[..2].copy_from_slice(&arguments);
    registers.0.regs[LINK_REGISTER] = back;
    registers.0.sp = (registers.sp() - 256) / 16 * 16;
    registers.set_pc(function);
    Ok(())
}

/// At a function's first instruction.
pub fn call_arguments(registers: &Registers) -> [u64; 3] {
    std::array::from_fn(|index| registers.0.regs[index])
}

/// What a relocation against `symbol` adds to its address, if that sum is the word that it stores
/// and a PLT slot is one that ld.so would leave for its first call.
///
/// Lazy binding does not keep the vector registers of a variant calling convention, so ld.so binds
/// those functions at once. A replay would make their slots lazy like the others.
pub fn address_addend(relocation: &Relocation, symbol: &Symbol) -> Option<i64> {
    const R_ABS64: u32 = 257;
    const R_GLOB_DAT: u32 = 1025;
    const VARIANT_PCS: u8 = 0x80;
    match relocation.kind {
        R_JUMP_SLOT if symbol.other & VARIANT_PCS != 0 => None,
        R_ABS64 | R_GLOB_DAT | R_JUMP_SLOT => Some(relocation.addend),
        _ => None,
    }
}

pub fn set_stack_pointer(registers: &mut Registers, address: u64) {
    registers.0.sp = address;
}

/// The addresses that static TLS of up to `size` bytes takes: here it follows a control block of two
/// words at the thread pointer.
pub fn static_tls(thread_pointer: u64, size: u64) -> std::ops::Range<u64> {
    thread_pointer + 16..(thread_pointer + 16).saturating_add(size)
}
