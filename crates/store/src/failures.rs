//! Failed builds, with the inputs that they depended on, so that `run` does not repeat them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use forelink_model::text;
use serde::{Deserialize, Serialize};

use crate::directory::{CacheDirectory, Versioned, get_file_mode, parse_hex};
use crate::manifests::DIRECTORY;

const FORMAT: u32 = 1;
const SUFFIX: &str = ".failure";
/// A record expires, because a failure can have a cause that none of its conditions describes.
const LIFETIME: Duration = Duration::from_secs(15 * 60);

pub struct FailureStore<'a>(pub(crate) &'a CacheDirectory);

#[derive(Serialize, Deserialize)]
pub struct FailureRecord {
    /// The build would fail again while all of these are true.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// The digest of the result of `stat` for `path`.
    PathStatus {
        #[serde(with = "text::path")]
        path: PathBuf,
        digest: u64,
    },
    OpenForWriting {
        #[serde(with = "text::path")]
        path: PathBuf,
    },
    /// The cache's file system has at most this many free blocks and inodes.
    FreeSpaceAtMost { block_count: u64, inode_count: u64 },
}

fn get_path(name: u64) -> PathBuf {
    format!("{DIRECTORY}/{name:016x}{SUFFIX}").into()
}

/// A time in the future counts as expired, so a wrong clock cannot prolong a record.
fn is_expired(status: &std::fs::Metadata) -> bool {
    const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);
    let now = SystemTime::now();
    !status.modified().is_ok_and(|time| (now - LIFETIME..now + MAX_CLOCK_SKEW).contains(&time))
}

impl FailureStore<'_> {
    /// Returns `None` if the record is missing, expired or damaged.
    pub fn read(&self, name: u64) -> Option<FailureRecord> {
        let (record, status) = self.0.read_json(&get_path(name), FORMAT).ok()??;
        (!is_expired(&status)).then_some(record)
    }

    /// Uses only `open` and `write`, because the failure can be a seccomp filter that forbids a
    /// call of an atomic replacement. The record lists paths that any start tried, so it is private.
    pub fn write(&self, name: u64, record: &FailureRecord) -> Result<()> {
        self.0.create_subdirectory(Path::new(DIRECTORY))?;
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(get_file_mode(false));
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let bytes = serde_json::to_vec(&Versioned { format: FORMAT, value: record })?;
        Ok(options.open(self.0.path().join(get_path(name)))?.write_all(&bytes)?)
    }

    pub fn remove_expired(&self) -> Result<()> {
        self.remove_matching(|path| path.symlink_metadata().is_ok_and(|it| is_expired(&it)))
    }

    pub fn remove_all(&self) -> Result<()> {
        self.remove_matching(|_| true)
    }

    fn remove_matching(&self, matches: impl Fn(&Path) -> bool) -> Result<()> {
        let file_names = self.0.list(Path::new(DIRECTORY))?;
        let names = file_names.iter().filter_map(|it| parse_hex(it.0.strip_suffix(SUFFIX)?));
        let mut paths = names.map(get_path).filter(|path| matches(&self.0.path().join(path)));
        paths.try_for_each(|path| self.0.remove(&path))
    }
}
