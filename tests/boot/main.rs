//! `forelink boot`. The files in data/ are captures of Debian's kernels in QEMU.

mod advice;
mod dialects;
mod forms;
mod fuzz;
mod memory;
mod traces;
mod unit_advice;
mod user_space;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, tempdir};

const FORELINK: &str = env!("CARGO_BIN_EXE_forelink");

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stdout = String::from_utf8(stdout).unwrap();
    assert!(status.success(), "{command:?}: {}{stdout}", String::from_utf8_lossy(&stderr));
    stdout
}

fn data(name: &str) -> String {
    succeed(Command::new("xz").arg("-dc").arg(in_project(&format!("tests/boot/data/{name}.xz"))))
}

fn saved(content: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

fn boot(action: &str) -> Command {
    let mut command = Command::new(FORELINK);
    command.args(["boot", action]);
    command
}

fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

fn report(log: impl AsRef<[u8]>) -> Value {
    json_of(boot("report").arg(saved(log).path()))
}

fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn entry<'a>(list: &'a Value, field: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[field] == value);
    found.unwrap_or_else(|| panic!("no {value} among {}", column(list, field)))
}

fn keep_lines(log: &str, keep: impl Fn(&str) -> bool) -> String {
    log.lines().filter(|line| keep(line)).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn phases_initcalls_probes_and_gaps_match_the_log() {
    let log = data("stock-6.12.log");
    let report = report(&log);
    assert_eq!(report["init_us"], 2_204_397);
    assert_eq!(column(&report["phases"], "start_us")[2], 504_472);
    let phases = column(&report["phases"], "duration_us");
    assert_eq!(phases.as_array().unwrap().iter().flat_map(Value::as_u64).sum::<u64>(), 2_204_397);
    assert_eq!(report["initcalls"].as_array().unwrap().len(), log.matches("] initcall ").count());
    assert_eq!(report["probes"].as_array().unwrap().len(), log.matches("] probe of ").count());
    assert_eq!(entry(&report["initcalls"], "name", "jent_mod_init")["duration_us"], 140_676);
    assert_eq!(entry(&report["probes"], "device", "00:04")["driver"], "rtc_cmos");
    let gaps = column(&report["gaps"], "duration_us");
    assert!(gaps.as_array().unwrap().contains(&json!(501_930 - 282_635)));
    let inside_an_initcall = json!(1_251_348 - 1_081_882);
    assert!(!gaps.as_array().unwrap().contains(&inside_an_initcall));
}

#[test]
fn the_summary_fits_one_screen() {
    let text = succeed(boot("report").arg(saved(data("modules-6.1.log")).path()));
    let (summary, _advice) = text.split_once("Advice").unwrap();
    assert!(summary.lines().count() <= 32, "{summary}");
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    assert!(summary.contains("591.7 ms  e1000 (218.2 ms of silence, then 373.5 ms of init)"));
}

#[test]
fn modules_that_overlap_are_timed_by_their_lines_and_hotplug_is_left_out() {
    let report = report(
        "[    1.000000] Run /init as init process
         [    1.100000] calling  init_module+0x0/0x10 [a] @ 80
         [    1.300000] calling  init_module+0x0/0x10 [b] @ 81
         [    1.350000] initcall init_module+0x0/0x10 [a] returned 0 after 50000 usecs
         [    1.400000] initcall init_module+0x0/0x10 [b] returned 0 after 100000 usecs
         [  900.000000] calling  init_module+0x0/0x10 [usb_storage] @ 900
         [  900.100000] initcall init_module+0x0/0x10 [usb_storage] returned 0 after 100000 usecs",
    );
    assert_eq!(column(&report["modules"], "init_us"), json!([250_000, 100_000]));
    assert_eq!(entry(&report["phases"], "name", "init to last module")["duration_us"], 400_000);
}

#[test]
fn diff_shows_the_parameter_and_what_it_changed() {
    let (stock, tuned) = (saved(data("stock-6.12.log")), saved(data("notests-6.12.log")));
    let diff = json_of(boot("diff").args([stock.path(), tuned.path()]));
    assert_eq!(diff["parameters_added"], json!(["cryptomgr.notests"]));
    assert_eq!(diff["init"]["change_us"], 1_290_558 - 2_204_397);
    assert_eq!(diff["initcalls"][0]["name"], "crypto_algapi_init");
    assert_eq!(entry(&diff["modules"], "name", "floppy")["before_us"], Value::Null);
    assert!(succeed(boot("diff").args([stock.path(), tuned.path()])).contains("-913.8 ms"));

    let same = json_of(boot("diff").args([stock.path(), stock.path()]));
    for list in ["initcalls", "probes", "modules", "gaps", "parameters_added"] {
        assert_eq!(same[list], json!([]), "{list}");
    }
}

#[test]
fn diff_does_not_take_unlogged_initcalls_for_removed_ones() {
    let log = data("stock-6.12.log");
    let plain = saved(keep_lines(&log, |line| !line.contains("+0x")));
    let diff = json_of(boot("diff").args([saved(&log).path(), plain.path()]));
    assert_eq!((&diff["initcalls"], &diff["gaps"]), (&json!([]), &json!([])));
    assert_eq!(diff["init"]["change_us"], 0);
    assert!(diff["notes"].to_string().contains("initcall_debug"));
}

#[test]
fn the_chart_is_valid_and_keeps_the_logs_text_as_text() {
    let log = data("modules-6.1.log").replace("smpboot: CPU0", "<script>&\"\x01\x1b[2J]]>");
    let chart = NamedTempFile::new().unwrap();
    for log in [data("stock-6.12.log"), log] {
        succeed(boot("report").arg("--svg").args([chart.path(), saved(log).path()]));
    }
    let query = |path| succeed(Command::new("xmllint").args(["--xpath", path]).arg(chart.path()));
    assert_eq!(query("count(//*[local-name()='script'])").trim(), "0");
    let text = query("string(/)");
    for expected in ["until <script>&\"]]>", "crypto_algapi_init", "736.5 ms", "module e1000"] {
        assert!(text.contains(expected), "{expected}");
    }
}

#[test]
fn bad_input_names_the_file_and_loses_nothing() {
    let too_large = NamedTempFile::new().unwrap();
    too_large.as_file().set_len(2 << 30).unwrap();
    for (file, cause) in [
        (saved(""), "it is empty"),
        (saved("the call returned nothing\n"), "no kernel messages"),
        (saved(fs::read(in_project("tests/boot/data/stock-6.12.log.xz")).unwrap()), "uncompressed"),
        (
            saved("[ 5000.100000] loop0: detected\n[ 9000.100000] loop1: detected\n"),
            "after the boot",
        ),
        (too_large, "1 GiB"),
        (saved("y\n".repeat(20_000_001)), "20 million lines"),
    ] {
        let error = error_of(boot("report").arg(file.path()));
        assert!(error.contains(cause) && error.contains(file.path().to_str().unwrap()), "{error}");
    }
    assert!(error_of(boot("report").arg("absent.log")).contains("cannot read absent.log"));

    let log = saved(data("stock-6.12.log"));
    let other = saved(data("modules-6.1.log"));
    for input in [log.path(), other.path(), Path::new("-")] {
        let mut command = boot("report");
        command.arg("--svg").args([log.path(), input]).stdin(fs::File::open(&log).unwrap());
        assert!(error_of(&mut command).contains("is no SVG file"));
    }
    assert_eq!(fs::read_to_string(&log).unwrap(), data("stock-6.12.log"));
}

/// One real boot: the serial capture, busybox's dmesg and the running kernel's log must agree. On
/// the host's clock, a probe could end after the console has been turned off.
#[test]
fn without_a_file_the_running_kernel_is_reported() {
    let kernel = succeed(Command::new(in_project("tests/guest/kernel")).arg("6.12"));
    let root = tempdir().unwrap();
    fs::copy(FORELINK, root.path().join("forelink")).unwrap();
    let script = saved(
        "dmesg -n 1; echo @@; /forelink boot report; echo @@; dmesg | /forelink boot report -; echo @@",
    );
    let serial = succeed(
        Command::new(in_project("tests/guest/boot"))
            .arg("--icount")
            .args(["--append", "initcall_debug loglevel=8 log_buf_len=4M cryptomgr.notests"])
            .arg("--root")
            .args([root.path(), &Path::new(kernel.trim()).join("vmlinuz"), script.path()]),
    );
    let parts: Vec<_> = serial.split("@@\n").collect();
    // Line numbers differ, as the kernel's own records also have lines of properties.
    let summary = |text: &str| {
        let printed = keep_lines(text, |line| !line.starts_with('['));
        printed.split_once("Longest silent gaps").unwrap().0.to_owned()
    };
    let from_serial = summary(&succeed(boot("report").arg(saved(&serial).path())));
    assert!(from_serial.contains("to init") && from_serial.contains("Slowest initcalls"));
    assert_eq!(summary(parts[1]), from_serial);
    assert_eq!(summary(parts[2]), from_serial);
}
