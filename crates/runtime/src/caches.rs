//! Derives the search path of caches from a process's environment.

use forelink_check::SearchPath;
use forelink_check::launch::cache_path;
use linux_raw_sys::auxvec::AT_EUID;

use crate::stack::Stack;

impl Stack {
    pub fn get_search_path<'a>(&self, own_cache: &'a [u8]) -> SearchPath<'a> {
        SearchPath::new(own_cache, |name| self.values(name).next())
    }

    /// Returns the user's cache in two pieces. That is `runtime_cache`, from which ld.so loaded the
    /// runtime, unless that is a site's or the system's.
    pub fn find_own_cache<'a>(&self, runtime_cache: &'a [u8]) -> [&'a [u8]; 2] {
        match self.get_search_path(b"").list_caches().any(|cache| cache == runtime_cache) {
            true => cache_path(|name| self.values(name).next(), self.auxiliary(AT_EUID) as u32)
                .unwrap_or_default(),
            false => [runtime_cache, b""],
        }
    }
}
