//! x86-64. `int3` traps after itself, and a system call's number survives in `orig_rax`.

use nix::unistd::Pid;

pub const BREAKPOINT: [u8; 1] = [0xcc];
/// How far the program counter is past a breakpoint when it reports.
pub const BREAKPOINT_ADVANCE: u64 = 1;
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// The index of the call argument whose register holds `_dl_fini` at a program's entry point.
pub const EXIT_HANDLER_ARGUMENT: usize = 2;
/// The system calls that make a process or a thread.
pub const FORKS: [i64; 4] = [libc::SYS_fork, libc::SYS_vfork, libc::SYS_clone, libc::SYS_clone3];
/// The system calls that open a path.
pub(crate) const OPENS: [i64; 3] = [libc::SYS_open, libc::SYS_openat, libc::SYS_openat2];
/// The epoll calls whose fourth argument is a timeout in milliseconds.
pub(crate) const EPOLL_WAITS: [i64; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];
/// `AUDIT_ARCH_X86_64`, which identifies a call through the native system call table.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;

#[derive(Clone, Copy)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn set_pc(&mut self, pc: u64) {
        self.0.rip = pc;
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    /// What a function or a system call returned.
    pub fn result(&self) -> u64 {
        self.0.rax
    }

    pub fn set_result(&mut self, value: u64) {
        self.0.rax = value;
    }

    pub fn syscall_number(&self) -> i64 {
        self.0.orig_rax as i64
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        let r = &self.0;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9]
    }

    pub fn set_syscall_arguments(&mut self, arguments: [u64; 6]) {
        let r = &mut self.0;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = arguments;
    }

    /// Readies the registers for a [`SYSCALL`] instruction.
    pub(crate) fn load_syscall(&mut self, number: i64, arguments: [u64; 6]) {
        self.0.rax = number as u64;
        // Otherwise the kernel may restart the call that the thread stopped in.
        self.0.orig_rax = u64::MAX;
        self.set_syscall_arguments(arguments);
    }
}

pub(crate) fn thread_pointer(pid: Pid) -> nix::Result<u64> {
    Ok(nix::sys::ptrace::getregs(pid)?.fs_base)
}

pub(crate) fn stub_registers(_: &mut Registers) -> anyhow::Result<&mut [u8]> {
    anyhow::bail!("an x86-64 root can only be prepared on an x86-64 machine")
}
