//! Which file a recording executes.
//!
//! While a file is executed, opening it for writing fails with `ETXTBSY`, and `pidof` lists the
//! process. Nobody waits for a background worker, so it executes a private copy instead.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use forelink_check::arch::LARGEST_PAGE;
use forelink_check::start::PROGRAM_LINK;
use forelink_trace::Tracee;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Program;
use crate::syscall::Syscall;

static EXECUTES_COPIES: AtomicBool = AtomicBool::new(false);

/// Applies to all later recordings of this process and of its forks.
pub fn execute_private_copies() {
    EXECUTES_COPIES.store(true, Ordering::Relaxed);
}

/// Copies the part of the program's file that the kernel maps.
fn create_copy(program: &Program) -> io::Result<File> {
    let end = program.elf.segments.iter().map(|it| it.file_end()).max().unwrap_or(0);
    let mut copy = File::from(memfd_create(c"forelink", MFdFlags::MFD_CLOEXEC)?);
    let mut source = &*program.file;
    source.rewind()?;
    io::copy(&mut source.take(end.saturating_add(LARGEST_PAGE)), &mut copy)?;
    Ok(copy)
}

impl Program {
    pub(crate) fn is_executed_as_copy(&self) -> bool {
        EXECUTES_COPIES.load(Ordering::Relaxed)
    }

    /// Returns the path to give to `execve`.
    pub(crate) fn get_executable(&self) -> Result<PathBuf> {
        if !self.is_executed_as_copy() {
            return Ok(self.path.clone());
        }
        let copy = match self.copy.get() {
            Some(copy) => copy,
            None => {
                let copy = create_copy(self).context("cannot copy it into memory")?;
                self.copy.get_or_init(|| copy)
            }
        };
        Ok(format!("/proc/self/fd/{}", copy.as_raw_fd()).into())
    }

    /// Returns the status of the file whose content `tracee` executes.
    pub(crate) fn stat_executed_file(&self, tracee: &Tracee) -> io::Result<std::fs::Metadata> {
        match self.is_executed_as_copy() {
            true => self.file.metadata(),
            false => std::fs::metadata(format!("/proc/{}/exe", tracee.pid())),
        }
    }
}

/// If `call` reads the link to the executed file, writes `program_path` as its answer and returns
/// the call's result.
pub(crate) fn answer_program_link(
    tracee: &Tracee,
    call: Syscall,
    arguments: [u64; 6],
    program_path: &Path,
) -> Result<Option<u64>> {
    let Syscall::ReadLink { path, answer } = call else { return Ok(None) };
    if tracee.read_string(path)? != PROGRAM_LINK.to_bytes() {
        return Ok(None);
    }
    let capacity = arguments[if arguments[1] == answer { 2 } else { 3 }] as usize;
    let target = program_path.as_os_str().as_bytes();
    let target = &target[..target.len().min(capacity)];
    tracee.write(answer, target)?;
    Ok(Some(target.len() as u64))
}

/// `tracee` is at the exit of `call`. If that has read the link to a copy of `program`, it gets the
/// program's own path.
pub(crate) fn correct_program_link(
    tracee: &Tracee,
    call: Syscall,
    arguments: [u64; 6],
    program: &Program,
) -> Result<()> {
    if program.is_executed_as_copy()
        && let Some(length) = answer_program_link(tracee, call, arguments, &program.path)?
    {
        let mut registers = tracee.registers()?;
        registers.set_result(length);
        tracee.set_registers(&registers)?;
    }
    Ok(())
}
