//! Validates that a file still has the content that a snapshot was derived from.
//!
//! Equal times prove that only on the recorded file system, and only if it sets a new ctime for
//! each change. `prepare` decides the latter, and a start checks the former by the device number
//! or by the file system marker. A [`seal`] declares a file unchanged. In all other cases the
//! content digest decides.

use core::cell::OnceCell;
use core::ffi::CStr;

use forelink_format::snapshot::Snapshot;
use forelink_format::{Extent, File, Miss, Reason, Span, ValidationMethod, digest, elf};

use crate::seal;
use crate::start::{MappedProgram, ProgramSource};
use crate::system::{self, Status, Syscalls, WINDOW_SIZE};

/// Splits `extents` at each multiple of [`WINDOW_SIZE`]. A digest is chained over these ranges.
fn split_extents(extents: &[Extent]) -> impl Iterator<Item = Extent> + Clone {
    extents.iter().flat_map(|extent| {
        let end = extent.offset.saturating_add(extent.length);
        let get_boundary = move |offset: u64| (offset | (WINDOW_SIZE - 1)).min(end - 1) + 1;
        let first = Some(extent.offset).filter(|&offset| offset < end);
        core::iter::successors(first, move |&it| Some(get_boundary(it)).filter(|&it| it < end))
            .map(move |offset| Extent { offset, length: get_boundary(offset) - offset })
    })
}

/// Returns the bytes of a file with `size` bytes that one view should cover, to include the first of
/// `ranges`. Reading up to `read_capacity` bytes costs less than mapping a window.
fn choose_view(
    mut ranges: impl Iterator<Item = Extent>,
    read_capacity: u64,
    size: u64,
) -> Option<Extent> {
    /// Copying this many bytes costs as much as another system call.
    const MAX_GAP: u64 = 16 << 10;
    let mut view = ranges.next()?;
    if view.length > read_capacity {
        let offset = view.offset / WINDOW_SIZE * WINDOW_SIZE;
        return Some(Extent { offset, length: size.saturating_sub(offset).min(WINDOW_SIZE) });
    }
    for range in ranges {
        match range.offset.checked_sub(view.offset + view.length) {
            Some(gap @ ..=MAX_GAP) if view.length + gap + range.length <= read_capacity => {
                view.length += gap + range.length
            }
            _ => break,
        }
    }
    Some(view)
}

/// The digest of `extents` in `file`, which has `size` bytes. `None` if one cannot be read.
pub fn digest_file<System: Syscalls>(
    system: &System,
    file: &System::File,
    size: u64,
    extents: &[Extent],
) -> Option<u64> {
    let (mut sum, mut ranges) = (size, split_extents(extents).peekable());
    while let Some(view) = choose_view(ranges.clone(), system.get_read_capacity(), size) {
        let add_ranges = |bytes: &[u8]| {
            let get_bytes = |range: &Extent| {
                bytes
                    .get(range.offset.checked_sub(view.offset)? as usize..)?
                    .get(..range.length as usize)
            };
            // Only the end of the file keeps the first range out of the view.
            sum = digest(get_bytes(&ranges.next()?)?, sum);
            while let Some(range_bytes) = ranges.peek().and_then(get_bytes) {
                sum = digest(range_bytes, sum);
                ranges.next();
            }
            Some(())
        };
        system.view_range(file, view.offset, view.length, add_ranges).ok()??;
    }
    Some(sum)
}

/// The same as [`digest_file`], for extents that each lie in one readable segment.
fn digest_mapped_program(program: MappedProgram, size: u64, extents: &[Extent]) -> Option<u64> {
    split_extents(extents).try_fold(size, |sum, range| {
        let end = Some(range.offset + range.length).filter(|&end| end <= size)?;
        let segment = elf::loads(program.segments).find(|it| {
            it.flags & elf::PF_R != 0 && it.offset <= range.offset && end <= it.file_end()
        })?;
        let address = program.bias.wrapping_add(segment.address + (range.offset - segment.offset));
        // SAFETY: the range lies in a readable segment, and within the file's size.
        let bytes = unsafe { core::slice::from_raw_parts(address as _, range.length as usize) };
        Some(digest(bytes, sum))
    })
}

/// Opens and validates the files of one snapshot.
pub struct FileValidator<'a, System: Syscalls> {
    pub(crate) system: System,
    pub(crate) snapshot: Snapshot<'a>,
    directory: Option<(Span, System::File)>,
    /// Whether it may open files relative to their directory, which is faster.
    pub opens_directories: bool,
    /// The device of the file system marker, if that is unchanged.
    marked_device: OnceCell<Option<u64>>,
    /// Whether a file was hashed although times can prove its content. Rebuilding avoids that cost.
    pub has_outdated_times: bool,
    /// The status of the snapshot's own file. Without it, the files of a sealed one are hashed.
    pub seal: Option<Status>,
    /// Known once the program is validated.
    pub program_device: Option<u64>,
}

impl<'a, System: Syscalls> FileValidator<'a, System> {
    pub fn new(system: System, snapshot: Snapshot<'a>) -> Self {
        let marked_device = OnceCell::new();
        FileValidator {
            system,
            snapshot,
            directory: None,
            opens_directories: false,
            marked_device,
            has_outdated_times: false,
            seal: None,
            program_device: None,
        }
    }

    fn get_marked_device(&self) -> Option<u64> {
        let Snapshot { header, text, .. } = self.snapshot;
        *self.marked_device.get_or_init(|| {
            let path = Some(header.marker.string(text)).filter(|path| !path.is_empty())?;
            let status = self.system.stat_path(path).ok()?;
            (status.identity == header.marker_identity).then_some(status.device)
        })
    }

