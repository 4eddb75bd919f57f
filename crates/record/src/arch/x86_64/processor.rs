//! The processor as glibc sees it: CPUID and XCR0.
//!
//! Many processors and hypervisors cannot make CPUID fault, so a recording under a profile has a
//! breakpoint at each such instruction. Their two bytes also occur inside other instructions, so
//! the loader's code is decoded.

use anyhow::{Context, Result, bail};
use forelink_check::arch::{digest_cpuid, read_cpuid, read_xcr0};
use forelink_model::{CpuidResult, HexNumber, Processor};
use forelink_trace::Tracee;
use forelink_trace::arch::Registers;
use iced_x86::{Code, Decoder, DecoderOptions};

use crate::Declined;

const EXTENDED: u32 = 0x8000_0000;

/// The leaves that describe features, caches and topology, each with the number of subleaves that
/// a profile holds. With one, the leaf ignores ECX. The serial number is not among them.
const LEAVES: [(u32, u32); 23] = [
    (0, 1),
    (1, 1),
    (2, 1),
    (4, 8),
    (7, 4),
    (0xb, 8),
    (0xd, 64),
    (0x14, 2),
    (0x19, 1),
    (0x1d, 2),
    (0x1e, 2),
    (0x1f, 8),
    (0x24, 2),
    (0x29, 2),
    (EXTENDED, 1),
    (EXTENDED + 1, 1),
    (EXTENDED + 5, 1),
    (EXTENDED + 6, 1),
    (EXTENDED + 7, 1),
    (EXTENDED + 8, 1),
    (EXTENDED + 0x1d, 8),
    (EXTENDED + 0x1e, 1),
    (EXTENDED + 0x21, 1),
];

#[derive(Clone, Copy)]
pub enum ProcessorRead {
    Cpuid,
    Xgetbv,
}

/// Returns this processor, with zeros in the fields that number the current core.
pub fn capture_processor() -> Processor {
    let capture = |leaf: u32, subleaf: u32| {
        let [eax, ebx, ecx, edx] = read_cpuid(leaf, subleaf);
        let registers = match leaf {
            1 => [eax, ebx & 0x00ff_ffff, ecx, edx],
            0xb | 0x1f => [eax, ebx, ecx, 0],
            0x8000_001e => [0, ebx & !0xff, ecx & !0xff, edx],
            _ => [eax, ebx, ecx, edx],
        };
        CpuidResult { leaf, subleaf, registers }
    };
    // The machine digest reads its leaves even beyond the highest one.
    let is_read = |leaf| leaf <= read_cpuid(leaf & EXTENDED, 0)[0].max((leaf & EXTENDED) + 7);
    let leaves = LEAVES.into_iter().filter(|&(leaf, _)| is_read(leaf));
    let results = leaves.flat_map(|(leaf, count)| (0..count).map(move |it| capture(leaf, it)));
    let cpuid = results.filter(|it| it.subleaf == 0 || it.registers != [0; 4]).collect();
    Processor::X86_64 { xcr0: HexNumber(read_xcr0(read_cpuid(1, 0))), cpuid }
}

/// A subleaf that is not listed has zeros.
fn find_cpuid(results: &[CpuidResult], leaf: u32, subleaf: u32) -> Option<[u32; 4]> {
    let (_, count) = LEAVES.into_iter().find(|&(known, _)| known == leaf)?;
    let subleaf = Some(if count == 1 { 0 } else { subleaf }).filter(|&it| it < count)?;
    let find = |subleaf| results.iter().find(|it| (it.leaf, it.subleaf) == (leaf, subleaf));
    find(0).map(|_| find(subleaf).map_or([0; 4], |it| it.registers))
}

/// Returns `None` if `processor` lacks a leaf that every profile has.
pub fn digest_processor(processor: &Processor) -> Option<u64> {
    let Processor::X86_64 { xcr0, cpuid } = processor else { return None };
    let mut is_complete = true;
    let read_leaf = |leaf, subleaf| {
        let registers = find_cpuid(cpuid, leaf, subleaf);
        is_complete &= registers.is_some();
        registers.unwrap_or_default()
    };
    let digest = digest_cpuid(read_leaf, |_| xcr0.0);
    is_complete.then_some(digest)
}

/// Returns the offsets of the instructions in `code` that read the processor's properties.
pub fn find_processor_reads(code: &[u8]) -> Vec<(u64, ProcessorRead)> {
    let instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    let reads = instructions.filter_map(|instruction| match instruction.code() {
        Code::Cpuid => Some((instruction.ip(), ProcessorRead::Cpuid)),
        Code::Xgetbv => Some((instruction.ip(), ProcessorRead::Xgetbv)),
        _ => None,
    });
    reads.collect()
}

/// Executes `read`, which is at the program counter, as `processor` would.
pub fn emulate_processor_read(
    read: ProcessorRead,
    processor: &Processor,
    Registers(registers): &mut Registers,
) -> Result<()> {
    let Processor::X86_64 { xcr0, cpuid } = processor else { bail!("it is not an x86-64 profile") };
    let (leaf, subleaf) = (registers.rax as u32, registers.rcx as u32);
    let describe_missing =
        |what| Declined(format!("the loader reads {what}, which the profile lacks"));
    match read {
        ProcessorRead::Cpuid => {
            let result = find_cpuid(cpuid, leaf, subleaf)
                .with_context(|| describe_missing(format!("CPUID leaf {leaf:#x}")))?;
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = result.map(u64::from);
            registers.rip += 2;
        }
        ProcessorRead::Xgetbv if subleaf == 0 => {
            (registers.rax, registers.rdx) = (xcr0.0 & 0xffff_ffff, xcr0.0 >> 32);
            registers.rip += 3;
        }
        ProcessorRead::Xgetbv => bail!(describe_missing(format!("XCR{subleaf}"))),
    }
    Ok(())
}

pub fn execute_thread_pointer_read(_: &Tracee, _address: u64, _code: &[u8]) -> Result<u64> {
    bail!("an x86-64 root can only be prepared on an x86-64 machine")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_opcode_inside_another_instruction_is_no_read() {
        // `mov eax, 0xa20f`, `cpuid`, `xgetbv`.
        let code = [0xb8, 0x0f, 0xa2, 0, 0, 0x0f, 0xa2, 0x0f, 0x01, 0xd0];
        let offsets: Vec<_> = find_processor_reads(&code).iter().map(|it| it.0).collect();
        assert_eq!(offsets, [5, 7]);
    }
}
