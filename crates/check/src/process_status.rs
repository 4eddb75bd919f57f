//! The fields of `/proc/self/status` that decide which system calls are safe.

use core::ffi::CStr;

use crate::system::Syscalls;

/// A field is `None` if `/proc` is absent or does not report it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessStatus {
    pub tracer_pid: Option<u64>,
    /// Every open descriptor is below this number.
    pub descriptor_table_size: Option<u64>,
    pub thread_count: Option<u64>,
    pub seccomp_mode: Option<u64>,
    /// Reliable only if there is a filter.
    pub filter_count: Option<u64>,
}

impl ProcessStatus {
    pub fn read(system: &impl Syscalls) -> ProcessStatus {
        ProcessStatus::read_file(system, c"/proc/self/status")
    }

    /// Each thread has seccomp filters of its own.
    pub fn read_thread(system: &impl Syscalls) -> ProcessStatus {
        ProcessStatus::read_file(system, c"/proc/thread-self/status")
    }

    /// The `Groups` line precedes `Seccomp` and can have any length, so this reads in pieces.
    fn read_file(system: &impl Syscalls, path: &CStr) -> ProcessStatus {
        let mut status = ProcessStatus::default();
        let Ok(file) = system.open(path) else { return status };
        let (mut buffer, mut kept_length) = ([0; 2048], 0);
        while !status.is_unfiltered() && status.filter_count.is_none() {
            let unused = buffer.get_mut(kept_length..).unwrap_or_default();
            let Ok(read_length @ 1..) = system.read(&file, unused).map(|it| it.len()) else {
                break;
            };
            let text = buffer.get(..kept_length + read_length).unwrap_or_default();
            let mut lines = text.split(|&byte| byte == b'\n');
            let incomplete_line = lines.next_back().unwrap_or_default();
            lines.for_each(|line| status.parse_line(line));
            // The start of a line is enough: those of interest are short.
            let mut kept = [0; 32];
            kept_length =
                kept.iter_mut().zip(incomplete_line).map(|(to, from)| *to = *from).count();
            buffer[..kept.len()].copy_from_slice(&kept);
        }
        status
    }

    fn parse_line(&mut self, line: &[u8]) {
        let parse_field = |name: &[u8]| line.strip_prefix(name).map(parse_decimal);
        self.tracer_pid = self.tracer_pid.or(parse_field(b"TracerPid:\t"));
        self.descriptor_table_size = self.descriptor_table_size.or(parse_field(b"FDSize:\t"));
        self.thread_count = self.thread_count.or(parse_field(b"Threads:\t"));
        self.seccomp_mode = self.seccomp_mode.or(parse_field(b"Seccomp:\t"));
        self.filter_count = self.filter_count.or(parse_field(b"Seccomp_filters:\t"));
    }

    /// An unknown mode counts as a filter.
    pub fn is_unfiltered(&self) -> bool {
        self.seccomp_mode == Some(0)
    }
}

/// The number that `text` starts with.
pub fn parse_decimal(text: &[u8]) -> u64 {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |number: u64, digit| number.wrapping_mul(10).wrapping_add((digit - b'0').into()))
}
