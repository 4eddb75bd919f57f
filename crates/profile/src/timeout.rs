//! Ends a job after a given time: `SIGTERM` for each of its processes, and later `SIGKILL`.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use forelink_trace::{Pid, ThreadStatus};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// The time between the two signals.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// A pidfd, since the id of a process that has been detached may be reused.
struct Process {
    pid: Pid,
    descriptor: OwnedFd,
}

impl Process {
    fn open(pid: Pid) -> Result<Process> {
        let id = rustix::process::Pid::from_raw(pid.as_raw()).context("the process id is 0")?;
        Ok(Process { pid, descriptor: pidfd_open(id, PidfdFlags::empty())? })
    }

    fn wait_for_exit(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], timeout.as_ref()) == Ok(1)
    }

    fn send_signal(&self, signal: Signal) {
        // This fails if the process has exited, or has become another user's.
        let _ = pidfd_send_signal(&self.descriptor, signal);
    }
}

fn read_parent(pid: Pid) -> Option<Pid> {
    ThreadStatus::read(pid).ok()?.get_parent().ok()
}

/// Appends the descendants of `processes`. The tracer does not see those of a detached process.
fn add_descendants(processes: &mut Vec<Arc<Process>>) {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for pid in pids.map(Pid::from_raw).filter(|&pid| pid != Pid::this()) {
        children.entry(read_parent(pid)).or_default().push(pid);
    }
    let known_pids: HashSet<_> = processes.iter().map(|process| process.pid).collect();
    let mut index = 0;
    while let Some(parent) = processes.get(index).cloned() {
        let pids = children.remove(&Some(parent.pid)).unwrap_or_default();
        let new_pids = pids.into_iter().filter(|pid| !known_pids.contains(pid));
        // Either id may have been reused before the descriptor was opened.
        let is_child = |child: &Process| {
            read_parent(child.pid) == Some(parent.pid) && !parent.wait_for_exit(Duration::ZERO)
        };
        let opened = new_pids.filter_map(|pid| Process::open(pid).ok());
        processes.extend(opened.filter(is_child).map(Arc::new));
        index += 1;
    }
}

pub struct Timeout {
    duration: Duration,
    root: Arc<Process>,
    /// Those that have had no signal yet.
    processes: Mutex<Vec<Arc<Process>>>,
    has_expired: AtomicBool,
}

impl Timeout {
    pub fn new(root: Pid, duration: Duration) -> Result<Timeout> {
        let root = Arc::new(Process::open(root).context("--timeout needs pidfd_open")?);
        let processes = vec![root.clone()].into();
        Ok(Timeout { duration, root, processes, has_expired: false.into() })
    }

    fn lock_processes(&self) -> MutexGuard<'_, Vec<Arc<Process>>> {
        self.processes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add_process(&self, pid: Pid) {
        let mut processes = self.lock_processes();
        if processes.len() == processes.capacity() {
            processes.retain(|process| !process.wait_for_exit(Duration::ZERO));
            let length = processes.len();
            processes.reserve(length);
        }
        processes.extend(Process::open(pid).ok().map(Arc::new));
    }

    pub fn has_expired(&self) -> bool {
        self.has_expired.load(Relaxed)
    }

    /// Returns once the command has exited in time, or all processes have been ended.
    pub fn enforce(&self) {
        let start_time = Instant::now();
        while let Some(remaining) = self.duration.checked_sub(start_time.elapsed()) {
            if self.root.wait_for_exit(remaining) {
                return;
            }
        }
        self.has_expired.store(true, Relaxed);
        let (expiry_time, mut signalled) = (Instant::now(), Vec::<Arc<Process>>::new());
        loop {
            // A process may have forked just before it got the signal.
            let signalled_count = signalled.len();
            let mut added = std::mem::take(&mut *self.lock_processes());
            added.retain(|process| !process.wait_for_exit(Duration::ZERO));
            let known_pids: HashSet<_> = signalled.iter().map(|process| process.pid).collect();
            signalled.extend(added.into_iter().filter(|it| !known_pids.contains(&it.pid)));
            add_descendants(&mut signalled);
            for process in &signalled[signalled_count..] {
                process.send_signal(Signal::TERM);
                process.send_signal(Signal::CONT);
            }
            if expiry_time.elapsed() >= GRACE_PERIOD {
                signalled.iter().for_each(|process| process.send_signal(Signal::KILL));
            }
            std::thread::sleep(POLL_PERIOD);
            signalled.retain(|process| !process.wait_for_exit(Duration::ZERO));
            let is_done = signalled.is_empty() && self.lock_processes().is_empty();
            if is_done || expiry_time.elapsed() >= 2 * GRACE_PERIOD {
                return;
            }
        }
    }
}
