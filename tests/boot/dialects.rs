//! Old kernels, vendors' prefixes, faulty clocks, and input that is no boot.

use serde_json::{Value, json};

use crate::{boot, column, entry, error_of, report, saved};

/// A boot of 2.5 s, as microseconds and messages.
const MESSAGES: [(u64, &str); 9] = [
    (0, "Linux version 5.4.0-board (me@example) #1 SMP"),
    (400_000, "Kernel command line: root=/dev/sda1"),
    (490_000, "Mount-cache hash table entries: 512"),
    (590_000, "x86: Booting SMP configuration:"),
    (610_000, "smp: Brought up 1 node, 2 CPUs"),
    (700_000, "calling  panel_init+0x0/0x20 @ 1"),
    (900_000, "initcall panel_init+0x0/0x20 returned 0 after 200000 usecs"),
    (2_400_000, "Freeing unused kernel image memory: 900K"),
    (2_500_000, "Run /init as init process"),
];

fn format_seconds(time_us: u64) -> String {
    format!("{:5}.{:06}", time_us / 1_000_000, time_us % 1_000_000)
}

fn format_log(messages: &[(u64, &str)]) -> String {
    messages.iter().map(|(time, text)| format!("[{}] {text}\n", format_seconds(*time))).collect()
}

fn insert_messages(index: usize, inserted: &[(u64, &str)]) -> String {
    format_log(&[&MESSAGES[..index], inserted, &MESSAGES[index..]].concat())
}

fn get_figures(log: &str) -> Value {
    let report = report(log);
    json!(["boots", "kernel", "cpus", "init_us", "phases", "initcalls"].map(|key| &report[key]))
}

fn sum_phases(report: &Value) -> u64 {
    column(&report["phases"], "duration_us")
        .as_array()
        .unwrap()
        .iter()
        .flat_map(Value::as_u64)
        .sum()
}

#[test]
fn vendor_prefixes_are_removed() {
    let expected = get_figures(&format_log(&MESSAGES));
    for template in [
        "<6>[TIME]  [0:      swapper/0:    1] TEXT",
        "<6>[TIME] I[3:  kworker/u16:0:    7] [c3] TEXT",
        "[TIME] <0>.(0)[1:swapper/0]TEXT",
        "[TIME] -(0)[0:swapper]TEXT",
        "[TIME] (7)[1:swapper/0][TIME]@7 TEXT",
        "[TIME][    T1] [name:printk&]TEXT",
        "[TIME@2] TEXT",
        "[TIME@0]- TEXT",
        "[TIMEs][pid:1,cpu4,swapper/0]TEXT",
        "[TIME / 01-01 00:00:00.000][0] TEXT",
        "[TIME] c7      1 TEXT",
        "[TIME] (CPU:0-pid:1:swapper/0) TEXT",
        "[TIME] kernel: TEXT",
        "> [TIME] TEXT",
        "[TIME] [TIME] TEXT",
    ] {
        let format_line = |(time, text): &(u64, &str)| {
            template.replace("TIME", &format_seconds(*time)).replace("TEXT", text) + "\n"
        };
        assert_eq!(
            get_figures(&MESSAGES.iter().map(format_line).collect::<String>()),
            expected,
            "{template}"
        );
    }
}

#[test]
fn logcat_gives_the_kernels_times() {
    let expected = get_figures(&format_log(&MESSAGES));
    for template in [
        "DATE     0     0 I TAG: TEXT",
        "2024-DATE  root     0     0 I TAG: TEXT",
        "DATE I/TAG(    0): TEXT",
        "UPTIME     0     0 I TAG: TEXT",
        "DATE     1     1 I (0)[1:swapper/0]TAG: TEXT",
    ] {
        let format_line = |(time, message): &(u64, &str)| {
            // The boot passes midnight after its first second.
            let date = match time.checked_sub(1_000_000) {
                Some(time) => format!("03-01 00:00:{:06.3}", time as f64 / 1e6),
                None => format!("02-28 23:59:59.{:03}", time / 1000),
            };
            let (tag, text) =
                message.split_once(": ").filter(|(tag, _)| tag.len() < 8).unwrap_or(("", message));
            if tag.is_empty() && template.contains("swapper") {
                return format!("{date}     1     1 I         : (0)[1:swapper/0]{text}\n");
            }
            let line = template.replace("DATE", &date).replace("UPTIME", &format_seconds(*time));
            line.replace("TAG", &format!("{tag:8}")).replace("TEXT", text) + "\n"
        };
        let log = format!(
            "--------- beginning of kernel\n{}",
            MESSAGES.iter().map(format_line).collect::<String>()
        );
        assert_eq!(get_figures(&log), expected, "{template}");
    }
}

