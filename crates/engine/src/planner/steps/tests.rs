use Action::*;
use PrepareMode::{Fixed, Portable};
use Reason::{Damaged, Declined, FileChanged, NotPrepared, ObjectsChanged, Untrusted};
use StartGoal::*;

use super::*;

/// The results of actions: `None` is a valid entry.
#[derive(Clone, Copy, Debug, Default)]
struct Results {
    stored_snapshot: Option<Reason>,
    stored_bindings: Option<Reason>,
    stored_dlopen: Option<Reason>,
    built_snapshot: Option<Reason>,
    built_bindings: Option<Reason>,
    revalidates: bool,
    failing_action: Option<Action>,
}

/// Plays the executor. Returns the actions and the outcome.
fn simulate(goal: StartGoal, mut state: StartState, results: Results) -> (Vec<Action>, Outcome) {
    let get_status = |miss: Option<Reason>| Some(miss.map_or(EntryStatus::Valid, Into::into));
    let get_built =
        |miss| EntryState { status: get_status(miss), has_manifest: true, outdated_reason: None };
    loop {
        let action = match plan_next_step(goal, &state) {
            Step::Execute(action) => action,
            Step::Finish(outcome) => return (state.completed, outcome),
        };
        assert!(!state.has_done(action), "{action:?} is repeated: {goal:?} {state:?}");
        state.completed.push(action);
        match action {
            _ if Some(action) == results.failing_action => state.error = Some("disk full".into()),
            Revalidate => state.was_revalidated = results.revalidates,
            Inspect(Snapshot) => state.snapshot.status = get_status(results.stored_snapshot),
            Inspect(Bindings) => state.bindings.status = get_status(results.stored_bindings),
            Inspect(_) => state.dlopen_status = get_status(results.stored_dlopen),
            Build(Snapshot) => state.snapshot = get_built(results.built_snapshot),
            Build(Bindings) => state.bindings = get_built(results.built_bindings),
            Remove(Snapshot) => state.snapshot = EntryState::default(),
            Remove(_) => state.bindings = EntryState::default(),
            Build(_) | Compare => {}
        }
    }
}

fn get_prepared_state(kinds: &[EntryKind]) -> StartState {
    let get_entry = |kind| EntryState { has_manifest: kinds.contains(&kind), ..Default::default() };
    StartState {
        is_recipe_current: true,
        has_profile: kinds.contains(&PagePlan),
        snapshot: get_entry(Snapshot),
        bindings: get_entry(Bindings),
        ..StartState::default()
    }
}

fn get_results(stored_snapshot: Option<Reason>, stored_bindings: Option<Reason>) -> Results {
    Results { stored_snapshot, stored_bindings, ..Results::default() }
}

type TableRow<'a> = (StartGoal, StartState, Results, &'a [Action], State, Option<EntryKind>);

#[track_caller]
fn assert_table(rows: Vec<TableRow>) {
    for (index, (goal, state, results, actions, final_state, kind)) in rows.into_iter().enumerate()
    {
        let (actual, outcome) = simulate(goal, state, results);
        assert_eq!(
            (&actual[..], outcome.state, outcome.kind),
            (actions, final_state, kind),
            "row {index}"
        );
    }
}

#[test]
#[rustfmt::skip]
fn writing_goals_build_only_what_is_needed() {
    let new = StartState::default;
    let plain = || get_prepared_state(&[Snapshot]);
    let both = || get_prepared_state(&[Snapshot, Bindings]);
    let learned = || get_prepared_state(&[Snapshot, PagePlan]);
    let portable = || StartState { mode: Portable, ..get_prepared_state(&[Bindings]) };
    let valid = Results::default();
    let missing = get_results(Some(NotPrepared), Some(NotPrepared));
    let stale = get_results(Some(FileChanged), None);
    let declined = Results { built_snapshot: Some(Declined), ..missing };
    let (check, build) = (Inspect(Snapshot), Build(Snapshot));
    let (snapshot, bindings) = (Some(Snapshot), Some(Bindings));
    let mut outdated = plain();
    outdated.snapshot.outdated_reason = Some("times");
    assert_table(vec![
        (Run, new(), missing, &[check, build], State::Prepared, snapshot),
        (Run, plain(), valid, &[Revalidate, check], State::UpToDate, snapshot),
        (Run, plain(), get_results(Some(Untrusted), None), &[Revalidate, check], State::Failed, None),
        (Run, new(), declined, &[check, build, Build(Bindings)], State::Prepared, bindings),
        (Run, new(), Results { built_bindings: Some(Declined), ..declined }, &[check, build, Build(Bindings)], State::Declined, None),
        (Run, both(), stale, &[Revalidate, check, build, Remove(Bindings)], State::Prepared, snapshot),
        (Run, both(), get_results(Some(Declined), None), &[Revalidate, check, Inspect(Bindings)], State::UpToDate, bindings),
        (Run, StartState { keeps_bindings: true, ..both() }, valid, &[Revalidate, check], State::UpToDate, snapshot),
        (Run, StartState { keeps_bindings: true, ..both() }, stale, &[Revalidate, check, build, Build(Bindings)], State::Prepared, snapshot),
        (Run, learned(), stale, &[Revalidate, check, build, Build(DlopenBindings), Build(PagePlan)], State::Prepared, snapshot),
        (EnsureCurrent, learned(), valid, &[Revalidate, check], State::UpToDate, snapshot),
        (Learn, learned(), valid, &[Revalidate, check, Build(DlopenBindings), Build(PagePlan)], State::UpToDate, snapshot),
        (Prepare(PrepareMode::Snapshot), plain(), valid, &[build], State::Prepared, snapshot),
        (Prepare(Portable), StartState { mode: Portable, ..plain() }, valid, &[Build(Bindings), Remove(Snapshot)], State::Prepared, bindings),
        (Prepare(Portable), StartState { mode: Portable, ..plain() }, Results { built_bindings: Some(Declined), ..valid }, &[Build(Bindings)], State::Declined, None),
        (Refresh, plain(), Results { revalidates: true, ..valid }, &[Revalidate, check], State::Renewed, snapshot),
        (Refresh, outdated, valid, &[Revalidate, check, build], State::Refreshed, snapshot),
        (Refresh, StartState { mode: Fixed, ..plain() }, valid, &[Revalidate, check, build], State::Refreshed, snapshot),
        (Refresh, portable(), valid, &[Inspect(Bindings)], State::Hit, bindings),
        (Refresh, portable(), get_results(None, Some(ObjectsChanged)), &[Inspect(Bindings), Build(Bindings)], State::Refreshed, bindings),
        (Refresh, StartState { is_program_absent: true, ..learned() }, valid, &[], State::Removed, None),
        (Refresh, learned(), Results { failing_action: Some(build), ..stale }, &[Revalidate, check, build], State::Failed, None),
        (Refresh, StartState { lacks_capacity: true, ..get_prepared_state(&[]) }, missing, &[check], State::OverLimit, None),
        (ApplyPolicy(Fixed), StartState { mode: Fixed, ..plain() }, valid, &[Revalidate, check], State::UpToDate, snapshot),
    ]);
}

