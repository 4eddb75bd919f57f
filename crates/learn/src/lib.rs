//! Traces a workload into workload profiles. This crate stores nothing, and this file only hands
//! each event to the module for it.

mod boot;
mod files;
mod inject;
mod loads;
mod pages;
mod starts;
mod watch;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use forelink_trace::{Observer, SyscallStop, Tracee};

pub use boot::{BootRecorder, BootRecording};
use files::{Files, Reader};
pub use forelink_trace::Workload;
use inject::Injector;
pub use loads::Loads;
use pages::Pages;
use starts::Starts;
pub use starts::{Preparation, PrepareCallback, TracedStart, read_start_key};
pub use watch::trace_dlopen_calls;

/// One run of a workload.
#[derive(Default)]
pub struct WorkloadTrace {
    /// In the order of their first occurrence.
    pub starts: Vec<TracedStart>,
}

pub struct TraceOptions<'a> {
    pub cache: &'a Path,
    /// The runtime's image. With it each start is accelerated, so that only the pages that such a
    /// start reads are recorded.
    pub runtime: Option<&'a [u8]>,
    /// For a program's real path, the name that its recipes use.
    pub program_names: HashMap<PathBuf, PathBuf>,
    pub prepare: PrepareCallback<'a>,
}

struct Learner<'a> {
    starts: Starts<'a>,
    injector: Injector,
    files: Files,
}

/// An address space that runs a program with a recipe.
struct Process {
    /// Its index in [`Starts::programs`].
    program: usize,
    pages: Pages,
    loads: Option<Loads>,
}

impl Observer for Learner<'_> {
    type Space = Option<Process>;

    fn exec(&mut self, thread: &Tracee) -> Result<Self::Space> {
        let job = self.files.note_arguments(thread.pid());
        let Some(program) = self.starts.record_start(thread) else { return Ok(None) };
        let Preparation { loader, error, .. } = &self.starts.programs[program].preparation;
        let loads = loader.as_ref().and_then(|loader| Loads::watch(thread, loader));
        let remove_breakpoint = |_: &_| loads.iter().for_each(|loads| loads.leave(thread));
        let faults = self.injector.fault_descriptor(thread).inspect_err(remove_breakpoint)?;
        let pages = Pages::new(thread, Reader { program, job }, faults, &mut self.files);
        if let (Some(loader), None) = (loader, error) {
            self.injector.accelerate(thread, loader).inspect_err(remove_breakpoint)?;
        }
        Ok(Some(Process { program, pages, loads }))
    }

    fn fork(&mut self, parent: &Self::Space, _: &Tracee) -> Result<Self::Space> {
        Ok(parent.as_ref().map(|it| Process {
            program: it.program,
            pages: it.pages.forked(),
            loads: it.loads.clone(),
        }))
    }

    fn trap(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<bool> {
        let Some(Process { program, loads: Some(loads), .. }) = space else { return Ok(false) };
        let is_ours = loads.trap(thread)?;
        self.starts.programs[*program].profile.add_sequence(&loads.sequence);
        Ok(is_ours)
    }

    fn wants_syscalls(&self, space: &Self::Space) -> bool {
        space.is_some()
    }

    fn syscall(&mut self, space: &mut Self::Space, thread: &Tracee, at: SyscallStop) -> Result<()> {
        let Some(process) = space else { return Ok(()) };
        process.pages.syscall(thread, at, &mut self.files)
    }

    fn exit(&mut self, space: &mut Self::Space, thread: &Tracee, last: bool) -> Result<()> {
        if last { self.leave(space, thread) } else { Ok(()) }
    }

    fn leave(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<()> {
        if let Some(process) = space {
            process.pages.scan_all(thread, &mut self.files);
            process.loads.iter().for_each(|loads| loads.leave(thread));
        }
        Ok(())
    }
}

/// Runs `workload` once.
pub fn trace_workload(workload: Workload, options: TraceOptions) -> Result<WorkloadTrace> {
    let TraceOptions { cache, runtime, program_names, prepare } = options;
    let mut learner = Learner {
        starts: Starts::new(program_names, prepare),
        injector: Injector::new(cache, runtime)?,
        files: Files::new(cache),
    };
    workload.follow(&mut learner)?;
    let mut starts = learner.starts.programs;
    for (index, start) in starts.iter_mut().enumerate() {
        start.profile.files = learner.files.read_by(index);
    }
    Ok(WorkloadTrace { starts })
}
