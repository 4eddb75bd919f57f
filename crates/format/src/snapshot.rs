//! A process as ld.so leaves it, stored as the conditions under which that holds and the steps
//! that rebuild it.

use crate::container::{cache_file, record};
use crate::patch::{Block, Chunk, Patch, Tables};
use crate::{Extent, File, Place, Probe, Region, SearchDirectory, Span, StatCall};

/// The unit of a [`Step`]'s numbers. Every page size is a multiple of it.
pub const UNIT: u64 = 4096;
/// The size of a transparent huge page.
pub const HUGE_PAGE: u64 = 2 << 20;

/// What ld.so passes to every ifunc resolver, in a form that the processor's `arch` module knows.
pub type ResolverArguments = [u64; 8];

cache_file! {
    /// The bytes of its own chunks follow the tables. The pages of a fixed snapshot end the file.
    Snapshot, SnapshotDraft, b"FLNKSNAP", "snapshot.rs", revision 2, Header, {
        /// The program, then the files that the loader opened.
        files: File,
        extents: Extent,
        probes: Probe,
        directories: SearchDirectory,
        names: Span,
        steps: Step,
        patches: Patch,
        chunks: Chunk,
        blocks: Block,
        values: u8,
        calls: Call,
        fills: Fill,
        resolvers: Resolver,
        /// What copy relocations put into the program, if libraries' resolvers run before them.
        copies: Extent,
        text: u8,
    }
}

record! {
    #[repr(C)]
    pub struct Header {
        /// With the pages of a fixed snapshot.
        pub file_size: u64,
        /// The size of those pages, and their digest.
        pub shared: u64,
        pub shared_checksum: u64,
        pub program: crate::Identity,
        pub loader_digest: u64,
        pub machine_digest: u64,
        pub stat_call: StatCall,
        /// The loader's variables, each as `NAME=value` and a terminator.
        pub variables: Span,
        /// If not empty, why there are no steps. It holds as long as the conditions do.
        pub declined: Span,
        /// If not empty, the path of the file system marker. While it has `marker_identity`, its
        /// device holds the recorded file system.
        pub marker: Span,
        pub marker_identity: crate::Identity,
        /// A digest of what the loader read in `ld.so.cache`. No start checks it: it lets `refresh`
        /// accept another version of that file. Zero if that is ruled out.
        pub lookups: u64,
        /// Non-zero after `forelink seal`.
        pub is_sealed: u64,

        /// The size and alignment of [`Region::Libraries`], and its address if that is fixed.
        pub span: u64,
        pub alignment: u64,
        pub fixed_base: u64,
        /// The size of [`Region::Staging`].
        pub staging: u64,
        /// The size of the buffer for a chunk, or for `tls` and `copies`.
        pub buffer_size: u64,
        /// Offsets in the loader: where it goes on, `_dl_debug_state`, and the SystemTap probe that
        /// a debugger may watch in its place, or zero.
        pub resume: u64,
        pub debug_state: u64,
        pub debug_probe: u64,
        /// The main thread's static TLS. It is in the libraries, unless it fitted into the rest of the
        /// loader's last page, which is the loader's first heap.
        pub tls: Extent,
        pub tls_is_in_loader: u64,
        /// See [`crate::Bases::order`].
        pub order: [u8; 4],
        /// The processor that the recordings ran on.
        pub cpu: u32,
        /// Whether the optional system calls gain more than it costs to read the seccomp mode.
        pub needs_optional_calls: u32,
        /// Whether ld.so calls `pread` for this program.
        pub loader_calls_pread: u32,
        /// If non-zero, ld.so is certain to call `munmap` once this many leading `files` are valid.
        pub unmap_file_count: u64,
        /// The size of the loader, and whether the kernel put the vDSO between its segments.
        pub loader_size: u32,
        pub vdso_is_in_loader: u32,
        pub resolver_arguments: ResolverArguments,
        /// What the runtime needs to watch `dlopen` calls. Zeros if no object imports that function.
        pub dlopen_offsets: crate::bindings::Offsets,
        /// Zero for a small program in which only a library imports it, as libselinux does in `ls`.
        pub is_dlopen_likely: u64,
    }

