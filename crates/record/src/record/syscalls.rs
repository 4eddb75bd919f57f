//! Each system call of the loader becomes a condition, a mapping or a call to replay. A call that
//! is none of these is stopped before it happens, and the program is declined.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use forelink_format::{ProbeKind, Region};

use super::layout;
use super::space::{Area, Source};
use super::{Recorder, ReportedField};
use crate::inputs::is_library_cache;
use crate::machine::page_size;
use crate::syscall::{RawCall, Syscall};
use crate::{arch, decline};
use forelink_format::snapshot::Live;

const EXECUTE: u64 = libc::PROT_EXEC as u64;

pub fn classify(number: i64, arguments: [u64; 6]) -> Syscall {
    let [first, second, third, ..] = arguments;
    let from_here = first as i32 == libc::AT_FDCWD;
    match number {
        libc::SYS_openat if from_here && third as i32 & !libc::O_CLOEXEC == libc::O_RDONLY => {
            Syscall::Open { path: second }
        }
        libc::SYS_close => Syscall::Close,
        libc::SYS_newfstatat if from_here => Syscall::Stat { path: second, status: third },
        libc::SYS_newfstatat => Syscall::Examine { status: third },
        libc::SYS_fstat => Syscall::Examine { status: second },
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_lseek => Syscall::Read,
        libc::SYS_faccessat if from_here => Syscall::Access { path: second },
        libc::SYS_readlinkat if from_here => Syscall::ReadLink { path: second, answer: third },
        libc::SYS_getcwd => Syscall::WorkingDirectory { answer: first },
        libc::SYS_uname => Syscall::KernelRelease { answer: first },
        libc::SYS_brk if first == 0 => Syscall::Break,
        libc::SYS_mmap => Syscall::Map,
        libc::SYS_mprotect => Syscall::Protect,
        libc::SYS_munmap => Syscall::Unmap,
        libc::SYS_set_tid_address => Syscall::Replayed { arguments: 1 },
        libc::SYS_set_robust_list => Syscall::Replayed { arguments: 2 },
        libc::SYS_rseq => Syscall::Replayed { arguments: 4 },
        libc::SYS_getrandom => Syscall::Replayed { arguments: 3 },
        libc::SYS_writev => Syscall::Print,
        _ => arch::classify(number, arguments),
    }
}

