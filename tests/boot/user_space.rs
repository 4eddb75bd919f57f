//! The boot after init. The `systemd-*` files come from `capture-systemd`, and hold two boots of
//! Debian 13 in every form, with what systemd-analyze said about them.

use std::fs;
use std::process::Command;

use forelink_boot::input::Input;
use forelink_boot::report::Report;
use forelink_boot::user_space::{Unit, UnitResult, Until};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    FORELINK, boot, column, data, entry, error_of, json_of, keep_lines, report, saved, succeed,
};

const GUESTS: [&str; 2] = ["initrd", "plain"];

/// A journal as systemd 255 and earlier print it, with descriptions in place of ids.
const KIOSK_JOURNAL: &str = "\
[    0.000000] kiosk kernel: Linux version 6.1.0 (a@b) #1 SMP
[    0.900000] kiosk kernel: Freeing unused kernel image (initmem) memory: 4000K
[    1.000000] kiosk kernel: Run /sbin/init as init process
[    1.100000] kiosk systemd[1]: systemd 252 running in system mode
[    1.200000] kiosk systemd[1]: Starting Journal Service...
[    1.300000] kiosk systemd[1]: Starting Slow Database...
[    0.900000] kiosk systemd-journald[90]: Journal started
[    1.400000] kiosk systemd[1]: Started Journal Service.
[    2.000000] kiosk systemd[1]: Starting Broken Helper...
[    3.000000] kiosk systemd[1]: Failed to start Broken Helper.
[   30.900000] kiosk systemd[1]: Finished Slow Database.
[   30.900100] kiosk systemd[1]: Started Cron.
[   30.900200] kiosk systemd[1]: Started kiosk.service - Kiosk.
[   31.000000] kiosk systemd[1]: Reached target Multi-User System.
[   31.100000] kiosk systemd[1]: Startup finished in 2s (firmware) + 500ms (loader) + 600ms (kernel) + 30.500s (userspace) = 33.600s.
[   33.000000] kiosk kiosk[200]: first frame
[  900.000000] kiosk systemd[1]: Starting Daily Cleanup...
";

fn read_capture(guest: &str, form: &str) -> String {
    data(&format!("systemd-{guest}.{form}"))
}

/// Converts `1min 2.345s` or `345ms` to microseconds.
fn parse_time_span(text: &str) -> i64 {
    let terms = text.split_whitespace().map(|term| {
        let units = [("min", 60e6), ("ms", 1e3), ("us", 1.0), ("s", 1e6)];
        let parse = |(suffix, unit_us): &(&str, f64)| {
            Some(term.strip_suffix(suffix)?.parse::<f64>().ok()? * unit_us)
        };
        units.iter().find_map(parse).unwrap_or_else(|| panic!("no time span: {text}"))
    });
    terms.sum::<f64>() as i64
}

/// Returns the durations in `systemd-analyze blame`, except those of devices.
fn parse_blame(analysis: &str) -> Vec<(&str, i64)> {
    let rows =
        analysis.lines().filter(|line| line.trim_start().starts_with(|c: char| c.is_ascii_digit()));
    let rows =
        rows.filter_map(|row| row.rsplit_once(' ')).filter(|(_, name)| !name.ends_with(".device"));
    rows.map(|(duration, name)| (name, parse_time_span(duration))).collect()
}

/// Returns the units of `systemd-analyze critical-chain` that have a time, earliest first, and
/// whether each has a duration.
fn parse_chain(analysis: &str) -> Vec<(&str, bool)> {
    let rows = analysis.lines().rev().filter_map(|line| line.split_once(" @"));
    rows.map(|(name, times)| (name.trim_start_matches([' ', '└', '─']), times.contains('+')))
        .collect()
}

fn get_chain_names(report: &Value, has_duration_only: bool) -> Vec<&str> {
    let units = report["critical_chain"].as_array().unwrap().iter();
    let units = units.filter(|unit| !has_duration_only || unit["duration_us"] != 0);
    units.map(|unit| unit["name"].as_str().unwrap()).collect()
}

/// Returns, for each unit in the blame list that `report` times, how far the two durations differ.
fn compare_with_blame(report: &Value, analysis: &str) -> Vec<i64> {
    let units = report["units"].as_array().unwrap();
    let errors = parse_blame(analysis).into_iter().filter_map(|(name, expected_us)| {
        let unit =
            units.iter().rfind(|unit| unit["name"] == name && unit["in_initramfs"] == false)?;
        Some((unit["duration_us"].as_i64()? - expected_us).abs())
    });
    let mut errors: Vec<_> = errors.collect();
    errors.sort();
    errors
}

