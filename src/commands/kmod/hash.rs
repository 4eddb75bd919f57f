//! `forelink kmod hash`: the tables that the patched kernel reads.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, Args};
use forelink_kmod::hash::{self, Bindings, Hashed, Method};
use forelink_kmod::{Kernel, Tree};
use serde::Serialize;

use super::rewrite::{Rewrite, Written};
use crate::output::progress;

#[derive(Args)]
#[command(mut_args(default_directories_for_fill))]
#[command(after_help = "Examples, in the kernel's build directory:
  release=$(make -s kernelrelease)
  forelink kmod hash --kernel vmlinux --out root/lib/modules/$release staged/lib/modules/$release
  forelink kmod hash --kernel vmlinux --fill --method perfect

Run it after `kmod optimize` or `kmod preresolve`, which change the imports.")]
pub struct Hash {
    #[command(flatten)]
    rewrite: Rewrite,
    /// Write the kernel's own table into the vmlinux, in place; the kernel's build does this
    #[arg(long, conflicts_with_all = ["no_direct_binding", "signatures"])]
    fill: bool,
    /// simple, sysv, gnu or perfect [default: that of the kernel's table, or else gnu]
    #[arg(long)]
    method: Option<Method>,
    /// Do not record which module exports each import
    #[arg(long)]
    no_direct_binding: bool,
}

/// [`Rewrite`] needs a value for both directories, which `--fill` then never reads.
fn default_directories_for_fill(argument: Arg) -> Arg {
    if !["out", "modules"].contains(&argument.get_id().as_str()) {
        return argument;
    }
    let optional = argument.required(false).required_unless_present("fill");
    optional.conflicts_with("fill").default_value_if("fill", "true", "-")
}

#[derive(Serialize)]
struct Report {
    method: Method,
    #[serde(flatten)]
    written: Written<Hashed>,
}

impl Hash {
    pub fn execute(self) -> Result<ExitCode> {
        let Rewrite { kernel, format, .. } = &self.rewrite;
        if self.fill {
            format.print(&hash::fill(kernel, self.method)?, |filled| {
                let (method, path) = (filled.method.name(), kernel.display());
                format!(
                    "{path}: {method} table of {} exports, {} bytes",
                    filled.exports, filled.bytes
                )
            })?;
        } else {
            format.print(&self.hash_modules()?, render)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn hash_modules(&self) -> Result<Report> {
        let tree = Tree::scan(&self.rewrite.modules)?;
        let kernel = Kernel::open(&self.rewrite.kernel)?;
        let kernel_method = hash::kernel_method(&kernel)?;
        let method = self.method.unwrap_or(kernel_method);
        let mut bindings = Bindings::default();
        if !self.no_direct_binding {
            let bar = progress("Reading exports", tree.modules().len());
            bindings = hash::bindings(&kernel, &tree, |_| bar.inc(1))?;
            bar.finish_and_clear();
        }
        let written = self
            .rewrite
            .run(&kernel, &tree, |module| hash::add_tables(module, method, &bindings))?;
        Ok(Report { method, written })
    }
}

fn render(Report { method, written }: &Report) -> String {
    written.summary(&format!(
        "Exports in {} tables: {}\nImports hashed: {}; bound directly: {}",
        method.name(),
        written.total(|module| module.exports),
        written.total(|module| module.imports),
        written.total(|module| module.bound)
    ))
}
