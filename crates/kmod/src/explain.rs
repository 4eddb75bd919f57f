//! What was done to a module, and which kernel it fits.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::compatibility::{Interface, check_dependencies, check_module};
use crate::compression::read_expanded;
use crate::hash::{self, Method};
use crate::kernel::Kernel;
use crate::module::Module;
use crate::optimize::Optimized;
use crate::record::{Record, count_sampled_addresses};
use crate::signature::{self, Signer};
use crate::trace_enums;

#[derive(Serialize)]
pub struct Explanation {
    pub path: String,
    pub vermagic: Option<String>,
    pub signature: Option<Signer>,
    pub symbols: usize,
    /// The symbols that the kernel still looks up.
    pub imports: usize,
    /// The trace enums that the kernel still applies.
    pub trace_enums: usize,
    pub optimized: Option<Optimized>,
    pub preresolved: Option<Record>,
    /// The addresses that an unpatched kernel checks in a module that forelink 0.2.0 preresolved.
    pub sentinels: usize,
    /// The kind of hash values that it has for a patched kernel.
    pub hashed: Option<Method>,
    /// Known only if a kernel was given.
    pub fits: Option<bool>,
    pub misfit: Option<String>,
    #[serde(skip)]
    interface: Option<Interface>,
}

impl Explanation {
    /// Reads the module from `source`. The result and any error name it `path`.
    pub fn of(path: &Path, source: &Path, kernel: Option<&Kernel>) -> Result<Self> {
        Self::read(path, source, kernel).with_context(|| path.display().to_string())
    }

    /// Marks the modules among `explanations` whose imports do not match the others' exports.
    pub fn check_dependencies(explanations: &mut [Self], kernel: &Kernel) {
        let interfaces: Vec<_> = explanations.iter().filter_map(|e| e.interface.as_ref()).collect();
        let results = check_dependencies(kernel, &interfaces);
        let checked = explanations.iter_mut().filter(|explanation| explanation.interface.is_some());
        for (explanation, result) in checked.zip(results) {
            explanation.fits = Some(result.is_ok());
            explanation.misfit = result.err().map(|error| format!("{error:#}"));
        }
    }

    fn read(path: &Path, source: &Path, kernel: Option<&Kernel>) -> Result<Self> {
        let file = read_expanded(source)?;
        let (unsigned, signature) = signature::split(&file)?;
        let module = Module::parse(unsigned)?;
        let result = kernel.map(|kernel| -> Result<_> {
            let interface = check_module(kernel, &module)?;
            if let Some(signature) = signature {
                signature::verify(signature, unsigned, kernel.get_certificates())?;
            }
            Ok(interface)
        });
        Ok(Self {
            path: path.display().to_string(),
            vermagic: module.info("vermagic").next().map(|text| text.trim_end().to_owned()),
            signature: signature.map(Signer::of).transpose()?,
            symbols: module.symbols.len() - 1,
            imports: module.symbols.iter().filter(|symbol| symbol.is_import()).count(),
            trace_enums: trace_enums::map_count(&module),
            optimized: Optimized::read(&module)?,
            preresolved: Record::read(&module)?,
            sentinels: count_sampled_addresses(&module),
            hashed: hash::module_method(&module),
            fits: result.as_ref().map(Result::is_ok),
            misfit: result
                .as_ref()
                .and_then(|r| r.as_ref().err())
                .map(|error| format!("{error:#}")),
            interface: result.and_then(Result::ok),
        })
    }
}
