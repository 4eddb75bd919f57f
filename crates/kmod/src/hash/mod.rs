//! The tables that a kernel with the patches in `kernel/` reads, in vmlinux and in modules.

mod imports;
mod table;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::elf;
use rayon::prelude::*;
use serde::Serialize;

pub use self::imports::Bindings;
pub use self::table::Method;
use crate::arch::Arch;
use crate::kernel::{Kernel, KernelSection};
use crate::module::{Module, Section};
use crate::tree::Tree;

const KERNEL_SECTION: &str = "__ksymhash";
pub const EXPORTS_SECTION: &str = ".ksymhash";
pub const IMPORTS_SECTION: &str = ".undef.hash";

/// The table that was written into a vmlinux.
#[derive(Serialize)]
pub struct Filled {
    pub method: Method,
    pub exports: usize,
    pub bytes: usize,
}

/// The tables that were added to a module.
#[derive(Serialize)]
pub struct Hashed {
    pub exports: usize,
    pub imports: usize,
    /// Imports that name their exporter.
    pub bound: usize,
}

/// The method of the kernel's own table, or the default while that is empty.
pub fn kernel_method(kernel: &Kernel) -> Result<Method> {
    let table = &kernel.vmlinux()[reserved(kernel)?.file_range.clone()];
    Ok(Method::of_table(table).unwrap_or_default())
}

/// The method of the module's hash values, if it has any.
pub fn module_method(module: &Module) -> Option<Method> {
    Method::after_magic(module.section(IMPORTS_SECTION)?.bytes(), imports::MAGIC)
}

/// Writes the table of exports into the space that the linker left in the vmlinux at `path`.
/// Nothing else in the file changes, the build id included.
pub fn fill(path: &Path, method: Option<Method>) -> Result<Filled> {
    let kernel = Kernel::open(path)?;
    let write = || {
        let reserved_range = &reserved(&kernel)?.file_range;
        let file = fs::File::options().read(true).write(true).open(path)?;
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0)?;
        ensure!(magic == elf::ELFMAG, "it is compressed; fill vmlinux, then make the boot image");

        let method = method.map_or_else(|| kernel_method(&kernel), Ok)?;
        let names = kernel_exports(&kernel)?;
        let mut table = method.table(&names)?;
        let bytes = table.len();
        ensure!(
            bytes <= reserved_range.len(),
            "the table takes {bytes} bytes, more than {KERNEL_SECTION}"
        );
        table.resize(reserved_range.len(), 0);
        // The kernel ignores a table without its magic, so an interrupted write leaves none.
        for (part, at) in [(&[0; 4][..], 0), (&table[4..], 4), (&table[..4], 0)] {
            file.write_all_at(part, (reserved_range.start + at) as u64)?;
            file.sync_data()?;
        }
        Ok(Filled { method, exports: names.len(), bytes })
    };
    write().with_context(|| format!("cannot fill the table of {}", path.display()))
}

/// The exports of the kernel and of the modules in `tree`.
/// A module that cannot be read binds nothing; rewriting the tree reports it.
pub fn bindings(kernel: &Kernel, tree: &Tree, done: impl Fn(&Path) + Sync) -> Result<Bindings> {
    let read = |path: &Path| {
        let module = tree.open(path).ok()?;
        Some((module.info("name").next()?.to_owned(), module_exports(&module).ok()?))
    };
    let paths = tree.modules().par_iter().inspect(|path| done(path));
    let exporters: Vec<_> = paths.filter_map(|path| read(path)).collect();

    let mut bindings = Bindings::default();
    bindings.add("vmlinux", kernel_exports(kernel)?);
    exporters.into_iter().for_each(|(name, exports)| bindings.add(&name, exports));
    Ok(bindings)
}

/// Adds or replaces both tables. This comes after any pass that changes the module's imports.
pub fn add_tables(module: &mut Module, method: Method, bindings: &Bindings) -> Result<Hashed> {
    let exports = module_exports(module)?;
    if !exports.is_empty() {
        module.set_section(Section::new(EXPORTS_SECTION, method.table(&exports)?));
    }
    let imports = imports::table(module, method, bindings);
    module.set_section(Section::new(IMPORTS_SECTION, imports.bytes));
    Ok(Hashed { exports: exports.len(), imports: imports.imports, bound: imports.bound })
}

fn reserved(kernel: &Kernel) -> Result<&KernelSection> {
    ensure!(
        kernel.arch == Arch::X86_64,
        "only x86-64 kernels can be patched to read hash tables; use `forelink kmod optimize`"
    );
    kernel.section(KERNEL_SECTION).context(
        "the kernel reads no hash tables; build it with forelink's patches and \
         CONFIG_MODULE_SYMHASH, or use `forelink kmod optimize`",
    )
}

fn kernel_exports(kernel: &Kernel) -> Result<Vec<String>> {
    Ok(kernel.exports()?.all().iter().map(|export| export.name.clone()).collect())
}

/// The names that `module` exports, in the order in which the kernel numbers them.
pub fn module_exports(module: &Module) -> Result<Vec<String>> {
    Ok(module.read_exports()?.into_iter().map(|export| export.name).collect())
}
