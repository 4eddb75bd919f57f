//! Reads `/proc/PID`. Names there are arbitrary bytes, and nothing here accesses a named file.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::Pid;
use procfs_core::FromBufRead;
use procfs_core::process::{MMapPath, MemoryMap, MemoryMaps};

/// The mappings of `pid`, with the exact path of each mapped file.
pub fn read_maps(pid: Pid) -> Result<Vec<MemoryMap>> {
    let text = fs::read(format!("/proc/{pid}/maps"))?;
    // The parser takes only UTF-8, trims names and rejects some, so it gets no path.
    let (mut fields, mut paths) = (Vec::with_capacity(text.len()), Vec::new());
    for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        let name = line.splitn(6, |&byte| byte == b' ').nth(5).unwrap_or_default();
        let path = Some(name.trim_ascii_start()).filter(|name| name.starts_with(b"/"));
        let path = path.filter(|path| !is_shared_memory_segment(path));
        let prefix = &line[..line.len() - path.map_or(0, <[u8]>::len)];
        fields.extend(String::from_utf8_lossy(prefix).bytes().chain([b'\n']));
        paths.push(path);
    }
    let mut maps = MemoryMaps::from_buf_read(&fields[..])?.0;
    for (map, path) in maps.iter_mut().zip(paths) {
        let Some(path) = path else { continue };
        // The kernel writes a newline as `\012`, and does not escape a backslash.
        let (start, end) = map.address;
        let read_link = || fs::read_link(format!("/proc/{pid}/map_files/{start:x}-{end:x}")).ok();
        let exact_path = path.contains(&b'\\').then(read_link).flatten();
        map.pathname = MMapPath::Path(exact_path.unwrap_or_else(|| OsStr::from_bytes(path).into()));
    }
    Ok(maps)
}

fn is_shared_memory_segment(path: &[u8]) -> bool {
    let key = path.strip_prefix(b"/SYSV").and_then(|rest| rest.strip_suffix(b" (deleted)"));
    key.is_some_and(|key| key.len() == 8 && key.iter().all(u8::is_ascii_hexdigit))
}

/// The content of `/proc/PID/status`.
pub struct ThreadStatus(String);

impl ThreadStatus {
    pub fn read(pid: Pid) -> Result<ThreadStatus> {
        let path = format!("/proc/{pid}/status");
        let text = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        Ok(ThreadStatus(String::from_utf8_lossy(&text).into()))
    }

    fn parse_field(&self, name: &str, radix: u32) -> Result<u64> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        let value =
            value.and_then(|value| u64::from_str_radix(value.split('\t').next()?, radix).ok());
        value.with_context(|| format!("/proc/PID/status has no valid field {name}"))
    }

    /// A set of signals or capabilities, such as `SigBlk` or `CapEff`.
    pub fn get_mask(&self, name: &str) -> Result<u64> {
        self.parse_field(name, 16)
    }

    /// Returns the real user id.
    pub fn get_user(&self) -> Result<u32> {
        Ok(self.parse_field("Uid", 10)? as u32)
    }

    pub fn is_traced(&self) -> Result<bool> {
        Ok(self.parse_field("TracerPid", 10)? != 0)
    }

    pub fn get_parent(&self) -> Result<Pid> {
        Ok(Pid::from_raw(self.parse_field("PPid", 10)? as i32))
    }
}

/// What `descriptor` of `pid` refers to: a path, or a name such as `socket:[123]`.
pub(crate) fn read_descriptor_target(pid: Pid, descriptor: i32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()
}

pub(crate) fn is_socket(pid: Pid, descriptor: i32) -> bool {
    read_descriptor_target(pid, descriptor)
        .is_some_and(|target| target.as_os_str().as_bytes().starts_with(b"socket:"))
}

/// The open descriptors of `pid`, other than the three standard ones.
pub(crate) fn list_extra_descriptors(pid: Pid) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    descriptors.filter(|&descriptor| descriptor > libc::STDERR_FILENO).collect()
}
