//! The one rule for who may read a cache file.
//!
//! A cache file holds names and data of the files that it was derived from. It is public only if
//! all users can list their way to each of those names, and read each of those files.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use forelink_model::StartKey;

const READ_BITS: u32 = libc::S_IRGRP | libc::S_IROTH;
const LIST_BITS: u32 = READ_BITS | libc::S_IXGRP | libc::S_IXOTH;

/// Evaluates the rule, and memoizes the result for each directory.
#[derive(Default)]
pub struct VisibilityChecker {
    public_directories: Mutex<HashMap<PathBuf, bool>>,
}

impl VisibilityChecker {
    /// Returns whether all users can find and read the file at `path`.
    pub fn is_file_public(&self, path: &Path) -> bool {
        let is_real_name_public = || path.canonicalize().is_ok_and(|it| self.is_name_public(&it));
        grants_all_users(path, READ_BITS)
            && self.is_name_public(path)
            && (!path.is_symlink() || is_real_name_public())
    }

    /// Returns whether all users can list each existing directory on the way to `path`.
    pub fn is_name_public(&self, path: &Path) -> bool {
        let is_parent_public = |path: &Path| path.parent().is_none_or(|it| self.is_listable(it));
        match path.is_absolute() {
            true => is_parent_public(path),
            false => std::path::absolute(path).is_ok_and(|path| is_parent_public(&path)),
        }
    }

    /// Applies [`Self::is_name_public`] to each absolute path in the values of `variables`.
    pub fn are_variables_public(&self, variables: &[OsString]) -> bool {
        let words = variables.iter().flat_map(|it| it.as_bytes().split(|it| b"=:; ".contains(it)));
        let mut paths = words.map(|word| Path::new(OsStr::from_bytes(word)));
        paths.all(|path| path.is_relative() || self.is_name_public(path))
    }

    pub fn is_key_public(&self, key: &StartKey) -> bool {
        self.is_name_public(&key.program)
            && key.get_directory().is_none_or(|directory| self.is_name_public(directory))
            && self.are_variables_public(&key.variables)
    }

    fn is_listable(&self, directory: &Path) -> bool {
        if let Some(&known) = self.public_directories.lock().expect("no panic").get(directory) {
            return known;
        }
        let is_listable = self.is_name_public(directory)
            && match directory.symlink_metadata() {
                Ok(status) if status.is_symlink() => {
                    !directory.canonicalize().is_ok_and(|target| !self.is_listable(&target))
                }
                Ok(status) => !status.is_dir() || grants_all_users(directory, LIST_BITS),
                Err(error) => error.kind() != ErrorKind::PermissionDenied,
            };
        self.public_directories.lock().expect("no panic").insert(directory.to_owned(), is_listable);
        is_listable
    }
}

/// Returns whether all users can find and read each of the open `files` by its real path.
pub fn are_public<'a>(files: impl IntoIterator<Item = &'a File>) -> bool {
    let checker = VisibilityChecker::default();
    files.into_iter().all(|file| {
        let real_path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        real_path.is_ok_and(|path| checker.is_file_public(&path))
    })
}

/// The group bits or an access control list can deny a user what the bits for others grant.
fn grants_all_users(path: &Path, mode_bits: u32) -> bool {
    path.metadata().is_ok_and(|status| status.mode() & mode_bits == mode_bits)
        && !has_attribute(path, c"system.posix_acl_access")
}

fn has_attribute(path: &Path, name: &CStr) -> bool {
    // SAFETY: both are C strings, and with size zero nothing is written.
    let get_size = |path: &CStr| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), std::ptr::null_mut(), 0)
    };
    nix::NixPath::with_nix_path(path, get_size).is_ok_and(|size| size > 0)
}
