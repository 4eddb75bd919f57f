//! `forelink enable` and `forelink disable`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_engine::Goal;
use serde_json::json;

use super::common::{create_context, execute_in_root, install_loader_copy};
use super::coverage::CoverageView;
use crate::output::Format;
use crate::root::Root;

/// Make every program on the system start from the system cache
///
/// It points the loader's path at a copy of the loader. No program or library is changed.
/// Where forelink was installed as a package, it also prepares every program.
#[derive(Args)]
#[command(after_help = "Example:\n  sudo forelink enable && sudo forelink prepare --all")]
pub struct Enable {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    format: Format,
}

/// Restore the stock loader
#[derive(Args)]
#[command(after_help = "Example:\n  sudo forelink disable")]
pub struct Disable {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    format: Format,
}

impl Enable {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| {
            let _root = self.root.enter()?;
            install_loader_copy()?;
            crate::limits::raise_open_files();
            let report = execute_in_root(&mut create_context()?, &self.root, Goal::ApplyPolicy)?;
            let has_news = report.coverage.is_some() || report.get_exit_code() != 0;
            let prepared = has_news.then(|| CoverageView::new(&report, &report.rows));
            self.format.print(&json!({ "loader": "enabled", "prepared": prepared }), |_| {
                let summary = prepared.as_ref().map(CoverageView::render_text).unwrap_or_default();
                format!("Enabled: prepared programs now start from the cache. `forelink disable` undoes it.\n{summary}")
            })?;
            Ok(report.get_exit_code().into())
        })
    }
}

impl Disable {
    pub fn execute(self) -> Result<ExitCode> {
        let _root = self.root.enter()?;
        let was_enabled = forelink_install::disable()?;
        forelink_install::remove_units()?;
        let text = match was_enabled {
            true => "Disabled: the stock loader is restored. `forelink clean` removes the cache.",
            false => "forelink is not enabled, so nothing was changed.",
        };
        self.format
            .print(&json!({ "loader": "disabled", "was_enabled": was_enabled }), |_| text.into())?;
        Ok(ExitCode::SUCCESS)
    }
}
