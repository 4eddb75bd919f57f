//! Threads without libc, which overlap the round trips of a start. They are optional calls.
//!
//! What this relies on in Linux:
//! - Closing any descriptor of a file drops the record locks that the descriptor table holds on it,
//!   and a program can inherit such locks. So each thread has a table of its own.
//! - A thread's id is cleared a moment before the thread leaves the process.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use linux_raw_sys::general::*;

use crate::arch;
use crate::system::call;

pub const MAX_THREAD_COUNT: usize = 32;
/// The size of the buffer that holds the stacks of all threads.
pub const SCRATCH_SIZE: usize = 1 << 20;
const STACK_ALIGNMENT: usize = 16;
const STACK_SIZE: usize = SCRATCH_SIZE / MAX_THREAD_COUNT - STACK_ALIGNMENT;

/// Calls `work` on up to `thread_count` new threads, and `foreground_work` on this one. The threads
/// have left the process when it returns. A resource limit can leave fewer threads, or none.
///
/// `work` must use no thread-local storage.
pub fn run_in_threads<Work: Fn() + Sync>(
    thread_count: usize,
    scratch: &mut [u8; SCRATCH_SIZE],
    work: Work,
    foreground_work: impl FnOnce(),
) {
    extern "C" fn enter_thread<Work: Fn()>(work: u64) {
        // SAFETY: `run_in_threads` passes its own closure, and waits for this thread.
        unsafe { (*(work as *const Work))() }
    }
    // Debuggers are not told of these threads.
    let flags = CLONE_VM
        | CLONE_SIGHAND
        | CLONE_THREAD
        | CLONE_UNTRACED
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_CLEARTID;
    let stacks = (scratch.as_mut_ptr() as usize).next_multiple_of(STACK_ALIGNMENT);
    let id_words = [const { AtomicU32::new(0) }; MAX_THREAD_COUNT];
    let mut thread_ids = [0; MAX_THREAD_COUNT];
    for (index, (id, word)) in thread_ids.iter_mut().zip(&id_words).take(thread_count).enumerate() {
        let (stack, argument) = (stacks + (index + 1) * STACK_SIZE, &raw const work as u64);
        // SAFETY: the stack, the word and the closure outlive the thread, which is joined below.
        *id = unsafe {
            arch::spawn(flags, stack as u64, word.as_ptr(), enter_thread::<Work>, argument)
        };
    }
    foreground_work();
    let started = thread_ids.iter().zip(&id_words).filter(|it| *it.0 > 0);
    started.for_each(|(&id, word)| join_thread(id, word));
}

/// Returns whether `predicate` holds for each index below `item_count`. Its second parameter is
/// below [`MAX_THREAD_COUNT`], and differs between threads. Without any thread the result is false.
pub fn test_all_in_threads(
    item_count: usize,
    scratch: &mut [u8; SCRATCH_SIZE],
    predicate: impl Fn(usize, usize) -> bool + Sync,
) -> bool {
    let [next_thread, next_item, true_count] = [const { AtomicUsize::new(0) }; 3];
    let test_items = || {
        let thread_index = next_thread.fetch_add(1, Relaxed);
        while let item_index = next_item.fetch_add(1, Relaxed)
            && item_index < item_count
        {
            match predicate(item_index, thread_index) {
                true => drop(true_count.fetch_add(1, Relaxed)),
                false => next_item.store(item_count, Relaxed),
            }
        }
    };
    run_in_threads(item_count.div_ceil(2), scratch, test_items, || ());
    true_count.into_inner() == item_count
}

/// Waits until the thread `id`, which the kernel keeps in `id_word`, has left the process.
fn join_thread(id: i64, id_word: &AtomicU32) {
    // SAFETY: the kernel only reads the word, and signal zero is never sent.
    unsafe {
        while id_word.load(Acquire) != 0 {
            let _ = call(__NR_futex, [id_word.as_ptr() as u64, FUTEX_WAIT.into(), id as u64]);
        }
        let process = call(__NR_getpid, []).unwrap_or(0);
        while call(__NR_tgkill, [process, id as u64, 0]).is_ok() {
            let _ = call(__NR_sched_yield, []);
        }
    }
}
