//! Copying a file's owner, group, mode and ACL, without granting access that the original did not;
//! and following symbolic links to the file.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr, getxattr};
use rustix::io::Errno;

/// Linux's own limit.
pub const MAX_SYMLINK_COUNT: usize = 40;
const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
const XATTR_SIZE_MAX: usize = 1 << 16;
const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;
const GROUP_AND_OTHERS: u32 = 0o077;

/// Gives `output` the access rights of `input`, less the permission bits outside `mode_mask`.
/// Only root can keep every owner and group; for other callers the mode is reduced to match.
pub fn copy_access(input: &File, output: &File, mode_mask: u32) -> io::Result<()> {
    let expected = input.metadata()?;
    // What these calls achieved is read back below.
    let _ = fchown(output, Some(expected.uid()), Some(expected.gid()))
        .or_else(|_| fchown(output, None, Some(expected.gid())));
    let actual = output.metadata()?;

    let input_mode = expected.mode() & 0o7777;
    let mut mode = input_mode & (0o7000 | mode_mask);
    if actual.uid() != expected.uid() {
        mode &= !SET_UID;
    }
    if actual.gid() != expected.gid() {
        // Users move between the group and the others, so both get the bits that both had.
        let common_bits = mode >> 3 & mode & 0o7;
        mode = mode & !(SET_GID | GROUP_AND_OTHERS) | common_bits << 3 | common_bits;
    }
    // `output` may have inherited entries from its directory.
    remove_acl(output, ACCESS_ACL)?;
    if let Some(mut acl) = read_acl(input)? {
        // With an ACL the group bits are only its mask, and it may deny what the others' bits grant.
        let mut acl_bits = input_mode & GROUP_AND_OTHERS;
        if actual.gid() != expected.gid() {
            acl_bits = acl_bits & 0o070 | restrict_group_and_others(&mut acl);
        }
        mode &= !GROUP_AND_OTHERS;
        if acl_bits & !mode_mask == 0
            && fsetxattr(output, ACCESS_ACL, &acl, XattrFlags::empty()).is_ok()
        {
            mode |= acl_bits;
        }
    }
    output.set_permissions(Permissions::from_mode(mode))
}

/// Reduces the entries of `acl` for the owning group and for others to the permission bits that all
/// groups and the others had, and returns those bits. Named users and groups keep theirs.
fn restrict_group_and_others(acl: &mut [u8]) -> u32 {
    // From linux/posix_acl.h. After a version, each entry has a tag, bits and an id, little-endian.
    const OWNING_GROUP: u8 = 0x04;
    const OTHERS: u8 = 0x20;
    let entries = acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0;
    let group_entries = entries.iter().filter(|entry| entry[0] >= OWNING_GROUP);
    let common_bits = group_entries.fold(0o7, |bits, entry| bits & entry[2]);
    for entry in entries.iter_mut().filter(|entry| matches!(entry[0], OWNING_GROUP | OTHERS)) {
        entry[2] = common_bits;
    }
    common_bits.into()
}

/// Returns whether every user may search `directory`. An ACL may deny what the mode grants.
pub fn is_searchable_by_all(directory: &Path) -> bool {
    directory.metadata().is_ok_and(|metadata| metadata.mode() & 0o111 == 0o111)
        && getxattr(directory, ACCESS_ACL, &mut [0u8; 0][..]).is_err()
}

/// Yields `path`, then the target of each symbolic link in turn, for at most [`MAX_SYMLINK_COUNT`]
/// links. `redirect_target` gets the result of `readlink`, and may return a path to use instead.
pub fn follow_symlinks(
    path: &Path,
    redirect_target: impl Fn(&Path) -> Option<PathBuf>,
) -> impl Iterator<Item = PathBuf> {
    let paths = std::iter::successors(Some(path.to_owned()), move |link| {
        let target = link.read_link().ok()?;
        redirect_target(&target).or_else(|| Some(link.parent()?.join(target)))
    });
    paths.take(MAX_SYMLINK_COUNT + 1)
}

fn read_acl(file: &File) -> io::Result<Option<Vec<u8>>> {
    let mut acl = vec![0; XATTR_SIZE_MAX];
    match fgetxattr(file, ACCESS_ACL, &mut acl[..]) {
        Ok(size) => Ok(Some(acl[..size].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Keeps the files that are created in `directory` from inheriting ACL entries.
pub fn remove_default_acl(directory: &File) -> io::Result<()> {
    remove_acl(directory, DEFAULT_ACL)
}

fn remove_acl(file: &File, name: &str) -> io::Result<()> {
    match fremovexattr(file, name) {
        Ok(()) | Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
