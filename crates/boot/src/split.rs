//! Finds where each boot of a capture starts, and where its boot loader does.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::line::{Line, Source};
use crate::markers::{
    EARLY_SETUP_END, get_banner_rank, is_initcall_result, is_kernel_end, starts_with_any,
};

/// journalctl prints these between boots.
const BOOT_SEPARATORS: [&str; 2] = ["-- Boot ", "-- Reboot --"];
/// A smaller step back is two CPUs printing out of order.
const MIN_RESTART_US: u64 = 200_000;

/// What a shell or a system that is shutting down prints, and a boot loader does not.
static SHELL_OUTPUT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\S*@\S+( \S+)?[$#]( |$)|^[~/]\S* ?[$#]( |$)| login:|^reboot: |^Restarting system")
        .expect("the pattern is valid")
});

/// What has been seen of the current boot.
#[derive(Default)]
struct BootState {
    start: usize,
    latest_time: Option<u64>,
    banner_rank: Option<usize>,
    passed_early_setup: bool,
    reached_init: bool,
}

fn get_kernel_time(line: &Line) -> Option<u64> {
    line.time().filter(|_| line.source == Source::Kernel)
}

/// Returns the index of each boot's first line. A boot starts at a banner or, where `quiet` hid
/// that, where the clock starts over.
pub fn find_boot_starts(lines: &[Line]) -> Vec<usize> {
    let mut starts = Vec::new();
    let mut state = BootState::default();
    for (index, line) in lines.iter().enumerate().filter(|(_, line)| line.source != Source::Process)
    {
        let time = get_kernel_time(line);
        let is_typed =
            || time.is_none() && state.latest_time.is_some() && !is_real_banner(&lines[index..]);
        let banner_rank = get_banner_rank(line.text).filter(|_| !is_typed());
        let is_restart = time.zip(state.latest_time).is_some_and(|(time, latest_time)| {
            time < latest_time / 4
                && (banner_rank.is_some()
                    || latest_time - time > MIN_RESTART_US && state.is_reboot(lines, index))
        });
        let is_repeated_banner = banner_rank.is_some() && state.banner_rank >= banner_rank;
        let is_first = starts.is_empty()
            && (banner_rank.is_some()
                || line.source == Source::Kernel
                || is_initcall_result(line.text)
                || is_kernel_end(line.text));
        if is_first
            || is_restart
            || is_repeated_banner
            || starts_with_any(line.text, &BOOT_SEPARATORS)
        {
            starts.push(index);
            state = BootState { start: index, ..BootState::default() };
        }
        state.banner_rank = banner_rank.or(state.banner_rank);
        state.latest_time = time.or(state.latest_time);
        state.passed_early_setup |= line.text.starts_with(EARLY_SETUP_END);
        state.reached_init |= is_kernel_end(line.text);
    }
    starts
}

impl BootState {
    /// Tells a reboot from a faulty timestamp, where the clock steps back at `lines[index]`.
    fn is_reboot(&self, lines: &[Line], index: usize) -> bool {
        let (earlier, later) = (&lines[self.start..index], &lines[index..]);
        let is_banner = |line: &Line| get_banner_rank(line.text).is_some();
        // Up to Linux 4.4, a few lines precede the banner.
        if later[0].time() == Some(0) && later.iter().take(5).any(is_banner) {
            return true;
        }
        let recovers_within = |line_count| {
            let times = later.iter().take(500).filter_map(get_kernel_time);
            times.take(line_count).any(|time| Some(time) >= self.latest_time)
        };
        let earlier_times = earlier.iter().rev().take(500).filter_map(get_kernel_time);
        let follows_outlier =
            earlier_times.take(4).any(|time| time > 0 && Some(time) <= later[0].time());
        let mut nearby = earlier.iter().rev().take(2).chain(later.iter().take(1));
        let is_cpu_startup = nearby.any(|line| {
            ["CPU", "cpu", "processor", "SMP"].iter().any(|word| line.text.contains(word))
        });
        if follows_outlier || recovers_within(2) || is_cpu_startup && recovers_within(64) {
            return false;
        }
        // A kernel that printed its banner prints it again after a reboot, unless noise damaged it.
        let mut rest = later.iter().take(500).take_while(|line| !is_banner(line));
        self.banner_rank.is_none()
            || self.reached_init
            || self.passed_early_setup && rest.any(|line| line.text.starts_with(EARLY_SETUP_END))
    }
}

/// Tells the banner of a kernel that prints no times from what `cat /proc/version` prints.
fn is_real_banner(from_banner: &[Line]) -> bool {
    let rank = get_banner_rank(from_banner[0].text);
    let is_same_boot =
        |line: &&Line| get_kernel_time(line).is_none() && get_banner_rank(line.text) != rank;
    let mut rest = from_banner[1..].iter().take_while(is_same_boot);
    rest.any(|line| line.text.starts_with("Kernel command line:"))
}

/// Returns the end of `before_kernel` that firmware and boot loader printed: without the previous
/// boot, a shell's prompt, and the noise of a line that is being connected or powered up.
pub fn find_loader_lines<'l, 'a>(before_kernel: &'l [Line<'a>]) -> &'l [Line<'a>] {
    let is_foreign =
        |line: &Line| line.source != Source::Console || SHELL_OUTPUT.is_match(line.text);
    let mut lines =
        &before_kernel[before_kernel.iter().rposition(is_foreign).map_or(0, |index| index + 1)..];
    let has_host_times = lines.iter().any(|line| line.time().is_some());
    while let [first, rest @ ..] = lines
        && has_host_times
        && (first.time().is_none() || is_noise(first, rest.first()))
    {
        lines = rest;
    }
    lines
}

fn is_noise(line: &Line, next: Option<&Line>) -> bool {
    const IDLE_US: u64 = 1_000_000;
    let start: Vec<char> = line.text.chars().take(80).collect();
    let letters: Vec<char> = start.iter().copied().filter(char::is_ascii_alphanumeric).collect();
    let is_repetitive = letters.iter().collect::<HashSet<_>>().len() < 3;
    let is_prompt = starts_with_any(line.text, &["# ", "$ ", "=> "]);
    // A boot ROM asks for an XMODEM upload with `CCCC`, and the next stage may continue that line.
    let is_doubtful =
        !line.text.contains(' ') || line.text.starts_with("CCC") || letters.len() * 2 < start.len();
    let precedes_idle = next.and_then(Line::time) > line.time().map(|time| time + IDLE_US);
    is_repetitive || is_prompt || is_doubtful && precedes_idle
}
