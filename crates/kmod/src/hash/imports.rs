//! `.undef.hash`: what the build knows about each import of a module.
//!
//! Four little-endian words (the magic, the method, the number of entries, zero) are followed by an
//! [`Entry`] for each undefined symbol, in the order of the symbol table. The kernel still compares
//! names, so an entry that has gone stale costs only time.

use std::collections::HashMap;

use object::elf;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use super::Method;
use crate::module::Module;

pub const MAGIC: u32 = u32::from_le_bytes(*b"SMU1");

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    hash: U64,
    binding: Binding,
    /// The symbol's index in the extended version table, or else in the basic one. The kernel would
    /// otherwise search that table from the start.
    version: U16,
}

/// All zero for an import that is not bound.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
struct Binding {
    /// The GNU hash of the exporter's name.
    exporter: U32,
    export: U16,
}

/// Where each symbol is exported, for direct binding.
#[derive(Default)]
pub struct Bindings(HashMap<String, Binding>);

impl Bindings {
    /// Of two exporters of a name the first is kept. Exports past the 65,536th are not bound.
    pub fn add(&mut self, exporter: &str, exports: impl IntoIterator<Item = String>) {
        let exporter = elf::gnu_hash(exporter.as_bytes()).into();
        for (name, export) in exports.into_iter().zip(0..=u16::MAX) {
            self.0.entry(name).or_insert(Binding { exporter, export: export.into() });
        }
    }
}

pub struct ImportTable {
    pub bytes: Vec<u8>,
    pub imports: usize,
    pub bound: usize,
}

pub fn table(module: &Module, method: Method, bindings: &Bindings) -> ImportTable {
    // A kernel without extended versions ignores a damaged table, and the indices are only hints.
    let extended_versions = module.read_extended_versions().ok().flatten();
    let versions = extended_versions.unwrap_or_else(|| module.versions().collect());
    let versions: HashMap<&str, u16> =
        versions.into_iter().map(|(name, _)| name).zip(0..=u16::MAX).collect();
    let undefined = module.symbols.iter().skip(1).filter(|s| s.section == elf::SHN_UNDEF);
    let entries: Vec<Entry> = undefined
        .map(|symbol| Entry {
            hash: method.hash(&symbol.name).into(),
            binding: bindings.0.get(&symbol.name).copied().unwrap_or_default(),
            version: versions.get(symbol.name.as_str()).copied().unwrap_or(0).into(),
        })
        .collect();
    let header = [MAGIC, method as u32, entries.len() as u32, 0].map(U32::new);
    ImportTable {
        bytes: [header.as_bytes(), entries.as_bytes()].concat(),
        imports: entries.len(),
        bound: entries.iter().filter(|entry| entry.binding.exporter != 0).count(),
    }
}
