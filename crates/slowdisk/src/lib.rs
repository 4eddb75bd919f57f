//! A simulated slow storage device and network file system, for tests and benchmarks. It needs root.
//!
//! An image is served through FUSE, which delays and counts each read, to a loop device with
//! direct I/O, on which the real file system is mounted read-only. Every [`Disk`] is a new device
//! and a new mount, so it starts cold without touching the rest of the page cache. Counts repeat
//! within a few percent and times do not: tests check counts.

mod image;
mod model;
mod server;
mod share;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fuser::{BackgroundSession, Config, MountOption};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde::Serialize;
use tempfile::NamedTempFile;

pub use image::{FileSystem, make_image};
pub use model::Model;
pub use share::Share;

/// The kernel's usual read-ahead for a block device.
pub const DEFAULT_READ_AHEAD_KIB: u32 = 128;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub bytes: u64,
    pub requests: u64,
}

/// What one command cost.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Run {
    #[serde(flatten)]
    pub traffic: Traffic,
    pub seconds: f64,
    #[serde(skip)]
    pub status: ExitStatus,
}

/// A mounted image. Dropping it releases the mount, the device and the server, in that order.
pub struct Disk {
    mount_point: PathBuf,
    traffic: Arc<Mutex<Traffic>>,
    device: LoopDevice,
    _session: BackgroundSession,
    _served: NamedTempFile,
}

impl Disk {
    /// Moves the calling thread to a private mount namespace, and mounts `image` there.
    ///
    /// Only this thread, and what it starts afterwards, sees the mount.
    pub fn mount(image: &Path, at: &Path, model: Model, read_ahead_kib: u32) -> Result<Disk> {
        let file = File::open(image).with_context(|| format!("cannot open {}", image.display()))?;
        let mount_point =
            at.canonicalize().with_context(|| format!("cannot find {}", at.display()))?;
        enter_private_namespace()?;

        let traffic = Arc::<Mutex<Traffic>>::default();
        let server = server::Server {
            size: file.metadata()?.len(),
            image: file,
            schedule: model::Schedule::new(model, Instant::now()).into(),
            traffic: traffic.clone(),
        };
        let mut config = Config::default();
        config.mount_options = vec![MountOption::RO];
        config.n_threads = Some(server::THREADS.into());
        let served = NamedTempFile::new()?;
        let session = fuser::spawn_mount(server, &served, &config).context("cannot mount FUSE")?;

        let device = LoopDevice::attach(served.path(), read_ahead_kib)?;
        let options = ["--no-mtab", "--read-only", "--types", "ext4,squashfs,erofs"];
        output_of(Command::new("mount").args(options).args([&device.path, &mount_point]))
            .with_context(|| format!("{} is no ext4, squashfs or erofs image", image.display()))?;
        Ok(Disk { mount_point, traffic, device, _session: session, _served: served })
    }

    /// All that has been asked for so far, mounting included. Read-ahead outlives the process that
    /// began it, so this waits until the device is idle.
    pub fn traffic(&self) -> Traffic {
        while self.device.is_busy() {
            std::thread::sleep(Duration::from_millis(1));
        }
        *self.traffic.lock().unwrap()
    }

    /// Runs `command`. One that reads nothing from the disk is an error: it measured a warm start.
    pub fn run(&self, command: &mut Command) -> Result<Run> {
        measure_command(command, || self.traffic())
    }
}

/// Runs `command`, and fails unless `get_traffic` shows a request of it.
pub fn measure_command(command: &mut Command, get_traffic: impl Fn() -> Traffic) -> Result<Run> {
    let (before, start) = (get_traffic(), Instant::now());
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), get_traffic());
    let traffic =
        Traffic { bytes: after.bytes - before.bytes, requests: after.requests - before.requests };
    ensure!(traffic.requests > 0, "{command:?} read nothing from the slow disk");
    Ok(Run { traffic, seconds, status })
}

fn enter_private_namespace() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace; run as root")?;
    let flags = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    Ok(mount(None::<&str>, "/", None::<&str>, flags, None::<&str>)?)
}

fn sleep_precisely(duration: Duration) {
    // The default slack of 50 µs would add a sixth to the eMMC's latency.
    let _ = nix::sys::prctl::set_timerslack(1);
    std::thread::sleep(duration);
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = umount2(&self.mount_point, MntFlags::MNT_DETACH);
    }
}

struct LoopDevice {
    path: PathBuf,
    /// Keeps the device ours until its read-ahead, which outlives it, has been put back.
    _open: File,
    read_ahead: (PathBuf, Vec<u8>),
}

impl LoopDevice {
    fn attach(file: &Path, read_ahead_kib: u32) -> Result<LoopDevice> {
        let options = ["--find", "--show", "--read-only", "--direct-io=on"];
        let path =
            PathBuf::from(output_of(Command::new("losetup").args(options).arg(file))?.trim());
        let name = path.file_name().context("losetup named no device")?;
        let setting = Path::new("/sys/block").join(name).join("queue/read_ahead_kb");
        let read_ahead = (setting.clone(), fs::read(&setting)?);
        let device = LoopDevice { _open: File::open(&path)?, path, read_ahead };
        // An open device is only marked: the kernel releases it after its last user, however we end.
        output_of(Command::new("losetup").arg("--detach").arg(&device.path))?;
        fs::write(setting, read_ahead_kib.to_string())?;
        Ok(device)
    }

    fn is_busy(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default();
        let counts = fs::read_to_string(Path::new("/sys/block").join(name).join("inflight"));
        counts.is_ok_and(|counts| counts.split_whitespace().any(|count| count != "0"))
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = fs::write(&self.read_ahead.0, &self.read_ahead.1);
    }
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
