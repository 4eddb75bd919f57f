//! The activity directory. Starts write the files of `forelink_format::activity` there, and the
//! worker adds:
//!
//! ```text
//! activity/NAME.history      recent builds, for the back-off
//! activity/ID.observed       the `dlopen` sequences that starts have reported
//! activity/totals.json       the counts of `stats`
//! ```
//!
//! All of it is private and derived, so a damaged file counts as absent.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use forelink_format::activity::*;
use forelink_model::{DlopenAction, DlopenStep, StartId, StartKey, WorkloadProfile, text};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::TryFromBytes;

use crate::directory::{CacheDirectory, Versioned, WriteMode, parse_hex};

const FORMAT: u32 = 1;
const HISTORY_SUFFIX: &str = ".history";
const OBSERVED_SUFFIX: &str = ".observed";
const TOTALS_NAME: &str = "totals.json";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct ActivityStore<'a>(pub(crate) &'a CacheDirectory);

/// A file that asks for work.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum QueueEntry {
    Request { file_name: String },
    Calls { file_name: String, variant: u64 },
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct StoredRequest {
    pub key: StartKey,
    pub identity_digest: u64,
    pub stack_limit: Option<u64>,
    pub search_paths: Vec<PathBuf>,
    /// Whether it has failed, and stays only so that starts do not repeat it.
    pub is_suspended: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildHistory {
    pub time: SystemTime,
    /// How many builds came in close succession, up to the one at `time`.
    pub build_count: u32,
    /// What that build depended on, and a digest of their statuses.
    #[serde(with = "text::list")]
    pub paths: Vec<std::ffi::OsString>,
    pub paths_digest: u64,
    /// For a program: the starts that were requested once, and not built.
    pub skipped_starts: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub snapshot_hit_count: u64,
    pub bindings_hit_count: u64,
    pub dlopen_hit_count: u64,
    /// By the text of the reason.
    pub miss_counts: BTreeMap<String, u64>,
    /// Less what `run` has cost, so it can be negative.
    pub saved_seconds: f64,
}

fn get_path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

fn get_hex_name(name: u64, suffix: &str) -> String {
    format!("{name:016x}{suffix}")
}

/// Returns each list of fields that ends in [`Tag::End`]. A torn write spoils only its own list.
fn parse_fields(bytes: &[u8]) -> impl Iterator<Item = Vec<(Tag, &OsStr)>> {
    let (mut fields, mut lists) = (Vec::new(), Vec::new());
    for field in bytes.split_inclusive(|&byte| byte == 0).filter_map(|it| it.strip_suffix(&[0])) {
        match Tag::try_read_from_prefix(field) {
            Ok((Tag::End, _)) => lists.push(std::mem::take(&mut fields)),
            Ok((tag, value)) => fields.push((tag, OsStr::from_bytes(value))),
            Err(_) => fields.clear(),
        }
    }
    lists.into_iter()
}

fn parse_request(bytes: &[u8]) -> Option<StoredRequest> {
    let mut request = StoredRequest::default();
    for (tag, value) in parse_fields(bytes).next()? {
        match tag {
            Tag::Program => request.key.program = value.into(),
            Tag::Identity => request.identity_digest = parse_hex(value.to_str()?)?,
            Tag::StackLimit => request.stack_limit = parse_hex(value.to_str()?),
            Tag::WorkingDirectory => request.key.directory = value.into(),
            Tag::Variable => request.key.variables.push(value.into()),
            Tag::SearchPath => request.search_paths.push(value.into()),
            _ => return None,
        }
    }
    let key = &mut request.key;
    key.variables.sort();
    key.program = key.directory.join(&key.program).components().collect();
    key.program.is_absolute().then_some(request)
}

fn parse_sequence(fields: Vec<(Tag, &OsStr)>) -> Option<Vec<DlopenStep>> {
    let mut steps: Vec<DlopenStep> = Vec::new();
    for (tag, value) in fields.into_iter().take(WorkloadProfile::MAX_STEPS) {
        let action = match tag {
            Tag::Open => DlopenAction::Open,
            Tag::OpenDeep => DlopenAction::OpenDeep,
            Tag::MakeGlobal => DlopenAction::MakeGlobal,
            Tag::Close => DlopenAction::Close,
            _ => return None,
        };
        // Only the step that opens an object by a relative name includes the working directory.
        let is_same =
            |step: &&DlopenStep| step.path.as_os_str().as_bytes().ends_with(value.as_bytes());
        let path = match Path::new(value) {
            path if path.is_absolute() => Some(path.to_owned()),
            _ => steps.iter().rev().find(is_same).map(|step| step.path.clone()),
        };
        steps.extend(path.map(|path| DlopenStep { action, path }));
    }
    Some(steps)
}

impl QueueEntry {
    fn get_path(&self) -> PathBuf {
        let (Self::Request { file_name } | Self::Calls { file_name, .. }) = self;
        get_path(file_name)
    }

    /// Returns the entry, and the digest of its machine.
    fn parse(file_name: String) -> Option<(QueueEntry, u64)> {
        let (machine, rest) = file_name.split_once('-')?;
        let (name, suffix) = rest.split_at_checked(16)?;
        let (machine, variant) = (parse_hex(machine)?, parse_hex(name)?);
        match suffix {
            REQUEST_SUFFIX => Some((QueueEntry::Request { file_name }, machine)),
            CALLS_SUFFIX => Some((QueueEntry::Calls { file_name, variant }, machine)),
            _ => None,
        }
    }
}

impl ActivityStore<'_> {
    fn list_names(&self) -> Result<impl Iterator<Item = String> + use<>> {
        self.0.check_trust(Path::new(DIRECTORY))?;
        Ok(self.0.list(Path::new(DIRECTORY))?.into_iter().map(|it| it.0))
    }

    fn get_modified_time(&self, path: &Path) -> Option<SystemTime> {
        self.0.path().join(path).symlink_metadata().and_then(|it| it.modified()).ok()
    }

    fn read_json<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        Some(self.0.read_json(&get_path(name), FORMAT).ok()??.0)
    }

    fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(&Versioned { format: FORMAT, value })?;
        self.0.write(&get_path(name), &bytes, false, WriteMode::Unsynced)
    }

    /// Returns the entries for the machine `machine_digest`, the newest first. From now on, only a
    /// further entry asks for a worker.
    pub fn take_queue(&self, machine_digest: u64) -> Result<Vec<QueueEntry>> {
        self.clear_pending_flag()?;
        let entries = self.list_names()?.filter_map(QueueEntry::parse);
        let mut entries: Vec<_> =
            entries.filter(|it| it.1 == machine_digest).map(|it| it.0).collect();
        entries.sort_by_cached_key(|it| std::cmp::Reverse(self.get_modified_time(&it.get_path())));
        Ok(entries)
    }

    pub fn clear_pending_flag(&self) -> Result<()> {
        let path = get_path(PENDING_NAME);
        // A removal fails on a read-only file system even if the file is absent.
        self.get_modified_time(&path).map_or(Ok(()), |_| self.0.remove(&path))
    }

    /// Returns `None` while the request is incomplete.
    pub fn read_request(&self, entry: &QueueEntry) -> Option<StoredRequest> {
        let (bytes, status) = self.0.read(&entry.get_path()).ok()??;
        let is_suspended = status.mode() & libc::S_IWUSR == 0;
        Some(StoredRequest { is_suspended, ..parse_request(&bytes)? })
    }

    pub fn suspend_request(&self, entry: &QueueEntry) -> Result<()> {
        let path = self.0.path().join(entry.get_path());
        Ok(fs::set_permissions(path, Permissions::from_mode(0o400))?)
    }

    pub fn read_calls(&self, entry: &QueueEntry) -> Vec<Vec<DlopenStep>> {
        let (bytes, _) = self.0.read(&entry.get_path()).ok().flatten().unzip();
        parse_fields(&bytes.unwrap_or_default()).filter_map(parse_sequence).collect()
    }

    pub fn get_age(&self, entry: &QueueEntry) -> Option<Duration> {
        Some(self.get_modified_time(&entry.get_path())?.elapsed().unwrap_or_default())
    }

    pub fn remove_entry(&self, entry: &QueueEntry) -> Result<()> {
        self.0.remove(&entry.get_path())
    }

    pub fn read_history(&self, name: u64) -> Option<BuildHistory> {
        self.read_json(&get_hex_name(name, HISTORY_SUFFIX))
    }

    pub fn write_history(&self, name: u64, history: &BuildHistory) -> Result<()> {
        self.write_json(&get_hex_name(name, HISTORY_SUFFIX), history)
    }

    pub fn has_observed_calls(&self, id: StartId) -> bool {
        self.get_modified_time(&get_path(&get_hex_name(id.0, OBSERVED_SUFFIX))).is_some()
    }

    pub fn read_observed_calls(&self, id: StartId) -> WorkloadProfile {
        self.read_json(&get_hex_name(id.0, OBSERVED_SUFFIX)).unwrap_or_default()
    }

    pub fn write_observed_calls(&self, id: StartId, profile: &WorkloadProfile) -> Result<()> {
        self.write_json(&get_hex_name(id.0, OBSERVED_SUFFIX), profile)
    }

    pub fn read_totals(&self) -> Totals {
        self.read_json(TOTALS_NAME).unwrap_or_default()
    }

    pub fn write_totals(&self, totals: &Totals) -> Result<()> {
        self.write_json(TOTALS_NAME, totals)
    }

    pub fn read_log(&self) -> Result<Vec<Event>> {
        let bytes = self.0.read(&get_path(LOG_NAME))?.map(|it| it.0).unwrap_or_default();
        let records = bytes.chunks_exact(size_of::<Event>());
        Ok(records.filter_map(|it| Event::try_read_from_bytes(it).ok()).collect())
    }

    /// Reads the log and removes it. An event that is logged in between is lost.
    pub fn take_log(&self) -> Result<Vec<Event>> {
        let events = self.read_log()?;
        self.0.remove(&get_path(LOG_NAME)).map(|()| events)
    }

    pub fn remove_statistics(&self) -> Result<()> {
        [LOG_NAME, TOTALS_NAME].iter().try_for_each(|name| self.0.remove(&get_path(name)))
    }

    /// Removes the observed calls of each start for which `is_kept` is false, and what has expired.
    /// With `removes_queue`, all requests and histories go.
    pub fn remove_leftovers(
        &self,
        is_kept: impl Fn(StartId) -> bool,
        removes_queue: bool,
    ) -> Result<()> {
        for name in self.list_names()? {
            let (path, stem) = (get_path(&name), |suffix| parse_hex(name.strip_suffix(suffix)?));
            let is_older = |age| {
                let time = self.get_modified_time(&path);
                removes_queue || time.is_some_and(|it| it.elapsed().is_ok_and(|it| it > age))
            };
            if stem(OBSERVED_SUFFIX).is_some_and(|id| !is_kept(StartId(id)))
                || (stem(HISTORY_SUFFIX).is_some() && is_older(30 * DAY))
                || (QueueEntry::parse(name.clone()).is_some() && is_older(DAY))
                || (name == PENDING_NAME && removes_queue)
            {
                self.0.remove(&path)?;
            }
            self.0.remove_abandoned_file(&path)?;
        }
        self.0.prune(Path::new(DIRECTORY));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: &[u8] = b"P./bin/a\0I000000000000002a\0W/work\0VLD_X=1\0VLD_A=\xff\0S/lib\0.\0";

    #[test]
    fn a_request_counts_only_when_it_is_complete() {
        let request = parse_request(REQUEST).unwrap();
        assert_eq!(
            (&*request.key.program, request.identity_digest),
            (Path::new("/work/bin/a"), 42)
        );
        assert_eq!(request.key.variables, [OsStr::from_bytes(b"LD_A=\xff"), "LD_X=1".as_ref()]);
        for length in 0..REQUEST.len() {
            assert_eq!(parse_request(&REQUEST[..length]), None, "{length}");
        }
    }

    #[test]
    fn a_relative_name_gets_the_directory_in_which_it_was_opened() {
        let fields =
            parse_fields(b"o/work/./a.so\0g./a.so\0c./other.so\0.\0o/torn").collect::<Vec<_>>();
        let steps = parse_sequence(fields.concat()).unwrap();
        let paths: Vec<_> = steps.iter().map(|step| step.path.to_str().unwrap()).collect();
        assert_eq!(paths, ["/work/./a.so"; 2]);
    }

    #[test]
    fn damaged_fields_give_only_absolute_paths() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = [REQUEST, b"o/a\0g/b\0d/c\0c/a\0.\0"].concat();
            for _ in 0..random.usize(1..6) {
                let index = random.usize(..bytes.len());
                bytes[index] = *random.choice(b"\0\0./PWIogc\xff").unwrap();
            }
            assert!(parse_request(&bytes).is_none_or(|it| it.key.program.is_absolute()));
            let mut steps = parse_fields(&bytes).filter_map(parse_sequence).flatten();
            assert!(steps.all(|step| step.path.is_absolute()));
        }
    }
}
