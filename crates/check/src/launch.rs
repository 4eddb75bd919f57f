//! What `forelink run` asks before it executes a program: first without libc, and again with it if
//! something has to be prepared.

use core::ffi::CStr;
use core::iter::Peekable;

use forelink_format::bindings::Bindings;
use forelink_format::name::{self, Name, OnMiss, Scope};
use forelink_format::snapshot::Snapshot;
use forelink_format::{RuntimeBuild, Settings, StatCall, digest};
use linux_raw_sys::general::{__NR_getxattr, MAP_POPULATE, PROT_EXEC, PROT_READ, S_ISGID, S_ISUID};
use zerocopy::IntoBytes;

use crate::lookup::{ProgramDirectory, is_trusted};
use crate::process_status::ProcessStatus;
use crate::search_path::SearchPath;
use crate::start::{Start, variables_digest};
use crate::system::{self, Descriptor, Kernel, Status, Syscalls, call};

const KERNEL: Kernel = Kernel::UNRESTRICTED;

const LONGEST_CACHE: usize = 200;

/// Has room for `LD_AUDIT=`, the runtime's path in any usable cache, and an order.
pub type AuditName = Name<{ LONGEST_CACHE + 64 }>;

/// Reads `forelink run` and its options: whether a hit is required, and what is covered. The
/// program's own words are left. `None` for any other command line.
pub fn parse_options<'a>(
    arguments: &mut Peekable<impl Iterator<Item = &'a CStr>>,
) -> Option<(bool, Scope)> {
    arguments.nth(1).filter(|&command| command == c"run")?;
    let (mut required, mut scope) = (false, Scope::Program);
    while let Some(option) = arguments.next_if(|word| word.to_bytes().starts_with(b"-")) {
        match option.to_bytes() {
            b"--require" => required = true,
            b"--inherit" => scope = Scope::Descendants,
            b"--" => break,
            _ => return None,
        }
    }
    Some((required, scope))
}

/// The paths that `execvp` tries for a name without a slash, each in three pieces. A script sees
/// its path, so a folder's own last slash stays.
pub fn candidates<'a>(name: &'a [u8], folders: &'a [u8]) -> impl Iterator<Item = [&'a [u8]; 3]> {
    let folders = folders.split(|&byte| byte == b':');
    folders.map(move |folder| [folder, if folder.is_empty() { b"" } else { b"/" }, name])
}

/// The kernel's limits for `#!` lines.
pub const SCRIPT_DEPTH: usize = 5;
pub const SCRIPT_LINE: usize = 256;

/// The words of the `#!` line that a file starts with, if it does.
pub fn script_words(start: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let rest = start.get(..SCRIPT_LINE).unwrap_or(start).strip_prefix(b"#!")?;
    let line = rest.split(|byte| matches!(byte, b'\n' | 0)).next()?;
    Some(line.split(|byte| matches!(byte, b' ' | b'\t')).filter(|word| !word.is_empty()))
}

/// The path of a user's cache, in two pieces. Root's is the system's.
pub fn cache_path<'a>(
    variable: impl Fn(&'static str) -> Option<&'a [u8]>,
    user: u32,
) -> Option<[&'a [u8]; 2]> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    match variable(name::CACHE_VARIABLE) {
        Some(chosen) => Some([chosen, b""]),
        None if user == 0 => Some([name::SYSTEM_CACHE.as_bytes(), b""]),
        None => match variable("XDG_CACHE_HOME").filter(|path| path.starts_with(b"/")) {
            Some(base) => Some([base, b"/forelink"]),
            None => Some([variable("HOME")?, b"/.cache/forelink"]),
        },
    }
}

/// ld.so splits `LD_AUDIT` at colons, expands dollars, and skips long names in it.
pub fn fits_audit_variable(cache: &[u8]) -> bool {
    cache.starts_with(b"/")
        && cache.len() <= LONGEST_CACHE
        && !cache.iter().any(|byte| matches!(byte, b':' | b'$'))
}

/// Whether the program is set-id or has file capabilities.
pub fn is_privileged(program: &CStr) -> bool {
    let arguments = [program.as_ptr() as u64, c"security.capability".as_ptr() as u64];
    let status = KERNEL.stat_path(program);
    status.is_ok_and(|it| it.mode & (S_ISUID | S_ISGID) != 0)
        // SAFETY: with no room for the value, the kernel only reads the two strings.
        || unsafe { call(__NR_getxattr, arguments) }.is_ok()
}

/// Whether this process has the file with `status` open. Closing another descriptor of that file
/// would release the record locks that the program is to inherit.
pub fn may_hold_record_lock(status: &Status) -> bool {
    const MAX_DESCRIPTOR_COUNT: u64 = 1024;
    // From Linux 6.2 on, the size of that directory is the number of open descriptors.
    let open_count = KERNEL.stat_path(c"/proc/self/fd").map_or(0, |it| it.identity.size as usize);
    let (limit, open_count) = match open_count {
        0 => (ProcessStatus::read(&KERNEL).descriptor_table_size.unwrap_or(u64::MAX), usize::MAX),
        count => (u64::MAX, count),
    };
    let may_match = |descriptor| match descriptor {
        MAX_DESCRIPTOR_COUNT => Some(true),
        _ => Status::of_raw_descriptor(descriptor).ok().map(|it| it.is_same_file(status)),
    };
    (0..limit).filter_map(may_match).take(open_count).any(|is_match| is_match)
}

