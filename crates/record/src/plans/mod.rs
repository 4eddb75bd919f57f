//! Builds page plans from workload profiles, and finds stored ones.

mod layout;
mod linking;
mod prefetch_files;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use forelink_check::Entry;
use forelink_check::prefetch::{MAX_PLAN_SIZE, Queue, SCRATCH_SIZE};
use forelink_check::start::variables_digest;
use forelink_format::Reason;
use forelink_format::plan::{self, ANY_JOB, PAGE, Plan};
use forelink_format::snapshot::Snapshot;
use forelink_model::{EntryFile, StartKey};
use serde::Serialize;
use zerocopy::IntoBytes;

use crate::entry::open_program;
use crate::inspect::open_directory;
use crate::simulated_start::{KERNEL, SimulatedStart};
pub use linking::remove_linking_pages;
pub use prefetch_files::{PlanSource, compute_fingerprint};

const MAX_SMALL_PLAN_BYTES: u64 = 2 << 20;

pub struct PagePlans {
    pub files: Vec<EntryFile>,
    /// Whether the program's directory needs [`plan::LEARNED_MARK`].
    pub needs_mark: bool,
}

/// What a cold start reads ahead, its snapshot included.
#[derive(Clone, Copy, Default, Serialize)]
pub struct PlanSize {
    pub files: usize,
    pub bytes: u64,
    pub requests: usize,
}

/// The plan that a start would find.
pub struct StoredPlan {
    pub size: PlanSize,
    /// The files in it.
    pub paths: Vec<PathBuf>,
    file: Vec<u64>,
    snapshot: Option<Entry>,
}

impl StoredPlan {
    /// Reads it ahead now, whether or not that is needed.
    pub fn prefetch(&mut self) {
        let plan = Plan::parse(self.file.as_bytes()).expect("it was parsed before");
        let queue = Queue::new(plan, self.snapshot.is_some(), ANY_JOB, KERNEL);
        queue.submit(self.snapshot.as_ref(), &mut [0; SCRATCH_SIZE]);
    }
}

/// Returns the paths of the start's public and private plan, relative to the cache.
pub fn get_plan_paths(key: &StartKey) -> Result<[PathBuf; 2]> {
    let program = open_program(key)?;
    let digest = variables_digest(key.variables.iter().map(|variable| variable.as_bytes()));
    Ok([false, true]
        .map(|is_private| program.entry(plan::variant(digest, is_private), plan::SUFFIX)))
}

/// Builds one plan for all `sources`, each of which comes with whether its start is public. The
/// public plan lists only public files of public starts. A private one is added if there are others.
pub fn build_page_plans(
    cache: &Path,
    [public_path, private_path]: [PathBuf; 2],
    sources: &[(PlanSource, bool)],
) -> PagePlans {
    let all_sources: Vec<_> = sources.iter().map(|it| &it.0).collect();
    let public_sources: Vec<_> = sources.iter().filter(|it| it.1).map(|it| &it.0).collect();
    let all_files = prefetch_files::list_files(&all_sources, cache);
    let subset = (public_sources.len() != sources.len())
        .then(|| prefetch_files::list_files(&public_sources, cache));
    let build_plan = |path, files: &[prefetch_files::PrefetchFile], is_public: bool| {
        let listed: Vec<_> = files.iter().filter(|file| !is_public || file.is_public).collect();
        let draft = layout::build_tables(&listed);
        EntryFile { path, bytes: draft.to_bytes(), is_public }
    };
    let mut plans = Vec::new();
    if !public_sources.is_empty() {
        plans.push(build_plan(public_path, subset.as_ref().unwrap_or(&all_files), true));
    }
    if subset.is_some() || all_files.iter().any(|file| !file.is_public) {
        plans.push(build_plan(private_path, &all_files, false));
    }
    // In a compressed image, the snapshot can be in a block that is in memory for another file.
    let has_unsealed_snapshot =
        |source: &&PlanSource| Snapshot::peek(&source.snapshot).is_ok_and(|it| it.1.is_sealed == 0);
    let has_snapshots = all_sources.iter().all(has_unsealed_snapshot);
    PagePlans { files: plans, needs_mark: !(has_snapshots && is_small_plan(&all_files, cache)) }
}

/// Whether the snapshot's own read is a good enough test for a cold start. It fails where only other
/// files are cold, which costs little if they are small and as fast to read as the cache.
fn is_small_plan(files: &[prefetch_files::PrefetchFile], cache: &Path) -> bool {
    let get_device = |path: &Path| path.metadata().ok().map(|it| it.dev());
    let mut files = files.iter().filter(|file| !file.is_glibc());
    files.clone().map(|file| file.size).sum::<u64>() <= MAX_SMALL_PLAN_BYTES
        && files.all(|file| get_device(&file.path) == get_device(cache))
}

/// Looks for the plan as the runtime does. A plan that it could not use is an error.
pub fn find_page_plan(cache: &Path, key: &StartKey) -> Result<Option<StoredPlan>> {
    let program = open_program(key)?;
    let start = SimulatedStart::new(&program, &key.variables, 0)?;
    let start = start.get_start();
    let Ok(directory) = open_directory(cache, program.key) else { return Ok(None) };
    let describe_unusable = |reason: Reason| {
        anyhow!("its page plan is not used: {}; run `forelink refresh`", reason.text())
    };
    let file = match directory.open_plan(&KERNEL, start.variables.clone()) {
        Err(Reason::NotPrepared) => return Ok(None),
        found => found.and_then(|entry| read_plan(&entry)).map_err(describe_unusable)?,
    };
    let (plan, snapshot) = (
        Plan::parse(file.as_bytes()).map_err(describe_unusable)?,
        directory.open_snapshot(&KERNEL, &start).ok(),
    );
    let batches = plan.batches_for(snapshot.is_some()).iter();
    let ranges =
        batches.flat_map(|batch| batch.pages.of(plan.pages)).map(|it| u64::from(it.count) * PAGE);
    let ranges = ranges.chain(snapshot.as_ref().map(|entry| entry.size));
    let size =
        PlanSize { files: plan.files.len(), bytes: ranges.clone().sum(), requests: ranges.count() };
    let paths = plan
        .files
        .iter()
        .map(|it| Path::new(OsStr::from_bytes(it.path.string(plan.text).to_bytes())).into());
    Ok(Some(StoredPlan { size, paths: paths.collect(), file, snapshot }))
}

/// Reads a whole plan, aligned for its parser.
fn read_plan(entry: &Entry) -> Result<Vec<u64>, Reason> {
    let mut words = vec![0u64; entry.size.min(MAX_PLAN_SIZE) as usize / 8];
    entry.file.read(words.as_mut_bytes()).or(Err(Reason::Damaged))?;
    Ok(words)
}
