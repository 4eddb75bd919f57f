//! What only `run` does: it counts the start, and has it prepared if it misses.

use core::ffi::CStr;

use forelink_check::activity::{Activity, Request};
use forelink_check::start::{PROGRAM_LINK, auxiliary_value, get_machine_digest};
use forelink_check::system::{self, Descriptor, Syscalls};
use forelink_format::activity::Event;
use forelink_format::name::{self, Name, OnMiss};
use forelink_format::{Reason, Settings, elf};
use linux_raw_sys::auxvec::{AT_EXECFN, AT_PHDR, AT_SYSINFO_EHDR};
use linux_raw_sys::general::{__NR_execve, MAP_DENYWRITE, MAP_FIXED, PROT_EXEC, PROT_READ};
use zerocopy::IntoBytes;

use crate::arch;
use crate::call_log::CallLog;
use crate::memory::Mapping;
use crate::policy::CallPolicy;
use crate::settings::get_settings;
use crate::stack::{Stack, string};

pub struct RunHandler<'a> {
    pub stack: &'a Stack,
    pub policy: &'a CallPolicy,
    /// A copy, since [`remap_code`] replaces the original.
    pub settings: Settings,
    pub activity: Activity<'a>,
    pub on_miss: OnMiss,
    pub learns_calls: bool,
    /// Whether `run` executed this program itself, and not one of its ancestors.
    pub is_direct: bool,
}

impl RunHandler<'_> {
    pub fn log_event(&self, event: Event) {
        if self.policy.allows_optional_calls() {
            self.activity.log_event(Event { is_direct: self.is_direct, ..event });
        }
    }

    /// Has a miss for `reason` repaired, if a rebuild can do that. Only the launcher can start a
    /// worker or wait for a build, so this may execute it.
    pub fn request_rebuild(&self, reason: Reason) {
        match self.on_miss {
            _ if !reason.needs_rebuild() => {}
            OnMiss::PrepareOrFail
                if self.is_direct || can_execute_again(self.stack, self.policy) =>
            {
                return_to_launcher(self.stack, &self.settings, true)
            }
            // A second start would repeat ld.so's warnings, and the calls of ifunc resolvers.
            OnMiss::Prepare if self.is_direct && reason != Reason::ObjectsChanged => {
                return_to_launcher(self.stack, &self.settings, false)
            }
            OnMiss::Prepare => drop(self.write_request()),
            _ => {}
        }
    }

    // Not inlined, so that only the starts that need the buffer touch its page of stack.
    #[inline(never)]
    fn write_request(&self) -> Option<()> {
        let (stack, kernel) = (self.stack, &self.policy.kernel);
        self.policy.allows_optional_calls().then_some(())?;
        let identity = kernel.stat_path(PROGRAM_LINK).ok()?.identity;
        // SAFETY: it is this process's own vector.
        let machine_digest = unsafe { get_machine_digest(stack.auxiliary_vector) };
        let request = Request { machine_digest, identity, variables: stack.get_loader_variables() };
        (!self.activity.has_request(&request)).then_some(())?;
        // A recipe keeps the symbolic links in its path. For a script, the kernel passes the
        // interpreter's path as the first argument.
        // SAFETY: each argument is a C string on the stack.
        let first_argument = stack.arguments.first().map(|&it| unsafe { string(it) });
        let is_program = |path: &&CStr| {
            let is_descriptor =
                |it: &[u8]| it.starts_with(b"/proc/") || it.starts_with(b"/dev/fd/");
            !is_descriptor(path.to_bytes())
                && kernel.stat_path(path).is_ok_and(|it| it.identity == identity)
        };
        let mut buffer = [0; _];
        let path = match [stack.executed_path()].into_iter().chain(first_argument).find(is_program)
        {
            Some(path) => path.to_bytes(),
            None => kernel.read_link(PROGRAM_LINK, &mut buffer).ok()?,
        };
        self.activity.write_request(&request, path);
        Some(())
    }

    pub fn create_call_log(&self, cache: &[u8], calls_file: Name<48>) -> Option<CallLog> {
        // A worker builds only in the user's own cache.
        let is_learning = self.learns_calls && cache == self.activity.cache;
        let calls_file = if is_learning { calls_file } else { Name::default() };
        let create =
            || CallLog::new(self.activity, calls_file, self.policy.get_declared_filter_count());
        self.policy.allows_optional_calls().then(create)
    }

    pub fn make_code_permanent(&self) -> bool {
        remap_code(self.policy, &self.settings).is_some()
    }
}

