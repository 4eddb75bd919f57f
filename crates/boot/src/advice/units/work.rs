//! Work that the boot need not do: optional units, module loads, and what follows an update.

use super::waits::is_udev_settle;
use super::{Advice, UnitAdvisor, add_mask, is_plain_word};
use crate::advice::drivers::is_essential;
use crate::milliseconds;
use crate::user_space::{Unit, UnitResult};

/// A unit that nothing needs in order to boot. Any other may be essential, however slow it is.
struct OptionalUnit {
    id: &'static str,
    kind: &'static str,
    title: &'static str,
    /// Text in a kernel message which shows that the unit has a use, and what its absence means.
    usage_check: Option<(&'static str, &'static str)>,
    gives_up: &'static str,
}

const OPTIONAL_UNITS: [OptionalUnit; 6] = [
    OptionalUnit {
        id: "modprobe@drm.service",
        kind: "module-load",
        title: "Do not load the drm module",
        usage_check: Some(("[drm]", "no graphics driver uses it")),
        gives_up: "logind's access to a graphics device that is added later",
    },
    OptionalUnit {
        id: "modprobe@efi_pstore.service",
        kind: "module-load",
        title: "Do not load the efi_pstore module",
        usage_check: Some(("EFI v", "the firmware is not EFI")),
        gives_up: "archiving crash logs from EFI variables, on a machine that has them",
    },
    OptionalUnit {
        id: "e2scrub_reap.service",
        kind: "optional-unit",
        title: "Do not look for e2scrub's LVM snapshots",
        usage_check: Some(("device-mapper", "the system has no LVM volume")),
        gives_up: "removing the snapshots of an interrupted e2scrub, on a machine with LVM",
    },
    OptionalUnit {
        id: "keyboard-setup.service",
        kind: "optional-unit",
        title: "Do not set the text console's keymap, if nobody types there",
        usage_check: None,
        gives_up: "the keyboard layout on the text console, also for passwords",
    },
    OptionalUnit {
        id: "console-setup.service",
        kind: "optional-unit",
        title: "Do not set the text console's font, if nobody uses that console",
        usage_check: None,
        gives_up: "the font and keyboard layout on the text console",
    },
    OptionalUnit {
        id: "systemd-binfmt.service",
        kind: "optional-unit",
        title: "Do not register further executable formats, if they are unused",
        usage_check: None,
        gives_up: "executing the formats in binfmt.d directly, such as other processors' programs",
    },
];

/// The units with `ConditionNeedsUpdate=`, and the command that each runs. The last one records
/// that the others are done.
const UPDATE_UNITS: [(&str, &str); 5] = [
    ("systemd-sysusers.service", "systemd-sysusers"),
    ("systemd-hwdb-update.service", "systemd-hwdb update"),
    ("ldconfig.service", "ldconfig -X"),
    ("systemd-journal-catalog-update.service", "journalctl --update-catalog"),
    ("systemd-update-done.service", "/usr/lib/systemd/systemd-update-done"),
];
/// Parts of the names of modules that are loaded early on purpose: for sysctl settings, for a
/// firewall or a watchdog, or to claim a device before its driver does.
const EARLY_MODULE_WORDS: [&str; 10] =
    ["nf", "netfilter", "tables", "vfio", "dm", "zfs", "wdt", "watchdog", "softdog", "tcp"];
const MAX_MODULE_COUNT: usize = 100;

pub(super) fn list_advice(advisor: &UnitAdvisor) -> Vec<Advice> {
    let masks = OPTIONAL_UNITS.iter().filter_map(|optional| suggest_mask(advisor, optional));
    let modules = suggest_fewer_modules(advisor).unwrap_or_default();
    masks.chain(suggest_updating_image(advisor)).chain(modules).collect()
}

fn is_modules_load(unit: &Unit) -> bool {
    ["systemd-modules-load.service", "Load Kernel Modules"].contains(&unit.name)
}

/// Whether `unit` ends only when the modules that are loaded meanwhile have initialized.
pub(super) fn is_module_loader(unit: &Unit) -> bool {
    is_modules_load(unit) || is_udev_settle(unit) || unit.name.starts_with("modprobe@")
}

fn find_completed_unit(advisor: &UnitAdvisor, id: &str) -> Option<usize> {
    advisor.find_candidates(|unit| unit.name == id && unit.result == UnitResult::Done).pop()
}

