//! The values that the cache stores, without any I/O.
//!
//! Recipes, the policy, workload profiles and the boot plan are user data: every later release must
//! read every earlier format of them. Entries are derived from those, and can be built again.

mod entry;
mod machine;
mod page_set;
mod profile;
mod recipe;
mod start_key;
pub mod text;

pub use entry::{EntryFile, EntryKind};
pub use machine::{CpuidResult, HexNumber, KernelProfile, MachineProfile, Processor};
pub use page_set::PageSet;
pub use profile::{DlopenAction, DlopenStep, ProfileFile, WorkloadProfile};
pub use recipe::{Origin, Policy, PrepareMode, Recipe};
pub use start_key::{StartId, StartKey};
