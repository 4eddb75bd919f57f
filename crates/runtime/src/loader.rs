//! The ld.so that is mapped in this process.

use core::slice;

use forelink_check::arch::{ENTRY_CODE, decode_loader_entry, page_size};
use forelink_check::system::{self, Descriptor};
use forelink_format::elf::{self, Dynamic, FileHeader, Segment, Symbol};
use forelink_format::name::{AUDIT_VARIABLE, Audit};
use linux_raw_sys::general::{MAP_DENYWRITE, MAP_FIXED};

use crate::arch;
use crate::memory::{Mapping, WRITABLE};
use crate::policy::CallPolicy;
use crate::stack::{Stack, string};

/// A loader's headers and build id lie within this many bytes.
pub const MAX_HEADERS_SIZE: usize = 1024;

#[derive(Clone, Copy)]
pub struct Loader {
    pub base: u64,
    header: &'static FileHeader,
    segments: &'static [Segment],
}

impl Loader {
    /// # Safety
    /// A dynamic loader must be mapped at `base`.
    pub unsafe fn at(base: u64) -> Option<Loader> {
        // SAFETY: its first page holds its headers.
        let (header, segments) =
            elf::headers(unsafe { slice::from_raw_parts(base as *const u8, 4096) })?;
        Some(Loader { base, header, segments })
    }

    /// Maps a loader as the kernel would. `bytes` is the content of `file`.
    pub fn load(policy: &CallPolicy, file: &Descriptor, bytes: &[u8]) -> Option<Loader> {
        let (page, segments) = (page_size(), elf::loads(elf::headers(bytes)?.1));
        let size = segments.clone().next_back()?.end();
        let reservation = Mapping::new(policy, 0, size, WRITABLE, None).ok()?;
        reservation.convert_to_reservation();
        for segment in segments {
            let lead = segment.address % page;
            let start = reservation.address + segment.address - lead;
            let (filled, protection) = (lead + segment.file_size, segment.protection());
            let source = Some((file, segment.offset - lead));
            // SAFETY: all of it lies in the reservation.
            unsafe {
                if segment.is_writable() {
                    system::map(start, lead + segment.memory_size, protection, MAP_FIXED, None)
                        .ok()?;
                }
                system::map(start, filled, protection, MAP_FIXED | MAP_DENYWRITE, source).ok()?;
                if segment.is_writable() {
                    let bss_start = (start + filled) as *mut u8;
                    bss_start.write_bytes(0, (filled.next_multiple_of(page) - filled) as usize);
                }
            }
        }
        // SAFETY: it has just been mapped, and stays so.
        unsafe { Loader::at(reservation.leak()) }
    }

    pub fn entry(&self) -> u64 {
        self.base + self.header.entry
    }

    /// Lets the stock loader do the whole start.
    pub fn enter(&self, stack: &Stack) -> ! {
        // SAFETY: the entry point expects the kernel's stack, and the loader's data is untouched.
        unsafe { arch::jump(self.entry(), stack.address, 0) }
    }

    /// Lets the stock loader do the start, and calls `then` before the first constructor. The
    /// loader does not see an `LD_AUDIT` that names the runtime, which the program must still see.
    pub fn start(&self, stack: &Stack, then: impl FnOnce()) -> ! {
        let Some((load, resume)) = self.stages() else { arch::trap() };
        let ours = stack.values(AUDIT_VARIABLE).find(|value| Audit::parse(value).is_some());
        let initial = ours.map(|it| (it.as_ptr() as usize - 1 - AUDIT_VARIABLE.len()) as *mut u8);
        // SAFETY: the variable's name is on the stack, and these are the steps of ld.so's own entry.
        unsafe {
            initial.inspect(|initial| initial.write_volatile(b'l'));
            let entry = core::mem::transmute::<u64, extern "C" fn(u64) -> u64>(load)(stack.address);
            initial.inspect(|initial| initial.write_volatile(b'L'));
            then();
            arch::jump(resume, stack.address, entry)
        }
    }

    /// The addresses of `_dl_start`, and of the code that follows the call of it.
    pub fn stages(&self) -> Option<(u64, u64)> {
        // SAFETY: the entry point is in mapped code, and more code follows it.
        let (load, resume) =
            decode_loader_entry(unsafe { &*(self.entry() as *const [u8; ENTRY_CODE]) })?;
        Some((self.entry().wrapping_add_signed(load), self.entry() + resume))
    }

    /// Its first bytes: the ELF header, the program headers, and the notes with the build id.
    pub fn get_headers(&self) -> &'static [u8] {
        let notes = self.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE);
        let headers_end = self.segments.as_ptr_range().end as u64 - self.base;
        let ends = notes.map(Segment::file_end).filter(|&end| end <= MAX_HEADERS_SIZE as u64);
        // SAFETY: the first page is mapped.
        unsafe {
            slice::from_raw_parts(self.base as *const u8, ends.fold(headers_end, u64::max) as usize)
        }
    }

    pub fn has_build_id(&self) -> bool {
        const TYPE_AND_OWNER: [[u8; 4]; 2] = [3u32.to_ne_bytes(), *b"GNU\0"];
        self.get_headers().as_chunks::<4>().0.windows(2).any(|words| words == TYPE_AND_OWNER)
    }

    /// Puts the loader's data back as the kernel mapped it.
    ///
    /// # Safety
    /// It must be mapped from `file`, must not have protected its data, and is never returned to.
    pub unsafe fn rewind(&self, file: &[u8]) {
        for segment in elf::loads(self.segments).filter(|segment| segment.is_writable()) {
            let data =
                elf::loader_bytes(file, segment.address, segment.file_size).unwrap_or_default();
            // The rest of the last page is ld.so's first heap.
            let size = (segment.end().next_multiple_of(page_size()) - segment.address) as usize;
            let start = (self.base + segment.address) as *mut u8;
            // SAFETY: the caller vouches that these pages are writable and no longer in use.
            unsafe {
                start.copy_from_nonoverlapping(data.as_ptr(), data.len());
                start.add(data.len()).write_bytes(0, size - data.len());
            }
        }
    }

    /// The address of a symbol that the loader exports.
    pub fn symbol(&self, name: &[u8]) -> Option<u64> {
        let dynamic = elf::find(self.segments, elf::PT_DYNAMIC)?;
        let count = dynamic.memory_size as usize / size_of::<Dynamic>();
        // SAFETY: the segment is mapped.
        let entries = unsafe {
            slice::from_raw_parts((self.base + dynamic.address) as *const Dynamic, count)
        };
        // Once it has run, ld.so has added its base to these.
        let table = |tag| {
            elf::dynamic_value(entries, tag)
                .map(|at| if at < self.base { self.base + at } else { at })
        };
        let (symbols, names) = (table(elf::DT_SYMTAB)?, table(elf::DT_STRTAB)?);
        let count = names.checked_sub(symbols)? as usize / size_of::<Symbol>();
        // SAFETY: glibc is linked with its names right after its symbols.
        let symbols = unsafe { slice::from_raw_parts(symbols as *const Symbol, count) };
        let size = elf::dynamic_value(entries, elf::DT_STRSZ)?;
        let mut named = symbols.iter().filter(|symbol| u64::from(symbol.name) < size);
        // SAFETY: the name lies in the string table.
        let found = named
            .find(|symbol| unsafe { string(names + u64::from(symbol.name)) }.to_bytes() == name)?;
        Some(self.base + found.value)
    }
}
