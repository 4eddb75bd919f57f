//! The inputs of a command. They are read once, and passed to everything that needs them.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use forelink_check::activity::list_search_paths;
use forelink_format::name::{CACHE_VARIABLE, SYSTEM_CACHE};
use forelink_model::{Origin, StartKey};
use forelink_record::{Loader, LoaderRegistry, filter_loader_variables, get_machine_digest};
use forelink_store::{Manifest, Store};

use crate::parallel::ProgressFactory;
use crate::planner::{StartGoal, choose_loader_trust};

pub struct Context {
    /// The cache that commands write.
    pub store: Store,
    /// The further caches that this user's starts read.
    pub read_only_stores: Vec<Store>,
    pub loaders: LoaderRegistry,
    /// Whether `prepare` may run a loader that a named program brings along.
    pub trusts_own_loaders: bool,
    /// Whether other users made the starts that are learned, so running one implies no trust.
    pub observes_other_users: bool,
    pub machine_digest: u64,
    /// The value of `refresh --keep-layouts`.
    pub keeps_layouts: bool,
    pub create_progress: ProgressFactory,
}

impl Context {
    /// Returns the context of this process, with no progress display.
    pub fn from_environment() -> Result<Context> {
        let store = Store::locate()?;
        let read_only_stores = get_system_store(&store).into_iter().collect();
        Ok(Context { read_only_stores, ..Context::for_store(store)? })
    }

    /// Returns the loader of `key` for a command that does not run the program. It may be executed
    /// if it is the system's, or if a recipe in `store` says so.
    pub fn find_recipe_loader(&self, store: &Store, key: &StartKey) -> Result<Arc<Loader>> {
        let stored = store.user_data().find_recipe(key).ok().flatten();
        let trust = choose_loader_trust(StartGoal::Explain, false, stored.as_ref().map(|it| &it.1));
        self.loaders.find_loader(&key.program, trust)
    }

    pub(crate) fn for_store(store: Store) -> Result<Context> {
        Ok(Context {
            store,
            read_only_stores: Vec::new(),
            loaders: LoaderRegistry::default(),
            trusts_own_loaders: false,
            observes_other_users: false,
            machine_digest: get_machine_digest()?,
            keeps_layouts: false,
            create_progress: |_, _| Box::new(|| {}),
        })
    }
}

/// Returns the cache that direct starts read on an enabled system, if that is not `own`.
pub fn get_system_store(own: &Store) -> Option<Store> {
    let is_overridden = std::env::var_os(CACHE_VARIABLE).is_some_and(|it| !it.is_empty());
    let is_enabled = || forelink_install::state() == forelink_install::State::Enabled;
    (!is_overridden && own.path() != Path::new(SYSTEM_CACHE) && is_enabled())
        .then(|| Store::new(Path::new(SYSTEM_CACHE)))
}

/// Returns the key of `program` as this process would start it now.
pub fn get_current_key(program: &Path) -> Result<StartKey> {
    let environment = std::env::vars_os().map(|(name, value)| [name, value].join(OsStr::new("=")));
    Ok(StartKey {
        program: std::path::absolute(program)?,
        variables: filter_loader_variables(environment),
        // A start from a removed directory can still hit.
        directory: std::env::current_dir().unwrap_or_default(),
    })
}

/// Returns whether the program or the working directory of `key` does not exist now.
pub(crate) fn is_absent(key: &StartKey) -> bool {
    let is_missing = |path: &Path| {
        path.metadata()
            .is_err_and(|it| matches!(it.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
    };
    is_missing(&key.program) || key.get_directory().is_some_and(is_missing)
}

/// Returns the paths in the loader variables of `key` that exist now.
pub(crate) fn list_existing_search_paths(key: &StartKey) -> Vec<OsString> {
    let paths = key.variables.iter().flat_map(|it| list_search_paths(it.as_bytes()));
    paths.map(OsStr::from_bytes).filter(|path| Path::new(path).exists()).map(Into::into).collect()
}

/// Returns whether `run` prepared a start by itself, for a search path that has vanished since.
/// Such a start counts as absent.
pub(crate) fn has_expired<'a>(
    origin: Option<Origin>,
    has_profile: bool,
    manifests: impl Iterator<Item = &'a Manifest>,
) -> bool {
    let mut paths = manifests.flat_map(|manifest| &manifest.search_paths);
    origin == Some(Origin::FirstRun) && !has_profile && paths.any(|path| !Path::new(path).exists())
}
