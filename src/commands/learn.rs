//! `forelink learn`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use forelink_engine::{
    Goal, LearnReport, LearnedStart, Row, State, Target, learn_workload, prepare_learned_starts,
    record_boot, resolve_program, store_boot_recording, store_targets,
};
use forelink_model::{EntryKind, PrepareMode};
use forelink_record::{PlanSize, find_command};
use forelink_trace::{Workload, emulator, shell_status};
use serde::Serialize;
use serde_json::json;

use super::common::{
    create_context, execute_for_targets, list_variables, parse_duration, print_scope_notice,
    print_warnings,
};
use crate::output::{self, Format};
use crate::root::{Profiles, Root};

/// Run a real workload once: prepare each program that it starts, and note the pages that it reads
///
/// The command keeps its own input, output and status; the report goes to standard error. Several
/// runs add up, and `refresh` keeps what they recorded.
#[derive(Args)]
#[command(
    override_usage = "forelink learn [OPTIONS] <CMD|--next-boot|--cancel>",
    after_help = "Examples:\n  forelink learn -- ffprobe film.mkv\n  forelink learn --root rootfs --for device.json -- /etc/rc\n  sudo forelink learn --next-boot"
)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub struct Learn {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    profiles: Profiles,
    /// Also add the programs to the boot plan, which `forelink prefetch --boot` replays
    #[arg(long)]
    boot: bool,
    /// Learn the next boot of a systemd system instead of a command, and add it to the boot plan
    #[arg(long, group = "subject", conflicts_with_all = ["profiles", "boot"])]
    next_boot: bool,
    /// How long --next-boot observes the boot, from its first service
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    #[arg(conflicts_with_all = ["command", "cancel"])]
    duration: Duration,
    /// Undo --next-boot, or stop learning the current boot
    #[arg(long, group = "subject", conflicts_with_all = ["profiles", "boot"])]
    cancel: bool,
    /// What the unit of --next-boot runs
    #[arg(long, group = "subject", hide = true)]
    record_boot: bool,
    #[command(flatten)]
    format: Format,
    /// The program and its arguments
    #[arg(group = "subject", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct StartView {
    program: String,
    variables: Vec<String>,
    /// Why it is not accelerated, or what could not be stored.
    error: Option<String>,
    plan: Option<PlanSize>,
    kind: Option<EntryKind>,
    declined: Option<String>,
    warnings: Vec<String>,
}

impl Learn {
    pub fn execute(self) -> Result<ExitCode> {
        if self.next_boot {
            self.format.report_errors(|| self.schedule_boot())
        } else if self.cancel {
            self.format.report_errors(|| self.cancel_boot())
        } else if self.record_boot {
            self.learn_current_boot()
        } else {
            self.learn_command()
        }
    }

    fn schedule_boot(&self) -> Result<ExitCode> {
        let _root = self.root.enter()?;
        forelink_install::schedule_boot_learning(self.duration)?;
        let result = json!({ "scheduled": true, "duration_s": self.duration.as_secs_f64() });
        self.format.print(&result, |_| {
            format!(
                "The next boot will be learned for {} from its first service, and later boots will use the result.\n\
                 That boot needs a persistent, writable /etc. Reboot once more after it, because the files that\n\
                 it opens keep a small read-ahead.\n\
                 `journalctl -b -u {}` will show the report. `forelink learn --cancel` undoes this.",
                humantime::format_duration(self.duration),
                forelink_install::LEARNING_UNIT.trim_end_matches(".service"),
            )
        })?;
        Ok(ExitCode::SUCCESS)
    }

    fn cancel_boot(&self) -> Result<ExitCode> {
        let _root = self.root.enter()?;
        let was_scheduled = forelink_install::cancel_boot_learning()?;
        let text = match was_scheduled {
            true => "Cancelled: no boot will be learned.",
            false => "No boot was to be learned.",
        };
        let result = json!({ "scheduled": false, "was_scheduled": was_scheduled });
        self.format.print(&result, |_| text.into())?;
        Ok(ExitCode::SUCCESS)
    }

