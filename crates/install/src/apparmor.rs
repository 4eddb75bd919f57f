//! Lets programs that AppArmor confines read the system cache's entries.
//!
//! A start that opens an entry under a profile without such a rule misses, and logs a denial that
//! the stock loader does not. Profiles get the loader's own rules from `abstractions/base`, which
//! includes each file of `base.d`.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use forelink_format::name::SYSTEM_CACHE;

use crate::files::{self, entry_exists, get_parent, remove_if_present};
use crate::paths::STATE_DIRECTORY;

pub const DROP_IN: &str = "/etc/apparmor.d/abstractions/base.d/forelink";
const BASE_ABSTRACTION: &str = "/etc/apparmor.d/abstractions/base";
const PROFILE_DIRECTORY: &str = "/etc/apparmor.d";
const SECURITYFS_DIRECTORY: &str = "/sys/kernel/security/apparmor";
const PARSER: &str = "/sbin/apparmor_parser";
/// The kernel's `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Exists from before a change of the drop-in until the loaded profiles have that change.
fn get_reload_marker() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("apparmor-reload")
}

/// AppArmor matches resolved paths. The end of `path` need not exist yet.
fn resolve_links(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default();
    path.canonicalize().unwrap_or_else(|_| resolve_links(get_parent(path)).join(name))
}

/// Only a program's directory has 16 hexadecimal digits as its name, so recipes stay unreadable.
fn format_rule(cache: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'/' | b'-' | b'_' | b'.' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    let cache: String = cache.as_os_str().as_bytes().iter().map(escape).collect();
    let key = "[0-9a-f]".repeat(16);
    format!(
        "# Written by `forelink enable`, and removed by `forelink disable`.\n{cache}/{key}/{{,*}} r,\n"
    )
}

fn get_expected_content() -> Option<String> {
    let has_apparmor = Path::new(BASE_ABSTRACTION).exists();
    has_apparmor.then(|| format_rule(&resolve_links(SYSTEM_CACHE.as_ref())))
}

pub fn is_current() -> bool {
    let is_installed = |content| fs::read_to_string(DROP_IN).is_ok_and(|it| it == content);
    get_expected_content().is_none_or(|it| is_installed(it) && !entry_exists(&get_reload_marker()))
}

pub fn install_drop_in() -> Result<()> {
    let Some(content) = get_expected_content().filter(|_| !is_current()) else { return Ok(()) };
    files::replace_file(&get_reload_marker(), b"")?;
    let directory = get_parent(DROP_IN.as_ref());
    if !directory.exists() {
        files::create_public_directory(directory)?;
    }
    files::replace_file(DROP_IN.as_ref(), content.as_bytes())?;
    reload_profiles()?;
    Ok(fs::remove_file(get_reload_marker())?)
}

pub fn remove_drop_in() -> Result<()> {
    let (drop_in, marker) = (Path::new(DROP_IN), get_reload_marker());
    if !entry_exists(drop_in) && !entry_exists(&marker) {
        return Ok(());
    }
    // `disable` must also work on a full disk. The marker only lets an interrupted one resume.
    let _ = files::create_file(&marker, b"", 0o644);
    remove_if_present(drop_in).with_context(|| format!("cannot remove {DROP_IN}"))?;
    remove_if_present(&drop_in.with_file_name(files::TEMPORARY_NAME))?;
    // This fails if the directory has other files.
    let _ = fs::remove_dir(get_parent(drop_in));
    if let Err(error) = reload_profiles() {
        eprintln!("forelink: profiles may read the cache until they are reloaded: {error:#}");
    }
    Ok(())
}

/// Whether the kernel's policy was loaded from this root. In a chroot, an image or most containers
/// it is the host's, even where `/sys` is mounted.
fn is_policy_of_this_root() -> bool {
    let get_identity = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let is_host = get_identity("/proc/self/ns/pid").is_some_and(|it| it.1 == INITIAL_PID_NAMESPACE);
    let stacked = fs::read_to_string(Path::new(SECURITYFS_DIRECTORY).join(".ns_stacked"));
    get_identity("/proc/1/root") == get_identity("/")
        && (is_host || stacked.is_ok_and(|it| it.trim() == "yes"))
}

/// Parses the kernel's list, which has one `NAME (MODE)` in each line.
fn parse_profile_modes(list: &str) -> HashMap<&str, &str> {
    list.lines().filter_map(|line| line.strip_suffix(')')?.rsplit_once(" (")).collect()
}

/// Replaces the profiles that are loaded, and loads no other: one may be unloaded on purpose.
fn reload_profiles() -> Result<()> {
    let list = fs::read_to_string(Path::new(SECURITYFS_DIRECTORY).join("profiles"));
    let list = list.unwrap_or_default();
    let modes = parse_profile_modes(&list);
    if modes.is_empty() || !is_policy_of_this_root() {
        return Ok(());
    }
    for entry in fs::read_dir(PROFILE_DIRECTORY)? {
        let file = entry?.path();
        if !file.is_file() {
            continue;
        }
        let names = run_parser(&["--names"], &file).unwrap_or_else(|error| {
            eprintln!("forelink: skipped a profile that does not parse: {error:#}");
            String::new()
        });
        let loaded_modes: Vec<_> = names.lines().filter_map(|name| modes.get(name)).collect();
        if loaded_modes.is_empty() {
            continue;
        }
        let mut options = vec!["--replace", "--skip-read-cache", "--write-cache"];
        if loaded_modes.iter().all(|&&mode| mode == "complain") {
            options = vec!["--replace", "--skip-cache", "--Complain"];
        }
        run_parser(&options, &file)?;
    }
    Ok(())
}

fn run_parser(options: &[&str], file: &Path) -> Result<String> {
    let mut command = Command::new(PARSER);
    command.arg("--quiet").args(options).arg(file).stdin(Stdio::piped());
    let output = command.output().with_context(|| format!("cannot run {PARSER}"))?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{PARSER} failed for {}: {}", file.display(), message.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_path_stays_literal_in_the_rule() {
        let rule = format_rule("/data/a b*,{c}/forelink".as_ref());
        assert!(rule.contains("\n/data/a\\x20b\\x2a\\x2c\\x7bc\\x7d/forelink/[0-9a-f]"), "{rule}");
    }

    #[test]
    fn a_profile_name_may_contain_parentheses() {
        let modes = parse_profile_modes("/opt/a (b) (enforce)\nman//groff (complain)\n");
        assert_eq!(modes, [("/opt/a (b)", "enforce"), ("man//groff", "complain")].into());
    }
}
