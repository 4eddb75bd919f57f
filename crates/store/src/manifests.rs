//! Which files an entry consists of. There is one manifest for each start, kind and machine, so a
//! build replaces a whole manifest and never merges. A file stays while any manifest lists it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use forelink_model::{EntryKind, StartId};
use serde::{Deserialize, Serialize};

use crate::directory::{CacheDirectory, ReadError, Versioned, WriteMode, parse_hex};

pub(crate) const DIRECTORY: &str = "manifests";
const FORMAT: u32 = 1;
/// The machine digest of an entry that is valid on every machine.
pub const ANY_MACHINE: u64 = 0;

pub struct ManifestStore<'a>(pub(crate) &'a CacheDirectory);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ManifestId {
    pub start: StartId,
    pub kind: EntryKind,
    pub machine: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// Relative to the cache directory.
    pub files: Vec<PathBuf>,
    /// For bindings: the keys of this start's loads, in a file that can also hold other starts'.
    pub load_keys: Vec<u64>,
    /// The paths in the loader's variables that existed at the build.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "forelink_model::text::list")]
    pub search_paths: Vec<std::ffi::OsString>,
    /// For a snapshot: its checksum, and the digest of a bindings file that matched a recording
    /// while that snapshot was valid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified_bindings: Option<(u64, u64)>,
    /// Set if the size limit evicted the entry: the bytes that this freed.
    pub evicted_bytes: Option<u64>,
    #[serde(skip)]
    pub modified: Option<SystemTime>,
}

fn get_kind_name(kind: EntryKind) -> &'static str {
    match kind {
        EntryKind::Snapshot => "snapshot",
        EntryKind::Bindings => "bindings",
        EntryKind::DlopenBindings => "dlopen",
        EntryKind::PagePlan => "plan",
    }
}

impl ManifestId {
    /// Returns the manifest's path, relative to the cache directory.
    pub fn get_path(self) -> PathBuf {
        let (start, kind, machine) = (self.start, get_kind_name(self.kind), self.machine);
        format!("{DIRECTORY}/{start}-{kind}-{machine:016x}.manifest").into()
    }

    fn parse(file_name: &str) -> Option<ManifestId> {
        let (start, rest) = file_name.strip_suffix(".manifest")?.split_once('-')?;
        let (kind_name, machine) = rest.split_once('-')?;
        let kind = EntryKind::ALL.into_iter().find(|&kind| get_kind_name(kind) == kind_name)?;
        Some(ManifestId { start: StartId(parse_hex(start)?), kind, machine: parse_hex(machine)? })
    }
}

impl ManifestStore<'_> {
    pub fn list(&self) -> Result<Vec<ManifestId>> {
        let names = self.0.list(Path::new(DIRECTORY))?;
        Ok(names.iter().filter_map(|(name, _)| ManifestId::parse(name)).collect())
    }

    pub fn read(&self, id: ManifestId) -> Result<Option<Manifest>, ReadError> {
        let stored = self.0.read_json::<Manifest>(&id.get_path(), FORMAT)?;
        Ok(stored.map(|(it, status)| Manifest { modified: status.modified().ok(), ..it }))
    }

    pub fn write(&self, id: ManifestId, manifest: &Manifest, is_public: bool) -> Result<()> {
        let bytes = serde_json::to_vec(&Versioned { format: FORMAT, value: manifest })?;
        self.0.write(&id.get_path(), &bytes, is_public, WriteMode::Unsynced)
    }

    pub fn remove(&self, id: ManifestId) -> Result<()> {
        self.0.remove(&id.get_path())
    }

    /// Removes what killed writers left, and the directory if it is then empty.
    pub fn remove_leftovers(&self) -> Result<()> {
        self.0.remove_abandoned_files(Path::new(DIRECTORY))?;
        self.0.prune(Path::new(DIRECTORY));
        Ok(())
    }
}
