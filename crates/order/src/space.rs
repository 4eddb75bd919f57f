//! Which files a traced process has mapped, and where.
//!
//! Reading /proc/PID/maps after each `mmap` would take time by the square of the number of libraries.
//! So code is noted as it is mapped, and the list is read only for an address that nothing explains.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use forelink_trace::{MMPermissions, MMapPath, MemoryMap, Pid, Tracee, read_maps};

/// A device and an inode, as /proc/PID/maps gives them.
pub type FileId = ((i32, i32), u64);

/// A private mapping of part of a file. A breakpoint in a shared one could reach the file.
#[derive(Clone)]
pub struct Region {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub file: FileId,
    pub path: PathBuf,
    pub executable: bool,
}

impl Region {
    fn listed(map: MemoryMap) -> Option<Region> {
        let MMapPath::Path(path) = map.pathname else { return None };
        Some(Region {
            addresses: map.address.0..map.address.1,
            offset: map.offset,
            file: (map.dev, map.inode),
            path,
            executable: map.perms.contains(MMPermissions::EXECUTE),
        })
    }

    /// A mapping of our own, since on overlayfs and btrfs `stat` gives another device.
    fn of_file(file: &Path) -> Option<Region> {
        let mapped = crate::symbols::map(file).ok()?;
        let own = read_maps(Pid::this()).ok()?;
        Region::listed(own.into_iter().find(|map| map.address.1 > mapped.as_ptr().addr() as u64)?)
    }

    /// Code that was mapped from `file`, unless that cannot be read.
    pub fn of_code(file: &Path, addresses: Range<u64>, offset: u64) -> Option<Region> {
        Some(Region { addresses, offset, executable: true, ..Region::of_file(file)? })
    }

    pub fn is_from(&self, file: &Path) -> bool {
        Region::of_file(file).is_some_and(|own| own.file == self.file)
    }
}

#[derive(Clone, Default)]
pub struct Space {
    /// By their first address. What has been unmapped may still be here.
    regions: Arc<BTreeMap<u64, Region>>,
    /// Whether a file has been mapped or moved that `regions` does not list.
    pub is_incomplete: bool,
}

impl Space {
    pub fn refresh(&mut self, thread: &Tracee) -> Result<()> {
        let maps = thread.maps()?.into_iter();
        let private = maps.filter(|map| map.perms.contains(MMPermissions::PRIVATE));
        let regions = private.filter_map(Region::listed).map(|it| (it.addresses.start, it));
        self.regions = Arc::new(regions.collect());
        self.is_incomplete = false;
        Ok(())
    }

    /// Adds `region`, and forgets those that it overlaps.
    pub fn insert(&mut self, region: Region) -> &Region {
        let Range { start, end } = region.addresses;
        let first = self.region_at(start).map_or(start, |around| around.addresses.start);
        let regions = Arc::make_mut(&mut self.regions);
        regions.extract_if(first..end, |_, _| true).for_each(drop);
        regions.entry(start).or_insert(region)
    }

    pub fn region_at(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.addresses.contains(&address).then_some(region)
    }

    pub fn list_overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Region> {
        let below_end = self.regions.range(..range.end).rev().map(|(_, region)| region);
        below_end.take_while(move |region| region.addresses.end > range.start)
    }
}
