//! Finds the libraries in which no code runs after the constructors.
//!
//! Their code pages are dropped from the process's page tables, as under memory pressure. A page
//! that is present later has been accessed since.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use forelink_check::arch::page_size;
use forelink_record::trial::survives;
use forelink_trace::{MMPermissions, MMapPath, MemoryMap, Pid, Tracee};
use zerocopy::IntoBytes;

use crate::objects::Object;

/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// Returns the lines of `/proc/PID/status` on seccomp. Filters only accumulate, so a descendant
/// with the same lines has the same filters.
fn read_seccomp_status(pid: Pid) -> Option<Vec<u8>> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let lines = status.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"Seccomp"));
    Some(lines.flatten().copied().collect())
}

/// The seccomp status under which an injected `madvise` cannot kill a process.
pub struct SeccompCheck(Option<Vec<u8>>);

impl SeccompCheck {
    pub fn new() -> SeccompCheck {
        // SAFETY: a length of 0 changes no memory.
        let call = || _ = unsafe { libc::madvise(std::ptr::null_mut(), 0, libc::MADV_DONTNEED) };
        // Before Linux 5.9 the status has the mode, and not the number of filters.
        let is_conclusive = |it: &Vec<u8>| it == b"Seccomp:\t0" || it.contains(&b'_');
        SeccompCheck(
            read_seccomp_status(Pid::this()).filter(is_conclusive).filter(|_| survives(call)),
        )
    }

    fn allows_injection(&self, pid: Pid) -> bool {
        self.0.is_some() && self.0 == read_seccomp_status(pid)
    }
}

fn open_page_map(thread: &Tracee) -> Result<File> {
    Ok(File::open(format!("/proc/{}/pagemap", thread.pid()))?)
}

fn read_page_entries(page_map: &File, range: &Range<u64>) -> Result<Vec<u64>> {
    let mut entries = vec![0u64; ((range.end - range.start) / page_size()) as usize];
    page_map.read_exact_at(entries.as_mut_bytes(), range.start / page_size() * 8)?;
    Ok(entries)
}

/// Whether each private page of `map` equals the file, so that dropping it loses nothing. A removed
/// breakpoint leaves such a page; a text relocation, a uprobe or a patch leaves one that differs.
fn is_unmodified(thread: &Tracee, page_map: &File, map: &MemoryMap) -> Result<bool> {
    let MMapPath::Path(path) = &map.pathname else { return Ok(false) };
    let entries = read_page_entries(page_map, &(map.address.0..map.address.1))?;
    let is_private = |entry: u64| entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0;
    for (index, _) in (0..).zip(entries).filter(|&(_, entry)| is_private(entry)) {
        let [mut mapped, mut stored] = [(); 2].map(|()| vec![0; page_size() as usize]);
        thread.read(map.address.0 + index * page_size(), &mut mapped)?;
        let file = forelink_record::open_regular_file(path)?;
        let length = file.read_at(&mut stored, map.offset + index * page_size())?;
        if length == 0 || mapped != stored {
            return Ok(false);
        }
    }
    Ok(!map.perms.intersects(MMPermissions::WRITE | MMPermissions::SHARED))
}

/// The libraries of one address space whose code has not been accessed so far.
#[derive(Clone, Default)]
pub struct CodeProbe(Vec<(Arc<Path>, Vec<Range<u64>>)>);

impl CodeProbe {
    /// Drops the code pages of the `libraries` that are not in `used`, and adds to `used` those for
    /// which that is impossible. No other thread may be running at `thread`'s program counter.
    pub fn arm(
        thread: &Tracee,
        seccomp: &SeccompCheck,
        libraries: &[Object],
        used: &mut HashSet<Arc<Path>>,
    ) -> Result<CodeProbe> {
        let candidates: Vec<_> = libraries.iter().filter(|it| !used.contains(&it.path)).collect();
        let mut probe = CodeProbe::default();
        if candidates.is_empty() || !seccomp.allows_injection(thread.pid()) {
            used.extend(candidates.iter().map(|library| library.path.clone()));
            return Ok(probe);
        }
        let (maps, page_map) = (thread.maps()?, open_page_map(thread)?);
        let mut code_maps: HashMap<_, Vec<&MemoryMap>> = HashMap::new();
        for map in maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)) {
            code_maps.entry((map.dev, map.inode)).or_default().push(map);
        }
        for library in candidates {
            let data = maps.get(maps.partition_point(|map| map.address.1 <= library.dynamic));
            let code = data.and_then(|data| code_maps.get(&(data.dev, data.inode)));
            let mut is_armed = code.is_some();
            let mut ranges = Vec::new();
            for map in code.into_iter().flatten() {
                let (start, end) = map.address;
                let arguments = [start, end - start, libc::MADV_DONTNEED as u64, 0, 0, 0];
                is_armed = is_armed
                    && is_unmodified(thread, &page_map, map).unwrap_or(false)
                    && thread.syscall(libc::SYS_madvise, arguments)? == 0;
                ranges.push(start..end);
            }
            match is_armed {
                true => probe.0.push((library.path.clone(), ranges)),
                false => drop(used.insert(library.path.clone())),
            }
        }
        Ok(probe)
    }

    /// Moves the libraries whose code has been accessed, or cannot be examined, to `used`.
    pub fn collect_used(&mut self, thread: &Tracee, used: &mut HashSet<Arc<Path>>) {
        self.0.retain(|(path, _)| !used.contains(path));
        if self.0.is_empty() {
            return;
        }
        let page_map = open_page_map(thread).ok();
        let is_accessed = |range: &Range<u64>| {
            let entries = page_map.as_ref().and_then(|file| read_page_entries(file, range).ok());
            entries.is_none_or(|entries| entries.iter().any(|it| it & (PRESENT | SWAPPED) != 0))
        };
        let accessed = self.0.extract_if(.., |(_, ranges)| ranges.iter().any(is_accessed));
        used.extend(accessed.map(|(path, _)| path));
    }
}
