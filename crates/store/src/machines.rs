//! The machine profiles that a cache was prepared for. They are user data.

use std::path::{Path, PathBuf};

use anyhow::Result;
use forelink_model::MachineProfile;

use crate::directory::{CacheDirectory, WriteMode, parse_hex};

const DIRECTORY: &str = "machines";

pub struct MachineStore<'a>(pub(crate) &'a CacheDirectory);

impl MachineStore<'_> {
    fn list_paths(&self) -> Result<Vec<PathBuf>> {
        let names = self.0.list(Path::new(DIRECTORY))?.into_iter().map(|(name, _)| name);
        let profiles = names.filter(|it| it.strip_suffix(".json").and_then(parse_hex).is_some());
        let mut paths: Vec<_> = profiles.map(|name| Path::new(DIRECTORY).join(name)).collect();
        paths.sort();
        Ok(paths)
    }

    /// Returns the absolute path and the content of each profile.
    pub fn read_all(&self) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let mut profiles = Vec::new();
        for path in self.list_paths()? {
            profiles.extend(self.0.read(&path)?.map(|(json, _)| (self.0.path().join(path), json)));
        }
        Ok(profiles)
    }

    pub fn write(&self, machine_digest: u64, profile: &MachineProfile) -> Result<()> {
        let path = format!("{DIRECTORY}/{machine_digest:016x}.json");
        self.0.write(path.as_ref(), &serde_json::to_vec(profile)?, true, WriteMode::Synced)
    }

    pub fn remove_all(&self) -> Result<()> {
        self.list_paths()?.iter().try_for_each(|path| self.0.remove(path))?;
        self.0.remove_abandoned_files(Path::new(DIRECTORY))?;
        self.0.prune(Path::new(DIRECTORY));
        Ok(())
    }
}
