//! Parallel work with a progress display.

use rayon::prelude::*;

/// Starts a progress display with a label and a step count. The result is called after each step.
pub type ProgressFactory = fn(&'static str, usize) -> Box<dyn Fn() + Sync>;

/// Calls `work` for each item on all processors. Items start in their order.
pub fn map_in_parallel<T: Sync, R: Send>(
    create_progress: ProgressFactory,
    label: &'static str,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    if items.len() <= 1 {
        return items.iter().map(work).collect();
    }
    let advance = create_progress(label, items.len());
    let numbered = items.iter().enumerate().par_bridge().map(|(index, item)| (index, work(item)));
    let mut results: Vec<_> = numbered.inspect(|_| advance()).collect();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
