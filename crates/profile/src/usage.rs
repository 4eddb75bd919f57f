//! A thread's processor time, and the part of it that tracing has caused.
//!
//! The wall clock is of no use under ptrace: each stop waits for the tracer. The scheduler's count
//! leaves that wait out, but includes the kernel's work to stop and resume the thread.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::ops::{AddAssign, Sub};

use forelink_trace::Pid;

/// A reading of a thread's counters, or the difference between two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu_ns: u64,
    pub stop_count: u64,
    /// The part of `cpu_ns` that those stops have cost.
    pub overhead_ns: u64,
    /// The time blocked, as [`crate::sampler`] has seen it.
    pub sleep_ns: u64,
}

impl Sub for Usage {
    type Output = Usage;

    fn sub(self, earlier: Usage) -> Usage {
        Usage {
            cpu_ns: self.cpu_ns.saturating_sub(earlier.cpu_ns),
            stop_count: self.stop_count.saturating_sub(earlier.stop_count),
            overhead_ns: self.overhead_ns.saturating_sub(earlier.overhead_ns),
            sleep_ns: self.sleep_ns.saturating_sub(earlier.sleep_ns),
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Usage) {
        self.cpu_ns += other.cpu_ns;
        self.stop_count += other.stop_count;
        self.overhead_ns += other.overhead_ns;
        self.sleep_ns += other.sleep_ns;
    }
}

/// The untraced time of one of [`is_trivial_call`]'s calls.
const TRIVIAL_CALL_NS: u64 = 200;

impl Usage {
    /// Returns the processor time that it would have taken untraced.
    pub fn get_cpu_ms(self) -> f64 {
        let minimum_ns = (self.stop_count / 2 * TRIVIAL_CALL_NS).min(self.cpu_ns);
        self.cpu_ns.saturating_sub(self.overhead_ns).max(minimum_ns) as f64 / 1e6
    }

    pub fn get_elapsed_ms(self) -> f64 {
        self.get_cpu_ms() + self.sleep_ns as f64 / 1e6
    }
}

/// The processor time that one ptrace stop currently costs the stopped thread. It changes severalfold
/// within a run, depending on whether the tracer's processor has to be woken.
#[derive(Default)]
pub struct StopCost {
    recent_samples: VecDeque<u64>,
    pub ns: u64,
}

impl StopCost {
    /// `sample_ns` is the processor time from the entry stop to the exit stop of a trivial call.
    pub fn add_sample(&mut self, sample_ns: u64) {
        const WINDOW_SIZE: usize = 8;
        self.recent_samples.truncate(WINDOW_SIZE - 1);
        self.recent_samples.push_front(sample_ns);
        let mut samples = Vec::from(self.recent_samples.clone());
        samples.sort_unstable();
        // An interrupt or a last `close` can make a sample arbitrarily long.
        let limit_ns = 4 * samples[(samples.len() - 1) / 2];
        let sum_ns: u64 = samples.iter().map(|&sample| sample.min(limit_ns)).sum();
        self.ns = (sum_ns / samples.len() as u64).saturating_sub(TRIVIAL_CALL_NS);
    }
}

/// Whether system call `number` usually does next to no work, so that its time is that of a stop.
pub fn is_trivial_call(number: i64) -> bool {
    use libc::*;
    [
        SYS_close,
        SYS_fcntl,
        SYS_fstat,
        SYS_geteuid,
        SYS_getpid,
        SYS_getppid,
        SYS_getuid,
        SYS_lseek,
        SYS_prlimit64,
        SYS_rt_sigaction,
        SYS_rt_sigprocmask,
        SYS_set_robust_list,
        SYS_set_tid_address,
    ]
    .contains(&number)
}

/// Reads the start of a file in `/proc/TID/task/TID` with one system call.
pub fn read_thread_file<'a>(tid: Pid, name: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let length = File::open(format!("/proc/{tid}/task/{tid}/{name}")).ok()?.read(buffer).ok()?;
    Some(&buffer[..length])
}

/// Parses the decimal number at the start of a thread's file.
pub fn read_first_number(tid: Pid, name: &str) -> Option<u64> {
    let mut buffer = [0; 32];
    str::from_utf8(read_thread_file(tid, name, &mut buffer)?).ok()?.split(' ').next()?.parse().ok()
}

/// Exact for a stopped or terminated thread. `None` once it has been reaped.
pub fn read_cpu_ns(tid: Pid) -> Option<u64> {
    read_first_number(tid, "schedstat")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_a_stop_follows_recent_samples_and_limits_outliers() {
        let mut cost = StopCost::default();
        [10_200; 8].into_iter().chain([3_200; 8]).for_each(|sample| cost.add_sample(sample));
        assert_eq!(cost.ns, 3_000);
        cost.add_sample(5_000_000);
        assert_eq!(cost.ns, 4_200);
    }

    #[test]
    fn the_overhead_is_subtracted_down_to_the_time_of_the_calls() {
        let (cpu_ns, sleep_ns) = (10_000_000, 1_000_000);
        let usage = Usage { cpu_ns, stop_count: 10_000, overhead_ns: 6_000_000, sleep_ns };
        assert_eq!((usage.get_cpu_ms(), usage.get_elapsed_ms()), (4.0, 5.0));
        assert_eq!(Usage { overhead_ns: 2 * cpu_ns, ..usage }.get_cpu_ms(), 1.0);
    }
}
