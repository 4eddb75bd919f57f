//! Turns a file, or the running system's log, into clean text with the same line numbers.
//!
//! Structured entries (the journal's JSON and export formats, and logcat) become one `Record` line
//! each, so that the rest of the crate reads only lines.

mod journal;
mod logcat;
mod system;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use regex::Regex;

use self::journal::JournalConverter;
use self::logcat::LogcatConverter;
use crate::memory::OUT_OF_MEMORY;

const MAX_INPUT_BYTES: u64 = 1 << 30;
const TOO_LARGE: &str = "it is larger than 1 GiB; cut out the boot that you need";
/// A longer line is read in several chunks.
const MAX_CHUNK_BYTES: u64 = 1 << 20;

/// Magic numbers of files that hold a log in a form that is not text.
const COMPRESSED_MAGICS: [&[u8]; 6] = [
    b"\x1f\x8b\x08",
    b"\xfd7zXZ",
    b"\x28\xb5\x2f\xfd",
    b"BZh9",
    b"\x04\x22\x4d\x18",
    b"PK\x03\x04",
];
/// Text that is copied from a web page has these in place of spaces.
const NO_BREAK_SPACE: char = '\u{a0}';
const JOURNAL_FILE_MAGIC: &[u8] = b"LPKSHHRH";

/// Terminal escapes, and the characters that line noise decodes to. Without them, quoted lines
/// are safe to show on a terminal and valid in XML.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x) \x1b\[[0-?]*!?[A-Za-z] | \x1b[\]P][^\x07\x1b\n]*(\x07|\x1b\\) | \x1b\([B0] | \x1b[78Mc]
        | [\p{Cc}--[\t\n\r]] | [\p{Bidi_Control}\x{feff}\x{fffd}-\x{ffff}]",
    )
    .expect("the pattern is valid")
});

/// A log or a trace.
#[derive(Default)]
pub struct Input {
    /// What to call it in messages.
    pub name: String,
    pub(crate) text: String,
    /// The size before conversion.
    pub(crate) byte_count: usize,
    /// What could not be read.
    pub(crate) notes: Vec<String>,
}

impl Input {
    /// Reads a file; `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        if path == Path::new(system::KERNEL_LOG) {
            return system::read_kernel_log();
        }
        if path == Path::new("-") {
            return Self::read("standard input", io::stdin());
        }
        let mut input = Self::new(&path.to_string_lossy());
        input.append_file(path).with_context(|| format!("cannot read {}", input.name))?;
        Ok(input)
    }

    pub fn read(name: &str, source: impl Read) -> Result<Self> {
        let mut input = Self::new(name);
        input.append(source, u64::MAX).with_context(|| format!("cannot read {}", input.name))?;
        Ok(input)
    }

    /// Reads the current boot's journal and units under systemd, and otherwise the kernel's log.
    pub fn read_running_system() -> Result<Self> {
        system::read_running_system()
    }

    fn new(name: &str) -> Self {
        Self { name: remove_noise(name.as_bytes()).into_owned(), ..Self::default() }
    }

    fn append_file(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= MAX_INPUT_BYTES, TOO_LARGE);
        self.append(file, u64::MAX)
    }

    /// Reads `source` to its end, or to the first journal entry later than `max_uptime_us`.
    fn append(&mut self, source: impl Read, max_uptime_us: u64) -> Result<()> {
        let mut source = source.take(MAX_INPUT_BYTES + 1);
        let mut decoder =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(&mut source);
        let mut start = Vec::new();
        (&mut decoder).take(1 << 16).read_to_end(&mut start)?;
        let line_end = detect_line_end(&start);
        let mut reader = BufReader::with_capacity(1 << 16, start.as_slice().chain(decoder));
        let (mut journal, mut logcat) =
            (JournalConverter::new(line_end), LogcatConverter::default());
        let (mut chunk, mut converted) = (Vec::new(), String::new());
        while journal.uptime_us <= max_uptime_us {
            chunk.clear();
            if (&mut reader).take(MAX_CHUNK_BYTES).read_until(line_end, &mut chunk)? == 0 {
                break;
            }
            if chunk.pop_if(|byte| *byte == line_end).is_some() {
                chunk.push(b'\n');
            }
            if self.text.is_empty() {
                reject_binary_format(&chunk)?;
            }
            if chunk.starts_with(b"\x1b[") {
                chunk = remove_noise(&chunk).into_owned().into();
            }
            if !journal.convert(&chunk, &mut reader, &mut converted)? {
                let line = remove_noise(&chunk);
                if logcat.convert(&line, &mut converted).is_none() {
                    converted.push_str(&line);
                }
            }
            self.append_text(&converted)?;
            converted.clear();
        }
        drop(reader);
        ensure!(source.limit() > 0, TOO_LARGE);
        journal.flush(&mut converted);
        self.append_text(&converted)?;
        self.text.shrink_to_fit();
        self.byte_count += (MAX_INPUT_BYTES + 1 - source.limit()) as usize;
        if journal.damaged_entry_count > 0 {
            let count = journal.damaged_entry_count;
            self.notes.push(format!("Damaged or truncated journal entries, left out: {count}."));
        }
        Ok(())
    }

    fn append_text(&mut self, text: &str) -> Result<()> {
        if self.text.capacity() - self.text.len() < text.len() {
            let additional_bytes = text.len() + self.text.len() / 8;
            self.text.try_reserve_exact(additional_bytes).ok().context(OUT_OF_MEMORY)?;
        }
        self.text.push_str(text);
        Ok(())
    }
}

/// Returns a carriage return if the lines in `start` end with that alone.
fn detect_line_end(start: &[u8]) -> u8 {
    let lines = start.trim_ascii();
    if lines.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' }
}

fn reject_binary_format(first_line: &[u8]) -> Result<()> {
    if COMPRESSED_MAGICS.iter().any(|magic| first_line.starts_with(magic)) {
        bail!(
            "it is compressed; pass the uncompressed text, as in `zcat FILE | forelink boot report -`"
        );
    }
    if first_line.starts_with(JOURNAL_FILE_MAGIC) {
        bail!("it is a binary journal file; convert it with `journalctl --file FILE -o json`");
    }
    Ok(())
}

fn remove_noise(bytes: &[u8]) -> Cow<'_, str> {
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r');
    match str::from_utf8(bytes) {
        Ok(text) if bytes.iter().all(is_plain) => text.into(),
        _ => NOISE
            .replace_all(&String::from_utf8_lossy(bytes), "")
            .replace(NO_BREAK_SPACE, " ")
            .into(),
    }
}
