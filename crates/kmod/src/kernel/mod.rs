//! A kernel image: its exports, build id and version string.
//!
//! A stripped vmlinuz is enough. On x86-64 its payload is an ELF file that has lost its symbol table
//! but keeps its sections, and the tables that the module loader searches are sections.

mod dropped;
mod exports;
mod loader;

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable};
use serde::{Serialize, Serializer};

pub use self::exports::Exports;
use self::loader::LoaderRules;
use crate::arch::{self, Arch, aarch64};
use crate::btf::Btf;
use crate::certificate::{self, Certificate};
use crate::compression::{Compression, read_expanded};
use crate::memory;
use crate::strings::c_string;

/// An upper bound on the memory for the parsed exports and BTF. Debian's kernels need a third of it.
const TABLES_SIZE: u64 = 48 << 20;

/// The GNU build id, which differs between any two builds of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildId(pub Vec<u8>);

impl fmt::Display for BuildId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

impl Serialize for BuildId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A section of the image that is loaded into memory.
pub struct KernelSection {
    pub name: String,
    pub address: u64,
    pub size: u64,
    /// Where its bytes are in [`Kernel::vmlinux`]; empty for zero-filled sections.
    pub file_range: std::ops::Range<usize>,
}

pub struct Kernel {
    pub arch: Arch,
    vmlinux: Vec<u8>,
    sections: Vec<KernelSection>,
    build_id: Option<BuildId>,
    vermagic: String,
    exports: Result<Exports, String>,
    certificates: OnceLock<Vec<Certificate>>,
    pub(crate) rules: LoaderRules,
    /// The size of `struct module`, if the loader checks it and BTF tells it.
    pub(crate) module_size: Option<u64>,
}

impl Kernel {
    /// Reads a vmlinux or a boot image, either of which may be compressed.
    pub fn open(path: &Path) -> Result<Self> {
        read_expanded(path)
            .and_then(Self::parse)
            .with_context(|| format!("cannot read the kernel {}", path.display()))
    }

    pub fn parse(image: Vec<u8>) -> Result<Self> {
        let vmlinux = arch::boot_payload(&image)?.map(expand_payload).transpose()?.unwrap_or(image);
        memory::require(TABLES_SIZE)?;
        let (arch, sections, build_id, dropped) = match aarch64::image_sections(&vmlinux) {
            Some(ranges) => {
                let sections = ranges?.into_iter().map(|(name, file_range)| KernelSection {
                    name: name.to_owned(),
                    address: file_range.start as u64,
                    size: file_range.len() as u64,
                    file_range,
                });
                (Arch::Aarch64, sections.collect(), None, HashMap::new())
            }
            None => {
                ensure!(
                    vmlinux.starts_with(&elf::ELFMAG),
                    "neither a vmlinux nor a boot image for x86-64 or little-endian aarch64"
                );
                let (header, arch) = arch::elf_header(&vmlinux)?;
                let table = header.sections(LE, &*vmlinux)?;
                let dropped = table.section_by_name(LE, dropped::DROPPED_SECTION.as_bytes());
                let dropped = dropped.map_or(Ok(&[][..]), |(_, it)| it.data(LE, &*vmlinux))?;
                let sections = loaded_sections(&table, &vmlinux)?;
                (arch, sections, build_id(&table, &vmlinux)?, dropped::dropped_exports(dropped)?)
            }
        };
        let mut kernel = Self {
            arch,
            vmlinux,
            sections,
            build_id,
            vermagic: String::new(),
            exports: Ok(Exports::default()),
            certificates: OnceLock::new(),
            rules: LoaderRules::default(),
            module_size: None,
        };
        kernel.vermagic =
            kernel.find_vermagic().context("not a Linux kernel that is built to load modules")?;
        ensure!(
            !dropped.is_empty() || kernel.section(dropped::SYMBOL_GET_SECTION).is_none(),
            "its export tables were removed; pass the vmlinux of this build instead"
        );
        kernel.exports = kernel.read_exports(dropped).map_err(|error| format!("{error:#}"));
        kernel.rules = LoaderRules::detect(kernel.section_data(".rodata").unwrap_or_default());
        kernel.module_size = (kernel.section_data(".BTF"))
            .filter(|_| kernel.rules.checks_module_size)
            .and_then(|data| Btf::parse(data, None).ok()?.size_of("module").ok());
        Ok(kernel)
    }

