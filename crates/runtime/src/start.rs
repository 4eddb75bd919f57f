//! The stages of one start.
//!
//! 1. `copy::enter_from_kernel` or `auditor::enter_as_auditor` builds a [`StartContext`].
//! 2. is in [`StartContext::accelerate`], and 3. to 7. are in `use_entries`.
//! 8. The entry point's [`Handler`] exits with 125, executes the launcher, or returns so that
//!    the stock loader does the start.

use forelink_check::start::{Start, get_machine_digest, variables_digest};
use forelink_check::system::{self, Kernel, Syscalls};
use forelink_check::{
    FileValidator, ProgramDirectory, SearchPath, SnapshotPrefix, check_conditions_with,
};
use forelink_format::activity::{CALLS_SUFFIX, Event, Outcome, get_file_name};
use forelink_format::bindings::Offsets;
use forelink_format::name::{BINDINGS_SUFFIX, LOADS_SUFFIX, PARTS_KEY, PRELOAD_FILE};
use forelink_format::{Bases, Miss, Reason, Region, elf};
use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::__NR_brk;

use crate::bindings_file::BindingsFile;
use crate::call_log::CallLog;
use crate::handler::Handler;
use crate::hooks::{DlopenWatch, Hooks};
use crate::loader::Loader;
use crate::policy::CallPolicy;
use crate::prefetch::{is_storage_access, measure_ticks, prefetch_pages};
use crate::program::Program;
use crate::restore::{Continuation, MappedSnapshot};
use crate::stack::Stack;
use crate::workspace::Workspace;

/// A process that is as the kernel left it.
pub struct StartContext<'a> {
    pub stack: &'a Stack,
    pub policy: &'a CallPolicy,
    pub loader: Loader,
    pub loader_digest: u64,
    pub caches: SearchPath<'a>,
}

/// The result of stage 2, for a program that has a directory in the cache.
#[derive(Clone, Copy)]
struct Entries<'a> {
    program: Program,
    directory: ProgramDirectory<'a>,
}

/// Tells a worker which start has made `dlopen` calls.
#[derive(Clone, Copy)]
struct SnapshotName {
    machine_digest: u64,
    variant: u64,
}

impl<'a> StartContext<'a> {
    /// Returns, with the process unchanged, only after a miss that leaves no bindings to replay.
    pub fn accelerate(&self, handler: &Handler) {
        // 2. Find the entries. An unprepared program ends here, after one failed `access`.
        match self.find_entries() {
            Ok(entries) => self.use_entries(handler, entries),
            Err(miss) => handler.handle_miss(miss),
        }
    }

    // Not inlined, so that an unprepared program touches none of its code or stack.
    #[inline(never)]
    fn use_entries(&self, handler: &Handler, entries: Entries<'a>) {
        let (start, reference_ticks) = measure_ticks(|| self.describe_start(&entries.program));
        let kernel = &self.policy.kernel;
        let entry = borrow(&start).and_then(|start| entries.directory.open_snapshot(kernel, start));
        let (snapshot_file, read_ticks) = measure_ticks(|| {
            entry.and_then(|entry| Ok(SnapshotPrefix::read(kernel, &entry).map(|it| (entry, it))?))
        });
        let variant = snapshot_file.as_ref().ok().map(|(entry, _)| entry.variant);
        let machine_digest = start.as_ref().map_or(0, |start| start.machine_digest);
        let snapshot_name = variant.map(|variant| SnapshotName { machine_digest, variant });

        // 3. Replay the page plan if the start is cold. Only the page cache changes.
        //    The launcher has read the snapshot already, so its time tells nothing under `run`.
        let may_be_cold = handler.run.is_some_and(|run| run.is_direct)
            || is_storage_access(read_ticks, [reference_ticks]);
        if entries.directory.is_marked || may_be_cold {
            let program_status = start.as_ref().ok().map(|start| start.program);
            let snapshot = snapshot_file.as_ref().ok();
            prefetch_pages(self.stack, self.policy, &entries.directory, program_status, snapshot);
        }

        // 4. Read a private copy of the snapshot, and validate it. Nothing has changed yet.
        let bases = self.get_bases(&entries.program);
        let workspace = borrow(&snapshot_file)
            .and_then(|(entry, prefix)| Ok(Workspace::read(self.policy, entry, prefix)?));
        let validator = borrow(&workspace).and_then(|workspace| {
            let mut validator = FileValidator::new(workspace.kernel, workspace.get_snapshot());
            validator.opens_directories = workspace.uses_optional_calls;
            validator.seal = snapshot_file.as_ref().ok().map(|(entry, _)| entry.status);
            check_conditions_with(&mut validator, &start?, |it| {
                workspace.check_paths_in_parallel(it)
            })
            .map(|()| (workspace, validator))
        });

        // 5. Validate and map each library. After a miss they are unmapped again.
        let mapped = snapshot_file.and_then(|(entry, _)| {
            let (workspace, validator) = validator?;
            // SAFETY: the snapshot is trusted and intact, and its conditions hold.
            unsafe { MappedSnapshot::new(self.policy, workspace, bases) }?.map_libraries(
                validator,
                entry,
                || entries.directory.open_sibling(&self.policy.kernel, PARTS_KEY),
            )
        });

        // 6. Write the program and the loader. From here on nothing can be undone.
        let commit = |mapped| self.commit_snapshot(handler, &entries, snapshot_name, mapped);
        let miss = match mapped.map(commit) {
            Ok(continuation) => {
                drop(workspace);
                // SAFETY: the process is now as ld.so leaves it.
                unsafe { continuation.resume(self.stack.auxiliary(AT_ENTRY)) }
            }
            Err(miss) => miss,
        };
        if let Some(directory) = self.find_next_cache(&entries) {
            drop(workspace);
            return self.use_entries(handler, Entries { directory, ..entries });
        }
        if snapshot_name.is_some() {
            handler.handle_stale_snapshot(miss.reason);
        }

        // 7. Let ld.so do the start, with whatever bindings there are.
        let declined_name = snapshot_name.filter(|_| miss.reason == Reason::Declined);
        let dlopen_watch = self.create_dlopen_watch(handler, &entries, declined_name, None);
        let is_replaying = match self.install_start_bindings(&entries) {
            Ok(()) => true,
            Err(bindings_miss) => {
                let has_bindings = bindings_miss.reason != Reason::NotPrepared;
                handler.handle_miss(if has_bindings { bindings_miss } else { miss });
                false
            }
        };
        let can_hook =
            || is_replaying || !has_hidden_objects(&self.policy.kernel, &entries.program);
        let dlopen_watch = dlopen_watch.filter(|_| can_hook());
        drop(workspace);
        if is_replaying || dlopen_watch.is_some() {
            self.start_with_bindings(handler, entries.directory.cache, is_replaying, dlopen_watch)
        }
    }

