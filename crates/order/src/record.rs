//! Records first calls, with a one-shot breakpoint on each function.
//!
//! Code is armed as it is mapped: at `execve`, and on the way out of each `mmap` or `mprotect`
//! that makes file pages executable. That needs nothing from the loader, and comes before IFUNC
//! resolvers and constructors run.
//!
//! Which breakpoints a process still has is not tracked, since threads race on one and each forked
//! child has its own copies: any trap at a function's entry is ours.
//!
//! On aarch64 the entry may be the `bti` or `paciasp` that an indirect call must land on. `brk` is a
//! valid landing too, and the real instruction runs once it is put back.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use forelink_trace::arch::{BREAKPOINT, BREAKPOINT_ADVANCE};
use forelink_trace::{Observer, Pid, SyscallStop, Tracee, Workload};

use crate::recording::is_named;
use crate::space::{FileId, Region, Space};
use crate::symbols::Located;
use crate::{Binary, Object, Recording};

const PAGE: u64 = 4 << 10;
const BUFFER: u64 = 64 << 10;

/// Runs `workload` and notes what it calls, in the files named by `only` or else in all of them.
///
/// `store` is called once. If it returns `false`, an exit status of 0 becomes 1.
pub fn record(
    workload: Workload,
    only: &[String],
    debug_directories: &[PathBuf],
    store: &mut (dyn FnMut(Recording) -> bool + Send),
) -> Result<Option<ExitStatus>> {
    let (watched, known, mprotect_addresses) = Default::default();
    let mut recorder = Recorder {
        store,
        is_stored: None,
        only,
        debug_directories,
        watched,
        known,
        mprotect_addresses,
    };
    let status = workload.follow(&mut recorder)?;
    recorder.store_once();
    Ok(status)
}

struct Recorder<'a> {
    store: &'a mut (dyn FnMut(Recording) -> bool + Send),
    /// What `store` returned.
    is_stored: Option<bool>,
    only: &'a [String],
    debug_directories: &'a [PathBuf],
    watched: Vec<Watched>,
    /// Indexes into `watched`.
    known: HashMap<FileId, usize>,
    /// The first argument of each thread's current call, which the result replaces on aarch64.
    mprotect_addresses: HashMap<Pid, u64>,
}

struct Watched {
    binary: Binary,
    program: bool,
    /// Size and modification time, because a build reuses the inodes of programs that it deletes.
    stamp: (u64, i64, i64),
    called: Vec<bool>,
    calls: Vec<usize>,
}

impl Watched {
    /// Arms what has not been called yet, or disarms everything.
    ///
    /// A write gives the process its own copy of each page, which is most of the cost. So only runs
    /// of pages on which functions start are touched, through a buffer that stays in the cache.
    fn patch(&self, thread: &Tracee, region: &Region, arm: bool) -> Result<()> {
        let functions = &self.binary.functions;
        let position = |offset| functions.partition_point(|it| it.offset < offset);
        let length = region.addresses.end - region.addresses.start;
        let selected = (position(region.offset)..position(region.offset + length))
            .filter(|&index| !(arm && self.called[index]));
        let selected: Vec<&Located> = selected.map(|index| &functions[index]).collect();
        let is_near = |a: &&Located, b: &&Located| {
            b.offset / PAGE <= a.offset / PAGE + 1 && a.offset / BUFFER == b.offset / BUFFER
        };
        let mut code = Vec::new();
        for run in selected.chunk_by(is_near) {
            let get_offset = |function: &Located| (function.offset - run[0].offset) as usize;
            let address = region.addresses.start + (run[0].offset - region.offset);
            code.resize(get_offset(run[run.len() - 1]) + BREAKPOINT.len(), 0);
            thread.read(address, &mut code)?;
            let mut changed = false;
            for function in run {
                let entry = &mut code[get_offset(function)..][..BREAKPOINT.len()];
                let (from, to) =
                    if arm { (function.entry, BREAKPOINT) } else { (BREAKPOINT, function.entry) };
                if *entry == from {
                    entry.copy_from_slice(&to);
                    changed = true;
                }
            }
            if changed {
                thread.write(address, &code)?;
            }
        }
        Ok(())
    }

    fn to_object(&self) -> Object {
        let Binary { ref path, symbols, ref functions, .. } = self.binary;
        let calls = self.calls.iter().map(|&index| functions[index].function.clone()).collect();
        let (path, program) = (path.clone(), self.program);
        Object { path, program, symbols, functions: functions.len(), calls }
    }
}

