//! How reports and progress reach the user.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// The `--json` option of every reporting command.
#[derive(Args)]
pub struct Format {
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Executes `command`. With `--json`, an error that leaves it without a report is printed too.
    pub fn report_errors<T>(&self, command: impl FnOnce() -> Result<T>) -> Result<T> {
        command().inspect_err(|error| {
            if self.json {
                let _ = self.print(&serde_json::json!({ "error": format!("{error:#}") }), |_| {
                    String::new()
                });
            }
        })
    }

    /// Prints `report` as JSON, or as `text` renders it.
    pub fn print<T: Serialize>(&self, report: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let mut stdout = io::BufWriter::new(io::stdout().lock());
        // Streamed, since a report's JSON can be several times larger than its input.
        let written = match self.json {
            true => serde_json::to_writer_pretty(&mut stdout, report).map_err(io::Error::from),
            false => stdout.write_all(text(report).trim_end().as_bytes()),
        };
        match written.and_then(|()| writeln!(stdout)).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}

/// Aligned columns under `header`, ending in a newline.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.trim_fmt() + "\n"
}

/// A bar on standard error, hidden when that is no terminal.
pub fn progress(action: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(steps as u64)
        .with_prefix(action)
        .with_style(style.expect("the template is valid"))
}

/// A [`forelink_engine::ProgressFactory`].
pub fn create_progress(label: &'static str, step_count: usize) -> Box<dyn Fn() + Sync> {
    let bar = progress(label, step_count).with_finish(ProgressFinish::AndClear);
    Box::new(move || bar.inc(1))
}

/// Calls `work` for each item on all processors, under a progress bar.
pub fn in_parallel<T: Sync, R: Send>(
    label: &'static str,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    forelink_engine::map_in_parallel(create_progress, label, items, work)
}

/// Returns the name that the JSON reports give `value`, a unit variant.
pub fn get_json_name(value: impl Serialize) -> String {
    let name = serde_json::to_value(value).unwrap_or_default();
    name.as_str().unwrap_or_default().to_owned()
}

pub fn format_count(count: impl TryInto<u64>, singular: &str, plural: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {}", if count == 1 { singular } else { plural })
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub fn plan_size(plan: forelink_record::PlanSize) -> String {
    format!("{} of {} files in {} requests", size(plan.bytes), plan.files, plan.requests)
}
