//! The commands for finished images: `machine`, `seal` and `check`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_engine::{
    MachineReport, Row, State, Target, check_image, list_stored_targets, seal_image,
};
use forelink_install::State as LoaderState;
use forelink_model::EntryKind;
use serde::Serialize;

use super::common::{create_context, list_variables};
use crate::output::{self, Format};
use crate::root::{Profiles, Root};

const MAX_FAILURES_SHOWN: usize = 20;

/// Print this machine's profile, with which another machine can make its snapshots
///
/// It describes the processor model and the kernel, and holds no name, address or serial number.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink machine > device.json")]
pub struct Machine {
    /// The profile is JSON with or without this
    #[arg(long, hide = true)]
    json: bool,
}

/// Verify every entry, and declare the system final, so that its snapshots hit after packing
///
/// Make no later change to a program or a library. `forelink check` finds one that was made.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink seal --root rootfs")]
pub struct Seal {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    format: Format,
}

/// Exit 1 unless the loader is enabled, and each program that was asked for would hit
///
/// It changes nothing, so it works on a packed image that is mounted read-only. With --root and
/// without --for, it checks each machine that the image was prepared for.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink check --root /mnt/image --for device.json")]
pub struct Check {
    #[command(flatten)]
    root: Root,
    #[command(flatten)]
    profiles: Profiles,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct ImageView {
    cache: String,
    loader: LoaderState,
    /// Shared files count once.
    bytes: u64,
    /// The causes of failure that concern no single program.
    errors: Vec<String>,
    entries: Vec<EntryView>,
    /// From `seal`: the files that have no build id.
    #[serde(skip_serializing_if = "Option::is_none")]
    hashed: Option<Vec<String>>,
}

#[derive(Serialize)]
struct EntryView {
    program: String,
    machine: String,
    variables: Vec<String>,
    state: State,
    reason: Option<String>,
    kind: Option<EntryKind>,
    declined: Option<String>,
}

impl Machine {
    pub fn execute(self) -> Result<ExitCode> {
        let machine = forelink_record::Machine::capture()?;
        Format { json: true }.print(&machine.profile, |_| String::new())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Seal {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| {
            let _root = self.root.enter()?;
            crate::limits::raise_open_files();
            let mut context = create_context()?;
            let report = seal_image(&mut context)?;
            let mut view = ImageView::new(&context, &report.machines);
            let hashed: Vec<_> =
                report.hashed_paths.iter().map(|path| path.display().to_string()).collect();
            if let [first, others @ ..] = &hashed[..] {
                eprintln!(
                    "forelink: each start hashes {first} and {} more files, which have no build \
                     id; link them with -Wl,--build-id",
                    others.len()
                );
            }
            view.hashed = Some(hashed);
            view.print(&self.format, ["Sealed", "Not sealed"])
        })
    }
}

impl Check {
    pub fn execute(self) -> Result<ExitCode> {
        self.format.report_errors(|| {
            let (_root, mut targets) = self.root.enter_with_profiles(&self.profiles)?;
            crate::limits::raise_open_files();
            let mut context = create_context()?;
            if targets.is_empty() {
                targets = match self.root.is_given() {
                    true => list_stored_targets(&context)?,
                    false => vec![Target::this_machine()],
                };
            }
            let machines = check_image(&mut context, &targets)?;
            let mut view = ImageView::new(&context, &machines);
            let loader_error = match view.loader {
                LoaderState::Enabled => None,
                LoaderState::Disabled => Some("the loader is not enabled"),
                LoaderState::Stale => {
                    Some("the loader is no longer enabled: glibc, forelink or AppArmor has changed")
                }
            };
            view.errors.extend(loader_error.map(|it| format!("{it}; run `forelink enable`")));
            view.print(&self.format, ["Passed", "Failed"])
        })
    }
}

impl ImageView {
    fn new(context: &forelink_engine::Context, machines: &[MachineReport]) -> ImageView {
        let create_entry = |target: &Target, row: &Row| EntryView {
            program: row.key.program.display().to_string(),
            machine: target.name.clone(),
            variables: list_variables(row),
            state: row.state,
            reason: row.reason.clone(),
            kind: row.kind,
            declined: row.declined.clone(),
        };
        let entries: Vec<_> = (machines.iter())
            .flat_map(|it| it.rows.iter().map(|row| create_entry(&it.target, row)))
            .collect();
        let cache = context.store.path().display().to_string();
        let is_empty = entries.iter().all(|it| it.kind.is_none() && it.state != State::Failed);
        let empty_error = format!("{cache} holds no entry; run `forelink prepare` or `learn`");
        ImageView {
            loader: forelink_install::state(),
            bytes: machines.last().map_or(0, |machine| machine.used_bytes),
            errors: is_empty.then_some(empty_error).into_iter().collect(),
            cache,
            entries,
            hashed: None,
        }
    }

    /// The causes of a failure go to standard error, with or without `--json`.
    fn print(&self, format: &Format, [success, failure]: [&str; 2]) -> Result<ExitCode> {
        let failed: Vec<_> = self.entries.iter().filter(|it| it.state == State::Failed).collect();
        for EntryView { program, machine, variables, reason, .. } in
            failed.iter().take(MAX_FAILURES_SHOWN)
        {
            let start = [&variables[..], std::slice::from_ref(program)].concat().join(" ");
            eprintln!(
                "forelink: {start}: {} (for {machine})",
                reason.as_deref().unwrap_or_default()
            );
        }
        self.errors.iter().for_each(|error| eprintln!("forelink: {error}"));
        let has_passed = failed.is_empty() && self.errors.is_empty();
        format.print(self, |_| match (has_passed, failed.len()) {
            (true, _) => format!("{success}: {}", self.render_summary()),
            (false, 0) => format!("{failure}."),
            (false, count) => format!(
                "{failure}: {count} of {} entries would miss. Prepare them again, then seal.",
                self.entries.len()
            ),
        })?;
        Ok(u8::from(!has_passed).into())
    }

    fn render_summary(&self) -> String {
        let count_kind = |kind| self.entries.iter().filter(|it| it.kind == kind).count();
        let machines: BTreeSet<_> = self.entries.iter().map(|entry| &entry.machine).collect();
        format!(
            "{} from snapshots, {} from bindings and {} on the stock loader, over {} {}. {} holds {}.",
            count_kind(Some(EntryKind::Snapshot)),
            count_kind(Some(EntryKind::Bindings)),
            count_kind(None),
            machines.len(),
            if machines.len() == 1 { "machine" } else { "machines" },
            self.cache,
            output::size(self.bytes)
        )
    }
}
