//! Lowers the kernel's read-ahead while a boot is recorded. With the usual 128 KiB, most of the
//! pages in the page cache would never have been used.

use std::fs;
use std::path::PathBuf;

/// A page plan fills gaps of this size anyway, and it halves the requests of the recorded boot.
const RECORDING_KIB: u32 = 8;

/// Restores each device's setting when it is dropped. A reboot does that too.
pub(super) struct ReadAheadGuard(Vec<(PathBuf, u32)>);

impl ReadAheadGuard {
    /// A device that cannot be changed only makes the plans larger.
    pub fn lower_all() -> ReadAheadGuard {
        let lower = |device: fs::DirEntry| {
            let path = device.path().join("read_ahead_kb");
            let original_kib = read_setting(&path).filter(|&kib| kib > RECORDING_KIB)?;
            fs::write(&path, RECORDING_KIB.to_string()).ok()?;
            Some((path, original_kib))
        };
        let devices = fs::read_dir("/sys/class/bdi").into_iter().flatten().flatten();
        ReadAheadGuard(devices.filter_map(lower).collect())
    }
}

impl Drop for ReadAheadGuard {
    fn drop(&mut self) {
        // A value that a udev rule or a service has set in the meantime stays.
        for (path, original_kib) in &self.0 {
            if read_setting(path) == Some(RECORDING_KIB) {
                let _ = fs::write(path, original_kib.to_string());
            }
        }
    }
}

fn read_setting(path: &std::path::Path) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
