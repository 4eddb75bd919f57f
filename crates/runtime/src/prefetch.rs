//! Replays the page plan if the start is cold.
//!
//! Cold is told from warm by timing a one-byte read. `mincore`, `cachestat` and `RWF_NOWAIT` each
//! fail on some file system or without root, and they and `getrusage` could be fatal under seccomp.
//! Reading the seccomp mode first would cost more than all the rest, so that is done only where
//! ld.so does not call `pread`. ld.so reads the clock too.
//!
//! A small plan is consulted only after the snapshot itself had to be read from storage, so it adds
//! no call to a warm start. Under `run` it is always consulted, since the launcher reads the snapshot.

use forelink_check::prefetch::{MAX_PLAN_SIZE, Queue, SCRATCH_SIZE};
use forelink_check::system::{Descriptor, Kernel, Status, Syscalls};
use forelink_check::{Entry, ProgramDirectory, SnapshotPrefix};
use forelink_format::plan::{self, Jobs, Plan, Sample};

use crate::arch;
use crate::memory::{Mapping, WRITABLE};
use crate::policy::CallPolicy;
use crate::stack::{Stack, string};

const SAMPLES_TAKEN: usize = 2;

/// Leaves the process as it was.
pub fn prefetch_pages(
    stack: &Stack,
    policy: &CallPolicy,
    directory: &ProgramDirectory,
    program: Option<Status>,
    snapshot: Option<&(Entry, SnapshotPrefix)>,
) {
    let Ok(entry) = directory.open_plan(&policy.kernel, stack.get_loader_variables()) else {
        return;
    };
    let loader_calls_pread =
        snapshot.is_some_and(|(_, prefix)| prefix.header.loader_calls_pread != 0);
    if !loader_calls_pread && !policy.allows_optional_calls() {
        return;
    }
    // SAFETY: each argument is a C string on the stack.
    let job = plan::job(stack.arguments.iter().map(|&it| unsafe { string(it) }.to_bytes()));
    if is_cold(&policy.kernel, &entry.file, program, job) {
        replay_plan(policy, &entry, snapshot.map(|(entry, _)| entry), program, job);
    }
}

#[inline(never)]
fn is_cold(kernel: &Kernel, plan: &Descriptor, program: Option<Status>, job: Jobs) -> bool {
    // Closing the program's file would release its record locks, and opening a FIFO would block.
    let is_library = |sample: &&Sample| {
        let status = kernel.stat_path(sample.path());
        status.is_ok_and(|it| {
            it.is_regular_file() && !program.is_some_and(|own| own.is_same_file(&it))
        })
    };
    let is_absent = |sample: &Sample| {
        Descriptor::open(sample.path())
            .is_ok_and(|file| is_read_cold(&file, &mut [0], sample.offset))
    };
    let mut head = [0; Plan::PEEK];
    is_read_cold(plan, &mut head, 0)
        || Plan::peek(&head).is_ok_and(|(_, header)| {
            header
                .samples
                .iter()
                .filter(|it| it.jobs & job != 0)
                .filter(is_library)
                .take(SAMPLES_TAKEN)
                .any(is_absent)
        })
}

/// Returns the result of `function`, and how long it took.
pub fn measure_ticks<T>(function: impl FnOnce() -> T) -> (T, u64) {
    let before = arch::ticks();
    (function(), arch::ticks().wrapping_sub(before))
}

/// Whether a call that took `ticks` waited for storage. Under a tracer or an emulator every call is
/// slow, so it is compared with `reference_ticks`, the times of calls that needed no storage.
pub fn is_storage_access(ticks: u64, reference_ticks: impl IntoIterator<Item = u64>) -> bool {
    ticks > arch::STORAGE_TICKS && reference_ticks.into_iter().any(|it| ticks / 8 > it)
}

/// Reads, and returns whether that waited for storage. One reference read may be interrupted, so
/// there are two.
fn is_read_cold(file: &Descriptor, buffer: &mut [u8], offset: u64) -> bool {
    let mut time_read = || measure_ticks(|| file.read_at(buffer, offset)).1;
    is_storage_access(time_read(), core::iter::repeat_with(time_read).take(2))
}

#[cold]
#[inline(never)]
fn replay_plan(
    policy: &CallPolicy,
    entry: &Entry,
    snapshot: Option<&Entry>,
    program: Option<Status>,
    job: Jobs,
) -> Option<()> {
    let size = SCRATCH_SIZE as u64 + entry.size.min(MAX_PLAN_SIZE);
    let memory = Mapping::new(policy, 0, size, WRITABLE, None).ok()?;
    // SAFETY: the range is writable, and is used only until `memory` is dropped.
    let bytes =
        unsafe { core::slice::from_raw_parts_mut(memory.address as *mut u8, size as usize) };
    let (scratch, plan_bytes) = bytes.split_first_chunk_mut()?;
    let plan = Plan::parse(entry.file.read(plan_bytes).ok()?).ok()?;
    let mut queue = Queue::new(plan, snapshot.is_some(), job, policy.kernel);
    queue.program = program;
    match policy.allows_optional_calls() {
        true => queue.submit(snapshot, scratch),
        false => queue.read_sequentially(scratch),
    }
    Some(())
}
