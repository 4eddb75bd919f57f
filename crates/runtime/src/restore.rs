//! Performs a snapshot's steps. All choices were made when it was prepared.

use core::mem::transmute;
use core::slice;

use forelink_check::arch::syscall;
use forelink_check::system::{self, Descriptor, Kernel, Status, Syscalls};
use forelink_check::{
    Entry, FileValidator, ProgramDirectory, check_call_result, check_debugger, check_layout,
    read_chunks,
};
use forelink_format::patch::{Patch, Tables};
use forelink_format::snapshot::{Action, Answer, Header, Live, Snapshot, Step};
use forelink_format::{Bases, File, Miss, Reason, Region};
use linux_raw_sys::general::*;

use crate::arch;
use crate::memory::{Mapping, WRITABLE, advise, avoid_huge_alignment};
use crate::output::exit_with_message;
use crate::policy::CallPolicy;
use crate::remote::ThreadMemory;
use crate::workspace::Workspace;

/// ld.so's own status when it cannot finish.
const LOADER_FAILED: u8 = 127;

/// A restore that has changed neither the program nor the loader. Dropping it undoes it.
pub struct MappedSnapshot<'a> {
    snapshot: Snapshot<'a>,
    workspace: &'a Workspace<'a>,
    policy: &'a CallPolicy,
    bases: Bases,
    /// The steps that remain.
    steps: slice::Iter<'a, Step>,
    libraries: Option<Mapping<'a>>,
}

/// Where ld.so goes on after a restore.
pub struct Continuation {
    resume: u64,
    debug_state: u64,
    stack: u64,
}

impl Continuation {
    /// # Safety
    /// The process must be as ld.so leaves it. `entry` is the program's entry point.
    pub unsafe fn resume(self, entry: u64) -> ! {
        // SAFETY: guaranteed by the caller. `_dl_debug_state` is an empty function.
        unsafe {
            transmute::<u64, extern "C" fn()>(self.debug_state)();
            arch::jump(self.resume, self.stack, entry)
        }
    }
}

impl<'a> MappedSnapshot<'a> {
    /// # Safety
    /// The process must be as the kernel left it, and the snapshot's conditions must hold.
    pub unsafe fn new(
        policy: &'a CallPolicy,
        workspace: &'a Workspace,
        mut bases: Bases,
    ) -> Result<Self, Reason> {
        let snapshot = workspace.get_snapshot();
        check_debugger(snapshot.header, |offset| {
            let code = (bases[Region::Loader] + offset) as *const u8;
            // SAFETY: the probe is in the loader's code.
            unsafe { slice::from_raw_parts(code, arch::BREAKPOINT.len()) == arch::BREAKPOINT }
        })?;
        bases[Region::Staging] = workspace.memory.start;
        // Any address will do that is unmapped afterwards.
        bases[Region::Discarded] = workspace.get_buffer() as u64;
        let steps = snapshot.steps.iter();
        Ok(MappedSnapshot { snapshot, workspace, policy, bases, steps, libraries: None })
    }

