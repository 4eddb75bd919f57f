//! Chooses the steps of a restore, and their order.

mod pieces;

use std::collections::BTreeMap;

use anyhow::Result;
use forelink_format::elf::PT_TLS;
use forelink_format::snapshot::{Action, SnapshotDraft, Step, UNIT};
use forelink_format::{Extent, Place, Region, digest};

use super::model::{Model, Word, put};
use super::parts::{Part, Parts};
use super::patches::{Group, pack, pack_chunks};
use crate::arch;
use crate::inputs::Inputs;
use crate::machine::page_size;
use crate::record::{Area, Recording, Source};
use pieces::{Origin, Piece};

// These are in pages, and come from timing the alternatives on Debian's programs.
/// From this many changed pages on, the optional system calls are worth reading the seccomp mode.
const OPTIONAL_CALLS_PAY: usize = 60;
/// A call for fewer pages costs as much as their faults.
const CALL_PAYS: u64 = 2;
/// From this many words on, one more read costs less than the memory to hold them all.
const STREAMING_PAYS: usize = 4 << 10;

struct Planner<'a> {
    model: Model,
    recording: &'a Recording,
    /// The pages that differ from their source, and what the source holds.
    changed: BTreeMap<Place, Vec<u8>>,
    /// Bytes that are written after pages are moved.
    late: Vec<Place>,
    draft: SnapshotDraft,
}

/// A snapshot's tables, and what is stored after them.
#[derive(Default)]
pub struct Plan {
    pub draft: SnapshotDraft,
    pub parts: Vec<Part>,
    chunks: Vec<u8>,
    shared: Vec<u8>,
}

impl Plan {
    pub fn into_bytes(mut self) -> Vec<u8> {
        let alignment = if self.shared.is_empty() { 1 } else { page_size() as usize };
        let shared_start = (self.draft.length() + self.chunks.len()).next_multiple_of(alignment);
        self.draft.header.shared = self.shared.len() as u64;
        self.draft.header.shared_checksum = digest(&self.shared, 0);
        self.draft.header.file_size = (shared_start + self.shared.len()) as u64;
        let mut bytes = [self.draft.to_bytes(), self.chunks].concat();
        bytes.resize(shared_start, 0);
        bytes.extend(self.shared);
        bytes
    }
}

pub fn plan(
    mut model: Model,
    recording: &Recording,
    inputs: &Inputs,
    fixed_base: Option<u64>,
) -> Result<Plan> {
    if let Some(base) = fixed_base {
        for word in model.words.extract_if(.., |word| word.target.region == Region::Libraries) {
            put(
                &mut model.constant,
                word.place,
                &base.wrapping_add(word.target.offset).to_ne_bytes(),
            );
        }
    }
    let slots = model.resolvers.iter().map(|resolver| resolver.slot);
    let mut late: Vec<Place> = slots
        .chain(model.fills.iter().map(|fill| fill.place))
        .flat_map(|it| [it, it.plus(7)])
        .collect();
    late.sort();
    let mut planner = Planner {
        model,
        recording,
        changed: BTreeMap::new(),
        late,
        draft: SnapshotDraft::default(),
    };
    planner.find_changes(inputs)?;
    planner.split_bss_boundaries(inputs);
    // A loader that maps ld.so.cache and does not keep it unmaps it at the end of its work.
    let unmapped_input =
        inputs.get_library_cache_index().filter(|_| recording.unmaps_library_cache);
    planner.draft.header.unmap_file_count = unmapped_input.map_or(0, |index| index as u64 + 1);

    let (mut pieces, shared) = planner.divide(fixed_base.is_some());
    let sealed_staging = planner.assign_staging(&mut pieces);
    // A fixed layout's words are of use to no other program.
    let parts = fixed_base.is_none().then(|| Parts::new(recording, inputs)).transpose()?;
    let (chunks, parts) =
        planner.steps(&pieces, &shared, sealed_staging, inputs.files.len(), parts);

    let Planner { model, mut draft, changed, .. } = planner;
    let header = &mut draft.header;
    (header.span, header.alignment, header.order) =
        (recording.span, recording.alignment, recording.bases.order());
    if let Some(base) = fixed_base {
        let mut bases = recording.bases;
        // It lies below what the kernel maps, and above the program.
        bases[Region::Libraries] = bases[Region::Loader].min(bases[Region::Vdso]) - 1;
        (header.fixed_base, header.order) = (base, bases.order());
    }
    if !model.resolvers.is_empty() {
        header.tls = static_tls(recording, inputs);
        header.tls_is_in_loader = (recording.thread_pointer.region == Region::Loader).into();
    }
    let largest_chunk = draft.chunks.iter().map(|chunk| chunk.size() as u64).max().unwrap_or(0);
    header.buffer_size = header.tls.length.max(largest_chunk);
    header.needs_optional_calls =
        (changed.len() >= OPTIONAL_CALLS_PAY || !shared.is_empty()).into();
    (draft.calls, draft.fills, draft.resolvers) = (model.calls, model.fills, model.resolvers);
    Ok(Plan { draft, parts, chunks, shared })
}

