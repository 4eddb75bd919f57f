//! Advice on systemd's units.
//!
//! A unit is masked only if `systemctl show` proves that no other unit requires it. A saving is
//! what `Schedule` predicts for the end of the boot, not the unit's own duration.

mod early_start;
mod ordering;
mod programs;
mod waits;
mod work;

use std::collections::HashMap;

pub use self::programs::StartEstimator;
use super::Advice;
use crate::line::{Line, Quote};
use crate::log::Boot;
use crate::memory::select_largest;
use crate::timeline::Timeline;
use crate::user_space::{Properties, Schedule, Unit, UnitResult};

/// Each prediction simulates the whole boot, so only the slowest units get one.
const MAX_CANDIDATE_COUNT: usize = 100;
/// A unit that uses less than this fraction of its duration on a CPU is waiting for something else.
const WAITING_CPU_DIVISOR: u64 = 50;
/// A shorter wait is not worth advice without a figure.
const MIN_WAIT_US: u64 = 1_000_000;
const MAX_LISTED_NAME_COUNT: usize = 3;

/// The inputs of the rules.
pub(super) struct UnitAdvisor<'a> {
    boot: &'a Boot<'a>,
    timeline: &'a Timeline<'a>,
    units: &'a [Unit<'a>],
    properties: HashMap<&'a str, &'a Properties<'a>>,
    schedule: Schedule<'a>,
    /// The indices of the slowest units of the root file system that ended during the boot.
    candidates: Vec<usize>,
    min_saving_us: u64,
}

impl<'a> UnitAdvisor<'a> {
    /// Returns `None` unless the log reaches the end of a boot that has systemd's units.
    pub fn new(boot: &'a Boot<'a>, timeline: &'a Timeline<'a>, min_saving_us: u64) -> Option<Self> {
        let user_space = &timeline.user_space;
        let end_us = user_space.end.as_ref().filter(|end| end.is_complete)?.time_us;
        user_space.goal?;
        let units = user_space.units.as_slice();
        let candidates = (0..units.len()).filter(|&index| {
            let unit = &units[index];
            !unit.in_initramfs
                && user_space.get_awaited_time(index) > 0
                && (unit.end_us <= Some(end_us) || user_space.goal == Some(index))
        });
        let get_duration = |index: &usize| user_space.get_awaited_time(*index);
        Some(Self {
            boot,
            timeline,
            units,
            properties: user_space.properties.iter().map(|it| (it.id, it)).collect(),
            schedule: Schedule::new(user_space),
            candidates: select_largest(candidates, MAX_CANDIDATE_COUNT, get_duration),
            min_saving_us,
        })
    }

    pub fn list_advice(
        &self,
        needs_network: bool,
        estimator: Option<StartEstimator>,
    ) -> Vec<Advice> {
        let mut list = waits::list_advice(self, needs_network);
        list.extend(ordering::list_advice(self));
        list.extend(early_start::suggest_early_start(self));
        list.extend(work::list_advice(self));
        list.extend(estimator.and_then(|estimator| programs::suggest_snapshots(self, estimator)));
        list
    }

    /// Returns the saving if a module's init function, which ran at `time_us`, takes
    /// `reduction_us` less. `None` unless the boot is known to have waited for its load.
    pub fn predict_module_saving(&self, time_us: u64, reduction_us: u64) -> Option<u64> {
        let loader = self.find_candidates(|unit| {
            work::is_module_loader(unit)
                && unit.start_us <= Some(time_us)
                && Some(time_us + reduction_us) <= unit.end_us
        });
        let saving_us = self.schedule.predict_removal(&loader).min(reduction_us);
        (saving_us > 0).then_some(saving_us)
    }

    fn find_candidates(&self, predicate: impl Fn(&Unit) -> bool) -> Vec<usize> {
        self.candidates.iter().copied().filter(|&index| predicate(&self.units[index])).collect()
    }

    fn get_properties(&self, unit: &Unit) -> Option<&'a Properties<'a>> {
        self.properties.get(unit.name).copied()
    }

    fn get_cpu_time(&self, unit: &Unit) -> Option<u64> {
        self.get_properties(unit)?.service.cpu_us
    }

    fn has_one_cpu(&self) -> bool {
        self.timeline.cpus == Some(1)
    }

    /// Whether `unit` can be masked without making another one fail.
    fn can_mask(&self, unit: &Unit) -> bool {
        is_plain_word(unit.name)
            && self.get_properties(unit).is_some_and(|it| it.is_required == Some(false))
    }

