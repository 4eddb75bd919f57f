//! Mounts `/proc` in the working directory, and creates the mount point where an image has none.
//!
//! Removing a mount point detaches its mounts in every namespace. So the commands that use a
//! temporary one share a lock, and the last of them removes it. The lock file exists from before
//! the directory is created until after it is removed, and so marks it as temporary.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::fchdir;

const MOUNT_POINT: &str = "proc";
const LOCK_FILE: &str = ".forelink-proc.lock";

pub struct TemporaryProc {
    root: File,
    lock: File,
}

pub fn mount_proc() -> Result<Option<TemporaryProc>> {
    ensure!(!Path::new(MOUNT_POINT).is_symlink(), "its /proc is a link");
    if !Path::new(MOUNT_POINT).exists() && statvfs(".")?.flags().contains(FsFlags::ST_RDONLY) {
        enter_mirror().context("it is read-only, and has no /proc directory")?;
    }
    let temporary = (!has_permanent_mount_point()).then(TemporaryProc::create).transpose();
    let temporary = temporary.context("it has no /proc directory, and none can be created")?;
    let none = None::<&str>;
    mount(Some("/proc"), MOUNT_POINT, none, MsFlags::MS_BIND | MsFlags::MS_REC, none)
        .context("cannot mount /proc in it")?;
    Ok(temporary)
}

/// Changes to a new read-only directory that has a mount point for `/proc`, and a bind mount or a
/// link for each entry of the working directory.
fn enter_mirror() -> Result<()> {
    /// Every system has this directory, and nothing here needs its content.
    const MIRROR: &str = "/proc/fs";
    let (mirror, none) = (Path::new(MIRROR), None::<&str>);
    mount(Some("tmpfs"), mirror, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    fs::create_dir(mirror.join(MOUNT_POINT))?;
    for entry in fs::read_dir(".")? {
        let name = PathBuf::from(entry?.file_name());
        let target = mirror.join(&name);
        if name.is_symlink() {
            symlink(name.read_link()?, target)?;
            continue;
        }
        if name.is_dir() { fs::create_dir(&target) } else { fs::write(&target, "") }?;
        mount(Some(&name), &target, none, MsFlags::MS_BIND | MsFlags::MS_REC, none)?;
    }
    mount(none, mirror, none, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, none)?;
    Ok(std::env::set_current_dir(mirror)?)
}

/// The order matters: a temporary directory that has lost its lock file has been removed already.
fn has_permanent_mount_point() -> bool {
    File::open(MOUNT_POINT).is_ok_and(|directory| {
        !Path::new(LOCK_FILE).exists() && directory.metadata().is_ok_and(|it| it.nlink() != 0)
    })
}

impl TemporaryProc {
    fn create() -> std::io::Result<TemporaryProc> {
        let root = File::open(".")?;
        let lock = forelink_install::lock_file(LOCK_FILE.as_ref(), File::lock_shared)?;
        let temporary = TemporaryProc { root, lock };
        match fs::create_dir(MOUNT_POINT) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(temporary),
        }
    }
}

impl Drop for TemporaryProc {
    fn drop(&mut self) {
        // A conversion that fails releases the shared lock, so the last command always succeeds.
        if self.lock.try_lock().is_ok() && fchdir(&self.root).is_ok() {
            let _ = umount2(MOUNT_POINT, MntFlags::MNT_DETACH);
            let _ = fs::remove_dir(MOUNT_POINT);
            let _ = fs::remove_file(LOCK_FILE);
        }
    }
}
