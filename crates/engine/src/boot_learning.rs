//! The service that `learn --next-boot` installs: it records the boot, and stores the result as
//! `learn --boot` does.

use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result, bail, ensure};
use forelink_check::system::{Kernel, Syscalls};
use forelink_format::name::SYSTEM_CACHE;
use forelink_learn::{BootRecorder, BootRecording, TracedStart, WorkloadTrace};
use forelink_record::remove_linking_pages;
use nix::sys::signal::{SigSet, Signal};

use crate::context::Context;
use crate::learning::{LearnReport, list_program_names, prepare_start, store_trace};
use crate::session::{Session, lock};

/// systemd runs the programs in these directories before any unit.
const GENERATOR_DIRECTORIES: [&str; 2] = ["system-environment-generators", "system-generators"];
const SYSTEMD_DIRECTORIES: [&str; 3] = ["/etc/systemd", "/usr/local/lib/systemd", "/lib/systemd"];
const REMOVAL_INTERVAL: Duration = Duration::from_millis(10);

/// Records this boot for `duration`, and removes the unit. It needs no [`Context`], since the cache
/// may not be mounted yet.
pub fn record_boot(duration: Duration) -> Result<BootRecording> {
    // The unit could never be removed, so each boot would pay for a recording.
    if Kernel::UNRESTRICTED.get_file_system_type(c"/etc").is_ok_and(|it| it.is_read_only_image()) {
        notify_readiness()?;
        bail!("/etc is in a read-only image; learn a writable copy of this system");
    }
    let removal = thread::spawn(move || remove_unit_when_writable(duration));
    let recorder = forelink_install::mark_current_boot()
        .and_then(|()| BootRecorder::start(SYSTEM_CACHE.as_ref(), &list_generators()));
    // All other services wait for this, among them the one that makes the root writable.
    let recording = notify_readiness().and(recorder).and_then(|it| it.record(duration));
    removal.join().expect("the thread does not panic")?;
    // Creating it now could put files below a mount point.
    ensure!(
        Path::new(SYSTEM_CACHE).is_dir(),
        "{SYSTEM_CACHE} is not mounted yet; learn again with a longer --duration"
    );
    recording
}

/// Prepares the starts of `recording`, and adds them to the boot plan.
pub fn store_boot_recording(
    context: &mut Context,
    recording: BootRecording,
) -> Result<LearnReport> {
    let BootRecording { starts, warnings } = recording;
    context.observes_other_users = true;
    let program_names = list_program_names(context)?;
    let (session, mut trace) = (Session::new(context, &context.store), WorkloadTrace::default());
    for (mut key, mut profile) in starts {
        key.program = program_names.get(&key.program).cloned().unwrap_or(key.program);
        let preparation = prepare_start(&session, &key);
        // A failure only leaves the plan larger.
        let _ = context.find_recipe_loader(&context.store, &key).and_then(|loader| {
            remove_linking_pages(context.store.path(), &key, &loader, &mut profile)
        });
        let is_same = |other: &&mut TracedStart| {
            other.preparation.id == preparation.id && other.key.program == key.program
        };
        match trace.starts.iter_mut().find(is_same) {
            Some(other) => other.profile.merge(&profile),
            None => trace.starts.push(TracedStart { key, preparation, profile }),
        }
    }
    let released_files = std::mem::take(&mut *lock(&session.released_files));
    let mut learned = store_trace(context, trace, released_files, true)?;
    let unit_warning = forelink_install::install_prefetch_unit()
        .unwrap_or_else(|error| Some(format!("no boot reads the boot plan: {error:#}")));
    learned.report.warnings.extend(warnings.into_iter().chain(unit_warning));
    Ok(learned)
}

/// See sd_notify(3).
fn notify_readiness() -> Result<()> {
    let socket = std::env::var_os("NOTIFY_SOCKET").context("NOTIFY_SOCKET is not set")?;
    UnixDatagram::unbound()?.send_to(b"READY=1", socket).context("cannot notify systemd")?;
    Ok(())
}

fn list_generators() -> Vec<PathBuf> {
    let directories = GENERATOR_DIRECTORIES
        .iter()
        .flat_map(|name| SYSTEMD_DIRECTORIES.map(|parent| format!("{parent}/{name}")));
    let entries = directories.flat_map(fs::read_dir).flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Removes the unit at the first moment at which that is possible, so that the next boot is not
/// learned even if this one crashes.
fn remove_unit_when_writable(timeout: Duration) -> Result<()> {
    SigSet::from(Signal::SIGTERM).thread_block()?;
    let start = Instant::now();
    loop {
        match forelink_install::remove_learning_unit() {
            Err(error) if forelink_install::is_read_only_error(&error) => {
                if start.elapsed() >= timeout {
                    return Err(error
                        .context("/etc stayed read-only; learn a writable copy of this system"));
                }
                thread::sleep(REMOVAL_INTERVAL);
            }
            result => return result.map(drop),
        }
    }
}
