//! What `run` needs from the cache: an entry to try, and the runtime that tries it.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail};
use forelink_check::activity::{Activity, Request};
use forelink_check::launch::{Auditor, fits_audit_variable};
use forelink_format::StatCall;
use forelink_format::name::{CACHE_VARIABLE, OnMiss, Scope};
use forelink_install::{auditor_bytes, get_runtime_build};
use forelink_model::StartKey;
use forelink_record::{follow_scripts, get_search_path, peek_stat_call};
use forelink_store::{QueueEntry, Store};
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::context::Context;
use crate::executor::{StartRequest, execute_start};
use crate::failures::{Circumstances, is_failure_current, record_failure};
use crate::goals::apply_limit;
use crate::planner::{StartGoal, State};
use crate::report::Report;
use crate::session::Session;

pub struct LaunchRequest<'a> {
    pub store: &'a Store,
    /// The program can be a script.
    pub key: &'a StartKey,
    /// Whether a miss is an error. Such a start waits briefly for a concurrent build, and repeats a
    /// failed attempt in order to report its cause.
    pub is_required: bool,
    /// Whether the runtime has tried the stored entry already.
    pub has_missed: bool,
    /// Whether to build even while another process does, such as a worker that gets no processor time.
    pub(crate) builds_if_busy: bool,
    pub(crate) failure_name: u64,
}

impl<'a> LaunchRequest<'a> {
    pub fn new(store: &'a Store, key: &'a StartKey, circumstances: Circumstances) -> Self {
        let failure_name = circumstances.get_record_name(key);
        let (is_required, has_missed, builds_if_busy) = Default::default();
        LaunchRequest { store, key, is_required, has_missed, builds_if_busy, failure_name }
    }
}

pub fn get_activity(store: &Store) -> Activity<'_> {
    Activity { cache: store.path().as_os_str().as_bytes(), user: nix::unistd::geteuid().as_raw() }
}

fn create_auditor<'a>(store: &'a Store, launcher: &'a Path, stat_call: StatCall) -> Auditor<'a> {
    let [cache, launcher] = [store.path(), launcher].map(|path| path.as_os_str().as_bytes());
    Auditor { build: get_runtime_build(), cache, launcher, stat_call }
}

/// Returns the `LD_AUDIT` variable that names the runtime in `store` or a later cache, if one has it.
pub fn find_audit_variable(
    store: &Store,
    stat_call: StatCall,
    options: Option<(OnMiss, Scope)>,
) -> Option<CString> {
    let (launcher, user) = (std::env::current_exe().ok()?, nix::unistd::geteuid().as_raw());
    let (auditor, caches) =
        (create_auditor(store, &launcher, stat_call), get_search_path(store.path()));
    Some(auditor.find_variable(caches, options, user)?.as_c_str().into())
}

fn check_loadable(store: &Store) -> Result<()> {
    let (path, hint) =
        (store.path().display(), format!("set {CACHE_VARIABLE} to another directory"));
    if !fits_audit_variable(store.path().as_os_str().as_bytes()) {
        bail!("{path} is too long or holds ':' or '$', so the loader cannot use it; {hint}");
    }
    store.directory.create()?;
    if statvfs(store.path())?.flags().contains(FsFlags::ST_NOEXEC) {
        bail!("{path} is mounted noexec; {hint}");
    }
    Ok(())
}

pub fn install_runtime(store: &Store, stat_call: StatCall) -> Result<()> {
    if find_audit_variable(store, stat_call, None).is_some() {
        return Ok(());
    }
    write_runtime(store, &std::env::current_exe()?, stat_call)
}

/// `launcher` is the real path of this executable, or of a copy of it.
pub(crate) fn write_runtime(store: &Store, launcher: &Path, stat_call: StatCall) -> Result<()> {
    check_loadable(store)?;
    let auditor = create_auditor(store, launcher, stat_call);
    let path = auditor.path();
    let path =
        Path::new(OsStr::from_bytes(path.as_c_str().to_bytes())).strip_prefix(store.path())?;
    store.entries().write_runtime(path, &auditor_bytes(&auditor)?)
}

