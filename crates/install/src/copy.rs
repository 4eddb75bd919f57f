//! Builds the loader's copy: the real ld.so with two more segments, and the runtime as its entry point.
//!
//! | file offset | address       | content                                                 |
//! |-------------|---------------|---------------------------------------------------------|
//! | 0           | after the bss | new ELF header, program headers and build id note       |
//! | as in stock | as in stock   | the other stock segments, with the bss written as zeros |
//! | appended    | 0             | the first stock segment, with the stock headers         |
//! | appended    | last          | the runtime                                             |
//! | appended    |               | unallocated sections and section headers                |
//!
//! In memory the copy is the stock loader byte for byte, so one snapshot serves both. Tools need more:
//! - Wine's preloader needs the program headers inside a `PT_LOAD`.
//! - The kernel dumps a build id only from a mapping at file offset 0.
//! - `strip` keeps only the bytes that a section covers.
//! - perf finds a file by build id, and a function by file offset.
//! - Linux 6.1 clears an interpreter's bss only after its last segment, and writes there to do so.
//!   So the bss is in the file, and the runtime ends on a page boundary.

use anyhow::{Context, Result, ensure};
use forelink_check::arch::LARGEST_PAGE;
use forelink_format::elf::{self, FileHeader, Section, Segment};
use forelink_format::{Settings, digest};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::image;

const SHT_PROGBITS: u32 = 1;
const SHT_NOBITS: u32 = 8;
const SHF_ALLOC: u64 = 2;
const SHF_EXECINSTR: u64 = 4;

/// The name of each added section. For any other name, gdb warns that the debug file lacks it.
const ADDED_SECTION_NAME: &[u8] = b".gnu.liblist\0";
const BUILD_ID_SECTION_NAME: &[u8] = b".note.gnu.build-id\0";
/// `n_namesz`, `n_descsz`, `n_type` and "GNU".
const NOTE_HEADER_SIZE: usize = 16;
const MALFORMED: &str = "it is not a 64-bit ELF loader";

/// The parsed file of the stock loader.
struct StockLoader<'a> {
    bytes: &'a [u8],
    header: &'a FileHeader,
    segments: &'a [Segment],
    sections: &'a [Section],
    section_names: &'a [u8],
    last_load: &'a Segment,
}

impl<'a> StockLoader<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, segments) = elf::headers(bytes)?;
        let table = bytes.get(header.sections_offset as usize..)?;
        let count = header.section_count.into();
        let (sections, _) = <[Section]>::ref_from_prefix_with_elems(table, count).ok()?;
        let is_in_file = |offset: u64, size| offset.saturating_add(size) <= bytes.len() as u64;
        let is_valid_segment = |it: &Segment| {
            is_in_file(it.offset, it.file_size) && it.end().max(it.alignment) < 1 << 26
        };
        let is_valid_section = |it: &Section| {
            (it.kind == SHT_NOBITS || is_in_file(it.offset, it.size))
                && it.address.max(it.size).max(it.alignment) < 1 << 26
        };
        let (first_load, last_load) =
            elf::loads(segments).next().zip(elf::loads(segments).next_back())?;
        let is_valid = segments.iter().all(is_valid_segment)
            && sections.iter().all(is_valid_section)
            && (first_load.offset, first_load.address) == (0, 0)
            && elf::loads(segments).is_sorted_by_key(Segment::file_end)
            && last_load.offset >= LARGEST_PAGE
            && last_load.memory_size >= last_load.file_size;
        let section_names = match sections.get(usize::from(header.section_names)) {
            Some(names) => bytes.get(names.offset as usize..)?.get(..names.size as usize)?,
            None => &[],
        };
        is_valid.then_some(Self { bytes, header, segments, sections, section_names, last_load })
    }

    fn get_range(&self, offset: u64, size: u64) -> &'a [u8] {
        &self.bytes[offset as usize..][..size as usize]
    }

    /// Returns the section of the build id, and the `PT_NOTE` that contains it.
    fn find_build_id(&self) -> Option<(&'a Section, &'a Segment)> {
        let section = self.sections.iter().find(|section| {
            let name = self.section_names.get(section.name as usize..).unwrap_or_default();
            name.starts_with(BUILD_ID_SECTION_NAME) && section.kind != SHT_NOBITS
        })?;
        let mut notes = self.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE);
        Some((section, notes.find(|segment| contains_section(segment, section))?))
    }
}

