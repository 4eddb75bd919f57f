//! The systemd units that learn one boot, and that read the boot plan ahead in later boots.
//!
//! What this relies on in systemd:
//! - A drop-in in `service.d` applies to every service, unless the service's own drop-in directory
//!   has a file of the same name.
//! - A unit that is running continues after its files are removed.
//! - Each start of a service also starts the inactive units that `sysinit.target` wants. Only
//!   conditions keep such a unit from running in the middle of a boot, or twice.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forelink_format::name::SYSTEM_CACHE;

use crate::files::{
    create_public_directory, entry_exists, get_parent, replace_entry, replace_file, sync_parent,
};
use crate::link::{State, get_privilege_hint, state};

pub const LEARNING_UNIT: &str = "forelink-learn-boot.service";
const PREFETCH_UNIT: &str = "forelink-prefetch.service";
const PREFETCH_TEXT: &str = include_str!("../../../packaging/systemd/forelink-prefetch.service");
/// The first line of each unit that this module writes. Units without it belong to someone else.
const HEADER: &str = "# Written by `forelink learn --next-boot`. `forelink disable` removes it.\n";

const UNIT_DIRECTORY: &str = "/etc/systemd/system";
const VENDOR_UNIT_DIRECTORIES: [&str; 3] =
    ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const WANTS_DIRECTORY: &str = "sysinit.target.wants";
const DROP_IN_NAME: &str = "forelink-learn-boot.conf";
/// Exists while systemd runs; see sd_booted(3).
const BOOTED_DIRECTORY: &str = "/run/systemd/system";
/// Exists in a boot that is not to be learned, or not a second time.
pub(crate) const CURRENT_BOOT_MARKER: &str = "/run/forelink-learn-boot";
const EXECUTABLE_PATHS: [&str; 2] = ["/usr/bin/forelink", "/usr/local/bin/forelink"];

fn get_unit_path(name: &str) -> PathBuf {
    Path::new(UNIT_DIRECTORY).join(name)
}

fn get_link_path(unit: &str) -> PathBuf {
    get_unit_path(WANTS_DIRECTORY).join(unit)
}

/// Returns the link that starts the learning unit, the drop-in for all services, the drop-in that
/// exempts the unit from it, and the unit. Any suffix of this list is harmless by itself.
pub(crate) fn list_learning_paths() -> [PathBuf; 4] {
    [
        get_link_path(LEARNING_UNIT),
        get_unit_path("service.d").join(DROP_IN_NAME),
        get_unit_path(&format!("{LEARNING_UNIT}.d")).join(DROP_IN_NAME),
        get_unit_path(LEARNING_UNIT),
    ]
}

/// Arranges that the next boot runs `forelink learn --record-boot` for `duration`.
pub fn schedule_boot_learning(duration: Duration) -> Result<()> {
    let is_booted = Path::new(BOOTED_DIRECTORY).is_dir();
    ensure!(
        is_booted || fs::canonicalize("/sbin/init").is_ok_and(|it| it.ends_with("systemd")),
        "--next-boot needs systemd, and /sbin/init is not systemd; with another init, run the \
         start-up script once as `forelink learn --boot -- SCRIPT`"
    );
    ensure!(
        state() != State::Disabled,
        "forelink is not enabled, so no boot would use what is learned; run `forelink enable` first"
    );
    let [link, shared_drop_in, own_drop_in, unit] = list_learning_paths();
    for path in [&shared_drop_in, &own_drop_in, &unit] {
        ensure!(
            !entry_exists(path) || is_own_file(path),
            "{} exists and was not written by forelink; remove it first",
            path.display()
        );
    }
    let unit_text = format!(
        "[Unit]
Description=Learn which programs and files this boot uses
Documentation=man:forelink-learn(1)
DefaultDependencies=no
ConditionPathExists={link}
ConditionPathExists=!{CURRENT_BOOT_MARKER}
Conflicts=shutdown.target
Before=shutdown.target

[Service]
Type=notify
TimeoutStartSec=30
ExecStart={executable} learn --record-boot --duration {milliseconds}ms
",
        link = link.display(),
        executable = find_executable()?,
        milliseconds = duration.as_millis().max(1),
    );
    let write_files = || {
        if is_booted {
            mark_current_boot()?;
        }
        // The recorder tells by this directory that the cache's file system is mounted.
        if !Path::new(SYSTEM_CACHE).is_dir() {
            create_public_directory(SYSTEM_CACHE.as_ref())?;
        }
        write_unit_file(&unit, &unit_text)?;
        write_unit_file(&own_drop_in, "")?;
        write_unit_file(&shared_drop_in, &format!("[Unit]\nAfter={LEARNING_UNIT}\n"))?;
        enable_unit(LEARNING_UNIT)
    };
    write_files()
        .inspect_err(|_| drop(remove_learning_unit()))
        .with_context(|| format!("cannot install {LEARNING_UNIT}{}", get_privilege_hint()))
}

