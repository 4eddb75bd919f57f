//! A job's timeline in the Trace Event Format, which Perfetto and `chrome://tracing` open.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use serde_json::{Value, json};

use crate::accounts::{MAX_SLICE_COUNT, Phase, ProgramTrace, Slice};

/// Maps the traced run's times to microseconds without the tracer's overhead.
///
/// Each interval contributes the share of its length that it would have taken untraced. The clock
/// runs at the sum of the shares of the current intervals, and at most at the real rate.
struct Clock(HashMap<Instant, f64>);

impl Clock {
    /// `intervals` come with their untraced lengths in microseconds.
    fn new(intervals: impl Iterator<Item = (Range<Instant>, f64)>) -> Clock {
        let get_microseconds = |start: Instant, end: Instant| (end - start).as_secs_f64() * 1e6;
        let mut rate_changes = Vec::new();
        for (Range { start, end }, untraced) in intervals {
            let rate = untraced / get_microseconds(start, end).max(untraced).max(1e-3);
            rate_changes.extend([(start, rate), (end, -rate)]);
        }
        rate_changes.sort_by_key(|&(time, _)| time);
        let (mut times, mut rate, mut elapsed) = (HashMap::new(), 0.0_f64, 0.0);
        let mut previous_time = None;
        for (time, change) in rate_changes {
            let start = previous_time.replace(time).unwrap_or(time);
            elapsed += rate.clamp(0.0, 1.0) * get_microseconds(start, time);
            rate += change;
            // Whole numbers add up exactly, so that slices nest.
            times.insert(time, elapsed.round());
        }
        Clock(times)
    }
}

pub struct Timeline<'a> {
    pub slices: &'a [Slice],
    pub programs: &'a [ProgramTrace],
    pub waits: &'a [Range<Instant>],
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

impl Timeline<'_> {
    fn create_event(&self, slice: &Slice, clock: &Clock) -> Value {
        let program = &self.programs[slice.program_index];
        let (category, path): (_, &Path) = match &slice.phase {
            Phase::Loader => ("loader", &program.key.program),
            Phase::Dlopen(Some(index)) => ("dlopen", &program.dlopens[*index].objects[0]),
            Phase::Dlopen(None) => ("dlopen", &program.key.program),
            Phase::Constructors(path) => ("constructors", path),
            Phase::Main | Phase::Tracer => ("run", &program.key.program),
        };
        let (start, end) = (clock.0[&slice.interval.start], clock.0[&slice.interval.end]);
        json!({
            "ph": "X",
            "cat": category,
            "name": format!("{category} {}", get_file_name(path)),
            "pid": slice.process.as_raw(),
            "tid": slice.tid.as_raw(),
            "ts": start,
            "dur": end - start,
            "args": {
                "path": path.display().to_string(),
                "cpu_ms": slice.usage.get_cpu_ms(),
            },
        })
    }

    /// Writes one event to a line.
    pub fn write_json(&self, output: impl Write) -> io::Result<()> {
        let get_work = |it: &Slice| (it.interval.clone(), it.usage.get_cpu_ms() * 1e3);
        let get_wait = |it: &Range<Instant>| (it.clone(), (it.end - it.start).as_secs_f64() * 1e6);
        let clock =
            Clock::new(self.slices.iter().map(get_work).chain(self.waits.iter().map(get_wait)));
        let last_programs: HashMap<_, _> =
            self.slices.iter().map(|slice| (slice.process, slice.program_index)).collect();
        let names = last_programs.into_iter().map(|(process, index)| {
            let name = get_file_name(&self.programs[index].key.program);
            json!({"ph": "M", "name": "process_name", "pid": process.as_raw(), "args": {"name": name}})
        });
        let mut output = io::BufWriter::new(output);
        let is_truncated = self.slices.len() == MAX_SLICE_COUNT;
        write!(output, r#"{{"otherData":{{"truncated":{is_truncated}}},"traceEvents":["#)?;
        let events = self.slices.iter().map(|slice| self.create_event(slice, &clock));
        for (index, event) in names.chain(events).enumerate() {
            write!(output, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(output, "\n]}}")?;
        output.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn consecutive_intervals_get_their_untraced_lengths() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut time, mut intervals) = (Instant::now(), Vec::new());
            for _ in 0..50 {
                let length = random.u64(0..10_000);
                let start = time + Duration::from_micros(random.u64(0..100));
                time = start + Duration::from_micros(length);
                intervals.push((start..time, random.u64(0..=length) as f64));
            }
            let clock = Clock::new(intervals.iter().cloned());
            for (interval, expected) in intervals {
                assert_eq!(clock.0[&interval.end] - clock.0[&interval.start], expected, "{seed}");
            }
        }
    }

    #[test]
    fn parallel_intervals_take_no_longer_than_they_did() {
        let start = Instant::now();
        let end = start + Duration::from_micros(100);
        assert_eq!(Clock::new(vec![(start..end, 80.0); 4].into_iter()).0[&end], 100.0);
    }
}
