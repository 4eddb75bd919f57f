//! Samples the scheduling state of a job's threads, to find what processor time does not show: how
//! long the whole job waits, and how much of it runs in parallel.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use forelink_trace::{Pid, arch};

use crate::usage::{read_first_number, read_thread_file};

const MIN_PERIOD: Duration = Duration::from_millis(1);
/// The period is at least this many times the processor time of a sample.
const PERIOD_FACTOR: u32 = 10;

/// What the sampler has seen of one thread.
#[derive(Default)]
pub struct Activity {
    /// Set by the tracer once it no longer follows the thread.
    pub is_ended: AtomicBool,
    pub sleep_ns: AtomicU64,
    active_count: AtomicU64,
    /// The samples in which it was active, and no older thread of its process was.
    leading_count: AtomicU64,
}

impl Activity {
    /// Returns the share of the thread's processor time that adds to its process's duration.
    pub fn get_serial_share(&self) -> f64 {
        match self.active_count.load(Relaxed) {
            0 => 1.0,
            active_count => self.leading_count.load(Relaxed) as f64 / active_count as f64,
        }
    }
}

pub struct SampledThread {
    pub tid: Pid,
    pub process: Pid,
    pub activity: Arc<Activity>,
}

#[derive(Default)]
pub struct Samples {
    /// The intervals in which all threads were blocked, other than on reads from storage.
    pub waits: Vec<Range<Instant>>,
    /// The time in which the job only waited for such reads. A repeated run finds them cached.
    pub storage_time: Duration,
    active_time: Duration,
    /// The same, times the number of active processes that had a processor.
    process_time: Duration,
}

impl Samples {
    /// Returns the mean number of processes that ran at once, while any did.
    pub fn get_parallelism(&self) -> f64 {
        match self.active_time.is_zero() {
            true => 1.0,
            false => self.process_time.div_duration_f64(self.active_time),
        }
    }

    pub fn get_wait_time(&self) -> Duration {
        self.waits.iter().map(|wait| wait.end - wait.start).sum()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Running, runnable, or stopped by the tracer.
    Active,
    Sleeping,
    ReadingStorage,
    /// Terminated, and not yet reaped by the tracer.
    Zombie,
}

/// `None` once the thread has been reaped.
fn read_state(tid: Pid) -> Option<State> {
    use libc::{SYS_fdatasync, SYS_fsync, SYS_msync, SYS_sync, SYS_syncfs};
    const SYNC_CALLS: [i64; 5] = [SYS_fdatasync, SYS_fsync, SYS_msync, SYS_sync, SYS_syncfs];
    let mut buffer = [0; 64];
    let text = read_thread_file(tid, "stat", &mut buffer)?;
    // The state follows the thread's name, which may itself hold parentheses.
    match text.get(text.iter().rposition(|&byte| byte == b')')? + 2)? {
        b'R' | b't' => Some(State::Active),
        b'Z' | b'X' => Some(State::Zombie),
        b'D' => Some(match read_first_number(tid, "syscall").map(|number| number as i64) {
            Some(call) if SYNC_CALLS.contains(&call) || arch::FORKS.contains(&call) => {
                State::Sleeping
            }
            _ => State::ReadingStorage,
        }),
        _ => Some(State::Sleeping),
    }
}

pub fn get_processor_count() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

pub fn get_thread_cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Into::into).unwrap_or_default()
}

/// Samples each thread that arrives in `new_threads`, until that channel is closed.
pub fn sample_threads(new_threads: Receiver<SampledThread>) -> Samples {
    let (mut samples, processor_count) = (Samples::default(), get_processor_count());
    let mut threads = Vec::from_iter(new_threads.recv());
    let (mut previous_time, mut period) = (Instant::now(), MIN_PERIOD);
    loop {
        std::thread::sleep(period);
        let (now, cpu_time) = (Instant::now(), get_thread_cpu_time());
        let interval = std::mem::replace(&mut previous_time, now)..now;
        let duration = interval.end - interval.start;
        let (mut active_processes, mut is_reading) = (HashSet::new(), false);
        let (mut sleeping_processes, mut zombie_processes) = (HashSet::new(), Vec::new());
        let mut has_ended_thread = false;
        let mut sample_thread = |SampledThread { tid, process, activity }: &SampledThread| {
            let state = (!activity.is_ended.load(Relaxed)).then(|| read_state(*tid)).flatten();
            match state {
                Some(State::Active) => {
                    activity.active_count.fetch_add(1, Relaxed);
                    let is_leading = active_processes.insert(*process);
                    activity.leading_count.fetch_add(is_leading.into(), Relaxed);
                }
                Some(State::Sleeping) => {
                    sleeping_processes.insert(*process);
                    activity.sleep_ns.fetch_add(duration.as_nanos() as u64, Relaxed);
                }
                Some(State::ReadingStorage) => is_reading = true,
                Some(State::Zombie) => zombie_processes.push(*process),
                None => has_ended_thread = true,
            }
            state.is_some()
        };
        threads.retain(&mut sample_thread);
        // These come last, since a parent may have blocked for a child that is this new.
        loop {
            match new_threads.try_recv() {
                Ok(thread) => threads.extend(Some(thread).filter(&mut sample_thread)),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return samples,
            }
        }
        // The parent of a process that has just ended is blocked only until the tracer has reaped it.
        // A leader that has exited before its other threads is no such process.
        let is_reaping = has_ended_thread
            || zombie_processes.iter().any(|process| !sleeping_processes.contains(process));
        if !active_processes.is_empty() {
            samples.active_time += duration;
            samples.process_time += duration * active_processes.len().min(processor_count) as u32;
        } else if is_reading {
            samples.storage_time += duration;
        } else if !is_reaping && !threads.is_empty() {
            match samples.waits.last_mut().filter(|last| last.end == interval.start) {
                Some(last) => last.end = interval.end,
                None => samples.waits.push(interval),
            }
        }
        period = MIN_PERIOD.max(get_thread_cpu_time().saturating_sub(cpu_time) * PERIOD_FACTOR);
    }
}
