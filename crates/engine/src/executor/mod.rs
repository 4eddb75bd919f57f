//! Executes the planner's actions for one start. It decides nothing.
//!
//! A build stores the recipe, then the manifest, then the entry files. `collection` lists them in
//! the opposite order, so a race between the two costs at most a miss.

mod builds;
mod kept_bindings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use forelink_format::Reason;
use forelink_model::{
    DlopenStep, EntryKind, PrepareMode, Recipe, StartId, StartKey, WorkloadProfile,
};
use forelink_record::{self as record, Declined, EntryStatus, Loader, SnapshotDetails};
use forelink_store::{ANY_MACHINE, LockAttempt, Manifest, ManifestId, is_patch_file};

use crate::context::{has_expired, is_absent, list_existing_search_paths};
use crate::planner::{
    Action, EntryState, Outcome, StartGoal, StartState, State, Step, choose_loader_trust,
    choose_recipe, plan_next_step,
};
use crate::report::Row;
use crate::session::{Session, lock};

pub const DLOPEN_CHANGED: &str = "some library has changed; run `forelink refresh`";
const TOO_PUBLIC: &str = "all users can read its entry, but no longer all of its files";

pub struct StartRequest<'a> {
    pub goal: StartGoal,
    pub key: &'a StartKey,
    /// The recipe that `key` comes from. Without it, one is looked up.
    pub id: Option<StartId>,
    /// Whether a build of an evicted start (with its size) or of a new one fits the size limit.
    pub has_capacity: &'a (dyn Fn(Option<u64>) -> bool + Sync),
    /// Whether to do nothing while another process builds this start.
    pub skips_if_busy: bool,
}

impl<'a> StartRequest<'a> {
    pub fn new(goal: StartGoal, key: &'a StartKey) -> StartRequest<'a> {
        StartRequest { goal, key, id: None, has_capacity: &|_| true, skips_if_busy: false }
    }
}

pub struct StartResult {
    pub row: Row,
    /// Relative to the cache.
    pub files: BTreeSet<PathBuf>,
    /// What the loader opened or probed, as far as that is known.
    pub input_paths: Vec<PathBuf>,
    pub error: Option<anyhow::Error>,
}

impl From<Row> for StartResult {
    fn from(row: Row) -> StartResult {
        StartResult { row, files: BTreeSet::new(), input_paths: Vec::new(), error: None }
    }
}

struct Executor<'a> {
    session: &'a Session<'a>,
    goal: StartGoal,
    /// What the start is to have.
    recipe: Recipe,
    stored_recipe: Option<(StartId, Recipe)>,
    /// The start's manifests for this machine.
    manifests: BTreeMap<ManifestId, Manifest>,
    state: StartState,
    loader: Option<Arc<Loader>>,
    snapshot: Option<SnapshotDetails>,
    /// Of the snapshot that this command has built or found valid.
    snapshot_checksum: Option<u64>,
    profile: Option<WorkloadProfile>,
    library_count: usize,
    input_paths: Vec<PathBuf>,
    /// Listed before any build, so that a directory which vanishes during one counts.
    search_paths: Vec<std::ffi::OsString>,
}

pub fn execute_start(session: &Session, request: &StartRequest) -> StartResult {
    try_execute_start(session, request).unwrap_or_else(|error| {
        let row = Row::from_error(&request.key.program, &error);
        StartResult { error: Some(error), ..Row { key: request.key.clone(), ..row }.into() }
    })
}

fn try_execute_start(session: &Session, request: &StartRequest) -> Result<StartResult> {
    if let Some(cause) = &session.trust_error {
        bail!("{cause}");
    }
    let attempt = (!request.goal.is_read_only()).then(|| {
        // An entry in a read-only cache can still be valid. A build reports this error.
        let _ = session.store.directory.create();
        session.lock_start(request.key)
    });
    if request.skips_if_busy && matches!(attempt, Some(LockAttempt::Busy)) {
        let reason = "another process is preparing it".into();
        return Ok(Row::new(&request.key.program, State::Busy, Some(reason)).into());
    }
    let Some(mut executor) = Executor::load(session, request)? else {
        let reason = "its recipe has just been removed".into();
        return Ok(Row::new(&request.key.program, State::Removed, Some(reason)).into());
    };
    let (outcome, error) = match executor.state.is_program_absent {
        true => executor.execute_plan(),
        false => record::run_in_directory(request.key, || executor.execute_plan())?,
    };
    Ok(executor.into_result(outcome, error))
}

