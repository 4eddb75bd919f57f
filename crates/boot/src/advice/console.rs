//! Time that the kernel spends printing.
//!
//! A console's speed is measured, since a virtual port ignores its baud rate. There are two
//! measures. Printing a line delays the next, so the lines that follow fastest give the cost of a
//! byte. And a console that replaces no boot console first prints the whole backlog, in one log gap
//! before or after its `enabled` line.

use std::ops::Range;

use super::{Advice, Facts};
use crate::line::{Line, parse_decimal};
use crate::milliseconds;

/// What a timestamp and a line end add to each line on the console.
const LINE_OVERHEAD: usize = 17;
/// `quiet` still prints the levels below this.
const QUIET_LEVEL: u8 = 4;
/// The 8250 driver's default, and the slowest rate in use.
const DEFAULT_BAUD_RATE: u64 = 9600;
/// A backlog that takes within this factor of its time at the baud rate went over a physical line.
const BAUD_RATE_TOLERANCE: f64 = 1.25;
/// The same for its time at the cost that the later lines show.
const MEASUREMENT_TOLERANCE: f64 = 4.0;
/// Lines that are logged while the console is locked are printed together afterwards.
const MAX_PENDING_BYTES: f64 = 500.0;
const MAX_CONSOLE_COUNT: usize = 8;
const MAX_SAMPLE_COUNT: usize = 100_000;

struct Backlog {
    /// The index of the console's `enabled` line.
    enabled: usize,
    duration_us: u64,
    /// The cost of a byte, if the duration agrees with the baud rate.
    line_us_per_byte: Option<f64>,
}

struct Console<'a> {
    facts: &'a Facts<'a>,
    /// The kernel's lines before init.
    lines: &'a [Line<'a>],
    hidden_level: u8,
}

pub(super) fn suggest_quiet(facts: &mut Facts) -> Option<()> {
    let lines = &facts.boot.kernel[..facts.timeline.init_line.unwrap_or(facts.boot.kernel.len())];
    let (first_enabled, last_enabled) =
        (lines.iter().position(enables_console)?, lines.iter().rposition(enables_console)?);
    let (hidden_level, loud_words) = console_level(facts);
    let console = Console { facts, lines, hidden_level };

    // Before there is a console, a line costs only its formatting, which `quiet` does not save.
    let clock_start = lines.iter().position(|line| line.time() > Some(0))? + 1;
    let formatting = console.measure_us_per_byte(clock_start..first_enabled).unwrap_or(0.0);
    let printing = console.measure_us_per_byte(last_enabled + 1..lines.len());
    let us_per_byte = (printing.unwrap_or(0.0) - formatting).max(0.0);
    let byte_count = console.count_bytes(0..lines.len());
    let mut saving_us = (byte_count * us_per_byte) as u64;
    let mut reason = format!(
        "{byte_count} bytes at {} for each thousand",
        milliseconds((us_per_byte * 1e3) as u64)
    );
    let mut evidence = last_enabled;
    if let Some(backlog) = console.find_backlog(printing) {
        let later_byte_count = console.count_bytes(backlog.enabled + 1..lines.len());
        let later_us_per_byte = backlog.line_us_per_byte.unwrap_or(0.0).max(us_per_byte);
        let later_us = console.estimate_printing_time(backlog.enabled + 1, later_us_per_byte);
        if backlog.duration_us + later_us > saving_us {
            (saving_us, evidence) = (backlog.duration_us + later_us, backlog.enabled);
            let (backlog_time, later_time) =
                (milliseconds(backlog.duration_us), milliseconds(later_us));
            reason = format!(
                "its backlog takes {backlog_time}, and {later_byte_count} more bytes {later_time}"
            );
        }
    }
    facts.give(Advice {
        kind: "console",
        title: "Print less on the console".into(),
        saving_us: Some(saving_us),
        reason,
        evidence: vec![facts.quote(evidence)],
        add: vec!["quiet".into()],
        remove: loud_words,
        gives_up: "all but errors on the console; dmesg keeps everything".into(),
        ..Advice::default()
    });
    Some(())
}

fn enables_console(line: &Line) -> bool {
    line.text.contains("console [") && line.text.contains("] enabled")
}

