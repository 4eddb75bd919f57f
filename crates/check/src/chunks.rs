//! Reads the words that are stored outside a snapshot's tables, and compares their checksums.

use forelink_format::name::PART_SUFFIX;
use forelink_format::patch::{Chunk, Patch, Tables};
use forelink_format::snapshot::Snapshot;
use forelink_format::{Miss, Reason};

use crate::lookup::{Entry, ProgramDirectory};
use crate::system::Syscalls;

/// Calls `apply` for each chunk in order.
///
/// `snapshot_file` has been read up to the end of its tables. `open_shared_directory` opens the
/// directory of the shared patch files. `buffer` is aligned to eight, and any chunk fits in it.
pub fn read_chunks<'a, System: Syscalls>(
    system: &System,
    snapshot: &Snapshot,
    snapshot_file: &System::File,
    open_shared_directory: impl FnOnce() -> Result<ProgramDirectory<'a>, Miss<'a>>,
    buffer: &mut [u8],
    mut apply: impl FnMut(&[Patch], Tables),
) -> Result<(), Reason> {
    // A missing shared file leaves its snapshot incomplete, not unprepared.
    let convert = |reason| if reason == Reason::NotPrepared { Reason::Damaged } else { reason };
    let has_shared_files = snapshot.chunks.iter().any(|chunk| chunk.part != Chunk::OWN);
    let directory = has_shared_files.then(open_shared_directory).transpose();
    let directory = directory.map_err(|miss| convert(miss.reason))?;
    let mut shared: Option<Entry<System::File>> = None;
    for chunk in snapshot.chunks {
        shared = shared.filter(|entry| entry.variant == chunk.part);
        if let Some(directory) = &directory
            && shared.is_none()
            && chunk.part != Chunk::OWN
        {
            shared = Some(directory.open_entry(system, chunk.part, PART_SUFFIX).map_err(convert)?);
        }
        let file = shared.as_ref().map_or(snapshot_file, |entry| &entry.file);
        let bytes = buffer.get_mut(..chunk.size()).and_then(|it| system.read(file, it).ok());
        let tables = bytes.and_then(|bytes| chunk.open(bytes)).ok_or(Reason::Damaged)?;
        apply({ chunk.patches }.of(snapshot.patches), tables);
    }
    Ok(())
}
