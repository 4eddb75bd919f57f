//! Derived data.

use std::path::PathBuf;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    Snapshot,
    Bindings,
    DlopenBindings,
    PagePlan,
}

impl EntryKind {
    pub const ALL: [EntryKind; 4] =
        [Self::Snapshot, Self::Bindings, Self::DlopenBindings, Self::PagePlan];
}

/// One file of an entry, before it is stored. Several entries can share a file.
pub struct EntryFile {
    /// Relative to the cache directory.
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// Whether all users may read it.
    pub is_public: bool,
}
