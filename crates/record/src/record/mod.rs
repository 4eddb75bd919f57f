//! Runs the real loader on a program under ptrace, in a layout of our choosing, and stops it just
//! before the first constructor. Nothing of the program or its libraries is ever executable.

mod clock;
mod layout;
mod memory;
mod setup;
mod space;
mod syscalls;
mod virtual_machine;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use forelink_format::snapshot::{Live, ResolverArguments};
use forelink_format::{Bases, Extent, Place, Region};
use forelink_trace::arch::{BREAKPOINT_ADVANCE, Registers};
use forelink_trace::{Signal, Stop, emulator};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

pub use crate::syscall::RawCall;
pub use crate::traced::Traced;
pub use layout::{Layout, fixed_bases, movable_programs};
pub use memory::{Memory, Run};
pub use setup::inject;
pub use space::{Area, Source};
pub use syscalls::classify;

use crate::inputs::Inputs;
use crate::machine::page_size;
use crate::syscall::Syscall;
use crate::traced::SECONDS_ALLOWED;
use crate::{Loader, Program, arch, decline};
use clock::Clock;
use space::Space;
use virtual_machine::VirtualMachine;

/// Keeps this thread, and the processes that it starts, on one processor while it lives.
///
/// ld.so notes which one it runs on, and ptrace is much faster within one.
pub struct Pin {
    pub cpu: usize,
    before: CpuSet,
}

impl Pin {
    pub fn to(cpu: Option<usize>) -> Result<Pin> {
        let (this, mut one) = (Pid::from_raw(0), CpuSet::new());
        let pin = Pin {
            cpu: cpu.map_or_else(nix::sched::sched_getcpu, Ok)?,
            before: sched_getaffinity(this)?,
        };
        one.set(pin.cpu)?;
        sched_setaffinity(this, &one)
            .with_context(|| format!("cannot run on processor {}", pin.cpu))?;
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = sched_setaffinity(Pid::from_raw(0), &self.before);
    }
}

/// What is recorded.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub program: &'a Program,
    pub loader: &'a Loader,
    pub variables: &'a [OsString],
}

/// The process as the loader left it.
pub struct Recording {
    pub bases: Bases,
    /// The size and alignment of [`Region::Libraries`].
    pub span: u64,
    pub alignment: u64,
    pub areas: Vec<Area>,
    /// Where each input that was mapped has its address zero.
    pub objects: HashMap<usize, Place>,
    /// The pages that were written to.
    pub dirty: Memory,
    /// The program's and the loader's data before that.
    pub initial: Memory,
    pub calls: Vec<RawCall>,
    /// The resolvers that were called for and did not run, in order.
    pub resolvers: Vec<Place>,
    pub resolver_arguments: ResolverArguments,
    /// For each input with such resolvers, the inputs that were relocated before the first call.
    pub relocated_before_resolvers: BTreeMap<usize, Vec<usize>>,
    pub early_init: Option<Place>,
    pub thread_pointer: Place,
    /// The fields of `ld.so.cache`'s status that the loader was told in place of the true ones.
    pub reported_fields: Vec<ReportedField>,
    /// Whether the loader keeps `ld.so.cache` mapped, as from glibc 2.44 on, or has unmapped it.
    pub keeps_library_cache: bool,
    pub unmaps_library_cache: bool,
    pub calls_pread: bool,
    /// The loader's time for each input, with the cost of watching it.
    pub intervals: Vec<(Option<usize>, Duration)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReportedField {
    pub value: u64,
    /// What a start stores instead. Without one it stores zero.
    pub live_value: Option<Live>,
}

impl Recording {
    pub fn area(&self, place: Place) -> Option<&Area> {
        let index = self.areas.partition_point(|area| area.place <= place).checked_sub(1)?;
        Some(&self.areas[index]).filter(|area| place < area.end())
    }

