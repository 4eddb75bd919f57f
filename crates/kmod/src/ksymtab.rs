//! Exported symbols, which the kernel image and modules store in tables of the same layout.

use zerocopy::little_endian::I32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

/// A symbol that the kernel image or a module offers to modules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub name: String,
    /// As linked, before any KASLR slide. Zero for a module's export.
    pub address: u64,
    pub gpl_only: bool,
    pub namespace: Option<String>,
    /// Present under `CONFIG_MODVERSIONS`.
    pub crc: Option<u32>,
}

/// `struct kernel_symbol` since Linux 5.4: each field is relative to its own address.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct KernelSymbol {
    pub value: I32,
    pub name: I32,
    pub namespace: I32,
}

/// The section with one byte of flags for each export. Where it exists, it replaces `__ksymtab_gpl`.
pub(crate) const EXPORT_FLAGS: &str = "__kflagstab";
pub(crate) const EXPORT_SIZE: usize = size_of::<KernelSymbol>();
pub(crate) const EXPORT_NAME_OFFSET: usize = std::mem::offset_of!(KernelSymbol, name);
pub(crate) const EXPORT_NAMESPACE_OFFSET: usize = std::mem::offset_of!(KernelSymbol, namespace);
