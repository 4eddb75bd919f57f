//! The critical chain: from one unit backwards, the unit that each had to wait for last.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::units::{Unit, UnitResult};

const MAX_CHAIN_LENGTH: usize = 200;
/// With more possible predecessors than this, a log says nothing about a link.
const MAX_CANDIDATE_COUNT: usize = 50;
/// How long systemd may have been too busy to begin a job, as a multiple of the delay that the log
/// shows, and at least.
const BUSY_DELAY_FACTOR: u64 = 20;
const MIN_BUSY_TIME_US: u64 = 20_000;
/// A unit that began this long after the latest end may have waited for an event with no message.
const MAX_RELEASE_DELAY_US: u64 = 500_000;

/// Returns the chain that ends in `units[goal]`, earliest unit first.
pub fn find_critical_chain<'a>(units: &[Unit<'a>], goal: usize) -> Vec<Unit<'a>> {
    let mut chain = match units[goal].after {
        Some(_) => follow_dependencies(units, goal),
        None => EventOrder::new(units).infer_chain(goal),
    };
    chain.reverse();
    chain
}

/// Returns the index of each unit that has dependencies. Of several starts, the first counts.
pub fn index_by_id<'a>(units: &[Unit<'a>]) -> HashMap<&'a str, usize> {
    let with_dependencies = units.iter().enumerate().rev().filter(|(_, unit)| unit.after.is_some());
    with_dependencies.map(|(index, unit)| (unit.name, index)).collect()
}

/// Returns the indices of the units in `After=` that had ended when `unit` began.
pub fn iterate_dependencies(
    units: &[Unit],
    indices: &HashMap<&str, usize>,
    unit: &Unit,
) -> impl Iterator<Item = usize> {
    let names = unit.after.unwrap_or_default().split(' ');
    let dependencies = names.filter_map(|name| match name.strip_prefix('"') {
        // systemctl quotes a name that has a backslash, as those of most devices do.
        Some(quoted) => {
            indices.get(quoted.strip_suffix('"')?.replace(r"\\", r"\").as_str()).copied()
        }
        None => indices.get(name).copied(),
    });
    dependencies.filter(|&index| units[index].end_us.is_some_and(|end| Some(end) <= unit.start_us))
}

/// A skipped unit's job passes its ordering on, so the chain leads through it without listing it.
fn follow_dependencies<'a>(units: &[Unit<'a>], goal: usize) -> Vec<Unit<'a>> {
    let indices = index_by_id(units);
    let mut visited = HashSet::from([goal]);
    let find_predecessor = |&index: &usize| {
        let dependencies = iterate_dependencies(units, &indices, &units[index]);
        dependencies.max_by_key(|&index| units[index].end_us).filter(|index| visited.insert(*index))
    };
    let chain = std::iter::successors(Some(goal), find_predecessor).map(|index| &units[index]);
    let chain = chain.filter(|unit| unit.result != UnitResult::Skipped).take(MAX_CHAIN_LENGTH);
    chain.map(|unit| Unit { is_certain: Some(true), ..unit.clone() }).collect()
}

/// What the order of a log's messages says about dependencies.
///
/// systemd handles all pending events, and then begins every job that has become runnable. So a
/// unit was released by one of the units that ended between the previous batch of jobs and its own.
/// Targets, sockets and other units that end in the step that begins them are never candidates.
struct EventOrder<'u, 'a> {
    units: &'u [Unit<'a>],
    /// The indices of the units that ended on an event, sorted by `last_line`.
    ends: Vec<usize>,
    /// The numbers of the lines at which a job began, sorted.
    job_lines: Vec<u32>,
}

#[derive(Default)]
struct Predecessors {
    /// Latest end first.
    candidates: Vec<usize>,
    /// Whether the true predecessor is one of `candidates`.
    is_exhaustive: bool,
}

impl<'u, 'a> EventOrder<'u, 'a> {
    fn new(units: &'u [Unit<'a>]) -> Self {
        let mut ends: Vec<_> = (0..units.len()).filter(|&i| units[i].is_asynchronous).collect();
        ends.sort_by_key(|&index| units[index].last_line);
        let jobs = units.iter().filter(|unit| !unit.is_device());
        let mut job_lines: Vec<_> = jobs.map(|unit| unit.first_line).collect();
        job_lines.sort_unstable();
        Self { units, ends, job_lines }
    }

    fn find_predecessors(&self, unit: &Unit) -> Option<Predecessors> {
        (!unit.is_device()).then_some(())?;
        let ended_count = self.ends.partition_point(|&i| self.units[i].last_line < unit.first_line);
        let earlier = self.ends[..ended_count].iter().rev().map(|&i| (i, &self.units[i]));
        let earlier = earlier.take_while(|(_, other)| other.in_initramfs == unit.in_initramfs);
        let (_, latest) = earlier.clone().next()?;
        let delay_us = unit.start_us?.saturating_sub(latest.end_us?);
        let busy_us = delay_us.saturating_mul(BUSY_DELAY_FACTOR).max(MIN_BUSY_TIME_US);
        let earliest_us = latest.end_us?.saturating_sub(busy_us);
        let job_count = self.job_lines.partition_point(|line| *line < latest.last_line);
        let batch_end_line = self.job_lines[..job_count].last().copied().unwrap_or(0);
        let candidates = earlier.take_while(|(_, other)| {
            other.last_line > batch_end_line && other.end_us.is_none_or(|end| end >= earliest_us)
        });
        let candidates: Vec<_> = candidates.map(|(i, _)| i).take(MAX_CANDIDATE_COUNT).collect();
        let is_exhaustive = delay_us <= MAX_RELEASE_DELAY_US
            && candidates.len() < MAX_CANDIDATE_COUNT
            && candidates.iter().all(|&index| self.units[index].end_us.is_some());
        Some(Predecessors { candidates, is_exhaustive })
    }

    /// Visits every unit that may be on the chain, latest end first, and returns the path through
    /// the latest candidates. A unit is certain if every possible path leads through it. The units
    /// on other paths become alternatives of the unit that ended next on this one.
    fn infer_chain(&self, goal: usize) -> Vec<Unit<'a>> {
        let mut chain: Vec<Unit> = Vec::new();
        let mut pending = BTreeSet::from([(0, goal)]);
        let (mut next_on_path, mut has_untracked_path) = (Some(goal), false);
        while let Some((_, index)) = pending.pop_last()
            && chain.len() < MAX_CHAIN_LENGTH
        {
            let unit = &self.units[index];
            let Predecessors { candidates, is_exhaustive } =
                self.find_predecessors(unit).unwrap_or_default();
            if Some(index) == next_on_path {
                let is_certain = Some(pending.is_empty() && !has_untracked_path);
                chain.push(Unit { is_certain, ..unit.clone() });
                next_on_path = candidates.first().copied();
            } else if let Some(later) = chain.last_mut() {
                later.alternatives.push(unit.name);
            }
            has_untracked_path |= !is_exhaustive;
            pending.extend(candidates.iter().map(|&index| (self.units[index].last_line, index)));
        }
        chain
    }
}
