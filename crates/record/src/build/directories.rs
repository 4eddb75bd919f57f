//! Groups the paths that the loader found absent by directory, so that a start checks each
//! directory once. `forelink_check::directories` describes the proofs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use forelink_check::digest_listing;
use forelink_check::system::Syscalls;
use forelink_format::name::PRELOAD_FILE;
use forelink_format::snapshot::SnapshotDraft;
use forelink_format::{Identity, ProbeKind, SearchDirectory, Span};

use crate::inputs::{RecordedProbe, TIMESTAMP_TICK};
use crate::simulated_start::KERNEL;

/// From this many names on, the proofs that need optional calls gain more than the test for a
/// seccomp filter costs.
const MIN_NAMES_FOR_OPTIONAL_CALLS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
struct DirectoryState {
    /// With its spans still empty.
    proofs: SearchDirectory,
    is_remote: bool,
}

/// Stores the directories that cover some of `probes`, and returns the other probes.
pub fn add_search_directories(
    draft: &mut SnapshotDraft,
    probes: BTreeSet<RecordedProbe>,
) -> Vec<RecordedProbe> {
    let (mut groups, mut single_probes) = (BTreeMap::<CString, Vec<_>>::new(), Vec::new());
    for probe in probes {
        match split_absent_path(&probe) {
            Some((directory, _)) => groups.entry(directory).or_default().push(probe),
            None => single_probes.push(probe),
        }
    }
    let observe = |(path, probes): (&CString, &Vec<_>)| observe_directory(path, probes.len());
    let earlier_states: Vec<_> = groups.iter().map(observe).collect();
    // Any change after this interval gets a later ctime, whatever the offset of a server's clock.
    if earlier_states.iter().flatten().any(may_change_within_tick) {
        std::thread::sleep(TIMESTAMP_TICK);
    }

    let (mut name_indices, mut covered_count) = (HashMap::new(), 0);
    for ((path, probes), earlier_state) in groups.into_iter().zip(earlier_states) {
        // The target of a dangling link can appear without any change to the link's directory.
        let (absent, present): (Vec<_>, Vec<_>) = probes.into_iter().partition(has_no_entry);
        single_probes.extend(present);
        let state = observe_directory(&path, absent.len()).filter(|&it| Some(it) == earlier_state);
        let Some(DirectoryState { proofs, .. }) = state else {
            single_probes.extend(absent);
            continue;
        };
        let mut bitmap = Vec::new();
        for (_, name) in absent.iter().filter_map(split_absent_path) {
            let index = *name_indices.entry(name.to_vec()).or_insert_with(|| {
                draft.names.push(Span::append_string(&mut draft.text, name));
                draft.names.len() - 1
            });
            bitmap.resize(bitmap.len().max(index / 8 + 1), 0);
            bitmap[index / 8] |= 1 << (index % 8);
        }
        covered_count += absent.len();
        draft.directories.push(SearchDirectory {
            path: Span::append_string(&mut draft.text, path.as_bytes()),
            absent_names: Span::append(&mut draft.text, bitmap),
            ..proofs
        });
    }
    let name_count = covered_count + single_probes.len();
    draft.header.needs_optional_calls |= u32::from(name_count >= MIN_NAMES_FOR_OPTIONAL_CALLS);
    single_probes
}

/// Returns the [`SearchDirectory::path`] and the last component of an absent path.
fn split_absent_path(probe: &RecordedProbe) -> Option<(CString, &[u8])> {
    let path = probe.path.as_os_str().as_bytes();
    let (prefix, name) = path.split_at(memchr::memrchr(b'/', path).map_or(0, |index| index + 1));
    // Every program has this probe, and `/etc` changes often.
    let is_excluded = path == PRELOAD_FILE.to_bytes() || matches!(name, b"" | b"." | b"..");
    (probe.kind == ProbeKind::Absent && !is_excluded).then_some(())?;
    Some((CString::new([prefix, b"."].concat()).ok()?, name))
}

fn has_no_entry(probe: &RecordedProbe) -> bool {
    probe.path.symlink_metadata().is_err_and(|error| error.raw_os_error() == Some(libc::ENOENT))
}

/// Returns `None` if no proof applies to the directory `path` with `name_count` absent names.
fn observe_directory(path: &CString, name_count: usize) -> Option<DirectoryState> {
    // Below `/proc/self`, a path means something else in each process.
    let is_per_process = ["/proc", "/dev/fd"]
        .iter()
        .any(|prefix| Path::new(OsStr::from_bytes(path.as_bytes())).starts_with(prefix));
    (name_count != 0 && !is_per_process).then_some(())?;
    // The names of an encrypted directory change when its key is added, and its times do not.
    let status = KERNEL.stat_uncached(path).ok().filter(|it| !it.is_encrypted)?;
    let file_system = KERNEL.get_file_system_type(path).ok()?;
    let listing_digest = digest_listing(&KERNEL, path, name_count).unwrap_or(0);
    let mut proofs = SearchDirectory { listing_digest, ..SearchDirectory::default() };
    if file_system.updates_directory_times() && !status.identity.has_whole_second_times() {
        proofs.identity = status.identity;
        // A client answers a plain `stat` from its attribute cache.
        proofs.device =
            if file_system.is_remote() { 0 } else { KERNEL.stat_path(path).ok()?.device };
    }
    let state = DirectoryState { proofs, is_remote: file_system.is_remote() };
    (proofs != SearchDirectory::default()).then_some(state)
}

/// Whether a change at this moment could leave the directory's ctime as it is.
fn may_change_within_tick(state: &DirectoryState) -> bool {
    let Identity { changed: [seconds, nanoseconds], .. } = state.proofs.identity;
    let ctime = std::time::Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    state.is_remote || now.abs_diff(ctime) < TIMESTAMP_TICK
}
