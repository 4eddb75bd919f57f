//! Initcalls that need not run, or need not run now.

use std::collections::{HashMap, HashSet};

use super::{Advice, Facts};
use crate::markers::{INIT_MEMORY_FREED, find_marker};
use crate::memory::select_largest;
use crate::milliseconds;
use crate::timeline::{Initcall, Probe};
use crate::trace::Trace;

/// A part of the kernel that nothing else needs in order to boot. Any other initcall may be
/// essential, so being slow is no reason to name it.
struct Feature {
    name: &'static str,
    initcalls: &'static [&'static str],
    /// `None` to blacklist the initcalls.
    parameter: Option<&'static str>,
    gives_up: &'static str,
}

const JITTER_ENTROPY: Feature = Feature {
    name: "the jitter entropy source",
    initcalls: &["jent_mod_init"],
    parameter: None,
    gives_up: "a second seed for the crypto API's DRBG; FIPS needs it, /dev/random does not",
};

const FEATURES: [Feature; 2] = [
    // The first of the two pays for parsing type information, so skipping one alone saves less.
    Feature {
        name: "BPF struct_ops",
        initcalls: &["bpf_dummy_struct_ops_init", "bpf_tcp_ca_kfunc_init"],
        parameter: None,
        gives_up: "TCP congestion control written in BPF",
    },
    Feature {
        name: "IPv6",
        initcalls: &["inet6_init"],
        parameter: Some("ipv6.disable=1"),
        gives_up: "IPv6, including AF_INET6 sockets on the loopback device",
    },
];

/// Any initcall may be charged a tick, or another thread's turn on the processor.
const LONGEST_TICK: u64 = 10_000;

/// Faster initcalls than the slowest this many get no advice.
const MAX_SLOW_DRIVER_COUNT: usize = 1000;

/// Words in the names of initcalls and devices that lead to the root, or that other drivers need.
const ESSENTIAL: &str = "acpi ahci ata blk clk deferred dma ehci gpio i2c iommu mmc mtd nand nvme \
                         of pata pci phy piix pinctrl pl011 pmic regulator sas sata scsi sd sdhci \
                         serial spi uart ufs usb virtio xhci";

/// What the kernel prints when a driver of any name adds storage, a bus to it, or a console.
const ESSENTIAL_SIGNS: [&str; 6] =
    ["scsi host", "mmc_host", "mmc0: ", "MTD partitions", "new USB bus", "console ["];

/// It computes without a pause, so its time is its own even while background work is pending.
pub(super) fn jitter_entropy(facts: &mut Facts) {
    if !facts.under_fips() {
        leave_out(facts, &JITTER_ENTROPY);
    }
}

pub(super) fn unused_features(facts: &mut Facts) {
    FEATURES.iter().for_each(|feature| leave_out(facts, feature));
}

fn leave_out(facts: &mut Facts, feature: &Feature) {
    let calls: Vec<_> = feature.initcalls.iter().filter_map(|name| facts.initcall(name)).collect();
    let saving = facts.claim_calls(&calls);
    let names: Vec<_> = calls.iter().map(|call| call.name).collect();
    let blacklist = || format!("initcall_blacklist={}", names.join(","));
    facts.give(Advice {
        kind: "unused-feature",
        title: format!("Do not start {}, if it is unused", feature.name),
        saving_us: Some(saving),
        reason: "the boot waits for it".into(),
        evidence: calls.iter().map(|call| facts.quote(call.last)).collect(),
        add: vec![feature.parameter.map_or_else(blacklist, str::to_owned)],
        gives_up: feature.gives_up.into(),
        ..Advice::default()
    });
}