/// A range of the thread pointer's region that holds at least the main thread's static TLS.
fn static_tls(recording: &Recording, inputs: &Inputs) -> Extent {
    let blocks = recording
        .objects
        .keys()
        .filter_map(|&index| inputs.files[index].elf.as_ref()?.segment(PT_TLS));
    let size = blocks.fold(0u64, |sum, block| {
        sum.saturating_add(block.memory_size).saturating_add(block.alignment)
    });
    let range = arch::static_tls(recording.thread_pointer.offset, size);
    let area = recording
        .area(recording.thread_pointer)
        .map_or(0..0, |area| area.place.offset..area.end().offset);
    let offset = range.start.max(area.start);
    Extent { offset, length: range.end.min(area.end).saturating_sub(offset) }
}

impl Planner<'_> {
    fn push(&mut self, action: Action, place: Place, length: u64, protection: u32, source: u64) {
        let (offset, length) = ((place.offset / UNIT) as u32, (length / UNIT) as u32);
        self.draft.steps.push(Step {
            action,
            region: place.region,
            protection: protection as u16,
            offset,
            length,
            source: source as u32,
        });
    }

    fn push_plain(&mut self, action: Action, source: usize) {
        self.draft.steps.push(Step { action, source: source as u32, ..Step::default() });
    }

    /// Returns the bytes of the snapshot's own chunks, and its parts.
    fn steps(
        &mut self,
        pieces: &[Piece],
        shared: &[u8],
        sealed_staging: u64,
        file_count: usize,
        mut parts: Option<Parts>,
    ) -> (Vec<u8>, Vec<Part>) {
        let (libraries, others): (Vec<Piece>, Vec<Piece>) =
            pieces.iter().partition(|it| it.area.place.region == Region::Libraries);
        let mut by_input = vec![Vec::new(); file_count];
        for piece in libraries.iter().filter(|piece| piece.origin == Origin::Own) {
            by_input[if let Source::File { input, .. } = piece.area.source { input } else { 0 }]
                .push(*piece);
        }
        for input in (1..file_count).filter(|&input| by_input[input].is_empty()) {
            self.push_plain(Action::Validate, input);
        }
        // The kernel adds mappings fastest from the lowest up, and the loader placed them downwards.
        for (input, pieces) in by_input.iter().enumerate().rev() {
            if input != 0 && !pieces.is_empty() {
                self.push_plain(Action::Open, input);
            }
            self.map(pieces);
        }
        for piece in &libraries {
            if let Origin::Shared(offset) = piece.origin {
                self.push(
                    Action::MapSnapshot,
                    piece.area.place,
                    piece.area.length,
                    piece.first_protection(),
                    offset / UNIT,
                );
            }
        }
        self.populate(&libraries);

        let (mut early, mut late) = (Vec::new(), Vec::new());
        for piece in pieces {
            let (mut copied, mut words) = self.words(piece, shared);
            let moved = |word: Word| Word { place: piece.destination(word.place), ..word };
            if let (Source::File { input, .. }, Some(parts)) = (piece.area.source, &mut parts) {
                parts.take(input, &mut words, &mut copied, moved);
            }
            let is_early =
                piece.origin != Origin::Own || piece.area.place.region == Region::Libraries;
            if is_early { &mut early } else { &mut late }
                .extend(copied.into_iter().chain(words).map(moved));
        }
        let parts = parts.map(|it| it.finish(&mut self.draft, &mut early)).unwrap_or_default();
        let mut streamed = Vec::new();
        if early.len() >= STREAMING_PAYS {
            streamed.extend(early.extract_if(.., |word| word.place.offset.is_multiple_of(8)));
            streamed.sort_by_key(|word| word.place);
        }
        let chunks =
            pack_chunks([Group { words: &streamed, base: 0 }].into_iter(), &mut self.draft);
        self.push_plain(Action::Stream, 0);
        self.write(&early);
        if sealed_staging != 0 {
            self.push(
                Action::Protect,
                Region::Staging.at(0),
                sealed_staging,
                libc::PROT_READ as u32,
                0,
            );
        }
        self.move_staged(&libraries);
        (0..self.model.calls.len()).for_each(|index| self.push_plain(Action::Call, index));

        self.push_plain(Action::Commit, 0);
        self.populate(&others);
        self.write(&late);
        self.move_staged(&others);
        self.push_plain(Action::Fill, 0);
        if !self.model.resolvers.is_empty() {
            self.push_plain(Action::Resolve, 0);
        }
        for piece in pieces.iter().filter(|piece| piece.first_protection() != piece.area.protection)
        {
            self.push(
                Action::Protect,
                piece.area.place,
                piece.area.length,
                piece.area.protection,
                0,
            );
        }
        if let Some(place) = self.recording.early_init {
            self.push(Action::InitializeLibc, place, 0, 0, place.offset % UNIT);
        }
        (chunks, parts)
    }

    /// Maps pieces of one source. Each segment takes one `mmap`, which costs less than splitting a
    /// larger mapping. A gap is mapped with the segment before it, or else readable, and then
    /// protected. ld.so does that too, so a seccomp filter may forbid `mmap` with `PROT_NONE`.
    fn map(&mut self, pieces: &[Piece]) {
        let continues = |one: &Piece, next: &Piece| {
            let follows = one.area.end() == next.area.place
                && one.area.part(one.area.length, 0).source == next.area.source;
            let (one, next) = (one.first_protection(), next.first_protection());
            follows && (one == next || (next == 0 && one & libc::PROT_WRITE as u32 == 0))
        };
        for group in pieces.chunk_by(continues) {
            let protection = match group[0].first_protection() {
                0 => libc::PROT_READ as u32,
                protection => protection,
            };
            let length = group.iter().map(|piece| piece.area.length).sum();
            self.push_mapping(Area { length, ..group[0].area }, protection);
            for gap in group.iter().filter(|piece| piece.first_protection() != protection) {
                self.push(Action::Protect, gap.area.place, gap.area.length, 0, 0);
            }
        }
    }

    fn push_mapping(&mut self, Area { place, length, source, .. }: Area, protection: u32) {
        match source {
            Source::File { offset, .. } => {
                self.push(Action::MapFile, place, length, protection, offset / UNIT)
            }
            _ => self.push(Action::MapZero, place, length, protection, 0),
        }
    }

    fn populate(&mut self, pieces: &[Piece]) {
        let own = pieces.iter().filter(|piece| piece.origin == Origin::Own);
        let runs: Vec<Area> = own
            .flat_map(|piece| self.runs(&piece.area))
            .filter(|run| run.1)
            .map(|run| run.0)
            .collect();
        for runs in runs.chunk_by(|one, next| one.end() == next.place) {
            let length = runs.iter().map(|run| run.length).sum();
            if length >= CALL_PAYS * page_size() {
                self.push(Action::Populate, runs[0].place, length, 0, 0);
            }
        }
    }

    fn move_staged(&mut self, pieces: &[Piece]) {
        for piece in pieces {
            if let Origin::Staged(offset) = piece.origin {
                self.push(
                    Action::Move,
                    piece.area.place,
                    piece.area.length,
                    piece.first_protection(),
                    offset / UNIT,
                );
            }
        }
    }

    fn write(&mut self, words: &[Word]) {
        let patches = pack(Group { words, base: 0 }, &mut self.draft);
        patches.for_each(|index| self.push_plain(Action::Write, index));
    }

    /// The words that turn the piece's origin into the piece: those that only repeat its source,
    /// and all others.
    fn words(&self, piece: &Piece, shared: &[u8]) -> (Vec<Word>, Vec<Word>) {
        let (area, page) = (&piece.area, page_size());
        let (zeros, mut copied, mut others) = (vec![0; page as usize], Vec::new(), Vec::new());
        for (&start, source) in self.changed.range(area.place..area.end()) {
            let before = match piece.origin {
                Origin::Own => source,
                Origin::Staged(_) => &zeros,
                Origin::Shared(offset) => {
                    &shared[(offset + start.offset - area.place.offset) as usize..]
                }
            };
            let after = self.model.constant.get(start, page).expect("changed pages are recorded");
            let [before, after, source] = [before, after, source].map(|it| it.as_chunks::<8>().0);
            let words = self.model.words_in(start, start.plus(page));
            let mut moving = words.iter().map(|word| word.place.offset).peekable();
            for (index, after) in after.iter().enumerate() {
                let place = start.plus(8 * index as u64);
                while moving.next_if(|&offset| offset < place.offset).is_some() {}
                if before[index] != *after && moving.peek() != Some(&{ place.offset }) {
                    let word =
                        Word { place, target: Region::Absolute.at(u64::from_ne_bytes(*after)) };
                    if source[index] == *after { &mut copied } else { &mut others }.push(word);
                }
            }
            others.extend_from_slice(words);
        }
        (copied, others)
    }
}