    fn learn_current_boot(&self) -> Result<ExitCode> {
        crate::limits::raise_open_files();
        let recording = record_boot(self.duration).context("nothing was learned")?;
        let mut context = create_context().context("nothing was learned")?;
        let learned = store_boot_recording(&mut context, recording)?;
        self.print_report(&context, &learned)?;
        Ok(ExitCode::SUCCESS)
    }

    fn learn_command(&self) -> Result<ExitCode> {
        let (_root, targets) = self.root.enter_for_workload(&self.profiles)?;
        if emulator::is_emulated() {
            return self.run_emulated(&targets);
        }
        // This comes first: whatever fails after it, the command runs and its status is the result.
        let workload =
            Workload::exec_in_place(Command::new(&self.command[0]).args(&self.command[1..]))
                .with_context(|| format!("cannot run {}", self.command[0].display()))?;
        crate::limits::raise_open_files();
        let mut context = create_context().context("nothing was learned")?;
        let mut learned =
            learn_workload(&context, workload, self.boot).context("nothing was learned")?;
        if !targets.is_empty() {
            prepare_learned_starts(&mut context, &targets, &mut learned)?;
        }
        self.print_report(&context, &learned)?;
        // This is the tracer's status. The caller gets the command's.
        Ok(ExitCode::SUCCESS)
    }

    /// qemu-user has no ptrace, so this runs the command untraced, and prepares only its program.
    fn run_emulated(&self, targets: &[Target]) -> Result<ExitCode> {
        ensure!(!targets.is_empty(), "a snapshot needs the device's profile; add --for PROFILE");
        let (name, arguments) = self.command.split_first().expect("it is required");
        let describe_failure = || format!("cannot run {}", name.display());
        let (program, is_script) = resolve_program(name).with_context(describe_failure)?;
        let script = find_command(name).filter(|_| is_script);
        let status = emulator::command(&program).args(script).args(arguments).status();
        let status = shell_status(status.with_context(describe_failure)?);

        let mut context = create_context()?;
        store_targets(&context, targets)?;
        let goal = Goal::Prepare(&self.command[..1], PrepareMode::Snapshot);
        let report = execute_for_targets(&mut context, targets, goal)?;
        let warning = "qemu-user cannot trace, so no page, dlopen call or child was learned; \
                       name the children to `forelink prepare`, or learn on an aarch64 machine";
        let create_start = |row: &Row| LearnedStart {
            row: row.clone(),
            plan: None,
            warnings: vec![warning.into()],
        };
        let starts = report.rows.iter().map(create_start).collect();
        self.print_report(&context, &LearnReport { starts, report })?;
        Ok(status.into())
    }

    fn print_report(
        &self,
        context: &forelink_engine::Context,
        learned: &LearnReport,
    ) -> Result<()> {
        print_warnings(&learned.report);
        let views: Vec<_> = learned.starts.iter().map(StartView::new).collect();
        if self.format.json {
            eprintln!("{}", serde_json::to_string_pretty(&views)?);
        } else {
            print_scope_notice(context);
            let rows = views.iter().map(StartView::render_cells);
            eprint!("{}", output::table(&["learned", "page plan", "notes"], rows));
        }
        Ok(())
    }
}

impl StartView {
    fn new(LearnedStart { row, plan, warnings }: &LearnedStart) -> StartView {
        StartView {
            program: row.key.program.display().to_string(),
            variables: list_variables(row),
            error: row.reason.clone().filter(|_| row.kind.is_none() || row.state == State::Failed),
            plan: *plan,
            kind: row.kind,
            declined: row.declined.clone(),
            warnings: warnings.clone(),
        }
    }

    fn render_cells(&self) -> Vec<String> {
        let problem = match (self.kind, &self.error) {
            (Some(_), Some(error)) => Some(error.clone()),
            _ => self
                .error
                .as_ref()
                .or(self.declined.as_ref())
                .map(|it| format!("no snapshot: {it}")),
        };
        let notes: Vec<_> =
            self.variables.iter().cloned().chain(problem).chain(self.warnings.clone()).collect();
        vec![
            self.program.clone(),
            self.plan.map(output::plan_size).unwrap_or_default(),
            notes.join("; "),
        ]
    }
}
