//! Reads what ld.so reads of a program or library: segments and dynamic tables, never sections.
//!
//! The file is read and not mapped, so one that shrinks meanwhile is an error and not a signal.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use forelink_check::arch::ELF_MACHINE;
use forelink_format::Extent;
use forelink_format::elf::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::decline;

const CLASS_64: u8 = 2;
const ET_EXEC: u16 = 2;
const ET_DYN: u16 = 3;

/// Each dynamic table, with the tag that gives its size if there is one.
const TABLES: [(u64, Option<u64>); 10] = [
    (DT_HASH, None),
    (DT_GNU_HASH, None),
    (DT_SYMTAB, None),
    (DT_VERSYM, None),
    (DT_VERDEF, None),
    (DT_VERNEED, None),
    (DT_STRTAB, Some(DT_STRSZ)),
    (DT_RELA, Some(DT_RELASZ)),
    (DT_JMPREL, Some(DT_PLTRELSZ)),
    (DT_RELR, Some(DT_RELRSZ)),
];

#[derive(Clone)]
pub struct ElfFile {
    file: Arc<File>,
    size: u64,
    pub header: FileHeader,
    pub segments: Vec<Segment>,
    pub dynamic: Vec<Dynamic>,
}

fn read_records<T: FromBytes + IntoBytes>(
    file: &File,
    size: u64,
    extent: Extent,
) -> Result<Vec<T>> {
    if extent.offset.checked_add(extent.length).is_none_or(|end| end > size) {
        decline!("it is a damaged ELF file: a table lies past its end");
    }
    let count = extent.length as usize / size_of::<T>();
    let mut records: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(count).collect();
    file.read_exact_at(records.as_mut_bytes(), extent.offset)?;
    Ok(records)
}

impl ElfFile {
    pub fn parse(file: Arc<File>) -> Result<ElfFile> {
        let size = file.metadata()?.len();
        let mut start = [0; size_of::<FileHeader>()];
        let length = file.read_at(&mut start, 0)?;
        let header: FileHeader = zerocopy::transmute!(start);
        match header {
            _ if header.magic != MAGIC => decline!("it is not an ELF file"),
            _ if header.class == 1 => decline!("it is a 32-bit program"),
            _ if length < start.len() || header.class != CLASS_64 => {
                decline!("it is a damaged ELF file: bad header")
            }
            _ if header.machine != ELF_MACHINE => decline!("it is for another processor"),
            FileHeader { kind: ET_EXEC | ET_DYN, .. } => {}
            _ => decline!("it is neither a program nor a library"),
        }
        if usize::from(header.segment_size) != size_of::<Segment>() {
            decline!("it is a damaged ELF file: bad program headers");
        }
        let length = u64::from(header.segment_count) * size_of::<Segment>() as u64;
        let segments: Vec<Segment> =
            read_records(&file, size, Extent { offset: header.segments_offset, length })?;
        let is_whole = |load: &Segment| {
            load.file_end() <= size && load.file_size <= load.memory_size && load.end() < 1 << 48
        };
        if loads(&segments).next().is_none() || !loads(&segments).all(is_whole) {
            decline!("it is a damaged ELF file: a segment lies past its end");
        }
        let mut elf = ElfFile { file, size, header, segments, dynamic: Vec::new() };
        // ld.so would protect whatever lay there, and that depends on the layout.
        let (span, page) = (elf.span(), forelink_check::arch::page_size());
        let is_outside = |it: &Segment| {
            it.address / page < span.start / page || it.end() / page > span.end.div_ceil(page)
        };
        if elf
            .segments
            .iter()
            .any(|it| it.kind == PT_GNU_RELRO && it.memory_size != 0 && is_outside(it))
        {
            decline!("it is a damaged ELF file: its RELRO range lies outside it");
        }
        if let Some(dynamic) = elf.segment(PT_DYNAMIC) {
            elf.dynamic = elf.read(dynamic.address, dynamic.file_size)?;
        }
        Ok(elf)
    }

    pub fn is_movable(&self) -> bool {
        self.header.kind == ET_DYN
    }

    pub fn segment(&self, kind: u32) -> Option<Segment> {
        find(&self.segments, kind).copied()
    }

    pub fn value(&self, tag: u64) -> Option<u64> {
        dynamic_value(&self.dynamic, tag)
    }

    /// The addresses that its segments cover.
    pub fn span(&self) -> std::ops::Range<u64> {
        let start = loads(&self.segments).map(|load| load.address).min();
        start.unwrap_or(0)..loads(&self.segments).map(Segment::end).max().unwrap_or(0)
    }

    /// The largest alignment that any part of it asks for, thread-local data included.
    pub fn alignment(&self) -> u64 {
        let placed =
            self.segments.iter().filter(|segment| matches!(segment.kind, PT_LOAD | PT_TLS));
        placed.map(|segment| segment.alignment).filter(|it| it.is_power_of_two()).max().unwrap_or(1)
    }

    /// Where the bytes at `address` are in the file, as far as their segment's go.
    pub fn extent(&self, address: u64, length: u64) -> Option<Extent> {
        extent(&self.segments, address, length)
    }

