//! Overlaps the checks of a start whose files are on a server. There each directory and each
//! library costs a round trip, also on a warm client.
//!
//! The threads only establish success. After any failure the main thread repeats the work alone,
//! and finds the reason.

use forelink_check::system::{Kernel, Syscalls, WINDOW_SIZE};
use forelink_check::threads::{MAX_THREAD_COUNT, SCRATCH_SIZE, test_all_in_threads};
use forelink_check::{check_path, count_paths};
use forelink_format::snapshot::Snapshot;

use crate::memory::{Mapping, WRITABLE, avoid_huge_alignment};
use crate::policy::CallPolicy;

/// The stacks of the threads, and a hash window for each.
pub struct ThreadMemory<'p> {
    mapping: Mapping<'p>,
    kernel: Kernel,
}

impl<'p> ThreadMemory<'p> {
    /// Returns `None` if the files of `snapshot` are local. This makes optional calls.
    pub fn allocate_if_remote(policy: &'p CallPolicy, snapshot: &Snapshot) -> Option<Self> {
        // A program often has libraries both from a store and from the system.
        let is_quartile_remote = |quartile: usize| {
            let file = snapshot.files.get(snapshot.files.len() * quartile / 4);
            let path = file.map(|it| it.path.string(snapshot.text)).unwrap_or_default();
            policy.kernel.get_file_system_type(path).is_ok_and(|it| it.is_remote())
        };
        (1..4).any(is_quartile_remote).then_some(())?;
        let size = SCRATCH_SIZE as u64 + MAX_THREAD_COUNT as u64 * WINDOW_SIZE;
        let mapping = Mapping::new(policy, 0, avoid_huge_alignment(size), WRITABLE, None).ok()?;
        Some(ThreadMemory { mapping, kernel: policy.kernel })
    }

    /// Returns whether `predicate` holds for each index below `item_count`.
    pub fn test_all(
        &self,
        item_count: usize,
        predicate: impl Fn(usize, Kernel) -> bool + Sync,
    ) -> bool {
        let (address, kernel) = (self.mapping.address, self.kernel);
        // SAFETY: the mapping starts with the stacks, and `Self` is not `Sync`, so no other call
        // uses them.
        let scratch = unsafe { &mut *(address as *mut [u8; SCRATCH_SIZE]) };
        test_all_in_threads(item_count, scratch, |item_index, thread_index| {
            let window = address + SCRATCH_SIZE as u64 + thread_index as u64 * WINDOW_SIZE;
            // SAFETY: the window lies in the mapping, and only this thread has `thread_index`.
            predicate(item_index, unsafe { kernel.with_window(window) })
        })
    }

    /// Returns whether each path that the loader probed gives the recorded result.
    pub fn are_paths_valid(&self, snapshot: &Snapshot) -> bool {
        self.test_all(count_paths(snapshot), |index, kernel| {
            check_path(&kernel, snapshot, index, true).is_ok()
        })
    }
}
