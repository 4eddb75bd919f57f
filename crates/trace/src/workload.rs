//! Starts a command so that it can be traced from its first instruction.
//!
//! The command's process waits on a socket before `execve`. The tracer attaches and then answers.
//! If the tracer fails or is killed first, the socket closes and the command runs untraced, so no
//! process is ever left stopped.

use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, panic, thread};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::SigSet;
use nix::unistd::{self, ForkResult, Pid};

use crate::follow::{Follower, print_warning};
use crate::{Observer, conflict, proc, sys};

/// Runs `command` as a child under `observer`, and returns its status.
///
/// The command is killed if this process ends first. [`Workload::exec_in_place`] is the
/// transparent alternative.
pub fn follow(command: &mut Command, observer: &mut (impl Observer + Send)) -> Result<ExitStatus> {
    let status = Workload::spawn(command)?.follow(observer)?;
    status.context("cannot get the command's exit status")
}

/// The number that a shell would report for `status`.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// A process that waits to execute its command.
pub struct Workload {
    pid: Pid,
    is_in_place: bool,
    /// In place, this stays open until the tracer exits, so that its error message comes first.
    socket: ManuallyDrop<UnixStream>,
}

impl Workload {
    /// Forks a child for `command`.
    pub fn spawn(command: &mut Command) -> Result<Workload> {
        let (socket, command_socket) = UnixStream::pair()?;
        // SAFETY: the child takes no lock but glibc's allocator, which `fork` resets, and std's
        // read lock on the environment, which forelink never modifies.
        match unsafe { unistd::fork() }.context("cannot fork")? {
            ForkResult::Parent { child } => {
                Ok(Workload { pid: child, is_in_place: false, socket: ManuallyDrop::new(socket) })
            }
            ForkResult::Child => {
                drop(socket);
                let error = match wait_for_tracer(command_socket) {
                    Ok(()) => command.exec(),
                    Err(error) => error,
                };
                // SAFETY: this ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(error.raw_os_error().unwrap_or(libc::EINVAL)) }
            }
        }
    }

    /// Replaces this process with `command`, and returns in a new process, the tracer.
    ///
    /// So the command has this process's id, parent, signals, limits and descriptors, and its exit
    /// status goes straight to the caller. The caller sees that status only once the tracer has
    /// exited. Of the inherited descriptors, the tracer keeps only standard error.
    ///
    /// An error means that `command` cannot be executed, and is returned in the original process.
    /// This process must have a single thread.
    pub fn exec_in_place(command: &mut Command) -> Result<Workload> {
        let pid = Pid::this();
        let start_tracer = || {
            let (socket, command_socket) = UnixStream::pair()?;
            if fork_tracer()? {
                return anyhow::Ok(Some(socket));
            }
            drop(socket);
            // On failure, the tracer has printed why.
            let _ = wait_for_tracer(command_socket);
            Ok(None)
        };
        match start_tracer() {
            Ok(Some(socket)) => {
                isolate_tracer();
                return Ok(Workload { pid, is_in_place: true, socket: ManuallyDrop::new(socket) });
            }
            Ok(None) => {}
            Err(error) => print_warning(format_args!("the command runs untraced: {error:#}")),
        }
        // SAFETY: the closure only makes system calls, and no fork precedes it.
        unsafe { command.pre_exec(restore_inherited_state) };
        Err(command.exec().into())
    }

    pub fn get_pid(&self) -> Pid {
        self.pid
    }

    /// Returns a function that lets the command run untraced, if it is still waiting. Otherwise a
    /// command in place that is never followed waits until the tracer exits.
    pub fn create_releaser(&self) -> io::Result<impl FnOnce() + use<>> {
        let socket = self.socket.try_clone()?;
        Ok(move || drop(socket.shutdown(std::net::Shutdown::Both)))
    }

