//! A page plan: the parts of files that a start and its workload read.
//!
//! It names files by path and size alone, so it holds in any image of them. A stale one costs only
//! time.

use core::ffi::CStr;

use crate::container::{cache_file, record};
use crate::{Span, digest};

pub const SUFFIX: &str = ".plan";
/// The unit of [`Pages`], whatever the machine's page size.
pub const PAGE: u64 = 4096;
/// Set in the mode of a program's directory that holds `dlopen` bindings, or a plan that each start
/// must consult. A start examines the directory anyway, so other programs make no call to find that
/// out. It is the sticky bit, which images keep.
pub const LEARNED_MARK: u32 = 0o1000;

/// Names a plan among the program's. A private one also lists files that not everyone may read.
pub fn variant(variables_digest: u64, is_private: bool) -> u64 {
    variables_digest ^ u64::from(is_private)
}

/// A set of jobs, as bits. An interpreter does a different job for each script.
pub type Jobs = u64;
pub const ANY_JOB: Jobs = u64::MAX;

/// A start's job goes by the last part of its first argument that is no option: a script or a
/// module. Six bits of a digest tell most jobs apart, and reveal nothing of the argument.
pub fn job<'a>(arguments: impl Iterator<Item = &'a [u8]>) -> Jobs {
    let subject = arguments.skip(1).find(|it| !it.starts_with(b"-")).unwrap_or_default();
    let name = subject.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    1 << (digest(name, 0) % u64::from(Jobs::BITS))
}

cache_file! {
    Plan, PlanDraft, b"FLNKPLAN", "plan.rs", revision 1, Header, {
        files: PlannedFile,
        batches: Batch,
        pages: Pages,
        text: u8,
    }
}

record! {
    #[repr(C)]
    pub struct Header {
        /// All that a warm start needs is here, in the first bytes.
        pub samples: [Sample; 6],
        /// The batches for a start that finds a snapshot, and for one that leaves the work to ld.so.
        pub with_snapshot: Span,
        pub without_snapshot: Span,
    }

    /// A planned byte. If it is not in memory, the start is taken to be cold.
    #[repr(C)]
    pub struct Sample {
        pub jobs: Jobs,
        pub offset: u64,
        pub path: [[u8; 32]; 8],
    }

    #[repr(C)]
    pub struct PlannedFile {
        pub path: Span,
        /// A file of another size is passed over.
        pub size: u64,
        /// Whether it is a program or a library.
        pub is_code: u64,
        /// Other jobs pass it over.
        pub jobs: Jobs,
    }

    /// What one submitter takes at a time: some ranges of one file, or none, to fetch its inode.
    #[repr(C)]
    pub struct Batch {
        pub file: u32,
        pub pages: Span,
    }

    #[derive(PartialOrd, Ord)]
    #[repr(C)]
    pub struct Pages {
        pub first: u32,
        pub count: u32,
    }
}

impl Sample {
    /// `None` if the path is too long.
    pub fn new(path: &[u8], offset: u64, jobs: Jobs) -> Option<Sample> {
        let mut sample = Sample { jobs, offset, ..Sample::default() };
        sample.path.as_flattened_mut().get_mut(..=path.len())?[..path.len()].copy_from_slice(path);
        Some(sample)
    }

    pub fn path(&self) -> &CStr {
        CStr::from_bytes_until_nul(self.path.as_flattened()).unwrap_or_default()
    }
}

impl Pages {
    pub fn bytes(self) -> core::ops::Range<u64> {
        let start = u64::from(self.first) * PAGE;
        start..start + u64::from(self.count) * PAGE
    }
}

impl<'a> Plan<'a> {
    pub fn batches_for(&self, has_snapshot: bool) -> &'a [Batch] {
        let Header { with_snapshot, without_snapshot, .. } = self.header;
        if has_snapshot { with_snapshot } else { without_snapshot }.of(self.batches)
    }
}
