//! File operations that leave either the old state or the new one after a crash.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Only the holder of the installation lock writes, so one name suffices, and the next run removes
/// what an interrupted one left. AppArmor does not include a file whose name starts with a dot.
pub const TEMPORARY_NAME: &str = ".forelink-new";

/// Whether `path` names anything, a dangling symbolic link included.
pub fn entry_exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    if entry_exists(path) { fs::remove_file(path) } else { Ok(()) }
}

pub fn get_parent(path: &Path) -> &Path {
    path.parent().expect("it is an absolute path other than /")
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(get_parent(path))?.sync_all()
}

/// Creates `directory` and its absent ancestors with mode 0755, whatever the umask is.
pub fn create_public_directory(directory: &Path) -> Result<()> {
    if !entry_exists(get_parent(directory)) {
        create_public_directory(get_parent(directory))?;
    }
    fs::create_dir_all(directory)
        .and_then(|()| fs::set_permissions(directory, Permissions::from_mode(0o755)))
        .and_then(|()| sync_parent(directory))
        .with_context(|| format!("cannot create {}", directory.display()))
}

pub fn create_file(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    remove_if_present(path)?;
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()
}

/// Replaces `path` in one `rename` with what `create` makes at the temporary path that it is given.
pub fn replace_entry(path: &Path, create: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let temporary_path = path.with_file_name(TEMPORARY_NAME);
    let replace = || {
        remove_if_present(&temporary_path)?;
        let result = create(&temporary_path).and_then(|()| Ok(fs::rename(&temporary_path, path)?));
        // `rename` also leaves it when both names are links to one inode.
        remove_if_present(&temporary_path)?;
        result.and_then(|()| Ok(sync_parent(path)?))
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_entry(path, |temporary_path| Ok(create_file(temporary_path, bytes, 0o644)?))
}
