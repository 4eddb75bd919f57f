//! However a boot was saved, it gives the same report.

use std::process::Command;

use serde_json::{Value, json};

use crate::{boot, column, data, error_of, json_of, keep_lines, report, saved, succeed};

/// All that does not depend on line numbers.
fn findings(report: &Value) -> Value {
    let whole = ["kernel", "command_line", "init_us", "phases", "initcalls", "probes", "modules"];
    let gaps = column(&report["gaps"], "duration_us");
    json!([whole.map(|key| &report[key]), gaps, column(&report["advice"], "saving_us")])
}

/// Rewrites each kernel line from its timestamp and its text.
fn rewrite(log: &str, form: impl Fn(&str, &str) -> String) -> String {
    let stamped = log.lines().filter(|line| line.starts_with('['));
    stamped.map(|line| form(&line[..14], &line[15..]) + "\n").collect()
}

#[test]
fn forms_of_util_linux_dmesg() {
    let raw = data("raw-dmesg-6.12.log").replace('\r', "");
    let (file, expected) = (saved(&raw), findings(&report(&raw)));
    assert_eq!(report(&raw)["init_us"], 2_059_252);
    let dmesg = |option| succeed(Command::new("dmesg").args([option, "-F"]).arg(file.path()));
    for option in ["--color=never", "--color=always", "--raw", "--decode", "--show-delta"] {
        assert_eq!(findings(&report(dmesg(option))), expected, "{option}");
    }
    for option in ["--notime", "--ctime", "--reltime", "--time-format=iso"] {
        let untimed = report(dmesg(option));
        assert_eq!(untimed["phases"], json!([]), "{option}");
        assert_eq!(
            column(&untimed["initcalls"], "duration_us"),
            column(&expected[0][4], "duration_us"),
            "{option}"
        );
        assert!(untimed["notes"].to_string().contains("printk.time=1"), "{option}");
    }
}

#[test]
fn a_real_journal_reads_like_the_dmesg_in_it() {
    let journal = data("journal-6.12.log");
    assert_eq!(report(&journal)["initcalls"].as_array().unwrap().len(), 744);
    assert_eq!(findings(&report(&journal)), findings(&report(journal.replace(" box kernel:", ""))));
}

#[test]
fn forms_of_journals_and_serial_captures() {
    let log = data("stock-6.12.log");
    let expected = findings(&report(&log));
    let utf16 = format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let noisy = log.lines().flat_map(|line| [b"\0\xff\xfe~", line.as_bytes(), b"\r\r\n\xf8{|\r\n"]);
    let forms: [(&str, Vec<u8>); 9] = [
        ("CRLF, a title", format!("My board\n\n{log}").replace('\n', "\r\n").into()),
        ("CR", log.replace('\n', "\r").into()),
        ("UTF-16", utf16),
        ("noise", noisy.flatten().copied().collect()),
        ("a damaged digit", log.replace("[    0.712036]", "[    9.712036]").into()),
        ("boot loader", format!("U-Boot 2024.01\n[ ok ] mmc0\nStarting kernel ...{log}").into()),
        ("caller ids", rewrite(&log, |time, text| format!("{time}[    T1] {text}")).into()),
        ("journal", rewrite(&log, |time, text| format!("{time} box kernel: {text}")).into()),
        (
            "syslog",
            rewrite(&log, |time, text| format!("Jan  2 06:00:00 box kernel: {time} {text}")).into(),
        ),
    ];
    for (name, form) in forms {
        assert_eq!(findings(&report(form)), expected, "{name}");
    }
}

#[test]
fn of_several_boots_the_last_whole_one_is_reported() {
    let (first, second) = (data("stock-6.12.log"), data("modules-6.1.log"));
    let capture = saved(format!("{first}U-Boot\n{second}U-Boot\n{}", &first[..30_000]));
    let last_whole = json_of(boot("report").arg(capture.path()));
    assert_eq!((&last_whole["boot"], &last_whole["boots"]), (&json!(2), &json!(3)));
    assert_eq!(findings(&last_whole), findings(&report(&second)));
    let chosen = json_of(boot("report").arg("--boot=1").arg(capture.path()));
    assert_eq!(findings(&chosen), findings(&report(&first)));
    assert!(error_of(boot("report").arg("--boot=4").arg(capture.path())).contains("holds 3"));
    let diff = json_of(boot("diff").arg("--boot-a=1").args([capture.path(); 2]));
    assert_eq!(diff["init"]["change_us"], 2_220_611 - 2_204_397);

    let untimed = rewrite(&first, |_, text| text.to_owned());
    assert_eq!(report(untimed.repeat(2))["boots"], 2);
    let without_banner = keep_lines(&first, |line| !line.contains("Linux version"));
    assert_eq!(report(without_banner.repeat(2))["boots"], 2);
    let arm = format!("[    0.000000] Booting Linux on physical CPU 0x0\n{first}");
    assert_eq!(report(arm.repeat(2))["boots"], 2);
}

#[test]
fn a_log_that_lacks_something_says_what_to_add() {
    let log = data("stock-6.12.log");
    let notes = |log: &str| report(log)["notes"].to_string();
    let hidden = keep_lines(&log, |line| !line.contains("+0x") && !line.contains(" usecs"));
    assert!(notes(&hidden).contains("add ignore_loglevel"));
    let plain = hidden.replace("initcall_debug", "");
    assert!(notes(&plain).contains("add initcall_debug"));
    assert_eq!(report(&plain)["phases"].as_array().unwrap().len(), 5);
    assert!(notes(&log[60_000..]).contains("log_buf_len"));
    let hung = &log[..log.find("[    1.017194]").unwrap()];
    assert!(notes(hung).contains("in `calling  jent_mod_init"));
    assert!(!notes(&log).contains("add "));
}

#[test]
fn a_typed_version_is_no_boot() {
    let log = data("stock-6.12.log");
    let untimed = rewrite(&log, |_, text| text.into());
    let typed = "# cat /proc/version\nLinux version 6.12.0 (builder) #1 SMP\n#\n";
    let count = |capture: String| report(capture)["boots"].clone();
    assert_eq!(count(format!("{log}{typed}")), 1);
    assert_eq!(count(format!("{log}{typed}{log}")), 2);
    assert_eq!(count(format!("{log}{untimed}")), 2);
}
