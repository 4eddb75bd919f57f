//! Turns a command's goal into starts for the executor, and their rows into a report.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use forelink_model::{Origin, PrepareMode, Recipe, StartId, StartKey};
use forelink_store::Store;

use crate::collection::{Extent, Inventory, collect_garbage};
use crate::context::{Context, get_current_key};
use crate::executor::{StartRequest, StartResult, execute_start};
use crate::migration::{is_policy_public, migrate_policy, migrate_recipe, normalize_recipe};
use crate::planner::{StartGoal, State, choose_loader_trust};
use crate::report::{Coverage, Report, Row};
use crate::scan::{SYSTEM_DIRECTORIES, Scan, scan_directories};
use crate::session::{Session, lock};
use crate::targets::{Selection, resolve_directory, resolve_program, select_recipes};

/// A list of names selects programs and directories. For stored recipes, an empty one selects all.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// With no names, this only applies the size limit.
    Prepare(&'a [OsString], PrepareMode),
    /// Apply the `--all` policy, if there is one.
    ApplyPolicy,
    EnsureCurrent(&'a StartKey),
    Refresh(&'a [OsString]),
    Check(&'a [OsString]),
    Verify(&'a [OsString]),
}

/// Stores a new size limit, and an `--all` policy with this process's loader variables.
pub fn update_policy(store: &Store, limit: Option<u64>, all: Option<PrepareMode>) -> Result<()> {
    let key = StartKey { directory: PathBuf::new(), ..get_current_key(Path::new("/"))? };
    store.user_data().update_policy(|policy| {
        policy.limit = limit.unwrap_or(policy.limit);
        let template = all.map(|mode| Recipe::new(key, mode, Origin::AllPolicy));
        policy.all = template.or(policy.all.as_ref().map(normalize_recipe));
        is_policy_public(policy)
    })
}

/// Every failure is part of the report.
pub fn execute_goal(context: &Context, goal: Goal) -> Report {
    let (session, store) = (Session::new(context, &context.store), &context.store);
    let mut report = Report { cache: store.path().to_owned(), ..Report::default() };
    report.ignored = session.trust_error.clone();
    let result = match goal {
        Goal::Prepare(names, mode) => prepare_named(&session, names, mode, &mut report),
        Goal::EnsureCurrent(key) => {
            report.rows.push(
                execute_start(&session, &StartRequest::new(StartGoal::EnsureCurrent, key)).row,
            );
            apply_limit(&session, &mut report)
        }
        _ if report.ignored.is_some() => Ok(()),
        Goal::ApplyPolicy => apply_policy(&session, &mut report),
        Goal::Refresh(names) => refresh_recipes(&session, names, &mut report),
        Goal::Check(names) => inspect_recipes(&session, StartGoal::Check, names, &mut report),
        Goal::Verify(names) => inspect_recipes(&session, StartGoal::Verify, names, &mut report),
    };
    report.error = result.as_ref().err().map(|error| format!("{error:#}"));
    report.rows.extend(result.err().map(|error| Row::from_error(store.path(), &error)));
    mark_evicted_rows(&mut report);
    if !matches!(goal, Goal::Check(_) | Goal::Verify(_)) && report.ignored.is_none() {
        store.locks().remove_idle_file();
    }
    report
}

/// Keeps the cache within its limit, and protects the last of the report's starts. The user data of
/// other starts is not this command's concern, so what cannot be read of it gives only warnings.
pub(crate) fn apply_limit(session: &Session, report: &mut Report) -> Result<()> {
    if session.trust_error.is_some() {
        return Ok(());
    }
    *lock(&session.newest_start) = report.rows.iter().rev().find_map(|row| row.kind.and(row.id));
    let inventory = collect_garbage(session, Extent::Limit, report)?;
    let policy_error = session.store.user_data().read_policy().err();
    report
        .warnings
        .extend(inventory.unreadable.iter().chain(&policy_error).map(ToString::to_string));
    Ok(())
}

fn mark_evicted_rows(report: &mut Report) {
    let policy_rows = report.coverage.iter_mut().flat_map(|coverage| &mut coverage.rows);
    for row in report.rows.iter_mut().chain(policy_rows) {
        if row.id.is_some_and(|id| report.evicted_ids.contains(&id)) {
            (row.state, row.kind, row.bytes, row.own_bytes) = (State::OverLimit, None, 0, 0);
            row.reason = Some(crate::planner::EVICTED.into());
        }
    }
}

pub(crate) fn scan_for_key(
    session: &Session,
    goal: StartGoal,
    directories: &[&Path],
    key: &StartKey,
) -> Scan {
    let uses_origin = key.variables.iter().any(|it| it.as_encoded_bytes().contains(&b'$'));
    let trust = choose_loader_trust(goal, session.context.trusts_own_loaders, None);
    scan_directories(directories, &|it| session.context.loaders.get_loader(it, trust), uses_origin)
}

fn prepare_named(
    session: &Session,
    names: &[OsString],
    mode: PrepareMode,
    report: &mut Report,
) -> Result<()> {
    let template = get_current_key(Path::new("/"))?;
    // Each name, and whether the user gave it.
    let mut targets: Vec<(OsString, bool)> = Vec::new();
    let mut rejected = Vec::new();
    for name in names {
        let Some(directory) = resolve_directory(name) else {
            targets.push((name.clone(), true));
            continue;
        };
        let scan = scan_for_key(session, StartGoal::Prepare(mode), &[directory], &template);
        let mut programs = scan.groups.concat();
        programs.sort();
        if programs.is_empty() {
            let reason = "it is not a regular file, and no program in it can be prepared".into();
            rejected.push(Row::new(directory, State::Failed, Some(reason)));
        }
        targets.extend(programs.into_iter().map(|program| (program.into(), false)));
        rejected.extend(scan.rejected);
        report.skipped.extend(scan.skipped);
    }
    let prepare = |name: &OsStr| {
        let (program, is_script) = resolve_program(name)?;
        let key = StartKey { program: std::path::absolute(&program)?, ..template.clone() };
        let row = execute_start(session, &StartRequest::new(StartGoal::Prepare(mode), &key)).row;
        anyhow::Ok(Row { interpreter: is_script.then_some(program), ..row })
    };
    report.rows = session.map_in_parallel("preparing", &targets, |(name, is_given)| {
        let row = prepare(name).unwrap_or_else(|error| Row::from_error(name.as_ref(), &error));
        Row { given_name: is_given.then(|| name.into()), ..row }
    });
    report.rows.extend(rejected);
    apply_limit(session, report)
}

/// The bytes in the cache while starts are added to it.
struct Budget {
    limit: u64,
    /// The size, and the files that it counts.
    used: Mutex<(u64, HashSet<PathBuf>)>,
}

impl Budget {
    /// Other machines' entries are evicted first, so they do not count.
    fn new(inventory: &Inventory, limit: u64) -> Budget {
        let files = inventory.list_files(|it| !it.is_other_machine && !it.is_program_absent);
        Budget { limit, used: Mutex::new((files.values().sum(), files.into_keys().collect())) }
    }

    /// Executes `request` if it has entries already, or `expected_bytes` more fit.
    fn execute(&self, session: &Session, request: StartRequest, expected_bytes: u64) -> Row {
        let has_capacity = |evicted_bytes: Option<u64>| {
            lock(&self.used).0.saturating_add(evicted_bytes.unwrap_or(expected_bytes)) < self.limit
        };
        let StartResult { row, files, .. } =
            execute_start(session, &StartRequest { has_capacity: &has_capacity, ..request });
        let (used_bytes, counted) = &mut *lock(&self.used);
        let added = files.iter().filter(|&path| counted.insert(path.clone()));
        *used_bytes += added.map(|path| session.store.entries().get_size(path)).sum::<u64>();
        row
    }
}

fn apply_policy(session: &Session, report: &mut Report) -> Result<()> {
    let policy = session.store.user_data().read_policy()?;
    let Some(template) = &policy.all else { return Ok(()) };
    let inventory = load_migrated_inventory(session, report)?;
    let budget = Budget::new(&inventory, policy.limit);
    report.coverage = Some(cover_system(session, &normalize_recipe(template), &budget, &[]));
    collect_garbage(session, Extent::Limit, report).map(drop)
}

/// Prepares the system's programs as `template` says, as far as `budget` allows. `refreshed` are
/// the rows of the starts that this command has just made current.
///
/// One member of each group goes first, which tells the size of the others. The rest follow in an
/// order that gives each group the same capacity, so sixty large tools displace nothing.
fn cover_system(
    session: &Session,
    template: &Recipe,
    budget: &Budget,
    refreshed: &[Row],
) -> Coverage {
    let scan = scan_for_key(
        session,
        StartGoal::ApplyPolicy(template.mode),
        &SYSTEM_DIRECTORIES.map(Path::new),
        &template.key,
    );
    let refreshed: HashMap<StartId, &Row> =
        refreshed.iter().filter_map(|it| Some((it.id?, it))).collect();
    let prepare = |program: &Path, expected_bytes| {
        let key = StartKey { program: program.to_owned(), ..template.key.clone() };
        if let Some(&row) =
            refreshed.get(&key.get_general_id()).filter(|it| it.mode == template.mode)
        {
            let is_current = matches!(row.state, State::Hit | State::Renewed | State::Refreshed);
            return Row {
                state: if is_current { State::UpToDate } else { row.state },
                ..row.clone()
            };
        }
        // A recipe with relative search paths names the directory to build it in.
        let stored = session.store.user_data().read_recipe(key.get_general_id()).ok().flatten();
        let key =
            StartKey { directory: stored.map(|it| it.key.directory).unwrap_or_default(), ..key };
        budget.execute(
            session,
            StartRequest::new(StartGoal::ApplyPolicy(template.mode), &key),
            expected_bytes,
        )
    };
    let mut rows =
        session.map_in_parallel("preparing", &scan.groups, |group| prepare(&group[0], 0));
    let mut others: Vec<(u64, &PathBuf, u64)> = Vec::new();
    for (group, first) in scan.groups.iter().zip(&rows) {
        let ranked = (1..).zip(&group[1..]);
        others.extend(
            ranked.map(|(rank, program)| (rank * first.own_bytes, program, first.own_bytes)),
        );
    }
    others.sort();
    rows.extend(
        session
            .map_in_parallel("preparing", &others, |&(_, program, bytes)| prepare(program, bytes)),
    );
    rows.extend(scan.rejected);
    rows.sort_by(|one, other| one.key.program.cmp(&other.key.program));
    Coverage { rows, skipped: scan.skipped }
}

fn load_migrated_inventory(session: &Session, report: &mut Report) -> Result<Inventory> {
    let load = || Inventory::load(session.store, session.context.machine_digest);
    let (inventory, mut has_changed) = (load()?, false);
    for (&id, recipe) in &inventory.recipes {
        match migrate_recipe(session.store, id, recipe) {
            Ok(was_migrated) => has_changed |= was_migrated,
            Err(error) => report.rows.push(Row::from_error(&recipe.key.program, &error)),
        }
    }
    if has_changed { load() } else { Ok(inventory) }
}

/// Returns the selected starts. Adds a row for each file of user data that cannot be read.
fn select_starts(
    session: &Session,
    inventory: &Inventory,
    names: &[OsString],
    report: &mut Report,
) -> Result<Vec<(StartId, StartKey)>> {
    let user_data = session.store.user_data();
    let Selection { recipes, unreadable_ids } = select_recipes(session.store, inventory, names)?;
    let mut errors: Vec<_> =
        unreadable_ids.iter().filter_map(|&id| user_data.read_recipe(id).err()).collect();
    if names.is_empty() {
        let other_errors = [user_data.read_policy().err(), user_data.read_boot_plan().err()];
        errors.extend(inventory.unreadable.iter().cloned());
        errors.extend(other_errors.into_iter().flatten().filter(|error| !error.is_private));
    }
    report
        .rows
        .extend(errors.iter().map(|it| Row::new(&it.path, State::Failed, Some(it.to_string()))));
    Ok(recipes.into_iter().map(|(id, recipe)| (id, normalize_recipe(recipe).key)).collect())
}

fn inspect_recipes(
    session: &Session,
    goal: StartGoal,
    names: &[OsString],
    report: &mut Report,
) -> Result<()> {
    let inventory = Inventory::load(session.store, session.context.machine_digest)?;
    let starts = select_starts(session, &inventory, names, report)?;
    let label = if goal == StartGoal::Verify { "verifying" } else { "checking" };
    report.rows.extend(session.map_in_parallel(label, &starts, |(id, key)| {
        execute_start(session, &StartRequest { id: Some(*id), ..StartRequest::new(goal, key) }).row
    }));
    let ids: HashSet<_> = starts.iter().map(|&(id, _)| id).collect();
    report.used_bytes = inventory.get_size(|owner| names.is_empty() || ids.contains(&owner.start));
    Ok(())
}

fn refresh_recipes(session: &Session, names: &[OsString], report: &mut Report) -> Result<()> {
    let inventory = load_migrated_inventory(session, report)?;
    let starts = select_starts(session, &inventory, names, report)?;
    // `select_starts` has reported a policy that cannot be read.
    let policy = session.store.user_data().read_policy().ok().filter(|_| names.is_empty());
    let budget = Budget::new(&inventory, policy.as_ref().map_or(u64::MAX, |policy| policy.limit));
    report.rows.extend(session.map_in_parallel("refreshing", &starts, |(id, key)| {
        let request = StartRequest { id: Some(*id), ..StartRequest::new(StartGoal::Refresh, key) };
        budget.execute(session, request, 0)
    }));
    if !names.is_empty() {
        *lock(&session.newest_start) = report.rows.iter().rev().find_map(|row| row.id);
    }
    if let Some(template) = policy.and_then(|policy| policy.all) {
        migrate_policy(session.store)?;
        // The rebuilds have released files that the first budget still counts.
        let has_rebuilt = report.rows.iter().any(|row| row.state == State::Refreshed);
        let budget = match has_rebuilt {
            true => Budget::new(
                &Inventory::load(session.store, session.context.machine_digest)?,
                budget.limit,
            ),
            false => budget,
        };
        report.coverage =
            Some(cover_system(session, &normalize_recipe(&template), &budget, &report.rows));
    }
    collect_garbage(session, Extent::Everything, report)?;
    Ok(())
}
