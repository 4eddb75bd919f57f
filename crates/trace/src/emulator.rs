//! Under qemu-user, which has no ptrace, a program runs in a second emulator and is controlled through
//! that one's gdb stub.
//!
//! forelink is emulated only in a root for another processor, which it has entered itself. It has then
//! put the emulator into [`MOUNT_POINT`], which no other process can see.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;

use crate::Stop;
use crate::arch::{self, Registers};

/// Every `/proc` has this directory, so a private file system can be mounted there in any root.
pub const MOUNT_POINT: &str = "/proc/fs";
pub const EMULATOR: &str = "/proc/fs/forelink-qemu";

/// The most bytes that fit into one packet, in hexadecimal.
const PIECE: usize = 2000;

pub fn is_emulated() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| Path::new(EMULATOR).exists());
    *ANSWER
}

/// The command that runs one of this system's programs.
pub fn command(program: &Path) -> Command {
    if !is_emulated() {
        return Command::new(program);
    }
    // An image may be built for any processor. The architecture's own signing is slow to emulate.
    let mut command = Command::new(EMULATOR);
    command.args(["-cpu", "max,pauth-impdef=on", "-L", "/"]).arg(program);
    command
}

/// The other end of gdb's remote protocol.
pub(crate) struct Stub {
    stream: BufReader<UnixStream>,
    /// Where the loader has a system call instruction. The stub cannot write code.
    syscall: Option<u64>,
}

impl Stub {
    /// Starts a [`command`], which waits before its first instruction.
    pub fn launch(command: &mut Command) -> Result<(Child, Stub)> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let socket =
            format!("{MOUNT_POINT}/stub-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed));
        let mut child = command.env("QEMU_GDB", &socket).spawn()?;
        loop {
            if let Ok(stream) = UnixStream::connect(&socket) {
                let _ = std::fs::remove_file(socket);
                return Ok((child, Stub { stream: BufReader::new(stream), syscall: None }));
            }
            ensure!(child.try_wait()?.is_none(), "qemu cannot start it");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn ask(&mut self, request: &str) -> Result<Vec<u8>> {
        let sum = request.bytes().fold(0, u8::wrapping_add);
        // The first character acknowledges the last answer.
        self.stream.get_mut().write_all(format!("+${request}#{sum:02x}").as_bytes())?;
        let mut answer = Vec::new();
        self.stream.skip_until(b'$')?;
        self.stream.read_until(b'#', &mut answer)?;
        ensure!(answer.pop() == Some(b'#'), "qemu ended unexpectedly");
        Ok(answer)
    }

    fn order(&mut self, request: &str) -> Result<()> {
        ensure!(self.ask(request)? == b"OK", "qemu refuses the request {request:.24}");
        Ok(())
    }

    pub fn registers(&mut self) -> Result<Registers> {
        // SAFETY: they are plain numbers.
        let mut registers = Registers(unsafe { std::mem::zeroed() });
        let (answer, bytes) = (self.ask("g")?, arch::stub_registers(&mut registers)?);
        hex::decode_to_slice(answer.get(..2 * bytes.len()).unwrap_or_default(), bytes)?;
        Ok(registers)
    }

    pub fn set_registers(&mut self, mut registers: Registers) -> Result<()> {
        self.order(&format!("G{}", hex::encode(arch::stub_registers(&mut registers)?)))
    }

    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<()> {
        for (at, piece) in (address..).step_by(PIECE).zip(buffer.chunks_mut(PIECE)) {
            let answer = self.ask(&format!("m{at:x},{:x}", piece.len()))?;
            hex::decode_to_slice(answer, piece).ok().context("nothing is mapped there")?;
        }
        Ok(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        (address..).step_by(PIECE).zip(bytes.chunks(PIECE)).try_for_each(|(at, piece)| {
            self.order(&format!("M{at:x},{:x}:{}", piece.len(), hex::encode(piece)))
        })
    }

    pub fn auxiliary_vector(&mut self) -> Result<Vec<u8>> {
        let answer = self.ask(&format!("qXfer:auxv:read::0,{:x}", PIECE / 2))?;
        let mut escaped = answer.into_iter().skip(1);
        let unescape = || match escaped.next()? {
            b'}' => Some(escaped.next()? ^ 0x20),
            byte => Some(byte),
        };
        Ok(std::iter::from_fn(unescape).collect())
    }

    pub fn set_breakpoint(&mut self, address: u64, is_set: bool) -> Result<()> {
        let letter = if is_set { 'Z' } else { 'z' };
        self.order(&format!("{letter}0,{address:x},{}", arch::BREAKPOINT.len()))
    }

    /// Runs to the next signal, and drops the one that it had stopped for.
    pub fn run(&mut self) -> Result<Stop> {
        let (answer, mut number) = (self.ask("c")?, [0]);
        hex::decode_to_slice(answer.get(1..3).unwrap_or_default(), &mut number)?;
        // The protocol has its own numbers.
        let signal = || match number[0] {
            10 => Ok(Signal::SIGBUS),
            19 => Ok(Signal::SIGCONT),
            18 => Ok(Signal::SIGTSTP),
            same @ (1..=6 | 8 | 9 | 11 | 13..=15 | 28) => Ok(Signal::try_from(i32::from(same))?),
            other => bail!("it got gdb's signal {other}"),
        };
        Ok(match answer[0] {
            b'W' => Stop::Exited(number[0].into()),
            b'X' => Stop::Killed(signal()?),
            _ => Stop::Signal(signal()?),
        })
    }

    /// The first must be made while the program counter is in the loader.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> Result<i64> {
        let saved = self.registers()?;
        let address = self.syscall.map_or_else(|| self.find_syscall(saved.pc()), Ok)?;
        self.syscall = Some(address);
        let (mut registers, after) = (saved, address + arch::SYSCALL.len() as u64);
        registers.set_pc(address);
        registers.load_syscall(number, arguments);
        self.set_registers(registers)?;
        self.set_breakpoint(after, true)?;
        loop {
            match self.run()? {
                Stop::Signal(Signal::SIGTRAP) => break,
                Stop::Signal(Signal::SIGWINCH | Signal::SIGTSTP | Signal::SIGCONT) => {}
                stop => bail!("system call {number} was interrupted: {stop:?}"),
            }
        }
        let result = self.registers()?.result() as i64;
        self.set_breakpoint(after, false)?;
        self.set_registers(saved)?;
        Ok(result)
    }

    fn find_syscall(&mut self, mut address: u64) -> Result<u64> {
        let mut code = [0; PIECE];
        loop {
            self.read(address, &mut code).context("the loader makes no system call")?;
            match code.as_chunks().0.iter().position(|it| *it == arch::SYSCALL) {
                Some(index) => return Ok(address + (index * arch::SYSCALL.len()) as u64),
                None => address += PIECE as u64,
            }
        }
    }
}
