//! `forelink kmod`: kernel modules that load faster.

mod explain;
mod hash;
mod optimize;
mod rewrite;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use self::explain::Explain;
use self::optimize::Optimize;

fn example(command: &str) -> String {
    format!(
        "Example:
  release=$(uname -r)
  forelink kmod {command} --kernel /boot/vmlinuz-$release --drop-signatures \\
      --out root/lib/modules/$release /lib/modules/$release
  /sbin/depmod -b root $release"
    )
}

#[derive(Subcommand)]
#[command(after_help = example("optimize"))]
pub enum Kmod {
    /// Write a tree of modules that load faster on an unpatched kernel
    #[command(after_help = example("optimize"))]
    Optimize(Optimize),
    /// Optimize, and look up the kernel's symbols now if it has forelink's patches (x86-64)
    #[command(after_help = example("preresolve"))]
    Preresolve {
        #[command(flatten)]
        optimize: Optimize,
        /// Has no effect, since addresses are always absolute; accepted for existing scripts
        #[arg(long, hide = true)]
        absolute: bool,
    },
    /// Show what was done to a module and which kernel it fits
    #[command(after_help = "Example:
  forelink kmod explain --kernel /boot/vmlinuz-$(uname -r) root/lib/modules")]
    Explain(Explain),
    /// Write the hash tables that a kernel with forelink's patches reads
    Hash(hash::Hash),
}

impl Kmod {
    pub fn execute(self) -> Result<ExitCode> {
        forelink_kmod::memory::limit_thread_count()?;
        match self {
            Self::Hash(hash) => hash.execute(),
            Self::Optimize(optimize) => optimize.execute(false),
            Self::Explain(explain) => explain.execute(),
            Self::Preresolve { optimize, .. } => optimize.execute(true),
        }
    }
}
