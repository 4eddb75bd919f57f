//! The tables of exports that the module loader searches.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use zerocopy::FromBytes;
use zerocopy::little_endian::{I32, U32};

use super::Kernel;
use crate::ksymtab::{EXPORT_FLAGS, EXPORT_SIZE, Export, KernelSymbol};
use crate::strings::c_string;

/// The kernel's exports, in the order of its tables.
#[derive(Default)]
pub struct Exports {
    all: Vec<Export>,
    by_name: HashMap<String, usize>,
    /// Those that a patched kernel left out of its tables.
    dropped: HashMap<String, Export>,
}

impl Exports {
    pub fn all(&self) -> &[Export] {
        &self.all
    }

    pub fn get(&self, name: &str) -> Option<&Export> {
        self.by_name.get(name).map(|&index| &self.all[index]).or_else(|| self.dropped.get(name))
    }

    /// Whether this is an export that the running kernel cannot look up.
    pub fn is_dropped(&self, name: &str) -> bool {
        self.dropped.contains_key(name)
    }
}

impl Kernel {
    pub(super) fn read_exports(&self, dropped: HashMap<String, Export>) -> Result<Exports> {
        let mut all = self.read_table("__ksymtab", "__kcrctab", false)?;
        if let Some(flags) = self.section_data(EXPORT_FLAGS) {
            ensure!(flags.len() == all.len(), "__kflagstab does not match __ksymtab");
            for (export, &flags) in all.iter_mut().zip(flags) {
                ensure!(flags <= 1, "{} has the unknown flags {flags:#x}", export.name);
                export.gpl_only = flags == 1;
            }
        }
        all.extend(self.read_table("__ksymtab_gpl", "__kcrctab_gpl", true)?);
        ensure!(!all.is_empty(), "there is no __ksymtab");
        let by_name = all.iter().enumerate().map(|(index, export)| (export.name.clone(), index));
        Ok(Exports { by_name: by_name.collect(), all, dropped })
    }

    fn read_table(&self, name: &str, crc_name: &str, gpl_only: bool) -> Result<Vec<Export>> {
        let Some(table) = self.section(name) else { return Ok(Vec::new()) };
        let entries = <[KernelSymbol]>::ref_from_bytes(&self.vmlinux[table.file_range.clone()])
            .ok()
            .with_context(|| format!("{name} does not consist of 12-byte entries"))?;
        let crcs = <[U32]>::ref_from_bytes(self.section_data(crc_name).unwrap_or_default())
            .ok()
            .filter(|crcs| crcs.is_empty() || crcs.len() == entries.len())
            .with_context(|| format!("{crc_name} does not match {name}"))?;
        let strings = self.section("__ksymtab_strings").context("no __ksymtab_strings")?;
        let string_at = |address: u64| {
            self.vmlinux[strings.file_range.clone()]
                .get(address.wrapping_sub(strings.address) as usize..)
                .and_then(c_string)
                .map(str::to_owned)
                .with_context(|| format!("{name} points outside __ksymtab_strings"))
        };

        let mut exports = Vec::with_capacity(entries.len());
        for (index, entry) in entries.iter().enumerate() {
            let target = |field: usize, offset: I32| {
                let field = index * EXPORT_SIZE + field * size_of::<I32>();
                table.address.wrapping_add(field as u64).wrapping_add_signed(offset.get().into())
            };
            let namespace = (entry.namespace != 0)
                .then(|| string_at(target(2, entry.namespace)))
                .transpose()?;
            exports.push(Export {
                name: string_at(target(1, entry.name))?,
                address: target(0, entry.value),
                gpl_only,
                namespace: namespace.filter(|namespace| !namespace.is_empty()),
                crc: crcs.get(index).map(|crc| crc.get()),
            });
        }
        // The kernel searches by bisection, so names out of order mean that the table was misread.
        ensure!(exports.is_sorted_by(|a, b| a.name < b.name), "{name} is not sorted");
        Ok(exports)
    }
}
