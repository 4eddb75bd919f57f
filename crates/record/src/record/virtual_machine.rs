//! Records as on the machine of a profile, on any other.
//!
//! ld.so sees a machine through its first stack, the vDSO, a few instructions and a few system
//! calls. So the process starts as an idle copy of the loader, the recorder maps the program and
//! the loader as that machine's kernel would, and breakpoints answer the instructions. glibc's
//! resolvers only read what ld.so has stored, so no code runs that depends on the profile's features.
//!
//! qemu-user has no system call stops. There each system call instruction has a breakpoint too, and
//! the idle loader makes the call.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use forelink_format::elf::{self, PT_PHDR, Segment};
use forelink_format::{Bases, Region};
use forelink_trace::arch::{BREAKPOINT_ADVANCE, Registers, SYSCALL};
use forelink_trace::{Signal, Stop, Tracee, emulator};
use linux_raw_sys::auxvec::*;

use super::Subject;
use super::layout::Layout;
use super::setup::{self, Start, call, map_zeros};
use super::space::{Source, Space};
use crate::executable::answer_program_link;
use crate::inputs::Inputs;
use crate::machine::{Machine, page_size};
use crate::syscall::Syscall;
use crate::{arch, decline};

const FIXED: u64 = (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64;
const FIXED_ZEROS: u64 = FIXED | libc::MAP_ANONYMOUS as u64;
const EXECUTE: u64 = libc::PROT_EXEC as u64;

pub struct VirtualMachine<'a> {
    machine: &'a Machine,
    program_path: &'a Path,
    /// The instructions that read the processor's properties, by address.
    processor_reads: HashMap<u64, arch::ProcessorRead>,
    /// Under qemu-user: the addresses of the system call instructions.
    syscall_addresses: Vec<u64>,
    /// The address of the idle loader's code, and a copy of it.
    idle_code: (u64, &'a [u8]),
}

impl<'a> VirtualMachine<'a> {
    /// `tracee` runs the stock loader as a command, and is before its first instruction.
    pub fn start(
        machine: &'a Machine,
        tracee: &Tracee,
        subject: Subject<'a>,
        inputs: &Inputs,
        layout: Layout,
    ) -> Result<(VirtualMachine<'a>, Start)> {
        let (program, loader) = (subject.program, subject.loader);
        let own_page_size = forelink_check::arch::page_size();
        ensure!(
            machine.page_size >= own_page_size,
            "the profile has pages of {} bytes, and this kernel's have {own_page_size}; \
             prepare on a machine with pages that are no larger than the profile's",
            machine.page_size
        );
        let idle_base = tracee.registers()?.pc() - loader.entry;
        loader.ensure_mapped(tracee, idle_base)?;
        let natural = predict_bases(machine, loader.get_segments());
        let bases = setup::choose_bases(subject, layout, &natural)?;

        let mut space = Space::default();
        let mut map = |path, segments, region| {
            map_object(tracee, path, segments, bases[region], region == Region::Loader, &mut space)
        };
        inputs.files[0].ensure_same(&map(
            &program.path,
            &program.elf.segments,
            Region::Executable,
        )?)?;
        map(&loader.real, loader.get_segments(), Region::Loader)?;
        loader.ensure_mapped(tracee, bases[Region::Loader])?;

        let (code_offset, code) = loader.get_code()?;
        let code_address = bases[Region::Loader] + code_offset;
        let reads = loader.find_processor_reads()?.iter();
        let processor_reads: HashMap<_, _> =
            reads.map(|&(offset, read)| (code_address + offset, read)).collect();
        let instructions = (code_address..).step_by(SYSCALL.len()).zip(code.as_chunks().0);
        let syscalls = instructions.filter(|(_, it)| emulator::is_emulated() && **it == SYSCALL);
        let syscall_addresses: Vec<_> = syscalls.map(|(address, _)| address).collect();
        for &address in processor_reads.keys().chain(&syscall_addresses) {
            tracee.set_breakpoint(address)?;
        }

        let headers = program.elf.segment(PT_PHDR).map_or(0, |it| it.address);
        let program_entries = [
            (AT_PHDR, headers),
            (AT_ENTRY, program.elf.header.entry),
            (AT_PHNUM, program.elf.segments.len() as u64),
        ];
        // `build_stack` sets the values of these.
        let other_kinds = [AT_BASE, AT_SYSINFO_EHDR, AT_PLATFORM, AT_RANDOM, AT_EXECFN]
            .into_iter()
            .chain([AT_UID, AT_EUID, AT_GID, AT_EGID]);
        let entries = program_entries.into_iter().chain(other_kinds.map(|kind| (kind, 0)));
        let mut vector = machine.auxiliary_vector.clone();
        vector.extend(entries.map(|(kind, value)| [kind.into(), value]));
        let kernel = &machine.profile.kernel;
        let inputs = setup::KernelInputs {
            vector: &vector,
            program_bias: 0,
            platform: kernel.platform.as_bytes(),
            vdso: &kernel.vdso,
        };
        let start = setup::enter_loader(tracee, subject, layout, inputs, bases, space)?;
        let (program_path, idle_code) = (&*program.path, (idle_base + code_offset, code));
        Ok((
            VirtualMachine { machine, program_path, processor_reads, syscall_addresses, idle_code },
            start,
        ))
    }

    /// Runs to the next signal, or the entry to the next system call.
    pub fn run_to_syscall(&self, tracee: &Tracee) -> Result<Stop> {
        if !emulator::is_emulated() {
            return tracee.run_to_syscall(None);
        }
        let stop = tracee.run(None)?;
        let is_syscall = stop == Stop::Signal(Signal::SIGTRAP)
            && self.syscall_addresses.contains(&tracee.registers()?.pc());
        Ok(if is_syscall { Stop::Syscall } else { stop })
    }

    /// Returns false if the trap is not at an instruction that reads the processor's properties.
    pub fn answer_trap(&self, registers: &mut Registers) -> Result<bool> {
        let address = registers.pc() - BREAKPOINT_ADVANCE;
        let Some(&read) = self.processor_reads.get(&address) else { return Ok(false) };
        registers.set_pc(address);
        arch::emulate_processor_read(read, &self.machine.profile.processor, registers)?;
        Ok(true)
    }

    /// Takes the process from the entry to the system call `kind` to its exit.
    pub fn perform_syscall(&self, tracee: &Tracee, kind: Syscall) -> Result<()> {
        let mut registers = tracee.registers()?;
        let (number, arguments) = (registers.syscall_number(), registers.syscall_arguments());
        let answer = self.answer_syscall(tracee, kind, number, arguments)?;
        let result = match emulator::is_emulated() {
            true => {
                registers.set_pc(registers.pc() + SYSCALL.len() as u64);
                answer.map_or_else(|| tracee.syscall(number, arguments), Ok)?
            }
            false => {
                // With these arguments an answered call fails, and has no effect.
                registers.set_syscall_arguments(answer.map_or(arguments, |_| [0; 6]));
                tracee.set_registers(&registers)?;
                match tracee.run_to_syscall(None)? {
                    Stop::Syscall => registers = tracee.registers()?,
                    stop => bail!("the loader was ended from outside: {stop:?}"),
                }
                answer.unwrap_or(registers.result() as i64)
            }
        };
        registers.set_syscall_arguments(arguments);
        registers.set_result(result as u64);
        tracee.set_registers(&registers)?;

        let [address, length, protection, flags, descriptor, offset] = arguments;
        let is_file_mapping =
            matches!(kind, Syscall::Map) && flags & libc::MAP_ANONYMOUS as u64 == 0;
        if is_file_mapping && result as u64 == address {
            let size = get_descriptor_path(tracee, descriptor).metadata()?.len();
            map_zeros_past_end(tracee, address, length, size.saturating_sub(offset), protection)?;
        }
        Ok(())
    }

    /// Returns the result on the profile's machine, if this machine's could be another one.
    fn answer_syscall(
        &self,
        tracee: &Tracee,
        kind: Syscall,
        number: i64,
        arguments: [u64; 6],
    ) -> Result<Option<i64>> {
        Ok(match kind {
            _ if number == libc::SYS_rseq => {
                Some(-i64::from(self.machine.profile.kernel.rseq_errno))
            }
            _ if number == libc::SYS_set_robust_list => Some(0),
            Syscall::KernelRelease { .. } => {
                decline!("the loader reads the kernel's release, which no machine profile holds")
            }
            _ => {
                answer_program_link(tracee, kind, arguments, self.program_path)?.map(|it| it as i64)
            }
        })
    }

    pub fn get_thread_pointer(&self, tracee: &Tracee) -> Result<u64> {
        match emulator::is_emulated() {
            true => arch::execute_thread_pointer_read(tracee, self.idle_code.0, self.idle_code.1),
            false => tracee.thread_pointer(),
        }
    }
}

/// Returns bases in the order in which `machine`'s kernel places the objects, under a usual stack
/// limit. It maps the loader first, then the vDSO, each at the highest address that fits.
fn predict_bases(machine: &Machine, loader_segments: &[Segment]) -> Bases {
    const LOADER_BASE: u64 = 1 << 40;
    let (kernel, page) = (&machine.profile.kernel, machine.page_size);
    let code_size = u64::from(kernel.vdso_mapping_size);
    let segments = elf::loads(loader_segments);
    let gaps = segments
        .clone()
        .zip(segments.skip(1))
        .map(|(lower, upper)| lower.end().next_multiple_of(page)..upper.address / page * page);
    let gap = gaps.filter(|it| it.start + code_size + u64::from(kernel.vdso_data_size) <= it.end);
    let mut bases = Bases::default();
    (bases[Region::Libraries], bases[Region::Loader]) = (LOADER_BASE / 2, LOADER_BASE);
    bases[Region::Vdso] = match kernel.vdso_is_above_stack {
        true => 2 * LOADER_BASE,
        false => LOADER_BASE + gap.last().map_or(0, |gap| gap.end) - code_size,
    };
    bases
}

fn get_descriptor_path(tracee: &Tracee, descriptor: u64) -> PathBuf {
    format!("/proc/{}/fd/{descriptor}", tracee.pid()).into()
}

/// Maps the file at `path` with `bias` as `execve` does. Returns the status of the mapped file.
fn map_object(
    tracee: &Tracee,
    path: &Path,
    segments: &[Segment],
    bias: u64,
    may_run: bool,
    space: &mut Space,
) -> Result<Metadata> {
    let name = [path.as_os_str().as_bytes(), b"\0"].concat();
    let name_address = tracee.registers()?.sp() - name.len() as u64;
    tracee.write(name_address, &name)?;
    let open_arguments = [libc::AT_FDCWD as u64, name_address, libc::O_NONBLOCK as u64, 0, 0, 0];
    let descriptor = call(tracee, libc::SYS_openat, open_arguments)?;
    let (status, page) = (get_descriptor_path(tracee, descriptor).metadata()?, page_size());

    let loads = elf::loads(segments);
    let first = loads.clone().map(|it| it.address).min().unwrap_or(0) / page * page;
    let end = loads.clone().map(Segment::end).max().unwrap_or(0).next_multiple_of(page);
    // This fails if the range is in use.
    map_zeros(tracee, bias + first..bias + end, 0)?;
    call(tracee, libc::SYS_munmap, [bias + first, end - first, 0, 0, 0, 0])?;
    for segment in loads {
        let (lead, protection) = (segment.address % page, segment.protection());
        if segment.offset % page != lead {
            decline!("{} is not aligned for pages of {page} bytes", path.display());
        }
        let (start, offset) = (bias + segment.address - lead, segment.offset - lead);
        let data_length = if segment.file_size == 0 { 0 } else { lead + segment.file_size };
        let file_length = data_length.next_multiple_of(page);
        let zeros_length = (lead + segment.memory_size).next_multiple_of(page) - file_length;
        let allowed = u64::from(protection) & if may_run { !0 } else { !EXECUTE };
        if file_length != 0 {
            call(tracee, libc::SYS_mmap, [start, file_length, allowed, FIXED, descriptor, offset])?;
            let available = status.len().saturating_sub(offset);
            map_zeros_past_end(tracee, start, file_length, available, allowed)?;
            space.map(start, file_length, protection, Source::Kernel);
        }
        if segment.is_writable() && segment.memory_size > segment.file_size {
            tracee.write(start + data_length, &vec![0; (file_length - data_length) as usize])?;
        }
        if zeros_length != 0 {
            let arguments = [start + file_length, zeros_length, allowed, FIXED_ZEROS, u64::MAX, 0];
            call(tracee, libc::SYS_mmap, arguments)?;
            space.map(start + file_length, zeros_length, protection, Source::Zero);
        }
    }
    call(tracee, libc::SYS_close, [descriptor, 0, 0, 0, 0, 0])?;
    Ok(status)
}

/// A file's last page reads as zeros past the file's end. With smaller pages than the profile's,
/// part of it would fault instead. `available` is how many of the mapped bytes the file has.
fn map_zeros_past_end(
    tracee: &Tracee,
    address: u64,
    length: u64,
    available: u64,
    protection: u64,
) -> Result<()> {
    let start = available.next_multiple_of(forelink_check::arch::page_size());
    let end = available.min(length).next_multiple_of(page_size());
    if start < end {
        let arguments = [address + start, end - start, protection, FIXED_ZEROS, u64::MAX, 0];
        setup::inject(tracee, libc::SYS_mmap, arguments)?;
    }
    Ok(())
}