pub(super) fn slow_drivers(facts: &mut Facts) {
    let slow = facts.timeline.initcalls.iter().filter(|call| call.duration_us > LONGEST_TICK);
    let mut slow = select_largest(slow, MAX_SLOW_DRIVER_COUNT, |call| call.duration_us);
    slow.sort_by_key(|call| call.last);
    let mut probes: HashMap<usize, Vec<&Probe>> =
        slow.iter().map(|call| (call.first, Vec::new())).collect();
    for probe in &facts.timeline.probes {
        if let Some(list) = probe.caller.and_then(|caller| probes.get_mut(&caller)) {
            list.push(probe);
        }
    }
    // User space may try a failing module again; one piece of advice covers all the tries.
    let mut times = HashMap::new();
    for &call in &slow {
        *times.entry((&call.name, &call.module)).or_insert(0) += facts.own_time(call);
    }
    let overlap = Overlap {
        end: find_marker(&facts.boot.kernel, &INIT_MEMORY_FREED),
        sleeps: facts.trace.map(Trace::sleeps_by_initcall),
        listed: facts.parameter("driver_async_probe"),
    };
    // The log does not say which driver is the network's.
    let needs_network = facts.needs_network_to_boot();
    let mut seen = HashSet::new();
    for call in slow {
        let key = (&call.name, &call.module);
        let time = times[&key];
        if time <= LONGEST_TICK || !seen.insert(key) {
            continue;
        }
        let probes = probes.get(&call.first).map_or(&[][..], Vec::as_slice);
        let slowest = probes.iter().filter(|p| p.bound()).max_by_key(|p| p.duration_us);
        let all_absent = !probes.is_empty() && probes.iter().all(|p| means_absent(p.result));
        if is_rtc(call, slowest) {
            facts.give_for_driver(call, rtc(facts, call, time));
        } else if slowest.is_none()
            && (means_absent(call.result) || all_absent && !is_essential(name_parts(call)))
        {
            facts.give_for_driver(call, absent(facts, call, time));
        } else if let Some(probe) = slowest.filter(|probe| probe.duration_us >= time / 2) {
            if let Some(advice) = concurrent(facts, &overlap, call, probe, time) {
                facts.give_for_driver(call, advice);
            }
            if !needs_network && can_wait(facts, call, probe) {
                facts.give_for_driver(call, deferred(facts, call, probe, time));
            }
        }
    }
}

/// Probes print error numbers without their sign.
fn means_absent(result: i32) -> bool {
    [libc::ENODEV, libc::ENXIO].contains(&result.saturating_abs())
}

fn name_parts<'a>(call: &'a Initcall) -> impl Iterator<Item = &'a str> {
    call.name.split('_').chain(call.module.iter().flat_map(|module| module.split('_')))
}

pub(super) fn is_essential<'a>(mut name_parts: impl Iterator<Item = &'a str>) -> bool {
    let is_prefix = |part: &str| ["serial", "pci", "mmc"].iter().any(|bus| part.starts_with(bus));
    name_parts.any(|part| ESSENTIAL.split(' ').any(|word| word == part) || is_prefix(part))
}

/// Whether nothing suggests that the boot needs this driver. A device tree's devices are named by
/// their class, as in `fe320000.mmc`.
fn can_wait(facts: &Facts, call: &Initcall, probe: &Probe) -> bool {
    let mut printed = facts.boot.kernel[call.first..call.last].iter().take(1000);
    !is_essential(name_parts(call).chain(probe.device.rsplit('.').take(1)))
        && !printed.any(|line| ESSENTIAL_SIGNS.iter().any(|sign| line.text.contains(sign)))
}

fn is_rtc(call: &Initcall, probe: Option<&&Probe>) -> bool {
    let driver = probe.and_then(|probe| probe.driver).unwrap_or_default();
    let mut words = name_parts(call).chain(driver.split(['-', '_']));
    // `rtc_init` only registers the class, which every RTC driver needs.
    call.name != "rtc_init" && words.any(|word| word == "rtc" || word == "cmos")
}

/// `initcall_blacklist` ignores the module, and many modules call theirs `init_module`.
fn skip(call: &Initcall) -> Vec<String> {
    vec![match &call.module {
        Some(module) => format!("modprobe.blacklist={module}"),
        None => format!("initcall_blacklist={}", call.name),
    }]
}

