//! What distinguishes one start from another: the program, the loader's variables and the machine.

use core::ffi::CStr;

use forelink_format::digest;
use forelink_format::elf::{self, Segment};
use linux_raw_sys::auxvec::*;
use zerocopy::IntoBytes;

use crate::arch;
use crate::system::{self, Descriptor, PathBuffer, Status, Syscalls};
use crate::variables::digest_all_variables;
pub use crate::variables::{is_loader_variable, variables_digest};

/// The link that ld.so reads to expand the program's `$ORIGIN`.
pub const PROGRAM_LINK: &CStr = c"/proc/self/exe";

/// A start that is about to happen, or a simulated one.
pub struct Start<'a, Variables, File = Descriptor> {
    pub program: Status,
    pub program_source: ProgramSource<'a, File>,
    /// Yields the loader's variables as `NAME=value`.
    pub variables: Variables,
    /// From [`get_machine_digest`].
    pub machine_digest: u64,
    pub loader_digest: u64,
    /// True unless the stack limit is so high that mappings go below a movable program.
    pub program_is_below_loader: bool,
}

/// Where the checks read the program's content.
pub enum ProgramSource<'a, File> {
    /// In a simulated start.
    File(&'a File),
    /// In the starting process. Opening and closing its file would release the record locks that
    /// the process holds on it.
    Memory(MappedProgram),
}

/// The program as the kernel mapped it.
#[derive(Clone, Copy)]
pub struct MappedProgram {
    pub(crate) bias: u64,
    pub(crate) segments: &'static [Segment],
    /// False if [`Start::program`] comes from a path, which may lead to another file by now.
    pub(crate) is_status_certain: bool,
}

impl MappedProgram {
    /// # Safety
    /// The loadable `segments` must be mapped at `bias` for the life of the result.
    pub unsafe fn new(bias: u64, segments: &'static [Segment], is_status_certain: bool) -> Self {
        MappedProgram { bias, segments, is_status_certain }
    }
}

impl<'a, Variables: Iterator<Item = &'a [u8]> + Clone, File> Start<'_, Variables, File> {
    /// Names this start's snapshot in the program's directory. The working directory's inode and
    /// the program's real path are given only for a snapshot that depends on them.
    pub fn get_variant(&self, directory_inode: Option<u64>, real_path: Option<&[u8]>) -> u64 {
        let inputs = [
            self.program.identity.inode,
            self.program_is_below_loader.into(),
            self.machine_digest,
            directory_inode.unwrap_or(0),
            real_path.map_or(0, |path| digest(path, 0)),
        ];
        digest(inputs.as_bytes(), digest_all_variables(self.variables.clone()))
    }

    /// The same for a sealed snapshot, whose name must survive a change of all inode numbers.
    pub fn get_sealed_variant(&self) -> u64 {
        let inputs =
            [self.program.identity.size, self.program_is_below_loader.into(), self.machine_digest];
        digest(inputs.as_bytes(), digest_all_variables(self.variables.clone()))
    }

    /// What [`PROGRAM_LINK`] holds for the program.
    pub fn get_real_path<'b>(
        &self,
        system: &impl Syscalls<File = File>,
        buffer: &'b mut PathBuffer,
    ) -> system::Result<&'b [u8]> {
        match self.program_source {
            ProgramSource::File(file) => system.get_real_path(file, buffer),
            ProgramSource::Memory(_) => system.read_link(PROGRAM_LINK, buffer),
        }
    }
}

pub fn auxiliary_value(vector: &[[u64; 2]], kind: u32) -> Option<u64> {
    vector.iter().find(|entry| entry[0] == u64::from(kind)).map(|entry| entry[1])
}

/// Names a program's directory in the cache, from its program headers and its notes (the build id).
///
/// `note` gives a note segment's bytes. Only those that ld.so reads anyway are asked for.
pub fn program_key<'a>(segments: &[Segment], mut note: impl FnMut(&Segment) -> &'a [u8]) -> u64 {
    let is_mapped = |note: &Segment| {
        let first = elf::loads(segments)
            .next()
            .filter(|load| load.offset == 0 && load.flags & elf::PF_R != 0);
        first.is_some_and(|load| {
            note.address == load.address.wrapping_add(note.offset)
                && note.file_end() <= load.file_size.min(4096)
        })
    };
    let notes =
        segments.iter().filter(|segment| segment.kind == elf::PT_NOTE && is_mapped(segment));
    notes.fold(digest(segments.as_bytes(), 0), |key, segment| digest(note(segment), key))
}

/// The same from the first page of the program's file.
pub fn file_key(segments: &[Segment], first_page: &[u8]) -> u64 {
    program_key(segments, |note| {
        first_page.get(note.offset as usize..note.file_end() as usize).unwrap_or_default()
    })
}

/// This process's vDSO.
///
/// # Safety
/// `vector` must be this process's own.
pub unsafe fn vdso(vector: &[[u64; 2]]) -> &'static [u8] {
    let Some(base) = auxiliary_value(vector, AT_SYSINFO_EHDR) else { return &[] };
    // SAFETY: the kernel maps the whole vDSO, at least a page, for the life of the process.
    let bytes = |length| unsafe { core::slice::from_raw_parts(base as *const u8, length) };
    let end = elf::headers(bytes(4096)).and_then(|(_, segments)| elf::loads(segments).next_back());
    bytes(end.map_or(0, |last| last.file_end() as usize))
}

/// Describes the processor and the kernel as far as glibc sees them. A reboot changes nothing.
///
/// # Safety
/// `vector` must be this process's own.
pub unsafe fn get_machine_digest(vector: &[[u64; 2]]) -> u64 {
    // SAFETY: guaranteed by the caller.
    digest_machine(arch::get_processor_digest(), unsafe { vdso(vector) }, vector)
}

pub fn digest_machine(processor_digest: u64, vdso: &[u8], vector: &[[u64; 2]]) -> u64 {
    let entries = vector.iter().filter(|entry| !is_per_process(entry[0] as u32));
    entries.fold(digest(vdso, processor_digest), |sum, entry| digest(entry.as_bytes(), sum))
}

/// Whether the auxiliary vector's entry of type `kind` is an address or an id, or follows from the
/// program. All others, known or not, describe the machine.
pub fn is_per_process(kind: u32) -> bool {
    matches!(
        kind,
        AT_PHDR
            | AT_PHNUM
            | AT_BASE
            | AT_ENTRY
            | AT_UID
            | AT_EUID
            | AT_GID
            | AT_EGID
            | AT_PLATFORM
            | AT_RANDOM
            | AT_EXECFN
            | AT_SYSINFO_EHDR
    )
}
