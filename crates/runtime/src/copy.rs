//! Stage 1 on an enabled system: the kernel enters here in place of ld.so's entry point.

use core::ffi::CStr;

use forelink_check::arch::INTERPRETERS;
use forelink_check::system::{Descriptor, Kernel, Syscalls};
use forelink_format::name::{self, Audit, Mode};
use forelink_format::{Identity, Reason, Settings, StatCall, elf};
use linux_raw_sys::auxvec::{AT_BASE, AT_ENTRY, AT_SECURE};
use linux_raw_sys::general::PROT_READ;

use crate::arch;
use crate::handler::Handler;
use crate::loader::{Loader, MAX_HEADERS_SIZE};
use crate::memory::Mapping;
use crate::policy::CallPolicy;
use crate::program::Program;
use crate::settings::get_settings;
use crate::stack::Stack;
use crate::start::StartContext;

/// # Safety
/// Only the entry point of the loader's copy may call it, with the initial stack.
pub unsafe extern "C" fn enter_from_kernel(stack: *mut u64) -> ! {
    let settings = get_settings();
    let base = (&raw const *settings as u64).wrapping_sub(settings.loader_distance);
    // SAFETY: the stack is guaranteed by the caller, and `enable` computed `loader_distance`.
    let (mut stack, copy) = unsafe { (Stack::at(stack), Loader::at(base)) };
    let Some(copy) = copy else { arch::trap() };
    let is_secure = stack.auxiliary(AT_SECURE) != 0;
    let policy = match is_secure {
        true => CallPolicy::new(settings.stat_call, false),
        false => CallPolicy::from_environment(settings.stat_call, &stack),
    };
    let upgraded = load_upgraded_loader(settings, &policy, &stack, &copy);
    let loader = upgraded.unwrap_or(copy);

    let is_command = stack.auxiliary(AT_BASE) == 0;
    match is_command {
        // ld.so knows that it is the command by finding its own entry point here.
        true => stack.set_auxiliary(AT_ENTRY, loader.entry()),
        false => stack.set_auxiliary(AT_BASE, loader.base),
    }

    let mode = Mode::parse(stack.values(name::MODE_VARIABLE).next());
    let is_run = stack.values(name::AUDIT_VARIABLE).any(|value| Audit::parse(value).is_some());
    if !is_secure && mode != Mode::Off && !is_run {
        let handler = Handler { stack: &stack, is_hit_required: mode == Mode::Require, run: None };
        if is_command {
            handler.handle_miss(Reason::LoaderIsCommand.into());
        } else if upgraded.is_some() {
            handler.handle_miss(Reason::LoaderCopyStale.about(settings.path().to_bytes()));
        } else {
            let cache = stack.values(name::CACHE_VARIABLE).next().filter(|path| !path.is_empty());
            let caches = stack.get_search_path(cache.unwrap_or_else(|| settings.cache()));
            let loader_digest = settings.loader_digest;
            StartContext { stack: &stack, policy: &policy, loader, loader_digest, caches }
                .accelerate(&handler);
        }
    }
    loader.enter(&stack)
}

/// Maps the real loader, if it differs from `copy` and `copy` stands in for it.
///
/// Where it cannot be read, as in an initramfs, the copy is the only loader there is.
fn load_upgraded_loader(
    settings: &Settings,
    policy: &CallPolicy,
    stack: &Stack,
    copy: &Loader,
) -> Option<Loader> {
    let kernel = &policy.kernel;
    // `O_PATH` is for prepared programs only, so that all others make exactly ld.so's calls.
    let status = match settings.stat_call {
        StatCall::Fstatat => kernel.stat_path(settings.path()),
        StatCall::Fstat => kernel.open(settings.path()).and_then(|file| kernel.stat_file(&file)),
    };
    let (recorded, identity) = (&settings.loader_identity, status.ok()?.identity);
    let is_unchanged = identity == *recorded && !identity.has_image_times();
    if is_unchanged || !is_system_interpreter(kernel, stack) {
        return None;
    }
    let file = Descriptor::open(settings.path()).ok()?;
    if copy.has_build_id()
        && !may_be_patched(recorded, &identity)
        && file.read(&mut [0; MAX_HEADERS_SIZE]).ok()?.starts_with(copy.get_headers())
    {
        return None;
    }
    let size = kernel.stat_file(&file).ok()?.identity.size;
    let mapping = Mapping::new(policy, 0, size, PROT_READ, Some((&file, 0))).ok()?;
    // SAFETY: the mapping is readable and ends with the file.
    let bytes = unsafe { mapping.get_bytes() };
    (elf::loader_digest(bytes)? != settings.loader_digest)
        .then(|| Loader::load(policy, &file, bytes))?
}

/// Whether the real loader can have been edited, which leaves its build id as it is. Packing it
/// into an image or unpacking it from one changes its identity too, but in other ways.
fn may_be_patched(recorded: &Identity, live: &Identity) -> bool {
    let is_unpacked = live.inode != recorded.inode && live.modified[0] == recorded.modified[0];
    live.size != recorded.size
        || !(live == recorded || live.has_whole_second_times() || is_unpacked)
}

/// Whether the copy was entered through the system's loader path. One that a bundler has shipped
/// with its own libc must not hand over to another glibc's loader.
fn is_system_interpreter(kernel: &Kernel, stack: &Stack) -> bool {
    let entered_path = match stack.auxiliary(AT_BASE) {
        0 => Some(stack.executed_path()),
        _ => Program::from_stack(stack).and_then(|program| program.get_interpreter_path()),
    };
    let Some(entered_path) = entered_path else { return true };
    let get_file_id =
        |path: &CStr| kernel.stat_path(path).ok().map(|it| (it.device, it.identity.inode));
    let paths = INTERPRETERS;
    paths.contains(&entered_path)
        || get_file_id(entered_path)
            .is_some_and(|id| paths.iter().any(|it| get_file_id(it) == Some(id)))
}