impl Recorder<'_> {
    /// Takes the process through the call that it is about to make. It has run since `since`.
    pub(super) fn system_call(&mut self, since: Instant) -> Result<()> {
        let mut spent = since.elapsed();
        let mut registers = self.tracee.registers()?;
        let (number, arguments) = (registers.syscall_number(), registers.syscall_arguments());
        let call = classify(number, arguments);
        let rewritten = self.before(call, number, arguments)?;
        if rewritten != arguments {
            registers.set_syscall_arguments(rewritten);
            self.tracee.set_registers(&registers)?;
        }
        let entered = Instant::now();
        self.perform_syscall(call)?;
        crate::executable::correct_program_link(
            &self.tracee,
            call,
            arguments,
            self.subject.program,
        )?;
        spent += entered.elapsed();
        let open_input = self.descriptors.values().next().copied();
        let mut registers = self.tracee.registers()?;
        let result = registers.result();
        let answer = self.after(call, number, arguments, result as i64)?;
        if rewritten != arguments || answer != result {
            registers.set_syscall_arguments(arguments);
            registers.set_result(answer);
            self.tracee.set_registers(&registers)?;
        }
        // An object's relocation ends with the protection of its RELRO pages.
        let relocated = self.space.find(arguments[0]).filter(|_| matches!(call, Syscall::Protect));
        let input = match relocated.map(|(_, area)| area.source) {
            Some(Source::File { input, .. }) => Some(input),
            Some(Source::Kernel)
                if layout::place(&self.bases, arguments[0]).region == Region::Executable =>
            {
                Some(0)
            }
            _ => open_input.or(self.descriptors.values().next().copied()),
        };
        if matches!(call, Syscall::Protect) && arguments[2] == libc::PROT_READ as u64 {
            self.relocated.extend(input);
        }
        self.intervals.push((input, spent));
        Ok(())
    }

    /// Returns the arguments that the call is made with.
    fn before(&mut self, call: Syscall, number: i64, mut arguments: [u64; 6]) -> Result<[u64; 6]> {
        let [address, length, protection, ..] = arguments;
        let length = length.checked_next_multiple_of(page_size()).unwrap_or(u64::MAX);
        match call {
            Syscall::Unknown => {
                decline!("the loader made system call {number}, which forelink cannot replay")
            }
            Syscall::Print => {
                decline!("the loader says: {}", self.printed(arguments[1], arguments[2])?)
            }
            Syscall::Read | Syscall::Examine { .. } | Syscall::Close
                if !self.descriptors.contains_key(&address) =>
            {
                decline!("the loader used a descriptor that it had not opened")
            }
            Syscall::Map => return self.place_mapping(arguments, length),
            Syscall::Protect => {
                let is_known = length < layout::band_size() && self.space.find(address).is_some();
                if !is_known || !self.space.protect(address, length, protection as u32) {
                    decline!("a library needs an executable stack");
                }
                if protection & libc::PROT_WRITE as u64 != 0 {
                    decline!("{} has text relocations", self.name_at(address));
                }
                arguments[2] &= !EXECUTE;
            }
            Syscall::Unmap if !self.is_ours(address, length) => {
                decline!("the loader unmapped memory that it had not mapped")
            }
            Syscall::Unmap => {
                self.unmaps_library_cache |=
                    layout::place(&self.bases, address).region == Region::Discarded;
                self.space.unmap(address, length)
            }
            Syscall::Read => self.calls_pread |= number == libc::SYS_pread64,
            // From glibc 2.44 on, ld.so overwrites the `AT_RANDOM` bytes once it has used them. The
            // recording keeps its seeded bytes, and each restore makes the real call.
            Syscall::Replayed { .. } if number == libc::SYS_getrandom => {
                if (address, arguments[1]) != (self.bases[Region::Random], 16) {
                    decline!("the loader draws random numbers that forelink cannot replay");
                }
                arguments[1] = 0;
            }
            Syscall::Replayed { .. } if number == libc::SYS_rseq => {
                let mut area = vec![0; arguments[1].min(page_size()) as usize];
                self.tracee.read(address, &mut area)?;
                // An area in the loader's own pages is registered before a restore writes those,
                // and the restore must then leave the kernel's `cpu_id` alone.
                area.iter_mut().take(8).for_each(|byte| *byte = 0);
                self.overwritten.push((address, area));
            }
            _ => {}
        }
        Ok(arguments)
    }

    fn is_ours(&self, address: u64, length: u64) -> bool {
        let ranges = [
            self.lowest..self.bases[Region::Libraries],
            self.bases[Region::Discarded]..self.discarded_end,
        ];
        ranges.iter().any(|range| range.contains(&address) && length <= range.end - address)
    }

    fn place_mapping(&mut self, arguments: [u64; 6], length: u64) -> Result<[u64; 6]> {
        const KNOWN: i32 =
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_DENYWRITE;
        let [mut address, _, protection, flags, descriptor, offset] = arguments;
        let input = self
            .descriptors
            .get(&descriptor)
            .copied()
            .filter(|_| flags as i32 & libc::MAP_ANONYMOUS == 0);
        let name = input.map_or("a library".into(), |index| {
            self.inputs.files[index].path.display().to_string()
        });
        if flags as i32 & !KNOWN != 0
            || length > layout::band_size() / 8
            || self.bases[Region::Libraries] - self.lowest > layout::band_size() / 8
        {
            decline!("{name} is mapped in a way that forelink cannot replay");
        }
        let elf = input.and_then(|index| self.inputs.files[index].elf.as_ref());
        if flags as i32 & libc::MAP_FIXED != 0 {
            if !self.is_ours(address, length) {
                decline!("{name} is linked for a fixed address");
            }
        } else if address != 0 {
            decline!("{name} prefers a fixed address");
        } else if input.is_some()
            && flags as i32 & libc::MAP_DENYWRITE == 0
            && !self.keeps_library_cache
        {
            address = self.discarded_end;
            self.discarded_end += length;
        } else {
            self.lowest -= length;
            address = self.lowest;
        }
        match (input, elf) {
            (Some(index), Some(elf)) => {
                // Its first mapping is that of its first segment.
                self.objects
                    .entry(index)
                    .or_insert(address.wrapping_sub(elf.span().start / page_size() * page_size()));
            }
            (Some(_), None) if flags as i32 & libc::MAP_DENYWRITE != 0 => {
                decline!("{name} is a damaged ELF file")
            }
            _ => {}
        }
        self.space.map(
            address,
            length,
            protection as u32,
            input.map_or(Source::Zero, |input| Source::File { input, offset }),
        );
        Ok([
            address,
            arguments[1],
            protection & !EXECUTE,
            flags | libc::MAP_FIXED as u64,
            descriptor,
            offset,
        ])
    }

    /// Returns the result that the loader gets.
    fn after(
        &mut self,
        call: Syscall,
        number: i64,
        arguments: [u64; 6],
        result: i64,
    ) -> Result<u64> {
        let failed = (-4095..0).contains(&result);
        let bytes = |address, length: i64| {
            let mut bytes = vec![0; length as usize];
            self.tracee.read(address, &mut bytes).map(|()| bytes)
        };
        match call {
            Syscall::Open { path } | Syscall::Access { path } | Syscall::Stat { path, .. }
                if failed =>
            {
                let path = self.tracee.read_string(path)?;
                match -result as i32 {
                    // These follow from the file system alone.
                    errno @ (libc::ENOENT
                    | libc::EACCES
                    | libc::ENOTDIR
                    | libc::ELOOP
                    | libc::ENAMETOOLONG) => self.inputs.add_failure(&path, errno),
                    errno => bail!(
                        "{}: {}",
                        path.escape_ascii(),
                        std::io::Error::from_raw_os_error(errno)
                    ),
                }
            }
            Syscall::Unsupported if failed => {}
            Syscall::Unsupported => {
                decline!("the kernel has a feature that forelink does not know (call {number})")
            }
            Syscall::Replayed { arguments: count } => {
                self.calls.push(RawCall { number, arguments: arguments[..count].to_vec(), result });
                if number == libc::SYS_set_tid_address {
                    return Ok(self.bases[Region::ThreadId]);
                }
                if number == libc::SYS_rseq && failed {
                    self.overwritten.pop();
                }
            }
            _ if failed => bail!(
                "the loader's system call {number} failed: {}",
                std::io::Error::from_raw_os_error(-result as i32)
            ),
            Syscall::Open { path } => {
                let handle = PathBuf::from(format!("/proc/{}/fd/{result}", self.tracee.pid()));
                let index = self.inputs.opened(
                    &self.tracee.read_string(path)?,
                    &handle,
                    self.subject.loader,
                )?;
                self.descriptors.insert(result as u64, index);
            }
            Syscall::Close => drop(self.descriptors.remove(&arguments[0])),
            Syscall::Examine { status } => {
                let input = &self.inputs.files[self.descriptors[&arguments[0]]];
                // An empty file is not mapped, and the size of one that stays mapped must be true.
                if input.is_library_cache() && input.status.len() != 0 && !self.keeps_library_cache
                {
                    let size = input.status.len() + self.round * (page_size() + 1);
                    self.report_field(status, offset_of!(libc::stat, st_size), size, None)?;
                }
            }
            Syscall::Stat { path, status } => {
                let path = self.tracee.read_string(path)?;
                let mode =
                    self.tracee.read_word(status + offset_of!(libc::stat, st_mode) as u64)?;
                match mode as u32 & libc::S_IFMT {
                    libc::S_IFDIR => self.inputs.add_probe(ProbeKind::Directory, &path, Vec::new()),
                    // It is opened next, and that file's condition covers this call.
                    libc::S_IFREG if is_library_cache(OsStr::from_bytes(&path).as_ref()) => {
                        self.report_library_cache_status(status)?
                    }
                    _ => self.inputs.add_probe(ProbeKind::NotDirectory, &path, Vec::new()),
                }
            }
            Syscall::ReadLink { path, answer } => {
                self.inputs.add_probe(
                    ProbeKind::Link,
                    &self.tracee.read_string(path)?,
                    bytes(answer, result)?,
                );
            }
            Syscall::WorkingDirectory { answer } => {
                self.inputs.add_probe(
                    ProbeKind::WorkingDirectory,
                    b"",
                    self.tracee.read_string(answer)?,
                );
            }
            Syscall::KernelRelease { answer } => {
                let release = answer + std::mem::offset_of!(libc::utsname, release) as u64;
                self.inputs.add_probe(
                    ProbeKind::KernelRelease,
                    b"",
                    self.tracee.read_string(release)?,
                );
            }
            Syscall::Map => self.reset_mapped_data(result as u64, arguments)?,
            Syscall::Break => return Ok(self.bases[Region::Break]),
            // A path that is accessible is opened next.
            Syscall::Access { .. } | Syscall::Read | Syscall::Protect | Syscall::Unmap => {}
            Syscall::Print | Syscall::Unknown => unreachable!("these are never made"),
        }
        Ok(result as u64)
    }

    /// Overwrites the field at `offset` in the `stat` structure at `status`.
    fn report_field(
        &mut self,
        status: u64,
        offset: usize,
        value: u64,
        live_value: Option<Live>,
    ) -> Result<()> {
        let field = ReportedField { value, live_value };
        if !self.reported_fields.contains(&field) {
            self.reported_fields.push(field);
        }
        self.tracee.write(status + offset as u64, &value.to_ne_bytes())
    }

    /// Only a loader that keeps `ld.so.cache` mapped examines it by path, to notice changes.
    fn report_library_cache_status(&mut self, status: u64) -> Result<()> {
        self.keeps_library_cache = true;
        let mut random = fastrand::Rng::with_seed(self.round + 0x5747);
        let fields = [
            (offset_of!(libc::stat, st_dev), Live::Device),
            (offset_of!(libc::stat, st_ino), Live::Inode),
            (offset_of!(libc::stat, st_mtime), Live::ModifiedSeconds),
        ];
        fields.into_iter().try_for_each(|(offset, live_value)| {
            self.report_field(status, offset, random.u64(1 << 62..1 << 63), Some(live_value))
        })
    }

    /// Undoes what the kernel wrote into a new mapping at `address`. It raises USDT semaphores for
    /// a tracer, and will do so in each process for as long as that tracer is attached.
    fn reset_mapped_data(&self, address: u64, arguments: [u64; 6]) -> Result<()> {
        let area = self.space.find(address).map(|(_, area)| area).filter(Area::was_writable);
        let Some(Source::File { input, offset }) = area.map(|area| area.source) else {
            return Ok(());
        };
        for page in self.page_map.find_dirty_pages(address, arguments[1])? {
            let mut bytes = vec![0; page_size() as usize];
            let length = self.inputs.files[input].file.read_at(&mut bytes, offset + page)?;
            self.tracee.write(address + page, &bytes[..length])?;
        }
        Ok(())
    }

    fn name_at(&self, address: u64) -> String {
        let input = match self.space.find(address).map(|(_, area)| area.source) {
            Some(Source::File { input, .. }) => input,
            _ => 0,
        };
        self.inputs.files[input].path.display().to_string()
    }

    /// The text of a `writev`.
    fn printed(&self, vector: u64, count: u64) -> Result<String> {
        let mut text = Vec::new();
        for piece in (vector..).step_by(16).take(count.min(64) as usize) {
            let mut bytes = vec![0; self.tracee.read_word(piece + 8)?.min(4096) as usize];
            self.tracee.read(self.tracee.read_word(piece)?, &mut bytes)?;
            text.extend(bytes);
        }
        Ok(String::from_utf8_lossy(&text).trim().replace(char::is_control, " "))
    }
}
