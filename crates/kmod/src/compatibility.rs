//! Whether a kernel would load a module: the checks of `kernel/module/main.c` and `version.c`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use object::elf;

use crate::kernel::{Kernel, split_vermagic};
use crate::ksymtab::{EXPORT_FLAGS, Export};
use crate::module::{EXTENDED_CRCS, Module, THIS_MODULE};
use crate::record::Record;

/// From include/linux/license.h.
const GPL_COMPATIBLE: [&str; 6] =
    ["GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"];
/// The kernel treats these modules as proprietary whatever they declare.
const LICENSE_OFFENDERS: [&str; 2] = ["driverloader", "lve"];
/// Such a namespace lists the modules that may use a symbol, and cannot be imported.
const MODULE_NAMESPACE_PREFIX: &str = "module:";

/// What a module that suits the kernel image needs from other modules, and offers to them.
pub struct Interface {
    importer: Importer,
    imports: Vec<Import>,
    /// One of the kernel's GPL-only exports that it cannot load without.
    gpl_only_import: Option<String>,
    exports: Vec<Export>,
}

/// The properties of a module that decide which exports it may use.
struct Importer {
    name: String,
    license: String,
    is_gpl_compatible: bool,
    namespaces: Vec<String>,
    /// Whether an import without a CRC is rejected.
    requires_crcs: bool,
}

struct Import {
    name: String,
    is_weak: bool,
    crc: Option<u32>,
}

/// Fails if `kernel` would reject `module`. [`check_dependencies`] covers its imports from modules.
pub fn check_module(kernel: &Kernel, module: &Module) -> Result<Interface> {
    ensure!(
        module.arch == kernel.arch,
        "it was built for another kernel: {:?}, not {:?}",
        module.arch,
        kernel.arch
    );
    check_vermagic(kernel, module)?;
    let (importer, imports) = read_imports(kernel, module)?;
    let exports = module.read_exports()?;
    let (mut unresolved_imports, mut gpl_only_import) = (Vec::new(), None);
    if let Ok(kernel_exports) = kernel.exports() {
        for import in imports {
            match kernel_exports.get(&import.name) {
                Some(export) => {
                    importer.check_import(kernel, &import, export).map_err(|error| {
                        match get_other_release(kernel, module) {
                            Some(release) => error.context(format!(
                                "it was built for another kernel, {release} and not {}",
                                kernel.release()
                            )),
                            None => error,
                        }
                    })?;
                    if export.gpl_only && !import.is_weak {
                        gpl_only_import.get_or_insert(import.name);
                    }
                }
                None => unresolved_imports.push(import),
            }
        }
        if let Some(export) = exports.iter().find(|e| kernel_exports.get(&e.name).is_some()) {
            bail!("it exports {}, which the kernel exports too", export.name);
        }
    }
    check_structure(kernel, module)?;
    if !exports.is_empty() {
        check_export_sections(kernel, module, &exports)?;
    }
    if let Some(Record { build_id, .. }) = Record::read(module)? {
        ensure!(
            kernel.build_id().is_ok_and(|expected| *expected == build_id),
            "it was preresolved for another kernel, with the build id {build_id}"
        );
    }
    Ok(Interface { importer, imports: unresolved_imports, gpl_only_import, exports })
}

/// Checks the imports of each of `interfaces` against the exports of all, and returns one result
/// for each. An import that none exports passes, since its exporter may be installed separately.
pub fn check_dependencies(kernel: &Kernel, interfaces: &[&Interface]) -> Vec<Result<()>> {
    let mut providers = Providers::new();
    for (index, interface) in interfaces.iter().enumerate() {
        for export in &interface.exports {
            providers.entry(&export.name).or_default().push((index, export));
        }
    }
    let check_import = |importer: &Importer, import: &Import| {
        let mut result = Ok(());
        for &(index, export) in providers.get(import.name.as_str()).into_iter().flatten() {
            let provider = &interfaces[index].importer.name;
            result = (importer.check_import(kernel, import, export))
                .with_context(|| format!("it cannot be linked to the module {provider}"));
            if result.is_ok() {
                break;
            }
        }
        result
    };
    let taint_sources = find_taint_sources(interfaces, &providers);
    let check_interface = |(interface, taint_source): (&&Interface, Option<usize>)| {
        let Interface { importer, imports, gpl_only_import, .. } = interface;
        imports.iter().try_for_each(|import| check_import(importer, import))?;
        let Some(source) = taint_source.map(|index| &interfaces[index].importer) else {
            return Ok(());
        };
        let is_gpl_only = |import: &&Import| {
            list_required_providers(&providers, import).iter().any(|(_, export)| export.gpl_only)
        };
        let module_import = || imports.iter().find(is_gpl_only).map(|import| &import.name);
        if let Some(name) = gpl_only_import.as_ref().or_else(module_import) {
            bail!(
                "it uses the GPL-only symbol {name}, but depends on the module {}, whose licence \
                 is \"{}\"",
                source.name,
                source.license
            );
        }
        Ok(())
    };
    interfaces.iter().zip(taint_sources).map(check_interface).collect()
}