/// Replaces the runtime's code, which ld.so mapped from the cache, with the same bytes from the
/// `forelink` executable. The settings are blank afterwards.
fn remap_code(policy: &CallPolicy, settings: &Settings) -> Option<()> {
    let (build, file) = (settings.build, Descriptor::open(settings.path()).ok()?);
    let mut headers = [0u64; 128];
    let (_, segments) = elf::headers(file.read(headers.as_mut_bytes()).ok()?)?;
    let offset = elf::extent(segments, build.address, build.size)?.offset;
    let file_size = policy.kernel.stat_file(&file).ok()?.identity.size;
    file_size.checked_sub(offset).filter(|&rest| rest >= build.size)?;
    let (source, protection) = (Some((&file, offset)), PROT_READ | PROT_EXEC);
    // A failed MAP_FIXED could unmap the running code, so this also proves that the call succeeds.
    let candidate = Mapping::new(policy, 0, build.size, protection, source).ok()?;
    // SAFETY: the mapping is readable and lies within the file.
    let (_, digest) = Settings::split(unsafe { candidate.get_bytes() }, build.settings_position)?;
    (digest == build.digest).then_some(())?;
    let base = &raw const *get_settings() as u64 - build.settings_position as u64;
    let flags = MAP_FIXED | MAP_DENYWRITE;
    // SAFETY: the new pages hold the same code and constants, and the settings are not read again.
    unsafe { system::map(base, arch::spare_page() - base, protection, flags, source) }
        .ok()
        .map(drop)
}

/// Whether a child that inherited the runtime could be executed once more, exactly as it was.
///
/// A debugger would see the extra starts, and the program would slip out of an emulator. There
/// `/proc/self/exe` is the emulator; valgrind can disguise that, but it also hides the vDSO. A
/// preloader such as Wine's has changed the arguments and the auxiliary vector.
fn can_execute_again(stack: &Stack, policy: &CallPolicy) -> bool {
    let path = stack.executed_path();
    let get_identity = |path| policy.kernel.stat_path(path).ok().map(|it| it.identity);
    !path.to_bytes().starts_with(b"/dev/fd/")
        && get_identity(path) == get_identity(PROGRAM_LINK)
        && stack.auxiliary(AT_SYSINFO_EHDR) != 0
        && policy.get_status().is_unfiltered()
        && policy.get_status().tracer_pid == Some(0)
        && read_original_headers_address() == Some(stack.auxiliary(AT_PHDR))
}

/// `AT_PHDR` as the kernel set it.
fn read_original_headers_address() -> Option<u64> {
    let mut vector = [[0; 2]; 64];
    Descriptor::open(c"/proc/self/auxv").ok()?.read(vector.as_mut_bytes()).ok()?;
    auxiliary_value(&vector, AT_PHDR)
}

/// Has `forelink run` prepare the program and start it again. Returns if forelink is gone.
fn return_to_launcher(stack: &Stack, settings: &Settings, required: bool) {
    let launcher = settings.path();
    let flag = if required { name::REQUIRED } else { c"" };
    let leading =
        [name::RETURN_MARK.as_ptr() as u64, flag.as_ptr() as u64, stack.auxiliary(AT_EXECFN)];
    let count = stack.address as *mut u64;
    // SAFETY: these words replace the count and ld.so's dead frame, right below the arguments.
    unsafe {
        let arguments = count.sub(leading.len() - 1);
        arguments.cast::<[u64; 3]>().write(leading);
        let _ = system::call(
            __NR_execve,
            [launcher.as_ptr() as u64, arguments as u64, stack.environment.as_ptr() as u64],
        );
        count.write(stack.arguments.len() as u64);
    }
}
