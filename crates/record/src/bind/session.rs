//! Has the real loader start a program and load libraries into it, with none of their code run.
//!
//! The process gets an auditor's hook just as the runtime gives it one, which proves that this
//! loader calls it. The hook's address faults, and there each new object loses its right to execute.
//! A call into such an object, to a constructor or a resolver, then returns zero at once.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use forelink_check::arch::page_size;
use forelink_format::bindings::link_map::{BIAS, INFO, NEXT, PREVIOUS};
use forelink_format::bindings::{Interface, ON_OPEN, Offsets};
use forelink_format::elf::*;
use forelink_format::name::PRELOAD_FILE;
use forelink_trace::arch::{BREAKPOINT_ADVANCE, Registers};
use forelink_trace::{Signal, Stop, emulator};
use zerocopy::IntoBytes;

use super::maps::{self, Maps};
use super::object::Mapped;
use crate::executable::correct_program_link;
use crate::inputs::Inputs;
use crate::record::{Subject, Traced, classify, inject};
use crate::{arch, decline};

/// Offsets in the scratch memory, which cannot execute.
const HOOK: u64 = 256;
const RETURN: u64 = 264;
const ARGUMENT: u64 = 512;
const SCRATCH_SIZE: u64 = ARGUMENT + libc::PATH_MAX as u64 + 1;
/// ld.so and libc use the program's own versions of these, which may not run here.
const ALLOCATOR: [&str; 4] = ["malloc", "calloc", "realloc", "free"];

pub struct Session<'a> {
    subject: Subject<'a>,
    pub inputs: &'a mut Inputs,
    pub tracee: Traced,
    vector: HashMap<u64, u64>,
    scratch: u64,
    /// Where `_dl_start` returned.
    started: Option<Registers>,
    maps: Option<(Maps, Offsets)>,
    /// By link map.
    pub objects: HashMap<u64, Rc<Mapped>>,
    /// The link maps of the latest load, in order.
    pub fresh: Vec<u64>,
    /// How long the process ran during the latest call.
    pub spent: Duration,
    libc: Option<Rc<Mapped>>,
    stops_at_hook: bool,
}

impl<'a> Session<'a> {
    /// Runs the loader up to the first constructor.
    pub fn start(subject: Subject<'a>, inputs: &'a mut Inputs, bind_now: bool) -> Result<Self> {
        let mut session = Session::launch(subject, inputs, bind_now)?;
        session.started = Some(session.run()?);
        session.maps.with_context(maps::unknown)?;
        Ok(session)
    }

    /// Runs the loader only up to its first call of the hook.
    pub fn observe_offsets(subject: Subject) -> Result<Offsets> {
        let mut inputs = Inputs::new(subject.program)?;
        let mut session = Session::launch(subject, &mut inputs, false)?;
        session.stops_at_hook = true;
        session.run()?;
        Ok(session.maps.with_context(maps::unknown)?.1)
    }

    fn launch(subject: Subject<'a>, inputs: &'a mut Inputs, bind_now: bool) -> Result<Self> {
        subject.vet()?;
        let Some(auditors) = subject.loader.auditors else {
            decline!("bindings need glibc 2.35 or later")
        };
        if Path::new(OsStr::from_bytes(PRELOAD_FILE.to_bytes())).exists() {
            decline!("{} exists", PRELOAD_FILE.to_string_lossy());
        }
        let mut command = emulator::command(&subject.program.get_executable()?);
        // Nothing can be read from or written to a directory, and an image may have no /dev/null.
        let nowhere = || std::fs::File::open("/").map(Stdio::from);
        command.env_clear().stdin(nowhere()?).stdout(nowhere()?).stderr(nowhere()?);
        for variable in subject.variables {
            let mut parts = variable.as_bytes().splitn(2, |&it| it == b'=').map(OsStr::from_bytes);
            command.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        }
        let tracee = Traced::launch(command.envs(bind_now.then_some(("LD_BIND_NOW", "1"))))?;
        let running = match emulator::is_emulated() {
            true => subject.program.path.metadata(),
            false => subject.program.stat_executed_file(&tracee),
        };
        inputs.files[0].ensure_same(&running?)?;
        let vector: HashMap<u64, u64> = tracee.auxiliary_vector()?.into_iter().collect();
        if vector[&libc::AT_SECURE] != 0 {
            decline!("the kernel starts it with more privileges, and those take the stock path");
        }
        let base = vector[&libc::AT_BASE];
        subject.loader.ensure_mapped(&tracee, base)?;

        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let scratch = inject(&tracee, libc::SYS_mmap, [0, SCRATCH_SIZE, writable, flags, !0, 0])?;
        let mut interface = Interface::default();
        interface[ON_OPEN] = scratch + HOOK;
        tracee.write(scratch, interface.as_bytes())?;
        tracee.write(base + auditors, [scratch, 1].as_bytes())?;
        tracee.set_breakpoint(base + subject.loader.resume)?;
        let mut registers = tracee.registers()?;
        // In the loader's copy this passes over the runtime.
        registers.set_pc(base + subject.loader.entry);
        tracee.set_registers(&registers)?;

        let (objects, fresh, started, maps, libc, spent) = Default::default();
        let session = Session {
            stops_at_hook: false,
            subject,
            inputs,
            tracee,
            vector,
            scratch,
            started,
            maps,
            objects,
            fresh,
            libc,
            spent,
        };
        session.disarm_program()?;
        Ok(session)
    }

