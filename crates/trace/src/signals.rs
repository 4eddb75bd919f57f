//! Undoes the effect of a breakpoint on the program's own handling of SIGTRAP.
//!
//! When a thread traps while SIGTRAP is blocked or ignored, the kernel unblocks the signal and
//! resets its handler before the tracer sees the stop. So the earlier state is tracked here, from
//! the system calls and signal deliveries that change it.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use nix::unistd::Pid;

use crate::Tracee;
use crate::proc::ThreadStatus;
use crate::sys::{self, Syscall, get_signal_bit};

const TRAP_BIT: u64 = get_signal_bit(libc::SIGTRAP);
const DEFAULT_HANDLER: u64 = libc::SIG_DFL as u64;
const IGNORE_HANDLER: u64 = libc::SIG_IGN as u64;

/// The state that the threads of one process share.
#[derive(Clone, Default)]
struct Dispositions {
    /// The kernel's `struct sigaction` for SIGTRAP: handler, flags, restorer and mask.
    trap_action: [u64; 4],
    /// Whether the kernel has `SIG_DFL` in place of the handler in `trap_action`.
    is_trap_handler_reset: bool,
    /// The signals whose handlers run with SIGTRAP blocked.
    trap_blocking_signals: u64,
}

/// One thread's state, as it would be without breakpoints.
#[derive(Default)]
pub struct SignalState {
    dispositions: Rc<RefCell<Dispositions>>,
    is_trap_blocked: bool,
    /// The argument of the current `rt_sigaction` call, whose output may overwrite it.
    new_action: Option<[u64; 4]>,
}

impl SignalState {
    /// The state of a new thread or process that this thread has created.
    pub fn inherit(&self, is_same_process: bool) -> SignalState {
        let dispositions = match is_same_process {
            true => self.dispositions.clone(),
            false => Rc::new(RefCell::clone(&self.dispositions)),
        };
        SignalState { dispositions, is_trap_blocked: self.is_trap_blocked, new_action: None }
    }

    /// `execve` resets handlers, and keeps ignored signals and the mask.
    pub fn track_exec(&mut self, thread: &Tracee) -> Result<()> {
        let status = ThreadStatus::read(thread.pid())?;
        let is_ignored_in_kernel = status.get_mask("SigIgn")? & TRAP_BIT != 0;
        let mut dispositions = Dispositions::default();
        if is_ignored_in_kernel || self.is_trap_ignored() {
            dispositions.trap_action[0] = IGNORE_HANDLER;
            dispositions.is_trap_handler_reset = !is_ignored_in_kernel;
        }
        self.dispositions = Rc::new(dispositions.into());
        self.is_trap_blocked = status.get_mask("SigBlk")? & TRAP_BIT != 0;
        self.restore_trap_handler(thread)
    }

    pub fn is_trap_blocked(&self) -> bool {
        self.is_trap_blocked
    }

    pub fn is_trap_ignored(&self) -> bool {
        self.dispositions.borrow().trap_action[0] == IGNORE_HANDLER
    }

    pub fn track_syscall_entry(&mut self, thread: &Tracee, call: Syscall) {
        let address = call.arguments[1];
        let sets_action = call.number == libc::SYS_rt_sigaction && address != 0;
        self.new_action = sets_action.then(|| sys::read_words(thread, address).ok()).flatten();
    }

