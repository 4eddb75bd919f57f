//! Which programs a workload starts, and under which conditions. Each is prepared while it is
//! stopped before its first instruction, when its files and its working directory are sure to exist.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use forelink_check::start::auxiliary_value;
use forelink_format::Identity;
use forelink_model::{StartId, StartKey, WorkloadProfile};
use forelink_record::{Loader, filter_loader_variables, follow_scripts, identity};
use forelink_trace::{Pid, Tracee};

/// The result of preparing a start.
pub struct Preparation {
    /// `None` if the start has no recipe.
    pub id: Option<StartId>,
    /// Why the start is not accelerated.
    pub error: Option<String>,
    /// The program's loader, whose `stat_call` is known already.
    pub loader: Option<Arc<Loader>>,
}

/// Called at the first `execve` of each start, on a thread of its own.
pub type PrepareCallback<'a> = &'a (dyn Fn(&StartKey) -> Preparation + Sync);

/// A start that the workload made, once or often.
pub struct TracedStart {
    pub key: StartKey,
    pub preparation: Preparation,
    /// Of this run alone.
    pub profile: WorkloadProfile,
}

pub(crate) struct Starts<'a> {
    prepare: PrepareCallback<'a>,
    /// The name in the recipes for each real path, so that runs under other names add up.
    names: HashMap<PathBuf, PathBuf>,
    /// By a key with the program's real path: the program's identity, and an index into `programs`.
    seen: HashMap<StartKey, (Identity, usize)>,
    pub programs: Vec<TracedStart>,
}

/// Returns the strings in a process's `cmdline` or `environ`.
pub(crate) fn read_strings(pid: Pid, file: &str) -> Result<Vec<OsString>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}"))?;
    Ok(bytes.split(|&byte| byte == 0).map(|text| OsStr::from_bytes(text).into()).collect())
}

impl<'a> Starts<'a> {
    pub fn new(names: HashMap<PathBuf, PathBuf>, prepare: PrepareCallback<'a>) -> Self {
        Starts { prepare, names, seen: HashMap::new(), programs: Vec::new() }
    }

    /// Prepares the program that `thread` is about to run. Returns its index if it has a recipe.
    pub fn record_start(&mut self, thread: &Tracee) -> Option<usize> {
        let (key, identity) = read_start_key(thread).ok()?;
        let index = match self.seen.get(&key) {
            Some(&(known_identity, index)) if known_identity == identity => index,
            _ => {
                let index = self.add_start(thread, key.clone());
                self.seen.insert(key, (identity, index));
                index
            }
        };
        let start = &mut self.programs[index];
        start.profile.start_count += 1;
        start.preparation.id.map(|_| index)
    }

    fn add_start(&mut self, thread: &Tracee, mut key: StartKey) -> usize {
        let real_path = &key.program;
        let get_name =
            || get_given_name(thread, real_path, &key.directory).unwrap_or(real_path.clone());
        key.program = self.names.entry(real_path.clone()).or_insert_with(get_name).clone();
        // This thread is the workload's tracer, and must have no other children.
        let prepare = || (self.prepare)(&key);
        let preparation = std::thread::scope(|scope| scope.spawn(prepare).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));

        let is_same = |other: &TracedStart| {
            other.preparation.id == preparation.id && other.key.program == key.program
        };
        let Some(index) = self.programs.iter().position(is_same) else {
            self.programs.push(TracedStart { key, preparation, profile: Default::default() });
            return self.programs.len() - 1;
        };
        self.programs[index].preparation = preparation;
        index
    }
}

/// Returns the key, with the program's real path, of the start that `thread` is about to make.
pub fn read_start_key(thread: &Tracee) -> Result<(StartKey, Identity)> {
    read_process_key(thread.pid())
}

pub(crate) fn read_process_key(pid: Pid) -> Result<(StartKey, Identity)> {
    let get_link = |name| PathBuf::from(format!("/proc/{pid}/{name}"));
    let (program, expected) =
        (get_link("exe").read_link()?, identity(&get_link("exe").metadata()?));
    // They differ in another mount namespace, and for a program in memory.
    ensure!(identity(&program.metadata()?) == expected, "the program has no path here");
    let directory = get_link("cwd").canonicalize().unwrap_or_default();
    let variables = filter_loader_variables(read_strings(pid, "environ")?);
    Ok((StartKey { program, variables, directory }, expected))
}

/// The path by which the program was started. After an upgrade, `python3` leads to another file.
fn get_given_name(thread: &Tracee, real: &Path, directory: &Path) -> Result<PathBuf> {
    let vector: Vec<[u64; 2]> = thread.auxiliary_vector()?.into_iter().map(Into::into).collect();
    let address = auxiliary_value(&vector, libc::AT_EXECFN as u32).context("it has no name")?;
    let (name, _) =
        follow_scripts(&directory.join(OsStr::from_bytes(&thread.read_string(address)?)))?;
    let name = std::path::absolute(directory.join(name))?;
    let is_persistent = !name.starts_with("/proc") && !name.starts_with("/dev");
    ensure!(is_persistent && name.canonicalize()? == real, "the name leads elsewhere");
    Ok(name)
}
