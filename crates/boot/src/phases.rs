//! Divides a boot into contiguous phases, from the kernel's time 0.

use serde::Serialize;

use crate::log::Boot;
use crate::markers::{EARLY_SETUP_END, INIT_MEMORY_FREED, find_cpu_startup_end, find_marker};
use crate::user_space::UserSpace;

#[derive(Debug, Serialize)]
pub struct Phase {
    pub name: String,
    pub start_us: u64,
    pub duration_us: u64,
}

fn get_end_time(phases: &[Phase]) -> u64 {
    phases.last().map_or(0, |phase| phase.start_us + phase.duration_us)
}

/// Appends a phase from the end of `phases` to `end_us`, unless it would be empty.
fn extend_to(phases: &mut Vec<Phase>, name: &str, end_us: u64) {
    let start_us = get_end_time(phases);
    if start_us < end_us {
        phases.push(Phase { name: name.to_owned(), start_us, duration_us: end_us - start_us });
    }
}

/// Returns the phases up to `init_line`, or up to the last line if init was not reached. Where the
/// line between two phases is missing, they are reported as one under both names.
pub fn divide_kernel_phases(
    boot: &Boot,
    last_initcall_line: Option<usize>,
    init_line: Option<usize>,
) -> Vec<Phase> {
    let lines = &boot.kernel;
    let mut phases = Vec::new();
    let Some(first_time) = lines.first().and_then(|line| line.time()) else { return phases };
    extend_to(&mut phases, "before the first line", first_time);
    let last_line = init_line.unwrap_or(lines.len() - 1);
    let ends = [
        ("early setup", find_marker(lines, &[EARLY_SETUP_END])),
        ("CPU start-up", find_cpu_startup_end(lines)),
        (
            "initcalls",
            last_initcall_line.or_else(|| find_marker(lines, &["clk: Disabling unused"])),
        ),
        ("waits, root mount", find_marker(lines, &INIT_MEMORY_FREED)),
        ("clean-up", init_line),
    ];
    let mut names = Vec::new();
    let mut start_line = 0;
    for (name, end_line) in ends {
        names.push(name);
        if let Some(end_line) =
            end_line.filter(|end_line| (start_line..=last_line).contains(end_line))
        {
            let name = match std::mem::take(&mut names).as_slice() {
                [first, _, .., last] => format!("{first} to {last}"),
                few => few.join(" + "),
            };
            let (start_us, duration_us) =
                (get_end_time(&phases), boot.between(start_line, end_line));
            phases.push(Phase { name, start_us, duration_us });
            start_line = end_line;
        }
    }
    extend_to(&mut phases, "unfinished", lines[last_line].time().unwrap_or(0));
    phases
}

/// Extends `phases` to the end of the boot, or truncates them if that was requested earlier.
/// `last_module_us` is when the last module had loaded.
pub fn add_user_space_phases(
    phases: &mut Vec<Phase>,
    boot: &Boot,
    user_space: &mut UserSpace,
    last_module_us: Option<u64>,
) {
    let Some(end) = &mut user_space.end else {
        return extend_to(phases, "init to last module", last_module_us.unwrap_or(0));
    };
    if !end.is_complete && last_module_us > Some(end.time_us) {
        (end.name, end.time_us) = ("the last module".to_owned(), last_module_us.unwrap_or(0));
    }
    let has_initramfs = user_space.has_first_stage
        || boot.find("Run /init as").is_some()
        || boot.find("Freeing initrd memory").is_some() && boot.find("VFS: Mounted root").is_none();
    if !boot.is_timed() {
        match user_space.summary {
            // systemd counts an initramfs without systemd to the kernel.
            Some(summary) if has_initramfs && summary.initrd_us == 0 => {
                extend_to(phases, "kernel + initramfs", summary.kernel_us);
            }
            Some(summary) => extend_to(phases, "kernel", summary.kernel_us),
            None => extend_to(phases, "kernel + user space", end.time_us),
        }
    }
    match user_space.root_start_us {
        Some(root_start_us) if has_initramfs => extend_to(phases, "initramfs", root_start_us),
        None if user_space.has_first_stage => extend_to(phases, "initramfs", end.time_us),
        _ => {}
    }
    extend_to(phases, "user space", end.time_us);
    phases.retain(|phase| phase.start_us <= end.time_us);
    while let [.., _, last] = phases.as_slice()
        && last.start_us == end.time_us
        && last.duration_us > 0
    {
        phases.pop();
    }
    for phase in phases {
        phase.duration_us = phase.duration_us.min(end.time_us - phase.start_us);
    }
}
