//! `forelink run`: becomes the program, with the runtime as its auditor.
//!
//! A prepared program is executed before libc starts. All else begins as a constructor, before Rust's
//! runtime, which would ignore `SIGPIPE` and reopen closed standard descriptors. The program must
//! inherit both as they were. Closing a file would release the record locks that the process holds
//! on it, so only a child opens the program and its libraries.

mod arch;
mod background;
mod child;

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::exit;

use anyhow::{Context, Result, bail};
use forelink_check::launch::parse_options;
use forelink_check::process_status::ProcessStatus;
use forelink_check::system::Kernel;
use forelink_engine::{self as engine, Circumstances, LaunchRequest};
use forelink_format::activity::Event;
use forelink_format::name::{self, Audit, Mode, OnMiss, Scope};
use forelink_format::{Miss, Reason, StatCall};
use forelink_model::StartKey;
use forelink_record::{Loader, filter_loader_variables, find_command, follow_scripts};
use forelink_store::Store;
use nix::errno::Errno;
use nix::unistd;

pub use child::isolate;
use child::{can_fork_unnoticed, holds_record_locks, run_in_child};

/// A child's exit code is an index into this, or [`FAILURE_CODE`].
const STAT_CALLS: [StatCall; 2] = [StatCall::Fstatat, StatCall::Fstat];
const FAILURE_CODE: u8 = 2;

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char) =
    before_main;

/// # Safety
/// glibc calls it, with the process's arguments and environment.
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C" fn before_main(
    _: c_int,
    arguments: *const *const c_char,
    environment: *const *const c_char,
) {
    // SAFETY: each is a list of C strings that ends in a null pointer, and lives for good.
    let [arguments, environment] = [arguments, environment].map(|list| unsafe {
        (0..)
            .map(|index| *list.add(index))
            .take_while(|it| !it.is_null())
            .map(|it| CStr::from_ptr(it))
            .collect::<Vec<_>>()
    });
    if let Some(launch) = Launch::parse(&arguments, environment) {
        disable_backtraces();
        launch.start();
    }
}

/// `RUST_BACKTRACE` is meant for the program. Here it would make each miss capture a backtrace for
/// its error, which takes 15 ms. `std` reads the variable once, so this hides it from that read.
fn disable_backtraces() {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    let empty = [std::ptr::null()];
    // SAFETY: there is one thread, and the pointer is restored before `empty` ends.
    unsafe {
        let original = environ;
        environ = empty.as_ptr();
        drop(std::backtrace::Backtrace::capture());
        environ = original;
    }
}

/// Replaces glibc's reading of `GLIBC_TUNABLES`, which is meant for the program. With
/// `glibc.mem.tagging`, static programs have been seen to crash before `main`.
#[unsafe(no_mangle)]
extern "C" fn __wrap___tunables_init(_environment: *const *const c_char) {}

struct Launch {
    /// As typed, or as the kernel was given it.
    name: &'static CStr,
    arguments: Vec<&'static CStr>,
    /// Without the runtime's own `LD_AUDIT`.
    environment: Vec<&'static CStr>,
    required: bool,
    scope: Scope,
    /// Whether this is the `run --inherit` itself, whose worker serves all descendants.
    starts_job: bool,
    /// The runtime has looked already, and missed.
    missed: bool,
}

fn os(text: &CStr) -> &OsStr {
    OsStr::from_bytes(text.to_bytes())
}

fn value<'a>(variable: &'a CStr, name: &str) -> Option<&'a [u8]> {
    variable.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

