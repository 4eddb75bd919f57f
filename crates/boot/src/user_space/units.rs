//! Pairs the start and end messages of units, and adds what `systemctl show` knows of them.

use std::collections::{HashMap, VecDeque};

use serde::Serialize;

use super::message::{
    Transition, UnitEvent, is_same_subject, is_status_line, parse_android_step, parse_unit_event,
};
use super::properties::Properties;
use crate::line::Line;

/// Later units are left out.
pub const MAX_UNIT_COUNT: usize = 20_000;
const MAX_PENDING_UNIT_COUNT: usize = 500;
/// How many events may lie between a message and the status line that repeats it.
const MAX_REPEAT_DISTANCE: usize = 16;
/// The default is 90 s, and some systems wait for 5 minutes.
const MAX_DEVICE_TIMEOUT_US: u64 = 310_000_000;
/// Properties that start a unit this long after its end in the log describe another start.
const MIN_RESTART_DELAY_US: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UnitResult {
    #[default]
    Unfinished,
    Done,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Unit<'a> {
    /// The id if the log has it, and otherwise the description.
    pub name: &'a str,
    pub start_us: Option<u64>,
    pub end_us: Option<u64>,
    pub duration_us: Option<u64>,
    pub result: UnitResult,
    pub in_initramfs: bool,
    /// On the critical chain, whether the input proves that the unit belongs there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_certain: Option<bool>,
    /// On an inferred chain, the units that may be on it instead of this one or the uncertain ones
    /// next to it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<&'a str>,
    #[serde(skip)]
    pub(super) subject: &'a str,
    /// Whether a message says that it is a device, which systemd can only wait for.
    #[serde(skip)]
    pub(super) has_device_message: bool,
    #[serde(skip)]
    pub(crate) is_target: bool,
    /// Whether it ended on an event from outside, and not in the step that started it.
    #[serde(skip)]
    pub(super) is_asynchronous: bool,
    /// The line numbers of its two messages; 0 for a unit that only the properties name.
    #[serde(skip)]
    pub(crate) first_line: u32,
    #[serde(skip)]
    pub(crate) last_line: u32,
    /// The value of `After=`.
    #[serde(skip)]
    pub(super) after: Option<&'a str>,
}

impl Unit<'_> {
    /// Returns the name, marked if the unit ran in the initramfs.
    pub fn label(&self) -> String {
        format!("{}{}", self.name, if self.in_initramfs { " (initramfs)" } else { "" })
    }

    /// Whether `name` is the unit's id, with or without `.service`, or its description.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        let description = self.subject.split_once(" - ").map_or(self.subject, |(_, rest)| rest);
        [self.name, self.name.trim_end_matches(".service"), description].contains(&name)
    }

    pub(crate) fn is_device(&self) -> bool {
        self.has_device_message || self.name.ends_with(".device")
    }

    fn has_id(&self) -> bool {
        self.name != self.subject
    }

    fn set_times(&mut self, start_us: Option<u64>, end_us: Option<u64>) {
        (self.start_us, self.end_us) = (start_us, end_us.map(|end| end.max(start_us.unwrap_or(0))));
        self.duration_us = self.end_us.zip(start_us).map(|(end, start)| end - start);
    }
}

#[derive(Default)]
struct UnitCollector<'a> {
    units: Vec<Unit<'a>>,
    /// Indices of the units that have begun and not ended.
    pending: Vec<usize>,
    recent_events: VecDeque<UnitEvent<'a>>,
}

/// Returns the units in the order in which they began. Those before line `root_start_line` belong
/// to the initramfs.
pub fn collect_units<'a>(
    lines: impl Iterator<Item = Line<'a>> + Clone,
    root_start_line: u32,
) -> Vec<Unit<'a>> {
    let has_status_lines = lines.clone().any(|line| is_status_line(&line));
    let mut collector = UnitCollector::default();
    for line in lines {
        if collector.units.len() == MAX_UNIT_COUNT {
            break;
        }
        let in_initramfs = line.number < root_start_line;
        if let Some(event) = parse_unit_event(&line, has_status_lines) {
            collector.add_event(&line, event, in_initramfs);
        } else if let Some((name, duration_us)) = parse_android_step(line.text) {
            collector.units.push(Unit {
                name,
                start_us: line.time().map(|end| end.saturating_sub(duration_us)),
                end_us: line.time(),
                duration_us: Some(duration_us),
                result: UnitResult::Done,
                ..Unit::default()
            });
        }
    }
    add_device_start_times(&mut collector.units);
    // A unit of the initramfs that is still starting at the switch to the root never finishes.
    let has_switched = root_start_line != u32::MAX;
    collector.units.retain(|unit| match unit.result {
        UnitResult::Skipped => false,
        UnitResult::Unfinished => !(unit.in_initramfs && has_switched),
        _ => true,
    });
    collector.units
}

