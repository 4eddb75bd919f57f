//! A simulated network file system: a read-only FUSE view of a directory, in which each request to
//! the server is delayed and counted.
//!
//! A new mount is a cold client. It then caches names (absent ones too), attributes and pages, and
//! asks the server at each `open`, as an NFS client does.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use anyhow::{Context, Result};
use fuser::*;
use nix::mount::{MntFlags, umount2};

use crate::Traffic;

/// Each request in flight holds a thread.
const THREAD_COUNT: u16 = 64;
const CACHE_TIMEOUT: Duration = Duration::from_secs(60);

/// A mounted view. Dropping it unmounts it.
pub struct Share {
    mount_point: PathBuf,
    traffic: Arc<Mutex<Traffic>>,
    _session: BackgroundSession,
}

impl Share {
    /// Moves the calling thread to a private mount namespace, and mounts a view of `source` there.
    /// Each request takes `latency`, and a nanosecond for each byte.
    pub fn mount(source: &Path, mount_point: &Path, latency: Duration) -> Result<Share> {
        let root =
            File::open(source).with_context(|| format!("cannot open {}", source.display()))?;
        crate::enter_private_namespace()?;
        let traffic = Arc::<Mutex<Traffic>>::default();
        // This path still leads to `source` once the mount covers it.
        let root_path = format!("/proc/self/fd/{}/.", root.as_raw_fd()).into();
        let server = ShareServer {
            paths: HashMap::from([(INodeNo::ROOT, root_path)]).into(),
            open_files: Default::default(),
            latency,
            traffic: traffic.clone(),
            _root: root,
        };
        let mut config = Config::default();
        (config.mount_options, config.acl) = (vec![MountOption::RO], SessionACL::All);
        config.n_threads = Some(THREAD_COUNT.into());
        let session = spawn_mount(server, mount_point, &config)
            .with_context(|| format!("cannot mount FUSE at {}", mount_point.display()))?;
        Ok(Share { mount_point: mount_point.to_owned(), traffic, _session: session })
    }

    /// Waits until read-ahead has ended.
    pub fn get_traffic(&self) -> Traffic {
        loop {
            let request_count = self.traffic.lock().unwrap().requests;
            thread::sleep(Duration::from_millis(20));
            let traffic = *self.traffic.lock().unwrap();
            if traffic.requests == request_count {
                return traffic;
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let _ = umount2(&self.mount_point, MntFlags::MNT_DETACH);
    }
}

struct ShareServer {
    /// A node's number is its inode number in the source.
    paths: Mutex<HashMap<INodeNo, PathBuf>>,
    open_files: Mutex<HashMap<u64, Arc<File>>>,
    latency: Duration,
    traffic: Arc<Mutex<Traffic>>,
    _root: File,
}

impl ShareServer {
    /// Counts and delays one request, and returns the path of `node`.
    fn receive_request(&self, node: INodeNo, byte_count: u64) -> PathBuf {
        {
            let mut traffic = self.traffic.lock().unwrap();
            traffic.requests += 1;
            traffic.bytes += byte_count;
        }
        crate::sleep_precisely(self.latency + Duration::from_nanos(byte_count));
        self.paths.lock().unwrap()[&node].clone()
    }
}

fn convert_status(status: &Metadata) -> FileAttr {
    let convert_time = |seconds: i64, nanoseconds: i64| {
        UNIX_EPOCH + Duration::new(seconds as u64, nanoseconds as u32)
    };
    FileAttr {
        ino: INodeNo(status.ino()),
        size: status.len(),
        blocks: status.blocks(),
        atime: convert_time(status.atime(), status.atime_nsec()),
        mtime: convert_time(status.mtime(), status.mtime_nsec()),
        ctime: convert_time(status.ctime(), status.ctime_nsec()),
        crtime: UNIX_EPOCH,
        kind: FileType::from_std(status.file_type()).unwrap_or(FileType::RegularFile),
        perm: status.mode() as u16 & 0o7777,
        nlink: status.nlink() as u32,
        uid: status.uid(),
        gid: status.gid(),
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl Filesystem for ShareServer {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.set_max_background(THREAD_COUNT).expect("it is not zero");
        config.set_congestion_threshold(THREAD_COUNT).expect("it is not zero");
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let directory = self.receive_request(parent, 0);
        let attributes = match directory.join(name).symlink_metadata() {
            Ok(status) => {
                self.paths.lock().unwrap().insert(INodeNo(status.ino()), directory.join(name));
                convert_status(&status)
            }
            // Node zero lets the kernel cache the absence.
            Err(error) => match (error.kind(), directory.metadata()) {
                (io::ErrorKind::NotFound, Ok(status)) => {
                    FileAttr { ino: INodeNo(0), ..convert_status(&status) }
                }
                _ => return reply.error(error.into()),
            },
        };
        reply.entry(&CACHE_TIMEOUT, &attributes, Generation(0));
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.receive_request(node, 0).symlink_metadata() {
            Ok(status) => reply.attr(&CACHE_TIMEOUT, &convert_status(&status)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        match self.receive_request(node, 0).read_link() {
            Ok(target) => reply.data(target.as_os_str().as_bytes()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn open(&self, _: &Request, node: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match File::open(self.receive_request(node, 0)) {
            Ok(file) => {
                let handle = file.as_raw_fd() as u64;
                self.open_files.lock().unwrap().insert(handle, file.into());
                reply.opened(
                    FileHandle(handle),
                    FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH,
                );
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.receive_request(node, size.into());
        let file = self.open_files.lock().unwrap()[&handle.0].clone();
        let mut data = vec![0; size as usize];
        match file.read_at(&mut data, offset) {
            Ok(length) => reply.data(&data[..length]),
            Err(error) => reply.error(error.into()),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.open_files.lock().unwrap().remove(&handle.0);
        reply.ok();
    }

    fn readdir(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let add_entries = |reply: &mut ReplyDirectory| {
            let entries = fs::read_dir(self.receive_request(node, 0))?;
            for (next_offset, entry) in (1..).zip(entries).skip(offset as usize) {
                let entry = entry?;
                let kind = FileType::from_std(entry.file_type()?).unwrap_or(FileType::RegularFile);
                if reply.add(INodeNo(entry.ino()), next_offset, kind, entry.file_name()) {
                    break;
                }
            }
            io::Result::Ok(())
        };
        match add_entries(&mut reply) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error.into()),
        }
    }
}
