//! Turns a process that the kernel has just started into the one that a [`Layout`] describes.
//!
//! The program and the loader are moved, and the process gets a stack and a vDSO of our making. So
//! nothing depends on the system's ASLR setting, and nothing of the caller gets into a snapshot.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};
use forelink_check::start::auxiliary_value;
use forelink_format::elf::PT_PHDR;
use forelink_format::{Bases, Region};
use forelink_trace::{MMPermissions, MMapPath, MemoryMap, Tracee, emulator};
use linux_raw_sys::auxvec::*;
use zerocopy::IntoBytes;

use super::Subject;
use super::layout::{self, Layout, STACK_SIZE};
use super::memory::Memory;
use super::space::{Source, Space};
use crate::inputs::Inputs;
use crate::machine::{get_own_vdso, page_size};
use crate::{arch, decline};

const ANONYMOUS: u64 = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
const WRITABLE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;

pub struct Start {
    pub bases: Bases,
    pub space: Space,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
    pub initial: Memory,
}

fn auxiliary_vector(tracee: &Tracee) -> Result<Vec<[u64; 2]>> {
    Ok(tracee.auxiliary_vector()?.into_iter().map(Into::into).collect())
}

/// Makes a system call in the process, from the kernel's vDSO, which neither moves nor faults.
pub fn inject(tracee: &Tracee, number: i64, arguments: [u64; 6]) -> Result<u64> {
    if emulator::is_emulated() {
        return call(tracee, number, arguments);
    }
    let saved = tracee.registers()?;
    let mut registers = saved;
    registers.set_pc(
        auxiliary_value(&auxiliary_vector(tracee)?, AT_SYSINFO_EHDR)
            .context("the kernel has no vDSO")?,
    );
    tracee.set_registers(&registers)?;
    let result = call(tracee, number, arguments);
    tracee.set_registers(&saved)?;
    result
}

pub(super) fn call(tracee: &Tracee, number: i64, arguments: [u64; 6]) -> Result<u64> {
    match tracee.syscall(number, arguments)? {
        error @ -4095..0 => bail!(
            "cannot rearrange the process: {}",
            std::io::Error::from_raw_os_error(-error as i32)
        ),
        result => Ok(result as u64),
    }
}

pub(super) fn map_zeros(tracee: &Tracee, range: Range<u64>, protection: u64) -> Result<()> {
    let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE as u64;
    let start = range.start / page_size() * page_size();
    let arguments = [start, range.end - start, protection, flags, u64::MAX, 0];
    // qemu-user takes the address as a hint.
    let address = call(tracee, libc::SYS_mmap, arguments)?;
    ensure!(address == start, "cannot rearrange the process: address {start:#x} is in use");
    Ok(())
}

