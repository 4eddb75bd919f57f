//! Kernel modules: their linking, done at build time.
//!
//! [`Kernel`] reads an image, [`Module`] reads, edits and writes one module, and [`Tree`] runs an
//! edit over a directory of them.

pub mod arch;
mod btf;
mod certificate;
pub mod compatibility;
pub mod compression;
pub mod digest;
pub mod explain;
pub mod hash;
pub mod kernel;
mod ksymtab;
pub mod memory;
pub mod module;
pub mod optimize;
pub mod preresolve;
mod prune;
pub mod record;
pub mod signature;
pub mod signing_key;
mod strings;
mod trace_enums;
pub mod tree;
mod unwind;

pub use kernel::{BuildId, Kernel};
pub use ksymtab::Export;
pub use module::Module;
pub use signature::Signatures;
pub use tree::Tree;
