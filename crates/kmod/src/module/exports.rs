//! The symbols that a module exports.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::{Contents, Module, Section};
use crate::ksymtab::{
    EXPORT_FLAGS, EXPORT_NAME_OFFSET, EXPORT_NAMESPACE_OFFSET, EXPORT_SIZE, Export,
};
use crate::strings::c_string;

impl Module {
    /// Returns the exports in the order in which the kernel numbers them.
    pub fn read_exports(&self) -> Result<Vec<Export>> {
        let mut exports = self.read_export_table("__ksymtab", "__kcrctab", false)?;
        let flags = self.section(EXPORT_FLAGS).map_or(&[][..], Section::bytes);
        for (export, flags) in exports.iter_mut().zip(flags) {
            export.gpl_only = flags & 1 != 0;
        }
        exports.extend(self.read_export_table("__ksymtab_gpl", "__kcrctab_gpl", true)?);
        Ok(exports)
    }

    fn read_export_table(&self, name: &str, crc_name: &str, gpl_only: bool) -> Result<Vec<Export>> {
        let Some(index) = self.section_index(name) else { return Ok(Vec::new()) };
        let damaged = || format!("its {name} section is damaged");
        let Contents::Bytes(entries) = &self.sections[index].contents else { bail!(damaged()) };
        ensure!(entries.len().is_multiple_of(EXPORT_SIZE), damaged());
        let relocations: HashMap<_, _> =
            self.relocations_of(index).iter().map(|r| (r.offset as usize, r)).collect();
        let read_string = |field_offset: usize| {
            let relocation = relocations.get(&field_offset)?;
            let symbol = &self.symbols[relocation.symbol];
            let strings = self.sections[symbol.section_index()?].bytes();
            c_string(strings.get(symbol.value.checked_add_signed(relocation.addend)? as usize..)?)
        };
        // Before Linux 5.19, relocations supply the CRCs.
        let crc_table = self.section_index(crc_name).filter(|&i| self.relocations_of(i).is_empty());
        let (crcs, _) = crc_table.map_or(&[][..], |i| self.sections[i].bytes()).as_chunks();

        let read_export = |entry: usize| {
            let name = read_string(entry * EXPORT_SIZE + EXPORT_NAME_OFFSET);
            let namespace = read_string(entry * EXPORT_SIZE + EXPORT_NAMESPACE_OFFSET);
            Ok(Export {
                name: name.with_context(damaged)?.to_owned(),
                address: 0,
                gpl_only,
                namespace: namespace.filter(|namespace| !namespace.is_empty()).map(str::to_owned),
                crc: crcs.get(entry).copied().map(u32::from_le_bytes),
            })
        };
        (0..entries.len() / EXPORT_SIZE).map(read_export).collect()
    }
}
