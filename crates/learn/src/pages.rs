//! Which pages of files one address space touches, by mapping them or by reading them.
//!
//! `pagemap` shows the pages that are mapped in, but a fault maps its cached neighbours too. The
//! kernel stops doing that in a mapping that is registered with a userfaultfd for write protection,
//! even if nothing is protected. From Linux 6.7 any private mapping can be registered. Where that
//! fails, and in a forked child, a plan gets up to twice the pages that it needs.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use forelink_check::arch::page_size;
use forelink_trace::{MMapPath, Pid, SyscallStop, Tracee};
use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use crate::files::{Files, Reader};

const UFFD_API: u64 = 0xaa;
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<uffdio_api>(UFFDIO, _UFFDIO_API);
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<uffdio_register>(UFFDIO, _UFFDIO_REGISTER);
const REGISTER_MODE_WP: u64 = 2;
/// Of a longer mapping, only the start is examined.
const LONGEST_MAPPING: u64 = 4 << 30;

#[derive(Clone, Copy)]
struct FileMapping {
    end: u64,
    file: usize,
    offset: u64,
}

pub(super) struct Pages {
    reader: Reader,
    faults: Option<OwnedFd>,
    /// By their starts.
    mappings: BTreeMap<u64, FileMapping>,
    /// The call that each thread is in. Its registers may not survive until the exit.
    calls: HashMap<Pid, (i64, [u64; 6])>,
}

