//! What the commands on the cache share.

use std::time::Duration;

use anyhow::{Result, ensure};
use forelink_engine::{Context, Goal, Report, Row, Target, execute_goal, list_stored_targets};
use forelink_model::EntryKind;

use crate::output;
use crate::root::Root;

pub fn create_context() -> Result<Context> {
    Ok(Context { create_progress: output::create_progress, ..Context::from_environment()? })
}

/// Executes `goal` for each of `targets`, or for this machine if there is none.
pub fn execute_for_targets(
    context: &mut Context,
    targets: &[Target],
    goal: Goal,
) -> Result<Report> {
    let mut execute = |target| context.select_target(target).map(|()| execute_goal(context, goal));
    let this_machine = [Target::this_machine()];
    let targets = if targets.is_empty() { &this_machine } else { targets };
    let reports = targets.iter().map(&mut execute).collect::<Result<Vec<_>>>()?;
    Ok(reports.into_iter().reduce(Report::merge).unwrap_or_default())
}

/// Executes `goal` for this machine, or in an image for the machines that it was prepared for.
pub fn execute_in_root(context: &mut Context, root: &Root, goal: Goal) -> Result<Report> {
    let targets = if root.is_given() { list_stored_targets(context)? } else { Vec::new() };
    execute_for_targets(context, &targets, goal)
}

/// A context from before this call would hold the loader that the previous copy was made from.
pub fn install_loader_copy() -> Result<()> {
    forelink_install::enable(create_context()?.loaders.get_system_loader()?.stat_call()?)
}

pub fn print_scope_notice(context: &Context) {
    if !context.read_only_stores.is_empty() {
        eprintln!(
            "forelink: your cache serves only `forelink run`; direct starts use the system cache"
        );
    }
}

/// Prints the report's warnings and evictions to standard error.
pub fn print_warnings(report: &Report) {
    report.warnings.iter().for_each(|warning| eprintln!("forelink: {warning}"));
    if let Some((last, others)) = report.evicted.split_last() {
        let others =
            if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        eprintln!(
            "forelink: the cache is full, so it dropped the entries of {}{others}; see `forelink prepare --limit`",
            last.display()
        );
    }
}

pub fn list_variables(row: &Row) -> Vec<String> {
    row.key.variables.iter().map(|variable| variable.display().to_string()).collect()
}

/// Names the kind of entry that a start uses, with the cause of a fallback to bindings.
pub fn describe_entry(kind: EntryKind, declined: Option<&str>) -> String {
    match (kind, declined) {
        (EntryKind::Snapshot, _) => "a snapshot".into(),
        (_, Some(cause)) => format!("bindings, and no snapshot: {cause}"),
        (_, None) => "portable bindings".into(),
    }
}

/// Accepts a number of seconds, or a duration with units such as `1min 30s`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    const MAX_DURATION: Duration = Duration::from_secs(u32::MAX as u64);
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!(!duration.is_zero() && duration <= MAX_DURATION, "it must be above 0 and below 2^32 s");
    Ok(duration)
}
