//! Advice appears with its evidence, and only then. `bench/run boot` checks the savings.

use serde_json::{Value, json};

use crate::{column, data, entry, report};

/// A made-up Arm board, for what no QEMU guest of ours has. The first stamps are grabserial's.
const BOARD: &str = "\
[0.000000 0.000000] U-Boot 2024.01
[0.500000 0.500000] 4194304 bytes read in 350 ms (11.4 MiB/s)
[0.600000 0.100000]    Uncompressing Kernel Image
[1.400000 0.800000] Starting kernel ...
[1.700000 0.300000] [    0.000000] Booting Linux on physical CPU 0x0
[1.701000 0.001000] [    0.000000] Linux version 6.1.0
[1.702000 0.001000] [    0.000000] CPU: ARMv7 Processor [410fc075] revision 5 (ARMv7), cr=10c5387d
[1.703000 0.001000] [    0.000000] Kernel command line: rootdelay=2 driver_async_probe=sdhci
[1.704000 0.001000] [    0.100000] smp: Brought up 1 node, 2 CPUs
[1.705000 0.001000] [    0.200000] physmap-flash 0.flash: physmap platform flash device: [mem 0x0-0x3ffffff]
[1.800000 0.095000] [    0.300000] calling  panel_init+0x0/0x20 @ 1
[2.100000 0.300000] [    0.600000] panel spi0.0: ready
[2.100100 0.000100] [    0.600100] probe of spi0.0 returned 0 after 300000 usecs
[2.100200 0.000100] [    0.600200] initcall panel_init+0x0/0x20 returned 0 after 300150 usecs
[2.100300 0.000100] [    0.600300] calling  touch_init+0x0/0x20 @ 1
[2.200300 0.100000] [    0.700300] probe of 0-0038 returned 6 after 99000 usecs
[2.200400 0.000100] [    0.700400] initcall touch_init+0x0/0x20 returned 0 after 100000 usecs
[2.200500 0.000100] [    0.700500] calling  mmc_driver_init+0x0/0x20 @ 1
[2.250500 0.050000] [    0.750500] probe of 1000.mmc returned 0 after 49000 usecs
[2.250600 0.000100] [    0.750600] initcall mmc_driver_init+0x0/0x20 returned 0 after 50000 usecs
[2.250700 0.000100] [    0.750700] calling  pl031_rtc_init+0x0/0x20 @ 1
[3.150700 0.900000] [    1.650700] initcall pl031_rtc_init+0x0/0x20 returned 0 after 900000 usecs
[3.150800 0.000100] [    1.650800] Waiting 2 sec before mounting root device...
[5.200000 2.049200] [    3.700000] Freeing unused kernel image (initmem) memory: 1024K
[5.210000 0.010000] [    3.710000] Run /sbin/init as init process
";

fn advice(log: &str) -> Value {
    report(log)["advice"].clone()
}

fn gives(log: &str, kind: &str) -> bool {
    column(&advice(log), "kind").as_array().unwrap().contains(&json!(kind))
}

fn assert_advises(advice: &Value, kind: &str, saving: u64, add: &[&str]) {
    let advice = entry(advice, "kind", kind);
    assert_eq!((&advice["saving_us"], &advice["add"]), (&json!(saving), &json!(add)), "{kind}");
}

#[test]
fn evidence_is_quoted_from_the_lines_that_it_names() {
    for log in [data("stock-6.12.log"), data("modules-6.1.log"), BOARD.to_owned()] {
        let lines: Vec<_> = log.lines().collect();
        for quotes in column(&advice(&log), "evidence").as_array().unwrap() {
            assert_ne!(quotes, &json!([]));
            for quote in quotes.as_array().unwrap() {
                let line = lines[quote["line"].as_u64().unwrap() as usize - 1];
                assert!(line.ends_with(quote["text"].as_str().unwrap()), "{quote}");
            }
        }
    }
}

#[test]
fn the_stock_guest_gets_only_what_its_log_supports() {
    let log = data("stock-6.12.log");
    let feature = "unused-feature";
    let kinds = json!(["crypto-self-tests", feature, "wx-check", feature, "console", feature]);
    assert_eq!(column(&advice(&log), "kind"), kinds);
    assert_eq!(entry(&advice(&log), "kind", "console")["remove"], json!(["ignore_loglevel"]));

    assert!(!gives(&data("notests-6.12.log"), "crypto-self-tests"));
    assert!(!gives(&data("raw-dmesg-6.12.log"), "console"));
    let fips = advice(&log.replace("panic=-1", "fips=1")).to_string();
    assert!(!fips.contains("notests") && !fips.contains("jent_mod_init\""), "{fips}");
}

#[test]
fn real_waits_are_found() {
    let modules = advice(&data("modules-6.1.log"));
    assert_advises(&modules, "crypto-self-tests", 736_475 + 134_076, &["cryptomgr.notests"]);
    assert_advises(&modules, "defer-driver", 373_472, &["modprobe.blacklist=e1000"]);
    assert!(entry(&modules, "kind", "initramfs-compression")["saving_us"].as_u64() > Some(474_000));
    // On one processor only a trace can tell whether anything would overlap.
    assert_eq!(entry(&modules, "kind", "concurrent-probe")["saving_us"], Value::Null);

    let bare = advice(&data("no-tsc-no-floppy-6.1.log"));
    assert_advises(&bare, "calibration", 48_000, &["lpj=1990656"]);
    assert_advises(&bare, "absent-device", 3_186_246 + 3_268_183, &["modprobe.blacklist=floppy"]);
    assert_eq!(entry(&bare, "kind", "kernel-compression")["saving_us"], Value::Null);
}

