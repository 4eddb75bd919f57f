//! Parses the prefixes that the kernel and the capturing tool give a line.
//!
//! | prefix | from |
//! |---|---|
//! | `[    1.234567]` | the kernel |
//! | `<6>`, `kern  :info  : ` | `dmesg -r`, `dmesg -x` |
//! | `[    1.234567 <    0.000010>]` | `dmesg -d` |
//! | `6,339,1234567,-;` | /dev/kmsg |
//! | `host kernel: `, with a date or the timestamp before it | journalctl, syslog |
//! | `[1.234567 0.000010]`, `[12:00:01.234567 0.000010]` | the host's clock: grabserial `-t`, `-T` |
//! | `[12:00:01.234]`, or `[1.234567]` before the kernel's | the host's clock: minicom, `ts` |

use std::sync::LazyLock;

use regex::Regex;

use crate::line::{
    Clock, DAY_US, Line, Record, Source, parse_decimal, parse_time_of_day, parse_timestamp,
};
use crate::markers::get_banner_rank;

const LEVEL_NAMES: [&str; 8] = ["emerg", "alert", "crit", "err", "warn", "notice", "info", "debug"];

/// What kernels print between the timestamp and the message: the CPU, the task, a second clock.
static VENDOR_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x) ^ (?: (?:
            \[ \ * [TC] [0-9]+ \]                                    # [  T12], CONFIG_PRINTK_CALLER
          | I? \[ [0-9]+ : [^\]]+ : \ * [0-9]+ \]                    # [0:  swapper/0:  1]
          | (?: <[0-9]+> )? [\ .-]? \( [0-9]+ \) \[ [0-9]+ : [^\]]* \] # <0>.(0)[1:swapper/0]
          | (?: \[ \ * [0-9.]+ \] )? @ [0-9]+                        # [  1.234567]@0
          | \[ name: [^\]]* & \]                                     # [name:printk&]
          | \[ pid: [0-9]+ , cpu [^\]]* \]                           # [pid:1,cpu4,swapper/0]
          | \( CPU: [0-9]+ -pid: [^)]* \)                            # (CPU:0-pid:1:swapper/0)
          | \[ (?: c | cpu )? [0-9]{1,3} \]                          # [0], [c0], [cpu0]
          | \[ (?: [0-9-]+ [\ _] )? [0-9]{2} : [0-9]{2} : [0-9.]+ \] # [01-01 00:00:00.000]
          | c [0-9]{1,2} (?: \ + [0-9]+ )? \x20                      # c0, c7    123
        ) \ * )+",
    )
    .expect("the pattern is valid")
});

pub fn strip_vendor_prefix(text: &str) -> &str {
    match text.as_bytes() {
        [b'[' | b'(' | b'<' | b'-' | b'.' | b'@', ..]
        | [b'I', b'[', ..]
        | [b'c', b'0'..=b'9', ..] => {
            &text[VENDOR_PREFIX.find(text).map_or(0, |prefix| prefix.end())..]
        }
        _ => text,
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct ParsedLine<'a> {
    /// What stood before the kernel's timestamp: noise, or another program's unfinished line.
    pub fragment: &'a str,
    pub line: Line<'a>,
    /// When the first byte reached the capturing host, or when journald read the entry.
    pub arrival_time: Option<(Clock, u64)>,
}

#[derive(Default)]
pub struct LineParser<'a> {
    /// The host's stamps may start over; these two join them into one clock.
    host_base: u64,
    host_latest: u64,
    /// Whether the host's stamps look like the kernel's.
    has_plain_host_stamps: bool,
    /// Set while reading a journal; empty under `--no-hostname`.
    hostname: Option<&'a str>,
}

impl<'a> LineParser<'a> {
    pub fn new(text: &str) -> Self {
        let has_two_stamps = || {
            let before_banner = &text[..text.find("Linux version ")?];
            let (first, rest) = split_bracket(before_banner.rsplit(['\n', '\r']).next()?)?;
            parse_timestamp(first).and(parse_timestamp(split_bracket(rest)?.0))
        };
        Self { has_plain_host_stamps: has_two_stamps().is_some(), ..Self::default() }
    }

