//! Proves that the names which the loader did not find in a directory are still absent, at a cost
//! that does not depend on their number.
//!
//! The proofs are tried in this order. If none holds, each name is probed.
//! 1. The directory has the recorded identity on the recorded device.
//! 2. Its server reports that identity now. No other file system has a directory with the same inode
//!    and a ctime that is equal to the nanosecond, except a union mount above the recorded one.
//! 3. It lists the recorded names.

use core::ffi::CStr;

use forelink_format::name::Name;
use forelink_format::snapshot::Snapshot;
use forelink_format::{Miss, Reason, SearchDirectory, digest};
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::PATH_MAX;

use crate::system::Syscalls;

/// overlayfs gives a merged directory this link count.
const MERGED_LINK_COUNT: u32 = 1;
/// Listing this many entries costs about as much as one probe.
const ENTRIES_PER_PROBE: usize = 16;

/// Returns a digest of the names in the directory `path`, in any order. Returns `None` if a listing
/// proves nothing there, or costs more than `probe_count` probes. This makes optional calls.
pub fn digest_listing(system: &impl Syscalls, path: &CStr, probe_count: usize) -> Option<u64> {
    system.get_file_system_type(path).ok().filter(|it| it.lists_all_names())?;
    let (mut sum, mut entry_count) = (0u64, 0);
    let add_name = |name: &[u8]| {
        sum = sum.wrapping_add(digest(name, 0));
        entry_count += 1;
        entry_count <= probe_count * ENTRIES_PER_PROBE
    };
    let is_complete = system.visit_names(path, add_name).ok()?;
    is_complete.then_some(sum.max(1))
}

/// Returns how many names had to be probed singly.
pub(crate) fn check_directory<'a>(
    system: &impl Syscalls,
    snapshot: &Snapshot<'a>,
    directory: &SearchDirectory,
    allows_optional_calls: bool,
) -> Result<usize, Miss<'a>> {
    let (path, identity) = (directory.path.string(snapshot.text), directory.identity);
    let is_unchanged_locally = || {
        let status = system.stat_path(path);
        status.is_ok_and(|it| (it.device, it.identity) == (directory.device, identity))
    };
    let is_unchanged_on_server = || {
        let status = system.stat_uncached(path);
        status.is_ok_and(|it| it.identity == identity && it.link_count > MERGED_LINK_COUNT)
            && !identity.has_whole_second_times()
    };
    let count_names = || snapshot.list_absent_names(directory).count();
    let has_same_names = || {
        directory.listing_digest != 0
            && digest_listing(system, path, count_names()) == Some(directory.listing_digest)
    };
    if (directory.device != 0 && is_unchanged_locally())
        || (allows_optional_calls && (is_unchanged_on_server() || has_same_names()))
    {
        return Ok(0);
    }
    probe_names(system, snapshot, directory).map(|()| count_names())
}

// Not inlined, so that only the starts that need the buffer touch its page of stack.
#[inline(never)]
fn probe_names<'a>(
    system: &impl Syscalls,
    snapshot: &Snapshot<'a>,
    directory: &SearchDirectory,
) -> Result<(), Miss<'a>> {
    let prefix = directory.get_prefix(snapshot.text);
    let mut directory_path = Name::<{ PATH_MAX as usize }>::default();
    // This has an NFS client revalidate the absent names that it has cached. The path ends with a
    // slash, so it cannot lead to a FIFO.
    drop(system.open(directory_path.push(prefix).as_c_str()));
    for name in snapshot.list_absent_names(directory) {
        let mut path = directory_path;
        let path = path.push(name).as_c_str();
        if path.is_empty() || system.stat_path(path) != Err(ENOENT) {
            return Err(Reason::PathAppeared.about_name(prefix, name));
        }
    }
    Ok(())
}
