//! A kernel module as an editable model of its ELF file.
//!
//! Sections keep their indices, so nothing that refers to one needs renumbering; new ones go at
//! the end. The symbol and string tables are rebuilt on writing.

mod exports;
mod read;
mod versions;
mod write;

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf::{
    self, FileHeader64, RelocationType, SectionFlags, SectionType, SymbolBind, SymbolOther,
    SymbolSection, SymbolType,
};

pub(crate) use self::versions::EXTENDED_CRCS;
use crate::arch::Arch;

/// The section that holds `struct module`.
pub(crate) const THIS_MODULE: &str = ".gnu.linkonce.this_module";

#[derive(Clone)]
pub struct Module {
    header: FileHeader64<LE>,
    pub arch: Arch,
    /// Index 0 is ELF's null section.
    pub sections: Vec<Section>,
    /// Index 0 is ELF's null symbol. Local symbols must come before all others.
    pub symbols: Vec<Symbol>,
    symbol_table: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub name: String,
    pub kind: SectionType,
    pub flags: SectionFlags,
    pub address: u64,
    pub link: u32,
    /// For relocations, the index of the section that they apply to. For a section group,
    /// the index of its signature symbol.
    pub info: u32,
    pub alignment: u64,
    pub entry_size: u64,
    pub contents: Contents,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    Bytes(Vec<u8>),
    /// So many zero bytes, which take no space in the file.
    Zeroes(u64),
    Relocations(Vec<Relocation>),
    /// The symbol table or a table of names, which [`Module::to_bytes`] makes.
    Generated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub offset: u64,
    pub kind: RelocationType,
    /// An index into [`Module::symbols`].
    pub symbol: usize,
    pub addend: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Symbol {
    pub name: String,
    pub binding: SymbolBind,
    pub kind: SymbolType,
    pub other: SymbolOther,
    pub section: SymbolSection,
    pub value: u64,
    pub size: u64,
}

impl Symbol {
    /// A symbol for the kernel to look up.
    pub fn import(name: &str) -> Self {
        Self { name: name.to_owned(), binding: elf::STB_GLOBAL, ..Self::default() }
    }

    /// The unnamed symbol for the start of a section.
    pub fn section_start(section: SymbolSection) -> Self {
        Self { kind: elf::STT_SECTION, section, ..Self::default() }
    }

    pub fn is_import(&self) -> bool {
        self.section == elf::SHN_UNDEF && !self.name.is_empty()
    }

    /// The index of the section that defines it, unless it is imported, absolute or special.
    pub fn section_index(&self) -> Option<usize> {
        (1..elf::SHN_LORESERVE).contains(&self.section.0).then_some(self.section.0.into())
    }
}

impl Section {
    /// Data that the kernel can read while it loads the module, but does not keep. With
    /// `SHF_ALLOC` added to its flags, it stays in memory.
    pub fn new(name: &str, bytes: Vec<u8>) -> Self {
        Self {
            name: name.to_owned(),
            kind: elf::SHT_PROGBITS,
            flags: SectionFlags(0),
            address: 0,
            link: 0,
            info: 0,
            alignment: 8,
            entry_size: 0,
            contents: Contents::Bytes(bytes),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.flags.contains(elf::SHF_ALLOC)
    }

    pub fn is_code(&self) -> bool {
        self.flags.contains(elf::SHF_ALLOC | elf::SHF_EXECINSTR)
    }

    /// Whether this holds the relocations of the section with the index `target`.
    fn relocates(&self, target: usize) -> bool {
        self.kind == elf::SHT_RELA && self.info as usize == target
    }

    /// Empty unless the contents are plain bytes.
    pub fn bytes(&self) -> &[u8] {
        if let Contents::Bytes(bytes) = &self.contents { bytes } else { &[] }
    }

    /// Empty unless this is a relocation section.
    pub fn relocations(&self) -> &[Relocation] {
        if let Contents::Relocations(relocations) = &self.contents { relocations } else { &[] }
    }

    pub fn relocations_mut(&mut self) -> &mut [Relocation] {
        if let Contents::Relocations(all) = &mut self.contents { all } else { &mut [] }
    }
}

impl Module {
    pub fn section_index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.name == name)
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.section_index(name).map(|index| &self.sections[index])
    }

    /// Adds `section`, or replaces the one of its name, and returns its index.
    pub fn set_section(&mut self, section: Section) -> usize {
        let index = self.section_index(&section.name).unwrap_or(self.sections.len());
        self.sections.splice(index..self.sections.len().min(index + 1), [section]);
        index
    }

    /// Changes bytes that the section with the index `section` already has.
    pub fn overwrite(&mut self, section: usize, offset: u64, new: &[u8]) {
        if let Contents::Bytes(bytes) = &mut self.sections[section].contents {
            bytes[offset as usize..][..new.len()].copy_from_slice(new);
        }
    }

    /// The relocations that apply to the section with the index `target`.
    pub fn relocations_of(&self, target: usize) -> &[Relocation] {
        let section = self.sections.iter().find(|section| section.relocates(target));
        section.map_or(&[], Section::relocations)
    }

    /// Sets the relocations that apply to the section with the index `target`.
    pub fn set_relocations(&mut self, target: usize, relocations: Vec<Relocation>) {
        let contents = Contents::Relocations(relocations);
        match self.sections.iter().position(|section| section.relocates(target)) {
            Some(index) => self.sections[index].contents = contents,
            None => self.sections.push(Section {
                kind: elf::SHT_RELA,
                flags: elf::SHF_INFO_LINK,
                link: self.symbol_table as u32,
                info: target as u32,
                entry_size: size_of::<elf::Rela64<LE>>() as u64,
                contents,
                ..Section::new(&format!(".rela{}", self.sections[target].name), Vec::new())
            }),
        }
    }

    pub fn relocations_mut(&mut self) -> impl Iterator<Item = &mut Relocation> {
        self.sections.iter_mut().flat_map(Section::relocations_mut)
    }

    /// The values of `key` in `.modinfo`, such as `license` or `import_ns`.
    pub fn info<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let entries = self.section(".modinfo").map_or(&[][..], Section::bytes).split(|&b| b == 0);
        entries.filter_map(move |entry| {
            str::from_utf8(entry.strip_prefix(key.as_bytes())?.strip_prefix(b"=")?).ok()
        })
    }

    /// The kernel applies a live patch's relocations late, by symbol name and index.
    pub fn is_live_patch(&self) -> bool {
        self.info("livepatch").next().is_some()
    }

    /// Keeps only the symbols with the indices in `order`, in that order but with local ones first,
    /// and renumbers the relocations. The null symbol stays without being named.
    pub fn reorder_symbols(&mut self, order: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut order: Vec<usize> =
            [0].into_iter().chain(order.into_iter().filter(|&index| index != 0)).collect();
        order.sort_by_key(|&index| self.symbols[index].binding != elf::STB_LOCAL);
        let mut renumbered = vec![None; self.symbols.len()];
        for (new, &old) in order.iter().enumerate() {
            renumbered[old] = Some(new);
        }
        for relocation in self.sections.iter_mut().flat_map(Section::relocations_mut) {
            relocation.symbol = renumbered[relocation.symbol].with_context(|| {
                format!("a relocation still needs {}", self.symbols[relocation.symbol].name)
            })?;
        }
        for group in self.sections.iter_mut().filter(|section| section.kind == elf::SHT_GROUP) {
            let signature = renumbered[group.info as usize];
            group.info = signature.context("a section group still needs its signature")? as u32;
        }
        self.symbols = order.iter().map(|&old| std::mem::take(&mut self.symbols[old])).collect();
        Ok(())
    }
}
