//! Explains one start without running any of the program's code.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context as _, Result};
use forelink_engine::{
    Context, ServingStore, find_serving_store, get_current_key, list_learned_calls, resolve_program,
};
use forelink_format::Reason;
use forelink_format::name::MODE_VARIABLE;
use forelink_model::{EntryKind, StartKey};
use forelink_record::{DlopenCall, LoaderCost, PlanSize, Program, find_page_plan, loader_cost};
use forelink_store::Store;
use serde::Serialize;

use crate::job_report::JobReport;
use crate::timing::{Spread, time_command};

/// The report of `explain`.
#[derive(Serialize)]
pub struct Explanation {
    pub program: String,
    /// Whether the given name is a script. `program` is then its interpreter.
    pub script: bool,
    #[serde(flatten)]
    pub status: StartStatus,
    pub fixed: bool,
    /// Whether the hit is from bindings, and not from a snapshot.
    pub portable: bool,
    /// For an ordinary user on an enabled system. All else is then about `forelink run`.
    pub plain_start: Option<StartStatus>,
    pub cost: Option<Cost>,
    /// The job's `dlopen` calls if it was run, and otherwise those that were learned.
    pub loads: Vec<DlopenCall>,
    pub plan: Option<PagePlan>,
    /// Why there is no plan, if there should be one.
    pub plan_error: Option<String>,
    pub job: Option<JobReport>,
    /// What is missing from the report, and why.
    pub warnings: Vec<String>,
}

/// Whether a start hits in one cache.
#[derive(Clone, Serialize)]
pub struct StartStatus {
    pub hit: bool,
    pub kind: Option<EntryKind>,
    pub reason: Option<String>,
    /// Why there is no snapshot, if bindings stand in for one.
    pub declined: Option<String>,
    /// The cache that this is about, if that is not the user's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<String>,
    #[serde(skip)]
    pub(crate) miss_reason: Option<Reason>,
    #[serde(skip)]
    is_fixed: bool,
}

impl StartStatus {
    pub(crate) fn from_miss(reason: String) -> StartStatus {
        let (hit, kind, declined, miss_reason, is_fixed) = Default::default();
        StartStatus {
            hit,
            kind,
            reason: Some(reason),
            declined,
            cache: None,
            miss_reason,
            is_fixed,
        }
    }

    fn new(start: forelink_engine::Explanation) -> StartStatus {
        StartStatus {
            hit: start.miss.is_none(),
            kind: start.kind,
            declined: start.declined.filter(|_| start.miss.is_none()),
            reason: start.miss,
            cache: None,
            miss_reason: start.miss_reason,
            is_fixed: start.is_fixed,
        }
    }

    /// Returns the cache that `run` uses, the status there, and the status in root's cache if plain
    /// starts read that.
    pub(crate) fn inspect(
        context: &Context,
        key: &StartKey,
    ) -> (Store, StartStatus, Option<StartStatus>) {
        let ServingStore { store, start, direct_start } = find_serving_store(context, key);
        let cache =
            (store.path() != context.store.path()).then(|| store.path().display().to_string());
        (
            store,
            StartStatus { cache, ..StartStatus::new(start) },
            direct_start.map(StartStatus::new),
        )
    }

    pub fn is_in_system_cache(&self) -> bool {
        self.cache.as_deref() == Some(forelink_format::name::SYSTEM_CACHE)
    }

    /// Whether it misses only for want of a current entry.
    pub fn can_be_prepared(&self) -> bool {
        self.miss_reason.is_some_and(Reason::needs_rebuild)
    }

    fn add_advice(&mut self, recording: &Result<LoaderCost>, advice: &str) {
        match (&mut self.reason, self.miss_reason, recording) {
            // Preparing would fail as this recording did.
            (Some(text), Some(Reason::NotPrepared), Err(error)) => *text = format!("{error:#}"),
            (Some(text), Some(reason), _) if reason.needs_rebuild() => *text += advice,
            _ => {}
        }
    }
}

#[derive(Serialize)]
pub struct PagePlan {
    #[serde(flatten)]
    pub size: PlanSize,
    /// Estimates of the time that reading it takes.
    pub emmc_ms: f64,
    pub network_disk_ms: f64,
}

