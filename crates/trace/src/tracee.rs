//! One stopped thread: its registers and memory, and running it to its next stop.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context, Result, bail};
use nix::sys::ptrace::{self, regset::NT_PRSTATUS};
use nix::sys::signal::{self, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use procfs_core::process::MemoryMap;

use crate::arch::{self, Registers};
use crate::emulator::Stub;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// On the way into or out of a system call; the two alternate.
    Syscall,
    Signal(Signal),
    /// A ptrace event. Only a thread that is being followed has them.
    Event,
    Exited(i32),
    Killed(Signal),
}

impl Stop {
    pub(crate) fn wait(pid: Pid) -> Result<Stop> {
        Ok(match waitpid(pid, Some(WaitPidFlag::__WALL))? {
            WaitStatus::PtraceSyscall(_) => Stop::Syscall,
            WaitStatus::Stopped(_, signal) => Stop::Signal(signal),
            WaitStatus::PtraceEvent(..) => Stop::Event,
            WaitStatus::Exited(_, status) => Stop::Exited(status),
            WaitStatus::Signaled(_, signal, _) => Stop::Killed(signal),
            other => bail!("unexpected stop: {other:?}"),
        })
    }
}

/// A trap instruction, and the code that it replaced.
#[derive(Clone, Copy, Debug)]
pub struct Breakpoint {
    pub address: u64,
    original: [u8; arch::BREAKPOINT.len()],
}

/// The entries of an auxiliary vector as (type, value), without its terminator.
pub fn parse_auxiliary_vector(bytes: &[u8]) -> impl Iterator<Item = [u64; 2]> {
    let entries = bytes.as_chunks().0.as_chunks().0.iter();
    entries
        .map(|entry| entry.map(u64::from_ne_bytes))
        .take_while(|&[kind, _]| kind != libc::AT_NULL)
}

#[derive(Clone)]
enum Access {
    /// Unlike `process_vm_writev`, the process's `mem` file also writes to read-only pages.
    Memory(Arc<OnceLock<File>>),
    /// It serves for running to a signal, but not for stepping or for watching system calls.
    Stub(Arc<Mutex<Stub>>),
}

fn lock(stub: &Mutex<Stub>) -> MutexGuard<'_, Stub> {
    stub.lock().expect("only one thread uses it")
}

fn open_memory(pid: Pid) -> Result<File> {
    let path = format!("/proc/{pid}/mem");
    let file = File::options().read(true).write(true).open(&path);
    file.with_context(|| format!("cannot open {path}"))
}

pub struct Tracee {
    pid: Pid,
    access: Access,
}

impl Tracee {
    /// Wraps a thread that is already traced. An `execve` needs a new one.
    pub fn new(pid: Pid) -> Result<Tracee> {
        let memory = OnceLock::from(open_memory(pid)?);
        Ok(Tracee { pid, access: Access::Memory(memory.into()) })
    }

    /// Like [`Tracee::new`], but takes no descriptor until the first access to memory.
    pub(crate) fn new_lazy(pid: Pid) -> Tracee {
        Tracee { pid, access: Access::Memory(Arc::default()) }
    }

