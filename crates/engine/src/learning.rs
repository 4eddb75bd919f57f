//! `learn`: prepares each start of a traced workload, and stores what was recorded.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use forelink_learn::{
    Preparation, TraceOptions, TracedStart, Workload, WorkloadTrace, trace_workload,
};
use forelink_model::{StartKey, WorkloadProfile};
use forelink_record::{LoaderTrust, PlanSize, find_page_plan};

use crate::collection::Inventory;
use crate::context::Context;
use crate::executor::{StartRequest, StartResult, execute_start};
use crate::goals::apply_limit;
use crate::planner::{StartGoal, State};
use crate::report::{Report, Row};
use crate::session::{Session, lock};

pub struct LearnReport {
    pub starts: Vec<LearnedStart>,
    /// Holds the warnings and evictions.
    pub report: Report,
}

pub struct LearnedStart {
    pub row: Row,
    pub plan: Option<PlanSize>,
    /// What the limits of a workload profile dropped.
    pub warnings: Vec<String>,
}

/// Creates the cache, and returns the name that its recipes use for each program's real path.
pub(crate) fn list_program_names(context: &Context) -> Result<HashMap<PathBuf, PathBuf>> {
    let store = &context.store;
    store.check_trust()?;
    store.directory.create()?;
    let inventory = Inventory::load(store, context.machine_digest)?;
    let mut recipes = inventory.list_recipes();
    // The last name for a real path wins.
    recipes.sort_by_cached_key(|&(id, _)| store.user_data().has_profile(id));
    let names = recipes.into_iter().map(|(_, recipe)| recipe.key.program.clone());
    Ok(names.filter_map(|it| Some((it.canonicalize().ok()?, it))).collect())
}

/// The result has no loader, which only a tracer needs.
pub(crate) fn prepare_start(session: &Session, key: &StartKey) -> Preparation {
    let row = execute_start(session, &StartRequest::new(StartGoal::EnsureCurrent, key)).row;
    crate::install_runtimes(session.context, [&row]);
    Preparation { id: row.id, error: row.reason.filter(|_| row.kind.is_none()), loader: None }
}

/// Runs `workload` once. The cache is not locked meanwhile, so the workload may run `refresh`.
fn trace_command(context: &Context, workload: Workload) -> Result<(WorkloadTrace, Vec<PathBuf>)> {
    let (store, program_names) = (&context.store, list_program_names(context)?);
    let session = Session::new(context, store);
    // The workload's process is stopped meanwhile.
    session.disable_lock_waits();
    let prepare = |key: &StartKey| {
        let preparation = prepare_start(&session, key);
        // The tracer's thread may have no child, and `stat_call` starts one the first time.
        let loader = context.loaders.find_loader(&key.program, LoaderTrust::Any).ok();
        Preparation { loader: loader.filter(|loader| loader.stat_call().is_ok()), ..preparation }
    };
    // With a stale copy of the loader, no start is accelerated.
    let is_stale = forelink_install::state() == forelink_install::State::Stale;
    let runtime = (!is_stale).then_some(forelink_install::RUNTIME);
    let options = TraceOptions { cache: store.path(), runtime, program_names, prepare: &prepare };
    let trace = trace_workload(workload, options)?;
    Ok((trace, std::mem::take(&mut lock(&session.released_files))))
}

/// Adds the run's profile to the stored one. Returns warnings for what its limits dropped.
fn store_profile(context: &Context, start: &TracedStart) -> Result<Vec<String>> {
    let Some(id) = start.preparation.id else { return Ok(Vec::new()) };
    let dropped_count = context.store.user_data().add_profile(id, &start.profile)?;
    let (max_sequences, max_steps) = (WorkloadProfile::MAX_SEQUENCES, WorkloadProfile::MAX_STEPS);
    let mut warnings = Vec::new();
    if dropped_count != 0 {
        warnings.push(format!(
            "the oldest {dropped_count} of its dlopen sequences were dropped; the limit is {max_sequences}"
        ));
    }
    if start.profile.dlopen_sequences.iter().any(|sequence| sequence.len() >= max_steps) {
        warnings.push(format!("dlopen and dlclose calls after the first {max_steps} were dropped"));
    }
    Ok(warnings)
}

