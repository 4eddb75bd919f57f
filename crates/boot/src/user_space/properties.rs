//! Parses the output of `systemctl show`.
//!
//! It prints one paragraph for each unit: the properties of the unit's type, then `Id=`, then the
//! generic properties. So a type's properties are accepted only from a paragraph with one `Id=`.

use crate::line::{Line, Quote, parse_decimal, parse_fractional_seconds};

use super::units::MAX_UNIT_COUNT;

const MAX_COMMAND_COUNT: usize = 8;

/// An `ExecStartPre=`, `ExecStart=` or `ExecStartPost=` of a service.
#[derive(Clone, Debug)]
pub struct Command<'a> {
    pub line_number: u32,
    pub setting: &'a str,
    pub path: &'a str,
    /// Includes `argv[0]`.
    pub arguments: &'a str,
}

/// The properties that precede `Id=`.
#[derive(Clone, Debug, Default)]
pub struct ServiceProperties<'a> {
    /// The value of `Type=`.
    pub start_type: &'a str,
    /// For a service that is still running, this includes the time after the boot.
    pub cpu_us: Option<u64>,
    /// Whether `RootDirectory=` or `RootImage=` is set, so that the paths are not the host's.
    pub has_own_root: bool,
    pub commands: Vec<Command<'a>>,
}

/// One unit, with times on `CLOCK_MONOTONIC`; 0 means never.
#[derive(Clone, Debug, Default)]
pub struct Properties<'a> {
    pub id: &'a str,
    pub id_line_number: u32,
    pub description: &'a str,
    pub after: &'a str,
    /// Whether another unit fails or stops without this one; `None` without `RequiredBy=`.
    pub is_required: Option<bool>,
    pub wanted_by: &'a str,
    pub has_default_dependencies: bool,
    pub activating_us: u64,
    pub activated_us: u64,
    pub deactivated_us: u64,
    pub condition_us: u64,
    pub has_unmet_condition: bool,
    pub service: ServiceProperties<'a>,
}

impl Properties<'_> {
    /// Like systemd-analyze, ends a unit that never became active where it became inactive again.
    pub fn get_end_time(&self) -> Option<u64> {
        [self.activated_us, self.deactivated_us].into_iter().find(|end| *end >= self.activating_us)
    }

    pub fn is_ordered_after(&self, id: &str) -> bool {
        self.after.split(' ').any(|name| name == id)
    }
}

impl<'a> Command<'a> {
    /// Parses `{ path=/bin/sleep ; argv[]=/bin/sleep 5 ; ignore_errors=no ; ... }`.
    fn parse(line_number: u32, setting: &'a str, value: &'a str) -> Option<Self> {
        let (path, rest) = value.strip_prefix("{ path=")?.split_once(" ; argv[]=")?;
        let arguments = rest.split_once(" ; ignore_errors=")?.0;
        Some(Self { line_number, setting, path, arguments })
    }

    /// Returns the duration if the command is `sleep SECONDS`.
    pub fn get_sleep_time(&self) -> Option<u64> {
        (self.path.rsplit('/').next() == Some("sleep")).then_some(())?;
        let argument = self.arguments.split_once(' ')?.1;
        let seconds = argument.strip_suffix('s').unwrap_or(argument);
        parse_fractional_seconds(seconds).or_else(|| parse_decimal(seconds)?.checked_mul(1_000_000))
    }

    pub fn quote(&self) -> Quote {
        Line::new(self.line_number, &format!("{}={}", self.setting, self.arguments)).quote()
    }
}

impl<'a> ServiceProperties<'a> {
    fn set_property(&mut self, line_number: u32, name: &'a str, value: &'a str) {
        match name {
            "Type" => self.start_type = value,
            "CPUUsageNSec" => self.cpu_us = parse_decimal(value).map(|time_ns| time_ns / 1000),
            "RootDirectory" | "RootImage" => self.has_own_root |= !value.is_empty(),
            "ExecStartPre" | "ExecStart" | "ExecStartPost"
                if self.commands.len() < MAX_COMMAND_COUNT =>
            {
                self.commands.extend(Command::parse(line_number, name, value));
            }
            _ => {}
        }
    }
}

impl<'a> Properties<'a> {
    fn set_property(&mut self, name: &str, value: &'a str) {
        let get_time = || parse_decimal(value).unwrap_or(0);
        match name {
            "Description" => self.description = value,
            "After" => self.after = value,
            "RequiredBy" => {
                self.is_required = Some(self.is_required == Some(true) || !value.is_empty());
            }
            "RequisiteOf" | "BoundBy" | "UpheldBy" if !value.is_empty() => {
                self.is_required = Some(true);
            }
            "WantedBy" => self.wanted_by = value,
            "DefaultDependencies" => self.has_default_dependencies = value == "yes",
            "InactiveExitTimestampMonotonic" => self.activating_us = get_time(),
            "ActiveEnterTimestampMonotonic" => self.activated_us = get_time(),
            "InactiveEnterTimestampMonotonic" => self.deactivated_us = get_time(),
            "ConditionTimestampMonotonic" => self.condition_us = get_time(),
            "ConditionResult" => self.has_unmet_condition = value == "no",
            _ => {}
        }
    }
}

/// Returns the units that `text` has properties for, including those that never started.
pub fn parse_properties(text: &str) -> Vec<Properties<'_>> {
    let mut list: Vec<Properties> = Vec::new();
    if !text.contains("InactiveExitTimestampMonotonic=") {
        return list;
    }
    let separator = if text.trim_end().contains('\n') { '\n' } else { '\r' };
    let (mut service, mut paragraph_start) = (ServiceProperties::default(), 0);
    for (line, line_number) in text.split(separator).chain([""]).map(str::trim).zip(1..) {
        if line.is_empty() {
            let service = std::mem::take(&mut service);
            if let [properties] = &mut list[paragraph_start..] {
                properties.service = service;
            }
            paragraph_start = list.len();
        }
        let Some((name, value)) = line.split_once('=') else { continue };
        if name == "Id" {
            if list.len() == MAX_UNIT_COUNT {
                break;
            }
            list.push(Properties { id: value, id_line_number: line_number, ..Default::default() });
        }
        service.set_property(line_number, name, value);
        if let Some(properties) = list.last_mut() {
            properties.set_property(name, value);
        }
    }
    list
}
