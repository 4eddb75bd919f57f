//! Everything that one boot's log and trace show.

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::advice::{Advice, StartEstimator, advise};
use crate::diagnosis::explain_missing_boot;
use crate::input::Input;
use crate::log::Boot;
use crate::markers::is_process_message;
use crate::memory::MemoryBudget;
use crate::timeline::Timeline;
use crate::trace::Trace;
use crate::user_space::{Until, UserSpace};

#[derive(Debug, Default, Serialize)]
pub struct Report<'a> {
    pub source: String,
    /// Which boot of the log this is, from 1, and of how many. Both are 0 for a trace alone.
    pub boot: usize,
    pub boots: usize,
    #[serde(flatten)]
    pub timeline: Timeline<'a>,
    pub trace: Option<Trace>,
    /// Largest saving first.
    pub advice: Vec<Advice>,
    /// What the input lacks, and how to get it.
    pub notes: Vec<String>,
}

impl<'a> Report<'a> {
    /// Analyses boot `boot_number` of `log` up to `until`. By default that is the last boot that
    /// reached init. `log` may also be, or hold, a trace.
    pub fn new(
        log: &'a Input,
        boot_number: Option<usize>,
        trace: Option<&Input>,
        until: &Until,
    ) -> Result<Self> {
        Self::with_estimator(log, boot_number, trace, until, None)
    }

    /// Like `new`. If the programs that `log` names are this system's, `estimator` adds advice on
    /// their starts.
    pub fn with_estimator(
        log: &'a Input,
        boot_number: Option<usize>,
        trace: Option<&Input>,
        until: &Until,
        estimator: Option<StartEstimator>,
    ) -> Result<Self> {
        let get_name = || log.name.clone();
        let budget = MemoryBudget::new(log.byte_count);
        let boot = Boot::select(&log.text, boot_number, &budget).with_context(get_name)?;
        let has_kernel_boot = !boot.kernel.is_empty() && !boot.is_overwritten();
        let has_boot = has_kernel_boot || UserSpace::has_summary(&boot);
        let mut report = Self { source: get_name(), notes: log.notes.clone(), ..Self::default() };
        if has_boot {
            (report.boot, report.boots) = (boot.number, boot.count);
            let user_space = UserSpace::new(&boot, &log.text, until).with_context(get_name)?;
            report.timeline = Timeline::new(&boot, user_space, &budget).with_context(get_name)?;
            report.notes.extend(describe_missing_data(&boot, &report.timeline));
        }
        // In a capture of several boots, nothing says which of them a trace belongs to.
        let traced = trace.or(Some(log).filter(|_| report.boots <= 1));
        report.trace =
            traced.and_then(|input| Trace::parse(&input.text, &report.timeline.initcalls));
        match (&report.trace, trace) {
            (Some(trace), _) => report.notes.extend(trace_shortcomings(trace, &report.timeline)),
            (None, Some(input)) => bail!(
                "{}: no function_graph trace in it; boot with ftrace=function_graph and save \
                 /sys/kernel/tracing/trace",
                input.name
            ),
            (None, None) if !has_boot => {
                bail!("{}: {}", log.name, explain_missing_boot(&log.text, &boot))
            }
            (None, None) => {}
        }
        if has_kernel_boot || has_boot && boot.kernel.is_empty() {
            report.advice = advise(&boot, &report.timeline, report.trace.as_ref(), estimator);
        }
        Ok(report)
    }
}

fn describe_missing_data(boot: &Boot, timeline: &Timeline) -> Vec<String> {
    let has_initcall_debug =
        timeline.command_line.as_ref().is_some_and(|line| line.contains("initcall_debug"));
    let has_user_space = timeline.user_space.end.is_some() || !timeline.user_space.notes.is_empty();
    let several =
        format!("This is boot {} of {}; choose another by its number.", boot.number, boot.count);
    let unfinished = match &timeline.unfinished_initcall {
        Some(call) => format!("The log ends before init, in `{}` (line {}).", call.text, call.line),
        None => "The log does not show init starting.".to_owned(),
    };
    let is_init_estimated =
        timeline.init_line.is_some_and(|index| is_process_message(boot.kernel[index].text));
    let mut notes = applicable([
        (boot.count > 1, several.as_str()),
        (
            boot.has_read_times,
            "The times of the kernel's lines and the first units are when journald read them, and are \
             left out:\nsave `journalctl -b -o json`, which has the kernel's own.",
        ),
        (
            !boot.is_timed() && !boot.has_read_times && !boot.kernel.is_empty(),
            "No timestamps: add printk.time=1, and save with plain dmesg (no -T, -H or -t) or \
             journalctl -b -o json.",
        ),
        (
            timeline.initcalls.is_empty() && !has_initcall_debug,
            "No initcalls or probes: add initcall_debug log_buf_len=4M, and for a serial capture \
             ignore_loglevel.",
        ),
        (
            timeline.initcalls.is_empty() && has_initcall_debug,
            "The console hid the lines of initcall_debug: add ignore_loglevel, or save dmesg.",
        ),
        (
            timeline.kernel.is_none(),
            "The start of the boot is missing: add log_buf_len=4M and save the log early; for a \
             serial capture remove quiet.",
        ),
        (timeline.init_line.is_none(), unfinished.as_str()),
        (
            is_init_estimated,
            "The kernel does not say when init starts; the first message of a process stands in.",
        ),
        (
            timeline.before_kernel_us.is_none(),
            "Boot loader and decompression are not timed: capture the console with `grabserial -t`.",
        ),
        (
            timeline.init_line.is_some() && !has_user_space,
            "User space is not timed: save `journalctl -b -o json`, or use --until-line.",
        ),
    ]);
    notes.extend(boot.clock_notes.iter().chain(&timeline.user_space.notes).cloned());
    notes
}

fn trace_shortcomings(trace: &Trace, timeline: &Timeline) -> Vec<String> {
    applicable([
        (
            timeline.initcalls.is_empty(),
            "To name the trace's initcalls, give the same boot's log with initcall_debug, and the \
             trace with --trace.",
        ),
        (trace.thresholded, "Delays shorter than tracing_thresh are missing from the trace."),
    ])
}

fn applicable<const N: usize>(notes: [(bool, &str); N]) -> Vec<String> {
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()).collect()
}
