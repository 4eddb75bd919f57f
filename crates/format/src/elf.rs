//! The 64-bit ELF records that the runtime reads in place, where no allocator exists.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const MAGIC: [u8; 4] = *b"\x7fELF";

pub const PT_LOAD: u32 = 1;
pub const PT_DYNAMIC: u32 = 2;
pub const PT_INTERP: u32 = 3;
pub const PT_NOTE: u32 = 4;
pub const PT_PHDR: u32 = 6;
pub const PT_TLS: u32 = 7;
pub const PT_GNU_STACK: u32 = 0x6474_e551;
pub const PT_GNU_RELRO: u32 = 0x6474_e552;

pub const PF_X: u32 = 1;
pub const PF_W: u32 = 2;
pub const PF_R: u32 = 4;

pub const DT_NULL: u64 = 0;
pub const DT_NEEDED: u64 = 1;
pub const DT_PLTRELSZ: u64 = 2;
pub const DT_PLTGOT: u64 = 3;
pub const DT_HASH: u64 = 4;
pub const DT_STRTAB: u64 = 5;
pub const DT_SYMTAB: u64 = 6;
pub const DT_RELA: u64 = 7;
pub const DT_RELASZ: u64 = 8;
pub const DT_STRSZ: u64 = 10;
pub const DT_INIT: u64 = 12;
pub const DT_FINI: u64 = 13;
pub const DT_SONAME: u64 = 14;
pub const DT_PLTREL: u64 = 20;
pub const DT_DEBUG: u64 = 21;
pub const DT_JMPREL: u64 = 23;
pub const DT_INIT_ARRAY: u64 = 25;
pub const DT_FINI_ARRAY: u64 = 26;
pub const DT_INIT_ARRAYSZ: u64 = 27;
pub const DT_FINI_ARRAYSZ: u64 = 28;
pub const DT_RELRSZ: u64 = 35;
pub const DT_RELR: u64 = 36;
pub const DT_GNU_HASH: u64 = 0x6fff_fef5;
pub const DT_DEPAUDIT: u64 = 0x6fff_fefb;
pub const DT_AUXILIARY: u64 = 0x7fff_fffd;
pub const DT_AUDIT: u64 = 0x6fff_fefc;
pub const DT_VERSYM: u64 = 0x6fff_fff0;
pub const DT_RELACOUNT: u64 = 0x6fff_fff9;
pub const DT_VERDEF: u64 = 0x6fff_fffc;
pub const DT_VERNEED: u64 = 0x6fff_fffe;

macro_rules! elf_record {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        $item
    )*};
}

elf_record! {
    pub struct FileHeader {
        pub magic: [u8; 4],
        pub class: u8,
        pub identification: [u8; 11],
        pub kind: u16,
        pub machine: u16,
        pub version: u32,
        pub entry: u64,
        pub segments_offset: u64,
        pub sections_offset: u64,
        pub flags: u32,
        pub header_size: u16,
        pub segment_size: u16,
        pub segment_count: u16,
        pub section_size: u16,
        pub section_count: u16,
        pub section_names: u16,
    }

    pub struct Segment {
        pub kind: u32,
        pub flags: u32,
        pub offset: u64,
        pub address: u64,
        pub physical_address: u64,
        pub file_size: u64,
        pub memory_size: u64,
        pub alignment: u64,
    }

    pub struct Section {
        pub name: u32,
        pub kind: u32,
        pub flags: u64,
        pub address: u64,
        pub offset: u64,
        pub size: u64,
        pub link: u32,
        pub info: u32,
        pub alignment: u64,
        pub entry_size: u64,
    }

    pub struct Dynamic {
        pub tag: u64,
        pub value: u64,
    }

    pub struct Symbol {
        pub name: u32,
        pub info: u8,
        pub other: u8,
        pub section: u16,
        pub value: u64,
        pub size: u64,
    }

    pub struct Relocation {
        pub address: u64,
        pub kind: u32,
        pub symbol: u32,
        pub addend: i64,
    }
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.memory_size)
    }

    pub fn file_end(&self) -> u64 {
        self.offset.saturating_add(self.file_size)
    }

    pub fn is_writable(&self) -> bool {
        self.flags & PF_W != 0
    }

    /// The flags as `PROT_*`, which has the same three bits in the other order.
    pub fn protection(&self) -> u32 {
        self.flags.reverse_bits() >> 29
    }
}

/// The headers at the start of `image`, which must be aligned to eight.
pub fn headers(image: &[u8]) -> Option<(&FileHeader, &[Segment])> {
    let (header, _) = FileHeader::ref_from_prefix(image).ok()?;
    let table = image.get(header.segments_offset as usize..)?;
    let (segments, _) =
        <[Segment]>::ref_from_prefix_with_elems(table, header.segment_count.into()).ok()?;
    (header.magic == MAGIC).then_some((header, segments))
}

pub fn find(segments: &[Segment], kind: u32) -> Option<&Segment> {
    segments.iter().find(|segment| segment.kind == kind)
}

pub fn loads(segments: &[Segment]) -> impl DoubleEndedIterator<Item = &Segment> + Clone {
    segments.iter().filter(|segment| segment.kind == PT_LOAD)
}

/// Where the bytes at `address` are in the file, as far as their segment's go.
pub fn extent(segments: &[Segment], address: u64, length: u64) -> Option<crate::Extent> {
    let load = loads(segments).rfind(|load| address.wrapping_sub(load.address) < load.file_size)?;
    let lead = address - load.address;
    Some(crate::Extent { offset: load.offset + lead, length: length.min(load.file_size - lead) })
}

/// The entry that ld.so would use for `tag`: the last one.
pub fn dynamic_index(entries: &[Dynamic], tag: u64) -> Option<usize> {
    let used = entries.iter().take_while(|entry| entry.tag != DT_NULL);
    used.enumerate().filter(|(_, entry)| entry.tag == tag).map(|(index, _)| index).last()
}

pub fn dynamic_value(entries: &[Dynamic], tag: u64) -> Option<u64> {
    Some(entries.get(dynamic_index(entries, tag)?)?.value)
}

/// Returns the `length` bytes at `address`, given a dynamic loader's file or forelink's copy of it.
///
/// The copy holds the loader's bytes at their stock addresses, but not all at their stock file
/// offsets, and `strip` moves them again.
pub fn loader_bytes(file: &[u8], address: u64, length: u64) -> Option<&[u8]> {
    let extent = extent(headers(file)?.1, address, length).filter(|it| it.length == length)?;
    file.get(extent.offset as usize..)?.get(..length as usize)
}

/// Returns the first segment of a dynamic loader or of its copy. It starts with the stock headers.
pub fn loader_image(file: &[u8]) -> Option<&[u8]> {
    loader_bytes(file, 0, loads(headers(file)?.1).next()?.file_size)
}

/// Returns a digest of the stock loader's segments, which is equal for a loader and its copy.
pub fn loader_digest(file: &[u8]) -> Option<u64> {
    loads(headers(loader_image(file)?)?.1).try_fold(0, |seed, segment| {
        Some(crate::digest(loader_bytes(file, segment.address, segment.file_size)?, seed))
    })
}
