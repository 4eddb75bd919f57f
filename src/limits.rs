//! This process's resource limits.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Preparing keeps each of a program's libraries open. If this fails, an open will say so.
pub fn raise_open_files() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}
