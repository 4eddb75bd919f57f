//! Follows each process of a job through the phases of its start and of its `dlopen` calls.
//!
//! ld.so runs the constructors of one object after another. So one breakpoint on each object's first
//! constructor separates them, and only the last object of a load needs one on its return.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use forelink_format::name::{AUDIT_VARIABLE, Audit, MODE_VARIABLE, Mode};
use forelink_learn::{Loads, read_start_key};
use forelink_model::StartKey;
use forelink_record::{LoaderRegistry, LoaderTrust, arch};
use forelink_trace::arch::{BREAKPOINT_ADVANCE, EXIT_HANDLER_ARGUMENT, Registers};
use forelink_trace::{Observer, Pid, SyscallStop, Tracee};

use crate::accounts::{Accounts, Phase, ProgramTrace};
use crate::breakpoints::Breakpoints;
use crate::code_probe::{CodeProbe, SeccompCheck};
use crate::objects::{LoaderState, Object, ObjectList, read_loader_state};
use crate::timeout::Timeout;

/// A trap and its signal cost a thread about as much as this many system call stops.
const STOPS_PER_TRAP: u64 = 2;

#[derive(Clone)]
enum Event {
    /// `_dl_start` has returned.
    StartRelocated,
    FirstConstructor(Object),
    /// Of the last object of a load.
    LastConstructor,
    /// That constructor, which this thread runs, has returned.
    ConstructorReturn(Pid),
    ProgramEntry,
    /// `exit` calls `_dl_fini`.
    Destructors,
}

/// A start or a `dlopen` call whose constructors have not all run.
struct PendingLoad {
    /// The [`Object::dynamic`] of the object whose constructors end the load. `None` for the
    /// libraries of a start, which the program's entry point ends.
    root: Option<u64>,
    /// Where the last of those constructors returns to, once it has begun.
    return_address: Option<u64>,
    /// The objects whose first constructor is known only after relocation.
    unrelocated_objects: Vec<Object>,
    /// The phase of the thread when the load began.
    outer_phase: Phase,
}

/// An address space that runs on the stock loader, with breakpoints.
#[derive(Clone)]
struct Instrumentation {
    loader_base: u64,
    /// The address of `_r_debug`.
    debug_address: u64,
    entry_point: u64,
    breakpoints: Breakpoints<Event>,
    /// `None` before glibc 2.35.
    loads: Option<Loads>,
    list: ObjectList,
    probe: CodeProbe,
    is_left: bool,
}

pub struct Space {
    process: Pid,
    program_index: usize,
    instrumentation: Option<Instrumentation>,
}

pub struct Profiler<'a> {
    pub accounts: Accounts,
    loaders: &'a LoaderRegistry,
    timeout: Option<&'a Timeout>,
    is_loader_copy_stale: bool,
    seccomp: SeccompCheck,
    /// By a key without its directory.
    program_indices: HashMap<StartKey, usize>,
    /// For each thread, innermost last: a constructor can call `dlopen`.
    pending_loads: HashMap<Pid, Vec<PendingLoad>>,
}

impl<'a> Profiler<'a> {
    pub fn new(
        accounts: Accounts,
        loaders: &'a LoaderRegistry,
        timeout: Option<&'a Timeout>,
    ) -> Self {
        Profiler {
            accounts,
            loaders,
            timeout,
            is_loader_copy_stale: forelink_install::state() == forelink_install::State::Stale,
            seccomp: SeccompCheck::new(),
            program_indices: HashMap::new(),
            pending_loads: HashMap::new(),
        }
    }

    fn get_program(&mut self, index: usize) -> &mut ProgramTrace {
        &mut self.accounts.trace.programs[index]
    }

    fn count_start(&mut self, thread: &Tracee) -> Result<usize> {
        let found = read_start_key(thread).ok();
        let is_unreachable = found.is_none();
        let mut key = match found {
            Some((key, _)) => key,
            None => {
                let program = std::fs::read_link(format!("/proc/{}/exe", thread.pid()))?;
                StartKey { program, ..StartKey::default() }
            }
        };
        key.variables.retain(|variable| !Audit::is_variable(variable.as_bytes()));
        let programs = &mut self.accounts.trace.programs;
        let general_key = StartKey { directory: PathBuf::new(), ..key.clone() };
        let index = *self.program_indices.entry(general_key).or_insert_with(|| {
            programs.push(ProgramTrace { key, is_unreachable, ..ProgramTrace::default() });
            programs.len() - 1
        });
        programs[index].start_count += 1;
        Ok(index)
    }