pub fn rearrange(
    tracee: &Tracee,
    subject: Subject,
    inputs: &Inputs,
    layout: Layout,
) -> Result<Start> {
    let (program, loader) = (subject.program, subject.loader);
    // The path could lead elsewhere by now, to a file with another interpreter.
    inputs.files[0].ensure_same(&program.stat_executed_file(tracee)?)?;
    let vector = auxiliary_vector(tracee)?;
    let value = |kind| auxiliary_value(&vector, kind).unwrap_or(0);
    if value(AT_SECURE) != 0 {
        decline!("the kernel starts it with more privileges, and those always take the stock path");
    }
    if value(AT_SYSINFO_EHDR) == 0 {
        decline!("the kernel has no vDSO");
    }
    loader.ensure_mapped(tracee, value(AT_BASE))?;
    let mut registers = tracee.registers()?;
    registers.set_pc(value(AT_SYSINFO_EHDR));
    tracee.set_registers(&registers)?;

    let mut natural = Bases::default();
    natural[Region::Executable] =
        value(AT_PHDR).wrapping_sub(program.elf.segment(PT_PHDR).map_or(0, |it| it.address));
    natural[Region::Loader] = value(AT_BASE);
    natural[Region::Vdso] = value(AT_SYSINFO_EHDR);
    natural[Region::Libraries] =
        call(tracee, libc::SYS_mmap, [0, 1 << 20, 0, ANONYMOUS, u64::MAX, 0])?;
    let bases = choose_bases(subject, layout, &natural)?;

    let (mut maps, mut space) = (tracee.maps()?, Space::default());
    maps.retain(|it| !matches!(it.pathname, MMapPath::Vdso | MMapPath::Vvar | MMapPath::Other(_)));
    for (region, span) in
        [(Region::Executable, program.elf.span()), (Region::Loader, 0..loader.end)]
    {
        let start = natural[region].wrapping_add(span.start) / page_size() * page_size();
        let old = start..natural[region].wrapping_add(span.end).next_multiple_of(page_size());
        let distance = bases[region].wrapping_sub(natural[region]);
        move_object(tracee, &maps, old, distance, region == Region::Loader, &mut space)?;
    }
    let platform = match value(AT_PLATFORM) {
        0 => Vec::new(),
        address => tracee.read_string(address)?,
    };
    let (program_bias, vdso) = (natural[Region::Executable], get_own_vdso());
    let inputs = KernelInputs { vector: &vector, program_bias, platform: &platform, vdso };
    enter_loader(tracee, subject, layout, inputs, bases, space)
}

/// Returns the bases for `layout`, in the order of `natural`, which is the kernel's choice.
pub(super) fn choose_bases(subject: Subject, layout: Layout, natural: &Bases) -> Result<Bases> {
    let elf = &subject.program.elf;
    if arch::address_space() < layout::SMALLEST_ADDRESS_SPACE {
        decline!("the kernel gives a process too few addresses to record it in");
    }
    if !elf.is_movable()
        && (natural[Region::Executable] != 0 || elf.span().end > layout::first_band())
    {
        decline!("it is linked for an address that forelink needs for recording");
    }
    let mut bases = layout.bases(natural.order(), elf.is_movable().then(|| elf.alignment()));
    if natural.vdso_is_in_loader(subject.loader.end) {
        // The loader's tables must get the same order, and the two must still move differently. The
        // vDSO's data lies below it, so that range is free.
        let offset = natural[Region::Vdso] - natural[Region::Loader];
        bases[Region::Vdso] = bases[Region::Loader] + offset - layout.round % 2 * page_size();
    }
    Ok(bases)
}

/// What a kernel passes to a new process.
pub(super) struct KernelInputs<'a> {
    pub vector: &'a [[u64; 2]],
    /// What the program's addresses in `vector` are relative to.
    pub program_bias: u64,
    pub platform: &'a [u8],
    pub vdso: &'a [u8],
}

/// Gives a process whose program and loader are mapped at `bases` its vDSO, stack and registers.
pub(super) fn enter_loader(
    tracee: &Tracee,
    subject: Subject,
    layout: Layout,
    inputs: KernelInputs,
    mut bases: Bases,
    space: Space,
) -> Result<Start> {
    let initial = match layout.round == 0 && !layout.bind_now {
        true => Memory::writable(
            tracee,
            &bases,
            &space.areas(|address| layout::place(&bases, address)),
        )?,
        false => Memory::default(),
    };
    let stack = build_stack(subject, layout, &inputs, &mut bases);
    let (vdso_address, stack_address) = (bases[Region::Vdso], bases[Region::Stack]);
    let vdso_range = vdso_address..vdso_address + inputs.vdso.len() as u64;
    map_zeros(tracee, vdso_range, WRITABLE)?;
    tracee.write(vdso_address, inputs.vdso)?;
    map_zeros(tracee, stack_address - STACK_SIZE..stack_address + stack.len() as u64, WRITABLE)?;
    tracee.write(stack_address, &stack)?;

    // In the loader's copy this passes over the runtime.
    let mut registers = tracee.registers()?;
    registers.set_pc(bases[Region::Loader] + subject.loader.entry);
    arch::set_stack_pointer(&mut registers, stack_address);
    tracee.set_registers(&registers)?;
    Ok(Start { bases, space, stack, initial })
}

