//! The program, as the kernel mapped it.

use core::slice;

use forelink_check::start::{MappedProgram, PROGRAM_LINK, ProgramSource, program_key};
use forelink_check::system::{Descriptor, Kernel, Status, Syscalls};
use forelink_format::elf::{self, Dynamic, Segment};
use linux_raw_sys::auxvec::{AT_PHDR, AT_PHNUM};
use linux_raw_sys::errno::ENOENT;
use zerocopy::FromBytes;

use crate::link_map::dynamic_entries;
use crate::stack::{Stack, string};

#[derive(Clone, Copy)]
pub struct Program {
    pub bias: u64,
    pub segments: &'static [Segment],
}

impl Program {
    pub fn from_stack(stack: &Stack) -> Option<Program> {
        let table = Some(stack.auxiliary(AT_PHDR) as *const Segment)
            .filter(|it| it.is_aligned() && !it.is_null())?;
        // SAFETY: the auxiliary vector says that they are there, and ld.so would read them too.
        let segments = unsafe { slice::from_raw_parts(table, stack.auxiliary(AT_PHNUM) as usize) };
        let bias = (table as u64).wrapping_sub(elf::find(segments, elf::PT_PHDR)?.address);
        Some(Program { bias, segments })
    }

    pub fn get_key(&self) -> u64 {
        // SAFETY: only notes in the program's first mapped page are requested.
        program_key(self.segments, |note| unsafe {
            let address = self.bias.wrapping_add(note.address);
            slice::from_raw_parts(address as *const u8, note.file_size as usize)
        })
    }

    /// Returns the status of its file. Without `/proc` that comes from the path given to `execve`,
    /// and the checks then compare the mapped content.
    pub fn stat_file(
        &self,
        kernel: &Kernel,
        stack: &Stack,
    ) -> Option<(Status, ProgramSource<'static, Descriptor>)> {
        let (status, is_status_certain) = match kernel.stat_path(PROGRAM_LINK) {
            Err(ENOENT) => (kernel.stat_path(stack.executed_path()), false),
            status => (status, true),
        };
        // SAFETY: the program stays mapped for the life of the process.
        let mapped = unsafe { MappedProgram::new(self.bias, self.segments, is_status_certain) };
        Some((status.ok()?, ProgramSource::Memory(mapped)))
    }

    pub fn get_interpreter_path(&self) -> Option<&'static core::ffi::CStr> {
        let address = elf::find(self.segments, elf::PT_INTERP)?.address;
        // SAFETY: ld.so reads the same string.
        Some(unsafe { string(self.bias.wrapping_add(address)) })
    }

    /// Like ld.so, it takes the last one.
    fn find_dynamic_segment(&self) -> Option<&'static Segment> {
        self.segments.iter().rfind(|it| it.kind == elf::PT_DYNAMIC)
    }

    pub fn get_dynamic_entries(&self) -> &'static [Dynamic] {
        let segment = self.find_dynamic_segment();
        // SAFETY: ld.so reads the same entries.
        unsafe { dynamic_entries(segment.map_or(0, |it| self.bias.wrapping_add(it.address))) }
    }

    /// Whether an address with the bias added differs from every other value in a dynamic section.
    /// That is so unless an emulator has mapped a movable program at a low address.
    pub fn has_distinct_bias(&self) -> bool {
        self.bias == 0 || self.bias >= self.get_end().max(1 << 32)
    }

    /// Returns the same entries as they are in `file`, or `None` if that is another program's file,
    /// such as a preloader's.
    pub fn find_dynamic_entries<'f>(&self, file: &'f [u8]) -> Option<&'f [Dynamic]> {
        let segment = self.find_dynamic_segment()?;
        let (bytes, live) = (file.get(segment.offset as usize..)?, self.get_dynamic_entries());
        let (entries, _) = <[Dynamic]>::ref_from_prefix_with_elems(bytes, live.len()).ok()?;
        entries.iter().zip(live).all(|(one, other)| one.tag == other.tag).then_some(entries)
    }

    fn get_end(&self) -> u64 {
        elf::loads(self.segments).map(Segment::end).max().unwrap_or(0)
    }

    /// Undoes what ld.so writes into the dynamic section: the bias in some entries, and `DT_DEBUG`.
    /// Closing the program's file would release the process's record locks on it, so `file_entries`
    /// is only for a program without a [distinct bias](Program::has_distinct_bias).
    ///
    /// # Safety
    /// ld.so must not have protected the section.
    pub unsafe fn rewind(&self, file_entries: Option<&[Dynamic]>) {
        let entries = self.get_dynamic_entries();
        let (table, count, end) = (entries.as_ptr() as u64, entries.len(), self.get_end());
        for index in 0..count {
            let entry = (table as *mut Dynamic).wrapping_add(index);
            // SAFETY: an entry is written only if ld.so has written it, so its page is writable.
            unsafe {
                let Dynamic { tag, value } = entry.read_volatile();
                let inferred = match value.wrapping_sub(self.bias) {
                    _ if tag == elf::DT_DEBUG => 0,
                    address if address < end => address,
                    _ => value,
                };
                let original =
                    file_entries.and_then(|it| it.get(index)).map_or(inferred, |it| it.value);
                if original != value {
                    entry.write_volatile(Dynamic { tag, value: original });
                }
            }
        }
    }
}
