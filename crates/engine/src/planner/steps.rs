//! What to do next for one start. No action is planned twice, so every plan ends.

use forelink_format::Reason;
use forelink_model::{EntryKind, PrepareMode};
use forelink_record::EntryStatus;
use serde::Serialize;

use EntryKind::{Bindings, DlopenBindings, PagePlan, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartGoal {
    /// Record it again, whatever is stored.
    Prepare(PrepareMode),
    /// For `prepare --all`.
    ApplyPolicy(PrepareMode),
    /// Build it only if it is missing or stale.
    EnsureCurrent,
    /// The same for a start that is waiting.
    Run,
    /// The same, and rebuild what is derived from its workload profile.
    Learn,
    /// As `EnsureCurrent`, and rebuild its `dlopen` bindings.
    LearnCalls,
    Refresh,
    /// Read only: the start alone.
    Explain,
    /// Read only: the start and its `dlopen` calls.
    Check,
    /// The same, and compare with a new recording.
    Verify,
}

impl StartGoal {
    pub fn is_read_only(self) -> bool {
        matches!(self, StartGoal::Explain | StartGoal::Check | StartGoal::Verify)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Let the snapshot accept a changed `ld.so.cache`, if that is sound.
    Revalidate,
    Inspect(EntryKind),
    Build(EntryKind),
    Remove(EntryKind),
    /// Compare the snapshot with a new recording.
    Compare,
}

#[derive(Clone, Debug, Default)]
pub struct EntryState {
    /// `None` until it is inspected or built.
    pub status: Option<EntryStatus>,
    pub has_manifest: bool,
    /// Why it should be rebuilt although a start can use it.
    pub outdated_reason: Option<&'static str>,
}

#[derive(Clone, Debug, Default)]
pub struct StartState {
    pub mode: PrepareMode,
    pub keeps_bindings: bool,
    /// Whether a recipe with these choices is stored.
    pub is_recipe_current: bool,
    pub is_program_absent: bool,
    pub has_profile: bool,
    /// Whether starts through `run` have reported `dlopen` calls.
    pub has_observed_calls: bool,
    pub is_evicted: bool,
    /// Whether `refresh` is to leave a valid fixed layout as it is.
    pub keeps_layout: bool,
    /// Whether the size limit leaves no capacity for its entries.
    pub lacks_capacity: bool,
    pub snapshot: EntryState,
    pub bindings: EntryState,
    pub dlopen_status: Option<EntryStatus>,
    pub completed: Vec<Action>,
    /// Whether [`Action::Revalidate`] changed the snapshot.
    pub was_revalidated: bool,
    /// The message of the first miss that an inspection found.
    pub first_miss: Option<String>,
    /// The error of the last action.
    pub error: Option<String>,
}

/// The names are those in the JSON reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Hit,
    Stale,
    Declined,
    Verified,
    /// Only `ld.so.cache` had changed, and not in what the program reads of it.
    Renewed,
    Refreshed,
    /// The program is absent, and so are its entries.
    Removed,
    Prepared,
    UpToDate,
    OverLimit,
    /// Another process is building it.
    Busy,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub state: State,
    pub reason: Option<String>,
    /// The kind of entry that a start would use.
    pub kind: Option<EntryKind>,
    /// Why the snapshot is declined.
    pub declined: Option<String>,
    pub miss_reason: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Execute(Action),
    Finish(Outcome),
}

impl EntryState {
    fn is_valid(&self) -> bool {
        self.status == Some(EntryStatus::Valid)
    }

    fn has_miss(&self, reason: Reason) -> bool {
        self.status.as_ref().is_some_and(|status| status.get_miss_reason() == Some(reason))
    }

    /// A decline is a result too, and is valid until its inputs change.
    fn is_current(&self) -> bool {
        (self.is_valid() || self.has_miss(Reason::Declined))
            && self.has_manifest
            && self.outdated_reason.is_none()
    }
}

impl StartState {
    fn is_portable(&self) -> bool {
        self.mode == PrepareMode::Portable
    }

    fn has_done(&self, action: Action) -> bool {
        self.completed.contains(&action)
    }

    fn has_built(&self) -> bool {
        self.has_done(Action::Build(Snapshot)) || self.has_done(Action::Build(Bindings))
    }

    fn get_hit_kind(&self) -> Option<EntryKind> {
        let entries = [(&self.snapshot, Snapshot), (&self.bindings, Bindings)];
        entries.into_iter().find(|(entry, _)| entry.is_valid()).map(|(_, kind)| kind)
    }

    /// Returns the miss that explains why a start uses no entry. That of the bindings counts if they
    /// are the requested kind, or exist.
    fn get_miss(&self) -> Option<&EntryStatus> {
        let has_bindings = self.bindings.status.is_some()
            && !self.bindings.has_miss(Reason::NotPrepared)
            && !self.bindings.has_miss(Reason::Declined);
        let entry =
            if self.is_portable() || has_bindings { &self.bindings } else { &self.snapshot };
        entry.status.as_ref().filter(|_| self.get_hit_kind().is_none())
    }

    fn finish(&self, state: State, reason: Option<&str>) -> Step {
        let snapshot_message = self.snapshot.status.as_ref().and_then(EntryStatus::get_message);
        let declined = snapshot_message.filter(|_| self.snapshot.has_miss(Reason::Declined));
        Step::Finish(Outcome {
            state,
            reason: reason.map(String::from),
            kind: self.get_hit_kind(),
            declined: declined.map(String::from),
            miss_reason: self.get_miss().and_then(EntryStatus::get_miss_reason),
        })
    }
}

const ABSENT: &str = "the program or its working directory is absent";
pub const EVICTED: &str = "its entries do not fit the size limit; see `forelink prepare --limit`";

pub fn plan_next_step(goal: StartGoal, state: &StartState) -> Step {
    if let Some(error) = &state.error {
        return state.finish(State::Failed, Some(error));
    }
    let has_entries = state.snapshot.has_manifest || state.bindings.has_manifest;
    match goal {
        StartGoal::Check | StartGoal::Verify if state.is_program_absent && has_entries => {
            state.finish(State::Stale, Some(ABSENT))
        }
        StartGoal::Check | StartGoal::Verify | StartGoal::Refresh if state.is_program_absent => {
            state.finish(State::Removed, Some(ABSENT))
        }
        _ if goal.is_read_only() => plan_inspection(goal, state)
            .map_or_else(|| conclude_inspection(goal, state), Step::Execute),
        StartGoal::Run if state.snapshot.has_miss(Reason::Untrusted) => {
            state.finish(State::Failed, state.first_miss.as_deref())
        }
        _ => match plan_update(goal, state) {
            Some(Action::Build(_)) if state.lacks_capacity => {
                state.finish(State::OverLimit, Some(EVICTED))
            }
            Some(action) => Step::Execute(action),
            None => conclude_update(goal, state),
        },
    }
}

fn find_next(state: &StartState, candidates: &[(bool, Action)]) -> Option<Action> {
    candidates.iter().find(|&&(applies, action)| applies && !state.has_done(action)).map(|it| it.1)
}

fn plan_inspection(goal: StartGoal, state: &StartState) -> Option<Action> {
    // `run` rebuilds the bindings of observed calls by itself, so they are never reported as stale.
    let has_calls = state.has_profile || (state.has_observed_calls && goal == StartGoal::Verify);
    let checks_dlopen = goal != StartGoal::Explain && has_calls && state.get_hit_kind().is_some();
    let is_dlopen_valid = state.dlopen_status.as_ref().is_none_or(|it| *it == EntryStatus::Valid);
    let compares = goal == StartGoal::Verify && state.snapshot.is_valid() && is_dlopen_valid;
    let candidates = [
        (true, Action::Inspect(Snapshot)),
        (!state.snapshot.is_valid(), Action::Inspect(Bindings)),
        (checks_dlopen, Action::Inspect(DlopenBindings)),
        (compares, Action::Compare),
    ];
    find_next(state, &candidates)
}

fn conclude_inspection(goal: StartGoal, state: &StartState) -> Step {
    let miss = state.get_miss().or(state.dlopen_status.as_ref());
    if let Some(EntryStatus::Miss { reason, message }) = miss {
        let is_missing = matches!(reason, Reason::NotPrepared | Reason::NotPreparedForVariables);
        return match reason {
            Reason::Declined => state.finish(State::Declined, Some(message)),
            Reason::Damaged if goal == StartGoal::Verify => {
                state.finish(State::Failed, Some(message))
            }
            _ if is_missing && state.is_evicted => state.finish(State::OverLimit, Some(EVICTED)),
            _ if is_missing && goal != StartGoal::Explain => {
                let reason =
                    "the program's file or the machine has changed, or its entry was removed";
                state.finish(State::Stale, Some(reason))
            }
            _ => state.finish(State::Stale, Some(message)),
        };
    }
    let is_fallback = !state.is_portable() && !state.snapshot.is_valid();
    match goal {
        StartGoal::Verify if is_fallback && state.snapshot.has_miss(Reason::Damaged) => {
            state.finish(State::Failed, state.first_miss.as_deref())
        }
        StartGoal::Verify => state.finish(State::Verified, None),
        StartGoal::Check if is_fallback && !state.snapshot.has_miss(Reason::Declined) => {
            let miss = state.first_miss.as_deref().unwrap_or_default();
            state.finish(State::Stale, Some(&format!("{miss}; its bindings serve meanwhile")))
        }
        _ => state
            .finish(State::Hit, state.snapshot.outdated_reason.or(state.bindings.outdated_reason)),
    }
}

fn plan_update(goal: StartGoal, state: &StartState) -> Option<Action> {
    let (snapshot, bindings) = (&state.snapshot, &state.bindings);
    let is_forced = matches!(goal, StartGoal::Prepare(_));
    let uses_snapshot = !state.is_portable();
    let inspects_snapshot = uses_snapshot && !is_forced && snapshot.status.is_none();
    // A fixed layout may have leaked, so `refresh` draws it again.
    let redraws_layout = goal == StartGoal::Refresh
        && !state.keeps_layout
        && state.mode == PrepareMode::Fixed
        && snapshot.is_valid();
    let builds_snapshot =
        is_forced || redraws_layout || !state.is_recipe_current || !snapshot.is_current();

    let uses_bindings =
        state.is_portable() || state.keeps_bindings || snapshot.has_miss(Reason::Declined);
    let rebuilds_bindings = is_forced
        || !state.is_recipe_current
        || !bindings.has_manifest
        || state.has_done(Action::Build(Snapshot));
    // Inspecting bindings takes a recording, which a start that hits its snapshot can do without.
    let inspects_bindings = uses_bindings
        && !rebuilds_bindings
        && bindings.status.is_none()
        && (!snapshot.is_valid() || goal == StartGoal::Refresh);
    let builds_bindings = uses_bindings
        && (rebuilds_bindings || (bindings.status.is_some() && !bindings.is_current()));

    // These also cover files that the start does not depend on, so only a rebuild checks them.
    let has_entry = snapshot.has_manifest || bindings.is_valid();
    let builds_learned_entries = state.has_profile
        && has_entry
        && (state.has_built() || matches!(goal, StartGoal::Refresh | StartGoal::Learn));
    // A start that waits leaves observed calls to the worker, which hears of those that miss.
    let builds_observed_calls = state.has_observed_calls
        && has_entry
        && (goal == StartGoal::LearnCalls || (state.has_built() && goal != StartGoal::Run));
    let removes_snapshot = !uses_snapshot && snapshot.has_manifest && bindings.is_valid();
    let candidates = [
        (inspects_snapshot && snapshot.has_manifest, Action::Revalidate),
        (inspects_snapshot, Action::Inspect(Snapshot)),
        (uses_snapshot && builds_snapshot, Action::Build(Snapshot)),
        (inspects_bindings, Action::Inspect(Bindings)),
        (builds_bindings, Action::Build(Bindings)),
        (!uses_bindings && bindings.has_manifest, Action::Remove(Bindings)),
        (removes_snapshot, Action::Remove(Snapshot)),
        (builds_learned_entries || builds_observed_calls, Action::Build(DlopenBindings)),
        (builds_learned_entries, Action::Build(PagePlan)),
    ];
    find_next(state, &candidates)
}

fn conclude_update(goal: StartGoal, state: &StartState) -> Step {
    if let Some(miss) = state.get_miss() {
        return state.finish(State::Declined, miss.get_message());
    }
    match (goal, state.has_built()) {
        (StartGoal::Refresh, true) => state.finish(State::Refreshed, state.first_miss.as_deref()),
        (StartGoal::Refresh, false) if state.was_revalidated => state.finish(State::Renewed, None),
        (StartGoal::Refresh, false) => state.finish(State::Hit, None),
        (_, true) => state.finish(State::Prepared, None),
        (_, false) => state.finish(State::UpToDate, None),
    }
}

#[cfg(test)]
mod tests;
