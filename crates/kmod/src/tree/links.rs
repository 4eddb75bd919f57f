//! The targets of symbolic links in the output tree.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::scan::ExternalLink;

/// Returns the relative target by which `link` reaches `target`. Both are relative to the tree.
pub(super) fn get_internal_target(link: &Path, target: &Path) -> PathBuf {
    let directory = link.parent().unwrap_or(link);
    let shared_count = directory.iter().zip(target).take_while(|(a, b)| a == b).count();
    let parents = directory.iter().skip(shared_count).map(|_| "..".as_ref());
    let path: PathBuf = parents.chain(target.iter().skip(shared_count)).collect();
    if path.as_os_str().is_empty() { ".".into() } else { path }
}

/// Returns the target by which a link at the canonical path `output_link` resolves as `link` does.
/// That is the original target where possible, and otherwise an absolute path. `new_paths` do not
/// exist yet, but will.
pub(super) fn get_external_target(
    link: &ExternalLink,
    output_link: &Path,
    new_paths: &HashSet<PathBuf>,
) -> PathBuf {
    let old_path = join_target(&link.directory, &link.target);
    let new_path = join_target(output_link.parent().unwrap_or(output_link), &link.target);
    match &link.resolved_target {
        _ if old_path == new_path => link.target.clone(),
        Some(resolved_target) => resolved_target.clone(),
        None if new_path.exists() || new_paths.contains(&new_path) => old_path,
        None => link.target.clone(),
    }
}

/// Joins `target` to the canonical `directory`, which need not exist yet.
fn join_target(directory: &Path, target: &Path) -> PathBuf {
    let (mut path, mut remainder) = (directory.to_owned(), target);
    while let Ok(rest) = remainder.strip_prefix("..") {
        path.pop();
        remainder = rest;
    }
    path.join(remainder)
}
