//! A root for aarch64 on another machine: the aarch64 build of forelink does the work, under qemu-user.
//!
//! It is that build which holds the runtime for the root, and which knows the root's loader. Both
//! tools must be static, since the root has none of this machine's libraries.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use forelink_check::system::interpreter;
use forelink_format::elf;
use forelink_record::find_command;
use forelink_trace::emulator::{EMULATOR, MOUNT_POINT};
use nix::mount::{MsFlags, mount};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

const LOADER: &str = "/lib/ld-linux-aarch64.so.1";
const FORELINK: &str = "forelink-aarch64";

/// For a root that has been entered. One that also has this machine's loader counts as native.
pub fn is_aarch64_root() -> bool {
    let exists = |path| fs::symlink_metadata(path).is_ok();
    exists(LOADER) && !exists(interpreter())
}

/// Opened before the root is entered.
pub struct Tools {
    qemu: File,
    forelink: File,
}

impl Tools {
    pub fn find() -> Result<Tools> {
        let in_path = |name: &str| find_command(name.as_ref());
        let beside = std::env::current_exe().ok().map(|own| own.with_file_name(FORELINK));
        Ok(Tools {
            qemu: first_static([in_path("qemu-aarch64-static"), in_path("qemu-aarch64")]).context(
                "that needs a statically linked qemu-aarch64-static or qemu-aarch64 in PATH",
            )?,
            forelink: first_static([beside, in_path(FORELINK)]).with_context(|| {
                format!(
                    "that needs forelink's aarch64 build as {FORELINK}, beside forelink or in PATH"
                )
            })?,
        })
    }

    /// Runs this process's command line in the entered root, and returns its status.
    pub fn repeat_command(self, profiles: &[Vec<u8>]) -> Result<u8> {
        mount(Some("tmpfs"), MOUNT_POINT, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))
            .context("cannot mount a file system for qemu")?;
        let forelink = Path::new(MOUNT_POINT).join("forelink");
        for (mut tool, path) in [(self.qemu, Path::new(EMULATOR)), (self.forelink, &forelink)] {
            io::copy(
                &mut tool,
                &mut File::options().write(true).create_new(true).mode(0o700).open(path)?,
            )?;
        }
        for (index, json) in profiles.iter().enumerate() {
            fs::write(super::profiles::get_handover_path(index), json)?;
        }
        let mut command = Command::new(EMULATOR);
        // A plain processor is the fastest to emulate.
        command
            .args(["-cpu", "cortex-a53", "-L", "/"])
            .arg(forelink)
            .args(std::env::args_os().skip(1));
        // With the allocator of GLib before 2.76, a threaded program can hang qemu when it forks.
        command.env("G_SLICE", "always-malloc");
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(forelink_trace::shell_status(command.status().context("cannot start qemu")?))
    }
}

fn first_static(candidates: [Option<PathBuf>; 2]) -> Option<File> {
    #[repr(align(8))]
    struct Start([u8; 4096]);
    candidates.into_iter().flatten().find_map(|path| {
        let (file, mut start) = (File::open(path).ok()?, Start([0; 4096]));
        file.read_exact_at(&mut start.0, 0).ok()?;
        elf::find(elf::headers(&start.0)?.1, elf::PT_INTERP).is_none().then_some(file)
    })
}