    pub fn read_extent<T: FromBytes + IntoBytes>(&self, extent: Extent) -> Result<Vec<T>> {
        read_records(&self.file, self.size, extent)
    }

    /// Reads from an address. What lies outside the file's part of a segment is left out.
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64, length: u64) -> Result<Vec<T>> {
        self.read_extent(self.extent(address, length).unwrap_or_default())
    }

    /// A table without a stated size is taken to reach the next one, or its segment's end.
    fn table_extent(&self, tag: u64) -> Option<Extent> {
        let address = self.value(tag)?;
        let stated =
            TABLES.iter().find(|table| table.0 == tag)?.1.and_then(|size| self.value(size));
        let later =
            TABLES.iter().filter_map(|table| self.value(table.0)).filter(|&start| start > address);
        self.extent(address, stated.unwrap_or_else(|| later.min().unwrap_or(u64::MAX) - address))
    }

    pub fn table<T: FromBytes + IntoBytes>(&self, tag: u64) -> Result<Vec<T>> {
        self.read_extent(self.table_extent(tag).unwrap_or_default())
    }

    pub fn symbols(&self) -> Result<Symbols> {
        Ok(Symbols { entries: self.table(DT_SYMTAB)?, names: self.table(DT_STRTAB)? })
    }

    /// The bytes that decide which definition each symbol gets: headers, notes and dynamic tables.
    pub fn linking_extents(&self) -> Vec<Extent> {
        let headers = Extent {
            offset: self.header.segments_offset,
            length: self.segments.as_bytes().len() as u64,
        };
        let read = self
            .segments
            .iter()
            .filter(|segment| matches!(segment.kind, PT_NOTE | PT_DYNAMIC | PT_INTERP));
        [Extent { offset: 0, length: size_of::<FileHeader>() as u64 }, headers]
            .into_iter()
            .chain(read.filter_map(|segment| self.extent(segment.address, segment.file_size)))
            .chain(TABLES.iter().filter_map(|table| self.table_extent(table.0)))
            .collect()
    }

    /// The addresses of the tables that decide which definition each relocation gets. Relative
    /// relocations are left out, and so is the dynamic section, which ld.so changes.
    pub fn binding_ranges(&self) -> Vec<Extent> {
        let dynamic = self.segment(PT_DYNAMIC).map_or(0, |it| it.address);
        let relative = self.value(DT_RELACOUNT).unwrap_or(0);
        let range = |tag| {
            let (start, length) = (self.value(tag)?, self.table_extent(tag)?.length);
            let length = dynamic.checked_sub(start).map_or(length, |distance| distance.min(length));
            let skipped = if tag == DT_RELA { relative } else { 0 };
            let skipped = skipped.saturating_mul(size_of::<Relocation>() as u64).min(length);
            Some(Extent { offset: start + skipped, length: length - skipped })
        };
        TABLES.iter().map(|table| table.0).filter_map(range).collect()
    }

    /// The bytes that relocation starts from: writable data and the initial thread-local data.
    pub fn data_extents(&self, page: u64) -> Vec<Extent> {
        let data = self
            .segments
            .iter()
            .filter(|it| it.kind == PT_TLS || (it.kind == PT_LOAD && it.is_writable()));
        let whole_pages = |extent: Extent| {
            let (offset, end) = (
                extent.offset / page * page,
                (extent.offset + extent.length).next_multiple_of(page),
            );
            Extent { offset, length: end.min(self.size) - offset }
        };
        data.filter_map(|segment| self.extent(segment.address, segment.file_size))
            .map(whole_pages)
            .collect()
    }
}

pub struct Symbols {
    pub entries: Vec<Symbol>,
    names: Vec<u8>,
}

impl Symbols {
    pub fn string(&self, offset: u64) -> &[u8] {
        let rest = self.names.get(offset as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    pub fn name(&self, index: u32) -> &[u8] {
        self.entries.get(index as usize).map_or(b"", |symbol| self.string(symbol.name.into()))
    }

    pub fn definitions(&self) -> impl Iterator<Item = (&[u8], &Symbol)> {
        self.entries
            .iter()
            .filter(|symbol| symbol.section != 0)
            .map(|symbol| (self.string(symbol.name.into()), symbol))
    }

    pub fn imports(&self) -> impl Iterator<Item = &[u8]> {
        self.entries
            .iter()
            .filter(|symbol| symbol.section == 0)
            .map(|symbol| self.string(symbol.name.into()))
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.definitions()
            .find(|(defined, _)| *defined == name.as_bytes())
            .map(|(_, symbol)| symbol.value)
    }
}

/// Sorts extents, and joins those that overlap or nearly touch.
pub fn merge_extents(mut extents: Vec<Extent>) -> Vec<Extent> {
    const NEARLY: u64 = 4096;
    extents.sort();
    extents.dedup_by(|next, last| {
        let joins = next.offset <= last.offset + last.length + NEARLY;
        if joins {
            last.length = last.length.max(next.offset + next.length - last.offset);
        }
        joins
    });
    extents
}
