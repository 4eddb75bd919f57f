//! An object that the loader has mapped, and the part of its content that decides bindings.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use forelink_format::bindings::{dynamic_digest, shape};
use forelink_format::elf::*;
use forelink_format::{Extent, Identity, Span, digest};
use forelink_trace::Tracee;
use zerocopy::IntoBytes;

use crate::decline;
use crate::elf::{ElfFile, Symbols};
use crate::inputs::Input;

pub const STT_GNU_IFUNC: u8 = 10;
const DT_TEXTREL: u64 = 22;
const DT_FLAGS: u64 = 30;
const DF_TEXTREL: u64 = 4;
const DT_FILTER: u64 = 0x7fff_ffff;
/// Smaller tables are read in less time than it takes to examine their file.
const LARGE_TABLES: u64 = 20 << 10;
/// Fewer pages fault in less time than it takes to ask for them.
const LARGE_RELRO: u64 = 8 << 10;
const SMALLEST_PAGE: u64 = 4096;

pub struct Mapped {
    pub path: PathBuf,
    pub bias: u64,
    pub elf: ElfFile,
    pub symbols: Symbols,
    pub is_glibc: bool,
    pub shape: u64,
    pub content: u64,
    /// By address.
    pub extents: Vec<Extent>,
    /// Its file's device and inode.
    pub file: [u64; 2],
    /// What can stand for `content` on this machine.
    pub identity: Option<Identity>,
}

impl Mapped {
    pub fn new(input: &Input, bias: u64, is_glibc: bool) -> Result<Mapped> {
        let name = input.path.display();
        let Some(elf) = input.elf.clone() else { decline!("{name} is a damaged ELF file") };
        let sections = elf.segments.iter().filter(|it| it.kind == PT_DYNAMIC).count();
        if sections != 1 || !elf.dynamic.iter().any(|entry| entry.tag == DT_NULL) {
            decline!("{name} has a dynamic section that its headers do not describe");
        }
        // ld.so would make its code executable again.
        if elf.value(DT_TEXTREL).is_some() || elf.value(DT_FLAGS).unwrap_or(0) & DF_TEXTREL != 0 {
            decline!("{name} has text relocations");
        }
        let extents = elf.binding_ranges();
        let is_large = extents.iter().map(|it| it.length).sum::<u64>() >= LARGE_TABLES;
        let identity = is_large.then(|| input.lasting_identity()).flatten();
        let mut content = dynamic_digest(&elf.dynamic, 0);
        for extent in &extents {
            content = digest(&elf.read::<u8>(extent.offset, extent.length)?, content);
        }
        let (path, symbols, shape) = (input.path.clone(), elf.symbols()?, shape(&elf.segments));
        let file = [input.status.dev(), input.status.ino()];
        Ok(Mapped { path, bias, elf, symbols, is_glibc, shape, content, extents, file, identity })
    }

    /// Checks that the loader mapped what was read, and that the runtime will see the same digest.
    pub fn ensure_mapped(&self, tracee: &Tracee) -> Result<()> {
        let mut dynamic = self.elf.dynamic.clone();
        let address = self.elf.segment(PT_DYNAMIC).map_or(0, |it| it.address);
        tracee.read(self.bias.wrapping_add(address), dynamic.as_mut_bytes())?;
        let mut content = dynamic_digest(&dynamic, self.bias);
        for extent in &self.extents {
            let mut bytes = vec![0; extent.length as usize];
            tracee.read(self.bias.wrapping_add(extent.offset), &mut bytes)?;
            content = digest(&bytes, content);
        }
        let name = self.path.display();
        // Its dynamic section's addresses cannot then be told from those that include the bias.
        if content != self.content && self.bias != 0 && self.elf.span().start != 0 {
            decline!("{name} did not get the address that it is linked for");
        }
        ensure!(content == self.content, "{name} changed while it was being recorded; try again");
        Ok(())
    }

    pub fn soname(&self) -> Option<&[u8]> {
        Some(self.symbols.string(self.elf.value(DT_SONAME)?))
    }

    /// The names of its dependencies, if they alone say what it adds to a scope.
    pub fn needs(&self) -> Result<Vec<&[u8]>> {
        let entries = self.elf.dynamic.iter().take_while(|entry| entry.tag != DT_NULL);
        let needed = entries.filter(|entry| entry.tag == DT_NEEDED);
        let names: Vec<_> = needed.map(|entry| self.symbols.string(entry.value)).collect();
        if self.elf.value(DT_FILTER).or(self.elf.value(DT_AUXILIARY)).is_some()
            || names.iter().any(|name| name.contains(&b'$'))
        {
            decline!("{} is a filter, or has '$' in a dependency's name", self.path.display());
        }
        Ok(names)
    }