fn move_object(
    tracee: &Tracee,
    maps: &[MemoryMap],
    old: Range<u64>,
    distance: u64,
    may_run: bool,
    space: &mut Space,
) -> Result<()> {
    for map in maps {
        let (start, end) = (map.address.0.max(old.start), map.address.1.min(old.end));
        if start >= end {
            continue;
        }
        let (length, new) = (end - start, start.wrapping_add(distance));
        if distance != 0 {
            let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
            call(tracee, libc::SYS_mremap, [start, length, length, flags, new, 0])?;
        }
        // These three have the values of the `PROT_*` flags.
        let protection =
            map.perms & (MMPermissions::READ | MMPermissions::WRITE | MMPermissions::EXECUTE);
        if protection.contains(MMPermissions::EXECUTE) && !may_run {
            call(
                tracee,
                libc::SYS_mprotect,
                [new, length, (protection - MMPermissions::EXECUTE).bits().into(), 0, 0, 0],
            )?;
        }
        space.map(
            new,
            length,
            protection.bits().into(),
            if map.inode == 0 { Source::Zero } else { Source::Kernel },
        );
    }
    Ok(())
}

/// Lays out a first stack, and notes in `bases` where its parts are.
fn build_stack(
    subject: Subject,
    layout: Layout,
    &KernelInputs { vector, program_bias, platform, .. }: &KernelInputs,
    bases: &mut Bases,
) -> Vec<u8> {
    let name = subject.program.path.as_os_str().as_bytes();
    let arguments = vec![name; bases[Region::ArgumentCount] as usize];
    let mut variables = vec![&b"PADDING=x"[..]; 1 + 3 * layout.round as usize];
    variables.extend(subject.variables.iter().map(|variable| variable.as_bytes()));
    variables.extend(layout.bind_now.then_some(&b"LD_BIND_NOW=1"[..]));

    let top = bases[Region::Stack];
    bases[Region::Environment] = top + 8 * (arguments.len() as u64 + 2);
    bases[Region::AuxiliaryVector] = bases[Region::Environment] + 8 * (variables.len() as u64 + 1);
    let strings_start = bases[Region::AuxiliaryVector] + 16 * (vector.len() as u64 + 1);
    let mut strings = Vec::new();
    let mut add = |bytes: &[u8]| {
        // A gap of another size in each round keeps any two strings from moving together.
        strings.resize(strings.len() + 1 + 5 * layout.round as usize, 0);
        strings.extend(bytes.iter().chain([&0]));
        strings_start + (strings.len() - bytes.len() - 1) as u64
    };
    bases[Region::Random] = add(layout.secrets().as_bytes());
    bases[Region::Platform] = add(platform);
    bases.set_secrets(layout.secrets());

    let mut words = vec![arguments.len() as u64];
    for list in [arguments, variables] {
        words.extend(list.into_iter().map(&mut add).chain([0]));
    }
    for &[kind, value] in vector {
        let value = match kind as u32 {
            AT_PHDR | AT_ENTRY => {
                value.wrapping_sub(program_bias).wrapping_add(bases[Region::Executable])
            }
            AT_BASE => bases[Region::Loader],
            AT_SYSINFO_EHDR => bases[Region::Vdso],
            AT_PLATFORM => bases[Region::Platform],
            AT_RANDOM => bases[Region::Random],
            AT_EXECFN => add(name),
            // Different in each round, so that a loader that kept one would be declined.
            AT_UID | AT_EUID | AT_GID | AT_EGID => 1000 + layout.round,
            _ => value,
        };
        words.extend([kind, value]);
    }
    words.extend([0, 0]);
    [words.as_bytes(), &strings].concat()
}
