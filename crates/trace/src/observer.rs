//! The events of a traced workload.

use anyhow::Result;

use crate::{Pid, Tracee};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallStop {
    Entry,
    Exit,
}

/// What the tracer reports. The thread that a method gets is stopped; all others may be running.
///
/// After an error or a panic, the tracer prints a warning, calls [`Self::leave`] and stops
/// observing that address space. The workload continues.
#[allow(unused_variables)]
pub trait Observer {
    /// What the observer keeps for one address space.
    type Space;

    /// Whether an exiting process stays attached until it has terminated, so that
    /// [`Self::end_thread`] comes after the release of its memory.
    const WAITS_FOR_TERMINATION: bool = false;

    /// A program is about to run its first instruction. [`Tracee::syscall`] works here.
    ///
    /// On an error there is no `Space` to leave, so no breakpoint may remain set.
    fn exec(&mut self, thread: &Tracee) -> Result<Self::Space>;

    /// A new process has a copy of `parent`'s memory, breakpoints included.
    fn fork(&mut self, parent: &Self::Space, child: &Tracee) -> Result<Self::Space>;

    /// A new thread, or a child of `vfork`, shares `space`.
    fn thread(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<()> {
        Ok(())
    }

    /// The processor trapped. Returns whether the trap was the observer's, who then has to set the
    /// program counter back; otherwise the program gets its SIGTRAP.
    fn trap(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<bool> {
        Ok(false)
    }

    /// Whether to report system calls. Asked at each system call stop.
    fn wants_syscalls(&self, space: &Self::Space) -> bool {
        false
    }

    /// The entry to `execve` is the last sight of the old memory; [`Self::exec`] stands for its exit.
    fn syscall(&mut self, space: &mut Self::Space, thread: &Tracee, at: SyscallStop) -> Result<()> {
        Ok(())
    }

    /// A thread is ending, and its memory is still readable. `last`: no other shares `space`.
    fn exit(&mut self, space: &mut Self::Space, thread: &Tracee, last: bool) -> Result<()> {
        Ok(())
    }

    /// `space` is about to run on untraced: take every breakpoint out, and set no
    /// more. Threads that had already hit one still come to [`Self::trap`].
    fn leave(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<()> {
        Ok(())
    }

    /// The tracer is about to reap the thread `tid` or to detach from it, or its id has changed.
    fn end_thread(&mut self, tid: Pid) {}

    /// The command's process is about to exit with status 0. Returning `false` changes that to 1.
    fn confirm_success(&mut self) -> bool {
        true
    }
}
