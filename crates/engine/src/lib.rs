//! Brings a cache to a goal. For each start, `executor` asks the pure `planner` for the next action
//! until there is none, and the result is a row of the one [`Report`].

mod boot_learning;
mod clean;
mod collection;
mod context;
mod executor;
mod failures;
mod goals;
mod image;
mod launch;
mod learning;
mod migration;
mod parallel;
mod planner;
mod queries;
mod report;
mod runtimes;
mod scan;
mod search_path;
mod session;
mod statistics;
mod targets;
mod worker;

pub use boot_learning::{record_boot, store_boot_recording};
pub use clean::{CleanReport, CleanScope, clean_cache};
pub use context::{Context, get_current_key, get_system_store};
pub use failures::Circumstances;
pub use goals::{Goal, execute_goal, update_policy};
pub use image::{
    MachineReport, SealReport, Target, check_image, install_image_runtime, list_stored_targets,
    prepare_learned_starts, seal_image, store_targets,
};
pub use launch::{
    LaunchRequest, find_audit_variable, get_activity, has_failed_before, install_runtime,
    prepare_launch, record_launch_failure, use_existing_entry,
};
pub use learning::{
    LearnReport, LearnedStart, learn_dlopen_calls, learn_workload, list_cold_files,
};
pub use parallel::{ProgressFactory, map_in_parallel};
pub use planner::State;
pub use queries::{
    Explanation, explain_start, inspect_traced_calls, list_boot_starts, list_learned_calls,
};
pub use report::{Coverage, Report, Row, Skipped};
pub use runtimes::install_runtimes;
pub use search_path::{ServingStore, find_serving_store};
pub use statistics::{read_statistics, reset_statistics};
pub use targets::resolve_program;
pub use worker::Worker;
