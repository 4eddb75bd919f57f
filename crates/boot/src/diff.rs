//! What changed between two boots.

use std::borrow::Cow;
use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::memory::{push_bounded, retain_largest};
use crate::report::Report;
use crate::timeline::Timeline;
use crate::user_space::UnitResult;

const MAX_CHANGE_COUNT: usize = 10_000;

/// One thing's time in each boot; `None` where it did not occur.
#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub before_us: Option<u64>,
    pub after_us: Option<u64>,
    pub change_us: i64,
}

/// Phases are in order. The other lists hold only what differs, largest change first.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub sources: [String; 2],
    pub kernels: [Option<String>; 2],
    pub parameters_removed: Vec<String>,
    pub parameters_added: Vec<String>,
    /// The time to init, if both boots reached it.
    pub init: Option<Change>,
    /// The time to the end of the boot, if both logs show the same end.
    pub total: Option<Change>,
    pub phases: Vec<Change>,
    pub initcalls: Vec<Change>,
    pub probes: Vec<Change>,
    pub modules: Vec<Change>,
    pub units: Vec<Change>,
    /// The units of either critical chain, in order; `None` where a unit is not on that chain.
    pub critical_chain: Vec<Change>,
    /// Named by the line that ends the gap, with `#` for its numbers.
    pub gaps: Vec<Change>,
    pub notes: Vec<String>,
}

/// One occurrence of a named thing in one of the two boots.
struct Sample<'a> {
    name: Cow<'a, str>,
    time_us: u64,
    /// The index among all samples; those of the earlier boot come first.
    index: usize,
}

impl Diff {
    pub fn new(before: &Report, after: &Report) -> Result<Self> {
        let mut notes = Vec::new();
        for report in [before, after] {
            let Report { source, boot, boots, timeline, .. } = report;
            ensure!(
                !timeline.phases.is_empty() || !timeline.initcalls.is_empty(),
                "{source}: no times to compare; boot with printk.time=1 initcall_debug"
            );
            if *boots > 1 {
                notes.push(format!("{source}: this is boot {boot} of {boots}."));
            }
            if timeline.phases.is_empty() {
                notes.push(format!("{source} has no timestamps; add printk.time=1."));
            } else if timeline.init_us.is_none() && timeline.user_space.end.is_none() {
                notes.push(format!("{source} ends before init starts."));
            }
            if timeline.initcalls.is_empty() {
                notes.push(format!("{source} has no initcalls to compare; add initcall_debug."));
            }
        }
        let (old, new) = (&before.timeline, &after.timeline);
        let timed = !old.phases.is_empty() && !new.phases.is_empty();
        let detailed = !old.initcalls.is_empty() && !new.initcalls.is_empty();
        // Without initcall_debug's lines, a gap spans many initcalls.
        let gaps_alike = timed && old.initcalls.is_empty() == new.initcalls.is_empty();
        let ends = old.user_space.end.as_ref().zip(new.user_space.end.as_ref());
        let same_end =
            ends.filter(|(old, new)| old.is_complete && new.is_complete && old.name == new.name);
        if same_end.is_none() && [old, new].iter().any(|timeline| timeline.user_space.end.is_some())
        {
            notes.push(
                "The logs do not end at the same moment; name one with --until or --until-line."
                    .into(),
            );
        }
        let mut chains = [old, new].into_iter().flat_map(|it| &it.user_space.critical_chain);
        if chains.any(|unit| unit.is_certain == Some(false)) {
            notes.push(
                "A chain has uncertain links: append `systemctl show --all '*'` to each log."
                    .into(),
            );
        }
        // Only the time that both logs measure counts.
        let has_loader_times = old.before_kernel_us.is_some() && new.before_kernel_us.is_some();
        let get_total = |timeline: &Timeline| {
            if has_loader_times { timeline.total_us } else { timeline.end_us() }
        };
        let has_units = !old.user_space.units.is_empty() && !new.user_space.units.is_empty();
        let if_comparable = |is_comparable: bool| is_comparable.then_some([old, new]);
        Ok(Self {
            sources: [before.source.clone(), after.source.clone()],
            kernels: [old.kernel.clone(), new.kernel.clone()],
            parameters_removed: words_only_in(old, new),
            parameters_added: words_only_in(new, old),
            init: old
                .init_us
                .and(new.init_us)
                .map(|_| Change::new("to init".into(), old.init_us, new.init_us)),
            total: same_end.map(|(end, _)| {
                Change::new(format!("to {}", end.name), get_total(old), get_total(new))
            }),
            phases: compare_in_order(if_comparable(timed), |timeline| {
                let phases =
                    timeline.phases.iter().map(|phase| (phase.name.as_str(), phase.duration_us));
                timeline.get_loader_phases().into_iter().chain(phases)
            }),
            initcalls: rank_changes(if_comparable(detailed), |timeline| {
                timeline.built_in().map(|call| (call.name, call.duration_us))
            }),
            probes: rank_changes(if_comparable(detailed), |timeline| {
                timeline.probes.iter().map(|probe| (probe.device, probe.duration_us))
            }),
            modules: rank_changes(
                if_comparable(detailed || !old.modules.is_empty() && !new.modules.is_empty()),
                |timeline| timeline.modules.iter().map(|load| (load.name, load.duration_us())),
            ),
            units: rank_changes(if_comparable(has_units), |timeline| {
                timeline
                    .user_space
                    .units
                    .iter()
                    .filter(|unit| unit.result != UnitResult::Skipped)
                    .filter_map(|unit| Some((unit.label(), unit.duration_us?)))
            }),
            critical_chain: compare_in_order(if_comparable(has_units), |timeline| {
                timeline
                    .user_space
                    .critical_chain
                    .iter()
                    .map(|unit| (unit.name, unit.duration_us.unwrap_or(0)))
            }),
            gaps: rank_changes(if_comparable(gaps_alike), |timeline| {
                timeline.gaps.iter().map(|gap| (mask_numbers(&gap.until.text), gap.duration_us))
            }),
            notes,
        })
    }
}

