//! `forelink explain`.

mod text;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use forelink_profile::{Explanation, JobOptions, explain_job, explain_program};
use forelink_trace::Workload;

use super::common::create_context;
use crate::output::Format;

/// Show what the loader costs a program or a whole job, why each start hits or misses, and the gain
///
/// Given a program alone, none of its code runs. A command after `--`, or with arguments, is run
/// once. It keeps its own input, output and status, and the report goes to standard error. JSON goes
/// to standard output, and the command's output then to standard error, unless --output is given.
#[derive(Args)]
#[command(after_help = "Examples:\n  forelink explain ffmpeg\n  forelink explain -- make\n  \
    forelink explain --timeout 5s --trace start.json -- soffice")]
pub struct Explain {
    /// End the command after this time, such as 10, 500ms or 2min, and report on it so far
    #[arg(long, value_name = "TIME", value_parser = super::common::parse_duration)]
    timeout: Option<Duration>,
    /// Write a timeline of the job, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the report to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    /// The program, and any arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROG")]
    command: Vec<OsString>,
}

/// The file is opened before the job runs, and keeps its content until there is a result.
fn open_result_file(path: &Option<PathBuf>) -> Result<Option<File>> {
    let open = |path: &PathBuf| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))
    };
    path.as_ref().map(open).transpose()
}

impl Explain {
    pub fn execute(mut self) -> Result<ExitCode> {
        let has_separator =
            std::env::args_os().rev().nth(self.command.len()).is_some_and(|it| it == "--");
        // People put the option last, and a program alone has no use for it.
        if self.command.len() == 2 && self.command[1] == "--json" && !has_separator {
            self.format.json = self.command.pop().is_some();
        }
        let has_job_option = self.timeout.is_some() || self.trace.is_some();
        match has_separator || has_job_option || self.command.len() > 1 {
            true => self.run_job()?,
            false => self.format.report_errors(|| self.inspect_program())?,
        }
        // For a job this is the tracer's status. The caller gets the command's.
        Ok(ExitCode::SUCCESS)
    }

    fn inspect_program(&self) -> Result<()> {
        crate::limits::raise_open_files();
        let explanation = explain_program(&create_context()?, &self.command[0])?;
        self.write_report(&self.open_report_file(io::stdout())?, Ok(explanation))
    }

    fn open_report_file(&self, default: impl AsFd) -> Result<File> {
        let file = open_result_file(&self.output)?;
        file.map_or_else(|| Ok(default.as_fd().try_clone_to_owned()?.into()), Ok)
    }

    fn run_job(&self) -> Result<()> {
        let (report_file, timeline) = self.format.report_errors(|| {
            let timeline = open_result_file(&self.trace)?;
            match self.format.json {
                true => Ok((self.open_report_file(io::stdout())?, timeline)),
                false => Ok((self.open_report_file(io::stderr())?, timeline)),
            }
        })?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        if self.format.json && self.output.is_none() {
            command.stdout(io::stderr());
        }
        // Whatever fails after this, the command runs and its status is the result.
        let workload = match Workload::exec_in_place(&mut command) {
            Ok(workload) => workload,
            Err(error) => {
                let error = error.context(format!("cannot run {}", self.command[0].display()));
                return self.write_report(&report_file, Err(error));
            }
        };
        crate::limits::raise_open_files();
        let options = JobOptions {
            arguments: &self.command,
            timeout: self.timeout,
            timeline: timeline.as_ref(),
        };
        explain_job(create_context, workload, &options, |explanation| {
            if let Err(error) = self.write_report(&report_file, explanation) {
                let _ = writeln!(io::stderr(), "forelink: {error:#}");
            }
        })
    }

    /// Returns the error in `explanation`, after writing it too if the report is JSON.
    fn write_report(&self, mut file: &File, explanation: Result<Explanation>) -> Result<()> {
        for warning in explanation.iter().flat_map(|explanation| &explanation.warnings) {
            let _ = writeln!(io::stderr(), "forelink: {warning}");
        }
        let text = match (&explanation, self.format.json) {
            (Ok(explanation), true) => serde_json::to_string_pretty(explanation)?,
            (Ok(explanation), false) => text::render_explanation(explanation),
            (Err(error), true) => {
                format!("{:#}", serde_json::json!({"error": format!("{error:#}")}))
            }
            (Err(_), false) => return explanation.map(drop),
        };
        if self.output.is_some() && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        match file.write_all(format!("{}\n", text.trim_end()).as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.context("cannot write the report")?,
        }
        explanation.map(drop)
    }
}