    pub fn track_syscall_exit(
        &mut self,
        thread: &Tracee,
        call: Syscall,
        result: i64,
    ) -> Result<()> {
        match call.number {
            libc::SYS_rt_sigprocmask | libc::SYS_rt_sigreturn => {
                self.is_trap_blocked = sys::get_signal_mask(thread.pid())? & TRAP_BIT != 0;
            }
            libc::SYS_rt_sigaction if result == 0 => {
                let (signal, old_action_address) = (call.arguments[0] as i32, call.arguments[2]);
                let dispositions = &mut *self.dispositions.borrow_mut();
                let is_trap = signal == libc::SIGTRAP;
                if is_trap && dispositions.is_trap_handler_reset && old_action_address != 0 {
                    thread.write(old_action_address, &dispositions.trap_action[0].to_ne_bytes())?;
                }
                let Some(action @ [_, flags, _, mask]) = self.new_action else { return Ok(()) };
                dispositions.trap_blocking_signals &= !get_signal_bit(signal);
                if mask & TRAP_BIT != 0 || (is_trap && flags as i32 & libc::SA_NODEFER == 0) {
                    dispositions.trap_blocking_signals |= get_signal_bit(signal);
                }
                if is_trap {
                    (dispositions.trap_action, dispositions.is_trap_handler_reset) =
                        (action, false);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `signal` is about to be delivered to `pid`. Returns whether a handler will run.
    pub fn track_delivery(&mut self, pid: Pid, signal: i32) -> Result<bool> {
        // Unlike PTRACE_GETSIGMASK, this shows the temporary mask of a call such as `sigsuspend`.
        let status = ThreadStatus::read(pid)?;
        if status.get_mask("SigCgt")? & get_signal_bit(signal) == 0 {
            return Ok(false);
        }
        let dispositions = &mut *self.dispositions.borrow_mut();
        self.is_trap_blocked = status.get_mask("SigBlk")? & TRAP_BIT != 0
            || dispositions.trap_blocking_signals & get_signal_bit(signal) != 0;
        let [handler, flags, ..] = &mut dispositions.trap_action;
        if signal == libc::SIGTRAP && *flags as i32 & libc::SA_RESETHAND != 0 {
            *handler = DEFAULT_HANDLER;
        }
        Ok(true)
    }

    /// Restores the mask and the handler after `thread` has hit one of the observer's breakpoints.
    pub fn undo_trap(&mut self, thread: &Tracee) -> Result<()> {
        if self.is_trap_blocked {
            sys::set_signal_mask(thread.pid(), sys::get_signal_mask(thread.pid())? | TRAP_BIT)?;
        }
        if self.is_trap_blocked || self.is_trap_ignored() {
            let dispositions = &mut *self.dispositions.borrow_mut();
            dispositions.is_trap_handler_reset = dispositions.trap_action[0] != DEFAULT_HANDLER;
        }
        self.restore_trap_handler(thread)
    }

    /// Reinstalls a handler that the kernel has reset. `thread` must not be entering a system call.
    pub fn restore_trap_handler(&self, thread: &Tracee) -> Result<()> {
        // Setting SIG_IGN would discard the pending trap of another thread, which would then resume
        // inside an instruction. While there are other threads, the tracer emulates SIG_IGN.
        let is_deferred = self.is_trap_ignored() && Rc::strong_count(&self.dispositions) > 1;
        let dispositions = &mut *self.dispositions.borrow_mut();
        if !dispositions.is_trap_handler_reset || is_deferred {
            return Ok(());
        }
        let address = sys::write_below_stack(thread, dispositions.trap_action)?;
        let arguments = [libc::SIGTRAP as u64, address, 0, size_of::<u64>() as u64, 0, 0];
        let result = thread.inject_syscall(libc::SYS_rt_sigaction, arguments, true)?;
        ensure!(result == 0, "cannot restore the SIGTRAP handler: rt_sigaction returned {result}");
        dispositions.is_trap_handler_reset = false;
        // The injected call resumes a thread from a group stop. This makes it report that again.
        sys::send_request(libc::PTRACE_INTERRUPT, thread.pid(), 0)
    }
}

/// Whether `pid` has hit a breakpoint that it has not reported yet.
pub fn is_trap_pending(pid: Pid) -> Result<bool> {
    let status = ThreadStatus::read(pid)?;
    Ok(status.get_mask("SigPnd")? & !status.get_mask("SigBlk")? & TRAP_BIT != 0)
}
