//! Answers zero when the loader reads the clock, because it keeps timings in its data.
//!
//! In a program's first recording the processor faults on each read. That setting changes at every
//! switch between tracer and tracee, which in a virtual machine costs more than the switch itself.
//! So the later recordings have breakpoints where the first one faulted. A read anywhere else would
//! leave a word that nothing explains.

use std::collections::BTreeSet;

use anyhow::Result;
use forelink_trace::arch::{BREAKPOINT_ADVANCE, Registers};
use forelink_trace::{Breakpoint, Tracee};

use crate::arch;

pub struct Clock {
    /// Offsets in the loader.
    pub reads: BTreeSet<u64>,
    loader: u64,
    breakpoints: Vec<Breakpoint>,
}

impl Clock {
    pub fn watch(tracee: &Tracee, loader: u64, known: Option<&BTreeSet<u64>>) -> Result<Clock> {
        let reads = known.cloned().unwrap_or_default();
        let breakpoints = reads.iter().map(|offset| tracee.set_breakpoint(loader + offset));
        Ok(Clock { breakpoints: breakpoints.collect::<Result<_>>()?, reads, loader })
    }

    /// False if the fault, which is in the loader, is something else.
    pub fn answer_fault(&mut self, tracee: &Tracee, registers: &mut Registers) -> Result<bool> {
        let offset = registers.pc() - self.loader;
        let is_read = arch::skip_clock_read(tracee, registers)?;
        self.reads.extend(is_read.then_some(offset));
        Ok(is_read)
    }

    /// False if the trap is something else.
    pub fn answer_trap(&self, tracee: &Tracee, registers: &mut Registers) -> Result<bool> {
        let address = registers.pc() - BREAKPOINT_ADVANCE;
        let Some(breakpoint) = self.breakpoints.iter().find(|it| it.address == address) else {
            return Ok(false);
        };
        tracee.clear_breakpoint(breakpoint)?;
        registers.set_pc(address);
        let is_read = arch::skip_clock_read(tracee, registers)?;
        tracee.set_breakpoint(address).and(Ok(is_read))
    }
}
