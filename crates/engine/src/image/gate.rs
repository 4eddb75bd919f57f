//! `check`: whether each start that was asked for would hit. It writes nothing.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use forelink_model::{EntryKind, Origin, PrepareMode, Recipe, StartId, StartKey};
use forelink_record::{self as record, Declined, EntryStatus};
use forelink_store::{ANY_MACHINE, ManifestId};

use super::Target;
use crate::collection::Inventory;
use crate::context::Context;
use crate::executor::{StartRequest, execute_start};
use crate::goals::scan_for_key;
use crate::migration::normalize_recipe;
use crate::planner::{StartGoal, State};
use crate::report::Row;
use crate::scan::SYSTEM_DIRECTORIES;
use crate::session::Session;

/// The result for one machine. Each row that fails the check has the state `Failed`.
pub struct MachineReport {
    pub target: Target,
    pub rows: Vec<Row>,
    /// The size of all machines' entries.
    pub used_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Each recipe, and each program that the `--all` policy covers.
    Requested,
    /// The starts that have entries for the machine.
    Prepared,
}

/// Checks each of `targets`. Beside others, this machine needs only what was prepared for it.
pub fn check_image(context: &mut Context, targets: &[Target]) -> Result<Vec<MachineReport>> {
    let check_target = |target: &Target| {
        let is_additional = target.machine.is_none() && targets.len() > 1;
        let scope = if is_additional { Scope::Prepared } else { Scope::Requested };
        inspect_target(context, target, StartGoal::Check, scope)
    };
    targets.iter().map(check_target).collect()
}

pub(super) fn inspect_target(
    context: &mut Context,
    target: &Target,
    goal: StartGoal,
    scope: Scope,
) -> Result<MachineReport> {
    context.select_target(target)?;
    let (store, machine) = (&context.store, context.machine_digest);
    store.check_trust()?;
    let (session, inventory) = (Session::new(context, store), Inventory::load(store, machine)?);
    let is_in_scope = |&(start, recipe): &(StartId, &Recipe)| {
        let id = ManifestId { start, kind: EntryKind::Snapshot, machine };
        scope == Scope::Requested
            || recipe.mode == PrepareMode::Portable
            || !matches!(store.manifests().read(id), Ok(None))
    };
    let recipes: Vec<_> = inventory.list_recipes().into_iter().filter(is_in_scope).collect();
    let label = if goal == StartGoal::Verify { "verifying" } else { "checking" };
    let mut rows = session.map_in_parallel(label, &recipes, |&(id, recipe)| {
        inspect_start(&session, goal, id, &normalize_recipe(recipe))
    });
    let errors = inventory.unreadable.iter();
    rows.extend(errors.map(|it| Row::new(&it.path, State::Failed, Some(it.to_string()))));
    if let Some(template) = store.user_data().read_policy()?.all
        && scope == Scope::Requested
    {
        rows.extend(list_unprepared(&session, &inventory, &normalize_recipe(&template)));
    }
    Ok(MachineReport { target: target.clone(), rows, used_bytes: inventory.get_size(|_| true) })
}

fn inspect_start(session: &Session, goal: StartGoal, id: StartId, recipe: &Recipe) -> Row {
    let execute = |goal| {
        let request = StartRequest { id: Some(id), ..StartRequest::new(goal, &recipe.key) };
        execute_start(session, &request).row
    };
    let mut row = execute(StartGoal::Check);
    if row.state == State::Hit && goal == StartGoal::Verify {
        row = execute(goal);
    }
    let inspect_others = || inspect_other_entries(session, id, recipe, row.kind);
    let failure = match row.state {
        State::Hit | State::Verified => record::run_in_directory(&recipe.key, inspect_others)
            .flatten()
            .err()
            .map(|error| format!("{error:#}")),
        // Nobody named the program, and preparing it again would change nothing.
        State::Declined | State::Removed if recipe.origin != Origin::Explicit => None,
        _ => Some(row.reason.clone().unwrap_or_default()),
    };
    match failure {
        Some(reason) => Row { state: State::Failed, reason: Some(reason), ..row },
        None => row,
    }
}

/// Inspects the page plan, and the bindings that serve a machine without a profile.
fn inspect_other_entries(
    session: &Session,
    start: StartId,
    recipe: &Recipe,
    hit_kind: Option<EntryKind>,
) -> Result<()> {
    let (store, loader) =
        (session.store, &session.context.find_recipe_loader(session.store, &recipe.key)?);
    record::find_page_plan(store.path(), &recipe.key)?;
    let id = ManifestId { start, kind: EntryKind::Bindings, machine: ANY_MACHINE };
    let has_fallback = store.manifests().read(id)?.is_some_and(|it| !it.files.is_empty());
    if has_fallback
        && loader.machine.is_some()
        && hit_kind == Some(EntryKind::Snapshot)
        && let (EntryStatus::Miss { message, .. }, _) =
            record::inspect_bindings(store.path(), &recipe.key, loader)?
    {
        anyhow::bail!("its bindings for other machines would miss: {message}");
    }
    Ok(())
}

/// Returns a row for each program that the policy `template` covers, and that has no recipe.
fn list_unprepared(session: &Session, inventory: &Inventory, template: &Recipe) -> Vec<Row> {
    let scan = scan_for_key(
        session,
        StartGoal::ApplyPolicy(template.mode),
        &SYSTEM_DIRECTORIES.map(Path::new),
        &template.key,
    );
    let keys = inventory.recipes.values().map(|recipe| normalize_recipe(recipe).key);
    let prepared: HashSet<_> = keys.map(|key| key.get_general_id()).collect();
    let keys = scan.groups.concat().into_iter();
    let keys = keys.map(|program| StartKey { program, ..template.key.clone() });
    // Declined bindings leave no recipe.
    let is_declined = |key: &StartKey| {
        template.mode == PrepareMode::Portable
            && (session.context.find_recipe_loader(session.store, key))
                .and_then(|loader| record::build_bindings(key, &loader))
                .is_err_and(|error| error.is::<Declined>())
    };
    let reason = "`prepare --all` covers it, but it is new or did not fit the size limit";
    keys.filter(|key| !prepared.contains(&key.get_general_id()) && !is_declined(key))
        .map(|key| Row::new(&key.program, State::Failed, Some(reason.into())))
        .collect()
}
