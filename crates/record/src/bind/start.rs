//! The bindings of a start. The loader does all that they do not cover, so they also serve where a
//! snapshot is declined.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use forelink_format::digest;
use forelink_format::name::BINDINGS_SUFFIX;
use forelink_model::StartKey;

use super::file::{read_stored_file, record_file};
use super::session::Session;
use super::tables::{Kind, Tables};
use crate::entry::{BuiltEntry, EntryStatus};
use crate::loader::Loader;
use crate::{Declined, decline};

pub fn build_bindings(key: &StartKey, loader: &Loader) -> Result<BuiltEntry> {
    let lists = key.variables.iter().filter_map(|it| it.as_bytes().strip_prefix(b"LD_PRELOAD="));
    let preloads = lists.flat_map(|list| list.split(|byte| b": ".contains(byte)));
    let preloads: Vec<&[u8]> = preloads.filter(|name| !name.is_empty()).collect();
    let tables = Tables::new(false);
    let entry = record_file(key, loader, BINDINGS_SUFFIX, tables, |subject, inputs, tables| {
        let mut record_start = |bind_now| {
            let session = Session::start(subject, inputs, bind_now)?;
            tables.add(&session, Kind::Start(&preloads)).map(drop)
        };
        // Later loads only append to the global scope, so a function that is found now would be
        // found in the same object at its first call. If one exists nowhere, all stay lazy.
        match record_start(true) {
            Err(error) if error.is::<Declined>() => record_start(false),
            result => result,
        }
    })?;
    if entry.files.is_empty() {
        decline!("it loads nothing");
    }
    Ok(entry)
}

/// Returns the [`digest_bindings`] of the file that the start would open and trust, if there is one.
pub fn digest_stored_bindings(cache: &Path, key: &StartKey) -> Result<Option<u64>> {
    let stored = read_stored_file(cache, key, BINDINGS_SUFFIX)?;
    Ok(stored.ok().map(|stored| digest_bindings(stored.get_bytes())))
}

/// Digests the `bytes` of a bindings file and forelink's version, since another version can record
/// other bindings in the same format.
pub fn digest_bindings(bytes: &[u8]) -> u64 {
    digest(bytes, digest(env!("CARGO_PKG_VERSION").as_bytes(), 0))
}

/// Returns whether the start's bindings would hit. Only the loader knows which files it would find,
/// so if there are any, the start is recorded again. That recording is returned too.
pub fn inspect_bindings(
    cache: &Path,
    key: &StartKey,
    loader: &Loader,
) -> Result<(EntryStatus, Option<BuiltEntry>)> {
    let stored = match read_stored_file(cache, key, BINDINGS_SUFFIX)? {
        Ok(stored) => stored,
        Err(status) => return Ok((status, None)),
    };
    let fresh = build_bindings(key, loader)?;
    let comparison = stored.compare(&fresh.files[0].bytes);
    Ok((comparison.map_or_else(Into::into, |()| EntryStatus::Valid), Some(fresh)))
}
