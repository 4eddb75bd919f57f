//! Damages real inputs at random. The analysis may refuse them, but must not panic.

use forelink_boot::chart;
use forelink_boot::diff::Diff;
use forelink_boot::input::Input;
use forelink_boot::report::Report;
use forelink_boot::user_space::Until;

use crate::{data, keep_lines};

const ANDROID_LOG: &str = "\
02-19 13:54:36.583     0     0 I         : -(0)[0:swapper]Linux version 4.14.141
02-19 13:54:36.600     0     0 I         : (0)[0:swapper/0]Mount-cache hash table entries: 8192
02-19 13:54:36.671     1     1 I (0)[1:swapper/0]smp: Brought up 1 node, 8 CPUs
02-19 13:54:37.560 I/        (    0): Freeing unused kernel memory: 5248K
02-19 13:54:37.582     0     0 I init    : init first stage started!
02-19 13:54:37.600     0     0 I init    : Loading module /lib/modules/a-b.ko with args ''
02-19 13:54:37.700     0     0 I init    : Loaded kernel module /lib/modules/a-b.ko
02-19 13:54:38.000     0     0 I init    : Service 'a' (pid 9) exited with status 0 waiting took 0.248000 seconds
02-19 13:54:39.000     0     0 I init    : Command 'b' action=fs (/init.rc:7) took 553ms and succeeded
02-19 13:54:49.521     0     0 I init    : processing action (sys.boot_completed=1) from (/init.rc:986)
";

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    for _ in 0..random.usize(..bytes.len().min(30_000) / 100) {
        let (index, source) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
        let inserted = match random.u8(..6) {
            0 => vec![random.u8(..)],
            1 => vec![b'9'; random.usize(..14)],
            2 => vec![random.digit(10) as u8],
            3 => "…".into(),
            4 => bytes[source..bytes.len().min(source + random.usize(..300))].to_vec(),
            _ => Vec::new(),
        };
        let removed_count =
            if random.bool() { 1 } else { random.usize(..bytes.len().min(4000) / 20) };
        bytes.splice(index..bytes.len().min(index + removed_count), inserted);
    }
}

/// `FUZZ_ROUNDS` sets the number of rounds for a longer run.
#[test]
fn mutated_inputs_keep_the_reports_invariants() {
    let trace = data("depth-6.1.trace");
    let is_used_field = |line: &str| {
        ["__", "_SOURCE", "_PID", "_TRANS", "SYSLOG_", "MESSAGE=", "UNIT"]
            .iter()
            .any(|name| line.starts_with(name))
    };
    let is_used_property = |line: &str| {
        let prefixes =
            ["Id=", "After=", "RequiredBy=", "WantedBy=", "DefaultDep", "CPUUsage", "ExecStart"];
        line.is_empty()
            || line.contains("TimestampMono")
            || prefixes.iter().any(|it| line.starts_with(it))
    };
    let samples = [
        data("modules-6.1.log"),
        data("no-tsc-no-floppy-6.1.log"),
        data("u-boot-arm-6.1.log"),
        data("depth-6.1.log") + &trace[trace.len() - 60_000..],
        data("systemd-initrd.serial"),
        data("systemd-initrd.monotonic"),
        data("systemd-plain.monotonic").replacen(
            "[   3",
            "[    0.000000] vm kernel: Linux version 6\n[   3",
            1,
        ),
        data("systemd-plain.dmesg") + &data("systemd-plain.units"),
        keep_lines(&data("systemd-plain.export"), is_used_field),
        keep_lines(&data("systemd-plain.json"), |line| {
            line.contains("service") || line.contains("Linux ver")
        }),
        ANDROID_LOG.to_owned(),
        keep_lines(&data("scenario-waits.export"), is_used_field)
            + &keep_lines(&data("scenario-waits.units"), is_used_property),
    ];
    let clean_input = Input::read("clean", samples[4].as_bytes()).unwrap();
    let clean = Report::new(&clean_input, None, None, &Until::Default).unwrap();
    let ends = [Until::Default, Until::Default, Until::parse_pattern("database|Freeing").unwrap()];
    let round_count = std::env::var("FUZZ_ROUNDS").map_or(440, |count| count.parse().unwrap());
    let mut accepted_count = 0;
    for round in 0..round_count {
        let mut bytes = samples[round % samples.len()].clone().into_bytes();
        mutate(&mut bytes, &mut fastrand::Rng::with_seed(round as u64));
        let input = Input::read("mutated", bytes.as_slice()).unwrap();
        let Ok(report) = Report::new(&input, None, None, &ends[round / samples.len() % ends.len()])
        else {
            continue;
        };
        accepted_count += 1;
        let timeline = &report.timeline;
        let mut time = 0;
        for phase in &timeline.phases {
            assert_eq!(phase.start_us, time, "round {round}");
            time += phase.duration_us;
        }
        if let Some(total_us) = timeline.total_us {
            assert_eq!(total_us, time + timeline.before_kernel_us.unwrap_or(0), "round {round}");
            assert!(
                timeline.user_space.end.as_ref().is_none_or(|end| end.time_us == time),
                "round {round}"
            );
        }
        assert!(report.advice.iter().all(|advice| !advice.evidence.is_empty()), "round {round}");
        assert!(report.advice.is_sorted_by(|a, b| a.saving_us >= b.saving_us), "round {round}");
        assert_eq!(chart::render(&report).is_ok(), !timeline.phases.is_empty());
        let is_comparable = !timeline.phases.is_empty() || !timeline.initcalls.is_empty();
        assert_eq!(Diff::new(&clean, &report).is_ok(), is_comparable);
    }
    assert!(accepted_count > round_count * 3 / 4, "{accepted_count}");
}
