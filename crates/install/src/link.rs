//! Points the system's loader path at the copy, and back.
//!
//! What was at the loader path, link or file, is kept beside it under a second name. Each change
//! takes effect in one `rename`, so the system has a working loader at every moment, and running
//! either command again finishes what an interrupted one began.
//!
//! An upgrade of glibc may put its own loader back, and `refresh` then enables again. A dpkg
//! diversion would prevent that, but Debian 13's libc6 has one of its own for this path, and refuses
//! to be installed beside another.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forelink_check::system::{Kernel, Syscalls, interpreter};
use forelink_format::{Settings, StatCall, elf};
use forelink_trace::emulator;
use serde::{Deserialize, Serialize};

use crate::files::{self, entry_exists, get_parent, remove_if_present};
use crate::paths::{Paths, STATE_DIRECTORY};
use crate::units::{CURRENT_BOOT_MARKER, list_learning_paths};
use crate::{apparmor, copy, image};

const RECORD_FORMAT: u32 = 1;
/// How long a copy outlives the link to it. An `execve` that has read the link still looks it up.
const REMOVAL_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Disabled,
    Enabled,
    /// Programs run, but the system needs [`enable`] again: glibc or forelink has changed, AppArmor
    /// was installed, or an `enable` was interrupted.
    Stale,
}

/// What `disable` needs if the second name is lost. Every later release must read this.
#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    /// Where the loader path pointed, unless it was the file itself.
    original_target: Option<PathBuf>,
}

fn read_original_target(paths: &Paths) -> Option<PathBuf> {
    serde_json::from_slice::<Record>(&fs::read(&paths.record).ok()?).ok()?.original_target
}

/// Calls `work` while no other `enable` or `disable` runs, and makes its result durable.
fn run_with_lock<T>(paths: &Paths, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _lock = crate::lock_file(&paths.lock, File::lock)?;
    let result = work();
    remove_if_present(&paths.lock)?;
    files::sync_parent(&paths.lock)?;
    result
}

fn point_link_at(paths: &Paths, target: &Path) -> Result<()> {
    files::replace_entry(paths.link, |temporary_path| Ok(symlink(target, temporary_path)?))
}

/// Returns the paths at or under which [`enable`] and [`disable`] write.
pub fn list_written_paths() -> Vec<PathBuf> {
    let paths = Paths::new();
    let fixed = [paths.link, &paths.stock, &paths.record, apparmor::DROP_IN.as_ref()];
    let units = list_learning_paths().into_iter().chain([CURRENT_BOOT_MARKER.into()]);
    fixed.map(Path::to_owned).into_iter().chain(list_copies(&paths)).chain(units).collect()
}

/// Returns each path that may hold a copy, also after an interruption or an upgrade of glibc.
fn list_copies(paths: &Paths) -> Vec<PathBuf> {
    let linked = paths.read_copy_target();
    let loaders = [
        linked.is_none().then(|| paths.link.to_owned()),
        entry_exists(&paths.stock).then(|| paths.stock.clone()),
        read_original_target(paths),
    ];
    let derived = loaders.into_iter().flatten().map(|loader| paths.derive_copy_target(&loader));
    derived.chain(linked).map(|target| paths.resolve_target(&target)).collect()
}

/// Returns the files that `copy` supersedes: other copies, and those of version 0.2.0.
fn list_obsolete_files(paths: &Paths, other_copies: Vec<PathBuf>, copy: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(STATE_DIRECTORY).into_iter().flatten().flatten();
    let current = [copy, &paths.record].map(|path| path.canonicalize().ok());
    let is_obsolete =
        |path: &PathBuf| path.is_file() && !current.contains(&path.canonicalize().ok());
    entries.map(|entry| entry.path()).chain(other_copies).filter(is_obsolete).collect()
}

