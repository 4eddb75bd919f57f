//! Decides whether a file's times can prove its content.
//!
//! They can if the kernel sets a new ctime for each change, and if a start sees the same file
//! system. tmpfs sets none for a write through a shared mapping, a FUSE or network server reports
//! any times it likes, and two images can hold different files with equal inode numbers and times.
//!
//! A start recognizes the file system by its device number, or by the cache's marker: an empty
//! file on the same device, whose inode and exact ctime no other file system has.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use forelink_format::{Identity, ValidationMethod};
use nix::sys::statfs::*;
use nix::sys::statvfs::FsFlags;

pub fn identity(status: &Metadata) -> Identity {
    Identity {
        inode: status.ino(),
        size: status.len(),
        modified: [status.mtime(), status.mtime_nsec()],
        changed: [status.ctime(), status.ctime_nsec()],
    }
}

const BLOCK_BACKED: [FsType; 4] =
    [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC];

#[derive(Clone, Copy)]
pub struct Marker<'a> {
    pub path: &'a Path,
    pub identity: Identity,
    device: u64,
}

impl<'a> Marker<'a> {
    /// `None` if the file at `path` cannot identify its file system.
    pub fn open(path: &'a Path) -> Option<Marker<'a>> {
        let status = path.metadata().ok()?;
        let marker = Marker { path, identity: identity(&status), device: status.dev() };
        Some(marker).filter(|marker| !marker.identity.has_whole_second_times())
    }
}

/// `status` is that of `file`.
pub fn get_validation_method(
    file: &File,
    status: &Metadata,
    marker: Option<&Marker>,
) -> ValidationMethod {
    /// Each image that is attached gets the number of the one before.
    const LOOP_AND_NBD_MAJORS: [u32; 2] = [7, 43];
    let Ok(file_system) = fstatfs(file) else { return ValidationMethod::Content };
    let (kind, identity) = (file_system.filesystem_type(), identity(status));
    // What is mounted read-only is often an image, and the next one can have the same device number.
    let is_read_only = file_system.flags().contains(FsFlags::ST_RDONLY);
    if BLOCK_BACKED.contains(&kind) {
        let is_reusable_device =
            is_read_only || LOOP_AND_NBD_MAJORS.contains(&libc::major(status.dev()));
        if !identity.has_whole_second_times() && !is_reusable_device {
            return ValidationMethod::Times;
        }
        if marker.is_some_and(|marker| marker.device == status.dev()) {
            return ValidationMethod::TimesWithMarker;
        }
    }
    // overlayfs hides the type of its layers. The times rule out erofs, and `FIEMAP` rules out
    // tmpfs, FUSE, squashfs and NFS. A ctime that equals the mtime costs a digest, and no more.
    let is_writable_overlay = kind == OVERLAYFS_SUPER_MAGIC && !is_read_only;
    match is_writable_overlay && !identity.has_image_times() && has_block_map(file) {
        true => ValidationMethod::Times,
        false => ValidationMethod::Content,
    }
}

/// Whether `FS_IOC_FIEMAP` works on `file`. overlayfs passes it to the layer that holds the file.
fn has_block_map(file: &File) -> bool {
    // A `struct fiemap` for the first byte, with no array of extents.
    let mut request = [0u64, 1, 0, 0];
    let command = linux_raw_sys::ioctl::FS_IOC_FIEMAP;
    // SAFETY: with an extent count of zero, the kernel writes only within the structure.
    unsafe { libc::ioctl(file.as_raw_fd(), command as _, request.as_mut_ptr()) == 0 }
}

pub fn is_on_overlay(file: &File) -> bool {
    fstatfs(file).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
}

/// Network file systems refuse leases for reasons of their own.
pub fn supports_leases(file: &File) -> bool {
    fstatfs(file).map(|it| it.filesystem_type()).is_ok_and(|kind| {
        BLOCK_BACKED.contains(&kind) || [TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&kind)
    })
}
