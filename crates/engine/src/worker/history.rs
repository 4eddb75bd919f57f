//! What the back-off knows about earlier builds.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use forelink_format::digest;
use forelink_store::{BuildHistory, Store};

use crate::failures::digest_status;
use crate::planner::SERIES_GAP;

/// Returns the history `name`, if a build now would continue its series.
pub fn read_series(store: &Store, name: u64) -> Option<BuildHistory> {
    store
        .activity()
        .read_history(name)
        .filter(|it| it.time.elapsed().is_ok_and(|it| it < SERIES_GAP))
}

pub fn digest_paths(paths: &[OsString]) -> u64 {
    let digests = paths.iter().map(|path| digest_status(Path::new(path).metadata().as_ref()));
    digests.fold(0, |sum, it| digest(&it.to_ne_bytes(), sum))
}

pub fn create_history(build_count: u32, paths: Vec<OsString>) -> BuildHistory {
    let (time, paths_digest) = (SystemTime::now(), digest_paths(&paths));
    BuildHistory { time, build_count, paths, paths_digest, skipped_starts: Vec::new() }
}

/// Adds a build that depended on the files among `paths` to the series `name`. A relative path
/// starts at `directory`.
pub fn record_build(store: &Store, name: u64, directory: &Path, paths: &[PathBuf]) -> Result<()> {
    let build_count = read_series(store, name).map_or(0, |it| it.build_count).saturating_add(1);
    let paths = paths.iter().map(|path| directory.join(path)).filter(|path| path.is_file());
    store
        .activity()
        .write_history(name, &create_history(build_count, paths.map(Into::into).collect()))
}

/// Returns the time since the latest change to one of `paths`.
pub fn get_stable_time<'a>(paths: impl Iterator<Item = &'a Path>) -> Duration {
    /// A later ctime comes from a wrong clock, and tells nothing.
    const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let statuses = paths.filter_map(|path| path.metadata().ok());
    let times = statuses.map(|it| Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32));
    now.saturating_sub(times.filter(|&it| it < now + MAX_CLOCK_SKEW).max().unwrap_or_default())
}
