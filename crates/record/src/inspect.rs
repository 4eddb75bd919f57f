//! Finds a start's entries in a cache as the runtime would, and checks its snapshot.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use forelink_check::{Entry, ProgramDirectory, launch, read_chunks};
use forelink_format::container::get_checksum;
use forelink_format::name::{PARTS_KEY, SNAPSHOT_SUFFIX};
use forelink_format::patch::Chunk;
use forelink_format::snapshot::Snapshot;
use forelink_format::{Miss, Reason, Span, StatCall};
use forelink_model::StartKey;
use zerocopy::IntoBytes;

use crate::caches::{get_search_path, get_trusted_user};
use crate::entry::{EntryStatus, is_input_path, open_program};
use crate::loader::Loader;
use crate::program::Program;
use crate::simulated_start::{KERNEL, SimulatedStart, read_tables};

/// An intact snapshot that a start would find.
pub struct SnapshotDetails {
    /// Relative to the cache.
    pub path: PathBuf,
    /// The checksum of its tables, which hold all of its conditions.
    pub checksum: u64,
    pub is_fixed: bool,
    /// Whether it is valid only by content, which each start then has to hash.
    pub has_outdated_times: bool,
    pub file_paths: Vec<PathBuf>,
    pub probed_paths: Vec<PathBuf>,
}

/// Opens a directory of the cache as the runtime would for this user.
pub(crate) fn open_directory(
    cache: &Path,
    program_key: u64,
) -> Result<ProgramDirectory<'_>, Miss<'_>> {
    ProgramDirectory::open(
        &KERNEL,
        cache.as_os_str().as_bytes(),
        program_key,
        get_trusted_user(cache),
    )
}

pub(crate) fn open_snapshot<'a>(
    cache: &'a Path,
    program: &Program,
    start: &SimulatedStart<'a>,
) -> Result<Entry, Miss<'a>> {
    open_directory(cache, program.key)?.open_snapshot(&KERNEL, &start.get_start())
}

/// Checks that the runtime would open and trust an entry file of `program`.
pub(crate) fn check_entry_file<'a>(
    cache: &'a Path,
    program: &Program,
    variant: u64,
    suffix: &str,
) -> Result<(), Miss<'a>> {
    Ok(open_directory(cache, program.key)?.open_entry(&KERNEL, variant, suffix).map(drop)?)
}

/// See [`launch::peek_caches`]. `cache` is the user's own.
pub fn peek_stat_call(cache: &Path, key: &StartKey) -> Option<StatCall> {
    let program = open_program(key).ok()?;
    let start = SimulatedStart::new(&program, &key.variables, 0).ok()?;
    let (caches, user) = (get_search_path(cache), nix::unistd::geteuid().as_raw());
    launch::peek_caches(caches, program.key, user, &program.c_path(), &start.get_start())
}

/// Returns whether the start's snapshot would hit now. This starts no process.
pub fn inspect_snapshot(
    cache: &Path,
    key: &StartKey,
    loader: &Loader,
) -> Result<(EntryStatus, Option<SnapshotDetails>)> {
    let program = open_program(key)?;
    let (start, mut buffer) = (
        SimulatedStart::new(&program, &key.variables, loader.digest)?.on_machine(loader),
        Vec::new(),
    );
    let entry = match open_snapshot(cache, &program, &start) {
        Ok(entry) => entry,
        Err(miss) => return Ok((miss.into(), None)),
    };
    let snapshot = match read_intact_snapshot(cache, &entry, &mut buffer) {
        Ok(snapshot) => snapshot,
        Err(reason) => return Ok((reason.into(), None)),
    };
    let get_path =
        |span: Span| PathBuf::from(OsStr::from_bytes(span.string(snapshot.text).to_bytes()));
    let absent_paths = snapshot.directories.iter().flat_map(|directory| {
        let prefix = Path::new(OsStr::from_bytes(directory.get_prefix(snapshot.text)));
        snapshot.list_absent_names(directory).map(|name| prefix.join(OsStr::from_bytes(name)))
    });
    let probed_paths = snapshot.probes.iter().map(|it| get_path(it.path)).chain(absent_paths);
    let checked = start.check_snapshot(snapshot);
    let (is_fixed, file_paths) = (snapshot.header.fixed_base != 0, list_file_paths(&snapshot));
    // A rebuild would remove the seal.
    let has_outdated_times = checked == Ok(true) && snapshot.header.is_sealed == 0;
    let probed_paths = probed_paths.filter(|path| is_input_path(path)).collect();
    let status = checked.map_or_else(Into::into, |_| EntryStatus::Valid);
    let details = SnapshotDetails {
        path: program.entry(entry.variant, SNAPSHOT_SUFFIX),
        checksum: get_checksum(buffer.as_bytes()).expect("it has an envelope"),
        is_fixed,
        has_outdated_times,
        file_paths,
        probed_paths,
    };
    Ok((status, Some(details)))
}

pub(crate) fn list_file_paths(snapshot: &Snapshot) -> Vec<PathBuf> {
    let paths = snapshot.files.iter().map(|file| file.path.string(snapshot.text).to_bytes());
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}

/// Reads a snapshot's tables into `buffer`, and compares the checksums of it and its patch files.
fn read_intact_snapshot<'a>(
    cache: &Path,
    entry: &Entry,
    buffer: &'a mut Vec<u64>,
) -> Result<Snapshot<'a>, Reason> {
    let snapshot = read_tables(entry, buffer)?;
    let mut chunk_buffer = vec![0u64; Chunk::LARGEST / 8];
    let open_patches = || open_directory(cache, PARTS_KEY);
    read_chunks(
        &KERNEL,
        &snapshot,
        &entry.file,
        open_patches,
        chunk_buffer.as_mut_bytes(),
        |_, _| (),
    )?;
    Ok(snapshot)
}
