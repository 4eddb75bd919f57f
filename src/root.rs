//! `--root DIR`: the command runs inside the directory, so links resolve there and nothing outside
//! it can be written.
//!
//! The kernel resolves `DIR`, once, by `chdir`. Its text is never used again: a link such as
//! `/proc/PID/root` reads as `/`, whatever directory it leads to.

mod devices;
mod foreign;
mod namespace;
mod proc_directory;
mod profiles;
mod unsupported;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use forelink_engine::Target;
use forelink_format::name::SYSTEM_CACHE;
use forelink_trace::emulator::is_emulated;
use nix::unistd::chroot;

use self::proc_directory::TemporaryProc;
pub use self::profiles::Profiles;

#[derive(Args)]
pub struct Root {
    /// Work on the system in DIR instead of this one
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

/// Removes `/proc` again from a root that had none.
pub struct Entered {
    _temporary_proc: Option<TemporaryProc>,
}

impl Root {
    pub fn is_given(&self) -> bool {
        self.root.is_some()
    }

    /// Must be called while there is only one thread. In a root for another processor, an emulated
    /// forelink does the whole command, and this does not return.
    pub fn enter(&self) -> Result<Entered> {
        Ok(self.enter_with_profiles(&Profiles::default())?.0)
    }

    /// The same, and returns the machines that `profiles` describes.
    pub fn enter_with_profiles(&self, profiles: &Profiles) -> Result<(Entered, Vec<Target>)> {
        self.enter_and_parse(profiles, false)
    }

    /// The same for a command that runs the root's programs.
    pub fn enter_for_workload(&self, profiles: &Profiles) -> Result<(Entered, Vec<Target>)> {
        self.enter_and_parse(profiles, true)
    }

    fn enter_and_parse(
        &self,
        profiles: &Profiles,
        mounts_devices: bool,
    ) -> Result<(Entered, Vec<Target>)> {
        let contents = profiles.read_files()?;
        let entered = match &self.root {
            Some(root) => enter_any_root(root, &contents, mounts_devices)?,
            None => Entered { _temporary_proc: None },
        };
        Ok((entered, profiles.parse(&contents)?))
    }
}

fn enter_any_root(root: &Path, profiles: &[Vec<u8>], mounts_devices: bool) -> Result<Entered> {
    let describe_failure = || format!("cannot enter {}", root.display());
    // An emulated forelink was started inside the root, and writes at other paths.
    if is_emulated() {
        ensure_no_link_leaves_root().with_context(describe_failure)?;
        return Ok(Entered { _temporary_proc: None });
    }
    let tools = foreign::Tools::find();
    let entered = enter(root, mounts_devices).with_context(describe_failure)?;
    if !foreign::is_aarch64_root() {
        unsupported::ensure_supported_root()
            .with_context(|| format!("cannot work on {}", root.display()))?;
        return Ok(entered);
    }
    let status = tools.and_then(|tools| tools.repeat_command(profiles));
    drop(entered);
    let status = status.with_context(|| format!("{} is an aarch64 system", root.display()))?;
    std::process::exit(status.into())
}

fn enter(root: &Path, mounts_devices: bool) -> Result<Entered> {
    std::env::set_current_dir(root)?;
    namespace::enter_private_namespace()?;
    let entered = Entered { _temporary_proc: proc_directory::mount_proc()? };
    if mounts_devices {
        devices::mount_devices().context("cannot mount /dev in it")?;
    }
    chroot(".")?;
    ensure_no_link_leaves_root()?;
    // These describe the machine that builds the image, not the one that will run it.
    let is_ours = |name: &std::ffi::OsString| {
        name == forelink_format::name::CACHE_VARIABLE
            || forelink_check::start::is_loader_variable(name.as_encoded_bytes())
    };
    for name in std::env::vars_os().map(|(name, _)| name).filter(is_ours).collect::<Vec<_>>() {
        // SAFETY: there is only one thread, or `unshare` would have failed.
        unsafe { std::env::remove_var(name) };
    }
    Ok(entered)
}

/// Refuses a root in which a path that forelink writes has a link such as `/proc/1/root/var`.
/// There the kernel arrives at another file than the text of the link does.
fn ensure_no_link_leaves_root() -> Result<()> {
    let get_identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let mut paths = forelink_install::list_written_paths();
    paths.push(Path::new(SYSTEM_CACHE).join("recipes"));
    // In sorted order the link precedes the paths below it.
    for ancestor in paths.iter().flat_map(|path| path.ancestors()).collect::<BTreeSet<_>>() {
        let by_text = || ancestor.canonicalize().ok().and_then(|it| get_identity(&it));
        // A concurrent command can create or remove a directory between the two look-ups.
        let leads_out = |identity| Some(identity) != by_text();
        ensure!(
            !(ancestor.is_symlink() && get_identity(ancestor).is_some_and(leads_out)),
            "its {} is a link that leads out of it; replace that link with a directory",
            ancestor.display()
        );
    }
    Ok(())
}
