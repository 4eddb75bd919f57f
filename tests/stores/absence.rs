//! A hit checks each search directory once, and still sees each library that the loader would find.

use crate::support::{Case, MISS, Way};
use crate::{PREFIX_COUNT, create_store, filter_by_stock_calls};

/// Defines `count_failures CMD...`, which prints the number of the command's failed look-ups.
const COUNT_FAILURES: &str =
    "count_failures() { strace -o calls \"$@\" >/dev/null && { grep -c ENOENT calls || true; }; }";

/// `counts` holds the failed look-ups of stock and of a hit, on a line each.
#[track_caller]
fn assert_few_failures(counts: &str) {
    let counts: Vec<usize> = counts.lines().take(2).map(|line| line.parse().unwrap()).collect();
    assert!(counts[0] > PREFIX_COUNT * PREFIX_COUNT / 2 && counts[1] < 10, "{counts:?}");
}

#[test]
fn a_hit_does_not_repeat_the_failed_lookups_even_under_a_filter() {
    let case = create_store();
    case.sh("forelink prepare store/prog");
    for start in ["store/prog".into(), filter_by_stock_calls(&case, "store/prog")] {
        let script = format!(
            "{COUNT_FAILURES}; count_failures env FORELINK=off {start}; count_failures $LAUNCH {start}"
        );
        assert_few_failures(&case.require(Way::Enabled, &script).success());
    }
}

/// Mounts a copy of the store with `mount`, prepares it, and runs `add_library`.
#[track_caller]
fn assert_directories_are_checked(mount: &str, add_library: &str) {
    let script = format!(
        "set -e; {COUNT_FAILURES}
        mv store source; mkdir store; {mount}
        forelink prepare store/prog >/dev/null
        count_failures store/prog; count_failures forelink run --require -- store/prog
        {add_library}
        store/prog; forelink run --require -- store/prog"
    );
    let output = create_store().in_sandbox(&script).success();
    assert_few_failures(&output);
    assert!(output.ends_with("\n2 2\n2 2\n"), "{output}");
}

#[test]
fn directories_on_tmpfs() {
    assert_directories_are_checked(
        "mount -t tmpfs tmpfs store; cp -a source/. store",
        "cp two.so store/7/lib/libversion.so",
    );
}

#[test]
fn a_lower_layer_adds_a_library_without_changing_any_time() {
    let mount = "mount -t overlay -o lowerdir=source:extra,xino=on overlay store";
    assert_directories_are_checked(
        &format!("mkdir -p extra/7/lib; {mount}"),
        &format!("umount store; cp two.so extra/7/lib/libversion.so; {mount}"),
    );
}

#[test]
fn another_image_has_the_same_directory_times() {
    let mount = "mkfs.erofs -T0 image source >/dev/null; mount -o ro,loop image store";
    // The new name replaces one of the same length, so sizes and inode numbers stay too.
    assert_directories_are_checked(
        &format!("cp two.so source/7/lib/libversiom.so; {mount}"),
        &format!(
            "umount store; rm image; mv source/7/lib/libversiom.so source/7/lib/libversion.so; {mount}"
        ),
    );
}

#[test]
fn an_overlay_above_the_prepared_directories_shows_their_identity() {
    let script = "set -e; forelink prepare store/prog >/dev/null
        install -D two.so extra/7/lib/libversion.so
        before=$(stat -c '%i %s %.9Y %.9Z' store/7/lib)
        mount -t overlay -o lowerdir=store:extra overlay store
        [ \"$before\" = \"$(stat -c '%i %s %.9Y %.9Z' store/7/lib)\" ]
        store/prog; forelink run --require -- store/prog";
    assert_eq!(create_store().in_sandbox(script).success(), "2 2\n2 2\n");
}

#[test]
fn each_way_of_shadowing_a_library_is_a_miss() {
    let case = create_store();
    let filtered = filter_by_stock_calls(&case, "store/prog");
    case.sh("cp -a store original; mkdir elsewhere");
    for (setup, change) in [
        ("", "cp two.so store/1/lib/libversion.so"),
        (
            "",
            "cp -a store/9/lib old; ln two.so store/9/lib/libversion.so; touch -r old store/9/lib",
        ),
        ("ln -s $PWD/elsewhere/target store/3/lib/libversion.so", "cp two.so elsewhere/target"),
        (
            "",
            "mv store/4/lib store/4/old; cp -a store/4/old store/4/lib; cp two.so store/4/lib/libversion.so",
        ),
        (
            "mv store/5/lib store/5/a; cp -a store/5/a store/5/b; cp two.so store/5/b/libversion.so
            ln -s a store/5/lib",
            "ln -sfn b store/5/lib",
        ),
        #[cfg(target_arch = "x86_64")]
        ("", "install -D two.so store/6/lib/glibc-hwcaps/x86-64-v2/libversion.so"),
        #[cfg(target_arch = "x86_64")]
        (
            "mkdir -p store/8/lib/glibc-hwcaps/x86-64-v2",
            "cp two.so store/8/lib/glibc-hwcaps/x86-64-v2/libversion.so",
        ),
    ] {
        case.sh(&format!(
            "rm -rf store; cp -a original store\n{setup}\nforelink prepare store/prog"
        ));
        assert_eq!(case.require(Way::Enabled, "$LAUNCH store/prog").success(), "1 1\n");
        case.sh(change);
        case.require(Way::Enabled, "$LAUNCH store/prog")
            .assert_fails(MISS, "was absent now exists");
        assert_eq!(case.attempt(Way::Enabled, &filtered).success(), "2 2\n", "{change}");
        assert_eq!(case.require(Way::Run, "$LAUNCH store/prog").success(), "2 2\n", "{change}");
    }
}

#[test]
fn a_directory_that_the_user_may_not_search_is_a_miss() {
    let case = create_store();
    case.sh("mkdir private; export LD_LIBRARY_PATH=$PWD/private; forelink prepare store/prog");
    let start = "$NOBODY env LD_LIBRARY_PATH=$PWD/private $LAUNCH store/prog";
    assert_eq!(case.require(Way::Enabled, start).success(), "1 1\n");
    case.sh("chmod 744 private");
    case.require(Way::Enabled, start).assert_fails(MISS, "cannot be searched");
}

fn get_refreshed_state(case: &Case) -> serde_json::Value {
    case.json("forelink refresh --json")["entries"][0]["state"].take()
}

#[test]
fn unrelated_files_leave_a_hit_and_refresh_ends_the_single_probes() {
    let case = create_store();
    case.sh("forelink prepare store/prog; for directory in store/*/lib; do touch $directory/README; done");
    assert_eq!(case.require(Way::Enabled, "$LAUNCH store/prog").success(), "1 1\n");
    assert_eq!(get_refreshed_state(&case), "refreshed");
    assert_eq!(get_refreshed_state(&case), "hit");
}
