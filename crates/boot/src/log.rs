//! Selects one boot of a capture, and sorts its lines by who printed them.

use anyhow::{Context, Result, ensure};

use crate::clock::{convert_times, estimate_origin, repair_kernel_times, resolve_journal_times};
use crate::line::{Clock, Line, Source};
use crate::markers::{find_init, get_banner_rank, is_initcall_result};
use crate::memory::MemoryBudget;
use crate::prefix::{LineParser, ParsedLine};
use crate::split::{find_boot_starts, find_loader_lines};

/// A log whose first line is later than this, and that has no sign of a boot, began after it.
const LATEST_START_US: u64 = 10_000_000;
const MAX_LINE_COUNT: usize = 20_000_000;
/// No shorter line, other than a login prompt, means anything without a time.
const MIN_UNTIMED_LINE_BYTES: usize = 12;

/// The lines of one boot.
#[derive(Default)]
pub struct Boot<'a> {
    /// What firmware and boot loader printed, with the host's times.
    pub loader: Vec<Line<'a>>,
    /// The kernel's log buffer. Either all its lines have a time, or none has.
    pub kernel: Vec<Line<'a>>,
    /// What processes wrote to the journal or the console, with times on the kernel's clock.
    pub user: Vec<Line<'a>>,
    /// The kernel's time 0 on the capturing host's clock.
    host_origin: Option<i64>,
    /// Whether the kernel's lines had only the times at which journald read them.
    pub has_read_times: bool,
    /// What was wrong with the kernel's clock.
    pub clock_notes: Vec<String>,
    /// Which boot of the capture this is, from 1, and of how many.
    pub number: usize,
    pub count: usize,
}

/// All lines of a capture.
#[derive(Default)]
struct Capture<'a> {
    lines: Vec<Line<'a>>,
    /// The line number and arrival time of kernel lines, on the host's clock and on journald's.
    host_times: Vec<(u32, u64)>,
    journald_times: Vec<(u32, u64)>,
}

impl<'a> Boot<'a> {
    /// Returns boot `requested` of `text`: by default the last that reached init, or else the last.
    /// `kernel` is empty if no kernel printed anything.
    pub fn select(text: &'a str, requested: Option<usize>, budget: &MemoryBudget) -> Result<Self> {
        let Capture { mut lines, host_times, journald_times } = Capture::parse(text, budget)?;
        let starts = find_boot_starts(&lines);
        let count = starts.len();
        if count == 0 {
            lines.retain(|line| {
                line.source == Source::Process || line.text.contains("systemd[1]: ")
            });
            resolve_journal_times(&mut lines);
            convert_times(&mut lines, Clock::Monotonic, Some(0));
            return Ok(Self { user: lines, number: 1, count: 1, ..Self::default() });
        }
        let get_end = |index: usize| starts.get(index + 1).copied().unwrap_or(lines.len());
        let is_complete =
            |index: &usize| find_init(&lines[starts[*index]..get_end(*index)]).is_some();
        let number =
            requested.unwrap_or_else(|| (0..count).rfind(is_complete).map_or(count, |i| i + 1));
        ensure!(number <= count, "there is no boot {number}: it holds {count}");
        let index = number.checked_sub(1).context("boots are counted from 1")?;

        let mut boot = Self { number, count, ..Self::default() };
        lines.truncate(get_end(index));
        let previous_start = index.checked_sub(1).map_or(0, |previous| starts[previous]);
        for line in find_loader_lines(&lines[previous_start..starts[index]]) {
            budget.push(&mut boot.loader, *line)?;
        }
        lines.drain(..starts[index]);
        boot.has_read_times = resolve_journal_times(&mut lines);
        boot.partition_lines(lines, budget)?;
        if boot.is_timed() {
            repair_kernel_times(&mut boot.kernel, &mut boot.user, &mut boot.clock_notes);
        }
        boot.host_origin = estimate_origin(&boot.kernel, &host_times);
        // The kernel's clock can lose time while it counts ticks, so user space is aligned anew.
        let after_init = &boot.kernel[find_init(&boot.kernel).unwrap_or(0)..];
        let later_host_origin = estimate_origin(after_init, &host_times).or(boot.host_origin);
        convert_times(&mut boot.user, Clock::Host, later_host_origin);
        // `CLOCK_MONOTONIC` does not start before the kernel's clock; a later origin is only latency.
        let monotonic_origin = estimate_origin(&boot.kernel, &journald_times).unwrap_or(0).min(0);
        convert_times(&mut boot.user, Clock::Monotonic, Some(monotonic_origin));
        Ok(boot)
    }

    /// Where the kernel's lines have times, the others are noise or user space's output.
    fn partition_lines(&mut self, mut lines: Vec<Line<'a>>, budget: &MemoryBudget) -> Result<()> {
        let is_timed_kernel_line =
            |line: &Line| line.source == Source::Kernel && line.time().is_some();
        let is_timed = lines.iter().any(is_timed_kernel_line);
        let is_user_line = |line: &mut Line| match is_timed {
            true => !is_timed_kernel_line(line),
            false => line.source == Source::Process,
        };
        for line in lines.extract_if(.., is_user_line) {
            budget.push(&mut self.user, line)?;
        }
        if !is_timed {
            lines.iter_mut().for_each(|line| line.set_time(None));
        }
        lines.shrink_to_fit();
        self.kernel = lines;
        Ok(())
    }

