//! Recipes, workload profiles, the policy and the boot plan. Each is synced and replaced atomically.
//! A file that cannot be read is an error, and is never overwritten.
//!
//! ```text
//! recipes/ID.json                   a recipe
//! recipes/ID.learned                its workload profile
//! recipes/ID.RANDOM.pending         one run's profile, if it could not be merged into that
//! recipes/0000000000000000.boot     the boot plan
//! recipes/policy.json
//! ```

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use forelink_model::{Policy, Recipe, StartId, StartKey, WorkloadProfile};
use serde::{Deserialize, Serialize};

use crate::directory::{CacheDirectory, ReadError, Versioned, WriteMode, parse_hex};
use crate::locks::{Lock, LockAttempt, Locks};

pub(crate) const DIRECTORY: &str = "recipes";
const POLICY_PATH: &str = "recipes/policy.json";
const BOOT_PLAN_PATH: &str = "recipes/0000000000000000.boot";
const BOOT_PLAN_FORMAT: u32 = 1;
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct UserData<'a>(pub(crate) &'a CacheDirectory);

/// The names in `recipes/`.
#[derive(Default)]
pub struct RecipeListing {
    pub recipe_ids: Vec<StartId>,
    pub profile_ids: HashSet<StartId>,
    pending_paths: HashMap<StartId, Vec<PathBuf>>,
}

#[derive(Default, Serialize, Deserialize)]
struct BootPlan {
    /// The paths of recipes, in the order of their first starts.
    recipes: Vec<PathBuf>,
}

fn get_recipe_path(id: StartId) -> PathBuf {
    format!("{DIRECTORY}/{id}.json").into()
}

fn get_profile_path(id: StartId) -> PathBuf {
    format!("{DIRECTORY}/{id}.learned").into()
}

/// Returns the id and the extension.
fn parse_name(name: &str) -> Option<(StartId, &str)> {
    let (stem, extension) = name.split_once('.')?;
    Some((StartId(parse_hex(stem)?), extension))
}

