//! A private `/dev` for a workload that runs in a root, whose own is usually empty. Without one,
//! `>/dev/null` would create a file in the image.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use nix::mount::{MsFlags, mount};

const DEVICE_NAMES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// Mounts it on `dev` in the working directory, if that is a directory.
pub fn mount_devices() -> Result<()> {
    let (directory, none) = (Path::new("dev"), None::<&str>);
    if !directory.symlink_metadata().is_ok_and(|status| status.is_dir()) {
        return Ok(());
    }
    mount(Some("tmpfs"), directory, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    for name in DEVICE_NAMES {
        let (source, target) = (Path::new("/dev").join(name), directory.join(name));
        if source.exists() {
            File::create(&target)?;
            mount(Some(&source), &target, none, MsFlags::MS_BIND, none)?;
        }
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), directory.join(name))?;
    }
    Ok(fs::create_dir(directory.join("shm"))?)
}
