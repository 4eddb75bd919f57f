//! The mappings that the loader asked for. The process itself has less: no code is executable.

use std::collections::BTreeMap;

use forelink_format::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Zero,
    File {
        input: usize,
        offset: u64,
    },
    /// The file of the program or the loader, which the kernel mapped.
    Kernel,
}

/// Pages of one source and one protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Area {
    pub place: Place,
    pub length: u64,
    pub protection: u32,
    pub first_protection: u32,
    pub source: Source,
}

impl Area {
    pub fn was_writable(&self) -> bool {
        self.first_protection & libc::PROT_WRITE as u32 != 0
    }

    pub fn end(&self) -> Place {
        self.place.plus(self.length)
    }

    /// The part that starts `skipped` bytes in.
    pub fn part(&self, skipped: u64, length: u64) -> Area {
        let source = match self.source {
            Source::File { input, offset } => Source::File { input, offset: offset + skipped },
            other => other,
        };
        Area { place: self.place.plus(skipped), length, source, ..*self }
    }
}

/// Areas by address. Their places are filled in at the end.
#[derive(Default)]
pub struct Space(BTreeMap<u64, Area>);

impl Space {
    pub fn find(&self, address: u64) -> Option<(u64, Area)> {
        let (&start, &area) = self.0.range(..=address).next_back()?;
        (address - start < area.length).then_some((start, area))
    }

    /// Splits areas at both ends of a range, and returns where those within it start.
    fn isolate(&mut self, start: u64, length: u64) -> Vec<u64> {
        for edge in [start, start + length] {
            if let Some((from, area)) = self.find(edge).filter(|&(from, _)| from != edge) {
                self.0.insert(from, area.part(0, edge - from));
                self.0.insert(edge, area.part(edge - from, area.length - (edge - from)));
            }
        }
        self.0.range(start..start + length).map(|(&from, _)| from).collect()
    }

    pub fn unmap(&mut self, start: u64, length: u64) {
        for from in self.isolate(start, length) {
            self.0.remove(&from);
        }
    }

    pub fn map(&mut self, start: u64, length: u64, protection: u32, source: Source) {
        self.unmap(start, length);
        self.0.insert(
            start,
            Area {
                place: Place::default(),
                length,
                protection,
                first_protection: protection,
                source,
            },
        );
    }

    /// False if part of the range is not known.
    pub fn protect(&mut self, start: u64, length: u64, protection: u32) -> bool {
        self.isolate(start, length);
        let mut covered = 0;
        for (_, area) in self.0.range_mut(start..start + length) {
            area.protection = protection;
            covered += area.length;
        }
        covered == length
    }

    /// In the order of their places.
    pub fn areas(&self, place: impl Fn(u64) -> Place) -> Vec<Area> {
        let mut areas: Vec<Area> =
            self.0.iter().map(|(&start, area)| Area { place: place(start), ..*area }).collect();
        areas.sort_by_key(|area| area.place);
        areas
    }
}
