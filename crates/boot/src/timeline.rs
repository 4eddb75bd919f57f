//! What ran when in one boot.
//!
//! `initcall_debug` prints `calling  f+0x0/0x40 [module] @ pid` before an initcall,
//! `initcall f+0x0/0x40 [module] returned 0 after 12 usecs` after it, and
//! `probe of DEVICE returned 0 after 12 usecs` after a probe. Before Linux 2.6.29 it prints no pid
//! and counts `msecs`; before 2.6.26 it prints `initcall 0xADDRESS ran for 3 msecs: f+0x0/0x40()`.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;

use crate::line::{Line, Quote, parse_decimal};
use crate::log::Boot;
use crate::markers::{CPUS_ONLINE, END_OF_BOOT_SILENCE_US, find_init};
use crate::memory::{MemoryBudget, select_largest};
use crate::milliseconds;
pub use crate::modules::ModuleLoad;
use crate::modules::add_logged_loads;
pub use crate::phases::Phase;
use crate::phases::{add_user_space_phases, divide_kernel_phases};
use crate::user_space::UserSpace;

const SHORTEST_GAP: u64 = 1000;
const MAX_GAP_COUNT: usize = 1000;
/// Modules initialize concurrently, but no more than this; the others' results were lost.
const MAX_RUNNING_INITCALL_COUNT: usize = 4096;
/// No call takes an hour; a larger figure is a damaged one.
const LONGEST_CALL: u64 = 3_600_000_000;

#[derive(Debug, Serialize)]
pub struct Initcall<'a> {
    pub name: &'a str,
    pub module: Option<&'a str>,
    pub start_us: Option<u64>,
    pub end_us: Option<u64>,
    /// As the kernel measured it: without printing the first line, and early on in whole ticks.
    pub duration_us: u64,
    pub result: i32,
    /// The indices of its `calling` and `initcall` lines.
    #[serde(skip)]
    pub(crate) first: usize,
    #[serde(skip)]
    pub(crate) last: usize,
}

#[derive(Debug, Serialize)]
pub struct Probe<'a> {
    pub device: &'a str,
    /// Known if the driver printed a line about the device.
    pub driver: Option<&'a str>,
    pub start_us: Option<u64>,
    pub duration_us: u64,
    pub result: i32,
    #[serde(skip)]
    pub(crate) last: usize,
    /// The `calling` line of the initcall that ran it.
    #[serde(skip)]
    pub(crate) caller: Option<usize>,
}

/// A stretch before init with no line, outside any initcall.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub start_us: u64,
    pub duration_us: u64,
    pub after: Quote,
    pub until: Quote,
}

/// Every list is in the order of the log.
#[derive(Debug, Default, Serialize)]
pub struct Timeline<'a> {
    pub kernel: Option<String>,
    pub command_line: Option<String>,
    pub cpus: Option<u64>,
    /// From the boot loader's first line to the kernel's time 0 if the capture has the host's
    /// timestamps, or else what the firmware reported to systemd.
    pub before_kernel_us: Option<u64>,
    /// The part of that before the boot loader, where systemd tells them apart.
    pub firmware_us: Option<u64>,
    pub init_us: Option<u64>,
    /// The sum of `before_kernel_us` and the phases.
    pub total_us: Option<u64>,
    /// Contiguous, from the kernel's time 0.
    pub phases: Vec<Phase>,
    pub initcalls: Vec<Initcall<'a>>,
    pub probes: Vec<Probe<'a>>,
    pub modules: Vec<ModuleLoad<'a>>,
    /// The 1,000 longest.
    pub gaps: Vec<Gap>,
    #[serde(flatten)]
    pub user_space: UserSpace<'a>,
    /// An initcall that the log ends in.
    pub unfinished_initcall: Option<Quote>,
    #[serde(skip)]
    pub(crate) init_line: Option<usize>,
}

impl Initcall<'_> {
    /// As the kernel writes it: `name [module]`.
    pub fn label(&self) -> String {
        self.module.map_or(self.name.to_owned(), |module| format!("{} [{module}]", self.name))
    }
}

impl Probe<'_> {
    pub fn label(&self) -> String {
        self.driver.map_or(self.device.to_owned(), |name| format!("{name} {}", self.device))
    }

    /// Older kernels print 1 for success.
    pub(crate) fn bound(&self) -> bool {
        matches!(self.result, 0 | 1)
    }
}