impl<'a> Executor<'a> {
    /// Reads what is stored for the start. Returns `None` if the recipe `request.id` is gone.
    fn load(session: &'a Session<'a>, request: &StartRequest) -> Result<Option<Executor<'a>>> {
        let (user_data, &StartRequest { goal, key, .. }) = (session.store.user_data(), request);
        let stored_recipe = match request.id {
            Some(id) => user_data.read_recipe(id)?.map(|recipe| (id, recipe)),
            None => match user_data.find_recipe(key) {
                // A start can hit whatever its recipe says.
                Err(_) if goal == StartGoal::Explain => None,
                found => found?,
            },
        };
        if request.id.is_some() && stored_recipe.is_none() {
            return Ok(None);
        }
        let stored = stored_recipe.as_ref().map(|(_, recipe)| recipe);
        let mut recipe = choose_recipe(goal, key, stored);
        // A machine that matches no profile falls back to bindings.
        recipe.keeps_bindings |=
            session.context.loaders.has_machine() && recipe.mode != PrepareMode::Portable;
        let get_choices = |it: &Recipe| (it.mode, it.origin, it.keeps_bindings);
        let has_profile = match &stored_recipe {
            Some((id, _)) => {
                session.get_listing()?.profile_ids.contains(id) || user_data.has_profile(*id)
            }
            None => false,
        };
        let state = StartState {
            mode: recipe.mode,
            keeps_bindings: recipe.keeps_bindings,
            is_recipe_current: stored.map(get_choices) == Some(get_choices(&recipe)),
            is_program_absent: is_absent(key),
            keeps_layout: session.context.keeps_layouts,
            has_profile,
            has_observed_calls: stored_recipe
                .as_ref()
                .is_some_and(|&(id, _)| session.store.activity().has_observed_calls(id)),
            ..StartState::default()
        };
        let mut executor = Executor {
            session,
            goal,
            recipe,
            stored_recipe,
            manifests: BTreeMap::new(),
            state,
            loader: None,
            snapshot: None,
            snapshot_checksum: None,
            profile: None,
            library_count: 0,
            input_paths: Vec::new(),
            search_paths: list_existing_search_paths(key),
        };
        executor.load_manifests();
        let origin = executor.stored_recipe.as_ref().map(|(_, recipe)| recipe.origin);
        executor.state.is_program_absent |=
            request.id.is_some() && has_expired(origin, has_profile, executor.manifests.values());
        let evicted_bytes = executor.manifests.values().find_map(|it| it.evicted_bytes);
        executor.state.is_evicted = evicted_bytes.is_some();
        let takes_capacity = evicted_bytes.is_some() || executor.stored_recipe.is_none();
        executor.state.lacks_capacity = takes_capacity && !(request.has_capacity)(evicted_bytes);
        Ok(Some(executor))
    }

    fn get_id(&self) -> Option<StartId> {
        self.stored_recipe.as_ref().map(|&(id, _)| id)
    }

    fn load_manifests(&mut self) {
        use EntryKind::*;
        let (Some(start), machine) = (self.get_id(), self.session.context.machine_digest) else {
            return;
        };
        let all = [
            (Snapshot, machine),
            (Bindings, machine),
            (Bindings, ANY_MACHINE),
            (DlopenBindings, ANY_MACHINE),
            (PagePlan, ANY_MACHINE),
        ];
        self.manifests.clear();
        let is_learned = self.state.has_profile || self.state.has_observed_calls;
        for &(kind, machine) in &all[..if is_learned { 5 } else { 3 }] {
            let id = ManifestId { start, kind, machine };
            // A damaged manifest counts as missing, so the entry is rebuilt.
            let manifest = self.session.store.manifests().read(id).ok().flatten();
            self.manifests.extend(manifest.map(|manifest| (id, manifest)));
        }
        let has_manifest = |kind| {
            self.manifests.iter().any(|(id, it)| id.kind == kind && it.evicted_bytes.is_none())
        };
        self.state.snapshot.has_manifest = has_manifest(Snapshot);
        self.state.bindings.has_manifest = has_manifest(Bindings);
    }

    fn list_files(&self, kind: EntryKind) -> impl Iterator<Item = &PathBuf> {
        self.manifests.iter().filter(move |it| it.0.kind == kind).flat_map(|it| &it.1.files)
    }

    fn execute_plan(&mut self) -> (Outcome, Option<anyhow::Error>) {
        let mut error = None;
        loop {
            let action = match plan_next_step(self.goal, &self.state) {
                Step::Execute(action) => action,
                Step::Finish(outcome) => return (outcome, error),
            };
            self.state.completed.push(action);
            error = self.execute_action(action).or_else(|it| self.apply_decline(action, it)).err();
            self.state.error = error.as_ref().map(|error| format!("{error:#}"));
        }
    }

    /// Returns the program's loader, which declines each recording unless the goal may run it.
    fn get_loader(&mut self) -> Result<Arc<Loader>> {
        if let Some(loader) = &self.loader {
            return Ok(loader.clone());
        }
        let (context, stored) = (self.session.context, self.stored_recipe.as_ref());
        let goal = if context.observes_other_users { StartGoal::Refresh } else { self.goal };
        let trust = choose_loader_trust(goal, context.trusts_own_loaders, stored.map(|it| &it.1));
        let loader = context.loaders.find_loader(&self.recipe.key.program, trust)?;
        Ok(self.loader.insert(loader).clone())
    }

    fn execute_action(&mut self, action: Action) -> Result<()> {
        let (cache, key) = (self.session.store.path(), &self.recipe.key.clone());
        match action {
            Action::Revalidate => {
                let library_cache = &self.session.library_cache;
                // If `ld.so.cache` cannot be read, the inspection finds the snapshot stale.
                if let Ok(loader) = self.get_loader()
                    && let Ok(Some(update)) =
                        record::revalidate_snapshot(cache, key, &loader, library_cache)
                {
                    let entries = self.session.store.entries();
                    // A file that cannot change, as with fs-verity, is rebuilt instead.
                    self.state.was_revalidated = entries
                        .overwrite_tables(&update.get_descriptor_path(), &update.tables)
                        .is_ok();
                }
            }
            Action::Inspect(EntryKind::Snapshot) => self.inspect_snapshot()?,
            Action::Inspect(EntryKind::Bindings) => self.inspect_bindings()?,
            Action::Inspect(_) => {
                let (loader, is_portable) =
                    (self.get_loader()?, self.recipe.mode == PrepareMode::Portable);
                let sequences = &self.list_dlopen_sequences()?;
                let (status, _) = record::inspect_dlopen_bindings(
                    cache,
                    key,
                    &loader,
                    sequences,
                    is_portable,
                    DLOPEN_CHANGED,
                )?;
                self.state.dlopen_status = Some(status);
            }
            Action::Compare => {
                let loader = self.get_loader()?;
                let snapshot = self.snapshot.as_ref().expect("it was found valid");
                record::compare_snapshot(key, &loader, &cache.join(&snapshot.path))?
            }
            Action::Build(kind) => self.build_entry(kind)?,
            Action::Remove(kind) => {
                self.remove_manifests(|id| id.kind == kind)?;
                *self.get_entry_state(kind).expect("only these are removed") =
                    EntryState::default();
            }
        }
        Ok(())
    }

    /// A decline is a status, not a failure. This is the only function that tells them apart.
    fn apply_decline(&mut self, action: Action, error: anyhow::Error) -> Result<()> {
        let Declined(message) = error.downcast()?;
        let (Action::Inspect(kind) | Action::Build(kind)) = action else { bail!(message) };
        if let Some(entry) = self.get_entry_state(kind) {
            entry.status = Some(EntryStatus::Miss { reason: Reason::Declined, message });
        }
        // What the user has chosen to store stays, if this goal may not run the loader.
        let is_trusted = self.loader.as_ref().is_none_or(|it| it.ensure_trusted().is_ok());
        if action == Action::Build(EntryKind::Bindings)
            && self.state.snapshot.has_manifest
            && is_trusted
        {
            self.store_declined_bindings()?;
        }
        Ok(())
    }

    fn get_entry_state(&mut self, kind: EntryKind) -> Option<&mut EntryState> {
        match kind {
            EntryKind::Snapshot => Some(&mut self.state.snapshot),
            EntryKind::Bindings => Some(&mut self.state.bindings),
            EntryKind::DlopenBindings | EntryKind::PagePlan => None,
        }
    }

    fn inspect_snapshot(&mut self) -> Result<()> {
        let (loader, session, key) = (self.get_loader()?, self.session, &self.recipe.key);
        let (status, details) = record::inspect_snapshot(session.store.path(), key, &loader)?;
        let is_usable = matches!(status.get_miss_reason(), None | Some(Reason::Declined));
        if let Some(details) = details.as_ref().filter(|_| is_usable) {
            self.input_paths = [&details.file_paths[..], &details.probed_paths].concat();
            let is_too_public = || {
                self.get_id().and_then(|id| session.store.user_data().is_recipe_public(id))
                    == Some(true)
                    && !self.are_inputs_public(details)
            };
            let is_fixed = self.recipe.mode == PrepareMode::Fixed;
            self.state.snapshot.outdated_reason = if is_too_public() {
                Some(TOO_PUBLIC)
            } else if details.has_outdated_times {
                Some(
                    "only the times of its files have changed, so each start compares their content",
                )
            } else if is_fixed && !details.is_fixed && status == EntryStatus::Valid {
                Some("its layout is not fixed")
            } else {
                None
            };
            if !self.list_files(EntryKind::Snapshot).any(|path| *path == details.path) {
                self.state.snapshot.has_manifest = false;
            }
        }
        self.state.first_miss = status.get_message().map(String::from);
        self.snapshot_checksum =
            details.as_ref().filter(|_| status == EntryStatus::Valid).map(|it| it.checksum);
        (self.state.snapshot.status, self.snapshot) = (Some(status), details);
        Ok(())
    }

    /// Returns whether all users can read each path in the stored recipe and in `snapshot`.
    fn are_inputs_public(&self, snapshot: &SnapshotDetails) -> bool {
        let (session, visibility) = (self.session, &self.session.visibility);
        self.stored_recipe.as_ref().is_some_and(|(_, recipe)| visibility.is_key_public(&recipe.key))
            && snapshot.file_paths.iter().all(|path| session.is_file_public(path))
            && snapshot.probed_paths.iter().all(|path| visibility.is_name_public(path))
    }

    fn inspect_bindings(&mut self) -> Result<()> {
        let (loader, session, key) = (self.get_loader()?, self.session, &self.recipe.key);
        // Read before the comparison, so that it never stands for a file that was written later.
        let stored_digest = match self.snapshot_checksum {
            Some(_) => record::digest_stored_bindings(session.store.path(), key)?,
            None => None,
        };
        if stored_digest.is_some_and(|digest| self.are_bindings_verified(&loader, digest)) {
            self.state.bindings.status = Some(EntryStatus::Valid);
            return Ok(());
        }
        let (status, fresh) = record::inspect_bindings(session.store.path(), key, &loader)?;
        let files: Vec<_> = self.list_files(EntryKind::Bindings).collect();
        let was_declined = self.state.bindings.has_manifest && files.is_empty();
        let is_too_public = fresh.is_some_and(|fresh| !fresh.is_public)
            && files.iter().any(|path| session.store.entries().is_public(path));
        self.state.bindings.outdated_reason = is_too_public.then_some(TOO_PUBLIC);
        let status = match status {
            EntryStatus::Miss { .. } if was_declined => Reason::Declined.into(),
            status => status,
        };
        if self.state.first_miss.is_none() {
            self.state.first_miss = status.get_message().map(String::from);
        }
        if let (EntryStatus::Valid, Some(digest)) = (&status, stored_digest) {
            self.mark_bindings_verified(&loader, digest);
        }
        self.state.bindings.status = Some(status);
        Ok(())
    }

    fn load_profile(&mut self) -> Result<&WorkloadProfile> {
        if let (None, Some(id)) = (&self.profile, self.get_id()) {
            self.profile = match self
                .session
                .store
                .user_data()
                .read_profile(id, self.session.get_listing()?)
            {
                Err(error) if error.is_private && self.goal.is_read_only() => None,
                profile => profile?,
            };
        }
        Ok(self.profile.get_or_insert_default())
    }

    /// Returns those that `learn` has recorded, and those that starts have reported.
    fn list_dlopen_sequences(&mut self) -> Result<Vec<Vec<DlopenStep>>> {
        let mut sequences = self.load_profile()?.dlopen_sequences.clone();
        let observed =
            self.get_id().map(|id| self.session.store.activity().read_observed_calls(id));
        sequences.extend(observed.unwrap_or_default().dlopen_sequences);
        Ok(sequences)
    }

    fn remove_manifests(&mut self, matches: impl Fn(&ManifestId) -> bool) -> Result<()> {
        for (id, manifest) in self.manifests.extract_if(.., |id, _| matches(id)) {
            self.session.store.manifests().remove(id)?;
            lock(&self.session.released_files).extend(manifest.files);
        }
        Ok(())
    }

    fn into_result(self, outcome: Outcome, error: Option<anyhow::Error>) -> StartResult {
        let mut files: BTreeSet<_> =
            self.manifests.values().flat_map(|it| it.files.clone()).collect();
        files.extend(self.stored_recipe.iter().flat_map(|(_, it)| it.legacy_entries.clone()));
        let (mut bytes, mut own_bytes) = (0, 0);
        for path in &files {
            let size = self.session.store.entries().get_size(path);
            bytes += size;
            own_bytes += if is_patch_file(path) { 0 } else { size };
        }
        let Outcome { state, reason, kind, declined, miss_reason } = outcome;
        let row = Row {
            id: self.get_id(),
            mode: self.recipe.mode,
            library_count: self.library_count,
            key: self.recipe.key,
            given_name: None,
            interpreter: None,
            state,
            reason,
            miss_reason,
            kind,
            declined,
            bytes,
            own_bytes,
        };
        StartResult { row, files, input_paths: self.input_paths, error }
    }
}
