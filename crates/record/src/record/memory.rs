//! Copies of some of a process's pages.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use forelink_format::{Bases, Place};
use forelink_trace::Tracee;
use zerocopy::IntoBytes;

use super::space::{Area, Source};
use crate::machine::page_size;

/// Neighbouring pages. A pointer can straddle two of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub place: Place,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// In the order of their places, and never touching.
    pub runs: Vec<Run>,
}

/// The process's `pagemap`, which tells which of its pages are private copies.
pub(super) struct PageMap(File);

impl PageMap {
    pub fn open(tracee: &Tracee) -> Result<PageMap> {
        let path = format!("/proc/{}/pagemap", tracee.pid());
        File::open(&path).map(PageMap).with_context(|| format!("cannot open {path}"))
    }

    /// Returns the offsets of the pages that were written to, in `length` bytes from `address`.
    pub fn find_dirty_pages(&self, address: u64, length: u64) -> Result<Vec<u64>> {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const OF_A_FILE: u64 = 1 << 61;
        // Under a profile, a page can consist of several of this kernel's.
        let (page, own_page) = (page_size(), forelink_check::arch::page_size());
        let mut entries = vec![0u64; (length.next_multiple_of(page) / own_page) as usize];
        self.0.read_exact_at(entries.as_mut_bytes(), address / own_page * 8)?;
        let offsets = (0..).step_by(page as usize).zip(entries.chunks((page / own_page) as usize));
        let is_dirty = |entry: &u64| entry & PRESENT_OR_SWAPPED != 0 && entry & OF_A_FILE == 0;
        let dirty = offsets.filter(|(_, entries)| entries.iter().any(is_dirty));
        Ok(dirty.map(|(offset, _)| offset).collect())
    }
}

impl Memory {
    /// The pages of `areas` that were written to. The rest, a huge bss perhaps, is never read.
    pub(super) fn dirty(
        tracee: &Tracee,
        page_map: &PageMap,
        bases: &Bases,
        areas: &[Area],
    ) -> Result<Memory> {
        let mut pages = Vec::new();
        for area in areas.iter().filter(|area| area.was_writable()) {
            let offsets = page_map.find_dirty_pages(bases.address(area.place), area.length)?;
            pages.extend(offsets.into_iter().map(|offset| area.place.plus(offset)));
        }
        Memory::read(tracee, bases, &pages)
    }

    /// The writable pages that the kernel mapped from files.
    pub(super) fn writable(tracee: &Tracee, bases: &Bases, areas: &[Area]) -> Result<Memory> {
        let data = areas.iter().filter(|area| area.was_writable() && area.source == Source::Kernel);
        let pages = data.flat_map(|area| {
            (0..area.length).step_by(page_size() as usize).map(|offset| area.place.plus(offset))
        });
        Memory::read(tracee, bases, &pages.collect::<Vec<_>>())
    }

    fn read(tracee: &Tracee, bases: &Bases, pages: &[Place]) -> Result<Memory> {
        let read = |pages: &[Place]| {
            let mut bytes = vec![0; pages.len() * page_size() as usize];
            tracee.read(bases.address(pages[0]), &mut bytes)?;
            Ok(Run { place: pages[0], bytes })
        };
        let runs = pages.chunk_by(|page, next| page.plus(page_size()) == *next).map(read);
        Ok(Memory { runs: runs.collect::<Result<_>>()? })
    }

    fn position(&self, place: Place, length: u64) -> Option<(usize, std::ops::Range<usize>)> {
        let index = self.runs.partition_point(|run| run.place <= place).checked_sub(1)?;
        let start = place.offset.wrapping_sub(self.runs[index].place.offset) as usize;
        (self.runs[index].place.region == place.region)
            .then_some((index, start..start.checked_add(length as usize)?))
    }

    pub fn get(&self, place: Place, length: u64) -> Option<&[u8]> {
        let (index, range) = self.position(place, length)?;
        self.runs[index].bytes.get(range)
    }

    pub fn get_mut(&mut self, place: Place, length: u64) -> Option<&mut [u8]> {
        let (index, range) = self.position(place, length)?;
        self.runs[index].bytes.get_mut(range)
    }

    pub fn word(&self, place: Place) -> Option<u64> {
        Some(u64::from_ne_bytes(self.get(place, 8)?.try_into().ok()?))
    }
}
