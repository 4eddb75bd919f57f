//! Function ordering: first calls, and the linker files for them.
//!
//! [`record`] writes a [`Recording`]; [`merge`] turns several into one order; [`emit`] spells that
//! for a linker, and [`check`] measures it against a linked file.

mod arch;
mod check;
mod diagnosis;
mod emit;
mod merge;
mod output;
mod record;
mod recording;
mod resolve;
mod space;
mod symbols;

pub use check::{Layout, Verdict, check};
pub use emit::{Linker, emit};
pub use merge::{MergedFunction, advice, merge};
pub use output::RecordingOutput;
pub use record::record;
pub use recording::{Function, Object, Recording, Symbols};
pub use resolve::respell;
pub use symbols::{Binary, SYSTEM_DEBUG_DIRECTORY};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