/// Before version 255, systemd does not log that it begins to wait for a device. For one that
/// timed out before `multi-user.target`, that was when the first job began.
fn add_device_start_times(units: &mut [Unit]) {
    for stage in units.chunk_by_mut(|a, b| a.in_initramfs == b.in_initramfs) {
        let first_start_us = stage.iter().find_map(|unit| unit.start_us);
        let target_end_us = stage
            .iter()
            .find(|unit| unit.is_named("multi-user.target") || unit.is_named("Multi-User System"))
            .and_then(|unit| unit.end_us);
        for unit in stage.iter_mut().filter(|unit| unit.is_device()) {
            let latest_end_us =
                target_end_us.or(first_start_us.map(|it| it + MAX_DEVICE_TIMEOUT_US));
            let is_during_boot = unit.end_us <= latest_end_us;
            if unit.result == UnitResult::Failed
                && unit.first_line == unit.last_line
                && is_during_boot
            {
                unit.set_times(first_start_us, unit.end_us);
            }
        }
    }
}

impl<'a> UnitCollector<'a> {
    /// Whether the kernel's buffer and the console both show `event`, and this is the second.
    fn is_repeat(&mut self, event: UnitEvent<'a>) -> bool {
        let original = self.recent_events.iter().position(|earlier| {
            earlier.is_status_line != event.is_status_line
                && earlier.transition == event.transition
                && is_same_subject(earlier.subject, event.subject)
        });
        if let Some(index) = original {
            self.recent_events.remove(index);
        } else {
            self.recent_events.push_front(event);
            self.recent_events.truncate(MAX_REPEAT_DISTANCE);
        }
        original.is_some()
    }

    fn add_event(&mut self, line: &Line, event: UnitEvent<'a>, in_initramfs: bool) {
        if self.is_repeat(event) {
            return;
        }
        let pending_position = self.pending.iter().position(|&index| {
            let unit = &self.units[index];
            unit.in_initramfs == in_initramfs
                && match event.id.filter(|_| unit.has_id()) {
                    Some(id) => id == unit.name,
                    None => is_same_subject(unit.subject, event.subject),
                }
        });
        let new_unit = Unit {
            name: event.id.unwrap_or(event.subject),
            subject: event.subject,
            start_us: line.time(),
            first_line: line.number,
            in_initramfs,
            ..Unit::default()
        };
        let index = match (event.transition, pending_position) {
            (Transition::Skipped, None) => return,
            (Transition::Begin, _) | (_, None) => {
                self.units.push(new_unit);
                self.units.len() - 1
            }
            (_, Some(position)) => self.pending.remove(position),
        };
        let unit = &mut self.units[index];
        unit.result = match event.transition {
            Transition::Begin => {
                if self.pending.len() < MAX_PENDING_UNIT_COUNT {
                    self.pending.push(index);
                }
                return;
            }
            Transition::Failed | Transition::DeviceTimedOut => UnitResult::Failed,
            Transition::Skipped => UnitResult::Skipped,
            _ => UnitResult::Done,
        };
        unit.name = event.id.unwrap_or(unit.name);
        unit.is_target = event.transition == Transition::TargetReached;
        unit.has_device_message =
            matches!(event.transition, Transition::DeviceFound | Transition::DeviceTimedOut);
        unit.is_asynchronous =
            pending_position.is_some() && !unit.is_target || unit.has_device_message;
        unit.last_line = line.number;
        unit.set_times(unit.start_us, line.time());
    }
}

