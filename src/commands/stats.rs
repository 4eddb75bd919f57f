//! `forelink stats`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_engine::{read_statistics, reset_statistics};
use forelink_store::{Store, Totals};
use serde::Serialize;

use crate::output::{self, Format};

/// Show the hits, the misses and the estimated time saved, for starts through `run`
#[derive(Args)]
#[command(after_help = "Examples:\n  forelink stats\n  forelink stats --zero")]
pub struct Stats {
    /// Reset the counts to zero
    #[arg(long)]
    zero: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct StatsView {
    cache: String,
    starts: u64,
    hits: u64,
    snapshot_hits: u64,
    bindings_hits: u64,
    misses: u64,
    /// The most frequent first.
    misses_by_reason: Vec<MissView>,
    dlopen_hits: u64,
    saved_ms: f64,
}

#[derive(Serialize)]
struct MissView {
    reason: String,
    count: u64,
}

impl StatsView {
    fn new(store: &Store, totals: Totals) -> StatsView {
        let mut misses_by_reason: Vec<_> = totals
            .miss_counts
            .into_iter()
            .map(|(reason, count)| MissView { reason, count })
            .collect();
        misses_by_reason.sort_by_key(|miss| std::cmp::Reverse(miss.count));
        let hits = totals.snapshot_hit_count + totals.bindings_hit_count;
        let misses = misses_by_reason.iter().map(|miss| miss.count).sum();
        StatsView {
            cache: store.path().display().to_string(),
            starts: hits + misses,
            hits,
            snapshot_hits: totals.snapshot_hit_count,
            bindings_hits: totals.bindings_hit_count,
            misses,
            misses_by_reason,
            dlopen_hits: totals.dlopen_hit_count,
            saved_ms: totals.saved_seconds * 1e3,
        }
    }

    fn render_text(&self) -> String {
        if self.starts == 0 {
            return format!("{}: no start through `forelink run` has been counted", self.cache);
        }
        let create_row = |label: &str, count: u64| {
            let share = 100.0 * count as f64 / self.starts as f64;
            vec![label.to_owned(), format!("{count} ({share:.0}%)")]
        };
        let mut rows = vec![create_row("hits", self.hits), create_row("misses", self.misses)];
        let misses = self.misses_by_reason.iter();
        rows.extend(misses.map(|miss| create_row(&format!("  {}", miss.reason), miss.count)));
        rows.push(vec!["large dlopen hits".into(), self.dlopen_hits.to_string()]);
        let saved = match self.saved_ms {
            milliseconds if milliseconds.abs() < 1e3 => format!("{milliseconds:.1} ms"),
            milliseconds => format!("{:.1} s", milliseconds / 1e3),
        };
        rows.push(vec!["estimated time saved".into(), saved]);
        format!("{}\n{}", self.cache, output::table(&["starts", &self.starts.to_string()], rows))
    }
}

impl Stats {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| {
            let store = Store::locate()?;
            if self.zero {
                reset_statistics(&store)?;
            }
            let view = StatsView::new(&store, read_statistics(&store)?);
            self.format.print(&view, |view| match self.zero {
                true => format!("{}: the counts are zero", view.cache),
                false => view.render_text(),
            })?;
            Ok(ExitCode::SUCCESS)
        })
    }
}
