//! What runs inside a starting process. [`start`] lists the stages.
//!
//! There is no libc, no allocator and no writable global here, and nothing relocates this code: a
//! pointer in a constant would be wrong, so the build refuses an image that has one.

#![no_std]

mod arch;
mod auditor;
mod bindings_file;
mod caches;
mod call_log;
mod copy;
#[cfg(feature = "image")]
mod entry;
mod handler;
mod hooks;
mod launch;
mod link_map;
mod loader;
mod memory;
mod output;
mod policy;
mod prefetch;
mod program;
mod relro;
mod remote;
mod replay;
mod restore;
mod run_handler;
mod scope;
mod settings;
mod stack;
mod start;
mod workspace;

pub use auditor::enter_as_auditor;
pub use copy::enter_from_kernel;
pub use launch::forelink_launch;
