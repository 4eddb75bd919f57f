//! A service that waits for udev to find a device that is present from the start.

use super::{Advice, UnitAdvisor};
use crate::milliseconds;
use crate::user_space::UnitResult;

/// A shorter wait is not worth a service's default dependencies.
const MIN_WAIT_US: u64 = 1_000_000;

/// The advice has no figure: the service then competes with the rest of the boot for the CPU.
pub(super) fn suggest_early_start(advisor: &UnitAdvisor) -> Option<Advice> {
    let user_space = &advisor.timeline.user_space;
    let [.., device, goal] = user_space.critical_chain.as_slice() else { return None };
    let wait_us = device.duration_us.filter(|&it| it >= MIN_WAIT_US)?;
    let is_applicable = !user_space.awaits_all_jobs
        && goal.name.ends_with(".service")
        && device.is_device()
        && device.result == UnitResult::Done
        && advisor.get_properties(goal)?.is_ordered_after(device.name);
    let indices = advisor.find_candidates(|unit| unit.name == device.name);
    is_applicable.then(|| Advice {
        title: format!("Start {} without waiting for udev", goal.name),
        saving_us: None,
        reason: format!(
            "it waits {} for {}, which udev handles among all devices",
            milliseconds(wait_us),
            device.name
        ),
        edit: Some(
            "in its unit: DefaultDependencies=no, CPUWeight=10000, and modprobe for the device"
                .into(),
        ),
        gives_up: "udev's links, mounts and the network at its start; other units end later".into(),
        ..advisor.create_advice("early-start", &indices, 0)
    })
}
