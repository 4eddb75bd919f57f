//! Times a command on the stock loader and accelerated, in interleaved runs.

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use forelink_engine::{
    Context, Goal, Report, execute_goal, get_current_key, inspect_traced_calls, learn_dlopen_calls,
    list_cold_files, resolve_program,
};
use forelink_format::name::{CACHE_VARIABLE, HIT_REPORT, MODE_VARIABLE, REPORT_VARIABLE};
use forelink_model::{EntryKind, PrepareMode};
use forelink_record::DlopenCall;
use forelink_store::LockAttempt;
use serde::Serialize;

use crate::cold::{ColdFiles, Traffic};
use crate::gain::ActivationMode;
use crate::program::keep_calls_or_warn;
use crate::timing::{Spread, discard_io, time_command};

const WORKER_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_DURATION_MS: f64 = 3000.0;
const DEFAULT_RUN_COUNTS: std::ops::RangeInclusive<f64> = 5.0..=500.0;

pub struct BenchmarkOptions<'a> {
    pub arguments: &'a [OsString],
    pub is_cold: bool,
    pub inherits: bool,
    pub run_count: Option<usize>,
    /// Called with the result of each preparation, for its warnings.
    pub print_warnings: fn(&Report),
}

#[derive(Serialize)]
pub struct BenchmarkReport {
    /// `enable` or `run`.
    pub way_in: &'static str,
    pub inherit: bool,
    pub runs: usize,
    /// Why the command's own start is not accelerated, if it is not.
    pub miss: Option<String>,
    /// The kind of entry that the start uses, and why it has no snapshot.
    pub kind: Option<EntryKind>,
    pub declined: Option<String>,
    /// How many starts the command makes, its own included. Null without ptrace.
    pub start_count: Option<u64>,
    pub stock_ms: Spread,
    pub accelerated_ms: Spread,
    /// Over the pairs of consecutive runs.
    pub speedup: Spread,
    pub gains: bool,
    /// With `--cold`.
    pub stock_read: Option<Traffic>,
    pub accelerated_read: Option<Traffic>,
    /// The command's `dlopen` calls.
    pub loads: Vec<DlopenCall>,
    pub warnings: Vec<String>,
}

/// The stock and the accelerated run: each one's time in milliseconds, and what it read.
type Round = [(f64, Option<Traffic>); 2];

struct Benchmark<'a> {
    context: &'a Context,
    options: &'a BenchmarkOptions<'a>,
    mode: ActivationMode,
}

impl Benchmark<'_> {
    fn create_command(&self, prefix: &[OsString], mode_value: &str) -> Command {
        let arguments = [prefix, self.options.arguments].concat();
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]).env(MODE_VARIABLE, mode_value);
        discard_io(command.env(CACHE_VARIABLE, self.context.store.path()));
        command
    }

    fn create_stock_command(&self) -> Command {
        self.create_command(&[], "off")
    }

    fn create_accelerated_command(&self) -> Result<Command> {
        let launcher = std::env::current_exe()?.into();
        let prefix = match self.mode {
            ActivationMode::Enable => vec![],
            ActivationMode::Run => vec![launcher, "run".into(), "--".into()],
            ActivationMode::Inherit => {
                vec![launcher, "run".into(), "--inherit".into(), "--".into()]
            }
        };
        // This starts no worker, and all that it can use has been prepared.
        Ok(self.create_command(&prefix, "cached"))
    }

    /// Runs the command once, and prepares the starts and `dlopen` calls that the mode covers.
    /// Returns the calls of all its processes, and sets `start_count`.
    fn learn_job(&self, start_count: &mut Option<u64>) -> Result<Vec<DlopenCall>> {
        let (context, mut calls) = (self.context, Vec::new());
        let mut starts =
            forelink_learn::trace_dlopen_calls(&mut self.create_stock_command(), &context.loaders)?;
        *start_count = Some(starts.iter().map(|(_, profile)| profile.start_count).sum());
        let advance_progress = (context.create_progress)("preparing", starts.len());
        for (index, (key, profile)) in starts.iter_mut().enumerate() {
            if index == 0 {
                // The recipe has the name that the user gave, which survives an upgrade.
                let (program, _) = resolve_program(&self.options.arguments[0])?;
                if program.canonicalize().is_ok_and(|real_path| real_path == key.program) {
                    key.program = std::path::absolute(program)?;
                }
            }
            if (index == 0 || self.mode != ActivationMode::Run) && key.program.exists() {
                learn_dlopen_calls(context, key, profile)?;
            }
            calls.extend(inspect_traced_calls(context, key, &profile.dlopen_sequences)?);
            advance_progress();
        }
        let apply_limit = Goal::Prepare(&[], PrepareMode::default());
        (self.options.print_warnings)(&execute_goal(context, apply_limit));
        self.confirm_hits(&mut calls)?;
        Ok(calls)
    }

    /// Runs the command accelerated, to see that the `calls` which should hit do.
    fn confirm_hits(&self, calls: &mut [DlopenCall]) -> Result<()> {
        if calls.iter().all(|call| call.miss.is_some()) {
            return Ok(());
        }
        // With a pipe, this would wait for any daemon that the command leaves behind.
        let (mut file, mut report) = (tempfile::tempfile()?, Vec::new());
        let mut command = self.create_accelerated_command()?;
        command.stderr(Stdio::from(file.try_clone()?)).env(REPORT_VARIABLE, "dlopen").status()?;
        file.rewind()?;
        file.read_to_end(&mut report)?;
        let report = String::from_utf8_lossy(&report);
        let hits =
            Vec::from_iter(report.lines().filter_map(|it| Some(it.split_once(HIT_REPORT)?.1)));
        for call in calls.iter_mut().filter(|it| !hits.iter().any(|&hit| it.path.ends_with(hit))) {
            call.miss.get_or_insert_with(|| "learned, but its process reported no hit".into());
        }
        Ok(())
    }

    fn time_rounds(&self, cold: Option<&ColdFiles>) -> Result<Vec<Round>> {
        let mut commands = [self.create_stock_command(), self.create_accelerated_command()?];
        let mut time_round = |round: usize| {
            let mut results = [None, None];
            for index in [round % 2, 1 - round % 2] {
                let mut run = || time_command(&mut commands[index]);
                results[index] = Some(match cold {
                    Some(files) => files.measure(run).map(|(result, read)| (result, Some(read)))?,
                    None => (run()?, None),
                });
            }
            let results = results.map(|result| result.expect("both commands have run"));
            let [stock, accelerated] = results.map(|((_, status), _)| status);
            ensure!(
                stock == accelerated,
                "the runs ended differently ({stock}, then {accelerated}); is the command repeatable?"
            );
            Ok(results.map(|((ms, _), read)| (ms, read)))
        };
        time_round(0)?;
        let [(stock_ms, _), (accelerated_ms, _)] = time_round(1)?;
        let fitting_count = (DEFAULT_DURATION_MS / (stock_ms + accelerated_ms))
            .clamp(*DEFAULT_RUN_COUNTS.start(), *DEFAULT_RUN_COUNTS.end());
        let run_count = self.options.run_count.unwrap_or(fitting_count as usize);
        let advance_progress = (self.context.create_progress)("timing", run_count);
        (0..run_count).map(time_round).inspect(|_| advance_progress()).collect()
    }
}