impl UserData<'_> {
    pub fn list(&self) -> Result<RecipeListing> {
        let mut listing = RecipeListing::default();
        for (name, _) in self.0.list(Path::new(DIRECTORY))? {
            match parse_name(&name) {
                Some((id, "json")) => listing.recipe_ids.push(id),
                Some((id, "learned")) => drop(listing.profile_ids.insert(id)),
                Some((id, rest)) if rest.strip_suffix(".pending").and_then(parse_hex).is_some() => {
                    let paths = listing.pending_paths.entry(id).or_default();
                    paths.push(Path::new(DIRECTORY).join(&name));
                    listing.profile_ids.insert(id);
                }
                _ => {}
            }
        }
        Ok(listing)
    }

    pub fn read_recipe(&self, id: StartId) -> Result<Option<Recipe>, ReadError> {
        Ok(self.0.read_json(&get_recipe_path(id), Recipe::FORMAT)?.map(|(recipe, _)| recipe))
    }

    /// Returns the recipe for the working directory of `key`, or else the general one.
    pub fn find_recipe(&self, key: &StartKey) -> Result<Option<(StartId, Recipe)>, ReadError> {
        let directory_id = key.get_directory().map(|_| key.get_directory_id());
        for id in directory_id.into_iter().chain([key.get_general_id()]) {
            if let Some(recipe) = self.read_recipe(id)? {
                return Ok(Some((id, recipe)));
            }
        }
        Ok(None)
    }

    /// Returns whether the recipe's file is public, or `None` if it is absent.
    pub fn is_recipe_public(&self, id: StartId) -> Option<bool> {
        let status = self.0.path().join(get_recipe_path(id)).symlink_metadata().ok()?;
        Some(status.mode() & libc::S_IROTH != 0)
    }

    /// An existing recipe stays as it is unless `replaces` is set.
    pub fn write_recipe(
        &self,
        id: StartId,
        recipe: &Recipe,
        is_public: bool,
        replaces: bool,
    ) -> Result<()> {
        self.read_recipe(id)?;
        let bytes =
            serde_json::to_vec_pretty(&Versioned { format: Recipe::FORMAT, value: recipe })?;
        let mode = if replaces { WriteMode::Synced } else { WriteMode::CreateOnly };
        self.0.write(&get_recipe_path(id), &bytes, is_public, mode)
    }

    pub fn remove_recipe(&self, id: StartId) -> Result<()> {
        self.0.remove(&get_recipe_path(id))
    }

    /// Does not see pending profiles, which only a [`RecipeListing`] finds.
    pub fn has_profile(&self, id: StartId) -> bool {
        self.0.path().join(get_profile_path(id)).symlink_metadata().is_ok()
    }

    /// Returns the start's profile, merged with the pending ones in `listing`.
    pub fn read_profile(
        &self,
        id: StartId,
        listing: &RecipeListing,
    ) -> Result<Option<WorkloadProfile>, ReadError> {
        let mut merged: Option<WorkloadProfile> = None;
        let pending_paths = listing.pending_paths.get(&id).into_iter().flatten();
        for path in [&get_profile_path(id)].into_iter().chain(pending_paths) {
            if let Some((profile, _)) = self.0.read_json(path, WorkloadProfile::FORMAT)? {
                match &mut merged {
                    Some(merged) => merged.merge(&profile),
                    None => merged = Some(profile),
                }
            }
        }
        Ok(merged)
    }

    /// Merges `run` into the start's profile. If that is locked or unreadable, `run` is stored as a
    /// pending profile. Returns how many `dlopen` sequences were dropped.
    pub fn add_profile(&self, id: StartId, run: &WorkloadProfile) -> Result<usize> {
        // It tells which files the user's workloads read, so it is private.
        let write = |path: &Path, profile: &WorkloadProfile| {
            let versioned = Versioned { format: WorkloadProfile::FORMAT, value: profile };
            self.0.write(path, &serde_json::to_vec(&versioned)?, false, WriteMode::Synced)?;
            Ok(profile.dropped_sequence_count)
        };
        let (lock, listing) = (self.lock(), self.list()?);
        let (Ok(_), Ok(stored)) = (&lock, self.read_profile(id, &listing)) else {
            let name = format!("{id}.{:016x}.pending", fastrand::u64(..));
            return write(&Path::new(DIRECTORY).join(name), run);
        };
        let mut profile = stored.unwrap_or_default();
        profile.merge(run);
        let dropped_count = write(&get_profile_path(id), &profile)?;
        self.remove_pending_profiles(id, &listing)?;
        Ok(dropped_count)
    }

    pub fn remove_profile(&self, id: StartId, listing: &RecipeListing) -> Result<()> {
        self.remove_pending_profiles(id, listing)?;
        self.0.remove(&get_profile_path(id))
    }

    fn remove_pending_profiles(&self, id: StartId, listing: &RecipeListing) -> Result<()> {
        listing.pending_paths.get(&id).into_iter().flatten().try_for_each(|it| self.0.remove(it))
    }

    pub fn read_policy(&self) -> Result<Policy, ReadError> {
        let stored = self.0.read_json(Path::new(POLICY_PATH), Policy::FORMAT)?;
        Ok(stored.map(|(policy, _)| policy).unwrap_or_default())
    }

    /// `update` changes the policy, and returns whether the result may be public.
    pub fn update_policy(&self, update: impl FnOnce(&mut Policy) -> bool) -> Result<()> {
        self.0.create()?;
        // After a timeout the last writer wins, as it would have for the same field anyway.
        let _lock = self.lock();
        let mut policy = self.read_policy()?;
        let is_public = update(&mut policy);
        let bytes =
            serde_json::to_vec_pretty(&Versioned { format: Policy::FORMAT, value: &policy })?;
        self.0.write(Path::new(POLICY_PATH), &bytes, is_public, WriteMode::Synced)
    }

    /// Returns the starts of the boot plan, in order.
    pub fn read_boot_plan(&self) -> Result<Vec<StartId>, ReadError> {
        let stored = self.0.read_json::<BootPlan>(Path::new(BOOT_PLAN_PATH), BOOT_PLAN_FORMAT)?;
        let paths = stored.map(|(plan, _)| plan.recipes).unwrap_or_default();
        Ok(paths.iter().filter_map(|it| Some(parse_name(it.file_name()?.to_str()?)?.0)).collect())
    }

    /// Only the first occurrence of each start is kept.
    pub fn update_boot_plan(&self, update: impl FnOnce(&mut Vec<StartId>)) -> Result<()> {
        let _lock = self.lock()?;
        let (mut ids, mut seen) = (self.read_boot_plan()?, HashSet::new());
        update(&mut ids);
        ids.retain(|&id| seen.insert(id));
        let plan = BootPlan { recipes: ids.into_iter().map(get_recipe_path).collect() };
        let bytes =
            serde_json::to_vec_pretty(&Versioned { format: BOOT_PLAN_FORMAT, value: &plan })?;
        self.0.write(Path::new(BOOT_PLAN_PATH), &bytes, true, WriteMode::Synced)
    }

    pub fn remove_policy_and_boot_plan(&self) -> Result<()> {
        [POLICY_PATH, BOOT_PLAN_PATH].iter().try_for_each(|path| self.0.remove(Path::new(path)))
    }

    /// Removes what killed writers left, and the directory if it is then empty.
    pub fn remove_leftovers(&self) -> Result<()> {
        self.0.remove_abandoned_files(Path::new(DIRECTORY))?;
        self.0.prune(Path::new(DIRECTORY));
        Ok(())
    }

    /// Returns `None` where the file system has no locks.
    fn lock(&self) -> Result<Option<Lock>> {
        self.0.create()?;
        match Locks(self.0).lock_user_data(LOCK_TIMEOUT) {
            LockAttempt::Acquired(lock) => Ok(Some(lock)),
            LockAttempt::Unavailable => Ok(None),
            LockAttempt::Busy => bail!(
                "another forelink has locked {} for {} s; resume or end it, and try again",
                self.0.path().display(),
                LOCK_TIMEOUT.as_secs()
            ),
        }
    }
}