/// Returns whether an earlier attempt failed with the same inputs. This opens neither the program
/// nor its libraries, so the process that will execute the program can call it.
pub fn has_failed_before(request: &LaunchRequest) -> bool {
    !request.is_required && is_failure_current(request.store, request.failure_name, false)
}

/// Records a failure whose inputs are unknown, such as the death of the preparing process.
pub fn record_launch_failure(request: &LaunchRequest) -> Result<()> {
    record_failure(request.store, request.failure_name, request.key, &[], None)
}

pub(crate) fn resolve_script(key: &StartKey) -> Result<StartKey> {
    Ok(StartKey { program: std::path::absolute(follow_scripts(&key.program)?.0)?, ..key.clone() })
}

/// Installs the runtime for an entry that is stored already. This starts no process.
pub fn use_existing_entry(request: &LaunchRequest) -> Result<Option<StatCall>> {
    let stat_call = peek_stat_call(request.store.path(), &resolve_script(request.key)?);
    let stat_call = stat_call.filter(|_| !(request.has_missed && request.is_required));
    stat_call.map(|call| install_runtime(request.store, call).map(|()| call)).transpose()
}

/// Returns which runtime to name, after installing it. A start without a current entry is built at
/// once if it requires a hit, and otherwise left to a worker.
pub fn prepare_launch(request: &LaunchRequest) -> Result<StatCall> {
    let existing = use_existing_entry(request)?;
    match existing {
        None if request.is_required => return build_start(request, |_| {}),
        Some(_) if !request.has_missed => {}
        _ => write_request(request)?,
    }
    existing.context("it is prepared in the background")
}

fn write_request(&LaunchRequest { store, key, failure_name, .. }: &LaunchRequest) -> Result<()> {
    if is_failure_current(store, failure_name, true) {
        return Ok(());
    }
    check_loadable(store)?;
    let request = Request {
        machine_digest: forelink_record::get_machine_digest()?,
        identity: forelink_record::identity(&key.program.metadata()?),
        variables: key.variables.iter().map(|variable| variable.as_bytes()),
    };
    let entry = QueueEntry::Request {
        file_name: request.get_file_name().as_c_str().to_string_lossy().into(),
    };
    if store.activity().read_request(&entry).is_none_or(|it| it.is_suspended) {
        store.activity().remove_entry(&entry)?;
    }
    get_activity(store).write_request(&request, key.program.as_os_str().as_bytes());
    Ok(())
}

/// Makes the start current and installs the runtime. `on_build` gets the inputs of a recording.
pub(crate) fn build_start(
    request: &LaunchRequest,
    on_build: impl FnOnce(&[PathBuf]),
) -> Result<StatCall> {
    let &LaunchRequest { store, is_required, .. } = request;
    store.check_trust()?;
    check_loadable(store)?;
    let (context, key) = (Context::for_store(store.clone())?, resolve_script(request.key)?);
    let session = Session::new(&context, store);
    if !is_required {
        // Neither an entry nor its failure could be stored, so each start would record again.
        store.directory.check_free_space()?;
        session.disable_lock_waits();
    }
    let skips_if_busy = !is_required && !request.builds_if_busy;
    let start_request = StartRequest { skips_if_busy, ..StartRequest::new(StartGoal::Run, &key) };
    let mut result = execute_start(&session, &start_request);
    let row = result.row;
    // This removes the replaced files, so that none shadows the new entry. The start can go on
    // even if it fails.
    if row.id.is_some() && row.state != State::UpToDate {
        on_build(&result.input_paths);
        let _ = apply_limit(&session, &mut Report { rows: vec![row.clone()], ..Report::default() });
    }
    let installed = match row.kind {
        Some(_) => peek_stat_call(store.path(), &key)
            .context("its entry was removed at once; try again")
            .and_then(|stat_call| install_runtime(store, stat_call).map(|()| stat_call)),
        None => Err(anyhow!(row.reason.clone().unwrap_or_default())),
    };
    if row.kind.is_none() && row.state != State::Busy {
        result.input_paths.push(key.program);
        let _ = record_failure(
            store,
            request.failure_name,
            request.key,
            &result.input_paths,
            result.error.as_ref(),
        );
    }
    installed
}