impl PagePlan {
    fn new(size: PlanSize) -> PagePlan {
        let (requests, megabytes) = (size.requests as f64, size.bytes as f64 / 1e6);
        // 0.3 ms a request and 100 MB/s; 1 ms a request, 16 at a time, and 250 MB/s.
        let emmc_ms = requests * 0.3 + megabytes * 10.0;
        PagePlan { size, emmc_ms, network_disk_ms: (requests / 16.0).max(megabytes * 4.0) + 1.0 }
    }
}

#[derive(Serialize)]
pub struct Cost {
    /// Of all starts in the job if it was run, and otherwise of the program's.
    pub loader_ms: f64,
    /// Of the whole job if it was run, and otherwise of an idle process plus the loader.
    pub total_ms: f64,
    pub ran_command: bool,
    pub loader_share: f64,
    /// Of one start of the program.
    pub objects: Vec<ObjectTime>,
}

#[derive(Serialize)]
pub struct ObjectTime {
    pub path: String,
    pub ms: f64,
}

pub(crate) fn list_object_times(cost: &LoaderCost) -> Vec<ObjectTime> {
    let times = cost.objects.iter().map(|(path, time)| ObjectTime {
        path: path.display().to_string(),
        ms: time.as_secs_f64() * 1e3,
    });
    times.collect()
}

/// Returns the time of a process that exits before its `main`.
fn time_idle_process() -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["run", ""]).env(MODE_VARIABLE, "off");
    let times: Result<Vec<_>> = (0..3).map(|_| Ok(time_command(&mut command)?.0)).collect();
    Ok(Spread::from_samples(times?).low)
}

impl Explanation {
    /// Returns the parts that do not depend on a job, and the recording of the loader's time.
    pub(crate) fn new(
        context: &Context,
        key: &StartKey,
        script: bool,
    ) -> (Explanation, Result<LoaderCost>) {
        let (store, mut status, mut plain_start) = StartStatus::inspect(context, key);
        let recording =
            context.find_recipe_loader(&store, key).and_then(|it| loader_cost(key, &it));
        status.add_advice(&recording, "; run `forelink prepare` for it");
        if let Some(status) = &mut plain_start {
            status.add_advice(&recording, "; run `forelink prepare` for it as root");
        }
        let plan = find_page_plan(store.path(), key);
        let plan_error = plan.as_ref().err().filter(|_| Program::open(&key.program).is_ok());
        let explanation = Explanation {
            program: key.program.display().to_string(),
            script,
            fixed: status.is_fixed,
            portable: status.kind == Some(EntryKind::Bindings),
            status,
            plain_start,
            cost: None,
            loads: Vec::new(),
            plan_error: plan_error.map(ToString::to_string),
            plan: plan.ok().flatten().map(|plan| PagePlan::new(plan.size)),
            job: None,
            warnings: Vec::new(),
        };
        (explanation, recording)
    }
}

/// Seeing `dlopen` calls takes ptrace. The rest of a report is of use without them.
pub(crate) fn keep_calls_or_warn(
    calls: Result<Vec<DlopenCall>>,
    warnings: &mut Vec<String>,
) -> Vec<DlopenCall> {
    calls.unwrap_or_else(|error| {
        warnings.push(format!("dlopen is left out: {error:#}"));
        Vec::new()
    })
}

pub fn explain_program(context: &Context, name: &OsStr) -> Result<Explanation> {
    let (program, is_script) = resolve_program(name).with_context(|| name.display().to_string())?;
    let key = &get_current_key(&program)?;
    let (mut explanation, recording) = Explanation::new(context, key, is_script);
    if Program::open(&key.program).is_ok() {
        let calls = list_learned_calls(context, key);
        explanation.loads = keep_calls_or_warn(calls, &mut explanation.warnings);
    }
    explanation.cost = recording.ok().and_then(|cost| {
        let loader_ms = cost.total.as_secs_f64() * 1e3;
        let total_ms = time_idle_process().ok()? + loader_ms;
        let (loader_share, objects) = (loader_ms / total_ms, list_object_times(&cost));
        Some(Cost { loader_ms, total_ms, ran_command: false, loader_share, objects })
    });
    Ok(explanation)
}
