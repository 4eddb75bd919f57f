//! What init says about its units, in the journal, in the kernel's buffer and on the console.
//!
//! systemd names a unit by its description, by its id, or as `ID - DESCRIPTION`, depending on
//! `StatusUnitFormat=`. On the console it replaces the middle of a long line with an ellipsis.

use crate::line::{Line, Source, parse_decimal, parse_fractional_seconds};
use crate::markers::starts_with_any;

const UNIT_TYPES: [&str; 11] = [
    ".service",
    ".target",
    ".socket",
    ".mount",
    ".device",
    ".swap",
    ".automount",
    ".path",
    ".timer",
    ".slice",
    ".scope",
];
const CONSOLE_STATUSES: [&str; 4] = ["[  OK  ] ", "[FAILED] ", "[ TIME ] ", "[DEPEND] "];
const BEGIN_VERBS: [&str; 4] = ["Starting ", "Mounting ", "Activating swap ", "Expecting device "];
const END_VERBS: [(&str, Transition); 17] = [
    ("Started ", Transition::Done),
    ("Finished ", Transition::Done),
    ("Mounted ", Transition::Done),
    ("Activated swap ", Transition::Done),
    ("Listening on ", Transition::Done),
    ("Set up automount ", Transition::Done),
    ("Created slice ", Transition::Done),
    ("Found device ", Transition::DeviceFound),
    ("Reached target ", Transition::TargetReached),
    ("Failed to start ", Transition::Failed),
    ("Failed to mount ", Transition::Failed),
    ("Failed to activate swap ", Transition::Failed),
    ("Failed to listen on ", Transition::Failed),
    ("Timed out starting ", Transition::Failed),
    ("Timed out mounting ", Transition::Failed),
    ("Dependency failed for ", Transition::Failed),
    ("Timed out waiting for device ", Transition::DeviceTimedOut),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Begin,
    Done,
    DeviceFound,
    DeviceTimedOut,
    TargetReached,
    Failed,
    /// A condition was not met.
    Skipped,
}

#[derive(Clone, Copy, Debug)]
pub struct UnitEvent<'a> {
    pub transition: Transition,
    /// How the message names the unit.
    pub subject: &'a str,
    pub id: Option<&'a str>,
    /// Whether this is a status line, which may repeat a message in the kernel's buffer.
    pub is_status_line: bool,
}

/// Returns the message of `line` if PID 1's systemd logged it.
pub fn get_systemd_message<'a>(line: &Line<'a>) -> Option<&'a str> {
    let text = line.split_unit().0;
    match line.source {
        // syslog's date and host precede it.
        Source::Console => Some(text.split_once("systemd[1]: ")?.1),
        _ => text.strip_prefix("systemd[1]: "),
    }
}

pub fn is_status_line(line: &Line) -> bool {
    line.source == Source::Console && starts_with_any(line.text, &CONSOLE_STATUSES)
}

/// `has_status_lines` says that a bare `Starting x...` on the console is systemd's.
pub fn parse_unit_event<'a>(line: &Line<'a>, has_status_lines: bool) -> Option<UnitEvent<'a>> {
    let logged = get_systemd_message(line);
    let (transition, subject) = match logged {
        Some(message) => {
            parse_begin(message).or_else(|| parse_end(message)).or_else(|| parse_skip(message))?
        }
        None if is_status_line(line) => parse_end(&line.text[CONSOLE_STATUSES[0].len()..])?,
        None if has_status_lines && line.source == Source::Console => parse_begin(line.text)?,
        None => return None,
    };
    let first_word = subject.split(' ').next().unwrap_or_default();
    let is_id = UNIT_TYPES.iter().any(|suffix| first_word.ends_with(suffix))
        && split_at_ellipsis(first_word).is_none()
        && (first_word == subject || subject[first_word.len()..].starts_with(" - "));
    let id = line.split_unit().1.or(is_id.then_some(first_word));
    Some(UnitEvent { transition, subject, id, is_status_line: logged.is_none() })
}

fn parse_begin(message: &str) -> Option<(Transition, &str)> {
    let subject = BEGIN_VERBS.iter().find_map(|verb| message.strip_prefix(verb))?;
    Some((Transition::Begin, subject.strip_suffix("...")?))
}

fn parse_end(message: &str) -> Option<(Transition, &str)> {
    END_VERBS.iter().find_map(|(verb, transition)| {
        let subject = message.strip_prefix(verb)?.strip_suffix('.')?;
        // `Failed to mount x: No such device` is an error message, not a job's result.
        (*transition != Transition::Failed || !subject.contains(": "))
            .then_some((*transition, subject))
    })
}