    pub fn maps(&self) -> (Maps, Offsets) {
        self.maps.expect("a session has them once it has started")
    }

    /// Returns the handle, which is zero if it failed.
    pub fn open(&mut self, path: &Path, mode: i32) -> Result<u64> {
        let path = [path.as_os_str().as_bytes(), b"\0"].concat();
        if path.len() as u64 > SCRATCH_SIZE - ARGUMENT {
            return Ok(0);
        }
        self.tracee.write(self.scratch + ARGUMENT, &path)?;
        self.call("dlopen", [self.scratch + ARGUMENT, mode as u64])
    }

    pub fn close(&mut self, handle: u64) -> Result<()> {
        self.call("dlclose", [handle, 0]).map(drop)
    }

    fn call(&mut self, function: &str, arguments: [u64; 2]) -> Result<u64> {
        let (mut registers, function) = (self.started.expect("it has"), self.in_libc(function)?);
        arch::begin_call(&self.tracee, &mut registers, function, arguments, self.scratch + RETURN)?;
        self.tracee.set_registers(&registers)?;
        (self.fresh, self.spent) = Default::default();
        let result = self.run()?.result();
        let loaded = self.maps().0.all(&self.tracee)?;
        self.objects.retain(|map, _| loaded.contains(map));
        Ok(result)
    }

    fn in_libc(&self, name: &str) -> Result<u64> {
        let found = self.libc.as_ref().and_then(|it| Some(it.bias + it.symbols.address(name)?));
        found.with_context(|| crate::Declined("it does not use this system's libc".into()))
    }

    /// Runs until `_dl_start` or a call of ours returns.
    fn run(&mut self) -> Result<Registers> {
        let resume = self.vector[&libc::AT_BASE] + self.subject.loader.resume;
        loop {
            let (since, stop) = (Instant::now(), self.run_to_signal()?);
            self.spent += since.elapsed();
            let signal = match stop {
                Stop::Signal(signal) => signal,
                Stop::Exited(_) => decline!("the loader cannot start it; run it to see why"),
                stop => bail!("the loader was ended from outside: {stop:?}"),
            };
            let mut registers = self.tracee.registers()?;
            let pc = registers.pc();
            match signal {
                Signal::SIGTRAP if pc - BREAKPOINT_ADVANCE == resume => return Ok(registers),
                Signal::SIGSEGV if pc == self.scratch + RETURN => return Ok(registers),
                Signal::SIGSEGV if pc == self.scratch + HOOK => {
                    let [map, _, cookie] = arch::call_arguments(&registers);
                    if self.stops_at_hook {
                        return self.observe_maps(map, cookie).map(|_| registers);
                    }
                    self.opened(map, cookie)?;
                    arch::return_from_call(&self.tracee, &mut registers, 0)?;
                }
                Signal::SIGSEGV => self.turn_away(&mut registers)?,
                Signal::SIGWINCH | Signal::SIGTSTP | Signal::SIGCONT => {}
                Signal::SIGBUS | Signal::SIGILL | Signal::SIGABRT | Signal::SIGTRAP => {
                    decline!("the loader crashed with {signal}; a library may be damaged")
                }
                _ => bail!("the loader was interrupted by {signal}"),
            }
            self.tracee.set_registers(&registers)?;
        }
    }

    /// A copy of the program has another path, which ld.so would take for `$ORIGIN`.
    fn run_to_signal(&self) -> Result<Stop> {
        if !self.subject.program.is_executed_as_copy() {
            return self.tracee.run(None);
        }
        loop {
            let stop = self.tracee.run_to_syscall(None)?;
            let Stop::Syscall = stop else { return Ok(stop) };
            let registers = self.tracee.registers()?;
            let (number, arguments) = (registers.syscall_number(), registers.syscall_arguments());
            let stop = self.tracee.run_to_syscall(None)?;
            let Stop::Syscall = stop else { return Ok(stop) };
            correct_program_link(
                &self.tracee,
                classify(number, arguments),
                arguments,
                self.subject.program,
            )?;
        }
    }

