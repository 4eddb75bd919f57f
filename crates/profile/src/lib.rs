//! Measures what the loader costs a program or a whole job, and what forelink gains: the work behind
//! `explain` and `bench`.

mod accounts;
mod benchmark;
mod breakpoints;
mod code_probe;
mod cold;
mod gain;
mod job;
mod job_report;
mod objects;
mod observer;
mod program;
mod sampler;
mod start_saving;
mod timeline;
mod timeout;
mod timing;
mod usage;

pub use benchmark::{BenchmarkOptions, BenchmarkReport, run_benchmark};
pub use cold::Traffic;
pub use gain::{ActivationMode, Gain};
pub use job::{JobOptions, explain_job};
pub use job_report::{JobReport, ProgramReport};
pub use program::{Cost, Explanation, ObjectTime, PagePlan, StartStatus, explain_program};
pub use start_saving::estimate_start_saving;
pub use timing::Spread;
