//! Makes some files cold, and counts what a command then reads from storage.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::Result;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::stat::{major, minor};
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Traffic {
    pub bytes: u64,
    /// Of the whole device, whoever made them. Unknown on overlayfs, btrfs and over a network.
    pub requests: Option<u64>,
}

pub struct ColdFiles {
    files: Vec<File>,
    /// The statistics of the devices that hold them.
    devices: BTreeSet<PathBuf>,
}

impl ColdFiles {
    /// Passes over the files that are gone.
    pub fn open(paths: BTreeSet<PathBuf>) -> Result<ColdFiles> {
        let open = |path| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok();
        let files: Vec<File> = paths.into_iter().filter_map(open).collect();
        let mut devices = BTreeSet::new();
        for file in &files {
            // Only clean pages can be evicted. A read-only file system refuses this, and has no others.
            let _ = file.sync_data();
            let device = file.metadata()?.dev();
            devices
                .insert(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)).into());
        }
        Ok(ColdFiles { files, devices })
    }

    /// Evicts the files, then calls `run`, which must wait for its children. Pages that a running
    /// process has mapped stay, and so do inodes and directories.
    pub fn measure<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<(T, Traffic)> {
        for file in &self.files {
            posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
        let (before, result, after) = (self.so_far()?, run()?, self.so_far()?);
        let requests = after.requests.zip(before.requests).map(|(after, before)| after - before);
        Ok((result, Traffic { bytes: after.bytes - before.bytes, requests }))
    }

    fn so_far(&self) -> Result<Traffic> {
        const BLOCK: u64 = 512;
        let reads = |statistics: &PathBuf| -> Option<u64> {
            fs::read_to_string(statistics).ok()?.split_whitespace().next()?.parse().ok()
        };
        Ok(Traffic {
            bytes: getrusage(UsageWho::RUSAGE_CHILDREN)?.block_reads() as u64 * BLOCK,
            requests: self.devices.iter().filter_map(reads).reduce(|sum, more| sum + more),
        })
    }
}

impl Traffic {
    /// The run that read the median number of bytes.
    pub fn median(runs: impl Iterator<Item = Traffic>) -> Option<Traffic> {
        let mut runs: Vec<_> = runs.collect();
        runs.sort_by_key(|run| run.bytes);
        runs.get(runs.len() / 2).copied()
    }
}
