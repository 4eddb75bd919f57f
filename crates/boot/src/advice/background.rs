//! Work in kernel threads, which the log charges to whichever initcall runs meanwhile.

use super::{Advice, Facts};
use crate::line::parse_decimal;
use crate::milliseconds;

/// Bytes of the archive in a microsecond, above which it is plain or LZ4 already.
const FAST_UNPACKING: u64 = 100;

pub(super) fn initramfs(facts: &mut Facts) -> Option<()> {
    let openings = ["Trying to unpack rootfs image", "Unpacking initramfs"];
    let (start, _) = openings.iter().find_map(|opening| facts.boot.find(opening))?;
    let (end, size) = facts.boot.find("Freeing initrd memory: ")?;
    let kilobytes = parse_decimal(size.split('K').next()?)?;
    // With a processor to itself, it costs only the time for which the boot waits at its end.
    let silences = facts.silences(if facts.has_one_cpu() { start + 1 } else { end }..end + 1);
    let spent = facts.total(&silences);
    let unpacking = if facts.has_one_cpu() { spent } else { facts.boot.between(start, end) };
    if unpacking * FAST_UNPACKING < kilobytes * 1024 {
        return None;
    }
    facts.claim(&silences);
    facts.give(Advice {
        kind: "initramfs-compression",
        title: "Pack the initramfs with LZ4, or not at all".into(),
        saving_us: Some(spent),
        reason: format!("{kilobytes} KB took {} to unpack", milliseconds(unpacking)),
        evidence: vec![facts.quote(start), facts.quote(end)],
        build: Some("COMPRESS=lz4 in initramfs.conf, or `lz4 -l`; needs CONFIG_RD_LZ4=y".into()),
        gives_up: "size: the boot loader has more to read, which this log does not time".into(),
        ..Advice::default()
    });
    Some(())
}

/// `crypto_algapi_init` starts the tests of all built-in algorithms. Up to Linux 6.11 it waits
/// for them; since then they run beside the rest of the boot. RSA's is run earlier, when the
/// first certificate needs it.
pub(super) fn self_tests(facts: &mut Facts) -> Option<()> {
    if facts.under_fips() || facts.parameter("cryptomgr.notests").is_some_and(|on| on != "0") {
        return None;
    }
    let starter = facts.initcall("crypto_algapi_init")?;
    if facts.own_time(starter) < facts.worthwhile {
        return None;
    }
    let certificates = facts.initcall("load_system_certificate_list");
    let calls: Vec<_> = [starter].into_iter().chain(certificates).collect();
    let mut saving = facts.claim_calls(&calls);
    let mut reason = "these calls wait for the tests".to_owned();
    if facts.has_one_cpu() && kernel_version(facts) >= Some((6, 12)) {
        // From here on the kernel waits for devices, and the tests cost nothing.
        let waits = ["Waiting for root device", "Sending DHCP requests"];
        let waits = waits.iter().filter_map(|wait| Some(facts.boot.find(wait)?.0));
        let end = waits.chain(facts.timeline.init_line).min().unwrap_or(starter.last);
        let beside = facts.claim(&facts.silences(starter.last + 1..end + 1));
        saving += beside;
        reason += &format!(", which then take {} of the one CPU", milliseconds(beside));
    }
    facts.give(Advice {
        kind: "crypto-self-tests",
        title: "Skip the crypto self-tests".into(),
        saving_us: Some(saving),
        reason,
        evidence: calls.iter().map(|call| facts.quote(call.last)).collect(),
        add: vec!["cryptomgr.notests".into()],
        build: Some("CONFIG_CRYPTO_MANAGER_DISABLE_TESTS=y".into()),
        gives_up: "noticing a faulty crypto driver at boot; FIPS forbids it".into(),
        ..Advice::default()
    });
    Some(())
}

/// This initcall only queues a look-up of every traceable function. The work starts at one of the
/// next chances to schedule, and does not give the processor back until it is done.
pub(super) fn weak_function_scan(facts: &mut Facts) -> Option<()> {
    let starter = facts.initcall("ftrace_check_for_weak_functions")?;
    let soon = |&index: &usize| facts.boot.between(starter.last, index - 1) < 20_000;
    let following = (starter.first + 1..facts.boot.kernel.len()).take_while(soon);
    let end = following.max_by_key(|&index| facts.boot.silence_before(index))?;
    if !facts.has_one_cpu() || facts.claimed[end] {
        return None;
    }
    let saving = facts.claim(&[end]);
    facts.give(Advice {
        kind: "unused-feature",
        title: "Skip ftrace's scan for weak functions".into(),
        saving_us: Some(saving),
        reason: "the first line queues the scan, which is charged to the second".into(),
        evidence: vec![facts.quote(starter.last), facts.quote(end)],
        add: vec![format!("initcall_blacklist={}", starter.name)],
        gives_up: "a clean list of traceable functions; only if you do not use ftrace".into(),
        ..Advice::default()
    });
    Some(())
}

fn kernel_version(facts: &Facts) -> Option<(u64, u64)> {
    let mut numbers = facts.timeline.kernel.as_ref()?.split(['.', '-', '+']).map(parse_decimal);
    numbers.next()?.zip(numbers.next()?)
}
