//! What each type of file system guarantees about its directories, by the `f_type` of `statfs`.

use linux_raw_sys::general::*;

const LUSTRE_MAGIC: u32 = 0x0bd0_0bd0;
const GPFS_MAGIC: u32 = 0x4750_4653;
const BEEGFS_MAGIC: u32 = 0x1983_0326;
const PANFS_MAGIC: u32 = 0xaad7_aaea;
const ZFS_MAGIC: u32 = 0x2fc1_2fc1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSystemType(pub u32);

impl FileSystemType {
    /// Whether adding a name sets the directory's ctime. An NFS client's own cache of absent names
    /// relies on that. A merged overlayfs directory has the times of its top layer alone.
    pub fn updates_directory_times(self) -> bool {
        matches!(
            self.0,
            EXT4_SUPER_MAGIC
                | XFS_SUPER_MAGIC
                | BTRFS_SUPER_MAGIC
                | F2FS_SUPER_MAGIC
                | TMPFS_MAGIC
                | NFS_SUPER_MAGIC
        )
    }

    /// Whether a listing is current, and holds each name that a look-up finds. Neither is certain
    /// with FUSE, SMB or autofs.
    pub fn lists_all_names(self) -> bool {
        self.updates_directory_times()
            || matches!(
                self.0,
                OVERLAYFS_SUPER_MAGIC
                    | SQUASHFS_MAGIC
                    | EROFS_SUPER_MAGIC_V1
                    | ZFS_MAGIC
                    | LUSTRE_MAGIC
                    | GPFS_MAGIC
            )
    }

    pub fn is_read_only_image(self) -> bool {
        matches!(self.0, SQUASHFS_MAGIC | EROFS_SUPER_MAGIC_V1)
    }

    /// Whether a server answers its requests, so that each costs a round trip, and other machines
    /// can have it mounted too.
    pub fn is_remote(self) -> bool {
        matches!(
            self.0,
            NFS_SUPER_MAGIC
                | FUSE_SUPER_MAGIC
                | LUSTRE_MAGIC
                | GPFS_MAGIC
                | BEEGFS_MAGIC
                | PANFS_MAGIC
                | CEPH_SUPER_MAGIC
                | CIFS_SUPER_MAGIC
                | SMB2_SUPER_MAGIC
                | AFS_FS_MAGIC
                | V9FS_MAGIC
        )
    }
}
