//! System calls without libc, and [`Syscalls`], the seam through which the checks make them.
//!
//! A seccomp filter may kill a process for any call that ld.so never makes. The methods of
//! [`Kernel`] use only ld.so's own system calls, and open files with ld.so's flags. The exception is
//! `O_PATH`, where ld.so has no call that examines a path.

use core::ffi::CStr;
use core::mem::{MaybeUninit, offset_of};

use forelink_format::name::Name;
use forelink_format::{Identity, StatCall};
use linux_raw_sys::errno::EIO;
use linux_raw_sys::general::*;

use crate::arch;
use crate::file_systems::FileSystemType;

/// A positive error number.
pub type Errno = u32;
pub type Result<T> = core::result::Result<T, Errno>;

/// The size and alignment of the file ranges that [`Syscalls::view_range`] maps.
pub const WINDOW_SIZE: u64 = 1 << 20;
/// A buffer for one path, with its terminator.
pub type PathBuffer = [u8; PATH_MAX as usize];

/// Makes a system call with the given leading arguments.
///
/// # Safety
/// The call must not invalidate memory that Rust code uses.
#[inline(always)]
pub unsafe fn call<const N: usize>(number: u32, arguments: [u64; N]) -> Result<u64> {
    let all = core::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: guaranteed by the caller.
    match unsafe { arch::syscall(number, all) } {
        error @ -4095..0 => Err(-error as Errno),
        value => Ok(value as u64),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub identity: Identity,
    pub device: u64,
    pub mode: u32,
    pub owner: u32,
}

impl Status {
    pub fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }

    pub fn is_same_file(&self, other: &Status) -> bool {
        (self.device, self.identity.inode) == (other.device, other.identity.inode)
    }

    pub fn is_regular_file(&self) -> bool {
        self.mode & S_IFMT == S_IFREG
    }

    /// # Safety
    /// `fill` must have the kernel fill the `stat` structure at the given address, or fail.
    unsafe fn from_call(fill: impl FnOnce(u64) -> Result<u64>) -> Result<Status> {
        let mut raw = MaybeUninit::<stat>::uninit();
        fill(raw.as_mut_ptr() as u64)?;
        // SAFETY: the call succeeded, so the kernel filled it.
        let raw = unsafe { raw.assume_init_ref() };
        let [modified, changed] = arch::stat_times(raw);
        let identity = Identity { inode: raw.st_ino, size: raw.st_size as u64, modified, changed };
        Ok(Status { identity, device: raw.st_dev, mode: raw.st_mode, owner: raw.st_uid })
    }

    pub(crate) fn of_raw_descriptor(descriptor: u64) -> Result<Status> {
        Status::from_fstatat(descriptor, c"", AT_EMPTY_PATH)
    }

    fn from_fstatat(directory: u64, path: &CStr, flags: u32) -> Result<Status> {
        // SAFETY: `newfstatat` reads the path, and writes only the structure.
        unsafe {
            Status::from_call(|raw| {
                call(__NR_newfstatat, [directory, path.as_ptr() as u64, raw, flags.into()])
            })
        }
    }
}

/// A status for which the kernel has bypassed the attribute cache of a network file system.
#[derive(Clone, Copy)]
pub struct UncachedStatus {
    pub identity: Identity,
    pub link_count: u32,
    pub is_encrypted: bool,
}

/// All that the checks need from the kernel. Tests implement it in memory.
pub trait Syscalls {
    type File;

