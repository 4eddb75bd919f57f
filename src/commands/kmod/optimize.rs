//! `forelink kmod optimize` and `forelink kmod preresolve`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_kmod::optimize::{Edit, Optimizer, Skipped};
use forelink_kmod::preresolve::Preresolver;
use forelink_kmod::{Kernel, Tree};

use super::explain::counts;
use super::rewrite::{Rewrite, Written};

#[derive(Args)]
pub struct Optimize {
    #[command(flatten)]
    rewrite: Rewrite,
    /// Keep the names of local variables and trampolines, for later live patches and debuggers
    #[arg(long)]
    keep_data_symbols: bool,
}

impl Optimize {
    pub fn execute(self, preresolve: bool) -> Result<ExitCode> {
        let tree = Tree::scan(&self.rewrite.modules)?;
        let kernel = Kernel::open(&self.rewrite.kernel)?;
        let preresolver = preresolve.then(|| Preresolver::new(&kernel)).transpose()?;
        let optimizer = Optimizer::new(&kernel, self.keep_data_symbols, &tree.live_patches());
        let written = self
            .rewrite
            .run(&kernel, &tree, |module| optimizer.optimize(module, preresolver.as_ref()))?;
        self.rewrite.format.print(&written, render)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn render(written: &Written<Edit>) -> String {
    let mut text = String::new();
    let mut skipped: BTreeMap<&Skipped, Vec<&str>> = BTreeMap::new();
    for module in &written.modules {
        let Some(Edit { optimized, preresolved }) = &module.edit else { continue };
        let name = module.path.rsplit('/').next().unwrap_or_default();
        if let Some(record) = preresolved {
            _ = writeln!(text, "{name} {}", counts(record));
        }
        optimized.skipped.iter().for_each(|skip| skipped.entry(skip).or_default().push(name));
    }
    for (Skipped { pass, reason }, names) in skipped {
        let (shown, rest) = names.split_at(names.len().min(3));
        let rest =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        _ = writeln!(text, "Skipped {pass} for {}{rest}: {reason}", shown.join(", "));
    }
    let symbols = written.total(|edit| edit.optimized.symbols_dropped);
    let enums = written.total(|edit| edit.optimized.trace_enums_applied);
    text + &written.summary(&format!("Symbols dropped: {symbols}; trace enums applied: {enums}"))
}
