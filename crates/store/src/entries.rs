//! The files that a start reads. `forelink_format::name` defines their names.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forelink_format::name::{
    BINDINGS_SUFFIX, LOADS_SUFFIX, ORIGIN_SUFFIX, PART_SUFFIX, PARTS_KEY, RUNTIME_PREFIX,
    SNAPSHOT_SUFFIX, TARGET_SUFFIX,
};
use forelink_format::plan;
use forelink_model::EntryFile;
use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags};

use crate::directory::{CacheDirectory, WriteMode, get_file_mode, is_trusted_file, parse_hex};

const MARKER_NAME: &str = "forelink.marker";
const PROGRAM_SUFFIXES: [&str; 6] =
    [SNAPSHOT_SUFFIX, ORIGIN_SUFFIX, TARGET_SUFFIX, BINDINGS_SUFFIX, LOADS_SUFFIX, plan::SUFFIX];

pub struct EntryStore<'a>(pub(crate) &'a CacheDirectory);

pub fn is_patch_file(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(PART_SUFFIX.as_bytes())
}

/// Returns whether forelink could have written `path`. No other file is ever removed.
fn is_entry_path(path: &Path) -> bool {
    let parse = || {
        let (directory, name) = path.to_str()?.split_once('/')?;
        let (stem, suffix) = name.split_at_checked(16)?;
        parse_hex(stem)?;
        Some(match parse_hex(directory)? {
            PARTS_KEY => suffix == PART_SUFFIX,
            _ => PROGRAM_SUFFIXES.contains(&suffix),
        })
    };
    parse() == Some(true)
}

/// Sets or clears the attribute that lets starts share a fixed layout's pages. Returns whether it
/// changed.
fn set_immutable(path: &Path, is_immutable: bool) -> bool {
    let change_flags = || {
        let open_flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, open_flags, Mode::empty())?;
        let flags = ioctl_getflags(&file)?;
        let differs = flags.contains(IFlags::IMMUTABLE) != is_immutable;
        differs.then(|| ioctl_setflags(&file, flags ^ IFlags::IMMUTABLE)).transpose()
    };
    change_flags() == Ok(Some(()))
}

