//! Services that are on the critical chain only because a target waits for all that it wants.

use super::{Advice, UnitAdvisor, is_plain_word};
use crate::markers::starts_with_any;
use crate::milliseconds;
use crate::user_space::{Unit, UnitResult};

const TARGETS: [&str; 2] = ["multi-user.target", "graphical.target"];
/// Services that others use without declaring it.
const INFRASTRUCTURE_PREFIXES: [&str; 6] =
    ["systemd-", "dbus", "polkit", "plymouth", "NetworkManager", "networking"];
/// A service's default dependencies, without the one that makes a target wait for it.
const DROP_IN: [&str; 6] = [
    "[Unit]",
    "DefaultDependencies=no",
    "Requires=sysinit.target",
    "After=sysinit.target basic.target",
    "Conflicts=shutdown.target",
    "Before=shutdown.target",
];

/// If the end is a target or the last job, reordering would only change what is measured.
pub(super) fn list_advice(advisor: &UnitAdvisor) -> Vec<Advice> {
    let user_space = &advisor.timeline.user_space;
    let goal = user_space.goal.map(|index| &advisor.units[index]);
    let goal = goal.filter(|goal| !goal.is_target && !user_space.awaits_all_jobs);
    let suggest = |&index: &usize| suggest_reordering(advisor, index, goal?);
    advisor.candidates.iter().filter_map(suggest).collect()
}

fn suggest_reordering(advisor: &UnitAdvisor, index: usize, goal: &Unit) -> Option<Advice> {
    let unit = &advisor.units[index];
    let properties = advisor.get_properties(unit)?;
    let is_target = |name: &str| TARGETS.contains(&name);
    let is_independent = unit.name.ends_with(".service")
        && is_plain_word(unit.name)
        && !starts_with_any(unit.name, &INFRASTRUCTURE_PREFIXES)
        && unit.result == UnitResult::Done
        && properties.has_default_dependencies
        && properties.is_required == Some(false)
        && properties.wanted_by.split(' ').all(is_target)
        && !advisor.properties.values().any(|other| {
            !is_target(other.id)
                && other.id != "shutdown.target"
                && other.is_ordered_after(unit.name)
        });
    is_independent.then_some(())?;
    // The service still runs, and on one CPU its computation still delays the others.
    let cpu_us = if advisor.has_one_cpu() { advisor.get_cpu_time(unit)? } else { 0 };
    let saving_us = advisor.schedule.predict_reordering(index, |other| is_target(other.name));
    Some(Advice {
        title: format!("Do not let {} wait for {}, if it does not use it", goal.name, unit.name),
        reason: format!(
            "only {} waits for it, and it takes {}",
            properties.wanted_by,
            milliseconds(unit.duration_us?)
        ),
        drop_in: DROP_IN.map(str::to_owned).into(),
        gives_up: "the order: units after that target may start before it has".into(),
        ..advisor.create_advice("needless-ordering", &[index], saving_us.saturating_sub(cpu_us))
    })
}
