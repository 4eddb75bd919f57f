//! Keeps the analysis within 3 times the size of its input, and turns a failed allocation into an
//! error. The text takes one of those shares, and the lists that grow with it the other two.

use std::cell::Cell;
use std::cmp::Reverse;

use anyhow::{Context, Result};

pub const OUT_OF_MEMORY: &str = "out of memory: the analysis takes up to 3 times the log's size; \
                                 raise the memory limit, or cut out the boot that you need";
const BASE_BUDGET_BYTES: usize = 4 << 20;

pub struct MemoryBudget {
    remaining_bytes: Cell<usize>,
}

impl MemoryBudget {
    pub fn new(input_bytes: usize) -> Self {
        Self { remaining_bytes: Cell::new(2 * input_bytes + BASE_BUDGET_BYTES) }
    }

    /// Appends `item` to `list`, and charges its size to the budget.
    pub fn push<T>(&self, list: &mut Vec<T>, item: T) -> Result<()> {
        let remaining_bytes = self.remaining_bytes.get().checked_sub(size_of::<T>()).context(
            "its lines are so short that the analysis would take over 3 times its size in memory; \
             cut out the boot that you need",
        )?;
        self.remaining_bytes.set(remaining_bytes);
        if list.len() == list.capacity() {
            // Doubling would reserve address space that counts against `ulimit -v`.
            list.try_reserve_exact(list.len() / 16 + 64).ok().context(OUT_OF_MEMORY)?;
        }
        list.push(item);
        Ok(())
    }
}

/// Returns the `limit` items with the largest `key`, largest first, in memory bounded by `limit`.
pub fn select_largest<T>(
    items: impl IntoIterator<Item = T>,
    limit: usize,
    key: impl Fn(&T) -> u64,
) -> Vec<T> {
    let mut selected = Vec::new();
    for item in items {
        push_bounded(&mut selected, item, limit, &key);
    }
    retain_largest(&mut selected, limit, key);
    selected
}

/// Appends `item`, and discards all but the `limit` largest once `list` holds twice as many.
pub fn push_bounded<T>(list: &mut Vec<T>, item: T, limit: usize, key: impl Fn(&T) -> u64) {
    list.push(item);
    if list.len() / 2 >= limit {
        retain_largest(list, limit, key);
    }
}

pub fn retain_largest<T>(list: &mut Vec<T>, limit: usize, key: impl Fn(&T) -> u64) {
    list.sort_by_key(|item| Reverse(key(item)));
    list.truncate(limit);
}
