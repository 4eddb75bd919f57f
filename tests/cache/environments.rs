//! Each start keeps its own entries: in environments that hard-link one program, and on machines
//! that share one cache.

use crate::support::{Case, Way};
use crate::{list_entry_files, list_states};

/// With `a/prog` and `b/prog`, which are one file. Each loads its own library and its own plug-in,
/// reads its own data, and prints the versions of the first two.
fn create_environments() -> Case {
    let case = Case::new();
    let main = r#"#include <dlfcn.h>
        #include <stdio.h>
        int version(void);
        int main() {
            int (*plugin_version)(void) = dlsym(dlopen("plugin.so", RTLD_NOW), "plugin_version");
            printf("%d %d\n", version(), plugin_version());
        }"#;
    for (directory, version) in [("a", 1), ("b", 2)] {
        let source = format!("int padding_{directory}; int version(void) {{ return {version}; }}");
        case.compile("libversion.so", &source, "");
        let source =
            format!("int version(void); int plugin_version() {{ return {version} * version(); }}");
        case.compile("plugin.so", &source, "-lversion");
        case.compile("prog", main, "-lversion");
        case.sh(&format!("mkdir {directory}; mv *.so {directory}"));
    }
    case.sh("ln prog a; ln prog b");
    case
}

#[track_caller]
fn assert_all_hits(case: &Case, directory: &str, expected: &str) {
    let outcome =
        case.require(Way::Enabled, &format!("FORELINK_REPORT=dlopen $LAUNCH {directory}/prog"));
    assert!(outcome.stderr.contains(&format!("{directory}/plugin.so")), "{outcome:?}");
    assert_eq!(outcome.success(), expected);
    case.sh(&format!("grep -q {directory}/plugin.so cache/*/*.plan"));
}

#[test]
fn alternating_starts_do_not_prepare_again() {
    let case = create_environments();
    case.sh("forelink run --require a/prog; forelink run --require b/prog");
    let expected = list_entry_files(&case);
    assert_eq!(
        case.sh("for name in a b a b; do forelink run $name/prog; $WAIT; done"),
        "1 1\n2 4\n".repeat(2)
    );
    assert_eq!(list_entry_files(&case), expected);
}

#[test]
fn bindings_and_page_plans_serve_both_and_outlive_a_removed_sibling() {
    for option in ["", "--portable"] {
        let case = create_environments();
        case.sh(&format!(
            "forelink prepare {option} a b; forelink learn a/prog; forelink learn b/prog"
        ));
        for _ in 0..2 {
            assert_all_hits(&case, "a", "1 1\n");
            assert_all_hits(&case, "b", "2 4\n");
            assert_eq!(list_states(&case, "verify"), ["prog verified"; 2]);
            assert_eq!(list_states(&case, "refresh"), ["prog hit"; 2]);
        }
        case.sh("rm -r b; forelink refresh");
        assert_all_hits(&case, "a", "1 1\n");
        case.sh("forelink clean b");
        assert_all_hits(&case, "a", "1 1\n");
        assert_eq!(case.sh("ls cache/recipes/*.learned | wc -l"), "1\n");
    }
}

#[test]
fn a_new_hard_link_leaves_a_hit_that_refresh_makes_fast_again() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog; mkdir other; ln prog libversion.so other");
    case.assert_hits("$LAUNCH ./prog");
    let entry = &case.json("forelink status --json")["entries"][0];
    assert!(
        entry["state"] == "hit" && entry["reason"].as_str().unwrap().contains("times"),
        "{entry}"
    );
    assert_eq!(list_states(&case, "refresh"), ["prog refreshed"]);
    assert!(case.json("forelink status --json")["entries"][0]["reason"].is_null());
}

/// Another machine's entry differs only in the digest in its names.
#[test]
fn another_machine_keeps_its_entry_until_the_limit_is_reached() {
    let case = Case::with_versions();
    case.sh(r#"forelink run --require ./prog; cd cache; snapshot=$(echo */*.snapshot); manifest=$(echo manifests/*)
        other=${snapshot%/*}/0123456789abcdef.snapshot; mv $snapshot $other; ln -s $PWD/$other ../theirs
        sed "s|$snapshot|$other|" $manifest >${manifest%-*}-1111111111111111.manifest; rm $manifest"#);
    assert!(case.sh("forelink explain ./prog").contains("the processor or the kernel has changed"));
    assert_eq!(list_states(&case, "refresh"), ["prog refreshed"]);
    case.sh("mv prog away; forelink refresh; mv away prog; forelink refresh; test -e theirs");
    case.sh("forelink prepare --limit 1K; test ! -e theirs");
    case.assert_hits("$LAUNCH ./prog");
}
