//! ptrace: launch, breakpoints, system calls and memory.

pub mod arch;
mod conflict;
pub mod emulator;
mod follow;
mod launch;
mod observer;
mod proc;
mod restart;
mod signals;
mod sys;
mod tracee;
mod workload;

pub use launch::{launch, launch_bare};
pub use nix::{sys::signal::Signal, unistd::Pid};
pub use observer::{Observer, SyscallStop};
pub use proc::{ThreadStatus, read_maps};
pub use procfs_core::process::{MMPermissions, MMapPath, MemoryMap};
pub use restart::duplicate_descriptor;
pub use tracee::{Breakpoint, Stop, Tracee, parse_auxiliary_vector};
pub use workload::{Workload, follow, shell_status};
