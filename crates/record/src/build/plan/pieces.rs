//! Decides where each page of a restored process comes from.
//!
//! Private pages are most of a restore's cost: each is a fault, an allocation and a copy. So where
//! there are many, those that nobody can tell from anonymous memory are built in huge pages and moved.

use anyhow::Result;
use forelink_format::elf::loads;
use forelink_format::snapshot::{Fill, Live};
use forelink_format::{Extent, Place, Region};

use super::{CALL_PAYS, Planner};
use crate::inputs::Inputs;
use crate::machine::page_size;
use crate::record::{Area, Memory, Source};

const WRITABLE: u32 = (libc::PROT_READ | libc::PROT_WRITE) as u32;
/// From this many movable pages on, a huge page costs less than their faults.
const STAGING_PAYS: u64 = 100;
/// Cutting an area in two costs as much as this many faults.
const CUT_PAYS: u64 = 4;

/// Where a piece's pages come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Where the loader took them from.
    Own,
    /// This offset in the staging region.
    Staged(u64),
    /// This offset in the pages of a fixed snapshot.
    Shared(u64),
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub area: Area,
    pub origin: Origin,
    /// Whether it is still written to once it is in place.
    written_in_place: bool,
}

fn pages(area: &Area) -> impl Iterator<Item = Place> + use<> {
    let start = area.place;
    (0..area.length).step_by(page_size() as usize).map(move |offset| start.plus(offset))
}

impl Planner<'_> {
    pub fn find_changes(&mut self, inputs: &Inputs) -> Result<()> {
        let page = page_size();
        for area in self.recording.areas.iter().filter(|area| area.was_writable()) {
            for place in pages(area) {
                let Some(constant) = self.model.constant.get(place, page) else { continue };
                let mut source = source_page(area, place, &self.recording.initial, inputs)?;
                source.resize(page as usize, 0);
                if source != constant || self.is_written_at_start(place, page) {
                    self.changed.insert(place, source);
                }
            }
        }
        Ok(())
    }

    /// Turns the word that holds both the end of an object's data and the start of its bss into
    /// single bytes. The data may end in a USDT semaphore, which the kernel raises for a tracer.
    pub fn split_bss_boundaries(&mut self, inputs: &Inputs) {
        let mut objects: Vec<_> = self.recording.objects.iter().collect();
        objects.sort();
        for (&index, &base) in objects {
            let segments = inputs.files[index].elf.iter().flat_map(|elf| loads(&elf.segments));
            for segment in segments.filter(|it| it.is_writable() && it.memory_size > it.file_size) {
                self.split_word(base.plus(segment.address + segment.file_size));
            }
        }
    }

    fn split_word(&mut self, bss_start: Place) -> Option<()> {
        let data_length = Some(bss_start.offset as usize % 8).filter(|&length| length != 0)?;
        let word = bss_start.region.at(bss_start.offset - data_length as u64);
        let page = word.region.at(word.offset / page_size() * page_size());
        self.recording.area(word).filter(|area| area.protection == WRITABLE)?;
        (!self.is_written_at_start(word, 8)).then_some(())?;
        let before = &self.changed.get(&page)?[(word.offset - page.offset) as usize..][..8];
        let after = self.model.constant.get_mut(word, 8)?;
        for index in (data_length..8).filter(|&index| before[index] != after[index]) {
            let (place, operand) = (word.plus(index as u64), after[index].into());
            self.model.fills.push(Fill { place, value: Live::Byte, operand });
        }
        after[data_length..].copy_from_slice(&before[data_length..]);
        Some(())
    }

    fn has_late_write(&self, start: Place, length: u64) -> bool {
        self.late
            .get(self.late.partition_point(|&place| place < start))
            .is_some_and(|&it| it < start.plus(length))
    }

    /// Whether any byte in the range differs between starts.
    fn is_written_at_start(&self, start: Place, length: u64) -> bool {
        let overlapping = start.region.at(start.offset.saturating_sub(7));
        self.has_late_write(start, length)
            || !self.model.words_in(overlapping, start.plus(length)).is_empty()
    }

    /// The area's runs of changed pages and of unchanged ones.
    pub fn runs(&self, area: &Area) -> Vec<(Area, bool)> {
        let (mut runs, mut done) = (Vec::<(Area, bool)>::new(), 0);
        for place in self.changed.range(area.place..area.end()).map(|(place, _)| place) {
            let offset = place.offset - area.place.offset;
            match runs.last_mut() {
                Some((run, _)) if offset == done => run.length += page_size(),
                _ => runs.extend([
                    (area.part(done, offset - done), false),
                    (area.part(offset, page_size()), true),
                ]),
            }
            done = offset + page_size();
        }
        runs.push((area.part(done, area.length - done), false));
        runs.retain(|(run, _)| run.length != 0);
        runs
    }

    /// Whether changed pages may come from elsewhere than their own source.
    ///
    /// A library's writable data may not: `MADV_DONTNEED` must bring back what its file holds.
    fn is_movable(&self, run: &Area, area: &Area) -> bool {
        let straddles = |edge: Place| {
            !self.model.words_in(edge.region.at(edge.offset.saturating_sub(7)), edge).is_empty()
        };
        let is_anonymous = run.source == Source::Zero && run.place.region == Region::Libraries;
        let is_relro =
            run.protection == libc::PROT_READ as u32 && run.place.region != Region::Loader;
        let pays = run.length
            >= page_size() * if run.length == area.length { CALL_PAYS } else { CUT_PAYS };
        (is_relro || (is_anonymous && run.protection == WRITABLE))
            && pays
            && !straddles(run.place)
            && !straddles(run.end())
    }

    /// Cuts the areas into pieces. Returns the pages that a fixed layout shares too.
    pub fn divide(&self, is_fixed: bool) -> (Vec<Piece>, Vec<u8>) {
        let is_shared = |run: &Area| {
            is_fixed && run.place.region == Region::Libraries && run.source != Source::Zero
        };
        let movable = |area: &Area| {
            let changed =
                self.runs(area).into_iter().filter(|&(_, changed)| changed).map(|(run, _)| run);
            changed.filter(|run| self.is_movable(run, area)).collect::<Vec<_>>()
        };
        let stageable: u64 = self
            .recording
            .areas
            .iter()
            .flat_map(movable)
            .filter(|run| !is_shared(run))
            .map(|run| run.length)
            .sum();
        let stages = stageable >= STAGING_PAYS * page_size();

        let (mut pieces, mut shared) = (Vec::new(), Vec::new());
        for area in merged(&self.recording.areas) {
            let mut own_from = 0;
            let mut cut = |pieces: &mut Vec<Piece>, until: Place, next: u64| {
                let (area, origin) =
                    (area.part(own_from, until.offset - area.place.offset - own_from), Origin::Own);
                let written_in_place = self.changed.range(area.place..area.end()).next().is_some();
                pieces.extend((area.length != 0).then_some(Piece {
                    area,
                    origin,
                    written_in_place,
                }));
                own_from += area.length + next;
            };
            for run in movable(&area).into_iter().filter(|run| stages || is_shared(run)) {
                cut(&mut pieces, run.place, run.length);
                pieces.push(if is_shared(&run) {
                    let origin = Origin::Shared(shared.len() as u64);
                    shared.extend(
                        self.model
                            .constant
                            .get(run.place, run.length)
                            .expect("changed pages are recorded"),
                    );
                    Piece {
                        area: run,
                        origin,
                        written_in_place: self.is_written_at_start(run.place, run.length),
                    }
                } else {
                    Piece {
                        area: run,
                        origin: Origin::Staged(0),
                        written_in_place: self.has_late_write(run.place, run.length),
                    }
                });
            }
            cut(&mut pieces, area.end(), 0);
        }
        (pieces, shared)
    }

    /// Puts the pieces that are final first, to be protected with one call. Returns their size.
    pub fn assign_staging(&mut self, pieces: &mut [Piece]) -> u64 {
        let mut sealed = 0;
        for is_writable in [false, true] {
            sealed = self.draft.header.staging;
            let staged =
                pieces.iter_mut().filter(|piece| matches!(piece.origin, Origin::Staged(_)));
            for piece in
                staged.filter(|piece| (piece.first_protection() == WRITABLE) == is_writable)
            {
                piece.origin = Origin::Staged(self.draft.header.staging);
                self.draft.header.staging += piece.area.length;
            }
        }
        sealed
    }
}