#[test]
fn a_board_gets_advice_on_its_loader_and_drivers() {
    assert_eq!(report(BOARD)["before_kernel_us"], 1_500_000);
    let given = advice(BOARD);
    assert_advises(&given, "root-delay", 2_000_000, &["rootwait"]);
    assert_advises(&given, "execute-in-place", 900_000 + 350_000, &[]);
    assert_advises(&given, "kernel-compression", 900_000, &[]);
    assert_advises(&given, "rtc", 900_000, &["initcall_blacklist=pl031_rtc_init"]);
    assert_advises(&given, "defer-driver", 300_150, &["initcall_blacklist=panel_init"]);
    assert_advises(&given, "concurrent-probe", 300_000, &["driver_async_probe=sdhci,panel"]);
    assert_advises(&given, "absent-device", 100_000, &["initcall_blacklist=touch_init"]);
    assert!(!given.to_string().contains("mmc"), "the root device's driver must stay");

    assert!(!gives(&BOARD.replace("physmap platform flash", "other"), "execute-in-place"));
    assert!(!gives(&BOARD.replace("Uncompressing", "Loading"), "kernel-compression"));
    assert!(!gives(&BOARD.replace("returned 6 ", "returned 517 "), "absent-device"));
}

#[test]
fn no_driver_that_leads_to_the_root_is_deferred() {
    for (old, new) in [
        ("panel spi0.0: ready", "scsi host0: Avago SAS based MegaRAID driver"),
        ("panel spi0.0: ready", "printk: legacy console [ttyLP0] enabled"),
        ("spi0.0", "fe320000.mmc"),
        ("rootdelay=2", "root=/dev/nfs"),
        ("rootdelay=2", "root=/dev/sda ip=dhcp"),
    ] {
        assert!(!gives(&BOARD.replace(old, new), "defer-driver"), "{new}");
    }
    assert!(gives(&BOARD.replace("rootdelay=2", "root=/dev/sda ip=off"), "defer-driver"));
}

#[test]
fn the_hosts_clock_may_start_over() {
    // Rewrites grabserial's two stamps, which are given in microseconds.
    let restamped = |stamp: &dyn Fn(u64, u64) -> String| -> String {
        let lines = BOARD.lines().map(|line| {
            let time = |text: &str| text.replace('.', "").parse().unwrap();
            format!("[{}]{}\n", stamp(time(&line[1..9]), time(&line[10..18])), &line[19..])
        });
        lines.collect()
    };
    let seconds = |time: u64| format!("{}.{:06}", time / 1_000_000, time % 1_000_000);
    let matching = |at: u64| {
        restamped(&|time, step| {
            format!("{} {}", seconds(if time > at { time - at } else { time }), seconds(step))
        })
    };
    let at_midnight = |time: u64| match time.checked_sub(1_000_000) {
        Some(after) => format!("00:00:0{}", seconds(after)),
        None => format!("23:59:59.{time:06}"),
    };
    for log in [
        matching(1_400_000),
        matching(600_000),
        restamped(&|time, _| at_midnight(time)),
        restamped(&|time, step| format!("{} {}", at_midnight(time), seconds(step))),
    ] {
        assert_eq!(report(&log)["before_kernel_us"], 1_500_000, "{log}");
        assert_eq!(advice(&log), advice(BOARD), "{log}");
    }
}

/// Debian's armmp kernel under U-Boot on QEMU's `virt` machine, with the host's timestamps.
#[test]
fn a_zimage_under_u_boot_is_timed_from_the_hosts_stamps() {
    let log = data("u-boot-arm-6.1.log");
    let given = advice(&log);
    assert_advises(&given, "loader-countdown", 2_000_000, &[]);
    assert_advises(&given, "rtc", 35_197, &["initcall_blacklist=pl031_driver_init"]);
    let unpacking = report(&log)["before_kernel_us"].as_u64().unwrap() - (2_454_279 - 282);
    assert!((6_000_000..10_216_017 - 2_454_279).contains(&unpacking), "{unpacking}");
    assert_advises(&given, "kernel-compression", unpacking, &[]);
    assert_advises(&given, "execute-in-place", unpacking, &[]);
    assert!(!gives(&log.replace("Flash: 64 MiB", "Flash: 0 Bytes"), "execute-in-place"));
}

#[test]
fn a_real_serial_line_costs_ten_bits_a_byte() {
    let (mut log, mut time) = (String::new(), 0.0);
    let messages = (0..200).map(|number| format!("driver {number}: {}", "x".repeat(number % 50)));
    for text in ["printk: console [ttyS0] enabled".to_owned()].into_iter().chain(messages) {
        let line = format!("[{time:12.6}] {text}\r\n");
        time += line.len() as f64 * 10.0 / 115_200.0;
        log += &line;
    }
    let saving = entry(&advice(&log), "kind", "console")["saving_us"].as_f64().unwrap();
    assert!((saving / 1e6 / time - 1.0).abs() < 0.01, "{saving} of {time}");
}
