//! Finds a start's entries in a cache. An entry is as powerful as a library, so it is used only if
//! nobody but root and one trusted user could have written it. `search_path` decides who that is.

use core::ffi::CStr;

use forelink_format::name::{self, Name};
use forelink_format::snapshot::{Header, Snapshot};
use forelink_format::{Miss, Reason, plan};
use linux_raw_sys::general::{S_IWGRP, S_IWOTH};

use crate::start::{Start, variables_digest};
use crate::system::{Descriptor, Status, Syscalls};

/// The longest path of an entry.
pub const PATH_LIMIT: usize = 1088;

pub fn is_trusted(owner: u32, mode: u32, user: u32) -> bool {
    (owner == 0 || owner == user) && mode & (S_IWGRP | S_IWOTH) == 0
}

/// Opens the entry at `path`. The status of the open file decides, since the path can change.
fn open_trusted_file<System: Syscalls>(
    system: &System,
    path: &CStr,
    user: u32,
) -> Result<(System::File, Status), Reason> {
    // Opening a FIFO would block.
    system.stat_path(path).ok().filter(Status::is_regular_file).ok_or(Reason::NotPrepared)?;
    let file = system.open(path).or(Err(Reason::NotPrepared))?;
    let status = system.stat_file(&file).or(Err(Reason::Damaged))?;
    is_trusted(status.owner, status.mode, user).then_some((file, status)).ok_or(Reason::Untrusted)
}

/// An open cache file.
pub struct Entry<File = Descriptor> {
    pub file: File,
    pub size: u64,
    pub variant: u64,
    pub status: Status,
}

/// The directory that holds all entries of one program.
#[derive(Clone, Copy)]
pub struct ProgramDirectory<'c> {
    pub cache: &'c [u8],
    pub key: u64,
    /// The user, besides root, whose files are trusted.
    pub user: u32,
    /// Whether it has [`plan::LEARNED_MARK`].
    pub is_marked: bool,
}

/// The path of a directory in the cache, or of `name` in it.
pub fn get_entry_path(cache: &[u8], key: u64, name: &CStr) -> Name<PATH_LIMIT> {
    let mut path = Name::default();
    path.push(cache).push(b"/").push_hex(key).push(b"/").push(name.to_bytes());
    path
}

