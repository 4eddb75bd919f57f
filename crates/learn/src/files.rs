//! The files that a workload uses, and which of them belong to its programs and not to this one job.
//!
//! The job's own are those that it names in an argument or by a relative path, or writes, and data
//! of which it reads a great deal. The next job will have others.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use forelink_format::plan::{Jobs, job};
use forelink_model::{PageSet, ProfileFile};
use forelink_record::{compute_fingerprint, open_regular_file};
use forelink_trace::{Pid, Tracee};
use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, TMPFS_MAGIC, fstatfs};

use crate::starts::read_strings;

/// Beyond this, data is read in bulk, which the kernel's read-ahead serves well.
const MOST_DATA: u64 = 16 << 20;

/// Device and inode. They serve only during the run.
type FileId = (u64, u64);

fn file_id(status: &Metadata) -> FileId {
    (status.dev(), status.ino())
}

struct Used {
    id: FileId,
    /// As it was opened, so that a replay also fetches the links on the way.
    path: PathBuf,
    is_code: bool,
    is_relative: bool,
    is_written: bool,
    /// At its first use.
    modified: Option<SystemTime>,
}

/// On whose behalf a process reads.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    pub program: usize,
    pub job: Jobs,
}

/// What one program read of one file.
#[derive(Default)]
struct Touched {
    /// By first use.
    rank: usize,
    jobs: Jobs,
    pages: PageSet,
}

pub(super) struct Files {
    cache: PathBuf,
    used: Vec<Used>,
    indices: HashMap<FileId, usize>,
    /// The files and directories that arguments named.
    named: HashSet<FileId>,
    /// By program, then by file.
    touched: HashMap<usize, HashMap<usize, Touched>>,
}

impl Files {
    pub fn new(cache: &Path) -> Files {
        let (used, indices, named, touched) = Default::default();
        Files { cache: cache.to_owned(), used, indices, named, touched }
    }

    /// Returns the job that they ask for.
    pub fn note_arguments(&mut self, pid: Pid) -> Jobs {
        let arguments = read_strings(pid, "cmdline").unwrap_or_default();
        let here = PathBuf::from(format!("/proc/{pid}/cwd"));
        for argument in arguments.iter().skip(1) {
            // `--input=FILE` names one too.
            let value = argument.as_bytes().splitn(2, |&byte| byte == b'=').nth(1);
            let names = [argument.as_bytes()].into_iter().chain(value).filter(|it| !it.is_empty());
            let found = names.filter_map(|name| here.join(OsStr::from_bytes(name)).metadata().ok());
            self.named.extend(found.map(|status| file_id(&status)));
        }
        job(arguments.iter().map(|argument| argument.as_bytes()))
    }

    /// Notes a file that the kernel mapped.
    pub fn executed(&mut self, path: &Path) -> Option<usize> {
        let file = self.add(&path.metadata().ok()?, path.to_owned(), false)?;
        self.mark_as_code(file);
        Some(file)
    }

    pub fn opened(
        &mut self,
        thread: &Tracee,
        directory_fd: i32,
        name: &[u8],
        flags: i32,
        descriptor: u64,
    ) -> Option<()> {
        let (name, handle) = (Path::new(OsStr::from_bytes(name)), handle(thread, descriptor));
        let path = match name.is_absolute() {
            true if !name.starts_with("/proc") && !name.starts_with("/dev") => name.to_owned(),
            false if directory_fd >= 0 => {
                self::handle(thread, directory_fd as u64).read_link().ok()?.join(name)
            }
            _ => handle.read_link().ok()?,
        };
        let file = self.add(&handle.metadata().ok()?, path, name.is_relative())?;
        self.used[file].is_written |= flags & libc::O_ACCMODE != libc::O_RDONLY;
        Some(())
    }

    pub fn add(&mut self, status: &Metadata, path: PathBuf, is_relative: bool) -> Option<usize> {
        let id = Some(file_id(status)).filter(|_| status.is_file())?;
        // A removed file's inode number may have been given to this one.
        let is_current = |&&file: &&usize| {
            let known = &self.used[file].path;
            *known == path || known.metadata().is_ok_and(|it| file_id(&it) == id)
        };
        if let Some(&file) = self.indices.get(&id).filter(is_current) {
            return Some(file);
        }
        self.indices.insert(id, self.used.len());
        let modified = status.modified().ok();
        self.used.push(Used { id, path, is_code: false, is_relative, is_written: false, modified });
        Some(self.used.len() - 1)
    }

