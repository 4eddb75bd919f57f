//! `forelink kmod explain`: what was done to a module, and which kernel it fits.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use forelink_kmod::digest::Digest;
use forelink_kmod::explain::Explanation;
use forelink_kmod::optimize::Optimized;
use forelink_kmod::record::{Mode, Record};
use forelink_kmod::{Kernel, Tree};

use crate::output::{Format, in_parallel};

#[derive(Args)]
pub struct Explain {
    /// Also check that the modules fit this vmlinuz or vmlinux, and exit with 1 if one does not
    #[arg(long, value_name = "IMAGE")]
    kernel: Option<PathBuf>,
    /// Module files, or directories of them
    #[arg(value_name = "MODULE", required = true)]
    modules: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Explain {
    pub fn execute(self) -> Result<ExitCode> {
        let kernel = self.kernel.as_deref().map(Kernel::open).transpose()?;
        let mut paths = Vec::new();
        for path in self.modules {
            if path.is_dir() {
                let tree = Tree::scan(&path)?;
                for link in tree.list_unfollowed_links() {
                    eprintln!("forelink: link not followed: {link}");
                }
                paths.extend(
                    tree.modules()
                        .iter()
                        .map(|module| (path.join(module), tree.get_source(module).to_owned())),
                );
            } else {
                paths.push((path.clone(), path));
            }
        }
        let all = in_parallel("Reading", &paths, |(path, source)| {
            Explanation::of(path, source, kernel.as_ref())
        });
        let mut all = all.into_iter().collect::<Result<Vec<_>>>()?;
        if let Some(kernel) = &kernel {
            Explanation::check_dependencies(&mut all, kernel);
        }
        self.format.print(&all, |all| all.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
        let misfit = all.iter().any(|module| module.misfit.is_some());
        Ok(if misfit { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn describe(module: &Explanation) -> String {
    let mut text = format!("{}\n", module.path);
    let mut line = |label: &str, value: &str| _ = writeln!(text, "  {label:13}{value}");
    line("built for", module.vermagic.as_deref().unwrap_or("no kernel: it has no vermagic"));
    match &module.signature {
        Some(signer) => {
            let digest = signer.digest.map_or("another digest", Digest::name);
            line(
                "signature",
                &format!("{}, {digest}", signer.issuer.as_deref().unwrap_or("by key id")),
            );
        }
        None => line("signature", "none"),
    }
    match &module.optimized {
        Some(Optimized {
            symbols_dropped,
            trace_enums_applied,
            unwind_table_sorted,
            skipped,
            ..
        }) => {
            let done = format!(
                "{symbols_dropped} symbols dropped, {trace_enums_applied} trace enums applied"
            );
            line(
                "optimized",
                &(done + if *unwind_table_sorted { ", unwind table sorted" } else { "" }),
            );
            skipped
                .iter()
                .for_each(|skip| line("skipped", &format!("{}: {}", skip.pass, skip.reason)));
        }
        None => line("optimized", "no"),
    }
    match &module.preresolved {
        Some(record) => {
            let how = match record.mode {
                Mode::Anchor => "through an anchor",
                Mode::Absolute => "to absolute addresses",
            };
            line("preresolved", &format!("{}, {how}", counts(record)));
            let guard = match module.sentinels {
                0 => "which the patched kernel checks".to_owned(),
                count => format!("by a sample of {count} addresses, which another build can pass"),
            };
            line("tied to", &format!("build id {}, {guard}", record.build_id));
        }
        None => line("preresolved", "no"),
    }
    if let Some(method) = module.hashed {
        line("hash tables", method.name());
    }
    let Explanation { symbols, imports, trace_enums, .. } = module;
    line(
        "left to load",
        &format!("{symbols} symbols, {imports} look-ups, {trace_enums} trace enums"),
    );
    match (&module.misfit, module.fits) {
        (Some(misfit), _) => line("fits", &format!("no: {misfit}")),
        (None, Some(_)) => line("fits", "yes"),
        (None, None) => {}
    }
    text
}

/// Such as `104/104 fully preresolved`.
pub fn counts(record: &Record) -> String {
    let imports = u64::from(record.from_kernel) + u64::from(record.from_modules);
    let left: Vec<String> = [
        (record.from_modules, "from other modules"),
        (record.from_kernel.saturating_sub(record.resolved), "left for the kernel"),
    ]
    .iter()
    .filter(|(count, _)| *count > 0)
    .map(|(count, kind)| format!("{count} {kind}"))
    .collect();
    if left.is_empty() {
        format!("{imports}/{imports} fully preresolved")
    } else {
        format!("{}/{imports} preresolved ({})", record.resolved, left.join(", "))
    }
}
