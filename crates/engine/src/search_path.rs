//! Finds the cache that a start would use.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use forelink_format::Reason;
use forelink_model::StartKey;
use forelink_record::{get_search_path, get_trusted_user};
use forelink_store::Store;

use crate::context::Context;
use crate::queries::{Explanation, explain_start};

pub struct ServingStore {
    pub store: Store,
    /// The start's result in `store`.
    pub start: Explanation,
    /// Its result in the system cache, if that is read-only and direct starts use it.
    pub direct_start: Option<Explanation>,
}

/// Returns the cache that `run` uses for a start with `key`. That is the system cache if the start
/// hits only there.
pub fn find_serving_store(context: &Context, key: &StartKey) -> ServingStore {
    let explain = |store: &Store| (store.clone(), explain_start(context, store, key));
    let preferred = explain(&find_preferred_store(context, key));
    let system = context.read_only_stores.first().map(explain);
    let direct_start = system.as_ref().map(|(_, start)| start.clone());
    let fallback = system.filter(|(_, start)| start.miss.is_none() && preferred.1.miss.is_some());
    let (store, start) = fallback.unwrap_or(preferred);
    ServingStore { store, start, direct_start }
}

/// Returns the first cache of the search path in which a start with `key` hits. Without one, it
/// returns the first that has an entry for the start, and otherwise the user's own. It skips
/// `context.read_only_stores`.
pub(crate) fn find_preferred_store(context: &Context, key: &StartKey) -> Store {
    let paths = get_search_path(context.store.path()).list_caches();
    let stores: Vec<_> = paths
        .map(|path| Path::new(OsStr::from_bytes(path)))
        // The system's cache has a line of its own in a report.
        .filter(|&path| context.read_only_stores.iter().all(|it| it.path() != path))
        .filter(|&path| path == context.store.path() || path.exists())
        .map(|path| Store::with_trusted_user(path, get_trusted_user(path)))
        .collect();
    let get_rank = |store: &Store| {
        let start = explain_start(context, store, key);
        let is_missing = matches!(
            start.miss_reason,
            Some(Reason::NotPrepared | Reason::NotPreparedForVariables)
        );
        (start.kind.is_none(), is_missing)
    };
    let best = (stores.len() > 1).then(|| stores.iter().min_by_key(|store| get_rank(store)));
    best.flatten().or(stores.first()).unwrap_or(&context.store).clone()
}
