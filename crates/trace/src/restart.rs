//! Restarts the system calls that only tracing has interrupted.
//!
//! The kernel wakes a traced thread for an ignored signal, such as SIGCHLD, and for
//! `PTRACE_INTERRUPT`. It restarts most calls itself, but those in signal(7)'s list of exceptions
//! fail with `EINTR`, and a transfer in progress returns a short count. Such a call is rewound at
//! its exit. If a handler or a group stop follows, the interruption was real and is put back.

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{SockType, getsockopt, sockopt};
use nix::unistd::Pid;

use crate::proc::{self, ThreadStatus};
use crate::sys::{self, Syscall};
use crate::{Tracee, arch};

const INTERRUPTED: i64 = -libc::EINTR as i64;
/// `-ERESTARTSYS`, which only a tracer sees.
const KERNEL_RESTART: i64 = -512;

/// Where a call that fails with `EINTR` has its timeout.
#[derive(Clone, Copy)]
enum Timeout {
    /// The index of an argument in milliseconds.
    Milliseconds(usize),
    /// The index of an argument that points to a `timespec`.
    Timespec(usize),
    /// `SO_RCVTIMEO` of the first argument.
    SocketReceive,
    /// `SO_SNDTIMEO` of the first argument.
    SocketSend,
    /// There is none, or it starts again.
    Other,
}

/// `None` for a call that the kernel restarts, or that must not be repeated.
fn get_timeout_kind(number: i64) -> Option<Timeout> {
    use libc::*;
    #[expect(non_upper_case_globals)]
    Some(match number {
        _ if arch::EPOLL_WAITS.contains(&number) => Timeout::Milliseconds(3),
        SYS_rt_sigtimedwait => Timeout::Timespec(2),
        SYS_epoll_pwait2 | SYS_semtimedop => Timeout::Timespec(3),
        SYS_io_getevents => Timeout::Timespec(4),
        SYS_semop | SYS_io_uring_enter => Timeout::Other,
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept
        | SYS_accept4 => Timeout::SocketReceive,
        SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_connect => {
            Timeout::SocketSend
        }
        _ => return None,
    })
}

/// One system call of the program, from its first entry to its last exit.
pub struct ActiveCall {
    /// With the program's own arguments.
    pub call: Syscall,
    start_time: Instant,
    /// The bytes that earlier attempts have transferred.
    transferred_bytes: u64,
    /// Whether the registers hold other arguments than the program's.
    has_changed_arguments: bool,
    /// Between an exit and the next attempt: the address of the call's instruction.
    rewound_pc: Option<u64>,
}

impl ActiveCall {
    /// Handles a system call entry. `previous` is the thread's rewound call, if it has one.
    pub fn enter(previous: Option<ActiveCall>, thread: &Tracee, call: Syscall) -> ActiveCall {
        match previous.filter(|previous| previous.rewound_pc.is_some()) {
            Some(previous) => ActiveCall { rewound_pc: None, ..previous }.adjust_arguments(thread),
            None => ActiveCall {
                call,
                start_time: Instant::now(),
                transferred_bytes: 0,
                has_changed_arguments: false,
                rewound_pc: None,
            },
        }
    }

    /// Makes the next attempt cover only the remaining time or bytes.
    fn adjust_arguments(mut self, thread: &Tracee) -> ActiveCall {
        let (mut arguments, elapsed) = (self.call.arguments, self.start_time.elapsed());
        arguments[1] += self.transferred_bytes;
        arguments[2] -= self.transferred_bytes;
        match get_timeout_kind(self.call.number) {
            Some(Timeout::Milliseconds(index)) if arguments[index] as i32 > 0 => {
                let timeout_ms = u64::from(arguments[index] as u32);
                arguments[index] = timeout_ms.saturating_sub(elapsed.as_millis() as u64);
            }
            Some(Timeout::Timespec(index)) if arguments[index] != 0 => {
                let address =
                    sys::read_words(thread, arguments[index]).and_then(|[seconds, nanoseconds]| {
                        let timeout = Duration::from_secs(seconds)
                            .saturating_add(Duration::from_nanos(nanoseconds));
                        let remaining = timeout.saturating_sub(elapsed);
                        sys::write_below_stack(
                            thread,
                            [remaining.as_secs(), remaining.subsec_nanos().into()],
                        )
                    });
                // Without access to the memory, the whole timeout starts again.
                arguments[index] = address.unwrap_or(arguments[index]);
            }
            _ => {}
        }
        // This fails only if the thread has been killed.
        self.has_changed_arguments = thread
            .registers()
            .and_then(|mut registers| {
                registers.set_syscall_arguments(arguments);
                thread.set_registers(&registers)
            })
            .is_ok();
        self
    }

    /// Whether this call fails with `EINTR` if the thread is detached at its entry.
    pub fn is_interruptible(&self) -> bool {
        self.rewound_pc.is_none() && get_timeout_kind(self.call.number).is_some()
    }

