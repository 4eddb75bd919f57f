//! What the starts of one command share.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::Result;
use forelink_model::{EntryKind, StartId, StartKey};
use forelink_record::{LatestLibraryCache, Program, VisibilityChecker};
use forelink_store::{LockAttempt, Manifest, ManifestId, RecipeListing, Store};

use crate::context::Context;
use crate::parallel::map_in_parallel;

/// How long a command waits for another one's build of the same start, before it builds it too.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Session<'a> {
    pub context: &'a Context,
    pub store: &'a Store,
    /// Why the cache must be ignored.
    pub trust_error: Option<String>,
    pub library_cache: LatestLibraryCache,
    /// Files that a replaced or removed manifest listed.
    pub released_files: Mutex<Vec<PathBuf>>,
    /// The start whose entries the size limit must not evict.
    pub newest_start: Mutex<Option<StartId>>,
    pub visibility: VisibilityChecker,
    public_files: Mutex<HashMap<PathBuf, bool>>,
    listing: OnceLock<RecipeListing>,
    shared_files: Mutex<Option<SharedFiles>>,
    /// Zero after the first timeout, so that a stopped process delays a command only once.
    waits_for_locks: AtomicBool,
}

/// Who uses the bindings files and page plans, whose names copies of a program share.
#[derive(Default)]
pub struct SharedFiles {
    manifests: HashMap<ManifestId, Manifest>,
    /// For each bindings file and load key: how many manifests list both.
    key_counts: HashMap<PathBuf, HashMap<u64, usize>>,
    plan_starts: HashMap<PathBuf, HashSet<StartId>>,
}

impl SharedFiles {
    pub fn insert(&mut self, id: ManifestId, manifest: Manifest) {
        self.remove(id);
        for path in &manifest.files {
            if id.kind == EntryKind::PagePlan {
                self.plan_starts.entry(path.clone()).or_default().insert(id.start);
            }
            let counts = self.key_counts.entry(path.clone()).or_default();
            manifest.load_keys.iter().for_each(|&key| *counts.entry(key).or_default() += 1);
        }
        self.manifests.insert(id, manifest);
    }

    pub fn remove(&mut self, id: ManifestId) {
        let manifest = self.manifests.remove(&id).unwrap_or_default();
        for path in &manifest.files {
            if id.kind == EntryKind::PagePlan {
                self.plan_starts.entry(path.clone()).or_default().remove(&id.start);
            }
            let counts = self.key_counts.entry(path.clone()).or_default();
            manifest.load_keys.iter().for_each(|&key| *counts.entry(key).or_insert(1) -= 1);
        }
    }

    pub fn get_load_keys(&self, path: &Path) -> HashSet<u64> {
        let counts = self.key_counts.get(path).into_iter().flatten();
        counts.filter(|&(_, &count)| count != 0).map(|(&key, _)| key).collect()
    }

    pub fn get_plan_starts(&self, path: &Path) -> impl Iterator<Item = StartId> {
        self.plan_starts.get(path).into_iter().flatten().copied()
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

impl<'a> Session<'a> {
    pub fn new(context: &'a Context, store: &'a Store) -> Session<'a> {
        Session {
            context,
            store,
            trust_error: store.check_trust().err().map(|error| format!("{error:#}")),
            library_cache: Default::default(),
            released_files: Default::default(),
            newest_start: Default::default(),
            visibility: Default::default(),
            public_files: Default::default(),
            listing: OnceLock::new(),
            shared_files: Default::default(),
            waits_for_locks: true.into(),
        }
    }

    pub fn disable_lock_waits(&self) {
        self.waits_for_locks.store(false, Ordering::Relaxed);
    }

    pub fn lock_start(&self, key: &StartKey) -> LockAttempt {
        let (id, waits) = (key.get_general_id(), self.waits_for_locks.load(Ordering::Relaxed));
        let attempt =
            self.store.locks().lock_start(id, if waits { LOCK_TIMEOUT } else { Duration::ZERO });
        match &attempt {
            LockAttempt::Busy => self.disable_lock_waits(),
            // Another machine may have built the start since this one missed.
            LockAttempt::Acquired(lock) if lock.is_shared() => {
                if let Ok(program) = Program::open(&key.program) {
                    self.store.directory.revalidate_names(program.key);
                }
            }
            _ => {}
        }
        attempt
    }

    /// Returns the names in `recipes/` as they were at the first call.
    pub fn get_listing(&self) -> Result<&RecipeListing> {
        if let Some(listing) = self.listing.get() {
            return Ok(listing);
        }
        let listing = self.store.user_data().list()?;
        Ok(self.listing.get_or_init(|| listing))
    }

    /// Calls `update` while no other thread of this command changes a shared file.
    pub fn update_shared_files<T>(
        &self,
        update: impl FnOnce(&mut SharedFiles) -> Result<T>,
    ) -> Result<T> {
        let mut shared_files = lock(&self.shared_files);
        if shared_files.is_none() {
            let (manifests, mut index) = (self.store.manifests(), SharedFiles::default());
            for id in manifests.list()?.into_iter().filter(|id| id.kind != EntryKind::Snapshot) {
                // The next build replaces a damaged manifest.
                index.insert(id, manifests.read(id).ok().flatten().unwrap_or_default());
            }
            *shared_files = Some(index);
        }
        update(shared_files.as_mut().expect("it was just loaded"))
    }

    /// Memoizes [`VisibilityChecker::is_file_public`], since most programs load the same libraries.
    pub fn is_file_public(&self, path: &Path) -> bool {
        if let Some(&known) = lock(&self.public_files).get(path) {
            return known;
        }
        let is_public = self.visibility.is_file_public(path);
        lock(&self.public_files).extend(path.is_absolute().then(|| (path.to_owned(), is_public)));
        is_public
    }

    pub fn map_in_parallel<T: Sync, R: Send>(
        &self,
        label: &'static str,
        items: &[T],
        work: impl Fn(&T) -> R + Sync,
    ) -> Vec<R> {
        map_in_parallel(self.context.create_progress, label, items, work)
    }
}
