//! Puts a boot's lines on one clock: the kernel's, from 0, never running backwards.

use crate::line::{Clock, Line, Source, parse_decimal};
use crate::markers::{
    EARLY_SETUP_END, find_cpu_startup_end, find_init, find_marker, get_banner_rank,
};
use crate::milliseconds;

/// A clock whose first reading is later than this did not start with the kernel.
const MAX_FIRST_READING_US: u64 = 10_000_000;
/// x86 gives up on a CPU after 10 s, so a longer step during CPU start-up is the clock's own.
const MAX_CPU_STARTUP_STEP_US: u64 = 60_000_000;
/// Smaller steps back come from CPUs that print at once.
const MAX_REORDERING_US: u64 = 10_000;
const MAX_OUTLIER_COUNT: usize = 64;

fn get_time(line: &Line) -> u64 {
    line.time().unwrap_or(0)
}

fn shift_back(lines: &mut [Line], offset: u64) {
    for line in lines {
        line.set_time(line.time().map(|time| time.saturating_sub(offset)));
    }
}

/// Repairs the timestamps of `kernel`, which all have one, and adds to `notes` what they miss.
/// `user` is moved with it if the origin changes.
pub fn repair_kernel_times(kernel: &mut [Line], user: &mut [Line], notes: &mut Vec<String>) {
    repair_cpu_startup(kernel, notes);
    repair_order(kernel, notes);
    let has_banner = kernel.iter().take(10).any(|line| get_banner_rank(line.text).is_some());
    let Some(first_reading) =
        kernel.iter().position(|line| get_time(line) > 0).filter(|_| has_banner)
    else {
        return;
    };
    let (number, time) = (kernel[first_reading].number, get_time(&kernel[first_reading]));
    let setup_end = find_marker(kernel, &[EARLY_SETUP_END]);
    // A slow console can print its backlog for that long.
    let is_console = kernel[first_reading.saturating_sub(1)..=first_reading]
        .iter()
        .any(|line| line.text.contains("console ["));
    let is_early =
        first_reading == 0 || Some(first_reading) <= find_cpu_startup_end(kernel).or(setup_end);
    if time >= MAX_FIRST_READING_US && is_early && !is_console {
        shift_back(kernel, time);
        user.iter_mut()
            .filter(|line| line.clock == Clock::Kernel)
            .for_each(|line| shift_back(std::slice::from_mut(line), time));
        notes.push(format!(
            "The kernel's clock starts at {} (line {number}); times are counted from there.",
            milliseconds(time)
        ));
    } else if setup_end.is_some_and(|setup_end| setup_end < first_reading) {
        notes.push(format!(
            "The kernel's clock reads 0 until line {number}, so earlier time is missing."
        ));
    }
}

/// A CPU that is coming up may stamp its first lines from a clock that is not yet synchronized.
fn repair_cpu_startup(lines: &mut [Line], notes: &mut Vec<String>) -> Option<()> {
    let end = find_cpu_startup_end(lines)?;
    let start = find_marker(&lines[..end], &[EARLY_SETUP_END]).unwrap_or(0);
    let (mut latest, end_time) = (get_time(&lines[start]), get_time(&lines[end]));
    (latest <= end_time).then_some(())?;
    let mut total_jump = 0;
    for line in &mut lines[start..=end] {
        let time = Some(get_time(line)).filter(|time| (latest..=end_time).contains(time));
        let step = time.map_or(0, |time| time - latest);
        if step > MAX_CPU_STARTUP_STEP_US && latest > 0 && start > 0 {
            if total_jump == 0 {
                let (size, number) = (milliseconds(step), line.number);
                notes.push(format!(
                    "The kernel's clock jumps by {size} at line {number}; that is left out."
                ));
            }
            total_jump += step;
        }
        latest += step;
        line.set_time(Some(latest - total_jump));
    }
    shift_back(&mut lines[end + 1..], total_jump);
    Some(())
}

/// Where the clock steps back, the shorter of the two runs around the step is at fault: noise
/// damaged a digit, or a CPU's clock is off. If the clock never catches up, it has restarted.
fn repair_order(lines: &mut [Line], notes: &mut Vec<String>) {
    let init = find_init(lines).unwrap_or(0);
    let mut offset = 0;
    for index in 1..lines.len() {
        let (latest, mut time) = (get_time(&lines[index - 1]), get_time(&lines[index]) + offset);
        if time + MAX_REORDERING_US < latest {
            let earlier = lines[..index].iter().rev().take(MAX_OUTLIER_COUNT);
            let high_count = earlier.take_while(|line| get_time(line) > time).count();
            let later = lines[index..].iter().take(MAX_OUTLIER_COUNT);
            let low_count = later.take_while(|line| get_time(line) + offset < latest).count();
            let predecessor =
                index.checked_sub(high_count + 1).map(|index| get_time(&lines[index]));
            let catches_up = low_count < MAX_OUTLIER_COUNT && index + low_count < lines.len();
            if high_count < low_count && predecessor > Some(0) {
                lines[index - high_count..index]
                    .iter_mut()
                    .for_each(|line| line.set_time(predecessor));
            } else if !catches_up && low_count > 1 && index <= init {
                if offset == 0 {
                    let number = lines[index].number;
                    notes.push(format!("The kernel's clock steps back at line {number}; times continue from before."));
                }
                (offset, time) = (offset + latest - time, latest);
            }
        }
        let previous = get_time(&lines[index - 1]);
        lines[index].set_time(Some(time.max(previous)));
    }
}

