//! `clean`: the only code that removes user data. It creates no file, so it works on a full disk.

use std::collections::HashSet;
use std::ffi::OsString;

use anyhow::Result;
use forelink_store::{ANY_MACHINE, Store};

use crate::collection::Inventory;
use crate::targets::{Selection, select_recipes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CleanScope {
    /// What `refresh` can build again.
    DerivedEntries,
    /// Also the recipes and workload profiles, and without names the policy and the boot plan.
    Everything,
}

pub struct CleanReport {
    pub start_count: usize,
    pub freed_bytes: u64,
}

/// `names` selects programs and directories, or the whole cache if it is empty.
///
/// The runtime stays. A start that is under way, or any later child of `run --inherit`, has its
/// path in `LD_AUDIT`, and ld.so would print an error and leave the variable to the program.
pub fn clean_cache(store: &Store, names: &[OsString], scope: CleanScope) -> Result<CleanReport> {
    let entry_files = store.entries().list_and_remove_leftovers()?;
    let (user_data, mut inventory) = (store.user_data(), Inventory::load(store, ANY_MACHINE)?);
    let (manifest_ids, listing) = (store.manifests().list()?, user_data.list()?);
    let Selection { recipes, unreadable_ids } = select_recipes(store, &inventory, names)?;
    let mut ids: HashSet<_> = recipes.iter().map(|&(id, _)| id).chain(unreadable_ids).collect();
    if names.is_empty() {
        ids.extend(listing.recipe_ids.iter().chain(&listing.profile_ids));
    }
    let old_size = inventory.get_size(|_| true);
    inventory.owners.retain(|owner| !ids.contains(&owner.start));
    let freed_bytes = old_size - inventory.get_size(|_| true);

    let mut manifest_ids = manifest_ids.into_iter().filter(|id| ids.contains(&id.start));
    manifest_ids.try_for_each(|id| store.manifests().remove(id))?;
    inventory.remove_unlisted_files(store, entry_files)?;
    store.failures().remove_all()?;
    if scope == CleanScope::Everything {
        for &id in &ids {
            user_data.remove_profile(id, &listing)?;
            user_data.remove_recipe(id)?;
        }
        if names.is_empty() {
            user_data.remove_policy_and_boot_plan()?;
            store.machines().remove_all()?;
        }
    }
    let removes_calls =
        |id| scope == CleanScope::Everything && (names.is_empty() || ids.contains(&id));
    if scope == CleanScope::Everything && names.is_empty() {
        store.activity().remove_statistics()?;
    }
    store.activity().remove_leftovers(|id| !removes_calls(id), true)?;
    if inventory.owners.is_empty() {
        store.entries().remove_marker()?;
    }
    store.manifests().remove_leftovers()?;
    user_data.remove_leftovers()?;
    store.locks().remove_idle_file();
    Ok(CleanReport { start_count: ids.len(), freed_bytes })
}