impl Recorder<'_> {
    fn store_once(&mut self) -> bool {
        let objects = self.watched.iter().map(Watched::to_object);
        *self.is_stored.get_or_insert_with(|| (self.store)(Recording::new(objects.collect())))
    }

    /// Arms the code in `range`, as the kernel lists it now.
    fn arm_listed(&mut self, thread: &Tracee, space: &mut Space, range: Range<u64>) -> Result<()> {
        space.refresh(thread)?;
        let process = PathBuf::from(format!("/proc/{}", thread.pid()));
        let executable = process.join("exe");
        let regions: Vec<_> = space.list_overlapping(range).filter(|it| it.executable).collect();
        for region in regions.into_iter().rev() {
            // In another mount namespace, such as a container's, the listed path is not ours.
            let relative_path = region.path.strip_prefix("/").unwrap_or(&region.path);
            let paths =
                [executable.clone(), region.path.clone(), process.join("root").join(relative_path)];
            // A deleted file or a memfd is reachable only while the process has it open.
            let list_descriptors =
                || fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
            let descriptors = std::iter::once_with(list_descriptors).flatten().map(|it| it.path());
            if let Some(file) = paths.into_iter().chain(descriptors).find(|it| region.is_from(it)) {
                self.arm(thread, region, &file, file == executable)?;
            }
        }
        Ok(())
    }

    /// Arms `region`, whose file can be opened as `file`. All but native ELF files are left alone.
    fn arm(&mut self, thread: &Tracee, region: &Region, file: &Path, program: bool) -> Result<()> {
        let path = region.path.to_string_lossy();
        let is_selected =
            self.only.is_empty() || self.only.iter().any(|name| is_named(&path, name));
        let (true, Ok(metadata)) = (is_selected, fs::metadata(file)) else { return Ok(()) };
        let stamp = (metadata.len(), metadata.mtime(), metadata.mtime_nsec());
        if self.known.get(&region.file).is_none_or(|&index| self.watched[index].stamp != stamp) {
            let binary = Binary::read(file, &region.path, self.debug_directories).ok();
            let Some(binary) = binary.filter(|binary| binary.is_native) else { return Ok(()) };
            let called = vec![false; binary.functions.len()];
            self.known.insert(region.file, self.watched.len());
            self.watched.push(Watched { binary, program, stamp, called, calls: Vec::new() });
        }
        self.watched[self.known[&region.file]].patch(thread, region, true)
    }

    /// The indexes of the file and of the function that starts at `address`.
    fn function_at(&self, space: &Space, address: u64) -> Option<(usize, usize)> {
        let region = space.region_at(address)?;
        let file = *self.known.get(&region.file)?;
        let functions = &self.watched[file].binary.functions;
        let offset = address - region.addresses.start + region.offset;
        let index = functions.binary_search_by_key(&offset, |it| it.offset).ok()?;
        (functions[index].entry != BREAKPOINT).then_some((file, index))
    }
}

impl Observer for Recorder<'_> {
    type Space = Space;

    fn exec(&mut self, thread: &Tracee) -> Result<Space> {
        let mut space = Space::default();
        if let Err(error) = self.arm_listed(thread, &mut space, 0..u64::MAX) {
            self.leave(&mut space, thread)?;
            return Err(error);
        }
        Ok(space)
    }

    fn fork(&mut self, parent: &Space, _: &Tracee) -> Result<Space> {
        Ok(parent.clone())
    }

    fn wants_syscalls(&self, _: &Space) -> bool {
        true
    }

    fn syscall(&mut self, space: &mut Space, thread: &Tracee, at: SyscallStop) -> Result<()> {
        let registers = thread.registers()?;
        let is_mprotect =
            [libc::SYS_mprotect, libc::SYS_pkey_mprotect].contains(&registers.syscall_number());
        if at == SyscallStop::Entry {
            if is_mprotect {
                self.mprotect_addresses.insert(thread.pid(), registers.syscall_arguments()[0]);
            }
            return Ok(());
        }
        let mprotect_address = self.mprotect_addresses.remove(&thread.pid());
        let [_, length, protection, flags, descriptor, offset] = registers.syscall_arguments();
        let (result, is_executable) =
            (registers.result(), protection as i32 & libc::PROT_EXEC != 0);
        let is_private_file =
            flags as i32 & (libc::MAP_TYPE | libc::MAP_ANONYMOUS) == libc::MAP_PRIVATE;
        match registers.syscall_number() {
            _ if result.cast_signed() < 0 => {}
            libc::SYS_mmap if is_private_file && is_executable => {
                let file =
                    PathBuf::from(format!("/proc/{}/fd/{}", thread.pid(), descriptor as i32));
                if let Some(region) = Region::of_code(&file, result..result + length, offset) {
                    self.arm(thread, space.insert(region), &file, false)?;
                }
            }
            libc::SYS_mmap if is_private_file => space.is_incomplete = true,
            libc::SYS_mremap => space.is_incomplete = true,
            _ if is_mprotect && is_executable => {
                let address = mprotect_address.context("mprotect returned without an entry")?;
                let range = address..address.saturating_add(length);
                // A JIT compiler's frequent calls concern no file, and must stay cheap.
                if space.is_incomplete || space.list_overlapping(range.clone()).next().is_some() {
                    self.arm_listed(thread, space, range)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn trap(&mut self, space: &mut Space, thread: &Tracee) -> Result<bool> {
        let mut registers = thread.registers()?;
        let address = registers.pc().wrapping_sub(BREAKPOINT_ADVANCE);
        let mut found = self.function_at(space, address);
        if found.is_none() {
            // The code may have been moved by `mremap`.
            space.refresh(thread)?;
            found = self.function_at(space, address);
        }
        let Some((file, index)) = found else { return Ok(false) };
        let watched = &mut self.watched[file];
        thread.write(address, &watched.binary.functions[index].entry)?;
        registers.set_pc(address);
        thread.set_registers(&registers)?;
        if !std::mem::replace(&mut watched.called[index], true) {
            watched.calls.push(index);
        }
        Ok(true)
    }

    fn leave(&mut self, space: &mut Space, thread: &Tracee) -> Result<()> {
        space.refresh(thread)?;
        // Code that is not executable now may become so again.
        for region in space.list_overlapping(0..u64::MAX) {
            if let Some(&file) = self.known.get(&region.file) {
                // It fails only where another thread has just unmapped the code.
                let _ = self.watched[file].patch(thread, region, false);
            }
        }
        Ok(())
    }

    fn confirm_success(&mut self) -> bool {
        self.store_once()
    }
}
