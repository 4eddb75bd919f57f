//! Keeps a snapshot valid when `ld.so.cache` changes only in entries that its start never reads.
//!
//! A start compares the whole file, which is the quickest check. So any new library makes every
//! snapshot stale. Each also holds a digest of the entries that its own look-ups read, and if the new
//! file gives the same digest, that one condition is rewritten and nothing is recorded again.
//!
//! The names that were looked up follow from the files that the loader opened, because a search that
//! finds no file ends the start or prints a warning, and either declines the program.

mod table;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use forelink_format::elf::DT_AUXILIARY;
use forelink_format::snapshot::{Snapshot, SnapshotDraft};
use forelink_format::{Extent, Identity, ValidationMethod, digest};

use crate::inputs::{Input, Inputs, identity, is_library_cache};
use crate::visibility::are_public;
use table::Table;

/// Enough for about 200,000 libraries.
const LARGEST: u64 = 16 << 20;

/// One version of the file.
struct Version {
    identity: Identity,
    content: u64,
    device: u64,
    method: ValidationMethod,
    is_public: bool,
    /// Absent if it is not understood.
    table: Option<Table>,
}

impl Version {
    /// `input` must have settled.
    fn read(input: &Input) -> Result<Version> {
        let identity = identity(&input.status);
        let mut bytes = vec![0; if identity.size <= LARGEST { identity.size as usize } else { 0 }];
        input.file.read_exact_at(&mut bytes, 0)?;
        let content = input.content(&[Extent { offset: 0, length: identity.size }])?;
        let is_public = are_public([&*input.file]);
        let (device, method) = (input.status.dev(), input.get_validation_method(None));
        input.ensure_same(&input.file.metadata()?)?;
        Ok(Version { identity, content, device, method, is_public, table: Table::parse(&bytes) })
    }

    /// Never zero. Who may read the file counts, since that decides who may read the snapshot.
    fn lookups(&self, files: &[forelink_format::File], text: &[u8]) -> Option<u64> {
        let paths = files.iter().skip(1).map(|file| file.path.string(text).to_bytes());
        Some(digest(&[self.is_public.into()], self.table.as_ref()?.digest(paths)).max(1))
    }
}

/// The version that was read last, which serves for all programs.
#[derive(Default)]
pub struct Latest(Mutex<Option<Arc<Version>>>);

impl Latest {
    fn at(&self, path: &Path) -> Result<Arc<Version>> {
        let now = identity(&path.metadata()?);
        let mut latest = self.0.lock().expect("no panic");
        if let Some(known) = latest.as_ref().filter(|known| known.identity == now) {
            return Ok(known.clone());
        }
        let input = Input::new(path, crate::program::open(path)?.into())?;
        input.settle()?;
        Ok(latest.insert(Version::read(&input)?.into()).clone())
    }
}

/// The value for `lookups` in the header of a draft that has its conditions.
pub fn lookups(draft: &SnapshotDraft, inputs: &Inputs) -> Result<u64> {
    // Only this kind of library may be missing without a word from the loader.
    let has_optional_library =
        |input: &Input| input.elf.as_ref().is_some_and(|elf| elf.value(DT_AUXILIARY).is_some());
    // A fixed layout is to be drawn again when it is stale.
    let is_excluded = draft.header.declined.count != 0
        || draft.header.fixed_base != 0
        || inputs.files.iter().any(has_optional_library);
    Ok(match inputs.library_cache().filter(|_| !is_excluded) {
        Some(input) => Version::read(input)?.lookups(&draft.files, &draft.text).unwrap_or(0),
        None => 0,
    })
}

pub fn renewed(snapshot: Snapshot, latest: &Latest) -> Result<Option<SnapshotDraft>> {
    let path = |file: &forelink_format::File| {
        Path::new(OsStr::from_bytes(file.path.string(snapshot.text).to_bytes()))
    };
    let index = (snapshot.files.iter())
        .position(|file| file.is_replaceable != 0 && is_library_cache(path(file)));
    let Some(index) = index.filter(|_| snapshot.header.lookups != 0) else { return Ok(None) };
    let (old, now) = (snapshot.files[index], latest.at(path(&snapshot.files[index]))?);
    if (old.identity, old.content) == (now.identity, now.content)
        || now.lookups(snapshot.files, snapshot.text) != Some(snapshot.header.lookups)
    {
        return Ok(None);
    }
    let mut draft = snapshot.to_draft();
    draft.files[index] = forelink_format::File {
        identity: now.identity,
        content: now.content,
        device: now.device,
        method: now.method,
        ..old
    };
    let whole = draft.extents.get_mut(old.extents.start as usize).context("it has no extent")?;
    whole.length = now.identity.size;
    Ok(Some(draft))
}