fn contains_section(segment: &Segment, section: &Section) -> bool {
    section.flags & SHF_ALLOC != 0
        && section.address >= segment.address
        && section.address + section.size <= segment.end()
}

/// The positions of the parts of the copy.
struct Layout {
    /// The stock bytes below `moved_size` are at `moved_offset`.
    moved_size: u64,
    moved_offset: u64,
    /// The stock loader's last segment, with its bss.
    data: Segment,
    headers: Segment,
    runtime: Segment,
    /// The new `PT_NOTE` within `headers`. It is empty for a loader without a build id.
    notes: Segment,
}

impl Layout {
    fn translate_offset(&self, offset: u64) -> u64 {
        if offset < self.moved_size { offset + self.moved_offset } else { offset }
    }
}

fn new_load(flags: u32, offset: u64, address: u64, size: u64) -> Segment {
    Segment {
        kind: elf::PT_LOAD,
        flags,
        offset,
        address,
        physical_address: address,
        file_size: size,
        memory_size: size,
        alignment: LARGEST_PAGE,
    }
}

/// Appends `bytes` to `file` at a multiple of `alignment`, and returns that offset.
fn append_aligned(file: &mut Vec<u8>, bytes: &[u8], alignment: u64) -> u64 {
    let offset = file.len().next_multiple_of(alignment.max(1) as usize);
    file.resize(offset, 0);
    file.extend_from_slice(bytes);
    offset as u64
}

pub(crate) fn build(loader: &[u8], mut settings: Settings) -> Result<Vec<u8>> {
    let stock = StockLoader::parse(loader).context(MALFORMED)?;
    let last = stock.last_load;
    let data_end = last.end().next_multiple_of(LARGEST_PAGE);
    let data_size = data_end - last.address;
    let data = Segment { file_size: data_size, memory_size: data_size, ..*last };
    // A whole page, so that the kernel finds no gap for the vDSO before the runtime.
    let headers = new_load(elf::PF_R, 0, data_end, LARGEST_PAGE);

    let moved_loads = elf::loads(stock.segments).filter(|load| load.offset < headers.file_size);
    let moved_size = moved_loads.clone().map(Segment::file_end).max().context(MALFORMED)?;
    let alignment = moved_loads.clone().map(|load| load.alignment).fold(LARGEST_PAGE, u64::max);
    let mut copy = stock.get_range(0, last.file_end()).to_vec();
    copy.resize(data.file_end() as usize, 0);
    copy[..moved_size.max(headers.file_size) as usize].fill(0);
    let moved_offset = append_aligned(&mut copy, stock.get_range(0, moved_size), alignment);

    settings.loader_digest = elf::loader_digest(loader).context(MALFORMED)?;
    settings.loader_distance = headers.end() + image::SETTINGS_POSITION as u64;
    let runtime_file = image::runtime_with(&settings);
    let (code, runtime_size) = image::runtime_code(&runtime_file);
    let runtime_offset = append_aligned(&mut copy, code, LARGEST_PAGE);
    let runtime = new_load(elf::PF_R | elf::PF_X, runtime_offset, headers.end(), runtime_size);
    copy.resize(runtime.file_end() as usize, 0);

    let is_code_moved = moved_loads.clone().any(|load| load.flags & elf::PF_X != 0);
    let note_bytes = build_notes(&stock, is_code_moved.then_some(&copy));
    let segment_count = stock.segments.len() + 2;
    let notes_offset = (size_of::<FileHeader>() + segment_count * size_of::<Segment>()) as u64;
    let notes = Segment {
        kind: elf::PT_NOTE,
        alignment: 4,
        ..new_load(elf::PF_R, notes_offset, data_end + notes_offset, note_bytes.len() as u64)
    };
    ensure!(notes.file_end() < 4096, "its program headers and notes do not fit in one page");

    let layout = Layout { moved_size, moved_offset, data, headers, runtime, notes };
    let sections = build_sections(&stock, &layout, &mut copy);
    let sections_offset = append_aligned(&mut copy, sections.as_bytes(), 8);
    let header = FileHeader {
        entry: runtime.address + elf::headers(&runtime_file).expect("the runtime is ELF").0.entry,
        segments_offset: size_of::<FileHeader>() as u64,
        segment_count: segment_count as u16,
        sections_offset: if sections.is_empty() { 0 } else { sections_offset },
        section_count: sections.len().try_into().context("it has too many sections")?,
        ..*stock.header
    };
    let segments = build_segments(&stock, &layout);
    let first_page = [header.as_bytes(), segments.as_bytes(), &note_bytes].concat();
    ensure!(segments.len() == segment_count, MALFORMED);
    copy[..first_page.len()].copy_from_slice(&first_page);
    Ok(copy)
}

