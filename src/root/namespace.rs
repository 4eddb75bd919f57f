//! The private mount namespace in which `--root` mounts `/proc`.

use std::fs;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

/// Moves this process, with its working directory, into a copy of its mount namespace.
pub fn enter_private_namespace() -> Result<()> {
    ensure!(
        is_working_directory_reachable()?,
        "it is in another mount namespace, as the root of a running container is; \
         run forelink inside that container, or name a directory that is mounted here"
    );
    if !geteuid().is_root() {
        let (user, group) = (geteuid(), getegid());
        unshare(CloneFlags::CLONE_NEWUSER).context("it needs root, or user namespaces")?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)
        .context("cannot make the mounts private; is / a mount point?")
}

/// Whether the working directory is below this process's root.
///
/// For any other, the system call gives a path that starts with "(unreachable)". glibc's wrapper
/// then compares inode numbers, which are equal in two namespaces on one file system.
fn is_working_directory_reachable() -> Result<bool> {
    let mut path = [0u8; libc::PATH_MAX as usize];
    // SAFETY: the kernel writes at most `path.len()` bytes to `path`.
    Errno::result(unsafe { libc::syscall(libc::SYS_getcwd, path.as_mut_ptr(), path.len()) })?;
    Ok(path[0] == b'/')
}
