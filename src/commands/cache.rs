//! The commands that maintain the cache: `status`, `verify`, `refresh` and `clean`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_engine::{
    Circumstances, CleanScope, Context, Goal, Report, Row, State, Worker, clean_cache,
};
use forelink_format::name::SYSTEM_CACHE;
use forelink_install::State as LoaderState;
use forelink_model::{EntryKind, PrepareMode};
use forelink_store::Store;
use serde::Serialize;

use super::common::{
    create_context, execute_in_root, install_loader_copy, list_variables, print_warnings,
};
use super::coverage::CoverageView;
use crate::launcher::isolate;
use crate::output::{self, Format};
use crate::root::Root;

/// Show what is cached, and whether each entry would hit now
#[derive(Args)]
#[command(after_help = "Example:\n  forelink status --json")]
pub struct Status {
    /// List all entries on a terminal too, however many there are
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    options: Options,
}

/// Compare each cache entry, byte for byte, with what the real loader produces now
///
/// It exits 1 if an entry that would be used differs, or if one is damaged.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink verify")]
pub struct Verify {
    #[command(flatten)]
    options: Options,
}

/// Rebuild stale entries, and remove the entries of deleted programs
///
/// It first does the work that `run` has queued for the background worker. After `prepare --all` it also prepares the programs that have been installed since.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink refresh")]
pub struct Refresh {
    /// List only what failed
    #[arg(long)]
    quiet: bool,
    /// Keep the library addresses of each valid --fixed snapshot
    #[arg(long)]
    keep_layouts: bool,
    #[command(flatten)]
    options: Options,
}

/// Remove cache entries, with their recipes and what `learn` recorded
#[derive(Args)]
#[command(after_help = "Examples:\n  forelink clean ffmpeg\n  forelink clean --derived")]
pub struct Clean {
    /// Keep the recipes, the policy and what `learn` recorded, so that `refresh` rebuilds the rest
    #[arg(long)]
    derived: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    format: Format,
    /// Only these programs, or those in these directories
    #[arg(value_name = "PROG")]
    programs: Vec<OsString>,
}

#[derive(Serialize)]
struct CacheView {
    cache: String,
    /// Why the cache is not used.
    ignored: Option<String>,
    loader: LoaderState,
    /// Shared files count once.
    bytes: u64,
    /// Whether `bytes` is for the whole cache, although `entries` is for the named programs.
    #[serde(skip)]
    counts_other_entries: bool,
    entries: Vec<EntryView>,
    /// What `refresh` did for the `--all` policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    prepared: Option<CoverageView>,
}

#[derive(Serialize)]
struct EntryView {
    program: String,
    variables: Vec<String>,
    fixed: bool,
    portable: bool,
    bytes: u64,
    state: State,
    reason: Option<String>,
    kind: Option<EntryKind>,
    declined: Option<String>,
}

/// With the lines above them, this many entries fit a terminal of 24 lines.
const MAX_SUMMARY_ROWS: usize = 16;

/// Which entries the text lists.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    All,
    /// All entries if they fit a screen, and otherwise the first ones that do not hit.
    Summary,
    Changes,
    Failures,
}

impl EntryView {
    fn new(row: &Row) -> EntryView {
        EntryView {
            program: row.key.program.display().to_string(),
            variables: list_variables(row),
            fixed: row.mode == PrepareMode::Fixed,
            portable: row.mode == PrepareMode::Portable,
            bytes: row.bytes,
            state: row.state,
            reason: row.reason.clone(),
            kind: row.kind,
            declined: row.declined.clone(),
        }
    }

    fn is_fallback(&self) -> bool {
        self.kind.is_some() && self.declined.is_some()
    }

