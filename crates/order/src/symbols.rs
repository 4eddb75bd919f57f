//! The functions of an ELF file, from its own symbols or from a separate debug file.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forelink_trace::arch::BREAKPOINT;
use memmap2::Mmap;
use object::elf::SHF_EXECINSTR;
use object::read::elf::{ElfFile64, ElfSymbolIterator64, SectionHeader};
use object::{Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

use crate::diagnosis::Toolchain;
use crate::{Function, Symbols, arch};

pub const SYSTEM_DEBUG_DIRECTORY: &str = "/usr/lib/debug";

pub(crate) type Elf<'a> = ElfFile64<'a>;

/// A linked program or shared library.
pub struct Binary {
    pub(crate) path: String,
    pub(crate) symbols: Symbols,
    /// Whether it is built for this processor.
    pub(crate) is_native: bool,
    /// In the order of the file.
    pub(crate) functions: Vec<Located>,
    pub(crate) toolchain: Toolchain,
}

/// The kind of output section that holds a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Section {
    Text,
    /// `.text.ordered`, which the linker script from `emit` creates.
    Ordered,
    /// `.init`, or a section that the source code names. No ordering file moves its functions.
    Other,
}

impl Section {
    fn from_name(name: &[u8]) -> Section {
        match name {
            b".text.ordered" => Section::Ordered,
            _ if name.starts_with(b".text") || name.starts_with(b".ltext") => Section::Text,
            _ => Section::Other,
        }
    }
}

pub(crate) struct Located {
    pub(crate) function: Function,
    /// In the file, which is what both a mapping and a page of storage are measured by.
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The code that a breakpoint replaces.
    pub(crate) entry: [u8; BREAKPOINT.len()],
    pub(crate) section: Section,
}

impl Located {
    pub(crate) fn get_range(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }

    /// Whether every linker can move it by its name.
    pub(crate) fn is_movable(&self) -> bool {
        self.section != Section::Other && !self.is_start_file()
    }

    /// Whether it comes from the C start-up files, whose other functions are without a size.
    pub(crate) fn is_start_file(&self) -> bool {
        self.size == 0 || arch::START_FUNCTIONS.iter().any(|name| self.function.names == [*name])
    }
}

impl Binary {
    /// Opens a file that must have all its symbols, there or in one of `debug_directories`.
    pub fn open(path: &Path, debug_directories: &[PathBuf]) -> Result<Binary> {
        let binary = path
            .canonicalize()
            .map_err(anyhow::Error::from)
            .and_then(|real| Binary::read(&real, &real, debug_directories))
            .with_context(|| format!("cannot read {}", path.display()))?;
        binary
            .symbols
            .advice(&binary.path)
            .map_or(Ok(binary), |advice| Err(anyhow::anyhow!(advice)))
    }

    /// Reads `file`, which is a way to reach what is installed as `path`.
    pub(crate) fn read(file: &Path, path: &Path, debug_directories: &[PathBuf]) -> Result<Binary> {
        Binary::parse(&map(file)?, path, debug_directories)
    }

