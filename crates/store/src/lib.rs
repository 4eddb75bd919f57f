//! One cache directory. This crate reads and writes files, and decides nothing.
//!
//! ```text
//! recipes/                 user data                                    (user_data)
//! machines/                the profiles that it was prepared for        (machines)
//! manifests/               which files each entry consists of           (manifests)
//!                          and which builds have failed                 (failures)
//! KEY/                     the entry files that the runtime reads       (entries)
//! activity/                what starts ask of the worker, and counts    (activity)
//! runtime/                 what `run` names in LD_AUDIT                 (entries)
//! forelink.marker          the file system marker                       (entries)
//! forelink.lock            byte locks; removed when none is held        (locks)
//! forelink.claim-NAME      a lock that other machines see too           (claims)
//! ```
//!
//! Only `user_data` names a file in `recipes/`, so no other module can remove one.

mod activity;
mod claims;
mod directory;
mod entries;
mod failures;
mod locks;
mod machines;
mod manifests;
mod user_data;

use std::path::Path;

pub use activity::{ActivityStore, BuildHistory, QueueEntry, StoredRequest, Totals};
pub use directory::{CacheDirectory, ReadError};
pub use entries::{EntryStore, is_patch_file};
pub use failures::{Condition, FailureRecord, FailureStore};
pub use locks::{Lock, LockAttempt, Locks};
pub use machines::MachineStore;
pub use manifests::{ANY_MACHINE, Manifest, ManifestId, ManifestStore};
pub use user_data::{RecipeListing, UserData};

/// The parts of one cache directory.
#[derive(Clone)]
pub struct Store {
    pub directory: CacheDirectory,
}

impl Store {
    /// Returns the cache of the effective user, which is the system's for root.
    pub fn locate() -> anyhow::Result<Store> {
        Ok(Store { directory: CacheDirectory::locate()? })
    }

    /// `path` must be absolute.
    pub fn new(path: &Path) -> Store {
        Store { directory: CacheDirectory::new(path) }
    }

    /// Returns a cache that is only read, and in which the files of `user` are trusted.
    pub fn with_trusted_user(path: &Path, user: u32) -> Store {
        Store { directory: CacheDirectory::with_trusted_user(path, user) }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn user_data(&self) -> UserData<'_> {
        UserData(&self.directory)
    }

    pub fn manifests(&self) -> ManifestStore<'_> {
        ManifestStore(&self.directory)
    }

    pub fn machines(&self) -> MachineStore<'_> {
        MachineStore(&self.directory)
    }

    pub fn entries(&self) -> EntryStore<'_> {
        EntryStore(&self.directory)
    }

    pub fn failures(&self) -> FailureStore<'_> {
        FailureStore(&self.directory)
    }

    pub fn activity(&self) -> ActivityStore<'_> {
        ActivityStore(&self.directory)
    }

    pub fn locks(&self) -> Locks<'_> {
        Locks(&self.directory)
    }

    /// Fails with the cause if the cache exists and must be ignored.
    pub fn check_trust(&self) -> anyhow::Result<()> {
        let subdirectories = ["", user_data::DIRECTORY, manifests::DIRECTORY];
        subdirectories.iter().try_for_each(|name| self.directory.check_trust(Path::new(name)))
    }
}