/// Returns the time on another clock at which the kernel's reads 0. `arrival_times` holds the
/// number and arrival time of lines of `kernel`. Every line arrives late, above all those printed
/// before the console or journald was up, so the least late one gives the best estimate.
pub fn estimate_origin(kernel: &[Line], arrival_times: &[(u32, u64)]) -> Option<i64> {
    // The clocks part in a suspend.
    let lines = kernel.iter().take_while(|line| !line.text.starts_with("PM: suspend entry"));
    let offsets = lines.filter_map(|line| {
        let index = arrival_times.binary_search_by_key(&line.number, |(number, _)| *number).ok()?;
        Some(arrival_times[index].1 as i64 - line.time()? as i64)
    });
    offsets.min()
}

/// Moves the `lines` on `clock` to the kernel's clock, which reads 0 at `origin`.
pub fn convert_times(lines: &mut [Line], clock: Clock, origin: Option<i64>) {
    for line in lines.iter_mut().filter(|line| line.clock == clock) {
        let time =
            line.time().zip(origin).and_then(|(time, origin)| time.checked_add_signed(-origin));
        line.set_time(time);
        line.clock = Clock::Kernel;
    }
}

/// Resolves the times of `journalctl -o short-monotonic`, and returns whether it lacks the kernel's.
///
/// Up to systemd 255, lines from the kernel's buffer have the kernel's time, and all others
/// `CLOCK_MONOTONIC`. Later versions print when journald read the buffer, which says nothing about
/// the boot. systemd itself logs to that buffer until it has started journald.
pub fn resolve_journal_times(lines: &mut [Line]) -> bool {
    if !lines.iter().any(|line| line.clock == Clock::Journal) {
        return false;
    }
    let has_read_times = has_read_times(lines);
    let is_journald_start = |line: &Line| {
        line.text.starts_with("systemd[1]: Started ") && line.text.contains("Journal Service")
            || line.text.starts_with("systemd[1]: Started systemd-journald.service")
    };
    let mut remaining_start_count = lines.iter().filter(|line| is_journald_start(line)).count();
    let mut systemd_uses_buffer = remaining_start_count > 0;
    let mut all_use_buffer = systemd_uses_buffer;
    let (mut latest_kernel_time, mut clock_lag) = (0, 0);
    for line in lines.iter_mut().filter(|line| line.clock == Clock::Journal) {
        systemd_uses_buffer |= remaining_start_count > 0 && parse_systemd_version(line).is_some();
        if line.text.starts_with("systemd-journald[") && line.text.ends_with("Journal started") {
            if all_use_buffer && !has_read_times {
                clock_lag = u64::saturating_sub(latest_kernel_time, get_time(line));
            }
            all_use_buffer = false;
        }
        let is_from_buffer = line.source == Source::Kernel
            || all_use_buffer
            || systemd_uses_buffer && line.text.starts_with("systemd[1]: ");
        if is_journald_start(line) {
            (systemd_uses_buffer, all_use_buffer) = (false, false);
            remaining_start_count -= 1;
        }
        if is_from_buffer {
            latest_kernel_time = get_time(line);
            line.set_time(line.time().filter(|_| !has_read_times));
        } else {
            line.set_time(Some(get_time(line) + clock_lag));
        }
        line.clock = Clock::Kernel;
    }
    has_read_times
}

fn has_read_times(lines: &[Line]) -> bool {
    const FIRST_VERSION_WITH_READ_TIMES: u64 = 256;
    let version = lines.iter().find_map(parse_systemd_version);
    let kernel = || lines.iter().filter(|line| line.source == Source::Kernel);
    match (kernel().find(|line| get_banner_rank(line.text).is_some()), version) {
        // The journal may have been printed by a later journalctl than the systemd that wrote it.
        (Some(banner), _) => get_time(banner) > 0,
        (None, Some(version)) => version >= FIRST_VERSION_WITH_READ_TIMES,
        (None, None) => {
            // journald reads the lines much faster than the initcalls in them ran.
            let durations =
                kernel().filter(|line| line.text.starts_with("initcall ")).filter_map(|line| {
                    parse_decimal(line.text.strip_suffix(" usecs")?.rsplit(' ').next()?)
                });
            let [first, last] =
                [kernel().next(), kernel().next_back()].map(|line| line.map_or(0, get_time));
            durations.fold(0, u64::saturating_add) > 2 * last.saturating_sub(first) + 10_000
        }
    }
}

/// Parses `systemd[1]: systemd 257.9-1 running in system mode`.
fn parse_systemd_version(line: &Line) -> Option<u64> {
    let rest = line.text.strip_prefix("systemd[1]: systemd ")?;
    rest.contains(" running in system mode").then_some(())?;
    parse_decimal(rest.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).next()?)
}
