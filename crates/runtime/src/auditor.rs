//! Stage 1 under `run`: ld.so loads the runtime as an auditor and calls its constructor.
//!
//! Even an idle auditor changes a process, for it takes static TLS. So the runtime rewinds what
//! ld.so has done so far, and goes on as if the kernel had just entered it.

use forelink_check::activity::Activity;
use forelink_check::start::PROGRAM_LINK;
use forelink_check::system::{self, Descriptor, Syscalls};
use forelink_format::name::{self, Audit, Mode, OnMiss, Scope};
use forelink_format::{Reason, elf};
use linux_raw_sys::auxvec::{AT_BASE, AT_EUID};
use linux_raw_sys::general::{__NR_rseq, PROT_READ};

use crate::arch;
use crate::handler::Handler;
use crate::loader::Loader;
use crate::memory::Mapping;
use crate::output::exit_with_miss;
use crate::policy::CallPolicy;
use crate::program::Program;
use crate::run_handler::RunHandler;
use crate::settings::get_settings;
use crate::stack::{Stack, string};
use crate::start::StartContext;

/// # Safety
/// Only ld.so may call it, as an auditor's constructor.
pub unsafe extern "C" fn enter_as_auditor(_count: i32, arguments: *mut u64) {
    // SAFETY: the count is right below the arguments, and ld.so waits for this call.
    let mut stack = unsafe { Stack::at(arguments.sub(1)) };
    let mut values = stack.values(name::AUDIT_VARIABLE);
    let (Some(value), None) = (values.next(), values.next()) else { return };
    drop(values);
    let Some(audit) = Audit::parse(value) else { return };
    // SAFETY: each variable is a C string.
    let is_last = |&last: &u64| unsafe { string(last) }.to_bytes().ends_with(value);
    if audit.order.is_some() && !stack.environment.last().is_some_and(is_last) {
        return;
    }
    // The variable is about to be wiped.
    let mut cache = name::Name::<1024>::default();
    let [base, rest] = stack.find_own_cache(audit.cache);
    let cache = cache.push(base).push(rest).as_c_str().to_bytes();

    let mode = Mode::parse(stack.values(name::MODE_VARIABLE).next());
    let inherited = OnMiss::choose(mode, false, false);
    let (on_miss, scope) = audit.order.unwrap_or((inherited, Scope::Descendants));
    let policy = &CallPolicy::from_environment(get_settings().stat_call, &stack);

    stack.restore_variables();
    // SAFETY: ld.so has loaded nothing but this auditor.
    let rewound = unsafe { rewind(&stack, policy) };
    if audit.order.is_some() {
        let name = name::AUDIT_VARIABLE.len() + 1;
        let length = match (scope, rewound) {
            (Scope::Program, Some(_)) => 0,
            // ld.so goes on, and holds a pointer to the auxiliary vector, which therefore stays put.
            (Scope::Program, None) => name,
            (Scope::Descendants, _) => name + audit.runtime.len(),
        };
        stack = stack.truncate_last_variable(length, policy.allows_optional_calls());
    }
    let (stack, is_direct) = (&stack, audit.order.is_some());
    let activity = Activity { cache, user: stack.auxiliary(AT_EUID) as u32 };
    let (settings, learns_calls) = (*get_settings(), mode != Mode::Cached);
    let run = RunHandler { stack, policy, settings, activity, on_miss, learns_calls, is_direct };
    let is_hit_required = matches!(on_miss, OnMiss::Fail | OnMiss::PrepareOrFail);
    let handler = Handler { stack, is_hit_required, run: Some(&run) };
    let Some((loader, loader_digest)) = rewound else {
        if is_hit_required {
            let base = Some(stack.auxiliary(AT_BASE)).filter(|&base| base != 0);
            // SAFETY: the kernel mapped the interpreter there.
            let reason = match base.map(|base| unsafe { Loader::at(base) }?.stages()) {
                Some(None) => Reason::LoaderUnknown,
                _ => Reason::ProgramUnreadable,
            };
            exit_with_miss(stack, reason.into());
        }
        return;
    };
    if mode != Mode::Off {
        let caches = stack.get_search_path(cache);
        StartContext { stack, policy, loader, loader_digest, caches }.accelerate(&handler);
    }
    match scope {
        Scope::Program => loader.enter(stack),
        Scope::Descendants => loader.start(stack, || {}),
    }
}

/// Undoes all that ld.so did, or nothing. Returns the loader and its digest.
///
/// # Safety
/// ld.so must have got no further than loading its first auditor.
unsafe fn rewind(stack: &Stack, policy: &CallPolicy) -> Option<(Loader, u64)> {
    let base = Some(stack.auxiliary(AT_BASE)).filter(|&base| base != 0)?;
    // SAFETY: the kernel mapped the interpreter there.
    let loader = unsafe { Loader::at(base) }?;
    loader.stages()?;
    let program = Program::from_stack(stack)?;
    let map_file = |path| {
        let file = Descriptor::open(path).ok()?;
        let size = policy.kernel.stat_file(&file).ok()?.identity.size;
        Mapping::new(policy, 0, size, PROT_READ, Some((&file, 0))).ok()
    };
    let mapping = map_file(program.get_interpreter_path()?)?;
    let program_file = match program.has_distinct_bias() {
        true => None,
        false => Some(map_file(PROGRAM_LINK)?),
    };
    // SAFETY: each mapping is readable and ends with its file. The caller guarantees ld.so's state,
    // and nothing can fail after the first change.
    let digest = unsafe {
        let bytes = mapping.get_bytes();
        elf::loader_image(bytes).filter(|image| image.starts_with(loader.get_headers()))?;
        let file_entries = match &program_file {
            Some(file) => Some(program.find_dynamic_entries(file.get_bytes())?),
            None => None,
        };
        unregister_rseq(&loader)?;
        loader.rewind(bytes);
        program.rewind(file_entries);
        elf::loader_digest(bytes).unwrap_or(0)
    };
    // `munmap` would need the seccomp mode, which costs more than the reservation.
    mapping.discard();
    Some((loader, digest))
}

/// # Safety
/// ld.so must have set up TLS.
unsafe fn unregister_rseq(loader: &Loader) -> Option<()> {
    const SMALLEST_AREA: u32 = 32;
    let (Some(size), Some(offset)) =
        (loader.symbol(b"__rseq_size"), loader.symbol(b"__rseq_offset"))
    else {
        return Some(());
    };
    // SAFETY: these are the types that <sys/rseq.h> gives them, and nothing uses the area yet.
    unsafe {
        let size = *(size as *const u32);
        let area = arch::thread_pointer().wrapping_add(*(offset as *const u64));
        if size != 0 {
            system::call(
                __NR_rseq,
                [area, size.max(SMALLEST_AREA).into(), arch::RSEQ_UNREGISTER, arch::RSEQ_SIGNATURE],
            )
            .ok()?;
        }
    }
    Some(())
}
