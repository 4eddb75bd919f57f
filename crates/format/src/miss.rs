//! Why a start takes the stock path.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The log of starts stores the discriminant, so a new reason goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Reason {
    NotPrepared,
    NotPreparedForVariables,
    Declined,
    Untrusted,
    Damaged,
    OtherVersion,
    ProgramUnreadable,
    ProgramChanged,
    LoaderChanged,
    LoaderCopyStale,
    LoaderIsCommand,
    MachineChanged,
    VariableChanged,
    FileChanged,
    FileUnreadable,
    ObjectsChanged,
    PathAppeared,
    PathChanged,
    WorkingDirectoryChanged,
    LayoutChanged,
    Debugger,
    Filtered,
    CallFailed,
    LoaderUnknown,
}

impl Reason {
    pub fn text(self) -> &'static str {
        match self {
            Reason::NotPrepared => "it has not been prepared",
            Reason::NotPreparedForVariables => {
                "it has not been prepared with this set of variables"
            }
            Reason::Declined => "it was declined",
            Reason::Untrusted => "another user can write the cache",
            Reason::Damaged => "its cache entry is damaged",
            Reason::OtherVersion => "its cache entry is from another version of forelink",
            Reason::ProgramUnreadable => "the program's file cannot be found",
            Reason::ProgramChanged => "the program's file has changed",
            Reason::LoaderChanged => "the dynamic loader has changed",
            Reason::LoaderCopyStale => "glibc was upgraded after `forelink enable`",
            Reason::LoaderIsCommand => "the loader was run as a command",
            Reason::LoaderUnknown => "its loader is not a glibc loader that forelink understands",
            Reason::MachineChanged => "the processor or the kernel has changed",
            Reason::VariableChanged => "a loader variable differs",
            Reason::FileChanged => "a file has changed",
            Reason::ObjectsChanged => "the program or a library differs from its recorded bindings",
            Reason::FileUnreadable => "a file cannot be opened",
            Reason::PathAppeared => "a path that was absent now exists or cannot be searched",
            Reason::PathChanged => "a path leads somewhere else",
            Reason::WorkingDirectoryChanged => "it was prepared in another working directory",
            Reason::LayoutChanged => "the kernel laid out the address space in another order",
            Reason::Debugger => "a debugger is watching the loader's probes",
            Reason::Filtered => "a seccomp filter might forbid a call that a restore needs",
            Reason::CallFailed => "a system call gave another result than when it was recorded",
        }
    }

    /// Whether preparing the program again would help.
    pub fn needs_rebuild(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            Declined
                | Untrusted
                | ProgramUnreadable
                | LoaderIsCommand
                | LoaderUnknown
                | Debugger
                | Filtered
                | CallFailed
        )
    }

    pub fn about(self, detail: &[u8]) -> Miss<'_> {
        self.about_name(detail, b"")
    }

    /// For a path that is stored in two pieces.
    pub fn about_name<'a>(self, prefix: &'a [u8], name: &'a [u8]) -> Miss<'a> {
        Miss { reason: self, detail: prefix, detail_suffix: name }
    }
}

/// A reason, and the file or variable that it is about, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Miss<'a> {
    pub reason: Reason,
    pub detail: &'a [u8],
    pub detail_suffix: &'a [u8],
}

impl<'a> Miss<'a> {
    /// The status that a miss exits with under `FORELINK=require`.
    pub const STATUS: u8 = 125;

    /// The message, in pieces.
    pub fn message(&self) -> [&'a [u8]; 4] {
        let separator: &[u8] = if self.detail.is_empty() { b"" } else { b": " };
        [self.reason.text().as_bytes(), separator, self.detail, self.detail_suffix]
    }
}

impl From<Reason> for Miss<'_> {
    fn from(reason: Reason) -> Self {
        reason.about(b"")
    }
}
