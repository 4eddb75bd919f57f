//! Corrects a profile that was recorded while the stock loader did the linking.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use forelink_model::{StartKey, WorkloadProfile};

use crate::elf::ElfFile;
use crate::{Loader, inspect_snapshot};

/// Removes the symbol and relocation tables of the files that the snapshot of `key` maps, since a
/// start from it does not read them. A library that `dlopen` loads keeps its own.
pub fn remove_linking_pages(
    cache: &Path,
    key: &StartKey,
    loader: &Loader,
    profile: &mut WorkloadProfile,
) -> Result<()> {
    let Some(snapshot) = inspect_snapshot(cache, key, loader)?.1 else { return Ok(()) };
    let paths = snapshot.file_paths.iter().chain([&key.program]);
    let real_paths: HashSet<_> = paths.filter_map(|path| path.canonicalize().ok()).collect();
    for file in profile.files.iter_mut().filter(|it| it.is_code && real_paths.contains(&it.path)) {
        for extent in ElfFile::parse(Arc::new(crate::program::open(&file.path)?))?.linking_extents()
        {
            file.pages.remove(extent.offset..extent.offset.saturating_add(extent.length));
        }
    }
    Ok(())
}