    fn get_memory_file<'a>(&self, memory: &'a OnceLock<File>) -> Result<&'a File> {
        match memory.get() {
            Some(file) => Ok(file),
            None => open_memory(self.pid).map(|file| memory.get_or_init(|| file)),
        }
    }

    /// Wraps the program that the emulator `pid` runs.
    pub(crate) fn emulated(pid: Pid, stub: Stub) -> Tracee {
        Tracee { pid, access: Access::Stub(Arc::new(stub.into())) }
    }

    fn stub(&self) -> Option<MutexGuard<'_, Stub>> {
        if let Access::Stub(stub) = &self.access { Some(lock(stub)) } else { None }
    }

    /// Wraps another traced thread that shares this one's memory.
    pub(crate) fn sibling(&self, pid: Pid) -> Tracee {
        Tracee { pid, access: self.access.clone() }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn registers(&self) -> Result<Registers> {
        match self.stub() {
            Some(mut stub) => stub.registers(),
            None => Ok(Registers(ptrace::getregset::<NT_PRSTATUS>(self.pid)?)),
        }
    }

    pub fn set_registers(&self, registers: &Registers) -> Result<()> {
        match self.stub() {
            Some(mut stub) => stub.set_registers(*registers),
            None => Ok(ptrace::setregset::<NT_PRSTATUS>(self.pid, registers.0)?),
        }
    }

    pub fn thread_pointer(&self) -> Result<u64> {
        Ok(arch::thread_pointer(self.pid)?)
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let done = match &self.access {
            Access::Memory(memory) => {
                self.get_memory_file(memory)?.read_exact_at(buffer, address).map_err(Into::into)
            }
            Access::Stub(stub) => lock(stub).read(address, buffer),
        };
        done.with_context(|| format!("cannot read the process's memory at {address:#x}"))
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.read(address, &mut word)?;
        Ok(u64::from_ne_bytes(word))
    }

    /// Reads a C string, without its terminator.
    pub fn read_string(&self, address: u64) -> Result<Vec<u8>> {
        // Aligned pieces never cross into a page that the string does not touch.
        const PIECE: u64 = 256;
        let mut text = Vec::new();
        loop {
            let (start, at) = (text.len(), address + text.len() as u64);
            text.resize(start + (PIECE - at % PIECE) as usize, 0);
            self.read(at, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + end);
                return Ok(text);
            }
        }
    }

    /// On a DAX file system this may call [`Tracee::syscall`], whose conditions then apply.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let memory = match &self.access {
            Access::Memory(memory) => self.get_memory_file(memory)?,
            Access::Stub(stub) => return lock(stub).write(address, bytes),
        };
        if self.write_memory(memory, bytes, address).is_ok() {
            return Ok(());
        }
        // The kernel cannot copy a mapped DAX page for another process, but can copy it from the
        // file. A page that refuses a write has no private copy yet, so dropping it loses nothing.
        // SAFETY: this call takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let (first, rest) = bytes.split_at(bytes.len().min((page - address % page) as usize));
        let mut at = address;
        for piece in [first].into_iter().chain(rest.chunks(page as usize)) {
            if let Err(error) = memory.write_all_at(piece, at) {
                let drop_page = [at / page * page, page, libc::MADV_DONTNEED as u64, 0, 0, 0];
                let done = match self.syscall(libc::SYS_madvise, drop_page) {
                    Ok(0) => memory.write_all_at(piece, at),
                    _ => Err(error),
                };
                done.with_context(|| format!("cannot write the process's memory at {at:#x}"))?;
            }
            at += piece.len() as u64;
        }
        Ok(())
    }

    /// gVisor refuses each write to the `mem` file with `EINVAL`, and supports `PTRACE_POKEDATA`.
    fn write_memory(&self, memory: &File, bytes: &[u8], address: u64) -> std::io::Result<()> {
        match memory.write_all_at(bytes, address) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            result => return result,
        }
        let (start, lead) = (address / 8 * 8, address as usize % 8);
        let mut words = vec![0; (lead + bytes.len()).next_multiple_of(8)];
        memory.read_exact_at(&mut words, start)?;
        words[lead..][..bytes.len()].copy_from_slice(bytes);
        for (word_address, &word) in (start..).step_by(8).zip(words.as_chunks().0) {
            ptrace::write(self.pid, word_address as _, i64::from_ne_bytes(word))?;
        }
        Ok(())
    }

    pub fn maps(&self) -> Result<Vec<MemoryMap>> {
        crate::read_maps(self.pid)
    }

    /// The auxiliary vector as (type, value), without its terminator.
    pub fn auxiliary_vector(&self) -> Result<Vec<(u64, u64)>> {
        let bytes = match self.stub() {
            Some(mut stub) => stub.auxiliary_vector()?,
            None => fs::read(format!("/proc/{}/auxv", self.pid))?,
        };
        Ok(parse_auxiliary_vector(&bytes).map(Into::into).collect())
    }

    pub fn set_breakpoint(&self, address: u64) -> Result<Breakpoint> {
        let mut original = [0; arch::BREAKPOINT.len()];
        self.read(address, &mut original)?;
        match self.stub() {
            Some(mut stub) => stub.set_breakpoint(address, true)?,
            None => self.write(address, &arch::BREAKPOINT)?,
        }
        Ok(Breakpoint { address, original })
    }

    pub fn clear_breakpoint(&self, breakpoint: &Breakpoint) -> Result<()> {
        match self.stub() {
            Some(mut stub) => stub.set_breakpoint(breakpoint.address, false),
            None => self.write(breakpoint.address, &breakpoint.original),
        }
    }

    /// Runs to the next signal, delivering `signal` first.
    pub fn run(&self, signal: Option<Signal>) -> Result<Stop> {
        if let Some(mut stub) = self.stub().filter(|_| signal.is_none()) {
            return stub.run();
        }
        ptrace::cont(self.pid, signal)?;
        Stop::wait(self.pid)
    }

    /// Runs to the next signal, or the next entry to or exit from a system call.
    pub fn run_to_syscall(&self, signal: Option<Signal>) -> Result<Stop> {
        ptrace::syscall(self.pid, signal)?;
        Stop::wait(self.pid)
    }

    pub fn step(&self) -> Result<Stop> {
        ptrace::step(self.pid, None)?;
        Stop::wait(self.pid)
    }

    /// Makes the thread perform one system call, and leaves it as it was.
    ///
    /// It borrows the code at the program counter, so no other thread may be running there.
    /// The thread must not be stopped on its way into a system call. Signals wait until afterwards.
    pub fn syscall(&self, number: i64, arguments: [u64; 6]) -> Result<i64> {
        self.inject_syscall(number, arguments, false)
    }

    /// With `uses_vdso`, this borrows the vDSO's ELF header, so other threads may be running.
    pub(crate) fn inject_syscall(
        &self,
        number: i64,
        arguments: [u64; 6],
        uses_vdso: bool,
    ) -> Result<i64> {
        let memory = match &self.access {
            Access::Memory(memory) => self.get_memory_file(memory)?,
            Access::Stub(stub) => return lock(stub).syscall(number, arguments),
        };
        let saved = self.registers()?;
        let borrow = |address: u64| {
            let mut code = [0; arch::SYSCALL.len()];
            self.read(address, &mut code)?;
            let done = self.write_memory(memory, &arch::SYSCALL, address);
            done.with_context(|| format!("cannot write the process's code at {address:#x}"))?;
            anyhow::Ok((address, code))
        };
        let borrow_vdso = || {
            const IDENT_PADDING_OFFSET: u64 = 12;
            let vdso =
                self.auxiliary_vector()?.into_iter().find(|it| it.0 == libc::AT_SYSINFO_EHDR);
            borrow(vdso.context("the process has no vDSO")?.1 + IDENT_PADDING_OFFSET)
        };
        // Code that is mapped from a DAX file system refuses the write, and the vDSO never is.
        let (address, code) = match uses_vdso {
            true => borrow_vdso()?,
            false => borrow(saved.pc()).or_else(|error| borrow_vdso().or(Err(error)))?,
        };
        let mut registers = saved;
        registers.set_pc(address);
        registers.load_syscall(number, arguments);
        self.set_registers(&registers)?;
        let blocked = sys::get_signal_mask(self.pid)?;
        sys::set_signal_mask(self.pid, u64::MAX)?;
        let (mut entry_and_exit, mut must_stop) = (2, false);
        while entry_and_exit > 0 {
            match self.run_to_syscall(None)? {
                Stop::Syscall => entry_and_exit -= 1,
                // It cannot be blocked.
                Stop::Signal(Signal::SIGSTOP) => must_stop = true,
                // SIGCONT was sent, or the thread is being killed.
                Stop::Event => must_stop = false,
                stop => bail!("system call {number} was interrupted: {stop:?}"),
            }
        }
        let result = self.registers()?.result() as i64;
        self.write(address, &code)?;
        self.set_registers(&saved)?;
        sys::set_signal_mask(self.pid, blocked)?;
        if must_stop {
            signal::kill(self.pid, Signal::SIGSTOP)?;
        }
        Ok(result)
    }

    /// Kills and reaps a single-threaded process that has not been reaped yet.
    pub fn kill(&self) {
        if signal::kill(self.pid, Signal::SIGKILL).is_ok() {
            while matches!(Stop::wait(self.pid), Ok(Stop::Syscall | Stop::Signal(_))) {}
        }
    }
}
