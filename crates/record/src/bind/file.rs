//! Records a bindings file, and finds the stored one of the same name.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use forelink_check::start::variables_digest;
use forelink_model::{EntryFile, StartKey};

use super::stored::StoredBindings;
use super::tables::Tables;
use crate::entry::{BuildFailure, BuiltEntry, EntryStatus, open_program};
use crate::inputs::Inputs;
use crate::inspect::check_entry_file;
use crate::loader::Loader;
use crate::record::{Pin, Subject};

fn get_variant(key: &StartKey) -> u64 {
    variables_digest(key.variables.iter().map(|variable| variable.as_bytes()))
}

/// Builds the file that ends in `suffix` from the loads that `add_loads` adds to `tables`. The entry
/// has no file if there is no load.
pub(super) fn record_file(
    key: &StartKey,
    loader: &Loader,
    suffix: &str,
    mut tables: Tables,
    add_loads: impl FnOnce(Subject, &mut Inputs, &mut Tables) -> Result<()>,
) -> Result<BuiltEntry> {
    let (_pin, program) = (Pin::to(None)?, open_program(key)?);
    let mut inputs = Inputs::new(&program)?;
    let subject = Subject { program: &program, loader, variables: &key.variables };
    add_loads(subject, &mut inputs, &mut tables).map_err(|it| BuildFailure::wrap(it, &inputs))?;
    // Everything has been read by now.
    inputs.files.iter().try_for_each(|input| input.ensure_same(&input.file.metadata()?))?;
    let (mut draft, bodies) = tables.finish();
    draft.header.stat_call = loader.stat_call()?;
    draft.header.seal = draft.header.seal_for(loader.digest);
    let mut entry = BuiltEntry::from_inputs(key, &inputs);
    // The name of a bindings file is the same in each working directory.
    entry.depends_on_directory = false;
    if let Some(first_load) = draft.loads.first() {
        entry.library_count = first_load.local_count as usize - 1;
        entry.load_keys = draft.loads.iter().map(|load| load.key).collect();
        let path = program.entry(get_variant(key), suffix);
        let bytes = super::stored::serialize_bindings(draft, &bodies);
        entry.files.push(EntryFile { path, bytes, is_public: entry.is_public });
    }
    Ok(entry)
}

/// Reads the file that the runtime would open, or returns why it would open none.
pub(super) fn read_stored_file(
    cache: &Path,
    key: &StartKey,
    suffix: &str,
) -> Result<Result<StoredBindings, EntryStatus>> {
    let (program, variant) = (open_program(key)?, get_variant(key));
    if let Err(miss) = check_entry_file(cache, &program, variant, suffix) {
        return Ok(Err(miss.into()));
    }
    StoredBindings::read(&cache.join(program.entry(variant, suffix)))
}
