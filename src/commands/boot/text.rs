//! Boot reports and their differences, as text.

use forelink_boot::advice::Advice;
use forelink_boot::diff::{Change, Diff};
use forelink_boot::report::Report;
use forelink_boot::timeline::Timeline;
use forelink_boot::trace::{CallTree, Trace};
use forelink_boot::user_space::{Unit, UnitResult, UserSpace};
use forelink_boot::{milliseconds, select_largest, shorten};

use crate::output::table;

/// How much of a log line is quoted, so that a row fits 100 columns.
const QUOTE_WIDTH: usize = 84;
/// Only a list of programs has more commands, and the rest of it can be left out.
const MIN_COMMAND_COUNT: usize = 5;

pub fn report_text(report: &Report, top: usize) -> String {
    let mut sections = timeline_sections(&report.timeline, top);
    sections.extend(render_user_space(&report.timeline.user_space, top));
    if let Some(trace) = &report.trace {
        sections.extend(trace_sections(trace, top));
    }
    let advice = report.advice.iter().map(|advice| advice_text(advice, top)).collect();
    sections.push(section("Advice, by predicted saving", advice));
    sections.push(lines(&report.notes));
    sections.concat()
}

fn timeline_sections(timeline: &Timeline, top: usize) -> Vec<String> {
    let kernel = timeline.kernel.iter().map(|version| format!("Linux {version}"));
    let count = timeline.initcalls.len();
    let initcalls = (count > 0).then(|| format!("{count} initcalls"));
    let heading =
        kernel.chain(timeline.describe_times()).chain(initcalls).collect::<Vec<_>>().join(", ");

    let loader = timeline.get_loader_phases().into_iter().map(|(name, time)| (time, name));
    let phases = timeline.phases.iter().map(|phase| (phase.duration_us, phase.name.as_str()));
    let phases: Vec<_> = loader.chain(phases).collect();
    let total = timeline.total_us.unwrap_or(0).max(1);
    let phases = phases.iter().map(|&(time, name)| {
        row(time, &format!("{:3.0}%  {name}", time as f64 * 100.0 / total as f64))
    });
    let failure =
        |result| if result == 0 { String::new() } else { format!(" (returned {result})") };
    vec![
        lines(Some(&heading).filter(|heading| !heading.is_empty())),
        section("Phases", phases.collect()),
        section(
            "Slowest initcalls",
            slowest(
                timeline.built_in(),
                top,
                |call| call.duration_us,
                |call| call.label() + &failure(call.result),
            ),
        ),
        section(
            "Slowest probes",
            slowest(
                &timeline.probes,
                top,
                |probe| probe.duration_us,
                |probe| probe.label() + &failure(probe.result),
            ),
        ),
        section(
            "Slowest module loads",
            slowest(
                &timeline.modules,
                top,
                |load| load.duration_us(),
                |load| {
                    if load.before_us == 0 {
                        return load.name.to_owned();
                    }
                    let (before, init) = (milliseconds(load.before_us), milliseconds(load.init_us));
                    format!("{} ({before} of silence, then {init} of init)", load.name)
                },
            ),
        ),
        section(
            "Longest silent gaps",
            slowest(
                &timeline.gaps,
                top,
                |gap| gap.duration_us,
                |gap| format!("until line {}: {}", gap.until.line, gap.until.text),
            ),
        ),
    ]
}

fn render_user_space(user_space: &UserSpace, top: usize) -> [String; 3] {
    let describe_unit = |unit: &Unit| {
        unit.label() + if unit.result == UnitResult::Failed { " (failed)" } else { "" }
    };
    let slowest_units =
        slowest(&user_space.units, top, |unit| unit.duration_us.unwrap_or(0), describe_unit);
    let chain = user_space.critical_chain.iter().flat_map(|unit| {
        let start = unit.start_us.map_or("-".to_owned(), milliseconds);
        let mark = if unit.is_certain == Some(false) { '?' } else { ' ' };
        let label = format!("from {start:>11} {mark}{}", describe_unit(unit));
        let alternatives = unit.alternatives.iter().take(top).map(|name| shorten(name, 64));
        let omitted_count = unit.alternatives.len().saturating_sub(top);
        let omitted = (omitted_count > 0).then(|| format!("{omitted_count} more"));
        let alternatives = alternatives.chain(omitted).map(|name| format!("{:33}or {name}", ""));
        [row(unit.duration_us.unwrap_or(0), &label)].into_iter().chain(alternatives)
    });
    let chain_title = match user_space.critical_chain_is_inferred {
        true if user_space.critical_chain.iter().any(|unit| unit.is_certain == Some(false)) => {
            "Critical chain, inferred; the log does not prove that a unit marked ? is on it"
        }
        true => "Critical chain, inferred",
        false => "Critical chain",
    };
    let unfinished = user_space.units.iter().filter(|unit| unit.result == UnitResult::Unfinished);
    let unfinished = unfinished.filter_map(|unit| Some(row(unit.start_us?, &unit.label())));
    [
        section("Slowest units", slowest_units),
        section(chain_title, chain.collect()),
        section(
            "Units still starting when the log ends, by their start",
            unfinished.take(top).collect(),
        ),
    ]
}

fn trace_sections(trace: &Trace, top: usize) -> [String; 2] {
    let mut trees = Vec::new();
    for tree in trace.initcalls.iter().take(top) {
        tree_rows(tree, 0, tree.duration_us / 10, &mut trees);
    }
    let delays = slowest(
        &trace.delays,
        top,
        |delay| delay.duration_us,
        |delay| {
            let verb = if delay.spins { "spins" } else { "sleeps" };
            let initcall = delay.initcall.as_ref().map(|name| format!(", under {name}"));
            format!(
                "{} {verb} in {} ×{}{}",
                delay.caller,
                delay.function,
                delay.calls,
                initcall.unwrap_or_default()
            )
        },
    );
    [section("Call trees of the slowest initcalls", trees), section("Delays", delays)]
}

