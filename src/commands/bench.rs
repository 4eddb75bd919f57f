//! `forelink bench`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_profile::{BenchmarkOptions, BenchmarkReport, Spread, Traffic, run_benchmark};

use super::common::{create_context, describe_entry, print_warnings};
use super::loads::render_calls;
use crate::output::{self, Format};

/// Time a command on the stock loader and accelerated, in interleaved runs
///
/// The command is run many times, without input or output. It is prepared first, and its `dlopen`
/// calls are learned.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  forelink bench -- ffmpeg -version\n  forelink bench --inherit -- sh job.sh\n  forelink bench --cold -- ffprobe film.mkv"
)]
pub struct Bench {
    /// Evict the command's files from the page cache before each run, and count what it reads.
    /// A program that has no page plan is learned first
    #[arg(long)]
    cold: bool,
    /// Also accelerate the command's child processes, as `run --inherit` does
    #[arg(long)]
    inherit: bool,
    /// The number of stock runs and of accelerated runs [default: enough for about three seconds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    runs: Option<u32>,
    #[command(flatten)]
    format: Format,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Bench {
    pub fn execute(self) -> Result<ExitCode> {
        crate::limits::raise_open_files();
        let options = BenchmarkOptions {
            arguments: &self.command,
            is_cold: self.cold,
            inherits: self.inherit,
            run_count: self.runs.map(|runs| runs as usize),
            print_warnings,
        };
        let report = self.format.report_errors(|| run_benchmark(&create_context()?, &options))?;
        report.warnings.iter().for_each(|warning| eprintln!("forelink: {warning}"));
        self.format.print(&report, render_report)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn render_row(label: String, times: Spread, read: Option<Traffic>) -> Vec<String> {
    let Spread { low, median, high } = times;
    let counts = read.into_iter().flat_map(|read| {
        [output::size(read.bytes), read.requests.map_or("unknown".into(), |it| it.to_string())]
    });
    [label, format!("{median:.2} ms"), format!("{low:.2} to {high:.2}")]
        .into_iter()
        .chain(counts)
        .collect()
}

fn render_conclusion(report: &BenchmarkReport) -> String {
    let Spread { low, median, high } = report.speedup;
    let ratio = format!(
        "{median:.2}x (interquartile range {low:.2} to {high:.2}, {} runs each)",
        report.runs
    );
    let has_children = report.start_count.is_some_and(|count| count > 1);
    let advice = match report.way_in {
        "run" if has_children && !report.inherit => {
            "`--inherit` also accelerates the child processes"
        }
        "run" => "`run` adds a second execve, which `forelink enable` avoids",
        _ => "`forelink explain` shows the loader's share of the time",
    };
    match &report.miss {
        _ if report.gains => format!("Faster: {ratio}"),
        Some(reason) if !has_children => format!("No gain: it is not accelerated: {reason}"),
        Some(reason) => {
            format!(
                "No clear gain: {ratio}. The command's first program misses: {reason}. {advice}."
            )
        }
        None => format!("No clear gain: {ratio}. {advice}."),
    }
}

fn render_report(report: &BenchmarkReport) -> String {
    let label =
        format!("forelink {}{}", report.way_in, if report.inherit { " --inherit" } else { "" });
    let rows = [
        render_row("stock".into(), report.stock_ms, report.stock_read),
        render_row(label, report.accelerated_ms, report.accelerated_read),
    ];
    let header = ["", "median", "interquartile range", "read", "requests"];
    output::table(&header[..rows[0].len()], rows)
        + &report.kind.map_or(String::new(), |kind| {
            format!("The start uses {}.\n", describe_entry(kind, report.declined.as_deref()))
        })
        + &render_conclusion(report)
        + "\n"
        + &render_calls(&report.loads)
}
