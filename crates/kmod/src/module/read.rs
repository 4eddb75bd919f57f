//! Parsing a module. Every index is checked here, so that passes can use them freely.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object::LittleEndian as LE;
use object::elf::{self, Rela64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader};

use super::{Contents, Module, Relocation, Section, Symbol, THIS_MODULE};
use crate::compression::read_expanded;
use crate::strings::c_string;
use crate::{arch, memory, signature};

/// An upper bound on the bytes of memory that the model and the passes need for each byte of a
/// table. The largest case is an unwind entry: 24 bytes of relocation become several 64-byte records.
const TABLE_EXPANSION: u64 = 16;
/// How many copies of a symbol's name the model, the checks and the writer hold at once.
const NAME_COPY_COUNT: u64 = 6;

impl Module {
    /// Reads a module, which may be compressed and signed.
    pub fn open(path: &Path) -> Result<Self> {
        read_expanded(path)
            .and_then(|file| Self::parse(signature::split(&file)?.0))
            .with_context(|| path.display().to_string())
    }

    /// Parses an uncompressed module without its signature.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let (header, arch) = arch::elf_header(file)?;
        ensure!(header.e_type(LE) == elf::ET_REL, "an ELF file, but not a kernel module");
        let headers = header.section_headers(LE, file).context("cut short or damaged")?;
        ensure!(
            headers.len() == usize::from(header.e_shnum.get(LE)),
            "it has more sections than the kernel accepts"
        );
        ensure!(
            headers.first().is_some_and(|first| first.sh_type(LE) == elf::SHT_NULL),
            "its section table is damaged"
        );
        // Sections that overlap could otherwise ask for memory out of all proportion.
        let used = headers.iter().filter(|header| header.sh_type(LE) != elf::SHT_NULL);
        let stored = used.filter_map(|header| header.file_range(LE));
        let stored = stored.fold(0, |total: u64, (_, size)| total.saturating_add(size));
        ensure!(stored <= file.len() as u64, "its sections are larger than the file");
        let table_headers =
            headers.iter().filter(|h| [elf::SHT_RELA, elf::SHT_SYMTAB].contains(&h.sh_type(LE)));
        let table_size = table_headers.map(|header| header.sh_size(LE)).sum::<u64>()
            + size_of_val(headers) as u64;
        let model_size = stored + TABLE_EXPANSION * table_size;
        memory::require(model_size)?;

        let mut tables = (0..headers.len()).filter(|&i| headers[i].sh_type(LE) == elf::SHT_SYMTAB);
        let symbol_table = tables.next().context("it has no symbol table; was it stripped?")?;
        ensure!(tables.next().is_none(), "it has several symbol tables");
        let symbol_names = headers[symbol_table].sh_link(LE) as usize;
        let section_names = usize::from(header.e_shstrndx.get(LE).0);

        let names = Names::new(headers, symbol_names, file)?;
        let entries: &[Sym64<LE>] = headers[symbol_table].data_as_array(LE, file)?;
        let names_size = names.measure(entries.iter().map(|entry| entry.st_name.get(LE)))?;
        memory::require(model_size + NAME_COPY_COUNT * names_size)?;
        let symbols: Vec<Symbol> = entries
            .iter()
            .map(|entry| read_symbol(entry, &names, headers.len()))
            .collect::<Result<_>>()?;
        ensure!(symbols.first() == Some(&Symbol::default()), "its symbol table is damaged");

        let names = Names::new(headers, section_names, file)?;
        let names_size = names.measure(headers.iter().map(|header| header.sh_name(LE)))?;
        memory::require(stored + NAME_COPY_COUNT * names_size)?;
        let mut sections = Vec::with_capacity(headers.len());
        for (index, header) in headers.iter().enumerate() {
            let name = names.at(header.sh_name(LE))?.to_owned();
            let contents = if [symbol_table, symbol_names, section_names].contains(&index) {
                Contents::Generated
            } else {
                read_contents(header, headers, symbols.len(), file)
                    .with_context(|| format!("section {name}"))?
            };
            sections.push(Section {
                name,
                kind: header.sh_type(LE),
                flags: header.sh_flags(LE),
                address: header.sh_addr(LE),
                link: header.sh_link(LE),
                info: header.sh_info(LE),
                alignment: header.sh_addralign(LE),
                entry_size: header.sh_entsize(LE),
                contents,
            });
        }
        let module = Self { header: *header, arch, sections, symbols, symbol_table };
        ensure!(module.section(THIS_MODULE).is_some(), "an object file, but not a kernel module");
        Ok(module)
    }
}

