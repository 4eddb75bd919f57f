//! The caches that a start reads: the user's, then a site's, then the system's. Only the first is
//! ever written.
//!
//! Naming a directory in `FORELINK_SITE_CACHE` is the user's choice to trust its owner. In any other
//! cache only root and the user are trusted.

use core::ffi::CStr;

use forelink_format::name::{CACHE_VARIABLE, Name, SITE_CACHE_VARIABLE, SYSTEM_CACHE};
use forelink_format::{Miss, Reason};
use linux_raw_sys::general::{S_ISVTX, S_IWGRP, S_IWOTH};

use crate::lookup::{PATH_LIMIT, ProgramDirectory};
use crate::system::{Status, Syscalls};

#[derive(Clone, Copy)]
pub struct SearchPath<'a> {
    /// The cache that this user's commands write. Empty if the start does not read it.
    pub own: &'a [u8],
    /// Separated by colons.
    sites: &'a [u8],
    /// Empty if `FORELINK_CACHE` replaces it.
    system: &'a [u8],
}

impl<'a> SearchPath<'a> {
    pub fn new(own: &'a [u8], get_variable: impl Fn(&'static str) -> Option<&'a [u8]>) -> Self {
        let is_replaced = get_variable(CACHE_VARIABLE).is_some_and(|value| !value.is_empty());
        SearchPath {
            own,
            sites: get_variable(SITE_CACHE_VARIABLE).unwrap_or_default(),
            system: if is_replaced { b"" } else { SYSTEM_CACHE.as_bytes() },
        }
    }

    /// A relative path would let the working directory choose a cache, so it is ignored.
    pub fn list_sites(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        let paths = self.sites.split(|&byte| byte == b':').map(<[u8]>::trim_ascii);
        paths.filter(|path| path.starts_with(b"/"))
    }

    pub fn list_caches(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        let others = self.list_sites().chain([self.system]).filter(move |&it| it != self.own);
        core::iter::once(self.own).chain(others).filter(|it| !it.is_empty())
    }

    /// Returns the user, besides root, whose files are trusted in `cache`.
    pub fn get_trusted_user(self, system: &impl Syscalls, cache: &[u8], user: u32) -> u32 {
        let is_site = self.list_sites().any(|path| path == cache);
        is_site.then(|| find_administrator(system, cache, user)).flatten().unwrap_or(user)
    }

    /// Opens the directory `key` in each cache. A cache without it costs one failed `access`.
    pub fn open_directories(
        self,
        system: &impl Syscalls,
        key: u64,
        user: u32,
    ) -> impl Iterator<Item = Result<ProgramDirectory<'a>, Miss<'a>>> {
        let open = move |cache| {
            let get_trusted_user = || self.get_trusted_user(system, cache, user);
            ProgramDirectory::open_with(system, cache, key, get_trusted_user).or_else(|miss| {
                let owner =
                    (miss.reason == Reason::Untrusted).then(|| find_system_owner(system, cache));
                ProgramDirectory::open(system, cache, key, owner.flatten().ok_or(miss)?)
            })
        };
        let is_absent = |miss: &Miss| miss.reason == Reason::NotPrepared;
        self.list_caches().map(open).filter(move |it| !it.as_ref().is_err_and(is_absent))
    }
}

/// Returns the owner of `/`, if `cache` is the system's and only that owner can write the path to
/// it. In a user namespace that does not map root, this is how root's files appear.
#[cold]
pub fn find_system_owner(system: &impl Syscalls, cache: &[u8]) -> Option<u32> {
    (cache == SYSTEM_CACHE.as_bytes()).then_some(())?;
    let owner = system.stat_path(c"/").ok().map(|it| it.owner).filter(|&owner| owner != 0)?;
    let is_protected = |path: &CStr| {
        let status = system.stat_path(path);
        status.is_ok_and(|it| it.owner == owner && it.mode & (S_IWGRP | S_IWOTH) == 0)
    };
    // The last is the cache's real parent, if a link leads to the cache.
    let paths = [c"/var", c"/var/cache", c"/var/cache/forelink", c"/var/cache/forelink/.."];
    paths.into_iter().all(is_protected).then_some(owner)
}

/// Returns the owner of the site cache `cache`, unless another user could have put that directory
/// at its path. Both the directories in the path and the real ancestors count.
#[inline(never)]
fn find_administrator(system: &impl Syscalls, cache: &[u8], user: u32) -> Option<u32> {
    let stat = |path: &Name<PATH_LIMIT>| system.stat_path(path.as_c_str()).ok();
    let is_protected = |parent: &Status, child: &Status| {
        parent.mode & (S_IWGRP | S_IWOTH) == 0
            || (parent.mode & S_ISVTX != 0 && [0, user].contains(&child.owner))
    };
    let (mut path, mut status) = (Name::default(), system.stat_path(c"/").ok()?);
    for component in cache.split(|&byte| byte == b'/').filter(|it| !it.is_empty()) {
        let parent = core::mem::replace(&mut status, stat(path.push(b"/").push(component))?);
        is_protected(&parent, &status).then_some(())?;
    }
    let administrator = Some(status.owner).filter(|&owner| owner != 0)?;
    loop {
        let parent = stat(path.push(b"/.."))?;
        if parent.is_same_file(&status) {
            return Some(administrator);
        }
        is_protected(&parent, &core::mem::replace(&mut status, parent)).then_some(())?;
    }
}
