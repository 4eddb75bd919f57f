//! What this process knows about the machine that it runs on.

use std::ffi::OsString;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use forelink_check::start::is_loader_variable;
use forelink_format::name::Audit;

pub(crate) fn own_auxiliary_vector() -> Result<&'static [[u64; 2]]> {
    static VECTOR: OnceLock<Vec<[u64; 2]>> = OnceLock::new();
    if let Some(vector) = VECTOR.get() {
        return Ok(vector);
    }
    let bytes = std::fs::read("/proc/self/auxv")
        .context("cannot read /proc/self/auxv; is /proc mounted?")?;
    Ok(VECTOR.get_or_init(|| forelink_trace::parse_auxiliary_vector(&bytes).collect()))
}

/// Returns the digest of all that a snapshot depends on in this processor and kernel.
pub fn get_machine_digest() -> Result<u64> {
    // A virtual machine traps each CPUID instruction.
    static DIGEST: OnceLock<u64> = OnceLock::new();
    let vector = own_auxiliary_vector()?;
    // SAFETY: it is this process's own vector.
    Ok(*DIGEST.get_or_init(|| unsafe { forelink_check::start::get_machine_digest(vector) }))
}

/// Returns the variables in `environment` that ld.so reads, sorted. Each is `NAME=value`.
pub fn filter_loader_variables(environment: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let is_read = |variable: &OsString| {
        let bytes = variable.as_encoded_bytes();
        is_loader_variable(bytes) && !Audit::is_variable(bytes)
    };
    let mut variables: Vec<OsString> = environment.into_iter().filter(is_read).collect();
    variables.sort();
    variables
}
