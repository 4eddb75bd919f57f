//! Breakpoints that are removed when they are hit, so that no instruction is ever single-stepped.

use std::collections::HashMap;

use anyhow::Result;
use forelink_trace::arch::BREAKPOINT;
use forelink_trace::{Breakpoint, Tracee};

/// The breakpoints of one address space, each with the events that it stands for.
///
/// One that was hit stays listed without events: another thread may have hit it too, and a
/// concurrent `fork` may have copied it.
#[derive(Clone)]
pub struct Breakpoints<E>(HashMap<u64, Site<E>>);

#[derive(Clone)]
struct Site<E> {
    breakpoint: Breakpoint,
    /// Identifies the object whose code it is in, if that can be unloaded.
    owner: Option<u64>,
    events: Vec<E>,
}

fn is_set(thread: &Tracee, address: u64) -> Result<bool> {
    let mut code = BREAKPOINT;
    thread.read(address, &mut code)?;
    Ok(code == BREAKPOINT)
}

impl<E> Breakpoints<E> {
    pub fn new() -> Self {
        Breakpoints(HashMap::new())
    }

    /// Returns false if `address` cannot be written, or holds a breakpoint that is not in this set.
    pub fn insert(&mut self, thread: &Tracee, address: u64, owner: Option<u64>, event: E) -> bool {
        match (is_set(thread, address), self.0.get_mut(&address)) {
            (Ok(true), Some(site)) => site.events.push(event),
            (Ok(false), _) => match thread.set_breakpoint(address) {
                Ok(breakpoint) => {
                    drop(self.0.insert(address, Site { breakpoint, owner, events: vec![event] }))
                }
                Err(_) => return false,
            },
            _ => return false,
        }
        true
    }

    /// Removes the breakpoint at `address`. Returns `None` if it is not in this set.
    pub fn take_events(&mut self, thread: &Tracee, address: u64) -> Result<Option<Vec<E>>> {
        let Some(Site { breakpoint, events, .. }) = self.0.get_mut(&address) else {
            return Ok(None);
        };
        if is_set(thread, address)? {
            thread.clear_breakpoint(breakpoint)?;
        }
        Ok(Some(std::mem::take(events)))
    }

    /// Drops the breakpoints of an object that has been unmapped.
    pub fn remove_owner(&mut self, owner: u64) {
        self.0.retain(|_, site| site.owner != Some(owner));
    }

    pub fn clear_all(&mut self, thread: &Tracee) {
        for address in Vec::from_iter(self.0.keys().copied()) {
            // This fails only if the memory is gone.
            let _ = self.take_events(thread, address);
        }
    }
}
