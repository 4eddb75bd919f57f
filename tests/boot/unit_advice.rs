//! Advice on units. The `scenario-*` files come from `systemd-guest` and `scenarios/`, and
//! `bench/run boot units` checks their predictions by boots.

use std::path::Path;

use forelink_boot::input::Input;
use forelink_boot::report::Report;
use forelink_boot::user_space::Until;
use serde_json::{Value, json};

use crate::{boot, column, data, entry, json_of, keep_lines, report, saved, succeed};

const NETWORK_WAIT: &str = "systemd-networkd-wait-online.service";

fn read_scenario(name: &str) -> String {
    data(&format!("scenario-{name}.export")) + &data(&format!("scenario-{name}.units"))
}

fn get_advice(log: &str) -> Value {
    json_of(boot("report").arg("--until=kiosk").arg(saved(log).path()))["advice"].clone()
}

fn get_saving_ms(advice: &Value, kind: &str) -> u64 {
    entry(advice, "kind", kind)["saving_us"].as_u64().unwrap() / 1000
}

fn mentions_unit(advice: &Value, unit: &str) -> bool {
    column(advice, "units").to_string().contains(unit)
}

/// Returns `log` with `value` prepended to the property `name` of `unit`.
fn extend_property(log: &str, unit: &str, name: &str, value: &str) -> String {
    let (before, after) = log.split_once(&format!("\nId={unit}\n")).unwrap();
    let after = after.replacen(&format!("\n{name}="), &format!("\n{name}={value} "), 1);
    format!("{before}\nId={unit}\n{after}")
}

/// Returns a journal in which systemd logs `messages`, each at a time in seconds.
fn format_journal(messages: &[(f64, &str)]) -> String {
    let start =
        "[    0.000000] Linux version 6.1.0\n[    1.000000] Run /sbin/init as init process\n";
    let lines = messages.iter().map(|(time, text)| match text.contains("+0x") {
        true => format!("[{time:12.6}] {text}\n"),
        false => format!("[{time:12.6}] systemd[1]: {text}\n"),
    });
    let end = "[  100.000000] systemd[1]: Reached target Multi-User System.\n\
               [  100.000000] systemd[1]: Startup finished in 1s (kernel) + 99s (userspace) = 100s.\n";
    start.to_owned() + &lines.collect::<String>() + end
}

#[test]
fn a_saving_ends_where_another_path_becomes_critical() {
    let log = read_scenario("waits");
    let advice = get_advice(&log);
    assert_eq!(get_saving_ms(&advice, "failed-unit"), 2246);
    assert_eq!(get_saving_ms(&advice, "fixed-delay"), 1500);
    // It takes 3 s, but the database's 1 s runs beside it.
    assert_eq!(get_saving_ms(&advice, "needless-ordering"), 1975);
    // It takes 5.4 s, but the device's timeout runs beside it.
    assert_eq!(get_saving_ms(&advice, "network-wait"), 1177);
    assert_eq!(
        entry(&advice, "kind", "network-wait")["add"],
        json!([format!("systemd.mask={NETWORK_WAIT}")])
    );
    for unit in ["printer.service", "database.service", "absent.device"] {
        assert!(!mentions_unit(&advice, unit), "{unit}");
    }
    let text = succeed(boot("report").arg("--until=kiosk").arg(saved(&log).path()));
    assert!(
        text.contains("`systemctl edit backup.service`") && text.contains("sleep 1.5"),
        "{text}"
    );
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    assert!(!column(&report(&log)["advice"], "kind").to_string().contains("needless-ordering"));
}

#[test]
fn a_named_line_gets_advice_only_if_its_unit_is_known() {
    let log = saved(read_scenario("waits"));
    let report_until =
        |pattern| json_of(boot("report").args(["--until-line", pattern]).arg(log.path()));
    assert_eq!(get_saving_ms(&report_until("first frame")["advice"], "fixed-delay"), 1500);
    let report = report_until("Startup finished");
    assert!(!mentions_unit(&report["advice"], ".service"));
    assert!(report["notes"].to_string().contains("which unit printed"));
}