    /// Opens `path` for reading. Like ld.so, it blocks on a FIFO.
    fn open(&self, path: &CStr) -> Result<Self::File>;
    /// These two are optional calls: ld.so never opens a file relative to a directory.
    fn open_directory(&self, path: &CStr) -> Result<Self::File>;
    fn open_in(&self, directory: &Self::File, name: &CStr) -> Result<Self::File>;
    /// These three are optional calls too.
    fn stat_uncached(&self, path: &CStr) -> Result<UncachedStatus>;
    fn get_file_system_type(&self, path: &CStr) -> Result<FileSystemType>;
    /// Calls `visit` with each name in the directory `path`. Stops and returns false if `visit` does.
    fn visit_names(&self, path: &CStr, visit: impl FnMut(&[u8]) -> bool) -> Result<bool>;
    /// Whether the caller may read `path`. ld.so asks this about `/etc/ld.so.preload`.
    fn check_readable(&self, path: &CStr) -> Result<()>;
    fn stat_file(&self, file: &Self::File) -> Result<Status>;
    /// Follows links. It opens no readable descriptor, so the process keeps its record locks.
    fn stat_path(&self, path: &CStr) -> Result<Status>;
    /// Reads once from the current position, and returns the filled part of `buffer`.
    fn read<'a>(&self, file: &Self::File, buffer: &'a mut [u8]) -> Result<&'a mut [u8]>;
    /// The most bytes that `view_range` reads instead of mapping them.
    fn get_read_capacity(&self) -> u64;
    /// Calls `consume` with `length` bytes of `file`, at most [`WINDOW_SIZE`]. Above the read
    /// capacity, `offset` is a multiple of that size and the range lies within the file.
    fn view_range<T>(
        &self,
        file: &Self::File,
        offset: u64,
        length: u64,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Result<T>;
    fn read_link<'a>(&self, path: &CStr, buffer: &'a mut PathBuffer) -> Result<&'a [u8]>;
    fn get_real_path<'a>(&self, file: &Self::File, buffer: &'a mut PathBuffer) -> Result<&'a [u8]>;
    fn get_working_directory<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]>;
    fn get_kernel_release<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]>;
}

/// The running kernel.
#[derive(Clone, Copy)]
pub struct Kernel {
    stat_call: StatCall,
    /// The address at which `view_range` maps. With `None` it maps anywhere, and calls `munmap`.
    window: Option<u64>,
    /// The address and size of the buffer that `view_range` reads into.
    read_buffer: (u64, u64),
}

impl Kernel {
    /// For forelink's own processes, which are not limited to the loader's calls.
    pub const UNRESTRICTED: Kernel = Kernel::new(StatCall::Fstatat);

    pub const fn new(stat_call: StatCall) -> Kernel {
        Kernel { stat_call, window: None, read_buffer: (0, 0) }
    }

    /// # Safety
    /// The [`WINDOW_SIZE`] bytes at `address` must be reserved for as long as the result is used.
    pub unsafe fn with_window(self, address: u64) -> Kernel {
        Kernel { window: Some(address), ..self }
    }

    /// Lets `view_range` call `pread64`, which is an optional call.
    ///
    /// # Safety
    /// The `size` bytes at `address` must be writable, and otherwise unused during each `view_range`.
    pub unsafe fn with_read_buffer(self, address: u64, size: u64) -> Kernel {
        Kernel { read_buffer: (address, size), ..self }
    }
}

const WORKING_DIRECTORY: u64 = AT_FDCWD as u64;

impl Syscalls for Kernel {
    type File = Descriptor;

    fn open(&self, path: &CStr) -> Result<Descriptor> {
        Descriptor::open(path)
    }

    fn open_directory(&self, path: &CStr) -> Result<Descriptor> {
        Descriptor::open_at(WORKING_DIRECTORY, path, O_PATH | O_DIRECTORY)
    }

    fn open_in(&self, directory: &Descriptor, name: &CStr) -> Result<Descriptor> {
        Descriptor::open_at(directory.raw(), name, 0)
    }

    fn stat_uncached(&self, path: &CStr) -> Result<UncachedStatus> {
        let mut raw = MaybeUninit::<statx>::uninit();
        let (path, output) = (path.as_ptr() as u64, raw.as_mut_ptr() as u64);
        let (flags, mask) = (AT_STATX_FORCE_SYNC.into(), STATX_BASIC_STATS.into());
        // SAFETY: `statx` writes only the structure, which is read only after it has succeeded.
        let raw = unsafe {
            call(__NR_statx, [WORKING_DIRECTORY, path, flags, mask, output])?;
            raw.assume_init_ref()
        };
        let [modified, changed] =
            [raw.stx_mtime, raw.stx_ctime].map(|time| [time.tv_sec, time.tv_nsec.into()]);
        Ok(UncachedStatus {
            identity: Identity { inode: raw.stx_ino, size: raw.stx_size, modified, changed },
            link_count: raw.stx_nlink,
            is_encrypted: raw.stx_attributes & u64::from(STATX_ATTR_ENCRYPTED) != 0,
        })
    }

    fn get_file_system_type(&self, path: &CStr) -> Result<FileSystemType> {
        let mut raw = MaybeUninit::<statfs>::uninit();
        // SAFETY: `statfs` writes only the structure, which is read only after it has succeeded.
        unsafe {
            call(__NR_statfs, [path.as_ptr() as u64, raw.as_mut_ptr() as u64])?;
            Ok(FileSystemType(raw.assume_init_ref().f_type as u32))
        }
    }

