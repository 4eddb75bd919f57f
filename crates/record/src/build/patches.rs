//! Packs words into the format's patches.

use std::collections::BTreeMap;
use std::ops::Range;

use forelink_format::patch::{Block, Chunk, Patch, Width};
use forelink_format::snapshot::SnapshotDraft;
use forelink_format::{Place, Region, Span, digest};
use zerocopy::IntoBytes;

use super::model::Word;

/// Words that are packed together. Those that point into the libraries are stored as their
/// distance from `base`, so the bytes are the same wherever a library lies.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub words: &'a [Word],
    pub base: u64,
}

/// Adds the words to the draft's tables, and returns the indices of the new patches.
///
/// Constants come first, so an unaligned pointer is written over the constants around it.
pub fn pack(Group { words, base }: Group, draft: &mut SnapshotDraft) -> Range<usize> {
    let mut kinds = BTreeMap::<_, Vec<(u64, u64)>>::new();
    for &Word { place, target } in words {
        let base = target.region.at(if target.region == Region::Libraries { base } else { 0 });
        let value = target.offset.wrapping_sub(base.offset);
        // Each further kind needs blocks of its own, which pointers do not make up for.
        let class = match Width::of(value) {
            Width::Eight => Width::Eight,
            Width::Zero | Width::Two if target.region == Region::Absolute => Width::Two,
            _ => Width::Four,
        };
        kinds.entry((place.region, base, class)).or_default().push((place.offset, value));
    }
    let first = draft.patches.len();
    for ((region, base, _), mut words) in kinds {
        words.sort();
        // A block's offset has 32 bits.
        for words in words.chunk_by(|one, next| one.0 >> 32 == next.0 >> 32) {
            add_patch(region.at(words[0].0), base, words, draft);
        }
    }
    first..draft.patches.len()
}

/// Adds chunks for the groups to the draft, and returns their bytes. The words must be aligned:
/// chunks are written first, and in no order within a page.
pub fn pack_chunks<'a>(
    groups: impl Iterator<Item = Group<'a>>,
    draft: &mut SnapshotDraft,
) -> Vec<u8> {
    let (mut bytes, mut open, mut room) = (Vec::new(), SnapshotDraft::default(), Chunk::MOST_WORDS);
    for Group { mut words, base } in groups {
        while !words.is_empty() {
            let now;
            (now, words) = words.split_at(room.min(words.len()));
            pack(Group { words: now, base }, &mut open);
            room -= now.len();
            if room == 0 {
                close_chunk(std::mem::take(&mut open), draft, &mut bytes);
                room = Chunk::MOST_WORDS;
            }
        }
    }
    if !open.patches.is_empty() {
        close_chunk(open, draft, &mut bytes);
    }
    bytes
}

fn close_chunk(chunk: SnapshotDraft, draft: &mut SnapshotDraft, bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.extend_from_slice(chunk.blocks.as_bytes());
    bytes.extend_from_slice(&chunk.values);
    draft.chunks.push(Chunk {
        part: Chunk::OWN,
        checksum: digest(&bytes[start..], 0),
        patches: Span::append(&mut draft.patches, chunk.patches),
        blocks: chunk.blocks.len() as u32,
        values: chunk.values.len() as u32,
    });
}

fn add_patch(origin: Place, base: Place, words: &[(u64, u64)], draft: &mut SnapshotDraft) {
    let values = || words.iter().map(|&(_, value)| value);
    let (lowest, highest) = (values().min().unwrap_or(0), values().max().unwrap_or(0));
    let (base, width) = (base.plus(lowest), Width::of(highest - lowest));
    let (mut blocks, mut bytes) = (Vec::new(), Vec::new());
    let is_near = |one: &(u64, u64), next: &(u64, u64)| {
        (next.0 - one.0).is_multiple_of(8) && (next.0 - one.0) / 8 <= u8::MAX.into()
    };
    for words in words.chunk_by(is_near) {
        let mut last = words[0].0;
        blocks.push(Block { offset: (last - origin.offset) as u32, count: words.len() as u32 });
        for &(offset, value) in words {
            bytes.push(((offset - last) / 8) as u8);
            bytes.extend_from_slice(&(value - lowest).to_le_bytes()[..width as usize]);
            last = offset;
        }
    }
    let (blocks, values) =
        (Span::append(&mut draft.blocks, blocks), Span::append(&mut draft.values, bytes));
    draft.patches.push(Patch { origin, base, width, blocks, values });
}

#[cfg(test)]
mod tests {
    use forelink_format::snapshot::Snapshot;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(2), ..Default::default() })]

        #[test]
        fn words_survive_the_file(words in prop::collection::btree_map(
            prop_oneof![0..2000u64, (0..300u64).prop_map(|it| it * 8), 0..1u64 << 34],
            (any::<u64>(), 0..64).prop_map(|(value, shift)| value >> shift),
            0..400,
        ), base in 0..1u64 << 33, kept in 0..64, is_constant: bool) {
            let words: BTreeMap<u64, u64> = words.into_iter().map(|(offset, value)| (offset, value >> kept)).collect();
            let region = if is_constant { Region::Absolute } else { Region::Libraries };
            let word = |(&offset, &value)| Word { place: Region::Libraries.at(offset), target: region.at(value) };
            let (list, mut draft): (Vec<Word>, _) = (words.iter().map(word).collect(), SnapshotDraft::default());
            pack(Group { words: &list, base }, &mut draft);
            let bytes = draft.to_bytes();
            let (snapshot, mut read) = (Snapshot::parse(&bytes).unwrap(), BTreeMap::new());
            for patch in snapshot.patches {
                patch.for_each(snapshot.tables(), |offset, value| {
                    assert_eq!(read.insert(patch.origin.offset + offset, value.wrapping_add(patch.base.offset)), None);
                });
            }
            prop_assert_eq!(read, words);
        }
    }
}
