//! Charges each thread's time to the program and the phase that it is in.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::Instant;

use forelink_model::{StartKey, WorkloadProfile};
use forelink_trace::{Pid, SyscallStop};

use crate::sampler::{Activity, SampledThread};
use crate::usage::{StopCost, Usage, is_trivial_call, read_cpu_ns};

/// Later slices are left out of the timeline.
pub const MAX_SLICE_COUNT: usize = 1_000_000;
/// The least number of stops between two samples of their cost.
const SAMPLE_INTERVAL: u64 = 12;

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// From `execve` to the first constructor.
    Loader,
    /// From the mapping of a `dlopen` call's first object to its first constructor. It holds the
    /// index in [`ProgramTrace::dlopens`] once that object is known.
    Dlopen(Option<usize>),
    Constructors(Arc<Path>),
    /// The program's own work.
    Main,
    /// System calls that the tracer injects.
    Tracer,
}

/// The sum of some loads: the starts of a program, or its `dlopen` calls for one library.
#[derive(Default)]
pub struct LoadTrace {
    pub count: u64,
    /// Of the latest one: the program or library, and then the other objects that it mapped.
    pub objects: Vec<Arc<Path>>,
    pub usage: Usage,
    /// The part of `usage` after the last file was closed.
    pub relocation: Usage,
}

/// All starts of one program with one set of loader variables.
#[derive(Default)]
pub struct ProgramTrace {
    /// With the program's real path, and the directory of its first start.
    pub key: StartKey,
    pub start_count: u64,
    /// Why the loader's time is missing for some start.
    pub unmeasured_reason: Option<String>,
    /// Whether its file is out of this process's reach.
    pub is_unreachable: bool,
    pub starts: LoadTrace,
    pub dlopens: Vec<LoadTrace>,
    pub constructors: HashMap<Arc<Path>, Usage>,
    pub usage: Usage,
    /// Whether some start has reached the program's entry point.
    pub has_entered: bool,
    pub used_libraries: HashSet<Arc<Path>>,
    pub profile: WorkloadProfile,
}

/// One thread's time in one phase.
pub struct Slice {
    pub process: Pid,
    pub tid: Pid,
    pub program_index: usize,
    pub phase: Phase,
    pub interval: Range<Instant>,
    pub usage: Usage,
}

/// A thread that is no longer followed.
pub struct EndedThread {
    /// Unlike a process id, this is never reused.
    pub process_index: usize,
    pub usage: Usage,
    pub serial_share: f64,
}

struct Thread {
    process: Pid,
    process_index: usize,
    program_index: usize,
    activity: Arc<Activity>,
    stop_count: u64,
    overhead_ns: u64,
    total: Usage,
    phase: Phase,
    phase_start: (Instant, Usage),
    /// The reading at the phase's latest `close`.
    mapping_end: Option<Usage>,
    /// The processor time at the entry to a call that is sampled for the cost of a stop.
    entry_cpu_ns: Option<u64>,
}

impl Thread {
    fn read_usage(&self, tid: Pid) -> Usage {
        Usage {
            cpu_ns: read_cpu_ns(tid).unwrap_or(self.phase_start.1.cpu_ns),
            stop_count: self.stop_count,
            overhead_ns: self.overhead_ns,
            sleep_ns: self.activity.sleep_ns.load(Relaxed),
        }
    }
}

#[derive(Default)]
pub struct JobTrace {
    /// The command's own program comes first.
    pub programs: Vec<ProgramTrace>,
    pub threads: Vec<EndedThread>,
    pub process_count: usize,
    /// `None` unless a timeline was requested.
    pub slices: Option<Vec<Slice>>,
}

pub struct Accounts {
    pub trace: JobTrace,
    threads: HashMap<Pid, Thread>,
    /// For the latest process with each id.
    process_indices: HashMap<Pid, usize>,
    sampler: Sender<SampledThread>,
    stop_cost: StopCost,
    /// The stops since [`Self::stop_cost`] got a sample.
    unsampled_stop_count: u64,
}

impl Accounts {
    pub fn new(sampler: Sender<SampledThread>, records_slices: bool) -> Accounts {
        let trace = JobTrace { slices: records_slices.then(Vec::new), ..JobTrace::default() };
        let (threads, process_indices, stop_cost) = Default::default();
        Accounts {
            trace,
            threads,
            process_indices,
            sampler,
            stop_cost,
            unsampled_stop_count: SAMPLE_INTERVAL,
        }
    }

    pub fn add_process(&mut self, process: Pid, program_index: usize) {
        self.process_indices.remove(&process);
        self.add_thread(process, process, program_index, 0);
    }