    /// Whether the kernel's buffer has lost the whole boot to later messages.
    pub fn is_overwritten(&self) -> bool {
        let is_of_boot =
            |line: &Line| get_banner_rank(line.text).is_some() || is_initcall_result(line.text);
        let starts_late = |line: &Line| match line.time() {
            Some(time) => time > LATEST_START_US,
            None => line.source == Source::Kernel,
        };
        self.kernel.first().is_some_and(starts_late)
            && !self.kernel.iter().any(is_of_boot)
            && find_init(&self.kernel).is_none()
    }

    pub fn is_timed(&self) -> bool {
        self.kernel.first().is_some_and(|line| line.time().is_some())
    }

    /// Returns the lines of `kernel` and `user`, in the order of the log.
    pub fn iterate_lines(&self) -> impl Iterator<Item = Line<'a>> + Clone {
        let (mut kernel, mut user) = (self.kernel.iter().peekable(), self.user.iter().peekable());
        std::iter::from_fn(move || {
            let next_number = kernel.peek().map_or(u32::MAX, |line| line.number);
            user.next_if(|line| line.number <= next_number).or_else(|| kernel.next()).copied()
        })
    }

    /// Returns the time from `loader_line` to the kernel's time 0.
    pub fn get_time_until_kernel(&self, loader_line: &Line) -> Option<u64> {
        u64::try_from(self.host_origin?).ok()?.checked_sub(loader_line.time()?)
    }

    /// The index of the first kernel line that starts with `prefix`, and the rest of that line.
    pub fn find(&self, prefix: &str) -> Option<(usize, &'a str)> {
        let mut lines = self.kernel.iter().enumerate();
        lines.find_map(|(index, line)| Some((index, line.text.strip_prefix(prefix)?)))
    }

    /// The time from line `index - 1` to line `index`.
    pub fn silence_before(&self, index: usize) -> u64 {
        self.between(index.saturating_sub(1), index)
    }

    pub fn between(&self, first: usize, last: usize) -> u64 {
        let time = |index: usize| self.kernel.get(index).and_then(|line| line.time());
        time(last).zip(time(first)).map_or(0, |(last, first)| last.saturating_sub(first))
    }
}

impl<'a> Capture<'a> {
    fn parse(text: &'a str, budget: &MemoryBudget) -> Result<Self> {
        let separator = if text.trim_end().contains('\n') { '\n' } else { '\r' };
        let (mut capture, mut parser) = (Self::default(), LineParser::new(text));
        let (mut line_count, mut unused_arrival_time) = (0, None);
        for (raw, number) in text.split(separator).zip(1..) {
            // A lone carriage return starts a line on the screen, but not in an editor's count.
            for part in raw.split('\r').filter(|part| !part.is_empty()) {
                line_count += 1;
                ensure!(
                    line_count <= MAX_LINE_COUNT,
                    "over 20 million lines; cut out the boot that you need"
                );
                let mut parsed = parser.parse(number, part);
                parsed.arrival_time = parsed.arrival_time.or(unused_arrival_time);
                unused_arrival_time = parsed.arrival_time.filter(|_| parsed.line.text.is_empty());
                capture.add_line(parsed, budget)?;
            }
        }
        Ok(capture)
    }

    fn add_line(&mut self, parsed: ParsedLine<'a>, budget: &MemoryBudget) -> Result<()> {
        let ParsedLine { fragment, mut line, mut arrival_time } = parsed;
        let is_prompt = |text: &str| text.trim_end().ends_with("login:");
        let precedes_banner = get_banner_rank(line.text).is_some();
        if !fragment.is_empty()
            && (arrival_time.is_some() || precedes_banner || is_prompt(fragment))
        {
            // The host stamps a line's first byte, which is the fragment's.
            let line = Line::new(line.number, fragment.trim_end());
            self.add_line(
                ParsedLine { fragment: "", line, arrival_time: arrival_time.take() },
                budget,
            )?;
        }
        match (arrival_time, line.source) {
            (Some((Clock::Host, time)), Source::Kernel) => {
                budget.push(&mut self.host_times, (line.number, time))?;
            }
            (Some((_, time)), Source::Kernel) => {
                budget.push(&mut self.journald_times, (line.number, time))?;
            }
            (Some((clock, time)), _) if line.time().is_none() => {
                line.clock = clock;
                line.set_time(Some(time));
            }
            _ => {}
        }
        let min_length = if line.time().is_some() { 1 } else { MIN_UNTIMED_LINE_BYTES };
        if line.text.len() >= min_length || is_prompt(line.text) {
            budget.push(&mut self.lines, line)?;
        }
        Ok(())
    }
}