#[test]
fn a_unit_that_something_needs_gets_no_advice() {
    let (waits, work) = (read_scenario("waits"), read_scenario("work"));
    for (log, unit, changed_unit, property, value) in [
        (&waits, NETWORK_WAIT, NETWORK_WAIT, "RequiredBy", "upload.service"),
        (&waits, NETWORK_WAIT, "tmp.mount", "After", "network-online.target"),
        (&waits, "backup.service", "backup.service", "RequiredBy", "kiosk.service"),
        (&waits, "backup.service", "backup.service", "WantedBy", "kiosk.service"),
        (&waits, "backup.service", "getty.target", "After", "backup.service"),
        (
            &work,
            "ldconfig.service",
            "systemd-update-done.service",
            "After",
            "systemd-sysctl.service",
        ),
        (&work, "modprobe@drm.service", "modprobe@drm.service", "BoundBy", "kiosk.service"),
    ] {
        assert!(mentions_unit(&get_advice(log), unit), "{unit}");
        let changed = extend_property(log, changed_unit, property, value);
        assert!(!mentions_unit(&get_advice(&changed), unit), "{unit} {property}");
    }
    let with_display = work.replace("MESSAGE=PCI: CLS", "MESSAGE=[drm] Initialized bochs-drm");
    assert!(!mentions_unit(&get_advice(&with_display), "modprobe@drm"));
    let remote_root = waits.replace("rdinit=/start", "root=/dev/nfs");
    assert!(!mentions_unit(&get_advice(&remote_root), NETWORK_WAIT));
    for log in
        [keep_lines(&work, |line| !line.starts_with("RequiredBy=")), data("scenario-work.export")]
    {
        assert!(!get_advice(&log).to_string().contains("mask"));
    }
}

#[test]
fn on_one_cpu_removed_work_saves_its_cpu_time() {
    let advice = get_advice(&read_scenario("work"));
    // The unit takes 1651 ms, of which 465 ms are on the CPU.
    assert_eq!(get_saving_ms(&advice, "module-load"), 408);
    let commands = &entry(&advice, "kind", "update-work")["commands"];
    assert_eq!(
        commands.as_array().unwrap().last().unwrap(),
        "/usr/lib/systemd/systemd-update-done"
    );
    assert!(
        !column(&get_advice(&read_scenario("waits")), "kind").to_string().contains("update-work")
    );
}

#[test]
fn a_programs_saving_counts_only_where_the_boot_waits_for_it() {
    let input = Input::read("waits", read_scenario("waits").as_bytes()).unwrap();
    let predict_saving = |program: &str| {
        let estimator = |path: &Path| (path == Path::new(program)).then_some(20_000);
        let until = Until::Unit("kiosk".into());
        let report = Report::with_estimator(&input, None, None, &until, Some(&estimator)).unwrap();
        let advice = report.advice.into_iter().find(|advice| advice.kind == "program-start")?;
        assert_eq!(advice.commands[1], format!("forelink prepare {program}"));
        advice.saving_us
    };
    assert_eq!(predict_saving("/bin/echo"), Some(20_000));
    assert_eq!(predict_saving("/usr/lib/systemd/systemd-logind"), None);
}

#[test]
fn a_log_alone_counts_the_time_in_which_nothing_else_starts() {
    let messages = [
        (2.0, "Starting Journal Service..."),
        (3.0, "Started Journal Service."),
        (62.0, "Timed out waiting for device /dev/sdb1."),
        (62.0, "Dependency failed for Swap."),
        (62.0, "Starting Network Manager Wait Online..."),
        (62.0, "Starting Printer..."),
        (70.0, "Started Printer."),
        (100.0, "Finished Network Manager Wait Online."),
    ];
    let advice = report(format_journal(&messages))["advice"].clone();
    assert_eq!(get_saving_ms(&advice, "device-timeout"), 59_000);
    assert_eq!(get_saving_ms(&advice, "network-wait"), 30_000);
    assert_eq!(
        entry(&advice, "kind", "network-wait")["commands"],
        json!(["systemctl disable NetworkManager-wait-online.service"])
    );
    let with_mount =
        [&messages[..], &[(100.0, "Mounting /srv..."), (100.0, "Mounted /srv.")]].concat();
    assert_eq!(
        column(&report(format_journal(&with_mount))["advice"], "kind"),
        json!(["device-timeout"])
    );
}

#[test]
fn a_slow_module_counts_only_if_the_boot_waits_for_its_load() {
    let list_kinds = |description: &str| {
        let journal = format_journal(&[
            (2.0, &format!("Starting {description}...")),
            (3.0, "calling  init_module+0x0/0x10 [floppy] @ 80"),
            (6.0, "initcall init_module+0x0/0x10 [floppy] returned -19 after 3000000 usecs"),
            (100.0, &format!("Finished {description}.")),
        ]);
        column(&report(journal)["advice"], "kind")
    };
    assert_eq!(list_kinds("Load Kernel Modules"), json!(["absent-device"]));
    assert_eq!(list_kinds("Database"), json!([]));
}

/// The log is from `bench/run systemd-appliance`, which checks the advice by a boot.
#[test]
fn a_service_that_waits_for_udev_is_advised_to_start_early() {
    let log = data("appliance.json");
    let advice = &json_of(boot("report").arg("--until=player").arg(saved(&log).path()))["advice"];
    assert_eq!(entry(advice, "kind", "early-start")["units"], json!(["dev-fb0.device"]));
    assert!(!column(&report(&log)["advice"], "kind").to_string().contains("early-start"));
}
