//! ld.so's record of a loaded object, read in place.

use core::ffi::CStr;
use core::iter::successors;
use core::slice;

use forelink_check::system::{Kernel, Syscalls};
use forelink_format::bindings::link_map::*;
use forelink_format::bindings::{Bindings, Header, Object, Offsets, dynamic_digest, shape};
use forelink_format::elf::{self, Dynamic, Segment};
use forelink_format::{Extent, digest};

use crate::stack::string;

/// It is made only from ld.so's own pointers, and used only under ld.so's lock while it is loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct LinkMap(u64);

impl LinkMap {
    /// # Safety
    /// `address` must come from [`LinkMap::address`], and the object must still be loaded.
    pub unsafe fn from_address(address: u64) -> LinkMap {
        LinkMap(address)
    }

    pub fn address(self) -> u64 {
        self.0
    }

    fn word(self, offset: u64) -> u64 {
        // SAFETY: `prepare` saw these offsets hold in this very loader.
        unsafe { *((self.0 + offset) as *const u64) }
    }

    fn link(self, offset: u64) -> Option<LinkMap> {
        Some(LinkMap(self.word(offset))).filter(|map| map.0 != 0)
    }

    pub fn bias(self) -> u64 {
        self.word(BIAS)
    }

    pub fn name(self) -> &'static CStr {
        // SAFETY: every link map has a name.
        unsafe { string(self.word(NAME)) }
    }

    /// This object and those that were loaded after it.
    pub fn onwards(self) -> impl Iterator<Item = LinkMap> + Clone {
        successors(Some(self), |map| map.link(NEXT))
    }

    /// The first object of its namespace.
    pub fn head(self) -> LinkMap {
        successors(Some(self), |map| map.link(PREVIOUS)).last().unwrap_or(self)
    }

    pub fn segments(self, offsets: &Offsets) -> &'static [Segment] {
        let count = self.word(offsets.segments + SEGMENT_COUNT) as u16;
        let table = self.word(offsets.segments) as *const Segment;
        // SAFETY: ld.so keeps the program headers for as long as the object.
        if table.is_aligned() { unsafe { slice::from_raw_parts(table, count.into()) } } else { &[] }
    }

    /// Where ld.so keeps its pointer to the dynamic entry with a tag below `DT_NUM`.
    pub fn info(self, index: u64) -> *mut *const Dynamic {
        (self.0 + INFO + 8 * index) as *mut _
    }

    pub fn value(self, tag: u64) -> Option<u64> {
        // SAFETY: the pointer is null or leads into the dynamic section.
        unsafe { (*self.info(tag)).as_ref() }.map(|entry| entry.value)
    }

    pub fn dynamic(self) -> &'static [Dynamic] {
        // SAFETY: ld.so has walked the same entries.
        unsafe { dynamic_entries(self.word(DYNAMIC)) }
    }

    /// The objects that it and its dependencies make up. The program's is the global scope.
    pub fn search_list(self, offsets: &Offsets) -> &'static [LinkMap] {
        let at = offsets.segments + SEARCH_LIST;
        let (list, count) = (self.word(at) as *const LinkMap, self.word(at + 8) as u32);
        // SAFETY: the list changes only under ld.so's lock.
        if list.is_null() { &[] } else { unsafe { slice::from_raw_parts(list, count as usize) } }
    }

    /// Where its own search list stands among its scopes. A new object has it there only if it is
    /// the one that `dlopen` was asked for.
    pub fn own_scope_position(self, offsets: &Offsets) -> Option<usize> {
        let scopes = self.word(offsets.scope) as *const u64;
        // SAFETY: the array ends in a null pointer.
        let mut scopes = (0..).map(|index| unsafe { *scopes.add(index) }).take_while(|&it| it != 0);
        scopes.position(|scope| scope == self.0 + offsets.segments + SEARCH_LIST)
    }

    /// The names for which ld.so would take it without a search.
    pub fn names(self, offsets: &Offsets) -> impl Iterator<Item = &'static [u8]> + use<> {
        // An entry of the list is two words, which are read like a link map's.
        let aliases = successors(self.link(ALIASES), |alias| alias.link(8)).map(|it| it.word(0));
        let soname = self.value(elf::DT_STRTAB).zip(self.value(elf::DT_SONAME));
        let soname = soname.map(|(names, name)| {
            names.wrapping_add(self.get_missing_bias(offsets)).wrapping_add(name)
        });
        let names = aliases.chain([self.word(NAME)]).chain(soname);
        // SAFETY: each is a C string that lasts as long as the object.
        names.map(|it| unsafe { string(it) }.to_bytes())
    }

    /// Returns false only if ld.so could find no symbol with one of `hashes` in this object.
    pub fn may_define_any(self, hashes: &[u32], offsets: &Offsets) -> bool {
        let Some(address) = elf::dynamic_value(self.dynamic(), elf::DT_GNU_HASH) else {
            return true;
        };
        let table = address.wrapping_add(self.get_missing_bias(offsets)) as *const u32;
        // SAFETY: these are the reads that ld.so makes in the same table for each look-up.
        let read = |index: usize| unsafe { table.add(index).read_unaligned() };
        let (bucket_count, first_symbol) = (read(0), read(1) as usize);
        // The Bloom filter between the header and the buckets has words of 64 bits.
        let buckets = 4 + 2 * read(2) as usize;
        let chains = (buckets + bucket_count as usize).wrapping_sub(first_symbol);
        hashes.iter().any(|&hash| {
            let first = hash.checked_rem(bucket_count).map_or(0, |it| read(buckets + it as usize));
            let first = (first != 0).then(|| chains.wrapping_add(first as usize));
            // The lowest bit of an entry ends its chain.
            let mut chain = successors(first, |&index| (read(index) & 1 == 0).then_some(index + 1));
            chain.any(|index| read(index) | 1 == hash | 1)
        })
    }

    /// ld.so adds the bias to the addresses in a dynamic section, unless that is read-only.
    fn get_missing_bias(self, offsets: &Offsets) -> u64 {
        let section = self.segments(offsets).iter().rfind(|it| it.kind == elf::PT_DYNAMIC);
        if section.is_none_or(|it| it.is_writable()) { 0 } else { self.bias() }
    }

    /// Whether all that decides a binding is as it was in `object`.
    pub fn has_content(self, object: &Object, bindings: &Bindings) -> bool {
        let add = |sum, extent: &Extent| {
            let start = self.bias().wrapping_add(extent.offset) as *const u8;
            // SAFETY: the extent is readable in any object of this shape.
            digest(unsafe { slice::from_raw_parts(start, extent.length as usize) }, sum)
        };
        let content = || {
            let dynamic = dynamic_digest(self.dynamic(), self.bias());
            object.extents.of(bindings.extents).iter().fold(dynamic, add)
        };
        shape(self.segments(&bindings.header.offsets)) == object.shape
            && (self.has_identity(object, bindings.header) || content() == object.content)
    }

    /// Whether it was mapped from the very file that was recorded, unchanged. ld.so noted which
    /// inode it had open, and the mapping keeps that number from being used again.
    fn has_identity(self, object: &Object, header: &Header) -> bool {
        let (at, identity) = (header.offsets.file, object.identity);
        identity.size != 0
            && [self.word(at), self.word(at + 8)] == [object.device, identity.inode]
            && Kernel::new(header.stat_call)
                .stat_path(self.name())
                .is_ok_and(|it| (it.device, it.identity) == (object.device, identity))
    }
}

/// Like ld.so, it goes on to the terminator, whatever size the segment claims.
///
/// # Safety
/// `address` must be zero, or that of a mapped dynamic section.
pub unsafe fn dynamic_entries(address: u64) -> &'static [Dynamic] {
    let table = address as *const Dynamic;
    if table.is_null() || !table.is_aligned() {
        return &[];
    }
    // SAFETY: the caller vouches for the section.
    unsafe {
        let count = (0..).take_while(|&index| (*table.add(index)).tag != elf::DT_NULL).count();
        slice::from_raw_parts(table, count)
    }
}