impl Pages {
    /// For a process that has just executed a program.
    pub fn new(
        thread: &Tracee,
        reader: Reader,
        faults: Option<OwnedFd>,
        files: &mut Files,
    ) -> Pages {
        let faults = faults.filter(|faults| {
            let mut api =
                uffdio_api { api: UFFD_API, features: UFFD_FEATURE_WP_ASYNC.into(), ioctls: 0 };
            // SAFETY: the kernel reads and fills this structure.
            unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_API, &raw mut api) == 0 }
        });
        let mut pages = Pages { reader, faults, mappings: BTreeMap::new(), calls: HashMap::new() };
        for map in thread.maps().unwrap_or_default() {
            if let MMapPath::Path(path) = &map.pathname
                && let Some(file) = files.executed(path)
            {
                pages.add(map.address.0..map.address.1, file, map.offset, files);
            }
        }
        pages
    }

    pub fn forked(&self) -> Pages {
        let (reader, mappings) = (self.reader, self.mappings.clone());
        Pages { reader, faults: None, mappings, calls: HashMap::new() }
    }

    pub fn syscall(&mut self, thread: &Tracee, at: SyscallStop, files: &mut Files) -> Result<()> {
        let registers = thread.registers()?;
        if at == SyscallStop::Entry {
            let call = (registers.syscall_number(), registers.syscall_arguments());
            self.before(thread, call, files);
            self.calls.insert(thread.pid(), call);
        } else if let Some(call) = self.calls.remove(&thread.pid())
            && (registers.result() as i64) >= 0
        {
            // What cannot be seen, as in a process that forbids it, is only missing from the plan.
            self.after(thread, call, registers.result(), files);
        }
        Ok(())
    }

    /// Looks at the pages that a call is about to take away.
    fn before(&mut self, thread: &Tracee, (number, arguments): (i64, [u64; 6]), files: &mut Files) {
        let [address, length, _, flags, ..] = arguments;
        let range = address..address.saturating_add(length);
        match number {
            libc::SYS_execve | libc::SYS_execveat => self.scan_all(thread, files),
            libc::SYS_madvise => self.scan(thread, range, files),
            libc::SYS_mmap if flags & u64::from(MAP_FIXED) == 0 => {}
            libc::SYS_mmap | libc::SYS_munmap | libc::SYS_mremap => {
                self.scan(thread, range.clone(), files);
                self.remove(range);
            }
            _ => {}
        }
    }

    fn after(
        &mut self,
        thread: &Tracee,
        (number, arguments): (i64, [u64; 6]),
        result: u64,
        files: &mut Files,
    ) -> Option<()> {
        match (number, arguments) {
            (libc::SYS_openat, [directory_fd, name, flags, ..]) => {
                let name = thread.read_string(name).ok()?;
                files.opened(thread, directory_fd as i32, &name, flags as i32, result);
            }
            (libc::SYS_mmap, [_, length, protection, flags, descriptor, offset])
                if flags & u64::from(MAP_ANONYMOUS) == 0 =>
            {
                let file = files.behind(thread, descriptor)?;
                // A library of data alone has no executable part, but its segments are placed.
                if protection & u64::from(PROT_EXEC) != 0 || flags & u64::from(MAP_FIXED) != 0 {
                    files.mark_as_code(file);
                }
                self.add(result..result + length.min(LONGEST_MAPPING), file, offset, files);
            }
            (libc::SYS_mremap, [_, _, length, ..]) => self.remove(result..result + length),
            (libc::SYS_pread64 | libc::SYS_preadv, [descriptor, _, _, offset, ..])
                if result > 0 =>
            {
                files.touch(
                    self.reader,
                    files.behind(thread, descriptor)?,
                    offset..offset + result,
                );
            }
            // The kernel reads the whole module, unseen.
            (libc::SYS_finit_module, [descriptor, ..]) => {
                let status = fs::metadata(format!("/proc/{}/fd/{descriptor}", thread.pid()));
                files.touch(self.reader, files.behind(thread, descriptor)?, 0..status.ok()?.len());
            }
            // Standard input is the job's own.
            (libc::SYS_read | libc::SYS_readv, [descriptor, ..])
                if descriptor != 0 && result > 0 =>
            {
                let file = files.behind(thread, descriptor)?;
                let state =
                    fs::read_to_string(format!("/proc/{}/fdinfo/{descriptor}", thread.pid()));
                let end: u64 = state.ok()?.split_whitespace().nth(1)?.parse().ok()?;
                files.touch(self.reader, file, end.checked_sub(result)?..end);
            }
            _ => {}
        }
        Some(())
    }

    fn add(&mut self, range: Range<u64>, file: usize, offset: u64, files: &mut Files) {
        let (start, end) = (range.start, range.end.next_multiple_of(page_size()));
        // The file gets its position in the order now, though its pages are seen only later.
        files.touch(self.reader, file, 0..0);
        self.mappings.insert(start, FileMapping { end, file, offset });
        if let Some(faults) = &self.faults {
            let range = uffdio_range { start, len: end - start };
            let mut register = uffdio_register { range, mode: REGISTER_MODE_WP, ioctls: 0 };
            // SAFETY: the kernel reads and fills this structure.
            unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER, &raw mut register) };
        }
    }

    fn overlapping(&self, range: &Range<u64>) -> Vec<(u64, FileMapping)> {
        let below = self.mappings.range(..range.end).rev().map(|(&start, &it)| (start, it));
        below.take_while(|(_, mapping)| mapping.end > range.start).collect()
    }

    fn remove(&mut self, range: Range<u64>) {
        let end = range.end.checked_next_multiple_of(page_size()).unwrap_or(u64::MAX);
        for (start, mapping) in self.overlapping(&range) {
            self.mappings.remove(&start);
            if start < range.start {
                self.mappings.insert(start, FileMapping { end: range.start, ..mapping });
            }
            if end < mapping.end {
                self.mappings
                    .insert(end, FileMapping { offset: mapping.offset + (end - start), ..mapping });
            }
        }
    }

    pub fn scan_all(&self, thread: &Tracee, files: &mut Files) {
        self.scan(thread, 0..u64::MAX, files);
    }

    fn scan(&self, thread: &Tracee, range: Range<u64>, files: &mut Files) {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        let (mappings, page) = (self.overlapping(&range), page_size());
        let open = || File::open(format!("/proc/{}/pagemap", thread.pid())).ok();
        let Some(pagemap) = mappings.first().and_then(|_| open()) else { return };
        for (start, mapping) in mappings {
            let pages = range.start.max(start) / page..range.end.min(mapping.end).div_ceil(page);
            let mut entries = vec![0u64; (pages.end - pages.start) as usize];
            let _ = pagemap.read_exact_at(entries.as_mut_bytes(), pages.start * 8);
            for (number, _) in pages.zip(entries).filter(|it| it.1 & PRESENT_OR_SWAPPED != 0) {
                let offset = mapping.offset + (number * page - start);
                files.touch(self.reader, mapping.file, offset..offset + page);
            }
        }
    }
}
