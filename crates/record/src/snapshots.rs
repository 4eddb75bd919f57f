//! Builds a start's snapshot, revalidates a stored one, or compares it with a new recording.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use forelink_check::Entry;
use forelink_format::name::{PART_SUFFIX, PARTS_KEY};
use forelink_format::snapshot::Snapshot;
use forelink_model::{EntryFile, StartKey};
use zerocopy::IntoBytes;

use crate::build::{Built, Choices, FixedBase, build, part_name};
use crate::entry::{BuiltEntry, copy_aligned, open_program};
use crate::inspect::open_snapshot;
use crate::library_cache::{Latest, renewed};
use crate::loader::Loader;
use crate::machine::Machine;
use crate::record::Subject;
use crate::simulated_start::{SimulatedStart, SnapshotPaths, read_tables};

/// Returns the path of a shared patch file, relative to the cache.
pub(crate) fn get_patch_path(name: u64) -> PathBuf {
    format!("{PARTS_KEY:016x}/{name:016x}{PART_SUFFIX}").into()
}

/// Returns whether `path` is a name that a patch file with the content `bytes` can have.
pub fn matches_patch_name(path: &Path, bytes: &[u8]) -> bool {
    let flags = [(false, false), (false, true), (true, false), (true, true)];
    flags.iter().any(|&(is_public, twin)| get_patch_path(part_name(bytes, is_public, twin)) == path)
}

/// Returns a snapshot, and its paths relative to the cache.
fn record_snapshot(
    key: &StartKey,
    loader: &Loader,
    choices: Choices,
) -> Result<(Built, SnapshotPaths)> {
    let program = open_program(key)?;
    let built = build(Subject { program: &program, loader, variables: &key.variables }, choices)?;
    let start = SimulatedStart::new(&program, &key.variables, loader.digest)?.on_machine(loader);
    let paths = start.get_snapshot_paths(&built.inputs)?;
    Ok((built, paths))
}

/// `marker` is the cache's file system marker.
pub fn build_snapshot(
    key: &StartKey,
    loader: &Loader,
    is_fixed: bool,
    marker: Option<&Path>,
) -> Result<BuiltEntry> {
    let choices = Choices { cpu: None, fixed: is_fixed.then_some(FixedBase::Random), marker };
    let (built, paths) = record_snapshot(key, loader, choices)?;
    let mut entry = BuiltEntry::from_inputs(key, &built.inputs);
    // A patch file's name depends on this, and it holds no path.
    let is_public = built.inputs.are_public();
    for part in built.parts {
        entry.files.push(EntryFile {
            path: get_patch_path(part.name),
            bytes: part.bytes,
            is_public,
        });
    }
    // Hard links to the program share this file, which is empty.
    entry.files.extend(paths.origin_marker.map(|path| EntryFile {
        path,
        bytes: Vec::new(),
        is_public: true,
    }));
    entry.files.push(EntryFile {
        path: paths.snapshot,
        bytes: built.bytes,
        is_public: entry.is_public,
    });
    entry.library_count = built.libraries;
    entry.decline_reason = built.declined.map(|declined| declined.0);
    Ok(entry)
}

/// Records the program again, and compares the result byte for byte with the snapshot at `path`.
pub fn compare_snapshot(key: &StartKey, loader: &Loader, path: &Path) -> Result<()> {
    let stored = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let aligned = copy_aligned(&stored);
    let Ok(old) = Snapshot::parse(aligned.as_bytes()) else {
        bail!("{} changed meanwhile; try again", path.display())
    };
    let fixed = (old.header.fixed_base != 0).then_some(FixedBase::At(old.header.fixed_base));
    let get_shared_pages =
        |bytes: &[u8]| bytes[bytes.len().saturating_sub(old.header.shared as usize)..].to_vec();
    let matches_recording = |loader: &Loader| {
        let cpu = loader.machine.is_none().then_some(old.header.cpu as usize);
        let (fresh, _) = record_snapshot(key, loader, Choices { cpu, fixed, marker: None })?;
        anyhow::Ok(
            Snapshot::parse(&fresh.bytes).is_ok_and(|new| old.restores_the_same(&new))
                && get_shared_pages(&stored) == get_shared_pages(&fresh.bytes),
        )
    };
    // A snapshot that was made under a profile holds the APIC id zero, which no processor that
    // this process may use need have.
    let matches_own_profile =
        || matches_recording(&loader.clone().with_machine(Some(Machine::capture()?.into())));
    let may_be_from_profile = loader.machine.is_none() && old.header.cpu == 0;
    let is_equal = match matches_recording(loader) {
        Ok(false) | Err(_) if may_be_from_profile && matches_own_profile().unwrap_or(false) => true,
        result => result?,
    };
    if !is_equal {
        bail!(
            "{} is not what the loader produces now; run `forelink prepare` for it",
            path.display()
        );
    }
    Ok(())
}

/// Returns the paths of the files that the snapshot `bytes` was derived from.
pub fn list_snapshot_files(bytes: &[u8]) -> Vec<PathBuf> {
    let aligned = copy_aligned(bytes);
    Snapshot::parse(aligned.as_bytes())
        .map_or(Vec::new(), |it| crate::inspect::list_file_paths(&it))
}

/// New tables, of the same length, for a stored snapshot.
pub struct Revalidation {
    entry: Entry,
    pub tables: Vec<u8>,
}

impl Revalidation {
    /// Names the very file that the old tables came from, even if it has been replaced since.
    pub fn get_descriptor_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.entry.file.raw()).into()
    }
}

/// Returns tables that accept the current `ld.so.cache`, if the loader would read the same in it as
/// before. Returns `None` if there is nothing to revalidate. The other conditions stay as they are,
/// so only an inspection tells whether the snapshot is then valid.
pub fn revalidate_snapshot(
    cache: &Path,
    key: &StartKey,
    loader: &Loader,
    library_cache: &Latest,
) -> Result<Option<Revalidation>> {
    let program = open_program(key)?;
    let start = SimulatedStart::new(&program, &key.variables, loader.digest)?.on_machine(loader);
    let Ok(entry) = open_snapshot(cache, &program, &start) else { return Ok(None) };
    let mut buffer = Vec::new();
    let Ok(snapshot) = read_tables(&entry, &mut buffer) else { return Ok(None) };
    let draft = renewed(snapshot, library_cache)?;
    Ok(draft.map(|draft| Revalidation { entry, tables: draft.to_bytes() }))
}
