//! A child process that the program, which this process becomes, does not notice.

use std::fs;
use std::process::exit;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// After `unshare(CLONE_NEWPID)` the first child becomes the namespace's process 1, and its exit
/// ends the namespace. Without `/proc` that cannot be ruled out.
pub fn can_fork_unnoticed() -> bool {
    let read_link = |name| fs::read_link(format!("/proc/self/{name}")).ok();
    match read_link("ns/pid") {
        Some(own) => read_link("ns/pid_for_children") == Some(own),
        // The kernel has no PID namespaces.
        None => read_link("exe").is_some(),
    }
}

/// Returns whether this process may hold a POSIX record lock.
pub fn holds_record_locks() -> bool {
    let Ok(descriptors) = fs::read_dir("/proc/self/fdinfo") else { return true };
    descriptors
        .flatten()
        .any(|it| fs::read_to_string(it.path()).is_ok_and(|text| text.contains(" POSIX ")))
}

/// Keeps other files from getting the number of a closed standard descriptor.
pub fn fill_standard_descriptors() {
    // SAFETY: this only opens a directory, and closes the one descriptor that it does not keep.
    unsafe {
        let mut descriptors = std::iter::repeat_with(|| libc::open(c"/".as_ptr(), libc::O_RDONLY));
        descriptors.find(|it| !(0..=2).contains(it)).map(|it| libc::close(it));
    }
}

/// [`run_in_child`] for a [`forelink_engine::Worker`].
pub fn isolate(work: &dyn Fn() -> u8) -> Result<Option<u8>> {
    run_in_child(work)
}

/// Executes `work` in a child that sends no `SIGCHLD`, and returns its exit code. Returns `None` if
/// a seccomp filter killed it, which leaves no core file.
pub fn run_in_child(work: impl FnOnce() -> u8) -> Result<Option<u8>> {
    // SAFETY: with no flags this is `fork`, and there is only one thread.
    let child = Errno::result(unsafe { libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) })?;
    if child == 0 {
        // A limit of one byte also stops a dump into a pipe, which ignores zero.
        let _ = getrlimit(Resource::RLIMIT_CORE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_CORE, hard.min(1), hard));
        // SAFETY: no handler is installed.
        unsafe {
            let _ = signal(Signal::SIGCHLD, SigHandler::SigDfl);
            // A file size limit must give an error that can be reported.
            let _ = signal(Signal::SIGXFSZ, SigHandler::SigIgn);
        }
        fill_standard_descriptors();
        std::panic::set_hook(Box::new(|_| {}));
        crate::limits::raise_open_files();
        exit(work().into());
    }
    match waitpid(Pid::from_raw(child as i32), Some(WaitPidFlag::__WALL))? {
        WaitStatus::Exited(_, code) => Ok(Some(code as u8)),
        WaitStatus::Signaled(_, Signal::SIGSYS, _) => Ok(None),
        status => bail!("preparing it failed: {status:?}"),
    }
}