impl<'a> Timeline<'a> {
    pub(crate) fn new(
        boot: &Boot<'a>,
        user_space: UserSpace<'a>,
        budget: &MemoryBudget,
    ) -> Result<Self> {
        let find_rest =
            |prefixes: &[&str]| prefixes.iter().find_map(|prefix| Some(boot.find(prefix)?.1));
        let init_line = find_init(&boot.kernel);
        let summary = user_space.summary.unwrap_or_default();
        let captured_us = boot.loader.first().and_then(|line| boot.get_time_until_kernel(line));
        let reported_us =
            [summary.firmware_us, summary.loader_us].into_iter().flatten().reduce(|a, b| a + b);
        let mut timeline = Self {
            kernel: find_rest(&["Linux version "])
                .and_then(|text| text.split(' ').next())
                .map(str::to_owned),
            command_line: find_rest(&["Kernel command line: ", "Command line: "])
                .map(str::to_owned),
            cpus: find_rest(&CPUS_ONLINE).and_then(|text| parse_decimal(text.rsplit(' ').nth(1)?)),
            before_kernel_us: reported_us.or(captured_us),
            firmware_us: summary.firmware_us,
            init_us: init_line.and_then(|index| boot.kernel[index].time()),
            init_line,
            user_space,
            ..Self::default()
        };
        timeline.read_calls(boot, budget)?;
        timeline.find_gaps(boot);
        timeline.find_modules(boot, budget)?;
        let last_initcall_line = timeline.built_in().next_back().map(|call| call.last);
        timeline.phases = divide_kernel_phases(boot, last_initcall_line, init_line);
        let module_ends =
            timeline.modules.iter().filter_map(|load| Some(load.start_us? + load.duration_us()));
        let last_module_us = module_ends.max().filter(|_| timeline.init_us.is_some());
        add_user_space_phases(&mut timeline.phases, boot, &mut timeline.user_space, last_module_us);
        timeline.total_us =
            timeline.end_us().map(|end| end + timeline.before_kernel_us.unwrap_or(0));
        Ok(timeline)
    }

    /// Returns the headline figures, each as a phrase.
    pub fn describe_times(&self) -> Vec<String> {
        let end = self.user_space.end.as_ref().map(|end| (end.time_us, format!("to {}", end.name)));
        let loader = self.before_kernel_us.map(|time| (time, "before the kernel".to_owned()));
        let init = self.init_us.map(|time| (time, "to init".to_owned()));
        let figures = [init, end, loader].into_iter().flatten();
        figures.map(|(time, phrase)| format!("{} {phrase}", milliseconds(time))).collect()
    }

    /// Returns the names and durations of the phases before the kernel's time 0.
    pub fn get_loader_phases(&self) -> Vec<(&'static str, u64)> {
        match (self.before_kernel_us, self.firmware_us) {
            (Some(total), Some(firmware)) => {
                vec![("firmware", firmware), ("boot loader", total - firmware)]
            }
            (total, _) => total.map(|total| ("before the kernel", total)).into_iter().collect(),
        }
    }

    /// The initcalls that are not a module's.
    pub fn built_in(&self) -> impl DoubleEndedIterator<Item = &Initcall<'a>> {
        self.initcalls.iter().filter(|call| call.module.is_none())
    }

    /// When the last phase ends.
    pub fn end_us(&self) -> Option<u64> {
        self.phases.last().map(|phase| phase.start_us + phase.duration_us)
    }

    fn read_calls(&mut self, boot: &Boot<'a>, budget: &MemoryBudget) -> Result<()> {
        let mut running = HashMap::new();
        let mut newest = None;
        let mut previous = boot.kernel.first().and_then(Line::time);
        for (index, line) in boot.kernel.iter().enumerate() {
            let quiet_for_long = line.time() > previous.map(|time| time + END_OF_BOOT_SILENCE_US);
            if self.init_line.is_none_or(|init| index <= init) {
                previous = line.time();
            } else if quiet_for_long && running.is_empty() {
                return Ok(());
            }
            if let Some(function) = line.text.strip_prefix("calling ").and_then(parse_calling) {
                if running.len() == MAX_RUNNING_INITCALL_COUNT {
                    running.clear();
                }
                running.insert(function, index);
                newest = Some(index);
            } else if let Some((subject, result, reported)) =
                parse_return(line.text, "initcall ").or_else(|| parse_run_time(line.text))
            {
                let Some((name, module)) = parse_function(subject) else { continue };
                let first = running.remove(&(name, module));
                // The kernel keeps one start time for all initcalls, so it reports too little
                // for a module if another one started meanwhile.
                let overtaken = first.filter(|_| first != newest && boot.is_timed());
                let duration_us = overtaken.map_or(reported, |first| boot.between(first, index));
                let start_us = first.map_or(started(line, reported), |i| boot.kernel[i].time());
                budget.push(
                    &mut self.initcalls,
                    Initcall {
                        name,
                        module,
                        start_us,
                        end_us: line.time(),
                        duration_us: duration_us.min(LONGEST_CALL),
                        result,
                        first: first.unwrap_or(index),
                        last: index,
                    },
                )?;
                newest = newest.filter(|_| first != newest);
                previous = line.time();
            } else if let Some((device, result, duration_us)) = parse_return(line.text, "probe of ")
            {
                let start_us = started(line, duration_us);
                budget.push(
                    &mut self.probes,
                    Probe {
                        device,
                        driver: driver_of(device, &boot.kernel[..index]),
                        start_us,
                        duration_us,
                        result,
                        last: index,
                        // Early durations come in whole ticks, so allow for one.
                        caller: newest.filter(|&first| {
                            boot.kernel[first].time() <= start_us.map(|start| start + 10_000)
                        }),
                    },
                )?;
            }
        }
        self.unfinished_initcall = newest.map(|index| boot.kernel[index].quote());
        Ok(())
    }

    fn find_gaps(&mut self, boot: &Boot) {
        let mut in_initcall = vec![false; boot.kernel.len()];
        let mut covered = usize::MAX;
        for call in self.built_in().rev() {
            let last = call.last.min(covered);
            if call.first < last {
                in_initcall[call.first + 1..=last].fill(true);
                covered = call.first;
            }
        }
        let line_count = self.init_line.map_or(boot.kernel.len(), |init| init + 1);
        let gap_ends = (1..line_count)
            .filter(|&index| !in_initcall[index] && boot.silence_before(index) >= SHORTEST_GAP);
        let mut gap_ends =
            select_largest(gap_ends, MAX_GAP_COUNT, |&index| boot.silence_before(index));
        gap_ends.sort_unstable();
        let gaps = gap_ends.into_iter().map(|index| Gap {
            start_us: boot.kernel[index - 1].time().unwrap_or(0),
            duration_us: boot.silence_before(index),
            after: boot.kernel[index - 1].quote(),
            until: boot.kernel[index].quote(),
        });
        self.gaps = gaps.collect();
    }

    fn find_modules(&mut self, boot: &Boot<'a>, budget: &MemoryBudget) -> Result<()> {
        for call in &self.initcalls {
            let Some(name) = call.module else { continue };
            let before_us =
                if call.first < call.last { boot.silence_before(call.first) } else { 0 };
            let start_us = call.start_us.map(|start| start - before_us);
            budget.push(
                &mut self.modules,
                ModuleLoad { name, start_us, before_us, init_us: call.duration_us },
            )?;
        }
        add_logged_loads(&mut self.modules, boot, budget)
    }
}