/// Folds a chain of calls that each pass nearly all their time on into its two ends.
fn tree_rows(tree: &CallTree, depth: usize, shortest: u64, rows: &mut Vec<String>) {
    let mut inner = tree;
    let mut folded = 0;
    while let Some(next) = inner.callees.first().filter(|next| {
        next.duration_us * 20 >= tree.duration_us * 19 && depth > 0 && !next.callees.is_empty()
    }) {
        (inner, folded) = (next, folded + 1);
    }
    let calls = if tree.calls > 1 { format!(" ×{}", tree.calls) } else { String::new() };
    let chain = match folded {
        0 => String::new(),
        1 => format!(" > {}", inner.function),
        _ => format!(" > … > {}", inner.function),
    };
    rows.push(row(
        tree.duration_us,
        &format!("{}{}{calls}{chain}", "  ".repeat(depth), tree.function),
    ));
    for callee in inner.callees.iter().filter(|callee| callee.duration_us >= shortest) {
        tree_rows(callee, depth + 1, shortest, rows);
    }
}

fn advice_text(advice: &Advice, top: usize) -> String {
    let words =
        |verb, words: &[String]| (!words.is_empty()).then(|| format!("{verb} {}", words.join(" ")));
    let parameters: Vec<_> =
        words("add", &advice.add).into_iter().chain(words("remove", &advice.remove)).collect();
    let parameters = (!parameters.is_empty()).then(|| parameters.join(", "));
    let either = if parameters.is_some() { "or " } else { "" };
    let build = advice.build.as_ref().map(|build| format!("{either}in the build: {build}"));
    let evidence =
        advice.evidence.iter().take(2).map(|quote| format!("line {}: {}", quote.line, quote.text));
    let mut details = parameters.into_iter().chain(build).collect::<Vec<_>>();
    let shown_count = top.max(MIN_COMMAND_COUNT);
    details.extend(advice.commands.iter().take(shown_count).map(|it| format!("{either}run: {it}")));
    if advice.commands.len() > shown_count {
        details.push(format!("and {} more commands", advice.commands.len() - shown_count));
    }
    if !advice.drop_in.is_empty() {
        details.push(format!("with `systemctl edit {}`, add:", advice.units.join(" ")));
        details.extend(advice.drop_in.iter().map(|line| format!("  {line}")));
    }
    details.extend(advice.edit.clone());
    details.push(format!("why: {}", advice.reason));
    details.extend(evidence.map(|quote| shorten(&quote, QUOTE_WIDTH)));
    details.push(format!("gives up {}", advice.gives_up));
    let saving = advice.saving_us.map_or("not timed".to_owned(), milliseconds);
    format!("{saving:>11}  {}\n{:15}{}", advice.title, "", details.join(&format!("\n{:15}", "")))
}

pub fn diff_text(diff: &Diff, top: usize) -> String {
    let mut heading: Vec<_> = ["A", "B"]
        .iter()
        .zip(diff.sources.iter().zip(&diff.kernels))
        .map(|(side, (source, kernel))| {
            format!("{side}: {source}, Linux {}", kernel.as_deref().unwrap_or("of unknown version"))
        })
        .collect();
    for (side, words) in [("A", &diff.parameters_removed), ("B", &diff.parameters_added)] {
        if !words.is_empty() {
            heading.push(format!("Only on {side}'s command line: {}", words.join(" ")));
        }
    }
    let mut rows: Vec<_> =
        diff.init.iter().chain(&diff.total).map(|change| change_row("total", change)).collect();
    rows.extend(diff.phases.iter().map(|change| change_row("phase", change)));
    let chain =
        diff.critical_chain.iter().filter(|change| change.before_us.max(change.after_us) > Some(0));
    rows.extend(chain.map(|change| change_row("chain", change)));
    let lists = [
        ("unit", &diff.units),
        ("initcall", &diff.initcalls),
        ("probe", &diff.probes),
        ("module", &diff.modules),
        ("gap until", &diff.gaps),
    ];
    for (kind, changes) in lists {
        let visible = changes.iter().filter(|change| change.change_us.abs() >= 1000);
        rows.extend(visible.take(top).map(|change| change_row(kind, change)));
    }
    lines(&heading)
        + &table(&["", "", "         A", "         B", "     change"], rows)
        + &lines(&diff.notes)
}

fn change_row(kind: &str, change: &Change) -> Vec<String> {
    let time = |time: Option<u64>| format!("{:>10}", time.map_or("-".to_owned(), milliseconds));
    vec![
        kind.to_owned(),
        shorten(&change.name, 46),
        time(change.before_us),
        time(change.after_us),
        format!("{:+8.1} ms", change.change_us as f64 / 1000.0),
    ]
}

/// Rows for the `top` longest items; what rounds to nothing is left out.
fn slowest<'a, T: 'a>(
    items: impl IntoIterator<Item = &'a T>,
    top: usize,
    time: impl Fn(&T) -> u64,
    label: impl Fn(&T) -> String,
) -> Vec<String> {
    let items =
        select_largest(items.into_iter().filter(|item| time(item) >= 50), top, |item| time(item));
    items.into_iter().map(|item| row(time(item), &label(item))).collect()
}

fn row(time: u64, label: &str) -> String {
    format!("{:>11}  {}", milliseconds(time), shorten(label, QUOTE_WIDTH))
}

fn section(title: &str, rows: Vec<String>) -> String {
    if rows.is_empty() { String::new() } else { format!("{title}\n{}", lines(&rows)) }
}

fn lines<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}