#[test]
fn android_init_gives_modules_steps_and_the_end() {
    let report = report(insert_messages(
        MESSAGES.len(),
        &[
            (2_510_000, "init: init first stage started!"),
            (2_600_000, "init: Loading module /lib/modules/qcom-scm.ko with args ''"),
            (2_610_000, "init: Loading module /lib/modules/msm-drm.ko with args \"\""),
            (2_650_000, "init: Loaded kernel module /lib/modules/qcom-scm.ko"),
            (2_700_000, "calling  init_module+0x0/0x10 [msm_drm] @ 1"),
            (2_900_000, "initcall init_module+0x0/0x10 [msm_drm] returned 0 after 200000 usecs"),
            (2_900_100, "init: Loaded kernel module /lib/modules/msm-drm.ko"),
            (3_000_000, "init: init second stage started!"),
            (
                4_000_000,
                "init: Service 'bpfloader' (pid 9) exited with status 0 waiting took 0.248000 seconds",
            ),
            (
                5_000_000,
                "init: Command 'mount_all' action=fs (/init.rc:7) took 553ms and succeeded",
            ),
            (9_000_000, "init: processing action (sys.boot_completed=1) from (/init.rc:986)"),
        ],
    ));
    let expected_modules = json!([
        {"name": "qcom-scm", "start_us": 2_600_000, "before_us": 0, "init_us": 50_000},
        {"name": "msm_drm", "start_us": 2_610_000, "before_us": 90_000, "init_us": 200_000},
    ]);
    assert_eq!(report["modules"], expected_modules);
    assert_eq!(column(&report["units"], "duration_us"), json!([248_000, 553_000]));
    assert_eq!(entry(&report["phases"], "name", "initramfs")["duration_us"], 500_000);
    assert_eq!(report["total_us"], 9_000_000);
}

#[test]
fn older_kernels_end_the_boot_with_other_lines() {
    for last_lines in [
        &["Freeing init memory: 200K"][..],
        &["Freeing unused kernel image memory: 2000K"],
        &["Freeing unused kernel memory: 200k init"],
        &[
            "Freeing unused kernel memory: 8K",
            "x86/mm: Checked W+X mappings: passed, no W+X pages found.",
        ],
        &["udevd[152]: starting version 175"],
    ] {
        let mut messages = MESSAGES[..7].to_vec();
        let times = [1_000_000, 1_100_000].into_iter().skip(2 - last_lines.len());
        messages.extend(times.zip(last_lines.iter().copied()));
        messages.push((400_000_000, "usb 1-1: a keyboard is plugged in"));
        let report = report(format_log(&messages));
        assert_eq!(
            (&report["init_us"], sum_phases(&report)),
            (&json!(1_100_000), 1_100_000),
            "{last_lines:?}"
        );
    }
}

#[test]
fn linux_2_6_times_initcalls_in_milliseconds() {
    for [call, result] in [
        ["calling  ide_init+0x0/0x20", "initcall ide_init+0x0/0x20 returned 0 after 37 msecs"],
        ["calling  ide_init+0x0/0x20()", "initcall ide_init+0x0/0x20() returned 0 after 37 msecs."],
        [
            "Calling initcall 0xc0400000: ide_init+0x0/0x20()",
            "initcall 0xc0400000 ran for 37 msecs: ide_init+0x0/0x20()",
        ],
    ] {
        let report = report(insert_messages(7, &[(1_000_000, call), (1_037_000, result)]));
        let call = entry(&report["initcalls"], "name", "ide_init");
        assert_eq!([&call["start_us"], &call["duration_us"]], [1_000_000, 37_000], "{result}");
    }
}

