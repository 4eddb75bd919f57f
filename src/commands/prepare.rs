//! `forelink prepare`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use forelink_engine::{
    Context, Goal, Report, Row, State, install_image_runtime, install_runtimes, store_targets,
    update_policy,
};
use forelink_model::{EntryKind, PrepareMode};
use serde::Serialize;

use super::common::{
    create_context, describe_entry, execute_for_targets, print_scope_notice, print_warnings,
};
use super::coverage::CoverageView;
use crate::output::{self, Format};
use crate::root::{Profiles, Root};

/// Record programs, so that their next starts come from the cache
///
/// None of a program's own code runs. An entry is valid for the current values of loader variables such as LD_LIBRARY_PATH.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  forelink prepare ffmpeg ffprobe\n  sudo forelink prepare --all\n  forelink prepare --root rootfs --for device.json ffmpeg"
)]
pub struct Prepare {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    profiles: Profiles,
    /// Use one random layout of the libraries for all starts: faster, but less ASLR
    #[arg(long, conflicts_with = "profiles")]
    fixed: bool,
    /// Store bindings, which still hit in a packed image and on another machine, and no snapshot
    #[arg(long, conflicts_with_all = ["fixed", "profiles"])]
    portable: bool,
    /// Prepare every eligible program on the system; `refresh` then also prepares new ones
    #[arg(long, conflicts_with = "programs")]
    all: bool,
    /// Allow running a program's own glibc loader, as in Nix and Guix: only for trusted files
    #[arg(long, conflicts_with = "all")]
    trust_loader: bool,
    /// Keep the cache below SIZE, such as 100MB, from now on [initial limit: 256MiB]
    #[arg(long, value_name = "SIZE")]
    limit: Option<ByteSize>,
    #[command(flatten)]
    format: Format,
    /// Paths, names to look for in PATH, or directories of programs
    #[arg(required_unless_present_any = ["all", "limit"], value_name = "PROG")]
    programs: Vec<OsString>,
}

#[derive(Default, Serialize)]
struct ProgramView {
    program: String,
    /// What was prepared instead of a script.
    interpreter: Option<String>,
    libraries: usize,
    bytes: u64,
    kind: Option<EntryKind>,
    /// Why it has no snapshot.
    declined: Option<String>,
    /// Why a file in a named directory was left out. That is no failure.
    skipped: Option<String>,
    error: Option<String>,
}

impl Prepare {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| self.prepare())
    }

    fn prepare(&self) -> Result<ExitCode> {
        let (_root, targets) = self.root.enter_with_profiles(&self.profiles)?;
        crate::limits::raise_open_files();
        let mut context = Context { trusts_own_loaders: self.trust_loader, ..create_context()? };
        print_scope_notice(&context);
        let mode = match (self.portable, self.fixed) {
            (true, _) => PrepareMode::Portable,
            (false, true) => PrepareMode::Fixed,
            (false, false) => PrepareMode::Snapshot,
        };
        if self.all || self.limit.is_some() {
            update_policy(
                &context.store,
                self.limit.map(|it| it.as_u64()),
                self.all.then_some(mode),
            )?;
        }
        let goal = if self.all { Goal::ApplyPolicy } else { Goal::Prepare(&self.programs, mode) };
        store_targets(&context, &targets)?;
        let report = execute_for_targets(&mut context, &targets, goal)?;
        if self.root.is_given() {
            // Where this fails, `run` reports the cause.
            let _ = install_image_runtime(&context);
        } else {
            install_runtimes(
                &context,
                report.rows.iter().chain(report.coverage.iter().flat_map(|it| &it.rows)),
            );
        }
        if self.all {
            self.format
                .print(&CoverageView::new(&report, &report.rows), CoverageView::render_text)?;
        } else if self.programs.is_empty() {
            self.print_size(&report)?;
        } else {
            self.print_programs(&report)?;
        }
        Ok(report.get_exit_code().into())
    }

    fn print_size(&self, report: &Report) -> Result<()> {
        print_warnings(report);
        if let Some(error) = &report.error {
            anyhow::bail!("{error}");
        }
        let (cache, bytes, limit) =
            (report.cache.display().to_string(), report.used_bytes, report.limit_bytes);
        let view = serde_json::json!({ "cache": cache, "bytes": bytes, "limit": limit });
        let [bytes, limit] = [bytes, limit].map(output::size);
        self.format.print(&view, |_| format!("{cache} holds {bytes} of at most {limit}."))
    }

    fn print_programs(&self, report: &Report) -> Result<()> {
        print_warnings(report);
        let skipped = report.skipped.iter().map(|it| ProgramView {
            program: it.path.display().to_string(),
            skipped: Some(it.reason.clone()),
            ..ProgramView::default()
        });
        let views: Vec<_> = report.rows.iter().map(ProgramView::new).chain(skipped).collect();
        let (failed, others): (Vec<_>, Vec<_>) =
            views.iter().partition(|view| view.error.is_some());
        failed.iter().for_each(|view| eprintln!("forelink: {}", view.render_line()));
        if self.format.json || !others.is_empty() {
            self.format
                .print(&views, |_| others.iter().map(|view| view.render_line() + "\n").collect())?;
        }
        Ok(())
    }
}

impl ProgramView {
    fn new(row: &Row) -> ProgramView {
        let is_skipped = !row.has_failed() && row.state != State::Prepared;
        ProgramView {
            program: row.given_name.as_ref().unwrap_or(&row.key.program).display().to_string(),
            interpreter: row.interpreter.as_ref().map(|path| path.display().to_string()),
            libraries: row.library_count,
            bytes: row.bytes,
            kind: row.kind,
            declined: row.declined.clone(),
            skipped: row.reason.clone().filter(|_| is_skipped),
            error: row.reason.clone().filter(|_| row.has_failed()),
        }
    }

    fn render_line(&self) -> String {
        let script =
            self.interpreter.as_ref().map(|it| format!(" (a script, so its interpreter {it})"));
        let name = self.program.clone() + &script.unwrap_or_default();
        match (&self.error, self.kind) {
            (Some(error), _) => format!("{name}: not prepared: {error}"),
            (None, None) => {
                format!("{name}: skipped: {}", self.skipped.as_deref().unwrap_or_default())
            }
            (None, Some(kind)) => format!(
                "{name}: prepared, {} {}, {}; {}",
                self.libraries,
                if self.libraries == 1 { "library" } else { "libraries" },
                output::size(self.bytes),
                describe_entry(kind, self.declined.as_deref())
            ),
        }
    }
}
