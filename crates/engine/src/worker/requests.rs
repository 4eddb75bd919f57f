//! Serves a request to prepare a start.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use forelink_check::activity::digest_identity;
use forelink_record::{Program, identity};
use forelink_store::{QueueEntry, StoredRequest};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::Worker;
use super::history::{create_history, get_stable_time, read_series, record_build};
use crate::failures::is_failure_current;
use crate::launch::{LaunchRequest, build_start, record_launch_failure, resolve_script};
use crate::planner::{Decision, RequestState, plan_request};

/// A start writes its request within microseconds, unless it is killed or the disk is full.
const MAX_WRITE_TIME: Duration = Duration::from_secs(10);
const MAX_SKIPPED_STARTS: usize = 32;

/// Returns the delay after which to examine `entry` again, if it is to wait.
pub fn serve_request(worker: &Worker, entry: &QueueEntry) -> Result<Option<Duration>> {
    let (store, activity) = (worker.store, worker.store.activity());
    let remove_entry = || activity.remove_entry(entry).map(|()| None);
    let Some(request) = activity.read_request(entry) else {
        let is_abandoned = activity.get_age(entry).is_some_and(|age| age > MAX_WRITE_TIME);
        return if is_abandoned { remove_entry() } else { Ok(None) };
    };
    let launch = LaunchRequest {
        builds_if_busy: worker.ignores_delays,
        ..LaunchRequest::new(store, &request.key, worker.circumstances)
    };
    if is_failure_current(store, launch.failure_name, true) {
        return activity.suspend_request(entry).map(|()| None);
    }
    // A start asks again when it finds no request.
    if request.is_suspended {
        return remove_entry();
    }

    let key = resolve_script(&request.key).unwrap_or_else(|_| request.key.clone());
    let series_name = key.get_general_id().0;
    let series = read_series(store, series_name);
    // A program in a temporary directory has another path each time, and the same headers.
    let program_name = Program::open(&key.program).ok().map(|program| program.key);
    let predecessor = program_name.and_then(|name| activity.read_history(name));
    let is_skipped =
        predecessor.as_ref().is_some_and(|it| it.skipped_starts.contains(&series_name));
    let is_new = store.user_data().find_recipe(&key).is_ok_and(|it| it.is_none());
    let input_paths = series.iter().flat_map(|it| &it.paths).map(Path::new);
    let state = RequestState {
        is_obsolete: is_obsolete(&request),
        is_first_request: is_new && !is_skipped,
        has_temporary_predecessor: predecessor
            .as_ref()
            .is_some_and(|it| it.paths.iter().any(|path| !Path::new(path).exists())),
        build_count: worker.count_builds(series.as_ref()),
        stable_time: get_stable_time(input_paths.chain([&*key.program])),
    };
    match (plan_request(&state), program_name.zip(predecessor)) {
        (Decision::Wait(delay), _) => Ok(Some(delay)),
        (Decision::Skip, Some((name, mut history))) => {
            history.skipped_starts.insert(0, series_name);
            history.skipped_starts.truncate(MAX_SKIPPED_STARTS);
            activity.write_history(name, &history)?;
            remove_entry()
        }
        (Decision::Skip | Decision::Discard, _) => remove_entry(),
        (Decision::Build, _) => {
            match build_request(
                worker,
                &request,
                &launch,
                series_name,
                program_name.filter(|_| is_new),
            )? {
                true => remove_entry(),
                false => activity.suspend_request(entry).map(|()| None),
            }
        }
    }
}

/// The worker may run the program's own loader, so it takes only the very file that was started.
fn is_obsolete(request: &StoredRequest) -> bool {
    let status = request.key.program.metadata();
    !status.is_ok_and(|it| digest_identity(&identity(&it)) == request.identity_digest)
        || request.search_paths.iter().any(|path| !path.exists())
}

/// Returns false if the attempt has failed, and is not to be repeated. `program_name` names the
/// history in which a new start becomes the predecessor of the next.
fn build_request(
    worker: &Worker,
    request: &StoredRequest,
    launch: &LaunchRequest,
    series_name: u64,
    program_name: Option<u64>,
) -> Result<bool> {
    let exit_code = (worker.isolate)(&|| {
        if let Some(name) = program_name {
            let paths = request.search_paths.iter().chain([&launch.key.program]).map(Into::into);
            let _ =
                worker.store.activity().write_history(name, &create_history(1, paths.collect()));
        }
        // It decides whether the kernel maps the loader above or below the program.
        if let Some((soft, (_, hard))) =
            request.stack_limit.zip(getrlimit(Resource::RLIMIT_STACK).ok())
        {
            let _ = setrlimit(Resource::RLIMIT_STACK, soft, hard);
        }
        let record = |paths: &[PathBuf]| {
            let _ = record_build(worker.store, series_name, &request.key.directory, paths);
        };
        build_start(launch, record).is_err().into()
    })?;
    if exit_code.is_none() {
        record_launch_failure(launch)?;
    }
    Ok(exit_code == Some(0) || !is_failure_current(worker.store, launch.failure_name, true))
}