    #[repr(u8)]
    pub enum Action {
        /// Opens and checks `files[source]`, and closes the one before.
        #[default]
        Open,
        /// Checks `files[source]`, of which nothing is mapped. These steps come first.
        Validate,
        /// Maps the open file from `source`.
        MapFile,
        MapZero,
        /// Maps or copies the pages of a fixed snapshot from `source`.
        MapSnapshot,
        Protect,
        /// Takes the write faults in one call. It only saves time.
        Populate,
        /// Moves pages, which already have their protection, from `source` in the staging region.
        Move,
        /// Applies `patches[source]`.
        Write,
        /// Reads and applies all `chunks`.
        Stream,
        /// Replays `calls[source]`.
        Call,
        /// Nothing before this step touched the program or the loader, so it could be undone.
        Commit,
        /// Writes all `fills`.
        Fill,
        /// Runs all `resolvers`.
        Resolve,
        /// Calls `__libc_early_init`, which is `source` bytes into the step's page.
        InitializeLibc,
    }

    #[repr(C)]
    pub struct Step {
        pub action: Action,
        pub region: Region,
        pub protection: u16,
        pub offset: u32,
        pub length: u32,
        pub source: u32,
    }

    #[repr(u8)]
    pub enum Answer {
        #[default]
        Exact,
        ThreadId,
        /// ld.so ignores the result.
        Any,
    }

    /// A system call by which the loader changed the thread's state in the kernel.
    #[repr(C, packed)]
    pub struct Call {
        pub number: u32,
        pub arguments: [Place; 4],
        pub answer: Answer,
        pub result: i32,
    }

    #[repr(u8)]
    pub enum Live {
        /// 32 bits.
        #[default]
        ThreadId,
        /// 32 bits.
        ArgumentCount,
        /// `st_dev`, `st_ino` and `st_mtime` of `files[operand]`, 64 bits each.
        Device,
        Inode,
        ModifiedSeconds,
        /// The low byte of `operand`, for a word whose other bytes ld.so does not write.
        Byte,
    }

    #[repr(C, packed)]
    pub struct Fill {
        pub place: Place,
        pub value: Live,
        pub operand: u32,
    }

    /// An ifunc resolver from outside glibc. It may look at anything, so it runs at each start.
    #[repr(C, packed)]
    pub struct Resolver {
        pub function: Place,
        pub slot: Place,
        pub addend: i64,
    }
}

impl<'a> Snapshot<'a> {
    pub fn list_absent_names(&self, directory: &SearchDirectory) -> impl Iterator<Item = &'a [u8]> {
        let (bitmap, text) = (directory.absent_names.of(self.text), self.text);
        let bits = bitmap.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 != 0));
        let absent = self.names.iter().zip(bits).filter(|&(_, is_absent)| is_absent);
        absent.map(move |(name, _)| name.string(text).to_bytes())
    }

    /// For the patches that belong to no chunk.
    pub fn tables(&self) -> Tables<'_> {
        Tables { blocks: self.blocks, values: self.values }
    }

    #[cfg(feature = "write")]
    pub fn to_draft(&self) -> SnapshotDraft {
        SnapshotDraft {
            header: *self.header,
            files: self.files.into(),
            extents: self.extents.into(),
            probes: self.probes.into(),
            directories: self.directories.into(),
            names: self.names.into(),
            steps: self.steps.into(),
            patches: self.patches.into(),
            chunks: self.chunks.into(),
            blocks: self.blocks.into(),
            values: self.values.into(),
            calls: self.calls.into(),
            fills: self.fills.into(),
            resolvers: self.resolvers.into(),
            copies: self.copies.into(),
            text: self.text.into(),
        }
    }

    /// The names of the shared files that it needs.
    pub fn parts(&self) -> impl Iterator<Item = u64> {
        let files = self.chunks.chunk_by(|one, next| { one.part } == { next.part });
        files.map(|chunks| chunks[0].part).filter(|&part| part != Chunk::OWN)
    }

    /// Whether both rebuild the same process, whatever their conditions.
    pub fn restores_the_same(&self, other: &Snapshot) -> bool {
        let layout = |it: &Header| {
            (it.span, it.alignment, it.fixed_base, it.staging, it.resume, it.tls, it.order)
        };
        let content = |chunk: &Chunk| Chunk { part: Chunk::OWN, ..*chunk };
        layout(self.header) == layout(other.header)
            && (self.steps, self.patches, self.blocks) == (other.steps, other.patches, other.blocks)
            && self.values == other.values
            && self.chunks.iter().map(content).eq(other.chunks.iter().map(content))
            && self.copies == other.copies
            && (self.calls, self.fills, self.resolvers)
                == (other.calls, other.fills, other.resolvers)
    }
}

impl Step {
    pub fn place(&self) -> Place {
        self.region.at(u64::from(self.offset) * UNIT)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.length) * UNIT
    }

    pub fn source_bytes(&self) -> u64 {
        u64::from(self.source) * UNIT
    }
}