    /// Returns the saving if each unit in `changes` does the given fraction less of its work.
    ///
    /// With one CPU, a unit's duration is mostly the other units' CPU time. So the saving is then
    /// the CPU time removed, and it shortens all the units that were computing meanwhile.
    fn predict_less_work(&self, changes: &[(usize, f64)]) -> u64 {
        let scale = |time_us: u64, fraction: f64| (time_us as f64 * fraction) as u64;
        let get_own_reduction = |index: usize| {
            let fraction = changes.iter().find(|change| change.0 == index).map_or(0.0, |it| it.1);
            scale(self.units[index].duration_us.unwrap_or(0), fraction)
        };
        if !self.schedule.has_dependencies() {
            let indices: Vec<_> = changes.iter().map(|(index, _)| *index).collect();
            let reduction_us = indices.iter().map(|index| get_own_reduction(*index)).sum();
            return self.schedule.predict_removal(&indices).min(reduction_us);
        }
        let cpu_changes = changes.iter().map(|&(index, fraction)| {
            Some((index, scale(self.get_cpu_time(&self.units[index])?, fraction)))
        });
        match cpu_changes.collect::<Option<Vec<_>>>().filter(|_| self.has_one_cpu()) {
            Some(cpu_changes) => self.predict_less_cpu_time(&cpu_changes),
            None => self.schedule.predict_reduction(get_own_reduction),
        }
    }

    /// Returns the saving if each unit in `changes` uses the given CPU time less.
    fn predict_less_cpu_time(&self, changes: &[(usize, u64)]) -> u64 {
        let get_reduction = |index: usize| {
            let unit = &self.units[index];
            let is_waiting = unit.result == UnitResult::Failed
                || self.get_cpu_time(unit).is_some_and(|cpu_us| {
                    Some(cpu_us.saturating_mul(WAITING_CPU_DIVISOR)) < unit.duration_us
                });
            let get_share = |&(changed_index, cpu_us): &(usize, u64)| {
                if changed_index == index {
                    return Some(cpu_us);
                }
                (self.has_one_cpu() && !is_waiting).then_some(())?;
                let changed = &self.units[changed_index];
                let overlap_us = unit.end_us?.min(changed.end_us?);
                let overlap_us = overlap_us.checked_sub(unit.start_us?.max(changed.start_us?))?;
                Some(
                    (cpu_us as f64 * overlap_us as f64 / changed.duration_us?.max(1) as f64) as u64,
                )
            };
            changes.iter().filter_map(get_share).sum()
        };
        let total_us = changes.iter().map(|(_, cpu_us)| cpu_us).sum();
        self.schedule.predict_reduction(get_reduction).min(total_us)
    }

    /// Returns the message that ends `unit`, or else its `Id=`.
    fn quote_unit(&self, unit: &Unit) -> Option<Quote> {
        let find_line = |lines: &'a [Line<'a>]| {
            let index = lines.binary_search_by_key(&unit.last_line, |line| line.number).ok()?;
            Some(lines[index].quote())
        };
        find_line(&self.boot.user).or_else(|| find_line(&self.boot.kernel)).or_else(|| {
            let properties = self.get_properties(unit)?;
            Some(Line::new(properties.id_line_number, &format!("Id={}", properties.id)).quote())
        })
    }

    /// Returns advice of `kind` whose saving is that of removing the waits at `indices`.
    ///
    /// Without dependencies the prediction is a lower bound. It is too low to be of use if other
    /// units were starting for most of the wait, so the advice then has no figure.
    fn create_wait_advice(&self, kind: &'static str, indices: &[usize]) -> Advice {
        let saving_us = self.schedule.predict_removal(indices);
        let mut advice = self.create_advice(kind, indices, saving_us);
        let mut units = indices.iter().map(|&index| &self.units[index]);
        if !self.schedule.has_dependencies()
            && units.clone().any(|unit| Some(2 * saving_us) < unit.duration_us)
        {
            let chain = &self.timeline.user_space.critical_chain;
            let is_critical = units.any(|unit| {
                unit.duration_us >= Some(MIN_WAIT_US)
                    && chain.iter().any(|it| it.name == unit.name && it.is_certain == Some(true))
            });
            advice.saving_us = (!is_critical && saving_us < MIN_WAIT_US).then_some(0);
        }
        advice
    }

    /// Returns advice of `kind` with its units, their evidence and the saving filled in.
    fn create_advice(&self, kind: &'static str, indices: &[usize], saving_us: u64) -> Advice {
        let units = || indices.iter().map(|&index| &self.units[index]);
        Advice {
            kind,
            saving_us: Some(saving_us),
            units: units().map(|unit| unit.name.to_owned()).collect(),
            evidence: units().filter_map(|unit| self.quote_unit(unit)).collect(),
            ..Advice::default()
        }
    }
}

/// Whether `text` needs no quoting in a shell command or a kernel parameter, and is no option.
fn is_plain_word(text: &str) -> bool {
    text.starts_with(|first: char| first != '-')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.@:/+".contains(&byte))
}

fn add_mask(advice: Advice, unit: &Unit) -> Advice {
    Advice {
        add: vec![format!("systemd.mask={}", unit.name)],
        commands: vec![format!("systemctl mask {}", unit.name)],
        ..advice
    }
}

/// Returns `a, b, c and 2 more`.
fn join_names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let listed = names.by_ref().take(MAX_LISTED_NAME_COUNT).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => listed,
        count => format!("{listed} and {count} more"),
    }
}