/// A string table. Names may share bytes, so their total length has a limit of its own.
struct Names<'file> {
    table: &'file [u8],
    size_limit: u64,
}

impl<'file> Names<'file> {
    fn new(headers: &[SectionHeader64<LE>], index: usize, file: &'file [u8]) -> Result<Self> {
        let header = headers.get(index).filter(|header| header.sh_type(LE) == elf::SHT_STRTAB);
        let table = header.context("a string table is missing")?.data(LE, file)?;
        Ok(Self { table, size_limit: file.len() as u64 * 16 })
    }

    fn at(&self, offset: u32) -> Result<&'file str> {
        self.table.get(offset as usize..).and_then(c_string).context("a string table is damaged")
    }

    /// Returns the total length of the names at `offsets`.
    fn measure(&self, mut offsets: impl Iterator<Item = u32>) -> Result<u64> {
        offsets.try_fold(0, |total, offset| {
            let total = total + self.at(offset)?.len() as u64;
            ensure!(total <= self.size_limit, "its names are too long");
            Ok(total)
        })
    }
}

fn read_symbol(entry: &Sym64<LE>, names: &Names, sections: usize) -> Result<Symbol> {
    let symbol = Symbol {
        name: names.at(entry.st_name.get(LE))?.to_owned(),
        binding: entry.st_info.st_bind(),
        kind: entry.st_info.st_type(),
        other: entry.st_other,
        section: entry.st_shndx.get(LE),
        value: entry.st_value.get(LE),
        size: entry.st_size.get(LE),
    };
    ensure!(
        symbol.section_index().is_none_or(|index| index < sections),
        "the section of the symbol {} does not exist",
        symbol.name
    );
    Ok(symbol)
}

fn read_contents(
    header: &SectionHeader64<LE>,
    headers: &[SectionHeader64<LE>],
    symbols: usize,
    file: &[u8],
) -> Result<Contents> {
    match header.sh_type(LE) {
        elf::SHT_NULL | elf::SHT_NOBITS => Ok(Contents::Zeroes(header.sh_size(LE))),
        // These hold symbol indices too, and the kernel's build does not produce them.
        elf::SHT_REL | elf::SHT_SYMTAB_SHNDX => bail!("its type is not supported"),
        elf::SHT_GROUP if header.sh_info(LE) as usize >= symbols => {
            bail!("its signature symbol does not exist")
        }
        elf::SHT_RELA => {
            let target = headers.get(header.sh_info(LE) as usize).context("it has no target")?;
            // Offsets into compressed debug information count its expanded bytes.
            let unloaded = !target.sh_flags(LE).contains(elf::SHF_ALLOC);
            let read = |entry: &Rela64<LE>| {
                let relocation = Relocation {
                    offset: entry.r_offset.get(LE),
                    kind: entry.r_type(LE, false),
                    symbol: entry.r_sym(LE, false) as usize,
                    addend: entry.r_addend.get(LE),
                };
                ensure!(relocation.symbol < symbols, "a relocation's symbol does not exist");
                ensure!(
                    unloaded || relocation.offset < target.sh_size(LE),
                    "a relocation lies outside its section"
                );
                Ok(relocation)
            };
            let relocations = header.data_as_array(LE, file)?.iter().map(read);
            relocations.collect::<Result<_>>().map(Contents::Relocations)
        }
        _ => Ok(Contents::Bytes(header.data(LE, file)?.to_vec())),
    }
}
