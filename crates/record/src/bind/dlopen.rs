//! The `dlopen` calls that `learn` recorded. The real loader repeats them, without the workload.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use forelink_format::Reason;
use forelink_format::elf::DT_STRTAB;
use forelink_format::name::LOADS_SUFFIX;
use forelink_format::snapshot::Header;
use forelink_model::{DlopenAction, DlopenStep, StartKey};
use serde::Serialize;

use super::file::{read_stored_file, record_file};
use super::session::Session;
use super::tables::{Kind, Tables};
use crate::Declined;
use crate::entry::{BuiltEntry, EntryStatus};
use crate::inputs::Inputs;
use crate::loader::Loader;
use crate::record::Subject;

/// A `dlopen` call of some process, as the loader executes it now.
#[derive(Clone, Serialize)]
pub struct DlopenCall {
    pub path: String,
    /// How many objects it maps.
    pub objects: usize,
    /// The stock loader's time to bind them all at once, without constructors.
    pub ms: f64,
    /// Why it is left to the stock loader.
    pub miss: Option<String>,
    /// The digest of its scope, or `None` if it cannot be recorded.
    #[serde(skip)]
    key: Option<u64>,
}

impl DlopenCall {
    pub fn is_recordable(&self) -> bool {
        self.key.is_some()
    }
}

/// Has the loader execute `sequence`, and adds each load that can be replayed.
fn replay_sequence(
    session: &mut Session,
    sequence: &[DlopenStep],
    tables: &mut Tables,
    calls: &mut Vec<DlopenCall>,
) -> Result<()> {
    let mut handles = HashMap::new();
    for DlopenStep { action, path } in sequence {
        match action {
            DlopenAction::Open | DlopenAction::OpenDeep => {
                let depth = if *action == DlopenAction::OpenDeep { libc::RTLD_DEEPBIND } else { 0 };
                // The runtime serves a lazy load from the same record.
                let handle = match session.open(path, libc::RTLD_NOW | depth)? {
                    0 => session.open(path, libc::RTLD_LAZY | depth)?,
                    handle => handle,
                };
                let (key, miss) = match handle {
                    0 => (None, Some("it cannot be loaded now".into())),
                    _ => match extract_decline(tables.add(session, Kind::Dlopen))? {
                        Ok(key) => (key, None),
                        Err(reason) => (None, Some(reason)),
                    },
                };
                handles.extend((handle != 0).then_some((path, handle)));
                let (path, objects) = (path.display().to_string(), session.fresh.len());
                let is_new = !calls.iter().any(|it| (&it.path, it.key) == (&path, key));
                if is_new && (key.is_some() || miss.is_some()) {
                    let ms = session.spent.as_secs_f64() * 1e3;
                    calls.push(DlopenCall { path, objects, ms, miss, key });
                }
            }
            DlopenAction::MakeGlobal => {
                let mode = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL;
                if let handle @ 1.. = session.open(path, mode)? {
                    session.close(handle)?;
                }
            }
            DlopenAction::Close => handles.remove(path).map_or(Ok(()), |it| session.close(it))?,
        }
    }
    Ok(())
}

/// Moves the reason of a [`Declined`] error into the inner result.
fn extract_decline<T>(result: Result<T>) -> Result<Result<T, String>> {
    result.map(Ok).or_else(|error| Ok(Err(error.downcast::<Declined>()?.0)))
}

/// Sets what the runtime needs to watch the start's `dlopen` calls. It stays zero if none of `inputs`
/// imports that function, or if no call could be recorded.
pub(crate) fn add_dlopen_offsets(
    header: &mut Header,
    subject: Subject,
    inputs: &Inputs,
) -> Result<()> {
    /// Watching takes about 0.1 ms, which is a tenth of a smaller start.
    const MIN_WATCHED_SIZE: u64 = 4 << 20;
    for (index, input) in inputs.files.iter().enumerate().filter(|it| !it.1.is_glibc) {
        let Some(elf) = &input.elf else { continue };
        // A longer name with this ending costs only the hooks.
        if memchr::memmem::find(&elf.table::<u8>(DT_STRTAB)?, b"dlopen\0").is_some() {
            let total_size: u64 = inputs.files.iter().map(|it| it.status.len()).sum();
            header.is_dlopen_likely = (index == 0 || total_size >= MIN_WATCHED_SIZE).into();
            header.dlopen_offsets =
                extract_decline(Session::observe_offsets(subject))?.unwrap_or_default();
            break;
        }
    }
    Ok(())
}

/// With `is_portable`, the file identifies no object by its inode and times.
pub fn build_dlopen_bindings(
    key: &StartKey,
    loader: &Loader,
    sequences: &[Vec<DlopenStep>],
    is_portable: bool,
) -> Result<(BuiltEntry, Vec<DlopenCall>)> {
    let (mut calls, tables) = (Vec::new(), Tables::new(!is_portable));
    let entry = record_file(key, loader, LOADS_SUFFIX, tables, |subject, inputs, tables| {
        for sequence in sequences {
            let session = Session::start(subject, inputs, false);
            let replayed =
                session.and_then(|mut it| replay_sequence(&mut it, sequence, tables, &mut calls));
            if let Err(reason) = extract_decline(replayed)? {
                let path = format!("further loads in {}", key.program.display());
                calls.push(DlopenCall { path, objects: 0, ms: 0.0, miss: Some(reason), key: None });
            }
        }
        Ok(())
    })?;
    Ok((entry, calls))
}

/// Repeats `sequences`, and looks for each call in the cache. A call that is not there gets
/// `absent_message` as its `miss`.
pub fn inspect_dlopen_bindings(
    cache: &Path,
    key: &StartKey,
    loader: &Loader,
    sequences: &[Vec<DlopenStep>],
    is_portable: bool,
    absent_message: &str,
) -> Result<(EntryStatus, Vec<DlopenCall>)> {
    if sequences.is_empty() {
        return Ok((EntryStatus::Valid, Vec::new()));
    }
    let (fresh, mut calls) = build_dlopen_bindings(key, loader, sequences, is_portable)?;
    let Some(fresh) = fresh.files.first() else { return Ok((EntryStatus::Valid, calls)) };
    let stored = read_stored_file(cache, key, LOADS_SUFFIX)?.ok();
    let stored_keys = stored.as_ref().map_or(Ok(Vec::new()), |it| it.list_scopes(loader.digest));
    for call in &mut calls {
        let Some(load_key) = call.key else { continue };
        call.miss = match &stored_keys {
            Ok(keys) => (!keys.contains(&load_key)).then(|| absent_message.into()),
            Err(reason) => Some(format!("{}; run `forelink refresh`", reason.text())),
        };
    }
    let comparison = stored.map_or(Err(Reason::ObjectsChanged), |it| it.compare(&fresh.bytes));
    let missed_call = calls.iter().find(|call| call.key.is_some() && call.miss.is_some());
    let status = match (comparison, missed_call) {
        (Err(reason @ Reason::ObjectsChanged), Some(call)) => {
            let message = format!("the start hits, but its dlopen of {} has changed", call.path);
            EntryStatus::Miss { reason, message }
        }
        // Each call hits. Only the way in which the file identifies objects differs.
        (Ok(()) | Err(Reason::ObjectsChanged), _) => EntryStatus::Valid,
        (Err(reason), _) => reason.about(b"the bindings for dlopen").into(),
    };
    Ok((status, calls))
}