impl Change {
    fn new(name: String, before_us: Option<u64>, after_us: Option<u64>) -> Self {
        let change_us = after_us.unwrap_or(0) as i64 - before_us.unwrap_or(0) as i64;
        Self { name, before_us, after_us, change_us }
    }
}

/// Sums the times of each name in each boot, and passes the index of the name's first occurrence,
/// the name and the sums to `visit`. Sorting takes less memory than a hash table.
fn sum_by_name<'a, Name: Into<Cow<'a, str>>, Times: Iterator<Item = (Name, u64)>>(
    timelines: Option<[&'a Timeline<'a>; 2]>,
    get_times: impl Fn(&'a Timeline<'a>) -> Times,
    mut visit: impl FnMut(usize, &str, [Option<u64>; 2]),
) {
    let Some([before, after]) = timelines else { return };
    let before_count = get_times(before).count();
    let mut samples = Vec::with_capacity(before_count + get_times(after).count());
    let times = get_times(before).chain(get_times(after)).enumerate();
    samples.extend(times.map(|(index, (name, time_us))| Sample {
        name: name.into(),
        time_us,
        index,
    }));
    samples.sort_unstable_by(|a, b| (&a.name, a.index).cmp(&(&b.name, b.index)));
    for group in samples.chunk_by(|a, b| a.name == b.name) {
        let mut sums = [None; 2];
        for sample in group {
            let sum = sums[usize::from(sample.index >= before_count)].get_or_insert(0u64);
            *sum = sum.saturating_add(sample.time_us).min(i64::MAX as u64);
        }
        visit(group[0].index, &group[0].name, sums);
    }
}

/// Returns all names, in the order in which they first occur.
fn compare_in_order<'a, Name: Into<Cow<'a, str>>, Times: Iterator<Item = (Name, u64)>>(
    timelines: Option<[&'a Timeline<'a>; 2]>,
    get_times: impl Fn(&'a Timeline<'a>) -> Times,
) -> Vec<Change> {
    let mut changes = Vec::new();
    sum_by_name(timelines, get_times, |index, name, [before, after]| {
        changes.push((index, Change::new(name.to_owned(), before, after)));
    });
    changes.sort_by_key(|(index, _)| *index);
    changes.into_iter().map(|(_, change)| change).collect()
}

/// Returns the names whose times differ, largest change first.
fn rank_changes<'a, Name: Into<Cow<'a, str>>, Times: Iterator<Item = (Name, u64)>>(
    timelines: Option<[&'a Timeline<'a>; 2]>,
    get_times: impl Fn(&'a Timeline<'a>) -> Times,
) -> Vec<Change> {
    let get_size = |change: &Change| change.change_us.unsigned_abs();
    let mut changes = Vec::new();
    sum_by_name(timelines, get_times, |_, name, [before, after]| {
        if before != after {
            push_bounded(
                &mut changes,
                Change::new(name.to_owned(), before, after),
                MAX_CHANGE_COUNT,
                get_size,
            );
        }
    });
    retain_largest(&mut changes, MAX_CHANGE_COUNT, get_size);
    changes
}

/// Sizes and addresses differ between boots that are otherwise the same.
fn mask_numbers(text: &str) -> String {
    let mask = |word| {
        if str::contains(word, |c: char| c.is_ascii_digit()) && !str::ends_with(word, ':') {
            "#"
        } else {
            word
        }
    };
    text.split_whitespace().map(mask).collect::<Vec<_>>().join(" ")
}

fn words_only_in(this: &Timeline, other: &Timeline) -> Vec<String> {
    let Some((this, other)) = this.command_line.as_ref().zip(other.command_line.as_ref()) else {
        return Vec::new();
    };
    let shared: HashSet<_> = other.split_whitespace().collect();
    this.split_whitespace().filter(|word| !shared.contains(word)).map(str::to_owned).collect()
}
