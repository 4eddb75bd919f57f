//! Units that delay the boot by waiting: for the network, a device, a timeout or a fixed time.

use super::{Advice, UnitAdvisor, add_mask, join_names};
use crate::markers::starts_with_any;
use crate::milliseconds;
use crate::user_space::{Unit, UnitResult, get_systemd_message};

/// The services behind `network-online.target`, by id and by description.
const NETWORK_WAITS: [(&str, &[&str]); 4] = [
    (
        "systemd-networkd-wait-online.service",
        &["Wait for Network to be Configured", "Wait for Network to be Online"],
    ),
    ("NetworkManager-wait-online.service", &["Network Manager Wait Online"]),
    ("connman-wait-online.service", &["Wait for network to be configured by ConnMan"]),
    ("ifupdown-wait-online.service", &["Wait for network to be configured by ifupdown"]),
];
/// Words in the names of the services that bring storage over the network.
const REMOTE_STORAGE_WORDS: [&str; 9] =
    ["iscsi", "nbd", "rbd", "ceph", "gluster", "drbd", "nvmf", "fcoe", "autofs"];
/// A unit that fails sooner has not run into a timeout.
const MIN_TIMEOUT_US: u64 = 1_000_000;

pub(super) fn list_advice(advisor: &UnitAdvisor, needs_network: bool) -> Vec<Advice> {
    let mut list = Vec::from_iter(suggest_removing_devices(advisor));
    for &index in &advisor.candidates {
        let unit = &advisor.units[index];
        if let Some(id) = get_network_wait_id(unit) {
            list.extend(suggest_no_network_wait(advisor, index, id).filter(|_| !needs_network));
        } else if is_udev_settle(unit) {
            list.extend(suggest_no_udev_settle(advisor, index));
        } else if unit.result == UnitResult::Failed {
            let is_goal = advisor.timeline.user_space.goal == Some(index);
            list.extend(suggest_repair(advisor, index).filter(|_| !is_goal));
        } else {
            list.extend(suggest_no_sleep(advisor, index));
        }
    }
    list
}

fn get_network_wait_id(unit: &Unit) -> Option<&'static str> {
    let mut services = NETWORK_WAITS.iter();
    let found = services.find(|(id, names)| unit.name == *id || names.contains(&unit.name));
    found.map(|(id, _)| *id)
}

pub(super) fn is_udev_settle(unit: &Unit) -> bool {
    unit.name == "systemd-udev-settle.service"
        || unit.name.eq_ignore_ascii_case("udev Wait for Complete Device Initialization")
        || unit.name == "Wait for udev To Complete Device Initialization"
}

fn format_duration(unit: &Unit) -> String {
    milliseconds(unit.duration_us.unwrap_or(0))
}

/// Whether a file system or a block device may depend on the wait for the network in `wait`.
fn has_remote_storage(advisor: &UnitAdvisor, wait: &Unit) -> bool {
    let is_storage_service = |name: &str| {
        let name = name.to_ascii_lowercase();
        REMOTE_STORAGE_WORDS.iter().any(|word| name.contains(word))
    };
    let has_remote_mount = advisor.properties.values().any(|properties| {
        [".mount", ".swap"].iter().any(|suffix| properties.id.ends_with(suffix))
            && properties.is_ordered_after("network-online.target")
    });
    let later_lines = advisor.boot.iterate_lines().filter(|line| line.number > wait.last_line);
    let mut later_messages =
        later_lines.map(|line| get_systemd_message(&line).unwrap_or(line.text));
    has_remote_mount
        || advisor
            .units
            .iter()
            .any(|it| it.result != UnitResult::Skipped && is_storage_service(it.name))
        || advisor.properties.is_empty()
            && later_messages.any(|text| starts_with_any(text, &["Mounting ", "Activating swap "]))
}

