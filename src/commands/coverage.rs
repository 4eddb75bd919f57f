//! The view of a report for `prepare --all`, which `enable` and `refresh` repeat.

use forelink_engine::{Report, Row, Skipped, State};
use forelink_model::EntryKind;
use serde::Serialize;

use crate::output;

const MAX_FAILURES_SHOWN: usize = 10;

#[derive(Serialize)]
pub struct CoverageView {
    cache: String,
    bytes: u64,
    limit: u64,
    /// Why the cache is not used.
    ignored: Option<String>,
    programs: Vec<ProgramView>,
    skipped: Vec<SkippedView>,
}

#[derive(Serialize)]
struct ProgramView {
    program: String,
    state: State,
    bytes: u64,
    reason: Option<String>,
    kind: Option<EntryKind>,
    declined: Option<String>,
}

#[derive(Serialize)]
struct SkippedView {
    path: String,
    reason: String,
}

impl CoverageView {
    /// `other_rows` are failures that concern no single program.
    pub fn new(report: &Report, other_rows: &[Row]) -> CoverageView {
        let coverage = report.coverage.iter();
        let rows = other_rows.iter().chain(coverage.clone().flat_map(|coverage| &coverage.rows));
        let programs = rows.map(|row| ProgramView {
            program: row.key.program.display().to_string(),
            state: row.state,
            bytes: row.own_bytes,
            reason: row.reason.clone().filter(|_| row.state != State::UpToDate),
            kind: row.kind,
            declined: row.declined.clone(),
        });
        let skipped =
            coverage.flat_map(|coverage| &coverage.skipped).map(|Skipped { path, reason }| {
                SkippedView { path: path.display().to_string(), reason: reason.clone() }
            });
        CoverageView {
            cache: report.cache.display().to_string(),
            bytes: report.used_bytes,
            limit: report.limit_bytes,
            ignored: report.ignored.clone(),
            programs: programs.collect(),
            skipped: skipped.collect(),
        }
    }

    fn count(&self, state: State) -> usize {
        self.programs.iter().filter(|program| program.state == state).count()
    }

    pub fn has_failures(&self) -> bool {
        self.count(State::Failed) != 0
    }

    pub fn render_text(&self) -> String {
        if let Some(cause) = &self.ignored {
            return format!("{cause}\n");
        }
        let failed = self.programs.iter().filter(|program| program.state == State::Failed);
        let render_failure = |it: &ProgramView| {
            format!("{}: not prepared: {}\n", it.program, it.reason.as_deref().unwrap_or_default())
        };
        let mut text: String = failed.take(MAX_FAILURES_SHOWN).map(render_failure).collect();
        let labels = [
            (State::Prepared, "prepared"),
            (State::UpToDate, "up to date"),
            (State::Declined, "left to the stock loader"),
            (State::OverLimit, "over the size limit"),
            (State::Removed, "removed meanwhile"),
            (State::Failed, "failed"),
        ];
        let counts =
            labels.iter().map(|&(state, label)| (self.count(state), label)).filter(|it| it.0 != 0);
        let counts: Vec<_> = counts.map(|(count, label)| format!("{count} {label}")).collect();
        text += &format!("{} programs: {}.\n", self.programs.len(), counts.join(", "));
        let fallback_count =
            self.programs.iter().filter(|it| it.kind.is_some() && it.declined.is_some()).count();
        if fallback_count != 0 {
            text += &format!(
                "{fallback_count} of them got bindings, and no snapshot; `forelink status` gives the reason.\n"
            );
        }
        if !self.skipped.is_empty() {
            let count = self.skipped.len();
            text += &format!(
                "{count} scripts, links and other files were skipped; `--json` lists them.\n"
            );
        }
        let (used, limit) = (output::size(self.bytes), output::size(self.limit));
        text += &format!("{} holds {used} of at most {limit}.\n", self.cache);
        if self.count(State::OverLimit) != 0 {
            text += "`--json` lists the programs over the limit. Name those that you need to `prepare`, or raise `prepare --limit`.\n";
        }
        text
    }
}