/// For each symbol name, the index and the export of each module that has it.
type Providers<'a> = HashMap<&'a str, Vec<(usize, &'a Export)>>;

/// Returns the modules of which one must be loaded for `import`.
fn list_required_providers<'a>(
    providers: &'a Providers<'a>,
    import: &Import,
) -> &'a [(usize, &'a Export)] {
    providers.get(import.name.as_str()).filter(|_| !import.is_weak).map_or(&[], Vec::as_slice)
}

/// A module that imports from a proprietary one becomes proprietary too (`inherit_taint`). Returns,
/// for each of `interfaces`, the index of the module that makes it so.
fn find_taint_sources(interfaces: &[&Interface], providers: &Providers) -> Vec<Option<usize>> {
    let mut sources: Vec<Option<usize>> = (interfaces.iter().enumerate())
        .map(|(index, interface)| (!interface.importer.is_gpl_compatible).then_some(index))
        .collect();
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for (index, interface) in interfaces.iter().enumerate() {
            // An import taints only if each module that could provide it would.
            let find_source = |import| {
                let candidates = list_required_providers(providers, import).iter();
                candidates.map(|&(provider, _)| sources[provider]).min().flatten()
            };
            if let (None, Some(source)) =
                (sources[index], interface.imports.iter().find_map(find_source))
            {
                (sources[index], has_changed) = (Some(source), true);
            }
        }
    }
    sources
}

/// Returns the release that `module` was built for, unless that is the release of `kernel`.
pub(crate) fn get_other_release<'m>(kernel: &Kernel, module: &'m Module) -> Option<&'m str> {
    let (release, _) = split_vermagic(module.info("vermagic").next()?);
    (release != kernel.release()).then_some(release)
}

/// Returns the version table that `kernel` reads in `module`, if any.
pub(crate) fn read_versions<'m>(
    kernel: &Kernel,
    module: &'m Module,
) -> Result<Option<Vec<(&'m str, u32)>>> {
    if kernel.rules.reads_extended_versions
        && let Some(versions) = module.read_extended_versions()?
    {
        return Ok(Some(versions));
    }
    Ok(module.has_basic_versions().then(|| module.versions().collect()))
}

fn check_vermagic(kernel: &Kernel, module: &Module) -> Result<()> {
    let Some(vermagic) = module.info("vermagic").next() else {
        ensure!(kernel.rules.allows_forced_load, "it has no vermagic");
        return Ok(());
    };
    // CRCs replace the comparison of releases. An extended table alone does not count.
    let compares_crcs =
        kernel.has_option("modversions") && module.has_basic_versions() && kernel.exports().is_ok();
    let has_same_options = split_vermagic(vermagic).1 == split_vermagic(kernel.vermagic()).1;
    ensure!(
        vermagic == kernel.vermagic() || compares_crcs && has_same_options,
        "it was built for another kernel: \"{}\", not \"{}\"",
        vermagic.trim_end(),
        kernel.vermagic().trim_end()
    );
    Ok(())
}

fn check_structure(kernel: &Kernel, module: &Module) -> Result<()> {
    if let (Some(expected), Some(section)) = (kernel.module_size, module.section(THIS_MODULE)) {
        let size = section.bytes().len() as u64;
        ensure!(
            size == expected,
            "it was built for another kernel: its struct module has {size} bytes, not {expected}"
        );
    }
    if let Some(symbol) = (module.symbols.iter())
        .find(|symbol| symbol.section == elf::SHN_COMMON && !symbol.name.starts_with("__gnu_lto"))
    {
        bail!("{} is a common symbol; compile the module with -fno-common", symbol.name);
    }
    for section in &module.sections {
        let is_applied = |_: &_| module.sections[section.info as usize].is_loaded();
        let mut relocations = section.relocations().iter().take_while(is_applied);
        if let Some(relocation) = relocations.find(|r| module.arch.rejects_relocation(r.kind)) {
            bail!("{} has the unsupported relocation type {}", section.name, relocation.kind.0);
        }
    }
    Ok(())
}

