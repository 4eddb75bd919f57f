//! The memory that a restore works in.
//!
//! ```text
//! staging region | copied fixed pages | tables | a status for each file | buffer | hash window
//! ```

use core::slice;

use forelink_check::arch::page_size;
use forelink_check::system::{self, Kernel, Status, WINDOW_SIZE};
use forelink_check::{Entry, SnapshotPrefix};
use forelink_format::snapshot::{Header, Snapshot};
use forelink_format::{File, Reason, digest};
use linux_raw_sys::general::*;

use crate::memory::Staging;
use crate::policy::CallPolicy;
use crate::remote::ThreadMemory;

pub struct Workspace<'p> {
    pub memory: Staging<'p>,
    /// The size of the staging region and the copied pages.
    pub moved_size: u64,
    /// It borrows from `memory`.
    snapshot: Snapshot<'static>,
    /// It hashes files through the window and the buffer.
    pub kernel: Kernel,
    pub uses_optional_calls: bool,
    /// The address of a fixed snapshot's pages, unless they are to be mapped from its file.
    pub copied_pages: Option<u64>,
    /// Present if threads are to overlap the checks.
    pub threads: Option<ThreadMemory<'p>>,
    statuses: *mut Status,
}

impl<'p> Workspace<'p> {
    /// Reads the snapshot that `prefix` was read from, and compares its checksum.
    pub fn read(
        policy: &'p CallPolicy,
        entry: &Entry,
        prefix: &SnapshotPrefix,
    ) -> Result<Workspace<'p>, Reason> {
        const { assert!(size_of::<Status>() <= size_of::<File>()) };
        let (header, tables_size) = (&prefix.header, prefix.tables_size as u64);
        let uses_optional_calls =
            header.needs_optional_calls != 0 && policy.allows_optional_calls();
        let copies_pages = header.shared != 0 && !(uses_optional_calls && is_immutable(entry));
        let moved_size = header.staging + if copies_pages { header.shared } else { 0 };
        let used_size = moved_size + tables_size + header.buffer_size;
        // The statuses are smaller than the table of files.
        let window_offset = (used_size + tables_size).next_multiple_of(page_size());
        let size = window_offset + WINDOW_SIZE;
        let memory = match uses_optional_calls {
            true => Staging::new(policy, [moved_size, used_size, size]),
            false => Staging::for_copying(policy, size),
        };
        let memory = memory.or(Err(Reason::CallFailed))?;

        let (pages, tables) = (memory.start + header.staging, memory.start + moved_size);
        // SAFETY: the three ranges lie apart in `memory`, which outlives every use of them.
        let (page_bytes, table_bytes, kernel) = unsafe {
            (
                slice::from_raw_parts_mut(pages as *mut u8, (tables - pages) as usize),
                slice::from_raw_parts_mut(tables as *mut u8, prefix.tables_size),
                policy.kernel.with_window(memory.start + window_offset),
            )
        };
        let snapshot = prefix.read_tables(&kernel, entry, table_bytes)?;
        if copies_pages {
            read_fixed_pages(policy, entry, header, page_bytes)?;
        }
        let statuses = (tables + tables_size.next_multiple_of(8)) as *mut Status;
        let copied_pages = copies_pages.then_some(pages);
        let allocate_threads = || ThreadMemory::allocate_if_remote(policy, &snapshot);
        let mut workspace = Workspace {
            threads: uses_optional_calls.then(allocate_threads).flatten(),
            memory,
            moved_size,
            snapshot,
            kernel,
            uses_optional_calls,
            copied_pages,
            statuses,
        };
        if uses_optional_calls {
            // SAFETY: a restore uses the buffer only after it has validated all files.
            workspace.kernel = unsafe {
                kernel.with_read_buffer(workspace.get_buffer() as u64, header.buffer_size)
            };
        }
        Ok(workspace)
    }

    pub fn get_snapshot(&self) -> Snapshot<'_> {
        self.snapshot
    }

    /// Returns false where the paths of `snapshot` are not checked in parallel, or one is invalid.
    pub fn check_paths_in_parallel(&self, snapshot: &Snapshot) -> bool {
        self.threads.as_ref().is_some_and(|threads| threads.are_paths_valid(snapshot))
    }

    /// Where the status of `files[index]` is kept. It is all zeros until the file is validated.
    pub fn get_status_slot(&self, index: usize) -> Option<*mut Status> {
        (index < self.snapshot.files.len()).then(|| self.statuses.wrapping_add(index))
    }

    /// It has [`Header::buffer_size`] bytes.
    pub fn get_buffer(&self) -> *mut u8 {
        self.statuses.wrapping_add(self.snapshot.files.len()).cast()
    }
}

/// Whether the kernel refuses every write to the file. Only then may a process keep it mapped: a
/// write would change its bindings, and truncation would kill it. This is an optional call.
fn is_immutable(entry: &Entry) -> bool {
    let mut status = core::mem::MaybeUninit::<statx>::uninit();
    let (path, output) = (c"".as_ptr() as u64, status.as_mut_ptr() as u64);
    // SAFETY: `statx` writes only the structure, which is read only after it has succeeded.
    unsafe {
        system::call(__NR_statx, [entry.file.raw(), path, AT_EMPTY_PATH.into(), 0, output]).is_ok()
            && status.assume_init_ref().stx_attributes
                & u64::from(STATX_ATTR_IMMUTABLE | STATX_ATTR_VERITY)
                != 0
    }
}

fn read_fixed_pages(
    policy: &CallPolicy,
    entry: &Entry,
    header: &Header,
    pages: &mut [u8],
) -> Result<(), Reason> {
    if header.loader_calls_pread == 0 && !policy.allows_optional_calls() {
        return Err(Reason::Filtered);
    }
    let is_intact = entry.file.read_at(pages, header.file_size - header.shared).is_ok()
        && digest(pages, 0) == header.shared_checksum;
    if is_intact { Ok(()) } else { Err(Reason::Damaged) }
}
