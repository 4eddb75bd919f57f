//! Each on-disk layout and each reason for a miss, defined once for writer and reader.

#![no_std]

#[cfg(feature = "write")]
extern crate alloc;

pub mod activity;
pub mod bindings;
pub mod container;
pub mod elf;
mod file;
mod miss;
pub mod name;
pub mod patch;
pub mod plan;
mod region;
mod settings;
pub mod snapshot;
mod version;

pub use container::Span;
pub use file::{Extent, File, Identity, Probe, ProbeKind, SearchDirectory, ValidationMethod};
pub use miss::{Miss, Reason};
pub use region::{Bases, Place, Region};
pub use settings::{RuntimeBuild, Settings, StatCall};
pub use xxhash_rust::xxh3::xxh3_64_with_seed as digest;
