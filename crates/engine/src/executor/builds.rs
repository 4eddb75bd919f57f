//! The build actions: record an entry, and store it with its recipe and manifest.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use forelink_format::Reason;
use forelink_format::container::get_checksum;
use forelink_model::{EntryFile, EntryKind, PrepareMode, Recipe, StartId};
use forelink_record::{self as record, BuiltEntry, EntryStatus, PlanSource, VisibilityChecker};
use forelink_store::{ANY_MACHINE, Manifest, ManifestId};

use super::Executor;
use crate::planner::{EntryState, StartGoal, choose_recipe_id};
use crate::session::lock;

/// A page plan serves at most this many starts, since a cold start reads the files of all.
const MAX_PLAN_STARTS: usize = 8;

impl Executor<'_> {
    pub(super) fn build_entry(&mut self, kind: EntryKind) -> Result<()> {
        let (store, loader) = (self.session.store, &self.get_loader()?);
        // A stored decline would outlast the user's later choice to run the loader.
        loader.ensure_trusted()?;
        self.recipe.trusted_loader = loader.fingerprint.clone();
        let (key, mode) = (self.recipe.key.clone(), self.recipe.mode);
        store.directory.create()?;
        let mut entry = match kind {
            EntryKind::Snapshot => {
                let marker = store.entries().create_marker()?;
                record::build_snapshot(&key, loader, mode == PrepareMode::Fixed, marker.as_deref())?
            }
            EntryKind::Bindings => record::build_bindings(&key, loader)?,
            EntryKind::DlopenBindings => {
                let is_portable = mode == PrepareMode::Portable || loader.machine.is_some();
                let sequences = &self.list_dlopen_sequences()?;
                if sequences.is_empty() {
                    return Ok(());
                }
                let (mut entry, _) =
                    record::build_dlopen_bindings(&key, loader, sequences, is_portable)?;
                self.input_paths.extend(entry.input_paths.iter().cloned());
                let path = entry.files.first().map(|file| file.path.clone());
                self.store_bindings(kind, &mut entry)?;
                return path.map_or(Ok(()), |path| store.entries().mark_as_learned(&path));
            }
            EntryKind::PagePlan => return self.build_page_plan(),
        };
        if kind == EntryKind::Snapshot || mode == PrepareMode::Portable {
            self.store_recipe(&entry)?;
            self.input_paths = entry.input_paths.clone();
        }
        let status = entry.decline_reason.clone().map_or(EntryStatus::Valid, |message| {
            EntryStatus::Miss { reason: Reason::Declined, message }
        });
        self.library_count = self.library_count.max(entry.library_count);
        match kind {
            EntryKind::Snapshot => {
                self.store_files(kind, &entry.files, Vec::new())?;
                let file = entry.files.last().filter(|_| status == EntryStatus::Valid);
                self.snapshot_checksum = file.and_then(|file| get_checksum(&file.bytes));
            }
            _ => {
                self.store_bindings(kind, &mut entry)?;
                self.mark_bindings_verified(loader, record::digest_bindings(&entry.files[0].bytes));
            }
        }
        *self.get_entry_state(kind).expect("the other kinds have returned") =
            EntryState { status: Some(status), has_manifest: true, outdated_reason: None };
        Ok(())
    }

    /// Writes the recipe, unless the stored one is the same.
    fn store_recipe(&mut self, entry: &BuiltEntry) -> Result<()> {
        let (user_data, mut recipe) = (self.session.store.user_data(), self.recipe.clone());
        if entry.has_relative_paths && recipe.key.get_directory().is_none() {
            recipe.key.directory = std::env::current_dir()?;
        }
        let stored = self.stored_recipe.as_ref().map(|(id, recipe)| (*id, recipe));
        let id = choose_recipe_id(&recipe.key, stored, entry.depends_on_directory);
        let stored = stored.filter(|&(stored_id, _)| stored_id == id).map(|(_, recipe)| recipe);
        if !entry.has_relative_paths && id == recipe.key.get_general_id() {
            recipe.key.directory = PathBuf::new();
        }
        let is_public = entry.is_public && VisibilityChecker::default().is_key_public(&recipe.key);
        if stored != Some(&recipe) || user_data.is_recipe_public(id) != Some(is_public) {
            // Only `prepare` may replace a recipe that a concurrent command has just created.
            let replaces = stored.is_some() || matches!(self.goal, StartGoal::Prepare(_));
            user_data.write_recipe(id, &recipe, is_public, replaces)?;
        }
        lock(&self.session.released_files)
            .extend(stored.iter().flat_map(|it| it.legacy_entries.clone()));
        let is_new = stored.is_none();
        self.stored_recipe = Some((id, recipe));
        if is_new {
            // A profile can outlive its recipe.
            self.state.has_profile = user_data.has_profile(id);
            self.load_manifests();
        }
        Ok(())
    }

    pub(super) fn get_manifest_id(&self, kind: EntryKind) -> ManifestId {
        let is_requested = self.recipe.mode == PrepareMode::Portable || self.recipe.keeps_bindings;
        let machine = match kind {
            EntryKind::Snapshot => self.session.context.machine_digest,
            // Whether a snapshot is declined can differ between machines.
            EntryKind::Bindings if !is_requested => self.session.context.machine_digest,
            _ => ANY_MACHINE,
        };
        ManifestId { start: self.get_id().expect("the recipe is stored first"), kind, machine }
    }

    /// Makes `files` the start's entry of `kind`.
    fn store_files(
        &mut self,
        kind: EntryKind,
        files: &[EntryFile],
        load_keys: Vec<u64>,
    ) -> Result<()> {
        let (store, id) = (self.session.store, self.get_manifest_id(kind));
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let old = self.manifests.get(&id);
        if !old.is_some_and(|it| {
            (&it.files, &it.load_keys, it.evicted_bytes) == (&paths, &load_keys, None)
        }) || kind == EntryKind::Snapshot
        {
            let search_paths = self.search_paths.clone();
            let manifest =
                Manifest { files: paths, load_keys, search_paths, ..Manifest::default() };
            store.manifests().write(id, &manifest, files.iter().all(|file| file.is_public))?;
            let replaced = self.manifests.insert(id, manifest).unwrap_or_default();
            lock(&self.session.released_files).extend(replaced.files);
        }
        let evicted: Vec<_> = self
            .manifests
            .iter()
            .filter(|it| it.1.evicted_bytes.is_some())
            .map(|it| *it.0)
            .collect();
        self.remove_manifests(|other| {
            (other.kind == kind && *other != id) || evicted.contains(other)
        })?;
        // Once a fixed snapshot is immutable, its pages are mapped without a checksum.
        let syncs = kind == EntryKind::Snapshot && self.recipe.mode == PrepareMode::Fixed;
        files
            .iter()
            .try_for_each(|file| store.entries().write(file, syncs, record::matches_patch_name))
    }

    /// Adds to `entry` the loads that other starts have in the file of the same name, and stores it.
    fn store_bindings(&mut self, kind: EntryKind, entry: &mut BuiltEntry) -> Result<()> {
        let (session, id) = (self.session, self.get_manifest_id(kind));
        let loader_digest = self.get_loader()?.digest;
        session.update_shared_files(|shared_files| {
            self.manifests
                .keys()
                .filter(|it| it.kind == kind)
                .for_each(|&it| shared_files.remove(it));
            if let Some(file) = entry.files.first_mut()
                && let retained_keys = shared_files.get_load_keys(&file.path)
                && !retained_keys.is_empty()
                && let Some((stored, is_public)) = session.store.entries().read(&file.path)
                && let Some(merged) =
                    record::merge_bindings(&file.bytes, &stored, loader_digest, &retained_keys)
            {
                (file.bytes, file.is_public) = (merged, file.is_public && is_public);
            }
            self.store_files(kind, &entry.files, entry.load_keys.clone())?;
            shared_files.insert(id, self.manifests[&id].clone());
            Ok(())
        })
    }

    /// An empty manifest records the decline, so that the recording is not repeated.
    pub(super) fn store_declined_bindings(&mut self) -> Result<()> {
        if self.recipe.mode != PrepareMode::Portable {
            self.store_files(EntryKind::Bindings, &[], Vec::new())?;
            self.state.bindings.has_manifest = true;
        }
        Ok(())
    }

    /// The plan also covers the other starts that share its name.
    fn build_page_plan(&mut self) -> Result<()> {
        let (session, id) = (self.session, self.get_manifest_id(EntryKind::PagePlan));
        let paths = record::get_plan_paths(&self.recipe.key)?;
        let profile = self.load_profile()?.clone();
        let mut sources = vec![self.create_plan_source(id.start, &self.recipe, profile)];
        let other_starts: BTreeSet<StartId> = session.update_shared_files(|shared_files| {
            shared_files.remove(id);
            let starts = paths.iter().flat_map(|path| shared_files.get_plan_starts(path)).collect();
            shared_files.insert(id, Manifest { files: paths.to_vec(), ..Manifest::default() });
            Ok(starts)
        })?;
        let (user_data, listing) = (session.store.user_data(), session.get_listing()?);
        // Each of them reports its own unreadable files.
        let other_sources = other_starts.into_iter().filter_map(|start| {
            let recipe = user_data.read_recipe(start).ok()??;
            record::get_plan_paths(&recipe.key).ok().filter(|it| *it == paths)?;
            Some(self.create_plan_source(
                start,
                &recipe,
                user_data.read_profile(start, listing).ok()??,
            ))
        });
        sources.extend(other_sources.take(MAX_PLAN_STARTS - 1));
        let record::PagePlans { files: plans, needs_mark } =
            record::build_page_plans(session.store.path(), paths.clone(), &sources);
        self.store_files(EntryKind::PagePlan, &plans, Vec::new())?;
        // The runtime would prefer an old private plan, and an old public one may name private files.
        let mut obsolete = paths.iter().filter(|path| plans.iter().all(|plan| plan.path != **path));
        obsolete.try_for_each(|path| session.store.entries().remove(path))?;
        if needs_mark { session.store.entries().mark_as_learned(&paths[0]) } else { Ok(()) }
    }

    /// Also returns whether the start is public.
    fn create_plan_source(
        &self,
        start: StartId,
        recipe: &Recipe,
        profile: forelink_model::WorkloadProfile,
    ) -> (PlanSource, bool) {
        let (store, machine) = (self.session.store, self.session.context.machine_digest);
        let manifest =
            store.manifests().read(ManifestId { start, kind: EntryKind::Snapshot, machine });
        let path = manifest.ok().flatten().and_then(|mut manifest| manifest.files.pop());
        let (snapshot, _) = path.and_then(|path| store.entries().read(&path)).unwrap_or_default();
        let source = PlanSource { profile, snapshot, directory: recipe.key.directory.clone() };
        (source, store.user_data().is_recipe_public(start) == Some(true))
    }
}
