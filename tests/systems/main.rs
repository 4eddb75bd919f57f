//! Whole systems. Each test is a script of this directory, run as root in a throwaway view of a system.

mod links;
mod manual;

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

const TIMEOUT: &str = "20m";

/// Runs a script of the repository, which must succeed, and returns its output.
#[track_caller]
fn script(name: &str, arguments: &[&str]) -> String {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    // A process that a failed script leaves behind would keep a pipe open, so these are files.
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let [stdout, stderr] =
        files.each_ref().map(|it| File::options().append(true).open(it).unwrap());
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", TIMEOUT]).arg(repository.join(name));
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
    // Cargo sets the variable, and it would be part of what is prepared.
    command.args(arguments).current_dir(repository).env_remove("LD_LIBRARY_PATH");
    let status = command.env("FORELINK_BINARY", env!("CARGO_BIN_EXE_forelink")).status().unwrap();
    let [text, errors] =
        files.map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned());
    assert!(status.success(), "{name} {arguments:?}: {status}\n{text}\n{errors}");
    text.trim_end().to_owned()
}

/// A release of Debian with its own compiler.
fn with_compiler(suite: &str) -> String {
    let packages = "g++ libc-bin coreutils dash e2fsprogs grep perl-base";
    script("tests/systems/root", &[suite, "extract", packages])
}

#[track_caller]
fn inside(root: &str, command: &[&str]) {
    script("tests/systems/enter", &[&[root], command].concat());
}

#[test]
fn glibc_2_31() {
    inside(&with_compiler("bullseye"), &["/tests/glibc", "2.31"]);
}

#[test]
fn glibc_2_36() {
    inside(&with_compiler("bookworm"), &["/tests/glibc", "2.36"]);
}

#[test]
fn glibc_2_41() {
    inside(&with_compiler("trixie"), &["/tests/glibc", "2.41"]);
}

#[test]
fn the_newest_glibc_of_debian() {
    let packages = script("tests/systems/newest-glibc", &[]);
    let version = std::fs::read_to_string(format!("{packages}/version")).unwrap();
    let root = with_compiler("trixie");
    script("tests/systems/enter", &["--overlay", &packages, &root, "/tests/glibc", version.trim()]);
}

#[test]
fn an_unknown_loader_is_declined() {
    inside(&with_compiler("bookworm"), &["/tests/unknown-loader"]);
}

#[test]
fn a_reboot_hits_and_another_processor_or_kernel_misses() {
    let [old, new] = ["6.1", "6.12"].map(|series| script("tests/guest/kernel", &[series]));
    script("tests/sandbox", &["tests/systems/guests", &with_compiler("bookworm"), &old, &new]);
}

#[test]
fn all_programs_within_a_size_limit() {
    inside(&with_compiler("bookworm"), &["/tests/all"]);
}

#[test]
fn a_fixed_layout() {
    inside(&with_compiler("bookworm"), &["/tests/fixed"]);
}

#[test]
fn children_inherit() {
    inside(&with_compiler("bookworm"), &["/tests/inherit"]);
}

#[test]
fn the_loader_path_is_the_file() {
    for directory in ["/lib64", "/lib"] {
        inside(&with_compiler("bookworm"), &["/tests/real-file", directory]);
    }
}

fn package() -> &'static str {
    static PACKAGE: OnceLock<String> = OnceLock::new();
    PACKAGE.get_or_init(|| script("packaging/build-deb", &[]))
}

fn with_dpkg(suite: &str) -> String {
    script("tests/systems/root", &[suite, "essential", "apt libjq1 jq"])
}

#[test]
fn the_package_on_debian_12_and_through_an_upgrade_to_13() {
    let root = with_dpkg("bookworm");
    script("tests/systems/enter", &["--copy", package(), &root, "/tests/package", "trixie"]);
}

#[test]
#[ignore = "it installs a root, and the upgrade above ends on the same release"]
fn the_package_on_debian_13() {
    script("tests/systems/enter", &["--copy", package(), &with_dpkg("trixie"), "/tests/package"]);
}

#[test]
fn the_recipes_for_images() {
    for recipe in ["Dockerfile", "buildroot", "yocto"] {
        script("tests/systems/images", &[&with_compiler("bookworm"), recipe]);
    }
}

