//! Starts the worker, so that the program does not notice it.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::Result;
use forelink_check::process_status::ProcessStatus;
use forelink_check::system::Kernel;
use forelink_engine::{Circumstances, Worker};
use forelink_store::{LockAttempt, Store};
use nix::sys::prctl::get_child_subreaper;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{self, ForkResult};

use super::child::{isolate, run_in_child};

/// Where the start has to wait for the queue, no further entry is begun after this time.
const INLINE_TIME_LIMIT: Duration = Duration::from_secs(1);

const DEFAULT_STACK_LIMIT: u64 = 8 << 20;

/// Has the queue of `store` served. With `follows_job`, that lasts as long as this process does.
pub fn start_worker(store: &Store, follows_job: bool) -> Result<()> {
    let (circumstances, status) =
        (Circumstances::read(), ProcessStatus::read(&Kernel::UNRESTRICTED));
    // A filter may kill for `prctl`, so a child tries it first.
    let can_ask = status.is_unfiltered()
        || run_in_child(|| get_child_subreaper().is_err().into())? == Some(0);
    // An orphan would become a child of a subreaper, and a tracer would wait for it.
    let can_detach = can_ask && get_child_subreaper() == Ok(false) && status.tracer_pid == Some(0);
    run_in_child(|| {
        let job = unistd::getppid();
        let result = match can_detach && job.as_raw() != 1 {
            true => detach_worker(store, circumstances, follows_job.then_some(job)),
            false => Worker { store, circumstances, isolate: &isolate, ignores_delays: false }
                .serve_once(Some(INLINE_TIME_LIMIT)),
        };
        result.is_err().into()
    })?;
    Ok(())
}

/// Must be called in a child, whose exit then orphans the worker.
fn detach_worker(
    store: &Store,
    circumstances: Circumstances,
    job: Option<unistd::Pid>,
) -> Result<()> {
    if job.is_none() && matches!(store.locks().lock_worker(Duration::ZERO), LockAttempt::Busy) {
        return Ok(());
    }
    let program = std::env::current_exe()?.into_os_string();
    let mut arguments = vec![program, "worker".into(), store.path().into()];
    arguments.push(format!("--circumstances={}", circumstances.0).into());
    arguments.extend(job.map(|pid| format!("--job={pid}").into()));
    let arguments = arguments.into_iter().map(|it| CString::new(it.into_vec()));
    let arguments = arguments.collect::<Result<Vec<_>, _>>()?;

    // All this comes before the fork, since an idle process may not run for a long time.
    replace_descriptors()?;
    unistd::chdir("/")?;
    // Each request brings its own limit, which could not undo the layout of an unlimited stack.
    let (soft_limit, hard_limit) = getrlimit(Resource::RLIMIT_STACK)?;
    setrlimit(Resource::RLIMIT_STACK, soft_limit.min(DEFAULT_STACK_LIMIT), hard_limit)?;
    SigSet::empty().thread_set_mask()?;
    // SAFETY: no handler is installed, and there is only one thread.
    let forked =
        unsafe { signal(Signal::SIGTERM, SigHandler::SigDfl).and_then(|_| unistd::fork()) }?;
    if let ForkResult::Child = forked {
        enter_idle_session()?;
        unistd::execv(&arguments[0], &arguments)?;
    }
    Ok(())
}

/// Closes the caller's descriptors, and leaves the root directory open as the standard three.
fn replace_descriptors() -> Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let descriptors: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    // SAFETY: no value in this process owns a descriptor now.
    unsafe { descriptors.into_iter().for_each(|descriptor| _ = libc::close(descriptor)) };
    super::child::fill_standard_descriptors();
    Ok(())
}

/// Gives this process and its children only the processor and disk time that nothing else wants.
fn enter_idle_session() -> Result<()> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    const IOPRIO_IDLE: i32 = 3 << 13;
    unistd::setsid()?;
    // A session can have a scheduling group of its own, which competes with others as an equal.
    let _ = std::fs::write("/proc/self/autogroup", "19");
    // SAFETY: the kernel reads only the parameters.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 });
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_IDLE);
    }
    Ok(())
}
