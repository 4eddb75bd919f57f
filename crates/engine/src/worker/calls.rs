//! Turns the `dlopen` calls that starts have reported into bindings.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use forelink_format::digest;
use forelink_model::{StartId, StartKey};
use forelink_store::{QueueEntry, Store};

use super::Worker;
use super::history::{digest_paths, get_stable_time, read_series, record_build};
use crate::context::Context;
use crate::executor::{StartRequest, execute_start};
use crate::goals::apply_limit;
use crate::planner::{Decision, RequestState, StartGoal, plan_request};
use crate::report::Report;
use crate::session::Session;
use crate::statistics::list_snapshots;

/// Returns a start whose snapshot has the name `variant`.
fn find_start(store: &Store, variant: u64) -> Result<Option<(StartId, StartKey)>> {
    let mut ids = list_snapshots(store)?.filter(|it| it.1 == variant).map(|it| it.0);
    Ok(ids.find_map(|id| Some((id, store.user_data().read_recipe(id).ok()??.key))))
}

/// Returns the delay after which to examine `entry` again, if it is to wait.
pub fn serve_calls(worker: &Worker, entry: &QueueEntry, variant: u64) -> Result<Option<Duration>> {
    let (store, activity) = (worker.store, worker.store.activity());
    let Some((id, key)) = find_start(store, variant)? else {
        return activity.remove_entry(entry).map(|()| None);
    };
    let mut profile = activity.read_observed_calls(id);
    let old_sequences = std::mem::take(&mut profile.dlopen_sequences);
    for mut sequence in old_sequences.iter().cloned().chain(activity.read_calls(entry)) {
        // A library that a program unpacks or compiles for one run is gone by now. A path in
        // `/proc` means something else in this process.
        sequence.retain(|step| !step.path.starts_with("/proc") && step.path.is_file());
        profile.add_sequence(&sequence);
    }
    let series_name = digest(b"dlopen", id.0);
    let series = read_series(store, series_name);
    let has_changed = series.as_ref().is_none_or(|it| digest_paths(&it.paths) != it.paths_digest);
    // The load that missed cannot be recorded, or has been recorded meanwhile.
    if profile.dlopen_sequences == old_sequences && !has_changed {
        return activity.remove_entry(entry).map(|()| None);
    }
    let step_paths = profile.dlopen_sequences.iter().flatten().map(|step| &*step.path);
    let input_paths = series.iter().flat_map(|it| &it.paths).map(Path::new);
    let input_paths = input_paths.filter(|path| !path.starts_with(store.path()));
    let state = RequestState {
        build_count: worker.count_builds(series.as_ref()),
        stable_time: get_stable_time(step_paths.chain(input_paths)),
        ..RequestState::default()
    };
    if let Decision::Wait(delay) = plan_request(&state) {
        return Ok(Some(delay));
    }
    activity.write_observed_calls(id, &profile)?;
    activity.remove_entry(entry)?;
    let build = || build_bindings(store, id, &key, series_name).is_err().into();
    if (worker.isolate)(&build)? != Some(0) {
        record_build(store, series_name, &key.directory, &[])?;
    }
    Ok(None)
}

fn build_bindings(store: &Store, id: StartId, key: &StartKey, series_name: u64) -> Result<()> {
    let context = Context::for_store(store.clone())?;
    let session = Session::new(&context, store);
    let request = StartRequest { id: Some(id), ..StartRequest::new(StartGoal::LearnCalls, key) };
    let mut result = execute_start(&session, &request);
    // A removed or damaged entry file then counts as a change.
    result.input_paths.extend(result.files.iter().map(|path| store.path().join(path)));
    record_build(store, series_name, &key.directory, &result.input_paths)?;
    apply_limit(&session, &mut Report { rows: vec![result.row], ..Report::default() })
}