impl Console<'_> {
    /// Returns the bytes of `line` that the console prints now, and would not under `quiet`.
    fn get_size(&self, line: &Line) -> Option<f64> {
        (QUIET_LEVEL..self.hidden_level)
            .contains(&level(line))
            .then(|| (line.text.len() + LINE_OVERHEAD) as f64)
    }

    fn count_bytes(&self, range: Range<usize>) -> f64 {
        self.lines[range].iter().filter_map(|line| self.get_size(line)).sum()
    }

    /// Returns the tenth percentile of the delay after a line, divided by its size.
    fn measure_us_per_byte(&self, range: Range<usize>) -> Option<f64> {
        let costs = range.filter_map(|index| {
            Some(
                self.facts.boot.silence_before(index) as f64
                    / self.get_size(&self.lines[index - 1])?,
            )
        });
        let mut costs: Vec<_> = costs.take(MAX_SAMPLE_COUNT).collect();
        let tenth = costs.len() / 10;
        (tenth >= 2).then(|| *costs.select_nth_unstable_by(tenth, f64::total_cmp).1)
    }

    /// Returns the time that the lines from index `start` on take to print. Each line counts only
    /// as far as the log gaps after it are long enough, since a log without levels does not say
    /// which lines the console hid.
    fn estimate_printing_time(&self, start: usize, us_per_byte: f64) -> u64 {
        let (mut pending_us, mut total_us) = (0.0, 0.0);
        for index in start + 1..self.lines.len() {
            pending_us = f64::min(pending_us, MAX_PENDING_BYTES * us_per_byte)
                + self.get_size(&self.lines[index - 1]).unwrap_or(0.0) * us_per_byte;
            let spent_us = pending_us.min(self.facts.boot.silence_before(index) as f64);
            (pending_us, total_us) = (pending_us - spent_us, total_us + spent_us);
        }
        total_us as u64
    }

    /// Returns the longest backlog of any console. `measured_us_per_byte` is the cost of the lines
    /// after the last console was enabled.
    fn find_backlog(&self, measured_us_per_byte: Option<f64>) -> Option<Backlog> {
        let mut has_boot_console = false;
        let consoles = self.lines.iter().enumerate().filter_map(|(index, line)| {
            let (name, state) = line.text.split_once("console [")?.1.split_once("] ")?;
            let is_boot_console = line.text.contains("bootconsole [");
            let replaces_boot_console = has_boot_console;
            if is_boot_console {
                has_boot_console = state.starts_with("enabled");
            }
            // tty0 is the screen.
            let is_serial =
                name.strip_prefix("tty").is_some_and(|rest| rest.starts_with(char::is_alphabetic));
            ((is_serial || is_boot_console)
                && state.starts_with("enabled")
                && !replaces_boot_console)
                .then_some((index, name))
        });
        let backlogs = consoles
            .take(MAX_CONSOLE_COUNT)
            .filter_map(|(index, name)| self.measure_backlog(index, name, measured_us_per_byte));
        backlogs.max_by_key(|backlog| backlog.duration_us)
    }

    /// Returns the backlog of the console `name`, whose `enabled` line has the index `enabled`.
    fn measure_backlog(
        &self,
        enabled: usize,
        name: &str,
        measured_us_per_byte: Option<f64>,
    ) -> Option<Backlog> {
        let options =
            self.facts.words().rev().find_map(|word| {
                word.strip_prefix("console=")?.strip_prefix(name)?.strip_prefix(',')
            });
        let baud_rate = options.and_then(|options| {
            parse_decimal(options.split(|c: char| !c.is_ascii_digit()).next()?)
        });
        // A byte takes a start bit, eight data bits and a stop bit.
        let line_us_per_byte = 10e6 / baud_rate.unwrap_or(DEFAULT_BAUD_RATE).max(1) as f64;
        let byte_count = self.count_bytes(0..enabled);
        let expected_us = byte_count * line_us_per_byte;
        let gap_ends = (enabled..self.lines.len().min(enabled + 2))
            .filter(|&index| !self.facts.claimed[index]);
        let gap_us = gap_ends.map(|index| self.facts.boot.silence_before(index)).max()? as f64;
        let is_physical = gap_us * BAUD_RATE_TOLERANCE >= expected_us && expected_us > 0.0;
        // A gap that neither the baud rate nor the later lines explain has another cause.
        let is_plausible = |cost: f64| gap_us <= byte_count * cost * MEASUREMENT_TOLERANCE;
        (is_physical || measured_us_per_byte.is_none_or(is_plausible)).then_some(())?;
        let duration_us =
            if gap_us > expected_us * BAUD_RATE_TOLERANCE { expected_us } else { gap_us } as u64;
        Some(Backlog {
            enabled,
            duration_us,
            line_us_per_byte: is_physical.then_some(line_us_per_byte),
        })
    }
}

/// The first level that the console hides, and the parameters that would override `quiet`.
fn console_level(facts: &Facts) -> (u8, Vec<String>) {
    let mut level = 7;
    let mut loud_words = Vec::new();
    for word in facts.words() {
        level = match (word, word.strip_prefix("loglevel=").and_then(|n| n.parse().ok())) {
            ("quiet", _) => QUIET_LEVEL,
            ("debug" | "ignore_loglevel", _) => 8,
            (_, Some(level)) => level,
            _ => continue,
        };
        if level > QUIET_LEVEL {
            loud_words.push(word.to_owned());
        }
    }
    (facts.parameter("ignore_loglevel").map_or(level, |_| 8), loud_words)
}

/// Where the log has no levels, takes `initcall_debug`'s lines for debug and the rest for info.
fn level(line: &Line) -> u8 {
    let debug = || line.text.contains("calling  ") || line.text.ends_with(" usecs");
    line.level.unwrap_or_else(|| if debug() { 7 } else { 6 })
}
