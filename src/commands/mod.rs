//! One module for each command.

mod bench;
mod boot;
mod cache;
mod common;
mod coverage;
mod enable;
mod explain;
mod image;
mod kmod;
mod learn;
mod loads;
mod manuals;
mod order;
mod prefetch;
mod prepare;
mod run;
mod stats;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    Run(run::Run),
    Prepare(prepare::Prepare),
    Enable(enable::Enable),
    Disable(enable::Disable),
    Learn(learn::Learn),
    Prefetch(prefetch::Prefetch),
    Explain(explain::Explain),
    Bench(bench::Bench),
    Status(cache::Status),
    Stats(stats::Stats),
    Verify(cache::Verify),
    Refresh(cache::Refresh),
    Clean(cache::Clean),
    Machine(image::Machine),
    Seal(image::Seal),
    Check(image::Check),
    Order(order::Arguments),
    /// Rewrite kernel modules so that they load faster
    #[command(subcommand)]
    Kmod(kmod::Kmod),
    /// Analyse the kernel's boot
    #[command(subcommand)]
    Boot(boot::Boot),
    Manuals(manuals::Manuals),
    #[command(hide = true)]
    Worker(worker::Worker),
}

impl Command {
    pub fn execute(self) -> Result<ExitCode> {
        match self {
            Self::Run(_) => {
                anyhow::bail!("usage: forelink run [--require] [--inherit] -- PROG ARGS...")
            }
            Self::Prepare(command) => command.execute(),
            Self::Enable(command) => command.execute(),
            Self::Disable(command) => command.execute(),
            Self::Learn(command) => command.execute(),
            Self::Prefetch(command) => command.execute(),
            Self::Explain(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Status(command) => command.execute(),
            Self::Stats(command) => command.execute(),
            Self::Worker(command) => command.execute(),
            Self::Verify(command) => command.execute(),
            Self::Refresh(command) => command.execute(),
            Self::Clean(command) => command.execute(),
            Self::Machine(command) => command.execute(),
            Self::Seal(command) => command.execute(),
            Self::Check(command) => command.execute(),
            Self::Order(arguments) => arguments.execute(),
            Self::Kmod(command) => command.execute(),
            Self::Boot(command) => command.execute(),
            Self::Manuals(command) => command.execute(),
        }
    }
}