    fn render_cells(&self) -> Vec<String> {
        let mode = match (self.fixed, self.portable) {
            (true, _) => Some("fixed layout, no per-start ASLR for libraries".to_owned()),
            (_, is_portable) => is_portable.then(|| "portable".to_owned()),
        };
        let declined = self
            .declined
            .as_ref()
            .filter(|_| self.is_fallback())
            .map(|it| format!("no snapshot: {it}"));
        let notes: Vec<_> = mode
            .into_iter()
            .chain(self.variables.clone())
            .chain(self.reason.clone())
            .chain(declined)
            .collect();
        let [state, kind] = [output::get_json_name(self.state), output::get_json_name(self.kind)];
        vec![self.program.clone(), state, kind, output::size(self.bytes), notes.join("; ")]
    }
}

impl CacheView {
    fn new(report: &Report, goal: Goal) -> CacheView {
        // A new program that failed has no recipe, and so no row of its own.
        let policy_rows = report.coverage.iter().flat_map(|coverage| &coverage.rows);
        let new_failures = policy_rows.filter(|row| row.has_failed() && row.id.is_none());
        CacheView {
            cache: report.cache.display().to_string(),
            ignored: report.ignored.clone(),
            loader: forelink_install::state(),
            bytes: report.used_bytes,
            counts_other_entries: matches!(goal, Goal::Refresh([_, ..])),
            entries: report.rows.iter().chain(new_failures).map(EntryView::new).collect(),
            prepared: report.coverage.as_ref().map(|_| CoverageView::new(report, &[])),
        }
    }

    fn render_text(&self, listing: Listing) -> String {
        if let Some(cause) = &self.ignored {
            return cause.clone();
        }
        let lists_all = listing == Listing::All
            || (listing == Listing::Summary && self.entries.len() <= MAX_SUMMARY_ROWS);
        let is_listed = |entry: &&EntryView| match entry.state {
            State::Failed => true,
            State::Stale | State::Refreshed => listing != Listing::Failures,
            _ if entry.is_fallback() => listing != Listing::Failures,
            _ => lists_all,
        };
        let mut listed: Vec<_> = self.entries.iter().filter(is_listed).collect();
        if listing == Listing::Summary && !lists_all {
            listed.sort_by_key(|entry| (entry.state != State::Failed, entry.state != State::Stale));
            listed.truncate(MAX_SUMMARY_ROWS);
        }
        let header = ["program", "state", "entry", "size", "notes"];
        let table = match listed.is_empty() {
            true => String::new(),
            false => output::table(&header, listed.iter().map(|entry| entry.render_cells())),
        };
        let unlisted = match self.entries.len() - listed.len() {
            0 => String::new(),
            count => {
                format!("`forelink status --all` lists the {count} entries that are not shown.\n")
            }
        };
        match listing {
            Listing::All | Listing::Summary => {
                format!("{}{}\n\n{table}{unlisted}", self.render_counts(), self.render_advice())
            }
            Listing::Changes | Listing::Failures => table + &self.render_counts(),
        }
    }

    fn render_counts(&self) -> String {
        let mut states: Vec<_> =
            self.entries.iter().map(|it| output::get_json_name(it.state)).collect();
        states.sort();
        let counts: Vec<_> = states
            .chunk_by(|a, b| a == b)
            .map(|same| format!("{} {}", same.len(), same[0]))
            .collect();
        match counts.is_empty() {
            true => format!("{}: empty; `forelink prepare PROG` fills it\n", self.cache),
            false => {
                let (counts, size) = (counts.join(", "), output::size(self.bytes));
                let scope = if self.counts_other_entries { " in the whole cache" } else { "" };
                format!("{}: {counts}; {size}{scope}\n", self.cache)
            }
        }
    }

    fn render_advice(&self) -> String {
        let advice = [
            (State::Stale, "`forelink refresh` rebuilds the stale entries.\n"),
            (State::Removed, "`forelink clean PROG` removes the recipe of a deleted program.\n"),
        ];
        let applicable =
            advice.iter().filter(|(state, _)| self.entries.iter().any(|it| it.state == *state));
        applicable.map(|it| it.1).collect::<String>()
            + match self.loader {
                LoaderState::Disabled => {
                    "The system is not enabled: only `forelink run` uses the cache."
                }
                LoaderState::Enabled if self.cache == SYSTEM_CACHE => "The system is enabled.",
                LoaderState::Enabled => {
                    "Only `forelink run` uses this cache. The system is enabled, and `sudo forelink status` shows its cache."
                }
                LoaderState::Stale => {
                    "The system is enabled, but glibc, forelink or AppArmor has changed since; run `forelink refresh` as root."
                }
            }
    }
}