    fn find_entries(&self) -> Result<Entries<'a>, Miss<'a>> {
        let program = Program::from_stack(self.stack).ok_or(Reason::NotPrepared)?;
        let mut miss = Reason::NotPrepared.into();
        let directory = self
            .open_directories(program.get_key())
            .find_map(|opened| opened.map_err(|untrusted| miss = untrusted).ok());
        Ok(Entries { program, directory: directory.ok_or(miss)? })
    }

    /// Returns the next cache with an entry for this start, unless the bindings of `entries` serve.
    #[inline(never)]
    fn find_next_cache(&self, entries: &Entries) -> Option<ProgramDirectory<'a>> {
        let (kernel, current) = (&self.policy.kernel, entries.directory);
        let is_current = |cache| core::ptr::eq(cache, current.cache);
        self.caches.list_caches().skip_while(|&it| !is_current(it)).nth(1)?;
        let start = self.describe_start(&entries.program).ok()?;
        let has_bindings = |it: &ProgramDirectory| it.has_bindings(kernel, start.variables.clone());
        let directories = self.open_directories(current.key).flatten();
        let mut later = directories.skip_while(|it| !is_current(it.cache)).skip(1);
        later
            .find(|it| it.open_snapshot(kernel, &start).is_ok() || has_bindings(it))
            .filter(|_| !has_bindings(&current))
    }

    fn open_directories(
        &self,
        key: u64,
    ) -> impl Iterator<Item = Result<ProgramDirectory<'a>, Miss<'a>>> {
        self.caches.open_directories(&self.policy.kernel, key, self.stack.auxiliary(AT_EUID) as u32)
    }

    fn describe_start(
        &self,
        program: &Program,
    ) -> Result<Start<'static, impl Iterator<Item = &'static [u8]> + Clone>, Miss<'static>> {
        let (status, program_source) =
            program.stat_file(&self.policy.kernel, self.stack).ok_or(Reason::ProgramUnreadable)?;
        Ok(Start {
            program: status,
            program_source,
            variables: self.stack.get_loader_variables(),
            // SAFETY: it is this process's own vector.
            machine_digest: unsafe { get_machine_digest(self.stack.auxiliary_vector) },
            loader_digest: self.loader_digest,
            program_is_below_loader: program.bias < self.loader.base,
        })
    }

    fn get_bases(&self, program: &Program) -> Bases {
        let stack = self.stack;
        let mut bases = Bases::default();
        bases[Region::Executable] = program.bias;
        bases[Region::Loader] = self.loader.base;
        bases[Region::Vdso] = stack.auxiliary(AT_SYSINFO_EHDR);
        bases[Region::Stack] = stack.address;
        bases[Region::Environment] = stack.environment.as_ptr() as u64;
        bases[Region::AuxiliaryVector] = stack.auxiliary_vector.as_ptr() as u64;
        bases[Region::Platform] = stack.auxiliary(AT_PLATFORM);
        bases[Region::Random] = stack.auxiliary(AT_RANDOM);
        bases[Region::ArgumentCount] = stack.arguments.len() as u64;
        // SAFETY: `brk(0)` changes nothing, and the kernel always supplies sixteen random bytes.
        unsafe {
            bases[Region::Break] = system::call(__NR_brk, [0]).unwrap_or(0);
            bases.set_secrets((bases[Region::Random] as *const [u64; 2]).read_unaligned());
        }
        bases
    }

    fn commit_snapshot(
        &self,
        handler: &Handler,
        entries: &Entries,
        name: Option<SnapshotName>,
        mapped: MappedSnapshot,
    ) -> Continuation {
        handler.handle_hit(Event::from_hit(Outcome::SnapshotHit, name.map_or(0, |it| it.variant)));
        let dlopen_watch = self.create_dlopen_watch(
            handler,
            entries,
            name,
            handler.get_watched_offsets(mapped.get_header()),
        );
        // SAFETY: the libraries are mapped. No constructor has run, so there is one thread.
        unsafe {
            mapped.commit(|| {
                if let Some(watch) = dlopen_watch
                    && Hooks::register(self.loader, &watch.offsets)
                {
                    Hooks::watch_dlopen(watch, entries.directory.cache, self.stack);
                }
            })
        }
    }

    fn open_bindings(&self, entries: &Entries, suffix: &str) -> Result<BindingsFile, Reason> {
        let variant = variables_digest(self.stack.get_loader_variables());
        let entry = entries.directory.open_entry(&self.policy.kernel, variant, suffix)?;
        BindingsFile::open(
            entry,
            entries.directory.key,
            suffix,
            entries.directory.user,
            self.loader_digest,
        )
    }

    /// Returns `None` if the hooks would have nothing to do. `offsets` come from the snapshot.
    fn create_dlopen_watch(
        &self,
        handler: &Handler,
        entries: &Entries,
        name: Option<SnapshotName>,
        offsets: Option<Offsets>,
    ) -> Option<DlopenWatch> {
        // A directory with such bindings is marked, so other programs make no system call here.
        let file = entries.directory.is_marked.then(|| self.open_bindings(entries, LOADS_SUFFIX));
        let file = file.and_then(Result::ok);
        let offsets = file.as_ref().map(|file| file.offsets).or(offsets)?;
        let calls_file = name.map(|it| get_file_name(it.machine_digest, it.variant, CALLS_SUFFIX));
        let log = handler.create_call_log(entries.directory.cache, calls_file.unwrap_or_default());
        let is_useful = file.is_some() || log.as_ref().is_some_and(CallLog::is_learning);
        (is_useful && handler.make_code_permanent()).then_some(DlopenWatch { offsets, file, log })
    }

    fn install_start_bindings(&self, entries: &Entries) -> Result<(), Miss<'static>> {
        let file = self.open_bindings(entries, BINDINGS_SUFFIX)?;
        if has_hidden_objects(&self.policy.kernel, &entries.program) {
            return Err(Reason::Declined.about(b"there is an auditor, or /etc/ld.so.preload"));
        }
        // SAFETY: ld.so has not begun.
        Ok(unsafe {
            Hooks::install_for_start(file, entries.directory.cache, self.loader, self.stack)
        }?)
    }

    /// Whether start-up bindings hit shows only as ld.so finds the libraries. Each `dlopen` call
    /// is validated on its own, so it does not matter how the start went.
    fn start_with_bindings(
        &self,
        handler: &Handler,
        cache: &[u8],
        is_replaying: bool,
        dlopen_watch: Option<DlopenWatch>,
    ) -> ! {
        // SAFETY: ld.so has not begun. When the closure runs it has finished, and no constructor
        // has run, so there is one thread.
        unsafe {
            let is_registered = is_replaying
                || dlopen_watch
                    .as_ref()
                    .is_some_and(|it| Hooks::register(self.loader, &it.offsets));
            self.loader.start(self.stack, || {
                match is_replaying.then(|| Hooks::finish_start(self.policy)) {
                    Some(Some(slot_count)) => {
                        handler.handle_hit(Event::from_hit(Outcome::BindingsHit, slot_count))
                    }
                    Some(None) => handler.handle_miss(Reason::ObjectsChanged.into()),
                    None => {}
                }
                if let Some(watch) = dlopen_watch.filter(|_| is_registered) {
                    Hooks::watch_dlopen(watch, cache, self.stack);
                }
            })
        }
    }
}

fn borrow<'r, 'm, T>(result: &'r Result<T, Miss<'m>>) -> Result<&'r T, Miss<'m>> {
    result.as_ref().map_err(|miss| *miss)
}

/// Whether ld.so will load an auditor or a preloaded library that the environment does not name.
fn has_hidden_objects(kernel: &Kernel, program: &Program) -> bool {
    let entries = program.get_dynamic_entries();
    let has_tag = |tag| entries.is_empty() || elf::dynamic_value(entries, tag).is_some();
    has_tag(elf::DT_AUDIT)
        || has_tag(elf::DT_DEPAUDIT)
        || kernel.check_readable(PRELOAD_FILE).is_ok()
}