fn rtc(facts: &Facts, call: &Initcall, time: u64) -> Advice {
    Advice {
        kind: "rtc",
        title: "Do not wait for the real-time clock".into(),
        saving_us: Some(time),
        reason: "the boot waits while the clock is read".into(),
        evidence: vec![facts.quote(call.last)],
        add: skip(call),
        build: Some("CONFIG_RTC_HCTOSYS=n, and `hwclock --hctosys` later".into()),
        gives_up: "the date until user space sets it; without the driver, /dev/rtc too".into(),
        ..Advice::default()
    }
}

fn absent(facts: &Facts, call: &Initcall, time: u64) -> Advice {
    Advice {
        kind: "absent-device",
        title: format!("Do not let {} look for hardware that is not there", call.label()),
        saving_us: Some(time),
        reason: "it found no device".into(),
        evidence: vec![facts.quote(call.last)],
        add: skip(call),
        gives_up: "that hardware, on a machine that has it".into(),
        ..Advice::default()
    }
}

/// What bounds the gain of every concurrent probe.
struct Overlap<'a> {
    /// The line by which the kernel has waited for all probes, to free its start-up code.
    end: Option<usize>,
    sleeps: Option<HashMap<&'a str, u64>>,
    /// The drivers that are concurrent already.
    listed: Option<&'a str>,
}

fn concurrent(
    facts: &Facts,
    overlap: &Overlap,
    call: &Initcall,
    probe: &Probe,
    time: u64,
) -> Option<Advice> {
    let (parameter, all_done) = match &call.module {
        Some(module) => (format!("{module}.async_probe=1"), None),
        None => {
            // A second use of this parameter would replace the first.
            let listed = overlap.listed.map(|list| format!("{list},"));
            let parameter = format!(
                "driver_async_probe={}{}",
                listed.unwrap_or_default(),
                probe.driver.as_ref()?
            );
            (parameter, overlap.end)
        }
    };
    let slack_us = all_done.map_or(u64::MAX, |end| facts.boot.between(call.last, end));
    let most = probe.duration_us.min(time).min(slack_us);
    let sleeps = overlap.sleeps.as_ref().map(|all| all.get(&*call.label()).copied().unwrap_or(0));
    let (saving_us, caveat) = match (facts.has_one_cpu(), sleeps) {
        (false, _) => (Some(most), ""),
        (true, Some(sleeps)) => {
            (Some(sleeps.min(most)), "; on one CPU, other work can fill its sleeps")
        }
        (true, None) => (None, "; one CPU gains only its sleeps: see --trace"),
    };
    Some(Advice {
        kind: "concurrent-probe",
        title: format!("Probe {} beside the rest of the boot", probe.label()),
        saving_us,
        reason: format!("the boot waits {} for it{caveat}", milliseconds(probe.duration_us)),
        evidence: vec![facts.quote(probe.last)],
        add: vec![parameter],
        gives_up: "a fixed order of device names; users of the device must wait for it".into(),
        ..Advice::default()
    })
}

fn deferred(facts: &Facts, call: &Initcall, probe: &Probe, time: u64) -> Advice {
    Advice {
        kind: "defer-driver",
        title: format!("Load the driver of {} later, as a module", probe.label()),
        saving_us: Some(time),
        reason: "the boot waits for it; this replaces probing it concurrently".into(),
        evidence: vec![facts.quote(probe.last), facts.quote(call.last)],
        add: skip(call),
        build: call
            .module
            .is_none()
            .then(|| format!("=m for the option that builds {}()", call.name)),
        gives_up: match call.module {
            Some(_) => "the device until modprobe runs; not for one that leads to the root".into(),
            None => {
                "the device, for good unless it is rebuilt; not for one that others need".into()
            }
        },
        ..Advice::default()
    }
}
