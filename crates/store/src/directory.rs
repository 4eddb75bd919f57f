//! File operations inside a cache directory. All paths are relative to it.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use forelink_check::file_systems::FileSystemType;
use forelink_check::launch::cache_path;
use forelink_check::system::Kernel;
use forelink_check::{find_system_owner, is_trusted};
use forelink_format::name::{CACHE_VARIABLE, PARTS_KEY};
use nix::unistd::{AccessFlags, eaccess, geteuid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::claims::{self, BUILD_EXPIRY};
use crate::{manifests, user_data};

const TEMPORARY_PREFIX: &str = ".unfinished-";
const TEMPORARY_RANDOM_LENGTH: usize = 6;
/// A concurrent `clean` can remove an empty directory, or a temporary file before it is locked.
const MAX_WRITE_ATTEMPTS: usize = 8;

#[derive(Clone)]
pub struct CacheDirectory(PathBuf, TrustedUser, IfAbsent);

/// What a write does if the cache directory does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfAbsent {
    Create,
    Fail,
}

/// The user, besides root, whose files are read: the effective user, or a site's administrator.
type TrustedUser = u32;

/// A file that exists and cannot be used. It is left in place.
#[derive(Clone, Debug)]
pub struct ReadError {
    /// Absolute.
    pub path: PathBuf,
    pub cause: String,
    /// Whether the file is root's or the administrator's, and only its mode keeps this user from reading it.
    pub is_private: bool,
}

impl fmt::Display for ReadError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (path, cause) = (self.path.display(), &self.cause);
        write!(formatter, "cannot use {path}: {cause}. It is left in place; repair or remove it")
    }
}

impl std::error::Error for ReadError {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteMode {
    /// For a file whose damage is detected, and repaired by a rebuild.
    Unsynced,
    Synced,
    /// Synced, and an existing file stays as it is.
    CreateOnly,
}

pub(crate) fn get_file_mode(is_public: bool) -> u32 {
    if is_public { 0o644 } else { 0o600 }
}

pub(crate) fn is_trusted_file(status: &Metadata) -> bool {
    status.is_file() && is_trusted(status.uid(), status.mode(), geteuid().as_raw())
}

/// Parses a 64-bit number in exactly the form that forelink writes.
pub(crate) fn parse_hex(text: &str) -> Option<u64> {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16 && text.bytes().all(is_digit))
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// The JSON of `value`, with a `format` member first.
#[derive(Serialize)]
pub(crate) struct Versioned<'a, T> {
    pub format: u32,
    #[serde(flatten)]
    pub value: &'a T,
}

impl CacheDirectory {
    pub(crate) fn new(path: &Path) -> CacheDirectory {
        let system_owner = find_system_owner(&Kernel::UNRESTRICTED, path.as_os_str().as_bytes());
        CacheDirectory::with_trusted_user(path, system_owner.unwrap_or(geteuid().as_raw()))
    }

    pub(crate) fn with_trusted_user(path: &Path, user: TrustedUser) -> CacheDirectory {
        CacheDirectory(path.to_owned(), user, IfAbsent::Create)
    }

    /// For a background process, which must not bring back a cache that the user has just removed.
    pub fn forbid_creation(&mut self) {
        self.2 = IfAbsent::Fail;
    }