#[test]
#[rustfmt::skip]
fn reading_goals_report_what_a_start_would_use() {
    let plain = || get_prepared_state(&[Snapshot]);
    let learned = || get_prepared_state(&[Snapshot, PagePlan]);
    let valid = Results::default();
    let (one, two) = (&[Inspect(Snapshot)][..], &[Inspect(Snapshot), Inspect(Bindings)][..]);
    let without_bindings = |reason| get_results(Some(reason), Some(NotPrepared));
    assert_table(vec![
        (Check, plain(), valid, one, State::Hit, Some(Snapshot)),
        (Check, plain(), without_bindings(FileChanged), two, State::Stale, None),
        (Check, plain(), without_bindings(Declined), two, State::Declined, None),
        (Check, plain(), get_results(Some(Declined), None), two, State::Hit, Some(Bindings)),
        (Check, plain(), get_results(Some(FileChanged), None), two, State::Stale, Some(Bindings)),
        (Check, StartState { is_evicted: true, ..plain() }, without_bindings(NotPrepared), two, State::OverLimit, None),
        (Check, StartState { is_program_absent: true, ..plain() }, valid, &[], State::Stale, None),
        (Check, learned(), Results { stored_dlopen: Some(ObjectsChanged), ..valid }, &[Inspect(Snapshot), Inspect(DlopenBindings)], State::Stale, Some(Snapshot)),
        (Explain, learned(), valid, one, State::Hit, Some(Snapshot)),
        (Verify, plain(), valid, &[Inspect(Snapshot), Compare], State::Verified, Some(Snapshot)),
        (Verify, plain(), without_bindings(Damaged), two, State::Failed, None),
        (Verify, plain(), Results { failing_action: Some(Compare), ..valid }, &[Inspect(Snapshot), Compare], State::Failed, Some(Snapshot)),
    ]);
}

#[test]
fn any_plan_ends_and_only_writing_goals_write() {
    let mut random = fastrand::Rng::with_seed(1);
    let goals = [
        Prepare(Fixed),
        ApplyPolicy(Fixed),
        EnsureCurrent,
        Run,
        Learn,
        Refresh,
        Explain,
        Check,
        Verify,
    ];
    let misses = [None, Some(NotPrepared), Some(FileChanged), Some(Declined), Some(Damaged)];
    for _ in 0..20_000 {
        let kinds: Vec<_> = EntryKind::ALL.into_iter().filter(|_| random.bool()).collect();
        let state = StartState {
            mode: random.choice([PrepareMode::Snapshot, Fixed, Portable]).unwrap(),
            keeps_bindings: random.bool(),
            is_recipe_current: random.bool(),
            ..get_prepared_state(&kinds)
        };
        let results = Results {
            built_snapshot: random.bool().then_some(Declined),
            built_bindings: random.bool().then_some(Declined),
            ..get_results(random.choice(misses).unwrap(), random.choice(misses).unwrap())
        };
        let goal = random.choice(goals).unwrap();
        let (actions, outcome) = simulate(goal, state.clone(), results);
        let description = format!("{goal:?} {state:?} {results:?} {actions:?} {outcome:?}");
        if goal.is_read_only() {
            assert!(actions.iter().all(|it| matches!(it, Inspect(_) | Compare)), "{description}");
        } else {
            assert_eq!(outcome.kind.is_none(), outcome.state == State::Declined, "{description}");
        }
    }
}
