//! The words that a restore writes, stored compactly.
//!
//! Most are pointers into the libraries, close together. Each is a byte that counts the words since
//! the last one, and then a value of a few bytes. Writing one takes four or five instructions.

use zerocopy::TryFromBytes;

use crate::container::record;
use crate::{Place, Span, digest};

record! {
    /// How many bytes each value takes, the lowest first.
    #[derive(PartialOrd, Ord)]
    #[repr(u8)]
    pub enum Width {
        #[default]
        Zero = 0,
        Two = 2,
        Three = 3,
        Four = 4,
        Eight = 8,
    }

    /// Words that all hold their distance from `base`.
    #[repr(C, packed)]
    pub struct Patch {
        pub origin: Place,
        pub base: Place,
        pub width: Width,
        pub blocks: Span,
        pub values: Span,
    }

    /// The [`Tables`] of some patches, stored apart: blocks, then values. A restore
    /// reads one chunk after the other into the same small buffer, which stays in the processor's cache.
    #[repr(C, packed)]
    pub struct Chunk {
        /// Names the shared file that holds it, after the earlier chunks of that name.
        /// With [`Chunk::OWN`] it is in the snapshot's own file, after the tables.
        pub part: u64,
        pub checksum: u64,
        pub patches: Span,
        pub blocks: u32,
        pub values: u32,
    }

    /// Words that are at most 255 words apart, and need not be aligned.
    #[repr(C)]
    pub struct Block {
        /// In bytes, from the patch's origin.
        pub offset: u32,
        pub count: u32,
    }
}

impl Width {
    pub fn of(value: u64) -> Width {
        match value {
            0 => Width::Zero,
            1..0x1_0000 => Width::Two,
            0x1_0000..0x100_0000 => Width::Three,
            0x100_0000..0x1_0000_0000 => Width::Four,
            _ => Width::Eight,
        }
    }
}

/// What the spans of a [`Patch`] lie in.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub blocks: &'a [Block],
    pub values: &'a [u8],
}

impl Chunk {
    pub const OWN: u64 = 0;
    /// Few enough to stay in a second-level cache.
    pub const MOST_WORDS: usize = 16 << 10;
    /// In bytes: each word whole, and in a block of its own.
    pub const LARGEST: usize = Chunk::MOST_WORDS * (9 + size_of::<Block>());

    pub fn size(&self) -> usize {
        self.blocks as usize * size_of::<Block>() + self.values as usize
    }

    /// `None` unless `bytes` are intact and aligned.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Option<Tables<'a>> {
        let (blocks, values) =
            <[Block]>::try_ref_from_prefix_with_elems(bytes, self.blocks as usize).ok()?;
        (digest(bytes, 0) == self.checksum).then_some(Tables { blocks, values })
    }
}

impl Patch {
    /// Calls `write` with each word's offset from the origin, and its distance from the base.
    #[inline(always)]
    pub fn for_each(&self, tables: Tables, write: impl FnMut(u64, u64)) {
        let (blocks, values) = (self.blocks.of(tables.blocks), self.values.of(tables.values));
        match self.width {
            Width::Zero => expand::<1>(blocks, values, write),
            Width::Two => expand::<3>(blocks, values, write),
            Width::Three => expand::<4>(blocks, values, write),
            Width::Four => expand::<5>(blocks, values, write),
            Width::Eight => expand::<9>(blocks, values, write),
        }
    }
}

#[inline(always)]
fn expand<const SIZE: usize>(blocks: &[Block], bytes: &[u8], mut write: impl FnMut(u64, u64)) {
    let mut entries = bytes.as_chunks::<SIZE>().0;
    for block in blocks {
        let Some(entries) = entries.split_off(..block.count as usize) else { return };
        let mut offset = u64::from(block.offset);
        let mut next = |entry: &[u8; SIZE]| {
            // A size that one load covers is read with its first byte, and shifted.
            let skipped = usize::from(SIZE != 4);
            let mut value = [0; 8];
            value[..SIZE - skipped].copy_from_slice(&entry[skipped..]);
            let value = u64::from_le_bytes(value);
            offset += 8 * if SIZE == 4 { value & 0xff } else { entry[0].into() };
            write(offset, if SIZE == 4 { value >> 8 } else { value });
        };
        let (eights, rest) = entries.as_chunks::<8>();
        eights.iter().for_each(|eight| eight.iter().for_each(&mut next));
        rest.iter().for_each(next);
    }
}
