//! Times whole commands by the wall clock.

use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

pub fn discard_io(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null())
}

/// Runs `command` once without input or output, and returns the milliseconds.
pub fn time_command(command: &mut Command) -> Result<(f64, ExitStatus)> {
    discard_io(command);
    let start = Instant::now();
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    Ok((start.elapsed().as_secs_f64() * 1e3, status))
}

/// The median, and the interquartile range.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    /// `samples` must not be empty.
    pub fn from_samples(samples: impl IntoIterator<Item = f64>) -> Spread {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quarter = (sorted.len() - 1) / 4;
        let median = (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0;
        Spread { low: sorted[quarter], median, high: sorted[sorted.len() - 1 - quarter] }
    }
}