/// Waits until a worker of an earlier `run` has finished, and keeps others from building meanwhile.
fn run_without_workers<T>(
    context: &Context,
    warnings: &mut Vec<String>,
    work: impl FnOnce() -> T,
) -> T {
    let progress = (context.create_progress)("waiting for the background worker", 1);
    let lock = context.store.locks().lock_worker(WORKER_TIMEOUT);
    drop(progress);
    if matches!(lock, LockAttempt::Busy) {
        warnings.push(format!(
            "a background worker was still busy after {WORKER_TIMEOUT:?} and may have affected the \
             times; run `bench` again when the machine is idle"
        ));
    }
    let result = work();
    drop(lock);
    context.store.locks().remove_idle_file();
    result
}

pub fn run_benchmark(context: &Context, options: &BenchmarkOptions) -> Result<BenchmarkReport> {
    let name = &options.arguments[0];
    let (program, _) = resolve_program(name).with_context(|| name.display().to_string())?;
    let prepared = execute_goal(context, Goal::EnsureCurrent(&get_current_key(&program)?));
    (options.print_warnings)(&prepared);
    let row = &prepared.rows[0];
    let miss = row.reason.clone().filter(|_| row.kind.is_none());
    let mode = match options.inherits {
        true => ActivationMode::Inherit,
        false => ActivationMode::get_default(context),
    };
    let benchmark = Benchmark { context, options, mode };

    let list_files = || {
        let mut command = Command::new(name);
        ColdFiles::open(list_cold_files(
            context,
            discard_io(command.args(&options.arguments[1..])),
        )?)
    };
    let cold = options.is_cold.then(list_files).transpose()?;
    let (mut start_count, mut warnings) = (None, Vec::new());
    let loads = keep_calls_or_warn(benchmark.learn_job(&mut start_count), &mut warnings);
    let rounds =
        run_without_workers(context, &mut warnings, || benchmark.time_rounds(cold.as_ref()))?;

    let speedup = Spread::from_samples(rounds.iter().map(|[stock, other]| stock.0 / other.0));
    let [stock_ms, accelerated_ms] =
        [0, 1].map(|index| Spread::from_samples(rounds.iter().map(|round| round[index].0)));
    let [stock_read, accelerated_read] =
        [0, 1].map(|index| Traffic::median(rounds.iter().filter_map(|round| round[index].1)));
    ensure!(
        stock_read.is_none_or(|read| read.bytes > 0),
        "nothing was read from a disk: the files are in memory for good, on a network, or \
         mapped by a running program"
    );
    let covers_children = mode != ActivationMode::Run && start_count.is_some_and(|count| count > 1);
    Ok(BenchmarkReport {
        way_in: if mode == ActivationMode::Enable { "enable" } else { "run" },
        inherit: options.inherits,
        runs: rounds.len(),
        gains: (miss.is_none() || covers_children) && speedup.low > 1.0,
        miss,
        kind: row.kind,
        declined: row.declined.clone(),
        start_count,
        stock_ms,
        accelerated_ms,
        speedup,
        stock_read,
        accelerated_read,
        loads,
        warnings,
    })
}
