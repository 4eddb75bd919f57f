//! Recognizes the system calls that cannot work, or cannot be survived, under a tracer.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use forelink_format::name::THREAD_MARKER;
use nix::unistd::{Pid, getegid, geteuid};

use crate::proc::{self, ThreadStatus};
use crate::sys::{self, Syscall};
use crate::{Tracee, arch};

#[derive(Clone, Copy, PartialEq)]
pub enum Conflict {
    /// The tracer is about to lose access to the memory, and could not remove breakpoints later.
    MemoryAccessLoss,
    /// The kernel would run a set-id program, or one with file capabilities, without privileges.
    PrivilegedExec,
    /// The caller wants to trace this thread, or have it traced. A thread has only one tracer.
    Ptrace(Pid),
    /// The new thread would die at a breakpoint, or attach to the others as LeakSanitizer's does.
    UntracedClone,
    /// An observer that accessed the caller's file system would wait for a stopped server.
    FuseServer { may_be_mounted: bool },
}

impl Conflict {
    pub fn describe(self) -> &'static str {
        match self {
            Conflict::MemoryAccessLoss => "it changes its credentials or becomes undumpable",
            Conflict::PrivilegedExec => "it executes a privileged program",
            Conflict::Ptrace(_) => "it uses ptrace",
            Conflict::UntracedClone => "it starts a thread that cannot be traced",
            Conflict::FuseServer { .. } => "it serves a FUSE file system",
        }
    }
}

static HAS_PTRACE_CAPABILITY: LazyLock<bool> = LazyLock::new(|| {
    const CAP_SYS_PTRACE: u32 = 19;
    let capabilities = ThreadStatus::read(Pid::this()).and_then(|it| it.get_mask("CapEff"));
    capabilities.is_ok_and(|mask| mask >> CAP_SYS_PTRACE & 1 == 1)
});

pub fn find_entry_conflict(thread: &Tracee, call: Syscall) -> Option<Conflict> {
    let [first, second, .., sixth] = call.arguments;
    let changes_id = |count: usize, own_id: u32| {
        let is_other = |&id: &u64| ![own_id, u32::MAX].contains(&(id as u32));
        call.arguments[..count].iter().any(is_other).then_some(Conflict::MemoryAccessLoss)
    };
    match call.number {
        libc::SYS_ptrace => match first as libc::c_uint {
            libc::PTRACE_TRACEME => Some(Conflict::Ptrace(thread.pid())),
            libc::PTRACE_ATTACH | libc::PTRACE_SEIZE => {
                Some(Conflict::Ptrace(Pid::from_raw(second as i32)))
            }
            _ => None,
        },
        libc::SYS_clone if sixth != THREAD_MARKER => find_clone_conflict(first),
        libc::SYS_clone3 => find_clone_conflict(sys::read_words::<1>(thread, first).ok()?[0]),
        _ if *HAS_PTRACE_CAPABILITY => None,
        libc::SYS_prctl if (first as i32, second) == (libc::PR_SET_DUMPABLE, 0) => {
            Some(Conflict::MemoryAccessLoss)
        }
        libc::SYS_setuid | libc::SYS_setfsuid => changes_id(1, geteuid().as_raw()),
        libc::SYS_setgid | libc::SYS_setfsgid => changes_id(1, getegid().as_raw()),
        libc::SYS_setreuid => changes_id(2, geteuid().as_raw()),
        libc::SYS_setregid => changes_id(2, getegid().as_raw()),
        libc::SYS_setresuid => changes_id(3, geteuid().as_raw()),
        libc::SYS_setresgid => changes_id(3, getegid().as_raw()),
        libc::SYS_execve => find_exec_conflict(thread, libc::AT_FDCWD, first),
        libc::SYS_execveat => find_exec_conflict(thread, first as i32, second),
        _ => None,
    }
}

fn find_clone_conflict(flags: u64) -> Option<Conflict> {
    (flags & libc::CLONE_UNTRACED as u64 != 0).then_some(Conflict::UntracedClone)
}

fn find_exec_conflict(thread: &Tracee, directory: i32, name_address: u64) -> Option<Conflict> {
    let name = thread.read_string(name_address).ok()?;
    let base = match directory {
        _ if name.starts_with(b"/") => "root".into(),
        libc::AT_FDCWD => "cwd".into(),
        _ => format!("fd/{directory}"),
    };
    let mut path = PathBuf::from(format!("/proc/{}/{base}", thread.pid())).into_os_string();
    if !name.is_empty() {
        path.extend([OsStr::new("/"), OsStr::from_bytes(&name)]);
    }
    let metadata = std::fs::metadata(&path).ok().filter(|metadata| metadata.is_file())?;
    let path = CString::new(path.into_vec()).ok()?;
    // SAFETY: both strings are terminated, and a size of 0 asks for no output.
    let (is_executable, has_capabilities) = unsafe {
        let attribute = c"security.capability".as_ptr();
        (
            libc::access(path.as_ptr(), libc::X_OK) == 0,
            libc::getxattr(path.as_ptr(), attribute, std::ptr::null_mut(), 0) > 0,
        )
    };
    let is_set_id = (metadata.mode() & libc::S_ISUID != 0 && metadata.uid() != geteuid().as_raw())
        || (metadata.mode() & libc::S_ISGID != 0 && metadata.gid() != getegid().as_raw());
    (is_executable && (is_set_id || has_capabilities)).then_some(Conflict::PrivilegedExec)
}

/// A server opens /dev/fuse before it mounts, or receives it from `fusermount` afterwards.
pub fn find_exit_conflict(thread: &Tracee, call: Syscall, result: i64) -> Option<Conflict> {
    let (descriptor, may_be_mounted) = match call.number {
        _ if result < 0 => return None,
        libc::SYS_recvmsg => (read_received_descriptor(thread, call.arguments[1])?, true),
        number if arch::OPENS.contains(&number) => (result as i32, false),
        _ => return None,
    };
    is_fuse_device(thread.pid(), descriptor).then_some(Conflict::FuseServer { may_be_mounted })
}

/// The first descriptor in the first control message of the `msghdr` at `header_address`.
fn read_received_descriptor(thread: &Tracee, header_address: u64) -> Option<i32> {
    let [.., control_address, control_length] =
        sys::read_words::<6>(thread, header_address).ok()?;
    if control_length <= size_of::<libc::cmsghdr>() as u64 {
        return None;
    }
    let [_, level_and_type, data] = sys::read_words(thread, control_address).ok()?;
    let kind = (level_and_type as i32, (level_and_type >> 32) as i32);
    (kind == (libc::SOL_SOCKET, libc::SCM_RIGHTS)).then_some(data as i32)
}

pub fn is_fuse_device(pid: Pid, descriptor: i32) -> bool {
    proc::read_descriptor_target(pid, descriptor).is_some_and(|path| path.ends_with("dev/fuse"))
}

/// The ancestors of a FUSE `server` that it cannot depend on, since they hold no socket. Any other
/// process may be its back end, as `ssh` is for `sshfs`.
pub fn list_independent_ancestors(server: Pid) -> Vec<Pid> {
    let get_parent = |&pid: &Pid| ThreadStatus::read(pid).ok()?.get_parent().ok();
    let has_socket =
        |pid| proc::list_extra_descriptors(pid).into_iter().any(|it| proc::is_socket(pid, it));
    std::iter::successors(get_parent(&server), get_parent).filter(|&pid| !has_socket(pid)).collect()
}