    pub fn place(&self, address: u64) -> Place {
        layout::place(&self.bases, address)
    }
}

/// What a deferred resolver is made to return, from the base of [`Region::Resolved`].
pub const RESOLVER_STRIDE: u64 = 1 << 32;

struct Recorder<'a> {
    subject: Subject<'a>,
    inputs: &'a mut Inputs,
    tracee: Traced,
    /// Present in a recording under a machine profile.
    virtual_machine: Option<VirtualMachine<'a>>,
    page_map: memory::PageMap,
    /// Until the end, [`Region::Libraries`] is at its top: libraries are placed downwards.
    bases: Bases,
    lowest: u64,
    discarded_end: u64,
    space: Space,
    descriptors: HashMap<u64, usize>,
    objects: HashMap<usize, u64>,
    calls: Vec<RawCall>,
    /// Bytes that the kernel overwrote, and will again in each process.
    overwritten: Vec<(u64, Vec<u8>)>,
    resolvers: Vec<u64>,
    resolver_arguments: ResolverArguments,
    /// The inputs whose RELRO range has been protected.
    relocated: Vec<usize>,
    relocated_before_resolvers: BTreeMap<usize, Vec<usize>>,
    /// The addresses of the ranges of glibc's code that have been made executable.
    executed: Vec<u64>,
    /// Whether this recording finds out which pages of that code run.
    traces_code_pages: bool,
    early_init: Option<u64>,
    round: u64,
    reported_fields: Vec<ReportedField>,
    keeps_library_cache: bool,
    unmaps_library_cache: bool,
    calls_pread: bool,
    intervals: Vec<(Option<usize>, Duration)>,
}

pub fn record(subject: Subject, inputs: &mut Inputs, layout: Layout) -> Result<Recording> {
    let (machine, traps_clock) = (subject.loader.machine.as_deref(), inputs.clock_reads.is_none());
    if machine.is_none() && emulator::is_emulated() {
        bail!("a snapshot needs the device's profile; add --for PROFILE, or add --portable");
    }
    if !std::path::Path::new("/proc/self/pagemap").exists() {
        decline!(
            "a recording needs /proc/PID/pagemap, which gVisor and kernels without \
             CONFIG_PROC_PAGE_MONITOR lack; prepare elsewhere, with --root and --for"
        );
    }
    let executable = &if machine.is_some() {
        subject.loader.real.clone()
    } else {
        subject.program.get_executable()?
    };
    let tracee = Traced::for_recording(executable, traps_clock)?;
    let (virtual_machine, start) = match machine {
        Some(machine) => VirtualMachine::start(machine, &tracee, subject, inputs, layout)
            .map(|(virtual_machine, start)| (Some(virtual_machine), start))?,
        None => (None, setup::rearrange(&tracee, subject, inputs, layout)?),
    };
    let mut recorder = Recorder {
        subject,
        inputs,
        page_map: memory::PageMap::open(&tracee)?,
        tracee,
        virtual_machine,
        bases: start.bases,
        lowest: start.bases[Region::Libraries],
        discarded_end: start.bases[Region::Discarded],
        space: start.space,
        descriptors: HashMap::new(),
        objects: HashMap::from([(0, start.bases[Region::Executable])]),
        calls: Vec::new(),
        overwritten: Vec::new(),
        resolvers: Vec::new(),
        resolver_arguments: ResolverArguments::default(),
        relocated: Vec::new(),
        relocated_before_resolvers: BTreeMap::new(),
        executed: Vec::new(),
        traces_code_pages: layout.round == 0,
        early_init: None,
        round: layout.round,
        reported_fields: Vec::new(),
        keeps_library_cache: false,
        unmaps_library_cache: false,
        calls_pread: false,
        intervals: Vec::new(),
    };
    let registers = recorder.run()?;

    let mut stack = vec![0; start.stack.len()];
    recorder.tracee.read(start.bases[Region::Stack], &mut stack)?;
    if stack != start.stack {
        decline!(
            "the loader rewrites its environment, as it does for GLIBC_TUNABLES before glibc 2.39"
        );
    }
    let entry = start.bases[Region::Executable].wrapping_add(subject.program.elf.header.entry);
    if (registers.sp(), registers.result()) != (start.bases[Region::Stack], entry) {
        decline!("the loader did not finish in the way that forelink knows");
    }
    recorder.finish(start.initial)
}