    // Not inlined, so that only the starts that need the buffer touch its page of stack.
    #[inline(never)]
    fn visit_names(&self, path: &CStr, mut visit: impl FnMut(&[u8]) -> bool) -> Result<bool> {
        const LENGTH_OFFSET: usize = offset_of!(linux_dirent64, d_reclen);
        const NAME_OFFSET: usize = offset_of!(linux_dirent64, d_name);
        let directory = Descriptor::open_at(WORKING_DIRECTORY, path, O_DIRECTORY)?;
        let mut buffer = [0u8; 4096];
        loop {
            let arguments = [directory.raw(), buffer.as_mut_ptr() as u64, buffer.len() as u64];
            // SAFETY: the kernel writes only within the buffer.
            let length = unsafe { call(__NR_getdents64, arguments) }? as usize;
            let mut records = buffer.get(..length).unwrap_or_default();
            while let Some(&bytes) = records.get(LENGTH_OFFSET..).and_then(<[u8]>::first_chunk) {
                let record = records.split_off(..usize::from(u16::from_ne_bytes(bytes)));
                let name = record.and_then(|it| it.get(NAME_OFFSET..)).ok_or(EIO)?;
                if !visit(get_string(name)) {
                    return Ok(false);
                }
            }
            if length == 0 {
                return Ok(true);
            }
        }
    }

    fn check_readable(&self, path: &CStr) -> Result<()> {
        let (number, arguments) = arch::access_call(path.as_ptr() as u64, R_OK.into());
        // SAFETY: the kernel only reads the path.
        unsafe { call(number, arguments) }.map(drop)
    }

    fn stat_file(&self, file: &Descriptor) -> Result<Status> {
        match self.stat_call {
            StatCall::Fstatat => Status::of_raw_descriptor(file.raw()),
            // SAFETY: `fstat` writes only the structure.
            StatCall::Fstat => unsafe {
                Status::from_call(|raw| call(__NR_fstat, [file.raw(), raw]))
            },
        }
    }

    fn stat_path(&self, path: &CStr) -> Result<Status> {
        match self.stat_call {
            StatCall::Fstatat => Status::from_fstatat(WORKING_DIRECTORY, path, 0),
            StatCall::Fstat => {
                self.stat_file(&Descriptor::open_at(WORKING_DIRECTORY, path, O_PATH)?)
            }
        }
    }

    fn read<'a>(&self, file: &Descriptor, buffer: &'a mut [u8]) -> Result<&'a mut [u8]> {
        file.read(buffer)
    }

    fn get_read_capacity(&self) -> u64 {
        self.read_buffer.1
    }

    fn view_range<T>(
        &self,
        file: &Descriptor,
        offset: u64,
        length: u64,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        if (1..=self.get_read_capacity()).contains(&length) {
            // SAFETY: guaranteed by the caller of `with_read_buffer`.
            let buffer = unsafe {
                core::slice::from_raw_parts_mut(self.read_buffer.0 as *mut u8, length as usize)
            };
            let read_length = file.read_at(buffer, offset)? as usize;
            return Ok(consume(buffer.get(..read_length).unwrap_or_default()));
        }
        let (length, source) = (length.min(WINDOW_SIZE), Some((file, offset)));
        let (address, flags) = self.window.map_or((0, 0), |it| (it, MAP_FIXED | MAP_DENYWRITE));
        // SAFETY: the range is the reserved window or one of the kernel's choice, and it stays
        // mapped while `consume` runs.
        unsafe {
            let address = map(address, WINDOW_SIZE, PROT_READ, flags, source)?;
            let result =
                consume(core::slice::from_raw_parts(address as *const u8, length as usize));
            if self.window.is_none() {
                unmap(address, WINDOW_SIZE);
            }
            Ok(result)
        }
    }

    fn read_link<'a>(&self, path: &CStr, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        let (address, size) = (buffer.as_mut_ptr() as u64, buffer.len() as u64);
        let (number, arguments) = arch::read_link_call(path.as_ptr() as u64, address, size);
        // SAFETY: the kernel writes only within the buffer.
        let length = unsafe { call(number, arguments) }?;
        Ok(buffer.get(..length as usize).unwrap_or_default())
    }

    fn get_real_path<'a>(&self, file: &Descriptor, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        let mut link = Name::<40>::default();
        self.read_link(link.push(b"/proc/self/fd/").push_decimal(file.raw()).as_c_str(), buffer)
    }

    fn get_working_directory<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        // SAFETY: the kernel writes only within the buffer.
        unsafe { call(__NR_getcwd, [buffer.as_mut_ptr() as u64, buffer.len() as u64]) }?;
        Ok(get_string(buffer))
    }

    fn get_kernel_release<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        const RELEASE_OFFSET: usize = 2 * 65;
        // SAFETY: the kernel writes six fields of 65 bytes.
        unsafe { call(__NR_uname, [buffer.as_mut_ptr() as u64]) }?;
        Ok(get_string(&buffer[RELEASE_OFFSET..]))
    }
}

