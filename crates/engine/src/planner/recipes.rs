//! Which recipe a start gets, and under which id it is stored.

use forelink_model::{Origin, PrepareMode, Recipe, StartId, StartKey};

use super::steps::StartGoal;

/// Only `prepare` changes a choice that `stored` holds.
pub fn choose_recipe(goal: StartGoal, key: &StartKey, stored: Option<&Recipe>) -> Recipe {
    use PrepareMode::*;
    let (mode, origin) = match (goal, stored) {
        (StartGoal::Prepare(mode), _) => (mode, Origin::Explicit),
        (StartGoal::ApplyPolicy(mode), None) => (mode, Origin::AllPolicy),
        (StartGoal::ApplyPolicy(mode @ (Fixed | Portable)), Some(stored)) => (mode, stored.origin),
        // An image's portable entries give way to snapshots on the machine that runs it.
        (
            StartGoal::ApplyPolicy(Snapshot),
            Some(Recipe { mode: Portable, origin: Origin::AllPolicy, .. }),
        ) => (Snapshot, Origin::AllPolicy),
        (_, Some(stored)) => (stored.mode, stored.origin),
        (_, None) => (Snapshot, Origin::FirstRun),
    };
    let had_bindings = stored.is_some_and(|it| it.mode == Portable || it.keeps_bindings);
    Recipe {
        keeps_bindings: had_bindings && mode != Portable,
        ..Recipe::new(key.clone(), mode, origin)
    }
}

/// A start keeps the id of `stored`, and with it its workload profile. The exception is a snapshot
/// for one working directory, when `stored` is for another.
pub fn choose_recipe_id(
    key: &StartKey,
    stored: Option<(StartId, &Recipe)>,
    depends_on_directory: bool,
) -> StartId {
    let is_for_other_directory =
        |recipe: &Recipe| recipe.key.get_directory().is_some_and(|it| it != key.directory);
    match stored {
        Some((id, recipe)) if !(depends_on_directory && is_for_other_directory(recipe)) => id,
        _ if depends_on_directory => key.get_directory_id(),
        _ => key.get_general_id(),
    }
}

#[cfg(test)]
mod tests {
    use Origin::*;
    use PrepareMode::*;
    use StartGoal::*;

    use super::*;

    #[test]
    fn only_prepare_changes_a_stored_choice() {
        let key = StartKey::default();
        for (goal, stored, expected) in [
            (Run, None, (Snapshot, FirstRun, false)),
            (Run, Some((Fixed, Explicit)), (Fixed, Explicit, false)),
            (EnsureCurrent, Some((Portable, Explicit)), (Portable, Explicit, false)),
            (Refresh, Some((Snapshot, AllPolicy)), (Snapshot, AllPolicy, false)),
            (Prepare(Snapshot), Some((Fixed, FirstRun)), (Snapshot, Explicit, false)),
            (Prepare(Snapshot), Some((Portable, Explicit)), (Snapshot, Explicit, true)),
            (ApplyPolicy(Fixed), None, (Fixed, AllPolicy, false)),
            (ApplyPolicy(Snapshot), Some((Fixed, Explicit)), (Fixed, Explicit, false)),
            (ApplyPolicy(Snapshot), Some((Portable, Explicit)), (Portable, Explicit, false)),
            (ApplyPolicy(Snapshot), Some((Portable, AllPolicy)), (Snapshot, AllPolicy, true)),
            (ApplyPolicy(Portable), Some((Fixed, Explicit)), (Portable, Explicit, false)),
        ] {
            let stored = stored.map(|(mode, origin)| Recipe::new(key.clone(), mode, origin));
            let recipe = choose_recipe(goal, &key, stored.as_ref());
            assert_eq!(
                (recipe.mode, recipe.origin, recipe.keeps_bindings),
                expected,
                "{goal:?} {stored:?}"
            );
        }
    }

    #[test]
    fn a_start_keeps_its_id_unless_two_directories_would_share_it() {
        let get_key =
            |directory: &str| StartKey { directory: directory.into(), ..Default::default() };
        let (key, old_id) = (get_key("/here"), StartId(7));
        for (stored_directory, depends_on_directory, expected) in [
            (None, false, key.get_general_id()),
            (None, true, key.get_directory_id()),
            (Some(""), true, old_id),
            (Some("/here"), true, old_id),
            (Some("/there"), false, old_id),
            (Some("/there"), true, key.get_directory_id()),
        ] {
            let stored = stored_directory.map(|it| Recipe::new(get_key(it), Snapshot, Explicit));
            let id = choose_recipe_id(
                &key,
                stored.as_ref().map(|it| (old_id, it)),
                depends_on_directory,
            );
            assert_eq!(id, expected, "{stored_directory:?} {depends_on_directory}");
        }
    }
}
