//! The results of the loader's file system calls, stored so that each start can validate them.

use crate::Span;
use crate::container::record;

record! {
    /// The fields of `stat` that survive a reboot. The device number does not.
    #[repr(C)]
    pub struct Identity {
        pub inode: u64,
        pub size: u64,
        /// Seconds and nanoseconds.
        pub modified: [i64; 2],
        pub changed: [i64; 2],
    }

    /// When an unchanged [`Identity`] proves a file's content. In every other case a start
    /// compares the content digest.
    #[repr(u32)]
    pub enum ValidationMethod {
        /// Never: the file system does not guarantee that each change sets a new ctime.
        #[default]
        Content,
        /// If the file is on the device of the snapshot's file system marker.
        TimesWithMarker,
        /// If the file is on that device, or on the recorded one.
        Times,
        /// In a sealed snapshot, which has no times: the size and the prefix prove the content of
        /// a file that the seal covers.
        Seal,
    }

    /// A range of a file's bytes.
    #[derive(PartialOrd, Ord)]
    #[repr(C)]
    pub struct Extent {
        pub offset: u64,
        pub length: u64,
    }

    /// A file that the loader opened.
    #[repr(C)]
    pub struct File {
        pub path: Span,
        /// The directory of `path`, if adjacent files share it. They are opened relative to it.
        pub directory: Span,
        /// A sealed snapshot has only the size. There `inode` is zero, or for files that could be
        /// hard links to each other, a number that those which were have in common.
        pub identity: Identity,
        pub device: u64,
        pub method: ValidationMethod,
        /// Non-zero if another inode with the same content is valid too, as for `ld.so.cache`.
        pub is_replaceable: u32,
        /// The bytes that the loader's result depends on, and their digest.
        pub extents: Span,
        pub content: u64,
        /// For [`ValidationMethod::Seal`]: how many leading bytes are compared, and their digest.
        pub prefix_length: u64,
        pub prefix_digest: u64,
    }

    #[derive(PartialOrd, Ord)]
    #[repr(u32)]
    pub enum ProbeKind {
        /// Nothing exists at the path.
        #[default]
        Absent,
        /// Opening the path fails with [`Probe::errno`].
        OpenFails,
        Directory,
        /// The path exists, and is no directory.
        NotDirectory,
        /// The path is a symbolic link to [`Probe::expected`].
        Link,
        WorkingDirectory,
        KernelRelease,
    }

    /// Any other system call whose result the loader used.
    #[repr(C)]
    pub struct Probe {
        pub kind: ProbeKind,
        pub errno: u32,
        pub path: Span,
        pub expected: Span,
    }

    /// A directory in which the loader found names absent.
    #[repr(C)]
    pub struct SearchDirectory {
        /// It ends with the component `.`, so examining it takes the permission to search it.
        pub path: Span,
        /// A bitmap in the snapshot's text, with one bit for each of its `names`.
        pub absent_names: Span,
        /// All zeros if its times prove nothing.
        pub identity: Identity,
        /// Zero if only its server knows its current times.
        pub device: u64,
        /// A digest of the names in it, or zero.
        pub listing_digest: u64,
    }
}

impl SearchDirectory {
    /// Returns what precedes each name in the loader's paths.
    pub fn get_prefix<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        self.path.string(text).to_bytes().strip_suffix(b".").unwrap_or_default()
    }
}

impl Identity {
    /// Image builders write whole seconds, often the same value for every file of every build.
    pub fn has_whole_second_times(&self) -> bool {
        self.changed[1] == 0
    }

    /// Whether the ctime can come from an image builder. squashfs stores whole seconds, and erofs
    /// reports the mtime as the ctime.
    pub fn has_image_times(&self) -> bool {
        self.has_whole_second_times() || self.changed == self.modified
    }

    /// Whether `other` differs at most in its ctime, as after `link` or `chmod`.
    pub fn equals_ignoring_ctime(&self, other: &Identity) -> bool {
        Identity { changed: other.changed, ..*self } == *other
    }
}