    pub fn parse(&mut self, number: u32, raw: &'a str) -> ParsedLine<'a> {
        let mut line = Line::new(number, raw.trim());
        if let Some(record) = Record::parse(line.text) {
            line.source = if record.is_kernel { Source::Kernel } else { Source::Process };
            line.level = record.level.map(|level| level as u8 & 7);
            line.text = strip_vendor_prefix(record.text);
            line.set_time(record.kernel_time);
            let arrival_time = record.monotonic_time.map(|time| (Clock::Monotonic, time));
            return ParsedLine { fragment: "", line, arrival_time };
        }
        let arrival_time = self.take_host_time(&mut line).map(|time| (Clock::Host, time));
        let mut fragment = "";
        if take_kmsg_header(&mut line).is_none() {
            take_level(&mut line);
            fragment = take_timestamp(&mut line).unwrap_or_default();
        }
        if line.time().is_some() {
            line.source = Source::Kernel;
            self.take_journal_prefix(&mut line);
        } else {
            take_date(&mut line);
        }
        line.text = strip_vendor_prefix(line.text);
        ParsedLine { fragment, line, arrival_time }
    }

    fn take_host_time(&mut self, line: &mut Line) -> Option<u64> {
        // `[ 1.234567 / 01-01 00:00:01.234]` is a vendor's timestamp.
        let (stamp, rest) = split_bracket(line.text).filter(|(stamp, _)| !stamp.contains(" / "))?;
        let (first, last) = stamp.rsplit_once(' ').unwrap_or(("", stamp));
        let last_seconds = parse_timestamp(last);
        let time = match parse_time_of_day(if last_seconds.is_some() { first } else { last }) {
            Some(time) => {
                let is_next_day = self.host_base + time + DAY_US / 2 < self.host_latest;
                self.host_base += if is_next_day { DAY_US } else { 0 };
                time
            }
            None if first.is_empty() && self.has_plain_host_stamps => last_seconds?,
            None => {
                let (time, since_previous_line) = parse_timestamp(first).zip(last_seconds)?;
                // `grabserial -m` counts anew from each line that it matches.
                if time == since_previous_line {
                    self.host_base = self.host_latest;
                }
                time
            }
        };
        // The bound keeps sums from overflowing, whatever a damaged log says.
        self.host_latest = (self.host_base + time).min(1 << 55);
        line.text = rest;
        Some(self.host_latest)
    }

    /// Takes `host kernel: `, or the host before `program[pid]: `. The kernel's own `usb 1-1: ` has
    /// the same shape, so a line without a pid needs a host name that is already known.
    fn take_journal_prefix(&mut self, line: &mut Line<'a>) {
        let (first_word, rest) = line.text.split_once(' ').unwrap_or((line.text, ""));
        let sender = rest.split(' ').next().unwrap_or_default();
        let is_known_host = self.hostname == Some(first_word) && sender.ends_with(':');
        let has_pid =
            sender == "systemd[1]:" || (self.hostname.is_some() && sender.ends_with("]:"));
        if get_banner_rank(line.text).is_some() {
            self.hostname = None;
            return;
        } else if first_word == "kernel:"
            && (self.hostname.is_some() || get_banner_rank(rest).is_some())
        {
            (self.hostname, line.text) = (Some(""), rest.trim_start());
        } else if self.hostname == Some("") {
            line.source = Source::Process;
        } else if sender == "kernel:" {
            (self.hostname, line.text) = (Some(first_word), rest[sender.len()..].trim_start());
        } else if is_known_host || has_pid {
            (self.hostname, line.source, line.text) = (Some(first_word), Source::Process, rest);
        } else {
            return;
        }
        line.clock = Clock::Journal;
    }
}

fn take_kmsg_header(line: &mut Line) -> Option<()> {
    line.text.starts_with(|first: char| first.is_ascii_digit()).then_some(())?;
    let (header, text) = line.text.split_once(';')?;
    let mut fields = header.split(',').map(parse_decimal);
    let (priority, _sequence, time) = (fields.next()??, fields.next()??, fields.next()??);
    (line.level, line.text) = (Some(priority as u8 & 7), text.trim());
    line.set_time(Some(time));
    Some(())
}

fn take_level(line: &mut Line) -> Option<()> {
    let (level, rest) = if let Some(rest) = line.text.strip_prefix('<') {
        let (priority, rest) = rest.split_once('>')?;
        (parse_decimal(priority)? as u8 & 7, rest)
    } else {
        let (facility, rest) = line.text.split_at_checked(7)?;
        ["kern  :", "user  :", "daemon:", "syslog:"].contains(&facility).then_some(())?;
        let (name, rest) = rest.split_once(':')?;
        (LEVEL_NAMES.iter().position(|known| *known == name.trim())? as u8, rest)
    };
    (line.level, line.text) = (Some(level), rest.trim_start());
    Some(())
}

/// Returns the text before the timestamp. Vendors extend it as in `[ 1.234567@0]- `,
/// `[ 1.234567s]` and `[ 1.234567 / 01-01 00:00:01.234]`.
fn take_timestamp<'a>(line: &mut Line<'a>) -> Option<&'a str> {
    let whole = line.text;
    whole.match_indices('[').find_map(|(start, _)| {
        let (inside, rest) = split_bracket(&whole[start..])?;
        let (stamp, extension) =
            inside.split_at(inside.find([' ', '@', 's']).unwrap_or(inside.len()));
        let is_host_stamp = parse_timestamp(extension.trim_start()).is_some();
        line.set_time(Some(parse_timestamp(stamp).filter(|_| !is_host_stamp)?));
        let has_flag = extension.starts_with('@') && matches!(rest.get(..2), Some("- " | "d "));
        line.text = if has_flag { rest[2..].trim_start() } else { rest };
        Some(&whole[..start])
    })
}

