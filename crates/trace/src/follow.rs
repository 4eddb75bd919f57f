//! Follows a whole workload: a command with its threads, its children and their programs.
//!
//! What this relies on in ptrace(2):
//! - Only a thread attached by `PTRACE_SEIZE` can be left in a job-control stop (`PTRACE_LISTEN`).
//! - A new thread's first stop and its creator's event arrive in either order.
//! - Any thread can be killed while it is stopped, and requests on it then fail.
//! - A thread that calls `execve` takes over the id of its process.
//! - A parent cannot wait for a traced child until the tracer has reaped it or has exited.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::{Rc, Weak};
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::conflict::{self, Conflict};
use crate::restart::ActiveCall;
use crate::signals::{self, SignalState};
use crate::sys::{self, SyscallInfo, WaitEvent, Waiter, send_request};
use crate::{Observer, SyscallStop, Tracee, arch};

/// The number of address spaces whose `mem` files stay open, however many processes there are.
const MAX_OPEN_MEMORY_FILES: usize = 8;
const SYSCALL_STOP_SIGNAL: i32 = libc::SIGTRAP | 0x80;

/// Unlike `eprintln!`, this does not panic if standard error is closed or full.
pub fn print_warning(message: fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("forelink: {message}\n").as_bytes());
}

fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("internal error")))
}

struct AddressSpace<S> {
    /// `None` if the observer has not accepted the program.
    state: RefCell<Option<S>>,
    /// Whether the observer has removed its breakpoints.
    is_left: Cell<bool>,
}

impl<S> AddressSpace<S> {
    fn new(state: Option<S>) -> Rc<Self> {
        Rc::new(AddressSpace { state: state.into(), is_left: false.into() })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// From `PTRACE_EVENT_EXEC` to the exit of `execve`, whose result would overwrite registers
    /// that the observer sets.
    Executing,
    /// Waiting for a `vfork` child, during which it cannot be stopped.
    InVfork,
}

struct Thread<S> {
    process: Pid,
    space: Rc<AddressSpace<S>>,
    signals: SignalState,
    call: Option<ActiveCall>,
    phase: Phase,
    must_detach: bool,
    /// Whether it stays stopped until the other threads with `must_detach` are detached.
    detaches_last: bool,
}

impl<S> Thread<S> {
    fn new(process: Pid, space: Rc<AddressSpace<S>>, signals: SignalState) -> Self {
        let (call, phase) = (None, Phase::Running);
        Thread { process, space, signals, call, phase, must_detach: false, detaches_last: false }
    }
}

pub struct Outcome {
    /// As `waitpid` encodes it. `None` if the command was detached before it ended.
    pub status: Option<i32>,
    /// Whether the command's first `execve` succeeded, or was left to run untraced.
    pub has_executed: bool,
}

pub struct Follower<'a, O: Observer> {
    observer: &'a mut O,
    root: Pid,
    /// Whether this process stores its results and exits once [`Self::run`] has returned.
    is_in_place: bool,
    threads: HashMap<Pid, Thread<O::Space>>,
    /// The first stops of threads whose creator has not reported them yet.
    unclaimed: HashMap<Pid, WaitEvent>,
    /// The stopped threads that had `detaches_last`.
    held: Vec<Pid>,
    /// Whether `held` may stay stopped while the results are stored.
    may_hold_until_exit: bool,
    open_memory: VecDeque<(Weak<AddressSpace<O::Space>>, Tracee)>,
    /// Set once the command has ended or is being detached.
    is_ending: bool,
    outcome: Outcome,
}

impl<'a, O: Observer> Follower<'a, O> {
    /// `root` is attached, and has not executed the command yet.
    pub fn new(observer: &'a mut O, root: Pid, is_in_place: bool) -> Self {
        let thread = Thread::new(root, AddressSpace::new(None), SignalState::default());
        Follower {
            observer,
            root,
            is_in_place,
            threads: HashMap::from([(root, thread)]),
            unclaimed: HashMap::new(),
            held: Vec::new(),
            may_hold_until_exit: is_in_place,
            open_memory: VecDeque::new(),
            is_ending: false,
            outcome: Outcome { status: None, has_executed: false },
        }
    }