    /// Runs the command under `observer` until its process ends, and detaches from the rest.
    ///
    /// Returns `None` if a command in place had to be detached before it ended.
    pub fn follow(mut self, observer: &mut (impl Observer + Send)) -> Result<Option<ExitStatus>> {
        if self.is_in_place {
            // The kernel releases the command's status when the tracing thread ends.
            self.attach(Options::empty()).context("the command runs untraced")?;
            let outcome = Follower::new(observer, self.pid, true).run()?;
            if outcome.status.is_some() && !outcome.has_executed {
                // The original process has reported the error.
                std::process::exit(1);
            }
            return Ok(outcome.status.map(ExitStatus::from_raw));
        }
        // On a thread of its own, a wait sees only this workload.
        let trace = || {
            self.attach(Options::PTRACE_O_EXITKILL)?;
            Follower::new(observer, self.pid, false).run()
        };
        let outcome = thread::scope(|scope| scope.spawn(trace).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload));
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let reaped_status = sys::reap_thread(self.pid);
        let outcome = outcome?;
        let status = ExitStatus::from_raw(outcome.status.map_or(reaped_status, Ok)?);
        match status.code().filter(|_| !outcome.has_executed) {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)).context("cannot start it"),
            None => Ok(Some(status)),
        }
    }

    fn attach(&mut self, extra_options: Options) -> Result<()> {
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACEEXIT;
        let mut descriptors = proc::list_extra_descriptors(self.pid).into_iter();
        let is_server = descriptors.any(|it| conflict::is_fuse_device(self.pid, it));
        ensure!(!is_server, "it inherits a descriptor of /dev/fuse");
        self.socket.write_all(&Pid::this().as_raw().to_ne_bytes())?;
        self.socket.read_exact(&mut [0]).context("it ended before it started")?;
        ptrace::seize(self.pid, options | extra_options).context("cannot attach with ptrace")?;
        // System call stops can only be requested from a stop.
        sys::send_request(libc::PTRACE_INTERRUPT, self.pid, 0)?;
        // This fails only if the process was killed, which the next wait reports.
        let _ = self.socket.write_all(&[0]);
        Ok(())
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        if !self.is_in_place {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}

fn wait_for_tracer(mut socket: UnixStream) -> io::Result<()> {
    let mut tracer = [0; 4];
    socket.read_exact(&mut tracer)?;
    // Yama lets only an ancestor attach, unless this names the tracer. It fails without Yama.
    // SAFETY: this call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, i32::from_ne_bytes(tracer) as libc::c_ulong) };
    socket.write_all(&[0])?;
    socket.read_exact(&mut [0])
}

/// Creates a process that this one's `wait` does not see. Returns `true` in that process.
fn fork_tracer() -> Result<bool> {
    let read_namespace = |name| fs::read_link(format!("/proc/self/ns/{name}")).ok();
    ensure!(
        read_namespace("pid") == read_namespace("pid_for_children"),
        "its children start in another PID namespace"
    );
    // An orphan would come back to this process as an ordinary child.
    let is_reaper = Pid::this().as_raw() == 1 || prctl::get_child_subreaper()?;
    // SAFETY: with no flags this is a `fork` whose child sends no SIGCHLD and is hidden from a
    // plain `wait`. The process has a single thread.
    let child = Errno::result(unsafe { libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) });
    let child = Pid::from_raw(child.context("cannot fork the tracer")? as i32);
    if child.as_raw() != 0 {
        let status = if is_reaper { 0 } else { sys::reap_thread(child)? };
        ensure!(status == 0, "cannot fork the tracer");
        return Ok(false);
    }
    if !is_reaper {
        // SAFETY: the process has a single thread, and `_exit` runs no exit handlers.
        unsafe {
            match unistd::fork() {
                Ok(ForkResult::Child) => {}
                result => libc::_exit(result.is_err().into()),
            }
        }
    }
    Ok(true)
}

/// Keeps the tracer from the command's signals, and from holding the caller's pipes and sockets.
fn isolate_tracer() {
    extern "C" fn discard_signal(_: i32) {}
    // A new session would also leave the caller's scheduling autogroup.
    let _ = unistd::setpgid(Pid::this(), Pid::this());
    // A service manager signals every process of a control group. Unlike SIG_IGN, a handler is not
    // inherited by the programs that an observer starts.
    for signal in 1..=libc::SIGRTMAX() {
        let handler = match signal {
            libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE | libc::SIGTRAP => continue,
            libc::SIGCHLD => libc::SIG_DFL,
            // This lets a background process group write to a terminal that has TOSTOP set.
            libc::SIGTTOU => libc::SIG_IGN,
            _ => discard_signal as *const () as libc::sighandler_t,
        };
        // SAFETY: the handler does nothing. glibc's `signal` sets SA_RESTART.
        unsafe { libc::signal(signal, handler) };
    }
    let _ = SigSet::empty().thread_set_mask();
    for descriptor in proc::list_extra_descriptors(Pid::this()) {
        // SAFETY: std sets FD_CLOEXEC on all that it opens, so no object owns this descriptor.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
    if let Ok(null) = fs::File::options().read(true).write(true).open("/dev/null") {
        for descriptor in [libc::STDIN_FILENO, libc::STDOUT_FILENO] {
            // SAFETY: this replaces a standard descriptor, which stays open.
            unsafe { libc::dup2(null.as_raw_fd(), descriptor) };
        }
    }
}

static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);
static WAS_DESCRIPTOR_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// Runs before Rust's runtime, which ignores SIGPIPE and opens closed standard descriptors.
#[used]
#[unsafe(link_section = ".init_array")]
static SAVE_INHERITED_STATE: extern "C" fn() = save_inherited_state;

extern "C" fn save_inherited_state() {
    // SAFETY: both calls only read state, into a local of plain data.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        WAS_SIGPIPE_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
        for (descriptor, was_closed) in (0..).zip(&WAS_DESCRIPTOR_CLOSED) {
            was_closed.store(libc::fcntl(descriptor, libc::F_GETFD) < 0, Relaxed);
        }
    }
}

fn restore_inherited_state() -> io::Result<()> {
    // SAFETY: no handler is installed, and the descriptors stay open unless `execve` succeeds.
    unsafe {
        if WAS_SIGPIPE_IGNORED.load(Relaxed) {
            libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        }
        for (descriptor, _) in (0..).zip(&WAS_DESCRIPTOR_CLOSED).filter(|it| it.1.load(Relaxed)) {
            libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
    Ok(())
}
