//! Decides hit or miss, for the runtime and for the commands alike.

#![no_std]

#[cfg(test)]
extern crate std;

pub mod activity;
pub mod arch;
mod chunks;
mod conditions;
mod directories;
pub mod file_systems;
mod files;
pub mod launch;
mod lookup;
pub mod prefetch;
pub mod process_status;
pub mod seal;
mod search_path;
pub mod start;
pub mod system;
#[cfg(test)]
mod tests;
pub mod threads;
mod variables;

pub use chunks::read_chunks;
pub use conditions::{
    check_call_result, check_conditions, check_conditions_with, check_debugger, check_layout,
    check_path, count_paths,
};
pub use directories::digest_listing;
pub use files::{FileValidator, digest_file};
pub use lookup::{Entry, PATH_LIMIT, ProgramDirectory, SnapshotPrefix, get_entry_path, is_trusted};
pub use search_path::{SearchPath, find_system_owner};
