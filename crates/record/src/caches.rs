//! The search path of caches that this process's environment gives a start.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use forelink_check::{SearchPath, find_system_owner};

use crate::simulated_start::KERNEL;

pub fn get_search_path(own_cache: &Path) -> SearchPath<'_> {
    static ENVIRONMENT: LazyLock<Vec<(OsString, OsString)>> =
        LazyLock::new(|| std::env::vars_os().collect());
    let get_variable = |name| Some(ENVIRONMENT.iter().find(|it| it.0 == name)?.1.as_bytes());
    SearchPath::new(own_cache.as_os_str().as_bytes(), get_variable)
}

/// Returns the user, besides root, whose files a start trusts in `cache`.
pub fn get_trusted_user(cache: &Path) -> u32 {
    let user = nix::unistd::geteuid().as_raw();
    let path = cache.as_os_str().as_bytes();
    let get_user = || get_search_path(cache).get_trusted_user(&KERNEL, path, user);
    find_system_owner(&KERNEL, path).unwrap_or_else(get_user)
}
