//! Writing a module.

use object::elf::{self, FileHeader64, Rela64, SectionHeader64, Sym64, SymbolInfo};
use object::{I64, LittleEndian as LE, U16, U32, U64, bytes_of};

use super::{Contents, Module, Relocation, Symbol};

/// The kernel copies each section to memory that it aligns itself, and reads only tables of words
/// in place. More padding would only be more bytes to hash for the signature.
const FILE_ALIGNMENT: usize = 8;

/// Spare capacity, so that appending a signature does not reallocate the file.
const SIGNATURE_CAPACITY: usize = 16 << 10;

impl Module {
    /// Returns an upper bound on the size of the file, with a signature.
    pub(crate) fn get_size_bound(&self) -> usize {
        let section_sizes = self.sections.iter().map(|section| {
            let table_size = section.relocations().len() * size_of::<Rela64<LE>>();
            let header_size = size_of::<SectionHeader64<LE>>() + section.name.len() + 1;
            section.bytes().len() + table_size + header_size + FILE_ALIGNMENT
        });
        let symbol_sizes = self.symbols.iter().map(|s| size_of::<Sym64<LE>>() + s.name.len() + 1);
        section_sizes.chain(symbol_sizes).sum::<usize>() + SIGNATURE_CAPACITY
    }

    /// The ELF file, without a signature.
    pub fn to_bytes(&self) -> Vec<u8> {
        // Some linkers keep both kinds of name in one table.
        let symbol_names = self.sections[self.symbol_table].link as usize;
        let section_names = usize::from(self.header.e_shstrndx.get(LE).0);
        let mut generated = vec![Vec::new(); self.sections.len()];
        for symbol in &self.symbols {
            let name = add_name(&mut generated[symbol_names], &symbol.name);
            generated[self.symbol_table].extend(bytes_of(&symbol_entry(symbol, name)));
        }
        let names = self.sections.iter().map(|s| add_name(&mut generated[section_names], &s.name));
        let names: Vec<u32> = names.collect();

        let mut file = Vec::with_capacity(self.get_size_bound());
        file.resize(size_of::<FileHeader64<LE>>(), 0);
        let mut headers: Vec<u8> = Vec::new();
        for (index, section) in self.sections.iter().enumerate() {
            file.resize(file.len().next_multiple_of(FILE_ALIGNMENT), 0);
            let start = file.len();
            let mut zeroes = 0;
            match &section.contents {
                Contents::Bytes(bytes) => file.extend(bytes),
                Contents::Zeroes(size) => zeroes = *size,
                Contents::Generated => file.extend(&generated[index]),
                Contents::Relocations(relocations) => {
                    relocations.iter().for_each(|r| file.extend(bytes_of(&relocation_entry(r))));
                }
            }
            let info = if index == self.symbol_table { self.local_symbols() } else { section.info };
            headers.extend(bytes_of(&SectionHeader64 {
                sh_name: U32::new(LE, names[index]),
                sh_type: U32::new(LE, section.kind),
                sh_flags: U64::new(LE, section.flags),
                sh_addr: U64::new(LE, section.address),
                sh_offset: U64::new(LE, if index == 0 { 0 } else { start as u64 }),
                sh_size: U64::new(LE, (file.len() - start) as u64 + zeroes),
                sh_link: U32::new(LE, section.link),
                sh_info: U32::new(LE, info),
                sh_addralign: U64::new(LE, section.alignment),
                sh_entsize: U64::new(LE, section.entry_size),
            }));
        }

        file.resize(file.len().next_multiple_of(FILE_ALIGNMENT), 0);
        let header = FileHeader64 {
            e_shoff: U64::new(LE, file.len() as u64),
            e_shnum: U16::new(LE, self.sections.len() as u16),
            ..self.header
        };
        file[..size_of_val(&header)].copy_from_slice(bytes_of(&header));
        file.extend(headers);
        file
    }

    fn local_symbols(&self) -> u32 {
        self.symbols.iter().take_while(|symbol| symbol.binding == elf::STB_LOCAL).count() as u32
    }
}

/// Appends to a string table, whose first entry is the empty name, and returns the offset.
fn add_name(table: &mut Vec<u8>, name: &str) -> u32 {
    if table.is_empty() {
        table.push(0);
    }
    if name.is_empty() {
        return 0;
    }
    let offset = table.len() as u32;
    table.extend(name.bytes().chain([0]));
    offset
}

fn symbol_entry(symbol: &Symbol, name: u32) -> Sym64<LE> {
    Sym64 {
        st_name: U32::new(LE, name),
        st_info: SymbolInfo::new(symbol.binding, symbol.kind),
        st_other: symbol.other,
        st_shndx: U16::new(LE, symbol.section),
        st_value: U64::new(LE, symbol.value),
        st_size: U64::new(LE, symbol.size),
    }
}

fn relocation_entry(relocation: &Relocation) -> Rela64<LE> {
    Rela64 {
        r_offset: U64::new(LE, relocation.offset),
        r_info: Rela64::r_info(LE, false, relocation.symbol as u32, relocation.kind),
        r_addend: I64::new(LE, relocation.addend),
    }
}
