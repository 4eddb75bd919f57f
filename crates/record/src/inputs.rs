//! All that the loader asked of the file system. The first recording fills it, and the others must
//! get the same answers.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsStr};
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use forelink_check::digest_file;
use forelink_check::start::PROGRAM_LINK;
use forelink_check::system::{Descriptor, Kernel};
use forelink_format::{Extent, Identity, ProbeKind, ValidationMethod};
use nix::errno::Errno;

use crate::elf::ElfFile;
pub use crate::file_system::identity;
use crate::file_system::{Marker, get_validation_method, is_on_overlay, supports_leases};
use crate::visibility::are_public;
use crate::{Loader, Program, decline};

/// Two changes this close together can leave a file with the same times.
pub const TIMESTAMP_TICK: Duration = Duration::from_millis(20);
/// After this long the kernel has written a dirty page back, so the next write sets new times.
const WRITEBACK_DELAY: Duration = Duration::from_secs(120);

pub fn is_library_cache(path: &Path) -> bool {
    path.is_absolute() && path.ends_with("ld.so.cache")
}

pub struct Input {
    pub path: PathBuf,
    pub file: Arc<File>,
    pub status: Metadata,
    /// Absent for `ld.so.cache`, and for libraries that the loader passed over.
    pub elf: Option<ElfFile>,
    pub is_glibc: bool,
    /// Code whose result a snapshot holds: resolvers that ran, and no-op constructors.
    pub examined: Vec<Extent>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordedProbe {
    pub kind: ProbeKind,
    pub path: PathBuf,
    pub expected: Vec<u8>,
    pub errno: u32,
}

pub struct Inputs {
    /// The program comes first.
    pub files: Vec<Input>,
    pub probes: BTreeSet<RecordedProbe>,
    /// The offsets at which the loader reads the clock, once a recording has shown them.
    pub clock_reads: Option<BTreeSet<u64>>,
    indices: HashMap<PathBuf, usize>,
}

impl Inputs {
    pub fn new(program: &Program) -> Result<Inputs> {
        let elf = Some(program.elf.clone());
        let first = Input { elf, ..Input::new(&program.path, program.file.clone())? };
        Ok(Inputs {
            files: vec![first],
            probes: BTreeSet::new(),
            clock_reads: None,
            indices: HashMap::new(),
        })
    }

    /// Notes that the loader opened `path`; `handle` is its descriptor under `/proc`.
    pub fn opened(&mut self, path: &[u8], handle: &Path, loader: &Loader) -> Result<usize> {
        let path = Path::new(OsStr::from_bytes(path));
        let status = handle.metadata()?;
        if let Some(&index) = self.indices.get(path) {
            self.files[index].ensure_same(&status)?;
            return Ok(index);
        }
        if !status.is_file()
            || ["/proc", "/sys", "/dev/fd"].iter().any(|directory| path.starts_with(directory))
        {
            decline!("the loader opened {}, which is not an ordinary file", path.display());
        }
        let file = Arc::new(File::open(handle)?);
        let (elf, is_glibc) =
            (ElfFile::parse(file.clone()).ok(), loader.is_glibc_library(path, &status));
        self.indices.insert(path.to_owned(), self.files.len());
        self.files.push(Input { status, elf, is_glibc, ..Input::new(path, file)? });
        Ok(self.files.len() - 1)
    }

    pub fn add_probe(&mut self, kind: ProbeKind, path: &[u8], expected: Vec<u8>) {
        let path = OsStr::from_bytes(path).into();
        self.probes.insert(RecordedProbe { kind, path, expected, errno: 0 });
    }

    /// Notes that looking up `path` failed with `errno`.
    pub fn add_failure(&mut self, path: &[u8], errno: i32) {
        let kind = if errno == libc::ENOENT { ProbeKind::Absent } else { ProbeKind::OpenFails };
        let (path, errno) = (OsStr::from_bytes(path).into(), errno as u32);
        self.probes.insert(RecordedProbe { kind, path, expected: Vec::new(), errno });
    }

