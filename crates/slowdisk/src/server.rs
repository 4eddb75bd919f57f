//! A FUSE file system whose root is one file: the image, with each read delayed and counted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyOpen, Request,
};

use crate::Traffic;
use crate::model::Schedule;

/// Each request in flight holds a thread, so this must exceed every model's queue depth.
pub(crate) const THREADS: u16 = 32;

pub(crate) struct Server {
    pub(crate) image: File,
    pub(crate) size: u64,
    pub(crate) schedule: Mutex<Schedule>,
    pub(crate) traffic: Arc<Mutex<Traffic>>,
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.set_max_background(THREADS).expect("it is not zero");
        Ok(())
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let attributes = FileAttr {
            ino,
            size: self.size,
            blocks: self.size.div_ceil(512),
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o400,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(86400), &attributes);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes = self.size.saturating_sub(offset).min(size.into());
        let done = self.schedule.lock().unwrap().submit(Instant::now(), bytes);
        {
            let mut traffic = self.traffic.lock().unwrap();
            traffic.bytes += bytes;
            traffic.requests += 1;
        }
        let mut data = vec![0; bytes as usize];
        if self.image.read_exact_at(&mut data, offset).is_err() {
            return reply.error(Errno::EIO);
        }
        crate::sleep_precisely(done.saturating_duration_since(Instant::now()));
        reply.data(&data);
    }
}
