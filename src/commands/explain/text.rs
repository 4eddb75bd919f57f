//! The text of `explain`'s report.

use std::path::Path;

use forelink_profile::{
    ActivationMode, Cost, Explanation, JobReport, ObjectTime, PagePlan, ProgramReport, StartStatus,
};

use crate::commands::common::describe_entry;
use crate::commands::loads::render_calls;
use crate::output::{self, format_count};

const MAX_OBJECTS_SHOWN: usize = 8;
const MAX_PROGRAMS_SHOWN: usize = 20;
/// The report has details for this many programs, and this many rows of each kind.
const MAX_DETAILED_PROGRAMS: usize = 3;
const MAX_DETAIL_ROWS: usize = 5;
/// A shorter time of one start is not worth a row.
const MIN_DETAIL_MS: f64 = 0.2;

pub fn render_explanation(explanation: &Explanation) -> String {
    match &explanation.job {
        Some(job) => render_job(job, explanation),
        None => render_program(explanation),
    }
}

fn describe_status(status: &StartStatus) -> String {
    let cache = status.cache.as_ref().map(|path| format!(" in {path}")).unwrap_or_default();
    match status.kind {
        Some(kind) => {
            format!("hit{cache}, from {}", describe_entry(kind, status.declined.as_deref()))
        }
        None => format!("miss{cache}: {}", status.reason.as_deref().unwrap_or_default()),
    }
}

fn render_plan(plan: &PagePlan) -> String {
    format!(
        "A cold start reads ahead {}: an estimated {:.0} ms from eMMC, {:.0} ms from a network disk.\n\
         `forelink bench --cold` measures it here.\n",
        output::plan_size(plan.size),
        plan.emmc_ms,
        plan.network_disk_ms
    )
}

fn render_program(explanation: &Explanation) -> String {
    let Explanation { program, status, plain_start, .. } = explanation;
    let layout = if explanation.fixed { " with a fixed layout" } else { "" };
    let own_status = describe_status(status) + layout;
    let mut text = match plain_start {
        None => format!("{program}: {own_status}\n"),
        Some(plain) if status.is_in_system_cache() => {
            format!("{program} (system cache): {}{layout}\n", describe_status(plain))
        }
        Some(plain) => format!(
            "{program}, started directly (system cache): {}\n\
             {program}, through `forelink run` (your cache): {own_status}\n",
            describe_status(plain)
        ),
    };
    if explanation.script {
        text += "That is only the script's interpreter. For the programs that it starts: \
                 forelink explain -- SCRIPT\n";
    }
    match (&explanation.plan, &explanation.plan_error) {
        (Some(plan), _) => text += &render_plan(plan),
        (None, Some(error)) => text += &format!("{program}: {error}\n"),
        (None, None) if status.hit => {
            text += "It has no page plan for cold starts; `forelink learn -- CMD` records one.\n"
        }
        (None, None) => {}
    }
    text + &render_calls(&explanation.loads)
        + &explanation.cost.as_ref().map(render_cost).unwrap_or_default()
}

fn render_cost(cost: &Cost) -> String {
    let render_row = |object: &ObjectTime| {
        let share = 100.0 * object.ms / cost.loader_ms;
        vec![format!("{:.2}", object.ms), format!("{share:.0}%"), object.path.clone()]
    };
    format!(
        "\nThe stock loader takes {:.2} ms for {}: {:.0}% of the {:.2} ms before \
         the program's code starts.\nFor its share of a whole job: forelink explain -- PROG ARGS...\n\n{}",
        cost.loader_ms,
        format_count(cost.objects.len() - 1, "library", "libraries"),
        100.0 * cost.loader_share,
        cost.total_ms,
        output::table(
            &["ms", "share", "loading and relocating"],
            cost.objects.iter().take(MAX_OBJECTS_SHOWN).map(render_row)
        )
    )
}

fn render_program_row(program: &ProgramReport) -> Vec<String> {
    let mut status = describe_status(&program.status);
    if let Some(plain) = &program.plain_start {
        let own_status =
            (!program.status.is_in_system_cache()).then(|| format!("; your cache: {status}"));
        status =
            format!("system cache: {}{}", describe_status(plain), own_status.unwrap_or_default());
    }
    let times = [program.loader_ms, program.dlopen_ms, program.constructors_ms].map(|ms| {
        let is_missing = program.unmeasured.is_some() && program.loader_ms == 0.0;
        if is_missing { "-".into() } else { format!("{ms:.1}") }
    });
    if !program.variables.is_empty() {
        status += &format!(" [{}]", program.variables.join(" "));
    }
    let [loader, dlopen, constructors] = times;
    vec![
        program.start_count.to_string(),
        loader,
        dlopen,
        constructors,
        program.program.clone(),
        status,
    ]
}

fn render_program_table(programs: &[ProgramReport]) -> String {
    let header = ["starts", "loader ms", "dlopen ms", "constructors ms", "program", "cache"];
    let shown = &programs[..programs.len().min(MAX_PROGRAMS_SHOWN)];
    let mut text = output::table(&header, shown.iter().map(render_program_row));
    if programs.len() > shown.len() {
        text += &format!("`--json` lists {} more.\n", programs.len() - shown.len());
    }
    // A program that is not eligible has its reason in the table.
    for program in shown.iter().filter(|it| it.status.hit || it.status.can_be_prepared()) {
        if let Some(reason) = &program.unmeasured {
            text += &format!("{}: the loader is not measured: {reason}.\n", program.program);
        }
    }
    text
}

