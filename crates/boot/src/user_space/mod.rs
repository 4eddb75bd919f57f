//! The boot after init: its stages, its units, and the moment at which it ends.

mod chain;
mod message;
mod properties;
mod schedule;
mod units;

use anyhow::{Context, Result};
use regex::Regex;
use serde::{Serialize, Serializer};

use self::chain::find_critical_chain;
pub(crate) use self::message::get_systemd_message;
use self::message::{StartupSummary, is_login_prompt, is_status_line};
pub(crate) use self::properties::Properties;
use self::properties::parse_properties;
pub(crate) use self::schedule::Schedule;
use self::units::{MAX_UNIT_COUNT, collect_units, merge_properties};
pub use self::units::{Unit, UnitResult};
use crate::line::Line;
use crate::log::Boot;
use crate::markers::{END_OF_BOOT_SILENCE_US, starts_with_any};

/// The usual default targets, by id and by description; the later one in a boot comes first.
const DEFAULT_TARGETS: [&str; 4] =
    ["graphical.target", "Graphical Interface", "multi-user.target", "Multi-User System"];
const UNTIMED_HINT: &str =
    "save the journal with `journalctl -b -o json`, or capture the console with `grabserial -t`";

/// The moment that counts as the end of the boot.
#[derive(Clone, Debug, Default)]
pub enum Until {
    /// What the log itself marks as the end.
    #[default]
    Default,
    /// When this unit has started.
    Unit(String),
    /// The first line that matches.
    Line(Regex),
}

