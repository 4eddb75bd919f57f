//! What all kinds of entry share: the result of a build, and the status of a stored entry.

use std::fmt;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use forelink_format::{Miss, Reason};
use forelink_model::{EntryFile, StartKey};

use crate::Declined;
use crate::inputs::{Input, Inputs};
use crate::program::{self, Program};
use crate::visibility::VisibilityChecker;

pub struct BuiltEntry {
    /// In the order in which they must be stored. The file that a start opens first is last.
    pub files: Vec<EntryFile>,
    /// For bindings: the keys of the loads.
    pub load_keys: Vec<u64>,
    pub library_count: usize,
    /// Set if the snapshot only records why, and under which conditions, the program is declined.
    pub decline_reason: Option<String>,
    pub is_public: bool,
    pub has_relative_paths: bool,
    pub depends_on_directory: bool,
    /// Each path that the loader opened or probed.
    pub input_paths: Vec<PathBuf>,
}

impl BuiltEntry {
    /// Returns an entry without files.
    pub(crate) fn from_inputs(key: &StartKey, inputs: &Inputs) -> BuiltEntry {
        let file_paths =
            inputs.files.iter().map(|it| it.path.clone()).filter(|it| is_input_path(it));
        let input_paths: Vec<_> = file_paths.chain(get_probed_paths(inputs)).collect();
        let checker = VisibilityChecker::default();
        BuiltEntry {
            files: Vec::new(),
            load_keys: Vec::new(),
            library_count: 0,
            decline_reason: None,
            is_public: inputs.are_public()
                && checker.are_variables_public(&key.variables)
                && input_paths.iter().all(|path| checker.is_name_public(path)),
            has_relative_paths: inputs.has_relative_paths(),
            depends_on_directory: inputs.depends_on_working_directory(),
            input_paths,
        }
    }
}

fn get_probed_paths(inputs: &Inputs) -> impl Iterator<Item = PathBuf> {
    inputs
        .get_minimal_probes()
        .into_iter()
        .map(|probe| probe.path)
        .filter(|path| is_input_path(path))
}

/// Some probes have no path, and one in `/proc` means something else in each process.
pub(crate) fn is_input_path(path: &Path) -> bool {
    !path.as_os_str().is_empty() && !path.starts_with("/proc")
}

/// An error of a build, with what the loader had read by then.
#[derive(Debug)]
pub struct BuildFailure {
    message: String,
    /// With the status that each file had when the loader opened it.
    pub files: Vec<(PathBuf, Metadata)>,
    pub probed_paths: Vec<PathBuf>,
}

impl BuildFailure {
    /// Returns a [`Declined`] unchanged.
    pub(crate) fn wrap(error: anyhow::Error, inputs: &Inputs) -> anyhow::Error {
        if error.is::<Declined>() {
            return error;
        }
        let files = inputs.files.iter().map(|it| (it.path.clone(), it.status.clone())).collect();
        let probed_paths = get_probed_paths(inputs).collect();
        BuildFailure { message: format!("{error:#}"), files, probed_paths }.into()
    }
}

impl fmt::Display for BuildFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for BuildFailure {}

/// Whether a start would use a stored entry now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryStatus {
    Valid,
    Miss { reason: Reason, message: String },
}

impl EntryStatus {
    pub fn get_miss_reason(&self) -> Option<Reason> {
        match self {
            EntryStatus::Valid => None,
            EntryStatus::Miss { reason, .. } => Some(*reason),
        }
    }

    pub fn get_message(&self) -> Option<&str> {
        match self {
            EntryStatus::Valid => None,
            EntryStatus::Miss { message, .. } => Some(message),
        }
    }
}

impl From<Miss<'_>> for EntryStatus {
    fn from(miss: Miss) -> EntryStatus {
        let message = String::from_utf8_lossy(&miss.message().concat()).into_owned();
        EntryStatus::Miss { reason: miss.reason, message }
    }
}

impl From<Reason> for EntryStatus {
    fn from(reason: Reason) -> EntryStatus {
        Miss::from(reason).into()
    }
}

pub(crate) fn open_program(key: &StartKey) -> Result<Program> {
    Program::open(&key.program.canonicalize()?)
}

pub fn is_open_for_writing(path: &Path) -> bool {
    let input = program::open(path).and_then(|file| Input::new(path, file.into()));
    input.is_ok_and(|input| input.is_open_for_writing() == Some(true))
}

/// Calls `work` in the working directory of `key`, without changing any other thread's. The builds
/// and inspections of this crate resolve relative paths in the calling thread's directory.
pub fn run_in_directory<T: Send>(key: &StartKey, work: impl FnOnce() -> T + Send) -> Result<T> {
    let is_current = |directory: &Path| std::env::current_dir().is_ok_and(|it| it == directory);
    let Some(directory) = key.get_directory().filter(|it| !is_current(it)) else {
        return Ok(work());
    };
    let enter_and_work = || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
        let entered = std::env::set_current_dir(directory);
        entered.with_context(|| format!("cannot enter {}", directory.display()))?;
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(enter_and_work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Copies a cache file into memory that is aligned for its parser. A whole file is a multiple of
/// eight bytes long.
pub(crate) fn copy_aligned(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}