impl Recorder<'_> {
    fn run(&mut self) -> Result<Registers> {
        let loader = self.bases[Region::Loader];
        let resume = loader + self.subject.loader.resume;
        self.tracee.set_breakpoint(resume)?;
        let mut clock = Clock::watch(&self.tracee, loader, self.inputs.clock_reads.as_ref())?;
        let mut since = Instant::now();
        loop {
            let stop = match &self.virtual_machine {
                Some(machine) => machine.run_to_syscall(&self.tracee)?,
                None => self.tracee.run_to_syscall(None)?,
            };
            if stop == Stop::Syscall {
                self.system_call(since)?;
                since = Instant::now();
                continue;
            }
            let Stop::Signal(signal) = stop else {
                bail!("the loader was ended from outside: {stop:?}")
            };
            let mut registers = self.tracee.registers()?;
            let in_loader = registers.pc().wrapping_sub(loader) < self.subject.loader.end;
            match signal {
                Signal::SIGTRAP if registers.pc() - BREAKPOINT_ADVANCE == resume => {
                    self.inputs.clock_reads = Some(clock.reads);
                    return Ok(registers);
                }
                // It reads the stack limit, so each start calls it anew.
                Signal::SIGTRAP if Some(registers.pc() - BREAKPOINT_ADVANCE) == self.early_init => {
                    // qemu reports the breakpoint before the fault that makes its page a condition.
                    let page = self.early_init.unwrap_or(0) / page_size() * page_size();
                    if self.traces_code_pages && !self.executed.contains(&page) {
                        self.enter_object(&mut registers)?;
                    }
                    arch::return_from_call(&self.tracee, &mut registers, 0)?;
                }
                Signal::SIGTRAP if clock.answer_trap(&self.tracee, &mut registers)? => {}
                Signal::SIGTRAP if self.answer_processor_read(&mut registers)? => {}
                Signal::SIGILL if self.virtual_machine.is_some() => bail!(
                    "its glibc was compiled for instructions that this processor lacks; \
                     prepare it on a processor that can run it"
                ),
                Signal::SIGSEGV
                    if in_loader && clock.answer_fault(&self.tracee, &mut registers)? => {}
                Signal::SIGSEGV if !in_loader && self.enter_object(&mut registers)? => {}
                Signal::SIGALRM => bail!("the loader did not finish in {SECONDS_ALLOWED} seconds"),
                Signal::SIGSEGV
                | Signal::SIGBUS
                | Signal::SIGILL
                | Signal::SIGFPE
                | Signal::SIGTRAP => {
                    decline!(
                        "the loader crashed with {signal}; the program or a library is damaged"
                    )
                }
                Signal::SIGWINCH | Signal::SIGTSTP | Signal::SIGCONT => {}
                _ => bail!("the loader was interrupted by {signal}"),
            }
            self.tracee.set_registers(&registers)?;
        }
    }

    fn answer_processor_read(&self, registers: &mut Registers) -> Result<bool> {
        self.virtual_machine.as_ref().map_or(Ok(false), |machine| machine.answer_trap(registers))
    }

    /// Takes the process from the entry to the system call `kind` to its exit.
    fn perform_syscall(&self, kind: Syscall) -> Result<()> {
        if let Some(machine) = &self.virtual_machine {
            return machine.perform_syscall(&self.tracee, kind);
        }
        match self.tracee.run_to_syscall(None)? {
            Stop::Syscall => Ok(()),
            stop => bail!("the loader was ended from outside: {stop:?}"),
        }
    }

    /// Handles a jump into code that is not executable yet. False if the fault is something else.
    fn enter_object(&mut self, registers: &mut Registers) -> Result<bool> {
        let address = registers.pc();
        let Some((start, area)) = self.space.find(address) else { return Ok(false) };
        let index = match area.source {
            Source::File { input, .. } => input,
            Source::Kernel => 0,
            Source::Zero => return Ok(false),
        };
        if area.protection & libc::PROT_EXEC as u32 == 0 {
            return Ok(false);
        }
        if self.inputs.files[index].is_glibc {
            return self.allow_execution(index, address, start, area);
        }
        let marker = self.bases[Region::Resolved] + self.resolvers.len() as u64 * RESOLVER_STRIDE;
        self.resolvers.push(address);
        self.relocated_before_resolvers.entry(index).or_insert_with(|| self.relocated.clone());
        self.resolver_arguments = arch::resolver_arguments(&self.tracee, registers)?;
        arch::return_from_call(&self.tracee, registers, marker)?;
        Ok(registers.pc().wrapping_sub(self.bases[Region::Loader]) < self.subject.loader.end)
    }

    /// Makes glibc's code at `address` executable. `area` holds it, and begins at `area_start`.
    ///
    /// The resolvers' results are stored, so the pages that run become conditions of the snapshot.
    fn allow_execution(
        &mut self,
        index: usize,
        address: u64,
        area_start: u64,
        area: Area,
    ) -> Result<bool> {
        let page = page_size();
        let find_page = |address: u64| area.part(address / page * page - area_start, page);
        let (start, range) = match self.traces_code_pages {
            true => (address / page * page, find_page(address)),
            false => (area_start, area),
        };
        let input = &mut self.inputs.files[index];
        if !self.executed.iter().any(|it| it.wrapping_sub(area_start) < area.length) {
            let symbols = input.elf.as_ref().context("libc is not an ELF file")?.symbols()?;
            if let Some(offset) = symbols.address("__libc_early_init") {
                self.early_init =
                    Some(self.tracee.set_breakpoint(self.objects[&index] + offset)?.address);
            }
        }
        // An instruction that crosses into the next page faults with its own address.
        let (start, range) = match self.executed.contains(&start) {
            true if self.traces_code_pages && start + page < area_start + area.length => {
                (start + page, find_page(start + page))
            }
            _ => (start, range),
        };
        if self.executed.contains(&start) {
            return Ok(false);
        }
        self.executed.push(start);
        let arguments = [start, range.length, area.protection.into(), 0, 0, 0];
        setup::inject(&self.tracee, libc::SYS_mprotect, arguments)?;
        if let Source::File { offset, .. } = range.source
            && self.traces_code_pages
        {
            let length = page.min(input.status.len().saturating_sub(offset));
            input.examined.push(Extent { offset, length });
        }
        Ok(true)
    }

    fn finish(mut self, initial: Memory) -> Result<Recording> {
        let mapped = self
            .objects
            .keys()
            .filter_map(|&index| self.inputs.files[index].elf.as_ref().map(|elf| (index, elf)));
        // The kernel places the program, but its thread-local data is among the libraries.
        let alignment = mapped.fold(page_size(), |largest, (index, elf)| match index {
            0 => largest
                .max(elf.segment(forelink_format::elf::PT_TLS).map_or(1, |tls| tls.alignment)),
            _ => largest.max(elf.alignment()),
        });
        if alignment > layout::LARGEST_ALIGNMENT || !alignment.is_power_of_two() {
            decline!("it asks for an alignment of {alignment} bytes");
        }
        let span = (self.bases[Region::Libraries] - self.lowest).next_multiple_of(alignment);
        self.bases[Region::Libraries] -= span;

        for (address, bytes) in &self.overwritten {
            self.tracee.write(*address, bytes)?;
        }
        let place = |address| layout::place(&self.bases, address);
        let areas = self.space.areas(place);
        let thread_pointer = match &self.virtual_machine {
            Some(machine) => machine.get_thread_pointer(&self.tracee)?,
            None => self.tracee.thread_pointer()?,
        };
        self.calls.extend(arch::unseen_call(thread_pointer));
        let thread_pointer = place(thread_pointer);
        if areas.iter().any(|area| area.place.region == Region::Discarded)
            || !matches!(thread_pointer.region, Region::Libraries | Region::Loader)
        {
            decline!("the loader kept its state at an address that forelink does not know");
        }
        let object = |(&index, &bias): (&usize, &u64)| match index {
            0 => (index, Region::Executable.at(0)),
            _ => (index, Region::Libraries.at(bias.wrapping_sub(self.bases[Region::Libraries]))),
        };
        Ok(Recording {
            bases: self.bases,
            span,
            alignment,
            objects: self.objects.iter().map(object).collect(),
            dirty: Memory::dirty(&self.tracee, &self.page_map, &self.bases, &areas)?,
            initial,
            areas,
            resolvers: self.resolvers.iter().map(|&address| place(address)).collect(),
            resolver_arguments: self.resolver_arguments,
            relocated_before_resolvers: self.relocated_before_resolvers,
            early_init: self.early_init.map(place),
            thread_pointer,
            reported_fields: self.reported_fields,
            keeps_library_cache: self.keeps_library_cache,
            unmaps_library_cache: self.unmaps_library_cache,
            calls_pread: self.calls_pread,
            calls: self.calls,
            intervals: self.intervals,
        })
    }
}
