//! Lock files that only their owner can open. Anyone could lock a directory, and hold up every command.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::OFlag;

/// Creates the file if need be. Whoever holds it exclusively may remove it.
pub fn lock_file(path: &Path, take: fn(&File) -> io::Result<()>) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
    loop {
        let lock = options.open(path)?;
        take(&lock)?;
        // The last holder may have removed it.
        if lock.metadata()?.nlink() != 0 {
            return Ok(lock);
        }
    }
}