/// Takes the date of `dmesg -T`, `-H` or `--time-format=iso`, or syslog's date, host and `kernel:`.
fn take_date(line: &mut Line) {
    let is_date = |inside: &str| inside.contains(':') || inside.starts_with('+');
    if let Some((_, rest)) = split_bracket(line.text).filter(|(inside, _)| is_date(inside)) {
        line.text = rest;
    }
    if let Some((date, rest)) = line.text.split_once(' ')
        && matches!(date.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, b'T', ..])
    {
        line.text = rest;
    }
    // A date takes up to four words, and may be padded.
    let mut rest = line.text;
    for _ in 0..5 {
        let Some((_, after)) = rest.split_once(' ') else { return };
        if let Some(text) = after.strip_prefix("kernel: ") {
            line.text = text.trim_start();
            return;
        }
        rest = after;
    }
}

/// Splits `[inside] rest`, where the inside is no longer than a timestamp and a date.
fn split_bracket(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('[')?;
    let end = text.bytes().take(40).position(|byte| byte == b']')?;
    Some((text[..end].trim(), text[end + 1..].trim_start()))
}

#[cfg(test)]
mod tests {
    use super::LineParser;

    #[test]
    fn prefixes_are_read_and_removed() {
        let time = Some(1_500_000);
        for (raw, time, host_time, level) in [
            ("[    1.500000] a [b] c", time, None, None),
            ("<14>[    1.500000][  T12] a [b] c", time, None, Some(6)),
            ("kern  :warn  : [    1.500000 <    0.000100>] a [b] c", time, None, Some(4)),
            ("daemon:info  : [    1.500000] a [b] c", time, None, Some(6)),
            ("7,12,1500000,-,caller=T1;a [b] c", time, None, Some(7)),
            ("[    1.500000] box kernel: a [b] c", time, None, None),
            ("Jan  2 06:00:00 box kernel: [    1.500000] a [b] c", time, None, None),
            ("[3.250000 0.000100] [    1.500000] a [b] c", time, Some(3_250_000), None),
            ("[2027-01-02 00:01:01.25] [    1.500000] a [b] c", time, Some(61_250_000), None),
            ("~[x[    1.500000] a [b] c", time, None, None),
            ("Jan  2 06:00:00 box kernel: a [b] c", None, None, None),
            ("[Sat Jan  2 06:00:00 2027] a [b] c", None, None, None),
            ("[  +0.000100] a [b] c", None, None, None),
            ("[    T1] a [b] c", None, None, None),
        ] {
            let parsed = LineParser::default().parse(1, raw);
            let (line, arrival_time) = (parsed.line, parsed.arrival_time.map(|(_, time)| time));
            let actual = (line.time(), arrival_time, line.level, line.text);
            assert_eq!(actual, (time, host_time, level, "a [b] c"), "{raw}");
        }
    }
}
