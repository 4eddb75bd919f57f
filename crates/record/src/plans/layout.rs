//! Turns a list of files and pages into a plan's tables.

use std::os::unix::ffi::OsStrExt;

use forelink_format::Span;
use forelink_format::plan::{ANY_JOB, Batch, PAGE, Pages, PlanDraft, PlannedFile, Sample};
use forelink_model::PageSet;

use super::prefetch_files::PrefetchFile;

/// Reading a gap of this many pages costs less than one more request.
const GAP: u32 = 6;
/// A batch ends at this many pages or ranges, so that a large file is shared among submitters.
const BATCH_PAGES: u32 = 256;
const BATCH_RANGES: u32 = 16;
/// A start waits for its plan, so the plan ends here.
const MOST_PAGES: u64 = (256 << 20) / PAGE;

pub(super) fn build_tables(files: &[&PrefetchFile]) -> PlanDraft {
    let mut draft = PlanDraft::default();
    for file in files {
        let path = Span::append_string(&mut draft.text, file.path.as_os_str().as_bytes());
        draft.files.push(PlannedFile {
            path,
            size: file.size,
            is_code: file.is_code.into(),
            jobs: file.jobs,
        });
    }
    draft.header.with_snapshot = add_batches(&mut draft, files, |file| file.pages.clone());
    draft.header.without_snapshot = add_batches(&mut draft, files, |file| {
        let mut pages = file.pages.clone();
        pages.extend(&file.linking);
        pages
    });
    // Samples for single jobs come first, and leave two slots for those that serve any job.
    let (shared, own): (Vec<_>, Vec<_>) = samples(files).partition(|it| it.jobs == ANY_JOB);
    let mut covered = 0;
    let own = own.into_iter().filter(|sample| {
        let is_new = sample.jobs & !covered != 0;
        covered |= sample.jobs;
        is_new
    });
    let chosen = own.take(draft.header.samples.len() - 2).chain(shared);
    draft.header.samples.iter_mut().zip(chosen).for_each(|(slot, sample)| *slot = sample);
    draft
}

fn add_batches(
    draft: &mut PlanDraft,
    files: &[&PrefetchFile],
    pages: impl Fn(&PrefetchFile) -> PageSet,
) -> Span {
    let (mut batches, mut total) = (Vec::new(), 0);
    for (file, file_index) in files.iter().zip(0..) {
        let empty = |start: usize| Batch {
            file: file_index,
            pages: Span { start: start as u32, count: 0 },
        };
        let (mut batch, mut size) = (empty(draft.pages.len()), 0);
        let last = u32::try_from(file.size.div_ceil(PAGE)).unwrap_or(u32::MAX);
        let pieces =
            pages(file).in_blocks(file.block).joined(GAP).into_iter().flat_map(|(first, end)| {
                let end = end.min(last);
                let piece = move |first| Pages { first, count: BATCH_PAGES.min(end - first) };
                (first..end).step_by(BATCH_PAGES as usize).map(piece)
            });
        for piece in pieces {
            total += u64::from(piece.count);
            if total > MOST_PAGES {
                break;
            }
            if size >= BATCH_PAGES || batch.pages.count == BATCH_RANGES {
                batches.push(batch);
                (batch, size) = (empty(draft.pages.len()), 0);
            }
            draft.pages.push(piece);
            batch.pages.count += 1;
            size += piece.count;
        }
        batches.push(batch);
    }
    Span::append(&mut draft.batches, batches)
}

/// A page from the middle of each program or library that is read most. The kernel has just read
/// the ends of the program, and glibc is warm whenever anything runs.
fn samples(files: &[&PrefetchFile]) -> impl Iterator<Item = Sample> {
    let mut code: Vec<_> = files.iter().filter(|file| file.is_code && !file.is_glibc()).collect();
    code.sort_by_cached_key(|file| std::cmp::Reverse(file.pages.bytes()));
    code.into_iter().filter_map(|file| {
        let mut pages = file.pages.joined(0).into_iter().flat_map(|(first, end)| first..end);
        let middle = pages.nth((file.pages.bytes() / PAGE / 2) as usize)?;
        Sample::new(file.path.as_os_str().as_bytes(), u64::from(middle) * PAGE, file.jobs)
    })
}
