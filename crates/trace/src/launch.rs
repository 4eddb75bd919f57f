//! Starts a command under ptrace.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::sched::{CloneFlags, clone};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::emulator::{self, Stub};
use crate::{Stop, Tracee};

/// Starts `command` and returns it stopped before its first instruction.
///
/// It dies with the calling thread, which is the only one that may control it. Where forelink
/// is emulated, it must be an [`emulator::command`].
pub fn launch(command: &mut Command) -> Result<Tracee> {
    if emulator::is_emulated() {
        let (child, stub) = Stub::launch(command)?;
        return Ok(Tracee::emulated(Pid::from_raw(child.id() as i32), stub));
    }
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
    let child = command.spawn().context("cannot start it under ptrace")?;
    take_over(Pid::from_raw(child.id() as i32))
}

/// Like [`launch`] with no arguments and no environment, and with `set_up` run in the child first.
///
/// It does not copy this process's memory, which costs more than many a recording.
///
/// # Safety
/// `set_up` may only make system calls: it shares its memory with this process's other threads.
pub unsafe fn launch_bare(program: &Path, set_up: impl Fn() -> io::Result<()>) -> Result<Tracee> {
    const STACK: usize = 64 << 10;
    let path = CString::new(program.as_os_str().as_bytes())?;
    let (list, mut failure) = ([path.as_ptr(), std::ptr::null()], None);
    let child = Box::new(|| {
        let ready = set_up().and_then(|()| Ok(ptrace::traceme()?));
        failure = Some(ready.err().unwrap_or_else(|| {
            // SAFETY: both lists end in a null pointer.
            unsafe { libc::execve(list[0], list.as_ptr(), list[1..].as_ptr()) };
            io::Error::last_os_error()
        }));
        1
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread waits until the child has executed the program or ended.
    let pid = unsafe { clone(child, &mut vec![0; STACK], flags, Some(libc::SIGCHLD)) }?;
    if let Some(error) = failure {
        Stop::wait(pid)?;
        return Err(error).context("cannot start it under ptrace");
    }
    take_over(pid)
}

fn take_over(pid: Pid) -> Result<Tracee> {
    match Stop::wait(pid)? {
        Stop::Signal(Signal::SIGTRAP) => {}
        stop => bail!("it did not start under ptrace: {stop:?}"),
    }
    ptrace::setoptions(pid, Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACESYSGOOD)?;
    Tracee::new(pid)
}
