//! Stores the conditions under which a snapshot is valid.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use forelink_format::elf::{PF_R, loads};
use forelink_format::snapshot::SnapshotDraft;
use forelink_format::{Extent, File, Probe, Span};

use super::directories::add_search_directories;
use super::resolvers::copied_data;
use crate::elf::{ElfFile, merge_extents};
use crate::file_system::Marker;
use crate::inputs::{Input, Inputs, identity};
use crate::machine::page_size;
use crate::record::{Recording, Subject};

/// Opening a directory pays once this many consecutive files are opened relative to it.
const MIN_FILES_PER_DIRECTORY: usize = 6;

/// `recording` is `None` for a declined program.
pub fn add_conditions(
    draft: &mut SnapshotDraft,
    subject: Subject,
    inputs: &Inputs,
    recording: Option<&Recording>,
    marker: Option<Marker>,
) -> Result<()> {
    let header = &mut draft.header;
    header.program = identity(&inputs.files[0].status);
    header.loader_digest = subject.loader.digest;
    header.machine_digest = subject.loader.get_machine_digest()?;
    header.stat_call = subject.loader.stat_call()?;
    header.loader_size = subject.loader.end as u32;
    if let Some(recording) = recording {
        header.vdso_is_in_loader = recording.bases.vdso_is_in_loader(subject.loader.end).into();
        header.resolver_arguments = recording.resolver_arguments;
        header.loader_calls_pread = recording.calls_pread.into();
    }
    if let Some(marker) = &marker {
        header.marker = Span::append_string(&mut draft.text, marker.path.as_os_str().as_bytes());
        header.marker_identity = marker.identity;
    }
    let variables =
        subject.variables.iter().flat_map(|it| it.as_bytes().iter().copied().chain([0]));
    header.variables = Span::append(&mut draft.text, variables);

    add_files(draft, inputs, marker.as_ref())?;
    for probe in add_search_directories(draft, inputs.get_minimal_probes()) {
        let path = Span::append_string(&mut draft.text, probe.path.as_os_str().as_bytes());
        let expected = Span::append_string(&mut draft.text, &probe.expected);
        draft.probes.push(Probe { kind: probe.kind, errno: probe.errno, path, expected });
    }
    // A loader that keeps the file mapped also keeps its size, and pointers to its extensions.
    if recording.is_some_and(|it| !it.keeps_library_cache) {
        draft.header.lookups = crate::library_cache::lookups(draft, inputs)?;
    }
    // Everything has been read by now, so this covers all of it.
    inputs.files.iter().try_for_each(|input| input.ensure_same(&input.file.metadata()?))
}

fn add_files(draft: &mut SnapshotDraft, inputs: &Inputs, marker: Option<&Marker>) -> Result<()> {
    let copied = copied_data(inputs, (0..inputs.files.len()).collect())?;
    let mut directories = HashMap::new();
    for neighbours in inputs.files.chunk_by(|one, next| get_directory(one) == get_directory(next)) {
        let name = get_directory(&neighbours[0]);
        let directory = match neighbours.len() >= MIN_FILES_PER_DIRECTORY && !name.is_empty() {
            true => *directories
                .entry(name)
                .or_insert_with(|| Span::append_string(&mut draft.text, name)),
            false => Span::default(),
        };
        for input in neighbours {
            let index = draft.files.len();
            let copied = copied.iter().filter(|it| it.0 == index).map(|it| it.1);
            let extents = match &input.elf {
                None => vec![Extent { offset: 0, length: input.status.len() }],
                Some(elf) if index == 0 => clip_to_segments(elf, get_extents(input, elf, copied)),
                Some(elf) => get_extents(input, elf, copied),
            };
            draft.files.push(File {
                path: Span::append_string(&mut draft.text, input.path.as_os_str().as_bytes()),
                directory,
                identity: identity(&input.status),
                device: input.status.dev(),
                method: input.get_validation_method(marker),
                is_replaceable: input.elf.is_none().into(),
                content: input.content(&extents)?,
                extents: Span::append(&mut draft.extents, extents),
                ..File::default()
            });
        }
    }
    Ok(())
}

/// The bytes that the snapshot is derived from. All others are mapped from the file at each start,
/// so they cannot be stale.
fn get_extents(input: &Input, elf: &ElfFile, copied: impl Iterator<Item = Extent>) -> Vec<Extent> {
    let extents = elf.linking_extents().into_iter().chain(elf.data_extents(page_size()));
    merge_extents(extents.chain(copied).chain(input.examined.iter().copied()).collect())
}

/// A start hashes the program in memory, where only its readable segments are.
fn clip_to_segments(elf: &ElfFile, extents: Vec<Extent>) -> Vec<Extent> {
    let segments = loads(&elf.segments).filter(|segment| segment.flags & PF_R != 0);
    let clipped = segments.flat_map(|segment| {
        extents.iter().map(|extent| {
            let offset = extent.offset.max(segment.offset);
            let end = (extent.offset + extent.length).min(segment.file_end());
            Extent { offset, length: end.saturating_sub(offset) }
        })
    });
    clipped.filter(|extent| extent.length != 0).collect()
}

/// The path up to its last slash.
fn get_directory(input: &Input) -> &[u8] {
    let path = input.path.as_os_str().as_bytes();
    &path[..memchr::memrchr(b'/', path).unwrap_or(0)]
}
