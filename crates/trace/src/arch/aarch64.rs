//! aarch64. `brk` traps at itself. A system call's result replaces its first argument, and its
//! number survives in `x8`. The kernel cleans the instruction cache after a write to traced code.

use nix::errno::Errno;
use nix::unistd::Pid;

pub const BREAKPOINT: [u8; 4] = 0xd420_0000_u32.to_le_bytes();
/// How far the program counter is past a breakpoint when it reports.
pub const BREAKPOINT_ADVANCE: u64 = 0;
pub const SYSCALL: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
/// The index of the call argument whose register holds `_dl_fini` at a program's entry point.
pub const EXIT_HANDLER_ARGUMENT: usize = 0;
/// The system calls that make a process or a thread.
pub const FORKS: [i64; 2] = [libc::SYS_clone, libc::SYS_clone3];
/// The system calls that open a path.
pub(crate) const OPENS: [i64; 2] = [libc::SYS_openat, libc::SYS_openat2];
/// The epoll calls whose fourth argument is a timeout in milliseconds.
pub(crate) const EPOLL_WAITS: [i64; 1] = [libc::SYS_epoll_pwait];
/// `AUDIT_ARCH_AARCH64`, which identifies a call through the native system call table.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_00b7;

#[derive(Clone, Copy)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    pub fn pc(&self) -> u64 {
        self.0.pc
    }

    /// The thread forgets that it came by an indirect branch, or BTI would want a landing pad here.
    pub fn set_pc(&mut self, pc: u64) {
        const BRANCH_TYPE: u64 = 3 << 10;
        self.0.pc = pc;
        self.0.pstate &= !BRANCH_TYPE;
    }

    pub fn sp(&self) -> u64 {
        self.0.sp
    }

    /// What a function or a system call returned.
    pub fn result(&self) -> u64 {
        self.0.regs[0]
    }

    pub fn set_result(&mut self, value: u64) {
        self.0.regs[0] = value;
    }

    pub fn syscall_number(&self) -> i64 {
        self.0.regs[8] as i64
    }

    /// The first is there only on the way into the call.
    pub fn syscall_arguments(&self) -> [u64; 6] {
        std::array::from_fn(|index| self.0.regs[index])
    }

    pub fn set_syscall_arguments(&mut self, arguments: [u64; 6]) {
        self.0.regs[..6].copy_from_slice(&arguments);
    }

    /// Readies the registers for a [`SYSCALL`] instruction.
    pub(crate) fn load_syscall(&mut self, number: i64, arguments: [u64; 6]) {
        self.0.regs[8] = number as u64;
        self.set_syscall_arguments(arguments);
    }
}

pub(crate) fn thread_pointer(pid: Pid) -> nix::Result<u64> {
    const NT_ARM_TLS: usize = 0x401;
    let mut pointer = 0u64;
    let mut buffer = libc::iovec { iov_base: (&raw mut pointer).cast(), iov_len: size_of::<u64>() };
    // SAFETY: the kernel writes no more than `buffer` describes.
    let done = unsafe { libc::ptrace(libc::PTRACE_GETREGSET, pid, NT_ARM_TLS, &raw mut buffer) };
    Errno::result(done).map(|_| pointer)
}

/// The registers as a gdb stub sends them: in the kernel's order, with 32 bits of `pstate`.
pub(crate) fn stub_registers(registers: &mut Registers) -> anyhow::Result<&mut [u8]> {
    let length = std::mem::offset_of!(libc::user_regs_struct, pstate) + 4;
    // SAFETY: this is the start of a structure of plain numbers without padding.
    Ok(unsafe { std::slice::from_raw_parts_mut((&raw mut registers.0).cast(), length) })
}
