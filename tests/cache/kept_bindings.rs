//! `refresh` records the bindings beside a valid snapshot only if they can have become stale.

use crate::support::Case;
use crate::{list_states, run_json, summarize_rows};

fn prepare_both_entries() -> Case {
    let case = Case::with_versions();
    case.sh("forelink prepare --portable ./prog; forelink prepare ./prog");
    case
}

/// Without ptrace, each recording fails.
fn refresh_without_ptrace(case: &Case) -> Vec<String> {
    if !case.path("filter").exists() {
        case.compile("filter", include_str!("../programs/filter.c"), "-static");
    }
    let script = format!("./filter deny {} forelink refresh --json", libc::SYS_ptrace);
    summarize_rows(&run_json(case, &script).1["entries"])
}

#[test]
fn unchanged_bindings_are_not_recorded_again() {
    let case = prepare_both_entries();
    assert_eq!(refresh_without_ptrace(&case), ["prog hit"]);

    // A manifest without the field costs one recording.
    case.sh(r#"sed -i 's/"verified_bindings":[^]]*],//' cache/manifests/*.manifest"#);
    assert_eq!(refresh_without_ptrace(&case), ["prog failed"]);
    assert_eq!(list_states(&case, "refresh"), ["prog hit"]);
    assert_eq!(refresh_without_ptrace(&case), ["prog hit"]);
}

#[test]
fn changed_bindings_are_rebuilt() {
    let case = prepare_both_entries();
    case.sh("cp cache/*/*.bindings expected
        cc -shared -fPIC -DVERSION=one -o libversion.so lib.c -Wl,-soname,libversion.so
        FORELINK_CACHE=$PWD/other forelink prepare --portable ./prog; cp one.so libversion.so
        forelink refresh");
    for change in [
        "rm $file",
        "truncate -s -8 $file",
        "chmod o+w $file",
        // Intact bindings for another library, as from a machine that shares the cache.
        "cp other/*/*.bindings $file",
    ] {
        case.sh(&format!("file=$(echo cache/*/*.bindings); {change}"));
        assert_eq!(list_states(&case, "refresh"), ["prog refreshed"], "{change}");
        case.sh("cmp expected cache/*/*.bindings");
        assert_eq!(refresh_without_ptrace(&case), ["prog hit"], "{change}");
    }
}

#[test]
fn bindings_are_rebuilt_after_another_start_has_rebuilt_their_snapshot() {
    let case = prepare_both_entries();
    // The other start's recipe and manifests are in a copy of the cache.
    case.sh("cc -shared -fPIC -DVERSION=one -o libversion.so lib.c -Wl,-soname,libversion.so
        cp -a cache other; FORELINK_CACHE=$PWD/other forelink refresh
        for file in other/*/*.snapshot; do cp $file cache/${file#other/}; done");
    let (_, report) = run_json(&case, "forelink status --json");
    assert_eq!(report["entries"][0]["kind"], "snapshot", "{report}");
    assert_eq!(list_states(&case, "refresh"), ["prog refreshed"]);
    case.sh("cmp other/*/*.bindings cache/*/*.bindings");
}