    /// The uncompressed file.
    pub fn vmlinux(&self) -> &[u8] {
        &self.vmlinux
    }

    pub fn section(&self, name: &str) -> Option<&KernelSection> {
        self.sections.iter().find(|section| section.name == name)
    }

    pub fn section_data(&self, name: &str) -> Option<&[u8]> {
        self.section(name).map(|section| &self.vmlinux[section.file_range.clone()])
    }

    pub fn build_id(&self) -> Result<&BuildId> {
        self.build_id.as_ref().context("the kernel has no build id")
    }

    /// As `uname -r` prints it.
    pub fn release(&self) -> &str {
        split_vermagic(&self.vermagic).0
    }

    /// Whether vermagic names `option`, such as `mod_unload`.
    pub fn has_option(&self, option: &str) -> bool {
        split_vermagic(&self.vermagic).1.split(' ').any(|word| word == option)
    }

    /// Fails if the kernel does not keep code in the order in which it was linked.
    pub fn check_moves_as_one(&self) -> Result<()> {
        // FG-KASLR keeps a section for each function, to shuffle them at boot.
        let code_sections = self.sections.iter().filter(|s| s.name.starts_with(".text."));
        ensure!(code_sections.count() < 100, "the kernel moves each function by itself (FG-KASLR)");
        Ok(())
    }

    /// Fails if the export tables have a layout that is not known.
    pub fn exports(&self) -> Result<&Exports> {
        match &self.exports {
            Ok(exports) => Ok(exports),
            Err(cause) => bail!("the kernel's export tables have an unknown layout: {cause}"),
        }
    }

    pub(crate) fn vermagic(&self) -> &str {
        &self.vermagic
    }

    /// Returns the X.509 certificates that are built into the image.
    pub(crate) fn get_certificates(&self) -> &[Certificate] {
        self.certificates.get_or_init(|| certificate::find_all(&self.vmlinux))
    }

    /// The loader's copy of vermagic: the banner's release, then words for a few options.
    fn find_vermagic(&self) -> Option<String> {
        const BANNER: &[u8] = b"Linux version ";
        let rodata = self.section_data(".rodata")?;
        let release = memchr::memmem::find_iter(rodata, BANNER)
            .filter_map(|at| c_string(&rodata[at + BANNER.len()..]))
            .find(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))?
            .split_inclusive(' ')
            .next()?;
        let is_option = |word: &str| {
            ["SMP", "preempt", "preempt_rt", "mod_unload", "modversions", "aarch64"].contains(&word)
                || word.starts_with("RANDSTRUCT_")
        };
        memchr::memmem::find_iter(rodata, release)
            .filter_map(|at| c_string(&rodata[at..]))
            .find(|text| split_vermagic(text).1.split_terminator(' ').all(is_option))
            .map(str::to_owned)
    }
}

/// The release and the options.
pub(crate) fn split_vermagic(vermagic: &str) -> (&str, &str) {
    vermagic.split_once(' ').unwrap_or((vermagic, ""))
}

fn expand_payload(payload: &[u8]) -> Result<Vec<u8>> {
    match Compression::of(payload) {
        Some(compression) => compression.expand(payload),
        None if payload.starts_with(&elf::ELFMAG) => {
            memory::require(payload.len() as u64).map(|()| payload.to_vec())
        }
        None => bail!("not compressed with gzip, lz4, lzma, xz or zstd; pass its vmlinux instead"),
    }
}

type Table<'file> = SectionTable<'file, FileHeader64<LE>>;

fn loaded_sections(table: &Table, file: &[u8]) -> Result<Vec<KernelSection>> {
    let loaded = table.iter().filter(|header| header.sh_flags(LE).contains(elf::SHF_ALLOC));
    loaded
        .map(|header| {
            let length = header.data(LE, file)?.len();
            let start = if length == 0 { 0 } else { header.sh_offset(LE) as usize };
            Ok(KernelSection {
                name: String::from_utf8_lossy(table.section_name(LE, header)?).into_owned(),
                address: header.sh_addr(LE),
                size: header.sh_size(LE),
                file_range: start..start + length,
            })
        })
        .collect()
}

fn build_id(table: &Table, file: &[u8]) -> Result<Option<BuildId>> {
    for header in table.iter() {
        let Some(mut notes) = header.notes(LE, file)? else { continue };
        while let Some(note) = notes.next()? {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                return Ok(Some(BuildId(note.desc().to_vec())));
            }
        }
    }
    Ok(None)
}
