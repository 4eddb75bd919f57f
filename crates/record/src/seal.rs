//! Turns snapshots into sealed ones, which hold no inode number, device or time.
//!
//! `forelink_check::seal` has the rules by which a start finds and validates them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use forelink_check::seal::{digest_prefix, get_sealed_name};
use forelink_check::start::PROGRAM_LINK;
use forelink_check::system::{Descriptor, PathBuffer, Status, Syscalls};
use forelink_format::elf::{PT_NOTE, Segment};
use forelink_format::name::{SNAPSHOT_SUFFIX, TARGET_SUFFIX};
use forelink_format::snapshot::{Snapshot, SnapshotDraft};
use forelink_format::{Extent, Identity, ProbeKind, SearchDirectory, Span, ValidationMethod};
use forelink_model::StartKey;
use zerocopy::IntoBytes;

use crate::elf::ElfFile;
use crate::entry::{copy_aligned, open_program};
use crate::loader::Loader;
use crate::simulated_start::{KERNEL, SimulatedStart};

/// Up to this size, a start compares all of a file. That takes a few microseconds.
const SMALL_FILE_SIZE: u64 = 20 << 10;
/// A build id counts if it lies in this many leading bytes, as it does in a linker's output.
const MAX_PREFIX_LENGTH: u64 = 4096;
/// Linkers compute at least this many bytes, so a shorter build id is a constant.
const MIN_BUILD_ID_LENGTH: usize = 8;

pub struct SealedSnapshot {
    pub bytes: Vec<u8>,
    /// The ELF files that each start has to hash, since they have no build id.
    pub hashed_paths: Vec<PathBuf>,
    /// Starts with the same name need target files.
    pub name: SealedName,
    /// The content of its target file.
    pub target: Vec<u8>,
    /// Whether it depends on the working directory or the program's real path.
    pub needs_target: bool,
}

/// The program's directory in the cache, and the variant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SealedName(PathBuf, u64);

impl SealedName {
    /// Returns the paths of the target file and the snapshot, relative to the cache.
    pub fn get_paths(&self, target_index: Option<u64>) -> [PathBuf; 2] {
        let name = get_sealed_name(self.1, target_index);
        [TARGET_SUFFIX, SNAPSHOT_SUFFIX].map(|suffix| self.0.join(format!("{name:016x}{suffix}")))
    }
}

/// `stored` is a snapshot that is valid for the start `key`.
pub fn seal_snapshot(key: &StartKey, loader: &Loader, stored: &[u8]) -> Result<SealedSnapshot> {
    let aligned = copy_aligned(stored);
    let snapshot = Snapshot::parse(aligned.as_bytes()).map_err(|it| anyhow!(it.text()))?;
    let mut draft = snapshot.to_draft();
    let hashed_paths = seal_files(&mut draft)?;
    // A directory's times and listing are the build machine's, so a start probes each name.
    for directory in &mut draft.directories {
        let SearchDirectory { path, absent_names, .. } = *directory;
        *directory = SearchDirectory { path, absent_names, ..SearchDirectory::default() };
    }
    let header = &mut draft.header;
    (header.is_sealed, header.program) = (1, draft.files[0].identity);
    (header.marker, header.marker_identity) = (Span::default(), Identity::default());
    // A renewal would give the file new times, and so extend the seal to later changes.
    header.lookups = 0;
    let mut bytes = draft.to_bytes();
    bytes.extend(&stored[bytes.len()..]);

    let find_expected = |kind, path: &[u8]| {
        let get_text = |span: Span| span.string(snapshot.text).to_bytes();
        let probe = snapshot.probes.iter().find(|it| it.kind == kind && get_text(it.path) == path);
        probe.map_or(&[][..], |probe| get_text(probe.expected))
    };
    let program = open_program(key)?;
    let directory = find_expected(ProbeKind::WorkingDirectory, b"");
    let real_path = find_expected(ProbeKind::Link, PROGRAM_LINK.to_bytes());
    let target = [program.path.as_os_str().as_bytes(), directory, real_path, b""].join(&0);
    ensure!(target.len() <= size_of::<PathBuffer>(), "its paths are too long to be sealed");
    let start = SimulatedStart::new(&program, &key.variables, loader.digest)?.on_machine(loader);
    Ok(SealedSnapshot {
        bytes,
        hashed_paths,
        name: SealedName(program.get_cache_directory(), start.get_start().get_sealed_variant()),
        target,
        needs_target: !directory.is_empty() || !real_path.is_empty(),
    })
}