    /// Returns with `root` not reaped.
    pub fn run(mut self) -> Result<Outcome> {
        let mut waiter = Waiter::default();
        while !self.is_ending {
            if let Some((pid, event)) = waiter.wait_for_event().context("cannot wait for it")? {
                self.dispatch_event(pid, event);
            }
            self.release_held_threads();
        }
        // A wait for any thread would now report `root` each time.
        while !self.threads.is_empty() {
            let mut is_idle = true;
            for pid in Vec::from_iter(self.threads.keys().copied()) {
                match sys::get_next_event(Some(pid), libc::WNOHANG) {
                    Ok(None) => continue,
                    Ok(Some((pid, event))) => self.dispatch_event(pid, event),
                    // Another thread's `execve` has taken over its process.
                    Err(_) => drop(self.threads.remove(&pid)),
                }
                is_idle = false;
            }
            self.release_held_threads();
            if is_idle {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        for &pid in self.unclaimed.keys() {
            send_request(libc::PTRACE_DETACH, pid, 0)?;
        }
        Ok(self.outcome)
    }

    fn dispatch_event(&mut self, pid: Pid, wait_event: WaitEvent) {
        let (signal, event) = match wait_event {
            WaitEvent::Terminated { status } => return self.handle_termination(pid, status),
            WaitEvent::Stopped { signal, event } => (signal, event),
        };
        match event {
            libc::PTRACE_EVENT_EXIT => return self.handle_exit(pid),
            libc::PTRACE_EVENT_EXEC => self.handle_exec(pid),
            _ if !self.threads.contains_key(&pid) => {
                self.unclaimed.insert(pid, wait_event);
                return;
            }
            _ => {}
        }
        let is_delivery = event == 0 && signal != SYSCALL_STOP_SIGNAL;
        let mut delivered_signal = if is_delivery { signal } else { 0 };
        let tracee = self.get_tracee(pid);
        let thread = self.get_thread(pid);
        if thread.phase == Phase::InVfork {
            thread.phase = Phase::Running;
        }
        let result = catch_panic(|| match event {
            0 if is_delivery => self.handle_signal(&tracee, &mut delivered_signal),
            0 => self.handle_syscall(&tracee),
            libc::PTRACE_EVENT_EXEC => Ok(()),
            libc::PTRACE_EVENT_STOP if signal == libc::SIGTRAP => Ok(()),
            libc::PTRACE_EVENT_STOP => self.cancel_restart(&tracee),
            _ => {
                let is_vfork = event == libc::PTRACE_EVENT_VFORK;
                if is_vfork {
                    self.get_thread(pid).phase = Phase::InVfork;
                }
                let child = Pid::from_raw(ptrace::getevent(pid)? as i32);
                // At the exit stop that follows a kill, the event's value is an exit status.
                anyhow::ensure!(!sys::was_killed(pid), "thread {pid} was killed at its fork");
                self.adopt_child(pid, child, is_vfork)
            }
        });
        if let Err(error) = result {
            if sys::was_killed(pid) {
                return self.handle_kill(pid);
            }
            print_warning(format_args!("process {pid} continues unobserved: {error:#}"));
            self.leave_space(&tracee);
        }
        let is_group_stop = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
        self.resume_thread(&tracee, delivered_signal, is_group_stop);
    }

    fn get_thread(&mut self, pid: Pid) -> &mut Thread<O::Space> {
        self.threads.get_mut(&pid).expect("only known threads are dispatched")
    }

    fn get_tracee(&mut self, pid: Pid) -> Tracee {
        let space = Rc::downgrade(&self.threads[&pid].space);
        if let Some((_, tracee)) = self.open_memory.iter().find(|it| it.0.ptr_eq(&space)) {
            return tracee.sibling(pid);
        }
        let tracee = Tracee::new_lazy(pid);
        self.open_memory.truncate(MAX_OPEN_MEMORY_FILES - 1);
        self.open_memory.push_front((space, tracee.sibling(pid)));
        tracee
    }

    fn report_thread_end(&mut self, pid: Pid) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.observer.end_thread(pid)));
    }

    fn handle_termination(&mut self, pid: Pid, status: i32) {
        self.report_thread_end(pid);
        self.threads.remove(&pid);
        self.unclaimed.remove(&pid);
        self.held.retain(|&held| held != pid);
        if pid == self.root {
            self.outcome.status = Some(status);
            self.end_trace();
        } else {
            let _ = sys::reap_thread(pid);
        }
    }

    /// Its termination is still to be reported, unless [`Tracee::syscall`] has reaped it.
    fn handle_kill(&mut self, pid: Pid) {
        match sys::get_next_event(Some(pid), libc::WNOHANG) {
            Ok(None) => {}
            Ok(Some((pid, event))) => self.dispatch_event(pid, event),
            Err(_) => self.handle_termination(pid, libc::SIGKILL),
        }
    }

    /// Sets `signal` to 0 unless the program is to get it.
    fn handle_signal(&mut self, tracee: &Tracee, signal: &mut i32) -> Result<()> {
        let pid = tracee.pid();
        if *signal == libc::SIGTRAP {
            // A SIGTRAP that a process sent has no positive code. If it is blocked, only a trap
            // can have unblocked it, and the two have merged.
            let was_sent = ptrace::getsiginfo(pid)?.si_code <= 0;
            let may_be_trap = !was_sent || self.threads[&pid].signals.is_trap_blocked();
            if may_be_trap && self.report_trap(tracee)? {
                *signal = 0;
                self.get_thread(pid).signals.undo_trap(tracee)?;
                return if was_sent { sys::send_thread_signal(pid, libc::SIGTRAP) } else { Ok(()) };
            }
            if was_sent && self.threads[&pid].signals.is_trap_ignored() {
                *signal = 0;
                return Ok(());
            }
        }
        let runs_handler = self.get_thread(pid).signals.track_delivery(pid, *signal)?;
        if runs_handler { self.cancel_restart(tracee) } else { Ok(()) }
    }

    /// Returns whether the trap came from one of the observer's breakpoints.
    fn report_trap(&mut self, tracee: &Tracee) -> Result<bool> {
        let space = self.threads[&tracee.pid()].space.clone();
        let mut registers = tracee.registers()?;
        let result = catch_panic(|| match &mut *space.state.borrow_mut() {
            Some(state) => self.observer.trap(state, tracee),
            None => Ok(false),
        });
        let error = match result {
            Err(error) if !sys::was_killed(tracee.pid()) => error,
            result => return result,
        };
        // The breakpoint was the observer's if it is gone once the observer has left.
        print_warning(format_args!("process {} continues unobserved: {error:#}", tracee.pid()));
        self.leave_space(tracee);
        registers.set_pc(registers.pc().wrapping_sub(arch::BREAKPOINT_ADVANCE));
        let mut code = arch::BREAKPOINT;
        tracee.read(registers.pc(), &mut code)?;
        if code != arch::BREAKPOINT {
            tracee.set_registers(&registers)?;
        }
        Ok(code != arch::BREAKPOINT)
    }

    fn cancel_restart(&mut self, tracee: &Tracee) -> Result<()> {
        let call = self.get_thread(tracee.pid()).call.take_if(|call| call.is_rewound());
        call.map_or(Ok(()), |call| call.cancel_restart(tracee))
    }

    fn handle_syscall(&mut self, tracee: &Tracee) -> Result<()> {
        let (pid, root) = (tracee.pid(), self.root);
        let info = sys::get_syscall_info(pid)?;
        let thread = self.get_thread(pid);
        let (active_call, process) = (thread.call.take(), thread.process);
        match info {
            SyscallInfo::Exit { .. } if thread.phase == Phase::Executing => {
                thread.phase = Phase::Running;
                self.start_program(tracee)
            }
            SyscallInfo::Entry(None) => Ok(()),
            SyscallInfo::Entry(Some(call)) => {
                thread.signals.track_syscall_entry(tracee, call);
                thread.call = Some(ActiveCall::enter(active_call, tracee, call));
                let result = self.report_syscall(tracee, SyscallStop::Entry);
                let is_success =
                    call.number == libc::SYS_exit_group && call.arguments[0] as u8 == 0;
                if is_success && process == root && !self.observer.confirm_success() {
                    let mut registers = tracee.registers()?;
                    registers.set_syscall_arguments([1, 0, 0, 0, 0, 0]);
                    tracee.set_registers(&registers)?;
                }
                if let Some(conflict) = conflict::find_entry_conflict(tracee, call) {
                    self.resolve_conflict(tracee, conflict);
                }
                result
            }
            SyscallInfo::Exit { result } => {
                let Some(active_call) = active_call else { return Ok(()) };
                let call = active_call.call;
                match conflict::find_exit_conflict(tracee, call, result) {
                    Some(conflict) => self.resolve_conflict(tracee, conflict),
                    // The observer sees each attempt, with the arguments and result of that one.
                    None => {
                        let report = catch_panic(|| self.report_syscall(tracee, SyscallStop::Exit));
                        let thread = self.get_thread(pid);
                        thread.call = active_call.exit(tracee, process, result)?;
                        thread.signals.track_syscall_exit(tracee, call, result)?;
                        report?;
                    }
                }
                Ok(())
            }
        }
    }

    fn report_syscall(&mut self, tracee: &Tracee, stop: SyscallStop) -> Result<()> {
        let space = &self.threads[&tracee.pid()].space;
        match &mut *space.state.borrow_mut() {
            Some(state) if !space.is_left.get() && self.observer.wants_syscalls(state) => {
                self.observer.syscall(state, tracee, stop)
            }
            _ => Ok(()),
        }
    }

    fn resolve_conflict(&mut self, tracee: &Tracee, conflict: Conflict) {
        let pid = tracee.pid();
        let Thread { process, ref space, .. } = self.threads[&pid];
        let space = space.clone();
        if !space.is_left.get() {
            print_warning(format_args!(
                "process {process} continues unobserved: {}",
                conflict.describe()
            ));
        }
        let mut processes = vec![process];
        match conflict {
            Conflict::MemoryAccessLoss => return self.leave_space(tracee),
            Conflict::PrivilegedExec => {
                // A child of `vfork` leaves its parent's breakpoints behind with the memory.
                let shares_space = |it: &Thread<_>| Rc::ptr_eq(&it.space, &space);
                if self.threads.values().any(|it| {
                    it.phase == Phase::InVfork && it.process != process && shares_space(it)
                }) {
                    self.get_thread(pid).space = AddressSpace::new(None);
                }
            }
            Conflict::Ptrace(target) => {
                processes.extend(self.threads.get(&target).map(|it| it.process))
            }
            Conflict::UntracedClone => {}
            Conflict::FuseServer { may_be_mounted } => {
                self.may_hold_until_exit &= !may_be_mounted;
                let ancestors = conflict::list_independent_ancestors(process);
                let ancestor_threads = ancestors.iter().filter_map(|pid| self.threads.get(pid));
                let kept: Vec<_> = ancestor_threads.map(|it| Rc::as_ptr(&it.space)).collect();
                let others =
                    self.threads.values().filter(|it| !kept.contains(&Rc::as_ptr(&it.space)));
                processes.extend(others.map(|it| it.process));
            }
        }
        let thread = self.get_thread(pid);
        (thread.must_detach, thread.detaches_last) = (true, true);
        if processes.contains(&self.root) {
            self.outcome.has_executed = true;
            self.end_trace();
        } else {
            self.request_detach(|thread| processes.contains(&thread.process));
        }
    }

    fn handle_exec(&mut self, pid: Pid) {
        let former_pid = ptrace::getevent(pid).map_or(pid, |id| Pid::from_raw(id as i32));
        if former_pid != pid {
            self.report_thread_end(former_pid);
            self.report_thread_end(pid);
        }
        let former = self.threads.remove(&former_pid);
        let must_detach = self.is_ending || former.as_ref().is_some_and(|it| it.must_detach);
        let signals = former.map(|former| former.signals).unwrap_or_default();
        let thread = Thread::new(pid, AddressSpace::new(None), signals);
        self.threads.insert(pid, Thread { phase: Phase::Executing, must_detach, ..thread });
        self.outcome.has_executed = true;
    }

    fn start_program(&mut self, tracee: &Tracee) -> Result<()> {
        let thread = self.threads.get_mut(&tracee.pid()).expect("the thread is being dispatched");
        // The memory of a program without read permission is not accessible.
        if thread.must_detach || tracee.read(tracee.registers()?.sp(), &mut [0]).is_err() {
            thread.space.is_left.set(true);
            return Ok(());
        }
        thread.signals.track_exec(tracee)?;
        *thread.space.state.borrow_mut() = Some(self.observer.exec(tracee)?);
        Ok(())
    }

    fn adopt_child(&mut self, parent_pid: Pid, pid: Pid, is_vfork: bool) -> Result<()> {
        let wait_for_first_event = || Some(sys::get_next_event(Some(pid), 0).ok()??.1);
        let Some(first_event) = self.unclaimed.remove(&pid).or_else(wait_for_first_event) else {
            return Ok(());
        };
        let parent = &self.threads[&parent_pid];
        let is_same_process = fs::exists(format!("/proc/{parent_pid}/task/{pid}")).unwrap_or(false);
        let shares_memory = is_vfork || is_same_process;
        let parent_space = parent.space.clone();
        let thread = Thread::new(
            if is_same_process { parent.process } else { pid },
            if shares_memory { parent_space.clone() } else { AddressSpace::new(None) },
            parent.signals.inherit(is_same_process),
        );
        // A fork may have copied the breakpoints just before the observer removed them.
        let must_detach = parent.must_detach || (!shares_memory && parent_space.is_left.get());
        let space = thread.space.clone();
        self.threads.insert(pid, Thread { must_detach, ..thread });
        let tracee = self.get_tracee(pid);
        let result = catch_panic(|| match &mut *parent_space.state.borrow_mut() {
            Some(state) if shares_memory => self.observer.thread(state, &tracee),
            Some(state) => {
                *space.state.borrow_mut() = Some(self.observer.fork(state, &tracee)?);
                Ok(())
            }
            None => Ok(()),
        });
        let result = result.or_else(|error| if sys::was_killed(pid) { Ok(()) } else { Err(error) });
        if let (Err(_), Some(state)) = (&result, &mut *parent_space.state.borrow_mut()) {
            // The child has the parent's breakpoints. The error then ends the parent's observation.
            let _ = catch_panic(|| self.observer.leave(state, &tracee));
            self.get_thread(pid).must_detach = !is_same_process;
        }
        self.dispatch_event(pid, first_event);
        result
    }

    fn handle_exit(&mut self, pid: Pid) {
        self.unclaimed.remove(&pid);
        self.held.retain(|&held| held != pid);
        // An `execve` would wait for the tracer to reap any thread but the leader.
        let is_leader = self.threads.get(&pid).is_some_and(|thread| thread.process == pid);
        if self.threads.contains_key(&pid) {
            let tracee = self.get_tracee(pid);
            let result = catch_panic(|| self.report_exit(&tracee));
            if let Some(error) = result.err().filter(|_| !sys::was_killed(pid)) {
                print_warning(format_args!("cannot observe the exit of process {pid}: {error:#}"));
            }
            let process = self.threads.remove(&pid).map(|thread| thread.process);
            // The end of PID 1 kills the tracer, so its last thread waits here instead.
            let is_init = self.is_in_place && self.root.as_raw() == 1 && process == Some(self.root);
            if is_init && self.threads.values().all(|thread| thread.process != self.root) {
                self.outcome.status = ptrace::getevent(pid).ok().map(|status| status as i32);
                return self.end_trace();
            }
        }
        if pid == self.root || (O::WAITS_FOR_TERMINATION && is_leader && !self.is_ending) {
            let _ = send_request(libc::PTRACE_CONT, pid, 0);
        } else {
            self.report_thread_end(pid);
            let _ = send_request(libc::PTRACE_DETACH, pid, 0);
        }
    }

    fn report_exit(&mut self, tracee: &Tracee) -> Result<()> {
        let pid = tracee.pid();
        // A thread killed while it forks never reports the child, which would wait for ever.
        let call = self.threads[&pid].call.as_ref();
        if call.is_some_and(|active| arch::FORKS.contains(&active.call.number)) {
            let child = Pid::from_raw(tracee.registers()?.result() as i32);
            let is_new =
                child.as_raw() > 0 && child != self.root && !self.threads.contains_key(&child);
            if is_new {
                self.adopt_child(pid, child, false)?;
            }
        }
        let space = &self.threads[&pid].space;
        match &mut *space.state.borrow_mut() {
            Some(state) if !space.is_left.get() => {
                self.observer.exit(state, tracee, Rc::strong_count(space) == 1)
            }
            _ => Ok(()),
        }
    }

    fn leave_space(&mut self, tracee: &Tracee) {
        let space = &self.threads[&tracee.pid()].space;
        if let (false, Some(state)) = (space.is_left.replace(true), &mut *space.state.borrow_mut())
        {
            // Without access to the memory there is nothing more to try.
            let _ = catch_panic(|| self.observer.leave(state, tracee));
        }
    }

    fn end_trace(&mut self) {
        self.is_ending = true;
        self.request_detach(|_| true);
    }

    fn request_detach(&mut self, is_selected: impl Fn(&Thread<O::Space>) -> bool) {
        for (&pid, thread) in self.threads.iter_mut().filter(|it| is_selected(it.1)) {
            if !std::mem::replace(&mut thread.must_detach, true) {
                let _ = send_request(libc::PTRACE_INTERRUPT, pid, 0);
            }
        }
    }

    /// Requests on a stopped thread fail only if it was killed, which a later wait reports.
    fn resume_thread(&mut self, tracee: &Tracee, signal: i32, is_group_stop: bool) {
        let (pid, root) = (tracee.pid(), self.root);
        let thread = self.get_thread(pid);
        // The command's own process stays attached, so that its status waits for the tracer.
        thread.must_detach |= thread.space.is_left.get() && thread.process != root;
        if !thread.must_detach {
            let request = if is_group_stop { libc::PTRACE_LISTEN } else { libc::PTRACE_SYSCALL };
            let _ = send_request(request, pid, signal);
            return;
        }
        self.leave_space(tracee);
        // A detach wakes the thread as a signal does, so an interruptible call must exit first. A
        // breakpoint that was hit but not yet reported would kill the untraced thread.
        let call = &self.threads[&pid].call;
        if call.as_ref().is_some_and(ActiveCall::is_interruptible) {
            let _ = send_request(libc::PTRACE_INTERRUPT, pid, 0);
        } else if !signals::is_trap_pending(pid).unwrap_or(false) {
            return self.detach_thread(tracee, signal);
        }
        let _ = send_request(libc::PTRACE_SYSCALL, pid, signal);
    }

    fn detach_thread(&mut self, tracee: &Tracee, signal: i32) {
        let pid = tracee.pid();
        self.report_thread_end(pid);
        let thread = self.threads.remove(&pid).expect("the thread is being dispatched");
        match thread.call {
            // Nothing would add up the counts of two attempts.
            Some(call) if call.has_transferred_bytes() => drop(call.cancel_restart(tracee)),
            Some(call) if !call.is_rewound() => {}
            _ if signal == 0 && thread.phase == Phase::Running => {
                let _ = thread.signals.restore_trap_handler(tracee);
            }
            _ => {}
        }
        if thread.detaches_last {
            let _ = ptrace::setoptions(pid, Options::empty());
            self.held.push(pid);
        } else {
            let _ = send_request(libc::PTRACE_DETACH, pid, signal);
        }
    }

    fn release_held_threads(&mut self) {
        let is_pending = |it: &Thread<_>| it.must_detach && it.phase != Phase::InVfork;
        if self.held.is_empty()
            || self.threads.values().any(is_pending)
            || (self.may_hold_until_exit && self.is_ending && self.threads.is_empty())
        {
            return;
        }
        for pid in self.held.drain(..) {
            let _ = send_request(libc::PTRACE_DETACH, pid, 0);
        }
    }
}
