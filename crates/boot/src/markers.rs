//! The lines by which kernels from Linux 2.6 on mark the stages of a boot.

use crate::line::{Line, Source};

/// The first thing that a kernel prints; Arm kernels print the first of these before the second.
const BANNERS: [&str; 2] = ["Booting Linux on physical CPU", "Linux version "];
pub const EARLY_SETUP_END: &str = "Mount-cache hash table";
pub const CPUS_ONLINE: [&str; 3] = ["smp: Brought up ", "Brought up ", "x86: Booted up "];
/// Follows CPU start-up, also on a kernel without SMP.
pub const DRIVER_CORE_START: &str = "devtmpfs: initialized";
pub const INIT_MEMORY_FREED: [&str; 2] = ["Freeing unused ", "Freeing init memory"];
/// What the kernel may print between freeing its init memory and starting init.
const CLEAN_UP: [&str; 8] = [
    "Write protecting ",
    "NX-protecting ",
    "x86/mm: Check",
    "Checked W+X",
    "rodata_test",
    "This architecture does not have kernel memory protection",
    "Kernel memory protection",
    "Testing CPA",
];
/// Messages that only PID 1 prints.
const INIT_MESSAGES: [&str; 3] = ["systemd[1]: ", "init: init first stage", "init: init started"];
const FIRST_PROCESSES: [&str; 7] =
    ["systemd[1]: ", "init: ", "systemd-udevd[", "udevd[", "udev[", "udev: starting", "dracut: "];

/// A module or unit that starts this long after the one before is no part of the boot.
pub const END_OF_BOOT_SILENCE_US: u64 = 30_000_000;

pub fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

/// Returns the index in `BANNERS` of the banner that `text` is.
pub fn get_banner_rank(text: &str) -> Option<usize> {
    BANNERS.iter().position(|banner| text.starts_with(banner))
}

/// Returns the index of the first line with the first of `prefixes` that occurs at all.
pub fn find_marker(lines: &[Line], prefixes: &[&str]) -> Option<usize> {
    prefixes.iter().find_map(|prefix| lines.iter().position(|line| line.text.starts_with(prefix)))
}

pub fn find_cpu_startup_end(lines: &[Line]) -> Option<usize> {
    find_marker(lines, &CPUS_ONLINE).or_else(|| find_marker(lines, &[DRIVER_CORE_START]))
}

fn announces_init(text: &str) -> bool {
    text.starts_with("Run ") && text.contains(" as init process")
}

pub fn is_kernel_end(text: &str) -> bool {
    announces_init(text) || starts_with_any(text, &INIT_MEMORY_FREED)
}

pub fn is_initcall_result(text: &str) -> bool {
    text.starts_with("initcall ") && text.contains(" returned ") || text.ends_with(" usecs")
}

/// Whether `text` shows that a process is running.
pub fn is_process_message(text: &str) -> bool {
    starts_with_any(text, &FIRST_PROCESSES)
}

/// Returns the index of the line at which the kernel starts init. Before Linux 4.19 it did not say
/// so, and the last line of its clean-up stands in. Some vendors remove or defer even that; then the
/// first message of a process does, if the log reaches back into the boot.
pub fn find_init(lines: &[Line]) -> Option<usize> {
    let is_match =
        |line: &Line, test: fn(&str) -> bool| line.source != Source::Process && test(line.text);
    let find_clean_up_end = || {
        let is_from_init = |line: &Line| starts_with_any(line.text, &INIT_MESSAGES);
        let lines = &lines[..lines.iter().position(is_from_init).unwrap_or(lines.len())];
        let freed = lines.iter().rposition(|line| is_match(line, is_kernel_end))?;
        let nearby = &lines[freed..lines.len().min(freed + 8)];
        Some(
            freed
                + nearby
                    .iter()
                    .rposition(|line| starts_with_any(line.text, &CLEAN_UP))
                    .unwrap_or(0),
        )
    };
    let find_first_process = || {
        let start = find_marker(lines, &[DRIVER_CORE_START, EARLY_SETUP_END, BANNERS[1]])?;
        Some(start + lines[start..].iter().position(|line| is_match(line, is_process_message))?)
    };
    let announced = lines.iter().position(|line| is_match(line, announces_init));
    announced.or_else(find_clean_up_end).or_else(find_first_process)
}