    /// Starts to account for `tid`, from the reading `cpu_ns` on.
    pub fn add_thread(&mut self, tid: Pid, process: Pid, program_index: usize, cpu_ns: u64) {
        self.end_thread(tid);
        let process_index = *self.process_indices.entry(process).or_insert_with(|| {
            self.trace.process_count += 1;
            self.trace.process_count - 1
        });
        let activity = Arc::new(Activity::default());
        // This fails only if the sampler has panicked, which joining it reports.
        let _ = self.sampler.send(SampledThread { tid, process, activity: activity.clone() });
        let thread = Thread {
            process,
            process_index,
            program_index,
            activity,
            stop_count: 0,
            overhead_ns: 0,
            total: Usage::default(),
            phase: Phase::Main,
            phase_start: (Instant::now(), Usage { cpu_ns, ..Usage::default() }),
            mapping_end: None,
            entry_cpu_ns: None,
        };
        self.threads.insert(tid, thread);
    }

    /// Handles an `execve` of `process`.
    pub fn set_program(&mut self, process: Pid, program_index: usize) {
        if self.threads.contains_key(&process) {
            self.set_phase(process, Phase::Main);
            self.threads.entry(process).and_modify(|it| it.program_index = program_index);
        } else {
            self.add_thread(process, process, program_index, read_cpu_ns(process).unwrap_or(0));
        }
    }

    pub fn count_stops(&mut self, tid: Pid, count: u64) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.stop_count += count;
        thread.overhead_ns += count * self.stop_cost.ns;
        self.unsampled_stop_count += count;
    }

    pub fn track_syscall(&mut self, tid: Pid, number: i64, stop: SyscallStop) {
        self.count_stops(tid, 1);
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let entry_cpu_ns = thread.entry_cpu_ns.take();
        if stop == SyscallStop::Entry {
            if is_trivial_call(number) && self.unsampled_stop_count >= SAMPLE_INTERVAL {
                (thread.entry_cpu_ns, self.unsampled_stop_count) = (read_cpu_ns(tid), 0);
            }
            return;
        }
        if let Some(sample_ns) = entry_cpu_ns.and_then(|it| read_cpu_ns(tid)?.checked_sub(it)) {
            self.stop_cost.add_sample(sample_ns);
        }
        if number == libc::SYS_close && matches!(thread.phase, Phase::Loader | Phase::Dlopen(_)) {
            thread.mapping_end = Some(thread.read_usage(tid));
        }
    }

    pub fn get_phase(&self, tid: Pid) -> Option<&Phase> {
        self.threads.get(&tid).map(|thread| &thread.phase)
    }

    /// Tells the [`Phase::Dlopen`] of `tid` which `objects` it has mapped.
    pub fn set_dlopen_objects(&mut self, tid: Pid, objects: Vec<Arc<Path>>) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let dlopens = &mut self.trace.programs[thread.program_index].dlopens;
        let index = dlopens.iter().position(|it| it.objects == objects).unwrap_or_else(|| {
            dlopens.push(LoadTrace { objects, ..LoadTrace::default() });
            dlopens.len() - 1
        });
        thread.phase = Phase::Dlopen(Some(index));
    }

    /// Ends the current phase of `tid`, and charges it.
    pub fn set_phase(&mut self, tid: Pid, next_phase: Phase) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let (now, reading) = (Instant::now(), thread.read_usage(tid));
        let (start_time, start_reading) =
            std::mem::replace(&mut thread.phase_start, (now, reading));
        let phase = std::mem::replace(&mut thread.phase, next_phase);
        let (usage, mapping_end) = (reading - start_reading, thread.mapping_end.take());
        let program = &mut self.trace.programs[thread.program_index];
        let load = match &phase {
            Phase::Tracer => return,
            Phase::Loader => Some(&mut program.starts),
            Phase::Dlopen(index) => index.map(|index| &mut program.dlopens[index]),
            Phase::Constructors(path) => {
                *program.constructors.entry(path.clone()).or_default() += usage;
                None
            }
            Phase::Main => None,
        };
        if let Some(load) = load {
            load.count += 1;
            load.usage += usage;
            load.relocation += reading - mapping_end.unwrap_or(reading);
        }
        program.usage += usage;
        thread.total += usage;
        if let Some(slices) = self.trace.slices.as_mut().filter(|it| it.len() < MAX_SLICE_COUNT) {
            let Thread { process, program_index, .. } = *thread;
            let interval = start_time..now;
            slices.push(Slice { process, tid, program_index, phase, interval, usage });
        }
    }

    pub fn end_thread(&mut self, tid: Pid) {
        self.set_phase(tid, Phase::Main);
        let Some(thread) = self.threads.remove(&tid) else { return };
        thread.activity.is_ended.store(true, Relaxed);
        self.trace.threads.push(EndedThread {
            process_index: thread.process_index,
            usage: thread.total,
            serial_share: thread.activity.get_serial_share(),
        });
    }

    /// Also closes the sampler's channel.
    pub fn finish_trace(mut self) -> JobTrace {
        self.end_threads(None);
        self.trace
    }

    /// Ends the threads of `process`, or all threads.
    pub fn end_threads(&mut self, process: Option<Pid>) {
        let threads = self.threads.iter().filter(|it| process.is_none_or(|id| it.1.process == id));
        for tid in Vec::from_iter(threads.map(|(&tid, _)| tid)) {
            self.end_thread(tid);
        }
    }
}