    /// The file that a descriptor reads, if the workload opened it.
    pub fn behind(&self, thread: &Tracee, descriptor: u64) -> Option<usize> {
        self.indices.get(&file_id(&handle(thread, descriptor).metadata().ok()?)).copied()
    }

    pub fn mark_as_code(&mut self, file: usize) {
        self.used[file].is_code = true;
    }

    pub fn touch(&mut self, reader: Reader, file: usize, bytes: Range<u64>) {
        let files = self.touched.entry(reader.program).or_default();
        let rank = files.len();
        let touched = files.entry(file).or_insert(Touched { rank, ..Touched::default() });
        touched.jobs |= reader.job;
        touched.pages.insert(bytes);
    }

    pub fn get_count(&self) -> usize {
        self.used.len()
    }

    /// For files whose reads and writes were not traced. Each program that has opened a file gets
    /// all the pages that `read_pages` returns for it.
    pub fn assign_pages(&mut self, read_pages: impl Fn(&File) -> Result<PageSet>) {
        let examine = |used: &mut Used| {
            let file = open_regular_file(&used.path)?;
            // This comes first, since the read below can add pages to the page cache.
            let pages = read_pages(&file)?;
            used.is_written = file.metadata()?.modified().ok() != used.modified;
            used.is_code = is_program_or_library(&file);
            anyhow::Ok(pages)
        };
        let pages: Vec<_> =
            self.used.iter_mut().map(|it| examine(it).unwrap_or_default()).collect();
        for (&file, touched) in self.touched.values_mut().flatten() {
            touched.pages.extend(&pages[file]);
        }
    }

    /// In the order of first use.
    pub fn read_by(&mut self, program: usize) -> Vec<ProfileFile> {
        let mut files: Vec<_> = self.touched.remove(&program).into_iter().flatten().collect();
        files.sort_by_key(|(_, touched)| touched.rank);
        files
            .into_iter()
            .filter_map(|(file, touched)| self.keep(&self.used[file], touched))
            .collect()
    }

    fn keep(&self, used: &Used, Touched { jobs, mut pages, .. }: Touched) -> Option<ProfileFile> {
        pages.compact();
        // `/` or `/usr` in an argument is a prefix, not a directory of input.
        let is_named = |path: &Path| {
            path.metadata().is_ok_and(|it| self.named.contains(&file_id(&it)))
                && (path == used.path || path.components().count() > 2)
        };
        let is_the_jobs = || {
            used.is_relative
                || used.is_written
                || pages.bytes() > MOST_DATA
                || used.path.ancestors().any(is_named)
        };
        if used.path.starts_with(&self.cache) || (!used.is_code && is_the_jobs()) {
            return None;
        }
        // The path may be one in another root, or lead to another file by now.
        used.path.metadata().ok().filter(|it| file_id(it) == used.id && it.len() > 0)?;
        let file = open_regular_file(&used.path).ok()?;
        let system = fstatfs(&file).ok()?.filesystem_type();
        if [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&system)
            || (system == TMPFS_MAGIC && !used.is_code)
        {
            return None;
        }
        let (path, fingerprint) = (used.path.clone(), compute_fingerprint(&file).ok()?);
        Some(ProfileFile { path, fingerprint, is_code: used.is_code, jobs, pages })
    }
}

fn handle(thread: &Tracee, descriptor: u64) -> PathBuf {
    format!("/proc/{}/fd/{}", thread.pid(), descriptor as u32).into()
}

/// A kernel module is an ELF file too, of type `ET_REL`.
fn is_program_or_library(file: &File) -> bool {
    let mut header = [0; 18];
    file.read_exact_at(&mut header, 0).is_ok()
        && header.starts_with(b"\x7fELF")
        && [libc::ET_EXEC, libc::ET_DYN].contains(&u16::from_ne_bytes([header[16], header[17]]))
}
