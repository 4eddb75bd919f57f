//! `forelink run` for a program that is prepared already. forelink's entry point calls this before
//! libc is set up, which would cost more than all the rest. Any other case is left to the launcher.

use core::ffi::CStr;

use forelink_check::SearchPath;
use forelink_check::activity::Activity;
use forelink_check::launch::{self, AuditName, Auditor};
use forelink_check::start::{PROGRAM_LINK, ProgramSource, Start, file_key, get_machine_digest};
use forelink_check::system::{self, Descriptor, Kernel, Status, Syscalls};
use forelink_format::name::{self, Mode, Name, OnMiss, Scope};
use forelink_format::{RuntimeBuild, elf};
use linux_raw_sys::auxvec::{AT_EUID, AT_SECURE};
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::__NR_execve;
use zerocopy::IntoBytes;

use crate::stack::{Stack, string};

const KERNEL: Kernel = Kernel::UNRESTRICTED;

type Path = Name<1024>;

/// Becomes the program, or returns with the process as it was.
///
/// # Safety
/// `stack` must be the first stack, as the kernel made it.
#[cfg_attr(feature = "image", unsafe(no_mangle))]
pub unsafe extern "C" fn forelink_launch(stack: *mut u64, build: &RuntimeBuild) {
    // SAFETY: the caller vouches for the stack.
    let _ = try_launch(&mut unsafe { Stack::at(stack) }, *build);
}

fn try_launch(stack: &mut Stack, build: RuntimeBuild) -> Option<()> {
    let environment = stack.environment.as_mut_ptr_range();
    // SAFETY: each argument is a C string on the stack.
    let mut words = stack.arguments.iter().map(|&it| unsafe { string(it) }).peekable();
    let (required, scope) = launch::parse_options(&mut words)?;
    let arguments = stack.arguments.get(stack.arguments.len() - words.len()..)?;
    let variable = |name| stack.values(name).next();
    let mode = Mode::parse(variable(name::MODE_VARIABLE));
    if mode == Mode::Off
        || stack.auxiliary(AT_SECURE) != 0
        || variable(name::AUDIT_VARIABLE).is_some()
    {
        return None;
    }

    let user = stack.auxiliary(AT_EUID) as u32;
    let [base, rest] = launch::cache_path(variable, user).unwrap_or_default();
    let mut cache = AuditName::default();
    let cache = cache.push(base).push(rest).as_c_str().to_bytes();
    let needs_worker =
        || scope == Scope::Descendants || Activity { cache, user }.is_worker_needed();
    if mode != Mode::Cached && !cache.is_empty() && needs_worker() {
        return None;
    }
    let (path, status) = find(words.next()?, variable("PATH"))?;
    let program = open_program(path, status)?;
    let start = Start {
        program: program.status,
        program_source: ProgramSource::File(&program.file),
        variables: stack.get_loader_variables(),
        // SAFETY: it is this process's own vector.
        machine_digest: unsafe { get_machine_digest(stack.auxiliary_vector) },
        loader_digest: 0,
        // If it is not, the runtime finds the right snapshot or asks for one.
        program_is_below_loader: true,
    };
    let caches = SearchPath::new(cache, variable);
    let stat_call =
        launch::peek_caches(caches, program.key, user, program.path.as_c_str(), &start)?;
    let mut launcher = [0; _];
    let launcher = KERNEL.read_link(PROGRAM_LINK, &mut launcher).ok()?;
    let auditor = Auditor { build, cache, launcher, stat_call };
    let audit = auditor.find_variable(
        caches,
        Some((OnMiss::choose(mode, required, false), scope)),
        user,
    )?;

    // SAFETY: the environment's end and the word after it are on the stack, and are put back.
    unsafe {
        let end = environment.end.cast::<[u64; 2]>();
        let saved = end.replace([audit.as_c_str().as_ptr() as u64, 0]);
        let path = path.as_c_str().as_ptr() as u64;
        let _ =
            system::call(__NR_execve, [path, arguments.as_ptr() as u64, environment.start as u64]);
        end.write(saved);
    }
    None
}

/// The first path that `execvp` would try and that exists.
fn find(name: &CStr, folders: Option<&[u8]>) -> Option<(Path, Status)> {
    let name = name.to_bytes();
    let folders = if name.contains(&b'/') { b"" } else { folders? };
    for [folder, slash, name] in launch::candidates(name, folders) {
        let mut path = Path::default();
        path.push(folder).push(slash).push(name);
        match KERNEL.stat_path(path.as_c_str()) {
            Err(ENOENT) if !path.as_c_str().is_empty() => {}
            found => return Some((path, found.ok()?)),
        }
    }
    None
}

struct OpenProgram {
    path: Path,
    file: Descriptor,
    status: Status,
    key: u64,
}

/// Opens the program at `path`, or a script's interpreter.
fn open_program(mut path: Path, mut status: Status) -> Option<OpenProgram> {
    let mut page = [0u64; 512];
    for _ in 0..=launch::SCRIPT_DEPTH {
        if !status.is_regular_file() || launch::may_hold_record_lock(&status) {
            break;
        }
        let file = Descriptor::open(path.as_c_str()).ok()?;
        let page = &*file.read(page.as_mut_bytes()).ok()?;
        let Some(mut words) = launch::script_words(page) else {
            let key = file_key(elf::headers(page)?.1, page);
            return Some(OpenProgram { path, file, status, key });
        };
        path = *Path::default().push(words.next()?);
        status = KERNEL.stat_path(path.as_c_str()).ok()?;
    }
    None
}