fn parse_skip(message: &str) -> Option<(Transition, &str)> {
    let subject = match message.strip_prefix("Condition check resulted in ") {
        Some(rest) => rest.strip_suffix(" being skipped.")?,
        None => {
            [" was skipped because", " skipped, "].iter().find_map(|end| message.split_once(end))?.0
        }
    };
    Some((Transition::Skipped, subject))
}

fn split_at_ellipsis(subject: &str) -> Option<(&str, &str)> {
    subject.split_once('…').or_else(|| subject.split_once("..."))
}

/// Whether two subjects are equal, as far as neither has been shortened.
pub fn is_same_subject(first: &str, second: &str) -> bool {
    match (split_at_ellipsis(first), split_at_ellipsis(second)) {
        (None, None) => first == second,
        (Some((head, tail)), None) => second.starts_with(head) && second.ends_with(tail),
        (None, Some(_)) => is_same_subject(second, first),
        (Some((head, tail)), Some((other_head, other_tail))) => {
            (head.starts_with(other_head) || other_head.starts_with(head))
                && (tail.ends_with(other_tail) || other_tail.ends_with(tail))
        }
    }
}

/// `Startup finished in 2s (firmware) + 1.5s (kernel) + 1min 2.345s (userspace) = 1min 5.845s.`
#[derive(Clone, Copy, Debug, Default)]
pub struct StartupSummary {
    pub firmware_us: Option<u64>,
    pub loader_us: Option<u64>,
    /// Includes an initramfs that has no systemd.
    pub kernel_us: u64,
    pub initrd_us: u64,
    pub user_space_us: u64,
}

impl StartupSummary {
    /// Returns `None` also for the summary of a container or a soft reboot, which has no kernel.
    pub fn parse(message: &str) -> Option<Self> {
        let (terms, _total) = message.strip_prefix("Startup finished in ")?.split_once(" = ")?;
        let get_term = |label: &str| {
            terms.split(" + ").find_map(|term| parse_time_span(term.strip_suffix(label)?))
        };
        Some(Self {
            firmware_us: get_term(" (firmware)"),
            loader_us: get_term(" (loader)"),
            kernel_us: get_term(" (kernel)")?,
            initrd_us: get_term(" (initrd)").unwrap_or(0),
            user_space_us: get_term(" (userspace)")?,
        })
    }
}

/// Converts `1min 2.345s` to microseconds.
fn parse_time_span(text: &str) -> Option<u64> {
    const UNITS: [(&str, u64); 6] = [
        ("us", 1),
        ("ms", 1000),
        ("s", 1_000_000),
        ("min", 60_000_000),
        ("h", 3_600_000_000),
        ("", 0),
    ];
    text.split(' ').take(4).try_fold(0, |sum, term| {
        let number = term.trim_end_matches(char::is_alphabetic);
        let (_, unit_us) = UNITS.iter().find(|(name, _)| *name == &term[number.len()..])?;
        (number.len() <= 7).then_some(())?;
        let millionths = parse_fractional_seconds(number)
            .or_else(|| Some(parse_decimal(number)? * 1_000_000))?;
        Some(sum + (u128::from(millionths) * u128::from(*unit_us) / 1_000_000) as u64)
    })
}

/// Returns the name and duration of a step that Android's init waited for:
/// `Service 'x' (pid 9) exited with status 0 waiting took 0.082000 seconds`, or
/// `Command 'x' action=init (init.rc:79) took 553ms and succeeded`.
pub fn parse_android_step(text: &str) -> Option<(&str, u64)> {
    let message = text.strip_prefix("init: ")?;
    if let Some(rest) = message.strip_prefix("Service '") {
        let seconds = rest.split_once(" waiting took ")?.1.strip_suffix(" seconds")?;
        return Some((rest.split_once("' (pid")?.0, parse_fractional_seconds(seconds)?));
    }
    let (name, rest) = message.strip_prefix("Command '")?.split_once("' action=")?;
    let milliseconds = parse_decimal(rest.split_once(" took ")?.1.split_once("ms and ")?.0)?;
    (1..3_600_000).contains(&milliseconds).then(|| (name, milliseconds * 1000))
}

pub fn is_login_prompt(line: &Line) -> bool {
    let mut words = line.text.split(' ');
    let is_getty =
        words.next() != Some("Last") && words.next() == Some("login:") || line.text == "login:";
    line.source == Source::Console
        && (is_getty || line.text.starts_with("Please press Enter to activate"))
}