    fn parse(data: &[u8], path: &Path, debug_directories: &[PathBuf]) -> Result<Binary> {
        let elf = Elf::parse(data).context("it is not a 64-bit ELF file")?;
        ensure!(elf.kind() != ObjectKind::Relocatable, "it is an object file; link it first");
        let from_debug_file = || {
            let debug = find_debug_file(&elf, path, debug_directories)?;
            let debug = Elf::parse(&debug[..]).ok()?;
            Some((locate(&elf, &debug, debug.symbols())?, Toolchain::detect(&debug)))
        };
        let own = locate(&elf, &elf, elf.symbols()).map(|it| (it, Toolchain::detect(&elf)));
        let (symbols, (functions, toolchain)) = match own.or_else(from_debug_file) {
            Some(found) => (Symbols::Full, found),
            None => match locate(&elf, &elf, elf.dynamic_symbols()) {
                Some(functions) => (Symbols::Exported, (functions, Toolchain::default())),
                None => (Symbols::None, Default::default()),
            },
        };
        let is_native = elf.architecture() == arch::HOST;
        Ok(Binary {
            path: path.to_string_lossy().into_owned(),
            symbols,
            is_native,
            functions,
            toolchain,
        })
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    // SAFETY: the mapping is only read, through bounds-checked slices, and only while the file is
    // parsed. Linkers and package managers replace a program rather than rewrite it.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// The functions among the `symbols` of `owner`, if any, that lie in the code of `elf`.
fn locate(elf: &Elf, owner: &Elf, symbols: ElfSymbolIterator64) -> Option<Vec<Located>> {
    let code: Vec<_> = elf.segments().filter(|it| it.permissions().executable()).collect();
    let mut source = None;
    let mut found = Vec::new();
    for symbol in symbols {
        let name = symbol.name_bytes().unwrap_or_default();
        if symbol.kind() == SymbolKind::File {
            source = Some(name).filter(|name| !name.is_empty());
        }
        // `name@VERSION` lives in the section of `name`.
        let name = name.split(|&byte| byte == b'@').next().unwrap_or_default();
        // Constants may share the code's segment, as is usual on aarch64, and assembly code may call
        // a table a function. Mapping symbols such as `$x` have no kind.
        let section = symbol.section_index().and_then(|index| owner.section_by_index(index).ok());
        let section = section
            .filter(|it| it.elf_section_header().sh_flags(owner.endian()).contains(SHF_EXECINSTR));
        let (Some(section), SymbolKind::Text, [_, ..]) = (section, symbol.kind(), name) else {
            continue;
        };
        let section = Section::from_name(section.name_bytes().unwrap_or_default());
        let location = code.iter().find_map(|segment| {
            let within = symbol.address().checked_sub(segment.address())?;
            let rest = segment.data().ok()?.get(within as usize..)?;
            let size = symbol.size().min(rest.len() as u64);
            Some((segment.file_range().0 + within, size, *rest.first_chunk()?))
        });
        if let Some((offset, size, entry)) = location {
            found.push((offset, name, size, entry, source.filter(|_| symbol.is_local()), section));
        }
    }
    found.sort_unstable();
    found.dedup_by_key(|&mut (offset, name, ..)| (offset, name));

    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let split: HashSet<_> = found.iter().filter_map(|it| it.1.strip_suffix(b".cold")).collect();
    let functions = found.chunk_by(|a, b| a.0 == b.0).map(|aliases| {
        let (offset, _, _, entry, source, section) = aliases[0];
        let function = Function {
            names: aliases.iter().map(|alias| text(alias.1)).collect(),
            source: source.map(text),
            split: aliases.iter().any(|alias| split.contains(alias.1)),
            ..Function::default()
        };
        let size = aliases.iter().map(|alias| alias.2).max().unwrap_or(0);
        Located { function, offset, size, entry, section }
    });
    let mut functions: Vec<Located> = functions.collect();
    assign_positions(&mut functions);
    (!functions.is_empty()).then_some(functions)
}

/// Sets [`Function::position`]. A linker keeps such functions in the order of its input.
fn assign_positions(functions: &mut [Located]) {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for Function { names, source, position, .. } in functions.iter_mut().map(|it| &mut it.function)
    {
        if let Some(source) = source {
            groups.entry((&names[0], &*source)).or_default().push(position);
        }
    }
    for group in groups.into_values().filter(|group| group.len() > 1) {
        let count = group.len();
        group
            .into_iter()
            .enumerate()
            .for_each(|(index, position)| *position = Some([index, count]));
    }
}

/// Looks where gdb does. A file from another build would put breakpoints inside instructions, so
/// its build id or checksum must match.
fn find_debug_file(elf: &Elf, path: &Path, debug_directories: &[PathBuf]) -> Option<Mmap> {
    let build_id = elf.build_id().ok().flatten().filter(|id| !id.is_empty());
    let link = elf.gnu_debuglink().ok().flatten();
    let mut candidates = Vec::new();
    if let Some(id) = build_id {
        let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let name = format!(".build-id/{}/{}.debug", &hex[..2], &hex[2..]);
        candidates.extend(debug_directories.iter().map(|directory| directory.join(&name)));
    }
    let beside = path.parent()?;
    let unlinked = path.with_added_extension("debug");
    let name = link.map_or(unlinked.file_name()?, |(name, _)| OsStr::from_bytes(name));
    candidates.extend([beside.join(name), beside.join(".debug").join(name)]);
    for directory in debug_directories {
        let mirrored = directory.join(beside.strip_prefix("/").unwrap_or(beside));
        candidates.extend([mirrored.join(name), directory.join(name)]);
    }
    candidates.iter().filter_map(|candidate| map(candidate).ok()).find(|data| {
        let Ok(debug) = Elf::parse(&data[..]) else { return false };
        debug.symbol_table().is_some()
            && match build_id {
                Some(_) => debug.build_id() == Ok(build_id),
                None => link.is_some_and(|(_, checksum)| crc32fast::hash(data) == checksum),
            }
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::collection::vec;
    use proptest::test_runner::TestRunner;

    use super::*;

    #[test]
    fn a_damaged_file_never_puts_a_function_outside_itself() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("f");
        let script = "echo 'static int f() { return 0; } int main() { return f(); }' | \
                      cc -xc - -o \"$0\" -Wl,-z,noseparate-code,-z,norelro";
        assert!(Command::new("sh").args(["-c", script]).arg(&path).status().unwrap().success());
        let clean = std::fs::read(&path).unwrap();
        assert!(Binary::parse(&clean, &path, &[]).unwrap().functions.len() > 2);
        let damage = vec((0..clean.len(), 0..=255u8), 1..60);
        let outcome = TestRunner::new(crate::seeded()).run(&damage, |damage| {
            let mut data = clean.clone();
            damage.into_iter().for_each(|(at, byte)| data[at] = byte);
            for it in Binary::parse(&data, &path, &[]).iter().flat_map(|binary| &binary.functions) {
                assert!(it.offset + it.size <= data.len() as u64);
                assert!(data[it.offset as usize..].starts_with(&it.entry));
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
