//! ld.so's link maps, read from another process.

use anyhow::{Context, Result};
use forelink_format::bindings::link_map::*;
use forelink_trace::Tracee;

/// Far more than any process has; it ends a walk through damaged memory.
const MOST_OBJECTS: usize = 1 << 16;
/// The private fields lie within this many bytes.
const LARGEST_MAP: u64 = 2048;

#[derive(Clone, Copy)]
pub struct Maps {
    pub program: u64,
    /// The offsets of `l_phdr` and `l_scope`.
    pub segments: u64,
    pub scope: u64,
}

impl Maps {
    /// Finds the private fields in the program's link map, by what they must hold.
    pub fn observe(tracee: &Tracee, program: u64) -> Result<Maps> {
        let vector = tracee.auxiliary_vector()?;
        let value = |kind| vector.iter().find(|entry| entry.0 == kind).map(|entry| entry.1);
        let word = |offset| tracee.read_word(program + offset).ok();
        let offsets = || (INFO..LARGEST_MAP).step_by(8);
        let segments = offsets().find(|&at| {
            word(at) == value(libc::AT_PHDR)
                && word(at + ENTRY) == value(libc::AT_ENTRY)
                && word(at + SEGMENT_COUNT).map(|it| it & 0xffff) == value(libc::AT_PHNUM)
        });
        let scope = |segments| {
            // It points at an array in the link map, which starts with the global scope.
            offsets().find(|&at| {
                let array = word(at).map(|it| it.wrapping_sub(program)).filter(|&it| it < at);
                array.and_then(word) == Some(program + segments + SEARCH_LIST)
            })
        };
        let found = segments.and_then(|segments| Some((segments, scope(segments)?)));
        let (segments, scope) =
            found.filter(|_| word(REAL) == Some(program)).with_context(unknown)?;
        Ok(Maps { program, segments, scope })
    }

    /// The objects of the first namespace, in the order in which ld.so compares names.
    pub fn all(&self, tracee: &Tracee) -> Result<Vec<u64>> {
        chain(tracee, self.program, NEXT)
    }

    pub fn search_list(&self, tracee: &Tracee, map: u64) -> Result<Vec<u64>> {
        let at = map + self.segments + SEARCH_LIST;
        let (list, count) = (tracee.read_word(at)?, tracee.read_word(at + 8)? as u32 as usize);
        (list..).step_by(8).take(count.min(MOST_OBJECTS)).map(|at| tracee.read_word(at)).collect()
    }

    /// The offset of `l_file_id` in a link map whose object has that device and inode.
    pub fn file_offset(&self, tracee: &Tracee, map: u64, file: [u64; 2]) -> Option<u64> {
        let word = |offset| tracee.read_word(map + offset).ok();
        (self.scope..LARGEST_MAP).step_by(8).find(|&at| [word(at), word(at + 8)] == file.map(Some))
    }

    pub fn is_deep(&self, tracee: &Tracee, map: u64) -> Result<bool> {
        let first = tracee.read_word(tracee.read_word(map + self.scope)?)?;
        Ok(first == map + self.segments + SEARCH_LIST)
    }
}

pub fn unknown() -> crate::Declined {
    crate::Declined("this glibc keeps its link maps in a way that forelink does not know".into())
}

pub fn name(tracee: &Tracee, map: u64) -> Result<Vec<u8>> {
    tracee.read_string(tracee.read_word(map + NAME)?)
}

/// The names by which an object was asked for.
pub fn aliases(tracee: &Tracee, map: u64) -> Result<Vec<Vec<u8>>> {
    let entries = chain(tracee, tracee.read_word(map + ALIASES)?, 8)?;
    entries.into_iter().map(|entry| tracee.read_string(tracee.read_word(entry)?)).collect()
}

fn chain(tracee: &Tracee, mut next: u64, link: u64) -> Result<Vec<u64>> {
    let mut entries = Vec::new();
    while next != 0 && entries.len() < MOST_OBJECTS {
        entries.push(next);
        next = tracee.read_word(next + link)?;
    }
    Ok(entries)
}