/// Returns the content of the new `PT_NOTE`: that of the stock one with the build id.
///
/// Where code has another file offset than in stock, as on aarch64, a build id that is derived from
/// `moved_content` precedes the stock one. perf, elfutils and the kernel read the first build id, so
/// they never apply the stock file's offsets to the copy. gdb and valgrind go by address and read
/// the last, so they still find the debug file, which valgrind cannot run without.
fn build_notes(stock: &StockLoader, moved_content: Option<&Vec<u8>>) -> Vec<u8> {
    let Some((section, segment)) = stock.find_build_id() else { return Vec::new() };
    let mut notes = stock.get_range(segment.offset, segment.file_size).to_vec();
    if let Some(content) = moved_content {
        let mut note = stock.get_range(section.offset, section.size).to_vec();
        let id = (0..).flat_map(|seed| digest(content, seed).to_le_bytes());
        note.iter_mut().skip(NOTE_HEADER_SIZE).zip(id).for_each(|(byte, new)| *byte = new);
        let index = ((section.address - segment.address) as usize).min(notes.len());
        notes.splice(index..index, note);
    }
    notes
}

fn build_segments(stock: &StockLoader, layout: &Layout) -> Vec<Segment> {
    let stock_notes = stock.find_build_id().map(|(_, segment)| segment);
    let translate = |segment: &Segment| match segment {
        _ if segment == stock.last_load => vec![layout.data, layout.headers, layout.runtime],
        _ if Some(segment) == stock_notes => vec![layout.notes],
        Segment { file_size: 0, .. } => vec![*segment],
        _ => vec![Segment { offset: layout.translate_offset(segment.offset), ..*segment }],
    };
    stock.segments.iter().flat_map(translate).collect()
}

/// Returns the section headers, and appends the unallocated sections to `copy`.
///
/// Each stock section keeps its index, because the dynamic symbols refer to it.
fn build_sections(stock: &StockLoader, layout: &Layout, copy: &mut Vec<u8>) -> Vec<Section> {
    let is_allocated = |section: &&Section| section.flags & SHF_ALLOC != 0;
    let addresses = stock.sections.iter().filter(is_allocated).map(|section| section.address);
    let Some(first_address) = addresses.min() else { return Vec::new() };
    let new_section = |offset, address, size| Section {
        name: stock.section_names.len() as u32,
        kind: SHT_PROGBITS,
        flags: SHF_ALLOC,
        address,
        offset,
        size,
        alignment: 1,
        ..Section::new_zeroed()
    };
    let Layout { data, headers, runtime, notes, .. } = layout;
    let build_id = stock.find_build_id();
    let mut sections = stock.sections.to_vec();
    let mut added = vec![new_section(layout.moved_offset, 0, first_address)];

    for (index, section) in sections.iter_mut().enumerate().skip(1) {
        if section.flags & SHF_ALLOC == 0 && section.kind != SHT_NOBITS {
            let mut content = stock.get_range(section.offset, section.size).to_vec();
            if index == usize::from(stock.header.section_names) {
                content.extend(ADDED_SECTION_NAME);
            }
            section.offset = append_aligned(copy, &content, section.alignment);
            section.size = content.len() as u64;
        } else if section.kind == SHT_NOBITS && contains_section(data, section) {
            section.kind = SHT_PROGBITS;
            section.offset = section.address - data.address + data.offset;
        } else if let Some((id, old)) = build_id.filter(|it| contains_section(it.1, section)) {
            // The note moves to the new `PT_NOTE`. Its stock bytes stay, as plain data.
            let growth = notes.file_size - old.file_size;
            let shift = if section.address > id.address { growth } else { 0 };
            let offset = notes.offset + section.address - old.address + shift;
            let size = section.size + if section == id { growth } else { 0 };
            added.push(Section { offset, address: headers.address + offset, size, ..*section });
            let offset = layout.translate_offset(section.offset);
            *section = new_section(offset, section.address, section.size);
        } else {
            section.offset = layout.translate_offset(section.offset);
        }
    }
    // valgrind requires the size of `.bss` that the debug file has, so the padding is a section too.
    let padding_size = data.end() - stock.last_load.end();
    added.push(new_section(data.file_end() - padding_size, stock.last_load.end(), padding_size));
    added.push(new_section(notes.file_end(), notes.end(), headers.end() - notes.end()));
    added.push(Section {
        flags: SHF_ALLOC | SHF_EXECINSTR,
        alignment: 4096,
        ..new_section(runtime.offset, runtime.address, runtime.file_size)
    });
    [sections, added].concat()
}

