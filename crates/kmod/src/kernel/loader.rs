//! The rules of the module loader that vary with a kernel's release and configuration.
//!
//! An image need not contain its configuration, so each rule is recognized by a string that is
//! compiled in together with it.

use memchr::memmem;

use crate::module::EXTENDED_CRCS;

#[derive(Default)]
pub(crate) struct LoaderRules {
    /// `CONFIG_MODULE_FORCE_LOAD`: a module without vermagic or CRCs loads, and taints the kernel.
    pub allows_forced_load: bool,
    /// `CONFIG_MODULE_ALLOW_MISSING_NAMESPACE_IMPORTS`.
    pub allows_missing_namespace: bool,
    /// Since Linux 6.14.
    pub reads_extended_versions: bool,
    /// Debian's kernels reject an import that `__versions` omits. Upstream's only warn.
    pub requires_every_crc: bool,
    /// Since Linux 6.4.
    pub checks_module_size: bool,
}

impl LoaderRules {
    pub fn detect(rodata: &[u8]) -> Self {
        let contains = |text: &str| memmem::find(rodata, text.as_bytes()).is_some();
        Self {
            allows_forced_load: contains("%s: %s: kernel tainted.\n"),
            // The message starts with `KERN_WARNING` under this option, and `KERN_ERR` otherwise.
            allows_missing_namespace: contains("\x014%s: module uses symbol (%s) from namespace"),
            reads_extended_versions: contains(EXTENDED_CRCS),
            requires_every_crc: contains("(debian-kernel@lists.debian.org)"),
            checks_module_size: contains("this_module section size must match"),
        }
    }
}