/// The bytes of `buffer` before its first NUL.
pub fn get_string(buffer: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_bytes()
}

/// An open file, closed when dropped.
pub struct Descriptor(u32);

impl Descriptor {
    /// Opens `path` for reading, with exactly the arguments that ld.so uses.
    pub fn open(path: &CStr) -> Result<Descriptor> {
        Descriptor::open_at(WORKING_DIRECTORY, path, 0)
    }

    fn open_at(directory: u64, path: &CStr, flags: u32) -> Result<Descriptor> {
        let arguments = [directory, path.as_ptr() as u64, (flags | O_RDONLY | O_CLOEXEC).into()];
        // SAFETY: the kernel only reads the path.
        Ok(Descriptor(unsafe { call(__NR_openat, arguments) }? as u32))
    }

    /// An optional call: ld.so never opens a file for writing.
    pub(crate) fn create(path: &CStr, flags: u32, mode: u32) -> Result<Descriptor> {
        let arguments = [WORKING_DIRECTORY, path.as_ptr() as u64, flags.into(), mode.into()];
        // SAFETY: the kernel only reads the path.
        Ok(Descriptor(unsafe { call(__NR_openat, arguments) }? as u32))
    }

    pub fn raw(&self) -> u64 {
        self.0.into()
    }

    /// Reads once from the current position, and returns the filled part of `buffer`.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a mut [u8]> {
        let (address, length) = (buffer.as_mut_ptr() as u64, buffer.len() as u64);
        // SAFETY: the kernel writes only within the buffer.
        let count = unsafe { call(__NR_read, [self.raw(), address, length]) }?;
        Ok(buffer.get_mut(..count as usize).unwrap_or_default())
    }

    /// Reads once from `offset`, and returns the byte count. Not every loader makes this call.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<u64> {
        let (address, length) = (buffer.as_mut_ptr() as u64, buffer.len() as u64);
        // SAFETY: the kernel writes only within the buffer.
        unsafe { call(__NR_pread64, [self.raw(), address, length, offset]) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor.
        let _ = unsafe { call(__NR_close, [self.raw()]) };
    }
}

/// Maps private memory: zeros, or a file from an offset.
///
/// # Safety
/// With `MAP_FIXED`, nothing that is in use may lie in the range.
pub unsafe fn map(
    address: u64,
    length: u64,
    protection: u32,
    flags: u32,
    file: Option<(&Descriptor, u64)>,
) -> Result<u64> {
    let (source, descriptor, offset) = match file {
        Some((file, offset)) => (0, file.raw(), offset),
        None => (MAP_ANONYMOUS, u64::MAX, 0),
    };
    let flags = MAP_PRIVATE | source | flags;
    // SAFETY: guaranteed by the caller.
    unsafe {
        call(__NR_mmap, [address, length, protection.into(), flags.into(), descriptor, offset])
    }
}

/// # Safety
/// Nothing may use the range in a way that `protection` forbids.
pub unsafe fn protect(address: u64, length: u64, protection: u32) -> Result<()> {
    // SAFETY: guaranteed by the caller.
    unsafe { call(__NR_mprotect, [address, length, protection.into()]) }.map(drop)
}

/// Not every loader makes this call.
///
/// # Safety
/// Nothing that is in use may lie in the range.
pub unsafe fn unmap(address: u64, length: u64) {
    // SAFETY: guaranteed by the caller.
    let _ = unsafe { call(__NR_munmap, [address, length]) };
}

/// The path that this system's programs name their loader by. A dangling link counts.
pub fn interpreter() -> &'static str {
    let exists = |path: &&CStr| {
        let target = Kernel::UNRESTRICTED.read_link(path, &mut [0; _]).err();
        target != Some(linux_raw_sys::errno::ENOENT)
    };
    let paths = crate::arch::INTERPRETERS;
    paths.into_iter().find(exists).unwrap_or(paths[0]).to_str().unwrap_or_default()
}
