//! Which pages of a file a boot has used, as far as the page cache tells.

use std::fs::File;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use forelink_check::arch::page_size;
use forelink_model::PageSet;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Of a longer file, only the start is examined.
const MAX_LENGTH: u64 = 4 << 30;

pub(super) fn read_used_pages(file: &File) -> Result<PageSet> {
    let (length, page) = (file.metadata()?.len().min(MAX_LENGTH), page_size());
    let mapped_length = NonZeroUsize::new(length as usize).context("the file is empty")?;
    let mut states = vec![0u8; length.div_ceil(page) as usize];
    // SAFETY: the mapping is new and is never accessed, and `states` has a byte for each page.
    unsafe {
        let address =
            mmap(None, mapped_length, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0)?;
        let result = Errno::result(libc::mincore(
            address.as_ptr(),
            mapped_length.get(),
            states.as_mut_ptr(),
        ));
        munmap(address, mapped_length.get())?;
        result?;
    }
    let mut pages = PageSet::default();
    for (index, _) in (0..).zip(states).filter(|(_, state)| state & 1 != 0) {
        pages.insert(index * page..(index + 1) * page);
    }
    pages.compact();
    Ok(pages)
}
