//! The result of a goal. A command's text, JSON and exit status are all views of it.

use std::path::{Path, PathBuf};

use forelink_format::Reason;
use forelink_model::{EntryKind, PrepareMode, StartId, StartKey};
use forelink_store::ReadError;

use crate::planner::State;

#[derive(Default)]
pub struct Report {
    pub cache: PathBuf,
    /// Why starts and commands ignore the cache.
    pub ignored: Option<String>,
    /// What ended the command early. It is also the last of `rows`.
    pub error: Option<String>,
    /// For the named programs or the stored recipes, and for each file that cannot be read.
    pub rows: Vec<Row>,
    /// The result of applying the `--all` policy.
    pub coverage: Option<Coverage>,
    /// What a scan of the named directories left out.
    pub skipped: Vec<Skipped>,
    /// The programs whose entries the size limit removed.
    pub evicted: Vec<PathBuf>,
    pub(crate) evicted_ids: std::collections::HashSet<StartId>,
    /// Problems that did not keep the goal from being reached.
    pub warnings: Vec<String>,
    /// Shared files count once.
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

#[derive(Default)]
pub struct Coverage {
    pub rows: Vec<Row>,
    pub skipped: Vec<Skipped>,
}

/// An executable file or a directory that a scan found and did not take.
#[derive(Clone)]
pub struct Skipped {
    pub path: PathBuf,
    pub reason: String,
}

/// The result for one start.
#[derive(Clone)]
pub struct Row {
    pub key: StartKey,
    /// `None` if it has no recipe.
    pub id: Option<StartId>,
    /// The name on the command line, if the program was named there.
    pub given_name: Option<PathBuf>,
    /// The program as a script's `#!` line names it, if `given_name` is a script.
    pub interpreter: Option<PathBuf>,
    pub mode: PrepareMode,
    pub state: State,
    pub reason: Option<String>,
    pub miss_reason: Option<Reason>,
    /// The kind of entry that a start uses: a snapshot or bindings.
    pub kind: Option<EntryKind>,
    /// Why the snapshot is declined.
    pub declined: Option<String>,
    /// Known only after a build.
    pub library_count: usize,
    /// The size of all its entry files.
    pub bytes: u64,
    /// The same, without the patch files, which other starts can share.
    pub own_bytes: u64,
}

impl Row {
    pub(crate) fn new(program: &Path, state: State, reason: Option<String>) -> Row {
        Row {
            key: StartKey { program: program.to_owned(), ..StartKey::default() },
            id: None,
            given_name: None,
            interpreter: None,
            mode: PrepareMode::default(),
            state,
            reason,
            miss_reason: None,
            kind: None,
            declined: None,
            library_count: 0,
            bytes: 0,
            own_bytes: 0,
        }
    }

    pub(crate) fn from_error(path: &Path, error: &anyhow::Error) -> Row {
        let path = error.downcast_ref::<ReadError>().map_or(path, |error| &error.path);
        Row::new(path, State::Failed, Some(format!("{error:#}")))
    }

    /// A program that was named must have an entry. For any other, a decline is a normal result.
    pub fn has_failed(&self) -> bool {
        self.state == State::Failed || (self.given_name.is_some() && self.kind.is_none())
    }
}

impl Report {
    /// Appends the report of the same goal for another machine.
    pub fn merge(mut self, mut later: Report) -> Report {
        self.rows.append(&mut later.rows);
        self.evicted.append(&mut later.evicted);
        self.warnings.append(&mut later.warnings);
        if let (Some(coverage), Some(later)) = (&mut self.coverage, &mut later.coverage) {
            coverage.rows.append(&mut later.rows);
        }
        let (error, coverage) = (self.error.or(later.error), self.coverage.or(later.coverage));
        Report { error, coverage, used_bytes: later.used_bytes, ..self }
    }

    /// The only rule for the exit status of a command on the cache.
    pub fn get_exit_code(&self) -> u8 {
        let policy_rows = self.coverage.iter().flat_map(|coverage| &coverage.rows);
        u8::from(self.ignored.is_some() || self.rows.iter().chain(policy_rows).any(Row::has_failed))
    }
}
