//! Questions about the cache that change nothing: for `explain`, `bench` and `prefetch`.

use anyhow::Result;
use forelink_format::Reason;
use forelink_model::{DlopenStep, EntryKind, PrepareMode, StartKey};
use forelink_record::{
    DlopenCall, LoaderTrust, inspect_dlopen_bindings, inspect_snapshot, run_in_directory,
};
use forelink_store::Store;

use crate::collection::Inventory;
use crate::context::{Context, is_absent};
use crate::executor::{DLOPEN_CHANGED, StartRequest, execute_start};
use crate::migration::normalize_recipe;
use crate::planner::{StartGoal, State};
use crate::search_path::find_preferred_store;
use crate::session::Session;

#[derive(Clone)]
pub struct Explanation {
    /// The kind of entry that the start uses, if it hits.
    pub kind: Option<EntryKind>,
    pub is_fixed: bool,
    /// Why the snapshot is declined.
    pub declined: Option<String>,
    /// Why the start misses.
    pub miss: Option<String>,
    pub miss_reason: Option<Reason>,
}

/// Returns whether a start with `key` hits in `store`, and why not.
pub fn explain_start(context: &Context, store: &Store, key: &StartKey) -> Explanation {
    let row =
        execute_start(&Session::new(context, store), &StartRequest::new(StartGoal::Explain, key))
            .row;
    let is_missing =
        matches!(row.miss_reason, Some(Reason::NotPrepared | Reason::NotPreparedForVariables));
    let nearest = (is_missing && row.state == State::Stale)
        .then(|| compare_with_recipes(context, store, key));
    let is_fixed = row.kind == Some(EntryKind::Snapshot)
        && context
            .find_recipe_loader(store, key)
            .and_then(|it| inspect_snapshot(store.path(), key, &it))
            .is_ok_and(|it| it.1.is_some_and(|it| it.is_fixed));
    Explanation {
        kind: row.kind,
        is_fixed,
        declined: row.declined,
        miss: nearest.flatten().or(row.reason).filter(|_| row.kind.is_none()),
        miss_reason: row.miss_reason,
    }
}

/// The runtime only sees that there is no entry. The program's most similar recipe tells why.
fn compare_with_recipes(context: &Context, store: &Store, key: &StartKey) -> Option<String> {
    let inventory = Inventory::load(store, context.machine_digest).ok()?;
    let real_path = key.program.canonicalize().ok()?;
    let list_extra = |one: &StartKey, other: &StartKey, label: &str| -> Vec<String> {
        let extra = one.variables.iter().filter(|variable| !other.variables.contains(variable));
        extra.map(|variable| format!("{label} {}", variable.display())).collect()
    };
    let list_differences = |other: &StartKey| {
        [
            list_extra(key, other, "it was prepared without"),
            list_extra(other, key, "it was prepared with"),
        ]
        .concat()
    };
    let keys =
        inventory.list_recipes().into_iter().map(|(id, recipe)| (id, normalize_recipe(recipe).key));
    let (differences, id, other) = keys
        .filter(|(_, other)| other.program.canonicalize().is_ok_and(|it| it == real_path))
        .map(|(id, other)| (list_differences(&other), id, other))
        .min_by_key(|(differences, ..)| differences.len())?;
    let mut owners =
        inventory.owners.iter().filter(|it| it.start == id && !it.files.is_empty()).peekable();
    Some(match other.get_directory() {
        _ if !differences.is_empty() => differences.join(", and "),
        Some(directory) if directory != key.directory => {
            format!("{}: {}", Reason::WorkingDirectoryChanged.text(), directory.display())
        }
        _ if owners.peek().is_some() && owners.all(|it| it.is_other_machine) => {
            Reason::MachineChanged.text().into()
        }
        _ => format!(
            "{}, or its cache entry is gone: {}",
            Reason::ProgramChanged.text(),
            other.program.display()
        ),
    })
}

/// Returns the `dlopen` calls that were learned for a start, and whether each hits.
pub fn list_learned_calls(context: &Context, key: &StartKey) -> Result<Vec<DlopenCall>> {
    let store = find_preferred_store(context, key);
    let (cache, user_data) = (store.path(), store.user_data());
    let Some((id, recipe)) = user_data.find_recipe(key)? else { return Ok(Vec::new()) };
    let sequences = match user_data.read_profile(id, &user_data.list()?) {
        Err(error) if error.is_private => Vec::new(),
        profile => profile?.unwrap_or_default().dlopen_sequences,
    };
    let is_portable = recipe.mode == PrepareMode::Portable;
    Ok(inspect_dlopen_bindings(
        cache,
        key,
        &*context.find_recipe_loader(&store, key)?,
        &sequences,
        is_portable,
        DLOPEN_CHANGED,
    )?
    .1)
}

/// Returns the `dlopen` calls in the traced `sequences` of a start, and whether each hits.
pub fn inspect_traced_calls(
    context: &Context,
    key: &StartKey,
    sequences: &[Vec<DlopenStep>],
) -> Result<Vec<DlopenCall>> {
    if sequences.is_empty() || is_absent(key) {
        return Ok(Vec::new());
    }
    let store = find_preferred_store(context, key);
    let (cache, loader) =
        (store.path(), &*context.loaders.find_loader(&key.program, LoaderTrust::Any)?);
    let inspect =
        || inspect_dlopen_bindings(cache, key, loader, sequences, false, "not learned yet");
    Ok(run_in_directory(key, inspect)??.1)
}

/// Returns the starts of the boot plan in order, with an error for each unreadable recipe.
pub fn list_boot_starts(store: &Store) -> Result<Vec<Result<StartKey>>> {
    store.check_trust()?;
    let user_data = store.user_data();
    let recipes = user_data
        .read_boot_plan()?
        .into_iter()
        .filter_map(|id| user_data.read_recipe(id).transpose());
    Ok(recipes.map(|recipe| Ok(normalize_recipe(&recipe?).key)).collect())
}