/// Empty if there is nothing worth a row.
fn render_program_details(program: &ProgramReport) -> String {
    let list_rows = |phase: &str, times: &[ObjectTime], start_count: u64| {
        let times = times.iter().map(|it| (it.ms / start_count as f64, it.path.clone()));
        let times = times.filter(|&(ms, _)| ms >= MIN_DETAIL_MS).take(MAX_DETAIL_ROWS);
        Vec::from_iter(times.map(|(ms, path)| vec![format!("{ms:.2}"), phase.into(), path]))
    };
    let rows = [
        list_rows("loader", &program.objects, 1),
        list_rows("constructors", &program.constructors, program.start_count),
    ]
    .concat();
    let mut text = match rows.is_empty() {
        true => String::new(),
        false => output::table(&["ms per start", "phase", "library"], rows),
    };
    let unused = &program.unused_libraries;
    if !unused.is_empty() {
        let get_name = |path| Path::new(path).file_name().unwrap_or_default().to_string_lossy();
        let names: Vec<_> = unused.iter().take(MAX_OBJECTS_SHOWN).map(get_name).collect();
        text += &format!(
            "Libraries that ran no code after their constructors ({}): {}{}\n",
            unused.len(),
            names.join(", "),
            if unused.len() > names.len() { " and more, which `--json` lists" } else { "" }
        );
    }
    if text.is_empty() {
        return text;
    }
    let libraries = format_count(program.library_count, "library", "libraries");
    format!("\n{} loads {libraries}.\n{text}", program.program)
}

fn render_summary(job: &JobReport) -> String {
    let get_percent = |ms: f64| 100.0 * ms / job.stock_ms;
    let mut text = format!(
        "\nUntraced, the job {} about {:.1} ms, with {} of {}.\n\
         The stock loader takes {:.1} ms ({:.0}%) at start-up and {:.1} ms ({:.0}%) in dlopen. \
         Constructors take {:.1} ms ({:.0}%).\n",
        if job.timed_out { "runs, until the timeout and without its waits, for" } else { "takes" },
        job.stock_ms,
        format_count(job.start_count, "start", "starts"),
        format_count(job.programs.len(), "program", "programs"),
        job.loader_ms,
        get_percent(job.loader_ms),
        job.dlopen_ms,
        get_percent(job.dlopen_ms),
        job.constructors_ms,
        get_percent(job.constructors_ms),
    );
    if !job.timed_out && get_percent(job.waiting_ms) >= 5.0 {
        text += &format!("It is blocked for {:.1} ms.\n", job.waiting_ms);
    }
    if get_percent(job.storage_ms) >= 5.0 {
        text += &format!(
            "This run also waited {:.1} ms for storage; see `forelink bench --cold`.\n",
            job.storage_ms
        );
    }
    match (job.exit_code, job.signal) {
        (Some(0), _) => text,
        _ if job.timed_out => text,
        (Some(code), _) => text + &format!("The command exited with status {code}.\n"),
        (_, Some(signal)) => text + &format!("The command was ended by signal {signal}.\n"),
        (None, None) => {
            text + "The command was detached, so this covers only the time until then.\n"
        }
    }
}

fn render_gain(job: &JobReport) -> String {
    let gain = &job.gain;
    if gain.worthwhile {
        let condition = match gain.mode {
            ActivationMode::Enable => "over stock in direct starts, after",
            _ => "once it is prepared, with",
        };
        let (speedup, saved_ms, command) = (gain.speedup, gain.saved_ms, &gain.command);
        return format!(
            "\nExpect {speedup:.2}x, {saved_ms:.1} ms less, {condition}:\n  {command}\n"
        );
    }
    if job.programs.iter().any(|it| it.unmeasured.is_some() && it.status.hit) {
        return "\nThere is no estimate of the gain, since a start that hits was not measured.\n"
            .into();
    }
    match job.gains.iter().find(|gain| gain.mode == ActivationMode::Enable && gain.worthwhile) {
        Some(enabled) => format!(
            "\nExpect {:.2}x with `forelink run`, which adds an execve to each start, and {:.2}x as root after:\n  \
             forelink enable && {}\n",
            gain.speedup, enabled.speedup, enabled.command
        ),
        None => format!(
            "\nExpect no gain ({:.2}x): the loader has too small a share of this job.\n",
            gain.speedup
        ),
    }
}

fn render_job(job: &JobReport, explanation: &Explanation) -> String {
    let details = job.programs.iter().map(render_program_details).filter(|it| !it.is_empty());
    render_program_table(&job.programs)
        + &details.take(MAX_DETAILED_PROGRAMS).collect::<String>()
        + &render_calls(&explanation.loads)
        + &explanation.plan.as_ref().map_or(String::new(), |it| format!("\n{}", render_plan(it)))
        + &render_summary(job)
        + &render_gain(job)
}
