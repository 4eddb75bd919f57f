//! Takes an inventory of the cache, executes the planner's evictions, and removes the entry files
//! that no manifest lists. It takes no lock that a start could wait for.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use forelink_model::{EntryKind, PrepareMode, Recipe, StartId};
use forelink_store::{ANY_MACHINE, LockAttempt, Manifest, ManifestId, ReadError, Store};

use crate::context::{has_expired, is_absent};
use crate::planner::{Eviction, Owner, plan_evictions};
use crate::report::Report;
use crate::session::{Session, lock};

#[derive(Default)]
pub struct Inventory {
    pub recipes: HashMap<StartId, Recipe>,
    pub unreadable: Vec<ReadError>,
    pub owners: Vec<Owner>,
    /// For each of `owners`.
    manifest_ids: Vec<Vec<ManifestId>>,
    /// Those that are damaged or have no recipe, with their files.
    orphans: Vec<(ManifestId, Vec<PathBuf>)>,
}

impl Inventory {
    /// `machine_digest` separates this machine's entries from those of others.
    pub fn load(store: &Store, machine_digest: u64) -> Result<Inventory> {
        let (manifest_ids, listing) = (store.manifests().list()?, store.user_data().list()?);
        let mut inventory = Inventory::default();
        // By start, and by machine if that is another one.
        let mut groups = BTreeMap::<(StartId, Option<u64>), Vec<(ManifestId, Manifest)>>::new();
        for &id in &listing.recipe_ids {
            match store.user_data().read_recipe(id) {
                Ok(None) => continue,
                Ok(Some(recipe)) => drop(inventory.recipes.insert(id, recipe)),
                Err(error) => inventory.unreadable.extend((!error.is_private).then_some(error)),
            }
            groups.insert((id, None), Vec::new());
        }
        for id in manifest_ids {
            let other_machine =
                Some(id.machine).filter(|&it| it != machine_digest && it != ANY_MACHINE);
            match store.manifests().read(id) {
                Ok(None) => {}
                Ok(Some(manifest)) if groups.contains_key(&(id.start, None)) => {
                    groups.entry((id.start, other_machine)).or_default().push((id, manifest))
                }
                Ok(Some(manifest)) => inventory.orphans.push((id, manifest.files)),
                Err(_) => inventory.orphans.push((id, Vec::new())),
            }
        }
        let mut sizes = HashMap::new();
        for ((start, other_machine), manifests) in groups {
            let recipe = inventory.recipes.get(&start);
            let mut paths: Vec<_> = manifests.iter().flat_map(|(_, it)| it.files.clone()).collect();
            if manifests.is_empty() {
                paths.extend(recipe.iter().flat_map(|recipe| recipe.legacy_entries.clone()));
            }
            paths.sort();
            paths.dedup();
            let add_size = |path: PathBuf| {
                let size =
                    sizes.entry(path.clone()).or_insert_with(|| store.entries().get_size(&path));
                (path, *size)
            };
            let (origin, has_profile) =
                (recipe.map(|recipe| recipe.origin), listing.profile_ids.contains(&start));
            inventory.owners.push(Owner {
                start,
                origin,
                is_other_machine: other_machine.is_some(),
                is_program_absent: other_machine.is_none()
                    && (recipe.is_some_and(|it| is_absent(&it.key))
                        || has_expired(origin, has_profile, manifests.iter().map(|it| &it.1))),
                has_profile,
                files: paths.into_iter().map(add_size).collect(),
                modified: manifests.iter().filter_map(|(_, it)| it.modified).max(),
            });
            inventory.manifest_ids.push(manifests.into_iter().map(|(id, _)| id).collect());
        }
        Ok(inventory)
    }

    /// Returns the files of the owners that `matches` selects, with their sizes.
    pub fn list_files(&self, matches: impl Fn(&Owner) -> bool) -> HashMap<PathBuf, u64> {
        self.owners.iter().filter(|owner| matches(owner)).flat_map(|it| it.files.clone()).collect()
    }

    pub fn get_size(&self, matches: impl Fn(&Owner) -> bool) -> u64 {
        self.list_files(matches).values().sum()
    }

    /// Returns the stored recipes, sorted by program.
    pub fn list_recipes(&self) -> Vec<(StartId, &Recipe)> {
        let mut recipes: Vec<_> = self.recipes.iter().map(|(&id, recipe)| (id, recipe)).collect();
        recipes.sort_by_key(|&(id, recipe)| (&recipe.key.program, id));
        recipes
    }

