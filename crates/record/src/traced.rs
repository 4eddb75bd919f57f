//! A child process under ptrace that cannot outlive its tracer.

use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use forelink_trace::{Signal, Tracee, emulator};
use nix::sys::signal::SigSet;

use crate::arch;

/// A loader that takes longer is taken to be stuck.
pub const SECONDS_ALLOWED: u32 = 120;

const UNWATCHABLE: &str = "cannot watch the loader; is ptrace forbidden here?";

fn set_alarm() -> std::io::Result<()> {
    SigSet::empty().thread_set_mask()?;
    // If the tracer died before it had set its options, the program would run.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    nix::unistd::alarm::set(SECONDS_ALLOWED);
    Ok(())
}

/// A process that is killed when this is dropped.
pub struct Traced(Tracee);

impl Traced {
    pub fn launch(command: &mut Command) -> Result<Traced> {
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(set_alarm) };
        let traced = forelink_trace::launch(command).map(Traced);
        if emulator::is_emulated() { traced } else { traced.context(UNWATCHABLE) }
    }

    /// With `traps_clock`, reading the clock faults.
    pub fn for_recording(program: &Path, traps_clock: bool) -> Result<Traced> {
        if emulator::is_emulated() {
            return Traced::launch(emulator::command(program).env_clear());
        }
        let set_up = || if traps_clock { set_alarm().and(arch::trap_clock()) } else { set_alarm() };
        // SAFETY: both only make system calls.
        unsafe { forelink_trace::launch_bare(program, set_up) }.map(Traced).context(UNWATCHABLE)
    }
}

impl Deref for Traced {
    type Target = Tracee;

    fn deref(&self) -> &Tracee {
        &self.0
    }
}

impl Drop for Traced {
    fn drop(&mut self) {
        self.0.kill();
    }
}
