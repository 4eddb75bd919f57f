//! The background worker. It builds what starts through `run` have asked for.
//!
//! One worker at a time serves a cache, so preparing never takes more than one processor.

mod calls;
mod history;
mod requests;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use forelink_store::{LockAttempt, QueueEntry, Store};

use crate::failures::Circumstances;
use crate::launch::get_activity;
use crate::statistics::fold_log;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Executes a function in a child process, and returns its exit code, or `None` if a seccomp filter
/// killed it.
pub type Isolate<'a> = &'a dyn Fn(&dyn Fn() -> u8) -> Result<Option<u8>>;

pub struct Worker<'a> {
    pub store: &'a Store,
    /// Those of the `run` that started it.
    pub circumstances: Circumstances,
    pub isolate: Isolate<'a>,
    /// Whether to build at once what the back-off or another worker would delay.
    pub ignores_delays: bool,
}

/// The entries that wait for their files to be stable, and when each is examined again.
type DueTimes = HashMap<QueueEntry, Instant>;

impl Worker<'_> {
    /// Serves the queue until it is empty and `is_job_running` returns false.
    pub fn serve(&self, is_job_running: impl Fn() -> bool) -> Result<()> {
        let (mut due_times, mut lock) = (DueTimes::new(), None);
        // An earlier worker may have been killed, so the first pass does not depend on the flag.
        let (mut is_first_pass, mut poll_interval) = (true, MIN_POLL_INTERVAL);
        loop {
            // Read first, so that the pass below sees all that the job has written.
            let is_running = is_job_running();
            let is_due = due_times.values().any(|&time| time <= Instant::now());
            let is_pending = get_activity(self.store).is_worker_needed();
            if std::mem::take(&mut is_first_pass) || is_due || is_pending {
                let attempt =
                    lock.take().unwrap_or_else(|| self.store.locks().lock_worker(Duration::ZERO));
                // The holder of the lock tests the flag after it has released it.
                if !matches!(attempt, LockAttempt::Busy) {
                    self.serve_queue(&mut due_times, None)?;
                    lock = (!due_times.is_empty()).then_some(attempt);
                    poll_interval = MIN_POLL_INTERVAL;
                    continue;
                }
            }
            if due_times.is_empty() && !is_running {
                self.store.locks().remove_idle_file();
                return Ok(());
            }
            std::thread::sleep(poll_interval);
            poll_interval = (2 * poll_interval).min(MAX_POLL_INTERVAL);
        }
    }

    /// Makes one pass over the queue. After `time_limit` it begins no further entry.
    pub fn serve_once(&self, time_limit: Option<Duration>) -> Result<()> {
        self.serve_queue(&mut DueTimes::new(), time_limit.map(|limit| Instant::now() + limit))
    }

    fn serve_queue(&self, due_times: &mut DueTimes, deadline: Option<Instant>) -> Result<()> {
        let (activity, mut old_times) = (self.store.activity(), std::mem::take(due_times));
        let entries = activity.take_queue(forelink_record::get_machine_digest()?)?;
        // A rebuild can remove the snapshot that the estimate for an event needs.
        let _ = fold_log(self.store);
        for (index, entry) in entries.into_iter().enumerate() {
            if index > 0 && deadline.is_some_and(|it| it <= Instant::now()) {
                get_activity(self.store).mark_pending();
                break;
            }
            let due_time = old_times.remove(&entry).filter(|&time| time > Instant::now());
            let due_time = due_time.or_else(|| {
                let served = match entry {
                    QueueEntry::Request { .. } => requests::serve_request(self, &entry),
                    QueueEntry::Calls { variant, .. } => calls::serve_calls(self, &entry, variant),
                };
                // After an error, the next start asks again.
                let delay = served.inspect_err(|_| drop(activity.remove_entry(&entry))).ok()??;
                Some(Instant::now() + delay)
            });
            due_times.extend(due_time.map(|time| (entry, time)));
        }
        Ok(())
    }

    /// Returns the number of builds in `series` that count for the back-off.
    fn count_builds(&self, series: Option<&forelink_store::BuildHistory>) -> u32 {
        series.filter(|_| !self.ignores_delays).map_or(0, |it| it.build_count)
    }
}