/// Builds the entries that come from the start's profile. This also restores a recipe that a
/// concurrent command has evicted.
fn build_learned_entries(session: &Session, start: &TracedStart) -> StartResult {
    match start.preparation.id {
        Some(_) => execute_start(session, &StartRequest::new(StartGoal::Learn, &start.key)),
        None => {
            let row =
                Row::new(&start.key.program, State::Declined, start.preparation.error.clone());
            Row { key: start.key.clone(), ..row }.into()
        }
    }
}

/// Once the workload has run, each failure is part of the result.
pub fn learn_workload(
    context: &Context,
    workload: Workload,
    adds_to_boot_plan: bool,
) -> Result<LearnReport> {
    let (trace, released_files) = trace_command(context, workload)?;
    store_trace(context, trace, released_files, adds_to_boot_plan)
}

/// Stores the profiles, and builds the entries that come from them.
pub(crate) fn store_trace(
    context: &Context,
    mut trace: WorkloadTrace,
    released_files: Vec<PathBuf>,
    adds_to_boot_plan: bool,
) -> Result<LearnReport> {
    let store = &context.store;
    // A program that the workload has removed again, as a configure script does, is of no use.
    trace.starts.retain(|start| start.key.program.exists());
    // User data first: it cannot be reproduced if this command is interrupted.
    let stored: Vec<_> = trace.starts.iter().map(|start| store_profile(context, start)).collect();
    let mut report = Report { cache: store.path().to_owned(), ..Report::default() };
    if adds_to_boot_plan {
        let ids = trace.starts.iter().filter_map(|start| start.preparation.id);
        let updated = store.user_data().update_boot_plan(|plan| plan.extend(ids));
        report
            .warnings
            .extend(updated.err().map(|error| format!("the boot plan is unchanged: {error:#}")));
    }
    let session = Session::new(context, store);
    *lock(&session.released_files) = released_files;
    let mut starts = Vec::new();
    for (start, stored) in trace.starts.iter().zip(stored) {
        let mut row = build_learned_entries(&session, start).row;
        let warnings = stored.unwrap_or_else(|error| {
            (row.state, row.reason) = (State::Failed, Some(format!("{error:#}")));
            Vec::new()
        });
        let plan = find_page_plan(store.path(), &start.key).ok().flatten().map(|plan| plan.size);
        starts.push(LearnedStart { row, plan, warnings });
    }
    let applied = apply_limit(&session, &mut report);
    report.warnings.extend(applied.err().map(|error| format!("{error:#}")));
    store.locks().remove_idle_file();
    Ok(LearnReport { starts, report })
}

/// Prepares the start of `key`, and adds the `dlopen` sequences in `profile` to its entries.
pub fn learn_dlopen_calls(
    context: &Context,
    key: &StartKey,
    profile: &WorkloadProfile,
) -> Result<()> {
    let session = Session::new(context, &context.store);
    let row = execute_start(&session, &StartRequest::new(StartGoal::EnsureCurrent, key)).row;
    if let Some(id) = row.id.filter(|_| !profile.dlopen_sequences.is_empty()) {
        context.store.user_data().add_profile(id, profile)?;
        execute_start(&session, &StartRequest::new(StartGoal::Learn, key));
    }
    Ok(())
}

/// Runs `command` once, and returns the files that a cold run of it reads. A program without a page
/// plan is learned; a plan from another workload stays as it is.
pub fn list_cold_files(context: &Context, command: &mut Command) -> Result<BTreeSet<PathBuf>> {
    let (store, (trace, _)) = (&context.store, trace_command(context, Workload::spawn(command)?)?);
    let (session, mut paths) = (Session::new(context, store), BTreeSet::new());
    for start in trace.starts.iter().filter(|start| start.key.program.exists()) {
        paths.extend(start.profile.files.iter().map(|file| file.path.clone()));
        let result = match find_page_plan(store.path(), &start.key) {
            Ok(Some(plan)) => {
                paths.extend(plan.paths);
                execute_start(&session, &StartRequest::new(StartGoal::EnsureCurrent, &start.key))
            }
            _ => store_profile(context, start).map(|_| build_learned_entries(&session, start))?,
        };
        paths.extend(result.files.iter().map(|path| store.path().join(path)));
    }
    Ok(paths)
}
