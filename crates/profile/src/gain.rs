//! The time that each activation mode would save a job, and which one to recommend.
//!
//! The stock loader's times are measured. What replaces them is modelled, and scaled to this machine
//! by the speed of the kernel operations that a restore consists of.

use std::ffi::OsString;
use std::fs::File;
use std::ptr::null_mut;

use anyhow::Result;
use forelink_check::arch::page_size;
use forelink_check::start::PROGRAM_LINK;
use forelink_engine::Context;
use forelink_record::LinkWork;
use forelink_record::{INHERIT_MS, LAUNCH_MS};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use serde::Serialize;

use crate::sampler::get_thread_cpu_time;
use crate::timing::Spread;

/// Below either of these, no command is recommended.
const MIN_SPEEDUP: f64 = 1.05;
const MIN_SAVED_MS: f64 = 0.5;
/// `--inherit` is visible to the children, so it must beat plain `run` by this factor.
const MIN_INHERIT_ADVANTAGE: f64 = 1.02;

// These times are those of the machine that the model of a restore describes.
/// One round of [`CostModel::measure`].
const REFERENCE_ROUND_MS: f64 = 0.0335;
/// The `fork` and `execve` of the command, which precede the trace.
const SPAWN_MS: f64 = 0.3;
/// Replaying bindings in place of the relocation of a load.
const REPLAY_OBJECT_MS: f64 = 0.04;
const REPLAY_PAGE_MS: f64 = 0.004;
const REPLAY_LOOKUP_MS: f64 = 0.00002;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivationMode {
    Run,
    Inherit,
    /// Plain starts on an enabled system.
    Enable,
}

impl ActivationMode {
    /// Returns the mode that reads the context's cache and needs no option.
    pub(crate) fn get_default(context: &Context) -> ActivationMode {
        match forelink_install::state() {
            forelink_install::State::Enabled if context.read_only_stores.is_empty() => Self::Enable,
            _ => Self::Run,
        }
    }
}

#[derive(Clone, Copy)]
pub struct CostModel {
    /// This machine's time for a kernel operation, over the reference machine's.
    pub machine_factor: f64,
}

impl CostModel {
    /// Times what a restore does for each library: open, map, write to some pages, and unmap.
    pub fn measure() -> Result<CostModel> {
        const PAGE_COUNT: usize = 8;
        let (page, protection) = (page_size() as usize, ProtFlags::READ | ProtFlags::WRITE);
        let time_round = |_| {
            let start = get_thread_cpu_time();
            let file = File::from(rustix::fs::open(
                PROGRAM_LINK,
                rustix::fs::OFlags::CLOEXEC,
                rustix::fs::Mode::empty(),
            )?);
            // SAFETY: the mapping is new and private, and this executable is longer than it.
            unsafe {
                let size = PAGE_COUNT * page;
                let base = mmap(null_mut(), size, protection, MapFlags::PRIVATE, &file, 0)?;
                (0..size).step_by(page).for_each(|it| base.cast::<u8>().add(it).write_volatile(0));
                munmap(base, size)?;
            }
            Ok((get_thread_cpu_time() - start).as_secs_f64() * 1e3)
        };
        let times: Vec<f64> = (0..100).map(time_round).collect::<Result<_>>()?;
        Ok(CostModel { machine_factor: Spread::from_samples(times).median / REFERENCE_ROUND_MS })
    }

    /// Other work on the machine can only make a measurement slower.
    pub fn choose_faster(self, other: CostModel) -> CostModel {
        CostModel { machine_factor: self.machine_factor.min(other.machine_factor) }
    }

    pub fn get_spawn_ms(self) -> f64 {
        SPAWN_MS * self.machine_factor
    }

    /// Returns what a snapshot saves of a start that takes the stock loader `loader_ms`.
    pub fn estimate_restore_saving(self, loader_ms: f64, work: LinkWork) -> f64 {
        let restore_ms = work.estimate_cost().restore.as_secs_f64() * 1e3 * self.machine_factor;
        (loader_ms - restore_ms).max(0.0)
    }

