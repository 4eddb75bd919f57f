//! What ld.so wrote into the symbolic relocations' slots, for a start or for `dlopen` calls.
//!
//! Nothing here names a path or a processor: objects are known by what is mapped.
//!
//! The file is an index, then a [`Body`] for each load. Each has a checksum of its own, so a small
//! load does not pay for the large ones that were learned beside it.

use zerocopy::IntoBytes;

use crate::container::{cache_file, get_checksum, record};
use crate::elf::{DT_DEBUG, DT_NULL, Dynamic, Segment};
use crate::{Extent, Identity, Reason, Span, StatCall, digest};
pub use body::*;

cache_file! {
    Bindings, BindingsDraft, b"FLNKBIND", "bindings.rs", revision 2, Header, {
        loads: Load,
        objects: Object,
        /// These hold addresses in an object, not offsets in its file.
        extents: Extent,
    }
}

mod body {
    use super::*;

    cache_file! {
        Body, BodyDraft, b"FLNKLOAD", "bindings.rs", revision 1, u64, {
            /// For a start, its objects in the order of loading. For a `dlopen`, the global scope
            /// and then the rest of the load's own scope, whichever of those were loaded before.
            members: Member,
            /// Sorted by name.
            needs: Need,
            slots: Slot,
            /// Runs of entries in an object's own relocation tables.
            kept: Span,
            /// For a `dlopen`: the GNU hash of each slot's symbol that the global scope does not
            /// define. A further global object changes no slot unless it has one of them.
            local_hashes: u32,
        }
    }
}

/// Offsets in a `link_map` that have never changed. All from `REAL` on are private to glibc.
pub mod link_map {
    pub const BIAS: u64 = 0;
    pub const NAME: u64 = 8;
    pub const DYNAMIC: u64 = 16;
    pub const NEXT: u64 = 24;
    pub const PREVIOUS: u64 = 32;
    pub const REAL: u64 = 40;
    /// A list of the names that it was asked for by: a string, then the next entry.
    pub const ALIASES: u64 = 56;
    /// A pointer to the dynamic section's entry for each tag.
    pub const INFO: u64 = 64;
    /// These count from [`super::Offsets::segments`].
    pub const ENTRY: u64 = 8;
    pub const SEGMENT_COUNT: u64 = 16;
    /// A pointer to link maps, then their number in 32 bits.
    pub const SEARCH_LIST: u64 = 24;
}

/// ld.so's record of one auditor: its hooks, then the next auditor.
pub type Interface = [u64; 9];
pub const ON_OPEN: usize = 2;
pub const ON_CLOSE: usize = 7;

record! {
    /// What differs between builds of glibc, as it was observed.
    #[repr(C)]
    pub struct Offsets {
        /// In the loader: the pointer to the first [`Interface`], which their number follows.
        pub auditors: u64,
        /// In a link map: `l_phdr`, `l_scope`, and the first auditor's cookie.
        pub segments: u64,
        pub scope: u64,
        pub cookie: u64,
        /// `l_file_id`: a device and an inode. Zero if it was not found.
        pub file: u64,
    }

    #[repr(C)]
    pub struct Header {
        pub offsets: Offsets,
        /// See [`Header::seal_for`].
        pub seal: u64,
        pub stat_call: StatCall,
        /// The largest sum of members and needs in one load.
        pub most_entries: u64,
    }

    /// One start or `dlopen`.
    #[repr(C)]
    pub struct Load {
        /// The [`shape`] of the first object that it maps.
        pub root: u64,
        /// The digest of all that the load's bindings depend on.
        pub scope: u64,
        /// The digest of `scope` and of which members are recorded. Its body's header repeats it.
        pub key: u64,
        /// Counted from the end of the index.
        pub body: Extent,
        /// From the body's envelope. A body is used only with the index that was written for it.
        pub body_checksum: u64,
        pub global_count: u32,
        /// How many members follow the global scope.
        pub local_count: u32,
        /// Whether its own scope comes first, as under `RTLD_DEEPBIND`.
        pub is_deep: u64,
    }

    #[repr(C)]
    pub struct Object {
        pub shape: u64,
        /// Of the dynamic section, and then of each extent.
        pub content: u64,
        pub extents: Span,
        /// A file whose times prove this content, which spares reading it. Otherwise zeros.
        pub identity: Identity,
        pub device: u64,
    }

    /// An object's part in a load.
    #[repr(C)]
    pub struct Member {
        pub object: u32,
        /// For `DT_RELA`, after its relative entries.
        pub data: Table,
        /// For `DT_JMPREL`.
        pub calls: Table,
        /// The addresses of its RELRO range, if that has several pages and most are written.
        pub dense: Span,
        pub coverage: Coverage,
    }

    /// What a load's record holds for the case that the load maps a member.
    #[repr(u32)]
    pub enum Coverage {
        /// Its slots, as far as they can be replayed.
        #[default]
        Recorded,
        /// Nothing, since it was always loaded before. ld.so relocates it.
        Unrecorded,
        /// The same, and it has ifunc resolvers, which could see slots that a replay writes early.
        UnrecordedWithResolvers,
    }

    #[repr(C)]
    pub struct Table {
        pub slots: Span,
        /// The entries that are left to ld.so.
        pub kept: Span,
    }

    /// A name that ld.so looks for to build the scope, and the member that answers to it.
    #[repr(C)]
    pub struct Need {
        /// Its digest.
        pub name: u64,
        pub member: u64,
    }

    #[repr(C)]
    pub struct Slot {
        pub address: u32,
        /// One past the last member stands for address zero.
        pub member: u32,
        pub offset: u32,
    }
}

impl Header {
    /// Ties the offsets to one loader. They are used before the file's checksum is compared.
    pub fn seal_for(&self, loader_digest: u64) -> u64 {
        digest(self.offsets.as_bytes(), loader_digest)
    }

    pub fn check_loader(&self, loader_digest: u64) -> Result<(), Reason> {
        if self.seal == self.seal_for(loader_digest) { Ok(()) } else { Err(Reason::LoaderChanged) }
    }
}

impl Load {
    /// `file` is the file that this load is in, at least up to the end of its body.
    pub fn body<'a>(&self, file: &'a [u8]) -> Result<Body<'a>, Reason> {
        let bodies = file.get(Bindings::peek(file)?.0..);
        let bytes = bodies.and_then(|it| it.get(self.body.offset as usize..));
        let bytes = bytes.and_then(|it| it.get(..self.body.length as usize));
        let bytes = bytes.ok_or(Reason::Damaged)?;
        let body = Body::parse(bytes)?;
        let is_expected = get_checksum(bytes) == Some(self.body_checksum);
        if is_expected { Ok(body) } else { Err(Reason::Damaged) }
    }
}

impl Member {
    pub fn has_slots(&self) -> bool {
        self.data.slots.count != 0 || self.calls.slots.count != 0
    }
}

/// Objects of one shape have the same addresses mapped.
pub fn shape(segments: &[Segment]) -> u64 {
    digest(segments.as_bytes(), 0)
}

/// The same before and after ld.so has added the bias to some entries, and filled in `DT_DEBUG`.
pub fn dynamic_digest(entries: &[Dynamic], bias: u64) -> u64 {
    let used = entries.iter().take_while(|entry| entry.tag != DT_NULL);
    used.filter(|entry| entry.tag != DT_DEBUG).fold(0, |sum, entry| {
        digest([entry.tag, entry.value.checked_sub(bias).unwrap_or(entry.value)].as_bytes(), sum)
    })
}