    pub(crate) fn locate() -> Result<CacheDirectory> {
        let environment: Vec<_> = std::env::vars_os().collect();
        let get_variable = |name| Some(environment.iter().find(|it| it.0 == name)?.1.as_bytes());
        let path = cache_path(get_variable, geteuid().as_raw())
            .with_context(|| format!("set HOME or {CACHE_VARIABLE}"))?;
        Ok(CacheDirectory::new(&std::path::absolute(OsStr::from_bytes(&path.concat()))?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Whether other machines can have it mounted too.
    pub(crate) fn is_remote(&self) -> bool {
        rustix::fs::statfs(&self.0).is_ok_and(|it| FileSystemType(it.f_type as u32).is_remote())
    }

    /// Has an NFS client drop the absent names that it has cached for the directories that hold the
    /// entries of the program with `program_key`. Opening a directory does that.
    pub fn revalidate_names(&self, program_key: u64) {
        let [program, patches] = [program_key, PARTS_KEY].map(|key| format!("{key:016x}"));
        for name in ["", user_data::DIRECTORY, manifests::DIRECTORY, &program, &patches] {
            drop(fs::read_dir(self.0.join(name)));
        }
    }

    /// Creates the cache directory if it is missing, and checks that it is trusted and writable.
    pub fn create(&self) -> Result<()> {
        /// The runtime builds the paths of entries in buffers of a fixed size. An entry's name
        /// and its directories add at most 88 bytes.
        const MAX_PATH_LENGTH: usize = forelink_check::PATH_LIMIT - 88;
        let path = self.0.display();
        ensure!(
            self.0.as_os_str().len() <= MAX_PATH_LENGTH,
            "{path} is longer than {MAX_PATH_LENGTH} bytes; set {CACHE_VARIABLE} to a shorter path"
        );
        self.create_subdirectory(Path::new(""))
            .and_then(|()| Ok(eaccess(&self.0, AccessFlags::W_OK).map_err(io::Error::from)?))
            .with_context(|| {
                format!("cannot write to {path}; set {CACHE_VARIABLE} to a directory of your own")
            })
    }

    /// Fails if not even one byte can be stored, for lack of space, inodes or quota.
    pub fn check_free_space(&self) -> Result<()> {
        let written = tempfile::tempfile_in(&self.0).and_then(|mut file| file.write_all(&[0]));
        written.with_context(|| format!("cannot write to {}", self.0.display()))
    }

    pub(crate) fn create_subdirectory(&self, name: &Path) -> Result<()> {
        let path = self.0.join(name);
        if !path.exists() {
            match name.as_os_str().is_empty() {
                true if self.2 == IfAbsent::Fail => bail!("{} has been removed", self.0.display()),
                true => {}
                false => self.create_subdirectory(Path::new(""))?,
            }
            DirBuilder::new().recursive(true).mode(0o755).create(&path)?;
            // Each file's own mode decides who may read it, whatever the umask.
            let mode = path.metadata()?.mode();
            if mode & 0o755 != 0o755 {
                fs::set_permissions(&path, Permissions::from_mode(mode | 0o755))?;
            }
        }
        self.check_trust(name)
    }

    pub(crate) fn check_trust(&self, name: &Path) -> Result<()> {
        let path: PathBuf = self.0.join(name).components().collect();
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => bail!("{} is ignored: {error}", path.display()),
            Ok(status) if !status.is_dir() => {
                bail!("{} is ignored: it is not a directory", path.display())
            }
            Ok(status) if !is_trusted(status.uid(), status.mode(), self.1) => bail!(
                "{} is ignored: another user can write to it (owner {}, mode {:o})",
                path.display(),
                status.uid(),
                status.mode() & 0o7777
            ),
            Ok(_) => Ok(()),
        }
    }

    /// Replaces `path` atomically, or leaves it as it was.
    pub(crate) fn write(
        &self,
        path: &Path,
        bytes: &[u8],
        is_public: bool,
        mode: WriteMode,
    ) -> Result<()> {
        let (parent, target) = (path.parent().expect("it has a name"), self.0.join(path));
        let write_once = || {
            self.create_subdirectory(parent)?;
            let mut file = tempfile::Builder::new()
                .prefix(TEMPORARY_PREFIX)
                .rand_bytes(TEMPORARY_RANDOM_LENGTH)
                .tempfile_in(self.0.join(parent))?;
            // The lock tells `remove_abandoned_file` that the writer is alive.
            let _ = file.as_file().try_lock();
            file.write_all(bytes)?;
            if mode != WriteMode::Unsynced {
                file.as_file().sync_data()?;
            }
            file.as_file().set_permissions(Permissions::from_mode(get_file_mode(is_public)))?;
            let persisted = match mode {
                WriteMode::CreateOnly => file.persist_noclobber(&target),
                _ => file.persist(&target),
            };
            match persisted.map_err(|failure| failure.error) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
                persisted => anyhow::Ok(persisted.map(drop)?),
            }
        };
        let is_race = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::NotFound)
        };
        let mut result = write_once();
        for _ in 1..MAX_WRITE_ATTEMPTS {
            if result.as_ref().is_err_and(is_race) {
                result = write_once();
            }
        }
        result.with_context(|| format!("cannot write {}", target.display()))
    }

    /// Returns the content and status of a trusted regular file, or `None` if `path` is absent.
    pub(crate) fn read(&self, path: &Path) -> Result<Option<(Vec<u8>, Metadata)>, ReadError> {
        let path = self.0.join(path);
        let fail = |cause: String, is_private| ReadError { path: path.clone(), cause, is_private };
        let is_trusted_file =
            |it: &Metadata| it.is_file() && is_trusted(it.uid(), it.mode(), self.1);
        let read_file = || {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let mut file = File::options().read(true).custom_flags(flags).open(&path)?;
            let (mut bytes, status) = (Vec::new(), file.metadata()?);
            if is_trusted_file(&status) {
                bytes.reserve(status.len() as usize + 1);
                Read::by_ref(&mut file).take(u64::MAX).read_to_end(&mut bytes)?;
            }
            io::Result::Ok((bytes, status))
        };
        match read_file() {
            Ok((bytes, status)) if is_trusted_file(&status) => Ok(Some((bytes, status))),
            Ok((_, status)) if !status.is_file() => Err(fail("not a regular file".into(), false)),
            Ok((_, status)) => {
                let (owner, mode) = (status.uid(), status.mode() & 0o7777);
                let cause = format!("another user can write to it (owner {owner}, mode {mode:o})");
                Err(fail(cause, false))
            }
            Err(error) if is_absence(&error) => Ok(None),
            Err(error) => {
                let is_private = error.kind() == ErrorKind::PermissionDenied
                    && path.metadata().is_ok_and(|it| {
                        [0, self.1].contains(&it.uid()) && it.uid() != geteuid().as_raw()
                    });
                Err(fail(error.to_string(), is_private))
            }
        }
    }

    /// Reads a JSON file whose `format` is at most `max_format`.
    pub(crate) fn read_json<T: DeserializeOwned>(
        &self,
        path: &Path,
        max_format: u32,
    ) -> Result<Option<(T, Metadata)>, ReadError> {
        #[derive(serde::Deserialize)]
        struct Version {
            format: u32,
        }
        let Some((bytes, status)) = self.read(path)? else { return Ok(None) };
        let fail = |cause| ReadError { path: self.0.join(path), cause, is_private: false };
        let describe = |error| fail(format!("it is damaged ({error})"));
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let Version { format } = serde_json::from_slice(json).map_err(describe)?;
        if format > max_format {
            return Err(fail(format!("it has format {format}, from a later forelink")));
        }
        Ok(Some((serde_json::from_slice(json).map_err(describe)?, status)))
    }

    /// Lists the UTF-8 names in `subdirectory`, which is empty if it does not exist.
    pub(crate) fn list(&self, subdirectory: &Path) -> Result<Vec<(String, fs::FileType)>> {
        let path = self.0.join(subdirectory);
        let list_names = || {
            let mut names = Vec::new();
            for entry in fs::read_dir(&path)? {
                let entry = entry?;
                names.extend(entry.file_name().into_string().ok().zip(entry.file_type().ok()));
            }
            io::Result::Ok(names)
        };
        match list_names() {
            Err(error) if is_absence(&error) => Ok(Vec::new()),
            names => names.with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub(crate) fn remove(&self, path: &Path) -> Result<()> {
        let path = self.0.join(path);
        match fs::remove_file(&path) {
            Err(error) if is_absence(&error) || error.kind() == ErrorKind::IsADirectory => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// Removes `subdirectory` if it is empty.
    pub(crate) fn prune(&self, subdirectory: &Path) {
        let _ = fs::remove_dir(self.0.join(subdirectory));
    }

    /// Removes `path` if it is a temporary file whose writer has ended.
    pub(crate) fn remove_abandoned_file(&self, path: &Path) -> Result<()> {
        let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
        if name.starts_with(claims::FILE_PREFIX) {
            claims::remove_if_stale(self, &self.0.join(path), BUILD_EXPIRY);
        }
        let is_random = |rest: &str| {
            rest.len() == TEMPORARY_RANDOM_LENGTH
                && rest.bytes().all(|it| it.is_ascii_alphanumeric())
        };
        if !name.strip_prefix(TEMPORARY_PREFIX).is_some_and(is_random) {
            return Ok(());
        }
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let is_abandoned = |file: &File| match file.try_lock() {
            Ok(()) if !self.is_remote() => true,
            Err(fs::TryLockError::WouldBlock) => false,
            // The writer's lock may not be visible here.
            _ => file.metadata().is_ok_and(|it| claims::has_expired(self, &it, BUILD_EXPIRY)),
        };
        match File::options().write(true).custom_flags(flags).open(self.0.join(path)) {
            Ok(file) if is_abandoned(&file) => self.remove(path),
            _ => Ok(()),
        }
    }

    pub(crate) fn remove_abandoned_files(&self, subdirectory: &Path) -> Result<()> {
        for (name, _) in self.list(subdirectory)? {
            self.remove_abandoned_file(&subdirectory.join(name))?;
        }
        Ok(())
    }
}
