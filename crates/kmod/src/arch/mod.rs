//! What differs by processor. It goes by the files, so any machine can rewrite modules for either.

pub mod aarch64;
pub mod x86_64;

use anyhow::{Context, Result, ensure};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, RelocationType};
use object::read::elf::FileHeader;

pub const POINTER_SIZE: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    /// The relocation that fills in a pointer.
    pub fn pointer(self) -> RelocationType {
        match self {
            Self::X86_64 => x86_64::POINTER,
            Self::Aarch64 => elf::R_AARCH64_ABS64,
        }
    }

    /// Whether a relocation uses only the sum of symbol and addend, so that either may stand for a
    /// part of the other.
    pub fn adds_to_symbol(self, kind: RelocationType) -> bool {
        match self {
            Self::X86_64 => x86_64::SUMS.contains(&kind),
            Self::Aarch64 => aarch64::SUMS.contains(&kind),
        }
    }

    /// Whether the module loader is known to reject a relocation of this `kind`.
    pub fn rejects_relocation(self, kind: RelocationType) -> bool {
        self == Self::X86_64 && kind != elf::R_X86_64_NONE && !x86_64::SUMS.contains(&kind)
    }
}

/// The header of an ELF file, and its processor.
pub fn elf_header(file: &[u8]) -> Result<(&FileHeader64<LE>, Arch)> {
    ensure!(file.starts_with(&elf::ELFMAG), "not an ELF file");
    ensure!(file.len() >= size_of::<FileHeader64<LE>>(), "the ELF header is cut short");
    let header = FileHeader64::<LE>::parse(file).ok().filter(|header| header.is_little_endian());
    let known = header.and_then(|header| match header.e_machine(LE) {
        elf::EM_X86_64 => Some((header, Arch::X86_64)),
        elf::EM_AARCH64 => Some((header, Arch::Aarch64)),
        _ => None,
    });
    known.context("built for neither x86-64 nor little-endian aarch64")
}

/// The kernel inside a boot image that unpacks itself, or `None` if `image` is no such thing.
pub fn boot_payload(image: &[u8]) -> Result<Option<&[u8]>> {
    x86_64::boot_payload(image).or_else(|| aarch64::boot_payload(image)).transpose()
}

/// The little-endian word at `at`.
fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}
