//! The processor as glibc sees it, apart from the auxiliary vector: `MIDR_EL1` and `DCZID_EL0`.

use std::arch::asm;

use anyhow::{Context, Result, bail, ensure};
use forelink_model::{HexNumber, Processor};
use forelink_trace::arch::Registers;
use forelink_trace::{Signal, Stop, Tracee};

/// Instructions, without the number of their register.
const READ_MIDR: u32 = 0xd538_0000;
const READ_DCZID: u32 = 0xd53b_00e0;
const READ_THREAD_POINTER: u32 = 0xd53b_d040;
const ZERO_BLOCK: u32 = 0xd50b_7420;
const REGISTER_MASK: u32 = 31;
const INSTRUCTION_SIZE: u64 = 4;

/// The instruction.
pub type ProcessorRead = u32;

pub fn capture_processor() -> Processor {
    let mut midr = 0;
    // SAFETY: the kernel emulates the instruction if it reports `HWCAP_CPUID`.
    unsafe {
        if libc::getauxval(libc::AT_HWCAP) & libc::HWCAP_CPUID != 0 {
            asm!("mrs {}, midr_el1", out(reg) midr, options(nomem, nostack));
        }
    }
    let dczid = forelink_check::arch::get_processor_digest();
    Processor::Aarch64 { midr: HexNumber(midr), dczid: HexNumber(dczid) }
}

pub fn digest_processor(processor: &Processor) -> Option<u64> {
    let Processor::Aarch64 { dczid, .. } = processor else { return None };
    Some(dczid.0)
}

fn decode_instructions(code: &[u8]) -> impl Iterator<Item = (u64, u32)> {
    let words = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    (0..).step_by(INSTRUCTION_SIZE as usize).zip(words)
}

/// Returns the offsets of the instructions in `code` that read the processor's properties.
///
/// The loader's `memset` is left out: it needs the block size of the processor that executes it.
pub fn find_processor_reads(code: &[u8]) -> Vec<(u64, ProcessorRead)> {
    const MEMSET_INSTRUCTION_COUNT: usize = 64;
    let is_in_memset = |offset: u64| {
        let mut following =
            decode_instructions(&code[offset as usize..]).take(MEMSET_INSTRUCTION_COUNT);
        following.any(|(_, word)| word & !REGISTER_MASK == ZERO_BLOCK)
    };
    let is_read = |&(offset, word): &(u64, u32)| match word & !REGISTER_MASK {
        READ_MIDR => true,
        READ_DCZID => !is_in_memset(offset),
        _ => false,
    };
    decode_instructions(code).filter(is_read).collect()
}

/// Executes `read`, which is at the program counter, as `processor` would.
pub fn emulate_processor_read(
    read: ProcessorRead,
    processor: &Processor,
    registers: &mut Registers,
) -> Result<()> {
    let Processor::Aarch64 { midr, dczid } = processor else { bail!("it is no aarch64 profile") };
    // The last number is that of the zero register.
    if let Some(destination) = registers.0.regs.get_mut((read & REGISTER_MASK) as usize) {
        *destination = if read & !REGISTER_MASK == READ_MIDR { midr.0 } else { dczid.0 };
    }
    registers.set_pc(registers.pc() + INSTRUCTION_SIZE);
    Ok(())
}

/// qemu's stub does not send the thread pointer. So this executes an instruction that reads it,
/// in `code`, which is mapped at `address`.
pub fn execute_thread_pointer_read(tracee: &Tracee, address: u64, code: &[u8]) -> Result<u64> {
    let (offset, word) = decode_instructions(code)
        .find(|(_, word)| (READ_THREAD_POINTER..READ_THREAD_POINTER + REGISTER_MASK).contains(word))
        .context("the loader never reads the thread pointer")?;
    let mut registers = tracee.registers()?;
    registers.set_pc(address + offset);
    tracee.set_registers(&registers)?;
    tracee.set_breakpoint(address + offset + INSTRUCTION_SIZE)?;
    let stop = tracee.run(None)?;
    ensure!(stop == Stop::Signal(Signal::SIGTRAP), "the loader was interrupted: {stop:?}");
    Ok(tracee.registers()?.0.regs[(word & REGISTER_MASK) as usize])
}