fn report_until(log: &str, option: &str, value: &str) -> Value {
    json_of(boot("report").args([option, value]).arg(saved(log).path()))
}

#[test]
fn with_the_units_properties_times_and_chain_equal_systemd_analyzes() {
    for guest in GUESTS {
        let analysis = read_capture(guest, "analyze");
        // systemd-analyze also lists `-.slice`, which became active after its successor.
        let names = parse_chain(&analysis).into_iter().map(|(name, _)| name);
        let expected_chain: Vec<_> = names.filter(|name| *name != "-.slice").collect();
        for form in ["json", "export", "monotonic", "dmesg", "serial"] {
            let report = report(read_capture(guest, form) + "\n" + &read_capture(guest, "units"));
            let errors = compare_with_blame(&report, &analysis);
            assert!(
                errors.len() >= 25 && errors.iter().all(|error| *error <= 1000),
                "{guest} {form}: {errors:?}"
            );
            assert_eq!(get_chain_names(&report, false), expected_chain, "{guest} {form}");
            assert_eq!(report["critical_chain_is_inferred"], false);
        }
    }
}

#[test]
fn a_journal_alone_agrees_with_systemd_analyze() {
    for guest in GUESTS {
        let (analysis, dmesg) =
            (read_capture(guest, "analyze"), report(read_capture(guest, "dmesg")));
        let report = report(read_capture(guest, "json"));
        assert_eq!(report["init_us"], dmesg["init_us"], "the kernel's own time");
        // These guests took over a minute, and systemd's message follows a unit's change of state.
        let errors = compare_with_blame(&report, &analysis);
        assert!(errors.len() >= 25 && errors[errors.len() / 2] < 100_000, "{guest}: {errors:?}");
        let user_space =
            analysis.split_once(" (userspace)").unwrap().0.rsplit_once(" + ").unwrap().1;
        assert_eq!(
            entry(&report["phases"], "name", "user space")["duration_us"],
            parse_time_span(user_space)
        );
        assert_eq!(entry(&report["phases"], "name", "initramfs")["start_us"], dmesg["init_us"]);
        assert_eq!(column(&report["units"], "in_initramfs")[0], guest == "initrd");
    }
}

/// Ends each guest's boot at each of its services, and compares with the chain of `After=`.
#[test]
fn an_inferred_chain_is_certain_only_of_true_links_and_lists_all_of_them() {
    let (mut certain_count, mut uncertain_count) = (0, 0);
    for guest in ["systemd-initrd", "systemd-plain", "scenario-waits", "scenario-work"] {
        let (journal, units) = (data(&format!("{guest}.export")), data(&format!("{guest}.units")));
        let is_used = |line: &str| {
            line.is_empty()
                || line.contains("TimestampMono")
                || ["Id=", "After=", "Condition"].iter().any(|it| line.starts_with(it))
        };
        let journal = keep_lines(&journal, |line| !line.starts_with("CODE_"));
        let inputs = [journal.clone(), journal + &keep_lines(&units, is_used)]
            .map(|text| Input::read(guest, text.as_bytes()).unwrap());
        let whole_boot = Report::new(&inputs[0], None, None, &Until::Default).unwrap();
        let goals = whole_boot.timeline.user_space.units.iter().filter(|unit| {
            unit.result == UnitResult::Done && !unit.in_initramfs && unit.name.ends_with(".service")
        });
        for goal in goals {
            let until = Until::Unit(goal.name.to_owned());
            let [inferred, exact] = inputs.each_ref().map(|input| {
                Report::new(input, None, None, &until).unwrap().timeline.user_space.critical_chain
            });
            let context = format!("{guest}, {}:\n{inferred:?}\n{exact:?}", goal.name);
            for unit in inferred.iter().rev().skip(1) {
                let is_certain = unit.is_certain == Some(true);
                assert!(
                    !is_certain || exact.iter().any(|it| it.name == unit.name),
                    "{}: {context}",
                    unit.name
                );
                certain_count += usize::from(is_certain);
                uncertain_count += usize::from(!is_certain);
            }
            for unit in exact.iter().filter(|unit| unit.duration_us > Some(0)) {
                let is_listed =
                    |it: &Unit| it.name == unit.name || it.alternatives.contains(&unit.name);
                assert!(inferred.iter().any(is_listed), "{}: {context}", unit.name);
            }
        }
    }
    assert!(certain_count > 40 && uncertain_count > 40, "{certain_count} {uncertain_count}");
}

