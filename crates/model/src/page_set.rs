//! Some of a file's pages.

use std::ops::Range;

use forelink_format::Extent;
use forelink_format::plan::PAGE;
use serde::{Deserialize, Serialize};

/// Ranges of page numbers, as first and end. They may overlap, in any order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PageSet(Vec<(u32, u32)>);

impl PageSet {
    pub fn insert(&mut self, bytes: Range<u64>) {
        let (Ok(first), Ok(end), false) = (
            u32::try_from(bytes.start / PAGE),
            u32::try_from(bytes.end.div_ceil(PAGE)),
            bytes.is_empty(),
        ) else {
            return;
        };
        // Reading the same pages for ever must not take ever more memory.
        if self.0.len() == self.0.capacity() {
            self.compact();
            self.0.reserve(self.0.len());
        }
        self.0.push((first, end));
    }

    pub fn insert_extents(&mut self, extents: impl IntoIterator<Item = Extent>) {
        extents
            .into_iter()
            .for_each(|it| self.insert(it.offset..it.offset.saturating_add(it.length)));
    }

    /// Removes the pages that lie entirely within `bytes`.
    pub fn remove(&mut self, bytes: Range<u64>) {
        let to_page = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let (low, high) = (to_page(bytes.start.div_ceil(PAGE)), to_page(bytes.end / PAGE));
        if low < high {
            let split =
                |&(first, end): &(u32, u32)| [(first, end.min(low)), (first.max(high), end)];
            self.0 = self.0.iter().flat_map(split).filter(|(first, end)| first < end).collect();
        }
    }

    pub fn extend(&mut self, other: &PageSet) {
        self.0.extend(&other.0);
    }

    pub fn compact(&mut self) {
        self.0 = self.joined(0);
    }

    /// With each range widened to multiples of `block` pages.
    pub fn in_blocks(self, block: u32) -> PageSet {
        let widen = |(first, end): (u32, u32)| {
            (first - first % block, end.div_ceil(block).saturating_mul(block))
        };
        PageSet(self.0.into_iter().map(widen).collect())
    }

    pub fn bytes(&self) -> u64 {
        self.joined(0).iter().map(|(first, end)| u64::from(end - first) * PAGE).sum()
    }

    /// The ranges in order, with those joined that are at most `gap` pages apart.
    pub fn joined(&self, gap: u32) -> Vec<(u32, u32)> {
        let mut ranges: Vec<_> =
            self.0.iter().copied().filter(|(first, end)| first < end).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, last| {
            let joins = next.0 <= last.1.saturating_add(gap);
            if joins {
                last.1 = last.1.max(next.1);
            }
            joins
        });
        ranges
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn removal_keeps_each_page_that_is_partly_outside_the_range(
            inserted in (0..100_000u64, 0..100_000u64),
            removed in (0..100_000u64, 0..100_000u64),
        ) {
            let mut set = PageSet::default();
            set.insert(inserted.0..inserted.1);
            let list_pages = |set: &PageSet| set.joined(0).into_iter().flat_map(|(first, end)| first..end);
            let is_kept = |&page: &u32| u64::from(page) * PAGE < removed.0 || u64::from(page + 1) * PAGE > removed.1;
            let expected: Vec<_> = list_pages(&set).filter(is_kept).collect();
            set.remove(removed.0..removed.1);
            prop_assert!(list_pages(&set).eq(expected));
        }

        #[test]
        fn it_holds_each_page_that_was_read_and_only_short_gaps_more(
            reads in prop::collection::vec((0..400_000u64, 0..9_000u64), 0..40),
            gap in 0..8u32,
        ) {
            let (mut set, mut expected) = (PageSet::default(), BTreeSet::new());
            for (offset, length) in reads {
                set.insert(offset..offset + length);
                expected.extend((offset..offset + length).map(|byte| (byte / PAGE) as u32));
            }
            prop_assert_eq!(set.bytes(), expected.len() as u64 * PAGE);
            let read: Vec<u32> = expected.iter().copied().collect();
            let bridged = read.windows(2).filter(|pair| pair[1] - pair[0] - 1 <= gap);
            expected.extend(bridged.flat_map(|pair| pair[0]..pair[1]));
            prop_assert!(set.joined(gap).into_iter().flat_map(|(first, end)| first..end).eq(expected));
        }
    }
}
