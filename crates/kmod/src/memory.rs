//! Memory limits: `ulimit -v`, `ulimit -d` and the control group's.
//!
//! A failed allocation aborts the process, and a control group kills it, so neither can be reported
//! afterwards. Each step whose memory use depends on its input calls [`require`] first.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Error, Result, anyhow};
use rustix::process::{Resource, getrlimit};

/// Reserved for the allocations that do not grow with the input.
const MARGIN: u64 = 8 << 20;
/// The part of a limit that justifies one more worker thread.
const BYTES_PER_THREAD: u64 = 2 << 30;

struct Limit {
    bytes: u64,
    /// The field of `/proc/self/status` that counts against `bytes`.
    usage_field: &'static str,
}

static LIMITS: LazyLock<Vec<Limit>> = LazyLock::new(|| {
    let limits = [
        (getrlimit(Resource::As).current, "VmSize:"),
        (getrlimit(Resource::Data).current, "VmData:"),
        (read_cgroup_limit(), "RssAnon:"),
    ];
    let limits = limits.into_iter();
    limits.filter_map(|(bytes, usage_field)| Some(Limit { bytes: bytes?, usage_field })).collect()
});

/// Returns the lowest limit of this process's control group and its ancestors.
fn read_cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount_point, file_name) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read_limit = |group: &Path| {
            let text = fs::read_to_string(Path::new(mount_point).join(group).join(file_name));
            text.ok()?.trim().parse().ok()
        };
        Path::new(group).ancestors().filter_map(read_limit).min()
    });
    limits.min()
}

fn get_lowest_limit() -> u64 {
    LIMITS.iter().map(|limit| limit.bytes).min().unwrap_or(u64::MAX)
}

/// Sizes the global thread pool for the memory limit. Call it before any parallel work.
pub fn limit_thread_count() -> Result<()> {
    let thread_count = (get_lowest_limit() / BYTES_PER_THREAD).max(1) as usize;
    if thread_count < std::thread::available_parallelism()?.get().max(2) {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count);
        pool.use_current_thread().build_global()?;
    }
    Ok(())
}

/// Returns how many more bytes the calling thread may allocate. Worker threads get equal shares.
pub(crate) fn get_available() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let read_usage = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
    };
    let unused_bytes = LIMITS.iter().map(|limit| {
        limit.bytes.saturating_sub(read_usage(limit.usage_field).unwrap_or(0) + MARGIN)
    });
    unused_bytes.min().unwrap_or(u64::MAX) / rayon::current_num_threads() as u64
}

/// Fails unless the calling thread may allocate `byte_count` more bytes.
pub(crate) fn require(byte_count: u64) -> Result<()> {
    if byte_count <= get_available() { Ok(()) } else { Err(make_exhausted_error()) }
}

pub(crate) fn make_exhausted_error() -> Error {
    match get_lowest_limit() {
        // Version 1 control groups report "no limit" as a number near 2^63.
        limit if limit >> 60 != 0 => anyhow!("out of memory"),
        limit => anyhow!(
            "out of memory under the limit of {} MiB; raise it (ulimit -v, ulimit -d or the \
             control group's) or strip the file's debug information",
            limit >> 20
        ),
    }
}
