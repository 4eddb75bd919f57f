//! From one traced run to the times of an untraced one, each program's cache status, and the gain.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use forelink_engine::{Context, inspect_traced_calls};
use forelink_format::Reason;
use forelink_model::EntryKind;
use forelink_record::{DlopenCall, LinkWork, LoaderTrust, Program, loader_cost, run_in_directory};
use serde::Serialize;

use crate::accounts::{LoadTrace, ProgramTrace};
use crate::gain::{ActivationMode, CostModel, Gain, JobSavings, estimate_gains};
use crate::job::JobRun;
use crate::program::{ObjectTime, StartStatus, keep_calls_or_warn, list_object_times};
use crate::sampler::get_processor_count;

/// A program whose starts take this share of the job's processor time is also recorded, which gives
/// the loader's time by library and shows whether a snapshot would be declined.
const MIN_RECORDED_SHARE: f64 = 0.02;
/// A recording takes the best of several rounds. What the traced starts take beyond this multiple of
/// it comes from a cold page cache, or from other processes that run during the stops.
const MAX_LOADER_RATIO: f64 = 1.1;
/// A shorter constructor time is within the error of the tracer's overhead.
const MIN_CONSTRUCTOR_MS: f64 = 0.05;

/// Times are in milliseconds, and are estimates for an untraced run on the stock loader.
#[derive(Serialize)]
pub struct JobReport {
    /// Both are null if the command was detached before it ended.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub process_count: usize,
    pub start_count: u64,
    /// The job's duration. After a timeout, `waiting_ms` is not part of it.
    pub stock_ms: f64,
    /// These are shares of that duration.
    pub loader_ms: f64,
    pub dlopen_ms: f64,
    pub constructors_ms: f64,
    pub waiting_ms: f64,
    /// The time spent only on reads from storage, which `stock_ms` leaves out.
    pub storage_ms: f64,
    /// The duration of the traced run, and the inputs of the correction.
    pub traced_ms: f64,
    pub stop_count: u64,
    pub stop_overhead_ms: f64,
    pub machine_factor: f64,
    /// The one with the most time in the loader comes first.
    pub programs: Vec<ProgramReport>,
    /// That of the recommended mode.
    pub gain: Gain,
    pub gains: Vec<Gain>,
}

/// Times are sums over all of the program's starts and threads.
#[derive(Serialize)]
pub struct ProgramReport {
    pub program: String,
    pub variables: Vec<String>,
    pub start_count: u64,
    #[serde(flatten)]
    pub status: StartStatus,
    pub plain_start: Option<StartStatus>,
    /// Why the loader's time is missing for some or all starts.
    pub unmeasured: Option<String>,
    pub library_count: usize,
    pub cpu_ms: f64,
    pub loader_ms: f64,
    pub dlopen_ms: f64,
    pub constructors_ms: f64,
    /// What hits would save, before the cost of `run`.
    pub saved_ms: f64,
    /// The loader's time for each library in one start, if the program was recorded.
    pub objects: Vec<ObjectTime>,
    pub loads: Vec<DlopenCall>,
    /// The slowest come first.
    pub constructors: Vec<ObjectTime>,
    /// The libraries of the start in which no code ran between the constructors and destructors.
    pub unused_libraries: Vec<String>,
}

struct Analyzer<'a> {
    context: &'a Context,
    run: &'a JobRun,
    model: CostModel,
    job_cpu_ms: f64,
    /// The part of `job_cpu_ms` that exceeds [`MAX_LOADER_RATIO`].
    excess_ms: f64,
    link_work: HashMap<Arc<Path>, LinkWork>,
    warnings: &'a mut Vec<String>,
}