impl Until {
    pub fn parse_pattern(pattern: &str) -> Result<Self> {
        Ok(Self::Line(Regex::new(pattern)?))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct BootEnd {
    pub name: String,
    pub time_us: u64,
    /// False if the log stops, or stops being timed, before the boot has finished.
    pub is_complete: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct UserSpace<'a> {
    /// `None` if the log shows nothing of user space, and no moment was requested.
    pub end: Option<BootEnd>,
    /// Those that began before the end. The skipped ones only link dependencies, and are not output.
    #[serde(serialize_with = "serialize_started_units")]
    pub units: Vec<Unit<'a>>,
    /// Earliest first.
    pub critical_chain: Vec<Unit<'a>>,
    /// Whether the chain follows the order of the log, for lack of the units' dependencies.
    pub critical_chain_is_inferred: bool,
    /// The index in `units` of the unit that the end of the boot waits for, if that is known.
    #[serde(skip)]
    pub(crate) goal: Option<usize>,
    /// Whether `end` is a message of `goal`, which may come at any time after its start.
    #[serde(skip)]
    pub(crate) ends_in_goal: bool,
    /// Whether `end` is the moment at which systemd had no job left.
    #[serde(skip)]
    pub(crate) awaits_all_jobs: bool,
    #[serde(skip)]
    pub(crate) properties: Vec<Properties<'a>>,
    #[serde(skip)]
    pub(crate) summary: Option<StartupSummary>,
    /// When the root file system's init started.
    #[serde(skip)]
    pub(crate) root_start_us: Option<u64>,
    /// Whether the log says that a first stage ran before that.
    #[serde(skip)]
    pub(crate) has_first_stage: bool,
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
}

fn serialize_started_units<S: Serializer>(
    units: &[Unit],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(units.iter().filter(|unit| unit.result != UnitResult::Skipped))
}

/// The first line of each kind that divides user space.
#[derive(Default)]
struct Milestones<'a> {
    has_first_stage: bool,
    root_switch: Option<Line<'a>>,
    /// The first message of the root file system's init.
    root_start: Option<Line<'a>>,
    summary: Option<(Line<'a>, StartupSummary)>,
    android_boot_completed: Option<Line<'a>>,
    login_prompt: Option<Line<'a>>,
}

impl<'a> Milestones<'a> {
    fn find(lines: impl Iterator<Item = Line<'a>>) -> Self {
        let (mut found, mut has_systemd) = (Self::default(), false);
        for line in lines {
            let message = get_systemd_message(&line).unwrap_or_default();
            let is_booting = found.summary.is_none() && found.android_boot_completed.is_none();
            let is_switch = message.starts_with("Switching root")
                || starts_with_any(
                    line.text,
                    &["Starting Switch Root", "Starting initrd-switch-root"],
                );
            // Under systemd, Android's init is a container's.
            has_systemd |= !message.is_empty();
            if !is_booting {
                break;
            } else if has_systemd && line.text.starts_with("init: ") {
                continue;
            } else if message.starts_with("Running in init")
                || line.text.starts_with("init: init first stage") && found.root_start.is_none()
            {
                (found.has_first_stage, found.root_start) = (true, None);
            } else if is_switch {
                (found.has_first_stage, found.root_switch, found.root_start) =
                    (true, Some(line), None);
            } else if message.contains(" running in system mode")
                || line.text.starts_with("init: init second stage")
            {
                found.root_start.get_or_insert(line);
            } else if let Some(summary) = StartupSummary::parse(message) {
                found.summary = Some((line, summary));
            } else if line.text.starts_with("init: processing action (sys.boot_completed=1") {
                found.android_boot_completed = Some(line);
            } else if is_login_prompt(&line) {
                found.login_prompt.get_or_insert(line);
            }
        }
        found.root_start = found.root_start.or(found.root_switch);
        found
    }

    /// Returns when systemd finished. Without the kernel's times, its own sum says so best.
    fn get_finish_time(&self, boot: &Boot) -> Option<u64> {
        let (line, summary) = self.summary?;
        let sum = summary.kernel_us + summary.initrd_us + summary.user_space_us;
        line.time().filter(|_| boot.is_timed()).or(Some(sum))
    }
}

impl<'a> UserSpace<'a> {
    /// `text` is the whole log, in which the output of `systemctl show` may follow its last boot.
    pub(crate) fn new(boot: &Boot<'a>, text: &'a str, until: &Until) -> Result<Self> {
        let milestones = Milestones::find(boot.iterate_lines());
        let finish_us = milestones.get_finish_time(boot);
        let summary = milestones.summary.map(|(_, summary)| summary);
        let root_start_us = match finish_us.zip(summary) {
            Some((finish_us, summary)) => Some(finish_us.saturating_sub(summary.user_space_us)),
            None => milestones.root_start.and_then(|line| line.time()),
        };
        let root_start_line = match milestones.has_first_stage {
            true => milestones.root_start.map_or(u32::MAX, |line| line.number),
            false => 0,
        };
        let mut units = collect_units(boot.iterate_lines(), root_start_line);
        let mut notes = Vec::new();
        if units.len() == MAX_UNIT_COUNT {
            notes.push(format!("Only the first {MAX_UNIT_COUNT} units are shown."));
        }
        let properties =
            if boot.number == boot.count { parse_properties(text) } else { Vec::new() };
        merge_properties(&mut units, &properties, root_start_us);
        let has_first_stage =
            milestones.has_first_stage || summary.is_some_and(|it| it.initrd_us > 0);
        let mut this = Self {
            units,
            properties,
            summary,
            root_start_us,
            has_first_stage,
            notes,
            ..Self::default()
        };
        let mut goal = None;
        this.end = match until {
            Until::Default => this.find_default_end(&milestones, finish_us),
            Until::Unit(name) => {
                let (index, time_us) = this.find_requested_unit(name)?;
                goal = Some(index);
                Some(BootEnd {
                    name: this.units[index].name.to_owned(),
                    time_us,
                    is_complete: true,
                })
            }
            Until::Line(pattern) => {
                let (line, time_us) = find_requested_line(boot, pattern)?;
                goal = this.find_sender(&line, time_us);
                this.ends_in_goal = goal.is_some();
                Some(BootEnd { name: format!("`{pattern}`"), time_us, is_complete: true })
            }
        };
        let end_us = this.end.as_ref().map(|end| end.time_us);
        this.awaits_all_jobs = matches!(until, Until::Default) && finish_us.is_some();
        // A log that stops early does not show which unit the boot went on to wait for.
        let is_complete = this.end.as_ref().is_some_and(|end| end.is_complete);
        let goal = goal.or_else(|| this.find_default_goal(end_us.filter(|_| is_complete)?));
        if let Some(goal) = goal {
            this.critical_chain = find_critical_chain(&this.units, goal);
            this.critical_chain_is_inferred = this.units[goal].after.is_none();
        }
        let last_line = milestones.summary.map_or(u32::MAX, |(line, _)| line.number);
        let is_before_end = |unit: &Unit| match unit.start_us {
            Some(start_us) => end_us.is_none_or(|end_us| start_us <= end_us),
            None => unit.first_line < last_line,
        };
        let has_unknown_sender = matches!(until, Until::Line(_)) && !this.ends_in_goal;
        if has_unknown_sender && goal.is_some() {
            this.notes.push(
                "The log does not say which unit printed that line, so the chain leads to the last \
                 one before it.".into(),
            );
        }
        this.goal = goal
            .filter(|_| !has_unknown_sender)
            .filter(|&goal| is_before_end(&this.units[goal]))
            .map(|goal| this.units[..goal].iter().filter(|unit| is_before_end(unit)).count());
        this.units.retain(is_before_end);
        this.add_notes(boot);
        Ok(this)
    }

    /// Returns the time for which the boot can have waited for the unit at `index`.
    pub(crate) fn get_awaited_time(&self, index: usize) -> u64 {
        let unit = &self.units[index];
        match self.end.as_ref().filter(|_| self.ends_in_goal && self.goal == Some(index)) {
            Some(end) => end.time_us.saturating_sub(unit.start_us.unwrap_or(end.time_us)),
            None => unit.duration_us.unwrap_or(0),
        }
    }

    /// Whether systemd's summary is in `boot`, which then is one even without the kernel's lines.
    pub(crate) fn has_summary(boot: &Boot) -> bool {
        Milestones::find(boot.iterate_lines()).summary.is_some()
    }

    fn find_default_end(&self, milestones: &Milestones, finish_us: Option<u64>) -> Option<BootEnd> {
        let get_time = |line: Option<Line>| line?.time();
        let target = self.find_default_target(u64::MAX).map(|index| &self.units[index]);
        let candidates = [
            ("the end of start-up", finish_us),
            ("sys.boot_completed", get_time(milestones.android_boot_completed)),
            ("the login prompt", get_time(milestones.login_prompt)),
            target.map_or(("", None), |target| (target.name, target.end_us)),
        ];
        let complete = candidates.into_iter().find_map(|(name, time_us)| {
            Some(BootEnd { name: name.to_owned(), time_us: time_us?, is_complete: true })
        });
        complete.or_else(|| {
            // What begins after a long silence was started by hand or by a timer.
            let mut latest_us = self.root_start_us;
            for unit in &self.units {
                if unit.start_us > latest_us.map(|time| time + END_OF_BOOT_SILENCE_US)
                    && latest_us.is_some()
                {
                    break;
                }
                latest_us = latest_us.max(unit.start_us).max(unit.end_us);
            }
            Some(BootEnd {
                name: "init's last message".to_owned(),
                time_us: latest_us?,
                is_complete: false,
            })
        })
    }

    /// Returns the index of the first unit that satisfies `predicate`, and had ended by `end_us`.
    /// The root file system's units are preferred to the initramfs's.
    fn find_unit(&self, end_us: u64, predicate: impl Fn(&Unit) -> bool) -> Option<usize> {
        let units = self.units.iter().enumerate().filter(|(_, unit)| {
            unit.result == UnitResult::Done
                && unit.end_us.is_some_and(|end| end <= end_us)
                && predicate(unit)
        });
        units.min_by_key(|(_, unit)| unit.in_initramfs).map(|(index, _)| index)
    }

    fn find_default_target(&self, end_us: u64) -> Option<usize> {
        DEFAULT_TARGETS.iter().find_map(|name| self.find_unit(end_us, |unit| unit.name == *name))
    }

    fn find_default_goal(&self, end_us: u64) -> Option<usize> {
        self.find_default_target(end_us).or_else(|| {
            let candidates = self.units.iter().enumerate().filter(|(_, unit)| {
                (unit.is_target || unit.is_asynchronous)
                    && unit.end_us.is_some_and(|end| end <= end_us)
            });
            candidates.max_by_key(|(_, unit)| unit.end_us).map(|(index, _)| index)
        })
    }

    /// Returns the unit that printed `line`: by the journal's field, or else by the program's name.
    fn find_sender(&self, line: &Line, time_us: u64) -> Option<usize> {
        let (text, unit) = line.split_unit();
        let name = unit.or_else(|| text.split(['[', ':']).next())?;
        self.units.iter().rposition(|unit| {
            unit.is_named(name)
                && unit.result != UnitResult::Skipped
                && unit.start_us.is_some_and(|start| start <= time_us)
        })
    }

    fn find_requested_unit(&self, name: &str) -> Result<(usize, u64)> {
        let found = self.find_unit(u64::MAX, |unit| unit.is_named(name));
        found.and_then(|index| Some((index, self.units[index].end_us?))).with_context(|| match self
            .units
            .iter()
            .find(|unit| unit.is_named(name))
            .map(|unit| unit.result)
        {
            Some(UnitResult::Done) => {
                format!("the log has no time for the unit `{name}`; {UNTIMED_HINT}")
            }
            Some(UnitResult::Failed) => format!("the unit `{name}` failed to start"),
            Some(UnitResult::Skipped) => {
                format!("the unit `{name}` was skipped: a condition was not met")
            }
            Some(_) => format!("the log ends while the unit `{name}` is starting"),
            None if self.units.is_empty() => format!("the log shows no units; {UNTIMED_HINT}"),
            None => format!("the log shows no unit `{name}`; --json lists the names that it has"),
        })
    }

    fn add_notes(&mut self, boot: &Boot) {
        let has_untimed_output = boot
            .iterate_lines()
            .any(|line| line.time().is_none() && (is_login_prompt(&line) || is_status_line(&line)));
        let is_complete = self.end.as_ref().is_some_and(|end| end.is_complete);
        if has_untimed_output && !is_complete {
            self.notes.push(
                "User space's console output has no times: capture it with `grabserial -t`.".into(),
            );
        } else if self.end.is_some() && !is_complete {
            self.notes.push(
                "The log ends before user space has started up: save `journalctl -b -o json`."
                    .into(),
            );
        }
        if self.critical_chain_is_inferred {
            self.notes.push(
                "A log has no dependencies: for the exact chain and more advice, append the output of\n\
                 `systemctl show --all '*'` to it."
                    .into(),
            );
        }
    }
}

fn find_requested_line<'a>(boot: &Boot<'a>, pattern: &Regex) -> Result<(Line<'a>, u64)> {
    let mut matches = boot.iterate_lines().filter(|line| pattern.is_match(line.split_unit().0));
    let line = matches
        .next()
        .with_context(|| format!("no line after the kernel's start matches `{pattern}`"))?;
    let time_us = line.time().with_context(|| {
        format!("line {} matches `{pattern}`, but has no time; {UNTIMED_HINT}", line.number)
    })?;
    Ok((line, time_us))
}
