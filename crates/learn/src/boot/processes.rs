//! Which start each process of a boot belongs to, and which files each start has opened.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forelink_format::plan::{ANY_JOB, Jobs};
use forelink_model::{StartKey, WorkloadProfile};
use forelink_record::{Program, follow_scripts};
use forelink_trace::{MMapPath, Pid, ThreadStatus, read_maps};

use super::BootRecording;
use super::resident::read_used_pages;
use crate::files::{Files, Reader};
use crate::starts::{read_process_key, read_strings};

const MAX_START_COUNT: usize = 1000;
/// A service that scans the disk must not exhaust the memory.
const MAX_FILE_COUNT: usize = 50_000;
/// The default `UID_MIN` of login.defs(5). Directory services and containers use much higher ids.
const FIRST_REGULAR_USER: u32 = 1000;
/// systemd gives these ids to services with `DynamicUser=`.
const DYNAMIC_USERS: RangeInclusive<u32> = 61_184..=65_519;

pub(super) struct Processes {
    files: Files,
    /// Each start with its number of processes. [`Reader::program`] is an index into this.
    starts: Vec<(StartKey, u64)>,
    /// `None` for a process that is not learned.
    readers: HashMap<Pid, Option<Reader>>,
    /// What a process has passed to `execve`, until it has been examined.
    executed_paths: BTreeMap<Pid, PathBuf>,
    /// The programs of all processes that were examined, learned or not.
    examined_programs: HashSet<PathBuf>,
    has_reached_limit: bool,
}

impl Processes {
    pub fn new(cache: &Path) -> Processes {
        Processes {
            files: Files::new(cache),
            starts: Vec::new(),
            readers: HashMap::from([(Pid::this(), None)]),
            executed_paths: BTreeMap::new(),
            examined_programs: HashSet::new(),
            has_reached_limit: false,
        }
    }

    /// Adds a start whose process is gone, so its loader variables are unknown.
    pub fn add_finished(&mut self, path: &Path) -> Option<Reader> {
        let program = follow_scripts(path).ok()?.0.canonicalize().ok()?;
        let is_new = !self.examined_programs.contains(&program) && is_owned_by_root(&program);
        self.add_start(is_new.then(|| StartKey { program, ..StartKey::default() })?, ANY_JOB)
    }

    /// Adds each process that exists now, with the files that it has mapped.
    pub fn add_running(&mut self) -> Result<()> {
        let entries = fs::read_dir("/proc").context("cannot list /proc")?.flatten();
        for pid in entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
        {
            let Some(reader) = self.find_reader(pid) else { continue };
            for map in read_maps(pid).unwrap_or_default() {
                if let MMapPath::Path(path) = map.pathname {
                    self.add_file(reader, &path, path.clone());
                }
            }
        }
        Ok(())
    }

    pub fn add_open(&mut self, pid: Pid, file: BorrowedFd, is_executed: bool) {
        let handle = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let Ok(path) = handle.read_link() else { return };
        if is_executed {
            // `/proc` may still show the previous program. The loader's own event comes second.
            self.readers.remove(&pid);
            self.executed_paths.entry(pid).or_insert(path);
        } else if let Some(reader) = self.find_reader(pid) {
            self.add_file(reader, &handle, path);
        }
    }

    fn find_reader(&mut self, pid: Pid) -> Option<Reader> {
        if let Some(&reader) = self.readers.get(&pid) {
            return reader;
        }
        let (key, is_learned) = examine_process(pid).ok()?;
        self.examined_programs.insert(key.program.clone());
        let job = self.files.note_arguments(pid);
        let reader = is_learned.then(|| self.add_start(key, job)).flatten();
        self.executed_paths.remove(&pid);
        self.readers.insert(pid, reader);
        reader
    }

    fn add_start(&mut self, key: StartKey, job: Jobs) -> Option<Reader> {
        let index = self.starts.iter().position(|it| it.0 == key).unwrap_or(self.starts.len());
        if index == MAX_START_COUNT {
            self.has_reached_limit = true;
            return None;
        }
        let reader = Reader { program: index, job };
        self.add_file(reader, &key.program, key.program.clone());
        if index == self.starts.len() {
            self.starts.push((key, 0));
        }
        self.starts[index].1 += 1;
        Some(reader)
    }

    /// `handle` leads to the file even if `path` is from another mount namespace.
    fn add_file(&mut self, reader: Reader, handle: &Path, path: PathBuf) {
        if self.files.get_count() >= MAX_FILE_COUNT {
            self.has_reached_limit = true;
        } else if let Some(file) =
            handle.metadata().ok().and_then(|it| self.files.add(&it, path, false))
        {
            self.files.touch(reader, file, 0..0);
        }
    }

    pub fn into_recording(mut self) -> BootRecording {
        for path in std::mem::take(&mut self.executed_paths).into_values() {
            self.add_finished(&path);
        }
        self.files.assign_pages(read_used_pages);
        let mut starts = Vec::new();
        for (index, (mut key, start_count)) in self.starts.into_iter().enumerate() {
            // Only a dynamically linked program has a start to prepare.
            if Program::open(&key.program).is_ok() {
                key.directory = Some(key.directory).filter(|it| it.is_dir()).unwrap_or("/".into());
                let files = self.files.read_by(index);
                starts.push((key, WorkloadProfile { start_count, files, ..Default::default() }));
            }
        }
        let warning = format!(
            "only the first {MAX_START_COUNT} programs and {MAX_FILE_COUNT} files were recorded; \
             learn again with a shorter --duration"
        );
        BootRecording {
            starts,
            warnings: Vec::from_iter(self.has_reached_limit.then_some(warning)),
        }
    }
}

/// Returns the start of `pid`, and whether to learn it.
fn examine_process(pid: Pid) -> Result<(StartKey, bool)> {
    let has_arguments = read_strings(pid, "cmdline")?.iter().any(|argument| !argument.is_empty());
    ensure!(has_arguments, "it is in the middle of execve or exit");
    let (status, (key, _)) = (ThreadStatus::read(pid)?, read_process_key(pid)?);
    // Root runs the loader on each start, so a regular user must not choose the files that it opens.
    let user = status.get_user()?;
    let is_chosen_by_user = user >= FIRST_REGULAR_USER
        && !DYNAMIC_USERS.contains(&user)
        && (!is_owned_by_root(&key.program)
            || key.variables.iter().any(|variable| variable.as_bytes().starts_with(b"LD_")));
    // `refresh` starts each prepared program under ptrace, whether or not the boot uses it.
    Ok((key, !is_chosen_by_user && !status.is_traced()?))
}

fn is_owned_by_root(path: &Path) -> bool {
    path.metadata().is_ok_and(|status| status.uid() == 0)
}
