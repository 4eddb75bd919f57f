//! The exports that a patched kernel leaves out of its tables.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::ksymtab::Export;
use crate::strings::c_string;

/// Under `CONFIG_MODULE_DROP_KERNEL_EXPORTS`: not loaded, and left out of the boot image.
pub(crate) const DROPPED_SECTION: &str = ".ksymtab_dropped";
/// What stays of the dropped exports in memory, and so the sign that there are any.
pub(crate) const SYMBOL_GET_SECTION: &str = "__ksymget";

/// An entry is the address, the CRC, a byte for GPL-only, a byte for whether the CRC counts, and
/// the name and the namespace as C strings.
pub(crate) fn dropped_exports(mut section: &[u8]) -> Result<HashMap<String, Export>> {
    fn next(section: &[u8]) -> Option<(Export, &[u8])> {
        let (address, rest) = section.split_first_chunk()?;
        let (crc, rest) = rest.split_first_chunk()?;
        let (&[gpl_only @ 0..=1, has_crc @ 0..=1], rest) = rest.split_first_chunk()? else {
            return None;
        };
        let name = c_string(rest)?;
        let rest = &rest[name.len() + 1..];
        let namespace = c_string(rest)?;
        let export = Export {
            name: name.to_owned(),
            address: u64::from_le_bytes(*address),
            gpl_only: gpl_only == 1,
            namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
            crc: (has_crc == 1).then(|| u32::from_le_bytes(*crc)),
        };
        Some((export, &rest[namespace.len() + 1..]))
    }

    let mut exports = HashMap::new();
    while !section.is_empty() {
        let (export, rest) = next(section).context(format!("{DROPPED_SECTION} is damaged"))?;
        exports.insert(export.name.clone(), export);
        section = rest;
    }
    Ok(exports)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &[u8] = b"\x10\0\0\x81\xff\xff\xff\xff\x04\x03\x02\x01\x01\x01first\0NS\0\
                         \x40\0\0\0\0\0\0\0\0\0\0\0\0\0second\0\0";

    #[test]
    fn dropped_exports_are_read() {
        let exports = dropped_exports(TWO).unwrap();
        let fields = |e: &Export| (e.address, e.gpl_only, e.namespace.clone(), e.crc);
        assert_eq!(
            fields(&exports["first"]),
            (0xffff_ffff_8100_0010, true, Some("NS".into()), Some(0x0102_0304))
        );
        assert_eq!(fields(&exports["second"]), (0x40, false, None, None));
    }

    #[test]
    fn a_cut_entry_is_an_error() {
        let whole = (0..=TWO.len()).filter(|&length| dropped_exports(&TWO[..length]).is_ok());
        assert_eq!(whole.collect::<Vec<_>>(), [0, 23, TWO.len()]);
    }
}
