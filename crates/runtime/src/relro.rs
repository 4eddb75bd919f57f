//! Gives RELRO ranges their private pages before they are relocated: large ones out of huge pages,
//! and the others in one call each. A fault for each page would be the largest cost of a replay.

use forelink_check::arch::page_size;
use forelink_check::system;
use forelink_format::StatCall;
use forelink_format::bindings::Member;
use forelink_format::snapshot::HUGE_PAGE;
use linux_raw_sys::general::{__NR_mremap, MADV_POPULATE_WRITE, MREMAP_FIXED, MREMAP_MAYMOVE};

use crate::link_map::LinkMap;
use crate::memory::{Staging, advise};
use crate::policy::CallPolicy;

/// A smaller load gains less than it costs to read the seccomp mode.
const MIN_TOTAL_SIZE: u64 = 512 << 10;

/// Moving a range costs about as much as copying this in place.
const MIN_MOVED_SIZE: u64 = 128 << 10;

/// The contents stay as they are, whether or not it works.
///
/// # Safety
/// `members` must be paired with their link maps, and must not be relocated yet.
pub unsafe fn make_private<'a>(members: impl Iterator<Item = (&'a Member, LinkMap)> + Clone) {
    let size: u64 = members.clone().map(|it| u64::from(it.0.dense.count)).sum();
    // The program may have added a filter since its start, and another thread could add one now.
    let policy = CallPolicy::new(StatCall::default(), false);
    if size < MIN_TOTAL_SIZE
        || !policy.allows_optional_calls()
        || policy.get_status().thread_count != Some(1)
    {
        return;
    }
    let page = page_size();
    // The pages that ld.so will protect.
    let ranges = members.map(|(member, map)| {
        let start = map.bias().wrapping_add(member.dense.start.into());
        let [start, end] =
            [start, start + u64::from(member.dense.count)].map(|it| it & !(page - 1));
        (start, end - start)
    });
    let size = ranges.clone().map(|it| it.1).filter(|&length| length >= MIN_MOVED_SIZE).sum();
    let staging = (size >= HUGE_PAGE).then(|| Staging::new(&policy, [size; 3]).ok()).flatten();
    let mut next_source = staging.as_ref().map(|staging| staging.start);
    for (start, length) in ranges.filter(|it| it.1 != 0) {
        let Some(source) = next_source.filter(|_| length >= MIN_MOVED_SIZE) else {
            advise(start, length, MADV_POPULATE_WRITE);
            continue;
        };
        next_source = Some(source + length);
        let flags = (MREMAP_MAYMOVE | MREMAP_FIXED).into();
        // SAFETY: `prepare` saw that the range is writable data, and no other thread exists.
        unsafe {
            (source as *mut u8).copy_from_nonoverlapping(start as *const u8, length as usize);
            let _ = system::call(__NR_mremap, [source, length, length, flags, start]);
        }
    }
}
