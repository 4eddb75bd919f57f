//! The runtime's two installed forms: the loader's copy, with all that `enable` and `disable`
//! change, and the auditor file that `run` uses.

mod apparmor;
mod copy;
mod files;
mod image;
mod link;
mod lock;
mod paths;
mod units;

pub use image::{RUNTIME, auditor_bytes, get_runtime_build, launch_if_prepared, runtime_code};
pub use link::{State, disable, enable, glibc_library, list_written_paths, state};
pub use lock::lock_file;
pub use units::{
    LEARNING_UNIT, cancel_boot_learning, install_prefetch_unit, is_read_only_error,
    mark_current_boot, remove_learning_unit, remove_units, schedule_boot_learning,
};
