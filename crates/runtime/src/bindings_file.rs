//! A private copy of a bindings file, read on demand.
//!
//! The file is never mapped and no descriptor is kept, so a running process does not depend on it.
//! The start stores the index's checksum, and the index holds each body's. If the file is replaced,
//! truncated or deleted later, the loads that have not been read yet are left to ld.so.
//!
//! By then the program may have a seccomp filter of its own. So this makes only calls that every
//! `dlopen` makes, which rules out `pread` and `lseek`.

use forelink_check::system::{Descriptor, Kernel, Syscalls};
use forelink_check::{Entry, get_entry_path, is_trusted};
use forelink_format::bindings::{Bindings, Body, Load, Offsets};
use forelink_format::container::get_checksum;
use forelink_format::name::{self, Name};
use forelink_format::{Reason, StatCall};

use crate::memory::{Mapping, allocate_permanently};
use crate::policy::CallPolicy;

/// Extra capacity in the copy, into which the bytes that it already holds are read and dropped.
const SKIP_BUFFER_SIZE: usize = 64 << 10;

pub struct BindingsFile {
    pub offsets: Offsets,
    /// The name of its directory in the cache, and its own.
    key: u64,
    name: Name<32>,
    user: u32,
    stat_call: StatCall,
    size: usize,
    index_size: usize,
    index_checksum: Option<u64>,
    /// The leading bytes that have been read. They never change.
    copy: &'static [u8],
    /// The memory that follows `copy`.
    unused: &'static mut [u8],
}

impl BindingsFile {
    /// `entry` is the open file, in the directory `key`. Only its header is read.
    pub fn open(
        entry: Entry,
        key: u64,
        suffix: &str,
        user: u32,
        loader_digest: u64,
    ) -> Result<Self, Reason> {
        let mut prefix = [0; Bindings::PEEK];
        let prefix = entry.file.read(&mut prefix).or(Err(Reason::Damaged))?;
        let (index_size, header) = Bindings::peek(prefix)?;
        header.check_loader(loader_digest)?;
        Ok(BindingsFile {
            offsets: header.offsets,
            key,
            name: name::entry(entry.variant, suffix),
            user,
            stat_call: header.stat_call,
            size: entry.size as usize,
            index_size,
            index_checksum: get_checksum(prefix),
            copy: &[],
            unused: &mut [],
        })
    }

    pub fn read_index(&mut self, cache: &[u8]) -> Result<Bindings<'static>, Reason> {
        let bytes = self.read_prefix(cache, self.index_size)?;
        match get_checksum(bytes) == self.index_checksum {
            true => Bindings::parse(bytes),
            false => Err(Reason::Damaged),
        }
    }

    pub fn read_body(&mut self, cache: &[u8], load: &Load) -> Result<Body<'static>, Reason> {
        let end = load.body.offset.saturating_add(load.body.length) as usize;
        load.body(self.read_prefix(cache, self.index_size.saturating_add(end))?)
    }

    /// Returns at least the first `length` bytes. The copy doubles, so the total cost is linear.
    #[inline(never)]
    fn read_prefix(&mut self, cache: &[u8], length: usize) -> Result<&'static [u8], Reason> {
        let old_length = self.copy.len();
        if length <= old_length {
            return Ok(self.copy);
        }
        let path = get_entry_path(cache, self.key, self.name.as_c_str());
        let (file, kernel) = (Descriptor::open(path.as_c_str()), Kernel::new(self.stat_call));
        let file = file.or(Err(Reason::Damaged))?;
        let status = kernel.stat_file(&file).or(Err(Reason::Damaged))?;
        if !is_trusted(status.owner, status.mode, self.user) {
            return Err(Reason::Untrusted);
        }
        if self.unused.is_empty() {
            let capacity = (self.size + SKIP_BUFFER_SIZE) as u64;
            self.unused = allocate_permanently(capacity).or(Err(Reason::CallFailed))?;
        }
        let mut read_exactly = |length: usize| {
            let bytes = self.unused.get_mut(..length).and_then(|buffer| file.read(buffer).ok());
            bytes.filter(|bytes| bytes.len() == length).map(drop).ok_or(Reason::Damaged)
        };
        for offset in (0..old_length).step_by(SKIP_BUFFER_SIZE) {
            read_exactly(SKIP_BUFFER_SIZE.min(old_length - offset))?;
        }
        let new_length = length.max(2 * old_length).min(self.size);
        read_exactly(new_length - old_length)?;
        let start = self.unused.as_ptr() as usize - old_length;
        self.unused.split_off_mut(..new_length - old_length).ok_or(Reason::Damaged)?;
        // SAFETY: these bytes of the allocation have been filled, and `unused` no longer covers them.
        self.copy = unsafe { core::slice::from_raw_parts(start as *const u8, new_length) };
        Ok(self.copy)
    }

    /// # Safety
    /// The index must have been read, and nothing may use the index or a body afterwards.
    pub unsafe fn release_copy(&mut self, policy: &CallPolicy) {
        let length = (self.copy.len() + self.unused.len()) as u64;
        // SAFETY: guaranteed by the caller.
        drop(unsafe { Mapping::from_range(policy, self.copy.as_ptr() as u64, length) });
    }
}
