//! x86-64: the bzImage, relocations and the unwind table.

use anyhow::{Context, Result};
use object::elf::{self, RelocationType};

use super::word;
use crate::compression::Compression;

/// The relocation that fills in a pointer.
pub const POINTER: RelocationType = elf::R_X86_64_64;
/// The relocation that fills in a 32-bit distance from its own place.
pub const RELATIVE_POINTER: RelocationType = elf::R_X86_64_PC32;
/// The size of `struct orc_entry`.
pub const UNWIND_RULE_SIZE: usize = 6;

/// The relocations that use only the sum of symbol and addend. The loader applies no others.
pub const SUMS: [RelocationType; 6] = [
    POINTER,
    RELATIVE_POINTER,
    elf::R_X86_64_32,
    elf::R_X86_64_32S,
    elf::R_X86_64_PC64,
    elf::R_X86_64_PLT32,
];

/// The vmlinux inside a bzImage, if `image` is one. The offsets are those of
/// Documentation/arch/x86/boot.rst.
pub fn boot_payload(image: &[u8]) -> Option<Result<&[u8]>> {
    image.get(0x202..)?.starts_with(b"HdrS").then_some(())?;
    let setup_sectors = if image[0x1f1] == 0 { 4 } else { usize::from(image[0x1f1]) };
    let start = (setup_sectors + 1) * 512 + word(image, 0x248)? as usize;
    let payload = image.get(start..start + word(image, 0x24c)? as usize);
    Some(payload.context("the bzImage is cut short").map(|payload| {
        match Compression::of(payload) {
            // The build appends the expanded size to every format but gzip, which ends in it anyway.
            None | Some(Compression::Gzip) => payload,
            Some(_) => &payload[..payload.len().saturating_sub(4)],
        }
    }))
}