fn suites(extent: &str) -> String {
    let packages = "python3.11 libpython3.11-testsuite libglib2.0-tests gcc libc6-dev libc-bin coreutils dash grep sed util-linux";
    let root = script("tests/systems/root", &["bookworm", "extract", packages]);
    script("tests/systems/enter", &[&root, "/tests/suites", extent])
}

#[test]
fn some_of_the_tests_of_cpython_and_glib() {
    suites("quick");
}

#[test]
#[ignore = "it takes ten minutes"]
fn many_of_the_tests_of_cpython_and_glib() {
    println!("{}", suites("large"));
}

#[test]
#[ignore = "it takes minutes"]
fn the_package_under_systemd_with_its_own_initramfs() {
    let [old, new] = ["6.1", "6.12"].map(|series| script("tests/guest/kernel", &[series]));
    let packages = "systemd-sysv udev initramfs-tools jq";
    let root = script("tests/systems/root", &["bookworm", "essential", packages]);
    println!(
        "{}",
        script("tests/sandbox", &["tests/systems/systemd", &root, package(), &old, &new])
    );
}

#[test]
fn learning_the_next_boot_is_scheduled_recorded_and_undone() {
    inside(&with_dpkg("bookworm"), &["/tests/next-boot"]);
}

#[test]
#[ignore = "it boots systemd four times"]
fn one_boot_of_systemd_is_learned_and_later_boots_hit() {
    let kernel = script("tests/guest/kernel", &["6.1"]);
    let root = script("tests/systems/root", &["bookworm", "essential", "systemd-sysv jq"]);
    println!("{}", script("tests/systems/learned-boot", &[&root, &kernel]));
}

#[test]
fn the_copy_survives_each_strip_tool() {
    inside("/", &["/tests/loader-copy", "strip"]);
}

#[test]
fn a_preloader_maps_the_copy_and_linkers_read_it() {
    inside("/", &["/tests/loader-copy", "preloader", "linkers"]);
}

#[test]
fn cores_perf_and_debuggers_identify_the_copy() {
    inside("/", &["/tests/loader-copy", "core", "perf", "debuggers"]);
}

#[test]
fn jobs_in_bubblewrap() {
    inside("/", &["/tests/bwrap"]);
}

#[test]
fn a_staticx_bundle_runs_on_another_glibc() {
    script("tests/systems/staticx", &[&with_compiler("bullseye"), &with_compiler("trixie")]);
}

#[test]
#[ignore = "it installs a root of 900 MB"]
fn wine() {
    let packages = "wine wine64 wine64-preloader";
    inside(&script("tests/systems/root", &["bookworm", "essential", packages]), &["/tests/wine"]);
}

#[test]
#[ignore = "it takes minutes"]
fn hardened_units_with_apparmor_and_ima_after_a_boot_by_dracut() {
    let kernel = script("tests/guest/kernel", &["6.1"]);
    let packages =
        "systemd-sysv udev dracut-core kmod binutils apparmor bubblewrap ffmpeg clang python3";
    let root = script("tests/systems/root", &["bookworm", "essential", packages]);
    println!("{}", script("tests/sandbox", &["tests/systems/hardened/run", &root, &kernel]));
}

#[test]
#[ignore = "it builds version 0.2.0"]
fn an_upgrade_from_0_2_0() {
    let old_binary = script("tests/systems/build-0.2.0", &[]);
    script("tests/systems/enter", &["--copy", &old_binary, "/", "/tests/upgrade", "./native"]);
}

#[test]
#[ignore = "it builds version 0.2.0"]
fn an_upgrade_from_0_2_0_by_the_package() {
    let overlay = tempfile::tempdir().unwrap();
    let directory = overlay.path().join("opt/upgrade");
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::copy(script("tests/systems/build-0.2.0", &[]), directory.join("old")).unwrap();
    let (overlay, root) = (overlay.path().to_str().unwrap(), with_dpkg("bookworm"));
    let arguments = ["--overlay", overlay, "--copy", package(), &root, "/tests/package-upgrade"];
    script("tests/systems/enter", &arguments);
}

#[test]
#[ignore = "it builds forelink once more"]
fn cargo_install_from_git() {
    script("tests/systems/cargo-install", &[]);
}

macro_rules! tools {
    ($($tool:ident)*) => {$(
        #[test]
        fn $tool() {
            for way in ["enable", "run"] {
                inside("/", &["/tests/tools", way, &stringify!($tool).replace('_', "-")]);
            }
        }
    )*};
}
tools!(gdb_start gdb_attach gdb_core perf strace valgrind asan tsan);