/// Whether the last segment of `copy` is this build's runtime, with any settings.
pub(crate) fn has_current_runtime(copy: &[u8]) -> bool {
    let compare = || {
        let segment = elf::loads(elf::headers(copy)?.1).next_back()?;
        let installed = elf::loader_bytes(copy, segment.address, segment.file_size)?;
        let (settings, _) = Settings::split(installed, image::SETTINGS_POSITION)?;
        Some(installed.starts_with(image::runtime_code(&image::runtime_with(&settings)).0))
    };
    compare() == Some(true)
}

/// `program` with `interpreter` as the loader that the kernel starts it with.
pub(crate) fn with_interpreter(mut program: Vec<u8>, interpreter: &[u8]) -> Option<Vec<u8>> {
    let (header, segments) = elf::headers(&program)?;
    let index = segments.iter().position(|segment| segment.kind == elf::PT_INTERP)?;
    let at = header.segments_offset as usize + index * size_of::<Segment>();
    let segment = Segment {
        offset: program.len() as u64,
        file_size: interpreter.len() as u64 + 1,
        ..segments[index]
    };
    segment.write_to_prefix(&mut program[at..]).ok()?;
    program.extend(interpreter.iter().chain([&0]));
    Some(program)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::paths::Paths;

    fn read_stock_loader() -> Vec<u8> {
        let paths = Paths::new();
        std::fs::read(&paths.stock).or_else(|_| std::fs::read(paths.link)).unwrap()
    }

    /// `sstrip` removes the section headers, and with them the name of the build id.
    #[test]
    fn the_copy_has_the_stock_segments_with_or_without_sections() {
        let mut loader = read_stock_loader();
        for _ in 0..2 {
            let copy = build(&loader, Settings::BLANK).unwrap();
            assert_eq!(elf::loader_digest(&copy).unwrap(), elf::loader_digest(&loader).unwrap());
            assert!(has_current_runtime(&copy) && !has_current_runtime(&loader));
            let (header, _) = FileHeader::mut_from_prefix(&mut loader).unwrap();
            (header.sections_offset, header.section_count, header.section_names) = (0, 0, 0);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 200,
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// The program headers are at the start of the file, and the section headers at its end.
        #[test]
        fn damaged_headers_cause_no_panic(
            changes in prop::collection::vec((-1600..700isize, any::<u8>()), 1..6),
        ) {
            let mut loader = read_stock_loader();
            let length = loader.len() as isize;
            for (offset, byte) in changes {
                loader[offset.rem_euclid(length) as usize] = byte;
            }
            if let Ok(copy) = build(&loader, Settings::BLANK) {
                prop_assert!(has_current_runtime(&copy));
            }
        }
    }
}
