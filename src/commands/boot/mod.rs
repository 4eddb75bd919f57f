//! `forelink boot`: where a boot's time goes, and what changed between two boots.

mod text;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use forelink_boot::advice::StartEstimator;
use forelink_boot::chart;
use forelink_boot::diff::Diff;
use forelink_boot::input::Input;
use forelink_boot::report::Report;
use forelink_boot::user_space::Until;
use forelink_profile::estimate_start_saving;

use self::text::{diff_text, report_text};
use super::common::create_context;
use crate::output::Format;

const EXAMPLE: &str = "Example, after booting with `initcall_debug log_buf_len=4M`:
  sudo dmesg > boot.log
  forelink boot report --svg boot.svg boot.log
The whole boot of a running systemd system, up to one unit:
  sudo forelink boot report --until kiosk.service";

#[derive(Subcommand)]
#[command(after_help = EXAMPLE)]
pub enum Boot {
    /// Show where a boot's time goes, and what would shorten it
    #[command(after_help = EXAMPLE)]
    Report(ReportArguments),
    /// Show what changed between two boots
    #[command(after_help = "Example:\n  forelink boot diff before.log after.log")]
    Diff(DiffArguments),
}

#[derive(Args)]
pub struct ReportArguments {
    /// Output of dmesg or journalctl, a serial capture or a function_graph trace; `-` for
    /// standard input [default: the running system]
    log: Option<PathBuf>,
    /// A function_graph trace of the same boot
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Which boot of the log, from 1 [default: the last that reached init]
    #[arg(long, value_name = "N")]
    boot: Option<usize>,
    /// Also draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Entries in each list; JSON always has all
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    #[command(flatten)]
    end: EndArguments,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct DiffArguments {
    /// The log of the earlier boot
    a: PathBuf,
    /// The log of the later boot
    b: PathBuf,
    /// Which boot of A, from 1 [default: the last that reached init]
    #[arg(long, value_name = "N")]
    boot_a: Option<usize>,
    /// Which boot of B
    #[arg(long, value_name = "N")]
    boot_b: Option<usize>,
    /// Entries in each list; JSON always has all
    #[arg(long, value_name = "N", default_value_t = 8)]
    top: usize,
    #[command(flatten)]
    end: EndArguments,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct EndArguments {
    /// End the boot when this unit has started [default: when init says that it has finished]
    #[arg(long, value_name = "UNIT", conflicts_with = "until_line")]
    until: Option<String>,
    /// End the boot at the first message that matches this regular expression
    #[arg(long, value_name = "REGEX", value_parser = Until::parse_pattern)]
    until_line: Option<Until>,
}

impl EndArguments {
    fn into_until(self) -> Until {
        self.until.map(Until::Unit).or(self.until_line).unwrap_or_default()
    }
}

impl Boot {
    pub fn execute(self) -> Result<ExitCode> {
        match self {
            Self::Report(arguments) => arguments.execute()?,
            Self::Diff(arguments) => arguments.execute()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl ReportArguments {
    fn execute(self) -> Result<()> {
        let log = self.log.as_deref().map_or_else(Input::read_running_system, Input::open)?;
        let trace = self.trace.as_deref().map(Input::open).transpose()?;
        // The paths in a saved log may be another system's.
        let estimator = self.log.is_none().then_some(&estimate_saving as StartEstimator);
        let until = self.end.into_until();
        let report = Report::with_estimator(&log, self.boot, trace.as_ref(), &until, estimator)?;
        if let Some(path) = &self.svg {
            // `report --svg boot.log` is an easy slip, and the log may be the only copy.
            ensure!(
                !holds_other_than_svg(path),
                "{} exists and is no SVG file; give --svg the name of the chart to write",
                path.display()
            );
            fs::write(path, chart::render(&report)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        self.format.print(&report, |report| report_text(report, self.top))
    }
}

impl DiffArguments {
    fn execute(self) -> Result<()> {
        let (log_a, log_b) = (Input::open(&self.a)?, Input::open(&self.b)?);
        let until = self.end.into_until();
        let before = Report::new(&log_a, self.boot_a, None, &until)?;
        let diff = Diff::new(&before, &Report::new(&log_b, self.boot_b, None, &until)?)?;
        self.format.print(&diff, |diff| diff_text(diff, self.top))
    }
}

/// A program that cannot be examined gets no advice.
fn estimate_saving(program: &Path) -> Option<u64> {
    let saving = estimate_start_saving(&create_context().ok()?, program).ok()??;
    Some(saving.as_micros() as u64)
}

fn holds_other_than_svg(path: &Path) -> bool {
    let is_svg = || {
        let mut start = Vec::new();
        File::open(path)?.take(1024).read_to_end(&mut start)?;
        let start = String::from_utf8_lossy(&start);
        io::Result::Ok(start.is_empty() || start.starts_with('<') && start.contains("<svg"))
    };
    path.is_file() && !is_svg().unwrap_or(false)
}