/// Adds the dependencies and exact times from `all_properties`, and the units that were skipped.
/// `root_start_us` is when the root's systemd started.
pub fn merge_properties<'a>(
    units: &mut Vec<Unit<'a>>,
    all_properties: &[Properties<'a>],
    root_start_us: Option<u64>,
) {
    let (list, never_started): (Vec<_>, Vec<_>) =
        all_properties.iter().partition(|properties| properties.activating_us > 0);
    // A unit that failed before it began has no times, and older logs name it by its description.
    let by_description =
        never_started.iter().map(|properties| (properties.description, *properties));
    let by_name: HashMap<_, _> =
        by_description.chain(all_properties.iter().map(|it| (it.id, it))).collect();
    for unit in units.iter_mut().filter(|unit| !unit.in_initramfs) {
        if let Some(properties) = by_name.get(unit.name)
            && (properties.id == unit.name || unit.result == UnitResult::Failed)
        {
            (unit.name, unit.after) = (properties.id, Some(properties.after));
        }
    }
    // The times are those of a unit's latest start.
    let logged_units = units.iter().enumerate().filter(|(_, unit)| !unit.in_initramfs);
    let mut indices: HashMap<&str, usize> =
        logged_units.map(|(index, unit)| (unit.name, index)).collect();
    let matches: Vec<_> = list
        .iter()
        .map(|properties| {
            indices.remove(properties.id).or_else(|| indices.remove(properties.description))
        })
        .collect();
    // The median difference between the two records of a unit's end aligns the clocks.
    let differences = list.iter().zip(&matches).filter_map(|(properties, index)| {
        Some(units[(*index)?].end_us? as i64 - properties.get_end_time()? as i64)
    });
    let mut differences: Vec<_> = differences.collect();
    differences.sort_unstable();
    let clock_offset = differences.get(differences.len() / 2).copied().unwrap_or(0);

    for (properties, index) in list.iter().zip(matches) {
        let end_us = properties.get_end_time().map(|end| end.saturating_add_signed(clock_offset));
        let mut start_us = Some(properties.activating_us.saturating_add_signed(clock_offset));
        let index = index.unwrap_or_else(|| {
            units.push(Unit { subject: properties.description, ..Unit::default() });
            units.len() - 1
        });
        let unit = &mut units[index];
        let is_restart = unit.end_us.is_some_and(|logged_end_us| {
            end_us.is_none() || start_us > Some(logged_end_us + MIN_RESTART_DELAY_US)
        });
        // A device is `activating` from when a mount names it, although nothing waits for it.
        if properties.id.ends_with(".device") {
            start_us = unit.start_us.filter(|_| !is_restart).or(end_us);
        }
        (unit.name, unit.after) = (properties.id, Some(properties.after));
        unit.is_target = properties.id.ends_with(".target");
        if is_restart {
            // The log ends before the unit's latest start.
            let result = end_us.map_or(UnitResult::Unfinished, |_| UnitResult::Done);
            let mut restarted = Unit { result, ..unit.clone() };
            restarted.set_times(start_us, end_us);
            units.push(restarted);
            continue;
        }
        unit.set_times(start_us, end_us);
        unit.in_initramfs = unit.first_line == 0 && end_us.is_some() && end_us < root_start_us;
        if unit.result == UnitResult::Unfinished && end_us.is_some() {
            unit.result = UnitResult::Done;
        }
    }
    for properties in
        never_started.iter().filter(|it| it.has_unmet_condition && it.condition_us > 0)
    {
        let time_us = Some(properties.condition_us.saturating_add_signed(clock_offset));
        let (name, after) = (properties.id, Some(properties.after));
        let mut unit = Unit { name, after, result: UnitResult::Skipped, ..Unit::default() };
        unit.set_times(time_us, time_us);
        units.push(unit);
    }
    if !list.is_empty() {
        // The log already has those units of the initramfs that were worth a message.
        units.retain(|unit| !(unit.in_initramfs && unit.first_line == 0));
        // The properties have added the full names of those that the console shortened.
        units.retain(|unit| unit.in_initramfs || !unit.name.contains('…'));
        units.sort_by_key(|unit| (unit.start_us, unit.end_us));
    }
}
