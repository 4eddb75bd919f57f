//! Earlier releases stored variables that the loader never reads. No start has such a key any more,
//! so its user data moves to the key without them.

use anyhow::Result;
use forelink_model::{Origin, Recipe, StartId};
use forelink_record::{VisibilityChecker, filter_loader_variables};
use forelink_store::Store;

/// Returns `recipe` with only the variables that the loader reads.
pub fn normalize_recipe(recipe: &Recipe) -> Recipe {
    let mut recipe = recipe.clone();
    recipe.key.variables = filter_loader_variables(recipe.key.variables);
    recipe
}

/// The old files go last, so an interruption loses nothing. Returns whether anything was moved.
pub fn migrate_recipe(store: &Store, old_id: StartId, old: &Recipe) -> Result<bool> {
    let recipe = Recipe { legacy_entries: Vec::new(), ..normalize_recipe(old) };
    if recipe.key == old.key {
        return Ok(false);
    }
    let is_general = old_id == old.key.get_general_id();
    let id = if is_general { recipe.key.get_general_id() } else { recipe.key.get_directory_id() };
    if id == old_id {
        // The file was edited by hand, and its next build normalizes it.
        return Ok(false);
    }
    let user_data = store.user_data();
    let listing = user_data.list()?;
    let profile = user_data.read_profile(old_id, &listing)?;
    if user_data.read_recipe(id)?.is_none_or(|existing| existing.origin != Origin::Explicit) {
        user_data.write_recipe(
            id,
            &recipe,
            user_data.is_recipe_public(old_id) == Some(true),
            true,
        )?;
    }
    if let Some(profile) = profile {
        user_data.add_profile(id, &profile)?;
    }
    if user_data.read_boot_plan()?.contains(&old_id) {
        user_data.update_boot_plan(|ids| {
            ids.iter_mut().filter(|it| **it == old_id).for_each(|it| *it = id)
        })?;
    }
    user_data.remove_profile(old_id, &listing)?;
    user_data.remove_recipe(old_id)?;
    Ok(true)
}

pub fn migrate_policy(store: &Store) -> Result<()> {
    if store.user_data().read_policy()?.all.is_some_and(|it| normalize_recipe(&it) != it) {
        store.user_data().update_policy(|policy| {
            policy.all = policy.all.as_ref().map(normalize_recipe);
            is_policy_public(policy)
        })?;
    }
    Ok(())
}

pub fn is_policy_public(policy: &forelink_model::Policy) -> bool {
    policy.all.iter().all(|template| VisibilityChecker::default().is_key_public(&template.key))
}
