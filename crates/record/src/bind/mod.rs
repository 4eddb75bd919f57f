//! Bindings: what the loader writes into symbolic relocations, for a start and for each `dlopen`.

mod dlopen;
mod file;
pub mod maps;
mod object;
mod session;
mod start;
mod stored;
mod tables;

pub(crate) use dlopen::add_dlopen_offsets;
pub use dlopen::{DlopenCall, build_dlopen_bindings, inspect_dlopen_bindings};
pub use start::{build_bindings, digest_bindings, digest_stored_bindings, inspect_bindings};
pub use stored::merge_bindings;