impl Analyzer<'_> {
    fn get_link_work(&mut self, load: &LoadTrace) -> LinkWork {
        let get_work = |path: &Arc<Path>| {
            *self.link_work.entry(path.clone()).or_insert_with(|| LinkWork::read(path))
        };
        load.objects.iter().map(get_work).sum()
    }

    /// The job would do the same again, so no entry for this load would be valid for long.
    fn find_changed_file<'b>(&self, paths: impl IntoIterator<Item = &'b Path>) -> Option<String> {
        paths.into_iter().find_map(|path| {
            let Ok(metadata) = path.metadata() else {
                return Some(format!("{} was removed during the job", path.display()));
            };
            let since_epoch = Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
            (SystemTime::UNIX_EPOCH.checked_add(since_epoch)? > self.run.start_time)
                .then(|| format!("{} was created or changed during the job", path.display()))
                .filter(|_| SystemTime::UNIX_EPOCH + since_epoch <= SystemTime::now())
        })
    }

    fn estimate_replay_saving(&mut self, load: &LoadTrace) -> f64 {
        let count = load.count.max(1) as f64;
        let relocation_ms = load.relocation.get_cpu_ms() / count;
        count * self.model.estimate_replay_saving(relocation_ms, self.get_link_work(load))
    }

    /// Adds the program's `dlopen` calls to `report`, with their measured times.
    fn analyze_dlopens(&mut self, program: &ProgramTrace, report: &mut ProgramReport) {
        let sequences = &program.profile.dlopen_sequences;
        let calls = inspect_traced_calls(self.context, &program.key, sequences);
        report.loads = keep_calls_or_warn(calls, self.warnings);
        for load in &program.dlopens {
            let path = load.objects[0].display().to_string();
            let is_same =
                |it: &&mut DlopenCall| it.path == path && it.objects == load.objects.len();
            let changed_file = self.find_changed_file(load.objects.iter().map(AsRef::as_ref));
            let mut can_hit = false;
            for call in report.loads.iter_mut().filter(is_same) {
                call.ms = load.usage.get_cpu_ms() / load.count.max(1) as f64;
                call.miss = changed_file.clone().or(call.miss.take());
                can_hit |= call.is_recordable() && changed_file.is_none();
            }
            if can_hit {
                report.saved_ms += self.estimate_replay_saving(load);
            }
        }
    }

    /// Sets the status of the start, and adds what a hit would save.
    fn analyze_start(&mut self, program: &ProgramTrace, report: &mut ProgramReport) -> Result<()> {
        let (context, key, starts) = (self.context, &program.key, &program.starts);
        let paths = starts.objects.iter().map(AsRef::as_ref).chain([&*key.program]);
        ensure!(!program.is_unreachable, "its file has no path in this mount namespace");
        if let Some(reason) = self.find_changed_file(paths) {
            anyhow::bail!(reason);
        }
        let file = Program::open(&key.program)?;
        // The job has run this loader.
        let loader = &*context.loaders.get_loader(&file, LoaderTrust::Any)?;
        file.check_eligibility(loader)?;
        let is_recorded = report.loader_ms >= MIN_RECORDED_SHARE * self.job_cpu_ms;
        let inspect = || {
            let recording = is_recorded.then(|| loader_cost(key, loader));
            (StartStatus::inspect(context, key), recording)
        };
        // The job may have removed its working directory.
        let (statuses, recording) = run_in_directory(key, inspect).unwrap_or_else(|_| inspect());
        (_, report.status, report.plain_start) = statuses;
        let (status, count) = (&mut report.status, starts.count.max(1) as f64);
        // A start at which the loader failed has no objects.
        let mut kind = status.kind.or((!starts.objects.is_empty()).then_some(EntryKind::Snapshot));
        match recording {
            _ if status.miss_reason == Some(Reason::Declined) && !status.hit => kind = None,
            Some(Ok(cost)) => {
                report.objects = list_object_times(&cost);
                let limit_ms = cost.total.as_secs_f64() * 1e3 * MAX_LOADER_RATIO * count;
                let excess_ms = (report.loader_ms - limit_ms).max(0.0);
                report.loader_ms -= excess_ms;
                report.cpu_ms -= excess_ms;
                self.excess_ms += excess_ms;
            }
            Some(Err(error)) if !status.hit => {
                // Bindings need the same start, which a variable such as LD_DEBUG also rules out.
                let has_bindings = forelink_record::build_bindings(key, loader).is_ok();
                kind = has_bindings.then_some(EntryKind::Bindings);
                status.reason = Some(format!("{error:#}"));
            }
            _ => {}
        }
        report.saved_ms += match kind {
            Some(EntryKind::Snapshot) => {
                let work = self.get_link_work(starts);
                count * self.model.estimate_restore_saving(report.loader_ms / count, work)
            }
            Some(_) => self.estimate_replay_saving(starts),
            None => 0.0,
        };
        Ok(())
    }

    fn analyze_program(&mut self, program: &ProgramTrace) -> ProgramReport {
        let constructors = program.constructors.iter().map(|(path, &usage)| ObjectTime {
            path: path.display().to_string(),
            ms: usage.get_elapsed_ms(),
        });
        let mut constructors = Vec::from_iter(constructors);
        let constructors_ms = sum(constructors.iter().map(|it| it.ms));
        constructors.retain(|it| it.ms >= MIN_CONSTRUCTOR_MS * program.start_count as f64);
        constructors.sort_by(|one, other| other.ms.total_cmp(&one.ms));
        let libraries = program.starts.objects.iter().skip(1);
        let unused_libraries = libraries
            .clone()
            .filter(|&path| program.has_entered && !program.used_libraries.contains(path));
        let mut report = ProgramReport {
            program: program.key.program.display().to_string(),
            variables: program.key.variables.iter().map(|it| it.display().to_string()).collect(),
            start_count: program.start_count,
            status: StartStatus::from_miss(String::new()),
            plain_start: None,
            unmeasured: program.unmeasured_reason.clone(),
            library_count: libraries.len(),
            cpu_ms: program.usage.get_cpu_ms(),
            loader_ms: program.starts.usage.get_cpu_ms(),
            dlopen_ms: sum(program.dlopens.iter().map(|it| it.usage.get_cpu_ms())),
            constructors_ms,
            saved_ms: 0.0,
            objects: Vec::new(),
            loads: Vec::new(),
            constructors,
            unused_libraries: unused_libraries.map(|path| path.display().to_string()).collect(),
        };
        match self.analyze_start(program, &mut report) {
            Ok(()) => self.analyze_dlopens(program, &mut report),
            Err(error) => report.status = StartStatus::from_miss(format!("{error:#}")),
        }
        report
    }
}