    pub fn read_all_relocations(&self) -> Result<Vec<Relocation>> {
        Ok([self.elf.table(DT_RELA)?, self.elf.table(DT_JMPREL)?].concat())
    }

    /// Whether it has ifunc resolvers other than glibc's, which use no other object.
    pub fn has_resolvers(&self) -> Result<bool> {
        Ok(!self.is_glibc
            && (self.symbols.definitions().any(|(_, symbol)| symbol.info & 15 == STT_GNU_IFUNC)
                || self
                    .read_all_relocations()?
                    .iter()
                    .any(|it| it.kind == crate::arch::R_IRELATIVE)))
    }

    /// Its two relocation tables, if they are of the plain kind that the runtime can stand in for.
    pub fn relocations(&self) -> Result<Option<[Vec<Relocation>; 2]>> {
        let value = |tag| self.elf.value(tag).unwrap_or(0);
        let [data, calls] = [self.elf.table::<Relocation>(DT_RELA)?, self.elf.table(DT_JMPREL)?];
        let [data_range, call_range] = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)]
            .map(|(start, size)| value(start)..value(start).saturating_add(value(size)));
        let is_whole = |range: &std::ops::Range<u64>, table: &[Relocation]| {
            range.end - range.start == table.as_bytes().len() as u64
                && range.start.is_multiple_of(8)
                && (range.start != 0 || table.is_empty())
        };
        let has_calls = [DT_JMPREL, DT_PLTREL].map(|tag| self.elf.value(tag).is_some());
        let is_plain = self.elf.segment(PT_DYNAMIC).is_some_and(|it| it.is_writable())
            && is_whole(&data_range, &data)
            && is_whole(&call_range, &calls)
            && self.elf.value(DT_RELA) != Some(0)
            && (data_range.end <= call_range.start || call_range.end <= data_range.start)
            && value(DT_RELACOUNT) <= data.len() as u64
            && has_calls == [call_range.start != 0; 2]
            && (call_range.start == 0 || self.is_writable(value(DT_PLTGOT).saturating_add(8)));
        Ok(is_plain.then_some([data, calls]))
    }

    /// Returns the addresses in its packed table of relative relocations.
    pub fn list_packed_addresses(&self) -> Result<Vec<u64>> {
        let (mut addresses, mut next) = (Vec::new(), 0u64);
        for entry in self.elf.table::<u64>(DT_RELR)? {
            // An even entry is an address, and an odd one a bitmap of the 63 words that follow.
            let (first, bits, words) =
                if entry & 1 == 0 { (entry, 1, 1) } else { (next, entry >> 1, 63) };
            let set = (0..words).filter(|word| bits >> word & 1 != 0);
            addresses.extend(set.map(|word| first.wrapping_add(8 * word)));
            next = first.wrapping_add(8 * words);
        }
        Ok(addresses)
    }

    /// Its RELRO range, if that has several pages and most hold one of `addresses`.
    pub fn dense_range(&self, addresses: impl Iterator<Item = u64>) -> Option<Span> {
        let relro = self.elf.segments.iter().rfind(|it| it.kind == PT_GNU_RELRO)?;
        let is_holder = |load: &Segment| {
            load.flags == PF_R | PF_W
                && load.address <= relro.address
                && relro.end() <= load.end().next_multiple_of(SMALLEST_PAGE)
        };
        if relro.memory_size < LARGE_RELRO || !loads(&self.elf.segments).any(is_holder) {
            return None;
        }
        let inside = addresses.filter(|it| (relro.address..relro.end()).contains(it));
        let written = inside.map(|it| it / SMALLEST_PAGE).collect::<HashSet<_>>().len() as u64;
        let (start, count) = (relro.address.try_into().ok()?, relro.memory_size.try_into().ok()?);
        (4 * written * SMALLEST_PAGE >= 3 * relro.memory_size).then_some(Span { start, count })
    }

    pub fn is_writable(&self, address: u64) -> bool {
        loads(&self.elf.segments).any(|load| {
            load.is_writable() && load.address <= address && address.saturating_add(8) <= load.end()
        })
    }
}
