//! `seal`: verifies every entry, and replaces each snapshot with its sealed form.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use forelink_model::{EntryFile, EntryKind};
use forelink_record::{self as record, SealedName, SealedSnapshot};
use forelink_store::{Manifest, ManifestId, is_patch_file};

use super::gate::{MachineReport, Scope, inspect_target};
use super::{install_image_runtime, list_stored_targets};
use crate::context::Context;
use crate::executor::{StartRequest, execute_start};
use crate::goals::apply_limit;
use crate::planner::StartGoal;
use crate::report::{Report, Row};
use crate::session::{Session, lock};

/// A change this long after the seal gets a later ctime than the seal has.
const TIMESTAMP_TICK: Duration = Duration::from_millis(20);

pub struct SealReport {
    pub machines: Vec<MachineReport>,
    /// The files that each start still hashes, since they have no build id.
    pub hashed_paths: BTreeSet<PathBuf>,
}

struct Member {
    id: ManifestId,
    patch_paths: Vec<PathBuf>,
    snapshot: SealedSnapshot,
    is_public: bool,
}

/// Changes nothing if an entry fails the verification.
pub fn seal_image(context: &mut Context) -> Result<SealReport> {
    let targets = list_stored_targets(context)?;
    let inspect_targets = |context: &mut Context, goal| -> Result<Vec<_>> {
        targets.iter().map(|it| inspect_target(context, it, goal, Scope::Prepared)).collect()
    };
    let (machines, mut hashed_paths) =
        (inspect_targets(context, StartGoal::Verify)?, BTreeSet::new());
    if machines.iter().flat_map(|machine| &machine.rows).any(Row::has_failed) {
        return Ok(SealReport { machines, hashed_paths });
    }
    for machine in &machines {
        context.select_target(&machine.target)?;
        hashed_paths.extend(seal_machine(&Session::new(context, &context.store), &machine.rows)?);
    }
    install_image_runtime(context)?;
    context.store.locks().remove_idle_file();
    std::thread::sleep(TIMESTAMP_TICK);
    // This compares content, and so finds a file that changed after it was verified.
    Ok(SealReport { machines: inspect_targets(context, StartGoal::Check)?, hashed_paths })
}

/// Seals the snapshots of `rows`. Returns the files that have no build id.
fn seal_machine(session: &Session, rows: &[Row]) -> Result<Vec<PathBuf>> {
    let (mut groups, mut hashed_paths) = (BTreeMap::<SealedName, Vec<Member>>::new(), Vec::new());
    for member in session.map_in_parallel("sealing", rows, |row| {
        create_member(session, row)
            .with_context(|| format!("cannot seal {}", row.key.program.display()))
    }) {
        let Some(mut member) = member? else { continue };
        hashed_paths.append(&mut member.snapshot.hashed_paths);
        groups.entry(member.snapshot.name.clone()).or_default().push(member);
    }
    groups.into_values().try_for_each(|group| store_group(session, group))?;
    // This removes the unsealed snapshots, which a look-up would find first.
    apply_limit(session, &mut Report::default())?;

    // A page plan lists what a start reads to validate its files.
    let has_profile = |row: &&Row| {
        row.kind.is_some() && row.id.is_some_and(|id| session.store.user_data().has_profile(id))
    };
    for row in rows.iter().filter(has_profile) {
        let request = StartRequest { id: row.id, ..StartRequest::new(StartGoal::Learn, &row.key) };
        execute_start(session, &request).error.map_or(Ok(()), Err)?;
    }
    apply_limit(session, &mut Report::default())?;
    Ok(hashed_paths)
}

/// Returns `None` for a start that has no snapshot.
fn create_member(session: &Session, row: &Row) -> Result<Option<Member>> {
    let (store, machine) = (session.store, session.context.machine_digest);
    let Some(start) = row.id.filter(|_| row.kind.is_some()) else { return Ok(None) };
    let id = ManifestId { start, kind: EntryKind::Snapshot, machine };
    let mut paths = store.manifests().read(id)?.unwrap_or_default().files;
    let Some(path) = paths.last() else { return Ok(None) };
    let (stored, is_public) = store.entries().read(path).context("its snapshot is gone")?;
    let loader = session.context.find_recipe_loader(store, &row.key)?;
    let seal = || record::seal_snapshot(&row.key, &loader, &stored);
    let snapshot = record::run_in_directory(&row.key, seal)??;
    lock(&session.released_files).extend(paths.iter().cloned());
    paths.retain(|path| is_patch_file(path));
    Ok(Some(Member { id, patch_paths: paths, snapshot, is_public }))
}

/// Stores the snapshots that have one name. Several names of one program share a snapshot, and
/// different programs are told apart by numbered target files.
fn store_group(session: &Session, mut group: Vec<Member>) -> Result<()> {
    let store = session.store;
    // A start stops at the first target file that it may not read.
    let get_order = |it: &Member| (!it.is_public, it.snapshot.target.clone());
    group.sort_by_cached_key(get_order);
    let starts: Vec<_> = group.chunk_by(|one, next| get_order(one) == get_order(next)).collect();
    let needs_targets = starts.len() > 1 || group[0].snapshot.needs_target;
    for (members, index) in starts.into_iter().zip(0..) {
        let Member { snapshot, is_public, patch_paths, .. } = &members[0];
        let paths = snapshot.name.get_paths(needs_targets.then_some(index));
        let files = paths.into_iter().zip([&snapshot.target, &snapshot.bytes]);
        let files = files.skip((!needs_targets).into()).map(|(path, bytes)| EntryFile {
            path,
            bytes: bytes.clone(),
            is_public: *is_public,
        });
        let files: Vec<_> = files.collect();
        let paths = patch_paths.iter().chain(files.iter().map(|file| &file.path));
        let manifest = Manifest { files: paths.cloned().collect(), ..Manifest::default() };
        members.iter().try_for_each(|it| store.manifests().write(it.id, &manifest, *is_public))?;
        for file in &files {
            // An equal file would be kept, and with it the times of an earlier seal.
            store.entries().remove(&file.path)?;
            store.entries().write(file, true, record::matches_patch_name)?;
        }
    }
    Ok(())
}
