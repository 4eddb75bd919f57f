//! Tries system calls that a seccomp filter might punish with death.

use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// Whether this process could make `calls` and live. They run in a child, which has only the
/// calling thread, so they must neither allocate nor lock.
pub fn survives(calls: impl FnOnce()) -> bool {
    // SAFETY: with no flags this is `fork`. The child makes only system calls, and never returns.
    let child = unsafe {
        let child = libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0);
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            calls();
            libc::_exit(0);
        }
        Pid::from_raw(child as i32)
    };
    child.as_raw() > 0
        && waitpid(child, Some(WaitPidFlag::__WALL)) == Ok(WaitStatus::Exited(child, 0))
}
