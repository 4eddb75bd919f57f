//! Memory that the runtime maps for itself.

use core::cell::Cell;
use core::mem::ManuallyDrop;
use core::slice;

use forelink_check::arch::page_size;
use forelink_check::system::{self, Descriptor};
use forelink_format::snapshot::HUGE_PAGE;
use linux_raw_sys::general::*;

use crate::policy::CallPolicy;

pub const WRITABLE: u32 = PROT_READ | PROT_WRITE;
/// The flag of ld.so's read-only file mappings. On x86-64 each start maps libc's headers in that
/// way. Elsewhere those are executable, which leaves the mapping of `ld.so.cache`.
const FILE_FLAGS: u32 = if cfg!(target_arch = "x86_64") { MAP_DENYWRITE } else { 0 };

/// Maps zeros that are never released.
pub fn allocate_permanently(length: u64) -> system::Result<&'static mut [u8]> {
    // SAFETY: the kernel chooses a free range, which nothing else refers to.
    unsafe {
        let address = system::map(0, length, WRITABLE, 0, None)?;
        Ok(slice::from_raw_parts_mut(address as *mut u8, length as usize))
    }
}

/// A range of addresses that is released when this is dropped.
pub struct Mapping<'p> {
    pub address: u64,
    pub length: u64,
    policy: &'p CallPolicy,
    /// For a range at the top of the heap, the program break without it.
    previous_break: Option<u64>,
}

fn set_break(address: u64) -> u64 {
    // SAFETY: callers move the break only over a range of their own.
    unsafe { system::call(__NR_brk, [address]) }.unwrap_or(0)
}

impl<'p> Mapping<'p> {
    /// Maps zeros, or `file` from an offset, at `address_hint` if that range is free.
    pub fn new(
        policy: &'p CallPolicy,
        address_hint: u64,
        length: u64,
        protection: u32,
        file: Option<(&Descriptor, u64)>,
    ) -> system::Result<Self> {
        let flags = if file.is_some() { FILE_FLAGS } else { 0 };
        // SAFETY: without MAP_FIXED the kernel chooses a free range.
        let address = unsafe { system::map(address_hint, length, protection, flags, file) }?;
        Ok(Mapping { address, length, policy, previous_break: None })
    }

    /// # Safety
    /// The caller must own the range.
    pub unsafe fn from_range(policy: &'p CallPolicy, address: u64, length: u64) -> Self {
        Mapping { address, length, policy, previous_break: None }
    }

    /// Grows the heap, which no allocator uses yet. ld.so always calls `brk`, so unlike other
    /// memory this can be released where `munmap` is forbidden.
    fn on_heap(policy: &'p CallPolicy, length: u64) -> system::Result<Self> {
        let previous_break = set_break(0);
        let address = previous_break.next_multiple_of(page_size());
        match set_break(address + length) == address + length {
            true => Ok(Mapping { address, length, policy, previous_break: Some(previous_break) }),
            false => Err(linux_raw_sys::errno::ENOMEM),
        }
    }

    /// # Safety
    /// The whole range must be readable.
    pub unsafe fn get_bytes(&self) -> &[u8] {
        // SAFETY: guaranteed by the caller, and the range is mapped while `self` is borrowed.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length as usize) }
    }

    /// Keeps the range mapped for the life of the process, and returns its address.
    pub fn leak(self) -> u64 {
        ManuallyDrop::new(self).address
    }

    /// Turns unused zeros into a reservation, which `RLIMIT_DATA` does not count. ld.so maps zeros
    /// only as writable, so a filter may forbid reserving addresses with one call.
    pub fn convert_to_reservation(&self) {
        // SAFETY: this value owns the range, and has lent no mutable reference to it.
        let _ = unsafe { system::protect(self.address, self.length, PROT_READ) };
    }

    /// Frees the memory, and leaves the addresses reserved.
    pub fn discard(self) {
        ManuallyDrop::new(self).replace_with_reservation();
    }

