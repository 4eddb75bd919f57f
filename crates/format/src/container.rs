//! The envelope that every cache file shares.
//!
//! A file is an [`Envelope`], the length of each table as a `u64`, and the tables, each starting at
//! a multiple of eight. Numbers are in the machine's byte order. Whatever follows
//! [`Envelope::length`] is outside the checksum.

use core::ffi::CStr;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Reason, digest};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Envelope {
    pub magic: [u8; 8],
    pub version: u64,
    pub length: u64,
    /// Of all that follows the envelope, up to `length`.
    pub checksum: u64,
}

/// The checksum in the envelope at the start of `bytes`.
pub fn get_checksum(bytes: &[u8]) -> Option<u64> {
    Some(Envelope::read_from_prefix(bytes).ok()?.0.checksum)
}

/// Some consecutive entries of a table.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Span {
    pub start: u32,
    pub count: u32,
}

impl Span {
    /// Empty if the span lies outside `table`.
    pub fn of<T>(self, table: &[T]) -> &[T] {
        let start = self.start as usize;
        table.get(start..start + self.count as usize).unwrap_or_default()
    }

    /// The string that this span of `text` holds, terminator included.
    pub fn string(self, text: &[u8]) -> &CStr {
        CStr::from_bytes_with_nul(self.of(text)).unwrap_or_default()
    }

    #[cfg(feature = "write")]
    pub fn append<T>(table: &mut alloc::vec::Vec<T>, entries: impl IntoIterator<Item = T>) -> Span {
        let start = table.len();
        table.extend(entries);
        Span { start: start as u32, count: (table.len() - start) as u32 }
    }

    #[cfg(feature = "write")]
    pub fn append_string(text: &mut alloc::vec::Vec<u8>, string: &[u8]) -> Span {
        Span::append(text, string.iter().copied().chain([0]))
    }
}

/// One kind of cache file, with `TABLES` tables.
pub struct Kind<const TABLES: usize> {
    pub magic: [u8; 8],
    pub version: u64,
}

impl<const TABLES: usize> Kind<TABLES> {
    /// Where the first table starts.
    pub const PREAMBLE: usize = size_of::<Envelope>() + TABLES * size_of::<u64>();

    /// Reads the envelope from the first bytes of a file. The checksum is not compared.
    pub fn envelope(&self, bytes: &[u8]) -> Result<Envelope, Reason> {
        match Envelope::read_from_prefix(bytes) {
            Ok((envelope, _)) if envelope.magic != self.magic => Err(Reason::Damaged),
            Ok((envelope, _)) if envelope.version != self.version => Err(Reason::OtherVersion),
            Ok((envelope, _)) => Ok(envelope),
            Err(_) => Err(Reason::Damaged),
        }
    }

    pub fn tables<'a>(&self, bytes: &'a [u8]) -> Result<[&'a [u8]; TABLES], Reason> {
        let envelope = self.envelope(bytes)?;
        let body = bytes.get(size_of::<Envelope>()..envelope.length as usize);
        let body =
            body.filter(|body| digest(body, 0) == envelope.checksum).ok_or(Reason::Damaged)?;
        let (lengths, mut rest) =
            <[u64; TABLES]>::read_from_prefix(body).or(Err(Reason::Damaged))?;
        let mut tables = [&[][..]; TABLES];
        for (table, length) in tables.iter_mut().zip(lengths) {
            *table = rest.get(..length as usize).ok_or(Reason::Damaged)?;
            rest = rest.get(table.len().next_multiple_of(8)..).ok_or(Reason::Damaged)?;
        }
        Ok(tables)
    }

    #[cfg(feature = "write")]
    pub fn assemble(&self, tables: [&[u8]; TABLES]) -> alloc::vec::Vec<u8> {
        let mut bytes = alloc::vec![0; size_of::<Envelope>()];
        bytes.extend_from_slice(tables.map(|table| table.len() as u64).as_bytes());
        for table in tables {
            bytes.extend_from_slice(table);
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        let length = bytes.len() as u64;
        let (head, body) = bytes.split_at_mut(size_of::<Envelope>());
        let checksum = digest(body, 0);
        let envelope = Envelope { magic: self.magic, version: self.version, length, checksum };
        head.copy_from_slice(envelope.as_bytes());
        bytes
    }
}

/// Defines a cache file as a header and tables: a view for its readers, a draft for its writer.
///
/// `$source` is the file that holds the definition. Raise `$revision` when the meaning of a field
/// changes and its definition does not.
macro_rules! cache_file {
    (
        $(#[$doc:meta])*
        $view:ident, $draft:ident, $magic:literal, $source:literal, revision $revision:literal, $header:ty,
        { $($(#[$table_doc:meta])* $table:ident: $record:ty,)* }
    ) => {
        type Kind = $crate::container::Kind<{ 1 + [$(stringify!($table)),*].len() }>;

        const KIND: Kind = Kind {
            magic: *$magic,
            version: $crate::version::digest_source(
                $crate::version::COMMON ^ $revision,
                include_str!($source),
            ),
        };

        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $view<'a> {
            pub header: &'a $header,
            $($(#[$table_doc])* pub $table: &'a [$record],)*
        }

        impl<'a> $view<'a> {
            /// How many bytes `peek` needs.
            pub const PEEK: usize = Kind::PREAMBLE + size_of::<$header>();

            /// The checksummed length and the header, from a file's first bytes. Neither is proven.
            pub fn peek(bytes: &[u8]) -> Result<(usize, $header), $crate::Reason> {
                let length = KIND.envelope(bytes)?.length as usize;
                let header = bytes.get(Kind::PREAMBLE..Self::PEEK).unwrap_or_default();
                let header = zerocopy::TryFromBytes::try_read_from_bytes(header);
                Ok((length, header.or(Err($crate::Reason::Damaged))?))
            }

            /// `bytes` must be aligned to eight.
            pub fn parse(bytes: &'a [u8]) -> Result<Self, $crate::Reason> {
                use zerocopy::TryFromBytes;
                let damaged = $crate::Reason::Damaged;
                let [header, $($table),*] = KIND.tables(bytes)?;
                Ok($view {
                    header: TryFromBytes::try_ref_from_bytes(header).or(Err(damaged))?,
                    $($table: TryFromBytes::try_ref_from_bytes($table).or(Err(damaged))?,)*
                })
            }
        }

        #[cfg(feature = "write")]
        #[derive(Default)]
        pub struct $draft {
            pub header: $header,
            $(pub $table: alloc::vec::Vec<$record>,)*
        }

        #[cfg(feature = "write")]
        impl $draft {
            pub fn length(&self) -> usize {
                let tables = [size_of::<$header>(), $(size_of_val(&self.$table[..])),*];
                Kind::PREAMBLE + tables.iter().map(|size| size.next_multiple_of(8)).sum::<usize>()
            }

            pub fn to_bytes(&self) -> alloc::vec::Vec<u8> {
                use zerocopy::IntoBytes;
                KIND.assemble([self.header.as_bytes(), $(self.$table.as_bytes()),*])
            }
        }
    };
}
pub(crate) use cache_file;

/// Gives a plain `repr(C)` record of a cache file its conversions from and to bytes.
macro_rules! record {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::TryFromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        $item
    )*};
}
pub(crate) use record;
