//! The passes that speed up a module on any build of its kernel release.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::btf::Btf;
use crate::compatibility::get_other_release;
use crate::kernel::Kernel;
use crate::module::{Module, Section};
use crate::preresolve::Preresolver;
use crate::prune::{self, DataNames};
use crate::record::{Record, count_sampled_addresses};
use crate::{trace_enums, unwind};

/// Holds [`Optimized`] as JSON, for `kmod explain`. It is not loaded. A later format may add
/// fields, but must keep the meaning of these.
const SECTION: &str = ".forelink";
const FORMAT: u32 = 1;

/// What was done to a module.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Optimized {
    pub format: u32,
    pub symbols_dropped: usize,
    pub trace_enums_applied: usize,
    pub unwind_table_sorted: bool,
    pub skipped: Vec<Skipped>,
}

/// A pass that was left out, because it could not be sure of its result.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Skipped {
    pub pass: String,
    pub reason: String,
}

impl Optimized {
    pub fn read(module: &Module) -> Result<Option<Self>> {
        let record = module.section(SECTION).map(|section| serde_json::from_slice(section.bytes()));
        record.transpose().with_context(|| format!("its {SECTION} section is damaged"))
    }

    fn skip(&mut self, pass: &str, reason: impl std::fmt::Display) {
        self.skipped.push(Skipped { pass: pass.to_owned(), reason: format!("{reason:#}") });
    }
}

/// All that was done to a module.
#[derive(Serialize)]
pub struct Edit {
    #[serde(flatten)]
    pub optimized: Optimized,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preresolved: Option<Record>,
}

pub struct Optimizer<'kernel> {
    kernel: &'kernel Kernel,
    btf: Result<Btf<'kernel>>,
    trace: Result<trace_enums::Layout>,
    unwind: Result<unwind::Layout>,
    /// `None` keeps the names of all data.
    patched_data: Option<HashSet<String>>,
}

impl<'kernel> Optimizer<'kernel> {
    /// `live_patches` are those that must still apply afterwards.
    pub fn new(kernel: &'kernel Kernel, keep_data_names: bool, live_patches: &[Module]) -> Self {
        let btf = (kernel.section_data(".BTF"))
            .context("the kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")
            .and_then(|data| Btf::parse(data, None));
        let trace = shared(&btf).and_then(trace_enums::Layout::from_btf);
        let unwind = shared(&btf).and_then(|btf| unwind::Layout::of(kernel, btf));
        let patched_data =
            live_patches.iter().flat_map(|patch| &patch.symbols).filter_map(|symbol| {
                // .klp.sym.OBJECT.NAME,POSITION
                let (_, name) = symbol.name.strip_prefix(".klp.sym.")?.split_once('.')?;
                Some(name.rsplit_once(',')?.0.to_owned())
            });
        Self {
            kernel,
            btf,
            trace,
            unwind,
            patched_data: (!keep_data_names).then(|| patched_data.collect()),
        }
    }

    /// Runs every pass, and then `preresolver`. `module` has passed
    /// [`crate::compatibility::check_module`].
    pub fn optimize(&self, module: &mut Module, preresolver: Option<&Preresolver>) -> Result<Edit> {
        ensure!(
            count_sampled_addresses(module) == 0,
            "it was preresolved for an unpatched kernel, so another build could load it with wrong \
             addresses; start from the original"
        );
        let earlier = Optimized::read(module)?.unwrap_or_default();
        ensure!(earlier.format <= FORMAT, "it was optimized by a newer forelink");
        let mut done = Optimized { format: FORMAT, skipped: Vec::new(), ..earlier };
        let skip_reason = preresolver.and_then(|preresolver| preresolver.get_skip_reason(module));
        if let Some(skip_reason) = skip_reason {
            done.skip("preresolve", skip_reason);
        }
        if module.is_live_patch() {
            done.skip("optimize", "it is a live patch");
            return Ok(Edit { optimized: done, preresolved: None });
        }

        if trace_enums::map_count(module) > 0 {
            match shared(&self.trace).and_then(|layout| trace_enums::apply(module, layout)) {
                Ok(count) => done.trace_enums_applied += count,
                Err(reason) => done.skip("trace enums", reason),
            }
        }
        if unwind::is_unsorted(module) {
            match shared(&self.unwind).and_then(|layout| unwind::presort(module, layout)) {
                Ok(()) => done.unwind_table_sorted = true,
                Err(reason) => done.skip("unwind table", reason),
            }
        }

        let variables = self.btf_variables(module);
        let data = match (&self.patched_data, &variables) {
            (Some(patched), Ok(variables)) => {
                DataNames::Only(patched.iter().chain(variables).map(String::as_str).collect())
            }
            (Some(_), Err(reason)) => {
                done.skip("data symbols", reason);
                DataNames::All
            }
            (None, _) => DataNames::All,
        };
        done.symbols_dropped += prune::prune(module, &data)?;
        module.set_section(Section::new(SECTION, serde_json::to_vec(&done)?));
        let preresolved =
            preresolver.filter(|_| skip_reason.is_none()).map(|it| it.preresolve(module));
        Ok(Edit { optimized: done, preresolved: preresolved.transpose()? })
    }

    /// BPF finds the address of a variable that BTF describes by looking up its name.
    fn btf_variables(&self, module: &Module) -> Result<Vec<String>> {
        let Some(own) = module.section(".BTF") else { return Ok(Vec::new()) };
        // Modules that are built outside the kernel's tree carry their own base since 6.11.
        let carried = module.section(".BTF.base").map(|base| Btf::parse(base.bytes(), None));
        ensure!(
            carried.is_some() || get_other_release(self.kernel, module).is_none(),
            "its BTF refers to that of another kernel release"
        );
        let base = shared(carried.as_ref().unwrap_or(&self.btf))?;
        Ok(Btf::parse(own.bytes(), Some(base))?.variables().map(str::to_owned).collect())
    }
}

/// Borrows a result that many modules need.
fn shared<T>(result: &Result<T>) -> Result<&T> {
    result.as_ref().map_err(|error| anyhow!("{error:#}"))
}
