//! Sets aside the words that depend on one library alone, for files that snapshots share.
//!
//! A part is named by its content, so it must come out the same for every program. It holds a
//! library's pointers to itself, and the constants that come from its file. Where a program
//! interposes a symbol, the part still has the library's own definition, and the snapshot's own
//! words, which are written later, correct it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;
use forelink_format::elf::*;
use forelink_format::snapshot::SnapshotDraft;
use forelink_format::{Place, Region};

use super::model::Word;
use super::patches::{Group, pack_chunks};
use crate::elf::ElfFile;
use crate::inputs::Inputs;
use crate::record::Recording;

// In words. Each part costs a start one more open file.
/// A library with this many gets a part of its own. The others share one.
const ALONE: usize = 16 << 10;
const FEWEST_IN_PART: usize = 6 << 10;
/// Fewer take less room than the patches that would name them.
const FEWEST_IN_GROUP: usize = 24;

/// Never zero. What a private file gave is not found under a public name. A snapshot that needs the
/// same bytes twice in a row takes the second from a `twin`, as it reads a name's chunks in one pass.
pub fn part_name(bytes: &[u8], is_public: bool, twin: bool) -> u64 {
    let hash =
        blake3::Hasher::new().update(&[is_public.into(), twin.into()]).update(bytes).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32 bytes")).max(1)
}

pub struct Part {
    pub name: u64,
    pub bytes: Vec<u8>,
}

/// What one piece of a library can give to a part, at the places where a restore writes it.
struct Offer {
    words: Vec<Word>,
    /// The library's own definitions, for slots that hold another's.
    overridden: Vec<Word>,
}

struct Library<'a> {
    elf: &'a ElfFile,
    base: Place,
    /// For each slot whose symbol the library defines, that definition's address.
    definitions: HashMap<u64, u64>,
    offers: Vec<Offer>,
}

pub struct Parts<'a> {
    inputs: &'a Inputs,
    /// By path, since the order of loading differs between programs.
    libraries: BTreeMap<&'a Path, Library<'a>>,
    /// The libraries' pointers to each other, which programs with the same libraries have in common.
    imports: Vec<Word>,
}

impl<'a> Parts<'a> {
    pub fn new(recording: &Recording, inputs: &'a Inputs) -> Result<Self> {
        let mut libraries = BTreeMap::new();
        for (&index, &base) in
            recording.objects.iter().filter(|it| it.1.region == Region::Libraries)
        {
            let input = &inputs.files[index];
            if let Some(elf) = &input.elf {
                let library =
                    Library { elf, base, definitions: definitions(elf)?, offers: Vec::new() };
                libraries.insert(input.path.as_path(), library);
            }
        }
        Ok(Parts { inputs, libraries, imports: Vec::new() })
    }

    /// Takes what can be shared out of `words`, which are one piece of an input.
    /// `copied` are that piece's constants from the file, and `moved` gives where a word is written.
    pub fn take(
        &mut self,
        input: usize,
        words: &mut Vec<Word>,
        copied: &mut Vec<Word>,
        moved: impl Fn(Word) -> Word,
    ) {
        let Some(library) = self.libraries.get_mut(self.inputs.files[input].path.as_path()) else {
            return;
        };
        let (base, span) = (library.base, library.elf.span());
        let address = |place: Place| place.offset.wrapping_sub(base.offset);
        let is_own = |word: &Word| {
            word.target.region == Region::Libraries && span.contains(&address(word.target))
        };
        let aligned = |word: &Word| word.place.offset.is_multiple_of(8);
        let own = words.extract_if(.., |word| aligned(word) && is_own(word));
        let own = own.chain(copied.drain(..)).map(&moved).collect();
        let defined = |word: &Word| {
            let target = base.plus(*library.definitions.get(&address(word.place))?);
            Some(Word { target, ..*word }).filter(is_own)
        };
        let overridden =
            words.iter().filter(|word| aligned(word)).filter_map(defined).map(&moved).collect();
        library.offers.push(Offer { words: own, overridden });
        let is_import = |word: &mut Word| aligned(word) && word.target.region == Region::Libraries;
        self.imports.extend(words.extract_if(.., is_import).map(&moved));
    }

    /// Adds the parts' chunks to the draft. The words that are not worth sharing go to `rest`.
    pub fn finish(self, draft: &mut SnapshotDraft, rest: &mut Vec<Word>) -> Vec<Part> {
        let is_public = self.inputs.are_public();
        let (mut files, mut small) = (Vec::new(), Vec::new());
        for library in self.libraries.into_values() {
            let (offers, tiny): (Vec<_>, Vec<_>) =
                library.offers.into_iter().partition(|it| it.count() >= FEWEST_IN_GROUP);
            rest.extend(tiny.into_iter().flat_map(|offer| offer.words));
            let is_alone = offers.iter().map(Offer::count).sum::<usize>() >= ALONE;
            let offers = offers.into_iter().map(|offer| (library.base.offset, offer));
            if is_alone { files.push(offers.collect()) } else { small.extend(offers) }
        }
        // Imports come last, as they too correct interposed slots.
        let imports = vec![(0, Offer { words: self.imports, overridden: Vec::new() })];
        for offers in [small, imports] {
            if offers.iter().map(|(_, offer)| offer.count()).sum::<usize>() >= FEWEST_IN_PART {
                files.push(offers);
            } else {
                rest.extend(offers.into_iter().flat_map(|(_, offer)| offer.words));
            }
        }

        let mut parts: Vec<Part> = Vec::new();
        for offers in files {
            let groups: Vec<_> =
                offers.into_iter().map(|(base, offer)| (base, offer.sorted())).collect();
            let first = draft.chunks.len();
            let bytes =
                pack_chunks(groups.iter().map(|(base, words)| Group { words, base: *base }), draft);
            let mut name = part_name(&bytes, is_public, false);
            if parts.last().is_some_and(|last| last.name == name) {
                name = part_name(&bytes, is_public, true);
            }
            draft.chunks[first..].iter_mut().for_each(|chunk| chunk.part = name);
            parts.push(Part { name, bytes });
        }
        parts
    }
}

impl Offer {
    fn count(&self) -> usize {
        self.words.len() + self.overridden.len()
    }

    /// In the order of their places, so that a restore passes over each page once.
    fn sorted(mut self) -> Vec<Word> {
        self.words.append(&mut self.overridden);
        self.words.sort_by_key(|word| word.place);
        self.words
    }
}

/// This only guesses what ld.so would write if nothing interposed. A wrong guess costs room.
fn definitions(elf: &ElfFile) -> Result<HashMap<u64, u64>> {
    let relative =
        elf.value(DT_RELACOUNT).unwrap_or(0).saturating_mul(size_of::<Relocation>() as u64);
    let start = elf.value(DT_RELA).unwrap_or(0).saturating_add(relative);
    let data: Vec<Relocation> =
        elf.read(start, elf.value(DT_RELASZ).unwrap_or(0).saturating_sub(relative))?;
    let (calls, symbols): (Vec<Relocation>, Vec<Symbol>) =
        (elf.table(DT_JMPREL)?, elf.table(DT_SYMTAB)?);
    let defined = |relocation: &Relocation| {
        let symbol =
            symbols.get(relocation.symbol as usize).filter(|symbol| symbol.section != 0)?;
        Some((relocation.address, symbol.value.wrapping_add_signed(relocation.addend)))
    };
    Ok(data.iter().chain(&calls).filter_map(defined).collect())
}