pub fn state() -> State {
    let paths = Paths::new();
    let Some(target) = paths.read_copy_target() else {
        // Both `disable` and a recovery by hand take the second name away.
        return if entry_exists(&paths.stock) { State::Stale } else { State::Disabled };
    };
    let copy_path = paths.resolve_target(&target);
    let [copy, stock] = [&copy_path, &paths.stock].map(|path| fs::read(path).unwrap_or_default());
    let is_current = target == paths.derive_copy_target(&paths.stock)
        && copy::has_current_runtime(&copy)
        && elf::loader_digest(&copy) == elf::loader_digest(&stock)
        && list_obsolete_files(&paths, list_copies(&paths), &copy_path).is_empty()
        && apparmor::is_current();
    if is_current { State::Enabled } else { State::Stale }
}

/// Installs the copy, or brings it up to date.
pub fn enable(stat_call: StatCall) -> Result<()> {
    let paths = Paths::new();
    let result = run_with_lock(&paths, || {
        let was_disabled = state() == State::Disabled;
        // Replacing a loader that is a real file changes its ctime, which the copy has to hold.
        let is_real_file = !paths.link.is_symlink();
        let pass_count = if is_real_file { 2 } else { 1 };
        let result = (0..pass_count).try_for_each(|_| install(&paths, stat_call));
        if result.is_err() && was_disabled {
            // The first error is the one to report.
            let _ = uninstall(&paths);
        }
        result
    });
    result.with_context(|| format!("cannot enable {}{}", interpreter(), get_privilege_hint()))
}

fn install(paths: &Paths, stat_call: StatCall) -> Result<()> {
    let (linked_target, previous_copies) = (paths.read_copy_target(), list_copies(paths));
    files::create_public_directory(STATE_DIRECTORY.as_ref())?;
    if linked_target.is_none() {
        let original_target = fs::read_link(paths.link).ok();
        let record = Record { format: RECORD_FORMAT, original_target };
        files::replace_file(&paths.record, &serde_json::to_vec_pretty(&record)?)?;
        files::replace_entry(&paths.stock, |path| Ok(fs::hard_link(paths.link, path)?))?;
    }

    // Taken before the content, so that a change in between shows as another identity.
    let stock_path = CString::new(paths.stock.as_os_str().as_bytes())?;
    let identity = Kernel::UNRESTRICTED.stat_path(&stock_path).unwrap_or_default().identity;
    let loader = fs::read(&paths.stock).with_context(|| {
        format!("cannot read {}; run `forelink disable`", paths.stock.display())
    })?;
    ensure!(Settings::find(&loader).is_none(), "it is already a copy by forelink; reinstall glibc");
    let mut settings = image::settings(&get_shortest_path(&paths.stock)?, stat_call)?;
    settings.loader_identity = identity;
    let copy = copy::build(&loader, settings)?;
    let target = paths.derive_copy_target(&paths.stock);
    let copy_path = paths.resolve_target(&target);

    // No confined program may run the new copy before its profile lets it read the cache.
    apparmor::install_drop_in()?;
    files::create_public_directory(get_parent(&copy_path))?;
    if fs::read(&copy_path).ok().as_ref() != Some(&copy) {
        files::replace_entry(&copy_path, |candidate| {
            files::create_file(candidate, &copy, 0o755)?;
            test_as_interpreter(candidate, &paths.stock)
        })?;
    }
    if linked_target.as_ref() != Some(&target) {
        point_link_at(paths, &target)?;
    }

    let obsolete_files = list_obsolete_files(paths, previous_copies, &copy_path);
    if !obsolete_files.is_empty() {
        std::thread::sleep(REMOVAL_DELAY);
    }
    for path in obsolete_files {
        remove_if_present(&path)?;
        // This fails for a directory that is still in use.
        let _ = fs::remove_dir(get_parent(&path));
    }
    Ok(())
}

/// Returns a path to the stock loader that every start can examine cheaply. The name that a package
/// gives its file is not followed, since an upgrade may point that elsewhere.
fn get_shortest_path(stock: &Path) -> Result<PathBuf> {
    let path = fs::read_link(stock).map_or(stock.to_owned(), |target| stock.with_file_name(target));
    let name = path.file_name().context("the loader has no name")?;
    Ok(get_parent(&path).canonicalize()?.join(name))
}