    pub fn has_transferred_bytes(&self) -> bool {
        self.transferred_bytes > 0
    }

    /// Handles the call's exit in a thread of `process`. Returns `self` if it was rewound.
    pub fn exit(mut self, thread: &Tracee, process: Pid, mut result: i64) -> Result<Option<Self>> {
        let mut is_interrupted = result == KERNEL_RESTART && self.has_transferred_bytes();
        if result == INTERRUPTED {
            let descriptor = self.call.arguments[0] as i32;
            match get_timeout_kind(self.call.number) {
                Some(kind @ (Timeout::SocketReceive | Timeout::SocketSend)) => {
                    // A socket's timeout starts again, so repeated restarts need this bound.
                    let timeout = get_socket_timeout(process, descriptor, kind);
                    if timeout.is_some_and(|timeout| self.start_time.elapsed() >= timeout) {
                        let is_connect = self.call.number == libc::SYS_connect;
                        result =
                            -i64::from(if is_connect { libc::EINPROGRESS } else { libc::EAGAIN });
                        self.has_changed_arguments = true;
                    } else {
                        is_interrupted = proc::is_socket(thread.pid(), descriptor);
                    }
                }
                kind => is_interrupted = kind.is_some(),
            }
        } else if result > 0 && self.is_complete_transfer_expected() {
            self.transferred_bytes += result as u64;
            is_interrupted = self.transferred_bytes < self.call.arguments[2]
                && is_signal_pending(thread.pid())?
                && is_byte_stream(process, self.call.arguments[0] as i32);
        }
        if !is_interrupted && !self.has_changed_arguments {
            return Ok(None);
        }
        let mut registers = thread.registers()?;
        if is_interrupted {
            registers.set_pc(registers.pc() - arch::SYSCALL.len() as u64);
            registers.load_syscall(self.call.number, self.call.arguments);
            self.rewound_pc = Some(registers.pc());
        } else {
            registers.set_syscall_arguments(self.call.arguments);
            registers.set_result(self.get_result(result));
        }
        thread.set_registers(&registers)?;
        Ok(is_interrupted.then_some(self))
    }

    /// Whether the call takes a buffer and a length, and blocks until it has transferred all of it.
    fn is_complete_transfer_expected(&self) -> bool {
        let flags = self.call.arguments[3] as i32;
        match self.call.number {
            libc::SYS_write | libc::SYS_sendto => true,
            libc::SYS_recvfrom => flags == libc::MSG_WAITALL,
            _ => false,
        }
    }

    fn get_result(&self, last_result: i64) -> u64 {
        if self.has_transferred_bytes() { self.transferred_bytes } else { last_result as u64 }
    }

    /// Makes a rewound call return as interrupted.
    pub fn cancel_restart(self, thread: &Tracee) -> Result<()> {
        let mut registers = thread.registers()?;
        if self.rewound_pc != Some(registers.pc()) {
            return Ok(());
        }
        registers.set_pc(registers.pc() + arch::SYSCALL.len() as u64);
        registers.set_result(self.get_result(INTERRUPTED));
        thread.set_registers(&registers)
    }

    pub fn is_rewound(&self) -> bool {
        self.rewound_pc.is_some()
    }
}

fn is_signal_pending(pid: Pid) -> Result<bool> {
    let status = ThreadStatus::read(pid)?;
    let pending = status.get_mask("SigPnd")? | status.get_mask("ShdPnd")?;
    Ok(pending & !status.get_mask("SigBlk")? != 0)
}

/// Whether `descriptor` is a pipe, a terminal or a stream socket, where two transfers add up to one.
fn is_byte_stream(process: Pid, descriptor: i32) -> bool {
    duplicate_descriptor(process, descriptor).map(File::from).is_some_and(|file| {
        getsockopt(&file, sockopt::SockType) == Ok(SockType::Stream)
            || file.is_terminal()
            || file.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo())
    })
}

fn get_socket_timeout(process: Pid, descriptor: i32, kind: Timeout) -> Option<Duration> {
    if !proc::is_socket(process, descriptor) {
        return None;
    }
    // The two options are the same for every address family.
    let socket = UnixStream::from(duplicate_descriptor(process, descriptor)?);
    match kind {
        Timeout::SocketReceive => socket.read_timeout().ok()?,
        _ => socket.write_timeout().ok()?,
    }
}

/// A copy of `descriptor` of another process.
pub fn duplicate_descriptor(process: Pid, descriptor: i32) -> Option<OwnedFd> {
    // SAFETY: these calls take no pointers, and each returns a new descriptor or an error.
    unsafe {
        let own = |result| (result >= 0).then(|| OwnedFd::from_raw_fd(result as i32));
        let process = own(libc::syscall(libc::SYS_pidfd_open, process.as_raw(), 0))?;
        own(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0))
    }
}
