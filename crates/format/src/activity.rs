//! What starts through `run` write for the background worker and for `stats`.
//!
//! ```text
//! CACHE/activity/pending                   empty; there is work that no worker has seen
//! CACHE/activity/starts.log                an `Event` for each start
//! CACHE/activity/MACHINE-NAME.request      a start that has no current entry
//! CACHE/activity/MACHINE-VARIANT.calls     `dlopen` calls of the starts of one snapshot
//! ```
//!
//! The last two consist of fields: a [`Tag`], a value and a NUL.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::Reason;
use crate::name::Name;

pub const DIRECTORY: &str = "activity";
pub const PENDING_NAME: &str = "pending";
pub const LOG_NAME: &str = "starts.log";
pub const REQUEST_SUFFIX: &str = ".request";
pub const CALLS_SUFFIX: &str = ".calls";
/// From this size on, a start asks for a worker to add the log to the totals.
pub const LOG_FOLD_SIZE: u64 = 1 << 20;
/// No start makes a file larger than this.
pub const MAX_FILE_SIZE: u64 = 16 << 20;

pub fn get_file_name(machine_digest: u64, name: u64, suffix: &str) -> Name<48> {
    *Name::default().push_hex(machine_digest).push(b"-").push_hex(name).push(suffix.as_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Tag {
    /// In a request. The path can be relative to the working directory, and can name a script.
    Program = b'P',
    /// The digest of that file's identity, in hexadecimal.
    Identity = b'I',
    /// The soft `RLIMIT_STACK`, in hexadecimal.
    StackLimit = b'L',
    WorkingDirectory = b'W',
    Variable = b'V',
    /// A path in a loader variable that existed at the start.
    SearchPath = b'S',
    /// The steps of a `dlopen` sequence, each with a path.
    Open = b'o',
    OpenDeep = b'd',
    MakeGlobal = b'g',
    Close = b'c',
    /// Ends a request or a sequence. Without it, the fields are incomplete.
    End = b'.',
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Outcome {
    /// [`Event::value`] is the variant of the entry.
    SnapshotHit = 1,
    /// For these two, [`Event::value`] is the number of slots that were written.
    BindingsHit,
    DlopenHit,
    Miss,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Event {
    pub outcome: Outcome,
    /// Meaningful only for a miss.
    pub reason: Reason,
    /// Whether `run` executed the program itself.
    pub is_direct: bool,
    pub padding: [u8; 5],
    pub value: u64,
}

impl Event {
    pub fn from_hit(outcome: Outcome, value: u64) -> Event {
        Event { outcome, reason: Reason::NotPrepared, is_direct: false, padding: [0; _], value }
    }

    pub fn from_miss(reason: Reason) -> Event {
        Event { reason, ..Event::from_hit(Outcome::Miss, 0) }
    }
}
