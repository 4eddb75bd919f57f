//! A file system in memory.

use core::cell::Cell;
use core::ffi::CStr;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::prelude::rust_2024::*;

use forelink_format::Identity;
use linux_raw_sys::errno::{EACCES, ENOENT};
use linux_raw_sys::general::{EXT4_SUPER_MAGIC, S_IFDIR, S_IFREG};

use crate::file_systems::FileSystemType;
use crate::system::{PathBuffer, Result, Status, Syscalls, UncachedStatus};

pub const DEVICE: u64 = 0x801;

pub struct Node {
    pub status: Status,
    /// For a link, its target.
    pub content: Vec<u8>,
}

#[derive(Default)]
pub struct FakeSystem {
    pub nodes: BTreeMap<String, Node>,
    pub working_directory: &'static str,
    pub kernel_release: &'static str,
    /// How many views have been hashed.
    pub view_count: Cell<usize>,
    pub read_capacity: u64,
    /// The most bytes that one `read` returns, if that is limited.
    pub read_limit: Option<usize>,
}

pub struct FakeFile {
    path: String,
    position: Cell<usize>,
}

impl FakeSystem {
    pub fn add_file(&mut self, path: &str, content: &[u8]) -> &mut Node {
        let (inode, size) = (self.nodes.len() as u64 + 1, content.len() as u64);
        let identity = Identity { inode, size, modified: [1000, 0], changed: [2000, 7] };
        let status = Status { identity, device: DEVICE, mode: S_IFREG | 0o644, owner: 0 };
        self.nodes.insert(path.into(), Node { status, content: content.into() });
        self.get_node(path)
    }

    pub fn add_directory(&mut self, path: &str) {
        self.add_file(path, b"").status.mode = S_IFDIR | 0o755;
    }

    pub fn get_node(&mut self, path: &str) -> &mut Node {
        self.nodes.get_mut(path).expect("the test has added it")
    }

    fn resolve_path(&self, path: &CStr) -> Result<String> {
        let path: String =
            match path.to_str().unwrap().trim_end_matches("/.").trim_end_matches('/') {
                "." => self.working_directory,
                path => path.strip_suffix("/..").map_or(path, |it| it.rsplit_once('/').unwrap().0),
            }
            .into();
        if self.nodes.contains_key(&path) { Ok(path) } else { Err(ENOENT) }
    }
}

fn copy_into<'a>(buffer: &'a mut [u8], bytes: &[u8]) -> &'a mut [u8] {
    let length = bytes.len().min(buffer.len());
    buffer[..length].copy_from_slice(&bytes[..length]);
    &mut buffer[..length]
}

impl Syscalls for &FakeSystem {
    type File = FakeFile;

    fn open(&self, path: &CStr) -> Result<FakeFile> {
        let path = self.resolve_path(path)?;
        let is_readable = self.nodes[&path].status.mode & 0o004 != 0;
        is_readable.then_some(FakeFile { path, position: Cell::new(0) }).ok_or(EACCES)
    }

    fn open_directory(&self, path: &CStr) -> Result<FakeFile> {
        self.open(path)
    }

    fn open_in(&self, directory: &FakeFile, name: &CStr) -> Result<FakeFile> {
        self.open(&CString::new([directory.path.as_bytes(), name.to_bytes()].join(&b'/')).unwrap())
    }

    fn stat_uncached(&self, path: &CStr) -> Result<UncachedStatus> {
        let identity = self.stat_path(path)?.identity;
        Ok(UncachedStatus { identity, link_count: 2, is_encrypted: false })
    }

    fn get_file_system_type(&self, path: &CStr) -> Result<FileSystemType> {
        self.resolve_path(path).map(|_| FileSystemType(EXT4_SUPER_MAGIC))
    }

    fn visit_names(&self, path: &CStr, mut visit: impl FnMut(&[u8]) -> bool) -> Result<bool> {
        let prefix = self.resolve_path(path)? + "/";
        let mut names = self.nodes.keys().filter_map(|it| it.strip_prefix(&prefix));
        Ok(names.all(|name| visit(name.as_bytes())))
    }

    fn check_readable(&self, path: &CStr) -> Result<()> {
        self.open(path).map(drop)
    }

    fn stat_file(&self, file: &FakeFile) -> Result<Status> {
        Ok(self.nodes[&file.path].status)
    }

    fn stat_path(&self, path: &CStr) -> Result<Status> {
        Ok(self.nodes[&self.resolve_path(path)?].status)
    }

    fn read<'a>(&self, file: &FakeFile, buffer: &'a mut [u8]) -> Result<&'a mut [u8]> {
        let rest = &self.nodes[&file.path].content[file.position.get()..];
        let bytes =
            copy_into(buffer, &rest[..rest.len().min(self.read_limit.unwrap_or(usize::MAX))]);
        file.position.update(|position| position + bytes.len());
        Ok(bytes)
    }

    fn get_read_capacity(&self) -> u64 {
        self.read_capacity
    }

    fn view_range<T>(
        &self,
        file: &FakeFile,
        offset: u64,
        length: u64,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        self.view_count.update(|count| count + 1);
        let rest = self.nodes[&file.path].content.get(offset as usize..).unwrap_or_default();
        Ok(consume(&rest[..rest.len().min(length as usize)]))
    }

    fn read_link<'a>(&self, path: &CStr, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        Ok(copy_into(buffer, &self.nodes[&self.resolve_path(path)?].content))
    }

    fn get_real_path<'a>(&self, file: &FakeFile, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        Ok(copy_into(buffer, file.path.as_bytes()))
    }

    fn get_working_directory<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        Ok(copy_into(buffer, self.working_directory.as_bytes()))
    }

    fn get_kernel_release<'a>(&self, buffer: &'a mut PathBuffer) -> Result<&'a [u8]> {
        Ok(copy_into(buffer, self.kernel_release.as_bytes()))
    }
}