impl Piece {
    /// Where a restore writes the word that ends up at `place`.
    pub fn destination(&self, place: Place) -> Place {
        match self.origin {
            Origin::Staged(offset) => {
                Region::Staging.at(offset + place.offset - self.area.place.offset)
            }
            _ => place,
        }
    }

    /// Its protection from when it is put in place until the restore's end.
    pub fn first_protection(&self) -> u32 {
        let is_kernels = self.area.place.region != Region::Libraries && self.origin == Origin::Own;
        if self.written_in_place || is_kernels {
            self.area.first_protection
        } else {
            self.area.protection
        }
    }
}

/// Joins anonymous neighbours, as the kernel does.
fn merged(areas: &[Area]) -> Vec<Area> {
    let mut areas = areas.to_vec();
    areas.dedup_by(|next, last| {
        let joins = last.source == Source::Zero
            && *next == Area { place: last.end(), length: next.length, ..*last };
        last.length += if joins { next.length } else { 0 };
        joins
    });
    areas
}

/// What a page held before the loader wrote to it. Missing bytes are zeros.
fn source_page(area: &Area, place: Place, initial: &Memory, inputs: &Inputs) -> Result<Vec<u8>> {
    match area.part(place.offset - area.place.offset, 0).source {
        Source::Zero => Ok(Vec::new()),
        Source::Kernel => {
            Ok(initial.get(place, page_size()).expect("writable pages were read").to_vec())
        }
        Source::File { input, offset } => {
            let input = &inputs.files[input];
            let extent = Extent {
                offset,
                length: page_size().min(input.status.len().saturating_sub(offset)),
            };
            input.elf.as_ref().map_or(Ok(Vec::new()), |elf| elf.read_extent(extent))
        }
    }
}
