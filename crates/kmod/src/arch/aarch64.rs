//! aarch64.
//!
//! The boot image is a copy of the kernel's memory, without an ELF header or sections, so its tables
//! are found by their contents. Modules have no unwind table, and ftrace does not scan their symbols.

use std::ops::Range;

use anyhow::{Context, Result};
use memchr::memmem;
use object::elf::{self, RelocationType};
use object::read::pe::PeFile64;

use super::word;
use crate::ksymtab::{EXPORT_NAME_OFFSET, EXPORT_SIZE};
use crate::strings::c_string;

/// The relocations that compilers use for data. Branches are not among them: the kernel sets a PLT
/// entry aside for each branch that has an addend, but only one for all others to a symbol.
pub const SUMS: [RelocationType; 11] = [
    elf::R_AARCH64_ABS64,
    elf::R_AARCH64_ABS32,
    elf::R_AARCH64_PREL64,
    elf::R_AARCH64_PREL32,
    elf::R_AARCH64_ADR_PREL_PG_HI21,
    elf::R_AARCH64_ADD_ABS_LO12_NC,
    elf::R_AARCH64_LDST8_ABS_LO12_NC,
    elf::R_AARCH64_LDST16_ABS_LO12_NC,
    elf::R_AARCH64_LDST32_ABS_LO12_NC,
    elf::R_AARCH64_LDST64_ABS_LO12_NC,
    elf::R_AARCH64_LDST128_ABS_LO12_NC,
];

/// The patches that make a kernel compare a module's build id are for x86-64.
pub const NO_PRERESOLVING: &str = "aarch64 modules cannot be preresolved safely: nothing would stop \
    another build of the kernel from loading them and jumping to wrong addresses. Use `forelink \
    kmod optimize`, which has nearly all of the gain";

/// The compressed `Image` inside an EFI zboot image (`vmlinuz.efi`), if `image` is one.
pub fn boot_payload(image: &[u8]) -> Option<Result<&[u8]>> {
    image.starts_with(b"MZ\0\0zimg").then_some(())?;
    let (start, size) = (word(image, 8)? as usize, word(image, 12)? as usize);
    Some(image.get(start..start + size).context("the EFI image is cut short"))
}

type NamedRange = (&'static str, Range<usize>);

/// The sections that can be told apart in a little-endian `Image`, or `None` if `image` is none.
/// Each has its name and its range in `image`. The header is in Documentation/arch/arm64/booting.rst.
pub fn image_sections(image: &[u8]) -> Option<Result<Vec<NamedRange>>> {
    (image.get(56..60)? == b"ARM\x64" && image[24] & 1 == 0).then_some(())?;
    let sections = [(".rodata", 0..image.len())]
        .into_iter()
        .chain(btf(image).map(|range| (".BTF", range)))
        .chain(export_tables(image).into_iter().flatten());
    // Only an `Image` that is also an EFI program tells its size.
    let size = PeFile64::parse(image).map(|pe| pe.section_table().max_section_file_offset());
    let whole = size.unwrap_or(0) <= image.len() as u64;
    Some(whole.then(|| sections.collect()).context("the Image is cut short"))
}

/// The largest block of BTF. Built-in BPF programs bring small ones of their own.
fn btf(image: &[u8]) -> Option<Range<usize>> {
    let blocks = memmem::find_iter(image, b"\x9f\xeb\x01\0").filter_map(|start| {
        let field = |index: usize| word(image, start + 4 * index).map(|value| value as usize);
        let (types_at, types_size, strings_at) = (field(2)?, field(3)?, field(4)?);
        let end = start + field(1)? + strings_at + field(5)?;
        (types_at == 0 && strings_at == types_size && end <= image.len()).then_some(start..end)
    });
    blocks.max_by_key(Range::len)
}

/// The linker puts the two sorted tables of exports side by side, then a CRC for each entry, then
/// the names. They are found from `module_layout`, which a kernel exports only if it has CRCs.
fn export_tables(image: &[u8]) -> Option<[NamedRange; 5]> {
    let name_of = |entry: usize| {
        let field = entry + EXPORT_NAME_OFFSET;
        Some(field + usize::try_from(word(image, field)?.cast_signed()).ok()?)
    };
    let name = |entry: usize| {
        let name = c_string(image.get(name_of(entry)?..)?)?;
        let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        (is_identifier && !name.is_empty()).then_some(name)
    };
    let landmarks: Vec<usize> = memmem::find_iter(image, b"module_layout\0").collect();
    let is_landmark = |at: usize| landmarks.binary_search(&at).is_ok();
    let mut known = (0..image.len()).step_by(4).filter(|&at| name_of(at).is_some_and(is_landmark));
    known.find_map(|known| {
        let earlier = (0..=known).rev().step_by(EXPORT_SIZE);
        let start = earlier.take_while(|&entry| name(entry).is_some()).last()?;
        let names: Vec<&str> = (start..).step_by(EXPORT_SIZE).map_while(name).collect();
        let open = names.chunk_by(|a, b| a < b).next()?.len();
        let (gpl, crcs) = (start + open * EXPORT_SIZE, start + names.len() * EXPORT_SIZE);
        let (gpl_crcs, strings) = (crcs + open * 4, crcs + names.len() * 4);
        let first_name = (start..crcs).step_by(EXPORT_SIZE).filter_map(name_of).min()?;
        (names.len() > 100 && strings <= first_name).then_some([
            ("__ksymtab", start..gpl),
            ("__ksymtab_gpl", gpl..crcs),
            ("__kcrctab", crcs..gpl_crcs),
            ("__kcrctab_gpl", gpl_crcs..strings),
            ("__ksymtab_strings", strings..image.len()),
        ])
    })
}
