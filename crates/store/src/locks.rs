//! Byte locks in one file that only its owner can open. Nothing waits for them without a timeout.
//!
//! They belong to the open file description, so threads exclude each other and a process that is
//! killed holds none. Where they fail or may not reach other machines, a claim replaces them.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use forelink_model::StartId;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::claims::{BUILD_EXPIRY, Claim};
use crate::directory::CacheDirectory;

const FILE_NAME: &str = "forelink.lock";
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Each attempt is a request to the server.
const CLAIM_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// An update of user data takes milliseconds. This is below the timeout of those who wait for one.
const USER_DATA_EXPIRY: Duration = Duration::from_secs(2);

pub struct Locks<'a>(pub(crate) &'a CacheDirectory);

/// Released when dropped.
pub struct Lock {
    claim: Option<Claim>,
    _byte_lock: Option<ByteLock>,
}

struct ByteLock(File);

pub enum LockAttempt {
    Acquired(Lock),
    /// Another holder did not release it within the timeout.
    Busy,
    /// The cache cannot be written, or its file system has no locks.
    Unavailable,
}

/// A `length` of zero extends to the end of the file.
fn set_lock(file: &File, kind: i32, offset: i64, length: i64) -> nix::Result<()> {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let range = libc::flock { l_type, l_whence, l_start: offset, l_len: length, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).map(drop)
}

impl Lock {
    /// Whether its last holder can have been another machine.
    pub fn is_shared(&self) -> bool {
        self.claim.is_some()
    }
}

impl Drop for ByteLock {
    fn drop(&mut self) {
        // A child that another thread has forked holds a copy of the descriptor until it executes.
        let _ = set_lock(&self.0, libc::F_UNLCK, 0, 0);
    }
}

impl Locks<'_> {
    /// This lock only prevents duplicate work, so its absence never gives a wrong result.
    pub fn lock_start(&self, id: StartId, timeout: Duration) -> LockAttempt {
        self.lock_or_claim(3 + (id.0 >> 2) as i64, timeout, BUILD_EXPIRY)
    }

    /// Guards a read, merge and replacement of user data.
    pub(crate) fn lock_user_data(&self, timeout: Duration) -> LockAttempt {
        self.lock_or_claim(0, timeout, USER_DATA_EXPIRY)
    }

    /// Held by the worker that serves the queue.
    pub fn lock_worker(&self, timeout: Duration) -> LockAttempt {
        self.lock_byte(1, timeout)
    }

    pub fn lock_statistics(&self, timeout: Duration) -> LockAttempt {
        self.lock_byte(2, timeout)
    }

    /// Removes the lock file unless a lock is held. It needs no free inode or block.
    pub fn remove_idle_file(&self) {
        let Ok(lock) = self.open_file(false).map(ByteLock) else { return };
        if set_lock(&lock.0, libc::F_WRLCK, 0, 0).is_ok() && is_linked(&lock.0) {
            let _ = self.0.remove(Path::new(FILE_NAME));
        }
    }

    fn lock_or_claim(&self, offset: i64, timeout: Duration, expiry: Duration) -> LockAttempt {
        let start_time = Instant::now();
        match (!self.0.is_remote()).then(|| self.lock_byte(offset, timeout)) {
            None | Some(LockAttempt::Unavailable) => {}
            Some(attempt) => return attempt,
        }
        let name = format!("{offset:016x}");
        loop {
            match Claim::try_create(self.0, &name, expiry) {
                Ok(None) if start_time.elapsed() >= timeout => return LockAttempt::Busy,
                Ok(None) => std::thread::sleep(CLAIM_POLL_INTERVAL),
                Ok(claim) => return LockAttempt::Acquired(Lock { claim, _byte_lock: None }),
                Err(_) => return LockAttempt::Unavailable,
            }
        }
    }

    fn lock_byte(&self, offset: i64, timeout: Duration) -> LockAttempt {
        let start_time = Instant::now();
        loop {
            let Ok(file) = self.open_file(true) else { return LockAttempt::Unavailable };
            match set_lock(&file, libc::F_WRLCK, offset, 1) {
                Ok(()) if is_linked(&file) => {
                    return LockAttempt::Acquired(Lock {
                        claim: None,
                        _byte_lock: Some(ByteLock(file)),
                    });
                }
                Ok(()) => {}
                Err(Errno::EAGAIN | Errno::EACCES) if start_time.elapsed() >= timeout => {
                    return LockAttempt::Busy;
                }
                Err(Errno::EAGAIN | Errno::EACCES) => std::thread::sleep(POLL_INTERVAL),
                Err(_) => return LockAttempt::Unavailable,
            }
        }
    }

    fn open_file(&self, creates: bool) -> io::Result<File> {
        let mut options = File::options();
        options.write(true).create(creates).mode(0o600);
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        options.open(self.0.path().join(FILE_NAME))
    }
}

/// A lock on a file that `remove_idle_file` has unlinked excludes nobody.
fn is_linked(file: &File) -> bool {
    !file.metadata().is_ok_and(|status| status.nlink() == 0)
}
