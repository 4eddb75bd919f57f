//! What the user asked for: a recipe for each start, and a policy for the cache.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::start_key::StartKey;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PrepareMode {
    #[default]
    Snapshot,
    /// A snapshot with one library layout for all starts.
    Fixed,
    /// Bindings, which are valid wherever the files have the same content, and no snapshot.
    Portable,
}

/// What created a recipe. Only an explicit one holds a choice that no later command would repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Explicit,
    /// `prepare --all`, or a `refresh` after it.
    AllPolicy,
    /// `run`, `learn` or `bench`.
    FirstRun,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "RecipeFields", into = "RecipeFields")]
pub struct Recipe {
    pub key: StartKey,
    pub mode: PrepareMode,
    pub origin: Origin,
    /// Whether it was portable once, and so keeps bindings for when its snapshot is stale.
    pub keeps_bindings: bool,
    /// The fingerprint of the program's own loader, which the user has chosen to run.
    pub trusted_loader: Option<String>,
    /// The entry files that a recipe of format 1 lists. Manifests replace them at the next build.
    pub legacy_entries: Vec<PathBuf>,
}

impl Recipe {
    pub const FORMAT: u32 = 2;

    pub fn new(key: StartKey, mode: PrepareMode, origin: Origin) -> Recipe {
        Recipe {
            key,
            mode,
            origin,
            keeps_bindings: false,
            trusted_loader: None,
            legacy_entries: Vec::new(),
        }
    }
}

/// The JSON form of both formats. Format 2 adds `first_run` and has no `entries`.
#[derive(Serialize, Deserialize)]
struct RecipeFields {
    #[serde(flatten)]
    key: StartKey,
    fixed: bool,
    #[serde(default)]
    portable: bool,
    #[serde(default)]
    keeps_bindings: bool,
    #[serde(default)]
    automatic: bool,
    #[serde(default)]
    first_run: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trusted_loader: Option<String>,
    #[serde(default, skip_serializing)]
    entries: Vec<PathBuf>,
}

impl From<RecipeFields> for Recipe {
    fn from(fields: RecipeFields) -> Recipe {
        let mode = match (fields.portable, fields.fixed) {
            (true, _) => PrepareMode::Portable,
            (false, true) => PrepareMode::Fixed,
            (false, false) => PrepareMode::Snapshot,
        };
        let origin = match (fields.automatic, fields.first_run) {
            (true, _) => Origin::AllPolicy,
            (false, true) => Origin::FirstRun,
            (false, false) => Origin::Explicit,
        };
        let RecipeFields { key, keeps_bindings, trusted_loader, entries, .. } = fields;
        Recipe { key, mode, origin, keeps_bindings, trusted_loader, legacy_entries: entries }
    }
}

impl From<Recipe> for RecipeFields {
    fn from(recipe: Recipe) -> RecipeFields {
        RecipeFields {
            key: recipe.key,
            fixed: recipe.mode == PrepareMode::Fixed,
            portable: recipe.mode == PrepareMode::Portable,
            keeps_bindings: recipe.keeps_bindings,
            automatic: recipe.origin == Origin::AllPolicy,
            first_run: recipe.origin == Origin::FirstRun,
            trusted_loader: recipe.trusted_loader,
            entries: recipe.legacy_entries,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// The size limit for all entries, in bytes.
    pub limit: u64,
    /// The mode and variables of the last `prepare --all`. `refresh` applies them to new programs.
    pub all: Option<Recipe>,
}

impl Policy {
    pub const FORMAT: u32 = 1;
}

impl Default for Policy {
    fn default() -> Policy {
        Policy { limit: 256 << 20, all: None }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn each_mode_and_origin_survives_a_round_trip_through_json() {
        let program = OsString::from_vec(b"/bin/\xff\n".to_vec()).into();
        let key =
            StartKey { program, variables: vec!["LD_BIND_NOW=1".into()], directory: "/".into() };
        for mode in [PrepareMode::Snapshot, PrepareMode::Fixed, PrepareMode::Portable] {
            for origin in [Origin::Explicit, Origin::AllPolicy, Origin::FirstRun] {
                let recipe = Recipe::new(key.clone(), mode, origin);
                let json = serde_json::to_string(&recipe).unwrap();
                assert_eq!(serde_json::from_str::<Recipe>(&json).unwrap(), recipe);
            }
        }
    }
}