    fn do_times_prove_content(&self, file: &File, status: &Status) -> bool {
        status.identity == file.identity
            && match file.method {
                ValidationMethod::Content | ValidationMethod::Seal => false,
                ValidationMethod::Times if status.device == file.device => true,
                _ => self.get_marked_device() == Some(status.device),
            }
    }

    fn is_covered_by_seal(&self, file: &File, status: &Status) -> bool {
        file.method == ValidationMethod::Seal
            && file.identity.size == status.identity.size
            && self.seal.is_some_and(|it| seal::is_covered(&it, status))
    }

    /// Nodes that share a store each have their own copy of the system's libraries, with other inode
    /// numbers. So outside the program's file system the inode need not be the recorded one.
    fn may_be_local_copy(&self, file: &File, status: &Status) -> bool {
        let (recorded, Snapshot { files, text, .. }) = (&file.identity, self.snapshot);
        self.program_device.is_some_and(|device| device != status.device)
            && (recorded.size, recorded.modified)
                == (status.identity.size, status.identity.modified)
            && seal::has_same_links(&self.system, files, file, status, text)
    }

    /// `get_digest` returns the digest of the given extents in the live file.
    fn has_content(
        &mut self,
        file: &File,
        status: &Status,
        get_digest: impl FnOnce(&System, &[Extent]) -> Option<u64>,
    ) -> bool {
        let has_inode = file.is_replaceable == 0 && self.snapshot.header.is_sealed == 0;
        let is_candidate = match has_inode {
            true => {
                file.identity.equals_ignoring_ctime(&status.identity)
                    || self.may_be_local_copy(file, status)
            }
            false => file.identity.size == status.identity.size,
        };
        self.has_outdated_times |= has_inode && file.method != ValidationMethod::Content;
        is_candidate
            && get_digest(&self.system, file.extents.of(self.snapshot.extents))
                == Some(file.content)
    }

    pub(crate) fn validate_program(
        &mut self,
        status: &Status,
        source: &ProgramSource<System::File>,
    ) -> Result<(), Miss<'a>> {
        let file = self.snapshot.files.first().ok_or(Reason::Damaged)?;
        self.program_device = Some(status.device);
        let is_status_certain =
            !matches!(source, ProgramSource::Memory(it) if !it.is_status_certain);
        let size = status.identity.size;
        let path = file.path.string(self.snapshot.text);
        // The program's directory in the cache is named by its headers and its build id.
        let is_sealed_program = || {
            self.is_covered_by_seal(file, status)
                && self.system.stat_path(path).is_ok_and(|it| it.is_same_file(status))
        };
        let is_valid = (is_status_certain
            && (self.do_times_prove_content(file, status) || is_sealed_program()))
            || self.has_content(file, status, |system, extents| match *source {
                ProgramSource::File(opened) => digest_file(system, opened, size, extents),
                ProgramSource::Memory(program) => digest_mapped_program(program, size, extents),
            });
        if is_valid { Ok(()) } else { Err(Reason::ProgramChanged.about(path.to_bytes())) }
    }

    /// Opens and validates `files[index]`. `validated` is its status from an earlier call in this
    /// start; if that is unchanged, the file is not hashed again.
    pub fn open_file(
        &mut self,
        index: usize,
        validated: Option<&Status>,
    ) -> Result<(System::File, Status), Miss<'a>> {
        let file = self.snapshot.files.get(index).ok_or(Reason::Damaged)?;
        let path = file.path.string(self.snapshot.text);
        let unreadable = Reason::FileUnreadable.about(path.to_bytes());
        let opened = self.open_path(file, path).or(Err(unreadable))?;
        let status = self.system.stat_file(&opened).or(Err(unreadable))?;
        let is_valid = self.do_times_prove_content(file, &status)
            || validated == Some(&status)
            || (self.is_covered_by_seal(file, &status)
                && seal::digest_prefix(&self.system, &opened, file.prefix_length)
                    == Some(file.prefix_digest))
            || self.has_content(file, &status, |system, extents| {
                digest_file(system, &opened, status.identity.size, extents)
            });
        let Snapshot { header, files, text, .. } = self.snapshot;
        let earlier = files.get(..index).unwrap_or_default();
        if is_valid
            && (header.is_sealed == 0
                || seal::has_same_links(&self.system, earlier, file, &status, text))
        {
            Ok((opened, status))
        } else {
            Err(Reason::FileChanged.about(path.to_bytes()))
        }
    }

    /// Validates every file but the program.
    pub fn validate_files(&mut self) -> Result<(), Miss<'a>> {
        (1..self.snapshot.files.len()).try_for_each(|index| self.open_file(index, None).map(drop))
    }

    fn open_path(&mut self, file: &File, path: &CStr) -> system::Result<System::File> {
        if file.directory.count == 0 || !self.opens_directories {
            return self.system.open(path);
        }
        if self.directory.as_ref().is_none_or(|(span, _)| *span != file.directory) {
            self.directory = None;
            let directory_path = file.directory.string(self.snapshot.text);
            let opened = self.system.open_directory(directory_path)?;
            self.directory = Some((file.directory, opened));
        }
        // The directory's terminator has the index of the path's last slash.
        let name =
            path.to_bytes_with_nul().get(file.directory.count as usize..).unwrap_or_default();
        let name = CStr::from_bytes_with_nul(name).unwrap_or_default();
        self.system.open_in(&self.directory.as_ref().ok_or(0u32)?.1, name)
    }
}
