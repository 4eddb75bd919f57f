//! Where a recording puts things.
//!
//! Between two rounds each region moves by a distance of its own, so the distance by which a word
//! moved tells what it points into. The numbers are seeded: a recording can be repeated exactly.

use std::ops::Range;

use forelink_format::{Bases, Place, Region};

use crate::arch::address_space;
use crate::machine::{get_vdso_size, page_size};

pub const LARGEST_ALIGNMENT: u64 = 1 << 30;
pub const STACK_SIZE: u64 = 8 << 20;

/// Below this, a band cannot hold the largest alignment.
pub const SMALLEST_ADDRESS_SPACE: u64 = 1 << 39;

/// Recordings place each region in a band of its own, away from where the kernel maps anything.
pub fn band_size() -> u64 {
    address_space() / 32
}

pub fn first_band() -> u64 {
    12 * band_size()
}

/// Where the kernel puts a movable program.
pub fn movable_programs() -> u64 {
    address_space() / 3 * 2
}

/// Where a fixed layout may start: above a movable program and its heap, below other mappings.
pub fn fixed_bases() -> Range<u64> {
    26 * band_size()..28 * band_size() - band_size() / 4
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub round: u64,
    /// Of the libraries. Later rounds use no more than is needed, which shows if it is too little.
    pub alignment: u64,
    pub bind_now: bool,
}

impl Layout {
    pub const FIRST: Layout = Layout { round: 0, alignment: LARGEST_ALIGNMENT, bind_now: false };

    /// `order` is the kernel's own order of [`Region::OBJECTS`]. `program_alignment` is `None` for
    /// a program that cannot move.
    pub(super) fn bases(&self, order: [u8; 4], program_alignment: Option<u64>) -> Bases {
        let mut random = fastrand::Rng::with_seed(self.round);
        let mut within = |band: u64, alignment: u64| {
            let odd = random.u64(..band_size() / 8 / alignment) | 1;
            first_band() + band * band_size() + band_size() / 2 + odd * alignment
        };
        let mut bases = Bases::default();
        for (region, rank) in Region::OBJECTS.into_iter().zip(order) {
            let alignment = match region {
                Region::Libraries => Some(self.alignment),
                Region::Executable => {
                    program_alignment.map(|it| it.clamp(page_size(), LARGEST_ALIGNMENT))
                }
                _ => Some(page_size()),
            };
            bases[region] = alignment.map_or(0, |alignment| within(rank.into(), alignment));
        }
        bases[Region::Discarded] = within(4, page_size());
        bases[Region::Stack] = within(5, 16);
        bases[Region::Break] = within(6, page_size());
        bases[Region::Resolved] = random.u64(1 << 60..1 << 61);
        bases[Region::ThreadId] = random.u64(1 << 20..1 << 22);
        // Odd and even counts, since they change the alignment of what follows them.
        bases[Region::ArgumentCount] = 1 + self.round * self.round;
        bases
    }

    /// The `AT_RANDOM` bytes.
    pub(super) fn secrets(&self) -> [u64; 2] {
        let mut random = fastrand::Rng::with_seed(!self.round);
        [random.u64(..), random.u64(..)]
    }
}

/// The region of mapped memory that `address` lies in.
pub fn place(bases: &Bases, address: u64) -> Place {
    let band = |address: u64| address.checked_sub(first_band()).map(|offset| offset / band_size());
    // It may share the loader's band.
    let in_vdso = address.wrapping_sub(bases[Region::Vdso]);
    if band(bases[Region::Vdso]) == band(address) && in_vdso < get_vdso_size() {
        return Region::Vdso.at(in_vdso);
    }
    let mut regions = Region::OBJECTS.into_iter().chain([Region::Discarded]);
    let region =
        regions.find(|&region| band(bases[region]) == band(address)).unwrap_or(Region::Absolute);
    region.at(address.wrapping_sub(bases[region]))
}