    /// Removes the orphaned manifests, and each of `candidates` that no owner lists.
    pub fn remove_unlisted_files(&self, store: &Store, mut candidates: Vec<PathBuf>) -> Result<()> {
        for (id, files) in &self.orphans {
            store.manifests().remove(*id)?;
            candidates.extend(files.iter().cloned());
        }
        let listed: HashSet<_> =
            self.owners.iter().flat_map(|it| &it.files).map(|it| &it.0).collect();
        let mut unlisted = candidates.iter().filter(|path| !listed.contains(path));
        unlisted.try_for_each(|path| store.entries().remove(path))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// The size limit, and the files that this command has released.
    Limit,
    /// Also the entries of all absent programs, and what killed commands left.
    Everything,
}

/// Adds the result to `report`, and returns the inventory that is left.
pub fn collect_garbage(
    session: &Session,
    extent: Extent,
    report: &mut Report,
) -> Result<Inventory> {
    let (store, is_thorough) = (session.store, extent == Extent::Everything);
    let mut candidates = std::mem::take(&mut *lock(&session.released_files));
    if is_thorough {
        candidates.extend(store.entries().list_and_remove_leftovers()?);
    }
    let mut inventory = Inventory::load(store, session.context.machine_digest)?;
    // While the limit is unknown, nothing is evicted for it.
    report.limit_bytes = store.user_data().read_policy().map_or(u64::MAX, |policy| policy.limit);
    let newest = *lock(&session.newest_start);
    let (evictions, used_bytes) =
        plan_evictions(&inventory.owners, report.limit_bytes, newest, is_thorough);
    report.used_bytes = used_bytes;
    for eviction in evictions {
        evict_owner(session, &inventory, eviction)?;
        let owner = &mut inventory.owners[eviction.owner_index];
        candidates.extend(owner.files.drain(..).map(|(path, _)| path));
        let recipe = inventory.recipes.get(&owner.start);
        let is_reported = eviction.is_for_limit && !owner.is_other_machine;
        report.evicted.extend(recipe.filter(|_| is_reported).map(|it| it.key.program.clone()));
        report.evicted_ids.extend(is_reported.then_some(owner.start));
    }
    inventory.remove_unlisted_files(store, candidates)?;
    store.failures().remove_expired()?;
    store
        .activity()
        .remove_leftovers(|id| store.user_data().is_recipe_public(id).is_some(), false)?;
    if is_thorough {
        store.manifests().remove_leftovers()?;
        store.user_data().remove_leftovers()?;
    }
    Ok(inventory)
}

fn evict_owner(session: &Session, inventory: &Inventory, eviction: Eviction) -> Result<()> {
    let (store, owner) = (session.store, &inventory.owners[eviction.owner_index]);
    let mut manifest_ids = inventory.manifest_ids[eviction.owner_index].iter();
    manifest_ids.try_for_each(|&id| store.manifests().remove(id))?;
    let Some(recipe) = inventory.recipes.get(&owner.start) else { return Ok(()) };
    if eviction.removes_recipe {
        // A concurrent `prepare` or `learn` may be turning the recipe into user data.
        let attempt = store.locks().lock_start(recipe.key.get_general_id(), Duration::ZERO);
        let user_data = store.user_data();
        if !matches!(attempt, LockAttempt::Busy)
            && user_data.read_recipe(owner.start).is_ok_and(|now| now.as_ref() == Some(recipe))
            && !user_data.has_profile(owner.start)
        {
            user_data.remove_recipe(owner.start)?;
        }
    } else if eviction.is_for_limit && !owner.is_other_machine {
        let (kind, machine) = match recipe.mode {
            PrepareMode::Portable => (EntryKind::Bindings, ANY_MACHINE),
            _ => (EntryKind::Snapshot, session.context.machine_digest),
        };
        let manifest =
            Manifest { evicted_bytes: Some(eviction.freed_bytes), ..Manifest::default() };
        // On a full disk this fails, and the next `refresh` builds and evicts the entry once more.
        let _ = store.manifests().write(
            ManifestId { start: owner.start, kind, machine },
            &manifest,
            true,
        );
    }
    Ok(())
}
