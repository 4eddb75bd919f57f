//! Runs a job once under the tracer, with its sampler and its timeout.

use std::ffi::OsString;
use std::fs::File;
use std::process::ExitStatus;
use std::sync::mpsc;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result};
use forelink_engine::{Context, get_current_key, resolve_program};
use forelink_trace::Workload;

use crate::accounts::{Accounts, JobTrace};
use crate::gain::CostModel;
use crate::job_report::create_job_report;
use crate::observer::Profiler;
use crate::program::{Cost, Explanation, list_object_times};
use crate::sampler::{Samples, sample_threads};
use crate::timeline::Timeline;
use crate::timeout::Timeout;

pub struct JobOptions<'a> {
    pub arguments: &'a [OsString],
    pub timeout: Option<Duration>,
    /// The file that the timeline is written to.
    pub timeline: Option<&'a File>,
}

/// One run of a job.
pub struct JobRun {
    pub trace: JobTrace,
    pub samples: Samples,
    /// As measured just before the run.
    pub model: CostModel,
    pub start_time: SystemTime,
    pub traced_time: Duration,
    /// `None` if the command had to be detached.
    pub status: Option<ExitStatus>,
    pub has_timed_out: bool,
}

fn join_thread<T>(handle: ScopedJoinHandle<T>) -> T {
    handle.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

fn run_job(
    context: &Context,
    workload: Workload,
    timeout: Option<&Timeout>,
    records_slices: bool,
) -> Result<JobRun> {
    let (model, (sender, receiver)) = (CostModel::measure()?, mpsc::channel());
    thread::scope(|scope| {
        let accounts = Accounts::new(sender, records_slices);
        let mut profiler = Profiler::new(accounts, &context.loaders, timeout);
        let sampler = thread::Builder::new().spawn_scoped(scope, || sample_threads(receiver))?;
        let (start_time, start_instant) = (SystemTime::now(), Instant::now());
        let status = workload.follow(&mut profiler)?;
        let traced_time = start_instant.elapsed();
        let trace = profiler.accounts.finish_trace();
        Ok(JobRun {
            trace,
            samples: join_thread(sampler),
            model,
            start_time,
            traced_time,
            status,
            has_timed_out: timeout.is_some_and(Timeout::has_expired),
        })
    })
}

fn write_timeline(run: &JobRun, file: &File) -> Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let timeline = Timeline {
        slices: run.trace.slices.as_deref().unwrap_or_default(),
        programs: &run.trace.programs,
        waits: &run.samples.waits,
    };
    Ok(timeline.write_json(file)?)
}

fn create_explanation(
    context: &Context,
    workload: Workload,
    options: &JobOptions,
    timeout: Option<&Timeout>,
) -> Result<Explanation> {
    // The job may remove its own program. If there is none, the command's process reports that.
    let name = &options.arguments[0];
    let program = resolve_program(name).with_context(|| name.display().to_string());
    let run = run_job(context, workload, timeout, options.timeline.is_some());
    let first_program = run.as_ref().ok().and_then(|run| run.trace.programs.first());
    let is_script = program.as_ref().is_ok_and(|&(_, is_script)| is_script);
    let key = match (program, first_program) {
        (Err(_), Some(traced)) => traced.key.clone(),
        (program, _) => get_current_key(&program?.0)?,
    };
    let (mut explanation, recording) = Explanation::new(context, &key, is_script);
    let warnings = &mut explanation.warnings;
    let report = run.and_then(|run| {
        if let Some(Err(error)) = options.timeline.map(|file| write_timeline(&run, file)) {
            warnings.push(format!("cannot write the --trace file: {error:#}"));
        }
        create_job_report(context, &run, options.arguments, warnings)
    });
    match report {
        Ok(job) => {
            explanation.loads = job.programs.iter().flat_map(|it| it.loads.clone()).collect();
            explanation.cost = Some(Cost {
                loader_ms: job.loader_ms,
                total_ms: job.stock_ms,
                ran_command: true,
                loader_share: job.loader_ms / job.stock_ms,
                objects: recording.as_ref().map(list_object_times).unwrap_or_default(),
            });
            explanation.job = Some(job);
        }
        Err(error) => warnings.push(format!("the job is not measured: {error:#}")),
    }
    Ok(explanation)
}

/// Follows `workload`, which must be in place, and passes the result to `print_report` before the
/// caller can see the command's exit status. The timeout also applies to a command that is untraced.
pub fn explain_job(
    create_context: impl FnOnce() -> Result<Context> + Send,
    workload: Workload,
    options: &JobOptions,
    print_report: impl FnOnce(Result<Explanation>) + Send,
) -> Result<()> {
    let explain = |workload, timeout| {
        create_context().and_then(|it| create_explanation(&it, workload, options, timeout))
    };
    let Some(duration) = options.timeout else {
        print_report(explain(workload, None));
        return Ok(());
    };
    let timeout = Timeout::new(workload.get_pid(), duration)?;
    let release_command = workload.create_releaser()?;
    thread::scope(|scope| {
        let watchdog = thread::Builder::new().spawn_scoped(scope, || timeout.enforce())?;
        // The end of this thread releases the command's status, and all that is still attached.
        let trace_job = || {
            let explanation = explain(workload, Some(&timeout));
            if timeout.has_expired() {
                join_thread(watchdog);
            }
            print_report(explanation);
        };
        join_thread(thread::Builder::new().spawn_scoped(scope, trace_job)?);
        release_command();
        Ok(())
    })
}
