//! Decides which system calls a start may make.
//!
//! A seccomp filter that lets the stock start through allows only what ld.so calls for this
//! program, with ld.so's `mmap` flags and protections. Every other call is optional: it is made
//! only if `/proc` reports no filter, or if the user has declared that the filter allows it.

use core::cell::{Cell, OnceCell};

use forelink_check::process_status::ProcessStatus;
use forelink_check::system::Kernel;
use forelink_format::StatCall;
use forelink_format::name::{OPTIONAL_CALLS_VARIABLE, declares_optional_calls};

use crate::stack::Stack;

pub struct CallPolicy {
    pub kernel: Kernel,
    is_declared: bool,
    status: OnceCell<ProcessStatus>,
    loader_calls_munmap: Cell<bool>,
}

impl CallPolicy {
    pub fn new(stat_call: StatCall, is_declared: bool) -> CallPolicy {
        let (status, loader_calls_munmap) = Default::default();
        CallPolicy { kernel: Kernel::new(stat_call), is_declared, status, loader_calls_munmap }
    }

    pub fn from_environment(stat_call: StatCall, stack: &Stack) -> CallPolicy {
        let value = stack.values(OPTIONAL_CALLS_VARIABLE).next().unwrap_or_default();
        CallPolicy::new(stat_call, declares_optional_calls(value))
    }

    /// The first call takes about 20 µs.
    pub fn get_status(&self) -> &ProcessStatus {
        self.status.get_or_init(|| ProcessStatus::read(&self.kernel))
    }

    pub fn allows_optional_calls(&self) -> bool {
        self.is_declared || self.get_status().is_unfiltered()
    }

    /// Returns how many seccomp filters the user's declaration covers, if there is one.
    pub fn get_declared_filter_count(&self) -> Option<u64> {
        self.is_declared.then(|| self.get_status().filter_count).flatten()
    }

    /// Notes that the stock start is certain to call `munmap`.
    pub fn allow_munmap(&self) {
        self.loader_calls_munmap.set(true);
    }

    pub fn allows_munmap(&self) -> bool {
        self.loader_calls_munmap.get() || self.allows_optional_calls()
    }
}