/// How the loader examines files, if the start has a snapshot for the program's present file, or
/// bindings. Either shows that ld.so will load the runtime, which checks everything else.
pub fn peek<'a>(
    directory: &ProgramDirectory,
    program: &CStr,
    start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone>,
) -> Option<StatCall> {
    let of_snapshot = || {
        let mut head = [0; Snapshot::PEEK];
        let entry = directory.open_snapshot(&KERNEL, start).ok()?;
        let (_, header) = Snapshot::peek(entry.file.read(&mut head).ok()?).ok()?;
        // `chmod` and `setcap` change the ctime, so an equal one rules out new privileges.
        let is_unprivileged =
            || header.program == start.program.identity || !is_privileged(program);
        ((header.is_sealed != 0 || header.program.equals_ignoring_ctime(&start.program.identity))
            && header.declined.count == 0
            && is_unprivileged())
        .then_some(header.stat_call)
    };
    of_snapshot().or_else(|| {
        let variant = variables_digest(start.variables.clone());
        // Bindings serve any copy of the program, whatever its mode.
        let entry = directory
            .open_entry(&KERNEL, variant, name::BINDINGS_SUFFIX)
            .ok()
            .filter(|_| !is_privileged(program))?;
        Some(Bindings::peek(entry.file.read(&mut [0; Bindings::PEEK]).ok()?).ok()?.1.stat_call)
    })
}

/// Applies [`peek`] to the directory `key` of each of `caches`, and returns the first result.
pub fn peek_caches<'a>(
    caches: SearchPath,
    key: u64,
    user: u32,
    program: &CStr,
    start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone>,
) -> Option<StatCall> {
    caches.open_directories(&KERNEL, key, user).find_map(|it| peek(&it.ok()?, program, start))
}

/// The runtime as a library for `LD_AUDIT`.
#[derive(Clone, Copy)]
pub struct Auditor<'a> {
    pub build: RuntimeBuild,
    pub cache: &'a [u8],
    /// The forelink to go back to when a program needs preparing.
    pub launcher: &'a [u8],
    pub stat_call: StatCall,
}

impl Auditor<'_> {
    /// Its name says what it holds, so different versions of forelink can share a cache.
    pub fn path(&self) -> AuditName {
        let sum = digest(self.launcher, digest(self.build.as_bytes(), self.stat_call as u64));
        let mut path = AuditName::default();
        path.push(self.cache).push(name::RUNTIME_PREFIX.as_bytes()).push_hex(sum).push(b".so");
        path
    }

    /// The variable that names it, if it is installed. Without an order it is what children inherit.
    pub fn variable(&self, order: Option<(OnMiss, Scope)>, user: u32) -> Option<AuditName> {
        let file = self.path();
        let path = file.as_c_str().to_bytes();
        let name = path.iter().rposition(|&byte| byte == b'/')?;
        let is_trusted_directory = |directory: &[u8]| {
            let status = KERNEL.stat_path(AuditName::default().push(directory).as_c_str());
            status.is_ok_and(|it| is_trusted(it.owner, it.mode, user))
        };
        let is_usable = fits_audit_variable(self.cache)
            && is_trusted_directory(self.cache)
            && is_trusted_directory(path.get(..name)?)
            && self.is_intact(file.as_c_str(), user) == Some(true);
        let mut variable = AuditName::default();
        variable.push(name::AUDIT_VARIABLE.as_bytes()).push(b"=").push(path);
        if let Some((on_miss, scope)) = order {
            variable.push(name::ORDER_SEPARATOR).push(&[on_miss as u8, scope as u8]);
        }
        is_usable.then_some(variable)
    }

    /// Applies [`Auditor::variable`] to each of `caches`, so a user needs no cache of their own.
    pub fn find_variable(
        &self,
        caches: SearchPath,
        order: Option<(OnMiss, Scope)>,
        user: u32,
    ) -> Option<AuditName> {
        caches.list_caches().find_map(|cache| {
            Auditor { cache, ..*self }
                .variable(order, caches.get_trusted_user(&KERNEL, cache, user))
        })
    }

    /// It is mapped as ld.so will map it, which fails on a `noexec` mount.
    fn is_intact(&self, path: &CStr, user: u32) -> Option<bool> {
        KERNEL.stat_path(path).ok().filter(Status::is_regular_file)?;
        let file = Descriptor::open(path).ok()?;
        let status = KERNEL.stat_file(&file).ok()?;
        let size = status.identity.size;
        let is_expected = size == self.build.size;
        (is_expected && is_trusted(status.owner, status.mode, user)).then_some(())?;
        // SAFETY: the kernel chooses the range, and it is read only while it is mapped.
        let (settings, sum) = unsafe {
            let source = Some((&file, 0));
            let address = system::map(0, size, PROT_READ | PROT_EXEC, MAP_POPULATE, source).ok()?;
            let bytes = core::slice::from_raw_parts(address as *const u8, size as usize);
            let split = Settings::split(bytes, self.build.settings_position);
            system::unmap(address, size);
            split?
        };
        Some(
            sum == self.build.digest
                && settings.build == self.build
                && settings.stat_call == self.stat_call
                && settings.path().to_bytes() == self.launcher,
        )
    }
}
