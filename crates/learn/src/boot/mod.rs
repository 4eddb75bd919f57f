//! Observes a whole boot without tracing, stopping or changing any process.
//!
//! fanotify reports each `open` after it has happened, `/proc` tells which start made it, and at
//! the end the page cache tells which pages of those files were read. Whatever escapes this, such
//! as a process that has exited before its event is read, is only missing from the profiles.

mod processes;
mod read_ahead;
mod resident;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use forelink_model::{StartKey, WorkloadProfile};
use forelink_trace::Pid;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use processes::Processes;
use read_ahead::ReadAheadGuard;

/// The file systems of these directories are watched. A pending event keeps its mount busy, so
/// those that a boot might unmount again are left out.
const WATCHED_DIRECTORIES: [&str; 6] = ["/", "/usr", "/usr/local", "/etc", "/opt", "/var"];

pub struct BootRecording {
    /// In the order of their first occurrence.
    pub starts: Vec<(StartKey, WorkloadProfile)>,
    pub warnings: Vec<String>,
}

pub struct BootRecorder {
    events: Fanotify,
    /// Becomes ready whenever the mount table changes.
    mount_table: File,
    processes: Processes,
    /// Becomes ready on SIGTERM, which is blocked until the read-ahead is restored.
    termination: SignalFd,
    read_ahead: ReadAheadGuard,
}

impl BootRecorder {
    /// Events are queued from here on. `finished_programs` have run earlier in this boot.
    ///
    /// Any other thread of this process must block SIGTERM.
    pub fn start(cache: &Path, finished_programs: &[PathBuf]) -> Result<BootRecorder> {
        // With O_NONBLOCK, reading an event never waits for a lease on its file.
        let file_flags = EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK;
        let flags = InitFlags::FAN_CLASS_NOTIF | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
        let events = Fanotify::init(flags, file_flags).context(
            "cannot use fanotify, which needs CONFIG_FANOTIFY and root outside a container",
        )?;
        let mount_table =
            File::open("/proc/self/mountinfo").context("cannot read the mount table")?;
        let signals = SigSet::from(Signal::SIGTERM);
        let termination = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
        signals.thread_block()?;
        let (processes, read_ahead) = (Processes::new(cache), ReadAheadGuard::lower_all());
        let mut recorder = BootRecorder { events, mount_table, processes, termination, read_ahead };
        recorder.watch_file_systems()?;
        recorder.processes.add_running()?;
        for program in finished_programs {
            recorder.processes.add_finished(program);
        }
        Ok(recorder)
    }

    fn watch_file_systems(&self) -> Result<()> {
        let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM;
        let mask = MaskFlags::FAN_OPEN | MaskFlags::FAN_OPEN_EXEC;
        for directory in WATCHED_DIRECTORIES {
            match self.events.mark(flags, mask, AT_FDCWD, Some(directory)) {
                Ok(()) | Err(Errno::ENOENT) => {}
                Err(error) => {
                    return Err(error).context(format!("cannot watch {directory} with fanotify"));
                }
            }
        }
        Ok(())
    }

    /// Reads events for `duration`.
    pub fn record(mut self, duration: Duration) -> Result<BootRecording> {
        // A process must be examined before it exits. This thread runs only when there is an event.
        set_scheduling_policy(libc::SCHED_FIFO, 1);
        let (start, mut has_overflowed) = (Instant::now(), false);
        while let Some(remaining) = duration.checked_sub(start.elapsed()) {
            let mut sources = [
                PollFd::new(self.events.as_fd(), PollFlags::POLLIN),
                PollFd::new(self.mount_table.as_fd(), PollFlags::POLLPRI),
                PollFd::new(self.termination.as_fd(), PollFlags::POLLIN),
            ];
            let timeout = PollTimeout::try_from(remaining + Duration::from_millis(1));
            match poll(&mut sources, timeout.unwrap_or(PollTimeout::MAX)) {
                Err(Errno::EINTR) => continue,
                result => result.context("cannot wait for fanotify")?,
            };
            if sources[2].any() == Some(true) {
                break;
            }
            if sources[1].any() == Some(true) {
                self.watch_file_systems()?;
            }
            // An event whose file the kernel cannot open is reported as an error, and is dropped.
            for event in self.events.read_events().unwrap_or_default() {
                let is_executed = event.mask().contains(MaskFlags::FAN_OPEN_EXEC);
                match event.fd() {
                    Some(file) => {
                        self.processes.add_open(Pid::from_raw(event.pid()), file, is_executed)
                    }
                    None => has_overflowed = true,
                }
            }
        }
        set_scheduling_policy(libc::SCHED_OTHER, 0);
        drop((self.events, self.read_ahead));
        // A pending SIGTERM ends the process here.
        SigSet::from(Signal::SIGTERM).thread_unblock()?;
        let mut recording = self.processes.into_recording();
        let warning =
            "the boot opened files faster than they could be recorded, so some are missing";
        recording.warnings.extend(has_overflowed.then(|| warning.into()));
        Ok(recording)
    }
}

/// Applies to the calling thread. A kernel that refuses only makes a late event more likely.
fn set_scheduling_policy(policy: i32, sched_priority: i32) {
    // SAFETY: the kernel only reads the parameter.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) };
}