impl<'c> ProgramDirectory<'c> {
    pub fn open(
        system: &impl Syscalls,
        cache: &'c [u8],
        key: u64,
        user: u32,
    ) -> Result<Self, Miss<'c>> {
        Self::open_with(system, cache, key, || user)
    }

    /// `get_trusted_user` is called only if the directory exists.
    pub(crate) fn open_with(
        system: &impl Syscalls,
        cache: &'c [u8],
        key: u64,
        get_trusted_user: impl FnOnce() -> u32,
    ) -> Result<Self, Miss<'c>> {
        let mut path = get_entry_path(cache, key, c"");
        system.check_readable(path.as_c_str()).or(Err(Reason::NotPrepared))?;
        let user = get_trusted_user();
        let statuses =
            [system.stat_path(path.as_c_str()), system.stat_path(path.push(b"..").as_c_str())];
        if !statuses.iter().all(|it| it.is_ok_and(|it| is_trusted(it.owner, it.mode, user))) {
            return Err(Reason::Untrusted.about(cache));
        }
        let is_marked = statuses[0].is_ok_and(|it| it.mode & plan::LEARNED_MARK != 0);
        Ok(ProgramDirectory { cache, key, user, is_marked })
    }

    fn get_path(&self, variant: u64, suffix: &str) -> Name<PATH_LIMIT> {
        get_entry_path(self.cache, self.key, name::entry(variant, suffix).as_c_str())
    }

    pub fn open_entry<System: Syscalls>(
        &self,
        system: &System,
        variant: u64,
        suffix: &str,
    ) -> Result<Entry<System::File>, Reason> {
        let (file, status) =
            open_trusted_file(system, self.get_path(variant, suffix).as_c_str(), self.user)?;
        Ok(Entry { file, size: status.identity.size, variant, status })
    }

    /// Opens another directory of the same cache.
    pub fn open_sibling(&self, system: &impl Syscalls, key: u64) -> Result<Self, Miss<'c>> {
        Self::open(system, self.cache, key, self.user)
    }

    pub fn has_bindings<'a>(
        &self,
        system: &impl Syscalls,
        variables: impl Iterator<Item = &'a [u8]>,
    ) -> bool {
        self.open_entry(system, variables_digest(variables), name::BINDINGS_SUFFIX).is_ok()
    }

    /// Opens the page plan for the loader's `variables`: the private one, if the user may read it.
    pub fn open_plan<'a, File>(
        &self,
        system: &impl Syscalls<File = File>,
        variables: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Entry<File>, Reason> {
        let digest = variables_digest(variables);
        let open =
            |is_private| self.open_entry(system, plan::variant(digest, is_private), plan::SUFFIX);
        open(true).or_else(|_| open(false))
    }

    pub fn open_snapshot<'a, File>(
        &self,
        system: &impl Syscalls<File = File>,
        start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone, File>,
    ) -> Result<Entry<File>, Miss<'a>> {
        let mut entry =
            self.open_entry(system, start.get_variant(None, None), name::SNAPSHOT_SUFFIX);
        if matches!(entry, Err(Reason::NotPrepared)) {
            entry = self.open_sealed_snapshot(system, start);
        }
        if matches!(entry, Err(Reason::NotPrepared)) {
            entry = self.open_dependent_snapshot(system, start);
        }
        entry.map_err(|reason| match (reason, start.variables.clone().next()) {
            (Reason::NotPrepared, Some(variable)) => {
                Reason::NotPreparedForVariables.about(variable)
            }
            (Reason::NotPrepared, None) => {
                reason.about(b"no snapshot for this file, processor and kernel")
            }
            _ => reason.into(),
        })
    }

    /// Opens a snapshot that depends on the program's real path, the working directory, or both.
    // Not inlined, so that only the starts that need the buffer touch its page of stack.
    #[inline(never)]
    fn open_dependent_snapshot<'a, File>(
        &self,
        system: &impl Syscalls<File = File>,
        start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone, File>,
    ) -> Result<Entry<File>, Reason> {
        // The marker shows that ld.so calls `readlink` for this program, so a filter allows it.
        let marker = self.get_path(start.get_variant(None, None), name::ORIGIN_SUFFIX);
        let has_marker = system.check_readable(marker.as_c_str()).is_ok();
        let mut buffer = [0; _];
        let real_path = has_marker.then(|| start.get_real_path(system, &mut buffer).ok()).flatten();
        let open = |directory_inode| {
            let variant = start.get_variant(directory_inode, real_path);
            self.open_entry(system, variant, name::SNAPSHOT_SUFFIX)
        };
        match real_path.map_or(Err(Reason::NotPrepared), |_| open(None)) {
            Err(Reason::NotPrepared) => {
                let directory = system.stat_path(c".").or(Err(Reason::NotPrepared))?;
                open(Some(directory.identity.inode))
            }
            entry => entry,
        }
    }
}

/// The first bytes of a snapshot. Its checksum has not been compared yet.
pub struct SnapshotPrefix {
    bytes: [u8; Snapshot::PEEK],
    /// The size of the checksummed tables, this prefix included.
    pub tables_size: usize,
    pub header: Header,
}

impl SnapshotPrefix {
    /// Far above any real snapshot. It keeps sums of sizes from a damaged header in range.
    const SIZE_LIMIT: u64 = 1 << 36;

    /// `entry` must be at its start.
    pub fn read<System: Syscalls>(
        system: &System,
        entry: &Entry<System::File>,
    ) -> Result<SnapshotPrefix, Reason> {
        let mut bytes = [0; Snapshot::PEEK];
        let prefix = system.read(&entry.file, &mut bytes).or(Err(Reason::Damaged))?;
        let (tables_size, header) = Snapshot::peek(prefix)?;
        let is_plausible = header.file_size == entry.size
            && (bytes.len() as u64..=entry.size).contains(&(tables_size as u64))
            && header.shared <= entry.size - tables_size as u64
            && [entry.size, header.staging, header.buffer_size]
                .iter()
                .all(|&it| it < Self::SIZE_LIMIT);
        is_plausible.then_some(SnapshotPrefix { bytes, tables_size, header }).ok_or(Reason::Damaged)
    }

    /// Reads the rest of the tables into `buffer`, which is aligned to eight and has `tables_size`
    /// bytes. Nothing can change that private copy after its checksum is compared.
    pub fn read_tables<'a, System: Syscalls>(
        &self,
        system: &System,
        entry: &Entry<System::File>,
        buffer: &'a mut [u8],
    ) -> Result<Snapshot<'a>, Reason> {
        let (prefix, rest) = buffer.split_first_chunk_mut().ok_or(Reason::Damaged)?;
        *prefix = self.bytes;
        // A short read fails the checksum.
        system.read(&entry.file, rest).or(Err(Reason::Damaged))?;
        Snapshot::parse(buffer)
    }
}
