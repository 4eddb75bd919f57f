//! From a program, a loader and a machine to the bytes of cache entries, and from stored entries to
//! their status. This crate writes no file.

pub mod arch;
mod bind;
mod build;
mod caches;
mod cost;
mod elf;
mod entry;
mod executable;
mod file_system;
mod host;
mod inputs;
mod inspect;
mod library_cache;
mod loader;
mod loaders;
mod machine;
mod plans;
mod program;
mod record;
mod seal;
mod simulated_start;
mod snapshots;
mod syscall;
mod traced;
pub mod trial;
mod visibility;

use std::fmt;

pub use bind::{
    DlopenCall, build_bindings, build_dlopen_bindings, digest_bindings, digest_stored_bindings,
    inspect_bindings, inspect_dlopen_bindings, maps, merge_bindings,
};
pub use caches::{get_search_path, get_trusted_user};
pub use cost::{
    INHERIT_MS, LAUNCH_MS, LinkWork, LoaderCost, StartCost, estimate_start_cost, loader_cost,
};
pub use entry::{BuildFailure, BuiltEntry, EntryStatus, is_open_for_writing, run_in_directory};
pub use executable::execute_private_copies;
pub use host::{filter_loader_variables, get_machine_digest};
pub use inputs::identity;
pub use inspect::{SnapshotDetails, inspect_snapshot, peek_stat_call};
pub use library_cache::Latest as LatestLibraryCache;
pub use loader::Loader;
pub use loaders::{LoaderRegistry, LoaderTrust};
pub use machine::{MAX_PROFILE_SIZE, Machine};
pub use plans::{
    PagePlans, PlanSize, PlanSource, StoredPlan, build_page_plans, compute_fingerprint,
    find_page_plan, get_plan_paths, remove_linking_pages,
};
pub use program::{Program, find_command, follow_scripts, open as open_regular_file};
pub use seal::{SealedName, SealedSnapshot, seal_snapshot};
pub use snapshots::{
    Revalidation, build_snapshot, compare_snapshot, list_snapshot_files, matches_patch_name,
    revalidate_snapshot,
};
pub use visibility::VisibilityChecker;

/// Why forelink leaves a program to the stock loader. Unlike any other error, it stays true until
/// one of the program's files changes.
#[derive(Debug)]
pub struct Declined(pub String);

impl fmt::Display for Declined {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Declined {}

/// Returns [`Declined`] with a formatted reason.
macro_rules! decline {
    ($($reason:tt)*) => { return Err($crate::Declined(format!($($reason)*)).into()) };
}
pub(crate) use decline;
