//! Symbol versions (`CONFIG_MODVERSIONS`): the CRC that a module expects of each import.
//!
//! The basic table has entries of a fixed size. Linux 6.14 added an extended table for longer names,
//! such as Rust's: an array of CRCs, and a section with the names in the same order.

use anyhow::{Result, bail, ensure};
use object::elf;

use super::{Contents, Module, Section};
use crate::strings::c_string;

const BASIC_TABLE: &str = "__versions";
pub(crate) const EXTENDED_CRCS: &str = "__version_ext_crcs";
const EXTENDED_NAMES: &str = "__version_ext_names";
/// The size of `struct modversion_info`: a CRC in 8 bytes, then a name.
const ENTRY_SIZE: usize = 64;
const NAME_OFFSET: usize = 8;

impl Module {
    /// The kernel ignores a version table without `SHF_ALLOC`.
    fn find_version_section(&self, name: &str) -> Option<&Section> {
        self.section(name).filter(|section| section.flags.contains(elf::SHF_ALLOC))
    }

    pub fn has_basic_versions(&self) -> bool {
        self.find_version_section(BASIC_TABLE).is_some()
    }

    /// Returns the name and CRC of each symbol in the basic table.
    pub fn versions(&self) -> impl Iterator<Item = (&str, u32)> {
        let table = self.find_version_section(BASIC_TABLE).map_or(&[][..], Section::bytes);
        table.chunks_exact(ENTRY_SIZE).filter_map(|entry| {
            Some((c_string(&entry[NAME_OFFSET..])?, u32::from_le_bytes(*entry.first_chunk()?)))
        })
    }

    /// Returns the name and CRC of each symbol in the extended table, if there is one.
    pub fn read_extended_versions(&self) -> Result<Option<Vec<(&str, u32)>>> {
        let sections = [EXTENDED_CRCS, EXTENDED_NAMES].map(|name| self.find_version_section(name));
        let (crcs, mut names) = match sections {
            [Some(crcs), Some(names)] => (crcs.bytes().as_chunks().0, names.bytes()),
            [None, None] => return Ok(None),
            _ => bail!("it has only one of {EXTENDED_CRCS} and {EXTENDED_NAMES}"),
        };
        let mut versions = Vec::new();
        for &crc in crcs {
            let Some(name) = c_string(names) else {
                bail!("{EXTENDED_NAMES} has {} names for {} CRCs", versions.len(), crcs.len())
            };
            names = &names[name.len() + 1..];
            versions.push((name, u32::from_le_bytes(crc)));
        }
        Ok(Some(versions))
    }

    /// Replaces the contents of each version table that the module has.
    pub fn set_versions(&mut self, versions: &[(String, u32)]) -> Result<()> {
        let has_extended_table = self.find_version_section(EXTENDED_CRCS).is_some();
        let (mut basic_table, mut crcs, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for (name, crc) in versions {
            crcs.extend(crc.to_le_bytes());
            names.extend(name.bytes().chain([0]));
            if name.len() < ENTRY_SIZE - NAME_OFFSET {
                basic_table.extend(u64::from(*crc).to_le_bytes().into_iter().chain(name.bytes()));
                basic_table.resize(basic_table.len().next_multiple_of(ENTRY_SIZE), 0);
            } else {
                ensure!(has_extended_table, "{name} is too long for {BASIC_TABLE}");
            }
        }
        let tables = [(BASIC_TABLE, basic_table), (EXTENDED_CRCS, crcs), (EXTENDED_NAMES, names)];
        for (name, bytes) in tables {
            if let Some(index) = self.section_index(name) {
                self.sections[index].contents = Contents::Bytes(bytes);
            }
        }
        Ok(())
    }
}
