//! User data is removed only when the user asks.

use crate::support::{Case, Way};
use crate::{list_states, run_json};

const DIGEST_USER_DATA: &str = "cksum cache/recipes/*";

#[test]
fn an_absent_program_keeps_its_recipe_profile_and_boot_plan() {
    let case = Case::with_versions();
    case.sh("mkdir volume; cp prog libversion.so volume; cp prog volume/named
        forelink learn --boot -- volume/prog; forelink prepare --portable volume/named");
    let expected = case.sh(DIGEST_USER_DATA);
    case.sh("mv volume away; forelink run ./prog; forelink prepare ./prog; forelink learn ./prog
        forelink status; forelink verify; forelink prepare --limit 1K; forelink clean ./prog");
    assert_eq!(list_states(&case, "refresh"), ["named removed", "prog removed"]);
    assert_eq!(
        case.sh("find cache -name '*.snapshot' -o -name '*.bindings' -o -name '*.plan'"),
        ""
    );

    case.sh("mv away volume; rm cache/recipes/policy.json");
    assert_eq!(list_states(&case, "refresh"), ["named refreshed", "prog refreshed"]);
    assert_eq!(case.sh(DIGEST_USER_DATA), expected);
    assert_eq!(case.json("forelink prefetch --boot --json").as_array().unwrap().len(), 1);
    case.assert_hits("$LAUNCH volume/named");
}

#[test]
fn what_cannot_be_read_is_reported_and_left_in_place() {
    let case = Case::with_versions();
    case.sh("forelink learn --boot ./prog; forelink prepare --limit 50MB; mv cache good");
    for (damage, cause) in [
        ("chmod -R g+w cache", "another user can write"),
        ("chown -R 1000 cache", "another user can write"),
        ("chmod g+w cache/recipes/????????????????.json", "another user can write"),
        ("truncate -s 50 cache/recipes/????????????????.json", "damaged"),
        ("truncate -s 50 cache/recipes/*.learned", "damaged"),
        ("truncate -s 5 cache/recipes/*.boot", "damaged"),
        ("truncate -s 5 cache/recipes/policy.json", "damaged"),
        ("sed -i 's/\"format\": 2/\"format\": 9/' cache/recipes/*.json", "a later forelink"),
    ] {
        case.sh(&format!("rm -rf cache; cp -a good cache; {damage}"));
        let expected = case.sh(DIGEST_USER_DATA);
        for command in ["refresh", "status"] {
            let (status, report) = run_json(&case, &format!("forelink {command} --json"));
            assert!(status == 1 && report.to_string().contains(cause), "{damage}: {report}");
        }
        assert_eq!(case.sh("touch libversion.so; forelink run ./prog"), "1 1\n");
        assert_eq!(case.sh(DIGEST_USER_DATA), expected, "{damage}");
    }
}

#[test]
fn a_run_that_cannot_be_merged_is_kept_until_the_profile_is_repaired() {
    let case = Case::with_versions();
    case.sh("forelink learn ./prog; chmod g+w cache/recipes/*.learned; forelink learn ./prog
        chmod g-w cache/recipes/*.learned; forelink learn ./prog");
    assert_eq!(case.json("cat cache/recipes/*.learned")["starts"], 3);
    assert_eq!(case.sh("find cache -name '*.pending'"), "");
}

#[test]
fn the_size_limit_evicts_entries_and_keeps_choices() {
    let case = Case::new();
    case.sh("forelink prepare --limit 20KB; forelink prepare --portable ls
        touch -d '+10 years' cache/manifests/*
        for program in cat sort date; do forelink run --require -- $program --version; done");
    assert_eq!(list_states(&case, "status"), ["date hit", "ls over_limit"]);
    assert_eq!(list_states(&case, "refresh"), ["date hit", "ls over_limit"]);
    case.sh("forelink prepare --limit 100MB");
    assert_eq!(list_states(&case, "refresh"), ["date hit", "ls refreshed"]);
    assert_eq!(case.json("forelink status --json ls")["entries"][0]["portable"], true);

    let outcome = case.attempt(Way::Stock, "forelink prepare --limit 1KB cat sort");
    outcome.assert_fails(1, "cat: not prepared: its entries do not fit the size limit");
}

#[test]
fn learn_says_what_its_limits_drop() {
    let case = Case::new();
    case.compile("lib.so", "", "");
    let source = "#include <dlfcn.h>
        int main(int count, char **arguments) { dlopen(arguments[1], RTLD_NOW); }";
    case.compile("prog", source, "");
    let report = case.sh("for n in $(seq 66); do cp lib.so lib$n.so; done
        forelink learn -- sh -c 'for n in $(seq 66); do ./prog ./lib$n.so; done' 2>&1");
    assert!(report.contains("the oldest 2 of its dlopen sequences were dropped"), "{report}");
}

#[test]
fn clean_can_drop_the_derived_entries_alone() {
    let case = Case::with_versions();
    case.sh("forelink learn --boot ./prog; forelink prepare --fixed --limit 50MB true");
    let expected = case.sh(DIGEST_USER_DATA);
    case.sh("forelink clean --derived ./prog");
    assert_eq!(list_states(&case, "status"), ["prog stale", "true hit"]);
    assert_eq!(case.sh("forelink clean --derived >&2; ls -A cache"), "recipes\n");
    assert_eq!(list_states(&case, "refresh"), ["prog refreshed", "true refreshed"]);
    assert_eq!(case.sh(DIGEST_USER_DATA), expected);
    case.sh("forelink prefetch ./prog");
}

#[test]
fn clean_and_refresh_remove_only_files_that_forelink_wrote() {
    let case = Case::with_versions();
    let paths = "0123456789abcdef/0123456789abcdef.jpg 0123456789abcdef/0123456789abcdef.part
        recipes/0123456789abcdef.txt recipes/cake.json recipes/.unfinished-novel.txt
        manifests/app.yaml runtime/0123456789abcdef.so ../outside/0123456789abcdef.snapshot"
        .replace('\n', " ");
    case.sh(&format!(
        "forelink learn ./prog; cd cache
        for path in {paths}; do install -D -m 644 /dev/null $path; done; ln -s ../outside fedcba9876543210
        forelink refresh; forelink clean ../prog; forelink clean; ls {paths}"
    ));
}

#[test]
fn clean_and_refresh_work_without_a_free_inode_or_block() {
    let script = "set -e; mkdir cache; mount -t tmpfs -o nr_inodes=40,size=1m,mode=755 none cache
        fill() { cat /dev/zero >>cache/filler || :; for n in $(seq 40); do touch cache/$1$n || :; done; }
        forelink prepare ./prog true >&2; fill a; forelink refresh >&2
        forelink clean ./prog >&2; fill b; forelink clean >&2; find cache -mindepth 2";
    assert_eq!(Case::with_versions().in_sandbox(script).success(), "");
}
