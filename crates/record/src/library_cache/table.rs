//! Reads `ld.so.cache`, only to tell whether two versions of it list the same for some names. Which
//! entry the loader takes, if any, is never worked out here.
//!
//! ld.so bisects the table for a name, and then looks at all entries with that name. Only for an
//! entry from a `glibc-hwcaps` directory does it read more: the list of all such directories. So
//! the other entries do not matter, provided that the table is whole and in order. Any other file
//! is refused.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};

use forelink_format::digest;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 20] = *b"glibc-ld.so.cache1.1";
/// Up to glibc 2.31, ldconfig puts a table of this older format first. ld.so passes over it.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const EXTENSIONS_MAGIC: u32 = 0xeaa4_2174;
const OWN_BYTE_ORDER: u8 = if cfg!(target_endian = "little") { 2 } else { 3 };
/// The tags of extensions: ldconfig's version, which ld.so ignores, and the list of directories.
const GENERATOR: u32 = 0;
const HWCAPS_TAG: u32 = 1;
/// In [`Entry::capabilities`].
const HWCAPS_FLAG: u64 = 1 << 62;
const LONGEST_NAME: usize = 255;
const LONGEST_PATH: usize = 4095;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 20],
    count: u32,
    text_size: u32,
    /// The first byte gives the byte order, or is zero.
    flags: [u8; 4],
    extensions: u32,
    reserved: [u32; 3],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    flags: u32,
    /// Both are offsets from the header.
    name: u32,
    path: u32,
    oldest_kernel: u32,
    capabilities: u64,
}

/// A name as ld.so compares it. A run of digits is one number of 32 bits, which ranks above any byte.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Byte(u8),
    Number(u32),
}

fn tokens(name: &[u8]) -> Vec<Token> {
    let add = |sum: u32, digit: &u8| sum.wrapping_mul(10).wrapping_add((digit - b'0').into());
    let token = |run: &[u8]| match run[0].is_ascii_digit() {
        true => Token::Number(run.iter().fold(0, add)),
        false => Token::Byte(run[0]),
    };
    let runs = name.chunk_by(|one, next| one.is_ascii_digit() && next.is_ascii_digit());
    runs.map(token).chain([Token::Byte(0)]).collect()
}

/// `None` where ld.so's answer would rest on an overflow, or on whether `char` has a sign.
fn compare(one: &[Token], other: &[Token]) -> Option<Ordering> {
    let is_plain =
        |token: &Token| matches!(token, Token::Byte(..0x80) | Token::Number(..0x8000_0000));
    match one.iter().zip(other).find(|(one, other)| one != other) {
        Some((one, other)) => (is_plain(one) && is_plain(other)).then(|| one.cmp(other)),
        None => Some(Ordering::Equal),
    }
}

fn records<T: FromBytes>(file: &[u8], offset: usize, count: u32) -> Option<Vec<T>> {
    (0..count as usize).map(|index| record(file, offset + index * size_of::<T>())).collect()
}

fn record<T: FromBytes>(file: &[u8], offset: usize) -> Option<T> {
    Some(T::read_from_prefix(file.get(offset..)?).ok()?.0)
}

fn string(text: &[u8], offset: u32, longest: usize) -> Option<&[u8]> {
    let rest = text.get(offset as usize..)?;
    Some(&rest[..memchr::memchr(0, &rest[..rest.len().min(longest + 1)])?])
}

/// A digest of the list of `glibc-hwcaps` directories. `None` if there is an unknown extension.
fn digest_hwcaps_list(file: &[u8], extensions: usize) -> Option<u64> {
    if extensions == 0 {
        return Some(0);
    }
    let [magic, count] = record::<[u32; 2]>(file, extensions)?;
    (magic == EXTENSIONS_MAGIC && extensions.is_multiple_of(4)).then_some(())?;
    let mut hwcaps_digest = None;
    for [tag, flags, offset, size] in records::<[u32; 4]>(file, extensions + 8, count)? {
        let section = file.get(offset as usize..)?.get(..size as usize)?;
        match (tag, flags) {
            (GENERATOR, 0) => {}
            (HWCAPS_TAG, 0) if hwcaps_digest.is_none() && (offset | size).is_multiple_of(4) => {
                let add = |sum, name| Some(digest(string(file, name, LONGEST_NAME)?, sum));
                hwcaps_digest = Some(records(section, 0, size / 4)?.into_iter().try_fold(0, add)?);
            }
            _ => return None,
        }
    }
    Some(hwcaps_digest.unwrap_or(0))
}

#[derive(Default)]
pub struct Table {
    /// Each name, from the highest down, with a digest of all that a look-up of it reads.
    names: Vec<(Vec<Token>, u64)>,
    /// The indices of the names that lead to each path.
    paths: HashMap<Vec<u8>, Vec<usize>>,
}

impl Table {
    pub fn parse(file: &[u8]) -> Option<Table> {
        let start = match file.starts_with(OLD_MAGIC) {
            true => (16 + 12 * record::<u32>(file, 12)? as usize).next_multiple_of(8),
            false => 0,
        };
        let (header, text) = (record::<Header>(file, start)?, &file[start..]);
        let is_known = matches!(header.flags, [0 | OWN_BYTE_ORDER, 0, 0, 0])
            && (header.magic, header.reserved) == (MAGIC, [0; 3]);
        (is_known && header.count != 0).then_some(())?;
        let hwcaps_digest = digest_hwcaps_list(file, header.extensions as usize)?;

        let mut table = Table::default();
        for entry in records::<Entry>(text, size_of::<Header>(), header.count)? {
            let name = string(text, entry.name, LONGEST_NAME)?;
            let (key, path) = (tokens(name), string(text, entry.path, LONGEST_PATH)?);
            match table.names.last().map_or(Some(Ordering::Less), |last| compare(&key, &last.0))? {
                Ordering::Less => table.names.push((key, 0)),
                Ordering::Equal => {}
                Ordering::Greater => return None,
            }
            let hwcaps_digest = match entry.capabilities & HWCAPS_FLAG {
                0 => 0,
                // Behind an older table, ldconfig and ld.so count the directories' offsets
                // differently.
                _ if start != 0 => return None,
                _ => hwcaps_digest,
            };
            let facts =
                [entry.flags.into(), entry.oldest_kernel.into(), entry.capabilities, hwcaps_digest];
            let index = table.names.len() - 1;
            let sum = &mut table.names[index].1;
            *sum = [name, path, facts.as_bytes()].iter().fold(*sum, |sum, it| digest(it, sum));
            table.paths.entry(path.to_vec()).or_default().push(index);
        }
        Some(table)
    }

    /// A digest of the entries for each name that can have led the loader to one of `paths`: as the
    /// name of an entry with that path, or as the name of a file in a directory that it searched.
    pub fn digest<'a>(&self, paths: impl IntoIterator<Item = &'a [u8]>) -> u64 {
        let mut chosen = BTreeSet::new();
        for path in paths {
            let key = tokens(path.rsplit(|&byte| byte == b'/').next().unwrap_or_default());
            chosen.extend(self.names.binary_search_by(|name| key.cmp(&name.0)));
            chosen.extend(self.paths.get(path).into_iter().flatten());
        }
        chosen.into_iter().fold(0, |sum, index| digest(self.names[index].1.as_bytes(), sum))
    }
}

#[cfg(test)]
mod tests;
