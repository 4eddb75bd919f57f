//! Starts from a simulated file server, which holds both the store and the cache.

use std::time::Duration;

use slowdisk::Share;

use crate::support::{Case, Way};
use crate::{PREFIX_COUNT, create_store};

const WITH_CACHE: &str = "export FORELINK_CACHE=$PWD/store/cache";

/// Learns the program through a bind mount of `server`, which is where the store then lies.
fn create_learned_store() -> Case {
    let case = create_store();
    case.sh(&format!(
        "mv store server; mkdir store; {WITH_CACHE}
        unshare --mount sh -ec 'mount --bind server store; forelink learn -- store/prog'"
    ));
    case
}

fn mount_client(case: &Case) -> Share {
    Share::mount(&case.path("server"), &case.path("store"), Duration::from_micros(250)).unwrap()
}

#[track_caller]
fn run_script(case: &Case, script: &str) -> String {
    case.require(Way::Run, &format!("set -e; {WITH_CACHE}; {script}")).success()
}

#[test]
fn a_cold_start_asks_for_each_library_and_directory_a_few_times() {
    let case = create_learned_store();
    let [stock_count, hit_count] = ["store/prog", "$LAUNCH store/prog"].map(|start| {
        let client = mount_client(&case);
        assert_eq!(run_script(&case, start), "1 1\n");
        client.get_traffic().requests as usize
    });
    assert!(stock_count > PREFIX_COUNT * PREFIX_COUNT / 2, "{stock_count}");
    assert!(hit_count < 60 + 9 * PREFIX_COUNT, "{hit_count}");
}

#[test]
fn a_start_has_threads_unless_there_is_a_filter() {
    let case = create_learned_store();
    let _client = mount_client(&case);
    case.compile("filter", include_str!("../programs/filter.c"), "-static");
    let count_threads = |filter: &str| {
        let script = format!(
            "strace -o calls {filter} $LAUNCH store/prog; grep -c CLONE_THREAD calls || true"
        );
        run_script(&case, &script).strip_prefix("1 1\n").unwrap().trim().parse::<usize>().unwrap()
    };
    assert_eq!(count_threads("./filter deny 9999"), 0);
    assert!(count_threads("") >= PREFIX_COUNT / 2);
}

#[test]
fn the_threads_of_a_start_do_not_end_a_trace() {
    let case = create_learned_store();
    let _client = mount_client(&case);
    let script = "forelink order record -o start.order --object prog -- $LAUNCH store/prog 2>&1";
    let output = run_script(&case, script);
    assert!(output.contains("1 1\n") && !output.contains("unobserved"), "{output}");
}

#[test]
fn learn_on_a_client_sees_the_pages_of_each_library() {
    let case = create_store();
    case.sh("mv store server; mkdir store");
    let _client = mount_client(&case);
    case.sh("forelink learn -- store/prog; grep -q libfiller1.so cache/recipes/*.learned");
}

#[test]
fn a_warm_client_sees_a_library_that_the_server_has_added() {
    let case = create_learned_store();
    let _client = mount_client(&case);
    assert_eq!(run_script(&case, "$LAUNCH store/prog"), "1 1\n");
    // The client still has the directory's old attributes.
    case.sh("cp two.so server/7/lib/libversion.so");
    assert_eq!(run_script(&case, "forelink run -- store/prog; store/prog"), "2 2\n2 2\n");
}

#[test]
fn a_library_that_fails_in_a_thread_leaves_a_clean_stock_start() {
    let case = create_learned_store();
    case.sh("cp two.so server/last/lib/libversion.so");
    let _client = mount_client(&case);
    assert_eq!(run_script(&case, "forelink run -- store/prog"), "2 2\n");
}

#[test]
fn threads_hash_the_libraries_that_a_client_has_prepared() {
    let case = create_store();
    case.sh("mv store server; mkdir store");
    let client = mount_client(&case);
    assert_eq!(case.require(Way::Run, "$LAUNCH store/prog").success(), "1 1\n");
    drop(client);
    let _client = mount_client(&case);
    assert_eq!(case.json("forelink status --json")["entries"][0]["state"], "hit");
    assert_eq!(case.require(Way::Run, "$LAUNCH store/prog").success(), "1 1\n");
}
