//! The formats that kernels and modules are compressed in.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ruzstd::decoding::StreamingDecoder;
use ruzstd::decoding::errors::FrameDecoderError;

use crate::memory;

/// The kernel itself reads no larger module. A vmlinux with debug information is about 1 GiB.
const SIZE_LIMIT: u64 = 2 << 30;
const TOO_LARGE: &str = "larger than the limit of 2 GiB";
/// The decoder holds one compressed and one expanded block, of 8 MiB each.
const LZ4_BUFFER_SIZE: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Lz4,
    Lzma,
    Xz,
    Zstd,
}

impl Compression {
    /// The format that `data` starts with.
    pub fn of(data: &[u8]) -> Option<Self> {
        match data {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            [0x5d, 0, 0, ..] => Some(Self::Lzma),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Expands the first stream in `data`; like the kernel, it ignores what follows.
    pub fn expand(self, data: &[u8]) -> Result<Vec<u8>> {
        // A decoder's window takes up to three times the size of the output while it grows.
        let capacity = memory::get_available() / 4;
        let expanded = match self {
            Self::Gzip => read_all(flate2::bufread::GzDecoder::new(data), capacity),
            Self::Lz4 => {
                memory::require(LZ4_BUFFER_SIZE + capacity)?;
                read_all(lz4_flex::frame::FrameDecoder::new(data), capacity)
            }
            Self::Lzma => expand_lzma(data, capacity),
            Self::Xz => read_all(lzma_rust2::XzReader::new(data, false), capacity),
            Self::Zstd => expand_zstd(data, capacity),
        };
        match expanded {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                Err(memory::make_exhausted_error())
            }
            expanded => expanded.with_context(|| format!("damaged {self:?} data").to_lowercase()),
        }
    }
}

fn expand_lzma(data: &[u8], capacity: u64) -> io::Result<Vec<u8>> {
    let stream = lzma_rust2::LzmaReader::new_mem_limit(data, (SIZE_LIMIT >> 10) as u32, None)?;
    read_all(stream, capacity)
}

fn expand_zstd(data: &[u8], capacity: u64) -> io::Result<Vec<u8>> {
    let stream = StreamingDecoder::new_with_max_window_size(data, capacity.min(SIZE_LIMIT));
    let mut stream = stream.map_err(|error| match error {
        FrameDecoderError::WindowSizeTooBig { requested, .. } if requested <= SIZE_LIMIT => {
            ErrorKind::OutOfMemory.into()
        }
        error => io::Error::other(error),
    })?;
    let expanded = read_all(&mut stream, capacity)?;
    // The library computes the checksum but leaves the comparison to its caller.
    match stream.decoder.get_checksum_from_data() {
        stored @ Some(_) if stored != stream.decoder.get_calculated_checksum() => {
            Err(io::Error::other("bad checksum"))
        }
        _ => Ok(expanded),
    }
}

/// Fails with `OutOfMemory` if `reader` has more than `capacity` bytes.
fn read_all(reader: impl Read, capacity: u64) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    reader.take(capacity.min(SIZE_LIMIT) + 1).read_to_end(&mut data)?;
    match data.len() as u64 {
        size if size > SIZE_LIMIT => Err(io::Error::other(TOO_LARGE)),
        size if size > capacity => Err(ErrorKind::OutOfMemory.into()),
        _ => {
            data.shrink_to_fit();
            Ok(data)
        }
    }
}

/// The type is checked first, since opening a FIFO would block.
pub(crate) fn open_regular_file(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "not a regular file");
    Ok(File::open(path)?)
}

/// Returns the contents of a file, expanded if they are compressed, whatever the file's name says.
pub fn read_expanded(path: &Path) -> Result<Vec<u8>> {
    read_expanded_file(&open_regular_file(path)?)
}

pub(crate) fn read_expanded_file(mut file: &File) -> Result<Vec<u8>> {
    let size = file.metadata()?.len();
    ensure!(size <= SIZE_LIMIT, TOO_LARGE);
    memory::require(size)?;
    let mut data = Vec::new();
    file.read_to_end(&mut data)?;
    match Compression::of(&data) {
        Some(compression) => compression.expand(&data),
        None => Ok(data),
    }
}
