//! Time that the kernel spends waiting or checking, and says so.

use super::{Advice, Facts};
use crate::line::{Line, parse_decimal};

/// One boot prints fewer result lines of a check or a benchmark than this.
const MAX_RESULT_COUNT: usize = 64;

pub(super) fn announced(facts: &mut Facts) {
    root_delay(facts);
    writable_code_check(facts);
    raid6_benchmark(facts);
}

fn root_delay(facts: &mut Facts) -> Option<()> {
    let is_wait = |line: &Line| line.text.ends_with("sec before mounting root device...");
    let index = facts.boot.kernel.iter().position(is_wait)?;
    let wait = facts.boot.kernel[index].text.strip_prefix("Waiting ")?;
    let seconds =
        parse_decimal(wait.split([' ', 's']).next()?).filter(|seconds| *seconds < 3600)?;
    let end = facts.boot.find("VFS: Mounted root").map_or(index, |(mounted, _)| mounted);
    facts.claim(&facts.silences(index + 1..end + 1));
    facts.give(Advice {
        kind: "root-delay",
        title: "Wait for the root device only until it appears".into(),
        saving_us: Some(seconds * 1_000_000),
        reason: "the kernel sleeps this long whether or not the device is there".into(),
        evidence: vec![facts.quote(index)],
        add: vec!["rootwait".into()],
        remove: vec![format!("rootdelay={seconds}")],
        gives_up: "the panic when the root device never appears".into(),
        ..Advice::default()
    });
    Some(())
}

fn writable_code_check(facts: &mut Facts) {
    let lines = facts.boot.kernel.iter().enumerate();
    let checks = lines.filter(|(_, line)| line.text.contains("Checked W+X mappings"));
    let checks: Vec<_> = checks.map(|(index, _)| index).take(MAX_RESULT_COUNT).collect();
    let saving = facts.claim(&checks);
    facts.give(Advice {
        kind: "wx-check",
        title: "Skip the search for writable and executable pages".into(),
        saving_us: Some(saving),
        reason: "the walk over the page tables is silent until its result".into(),
        evidence: checks.iter().map(|&index| facts.quote(index)).collect(),
        build: Some("CONFIG_DEBUG_WX=n".into()),
        gives_up: "a warning about such pages; the protection itself stays".into(),
        ..Advice::default()
    });
}

fn raid6_benchmark(facts: &mut Facts) {
    // Once systemd runs, a module loads beside its other jobs.
    let end_us = facts.unit_advisor.as_ref().and(facts.timeline.user_space.root_start_us);
    let is_result = |line: &Line| {
        line.text.starts_with("raid6: ")
            && line.text.contains(" MB/s")
            && end_us.is_none_or(|end_us| line.time() < Some(end_us))
    };
    let lines = facts.boot.kernel.iter().enumerate();
    let results: Vec<_> =
        lines.filter(|(_, line)| is_result(line)).map(|(i, _)| i).take(MAX_RESULT_COUNT).collect();
    // Without initcall_debug, the silence before the first result holds other work too.
    let skipped = usize::from(facts.timeline.initcalls.is_empty());
    let saving = facts.claim(results.get(skipped..).unwrap_or_default());
    facts.give(Advice {
        kind: "raid6-benchmark",
        title: "Choose the RAID 6 routine without timing each".into(),
        saving_us: Some(saving),
        reason: "each routine is timed for a fixed number of ticks".into(),
        evidence: results.iter().take(3).map(|&index| facts.quote(index)).collect(),
        build: Some("CONFIG_RAID6_PQ_BENCHMARK=n".into()),
        gives_up: "some RAID 6 speed, if the preferred routine is not the fastest here".into(),
        ..Advice::default()
    });
}

/// The loop method prints its line first and the result later; the timer method prints afterwards.
pub(super) fn calibration(facts: &mut Facts) -> Option<()> {
    let (index, method) = facts.boot.find("Calibrating delay ")?;
    if method.contains("(skipped)") {
        return None;
    }
    let mut nearby = facts.boot.kernel[index..].iter().take(3);
    let loops = nearby
        .find_map(|line| parse_decimal(line.text.split_once("(lpj=")?.1.strip_suffix(')')?))?;
    let end = if method.starts_with("loop") { index + 1 } else { index };
    facts.boot.kernel.get(end)?;
    let saving = facts.claim(&[end]);
    facts.give(Advice {
        kind: "calibration",
        title: "Preset the delay loop".into(),
        saving_us: facts.boot.is_timed().then_some(saving),
        reason: "the kernel measures the same value at each boot".into(),
        evidence: vec![facts.quote(index)],
        add: vec![format!("lpj={loops}")],
        gives_up: "right delays on another processor, clock rate or CONFIG_HZ".into(),
        ..Advice::default()
    });
    Some(())
}
