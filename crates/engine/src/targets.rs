//! From the names on a command line to programs and recipes.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forelink_model::{Recipe, StartId};
use forelink_record::{find_command, follow_scripts};
use forelink_store::Store;

use crate::collection::Inventory;
use crate::context::get_current_key;

/// Returns the ELF program behind `name`, and whether `name` is a script.
pub fn resolve_program(name: &OsStr) -> Result<(PathBuf, bool)> {
    let path = find_command(name).context("no such program in PATH")?;
    let (program, inserted_count) = follow_scripts(&path)?;
    Ok((program, inserted_count != 0))
}

/// Returns `name` if it is a directory, and not also a command in `PATH`.
pub fn resolve_directory(name: &OsStr) -> Option<&Path> {
    let path = Path::new(name);
    (path.is_dir() && find_command(name).is_none_or(|command| command == path)).then_some(path)
}

fn get_real_path(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}

pub struct Selection<'a> {
    pub recipes: Vec<(StartId, &'a Recipe)>,
    /// The recipes of named programs that cannot be read.
    pub unreadable_ids: Vec<StartId>,
}

/// Selects the recipes of the programs and directories in `names`, or all without names.
pub fn select_recipes<'a>(
    store: &Store,
    inventory: &'a Inventory,
    names: &[OsString],
) -> Result<Selection<'a>> {
    let mut recipes = inventory.list_recipes();
    if names.is_empty() {
        return Ok(Selection { recipes, unreadable_ids: Vec::new() });
    }
    let real_paths: Vec<_> = recipes.iter().map(|(_, it)| get_real_path(&it.key.program)).collect();
    let (mut is_selected, mut unreadable_ids) = (vec![false; recipes.len()], Vec::new());
    for name in names {
        let resolved = resolve_program(name).ok().map(|(program, _)| program);
        let path = resolved.clone().unwrap_or(name.into());
        let (real_path, mut is_found) = (get_real_path(&path), false);
        for (index, candidate) in real_paths.iter().enumerate() {
            // An absent program cannot be found in PATH, so its file name selects it.
            let is_absent_command = resolved.is_none()
                && recipes[index].1.key.program.file_name() == Some(name)
                && !candidate.exists();
            if candidate.starts_with(&real_path) || is_absent_command {
                (is_selected[index], is_found) = (true, true);
            }
        }
        let key = get_current_key(&path)?;
        for id in [key.get_general_id(), key.get_directory_id()] {
            if store.user_data().read_recipe(id).is_err() {
                unreadable_ids.push(id);
                is_found = true;
            }
        }
        let (cache, name) = (store.path().display(), name.display());
        ensure!(
            is_found,
            "{cache} holds nothing for {name}; `forelink status` lists what it holds"
        );
    }
    let mut is_selected = is_selected.into_iter();
    recipes.retain(|_| is_selected.next() == Some(true));
    Ok(Selection { recipes, unreadable_ids })
}
