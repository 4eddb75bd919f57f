//! Writes the files of [`forelink_format::activity`], without libc.
//!
//! These are optional calls. Nothing here waits or reports an error: a lost record costs a count,
//! or delays preparing until the next start.

use core::ffi::CStr;

use forelink_format::activity::*;
use forelink_format::name::Name;
use forelink_format::{Identity, digest};
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use crate::lookup::is_trusted;
use crate::system::{Descriptor, Errno, Kernel, Syscalls, call};

const KERNEL: Kernel = Kernel::UNRESTRICTED;
const WORKING_DIRECTORY: u64 = AT_FDCWD as u64;

type Path = Name<{ crate::PATH_LIMIT }>;

/// Returns the paths that the loader's `variable`, given as `NAME=value`, tells it to search or load.
pub fn list_search_paths(variable: &[u8]) -> impl Iterator<Item = &[u8]> {
    let list = variable.strip_prefix(b"LD_LIBRARY_PATH=").or(variable.strip_prefix(b"LD_PRELOAD="));
    list.unwrap_or_default().split(|&byte| byte == b':').filter(|path| path.starts_with(b"/"))
}

pub fn digest_identity(identity: &Identity) -> u64 {
    digest(identity.as_bytes(), 0)
}

fn get_soft_limit(resource: u32) -> u64 {
    let mut limits = [0u64; 2];
    // SAFETY: the kernel writes only the two limits.
    let _ = unsafe { call(__NR_prlimit64, [0, resource.into(), 0, limits.as_mut_ptr() as u64]) };
    limits[0]
}

/// A start that should be prepared.
pub struct Request<Variables> {
    pub machine_digest: u64,
    /// Of the program's file.
    pub identity: Identity,
    pub variables: Variables,
}

impl<'a, Variables: Iterator<Item = &'a [u8]> + Clone> Request<Variables> {
    pub fn get_file_name(&self) -> Name<48> {
        let variables = crate::start::variables_digest(self.variables.clone());
        let name = digest(self.identity.as_bytes(), variables);
        get_file_name(self.machine_digest, name, REQUEST_SUFFIX)
    }
}

/// The activity directory of `cache`, as the process with the effective id `user` sees it.
#[derive(Clone, Copy)]
pub struct Activity<'a> {
    pub cache: &'a [u8],
    pub user: u32,
}