/// One of glibc's libraries, given its loader's real path. They are usually beside it. Fedora on
/// aarch64 has the loader in `lib` and them in `lib64`, and an image that was assembled from the
/// output of `ldd` has the loader alone at its ABI path.
pub fn glibc_library(loader: &Path, name: &str) -> PathBuf {
    let loader_directory = loader.parent().unwrap_or(loader);
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let system_directories = [&multiarch, "lib64", "lib"]
        .into_iter()
        .flat_map(|directory| ["/", "/usr"].map(|prefix| Path::new(prefix).join(directory)));
    let mut directories = [loader_directory.to_owned(), loader_directory.with_file_name("lib64")]
        .into_iter()
        .chain(system_directories);
    directories
        .find(|it| it.join("libc.so.6").exists())
        .unwrap_or(loader_directory.to_owned())
        .join(name)
}

/// Has the kernel start a program with `candidate` as its interpreter. libc itself is one.
fn test_as_interpreter(candidate: &Path, stock: &Path) -> Result<()> {
    let libc = glibc_library(&stock.canonicalize()?, "libc.so.6");
    let program = fs::read(&libc).with_context(|| format!("cannot read {}", libc.display()))?;
    let program = copy::with_interpreter(program, candidate.as_os_str().as_bytes());
    let program = program.context("libc cannot be run as a program")?;
    let path = Path::new(STATE_DIRECTORY).join("test-program");
    let mut command = emulator::command(&path);
    command.env_clear().stdin(std::process::Stdio::piped());
    let output = files::create_file(&path, &program, 0o700).and_then(|()| command.output());
    remove_if_present(&path)?;
    let output = output.with_context(|| format!("cannot run {} with it", path.display()))?;
    ensure!(
        output.status.success() && !output.stdout.is_empty(),
        "the loader's copy does not work: {}",
        output.status
    );
    Ok(())
}

/// Returns whether the system was enabled.
pub fn disable() -> Result<bool> {
    let paths = Paths::new();
    let leftovers = [STATE_DIRECTORY.as_ref(), apparmor::DROP_IN.as_ref(), paths.lock.as_path()];
    if state() == State::Disabled && !leftovers.into_iter().any(entry_exists) {
        return Ok(false);
    }
    let result = run_with_lock(&paths, || {
        let was_enabled = state() != State::Disabled;
        uninstall(&paths).map(|()| was_enabled)
    });
    result.with_context(|| format!("cannot restore {}{}", interpreter(), get_privilege_hint()))
}

fn uninstall(paths: &Paths) -> Result<()> {
    let copies = list_copies(paths);
    // Otherwise whatever put a loader there, a package manager perhaps, has the newer one.
    if paths.read_copy_target().is_some() {
        if paths.stock.exists() {
            fs::rename(&paths.stock, paths.link)?;
            files::sync_parent(paths.link)?;
        } else {
            let target = read_original_target(paths).filter(|it| paths.resolve_target(it).exists());
            point_link_at(paths, &target.context("the stock loader is gone; reinstall glibc")?)?;
        }
        std::thread::sleep(REMOVAL_DELAY);
    }
    remove_if_present(&paths.stock)?;
    // The second name is version 0.2.0's.
    for name in [files::TEMPORARY_NAME, "forelink-new-link"] {
        remove_if_present(&paths.link.with_file_name(name))?;
    }
    apparmor::remove_drop_in()?;
    // The record goes last, so that the next `disable` finds what an interrupted one left.
    let directories = copies.iter().map(|copy| get_parent(copy)).chain([STATE_DIRECTORY.as_ref()]);
    for directory in directories.filter(|directory| directory.is_dir()) {
        fs::remove_dir_all(directory)
            .with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    Ok(())
}

pub(crate) fn get_privilege_hint() -> &'static str {
    if nix::unistd::geteuid().is_root() { "" } else { " (it needs root; `forelink run` does not)" }
}