/// Unlike `Iterator::sum`, this returns a positive zero for no values.
fn sum(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, |sum, value| sum + value)
}

/// Returns the sum of the times for which each process runs. Threads that overlap count once.
fn get_process_time_ms(run: &JobRun) -> f64 {
    let mut processes = vec![(0.0, 0.0); run.trace.process_count];
    for thread in &run.trace.threads {
        let cpu_ms = thread.usage.get_cpu_ms();
        let (serial_ms, total_ms) = &mut processes[thread.process_index];
        *serial_ms += cpu_ms * thread.serial_share;
        *total_ms += cpu_ms;
    }
    let processor_count = get_processor_count() as f64;
    sum(processes
        .iter()
        .map(|&(serial_ms, total_ms)| f64::max(serial_ms, total_ms / processor_count)))
}

pub fn create_job_report(
    context: &Context,
    run: &JobRun,
    arguments: &[OsString],
    warnings: &mut Vec<String>,
) -> Result<JobReport> {
    let traces = &run.trace.programs;
    ensure!(!traces.is_empty(), "its program cannot be traced");
    ensure!(
        run.trace.threads.iter().any(|thread| thread.usage.cpu_ns > 0),
        "this kernel has no /proc/PID/schedstat (CONFIG_SCHED_INFO)"
    );
    let (model, job_cpu_ms) =
        (run.model.choose_faster(CostModel::measure()?), get_process_time_ms(run));
    let mut analyzer = Analyzer {
        context,
        run,
        model,
        job_cpu_ms,
        excess_ms: 0.0,
        link_work: HashMap::new(),
        warnings,
    };
    let advance_progress = (context.create_progress)("explaining", traces.len());
    let programs = traces.iter().map(|trace| analyzer.analyze_program(trace));
    let mut programs: Vec<_> = programs.inspect(|_| advance_progress()).collect();

    let parallelism = run.samples.get_parallelism();
    let waiting_ms = run.samples.get_wait_time().as_secs_f64() * 1e3;
    let running_ms =
        (job_cpu_ms - analyzer.excess_ms).max(0.0) / parallelism + model.get_spawn_ms();
    let start_count: u64 = programs.iter().map(|program| program.start_count).sum();
    let savings = JobSavings {
        stock_ms: running_ms + if run.has_timed_out { 0.0 } else { waiting_ms },
        parallelism,
        first_start_ms: programs[0].saved_ms / programs[0].start_count as f64,
        all_starts_ms: sum(programs.iter().map(|program| program.saved_ms)),
        child_start_count: start_count - 1,
    };
    let (gain, gains) =
        estimate_gains(ActivationMode::get_default(context), &savings, model, arguments);
    let get_linking_ms = |program: &ProgramReport| program.loader_ms + program.dlopen_ms;
    programs.sort_by(|one, other| get_linking_ms(other).total_cmp(&get_linking_ms(one)));
    let get_share = |get_ms: fn(&ProgramReport) -> f64| {
        (sum(programs.iter().map(get_ms)) / parallelism).min(savings.stock_ms)
    };
    Ok(JobReport {
        exit_code: run.status.and_then(|status| status.code()),
        signal: run.status.and_then(|status| status.signal()),
        timed_out: run.has_timed_out,
        process_count: run.trace.process_count,
        start_count,
        stock_ms: savings.stock_ms,
        loader_ms: get_share(|program| program.loader_ms),
        dlopen_ms: get_share(|program| program.dlopen_ms),
        constructors_ms: get_share(|program| program.constructors_ms),
        waiting_ms,
        storage_ms: run.samples.storage_time.as_secs_f64() * 1e3,
        traced_ms: run.traced_time.as_secs_f64() * 1e3,
        stop_count: run.trace.threads.iter().map(|thread| thread.usage.stop_count).sum(),
        stop_overhead_ms: sum(run.trace.threads.iter().map(|it| it.usage.overhead_ns as f64 / 1e6)),
        machine_factor: model.machine_factor,
        programs,
        gain,
        gains,
    })
}