fn started(end: &Line, duration: u64) -> Option<u64> {
    end.time().map(|end| end.saturating_sub(duration))
}

fn parse_calling(text: &str) -> Option<(&str, Option<&str>)> {
    let function = text.split_once(" @ ").map(|(function, _pid)| function);
    parse_function(function.or(text.contains("+0x").then_some(text))?.trim_start())
}

/// `name+0x0/0x40 [module]`; a kernel without kallsyms prints an address.
fn parse_function(text: &str) -> Option<(&str, Option<&str>)> {
    let (symbol, module) = match text.split_once(" [") {
        Some((symbol, module)) => (symbol, Some(module.strip_suffix(']')?)),
        None => (text, None),
    };
    let name = symbol.split('+').next()?;
    (is_name(name) && module.is_none_or(is_name)).then_some((name, module))
}

/// Whether `text` can stand in a kernel parameter without quoting.
fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

/// `PREFIX subject returned RESULT after DURATION usecs`
fn parse_return<'a>(text: &'a str, prefix: &str) -> Option<(&'a str, i32, u64)> {
    let mut words = text.strip_prefix(prefix)?.rsplitn(6, ' ');
    let unit_us = match words.next()? {
        "usecs" => 1,
        "msecs" | "msecs." => 1000,
        _ => return None,
    };
    let duration = Some(parse_decimal(words.next()?)? * unit_us)
        .filter(|duration| *duration <= LONGEST_CALL)?;
    let result = words.nth(1)?.parse().ok()?;
    (words.next()? == "returned").then_some((words.next()?, result, duration))
}

/// `initcall 0xADDRESS ran for DURATION msecs: subject`, which has no result.
fn parse_run_time(text: &str) -> Option<(&str, i32, u64)> {
    let (duration, subject) =
        text.strip_prefix("initcall 0x")?.split_once(" ran for ")?.1.split_once(" msecs: ")?;
    Some((subject, 0, (parse_decimal(duration)? * 1000).min(LONGEST_CALL)))
}

/// `dev_info` prints `DRIVER DEVICE: message`, with the bus's name if no driver is probing.
fn driver_of<'a>(device: &str, earlier: &[Line<'a>]) -> Option<&'a str> {
    let recent = earlier.iter().rev().take(50);
    recent.take_while(|line| !line.text.starts_with("calling ")).find_map(|line| {
        let (driver, rest) = line.text.split_once(' ')?;
        let about_device = rest.strip_prefix(device)?.starts_with([':', ' ']);
        let is_bus = matches!(driver, "pci" | "platform" | "acpi" | "pnp");
        (about_device && !is_bus && is_name(driver)).then_some(driver)
    })
}
