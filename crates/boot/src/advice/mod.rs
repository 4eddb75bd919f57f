//! What to change, and what this log shows that it would save.
//!
//! In the kernel, a saving is the time that the log spends on the thing removed, so it is an upper
//! bound. Units run concurrently, so `units` predicts theirs.

mod background;
mod console;
mod drivers;
mod loader;
mod units;
mod waits;

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;

pub use self::units::StartEstimator;
use self::units::UnitAdvisor;
use crate::line::Quote;
use crate::log::Boot;
use crate::timeline::{Initcall, Timeline};
use crate::trace::Trace;

#[derive(Debug, Default, Serialize)]
pub struct Advice {
    /// A fixed name for the method.
    pub kind: &'static str,
    pub title: String,
    /// `None` if the log shows the cost but not its size.
    pub saving_us: Option<u64>,
    /// How the saving follows from the evidence.
    pub reason: String,
    pub evidence: Vec<Quote>,
    /// Words to add to the kernel's command line, and to remove from it.
    pub add: Vec<String>,
    pub remove: Vec<String>,
    /// What to change in the build instead, or where no parameter does it.
    pub build: Option<String>,
    /// The units that it is about.
    pub units: Vec<String>,
    /// Shell commands for the system or its image, as an alternative to `add`.
    pub commands: Vec<String>,
    /// The lines of a drop-in file for the unit in `units`.
    pub drop_in: Vec<String>,
    /// A change to the system's configuration that no command can make.
    pub edit: Option<String>,
    pub gives_up: String,
}

/// What the rules work from.
struct Facts<'a> {
    boot: &'a Boot<'a>,
    timeline: &'a Timeline<'a>,
    trace: Option<&'a Trace>,
    unit_advisor: Option<UnitAdvisor<'a>>,
    /// Savings below this are not worth giving anything up for.
    worthwhile: u64,
    /// For each line, whether earlier advice already counts the silence before it.
    claimed: Vec<bool>,
    advice: Vec<Advice>,
}

/// The advice for a boot, largest saving first.
pub(crate) fn advise(
    boot: &Boot,
    timeline: &Timeline,
    trace: Option<&Trace>,
    estimator: Option<StartEstimator>,
) -> Vec<Advice> {
    let length: u64 = timeline.phases.iter().map(|phase| phase.duration_us).sum();
    let min_saving_us = (length / 400).clamp(1000, 10_000);
    let mut facts = Facts {
        boot,
        timeline,
        trace,
        unit_advisor: UnitAdvisor::new(boot, timeline, min_saving_us),
        worthwhile: min_saving_us,
        claimed: vec![false; boot.kernel.len()],
        advice: Vec::new(),
    };
    // A silence goes to the first rule that claims it, so the surest causes come first.
    waits::announced(&mut facts);
    waits::calibration(&mut facts);
    drivers::jitter_entropy(&mut facts);
    background::initramfs(&mut facts);
    background::self_tests(&mut facts);
    background::weak_function_scan(&mut facts);
    drivers::unused_features(&mut facts);
    drivers::slow_drivers(&mut facts);
    console::suggest_quiet(&mut facts);
    loader::countdown(&mut facts);
    loader::compression(&mut facts);
    loader::execute_in_place(&mut facts);
    if let Some(advisor) = facts.unit_advisor.take() {
        let list = advisor.list_advice(facts.needs_network_to_boot(), estimator);
        list.into_iter().for_each(|advice| facts.give(advice));
    }
    facts.advice.sort_by_key(|advice| Reverse(advice.saving_us));
    facts.advice
}

impl<'a> Facts<'a> {
    fn give(&mut self, advice: Advice) {
        if advice.saving_us.is_none_or(|saving| saving >= self.worthwhile) {
            self.advice.push(advice);
        }
    }

    /// Gives advice on a driver. systemd loads modules beside its other jobs, so their time is a
    /// saving only if the boot waits for the unit that loads them.
    fn give_for_driver(&mut self, call: &Initcall, mut advice: Advice) {
        let user_space = &self.timeline.user_space;
        let end = user_space.end.as_ref().filter(|end| end.is_complete);
        if end.is_some_and(|end| call.start_us >= Some(end.time_us)) {
            return;
        }
        if let Some(advisor) = &self.unit_advisor
            && let Some((start_us, root_start_us)) = call.start_us.zip(user_space.root_start_us)
            && start_us > root_start_us
        {
            let reduction_us = advice.saving_us.unwrap_or(call.duration_us);
            let Some(saving_us) = advisor.predict_module_saving(start_us, reduction_us) else {
                return;
            };
            advice.saving_us = advice.saving_us.map(|_| saving_us);
        }
        self.give(advice);
    }

    fn quote(&self, index: usize) -> Quote {
        self.boot.kernel[index].quote()
    }

    fn words(&self) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        let command_line = self.timeline.command_line.as_deref().unwrap_or_default();
        command_line.split(" -- ").next().unwrap_or_default().split_whitespace()
    }

    /// The value of the parameter's last use; empty if it has none.
    fn parameter(&self, name: &str) -> Option<&'a str> {
        self.words().rev().find_map(|word| {
            let (key, value) = word.split_once('=').unwrap_or((word, ""));
            (key == name).then_some(value)
        })
    }

    fn under_fips(&self) -> bool {
        self.parameter("fips") == Some("1") || self.boot.find("fips mode: enabled").is_some()
    }

    fn needs_network_to_boot(&self) -> bool {
        let is_remote = |root: &str| root == "/dev/nfs" || root.starts_with("nfs");
        self.parameter("root").is_some_and(is_remote)
            || ["nfsroot", "netroot"].iter().any(|name| self.parameter(name).is_some())
            || self.parameter("ip").is_some_and(|method| !["off", "none"].contains(&method))
    }

    fn has_one_cpu(&self) -> bool {
        self.timeline.cpus.is_none_or(|cpus| cpus == 1)
    }

    fn initcall(&self, name: &str) -> Option<&'a Initcall<'a>> {
        self.timeline.initcalls.iter().find(|call| call.name == name)
    }

    /// Those of `lines` that end a silence which nothing explains yet. Shorter silences than a
    /// millisecond are the ordinary work between two lines.
    fn silences(&self, lines: Range<usize>) -> Vec<usize> {
        lines.filter(|&i| !self.claimed[i] && self.boot.silence_before(i) >= 1000).collect()
    }

    fn total(&self, silences: &[usize]) -> u64 {
        silences.iter().map(|&index| self.boot.silence_before(index)).sum()
    }

    /// Takes the silences before `lines` out of all later rules' reach, and returns their sum.
    fn claim(&mut self, lines: &[usize]) -> u64 {
        lines.iter().for_each(|&index| self.claimed[index] = true);
        self.total(lines)
    }

    /// Takes what is left of each call's time out of all later rules' reach, and returns the sum.
    fn claim_calls(&mut self, calls: &[&Initcall]) -> u64 {
        let mut total = 0;
        for call in calls {
            total += self.own_time(call);
            self.claim(&self.silences(call.first + 1..call.last + 1));
        }
        total
    }

    /// An initcall's time, less what other advice counts.
    fn own_time(&self, call: &Initcall) -> u64 {
        // The bound keeps the work linear however a damaged log nests its calls.
        let claimed = (call.first + 1..=call.last).take(1000).filter(|&index| self.claimed[index]);
        call.duration_us.saturating_sub(claimed.map(|index| self.boot.silence_before(index)).sum())
    }
}