fn check_export_sections(kernel: &Kernel, module: &Module, exports: &[Export]) -> Result<()> {
    ensure!(
        kernel.section(EXPORT_FLAGS).is_none()
            || module.section("__ksymtab").is_none_or(|table| table.bytes().is_empty())
            || module.section(EXPORT_FLAGS).is_some(),
        "it exports symbols, but has no {EXPORT_FLAGS} section; rebuild the module"
    );
    let has_crc_table = |export: &Export| {
        let is_separate = export.gpl_only && module.section(EXPORT_FLAGS).is_none();
        module.section(if is_separate { "__kcrctab_gpl" } else { "__kcrctab" }).is_some()
    };
    ensure!(
        !kernel.has_option("modversions")
            || kernel.rules.allows_forced_load
            || exports.iter().all(has_crc_table),
        "it has no CRCs for its exports; rebuild the module with CONFIG_MODVERSIONS"
    );
    Ok(())
}

fn read_imports(kernel: &Kernel, module: &Module) -> Result<(Importer, Vec<Import>)> {
    let versions = read_versions(kernel, module)?;
    let has_extended_table =
        kernel.rules.reads_extended_versions && module.section(EXTENDED_CRCS).is_some();
    let importer = Importer {
        name: module.info("name").next().unwrap_or_default().to_owned(),
        license: module.info("license").next().unwrap_or("unspecified").to_owned(),
        is_gpl_compatible: is_gpl_compatible(module),
        namespaces: module.info("import_ns").map(str::to_owned).collect(),
        requires_crcs: match versions {
            Some(_) => kernel.rules.requires_every_crc && !has_extended_table,
            None => !kernel.rules.allows_forced_load,
        },
    };
    if let Some(name) = importer.namespaces.iter().find(|n| n.starts_with(MODULE_NAMESPACE_PREFIX))
    {
        bail!("it imports the namespace {name}, which is reserved for the modules that it names");
    }

    // Of several entries for one name, the first counts.
    let crcs: HashMap<&str, u32> = versions.into_iter().flatten().rev().collect();
    let symbols = module.symbols.iter().filter(|symbol| symbol.is_import());
    // The CRC of module_layout stands for the loader's own structures.
    let imports = [("module_layout", false)]
        .into_iter()
        .chain(symbols.map(|symbol| (symbol.name.as_str(), symbol.binding == elf::STB_WEAK)))
        .map(|(name, is_weak)| Import {
            name: name.to_owned(),
            is_weak,
            crc: crcs.get(name).copied(),
        });
    Ok((importer, imports.collect()))
}

/// Whether `module` may use GPL-only exports.
pub(crate) fn is_gpl_compatible(module: &Module) -> bool {
    let get_info = |key| module.info(key).next().unwrap_or_default();
    GPL_COMPATIBLE.contains(&get_info("license")) && !LICENSE_OFFENDERS.contains(&get_info("name"))
}

impl Importer {
    fn check_import(&self, kernel: &Kernel, import: &Import, export: &Export) -> Result<()> {
        let name = &import.name;
        if export.gpl_only && !self.is_gpl_compatible {
            // The look-up finds nothing, which leaves a weak import null.
            ensure!(
                import.is_weak,
                "it uses the GPL-only symbol {name}, but its licence is \"{}\"",
                self.license
            );
            return Ok(());
        }
        match (export.crc, import.crc) {
            (Some(expected), Some(crc)) => ensure!(
                crc == expected,
                "the CRC of {name} differs: {crc:#010x}, not {expected:#010x}; rebuild the module"
            ),
            (Some(_), None) => ensure!(!self.requires_crcs, "it has no CRC for {name}"),
            (None, _) => {}
        }
        if let Some(namespace) = &export.namespace {
            ensure!(
                self.has_namespace(namespace) || kernel.rules.allows_missing_namespace,
                "it uses {name} from the namespace {namespace}, which it does not import"
            );
        }
        Ok(())
    }

    fn has_namespace(&self, namespace: &str) -> bool {
        let Some(patterns) = namespace.strip_prefix(MODULE_NAMESPACE_PREFIX) else {
            return self.namespaces.iter().any(|imported| imported == namespace);
        };
        let name = self.name.replace('-', "_");
        patterns.replace('-', "_").split(',').any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        })
    }
}
