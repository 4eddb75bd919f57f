//! Reads a page plan's pages into the page cache, for a start and for `forelink prefetch` alike.
//!
//! What this relies on in Linux:
//! - `POSIX_FADV_WILLNEED` only queues the reads on ext4, but waits for them on squashfs and erofs,
//!   and looking up a cold path always waits. So several threads submit.
//! - It cuts a range short at the device's largest request or its read-ahead, and says nothing.

use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use forelink_format::plan::{Batch, Jobs, Plan};
use linux_raw_sys::general::*;

use crate::lookup::Entry;
use crate::system::{Descriptor, Kernel, Status, Syscalls, call};
pub use crate::threads::SCRATCH_SIZE;
use crate::threads::run_in_threads;

const SUBMITTER_COUNT: usize = 16;
/// The usual read-ahead, which one piece of advice is sure to cover.
const ADVICE_STEP: usize = 128 << 10;
const POSIX_FADV_WILLNEED: u64 = 3;

/// The largest plan that is read.
pub const MAX_PLAN_SIZE: u64 = 64 << 20;

/// The batches of a plan, handed out in order.
pub struct Queue<'a> {
    plan: Plan<'a>,
    batches: &'a [Batch],
    jobs: Jobs,
    next: AtomicUsize,
    kernel: Kernel,
    /// The running program's file, which the thread that owns its record locks must not open.
    pub program: Option<Status>,
}

impl<'a> Queue<'a> {
    pub fn new(plan: Plan<'a>, has_snapshot: bool, jobs: Jobs, kernel: Kernel) -> Self {
        let batches = plan.batches_for(has_snapshot);
        Queue { plan, batches, jobs, next: AtomicUsize::new(0), kernel, program: None }
    }

    /// Reads the ranges of programs and libraries one by one with `pread`, and no optional call.
    pub fn read_sequentially(&self, scratch: &mut [u8; SCRATCH_SIZE]) {
        self.drain(true, 1, |file, range| {
            for offset in range.clone().step_by(SCRATCH_SIZE) {
                let length = SCRATCH_SIZE.min((range.end - offset) as usize);
                let _ = file.read_at(&mut scratch[..length], offset);
            }
        });
    }

    /// Submits all ranges, and the whole of `also`. When it returns, its threads are gone, though
    /// reads may still be under way. It makes optional system calls.
    pub fn submit(&self, also: Option<&Entry>, scratch: &mut [u8; SCRATCH_SIZE]) {
        let thread_count = self.batches.len().clamp(1, SUBMITTER_COUNT);
        let submit_entry = || also.iter().for_each(|entry| advise(&entry.file, 0..entry.size));
        let block_size = self.plan.files.first().map(|it| it.path.string(self.plan.text));
        let block_size = block_size.and_then(get_compressed_block_size).unwrap_or(1);
        let submit_batches = || self.drain(false, block_size, advise);
        run_in_threads(thread_count, scratch, submit_batches, submit_entry);
        // Something is left only if no thread could be made.
        self.drain(true, block_size, advise);
    }

    fn drain(
        &self,
        is_main_thread: bool,
        block_size: u64,
        mut fetch: impl FnMut(&Descriptor, Range<u64>),
    ) {
        while let Some(batch) = self.batches.get(self.next.fetch_add(1, Relaxed)) {
            let Some(file) = self.plan.files.get(batch.file as usize) else { continue };
            let path = file.path.string(self.plan.text);
            // Opening a device or a pipe that has taken the file's place could have effects.
            let is_same = |now: Status| {
                let is_program = self.program.is_some_and(|it| it.is_same_file(&now));
                now.is_regular_file()
                    && now.identity.size == file.size
                    && !(is_program && is_main_thread)
            };
            if file.jobs & self.jobs != 0
                && (file.is_code != 0 || !is_main_thread)
                && self.kernel.stat_path(path).is_ok_and(is_same)
                && let Ok(opened) = Descriptor::open(path)
            {
                let ranges = batch.pages.of(self.plan.pages).iter().map(|it| it.bytes());
                join_blocks(ranges, block_size).for_each(|range| fetch(&opened, range));
            }
        }
    }
}

/// squashfs decompresses a whole block for any range in it, and again for the next range. A plan
/// that was made before its image was packed does not know the size of those blocks.
fn get_compressed_block_size(path: &CStr) -> Option<u64> {
    let mut status = MaybeUninit::<statfs>::uninit();
    // SAFETY: `statfs` writes only the structure, which is read only after it has succeeded.
    let status = unsafe {
        call(__NR_statfs, [path.as_ptr() as u64, status.as_mut_ptr() as u64]).ok()?;
        status.assume_init_ref()
    };
    Some(status.f_bsize as u64).filter(|&size| status.f_type as u32 == SQUASHFS_MAGIC && size != 0)
}

/// Widens the ascending `ranges` to multiples of `block_size`, and joins those that then touch.
fn join_blocks(
    ranges: impl Iterator<Item = Range<u64>>,
    block_size: u64,
) -> impl Iterator<Item = Range<u64>> {
    let mask = block_size - 1;
    let mut widened = ranges.map(move |it| it.start & !mask..(it.end + mask) & !mask).peekable();
    core::iter::from_fn(move || {
        let mut range = widened.next()?;
        while let Some(next) = widened.next_if(|next| next.start <= range.end) {
            range.end = range.end.max(next.end);
        }
        Some(range)
    })
}

/// Each call asks for all the rest, so requests are as large as the device takes them.
pub fn advise(file: &Descriptor, range: Range<u64>) {
    for offset in range.clone().step_by(ADVICE_STEP) {
        let arguments = [file.raw(), offset, range.end - offset, POSIX_FADV_WILLNEED];
        // SAFETY: this call takes no pointer.
        let _ = unsafe { call(__NR_fadvise64, arguments) };
    }
}