impl Activity<'_> {
    fn get_path(&self, name: &[u8]) -> Path {
        let mut path = Path::default();
        path.push(self.cache).push(b"/").push(DIRECTORY.as_bytes()).push(b"/").push(name);
        path
    }

    /// Whether there is work that no worker has seen, and that this user can do.
    pub fn is_worker_needed(&self) -> bool {
        let path = self.get_path(PENDING_NAME.as_bytes());
        let (number, arguments) =
            crate::arch::access_call(path.as_c_str().as_ptr() as u64, W_OK.into());
        // SAFETY: the kernel only reads the path.
        unsafe { call(number, arguments) }.is_ok()
    }

    /// This makes only a call of ld.so's own.
    pub fn has_request<'v>(
        &self,
        request: &Request<impl Iterator<Item = &'v [u8]> + Clone>,
    ) -> bool {
        let path = self.get_path(request.get_file_name().as_c_str().to_bytes());
        KERNEL.check_readable(path.as_c_str()).is_ok()
    }

    /// An existing request for the same start stays as it is.
    // Not inlined, so that only the starts that need the buffer touch its page of stack.
    #[inline(never)]
    pub fn write_request<'v>(
        &self,
        request: &Request<impl Iterator<Item = &'v [u8]> + Clone>,
        program: &[u8],
    ) {
        let name = request.get_file_name();
        if let Some((file, _)) = self.open_file(name.as_c_str().to_bytes(), O_EXCL) {
            let write_field =
                |tag: Tag, value: &[u8]| write_parts(&file, [&[tag as u8], value, &[0]]);
            let write_number = |tag, number| {
                write_field(tag, Name::<17>::default().push_hex(number).as_c_str().to_bytes())
            };
            write_field(Tag::Program, program);
            write_number(Tag::Identity, digest_identity(&request.identity));
            write_number(Tag::StackLimit, get_soft_limit(RLIMIT_STACK));
            let mut buffer = [0; _];
            let directory = KERNEL.get_working_directory(&mut buffer).unwrap_or_default();
            write_field(Tag::WorkingDirectory, directory);
            for variable in request.variables.clone() {
                write_field(Tag::Variable, variable);
                let exists =
                    |path: &&[u8]| KERNEL.stat_path(Path::default().push(path).as_c_str()).is_ok();
                let paths = list_search_paths(variable).filter(exists);
                paths.for_each(|path| write_field(Tag::SearchPath, path));
            }
            write_field(Tag::End, b"");
        }
        self.mark_pending();
    }

    /// Appends the fields `steps` of one sequence to the file `name`.
    pub fn append_calls(&self, name: &CStr, steps: &[u8]) {
        if let Some((file, _)) = self.open_file(name.to_bytes(), 0) {
            write_parts(&file, [steps, &[Tag::End as u8], &[0]]);
            self.mark_pending();
        }
    }

    /// On a network file system it does nothing, since each start would wait for the server.
    pub fn log_event(&self, event: Event) {
        let file_system = KERNEL.get_file_system_type(Path::default().push(self.cache).as_c_str());
        if !file_system.is_ok_and(|it| !it.is_remote()) {
            return;
        }
        if let Some((file, size)) = self.open_file(LOG_NAME.as_bytes(), 0) {
            write_parts(&file, [event.as_bytes()]);
            if size >= LOG_FOLD_SIZE {
                self.mark_pending();
            }
        }
    }

    pub fn mark_pending(&self) {
        self.open_file(PENDING_NAME.as_bytes(), 0);
    }

    /// Opens or creates a file to append to, and returns its size.
    fn open_file(&self, name: &[u8], flags: u32) -> Option<(Descriptor, u64)> {
        // A write beyond the limit would raise SIGXFSZ.
        if get_soft_limit(RLIMIT_FSIZE) < 2 * MAX_FILE_SIZE || !self.ensure_own_directory() {
            return None;
        }
        let flags = flags | O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
        let file = Descriptor::create(self.get_path(name).as_c_str(), flags, 0o600).ok()?;
        let status = KERNEL.stat_file(&file).ok().filter(|it| it.is_regular_file())?;
        (status.identity.size < MAX_FILE_SIZE).then_some((file, status.identity.size))
    }

    /// A child that runs as another user must not create files here, even if it is root.
    fn ensure_own_directory(&self) -> bool {
        let is_own = |path: &Path| {
            let status = KERNEL.stat_path(path.as_c_str())?;
            Ok(status.owner == self.user && is_trusted(status.owner, status.mode, self.user))
        };
        if self.cache.is_empty() {
            return false;
        }
        let path = self.get_path(b"");
        is_own(&path).unwrap_or_else(|error: Errno| {
            let can_create =
                error == ENOENT && is_own(Path::default().push(self.cache)) == Ok(true);
            let arguments = [WORKING_DIRECTORY, path.as_c_str().as_ptr() as u64, 0o755];
            // SAFETY: the kernel only reads the path.
            can_create && unsafe { call(__NR_mkdirat, arguments) }.is_ok()
        })
    }
}

/// Writes `parts` in one call, so that no concurrent append comes between them.
fn write_parts<const COUNT: usize>(file: &Descriptor, parts: [&[u8]; COUNT]) {
    let vector = parts.map(|part| [part.as_ptr() as u64, part.len() as u64]);
    // SAFETY: the kernel only reads the vector and its parts.
    let _ = unsafe { call(__NR_writev, [file.raw(), vector.as_ptr() as u64, COUNT as u64]) };
}