    fn replace_with_reservation(&self) {
        // SAFETY: this value owns the range.
        let _ = unsafe { system::map(self.address, self.length, WRITABLE, MAP_FIXED, None) };
        self.convert_to_reservation();
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        match self.previous_break {
            // An ifunc resolver may have called `malloc` meanwhile.
            Some(address) if set_break(0) == self.address + self.length => drop(set_break(address)),
            // SAFETY: this value owns the range.
            None if self.policy.allows_munmap() => unsafe {
                system::unmap(self.address, self.length)
            },
            _ => self.replace_with_reservation(),
        }
    }
}

/// At least `size`, and no multiple of 2 MiB. The kernel aligns such mappings to 2 MiB, which would
/// cost the libraries below them nine bits of randomness.
pub fn avoid_huge_alignment(size: u64) -> u64 {
    let page = page_size();
    let size = size.next_multiple_of(page);
    if size.is_multiple_of(HUGE_PAGE) { size + page } else { size }
}

/// An optional call that never changes the content of the range.
pub fn advise(address: u64, length: u64, advice: u32) {
    // SAFETY: callers pass only advice that keeps the content.
    let _ = unsafe { system::call(__NR_madvise, [address, length, advice.into()]) };
}

/// Memory in which pages are built before `mremap` moves them. It makes optional calls.
pub struct Staging<'p> {
    mapping: Mapping<'p>,
    pub start: u64,
    /// The leading bytes of `mapping` that are unmapped already.
    released_size: Cell<u64>,
}

impl<'p> Staging<'p> {
    /// Of its `size` bytes, the first `used_size` are populated and the first `moved_size` will be
    /// moved.
    pub fn new(
        policy: &'p CallPolicy,
        [moved_size, used_size, size]: [u64; 3],
    ) -> system::Result<Staging<'p>> {
        // The kernel frees a huge page only as a whole, and counts its unmapped rest in no process's
        // RSS. So only those that are moved entirely are used.
        let huge_size = moved_size / HUGE_PAGE * HUGE_PAGE;
        let alignment = if huge_size == 0 { 1 } else { HUGE_PAGE };
        let length = avoid_huge_alignment(size + alignment - 1);
        let mapping = Mapping::new(policy, 0, length, WRITABLE, None)?;
        let start = mapping.address.next_multiple_of(alignment);
        if length > HUGE_PAGE {
            // For systems that have transparent huge pages always on.
            let small_start = start + huge_size;
            advise(small_start, mapping.address + length - small_start, MADV_NOHUGEPAGE);
        }
        if huge_size != 0 {
            advise(start, huge_size, MADV_HUGEPAGE);
        }
        // Each huge page is cleared at its first write, which then finds it in the processor's cache.
        advise(start + huge_size, used_size - huge_size, MADV_POPULATE_WRITE);
        Ok(Staging { mapping, start, released_size: Cell::new(0) })
    }

    /// For pages that are copied instead of moved. It makes no optional call.
    pub fn for_copying(policy: &'p CallPolicy, size: u64) -> system::Result<Staging<'p>> {
        let mapping = Mapping::on_heap(policy, size.next_multiple_of(page_size()))?;
        Ok(Staging { start: mapping.address, mapping, released_size: Cell::new(0) })
    }

    /// Gives up the addresses of the first `moved_size` bytes. Other code that runs before this is
    /// dropped may then map memory there.
    ///
    /// # Safety
    /// They must not be used again.
    pub unsafe fn release_moved_range(&self, moved_size: u64) {
        self.released_size.set(self.start + moved_size - self.mapping.address);
        // SAFETY: guaranteed by the caller.
        unsafe { system::unmap(self.mapping.address, self.released_size.get()) }
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.mapping.address += self.released_size.get();
        self.mapping.length -= self.released_size.get();
    }
}
