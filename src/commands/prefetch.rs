//! `forelink prefetch`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use forelink_engine::{get_current_key, list_boot_starts, resolve_program};
use forelink_model::StartKey;
use forelink_record::{PlanSize, find_page_plan};
use forelink_store::Store;
use serde::Serialize;

use crate::output::{self, Format};

/// Read programs' page plans into memory now, ahead of their first starts
///
/// A cold start does this by itself. This command lets the reading overlap other work, as in a boot.
#[derive(Args)]
#[command(after_help = "Examples:\n  forelink prefetch ffmpeg\n  forelink prefetch --boot")]
pub struct Prefetch {
    /// The programs that `forelink learn --boot` saw, in the order of their first starts
    #[arg(long)]
    boot: bool,
    #[command(flatten)]
    format: Format,
    /// Paths, or names to look for in PATH
    #[arg(required_unless_present = "boot", value_name = "PROG")]
    programs: Vec<OsString>,
}

#[derive(Serialize)]
struct Row {
    program: String,
    #[serde(flatten)]
    size: PlanSize,
}

impl Prefetch {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| self.prefetch())
    }

    fn prefetch(&self) -> Result<ExitCode> {
        let store = Store::locate()?;
        store.check_trust()?;
        let replay_plan = |key: StartKey| {
            let program = key.program.display().to_string();
            let plan = find_page_plan(store.path(), &key)
                .and_then(|plan| plan.context("it has no page plan; run `forelink learn` for it"));
            let mut plan = plan.context(program.clone())?;
            plan.prefetch();
            anyhow::Ok(Row { program, size: plan.size })
        };
        let mut rows = Vec::new();
        for key in if self.boot { list_boot_starts(&store)? } else { Vec::new() } {
            // A program that was upgraded or removed is no reason to fail a boot.
            match key.and_then(replay_plan) {
                Ok(row) => rows.push(row),
                Err(error) => eprintln!("forelink: {error:#}"),
            }
        }
        for name in &self.programs {
            let (program, _) = resolve_program(name).with_context(|| name.display().to_string())?;
            rows.push(replay_plan(get_current_key(&program)?)?);
        }
        let cells = |row: &Row| vec![row.program.clone(), output::plan_size(row.size)];
        self.format.print(&rows, |rows| match rows.is_empty() {
            true => "The boot plan is empty; `forelink learn --boot -- CMD` fills it.".into(),
            false => output::table(&["program", "read ahead"], rows.iter().map(cells)),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
