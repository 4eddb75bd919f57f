//! Programs that bring a glibc loader of their own, as in Nix and Guix.

use crate::TESTS;
use crate::support::{Case, Way};

/// Returns a case with `./own`, a link to a program in `store/`, which has a copy of the system's glibc.
fn create_own_program() -> Case {
    let case = Case::with_versions();
    case.sh(&format!("ln -s $({TESTS}/stores/build-store nix prog store) own"));
    case
}

/// Returns the standard error of `command`, which must not execute anything in the store.
#[track_caller]
fn assert_runs_no_loader(case: &Case, command: &str) -> String {
    let outcome =
        case.attempt(Way::Stock, &format!("strace -f -e trace=execve -o calls {command}"));
    // Under strace a recording fails before it executes the program, so that error counts too.
    let calls = case.sh("grep 'execve(\"[^\"]*\\(store\\|own\\)' calls || true");
    let text = outcome.stdout + &outcome.stderr;
    assert!(calls.is_empty() && !text.contains("trace"), "{command}: {calls}{text}");
    text
}

fn get_entry(case: &Case, command: &str) -> serde_json::Value {
    case.json(&format!("forelink {command} --json"))["entries"][0].take()
}

#[test]
fn prepare_runs_the_loader_only_with_the_flag() {
    let case = create_own_program();
    for command in ["prepare ./own", "prepare --portable ./own", "prepare store", "explain ./own"] {
        let text = assert_runs_no_loader(&case, &format!("forelink {command}"));
        assert!(text.contains("--trust-loader"), "{command}: {text}");
    }
    case.attempt(Way::Stock, "forelink prepare --all --trust-loader")
        .assert_fails(2, "cannot be used");
    assert_eq!(case.json("forelink prepare --trust-loader --json store")[0]["kind"], "snapshot");
    assert_eq!(get_entry(&case, "verify")["state"], "verified");
    // The earlier choice does not extend to a later `prepare`, which leaves the entry as it is.
    assert_runs_no_loader(&case, "forelink prepare $(realpath own)");
    assert_eq!(get_entry(&case, "status")["state"], "hit");
}

#[test]
fn refresh_runs_only_the_loader_and_the_glibc_that_were_chosen() {
    let case = create_own_program();
    for file in ["ld-linux*", "libc.so.6"] {
        assert_eq!(case.require(Way::Run, "$LAUNCH ./own").success(), "1 1\n");
        case.sh("touch store/*-libversion/lib/libversion.so");
        let entry = get_entry(&case, "refresh");
        assert_eq!([&entry["state"], &entry["kind"]], ["refreshed", "snapshot"]);
        case.sh(&format!("echo >>$(ls store/*-glibc/lib/{file}); touch store/*-libversion/lib/*"));
        let report = assert_runs_no_loader(&case, "forelink refresh --json");
        assert!(report.contains("--trust-loader"), "{report}");
        assert_runs_no_loader(&case, "forelink verify");
    }
}

#[test]
fn a_root_without_a_system_loader_needs_none() {
    let script = "set -e; mkdir -p root$PWD root/proc root/dev root/tmp; cp -a store root$PWD
        cp $(command -v forelink) root; mount --bind /proc root/proc; mount --bind /dev root/dev
        chroot root /forelink run --require -- $(realpath own)
        chroot root /forelink verify >/dev/null";
    assert_eq!(create_own_program().in_sandbox(script).success(), "1 1\n");
}

#[test]
fn one_job_has_several_versions_of_glibc() {
    let case = create_own_program();
    let source = "#include <gnu/libc-version.h>\n#include <stdio.h>
        int main(void) { return puts(gnu_get_libc_version()) < 0; }";
    case.compile("version", source, "");
    case.sh(&format!(
        "glibc=$(dirname $(find $({TESTS}/systems/newest-glibc) -name libc.so.6))
        ln -s $({TESTS}/stores/build-store nix version newest --glibc $glibc) newest-version
        echo './version; ./own | cut -c-3; ./newest-version' >job"
    ));
    let expected = case.sh("sh job");
    let lines: Vec<_> = expected.lines().collect();
    assert_ne!(lines[0], lines[2]);
    let inherit = "FORELINK=require forelink run --inherit -- sh job";
    for first_command in ["forelink learn -- sh job", inherit] {
        assert_eq!(case.sh(&format!("rm -rf cache; {first_command}")), expected);
        let status = case.json("forelink status --json");
        let entries = status["entries"].as_array().unwrap();
        assert_eq!(entries.len(), 5, "{status}");
        assert!(
            entries.iter().all(|it| it["state"] == "hit" && it["kind"] == "snapshot"),
            "{status}"
        );
        assert_eq!(case.sh(inherit), expected);
    }
}
