//! Hash tables of exports, as the patched kernel's `kernel/module/symhash.c` reads them.
//!
//! A table is little-endian 32-bit words: the magic, the method, the number of exports N, of
//! buckets B and of Bloom filter words F, then the arrays that [`Method`] names. Exports are
//! numbered through `__ksymtab` and on through `__ksymtab_gpl`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use serde::Serialize;

const MAGIC: u32 = u32::from_le_bytes(*b"SMX1");
/// An empty bucket, or the end of a chain.
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// `hash[N]`, searched from first to last.
    Simple = 1,
    /// `bucket[B]`, `chain[N]`.
    Sysv = 2,
    /// `bloom[F]`, `bucket[B]`, `chain[N]`, `export[N]`.
    #[default]
    Gnu = 3,
    /// `seed[B]`, `export[N]`.
    Perfect = 4,
}

impl Method {
    pub const ALL: [Self; 4] = [Self::Simple, Self::Sysv, Self::Gnu, Self::Perfect];

    pub fn name(self) -> &'static str {
        match self {
            Self::Simple => "simple",
            Self::Sysv => "sysv",
            Self::Gnu => "gnu",
            Self::Perfect => "perfect",
        }
    }

    /// The method of a table, unless `table` is none.
    pub fn of_table(table: &[u8]) -> Option<Self> {
        Self::after_magic(table, MAGIC)
    }

    pub(super) fn after_magic(table: &[u8], magic: u32) -> Option<Self> {
        let number = table.strip_prefix(&magic.to_le_bytes())?.first_chunk()?;
        Self::ALL.into_iter().find(|&method| method as u32 == u32::from_le_bytes(*number))
    }

    pub fn hash(self, name: &str) -> u64 {
        match self {
            Self::Simple | Self::Gnu => object::elf::gnu_hash(name.as_bytes()).into(),
            Self::Sysv => object::elf::hash(name.as_bytes()).into(),
            // FNV-1a. No seed can separate two equal hash values, and 32 bits give such pairs.
            Self::Perfect => name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
                (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
            }),
        }
    }

    /// The table for `names`. It takes at most 12 bytes for each, and 64 more: what the kernel
    /// reserves.
    pub fn table(self, names: &[impl AsRef<str>]) -> Result<Vec<u8>> {
        let hashes: Vec<u64> = names.iter().map(|name| self.hash(name.as_ref())).collect();
        let short: Vec<u32> = hashes.iter().map(|&hash| hash as u32).collect();
        let Arrays { bloom, buckets, rest } = match self {
            Self::Simple => Arrays { rest: short, ..Arrays::default() },
            Self::Sysv => sysv(&short),
            Self::Gnu => gnu(&short),
            Self::Perfect => {
                check_distinct(names, &hashes)?;
                perfect(&hashes).context("no perfect hash was found; use another --method")?
            }
        };
        let counts = [names.len(), buckets.len(), bloom.len()].map(|count| count as u32);
        let words = [&[MAGIC, self as u32][..], &counts, &bloom, &buckets, &rest].concat();
        Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }
}

impl FromStr for Method {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = |method: &Self| method.name().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(named).context("the methods are simple, sysv, gnu and perfect")
    }
}

#[derive(Default)]
struct Arrays {
    bloom: Vec<u32>,
    buckets: Vec<u32>,
    rest: Vec<u32>,
}

/// Chains run from later exports to earlier ones. The kernel relies on that to stop in any table.
fn sysv(hashes: &[u32]) -> Arrays {
    let mut buckets = vec![NONE; hashes.len() | 1];
    let count = buckets.len();
    let link = |(hash, export)| std::mem::replace(&mut buckets[hash as usize % count], export);
    let chain = hashes.iter().copied().zip(0..).map(link).collect();
    Arrays { buckets, rest: chain, ..Arrays::default() }
}

/// ELF's GNU table needs the symbols in bucket order. The kernel's stay in name order, so a last
/// array maps one to the other.
fn gnu(hashes: &[u32]) -> Arrays {
    // 8 to 16 bits for each export, of which it sets two.
    let mut bloom = vec![0; (hashes.len() / 4).next_power_of_two()];
    let mut buckets = vec![NONE; (hashes.len() / 2) | 1];
    let (words, count) = (bloom.len(), buckets.len());
    let bucket_of = |export: &u32| hashes[*export as usize] as usize % count;
    let mut exports: Vec<u32> = (0..hashes.len() as u32).collect();
    exports.sort_by_key(bucket_of);

    let mut chain = Vec::with_capacity(hashes.len());
    for bucket in exports.chunk_by(|a, b| bucket_of(a) == bucket_of(b)) {
        buckets[bucket_of(&bucket[0])] = chain.len() as u32;
        for export in bucket {
            let hash = hashes[*export as usize];
            bloom[(hash >> 5) as usize % words] |= 1 << (hash % 32) | 1 << (hash >> 27);
            chain.push(hash & !1 | u32::from(bucket.last() == Some(export)));
        }
    }
    Arrays { bloom, buckets, rest: [chain, exports].concat() }
}

/// A multiply-shift hash onto `0..range`. The constant is the kernel's `GOLDEN_RATIO_64`.
fn scatter(hash: u64, seed: u32, range: usize) -> usize {
    let mixed = hash.wrapping_mul(0x61c8_8646_80b5_83eb).wrapping_mul(2 * u64::from(seed) + 1);
    (((mixed >> 32) * range as u64) >> 32) as usize
}

/// Hash and displace: each bucket, fullest first, gets a seed that sends its names to free slots.
fn perfect(hashes: &[u64]) -> Option<Arrays> {
    // The last name has one free slot in N, so a thousand times N tries do not fail by chance.
    let last_seed = u32::try_from(hashes.len() * 1000 + 100_000).unwrap_or(u32::MAX);
    let mut seeds = vec![0; hashes.len() / 2 + 1];
    let mut members = vec![Vec::new(); seeds.len()];
    for (export, &hash) in hashes.iter().enumerate() {
        members[scatter(hash, 0, seeds.len())].push(export);
    }
    let mut members: Vec<_> = members.into_iter().enumerate().collect();
    members.sort_by_key(|(_, exports)| Reverse(exports.len()));

    let mut slots = vec![NONE; hashes.len()];
    for (bucket, exports) in members {
        let slot = |export: usize, seed| scatter(hashes[export], seed, hashes.len());
        let fits = |&seed: &u32| {
            exports.iter().enumerate().all(|(nth, &export)| {
                let index = slot(export, seed);
                slots[index] == NONE && exports[..nth].iter().all(|&e| slot(e, seed) != index)
            })
        };
        // Small multipliers would keep the names of one bucket together, so spread the seeds.
        seeds[bucket] = (1..=last_seed).map(|nth| nth.wrapping_mul(0x9e37_79b1)).find(fits)?;
        exports.iter().for_each(|&export| slots[slot(export, seeds[bucket])] = export as u32);
    }
    Some(Arrays { buckets: seeds, rest: slots, ..Arrays::default() })
}

fn check_distinct(names: &[impl AsRef<str>], hashes: &[u64]) -> Result<()> {
    let mut seen = HashMap::new();
    for (name, hash) in names.iter().map(AsRef::as_ref).zip(hashes) {
        if let Some(other) = seen.insert(hash, name) {
            bail!("the exports {other} and {name} have one hash value; use another --method");
        }
    }
    Ok(())
}