/// Stand-ins for journalctl and systemctl print a guest's output.
#[test]
fn the_running_system_is_read_through_systemds_tools() {
    let directory = tempfile::tempdir().unwrap();
    let (journal, units) = (read_capture("plain", "export"), read_capture("plain", "units"));
    for (tool, output) in [("journalctl", &journal), ("systemctl", &units)] {
        let path = directory.path().join(tool);
        fs::write(path.with_extension("output"), output).unwrap();
    }
    let script = r#"printf '#!/bin/sh\nexec cat "$0.output"\n' | tee "$1/journalctl" >"$1/systemctl"
        chmod +x "$1"/*ctl; mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system
        PATH=$1:$PATH "$0" boot report --json"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, FORELINK]).arg(directory.path());
    let running: Value = succeed(&mut command).parse().unwrap();
    assert_eq!(running["critical_chain_is_inferred"], false);
    assert_eq!(running["units"], report(journal + &units)["units"]);
}

#[test]
fn the_structured_formats_give_one_report() {
    let get_figures = |log: &[u8]| {
        let report = report(log);
        json!(["init_us", "phases", "units", "critical_chain", "notes"].map(|key| &report[key]))
    };
    let journal = read_capture("initrd", "json");
    let expected = get_figures(journal.as_bytes());
    let pretty = journal.lines().map(|line| format!("{:#}\n", line.parse::<Value>().unwrap()));
    let export = read_capture("initrd", "export");
    // A binary value may hold anything, also what looks like another field.
    let message = b"Reached target graphical.target - Graphical Interface.";
    let (before, after) =
        export.split_once(&format!("MESSAGE={}\n", str::from_utf8(message).unwrap())).unwrap();
    let encode = |name: &str, value: &[u8]| {
        [name.as_bytes(), b"\n", &(value.len() as u64).to_le_bytes(), value, b"\n"].concat()
    };
    let fields =
        [encode("MESSAGE", message), encode("DATA", b"\xff\nMESSAGE=other\n\n__CURSOR=x")].concat();
    for (name, form) in [
        ("export", export.clone().into_bytes()),
        ("binary fields", [before.as_bytes(), &fields, after.as_bytes()].concat()),
        ("json-pretty", pretty.collect::<String>().into()),
        (
            "json-seq",
            journal.lines().map(|line| format!("\x1e{line}\n")).collect::<String>().into(),
        ),
        ("CR", export.replace('\n', "\r").into()),
        ("no-break spaces", export.replace(" - ", "\u{a0}-\u{a0}").into()),
        (
            "an array",
            format!(
                "{:#}",
                journal.lines().map(|line| line.parse::<Value>().unwrap()).collect::<Value>()
            )
            .into(),
        ),
        ("CRLF, a title", format!("$ journalctl\n\n{export}").replace('\n', "\r\n").into()),
    ] {
        assert_eq!(get_figures(&form), expected, "{name}");
    }
    let truncated = report(&journal[..journal.len() - 20]);
    assert!(truncated["notes"].to_string().contains("left out: 1"));
    let two_boots = saved(read_capture("plain", "export") + &export);
    assert_eq!(json_of(boot("report").arg(two_boots.path()))["units"], expected[2]);
}

#[test]
fn journalds_read_times_are_not_taken_for_the_kernels() {
    let journal = read_capture("initrd", "monotonic");
    for log in [
        keep_lines(&journal, |line| line.contains(" kernel: ")),
        keep_lines(&journal, |line| !line.contains("Linux version")),
    ] {
        let report = report(log);
        assert_eq!((&report["init_us"], &report["gaps"]), (&Value::Null, &json!([])));
        assert!(report["notes"].to_string().contains("journald read them"));
    }
    let report = report(&journal);
    assert_eq!(
        column(&report["phases"], "duration_us"),
        json!([13_555_000, 45_154_000, 71_542_000])
    );
    assert_eq!(entry(&report["units"], "name", "tmp.mount")["duration_us"], Value::Null);
    assert_eq!(
        entry(&report["units"], "name", "kiosk.service")["duration_us"],
        129_542_502 - 122_646_987
    );
}

#[test]
fn a_serial_capture_goes_on_to_the_login_prompt() {
    let capture = read_capture("plain", "serial");
    let timed = report(&capture);
    assert_eq!(timed["end"]["name"], "the login prompt");
    // The kernel's clock is 0.98 to 1.00 s behind the host's.
    assert!(
        (timed["end"]["time_us"].as_i64().unwrap() - (85_599_332 - 990_000)).abs() < 10_000,
        "{}",
        timed["end"]
    );
    let errors = compare_with_blame(&timed, &read_capture("plain", "analyze"));
    assert!(errors.len() >= 20 && errors[errors.len() / 2] < 100_000, "{errors:?}");
    assert!(
        !column(&timed["units"], "result").to_string().contains("unfinished"),
        "{}",
        timed["units"]
    );
    assert!(get_chain_names(&timed, true).ends_with(&["kiosk.service"]));

    let with_line_feeds = report(capture.replace("\r\n", "\n").replace('\r', "\n"));
    assert_eq!(with_line_feeds["units"], timed["units"]);

    let without_host_times: String = capture
        .lines()
        .filter_map(|line| Some(line.split_once("] ")?.1.to_owned() + "\n"))
        .collect();
    let untimed = report(&without_host_times);
    assert_eq!(untimed["end"]["is_complete"], false);
    assert!(untimed["notes"].to_string().contains("console output has no times"));
    let error =
        error_of(boot("report").arg("--until-line=login:").arg(saved(without_host_times).path()));
    assert!(error.contains("grabserial -t"), "{error}");
}

#[test]
fn an_older_journal_is_put_on_the_kernels_clock() {
    let report = report(KIOSK_JOURNAL);
    assert_eq!(entry(&report["units"], "name", "Slow Database")["duration_us"], 30_000_000);
    assert_eq!(entry(&report["units"], "name", "Broken Helper")["result"], "failed");
    assert!(!report["units"].to_string().contains("Daily Cleanup"));
    assert_eq!(get_chain_names(&report, false), ["Slow Database", "Multi-User System"]);
    assert_eq!(
        [&report["firmware_us"], &report["before_kernel_us"], &report["total_us"]],
        [2_000_000, 2_500_000, 34_000_000]
    );
    let text = succeed(boot("report").arg(saved(KIOSK_JOURNAL).path()));
    assert!(
        text.contains("Slowest units\n 30000.0 ms  Slow Database") && text.contains("boot loader"),
        "{text}"
    );
}

#[test]
fn the_user_names_the_end() {
    let by_unit = report_until(KIOSK_JOURNAL, "--until", "kiosk");
    assert_eq!(
        by_unit["end"],
        json!({"name": "kiosk.service", "time_us": 31_300_200, "is_complete": true})
    );
    let by_line = report_until(KIOSK_JOURNAL, "--until-line", "first f.ame");
    assert_eq!(by_line["total_us"], 2_500_000 + 33_400_000);
    for report in [by_unit, by_line] {
        assert_eq!(get_chain_names(&report, false), ["Slow Database", "kiosk.service"]);
    }
    assert_eq!(
        report_until(KIOSK_JOURNAL, "--until-line", "^Freeing")["total_us"],
        2_500_000 + 900_000
    );
    let by_output =
        report_until(&read_capture("plain", "json"), "--until-line", "database is ready");
    assert_eq!(get_chain_names(&by_output, true).last(), Some(&"database.service"));
    for (argument, cause) in [
        ("--until=absent.service", "no unit `absent.service`"),
        ("--until=Broken Helper", "failed to start"),
        ("--until=Daily Cleanup", "is starting"),
        ("--until-line=absent", "matches `absent`"),
    ] {
        let error = error_of(boot("report").arg(argument).arg(saved(KIOSK_JOURNAL).path()));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn diff_and_chart_show_user_space() {
    let faster = KIOSK_JOURNAL.replace("[   3", "[   1").replace("30.500s", "10.500s");
    let (before, after) = (saved(KIOSK_JOURNAL), saved(faster));
    let diff = json_of(boot("diff").args([before.path(), after.path()]));
    assert_eq!(diff["total"]["change_us"], -20_000_000);
    assert_eq!(column(&diff["units"], "name"), json!(["Slow Database"]));
    assert_eq!(entry(&diff["critical_chain"], "name", "Slow Database")["after_us"], 10_000_000);
    assert_eq!(entry(&diff["phases"], "name", "user space")["change_us"], -20_000_000);
    let text =
        succeed(boot("diff").arg("--until=Journal Service").args([before.path(), after.path()]));
    assert!(text.contains("to Journal Service") && !text.contains("Multi-User"), "{text}");

    let dmesg = saved(read_capture("plain", "dmesg"));
    let unlike = json_of(boot("diff").args([before.path(), dmesg.path()]));
    assert!(unlike["total"].is_null() && unlike["notes"].to_string().contains("--until"));

    let chart = NamedTempFile::new().unwrap();
    succeed(boot("report").arg("--svg").args([chart.path(), before.path()]));
    succeed(Command::new("xmllint").arg("--noout").arg(chart.path()));
    let chart = fs::read_to_string(chart.path()).unwrap();
    for tooltip in [
        "firmware, from -2500.0 ms",
        "Slow Database, from 1300.0 ms",
        "Broken Helper, from 2400.0 ms",
    ] {
        assert!(chart.contains(tooltip), "{tooltip}");
    }
}