fn suggest_no_network_wait(advisor: &UnitAdvisor, index: usize, id: &str) -> Option<Advice> {
    let unit = &advisor.units[index];
    let is_required = advisor.get_properties(unit).and_then(|it| it.is_required) == Some(true);
    (!is_required && !has_remote_storage(advisor, unit)).then_some(())?;
    let dependents = advisor.units.iter().filter(|other| {
        other.result != UnitResult::Skipped
            && !other.is_target
            && advisor
                .get_properties(other)
                .is_some_and(|it| it.is_ordered_after("network-online.target"))
    });
    let dependents = Some(join_names(dependents.map(|other| other.name)));
    let dependents = dependents.filter(|names| !names.is_empty());
    let has_failed = unit.result == UnitResult::Failed;
    let advice = Advice {
        title: "Do not wait for the network, if no service needs it at its start".into(),
        reason: match has_failed {
            true => {
                format!("the wait fails after {}, and the boot continues", format_duration(unit))
            }
            false => format!("the wait takes {}", format_duration(unit)),
        },
        // A unit that requires a disabled service still starts it.
        commands: vec![format!("systemctl disable {id}")],
        gives_up: format!(
            "a configured network at the start of {}",
            dependents.as_deref().unwrap_or("the units after network-online.target")
        ),
        ..advisor.create_wait_advice("network-wait", &[index])
    };
    Some(if advisor.can_mask(unit) { add_mask(advice, unit) } else { advice })
}

/// The timeouts of several devices run concurrently, so they are one piece of advice.
fn suggest_removing_devices(advisor: &UnitAdvisor) -> Option<Advice> {
    let indices =
        advisor.find_candidates(|unit| unit.is_device() && unit.result == UnitResult::Failed);
    let slowest = &advisor.units[*indices.first()?];
    let names = join_names(indices.iter().map(|&index| advisor.units[index].name));
    Some(Advice {
        title: format!("Do not wait for {names}"),
        reason: format!(
            "systemd times out after {}, and the boot continues",
            format_duration(slowest)
        ),
        edit: Some("correct or remove what names it: /etc/fstab, /etc/crypttab or a unit".into()),
        gives_up: "the use of that device, on a machine that has it".into(),
        ..advisor.create_wait_advice("device-timeout", &indices)
    })
}

fn suggest_repair(advisor: &UnitAdvisor, index: usize) -> Option<Advice> {
    let unit = &advisor.units[index];
    (!unit.is_device() && unit.duration_us >= Some(MIN_TIMEOUT_US)).then(|| Advice {
        title: format!("Repair {}, which fails", unit.name),
        reason: format!("the boot waits {} for it, and then continues", format_duration(unit)),
        edit: Some("remove the cause that its messages give, or disable it if it is unused".into()),
        gives_up: "nothing, but the repaired unit takes some time too".into(),
        ..advisor.create_wait_advice("failed-unit", &[index])
    })
}

/// Storage pools depend on this wait, so the advice does not mask it.
fn suggest_no_udev_settle(advisor: &UnitAdvisor, index: usize) -> Option<Advice> {
    let unit = &advisor.units[index];
    let delay_us = advisor.schedule.predict_removal(&[index]);
    (delay_us >= advisor.min_saving_us)
        .then(|| Advice {
            title: "Wait for the devices that are needed, not for all".into(),
            saving_us: None,
            reason: format!(
                "it delays the boot by up to {}; udev's work remains",
                milliseconds(delay_us)
            ),
            edit: Some(
                "in the units that want systemd-udev-settle, name their .device units".into(),
            ),
            gives_up: "finding devices that are not named; storage pools such as ZFS need that"
                .into(),
            ..advisor.create_advice("udev-settle", &[index], 0)
        })
        .filter(|_| unit.result == UnitResult::Done)
}

fn suggest_no_sleep(advisor: &UnitAdvisor, index: usize) -> Option<Advice> {
    let unit = &advisor.units[index];
    let commands = advisor.get_properties(unit)?.service.commands.iter();
    // The unit's message may come before or during its `ExecStartPost=`.
    let user_space = &advisor.timeline.user_space;
    let is_end = user_space.ends_in_goal && user_space.goal == Some(index);
    let (command, sleep_us) = commands
        .filter(|it| it.setting == "ExecStartPre" || it.setting == "ExecStartPost" && !is_end)
        .find_map(|command| Some((command, command.get_sleep_time()?)))
        .filter(|(_, sleep_us)| Some(*sleep_us) <= unit.duration_us)?;
    let saving_us = advisor.schedule.predict_reduction(|i| if i == index { sleep_us } else { 0 });
    Some(Advice {
        title: format!("Replace the sleep in {} with a dependency", unit.name),
        reason: format!("it sleeps for {} whatever is ready", milliseconds(sleep_us)),
        evidence: vec![command.quote()],
        edit: Some(format!(
            "replace that {}= with an ordering on what it waits for",
            command.setting
        )),
        gives_up: "nothing once the ordering is right; what it waits for may take time too".into(),
        ..advisor.create_advice("fixed-delay", &[index], saving_us)
    })
}
