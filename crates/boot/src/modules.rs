//! Module loads, as `initcall_debug` or Android's init shows them.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;

use crate::log::Boot;
use crate::markers::END_OF_BOOT_SILENCE_US;
use crate::memory::MemoryBudget;

/// init loads at most one module for each CPU at once; the others' results were lost.
const MAX_PENDING_LOAD_COUNT: usize = 1024;

#[derive(Debug, Serialize)]
pub struct ModuleLoad<'a> {
    pub name: &'a str,
    pub start_us: Option<u64>,
    /// The log gap before its init function: reading, checking and linking the module, plus
    /// whatever user space did meanwhile. 0 without `initcall_debug`.
    pub before_us: u64,
    /// Without `initcall_debug`, the whole load.
    pub init_us: u64,
}

impl ModuleLoad<'_> {
    pub fn duration_us(&self) -> u64 {
        self.before_us + self.init_us
    }
}

/// Adds the loads between `init: Loading module PATH with args` and `init: Loaded kernel module
/// PATH`. Where `loads` has the module from its initcall, they give that load its true start.
pub fn add_logged_loads<'a>(
    loads: &mut Vec<ModuleLoad<'a>>,
    boot: &Boot<'a>,
    budget: &MemoryBudget,
) -> Result<()> {
    let initcall_load_count = loads.len();
    let mut start_times = HashMap::new();
    let mut latest_end_us = None;
    for line in &boot.kernel {
        let Some(((_, message), time)) = line.text.split_once(": Load").zip(line.time()) else {
            continue;
        };
        if let Some(rest) = message.strip_prefix("ing module /") {
            if latest_end_us.is_some_and(|end_us| time > end_us + END_OF_BOOT_SILENCE_US) {
                break;
            }
            if start_times.len() == MAX_PENDING_LOAD_COUNT {
                start_times.clear();
            }
            start_times.insert(rest.split(' ').next().unwrap_or(rest), time);
        } else if let Some(path) = message.strip_prefix("ed kernel module /")
            && let Some(start_us) = start_times.remove(path)
        {
            latest_end_us = Some(time);
            let name =
                path.rsplit('/').next().and_then(|file| file.split(".ko").next()).unwrap_or(path);
            let from_initcalls = &mut loads[..initcall_load_count];
            // They are ordered by their ends, and this module's is among the last before `time`.
            let ended_count = from_initcalls.partition_point(|load| {
                load.start_us.map(|start| start + load.duration_us()) <= Some(time)
            });
            let mut recent = from_initcalls[..ended_count].iter_mut().rev().take(64);
            match recent.find(|load| load.name.split('_').eq(name.split(['-', '_']))) {
                Some(load) => {
                    let init_start_us = load.start_us.unwrap_or(0) + load.before_us;
                    (load.start_us, load.before_us) =
                        (Some(start_us), init_start_us.saturating_sub(start_us));
                }
                None => budget.push(
                    loads,
                    ModuleLoad {
                        name,
                        start_us: Some(start_us),
                        before_us: 0,
                        init_us: time - start_us,
                    },
                )?,
            }
        }
    }
    if loads.len() > initcall_load_count {
        loads.sort_unstable_by_key(|load| (load.start_us, load.name));
    }
    Ok(())
}