    /// Performs the steps up to [`Action::Commit`]. `entry` has been read up to the end of its
    /// tables.
    pub fn map_libraries(
        mut self,
        mut validator: FileValidator<'a, Kernel>,
        entry: Entry,
        open_shared_directory: impl Fn() -> Result<ProgramDirectory<'a>, Miss<'a>>,
    ) -> Result<Self, Miss<'a>> {
        // A tracer does not see the threads, and `learn` has to see each library being mapped.
        let is_traced = || self.policy.get_status().tracer_pid.is_some_and(|pid| pid != 0);
        match self.workspace.threads.as_ref().filter(|_| !is_traced()) {
            Some(threads) => {
                self.find_free_range()?;
                self.map_files_in_parallel(threads, &validator);
                self.validate_unmapped_files(&mut validator)?;
            }
            None => {
                self.validate_unmapped_files(&mut validator)?;
                if !self.workspace.uses_optional_calls {
                    self.validate_leading_files(&mut validator)?;
                }
                self.validate_first_changed_file(&mut validator)?;
                self.find_free_range()?;
            }
        }
        let mut library = None;
        while let Some(step) = self.steps.next().filter(|step| step.action != Action::Commit) {
            // SAFETY: these steps touch only the libraries' range and the workspace.
            let result = unsafe {
                match step.action {
                    Action::Open => {
                        drop(library.take());
                        library = Some(self.open_file(&mut validator, step.source as usize)?);
                        Ok(())
                    }
                    Action::MapFile => {
                        map_file(&self.bases, step, library.as_ref().ok_or(Reason::Damaged)?, 0)
                    }
                    Action::MapSnapshot => self.map_fixed_pages(step, &entry.file),
                    Action::Stream => Ok(self.stream(&entry.file, &open_shared_directory)?),
                    _ => self.perform(step),
                }
            };
            result.or(Err(Reason::CallFailed))?;
        }
        Ok(self)
    }

    pub fn get_header(&self) -> &Header {
        self.snapshot.header
    }

    /// Performs the remaining steps. `before_protection` runs while the loader's data is complete
    /// and still writable.
    ///
    /// # Safety
    /// [`MappedSnapshot::map_libraries`] must have succeeded.
    pub unsafe fn commit(mut self, before_protection: impl FnOnce()) -> Continuation {
        self.libraries.take().map(Mapping::leak);
        let mut before_protection = Some(before_protection);
        while let Some(step) = self.steps.next() {
            // SAFETY: all earlier steps have been performed.
            if unsafe { self.perform(step) }.is_err() {
                let message =
                    b"forelink: cannot map or protect memory; check the process's limits\n";
                exit_with_message(message, LOADER_FAILED);
            }
            if let Some(callback) = before_protection.take_if(|_| step.action == Action::Fill) {
                callback();
            }
        }
        let (header, loader) = (self.snapshot.header, self.bases[Region::Loader]);
        let (resume, debug_state) = (loader + header.resume, loader + header.debug_state);
        Continuation { resume, debug_state, stack: self.bases[Region::Stack] }
    }

    fn open_file(
        &self,
        validator: &mut FileValidator<'a, Kernel>,
        index: usize,
    ) -> Result<Descriptor, Miss<'a>> {
        // SAFETY: the slot lies in the workspace, zeros are a valid status, and nothing aliases it.
        let slot = unsafe { &mut *self.workspace.get_status_slot(index).ok_or(Reason::Damaged)? };
        let (file, status) = validator.open_file(index, Some(slot))?;
        *slot = status;
        Ok(file)
    }

    /// Returns `None` if `files[index]` has not been validated yet.
    fn get_validated_status(&self, index: usize) -> Option<Status> {
        // SAFETY: the slot lies in the workspace, and zeros are a valid status.
        let status = self.workspace.get_status_slot(index).map(|slot| unsafe { *slot });
        status.filter(|it| *it != Status::default())
    }

    /// Performs the [`Action::Validate`] steps.
    fn validate_unmapped_files(
        &mut self,
        validator: &mut FileValidator<'a, Kernel>,
    ) -> Result<(), Miss<'a>> {
        while let Some(step) = self.steps.clone().next().filter(|it| it.action == Action::Validate)
        {
            self.open_file(validator, step.source as usize)?;
            self.steps.next();
        }
        Ok(())
    }

    /// Validates the files which prove that the stock start calls `munmap`. Where that call stays
    /// forbidden, it validates all files, since a later miss could not free the libraries' range.
    fn validate_leading_files(
        &self,
        validator: &mut FileValidator<'a, Kernel>,
    ) -> Result<(), Miss<'a>> {
        let unmap_file_count = self.snapshot.header.unmap_file_count as usize;
        let file_count = match unmap_file_count {
            0 if !self.policy.allows_munmap() => self.snapshot.files.len(),
            count => count,
        };
        (1..file_count)
            .filter(|&index| self.get_validated_status(index).is_none())
            .try_for_each(|index| self.open_file(validator, index).map(drop))?;
        if unmap_file_count != 0 {
            self.policy.allow_munmap();
        }
        Ok(())
    }

    /// Finds a stale library before any is mapped, for one `stat` each. If the first file with another
    /// status is valid, statuses tell nothing here.
    ///
    /// Package managers install files with whole-second mtimes, and then rewrite `ld.so.cache`. While
    /// that file keeps its status, a change to one of theirs is too rare for a `stat` at each start,
    /// and is found when the file is opened.
    fn validate_first_changed_file(
        &self,
        validator: &mut FileValidator<'a, Kernel>,
    ) -> Result<(), Miss<'a>> {
        let Snapshot { files, text, .. } = self.snapshot;
        let files = files.iter().enumerate().skip(1);
        let has_unchanged_library_cache = files.clone().any(|(index, file)| {
            file.is_replaceable != 0
                && self.get_validated_status(index).is_some_and(|it| it.identity == file.identity)
        });
        let is_suspect = |&(index, file): &(usize, &File)| {
            let is_packaged = has_unchanged_library_cache && file.identity.modified[1] == 0;
            !is_packaged && self.get_validated_status(index).is_none()
        };
        let has_changed = |file: &File| {
            let status = self.policy.kernel.stat_path(file.path.string(text));
            !status.is_ok_and(|it| it.identity == file.identity)
        };
        let changed = files.filter(is_suspect).find(|(_, file)| has_changed(file));
        changed.map_or(Ok(()), |(index, _)| self.open_file(validator, index).map(drop))
    }

    /// Has the kernel choose an unmapped range for all libraries.
    fn find_free_range(&mut self) -> Result<(), Reason> {
        let Header { span, alignment, fixed_base, .. } = *self.snapshot.header;
        let size = match fixed_base {
            0 => avoid_huge_alignment(span + alignment - forelink_check::arch::page_size()),
            _ => span,
        };
        // Every filter allows writable zeros, but memory limits count them.
        let reserve =
            |protection| Mapping::new(self.policy, fixed_base, size, protection, None).ok();
        let writable = (!self.workspace.uses_optional_calls).then(|| reserve(WRITABLE)).flatten();
        let reservation = writable
            .or_else(|| self.policy.allows_optional_calls().then(|| reserve(PROT_READ)).flatten())
            .ok_or(Reason::CallFailed)?;
        let base = reservation.address.next_multiple_of(alignment);
        if fixed_base != 0 && base != fixed_base {
            return Err(Reason::CallFailed);
        }
        self.bases[Region::Libraries] = base;
        // Mapping into an unmapped range costs less than replacing a reservation, and nothing
        // else maps memory meanwhile.
        self.libraries = Some(match self.policy.allows_munmap() {
            true => {
                drop(reservation);
                // SAFETY: nothing else maps memory before the steps have filled the range.
                unsafe { Mapping::from_range(self.policy, base, span) }
            }
            false => {
                reservation.convert_to_reservation();
                reservation
            }
        });
        check_layout(self.snapshot.header, &self.bases)
    }

    /// Has threads open, validate and map the libraries. If all succeed, their steps are consumed.
    fn map_files_in_parallel(&mut self, threads: &ThreadMemory, validator: &FileValidator<Kernel>) {
        let (seal, program_device) = (validator.seal, validator.program_device);
        let (snapshot, bases, steps) = (self.snapshot, &self.bases, self.steps.as_slice());
        let opens_file = |it: &Step| matches!(it.action, Action::Validate | Action::Open);
        let is_file_step =
            |it: &&Step| opens_file(it) || matches!(it.action, Action::MapFile | Action::Protect);
        let (file_steps, other_steps) = steps
            .split_at_checked(steps.iter().take_while(is_file_step).count())
            .unwrap_or_default();
        let slots = self.workspace.get_status_slot(0).map_or(0, |slot| slot as usize);
        let map_library = |step_index: usize, kernel| {
            let (first, rest) = file_steps.get(step_index..)?.split_first()?;
            if !opens_file(first) {
                return Some(());
            }
            let file_index = first.source as usize;
            let mut validator = FileValidator::new(kernel, snapshot);
            (validator.seal, validator.program_device) = (seal, program_device);
            let (file, status) = validator.open_file(file_index, None).ok()?;
            // SAFETY: `open_file` has checked the index, and one step opens each file. The steps
            // up to the next one touch only this library's range.
            unsafe {
                (slots as *mut Status).add(file_index).write(status);
                rest.iter().take_while(|step| !opens_file(step)).try_for_each(|step| {
                    let (address, protection) = (bases.address(step.place()), step.protection);
                    match step.action {
                        Action::MapFile => map_file(bases, step, &file, 0).ok(),
                        _ => system::protect(address, step.bytes(), protection.into()).ok(),
                    }
                })
            }
        };
        if file_steps.first().is_some_and(opens_file)
            && threads.test_all(file_steps.len(), |index, it| map_library(index, it).is_some())
        {
            self.steps = other_steps.iter();
        }
    }

    /// # Safety
    /// As for [`map_file`].
    unsafe fn map_fixed_pages(&self, step: &Step, file: &Descriptor) -> system::Result<()> {
        let header = self.snapshot.header;
        let (address, length) = (self.bases.address(step.place()), step.bytes());
        // SAFETY: guaranteed by the caller, and the copied pages lie in the workspace.
        unsafe {
            let Some(pages) = self.workspace.copied_pages else {
                return map_file(&self.bases, step, file, header.file_size - header.shared);
            };
            self.move_pages(pages + step.source_bytes(), address, length, WRITABLE)?;
            match step.protection.into() {
                WRITABLE => Ok(()),
                protection => system::protect(address, length, protection),
            }
        }
    }

    /// # Safety
    /// The steps before this one must have been performed.
    unsafe fn perform(&mut self, step: &Step) -> system::Result<()> {
        let (address, length) = (self.bases.address(step.place()), step.bytes());
        let protection = u32::from(step.protection);
        // SAFETY: `prepare` ordered the steps so that each finds its memory mapped and writable,
        // and `__libc_early_init` finds libc relocated.
        unsafe {
            match step.action {
                Action::MapZero => drop(system::map(address, length, protection, MAP_FIXED, None)?),
                Action::Protect => {
                    let done = system::protect(address, length, protection);
                    if step.region != Region::Executable || !arch::may_be_refused(protection) {
                        done?
                    }
                }
                Action::Populate if self.workspace.uses_optional_calls => {
                    advise(address, length, MADV_POPULATE_WRITE)
                }
                Action::Move => self.move_pages(
                    self.workspace.memory.start + step.source_bytes(),
                    address,
                    length,
                    protection,
                )?,
                Action::Write => {
                    let patch = self.snapshot.patches.get(step.source as usize).ok_or(0u32)?;
                    self.write(patch, self.snapshot.tables());
                }
                Action::Call => self.call(step.source as usize)?,
                Action::Fill => self.fill(),
                Action::Resolve => {
                    if self.workspace.uses_optional_calls && self.workspace.moved_size != 0 {
                        self.workspace.memory.release_moved_range(self.workspace.moved_size);
                    }
                    self.resolve()
                }
                Action::InitializeLibc => {
                    transmute::<u64, extern "C" fn(bool)>(address + u64::from(step.source))(true)
                }
                Action::Populate
                | Action::Open
                | Action::Validate
                | Action::MapFile
                | Action::MapSnapshot
                | Action::Stream
                | Action::Commit => {}
            }
        }
        Ok(())
    }

    unsafe fn move_pages(
        &self,
        from: u64,
        to: u64,
        length: u64,
        protection: u32,
    ) -> system::Result<()> {
        // SAFETY: the source is in the staging region, and the destination is the step's own.
        unsafe {
            let flags = (MREMAP_MAYMOVE | MREMAP_FIXED).into();
            if self.workspace.uses_optional_calls
                && system::call(__NR_mremap, [from, length, length, flags, to]).is_ok()
            {
                return Ok(());
            }
            system::map(to, length, WRITABLE, MAP_FIXED, None)?;
            (to as *mut u8).copy_from_nonoverlapping(from as *const u8, length as usize);
            if protection == WRITABLE { Ok(()) } else { system::protect(to, length, protection) }
        }
    }

    /// `snapshot_file` must have been read up to the end of its tables.
    unsafe fn stream(
        &self,
        snapshot_file: &Descriptor,
        open_shared_directory: impl FnOnce() -> Result<ProgramDirectory<'a>, Miss<'a>>,
    ) -> Result<(), Reason> {
        let (snapshot, kernel) = (&self.snapshot, &self.workspace.kernel);
        let size = snapshot.header.buffer_size as usize;
        // SAFETY: the buffer has that size, and nothing else uses it now.
        let buffer = unsafe { slice::from_raw_parts_mut(self.workspace.get_buffer(), size) };
        read_chunks(
            kernel,
            snapshot,
            snapshot_file,
            open_shared_directory,
            buffer,
            |patches, tables| {
                // SAFETY: the earlier steps mapped the words' memory.
                patches.iter().for_each(|patch| unsafe { self.write(patch, tables) })
            },
        )
    }

    unsafe fn write(&self, patch: &Patch, tables: Tables) {
        let (origin, base) = (self.bases.address(patch.origin), self.bases.address(patch.base));
        // SAFETY: the earlier steps mapped each of these words writable.
        patch.for_each(tables, |offset, value| unsafe {
            (origin.wrapping_add(offset) as *mut u64).write_unaligned(base.wrapping_add(value));
        });
    }

    /// A failure leaves nothing behind that a stock start does not replace.
    unsafe fn call(&mut self, index: usize) -> system::Result<()> {
        let Some(call) = self.snapshot.calls.get(index) else { return Ok(()) };
        let [a, b, c, d] = call.arguments.map(|place| self.bases.address(place));
        // SAFETY: ld.so made this call, on memory that is mapped as it was then.
        let result = unsafe { arch::repeat_call(call.number, [a, b, c, d, 0, 0]) };
        if call.answer == Answer::ThreadId {
            self.bases[Region::ThreadId] = result as u64;
        }
        check_call_result(call, result).map_err(|_| {
            if call.number == __NR_rseq && result == 0 {
                // SAFETY: the kernel must let go of the area before it is unmapped. If it is in
                // the loader's heap instead, ld.so counts on zeros there.
                unsafe {
                    syscall(__NR_rseq, [a, b, arch::RSEQ_UNREGISTER, d, 0, 0]);
                    (a as *mut u8).write_bytes(0, b as usize);
                }
            }
            0
        })
    }

    unsafe fn fill(&self) {
        for fill in self.snapshot.fills {
            let address = self.bases.address(fill.place);
            // SAFETY: the address is still writable, and each file's status has been stored.
            unsafe {
                let slot = self.workspace.get_status_slot(fill.operand as usize);
                let status = || slot.map_or(Status::default(), |slot| *slot);
                let write_u32 = |value: u64| (address as *mut u32).write_unaligned(value as u32);
                let write_u64 = |value: u64| (address as *mut u64).write_unaligned(value);
                match fill.value {
                    Live::ThreadId => write_u32(self.bases[Region::ThreadId]),
                    Live::ArgumentCount => write_u32(self.bases[Region::ArgumentCount]),
                    Live::Device => write_u64(status().device),
                    Live::Inode => write_u64(status().identity.inode),
                    Live::ModifiedSeconds => write_u64(status().identity.modified[0] as u64),
                    Live::Byte => (address as *mut u8).write(fill.operand as u8),
                }
            }
        }
    }

    unsafe fn resolve(&self) {
        let Header { tls, tls_is_in_loader, .. } = *self.snapshot.header;
        let region = if tls_is_in_loader != 0 { Region::Loader } else { Region::Libraries };
        let live = self.bases.address(region.at(tls.offset)) as *mut u8;
        // SAFETY: every object is relocated and every slot still writable. ld.so initializes TLS
        // after the resolvers have run, so whatever they store there, `errno` above all, is undone.
        unsafe {
            let saved = self.workspace.get_buffer();
            saved.copy_from_nonoverlapping(live, tls.length as usize);
            let copies = || {
                self.snapshot.copies.iter().scan(saved.add(tls.length as usize), |next, copy| {
                    let (kept, length) = (*next, copy.length as usize);
                    *next = kept.add(length);
                    Some((
                        self.bases.address(Region::Executable.at(copy.offset)) as *mut u8,
                        kept,
                        length,
                    ))
                })
            };
            let run = |in_libraries| {
                let resolvers = self.snapshot.resolvers.iter();
                for resolver in
                    resolvers.filter(|it| ({ it.slot }.region == Region::Libraries) == in_libraries)
                {
                    let function = self.bases.address(resolver.function);
                    let value = arch::resolve(function, &self.snapshot.header.resolver_arguments)
                        .wrapping_add_signed(resolver.addend);
                    (self.bases.address(resolver.slot) as *mut u64).write_unaligned(value);
                }
            };
            // ld.so relocates the program last, so until then its copies of data are zeros.
            for (copy, kept, length) in copies() {
                kept.copy_from_nonoverlapping(copy, length);
                copy.write_bytes(0, length);
            }
            run(true);
            copies().for_each(|(copy, kept, length)| copy.copy_from_nonoverlapping(kept, length));
            run(false);
            // From glibc 2.41 on the rseq area lies there too, and is the kernel's to write.
            let [start, end] =
                self.rseq_area().map(|it| it.saturating_sub(live as u64).min(tls.length) as usize);
            live.copy_from_nonoverlapping(saved, start);
            live.add(end).copy_from_nonoverlapping(saved.add(end), tls.length as usize - end);
        }
    }

    /// Its start and end, or zeros.
    fn rseq_area(&self) -> [u64; 2] {
        let call = self.snapshot.calls.iter().find(|call| call.number == __NR_rseq);
        let [start, length, ..] =
            call.map_or([0; 4], |call| call.arguments.map(|place| self.bases.address(place)));
        [start, start.saturating_add(length)]
    }
}

/// Maps `file` from `step.source` pages after `file_offset`.
///
/// # Safety
/// The step's range must lie in the libraries' range.
unsafe fn map_file(
    bases: &Bases,
    step: &Step,
    file: &Descriptor,
    file_offset: u64,
) -> system::Result<()> {
    let (address, flags) = (bases.address(step.place()), MAP_FIXED | MAP_DENYWRITE);
    let source = Some((file, file_offset + step.source_bytes()));
    // SAFETY: guaranteed by the caller.
    unsafe { system::map(address, step.bytes(), step.protection.into(), flags, source) }.map(drop)
}
