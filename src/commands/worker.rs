//! The process that `run` starts in the background.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_engine::{Circumstances, Worker as EngineWorker};
use forelink_store::Store;
use nix::errno::Errno;
use nix::unistd::Pid;

use crate::launcher::isolate;

/// Prepare what starts through `run` have asked for. `run` starts this by itself
#[derive(Args)]
#[command(after_help = "Example:\n  forelink worker ~/.cache/forelink")]
pub struct Worker {
    cache: PathBuf,
    /// Go on for as long as this process exists
    #[arg(long, value_name = "PID")]
    job: Option<i32>,
    #[arg(long, hide = true)]
    circumstances: Option<u64>,
}

impl Worker {
    pub fn execute(self) -> Result<ExitCode> {
        let mut store = Store::new(&std::path::absolute(&self.cache)?);
        store.directory.forbid_creation();
        let store = &store;
        forelink_record::execute_private_copies();
        store.check_trust()?;
        let circumstances = self.circumstances.map_or_else(Circumstances::read, Circumstances);
        let exists = |pid| nix::sys::signal::kill(Pid::from_raw(pid), None) != Err(Errno::ESRCH);
        EngineWorker { store, circumstances, isolate: &isolate, ignores_delays: false }
            .serve(|| self.job.is_some_and(exists) && store.path().exists())?;
        Ok(ExitCode::SUCCESS)
    }
}
