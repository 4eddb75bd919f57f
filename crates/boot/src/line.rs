//! One line of a log, without its prefixes.

use std::fmt;

use serde::Serialize;

use crate::shorten;

pub const DAY_US: u64 = 86_400_000_000;
/// `Line` stores a time in 7 bytes.
const MAX_TIME_US: u64 = (1 << 56) - 1;
/// Control characters are removed from all input, so these two occur only in a `Record`.
const RECORD_MARKER: char = '\x01';
const UNIT_MARKER: char = '\x02';

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Source {
    /// Text with no prefix: a boot loader's, a program's, or that of a kernel without timestamps.
    #[default]
    Console,
    /// The kernel's log buffer, to which init may write too.
    Kernel,
    /// A process, through the journal or logcat.
    Process,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Clock {
    #[default]
    Kernel,
    /// `CLOCK_MONOTONIC`, which starts later than the kernel's log clock.
    Monotonic,
    /// `journalctl -o short-monotonic`, which mixes the two above.
    Journal,
    /// The clock of the host that captured the console.
    Host,
}

/// 32 bytes, since a log's lines take most of the memory that its analysis needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Line<'a> {
    /// Counted from 1 in the file.
    pub number: u32,
    packed_time: Option<[u8; 7]>,
    pub clock: Clock,
    pub source: Source,
    pub level: Option<u8>,
    pub text: &'a str,
}

/// A line of the input, shown as evidence.
#[derive(Clone, Debug, Serialize)]
pub struct Quote {
    pub line: u32,
    pub text: String,
}

impl<'a> Line<'a> {
    pub fn new(number: u32, text: &'a str) -> Self {
        Self { number, text, ..Self::default() }
    }

    pub fn time(&self) -> Option<u64> {
        let [a, b, c, d, e, f, g] = self.packed_time?;
        Some(u64::from_le_bytes([a, b, c, d, e, f, g, 0]))
    }

    pub fn set_time(&mut self, time: Option<u64>) {
        self.packed_time = time.map(|time| {
            let [low_bytes @ .., _] = time.min(MAX_TIME_US).to_le_bytes();
            low_bytes
        });
    }

    /// Returns the message, and the unit that the journal attributes it to.
    pub fn split_unit(&self) -> (&'a str, Option<&'a str>) {
        self.text
            .split_once(UNIT_MARKER)
            .map_or((self.text, None), |(text, unit)| (text, Some(unit)))
    }

    pub fn quote(&self) -> Quote {
        Quote { line: self.number, text: shorten(self.split_unit().0, 200).replace('\t', " ") }
    }
}

/// An entry of a structured log, which `input` writes as one line of text.
pub struct Record<'a> {
    pub is_kernel: bool,
    pub level: Option<u64>,
    pub kernel_time: Option<u64>,
    pub monotonic_time: Option<u64>,
    pub text: &'a str,
    /// Empty if unknown. After `parse` it is part of `text`; see `Line::split_unit`.
    pub unit: &'a str,
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{RECORD_MARKER}{}", if self.is_kernel { "k" } else { "" })?;
        for field in [self.level, self.kernel_time, self.monotonic_time] {
            output.write_str(",")?;
            field.map_or(Ok(()), |value| write!(output, "{value}"))?;
        }
        write!(output, " {}", self.text)?;
        if self.unit.is_empty() { Ok(()) } else { write!(output, "{UNIT_MARKER}{}", self.unit) }
    }
}

impl<'a> Record<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let line = line.strip_prefix(RECORD_MARKER)?;
        let (header, text) = line.split_once(' ').unwrap_or((line, ""));
        let mut fields = header.split(',');
        let is_kernel = fields.next() == Some("k");
        let [level, kernel_time, monotonic_time] =
            std::array::from_fn(|_| fields.next().and_then(parse_decimal));
        Some(Self { is_kernel, level, kernel_time, monotonic_time, text, unit: "" })
    }
}

/// Accepts digits alone, and few enough that sums of them over any input cannot overflow.
pub fn parse_decimal(text: &str) -> Option<u64> {
    let is_plain = text.len() <= 15 && text.bytes().all(|byte| byte.is_ascii_digit());
    is_plain.then(|| text.parse().ok())?
}

/// Converts `1.234567` to microseconds. Demanding six decimals rejects most damaged timestamps.
pub fn parse_timestamp(text: &str) -> Option<u64> {
    let has_six_decimals = text.len() > 7 && text.as_bytes()[text.len() - 7] == b'.';
    has_six_decimals.then(|| parse_fractional_seconds(text))?
}

/// Converts `1.234`, with up to nine decimals, to microseconds.
pub fn parse_fractional_seconds(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.')?;
    (whole.len() <= 9).then_some(())?;
    Some(parse_decimal(whole)? * 1_000_000 + parse_fraction(fraction)?)
}

/// Converts `12:00:01.234` to microseconds since midnight.
pub fn parse_time_of_day(text: &str) -> Option<u64> {
    let (clock, fraction) = text.split_once('.')?;
    (clock.len() == 8 && clock.contains(':')).then_some(())?;
    let whole = clock.split(':').try_fold(0, |sum, part| Some(sum * 60 + parse_decimal(part)?))?;
    Some(whole * 1_000_000 + parse_fraction(fraction)?)
}

fn parse_fraction(digits: &str) -> Option<u64> {
    let missing_digit_count = 9usize.checked_sub(digits.len())?;
    Some(parse_decimal(digits)? * 10u64.pow(missing_digit_count as u32) / 1000)
}
