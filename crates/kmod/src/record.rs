//! The `.preresolved` section, which says what a module was tied to, and how.
//!
//! The section is not loaded (no `SHF_ALLOC`), so a stock kernel ignores it and a patched one reads
//! it from the file. It is 8-byte aligned and little-endian:
//!
//! ```c
//! struct preresolved {
//!         u32 magic;         /* "PRER", 0x52455250 */
//!         u16 version;       /* 1; a reader refuses any other */
//!         u16 mode;          /* 1 anchor, 2 absolute */
//!         u64 text_address;  /* _text as linked; the slide is the running _text less this */
//!         u32 resolved;      /* imports that were preresolved */
//!         u32 from_kernel;   /* imports that the kernel's image exports, resolved or not */
//!         u32 from_modules;  /* all other imports, which the loader still looks up */
//!         u32 build_id_size; /* at most 32 */
//!         u8  build_id[32];  /* the kernel's GNU build id, padded with zeroes */
//! };
//! ```
//!
//! Anchor mode, in which relocations are relative to one import, is only read: forelink 0.2.0 wrote
//! it for unpatched kernels. In absolute mode each preresolved import is an `SHN_ABS` symbol that
//! holds its address as linked. These are the only `SHN_ABS` symbols at or above
//! `__START_KERNEL_map`, which is how a kernel that adds its slide tells them from others.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::kernel::BuildId;
use crate::module::{Module, Section};

pub const SECTION: &str = ".preresolved";
const MAGIC: [u8; 4] = *b"PRER";
const VERSION: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Relocations are relative to one import, which the kernel looks up.
    Anchor = 1,
    /// Imports are `SHN_ABS` symbols.
    Absolute = 2,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Record {
    pub mode: Mode,
    pub build_id: BuildId,
    #[serde(skip)]
    pub text_address: u64,
    pub resolved: u32,
    pub from_kernel: u32,
    pub from_modules: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    magic: [u8; 4],
    version: U16,
    mode: U16,
    text_address: U64,
    resolved: U32,
    from_kernel: U32,
    from_modules: U32,
    build_id_size: U32,
    build_id: [u8; 32],
}

/// Returns how many addresses `module` has the kernel check in place of the build id. Only forelink
/// 0.2.0 wrote such a check, which another build of the kernel can pass.
pub(crate) fn count_sampled_addresses(module: &Module) -> usize {
    const ENTRY_SIZE: usize = 16;
    module.section(".init.tripwire").map_or(0, |section| section.bytes().len() / ENTRY_SIZE)
}

impl Record {
    /// The record of `module`, if it is preresolved.
    pub fn read(module: &Module) -> Result<Option<Self>> {
        let Some(section) = module.section(SECTION) else { return Ok(None) };
        let damaged = || format!("its {SECTION} section is damaged");
        let (stored, _) = Stored::read_from_prefix(section.bytes()).ok().with_context(damaged)?;
        ensure!(stored.magic == MAGIC, damaged());
        ensure!(stored.version == VERSION, "it was preresolved by a newer forelink");
        let build_id = stored.build_id.get(..stored.build_id_size.get() as usize);
        Ok(Some(Self {
            mode: match stored.mode.get() {
                1 => Mode::Anchor,
                2 => Mode::Absolute,
                _ => bail!(damaged()),
            },
            build_id: BuildId(build_id.with_context(damaged)?.to_vec()),
            text_address: stored.text_address.get(),
            resolved: stored.resolved.get(),
            from_kernel: stored.from_kernel.get(),
            from_modules: stored.from_modules.get(),
        }))
    }

    pub fn write(&self, module: &mut Module) -> Result<()> {
        let mut build_id = [0; 32];
        let size = self.build_id.0.len();
        let used = build_id.get_mut(..size).context("the kernel's build id is too long")?;
        used.copy_from_slice(&self.build_id.0);
        let stored = Stored {
            magic: MAGIC,
            version: VERSION.into(),
            mode: (self.mode as u16).into(),
            text_address: self.text_address.into(),
            resolved: self.resolved.into(),
            from_kernel: self.from_kernel.into(),
            from_modules: self.from_modules.into(),
            build_id_size: (size as u32).into(),
            build_id,
        };
        module.set_section(Section::new(SECTION, stored.as_bytes().to_vec()));
        Ok(())
    }
}