/// Returns the path of a forelink that the earliest services can run.
fn find_executable() -> Result<&'static str> {
    // On overlayfs, only directories have the device number of their mount.
    let get_device = |directory: &Path| fs::metadata(directory).ok().map(|status| status.dev());
    let is_usable = |path: &&str| {
        // A release that lacks the unit's name would fail in each boot, and never remove the unit.
        fs::read(path).is_ok_and(|it| memchr::memmem::find(&it, LEARNING_UNIT.as_bytes()).is_some())
            && fs::metadata(path).is_ok_and(|status| status.mode() & 0o111 != 0)
            && fs::canonicalize(path).is_ok_and(|real_path| {
                let early_devices = ["/", "/usr"].map(|it| get_device(it.as_ref()));
                [path.as_ref(), &*real_path]
                    .iter()
                    .all(|it| early_devices.contains(&get_device(get_parent(it))))
            })
    };
    EXECUTABLE_PATHS.into_iter().find(is_usable).with_context(|| {
        format!(
            "the boot needs this release of forelink at {}, on the file system of / or /usr; \
             install it there",
            EXECUTABLE_PATHS.join(" or ")
        )
    })
}

fn write_unit_file(path: &Path, text: &str) -> Result<()> {
    create_parent(path)?;
    replace_file(path, format!("{HEADER}{text}").as_bytes())
}

fn enable_unit(name: &str) -> Result<()> {
    let link = get_link_path(name);
    create_parent(&link)?;
    replace_entry(&link, |temporary_path| Ok(symlink(get_unit_path(name), temporary_path)?))
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = get_parent(path);
    if parent.is_dir() { Ok(()) } else { create_public_directory(parent) }
}

/// Keeps the learning unit from starting again before the next boot.
pub fn mark_current_boot() -> Result<()> {
    fs::write(CURRENT_BOOT_MARKER, "").context(format!("cannot write {CURRENT_BOOT_MARKER}"))
}

/// Durably removes the learning unit's files. Returns whether the next boot would have been learned.
pub fn remove_learning_unit() -> Result<bool> {
    let [link, files @ ..] = list_learning_paths();
    let is_foreign_unit = link.exists() && !is_own_file(&link);
    let was_scheduled = entry_exists(&link) && !is_foreign_unit;
    if was_scheduled {
        remove_unit_file(&link)?;
    }
    files.iter().filter(|path| is_own_file(path)).try_for_each(|path| remove_unit_file(path))?;
    Ok(was_scheduled)
}

/// Also removes a directory below [`UNIT_DIRECTORY`] that becomes empty.
fn remove_unit_file(path: &Path) -> Result<()> {
    if !entry_exists(path) {
        return Ok(());
    }
    let removed = fs::remove_file(path).and_then(|()| sync_parent(path));
    removed.with_context(|| format!("cannot remove {}{}", path.display(), get_privilege_hint()))?;
    if get_parent(path) != Path::new(UNIT_DIRECTORY) {
        // This fails if the directory holds other files.
        let _ = fs::remove_dir(get_parent(path));
    }
    Ok(())
}

/// Undoes [`schedule_boot_learning`], and stops the unit if it runs. Returns whether either applied.
pub fn cancel_boot_learning() -> Result<bool> {
    let was_scheduled = remove_learning_unit()?;
    if !entry_exists(CURRENT_BOOT_MARKER.as_ref()) {
        return Ok(was_scheduled);
    }
    let run_systemctl = |verb| {
        let status = Command::new("systemctl").args(["--quiet", verb, LEARNING_UNIT]).status();
        match status {
            // A tree under --root can have the marker and no systemd.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            status => status.map(|status| status.success()).context("cannot run systemctl"),
        }
    };
    let is_running = run_systemctl("is-active")?;
    ensure!(!is_running || run_systemctl("stop")?, "`systemctl stop {LEARNING_UNIT}` failed");
    remove_unit_file(CURRENT_BOOT_MARKER.as_ref())?;
    Ok(was_scheduled || is_running)
}

fn is_own_file(path: &Path) -> bool {
    fs::read(path).is_ok_and(|text| text.starts_with(HEADER.as_bytes()))
}

fn has_own_prefetch_unit() -> bool {
    is_own_file(&get_unit_path(PREFETCH_UNIT))
}

/// Installs and enables the unit that replays the boot plan, unless the package or the
/// administrator has supplied one. Returns a warning if theirs is not enabled.
pub fn install_prefetch_unit() -> Result<Option<String>> {
    let has_unit = |directory: &str| entry_exists(&Path::new(directory).join(PREFETCH_UNIT));
    if VENDOR_UNIT_DIRECTORIES.into_iter().any(has_unit)
        || (has_unit(UNIT_DIRECTORY) && !has_own_prefetch_unit())
    {
        let warning =
            format!("no boot reads the boot plan until `systemctl enable {PREFETCH_UNIT}`");
        return Ok(Some(warning).filter(|_| !entry_exists(&get_link_path(PREFETCH_UNIT))));
    }
    let text = PREFETCH_TEXT.replace(EXECUTABLE_PATHS[0], find_executable()?);
    write_unit_file(&get_unit_path(PREFETCH_UNIT), &text)?;
    enable_unit(PREFETCH_UNIT).map(|()| None)
}

/// Removes all that this module has written.
pub fn remove_units() -> Result<()> {
    cancel_boot_learning()?;
    if has_own_prefetch_unit() {
        remove_unit_file(&get_link_path(PREFETCH_UNIT))?;
        remove_unit_file(&get_unit_path(PREFETCH_UNIT))?;
    }
    Ok(())
}

/// Returns whether `error` comes from a file system that is still mounted read-only.
pub fn is_read_only_error(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == ErrorKind::ReadOnlyFilesystem)
}
