//! A directory of modules, and rewriting it to another directory.

mod links;
mod output;
mod scan;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::Serialize;

use self::output::Output;
pub use self::scan::plain_name;
use self::scan::{Entry, Kind, Listing};
use crate::compatibility::{Interface, check_dependencies, check_module};
use crate::compression::{open_regular_file, read_expanded_file};
use crate::kernel::Kernel;
use crate::memory;
use crate::module::Module;
use crate::signature::{self, ChoiceNeeded, Signatures};

const ERRORS_SHOWN: usize = 5;

/// The contents of a directory such as `/lib/modules/RELEASE`. Paths are relative to it.
pub struct Tree {
    /// As the user gave it, for messages.
    root: PathBuf,
    listing: Listing,
    modules: Vec<PathBuf>,
    /// [`Entry::source`] for each of `modules`.
    sources: HashMap<PathBuf, PathBuf>,
}

/// What became of one module.
#[derive(Serialize)]
pub struct Outcome<T> {
    /// Relative to the new tree.
    pub path: String,
    /// `None` if the module was only decompressed, to keep its signature.
    #[serde(flatten)]
    pub edit: Option<T>,
}

impl Tree {
    pub fn scan(root: &Path) -> Result<Self> {
        let name = root.display();
        ensure!(root.is_dir(), "{name} is not a directory, such as /lib/modules/RELEASE");
        let listing = Listing::scan(root)?;
        let modules: Vec<_> = list_modules(&listing).map(|e| e.input_path.clone()).collect();
        ensure!(!modules.is_empty(), "there are no modules in {name}");
        let sources =
            list_modules(&listing).map(|e| (e.input_path.clone(), e.source.clone())).collect();
        Ok(Self { root: root.to_owned(), listing, modules, sources })
    }

    pub fn modules(&self) -> &[PathBuf] {
        &self.modules
    }

    /// Returns the links that may lead to modules which are not among [`Tree::modules`].
    pub fn list_unfollowed_links(&self) -> Vec<String> {
        let links = self.listing.dangling_links.iter().chain(&self.listing.ancestor_links);
        links.map(|link| self.root.join(link).display().to_string()).collect()
    }

    /// Returns the path to read `module` from, which must be one of [`Tree::modules`]. In a staged
    /// tree, the kernel would resolve an absolute link to another file.
    pub fn get_source(&self, module: &Path) -> &Path {
        &self.sources[module]
    }

    /// Reads one of [`Tree::modules`].
    pub fn open(&self, module: &Path) -> Result<Module> {
        Module::open(self.get_source(module))
    }

    /// The live patches among the modules. A module that cannot be read is left for
    /// [`Tree::rewrite`] to report.
    pub fn live_patches(&self) -> Vec<Module> {
        // Reading every module twice would double the time, and the kernel's own are no patches.
        let added = self.modules.par_iter().filter(|path| !path.starts_with("kernel"));
        let modules = added.filter_map(|path| self.open(path).ok());
        modules.filter(Module::is_live_patch).collect()
    }

    /// Writes the tree to `output_directory`, which must be absent or empty. Each module is checked
    /// against `kernel`, passed through `edit`, written uncompressed and reported to `on_progress`.
    /// On any error, nothing is written.
    pub fn rewrite<T: Send>(
        &self,
        output_directory: &Path,
        kernel: &Kernel,
        signatures: &Signatures,
        edit: impl Fn(&mut Module) -> Result<T> + Sync,
        on_progress: impl Fn(&Path) + Sync,
    ) -> Result<Vec<Outcome<T>>> {
        if let (Signatures::Sign(..), [link, ..]) = (signatures, &self.listing.ancestor_links[..]) {
            bail!(
                "{} links to a directory that contains the input, so the modules that depmod finds \
                 through it cannot be signed; remove the link",
                self.root.join(link).display()
            );
        }
        if let Some(paths) = &self.listing.collision {
            let [first, second] = paths.each_ref().map(|path| self.root.join(path));
            bail!(
                "{} and {} have the same name once modules are decompressed; remove one of them",
                first.display(),
                second.display()
            );
        }
        let output = Output::create(&self.listing, output_directory)?;
        let entries: Vec<&Entry> = list_modules(&self.listing).collect();
        let get_name = |entry: &Entry| self.root.join(&entry.input_path).display().to_string();

        // A missing choice about signatures concerns the whole tree, so it ends the run at once.
        let results = entries.par_iter().map(|entry| {
            let result = self.rewrite_module(entry, &output, kernel, signatures, &edit);
            on_progress(&entry.input_path);
            match result.with_context(|| get_name(entry)) {
                Err(error) if error.is::<ChoiceNeeded>() => Err(error),
                result => Ok(result),
            }
        });
        let results = results.collect::<Result<Vec<_>>>()?;
        let (outcomes, interfaces): (Vec<_>, Vec<_>) =
            collect_results(results)?.into_iter().unzip();
        let results = check_dependencies(kernel, &interfaces.iter().collect::<Vec<_>>());
        let results = results.into_iter().zip(entries);
        collect_results(results.map(|(result, e)| result.with_context(|| get_name(e))).collect())?;
        output.commit()?;
        Ok(outcomes)
    }

    fn rewrite_module<T>(
        &self,
        entry: &Entry,
        output: &Output,
        kernel: &Kernel,
        signatures: &Signatures,
        edit: impl Fn(&mut Module) -> Result<T>,
    ) -> Result<(Outcome<T>, Interface)> {
        let input = open_regular_file(&entry.source)?;
        let mut contents = read_expanded_file(&input)?;
        let (unsigned, signature) = signature::split(&contents)?;
        let mut module = Module::parse(unsigned)?;
        let may_change = signatures.permit_rewrite(signature.is_some())?;
        let interface = check_module(kernel, &module)?;
        // A module that was altered after signing must not get a valid signature, or keep its own.
        if let Some(signature) = signature.filter(|_| !matches!(signatures, Signatures::Drop)) {
            let certificates = kernel.get_certificates().iter().chain(signatures.get_certificate());
            signature::verify(signature, unsigned, certificates)?;
        }

        let edit = may_change.then(|| edit(&mut module)).transpose()?;
        if may_change {
            let old_signature = signature.map(<[u8]>::to_vec);
            drop(contents);
            memory::require(module.get_size_bound() as u64)?;
            contents = signatures.finish(module.to_bytes(), old_signature.as_deref())?;
        }
        output.write_file(entry, &input, &contents[..])?;
        Ok((Outcome { path: entry.output_path.display().to_string(), edit }, interface))
    }
}

fn list_modules(listing: &Listing) -> impl Iterator<Item = &Entry> {
    listing.entries.iter().filter(|entry| matches!(entry.kind, Kind::Module))
}

/// Returns all values of `results`, or one error that lists the first few.
fn collect_results<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    if errors.is_empty() {
        return results.into_iter().collect();
    }
    let mut message =
        format!("nothing was written: {} of {} modules failed", errors.len(), results.len());
    for error in errors.iter().take(ERRORS_SHOWN) {
        message += &format!("\n  {error:#}");
    }
    if errors.len() > ERRORS_SHOWN {
        message += &format!("\n  and {} more", errors.len() - ERRORS_SHOWN);
    }
    bail!(message)
}