    /// The probes, with each absent path replaced by its outermost absent directory. A search
    /// through many missing directories then costs one check.
    pub fn get_minimal_probes(&self) -> BTreeSet<RecordedProbe> {
        let is_absent = |path: &&Path| {
            !path.as_os_str().is_empty()
                && path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let shorten = |probe: &RecordedProbe| match probe.kind {
            ProbeKind::Absent => {
                let outermost = probe.path.ancestors().take_while(is_absent).last();
                RecordedProbe { path: outermost.unwrap_or(&probe.path).to_owned(), ..probe.clone() }
            }
            _ => probe.clone(),
        };
        self.probes.iter().map(shorten).collect()
    }

    pub fn depends_on_working_directory(&self) -> bool {
        self.probes.iter().any(|probe| probe.kind == ProbeKind::WorkingDirectory)
    }

    /// The program's real path, if the loader read it.
    pub fn get_program_path(&self) -> Option<&[u8]> {
        let is_program_link = |probe: &&RecordedProbe| {
            probe.kind == ProbeKind::Link
                && probe.path.as_os_str().as_bytes() == PROGRAM_LINK.to_bytes()
        };
        Some(&self.probes.iter().find(is_program_link)?.expected)
    }

    pub fn has_relative_paths(&self) -> bool {
        let probed =
            self.probes.iter().map(|probe| &probe.path).filter(|path| !path.as_os_str().is_empty());
        probed.chain(self.files.iter().map(|input| &input.path)).any(|path| path.is_relative())
    }

    pub fn settle(&self) -> Result<()> {
        self.files.iter().try_for_each(Input::settle)
    }

    pub fn are_public(&self) -> bool {
        are_public(self.files.iter().map(|input| &*input.file))
    }

    pub fn get_library_cache_index(&self) -> Option<usize> {
        self.files.iter().position(Input::is_library_cache)
    }

    pub fn library_cache(&self) -> Option<&Input> {
        Some(&self.files[self.get_library_cache_index()?])
    }
}

impl Input {
    pub fn new(path: &Path, file: Arc<File>) -> Result<Input> {
        let (path, status) = (path.to_owned(), file.metadata()?);
        Ok(Input { path, file, status, elf: None, is_glibc: false, examined: Vec::new() })
    }

    pub fn is_library_cache(&self) -> bool {
        self.elf.is_none() && is_library_cache(&self.path)
    }

    /// The digest that a start compares.
    pub fn content(&self, extents: &[Extent]) -> Result<u64> {
        let handle = CString::new(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        let digest = Descriptor::open(&handle)
            .ok()
            .and_then(|file| digest_file(&Kernel::UNRESTRICTED, &file, self.status.len(), extents));
        digest.with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Waits until any further change would show in its times.
    pub fn settle(&self) -> Result<()> {
        std::thread::sleep(self.unsettled_for());
        if self.is_open_for_writing() == Some(true) {
            bail!("{} is being written; try again when that is done", self.path.display());
        }
        self.flush_mapped_writes();
        Ok(())
    }

    /// Its ctime and the present time, both since the epoch.
    fn get_ctime_and_now(&self) -> (Duration, Duration) {
        let (seconds, nanoseconds) = (self.status.ctime().max(0), self.status.ctime_nsec());
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (Duration::new(seconds as u64, nanoseconds as u32), now)
    }

    /// How long a further change could still leave its times as they are.
    fn unsettled_for(&self) -> Duration {
        let (changed, now) = self.get_ctime_and_now();
        // A time far in the future is as safe as one in the past.
        match now.abs_diff(changed) < TIMESTAMP_TICK {
            true => changed + TIMESTAMP_TICK - now,
            false => Duration::ZERO,
        }
    }

    /// A write to a dirty page of a shared mapping sets no times, and a lease does not always reveal
    /// such a mapping: not to other users, and not on overlayfs. Once the page is written back, the
    /// next write sets them. Returns false if that failed.
    fn flush_mapped_writes(&self) -> bool {
        let (changed, now) = self.get_ctime_and_now();
        now.abs_diff(changed) >= WRITEBACK_DELAY
            || (self.is_open_for_writing() == Some(false) && !is_on_overlay(&self.file))
            || self.file.sync_data().is_ok()
    }

    /// How a start can prove that the file is unchanged from now on.
    pub fn get_validation_method(&self, marker: Option<&Marker>) -> ValidationMethod {
        let may_have_writer =
            self.is_open_for_writing() == Some(true) || !self.flush_mapped_writes();
        match may_have_writer || !self.unsettled_for().is_zero() {
            true => ValidationMethod::Content,
            false => get_validation_method(&self.file, &self.status, marker),
        }
    }

    /// Its identity, if that and its device number prove its content.
    pub fn lasting_identity(&self) -> Option<Identity> {
        (self.get_validation_method(None) == ValidationMethod::Times)
            .then(|| identity(&self.status))
    }

    pub fn ensure_same(&self, now: &Metadata) -> Result<()> {
        if identity(now) != identity(&self.status) {
            bail!("{} changed while it was being recorded; try again", self.path.display());
        }
        Ok(())
    }

    /// A writer's times are set before its data lands.
    /// The kernel refuses a read lease while there is a writer. It tells only
    /// the owner and root, so others get `None`.
    pub fn is_open_for_writing(&self) -> Option<bool> {
        const F_SETSIG: i32 = 10;
        let descriptor = self.file.as_raw_fd();
        // SAFETY: these calls take no pointers. SIGURG, should a writer come meanwhile, is ignored.
        let leased = unsafe {
            libc::fcntl(descriptor, F_SETSIG, libc::SIGURG);
            let leased = Errno::result(libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_RDLCK));
            libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_UNLCK);
            leased
        };
        match leased {
            Ok(_) => Some(false),
            Err(Errno::EAGAIN) if supports_leases(&self.file) => Some(true),
            Err(_) => None,
        }
    }
}