    /// Returns what bindings save of a load whose relocation takes the stock loader `relocation_ms`.
    pub fn estimate_replay_saving(self, relocation_ms: f64, work: LinkWork) -> f64 {
        let replay_ms = REPLAY_OBJECT_MS * work.object_count as f64
            + REPLAY_PAGE_MS * work.page_count as f64
            + REPLAY_LOOKUP_MS * work.lookup_count as f64;
        (relocation_ms - replay_ms * self.machine_factor).max(0.0)
    }
}

/// The inputs of the estimate. Times are in milliseconds.
pub struct JobSavings {
    pub stock_ms: f64,
    /// The job's processor time over the time that this takes.
    pub parallelism: f64,
    /// The processor time that hits would save the command's own start, and all starts.
    pub first_start_ms: f64,
    pub all_starts_ms: f64,
    /// The later starts that would load the runtime under `run --inherit`.
    pub child_start_count: u64,
}

#[derive(Clone, Serialize)]
pub struct Gain {
    pub mode: ActivationMode,
    /// For a shell.
    pub command: String,
    /// The stock time over the accelerated time.
    pub speedup: f64,
    pub saved_ms: f64,
    /// Whether the speed-up is large enough to notice.
    pub worthwhile: bool,
}

fn estimate_gain(
    mode: ActivationMode,
    savings: &JobSavings,
    model: CostModel,
    arguments: &[OsString],
) -> Gain {
    let launch_ms = LAUNCH_MS * model.machine_factor;
    let inherit_ms = INHERIT_MS * model.machine_factor * savings.child_start_count as f64;
    let (prefix, saved_ms) = match mode {
        ActivationMode::Run => ("run", savings.first_start_ms - launch_ms),
        ActivationMode::Inherit => (
            "run --inherit",
            (savings.all_starts_ms - inherit_ms) / savings.parallelism - launch_ms,
        ),
        ActivationMode::Enable => ("learn", savings.all_starts_ms / savings.parallelism),
    };
    let saved_ms = saved_ms.min(savings.stock_ms - model.get_spawn_ms());
    let speedup = savings.stock_ms / (savings.stock_ms - saved_ms);
    let arguments: Vec<_> = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    let quoted = shlex::try_join(arguments.iter().map(AsRef::as_ref));
    let command = format!("forelink {prefix} -- {}", quoted.expect("an argument has no NUL byte"));
    Gain {
        mode,
        command,
        speedup,
        saved_ms,
        worthwhile: speedup >= MIN_SPEEDUP && saved_ms >= MIN_SAVED_MS,
    }
}

/// Returns the gain of the recommended mode, and of each mode.
pub fn estimate_gains(
    default_mode: ActivationMode,
    savings: &JobSavings,
    model: CostModel,
    arguments: &[OsString],
) -> (Gain, Vec<Gain>) {
    let gains = [ActivationMode::Run, ActivationMode::Inherit, ActivationMode::Enable]
        .map(|mode| estimate_gain(mode, savings, model, arguments));
    let recommended = match &gains {
        [.., enable] if default_mode == ActivationMode::Enable => enable,
        [run, inherit, _] if inherit.speedup > run.speedup * MIN_INHERIT_ADVANTAGE => inherit,
        [run, ..] => run,
    };
    (recommended.clone(), gains.into())
}

#[cfg(test)]
mod tests {
    use super::ActivationMode::*;
    use super::*;

    #[test]
    fn the_recommendation_follows_where_the_savings_are() {
        for (default_mode, first_start_ms, all_starts_ms, child_start_count, expected) in [
            (Run, 50.0, 50.0, 0, (Run, true)),
            (Run, 0.1, 50.0, 10, (Inherit, true)),
            (Run, 50.0, 50.5, 1, (Run, true)),
            (Run, 0.1, 10.0, 100, (Run, false)),
            (Enable, 0.1, 10.0, 100, (Enable, true)),
            (Run, 500.0, 500.0, 0, (Run, true)),
        ] {
            let (stock_ms, parallelism) = (100.0, 1.0);
            let savings = JobSavings {
                stock_ms,
                parallelism,
                first_start_ms,
                all_starts_ms,
                child_start_count,
            };
            let model = CostModel { machine_factor: 1.0 };
            let (gain, _) = estimate_gains(default_mode, &savings, model, &["a b".into()]);
            assert_eq!((gain.mode, gain.worthwhile), expected);
            assert!(gain.command.ends_with(" -- 'a b'"), "{}", gain.command);
        }
    }
}