#[test]
fn a_faulty_clock_on_another_cpu_changes_nothing() {
    let expected = get_figures(&format_log(&MESSAGES));
    for time in [0, 10_000, 900_000_000] {
        for line_count in [1, 2, 7, 100] {
            let log = insert_messages(4, &vec![(time, "a message"); line_count]);
            assert_eq!(get_figures(&log), expected, "{line_count} lines at {time}");
        }
    }
    let hotplug = [
        (50_000_000, "smpboot: Booting Node 0 Processor 1"),
        (10_000, "kvm-clock: cpu 1"),
        (10_000, "a message"),
        (50_100_000, "CPU1 is up"),
    ];
    assert_eq!(get_figures(&insert_messages(MESSAGES.len(), &hotplug)), expected);
}

#[test]
fn a_clock_that_starts_late_or_jumps_is_accounted_for() {
    let report_shifted = |first_index: usize, shift: &dyn Fn(u64) -> u64| {
        let mut messages = MESSAGES;
        messages[first_index..].iter_mut().for_each(|(time, _)| *time = shift(*time));
        report(format_log(&messages))
    };
    for (report, expected_init_us, expected_text) in [
        // A counter that runs from power-on; jiffies; a TSC that is read from the second line on.
        (report_shifted(0, &|time| time + 3_000_000), 5_500_000, "before the first line"),
        (report_shifted(0, &|time| time + 17_179_569_184_000), 2_500_000, "counted from there"),
        (report_shifted(1, &|time| time + 25_000_000), 2_100_000, "counted from there"),
        (
            report_shifted(0, &|time| time.saturating_sub(600_000)),
            1_900_000,
            "reads 0 until line 5",
        ),
        (report_shifted(4, &|time| time + 900_000_000), 2_480_000, "jumps by"),
    ] {
        assert_eq!(
            (&report["init_us"], sum_phases(&report)),
            (&json!(expected_init_us), expected_init_us)
        );
        assert!(report.to_string().contains(expected_text), "{report}");
    }
    let restart =
        [(0, "sched_clock: 32 bits"), (5000, "a message"), (100_000, "Freeing init memory: 8K")];
    let restarted = report(format_log(&[&MESSAGES[..5], &restart].concat()));
    assert_eq!([&restarted["boots"], &restarted["init_us"]], [1, 710_000]);
}

#[test]
fn the_consoles_backlog_counts_for_quiet() {
    let get_saving = |first_message: &str, gap_before_us: u64, gap_after_us: u64| {
        let text = "driver: one more part of the board is ready";
        let mut steps = vec![
            (0, "Linux version 4.4.0"),
            (0, "Kernel command line: console=ttyS0,115200n8"),
            (0, first_message),
        ];
        steps.extend([(300, text); 380]);
        steps.extend([(gap_before_us, "console [ttyS0] enabled"), (gap_after_us, text)]);
        // A line takes 5.2 ms, but three of them are printed at a time.
        steps.extend([(15_600, text), (20, text), (20, text)].repeat(100));
        steps.push((1000, "Freeing unused kernel memory: 900K"));
        let mut time = 0;
        steps.iter_mut().for_each(|(step, _)| (time, *step) = (time + *step, time + *step));
        let advice = report(format_log(&steps))["advice"].clone();
        advice
            .as_array()
            .unwrap()
            .iter()
            .find(|advice| advice["kind"] == "console")
            .map_or(0, |advice| advice["saving_us"].as_u64().unwrap())
    };
    for saving in [get_saving("a message", 2_000_000, 20), get_saving("a message", 20, 2_000_000)] {
        assert!((3_500_000..3_600_000).contains(&saving), "{saving}");
    }
    // The backlog cannot take 20 s at this baud rate, and a boot console has printed it already.
    assert!(get_saving("a message", 20_000_000, 20) < 3_600_000);
    assert!(get_saving("bootconsole [uart0] enabled", 2_000_000, 20) < 1_600_000);
    let disabled = "bootconsole [uart0] enabled\n[    0.000000] bootconsole [uart0] disabled";
    assert!(get_saving(disabled, 2_000_000, 20) > 3_500_000);
}