impl EntryStore<'_> {
    /// Returns zero for a file that is absent.
    pub fn get_size(&self, path: &Path) -> u64 {
        self.0.path().join(path).metadata().map_or(0, |status| status.len())
    }

    pub fn is_public(&self, path: &Path) -> bool {
        self.0.path().join(path).metadata().is_ok_and(|status| status.mode() & libc::S_IROTH != 0)
    }

    /// Returns the content of a trusted file, and whether it is public.
    pub fn read(&self, path: &Path) -> Option<(Vec<u8>, bool)> {
        let (bytes, status) = self.0.read(path).ok()??;
        Some((bytes, status.mode() & libc::S_IROTH != 0))
    }

    /// Stores `file` unless it is there already. `syncs` is for a file that has bytes outside its
    /// checksums; after a crash any other is a miss at worst.
    ///
    /// Root may prepare an untrusted program, whose patch file must never replace another's. So one
    /// for which `matches_name` holds stays.
    pub fn write(
        &self,
        file: &EntryFile,
        syncs: bool,
        matches_name: impl Fn(&Path, &[u8]) -> bool,
    ) -> Result<()> {
        let path = self.0.path().join(&file.path);
        let is_patch = is_patch_file(&file.path);
        let is_comparable = |status: fs::Metadata| {
            is_trusted_file(&status) && (is_patch || status.len() == file.bytes.len() as u64)
        };
        if path.symlink_metadata().is_ok_and(is_comparable)
            && let Ok(Some((stored, status))) = self.0.read(&file.path)
        {
            if stored == file.bytes && status.mode() & 0o777 == get_file_mode(file.is_public) {
                return self.0.check_trust(file.path.parent().expect("it has a name"));
            }
            ensure!(
                !is_patch || stored == file.bytes || !matches_name(&file.path, &stored),
                "{} holds another library's data under the same name; run `forelink clean --derived`",
                path.display()
            );
        }
        let mode = if syncs { WriteMode::Synced } else { WriteMode::Unsynced };
        let was_immutable = !is_patch && set_immutable(&path, false);
        let written = self.0.write(&file.path, &file.bytes, file.is_public, mode);
        if was_immutable {
            set_immutable(&path, true);
        }
        written
    }

    /// Overwrites the start of the open file that `descriptor_path` names in `/proc`. A reader that
    /// sees part of this write finds a wrong checksum, which is a miss.
    pub fn overwrite_tables(&self, descriptor_path: &Path, bytes: &[u8]) -> std::io::Result<()> {
        File::options().write(true).open(descriptor_path)?.write_all_at(bytes, 0)
    }

    /// Tells the runtime that the directory of the entry file `path` holds learned entries.
    pub fn mark_as_learned(&self, path: &Path) -> Result<()> {
        let directory = self.0.path().join(path.parent().expect("it has a name"));
        let set_mark = || {
            let mode = directory.metadata()?.mode() | plan::LEARNED_MARK;
            fs::set_permissions(&directory, Permissions::from_mode(mode))
        };
        match set_mark() {
            // A concurrent `clean` has removed the entries too.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            marked => marked.with_context(|| format!("cannot mark {}", directory.display())),
        }
    }

    /// Children of `run --inherit` load the runtime without a checksum, so it is synced. One
    /// that another machine has just written stays: on NFS, replacing it would kill its processes.
    pub fn write_runtime(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.0.write(path, bytes, true, WriteMode::CreateOnly)?;
        match self.read(path) {
            Some((stored, true)) if stored == bytes => Ok(()),
            _ => self.0.write(path, bytes, true, WriteMode::Synced),
        }
    }

    /// Returns the path of the file system marker: an empty public file whose ctime has nanoseconds.
    /// Returns `None` on a file system that has no such times.
    pub fn create_marker(&self) -> Result<Option<PathBuf>> {
        let path = self.0.path().join(MARKER_NAME);
        let is_usable = || {
            path.symlink_metadata().is_ok_and(|status| {
                is_trusted_file(&status)
                    && status.ctime_nsec() != 0
                    && status.mode() & 0o777 == get_file_mode(true)
            })
        };
        if !is_usable() {
            // Replacing a marker that a concurrent build has just created would void its snapshot's.
            let exists = path.symlink_metadata().is_ok() && !is_usable();
            let mode = if exists { WriteMode::Unsynced } else { WriteMode::CreateOnly };
            self.0.write(Path::new(MARKER_NAME), b"", true, mode)?;
        }
        Ok(is_usable().then_some(path))
    }

    pub fn remove_marker(&self) -> Result<()> {
        self.0.remove(Path::new(MARKER_NAME))
    }

    /// Lists all entry files, and removes the temporary files that killed writers left beside them.
    pub fn list_and_remove_leftovers(&self) -> Result<Vec<PathBuf>> {
        let runtime_directory = RUNTIME_PREFIX.split('/').nth(1).expect("it starts with a slash");
        let mut paths = Vec::new();
        for (directory, file_type) in self.0.list(Path::new(""))? {
            let is_ours = parse_hex(&directory).is_some() || directory == runtime_directory;
            let directory = Path::new(&directory);
            if !(is_ours && file_type.is_dir()) {
                self.0.remove_abandoned_file(directory)?;
                continue;
            }
            let old_count = paths.len();
            for (name, file_type) in self.0.list(directory)? {
                let path = directory.join(name);
                match is_entry_path(&path) && !file_type.is_dir() {
                    true => paths.push(path),
                    false => self.0.remove_abandoned_file(&path)?,
                }
            }
            if paths.len() == old_count {
                self.0.prune(directory);
            }
        }
        Ok(paths)
    }

    /// Removes an entry file, and its directory if that is then empty.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let directory = path.parent().filter(|_| is_entry_path(path));
        if let Some(directory) = directory.filter(|it| !self.0.path().join(it).is_symlink()) {
            self.0.remove(path).or_else(|error| {
                match set_immutable(&self.0.path().join(path), false) {
                    true => self.0.remove(path),
                    false => Err(error),
                }
            })?;
            self.0.prune(directory);
        }
        Ok(())
    }
}
