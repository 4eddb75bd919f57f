//! The things that differ from one start to the next. Every other byte is the same.

use core::ops::{Index, IndexMut};

use crate::container::record;

record! {
    /// Something that words move with: a range of memory, or a plain value that counts as its base.
    #[derive(PartialOrd, Ord, Hash)]
    #[repr(u8)]
    pub enum Region {
        /// Zero, for words that do not move.
        #[default]
        Absolute,
        /// Every library, and the loader's anonymous memory.
        Libraries,
        /// The program's load bias.
        Executable,
        Loader,
        Vdso,
        /// Where the argument count is.
        Stack,
        Environment,
        AuxiliaryVector,
        Platform,
        Random,
        /// Files that the loader mapped and unmapped again; dead pointers to them remain.
        Discarded,
        Break,
        Canary,
        PointerGuard,
        ThreadId,
        ArgumentCount,
        /// What the deferred ifunc resolvers return. Only recordings use it.
        Resolved,
        /// Where a restore builds pages before it moves them into place.
        Staging,
    }

    #[derive(PartialOrd, Ord, Hash)]
    #[repr(C, packed)]
    pub struct Place {
        pub region: Region,
        pub offset: u64,
    }
}

impl Region {
    /// The regions whose order by address ends up in the loader's tables.
    pub const OBJECTS: [Region; 4] =
        [Region::Libraries, Region::Executable, Region::Loader, Region::Vdso];

    pub const fn at(self, offset: u64) -> Place {
        Place { region: self, offset }
    }
}

impl Place {
    pub const fn plus(self, bytes: u64) -> Place {
        self.region.at(self.offset.wrapping_add(bytes))
    }
}

/// The base of every region in one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bases([u64; Region::Staging as usize + 1]);

impl Bases {
    pub fn address(&self, place: Place) -> u64 {
        self[place.region].wrapping_add(place.offset)
    }

    /// For each of [`Region::OBJECTS`], how many of them lie below it.
    pub fn order(&self) -> [u8; 4] {
        let below =
            |region| Region::OBJECTS.into_iter().filter(move |&other| self[other] < self[region]);
        Region::OBJECTS.map(|region| below(region).count() as u8)
    }

    /// The kernel puts the vDSO into the gap between a loader's segments, where it fits.
    pub fn vdso_is_in_loader(&self, loader_size: u64) -> bool {
        self[Region::Vdso].wrapping_sub(self[Region::Loader]) < loader_size
    }

    /// Derives the stack canary and the pointer guard from the `AT_RANDOM` bytes, as glibc does.
    pub fn set_secrets(&mut self, [first, second]: [u64; 2]) {
        self[Region::Canary] = first & !0xff;
        self[Region::PointerGuard] = second;
    }
}

impl Index<Region> for Bases {
    type Output = u64;

    fn index(&self, region: Region) -> &u64 {
        &self.0[region as usize]
    }
}

impl IndexMut<Region> for Bases {
    fn index_mut(&mut self, region: Region) -> &mut u64 {
        &mut self.0[region as usize]
    }
}