    /// Answers a call into code that may not run.
    fn turn_away(&self, registers: &mut Registers) -> Result<()> {
        let pc = registers.pc();
        let holds_pc = |it: &&Rc<Mapped>| it.elf.span().contains(&pc.wrapping_sub(it.bias));
        let Some(object) = self.objects.values().find(holds_pc).filter(|it| !it.is_glibc) else {
            decline!("the loader crashed with SIGSEGV; a library may be damaged")
        };
        let symbols = (0..).zip(&object.symbols.entries);
        let mut names = symbols.filter(|(_, it)| object.bias.wrapping_add(it.value) == pc);
        let allocator = names.find_map(|(index, _)| {
            ALLOCATOR.into_iter().find(|it| it.as_bytes() == object.symbols.name(index))
        });
        match allocator {
            Some(name) => registers.set_pc(self.in_libc(name)?),
            None => arch::return_from_call(&self.tracee, registers, 0)?,
        }
        Ok(())
    }

    /// Finds the offsets from the arguments of the first hook, and returns the program's link map.
    fn observe_maps(&mut self, map: u64, cookie: u64) -> Result<u64> {
        let mut program = map;
        while let previous @ 1.. = self.tracee.read_word(program + PREVIOUS)? {
            program = previous;
        }
        let maps = Maps::observe(&self.tracee, program)?;
        let offsets = Offsets {
            auditors: self.subject.loader.auditors.unwrap_or(0),
            segments: maps.segments,
            scope: maps.scope,
            cookie: cookie.wrapping_sub(map),
            ..Offsets::default()
        };
        self.maps = Some((maps, offsets));
        Ok(program)
    }

    fn opened(&mut self, map: u64, cookie: u64) -> Result<()> {
        if self.maps.is_none() {
            let program = self.observe_maps(map, cookie)?;
            self.add(program, 0, false)?;
            // To turn BTI on, ld.so has made the program executable again.
            self.disarm_program()?;
            let loader = self.inputs.opened(b"", &self.subject.loader.real, self.subject.loader)?;
            self.add(self.tracee.read_word(program + NEXT)?, loader, true)?;
        }
        let (_, offsets) = self.maps();
        if cookie != map.wrapping_add(offsets.cookie) {
            return Err(maps::unknown().into());
        }
        let segments = self.tracee.read_word(map + offsets.segments)?;
        if self.vector.get(&libc::AT_SYSINFO_EHDR) == Some(&(segments / page_size() * page_size()))
        {
            return Ok(());
        }
        let name = maps::name(&self.tracee, map)?;
        let input =
            self.inputs.opened(&name, OsStr::from_bytes(&name).as_ref(), self.subject.loader)?;
        let object = self.add(map, input, self.inputs.files[input].is_glibc)?;
        if !object.is_glibc {
            return self.disarm(&object.elf, object.bias);
        }
        if object.symbols.address("__libc_early_init").is_some() {
            self.libc = Some(object);
        }
        Ok(())
    }

    fn add(&mut self, map: u64, input: usize, is_glibc: bool) -> Result<Rc<Mapped>> {
        let bias = self.tracee.read_word(map + BIAS)?;
        let object = Rc::new(Mapped::new(&self.inputs.files[input], bias, is_glibc)?);
        let entry = self.tracee.read_word(map + INFO + 8 * DT_SYMTAB)?;
        if self.tracee.read_word(entry).ok() != Some(DT_SYMTAB) {
            return Err(maps::unknown().into());
        }
        object.ensure_mapped(&self.tracee)?;
        self.objects.insert(map, object.clone());
        self.fresh.push(map);
        Ok(object)
    }

    fn disarm_program(&self) -> Result<()> {
        let elf = &self.subject.program.elf;
        let headers = elf.segment(PT_PHDR).map_or(0, |it| it.address);
        self.disarm(elf, self.vector[&libc::AT_PHDR].wrapping_sub(headers))
    }

    fn disarm(&self, elf: &crate::elf::ElfFile, bias: u64) -> Result<()> {
        for code in loads(&elf.segments).filter(|it| it.flags & PF_X != 0) {
            let start = code.address / page_size() * page_size();
            let protection = u64::from(code.protection()) & !(libc::PROT_EXEC as u64);
            let arguments = [bias.wrapping_add(start), code.end() - start, protection, 0, 0, 0];
            inject(&self.tracee, libc::SYS_mprotect, arguments)?;
        }
        Ok(())
    }
}