/// Returns the ELF files that have no build id.
fn seal_files(draft: &mut SnapshotDraft) -> Result<Vec<PathBuf>> {
    let (mut hashed_paths, mut statuses) = (Vec::new(), Vec::new());
    for (index, file) in draft.files.iter_mut().enumerate() {
        let c_path = file.path.string(&draft.text);
        let path = Path::new(OsStr::from_bytes(c_path.to_bytes()));
        let describe_failure = || format!("cannot read {}", path.display());
        let opened = Descriptor::open(c_path).ok().with_context(describe_failure)?;
        let status = KERNEL.stat_file(&opened).ok().with_context(describe_failure)?;
        let is_small = status.identity.size <= SMALL_FILE_SIZE;
        let elf = ElfFile::parse(Arc::new(crate::program::open(path)?)).ok();
        let prefix_length = match &elf {
            // A start cannot read the program's file, and hashes a small one in memory.
            _ if is_small => Some(status.identity.size).filter(|_| index != 0),
            Some(elf) => find_build_id_end(elf)?,
            None => None,
        };
        hashed_paths
            .extend((!is_small && elf.is_some() && prefix_length.is_none()).then(|| path.into()));
        file.method = prefix_length.map_or(ValidationMethod::Content, |_| ValidationMethod::Seal);
        file.prefix_length = prefix_length.unwrap_or(0);
        file.prefix_digest =
            digest_prefix(&KERNEL, &opened, file.prefix_length).with_context(describe_failure)?;
        (file.identity, file.device) =
            (Identity { size: file.identity.size, ..Identity::default() }, 0);
        statuses.push(status);
    }
    number_duplicates(&mut draft.files[1..], &statuses[1..]);
    Ok(hashed_paths)
}

/// Gives the files that could be hard links to each other numbers in place of their inodes.
fn number_duplicates(files: &mut [forelink_format::File], statuses: &[Status]) {
    let mut groups = HashMap::<_, Vec<usize>>::new();
    for (index, file) in files.iter().enumerate() {
        groups.entry((file.identity.size, file.prefix_digest)).or_default().push(index);
    }
    for group in groups.values().filter(|group| group.len() > 1) {
        for &index in group {
            let first = group.iter().find(|&&it| statuses[it].is_same_file(&statuses[index]));
            files[index].identity.inode = 1 + *first.expect("it is in its group") as u64;
        }
    }
}

/// Returns the offset at which the headers and the build id have ended, if `elf` has one.
fn find_build_id_end(elf: &ElfFile) -> Result<Option<u64>> {
    let headers_end = elf.header.segments_offset + elf.segments.as_bytes().len() as u64;
    let is_leading_note = |it: &&Segment| it.kind == PT_NOTE && it.file_end() <= MAX_PREFIX_LENGTH;
    // A program's key covers a note only if it is mapped at its file offset.
    let first_load = forelink_format::elf::loads(&elf.segments).next().copied();
    let is_mapped = |note: &&Segment| {
        first_load.is_some_and(|it| it.offset == 0 && note.address == it.address + note.offset)
    };
    for note in elf.segments.iter().filter(is_leading_note).filter(is_mapped) {
        let bytes: Vec<u8> =
            elf.read_extent(Extent { offset: note.offset, length: note.file_size })?;
        let alignment = if note.alignment == 8 { 8 } else { 4 };
        if has_build_id(&bytes, alignment) && headers_end <= MAX_PREFIX_LENGTH {
            return Ok(Some(note.file_end().max(headers_end)));
        }
    }
    Ok(None)
}

fn has_build_id(notes: &[u8], alignment: u64) -> bool {
    use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
    use object::{NativeEndian, read::elf::NoteIterator};
    let endian = NativeEndian::default();
    let notes = NoteIterator::<FileHeader64<NativeEndian>>::new(endian, alignment, notes);
    notes.into_iter().flatten().map_while(Result::ok).any(|note| {
        (note.name(), note.n_type(endian)) == (ELF_NOTE_GNU, NT_GNU_BUILD_ID)
            && note.desc().len() >= MIN_BUILD_ID_LENGTH
    })
}
