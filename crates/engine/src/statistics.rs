//! The counts of `stats`: the totals, plus the events that starts have logged since.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use forelink_format::activity::{Event, Outcome};
use forelink_format::name::SNAPSHOT_SUFFIX;
use forelink_model::{EntryKind, StartId};
use forelink_record::{INHERIT_MS, LAUNCH_MS, estimate_start_cost, list_snapshot_files};
use forelink_store::{LockAttempt, Store, Totals};

/// The seconds that a replayed slot saves, on the machine in docs/figures.md.
const SLOT_SAVING: f64 = 0.4e-6;

const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the start, the variant and the path of each snapshot in `store`, sorted by start.
pub(crate) fn list_snapshots(
    store: &Store,
) -> Result<impl Iterator<Item = (StartId, u64, PathBuf)>> {
    let mut ids = store.manifests().list()?;
    ids.sort();
    Ok(ids.into_iter().filter(|id| id.kind == EntryKind::Snapshot).filter_map(|id| {
        let path = store.manifests().read(id).ok()??.files.pop()?;
        let stem = path.file_name()?.to_str()?.strip_suffix(SNAPSHOT_SUFFIX)?;
        Some((id.start, u64::from_str_radix(stem, 16).ok()?, path))
    }))
}

/// Returns the seconds that one hit saves, for each snapshot that `events` name.
fn estimate_savings(store: &Store, events: &[Event]) -> HashMap<u64, f64> {
    let hits = events.iter().filter(|event| event.outcome == Outcome::SnapshotHit);
    let mut savings: HashMap<_, _> = hits.map(|event| (event.value, 0.0)).collect();
    if savings.is_empty() {
        return savings;
    }
    for (_, variant, path) in list_snapshots(store).into_iter().flatten() {
        if let Some(saving) = savings.get_mut(&variant)
            && let Some((bytes, _)) = store.entries().read(&path)
        {
            let cost = estimate_start_cost(list_snapshot_files(&bytes));
            *saving = cost.stock.as_secs_f64() - cost.restore.as_secs_f64();
        }
    }
    savings
}

fn add_events(store: &Store, totals: &mut Totals, events: &[Event]) {
    let savings = estimate_savings(store, events);
    for event in events {
        let start_cost = if event.is_direct { LAUNCH_MS } else { INHERIT_MS } / 1e3;
        let (count, saving) = match event.outcome {
            Outcome::SnapshotHit => {
                (&mut totals.snapshot_hit_count, savings[&event.value] - start_cost)
            }
            Outcome::BindingsHit => {
                (&mut totals.bindings_hit_count, SLOT_SAVING * event.value as f64 - start_cost)
            }
            Outcome::DlopenHit => (&mut totals.dlopen_hit_count, SLOT_SAVING * event.value as f64),
            Outcome::Miss => {
                (totals.miss_counts.entry(event.reason.text().into()).or_default(), -start_cost)
            }
        };
        *count = count.saturating_add(1);
        totals.saved_seconds += saving;
    }
}

fn lock_statistics(store: &Store, timeout: Duration) -> Result<LockAttempt> {
    match store.locks().lock_statistics(timeout) {
        LockAttempt::Busy => bail!("another forelink is updating the statistics; try again"),
        attempt => Ok(attempt),
    }
}

/// Moves the log into the totals.
pub(crate) fn fold_log(store: &Store) -> Result<()> {
    let (_lock, activity) = (lock_statistics(store, Duration::ZERO)?, store.activity());
    let events = activity.take_log()?;
    if events.is_empty() {
        return Ok(());
    }
    let mut totals = activity.read_totals();
    add_events(store, &mut totals, &events);
    activity.write_totals(&totals)
}

pub fn read_statistics(store: &Store) -> Result<Totals> {
    store.check_trust()?;
    let lock = lock_statistics(store, LOCK_TIMEOUT)?;
    let mut totals = store.activity().read_totals();
    add_events(store, &mut totals, &store.activity().read_log()?);
    drop(lock);
    store.locks().remove_idle_file();
    Ok(totals)
}

pub fn reset_statistics(store: &Store) -> Result<()> {
    store.check_trust()?;
    let lock = lock_statistics(store, LOCK_TIMEOUT)?;
    store.activity().remove_statistics()?;
    drop(lock);
    store.locks().remove_idle_file();
    Ok(())
}