impl Options {
    fn execute_goal(&self, goal: Goal, listing: Listing, keeps_layouts: bool) -> Result<ExitCode> {
        self.format.report_errors(|| {
            let _root = self.root.enter()?;
            crate::limits::raise_open_files();
            if matches!(goal, Goal::Refresh(_))
                && forelink_install::state() != LoaderState::Disabled
                && nix::unistd::geteuid().is_root()
            {
                install_loader_copy()?;
                // An upgrade can bring a loader that forelink declines.
                create_context()?.loaders.get_system_loader()?;
            }
            let mut context = Context { keeps_layouts, ..create_context()? };
            if matches!(goal, Goal::Refresh([])) {
                let (store, circumstances) = (&context.store, Circumstances::read());
                // The goal below reports a cache that cannot be used.
                let _ = Worker { store, circumstances, isolate: &isolate, ignores_delays: true }
                    .serve_once(None);
            }
            let report = execute_in_root(&mut context, &self.root, goal)?;
            let mut view = CacheView::new(&report, goal);
            match &view.prepared {
                Some(coverage) if listing != Listing::Failures || coverage.has_failures() => {
                    eprint!("{}", coverage.render_text())
                }
                Some(_) => {}
                None => print_warnings(&report),
            }
            if let Some(error) = &report.error {
                eprintln!("forelink: {error}");
                // The error has a row too, which only the JSON needs.
                view.entries.retain(|it| self.format.json || it.reason.as_ref() != Some(error));
            }
            if report.error.is_none() || !view.entries.is_empty() {
                self.format.print(&view, |view| view.render_text(listing))?;
            }
            // No start uses the entries that were verified.
            let is_bypassed = matches!(goal, Goal::Verify(_)) && view.loader == LoaderState::Stale;
            if is_bypassed {
                eprintln!("forelink: the loader's copy is stale; run `forelink refresh` as root");
            }
            Ok(report.get_exit_code().max(is_bypassed.into()).into())
        })
    }
}

impl Status {
    pub fn execute(self) -> Result<ExitCode> {
        let programs = &self.options.programs;
        let lists_all = self.all || !programs.is_empty() || !std::io::stdout().is_terminal();
        let listing = if lists_all { Listing::All } else { Listing::Summary };
        self.options.execute_goal(Goal::Check(programs), listing, false)
    }
}

impl Verify {
    pub fn execute(self) -> Result<ExitCode> {
        self.options.execute_goal(Goal::Verify(&self.options.programs), Listing::Changes, false)
    }
}

impl Refresh {
    pub fn execute(self) -> Result<ExitCode> {
        let listing = if self.quiet { Listing::Failures } else { Listing::Changes };
        self.options.execute_goal(Goal::Refresh(&self.options.programs), listing, self.keep_layouts)
    }
}

impl Clean {
    pub fn execute(self) -> Result<ExitCode> {
        let Options { root, format, programs } = &self.options;
        format.report_errors(|| {
            let (_root, store) = (root.enter()?, Store::locate()?);
            let scope =
                if self.derived { CleanScope::DerivedEntries } else { CleanScope::Everything };
            let report = clean_cache(&store, programs, scope)?;
            let (cache, count, bytes) =
                (store.path().display().to_string(), report.start_count, report.freed_bytes);
            let view = serde_json::json!({ "cache": cache, "removed": count, "bytes": bytes });
            let what = if self.derived { "entries" } else { "entries and recipes" };
            let programs = output::format_count(count, "program", "programs");
            format.print(&view, |_| {
                format!("{cache}: removed the {what} of {programs}, {}", output::size(bytes))
            })?;
            Ok(ExitCode::SUCCESS)
        })
    }
}