fn suggest_mask(advisor: &UnitAdvisor, optional: &OptionalUnit) -> Option<Advice> {
    let index = find_completed_unit(advisor, optional.id)?;
    let unit = &advisor.units[index];
    advisor.can_mask(unit).then_some(())?;
    let mut reason = format!("{} takes {}", unit.name, milliseconds(unit.duration_us?));
    if let Some((text, conclusion)) = optional.usage_check {
        // Only a log that has all the kernel's lines shows that one is absent.
        let is_quiet_console = advisor.timeline.kernel.is_none();
        let is_used = advisor.boot.kernel.iter().any(|line| line.text.contains(text));
        (!is_quiet_console && !is_used).then_some(())?;
        reason = format!("{reason}, and {conclusion}");
    }
    let advice = Advice {
        title: optional.title.into(),
        reason,
        gives_up: optional.gives_up.into(),
        ..advisor.create_advice(optional.kind, &[index], advisor.predict_less_work(&[(index, 1.0)]))
    };
    Some(add_mask(advice, unit))
}

fn suggest_updating_image(advisor: &UnitAdvisor) -> Option<Advice> {
    let [.., (last_id, _)] = UPDATE_UNITS;
    let last = advisor.get_properties(&advisor.units[find_completed_unit(advisor, last_id)?])?;
    // The last command would also stop every other such unit from running. All are ordered before it.
    let mut predecessors = advisor.units.iter().filter(|unit| {
        unit.name.ends_with(".service")
            && unit.result != UnitResult::Skipped
            && last.is_ordered_after(unit.name)
    });
    let is_known = |unit: &Unit| UPDATE_UNITS.iter().any(|(id, _)| *id == unit.name);
    predecessors.all(|unit| unit.result == UnitResult::Done && is_known(unit)).then_some(())?;
    let indices: Vec<_> =
        UPDATE_UNITS.iter().filter_map(|(id, _)| find_completed_unit(advisor, id)).collect();
    let has_run =
        |id: &str| advisor.units.iter().any(|it| it.name == id && it.result == UnitResult::Done);
    let commands = UPDATE_UNITS.iter().filter(|(id, _)| has_run(id));
    let changes: Vec<_> = indices.iter().map(|index| (*index, 1.0)).collect();
    Some(Advice {
        title: "Do the work that follows an update when the image is built".into(),
        reason: "it runs after /usr has changed, and so at each boot if /etc is not kept".into(),
        commands: commands.map(|(_, command)| (*command).to_owned()).collect(),
        gives_up: "nothing".into(),
        ..advisor.create_advice("update-work", &indices, advisor.predict_less_work(&changes))
    })
}

/// systemd-modules-load logs each module when its load has ended.
fn suggest_fewer_modules(advisor: &UnitAdvisor) -> Option<Vec<Advice>> {
    let index = advisor.find_candidates(is_modules_load).pop()?;
    let unit = &advisor.units[index];
    let (start_us, duration_us) = (unit.start_us?, unit.duration_us?);
    let insertions = advisor.boot.iterate_lines().filter_map(|line| {
        let (sender, rest) = line.split_unit().0.split_once("]: Inserted module '")?;
        let time_us =
            line.time().filter(|time| (start_us..=start_us + duration_us).contains(time))?;
        sender.starts_with("systemd-modules-load[").then_some((
            line,
            rest.strip_suffix('\'')?,
            time_us,
        ))
    });
    // The cheapest service shows what starting any process costs.
    let services =
        advisor.units.iter().filter(|it| it.name.ends_with(".service") && it.duration_us > Some(0));
    let start_cpu_us = services.filter_map(|it| advisor.get_cpu_time(it)).min().unwrap_or(0);
    let start_fraction =
        advisor.get_cpu_time(unit).map_or(0.0, |cpu_us| start_cpu_us as f64 / cpu_us.max(1) as f64);
    let mut previous_us = start_us + (duration_us as f64 * start_fraction) as u64;
    let mut list = Vec::new();
    for (line, module, time_us) in insertions.take(MAX_MODULE_COUNT) {
        let load_us = time_us.saturating_sub(std::mem::replace(&mut previous_us, time_us));
        let words = || module.split(['_', '-']);
        if !is_plain_word(module)
            || is_essential(words())
            || words().any(|word| EARLY_MODULE_WORDS.contains(&word))
        {
            continue;
        }
        let saving_us = advisor.predict_less_work(&[(index, load_us as f64 / duration_us as f64)]);
        list.push(Advice {
            title: format!("Do not load the {module} module at boot, if it is unused"),
            reason: format!(
                "sysinit.target waits for its load, which takes {}",
                milliseconds(load_us)
            ),
            evidence: vec![line.quote()],
            edit: Some(format!(
                "remove {module} from /etc/modules and the files in modules-load.d"
            )),
            gives_up: "the module, unless a device or a first use makes the kernel request it"
                .into(),
            ..advisor.create_advice("module-load", &[index], saving_us)
        });
    }
    Some(list)
}
