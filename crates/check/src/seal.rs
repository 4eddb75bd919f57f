//! Sealed snapshots, which are valid whatever inode numbers and times an image's packer assigns.
//!
//! No identifier that is known when an image is built proves a file's content, so a seal is
//! declared trust. The sealed snapshot's own file delimits that trust: it covers the files on the
//! same device and overlay layer that are no newer than itself. Of those a start compares only the
//! size and a prefix that holds the build id. It hashes every other file.

use core::ffi::CStr;

use forelink_format::name::{SNAPSHOT_SUFFIX, TARGET_SUFFIX};
use forelink_format::{File, Reason, digest};
use zerocopy::IntoBytes;

use crate::lookup::{Entry, ProgramDirectory};
use crate::start::Start;
use crate::system::{PathBuffer, Status, Syscalls};

/// With `xino`, overlayfs reports one device, and keeps the layer in the inode number: just above
/// this bit if all layers have 32-bit inode numbers, and otherwise in the highest bits.
const LAYER_SHIFT: u32 = 32;
const READ_SIZE: usize = 4096;

/// Whether the sealed snapshot whose file has the status `seal` covers the file with `status`.
pub(crate) fn is_covered(seal: &Status, status: &Status) -> bool {
    let (sealed, live) = (&seal.identity, &status.identity);
    seal.device == status.device
        && sealed.inode >> LAYER_SHIFT == live.inode >> LAYER_SHIFT
        && live.modified <= sealed.modified
        && live.changed <= sealed.changed
}

/// Returns the digest of the first `length` bytes of `file`, which has just been opened.
// Not inlined, so that only sealed starts touch the buffer's page of stack.
#[inline(never)]
pub fn digest_prefix<System: Syscalls>(
    system: &System,
    file: &System::File,
    length: u64,
) -> Option<u64> {
    let mut buffer = [0; READ_SIZE];
    (0..length as usize).step_by(READ_SIZE).try_fold(0, |sum, offset| {
        let unused = buffer.get_mut(..READ_SIZE.min(length as usize - offset))?;
        Some(digest(system.read(file, unused).ok()?, sum))
    })
}

/// ld.so maps two paths once if they lead to one inode, and packing can split or create hard links.
/// Returns whether `file` shares its inode with the same `earlier` files as when it was sealed.
pub(crate) fn has_same_links(
    system: &impl Syscalls,
    earlier: &[File],
    file: &File,
    status: &Status,
    text: &[u8],
) -> bool {
    let is_duplicate =
        |it: &&File| it.identity.inode != 0 && it.identity.size == file.identity.size;
    file.identity.inode == 0
        || earlier.iter().filter(is_duplicate).all(|other| {
            let live = system.stat_path(other.path.string(text));
            let was_same_file = other.identity.inode == file.identity.inode;
            live.is_ok_and(|live| live.is_same_file(status) == was_same_file)
        })
}

/// Names a sealed snapshot. `variant` is from [`Start::get_sealed_variant`]. `target_index` is for
/// a start that this alone does not identify.
pub fn get_sealed_name(variant: u64, target_index: Option<u64>) -> u64 {
    target_index.map_or(variant, |index| digest(index.as_bytes(), variant))
}

impl ProgramDirectory<'_> {
    pub(crate) fn open_sealed_snapshot<'a, File>(
        &self,
        system: &impl Syscalls<File = File>,
        start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone, File>,
    ) -> Result<Entry<File>, Reason> {
        let variant = start.get_sealed_variant();
        match self.open_entry(system, variant, SNAPSHOT_SUFFIX) {
            Err(Reason::NotPrepared) => {}
            entry => return entry,
        }
        for name in (0..).map(|index| get_sealed_name(variant, Some(index))) {
            let target = self.open_entry(system, name, TARGET_SUFFIX)?;
            if matches_target(system, &target.file, start) == Some(true) {
                return self.open_entry(system, name, SNAPSHOT_SUFFIX);
            }
        }
        Err(Reason::NotPrepared)
    }
}

/// A target file holds three C strings: the program's path, the working directory, and the
/// program's real path. The last two are empty unless ld.so reads them.
#[inline(never)]
fn matches_target<'a, File>(
    system: &impl Syscalls<File = File>,
    target: &File,
    start: &Start<'_, impl Iterator<Item = &'a [u8]> + Clone, File>,
) -> Option<bool> {
    let mut buffer: PathBuffer = [0; _];
    let strings = system.read(target, &mut buffer).ok()?.split_inclusive(|&byte| byte == 0);
    let mut strings = strings.map(|string| CStr::from_bytes_with_nul(string).unwrap_or_default());
    let (program, directory, real_path) = (strings.next()?, strings.next()?, strings.next()?);
    let stat_path = |path| system.stat_path(path).ok();
    Some(
        stat_path(program)?.is_same_file(&start.program)
            && (directory.is_empty() || stat_path(directory)?.is_same_file(&stat_path(c".")?))
            && (real_path.is_empty()
                || start.get_real_path(system, &mut [0; _]) == Ok(real_path.to_bytes())),
    )
}
