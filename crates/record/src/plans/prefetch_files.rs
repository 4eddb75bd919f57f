//! The pages that a start reads of the files as they are now: those in its workload profile, and
//! those that follow from its snapshot.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forelink_check::arch::page_size;
use forelink_format::plan::{ANY_JOB, Jobs, PAGE};
use forelink_format::snapshot::Snapshot;
use forelink_format::{Extent, Span, ValidationMethod};
use forelink_model::{PageSet, WorkloadProfile};
use nix::sys::statfs::{Statfs, fstatfs};

use crate::elf::ElfFile;
use crate::snapshots::get_patch_path;
use crate::visibility::VisibilityChecker;

/// Identifies a version of a file in any image: by size and first page, which holds the build id.
pub fn compute_fingerprint(file: &std::fs::File) -> anyhow::Result<u64> {
    let mut first_page = [0; PAGE as usize];
    let length = file.read_at(&mut first_page, 0)?;
    Ok(forelink_format::digest(&first_page[..length], file.metadata()?.len()))
}

pub(super) struct PrefetchFile {
    pub path: PathBuf,
    pub size: u64,
    pub is_code: bool,
    /// Whether every user could read it.
    pub is_public: bool,
    pub jobs: Jobs,
    /// How many pages its file system reads as one.
    pub block: u32,
    /// For a start from the snapshot.
    pub pages: PageSet,
    /// What ld.so reads besides, when it does the linking.
    pub linking: PageSet,
}

impl PrefetchFile {
    pub fn is_glibc(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().as_encoded_bytes();
        name == b"libc.so.6" || name.starts_with(b"ld-linux")
    }
}

/// One start that a plan serves.
pub struct PlanSource {
    pub profile: WorkloadProfile,
    /// The content of its snapshot, which is empty if it has none.
    pub snapshot: Vec<u8>,
    /// Where the snapshot's relative paths start.
    pub directory: PathBuf,
}

/// Returns the files of all `sources`, in the order of first use.
pub(super) fn list_files(sources: &[&PlanSource], cache: &Path) -> Vec<PrefetchFile> {
    let mut files = FileList::default();
    sources.iter().for_each(|source| add_source(&mut files, source, cache));
    // Of a library that is new or has changed, at least the data is sure to be read.
    for (planned, data) in
        files.list.iter_mut().zip(&files.data).filter(|it| it.0.pages.bytes() == 0)
    {
        planned.pages.extend(data);
    }
    let profile_files = sources.iter().flat_map(|source| &source.profile.files);
    select_common_files(&mut files.list, profile_files.fold(0, |all, file| all | file.jobs));
    files.list
}

fn add_source(files: &mut FileList, source: &PlanSource, cache: &Path) {
    let (aligned, directory) = (crate::entry::copy_aligned(&source.snapshot), &source.directory);
    let snapshot = Snapshot::parse(zerocopy::IntoBytes::as_bytes(&aligned[..])).ok();
    for part in snapshot.iter().flat_map(Snapshot::parts) {
        files.add(&cache.join(get_patch_path(part)), false, |planned, _| {
            planned.jobs = ANY_JOB;
            planned.pages.insert_extents([Extent { offset: 0, length: planned.size }]);
        });
    }
    for learned in &source.profile.files {
        files.add(&learned.path, learned.is_code, |planned, fingerprint| {
            planned.jobs |= learned.jobs;
            if fingerprint == learned.fingerprint {
                planned.pages.extend(&learned.pages);
            }
        });
    }
    if let Some(snapshot) = snapshot {
        let path_of =
            |span: Span| directory.join(OsStr::from_bytes(span.string(snapshot.text).to_bytes()));
        for file in snapshot.files {
            let path = path_of(file.path);
            files.add(&path, file.is_replaceable == 0, |planned, _| {
                planned.jobs = ANY_JOB;
                planned.pages.insert_extents([Extent { offset: 0, length: file.prefix_length }]);
                if file.method == ValidationMethod::Content {
                    planned.pages.insert_extents(file.extents.of(snapshot.extents).iter().copied());
                }
            });
        }
    }
}

/// Decides which files a job that was never learned reads ahead. A bare `python3` must not wait for
/// all that some script imports. It gets the files that every one of several jobs used, and the
/// earliest of the others, until they cost as much as the program and its libraries do.
fn select_common_files(files: &mut [PrefetchFile], learned_jobs: Jobs) {
    /// What opening a file and one request cost, in bytes.
    const OVERHEAD: u64 = 32 << 10;
    let cost = |planned: &PrefetchFile| planned.pages.bytes() + OVERHEAD;
    let linked =
        files.iter().filter(|planned| planned.jobs == ANY_JOB).map(cost).reduce(|a, b| a + b);
    // Without a snapshot, nothing tells which libraries each start loads.
    let mut budget = Some(linked.unwrap_or(u64::MAX));
    for planned in files.iter_mut().filter(|planned| planned.jobs != ANY_JOB) {
        budget = budget.and_then(|left| left.checked_sub(cost(planned)));
        if budget.is_some() || (planned.jobs == learned_jobs && learned_jobs.count_ones() > 1) {
            planned.jobs = ANY_JOB;
        }
    }
}

#[derive(Default)]
struct FileList {
    list: Vec<PrefetchFile>,
    /// For each file: its writable segments, if no pages were learned for this version of it.
    data: Vec<PageSet>,
    /// By device and inode.
    indices: HashMap<(u64, u64), usize>,
    visibility: VisibilityChecker,
}

impl FileList {
    /// Calls `fill` with the file's entry and its fingerprint, unless it is gone.
    fn add(
        &mut self,
        path: &Path,
        is_code: bool,
        fill: impl FnOnce(&mut PrefetchFile, u64),
    ) -> Option<()> {
        let file = Arc::new(crate::program::open(path).ok()?);
        let (status, fingerprint) = (file.metadata().ok()?, compute_fingerprint(&file).ok()?);
        let index = *self.indices.entry((status.dev(), status.ino())).or_insert(self.list.len());
        if index == self.list.len() {
            let block = block_pages(&file);
            let (pages, mut linking, mut data): (PageSet, PageSet, PageSet) = Default::default();
            if let Some(elf) = is_code.then(|| ElfFile::parse(file).ok()).flatten() {
                data.insert_extents(elf.data_extents(page_size()));
                linking.insert_extents(elf.linking_extents());
                linking.extend(&data);
            }
            let (size, is_public) = (status.len(), self.visibility.is_file_public(path));
            self.list.push(PrefetchFile {
                path: path.to_owned(),
                size,
                is_code,
                is_public,
                jobs: 0,
                block,
                pages,
                linking,
            });
            self.data.push(data);
        }
        fill(&mut self.list[index], fingerprint);
        Some(())
    }
}

/// squashfs unpacks a whole block for any range in it, and again for the next range.
fn block_pages(file: &std::fs::File) -> u32 {
    let is_squashfs =
        |it: &Statfs| it.filesystem_type().0 as u32 == linux_raw_sys::general::SQUASHFS_MAGIC;
    fstatfs(file)
        .ok()
        .filter(is_squashfs)
        .map_or(1, |it| (it.block_size() as u64).div_ceil(PAGE) as u32)
}
