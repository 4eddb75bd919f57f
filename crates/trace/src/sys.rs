//! The ptrace and wait calls that `nix` lacks. Signals are plain numbers here, because
//! `nix::Signal` has no real-time ones.

use std::mem::zeroed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::{Tracee, arch};

/// Makes a request that takes a signal number. A thread that has just been killed is no error.
pub fn send_request(request: libc::c_uint, pid: Pid, signal: i32) -> Result<()> {
    // SAFETY: the requests that resume or interrupt a thread touch no memory of this process.
    let result =
        unsafe { libc::syscall(libc::SYS_ptrace, request, pid.as_raw(), 0u64, signal as u64) };
    match Errno::result(result) {
        Ok(_) | Err(Errno::ESRCH) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Makes a request that reads or writes one `T`, which must be valid for every bit pattern.
fn transfer_value<T>(request: libc::c_uint, pid: Pid, mut value: T) -> Result<T> {
    let (pid, size) = (pid.as_raw(), size_of::<T>());
    // SAFETY: the kernel accesses at most `size` bytes of `value`.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, pid, size, &raw mut value) })?;
    Ok(value)
}

pub fn get_signal_mask(pid: Pid) -> Result<u64> {
    transfer_value(libc::PTRACE_GETSIGMASK, pid, 0)
}

pub fn set_signal_mask(pid: Pid, mask: u64) -> Result<()> {
    transfer_value(libc::PTRACE_SETSIGMASK, pid, mask).map(drop)
}

pub fn send_thread_signal(pid: Pid, signal: i32) -> Result<()> {
    // SAFETY: this call takes no pointer. A traced thread's id cannot have been reused.
    Errno::result(unsafe { libc::syscall(libc::SYS_tkill, pid.as_raw(), signal) })?;
    Ok(())
}

/// The bit of `signal` in a signal mask.
pub const fn get_signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

#[derive(Clone, Copy)]
pub struct Syscall {
    pub number: i64,
    pub arguments: [u64; 6],
}

pub enum SyscallInfo {
    /// `None` for a call through a 32-bit system call table.
    Entry(Option<Syscall>),
    Exit {
        result: i64,
    },
}

/// Describes the system call stop that `pid` is in. Needs Linux 5.3.
pub fn get_syscall_info(pid: Pid) -> Result<SyscallInfo> {
    // `struct ptrace_syscall_info`: operation and architecture, pc, sp, then the call or its result.
    let [header, _, _, value, arguments @ ..] =
        transfer_value(libc::PTRACE_GET_SYSCALL_INFO, pid, [0u64; 10])?;
    let is_native = (header >> 32) as u32 == arch::AUDIT_ARCH;
    Ok(match header as u8 {
        libc::PTRACE_SYSCALL_INFO_ENTRY => {
            SyscallInfo::Entry(is_native.then_some(Syscall { number: value as i64, arguments }))
        }
        _ => SyscallInfo::Exit { result: value as i64 },
    })
}

pub fn read_words<const N: usize>(thread: &Tracee, address: u64) -> Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    thread.read(address, words.as_flattened_mut())?;
    Ok(words.map(u64::from_ne_bytes))
}

/// Writes a system call's argument below the red zone of the stack, and returns its address.
pub fn write_below_stack<const N: usize>(thread: &Tracee, words: [u64; N]) -> Result<u64> {
    const RED_ZONE_SIZE: u64 = 128;
    let address = thread.registers()?.sp().wrapping_sub(RED_ZONE_SIZE + 8 * N as u64) & !15;
    thread.write(address, words.map(u64::to_ne_bytes).as_flattened())?;
    Ok(address)
}

#[derive(Clone, Copy)]
pub enum WaitEvent {
    /// `event` is a `PTRACE_EVENT_*` number, or 0.
    Stopped { signal: i32, event: i32 },
    /// `status` is encoded as by `waitpid`. The thread has not been reaped.
    Terminated { status: i32 },
}

fn call_waitid(pid: Option<Pid>, flags: i32) -> nix::Result<Option<(Pid, WaitEvent)>> {
    let (kind, id, flags) = match pid {
        Some(pid) => (libc::P_PID, pid.as_raw() as u32, flags),
        None => (libc::P_ALL, 0, flags | libc::__WNOTHREAD),
    };
    // SAFETY: `siginfo_t` is plain data, and `waitid` fills its pid and status or leaves them 0.
    let (code, pid, value) = unsafe {
        let mut info: libc::siginfo_t = zeroed();
        while let Err(error) =
            Errno::result(libc::waitid(kind, id, &mut info, flags | libc::__WALL))
        {
            if error != Errno::EINTR {
                return Err(error);
            }
        }
        (info.si_code, info.si_pid(), info.si_status())
    };
    let event = match code {
        libc::CLD_EXITED => WaitEvent::Terminated { status: value << 8 },
        libc::CLD_KILLED => WaitEvent::Terminated { status: value },
        libc::CLD_DUMPED => WaitEvent::Terminated { status: value | 0x80 },
        _ => WaitEvent::Stopped { signal: value & 0xff, event: value >> 8 },
    };
    Ok((pid != 0).then_some((Pid::from_raw(pid), event)))
}

/// Returns the next event of `pid`, or of any tracee of this thread. `flags` is 0 or `WNOHANG`.
///
/// A terminated thread is reported until [`reap_thread`], and its parent cannot see it until then.
pub fn get_next_event(pid: Option<Pid>, flags: i32) -> nix::Result<Option<(Pid, WaitEvent)>> {
    loop {
        match call_waitid(pid, flags | libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT)? {
            Some((pid, WaitEvent::Stopped { .. })) => {
                // There is no stop to consume if the thread was killed in between.
                if let Ok(Some(stop)) = call_waitid(Some(pid), libc::WSTOPPED | libc::WNOHANG) {
                    return Ok(Some(stop));
                }
            }
            other => return Ok(other),
        }
    }
}

/// Waits until `pid` terminates, and returns its status as `waitpid` encodes it.
pub fn reap_thread(pid: Pid) -> Result<i32> {
    loop {
        let event = call_waitid(Some(pid), libc::WEXITED).context("cannot wait for it")?;
        match event {
            Some((_, WaitEvent::Terminated { status })) => return Ok(status),
            _ => send_request(libc::PTRACE_CONT, pid, 0)?,
        }
    }
}

/// Whether `pid` has left its stop without being resumed: it is exiting, or has a new event.
pub fn was_killed(pid: Pid) -> bool {
    let flags = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
    matches!(ptrace::getsiginfo(pid), Err(Errno::ESRCH))
        || !matches!(call_waitid(Some(pid), flags), Ok(None))
}

/// Stops often come microseconds apart, and waking an idle processor for each takes longer than
/// handling it. So this polls before it sleeps, for as long as that works: it does not where the
/// workload needs this very processor.
#[derive(Default)]
pub struct Waiter {
    waits_since_polling_worked: u64,
}

impl Waiter {
    pub fn wait_for_event(&mut self) -> nix::Result<Option<(Pid, WaitEvent)>> {
        const POLL_TIMEOUT: Duration = Duration::from_micros(50);
        let wait_count = &mut self.waits_since_polling_worked;
        *wait_count += 1;
        if *wait_count <= 4 || wait_count.is_multiple_of(64) {
            let (start, mut was_early) = (Instant::now(), false);
            while start.elapsed() < POLL_TIMEOUT {
                if let Some(event) = get_next_event(None, libc::WNOHANG)? {
                    *wait_count = if was_early { 0 } else { *wait_count - 1 };
                    return Ok(Some(event));
                }
                was_early = true;
            }
        }
        get_next_event(None, 0)
    }
}