#[test]
fn what_precedes_the_boot_loader_does_not_move_the_origin() {
    for first_line in [
        "",
        "CCCCCCCC",
        "\u{f8}x~~\u{fe}|q",
        "xq7Z",
        "root@board:~# reboot -f",
        "# reboot",
        "board login:",
    ] {
        for title in ["", "me@example:~$ grabserial -t\n", "Opening serial port /dev/ttyUSB0\n"] {
            // With `-m`, grabserial counts anew from the loader's banner.
            for (second_stamp, base) in [("0.005000", 0), ("7.005000", 7)] {
                let log = format!(
                    "{title}[0.000000 0.000000] {first_line}
                     [7.000000 7.000000] U-Boot SPL 2025.01 (Jan 01 2025 - 00:00:00 +0000)
                     [{second_stamp} 0.005000] Trying to boot from MMC1
                     [{0}.000000 1.995000] [    0.000000] Linux version 6.12.0
                     [{1}.000000 1.000000] [    1.000000] Run /sbin/init as init process",
                    base + 2,
                    base + 3
                );
                assert_eq!(report(&log)["before_kernel_us"], 2_000_000, "{log}");
            }
        }
    }
}

#[test]
fn input_that_is_no_boot_gets_its_cause() {
    let unit_journal = "[   16.000000] board systemd[1]: Started Kiosk.\n[   16.500000] board kiosk[200]: first frame\n";
    let analysis = "Startup finished in 4.000s (kernel) + 12.000s (userspace) = 16.000s\n";
    for (content, cause) in [
        (format!("{analysis}{unit_journal}").as_str(), "systemd-analyze"),
        (unit_journal, "messages of processes but no kernel messages"),
        (
            r#"{"__MONOTONIC_TIMESTAMP":"16000000","_PID":"200","MESSAGE":"first frame"}"#,
            "messages of processes",
        ),
        ("U-Boot 2024.01 (Jan 01 2024)\nStarting kernel ...\n", "check console="),
        ("U-Boot 2024.01 (Jan 01 2024)\n=> \n", "only a boot loader"),
        ("dmesg: read kernel buffer failed: Operation not permitted\n", "only root"),
        ("-- No entries --\n", "run journalctl as root"),
        (
            "--------- beginning of main\n02-19 13:54:36.583   500   500 I vold    : started\n",
            "logcat -b all",
        ),
        ("[  OK  ] Started Kiosk.\nboard login: \n", "without quiet"),
        ("LPKSHHRH\0\0\0\0", "journalctl --file"),
    ] {
        let error = error_of(boot("report").arg(saved(content).path()));
        assert!(error.contains(cause), "{content}: {error}");
    }
}

#[test]
fn init_starts_at_its_first_message_where_the_kernel_frees_its_memory_later() {
    let messages = [
        (2_000_000, "init: init first stage started!"),
        (2_300_000, "init: init second stage started!"),
        (9_000_000, "Freeing unused kernel memory: 8572K"),
    ];
    let report = report(format_log(&[&MESSAGES[..7], &messages].concat()));
    assert_eq!([report["init_us"].clone(), sum_phases(&report).into()], [2_000_000, 2_300_000]);
}

#[test]
fn logcat_has_inits_stages_where_logd_dropped_its_tag() {
    let report = report(
        "05-26 20:26:46.000     0     0 I         : -(0)[0:swapper]Linux version 4.14.141
         05-26 20:26:47.000     1     1 I         : (7)[1:swapper/0]Freeing unused kernel memory: 5248K
         05-26 20:26:47.010     1     1 I (7)[1:init]: init first stage started!
         05-26 20:26:47.300     1     1 I (6)[1:init]: init second stage started!
         05-26 20:26:57.300     1     1 I (6)[1:init]: processing action (sys.boot_completed=1) from (/init.rc:9)",
    );
    assert_eq!(entry(&report["phases"], "name", "initramfs")["duration_us"], 300_000);
    assert_eq!(entry(&report["phases"], "name", "user space")["duration_us"], 10_000_000);
}

#[test]
fn a_log_that_stops_early_has_no_chain_and_ignores_android_in_a_container() {
    let messages = [
        (2_600_000, "systemd[1]: systemd 255 running in system mode"),
        (2_700_000, "systemd[1]: Starting Journal Service..."),
        (2_800_000, "systemd[1]: Started Journal Service."),
        (70_000_000, "init: processing action (sys.boot_completed=1) from (/init.rc:9)"),
    ];
    let report = report(insert_messages(MESSAGES.len(), &messages));
    assert_eq!((sum_phases(&report), &report["critical_chain"]), (2_800_000, &json!([])));
}
