//! Where an enabled system has its files.
//!
//! The copy is `DIR/forelink/NAME`, where `DIR` holds the real loader's file. So each bind mount,
//! `ExecPaths=` and AppArmor rule that covers that directory covers the copy, and `ldconfig`, which
//! reads no subdirectory, ignores it. Version 0.2.0 kept the copy in [`STATE_DIRECTORY`].

use std::fs;
use std::path::{Path, PathBuf};

use forelink_check::system::interpreter;

use crate::files::get_parent;

/// The package's scripts and units test for the record in it.
pub const STATE_DIRECTORY: &str = "/lib/forelink";
const COPY_DIRECTORY_NAME: &str = "forelink";
/// The kernel's `MAXSYMLINKS`.
const MAX_LINK_COUNT: usize = 40;

pub struct Paths {
    /// The `PT_INTERP` of the system's programs.
    pub link: &'static Path,
    /// A hard link to what was at `link`. Its name is not of the form `ld-*.so*`, or `ldconfig`
    /// would point `link` back at it.
    pub stock: PathBuf,
    pub lock: PathBuf,
    pub record: PathBuf,
}

impl Paths {
    pub fn new() -> Paths {
        let link = Path::new(interpreter());
        Paths {
            link,
            stock: link.with_file_name("forelink-stock-loader"),
            lock: link.with_file_name("forelink.lock"),
            record: Path::new(STATE_DIRECTORY).join("enabled.json"),
        }
    }

    /// Returns the path that `target` names when it is the content of `link`.
    pub fn resolve_target(&self, target: &Path) -> PathBuf {
        get_parent(self.link).join(target)
    }

    /// Returns the content of `link`, if it points at a copy, in this version's location or another's.
    pub fn read_copy_target(&self) -> Option<PathBuf> {
        fs::read_link(self.link).ok().filter(|target| target.ends_with(self.get_copy_suffix()))
    }

    /// Returns the content that points `link` at the copy of `loader`, a file in `link`'s directory
    /// or a path relative to it.
    ///
    /// It keeps the spelling of the links that lead to the real loader. So a relative link stays
    /// relative, and a jail that has `/lib` but no `/usr/lib` resolves it as it does the stock link.
    pub fn derive_copy_target(&self, loader: &Path) -> PathBuf {
        let mut target = loader.strip_prefix(get_parent(self.link)).unwrap_or(loader).to_owned();
        for _ in 0..MAX_LINK_COUNT {
            let Ok(next) = fs::read_link(self.resolve_target(&target)) else { break };
            target.pop();
            target.push(next);
        }
        target.with_file_name(self.get_copy_suffix())
    }

    fn get_copy_suffix(&self) -> PathBuf {
        Path::new(COPY_DIRECTORY_NAME).join(self.link.file_name().expect("it names a file"))
    }
}
