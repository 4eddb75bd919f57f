//! What forelink 0.2.0 stored opens whole. That release wrote the files in `stored-by-0.2.0`.

use crate::support::Case;
use crate::{CREATE_ROOT, list_states, summarize_rows};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cache/stored-by-0.2.0");

#[test]
fn recipes_profiles_the_boot_plan_and_the_limit_keep_their_meaning() {
    let case = Case::new();
    case.sh(&format!(
        r#"install -D -m 644 -t cache/recipes '{STORED}'/named/*; cd cache
        for entry in $(grep -ho '[0-9a-f]*/[0-9a-f]*\.[a-z]*' recipes/*.json); do
            install -D -m 644 recipes/policy.json $entry
        done; find . -name '*.snapshot' >../old-entries"#
    ));
    let names = ["cat", "date", "id", "ls", "python3", "sort", "true"];
    let get_expected = |state| names.map(|name| format!("{name} {state}"));
    assert_eq!(list_states(&case, "status"), get_expected("stale"));
    assert_eq!(list_states(&case, "refresh"), get_expected("refreshed"));
    assert_eq!(list_states(&case, "verify"), get_expected("verified"));
    case.sh("cd cache; for entry in $(cat ../old-entries); do test ! -e $entry; done");

    let entries = &case.json("forelink status --json")["entries"];
    assert!(entries[0]["portable"] == true && entries[3]["fixed"] == true, "{entries}");
    case.assert_hits("cd /usr; LD_LIBRARY_PATH=. $LAUNCH /usr/bin/id");
    assert_eq!(case.sh("ls cache/*/*.bindings | wc -l"), "2\n");
    assert_eq!(case.json("cat cache/recipes/policy.json")["limit"], 90_000_000);
    let boot_plan = case.json("forelink prefetch --boot --json");
    assert_eq!(
        [&boot_plan[0]["program"], &boot_plan[1]["program"]],
        ["/usr/bin/python3", "/usr/bin/date"]
    );

    // python3 was learned with a variable that the loader does not read.
    let import = "forelink run --require -- /usr/bin/python3 -S -c 'import _bz2'";
    assert!(case.sh(&format!("FORELINK_REPORT=dlopen {import} 2>&1")).contains("dlopen hit: "));
    case.sh("! grep -r example-value cache");
}

#[test]
fn the_policy_for_all_programs_still_applies() {
    let report = Case::new().json(&format!(
        "{CREATE_ROOT}; install -D -m 644 -t root/var/cache/forelink/recipes '{STORED}'/all/*
        mv root/usr/bin/a root/usr/bin/b
        forelink refresh --root root --json >refreshed; forelink status --root root --json >status
        echo [; cat refreshed; echo ,; cat status; echo ]"
    ));
    assert_eq!(report[0]["prepared"]["limit"], 80_000_000);
    assert_eq!(summarize_rows(&report[1]["entries"]), ["b hit"]);
    assert_eq!(report[1]["entries"][0]["fixed"], true);
}