impl Launch {
    /// `None` leaves the command line to clap, for help, an error, or another command.
    fn parse(arguments: &[&'static CStr], mut environment: Vec<&'static CStr>) -> Option<Launch> {
        let before = environment.len();
        environment.retain(|variable| !Audit::is_variable(variable.to_bytes()));
        let scope = if environment.len() == before { Scope::Program } else { Scope::Descendants };
        match *arguments {
            [mark, flag, name, ref given @ ..] if mark == name::RETURN_MARK => {
                let inserted = count_inserted_arguments(name, given);
                let (arguments, required) =
                    (given.get(inserted..)?.to_vec(), flag == name::REQUIRED);
                Some(Launch {
                    name,
                    arguments,
                    environment,
                    required,
                    scope,
                    starts_job: false,
                    missed: true,
                })
            }
            _ => {
                let mut rest = arguments.iter().copied().peekable();
                let (required, asked) = parse_options(&mut rest)?;
                let arguments: Vec<_> = rest.collect();
                Some(Launch {
                    name: arguments.first()?,
                    arguments,
                    environment,
                    required,
                    scope: if asked == Scope::Descendants { asked } else { scope },
                    starts_job: asked == Scope::Descendants,
                    missed: false,
                })
            }
        }
    }

    fn start(mut self) -> ! {
        let mode = Mode::parse(
            self.environment.iter().find_map(|variable| value(variable, name::MODE_VARIABLE)),
        );
        self.required |= mode == Mode::Require;
        let path =
            if self.missed { Some(os(self.name).into()) } else { find_command(os(self.name)) };
        if let Some(path) = &path {
            let accelerated = match mode {
                Mode::Off => Err(anyhow::anyhow!("{}=off is set", name::MODE_VARIABLE)),
                _ => self.get_audit_variable(path, mode),
            };
            match &accelerated {
                Err(error) if self.required && path.exists() => fail(path, error),
                _ if mode == Mode::Off => {}
                result => drop(self.finish_launch(mode, result.as_ref().err())),
            }
            accelerated.iter().for_each(|variable| self.execute(path, variable));
        }
        // A runtime that has missed once would only send the program back here, for ever.
        let options = self.missed.then_some((OnMiss::RunStock, self.scope));
        let inherited = (self.scope == Scope::Descendants)
            .then(|| get_inherited_variable(options).ok())
            .flatten();
        self.environment.extend(inherited.map(|variable| &*Box::leak(variable.into_boxed_c_str())));
        let error = match self.missed {
            true => unistd::execve(self.name, &self.arguments, &self.environment),
            false => unistd::execvpe(self.name, &self.arguments, &self.environment),
        };
        let Err(error) = error;
        eprintln!("forelink: cannot run {}: {}", os(self.name).display(), error.desc());
        // As a shell does.
        exit(if error == Errno::ENOENT { 127 } else { 126 })
    }

    /// Returns only if the kernel refuses.
    fn execute(&self, path: &Path, variable: &CStr) {
        let environment: Vec<&CStr> = self.environment.iter().copied().chain([variable]).collect();
        if let Ok(path) = CString::new(path.as_os_str().as_bytes()) {
            let _ = unistd::execve(&path, &self.arguments, &environment);
        }
    }

    /// Counts a start that failed with `error` before it reached the runtime, and starts a worker if
    /// one is needed.
    fn finish_launch(&self, mode: Mode, error: Option<&anyhow::Error>) -> Result<()> {
        check_ids()?;
        let store = Store::locate()?;
        let activity = engine::get_activity(&store);
        let is_declared = self.environment.iter().any(|it| {
            value(it, name::OPTIONAL_CALLS_VARIABLE).is_some_and(name::declares_optional_calls)
        });
        // With `--inherit`, the runtime counts it.
        if let Some(error) = error.filter(|_| self.scope == Scope::Program)
            && (is_declared || ProcessStatus::read(&Kernel::UNRESTRICTED).is_unfiltered())
        {
            let reason =
                if error.is::<RepeatedFailure>() { Reason::Declined } else { Reason::NotPrepared };
            activity.log_event(Event { is_direct: true, ..Event::from_miss(reason) });
        }
        if mode != Mode::Cached
            && (self.starts_job || activity.is_worker_needed())
            && can_fork_unnoticed()
        {
            background::start_worker(&store, self.starts_job)?;
        }
        Ok(())
    }

    /// Returns the `LD_AUDIT` that tries the start's entry. If there is no current one, it has one
    /// built: now if a hit is required, and otherwise later.
    fn get_audit_variable(&self, path: &Path, mode: Mode) -> Result<CString> {
        check_ids()?;
        let variables =
            filter_loader_variables(self.environment.iter().map(|it| os(it).to_owned()));
        let (store, key) =
            (Store::locate()?, StartKey { variables, ..engine::get_current_key(path)? });
        let mut request = LaunchRequest::new(&store, &key, Circumstances::read());
        (request.is_required, request.has_missed) = (self.required, self.missed);
        let stat_call = if can_fork_unnoticed() {
            attempt_in_child(&request, path, || match mode {
                Mode::Cached => engine::use_existing_entry(&request)?.with_context(|| {
                    format!("it has no entry, and {}=cached is set", name::MODE_VARIABLE)
                }),
                _ => engine::prepare_launch(&request),
            })?
        } else {
            let can_look = self.required && !holds_record_locks();
            let stat_call = can_look.then(|| engine::use_existing_entry(&request)).transpose()?;
            stat_call.flatten().context(
                "preparing it takes a child process, which would become process 1 of the new PID \
                 namespace; run `forelink prepare` for it first",
            )?
        };
        let on_miss = OnMiss::choose(mode, self.required, self.missed);
        engine::find_audit_variable(&store, stat_call, Some((on_miss, self.scope)))
            .context("the runtime was removed at once; try again")
    }
}

fn check_ids() -> Result<()> {
    if (unistd::getuid(), unistd::getgid()) != (unistd::geteuid(), unistd::getegid()) {
        bail!("the real and effective ids differ, and such starts always take the stock path");
    }
    Ok(())
}

#[derive(Debug)]
struct RepeatedFailure;

impl std::fmt::Display for RepeatedFailure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an earlier attempt failed with the same inputs")
    }
}

