//! The process's first stack: the argument count, then arguments, environment and auxiliary
//! vector, each ended by zero. Their strings lie end to end above them.

use core::ffi::CStr;
use core::slice;

use forelink_check::process_status::parse_decimal;
use forelink_check::start::{auxiliary_value, is_loader_variable};
use forelink_check::system::{self, Descriptor};
use forelink_format::name::Audit;
use linux_raw_sys::auxvec::AT_EXECFN;
use linux_raw_sys::general::{__NR_brk, __NR_prctl};
use linux_raw_sys::prctl::{PR_SET_MM, PR_SET_MM_MAP};

pub struct Stack {
    pub address: u64,
    pub arguments: &'static [u64],
    pub environment: &'static mut [u64],
    pub auxiliary_vector: &'static mut [[u64; 2]],
}

/// # Safety
/// `address` must hold a C string that outlives its use.
pub unsafe fn string(address: u64) -> &'static CStr {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(address as *const _) }
}

impl Stack {
    /// # Safety
    /// `address` must be the stack as the kernel made it, and nothing else may use it meanwhile.
    pub unsafe fn at(address: *mut u64) -> Stack {
        // SAFETY: the kernel's layout is as this module describes.
        unsafe {
            let arguments = slice::from_raw_parts(address.add(1), *address as usize);
            let environment = address.add(arguments.len() + 2);
            let count = (0..).take_while(|&index| *environment.add(index) != 0).count();
            let vector = environment.add(count + 1).cast::<[u64; 2]>();
            let entries = (0..).take_while(|&index| (*vector.add(index))[0] != 0).count();
            Stack {
                address: address as u64,
                arguments,
                environment: slice::from_raw_parts_mut(environment, count),
                auxiliary_vector: slice::from_raw_parts_mut(vector, entries),
            }
        }
    }

    /// Zero if it is absent.
    pub fn auxiliary(&self, kind: u32) -> u64 {
        auxiliary_value(self.auxiliary_vector, kind).unwrap_or(0)
    }

    /// The path that was given to `execve`.
    pub fn executed_path(&self) -> &'static CStr {
        // SAFETY: the kernel always supplies this string.
        unsafe { string(self.auxiliary(AT_EXECFN)) }
    }

    pub fn set_auxiliary(&mut self, kind: u32, value: u64) {
        for entry in self.auxiliary_vector.iter_mut().filter(|entry| entry[0] == u64::from(kind)) {
            entry[1] = value;
        }
    }

    /// The variables whose names start with one of `initials`; the others are not even measured.
    pub fn variables(&self, initials: &[u8]) -> impl Iterator<Item = &'static [u8]> + Clone {
        // SAFETY: each entry is a C string on the stack.
        let wanted = self
            .environment
            .iter()
            .filter(|&&entry| initials.contains(&unsafe { *(entry as *const u8) }));
        // SAFETY: as above.
        wanted.map(|&entry| unsafe { string(entry) }.to_bytes())
    }

    pub fn values(&self, name: &'static str) -> impl Iterator<Item = &'static [u8]> {
        let name = name.as_bytes();
        self.variables(name.get(..1).unwrap_or_default())
            .filter_map(move |it| it.strip_prefix(name)?.strip_prefix(b"="))
    }

    /// The variables that ld.so reads, less the `LD_AUDIT` that names the runtime.
    pub fn get_loader_variables(&self) -> impl Iterator<Item = &'static [u8]> + Clone {
        self.variables(b"LGM").filter(|it| is_loader_variable(it) && !Audit::is_variable(it))
    }

    /// Points each variable at its own string again. Up to glibc 2.38, ld.so cuts up
    /// `GLIBC_TUNABLES` where it stands and lists a copy, in memory that a rewind clears.
    pub fn restore_variables(&mut self) {
        let size = |address| {
            // SAFETY: arguments and variables are C strings.
            unsafe { string(address) }.to_bytes_with_nul().len()
        };
        let Some(mut next) = self.arguments.last().map(|&last| last + size(last) as u64) else {
            return;
        };
        for entry in self.environment.iter_mut() {
            let size = size(*entry);
            // SAFETY: the entry is a C string, and the original at `next` is as long as its copy.
            unsafe {
                if *entry != next && string(*entry).to_bytes().starts_with(b"GLIBC_TUNABLES=") {
                    (next as *mut u8).copy_from_nonoverlapping(*entry as *const u8, size);
                    *entry = next;
                }
            }
            next += size as u64;
        }
    }

    /// Cuts the last variable down to `length` bytes; at zero, it is removed.
    pub fn truncate_last_variable(self, length: usize, may_call_prctl: bool) -> Stack {
        let Some(&last) = self.environment.last() else { return self };
        // SAFETY: this stays within the variable's own string, and within the two vectors.
        unsafe {
            let size = string(last).to_bytes().len();
            (last as *mut u8).add(length).write_bytes(0, size.saturating_sub(length));
            let end = self.environment.as_mut_ptr_range().end;
            if length == 0 {
                // The auxiliary vector is found by walking the environment, so it moves down too.
                for index in 0..2 * self.auxiliary_vector.len() + 3 {
                    end.add(index).sub(1).write_volatile(*end.add(index));
                }
            }
            if may_call_prctl {
                end_environment_at(last + length as u64 + u64::from(length != 0));
            }
            Stack::at(self.address as *mut u64)
        }
    }
}

/// Tells the kernel where `/proc/self/environ` ends, so that it shows no trailing zeros.
fn end_environment_at(end: u64) -> Option<()> {
    let mut buffer = [0; 1024];
    let text = Descriptor::open(c"/proc/self/stat").ok()?.read(&mut buffer).ok()?;
    // The second field is the program's name in brackets, which may hold anything.
    let rest = text.rsplit(|&byte| byte == b')').next()?;
    let field =
        |number: usize| rest.split(|&byte| byte == b' ').nth(number - 2).map_or(0, parse_decimal);
    // SAFETY: this only asks.
    let current_break = unsafe { system::call(__NR_brk, [0]) }.ok()?;
    let [code, code_end, data, data_end, heap, stack, arguments, arguments_end, environment] =
        [26, 27, 45, 46, 47, 28, 48, 49, 50].map(field);
    let (no_vector, same_file) = (0, 0xffff_ffff << 32);
    let map = [
        code,
        code_end,
        data,
        data_end,
        heap,
        current_break,
        stack,
        arguments,
        arguments_end,
        environment,
        end,
        no_vector,
        same_file,
    ];
    let request =
        [PR_SET_MM.into(), PR_SET_MM_MAP.into(), map.as_ptr() as u64, size_of_val(&map) as u64];
    // SAFETY: the kernel reads a `prctl_mm_map`, in which only the environment's end is new.
    unsafe { system::call(__NR_prctl, request) }.ok().map(drop)
}
