//! The services' programs whose start a snapshot would shorten.
//!
//! A log does not show the loader's time, so this needs the programs themselves.

use std::collections::HashMap;
use std::path::Path;

use super::{Advice, UnitAdvisor, is_plain_word};
use crate::milliseconds;

/// Returns the microseconds that forelink would save one start of a program, if any.
pub type StartEstimator<'a> = &'a dyn Fn(&Path) -> Option<u64>;

/// From version 255 on, systemd starts each command through this program.
const EXECUTOR: &str = "/usr/lib/systemd/systemd-executor";
/// Where systemd looks for a command that has no directory.
const SEARCH_DIRECTORIES: [&str; 4] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
/// Each estimate starts the loader a few times.
const MAX_PROGRAM_COUNT: usize = 40;

pub(super) fn suggest_snapshots(
    advisor: &UnitAdvisor,
    estimator: StartEstimator,
) -> Option<Advice> {
    advisor.schedule.has_dependencies().then_some(())?;
    let mut savings_by_path = HashMap::new();
    let mut estimate = |path: &str| {
        if savings_by_path.len() < MAX_PROGRAM_COUNT && !savings_by_path.contains_key(path) {
            let saving_us = is_plain_word(path).then(|| estimator(Path::new(path))).flatten();
            savings_by_path.insert(path.to_owned(), saving_us.unwrap_or(0));
        }
        savings_by_path.get(path).copied().unwrap_or(0)
    };
    let user_space = &advisor.timeline.user_space;
    let executor_us = estimate(EXECUTOR);
    let (mut changes, mut evidence) = (Vec::new(), Vec::new());
    for &index in &advisor.candidates {
        let unit = &advisor.units[index];
        let Some(properties) = advisor.get_properties(unit) else { continue };
        let service = &properties.service;
        // systemd does not wait for the main program of these types to run.
        let awaits_main = !["simple", "exec", "idle"].contains(&service.start_type)
            || user_space.ends_in_goal && user_space.goal == Some(index);
        let mut reduction_us = if unit.name.ends_with(".mount") { executor_us } else { 0 };
        for command in service.commands.iter().filter(|it| awaits_main || it.setting != "ExecStart")
        {
            let path = resolve_path(command.path).filter(|_| !service.has_own_root);
            let saving_us = path.map_or(0, |path| estimate(&path));
            reduction_us += executor_us + saving_us;
            evidence.extend((saving_us > 0).then(|| (saving_us, command.quote())));
        }
        changes.extend((reduction_us > 0).then_some((index, reduction_us)));
    }
    let mut programs: Vec<_> = savings_by_path.into_iter().filter(|(_, time)| *time > 0).collect();
    programs.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    evidence.sort_by_key(|(saving_us, _)| std::cmp::Reverse(*saving_us));
    let (slowest_path, slowest_us) = programs.first()?;
    let indices: Vec<_> = changes.iter().map(|(index, _)| *index).collect();
    let prepare_commands = programs.iter().map(|(path, _)| format!("forelink prepare {path}"));
    Some(Advice {
        title: format!("Start {} programs of the boot from snapshots", programs.len()),
        reason: format!(
            "a warm start gains up to {}, in {slowest_path}",
            milliseconds(*slowest_us)
        ),
        evidence: evidence.into_iter().map(|(_, quote)| quote).collect(),
        commands: ["forelink enable".to_owned()].into_iter().chain(prepare_commands).collect(),
        gives_up: "disk space for the cache".into(),
        ..advisor.create_advice("program-start", &indices, advisor.predict_less_cpu_time(&changes))
    })
}

fn resolve_path(path: &str) -> Option<String> {
    if path.starts_with('/') {
        return Some(path.to_owned());
    }
    let mut paths = SEARCH_DIRECTORIES.iter().map(|directory| format!("{directory}/{path}"));
    paths.find(|path| Path::new(path).is_file())
}
