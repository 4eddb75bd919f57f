//! What distinguishes one start of a program from another.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use forelink_format::digest;
use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StartKey {
    /// Absolute. Symbolic links in it are resolved again at each build.
    #[serde(with = "text::path")]
    pub program: PathBuf,
    /// The loader's variables as `NAME=value`, sorted.
    #[serde(with = "text::list")]
    pub variables: Vec<OsString>,
    /// The working directory. In a recipe it is empty unless a search path is relative.
    #[serde(with = "text::path")]
    pub directory: PathBuf,
}

/// The stem of a start's files of user data. It is a stored format, so the digest cannot change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StartId(pub u64);

impl fmt::Display for StartId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl StartKey {
    /// Returns the id of a recipe that applies in any working directory.
    pub fn get_general_id(&self) -> StartId {
        self.compute_id(Path::new(""))
    }

    /// Returns the id of a recipe that applies only in `self.directory`.
    pub fn get_directory_id(&self) -> StartId {
        self.compute_id(&self.directory)
    }

    pub fn get_directory(&self) -> Option<&Path> {
        Some(self.directory.as_path()).filter(|directory| !directory.as_os_str().is_empty())
    }

    fn compute_id(&self, directory: &Path) -> StartId {
        let digests = self.variables.iter().map(|variable| digest(variable.as_bytes(), 0));
        let seed = digest(directory.as_os_str().as_bytes(), digests.fold(0, u64::wrapping_add));
        StartId(digest(self.program.as_os_str().as_bytes(), seed))
    }
}