    /// An error says why the loader cannot be measured, and leaves no breakpoint.
    fn instrument_start(&self, thread: &Tracee) -> Result<Instrumentation> {
        let vector: HashMap<u64, u64> = thread.auxiliary_vector()?.into_iter().collect();
        let loader_base = vector.get(&libc::AT_BASE).copied().filter(|&base| base != 0);
        let loader_base = loader_base.context("it has no dynamic loader")?;
        let environment = std::fs::read(format!("/proc/{}/environ", thread.pid()))?;
        let get_value = |name: &str| {
            let mut variables = environment.split(|&byte| byte == 0);
            variables.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        // The runtime must do these starts, and it compares the loader's code.
        if get_value(AUDIT_VARIABLE).is_some_and(|value| Audit::parse(value).is_some()) {
            bail!("`forelink run` has started it");
        }
        ensure!(
            Mode::parse(get_value(MODE_VARIABLE)) != Mode::Require,
            "{MODE_VARIABLE}=require forbids a stock start"
        );
        ensure!(!self.is_loader_copy_stale, "the loader's copy is stale; run `forelink refresh`");
        let entry_point = *vector.get(&libc::AT_ENTRY).context("it has no entry point")?;
        let mut registers = thread.registers()?;
        let program = PathBuf::from(format!("/proc/{}/exe", thread.pid()));
        let loader = &*self.loaders.find_loader(&program, LoaderTrust::Any)?;
        let loads = Loads::watch(thread, loader);
        if loads.is_none() && loader.ensure_mapped(thread, loader_base).is_err() {
            bail!("its loader is not a glibc loader that forelink understands");
        }
        // In the loader's copy this passes over the runtime. It fails only for a killed thread.
        registers.set_pc(loader_base + loader.entry);
        thread.set_registers(&registers)?;
        let mut breakpoints = Breakpoints::new();
        breakpoints.insert(thread, loader_base + loader.resume, None, Event::StartRelocated);
        let (list, probe, is_left) = Default::default();
        Ok(Instrumentation {
            loader_base,
            debug_address: loader_base + loader.debug,
            entry_point,
            breakpoints,
            loads,
            list,
            probe,
            is_left,
        })
    }

    /// Returns the new objects.
    fn update_objects(&mut self, trap: &mut Trap) -> Result<Vec<Object>> {
        let Instrumentation { loader_base, debug_address, list, breakpoints, .. } = trap.state;
        let program = &self.get_program(trap.program_index).key.program;
        let [added, removed] = list.update(trap.thread, *debug_address, *loader_base, program)?;
        removed.iter().for_each(|object| breakpoints.remove_owner(object.dynamic));
        Ok(added)
    }

    /// Sets a breakpoint on the first constructor of each of `objects`. Returns the first that has
    /// one, which is the last to be initialized unless the `dlopen` call's own object has none.
    fn watch_constructors(trap: &mut Trap, objects: Vec<Object>) -> Option<u64> {
        let mut root = None;
        for object in objects {
            let first = object.init_function;
            let first = first.or_else(|| Some(object.read_constructors(trap.thread)?[0]));
            let id = object.dynamic;
            if first.is_some_and(|address| {
                trap.insert(address, Some(id), Event::FirstConstructor(object))
            }) {
                root.get_or_insert(id);
            }
        }
        root
    }

    fn begin_load(&mut self, tid: Pid, root: Option<u64>, outer_phase: Phase) {
        let load = PendingLoad {
            root,
            return_address: None,
            unrelocated_objects: Vec::new(),
            outer_phase,
        };
        self.pending_loads.entry(tid).or_default().push(load);
    }

    fn end_load(&mut self, tid: Pid) {
        let loads = self.pending_loads.entry(tid).or_default();
        let phase = loads.pop().map_or(Phase::Main, |load| load.outer_phase);
        self.accounts.set_phase(tid, phase);
    }

    /// ld.so has called `_dl_debug_state`. Before glibc 2.41, relocation follows the last call.
    fn handle_loader_state(&mut self, trap: &mut Trap) -> Result<()> {
        let tid = trap.thread.pid();
        let Some(phase) = self.accounts.get_phase(tid).cloned() else { return Ok(()) };
        let state = read_loader_state(trap.thread, trap.state.debug_address)?;
        match (state, phase) {
            (_, Phase::Loader) => {}
            (LoaderState::Adding, outer_phase @ (Phase::Main | Phase::Constructors(_))) => {
                self.begin_load(tid, None, outer_phase);
                self.accounts.set_phase(tid, Phase::Dlopen(None));
            }
            // The load has failed.
            (LoaderState::Deleting, Phase::Dlopen(_)) => self.end_load(tid),
            (LoaderState::Consistent, phase) => {
                let objects = self.update_objects(trap)?;
                let load = self.pending_loads.get_mut(&tid).and_then(|loads| loads.last_mut());
                let Some(load) = load.filter(|_| phase == Phase::Dlopen(None)) else {
                    return Ok(());
                };
                if !objects.is_empty() {
                    self.accounts.set_dlopen_objects(tid, list_paths(&objects));
                }
                let (known, others) =
                    objects.into_iter().partition(|it| it.init_function.is_some());
                load.unrelocated_objects = others;
                load.root = Self::watch_constructors(trap, known);
                if load.root.is_none() {
                    self.end_load(tid);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_first_constructor(&mut self, trap: &mut Trap, object: Object) -> Result<()> {
        let tid = trap.thread.pid();
        let loads = self.pending_loads.entry(tid).or_default();
        let Some(load) = loads.last_mut() else { return Ok(()) };
        Self::watch_constructors(trap, std::mem::take(&mut load.unrelocated_objects));
        let is_last = load.root == Some(object.dynamic);
        self.accounts.set_phase(tid, Phase::Constructors(object.path.clone()));
        if is_last {
            match object.read_constructors(trap.thread) {
                Some([first, last])
                    if first != last
                        && trap.insert(last, Some(object.dynamic), Event::LastConstructor) => {}
                _ => self.watch_return(trap)?,
            }
        }
        Ok(())
    }

    fn watch_return(&mut self, trap: &mut Trap) -> Result<()> {
        let (tid, mut caller) = (trap.thread.pid(), trap.registers);
        arch::return_from_call(trap.thread, &mut caller, 0)?;
        let load = self.pending_loads.get_mut(&tid).and_then(|loads| loads.last_mut());
        let Some(load) = load else { return Ok(()) };
        load.return_address = Some(caller.pc());
        if !trap.insert(caller.pc(), None, Event::ConstructorReturn(tid)) {
            self.end_load(tid);
        }
        Ok(())
    }

    fn handle_program_entry(&mut self, trap: &mut Trap) -> Result<()> {
        let tid = trap.thread.pid();
        self.pending_loads.remove(&tid);
        self.accounts.set_phase(tid, Phase::Tracer);
        let program = &mut self.accounts.trace.programs[trap.program_index];
        program.has_entered = true;
        let objects = &trap.state.list.objects;
        let start_count = program.starts.objects.len().min(objects.len());
        let (own, libraries) = objects[..start_count].split_first().context("it has no objects")?;
        let own = vec![own.clone()];
        let probe =
            CodeProbe::arm(trap.thread, &self.seccomp, libraries, &mut program.used_libraries);
        trap.state.probe = probe?;
        self.accounts.set_phase(tid, Phase::Main);
        let exit_handler = arch::call_arguments(&trap.registers)[EXIT_HANDLER_ARGUMENT];
        trap.insert(exit_handler, None, Event::Destructors);
        if let root @ Some(_) = Self::watch_constructors(trap, own) {
            self.begin_load(tid, root, Phase::Main);
        }
        Ok(())
    }

    fn handle_event(&mut self, trap: &mut Trap, event: Event) -> Result<()> {
        match event {
            Event::StartRelocated => {
                let objects = self.update_objects(trap)?;
                self.get_program(trap.program_index).starts.objects = list_paths(&objects);
                self.accounts.set_phase(trap.thread.pid(), Phase::Main);
                trap.insert(trap.state.entry_point, None, Event::ProgramEntry);
                Self::watch_constructors(trap, objects.into_iter().skip(1).collect());
                self.begin_load(trap.thread.pid(), None, Phase::Main);
            }
            Event::FirstConstructor(object) => self.handle_first_constructor(trap, object)?,
            Event::LastConstructor => self.watch_return(trap)?,
            Event::ConstructorReturn(tid) => {
                self.handle_constructor_return(tid, trap.registers.pc())
            }
            Event::ProgramEntry => self.handle_program_entry(trap)?,
            Event::Destructors => {
                let used = &mut self.get_program(trap.program_index).used_libraries;
                std::mem::take(&mut trap.state.probe).collect_used(trap.thread, used);
            }
        }
        Ok(())
    }

    /// If the last constructor calls `dlopen`, one of the inner load's returns to the same address
    /// first. The rest of the outer constructor then counts as the program's own work.
    fn handle_constructor_return(&mut self, tid: Pid, address: u64) {
        let loads = self.pending_loads.entry(tid).or_default();
        match loads.iter().position(|load| load.return_address == Some(address)) {
            Some(index) if index + 1 < loads.len() => {
                let outer_phase = loads.remove(index).outer_phase;
                loads[index].outer_phase = outer_phase;
            }
            Some(_) => self.end_load(tid),
            None => {}
        }
    }

    fn collect_used_libraries(&mut self, space: &mut Space, thread: &Tracee) {
        if let Some(state) = &mut space.instrumentation {
            let used = &mut self.get_program(space.program_index).used_libraries;
            state.probe.collect_used(thread, used);
        }
    }

    fn add_process(&mut self, process: Pid, program_index: usize) {
        self.accounts.add_process(process, program_index);
        self.timeout.inspect(|timeout| timeout.add_process(process));
    }
}

fn list_paths(objects: &[Object]) -> Vec<Arc<Path>> {
    objects.iter().map(|object| object.path.clone()).collect()
}

/// A thread that is stopped at a breakpoint.
struct Trap<'a> {
    thread: &'a Tracee,
    registers: Registers,
    program_index: usize,
    state: &'a mut Instrumentation,
}

impl Trap<'_> {
    fn insert(&mut self, address: u64, owner: Option<u64>, event: Event) -> bool {
        self.state.breakpoints.insert(self.thread, address, owner, event)
    }
}

impl Observer for Profiler<'_> {
    type Space = Space;

    const WAITS_FOR_TERMINATION: bool = true;

    fn exec(&mut self, thread: &Tracee) -> Result<Space> {
        let (process, program_index) = (thread.pid(), self.count_start(thread)?);
        self.pending_loads.remove(&process);
        self.accounts.count_stops(process, 2);
        self.accounts.set_program(process, program_index);
        let instrumentation = self.instrument_start(thread);
        match &instrumentation {
            Ok(_) => self.accounts.set_phase(process, Phase::Loader),
            Err(error) => {
                self.get_program(program_index).unmeasured_reason = Some(format!("{error:#}"))
            }
        }
        Ok(Space { process, program_index, instrumentation: instrumentation.ok() })
    }

    fn fork(&mut self, parent: &Space, child: &Tracee) -> Result<Space> {
        let Space { program_index, ref instrumentation, .. } = *parent;
        self.add_process(child.pid(), program_index);
        self.accounts.count_stops(child.pid(), 2);
        Ok(Space { process: child.pid(), program_index, instrumentation: instrumentation.clone() })
    }

    fn thread(&mut self, space: &mut Space, thread: &Tracee) -> Result<()> {
        let (process, tid) = (space.process, thread.pid());
        match std::fs::exists(format!("/proc/{process}/task/{tid}")) {
            Ok(true) => self.accounts.add_thread(tid, process, space.program_index, 0),
            _ => self.add_process(tid, space.program_index),
        }
        self.accounts.count_stops(tid, 2);
        Ok(())
    }

    fn trap(&mut self, space: &mut Space, thread: &Tracee) -> Result<bool> {
        let Space { program_index, instrumentation: Some(ref mut state), .. } = *space else {
            return Ok(false);
        };
        let mut registers = thread.registers()?;
        registers.set_pc(registers.pc().wrapping_sub(BREAKPOINT_ADVANCE));
        self.accounts.count_stops(thread.pid(), STOPS_PER_TRAP);
        let trap = &mut Trap { thread, registers, program_index, state };
        if let Some(loads) = &mut trap.state.loads
            && loads.trap(thread)?
        {
            self.get_program(program_index).profile.add_sequence(&loads.sequence);
            if !trap.state.is_left {
                // After an error the tracer would rewind the thread to the breakpoint.
                let _ = self.handle_loader_state(trap);
            }
            return Ok(true);
        }
        let Some(events) = trap.state.breakpoints.take_events(thread, registers.pc())? else {
            return Ok(false);
        };
        thread.set_registers(&registers)?;
        for event in events {
            self.handle_event(trap, event)?;
        }
        Ok(true)
    }

    fn wants_syscalls(&self, _: &Space) -> bool {
        true
    }

    fn syscall(&mut self, space: &mut Space, thread: &Tracee, stop: SyscallStop) -> Result<()> {
        let number = thread.registers()?.syscall_number();
        self.accounts.track_syscall(thread.pid(), number, stop);
        if stop == SyscallStop::Entry && [libc::SYS_execve, libc::SYS_execveat].contains(&number) {
            self.collect_used_libraries(space, thread);
        }
        Ok(())
    }

    fn exit(&mut self, space: &mut Space, thread: &Tracee, is_last: bool) -> Result<()> {
        self.accounts.count_stops(thread.pid(), 1);
        self.accounts.set_phase(thread.pid(), Phase::Main);
        if is_last {
            self.collect_used_libraries(space, thread);
        }
        Ok(())
    }

    fn leave(&mut self, space: &mut Space, thread: &Tracee) -> Result<()> {
        self.collect_used_libraries(space, thread);
        if let Some(state) = &mut space.instrumentation {
            state.is_left = true;
            state.breakpoints.clear_all(thread);
            state.loads.iter().for_each(|loads| loads.leave(thread));
        }
        // What it does from now on counts as a wait of the processes that depend on it.
        self.accounts.end_threads(Some(space.process));
        Ok(())
    }

    fn end_thread(&mut self, tid: Pid) {
        self.pending_loads.remove(&tid);
        self.accounts.end_thread(tid);
    }
}
