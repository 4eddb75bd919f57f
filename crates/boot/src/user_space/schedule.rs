//! Predicts how much sooner a boot ends if some of its units change.
//!
//! With the units' dependencies, the boot is simulated again: each unit keeps its duration, and its
//! delay after the last unit in its `After=`. Another path can then become the critical one, so a
//! saving can be less than the time removed. Without dependencies, only the time in which no other
//! job was running counts, since the boot can have been waiting for nothing else.

use super::UserSpace;
use super::chain::{index_by_id, iterate_dependencies};
use super::units::{Unit, UnitResult};

/// A unit that began this long after its last dependency was started by a request or a timer.
const MAX_DISPATCH_DELAY_US: u64 = 1_000_000;

pub struct Schedule<'a> {
    user_space: &'a UserSpace<'a>,
    /// For each unit, the indices of the jobs that it had to wait for.
    dependencies: Vec<Vec<u32>>,
    /// The indices of the units of which the last to end decides the end of the boot.
    final_units: Vec<usize>,
}

impl<'a> Schedule<'a> {
    pub fn new(user_space: &'a UserSpace<'a>) -> Self {
        let units = &user_space.units;
        let indices = index_by_id(units);
        // systemd also creates a mount unit for each mount that it only observes.
        let is_job = |index: &usize| {
            let unit = &units[*index];
            unit.first_line > 0 || unit.duration_us > Some(0) || !unit.name.ends_with(".mount")
        };
        let list_dependencies = |unit| {
            let dependencies = iterate_dependencies(units, &indices, unit).filter(is_job);
            dependencies.map(|index| index as u32).collect()
        };
        let dependencies = units.iter().map(list_dependencies).collect();
        let mut schedule = Self { user_space, dependencies, final_units: Vec::new() };
        let end_us = user_space.end.as_ref().map(|end| end.time_us);
        let is_awaited = |index: usize| {
            let unit = &units[index];
            let ready_us = schedule.get_ready_time(index, |_| Some(0));
            let is_prompt = unit.start_us <= ready_us.map(|time| time + MAX_DISPATCH_DELAY_US);
            user_space.awaits_all_jobs
                && unit.end_us.is_some()
                && unit.end_us <= end_us
                && unit.duration_us > Some(0)
                && (is_prompt || unit.name.ends_with(".device"))
        };
        let awaited = (0..units.len()).filter(|index| is_awaited(*index));
        schedule.final_units = user_space.goal.into_iter().chain(awaited).collect();
        schedule
    }

    pub fn has_dependencies(&self) -> bool {
        self.user_space.goal.is_some() && !self.user_space.critical_chain_is_inferred
    }

    /// Returns the saving if the units at `indices` take no time.
    pub fn predict_removal(&self, indices: &[usize]) -> u64 {
        match self.has_dependencies() {
            true => self.predict_reduction(|i| if indices.contains(&i) { u64::MAX } else { 0 }),
            false => self.measure_exclusive_time(indices),
        }
    }

    /// Returns the saving if each unit takes `get_reduction_us(index)` less. Needs dependencies.
    pub fn predict_reduction(&self, get_reduction_us: impl Fn(usize) -> u64) -> u64 {
        self.simulate(get_reduction_us, |_, _| true)
    }

    /// Returns the saving if no unit that `is_dependent` accepts waits for the unit at `index`.
    pub fn predict_reordering(&self, index: usize, is_dependent: impl Fn(&Unit) -> bool) -> u64 {
        self.simulate(|_| 0, |unit, dependency| dependency != index || !is_dependent(unit))
    }

    /// Returns when the last dependency of a unit ends, if each ends `get_shift_us` sooner. A
    /// dependency for which that is `None` is ignored.
    fn get_ready_time(
        &self,
        index: usize,
        get_shift_us: impl Fn(usize) -> Option<u64>,
    ) -> Option<u64> {
        let dependencies = self.dependencies[index].iter().map(|index| *index as usize);
        let get_end_time = |index: usize| {
            Some(self.user_space.units[index].end_us?.saturating_sub(get_shift_us(index)?))
        };
        dependencies.filter_map(get_end_time).max()
    }

    fn simulate(
        &self,
        get_reduction_us: impl Fn(usize) -> u64,
        is_ordered: impl Fn(&Unit, usize) -> bool,
    ) -> u64 {
        let units = &self.user_space.units;
        // How much sooner each unit ends. `units` is sorted by start, so dependencies come first.
        let mut shifts_us = vec![0; units.len()];
        for (index, unit) in units.iter().enumerate() {
            let old_ready_us = self.get_ready_time(index, |_| Some(0));
            let new_ready_us = self
                .get_ready_time(index, |other| is_ordered(unit, other).then(|| shifts_us[other]));
            let start_shift_us = old_ready_us.zip(new_ready_us).map_or(0, |(old, new)| old - new);
            shifts_us[index] = start_shift_us
                + get_reduction_us(index).min(self.user_space.get_awaited_time(index));
        }
        let get_last_end = |shifts_us: &[u64]| {
            let ends = self.final_units.iter().filter_map(|&index| {
                let end_us = units[index].end_us.or(units[index].start_us)?;
                Some(end_us.saturating_sub(shifts_us.get(index).copied().unwrap_or(0)))
            });
            ends.max().unwrap_or(0)
        };
        get_last_end(&[]) - get_last_end(&shifts_us)
    }

    /// Returns the time in which only units at `indices` were starting, if the end waits for them.
    fn measure_exclusive_time(&self, indices: &[usize]) -> u64 {
        let UserSpace { units, critical_chain, end, awaits_all_jobs, .. } = self.user_space;
        let end_us = end.as_ref().map_or(0, |end| end.time_us);
        let is_on_chain = |&index: &usize| {
            let name = units[index].name;
            critical_chain.iter().any(|it| it.name == name || it.alternatives.contains(&name))
        };
        if !awaits_all_jobs && !indices.iter().any(is_on_chain) {
            return 0;
        }
        // Each event is a time, and the changes in the counts of selected and of other jobs.
        let mut events = Vec::new();
        for (index, unit) in units.iter().enumerate().filter(|(_, unit)| !unit.in_initramfs) {
            let is_selected = indices.contains(&index);
            let unit_end_us = match unit.result {
                UnitResult::Unfinished => end_us,
                _ => unit.end_us.unwrap_or(0).min(end_us),
            };
            // Before version 255, systemd does not log that it waits for a device.
            let has_start = !unit.is_asynchronous || unit.duration_us > Some(0);
            let start_us = unit.start_us.filter(|_| has_start);
            if let Some(start_us) = start_us.or((!is_selected).then_some(0))
                && start_us < unit_end_us
            {
                let step = if is_selected { [1, 0] } else { [0, 1] };
                events.extend([(start_us, step), (unit_end_us, step.map(|count: i32| -count))]);
            }
        }
        events.sort_unstable();
        let (mut selected_count, mut other_count, mut exclusive_us) = (0, 0, 0);
        for pair in events.windows(2) {
            let [(time_us, [selected_step, other_step]), (next_us, _)] = [pair[0], pair[1]];
            selected_count += selected_step;
            other_count += other_step;
            if selected_count > 0 && other_count == 0 {
                exclusive_us += next_us - time_us;
            }
        }
        exclusive_us
    }
}
