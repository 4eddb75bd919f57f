//! Mutual exclusion for a cache that several machines share. There a byte lock may fail, or succeed
//! on each machine at once, as with NFS's `nolock` and Lustre's `localflock`. Exclusive creation of
//! a file is atomic on all of them.
//!
//! A claim outlives a killed holder, so it expires. Two processes can then both take it, which costs
//! a duplicate build and no more.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::directory::CacheDirectory;

pub(crate) const FILE_PREFIX: &str = "forelink.claim-";
/// No build takes this long, so a claim or a temporary file of this age has lost its process.
pub(crate) const BUILD_EXPIRY: Duration = Duration::from_secs(120);

/// Released when dropped.
pub(crate) struct Claim(PathBuf);

/// Names the boot and the PID namespace, within which a process id has a meaning.
fn get_process_scope() -> Option<String> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {} ", boot_id.trim(), fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

fn describe_holder() -> String {
    format!("{}{}", get_process_scope().unwrap_or_default(), std::process::id())
}

impl Claim {
    /// Returns `None` while another process has the claim `name`, unless that is older than `expiry`.
    pub(crate) fn try_create(
        cache: &CacheDirectory,
        name: &str,
        expiry: Duration,
    ) -> io::Result<Option<Claim>> {
        let path = cache.path().join(format!("{FILE_PREFIX}{name}"));
        let create_file = || File::options().write(true).create_new(true).mode(0o600).open(&path);
        let created = create_file().or_else(|error| {
            let is_taken = error.kind() == ErrorKind::AlreadyExists;
            if is_taken && remove_if_stale(cache, &path, expiry) {
                create_file()
            } else {
                Err(error)
            }
        });
        match created.and_then(|mut file| file.write_all(describe_holder().as_bytes())) {
            Ok(()) => Ok(Some(Claim(path))),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            Err(error) => {
                // On a full disk only the write fails.
                let _ = fs::remove_file(path);
                Err(error)
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // After its expiry the file can be another process's.
        if fs::read_to_string(&self.0).is_ok_and(|holder| holder == describe_holder()) {
            let _ = fs::remove_file(&self.0);
        }
    }
}

/// Removes the claim at `path` if it has expired, or if its holder ran on this machine and has ended.
pub(crate) fn remove_if_stale(cache: &CacheDirectory, path: &Path, expiry: Duration) -> bool {
    let Ok(status) = path.symlink_metadata() else { return false };
    let has_holder_ended = || {
        let holder = status.is_file().then(|| fs::read_to_string(path))?.ok()?;
        let process_id = holder.strip_prefix(&get_process_scope()?)?.parse().ok()?;
        Some(kill(Pid::from_raw(process_id), None) == Err(Errno::ESRCH))
    };
    (has_holder_ended() == Some(true) || has_expired(cache, &status, expiry))
        && fs::remove_file(path).is_ok()
}

/// The server sets a file's times, and this machine's clock can differ from the server's.
pub(crate) fn has_expired(cache: &CacheDirectory, status: &Metadata, expiry: Duration) -> bool {
    let is_expired_at = |now: SystemTime| {
        let age = status
            .modified()
            .map(|time| now.duration_since(time).unwrap_or_else(|it| it.duration()));
        age.is_ok_and(|age| age >= expiry)
    };
    let get_server_time = || tempfile::tempfile_in(cache.path())?.metadata()?.modified();
    is_expired_at(SystemTime::now()) && get_server_time().is_ok_and(is_expired_at)
}
