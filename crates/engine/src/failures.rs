//! Remembers that `run` could not accelerate a start, until an input of that attempt changes.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use forelink_check::system::interpreter;
use forelink_format::digest;
use forelink_model::{EntryKind, StartKey};
use forelink_record::{BuildFailure, is_open_for_writing};
use forelink_store::{ANY_MACHINE, Condition, FailureRecord, ManifestId, Store};
use nix::sys::statvfs::statvfs;

/// The lines of `/proc/self/status` that decide whether tracing works.
const STATUS_FIELDS: [&str; 6] = ["Uid:", "Gid:", "Groups:", "CapEff:", "NoNewPrivs:", "Seccomp"];

/// A digest of what decides whether a process can prepare: the boot, the credentials, the seccomp
/// filters, a tracer and the resource limits.
#[derive(Clone, Copy)]
pub struct Circumstances(pub u64);

impl Circumstances {
    /// Each start has a failure record for each set of circumstances.
    pub(crate) fn get_record_name(self, key: &StartKey) -> u64 {
        digest(&self.0.to_ne_bytes(), key.get_general_id().0)
    }

    /// Must be called before this process changes a resource limit.
    pub fn read() -> Circumstances {
        let read_text =
            |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        let status = read_text("/proc/self/status");
        let is_relevant = |line: &&str| {
            *line == "TracerPid:\t0" || STATUS_FIELDS.iter().any(|field| line.starts_with(field))
        };
        let others = [
            "/proc/self/limits",
            "/proc/sys/kernel/random/boot_id",
            "/proc/sys/kernel/yama/ptrace_scope",
        ]
        .map(read_text);
        let texts = status.lines().filter(is_relevant).chain(others.iter().map(String::as_str));
        Circumstances(texts.fold(0, |sum, text| digest(text.as_bytes(), sum)))
    }
}

/// A directory's times change with every file in it, and say nothing about a search.
pub(crate) fn digest_status(status: Result<&Metadata, &io::Error>) -> u64 {
    let fields = match status {
        Err(error) => vec![error.raw_os_error().unwrap_or(0) as u64],
        Ok(status) if status.is_dir() => vec![status.ino(), status.mode().into()],
        Ok(it) => vec![it.ino(), it.len(), it.ctime() as u64, it.ctime_nsec() as u64],
    };
    fields.iter().fold(0, |sum, field| digest(&field.to_ne_bytes(), sum))
}

fn observe_path(path: &Path) -> Condition {
    Condition::PathStatus { path: path.to_owned(), digest: digest_status(path.metadata().as_ref()) }
}

fn get_free_space(store: &Store) -> Option<(u64, u64)> {
    statvfs(store.path()).ok().map(|it| (it.blocks_available(), it.files_available()))
}

/// Without `is_thorough` this calls only `stat`, and a record with other conditions does not count.
pub fn is_failure_current(store: &Store, name: u64, is_thorough: bool) -> bool {
    let is_true = |condition: &Condition| match condition {
        Condition::PathStatus { path, .. } => observe_path(path) == *condition,
        Condition::OpenForWriting { path } => is_thorough && is_open_for_writing(path),
        &Condition::FreeSpaceAtMost { block_count, inode_count } => {
            is_thorough
                && get_free_space(store)
                    .is_some_and(|it| it.0 <= block_count && it.1 <= inode_count)
        }
    };
    store.failures().read(name).is_some_and(|it| it.conditions.iter().all(is_true))
}

/// `input_paths` and `error` tell what the attempt depended on, beyond the program and the loader.
pub fn record_failure(
    store: &Store,
    name: u64,
    key: &StartKey,
    input_paths: &[PathBuf],
    error: Option<&anyhow::Error>,
) -> Result<()> {
    // Another command may succeed where this one could not, or repair the cache.
    let machine = forelink_record::get_machine_digest().unwrap_or(ANY_MACHINE);
    let mut cache_paths = vec![store.path().to_owned(), store.path().join("runtime")];
    for start in [key.get_general_id(), key.get_directory_id()] {
        let manifests = [(EntryKind::Snapshot, machine), (EntryKind::Bindings, ANY_MACHINE)];
        let paths = manifests.map(|(kind, machine)| ManifestId { start, kind, machine }.get_path());
        cache_paths.extend(paths.map(|path| store.path().join(path)));
    }
    cache_paths.extend(
        error
            .and_then(|it| it.downcast_ref::<forelink_store::ReadError>())
            .map(|it| it.path.clone()),
    );
    let own_paths = [key.program.clone(), interpreter().into(), std::env::current_exe()?];
    let paths = own_paths.iter().chain(&cache_paths).chain(input_paths);
    let mut conditions: Vec<_> = paths.map(|path| observe_path(path)).collect();

    if let Some(failure) = error.and_then(|error| error.downcast_ref::<BuildFailure>()) {
        conditions.extend(failure.probed_paths.iter().map(|path| observe_path(path)));
        for (path, status) in &failure.files {
            conditions.push(Condition::PathStatus {
                path: path.clone(),
                digest: digest_status(Ok(status)),
            });
            conditions.extend(
                is_open_for_writing(path).then(|| Condition::OpenForWriting { path: path.clone() }),
            );
        }
    }
    let is_full =
        |it: &io::Error| matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    if error.is_some_and(|error| error.chain().filter_map(|it| it.downcast_ref()).any(is_full))
        && let Some((block_count, inode_count)) = get_free_space(store)
    {
        conditions.push(Condition::FreeSpaceAtMost { block_count, inode_count });
    }
    store.failures().write(name, &FailureRecord { conditions })
}