/// Returns how many arguments the kernel put before those of the script `name`.
fn count_inserted_arguments(name: &CStr, arguments: &[&CStr]) -> usize {
    // An interpreter gets the script's path as an argument.
    if !arguments.iter().skip(1).any(|&argument| argument == name) {
        return 0;
    }
    let count = || follow_scripts(os(name).as_ref()).map_or(0, |(_, count)| count as u8);
    let counted = (holds_record_locks() && can_fork_unnoticed()).then(|| run_in_child(count).ok());
    counted.flatten().flatten().unwrap_or_else(count).into()
}

fn fail(path: &Path, error: &anyhow::Error) -> ! {
    eprintln!("forelink: {} is not accelerated: {error:#}", path.display());
    exit(Miss::STATUS.into())
}

/// Executes `attempt` in a child, unless it has failed before with the same inputs. If the start of
/// `path` requires a hit, a failure ends this process.
fn attempt_in_child(
    request: &LaunchRequest,
    path: &Path,
    attempt: impl FnOnce() -> Result<StatCall>,
) -> Result<StatCall> {
    if engine::has_failed_before(request) {
        bail!(RepeatedFailure);
    }
    let exit_code = run_in_child(|| match attempt() {
        Ok(stat_call) => u8::from(stat_call != STAT_CALLS[0]),
        Err(error) if request.is_required => fail(path, &error),
        Err(_) => FAILURE_CODE,
    })?;
    match exit_code {
        Some(Miss::STATUS) => exit(Miss::STATUS.into()),
        Some(code) => STAT_CALLS.get(usize::from(code)).copied().context("preparing it failed"),
        None => {
            run_in_child(|| engine::record_launch_failure(request).is_err().into())?;
            bail!("a seccomp filter forbids a system call that preparing needs, such as ptrace")
        }
    }
}

/// Returns the `LD_AUDIT` for the children of a program that is not accelerated itself.
fn get_inherited_variable(options: Option<(OnMiss, Scope)>) -> Result<CString> {
    let store = Store::locate()?;
    let find_variable =
        || STAT_CALLS.iter().find_map(|&it| engine::find_audit_variable(&store, it, options));
    if let Some(variable) = find_variable() {
        return Ok(variable);
    }
    if can_fork_unnoticed() {
        let key = StartKey { program: store.path().to_owned(), ..StartKey::default() };
        let request = LaunchRequest::new(&store, &key, Circumstances::read());
        attempt_in_child(&request, store.path(), || {
            let stat_call = Loader::system()?
                .stat_call()
                .inspect_err(|_| drop(engine::record_launch_failure(&request)))?;
            engine::install_runtime(&store, stat_call).map(|()| stat_call)
        })?;
    }
    find_variable().context("the runtime cannot be installed")
}
