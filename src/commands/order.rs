//! `forelink order`: record first calls, print a linker's file for them, and check the link.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, ValueEnum};
use forelink_order::{
    Binary, Layout, Linker, MergedFunction, Recording, RecordingOutput, SYSTEM_DEBUG_DIRECTORY,
    Verdict,
};
use forelink_trace::{Signal, Workload};

use crate::output::{Format, table};

/// Put the functions that a program calls at its start on few pages
#[derive(Args)]
#[command(after_help = "Example, for a program compiled with -ffunction-sections:
  forelink order record -o start.order -- ./app --version
  forelink order emit --linker bfd start.order > order.ld
  cc -o app *.o -Wl,-T,order.ld
  forelink order check start.order ./app")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Only this program or library, by file name; may be repeated
    #[arg(long = "object", value_name = "NAME", global = true)]
    objects: Vec<String>,
    /// Look for separate debug files here, besides /usr/lib/debug; may be repeated
    #[arg(long = "debug-dir", value_name = "DIR", global = true)]
    debug_directories: Vec<PathBuf>,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command, and note the order in which it first calls each function
    #[command(after_help = "Example:\n  forelink order record -o start.order -- ./app input.txt")]
    Record {
        /// Where to write the recording
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// The command, which keeps its own input, output and exit status
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Merge recordings, and print the file that a linker takes
    #[command(after_help = "Example:\n  forelink order emit --linker lld *.order > order.txt")]
    Emit {
        /// The linker that will read it
        #[arg(long, value_parser = linker_parser())]
        linker: Linker,
        /// Only this build's functions, with the hashes that their names have there
        #[arg(long = "for", value_name = "PROG")]
        program: Option<PathBuf>,
        /// Recordings
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Count the pages that the recorded functions span in a linked program or library
    #[command(after_help = "Example:\n  forelink order check --require start.order ./app")]
    Check {
        /// Fail when the link ordered nothing
        #[arg(long)]
        require: bool,
        /// The page size of the kernel that will run it; aarch64 has all three
        #[arg(long, value_name = "SIZE", default_value = "4K", ignore_case = true)]
        page_size: PageSize,
        #[command(flatten)]
        format: Format,
        /// Recordings
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The program or library to measure
        #[arg(value_name = "PROG")]
        program: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum PageSize {
    #[value(name = "4K", alias = "4096")]
    Small = 4 << 10,
    #[value(name = "16K", alias = "16384")]
    Medium = 16 << 10,
    #[value(name = "64K", alias = "65536")]
    Large = 64 << 10,
}

const LINKERS: [(&str, Linker, &str); 4] = [
    ("bfd", Linker::Bfd, "GNU ld: link with -Wl,-T,FILE"),
    ("gold", Linker::Gold, "link with -Wl,--section-ordering-file,FILE"),
    ("lld", Linker::Lld, "also rust-lld: link with -Wl,--symbol-ordering-file,FILE"),
    ("mold", Linker::Mold, "first merge the objects: ld -r -T FILE -o all.o *.o"),
];

fn linker_parser() -> impl TypedValueParser<Value = Linker> {
    PossibleValuesParser::new(LINKERS.map(|(name, _, usage)| PossibleValue::new(name).help(usage)))
        .map(|chosen| LINKERS.iter().find(|it| it.0 == chosen).expect("clap checked it").1)
}

impl Arguments {
    pub fn execute(mut self) -> Result<ExitCode> {
        self.debug_directories.push(SYSTEM_DEBUG_DIRECTORY.into());
        match &self.action {
            Action::Record { output, command } => self.record(output, command),
            Action::Emit { linker, program, files } => {
                let order = match program {
                    None => self.merge(files, None)?.into_iter().map(|it| it.function).collect(),
                    Some(program) => {
                        let binary = Binary::open(program, &self.debug_directories)?;
                        forelink_order::respell(&self.merge(files, Some(&binary))?, &binary)?
                    }
                };
                match io::stdout().write_all(forelink_order::emit(&order, *linker).as_bytes()) {
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
                    _ => Ok(ExitCode::SUCCESS),
                }
            }
            Action::Check { require, page_size, format, files, program } => {
                let binary = Binary::open(program, &self.debug_directories)?;
                let order = self.merge(files, Some(&binary))?;
                let layout = forelink_order::check(&order, &binary, *page_size as u64)?;
                format.print(&layout, describe)?;
                Ok(u8::from(*require && layout.verdict == Verdict::NotOrdered).into())
            }
        }
    }

    fn record(&self, path: &Path, arguments: &[OsString]) -> Result<ExitCode> {
        let mut output = RecordingOutput::open(path)?;
        let describe_failure = || format!("cannot record {}", arguments[0].display());
        let workload = Workload::exec_in_place(Command::new(&arguments[0]).args(&arguments[1..]))
            .with_context(describe_failure)?;
        // A message that cannot be printed must not keep the status from being set.
        let print = |message: &str| drop(writeln!(io::stderr(), "forelink: {message}"));
        let mut store = |recording: Recording| {
            if let Err(error) = output.write(&recording) {
                print(&format!("{error:#}"));
                return false;
            }
            let call_counts = recording.objects.iter().map(|object| object.calls.len());
            let file_count = call_counts.clone().filter(|&count| count > 0).count();
            let call_count: usize = call_counts.sum();
            print(&format!(
                "wrote {} (functions: {call_count}, files: {file_count})",
                path.display()
            ));
            forelink_order::advice(&[recording], &self.objects)
                .iter()
                .take(5)
                .for_each(|it| print(it));
            true
        };
        let status =
            forelink_order::record(workload, &self.objects, &self.debug_directories, &mut store)
                .with_context(describe_failure)?;
        if status.and_then(|status| status.signal()) == Some(Signal::SIGTRAP as i32) {
            print(
                "it died of SIGTRAP. If it copies its own code, it copied the breakpoints too: \
                 use --object to leave that file out",
            );
        }
        // This is the tracer's status. The caller gets the command's.
        Ok(ExitCode::SUCCESS)
    }

    /// Without --object, a recorded file that has the name of `binary` is the one meant.
    fn merge(&self, files: &[PathBuf], binary: Option<&Binary>) -> Result<Vec<MergedFunction>> {
        let recordings: Vec<_> =
            files.iter().map(|file| Recording::load(file)).collect::<Result<_>>()?;
        let recorded = |name: &&str| {
            recordings.iter().all(|run| run.objects.iter().any(|object| object.is_named(name)))
        };
        match binary.map(Binary::file_name).filter(recorded) {
            Some(name) if self.objects.is_empty() => {
                forelink_order::merge(&recordings, &[name.into()])
            }
            _ => forelink_order::merge(&recordings, &self.objects),
        }
    }
}

fn describe(layout: &Layout) -> String {
    let row =
        |what: &str, hot: usize, all: usize| vec![what.into(), hot.to_string(), all.to_string()];
    let rows = [
        row("functions", layout.hot_functions, layout.all_functions),
        row(&format!("{} KiB pages", layout.page_size >> 10), layout.hot_pages, layout.all_pages),
    ];
    let mut text = table(&["", "hot", "all"], rows);
    text += &format!("Pages that the best link would span: {}.\n", layout.best_pages);
    if layout.missing_functions > 0 {
        text += &format!("Recorded functions that it lacks: {}.\n", layout.missing_functions);
    }
    text += match layout.verdict {
        Verdict::Ordered => "The link is ordered: a new order would gain little or nothing.",
        Verdict::PartlyOrdered => "The link is partly ordered.",
        Verdict::NotOrdered => "The link ordered nothing, or next to nothing.",
    };
    layout.advice.iter().fold(text, |text, advice| text + "\n- " + advice)
}
