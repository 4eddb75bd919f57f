//! When a simulated device finishes each request.

use std::time::{Duration, Instant};

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Model {
    /// 0.3 ms a request, 100 MB/s, one request at a time
    Emmc,
    /// 1 ms a request, 250 MB/s, 16 requests at a time
    Network,
    /// No delay, for tests that only count
    Instant,
}

/// Requests wait out their latency side by side, up to the queue depth, then share one link.
pub(crate) struct Schedule {
    latency: Duration,
    nanoseconds_per_byte: u64,
    slots_free: Vec<Instant>,
    link_free: Instant,
}

impl Schedule {
    pub(crate) fn new(model: Model, now: Instant) -> Schedule {
        let (microseconds, nanoseconds_per_byte, depth) = match model {
            Model::Emmc => (300, 10, 1),
            Model::Network => (1000, 4, 16),
            Model::Instant => (0, 0, 1),
        };
        let latency = Duration::from_micros(microseconds);
        Schedule { latency, nanoseconds_per_byte, slots_free: vec![now; depth], link_free: now }
    }

    /// Queues a read that arrives `now`, and returns when it is done.
    pub(crate) fn submit(&mut self, now: Instant, bytes: u64) -> Instant {
        let slot = self.slots_free.iter_mut().min().expect("every model has a slot");
        let ready = now.max(*slot) + self.latency;
        *slot = ready.max(self.link_free) + Duration::from_nanos(bytes * self.nanoseconds_per_byte);
        self.link_free = *slot;
        *slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn microseconds(model: Model, requests: usize, bytes: u64) -> u128 {
        let now = Instant::now();
        let mut schedule = Schedule::new(model, now);
        let done = (0..requests).map(|_| schedule.submit(now, bytes)).max().unwrap();
        (done - now).as_micros()
    }

    #[test]
    fn emmc_serves_one_request_at_a_time() {
        assert_eq!(microseconds(Model::Emmc, 10, 100_000), 10 * (300 + 1000));
    }

    #[test]
    fn a_network_disk_overlaps_latency_but_not_transfer() {
        assert_eq!(microseconds(Model::Network, 16, 0), 1000);
        assert_eq!(microseconds(Model::Network, 17, 0), 2000);
        assert_eq!(microseconds(Model::Network, 16, 250_000), 1000 + 16 * 1000);
    }
}
