//! Caches that are built for other machines: their profiles, the seal, and the final check.

mod gate;
mod seal;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use forelink_model::{EntryKind, PrepareMode};
use forelink_record::{LoaderRegistry, Machine, find_page_plan, get_machine_digest};
use forelink_store::ManifestId;

use crate::context::Context;
use crate::executor::{StartRequest, execute_start};
use crate::goals::apply_limit;
use crate::launch::write_runtime;
use crate::learning::LearnReport;
use crate::planner::{StartGoal, State};
use crate::scan::SYSTEM_DIRECTORIES;
use crate::session::{Session, lock};
pub use gate::{MachineReport, check_image};
pub use seal::{SealReport, seal_image};

/// A machine that a command works for.
#[derive(Clone)]
pub struct Target {
    /// The path of its profile.
    pub name: String,
    /// `None` for the machine that the command runs on.
    pub machine: Option<Arc<Machine>>,
}

impl Target {
    pub fn this_machine() -> Target {
        Target { name: "this machine".into(), machine: None }
    }

    /// `json` is the content of the profile `name`.
    pub fn parse(name: String, json: &[u8]) -> Result<Target> {
        let machine = Machine::parse(json).with_context(|| format!("cannot use {name}"))?;
        Ok(Target { name, machine: Some(machine.into()) })
    }
}

impl Context {
    /// Makes later goals build and inspect the snapshots of `target`.
    pub fn select_target(&mut self, target: &Target) -> Result<()> {
        self.loaders = LoaderRegistry::for_machine(target.machine.clone());
        self.machine_digest =
            target.machine.as_ref().map_or_else(get_machine_digest, |it| Ok(it.digest))?;
        Ok(())
    }
}

/// Stores the profiles of `targets`, so that later commands need not be given them again.
pub fn store_targets(context: &Context, targets: &[Target]) -> Result<()> {
    let mut machines = targets.iter().filter_map(|target| target.machine.as_ref());
    machines.try_for_each(|it| context.store.machines().write(it.digest, &it.profile))
}

/// Installs the runtime for each copy of this executable in the image's program directories. With
/// it `run` uses the image's cache for a user who can write no cache.
pub fn install_image_runtime(context: &Context) -> Result<()> {
    let directories = SYSTEM_DIRECTORIES.iter().chain(&["/"]);
    let paths = directories.filter_map(|it| Path::new(it).join("forelink").canonicalize().ok());
    for launcher in paths.filter(|path| path.is_file()).collect::<BTreeSet<_>>() {
        if fs::read(&launcher)? == fs::read("/proc/self/exe")? {
            let stat_call = context.loaders.get_system_loader()?.stat_call()?;
            write_runtime(&context.store, &launcher, stat_call)?;
        }
    }
    Ok(())
}

/// Returns the machines that the cache was prepared for: those whose profiles it holds, and this
/// one if it has snapshots or there is no other.
pub fn list_stored_targets(context: &Context) -> Result<Vec<Target>> {
    if context.store.check_trust().is_err() {
        // The goal reports that.
        return Ok(vec![Target::this_machine()]);
    }
    let profiles = context.store.machines().read_all()?;
    let parsed =
        profiles.iter().map(|(path, json)| Target::parse(path.display().to_string(), json));
    let mut targets = parsed.collect::<Result<Vec<_>>>()?;
    let own_digest = get_machine_digest()?;
    let has_own_snapshots = || {
        let ids = context.store.manifests().list().unwrap_or_default();
        ids.iter().any(|id| id.machine == own_digest)
    };
    if targets.is_empty() || (!includes_machine(&targets, own_digest) && has_own_snapshots()) {
        targets.push(Target::this_machine());
    }
    Ok(targets)
}

fn includes_machine(targets: &[Target], digest: u64) -> bool {
    targets.iter().flat_map(|target| &target.machine).any(|machine| machine.digest == digest)
}

/// Prepares the starts of a workload that ran on this machine for `targets`. The snapshots that
/// the run itself needed are removed.
pub fn prepare_learned_starts(
    context: &mut Context,
    targets: &[Target],
    learned: &mut LearnReport,
) -> Result<()> {
    let (own_digest, mut released_files) = (get_machine_digest()?, Vec::new());
    store_targets(context, targets)?;
    if !includes_machine(&list_stored_targets(context)?, own_digest) {
        for start in learned.starts.iter().filter_map(|start| start.row.id) {
            for kind in [EntryKind::Snapshot, EntryKind::Bindings] {
                let id = ManifestId { start, kind, machine: own_digest };
                let manifest = context.store.manifests().read(id).ok().flatten();
                released_files.extend(manifest.unwrap_or_default().files);
                context.store.manifests().remove(id)?;
            }
        }
    }
    // The workload has run their loaders.
    context.trusts_own_loaders = true;
    for target in targets {
        context.select_target(target)?;
        let session = Session::new(context, &context.store);
        *lock(&session.released_files) = std::mem::take(&mut released_files);
        let is_prepared = |row: &crate::Row| row.kind.is_some() && row.state != State::Failed;
        for start in learned.starts.iter_mut().filter(|start| is_prepared(&start.row)) {
            let goal = StartGoal::Prepare(PrepareMode::Snapshot);
            start.row = execute_start(&session, &StartRequest::new(goal, &start.row.key)).row;
            let plan = find_page_plan(context.store.path(), &start.row.key);
            start.plan = plan.ok().flatten().map(|plan| plan.size);
        }
        apply_limit(&session, &mut learned.report)?;
    }
    context.store.locks().remove_idle_file();
    Ok(())
}
