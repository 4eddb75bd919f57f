//! The two things that `learn` does to a process before its first instruction: it takes a
//! userfaultfd from it, and has it enter the runtime as on an enabled system.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use forelink_format::{Settings, elf};
use forelink_record::Loader;
use forelink_record::trial::survives;
use forelink_trace::{Pid, Tracee, duplicate_descriptor};
use linux_raw_sys::general::UFFD_USER_MODE_ONLY;
use nix::sys::resource::{Resource, getrlimit};
use zerocopy::IntoBytes;

const FAULT_FLAGS: u64 = libc::O_CLOEXEC as u64 | UFFD_USER_MODE_ONLY as u64;

pub(super) struct Injector {
    /// Copied, which aligns it.
    runtime: Option<Vec<u8>>,
    settings: Settings,
    /// Asking for a userfaultfd is harmless under this many seccomp filters.
    filters: Option<u32>,
}

impl Injector {
    pub fn new(cache: &std::path::Path, runtime: Option<&[u8]>) -> Result<Self> {
        let mut settings = Settings::BLANK;
        let path = cache.as_os_str().as_bytes();
        let buffer = settings.cache.get_mut(..=path.len());
        buffer.context("the cache's path is too long")?[..path.len()].copy_from_slice(path);
        let ask = || {
            // SAFETY: this call takes no pointer.
            let own = unsafe { libc::syscall(libc::SYS_userfaultfd, FAULT_FLAGS) };
            duplicate_descriptor(Pid::this(), own as i32);
        };
        // Filters only accumulate, so a descendant that has as many as this process has the same.
        let filters = read_filter_count("self")?.filter(|&count| count == 0 || survives(ask));
        Ok(Injector { runtime: runtime.map(Vec::from), settings, filters })
    }

    /// A userfaultfd for the process, which keeps none itself. `None` where that is not allowed,
    /// or while too many are open.
    pub fn fault_descriptor(&self, thread: &Tracee) -> Result<Option<OwnedFd>> {
        if self.filters.is_none() || self.filters != read_filter_count(thread.pid())? {
            return Ok(None);
        }
        let theirs = thread.syscall(libc::SYS_userfaultfd, [FAULT_FLAGS, 0, 0, 0, 0, 0])?;
        if theirs < 0 {
            return Ok(None);
        }
        let ours = duplicate_descriptor(thread.pid(), theirs as i32);
        thread.syscall(libc::SYS_close, [theirs as u64, 0, 0, 0, 0, 0])?;
        // One stays open for each live process, and most descriptors must remain for other uses.
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(ours.filter(|descriptor| (descriptor.as_raw_fd() as u64) < limit / 4))
    }

    /// Maps the runtime and points the process at it.
    pub fn accelerate(&self, thread: &Tracee, loader: &Loader) -> Result<()> {
        let Some(runtime) = &self.runtime else { return Ok(()) };
        let (header, _) = elf::headers(runtime).expect("the runtime is ELF");
        let position = Settings::position(runtime).expect("the runtime holds its settings") as u64;
        let (code, size) = forelink_install::runtime_code(runtime);
        let base = thread.auxiliary_vector()?.into_iter().find(|it| it.0 == libc::AT_BASE);
        let (_, base) = base.context("it has no loader")?;

        let protection = (libc::PROT_READ | libc::PROT_EXEC) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let mapped = thread.syscall(libc::SYS_mmap, [0, size, protection, flags, u64::MAX, 0]);
        let Ok(address) = u64::try_from(mapped?) else { return Ok(()) };
        let loader_distance = (address + position).wrapping_sub(base);
        thread.write(address, code)?;
        let (stat_call, loader_digest) = (loader.stat_call()?, loader.digest);
        let settings = Settings { loader_distance, stat_call, loader_digest, ..self.settings };
        thread.write(address + position, settings.as_bytes())?;
        let mut registers = thread.registers()?;
        registers.set_pc(address + header.entry);
        thread.set_registers(&registers)
    }
}

fn read_filter_count(process: impl std::fmt::Display) -> Result<Option<u32>> {
    let status = fs::read(format!("/proc/{process}/status"))?;
    let status = String::from_utf8_lossy(&status);
    Ok(status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:\t")?.parse().ok()))
}
