//! Looking up a module's imports from the kernel's image ahead of time.
//!
//! The addresses are valid for one build only, and only a kernel with `CONFIG_MODULE_PRERESOLVED`
//! compares build ids. For any other kernel, every import stays for the loader to look up: checking
//! a sample of addresses can pass on another build, and checking all is the look-up itself.
//!
//! Imports from other modules always stay, because their look-up takes the reference count.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use object::elf;

use crate::arch::{Arch, aarch64};
use crate::compatibility::{is_gpl_compatible, read_versions};
use crate::kernel::Kernel;
use crate::ksymtab::Export;
use crate::module::{Module, Relocation, Section, Symbol};
use crate::record::{Mode, Record};

/// The module imports one of these, so that a kernel which ignores the build id refuses it.
const MARKER: &str = "__module_preresolved";
const GPL_MARKER: &str = "__module_preresolved_gpl";

pub struct Preresolver<'kernel> {
    kernel: &'kernel Kernel,
    checks_build_id: bool,
}

impl<'kernel> Preresolver<'kernel> {
    pub fn new(kernel: &'kernel Kernel) -> Result<Self> {
        ensure!(kernel.arch == Arch::X86_64, aarch64::NO_PRERESOLVING);
        let checks_build_id = kernel.exports()?.get(MARKER).is_some();
        if checks_build_id {
            kernel.check_moves_as_one()?;
        }
        Ok(Self { kernel, checks_build_id })
    }

    /// Returns why the imports of `module` must stay as they are, if they must.
    pub(crate) fn get_skip_reason(&self, module: &Module) -> Option<&'static str> {
        if module.is_live_patch() {
            Some("it is a live patch")
        } else if !self.checks_build_id {
            Some(
                "the kernel lacks CONFIG_MODULE_PRERESOLVED, so another build could load the \
                 module with wrong addresses",
            )
        } else {
            None
        }
    }

    /// `module` has passed [`crate::compatibility::check_module`], which makes the checks of
    /// licence, namespace and CRC that the kernel cannot make on a preresolved import.
    pub(crate) fn preresolve(&self, module: &mut Module) -> Result<Record> {
        if let Some(record) = Record::read(module)? {
            return Ok(record);
        }
        let exports = self.kernel.exports()?;
        let imports = module.symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_import());
        let from_kernel: Vec<(usize, &Export)> = imports
            .clone()
            .filter_map(|(index, symbol)| Some((index, exports.get(&symbol.name)?)))
            .collect();

        let may_use_gpl = is_gpl_compatible(module);
        let is_bindable = |&(index, export): &(usize, &Export)| {
            // Whether a weak import becomes null is for the kernel to decide, if it still can.
            module.symbols[index].binding != elf::STB_WEAK
                || exports.is_dropped(&export.name) && (may_use_gpl || !export.gpl_only)
        };
        let bindings: Vec<_> = from_kernel.iter().copied().filter(is_bindable).collect();
        let record = Record {
            mode: Mode::Absolute,
            build_id: self.kernel.build_id()?.clone(),
            text_address: self.kernel.section(".text").context("the kernel has no .text")?.address,
            resolved: bindings.len() as u32,
            from_kernel: from_kernel.len() as u32,
            from_modules: (imports.count() - from_kernel.len()) as u32,
        };

        // The kernel refuses a module that uses both GPL-only exports and a proprietary module. It
        // can do so only if one such export is still looked up.
        let uses_gpl = bindings.iter().any(|(_, export)| export.gpl_only);
        let marker = if uses_gpl { GPL_MARKER } else { MARKER };
        let marker = exports.get(marker).with_context(|| format!("the kernel lacks {marker}"))?;
        self.update_versions(module, &bindings, marker)?;
        import_marker(module, marker);
        for (index, export) in bindings {
            module.symbols[index].section = elf::SHN_ABS;
            module.symbols[index].value = export.address;
        }
        record.write(module)?;
        Ok(record)
    }

    /// The kernel searches the version table from the start for each import, so the entries of
    /// `bindings` are removed.
    fn update_versions(
        &self,
        module: &mut Module,
        bindings: &[(usize, &Export)],
        marker: &Export,
    ) -> Result<()> {
        let Some(versions) = read_versions(self.kernel, module)? else { return Ok(()) };
        let bound_names: HashSet<&str> = bindings.iter().map(|(_, e)| e.name.as_str()).collect();
        let versions: Vec<(String, u32)> = (versions.into_iter())
            .filter(|(name, _)| !bound_names.contains(name) || *name == "module_layout")
            .chain(marker.crc.map(|crc| (marker.name.as_str(), crc)))
            .map(|(name, crc)| (name.to_owned(), crc))
            .collect();
        module.set_versions(&versions)
    }
}

/// A relocation refers to the marker, or `strip --strip-unneeded` would remove it.
fn import_marker(module: &mut Module, marker: &Export) {
    let symbol = module.symbols.len();
    module.symbols.push(Symbol::import(&marker.name));
    // Writable, to share the pages of the init data that every module has.
    let flags = elf::SHF_ALLOC | elf::SHF_WRITE;
    let section = module.set_section(Section { flags, ..Section::new(".init.marker", vec![0; 8]) });
    let relocation = Relocation { offset: 0, kind: module.arch.pointer(), symbol, addend: 0 };
    module.set_relocations(section, vec![relocation]);
}
