//! What `enable`, `run` and `learn` write into their copy of the runtime.

use core::ffi::CStr;

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::Identity;
use crate::container::record;

record! {
    /// The system call with which a loader examines an open file. A seccomp filter may kill the
    /// process for the other one.
    #[repr(u64)]
    pub enum StatCall {
        #[default]
        Fstat,
        Fstatat,
    }

    /// One build of the runtime, as the `forelink` executable embeds it.
    #[repr(C)]
    pub struct RuntimeBuild {
        /// From [`Settings::split`].
        pub digest: u64,
        pub settings_position: usize,
        pub size: u64,
        /// Its address in the executable, which is not position-independent.
        pub address: u64,
    }
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// Finds the settings in the runtime's image.
    pub marker: [u8; 16],
    pub stat_call: StatCall,
    /// In the loader's copy: how far below the settings the loader starts.
    pub loader_distance: u64,
    /// In the loader's copy: the real loader, as it was when it was copied.
    pub loader_digest: u64,
    pub loader_identity: Identity,
    /// The real loader for `enable`, and forelink itself for `run`.
    pub path: [u8; 1024],
    /// For `learn`: the cache to use in place of the system's.
    pub cache: [u8; 1024],
    /// For `run`: the runtime inside the file at `path`.
    pub build: RuntimeBuild,
}

const NO_FILE: Identity = Identity { inode: 0, size: 0, modified: [0; 2], changed: [0; 2] };

impl Settings {
    pub const BLANK: Settings = Settings {
        marker: *b"forelink setting",
        stat_call: StatCall::Fstat,
        loader_distance: 0,
        loader_digest: 0,
        loader_identity: NO_FILE,
        path: [0; 1024],
        cache: [0; 1024],
        build: RuntimeBuild { digest: 0, settings_position: 0, size: 0, address: 0 },
    };

    /// Where the settings are in a file that holds the runtime.
    pub fn position(file: &[u8]) -> Option<usize> {
        let index = file
            .as_chunks::<8>()
            .0
            .windows(2)
            .rposition(|it| it.as_flattened() == Self::BLANK.marker)?;
        Some(index * 8)
    }

    /// The settings in forelink's copy of a loader. A stock loader has none.
    pub fn find(file: &[u8]) -> Option<Settings> {
        Some(Settings::try_read_from_prefix(file.get(Self::position(file)?..)?).ok()?.0)
    }

    /// The settings at `position` in a runtime, and a digest of all its other bytes.
    pub fn split(runtime: &[u8], position: usize) -> Option<(Settings, u64)> {
        let (before, rest) = runtime.split_at_checked(position)?;
        let (settings, after) = Settings::try_read_from_prefix(rest).ok()?;
        Some((settings, crate::digest(after, crate::digest(before, 0))))
    }

    /// Empty in the loader's copy.
    pub fn cache(&self) -> &[u8] {
        CStr::from_bytes_until_nul(&self.cache).unwrap_or_default().to_bytes()
    }

    pub fn path(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.path).unwrap_or_default()
    }
}
