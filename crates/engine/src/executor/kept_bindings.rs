//! Validates the bindings that a start keeps beside its snapshot, without a recording.
//!
//! Only the loader knows which files it would find, so inspecting bindings records the start. But
//! while one snapshot is valid, the loader finds the same files, and the recording has the same
//! result. So the snapshot's manifest names the bindings file that has matched such a recording.

use forelink_model::EntryKind;
use forelink_record::{self as record, EntryStatus, Loader};
use forelink_store::Manifest;

use super::Executor;

impl Executor<'_> {
    /// Returns the value of [`Manifest::verified_bindings`] for the file with `bindings_digest`.
    fn pair_with_snapshot(&self, loader: &Loader, bindings_digest: u64) -> Option<(u64, u64)> {
        // A snapshot for another machine can name other libraries than a recording here loads.
        let checksum = self.snapshot_checksum.filter(|_| loader.machine.is_none())?;
        Some((checksum, bindings_digest))
    }

    /// Returns whether a recording would match the file with `bindings_digest`, and its mode.
    pub(super) fn are_bindings_verified(&self, loader: &Loader, bindings_digest: u64) -> bool {
        let Some(pair) = self.pair_with_snapshot(loader, bindings_digest) else { return false };
        let (session, entries) = (self.session, self.session.store.entries());
        let may_be_public = || {
            self.snapshot.as_ref().is_some_and(|snapshot| self.are_inputs_public(snapshot))
                && session.is_file_public(&self.recipe.key.program)
                && session.is_file_public(&loader.real)
        };
        self.manifests.values().any(|manifest| manifest.verified_bindings == Some(pair))
            && self
                .list_files(EntryKind::Bindings)
                .all(|it| !entries.is_public(it) || may_be_public())
    }

    /// Stores that the file with `bindings_digest` matches the recording that has just ended.
    pub(super) fn mark_bindings_verified(&mut self, loader: &Loader, bindings_digest: u64) {
        let Some(pair) = self.pair_with_snapshot(loader, bindings_digest) else { return };
        let (store, id) = (self.session.store, self.get_manifest_id(EntryKind::Snapshot));
        let Some(old) = self.manifests.get(&id).filter(|it| it.verified_bindings != Some(pair))
        else {
            return;
        };
        // A library can have changed since the snapshot was built or inspected.
        let inspection = record::inspect_snapshot(store.path(), &self.recipe.key, loader);
        if matches!(inspection, Ok((EntryStatus::Valid, Some(it))) if it.checksum == pair.0) {
            let manifest = Manifest { verified_bindings: Some(pair), ..old.clone() };
            let is_public = manifest.files.iter().all(|path| store.entries().is_public(path));
            // In a read-only cache this fails, and the next `refresh` records the start again.
            let _ = store.manifests().write(id, &manifest, is_public);
        }
    }
}
