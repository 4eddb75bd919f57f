//! The search path of caches, and its trust rule.

use crate::support::{Case, MISS, Way};

/// Defines `as_administrator CMD...` and `as_user CMD...`. Only the latter has `site` as a site cache.
const USERS: &str = "unset FORELINK_CACHE
    as_administrator() { FORELINK_CACHE=$PWD/sw/site setpriv --reuid=4001 --regid=4001 --clear-groups \"$@\"; }
    as_user() { HOME=$PWD/home FORELINK_SITE_CACHE=${site-$PWD/sw/site} $NOBODY \"$@\"; }";

fn create_site() -> Case {
    let case = Case::with_versions();
    case.sh(&format!(
        "{USERS}; mkdir -p sw/site home; chown 4001 sw/site; chown 65534 home
        as_administrator forelink prepare ./prog"
    ));
    case
}

fn require_hit(case: &Case, way: Way, setup: &str) -> crate::support::Outcome {
    case.require(way, &format!("{USERS}\n{setup}\nas_user $LAUNCH ./prog"))
}

fn list_files(case: &Case, directory: &str) -> String {
    case.sh(&format!("find {directory} -printf '%p %T@\\n' | sort"))
}

fn count_own_snapshots(case: &Case) -> usize {
    case.sh("find home -name '*.snapshot'").lines().count()
}

#[test]
fn every_user_hits_and_nobody_writes_the_site_cache() {
    let case = create_site();
    let before = list_files(&case, "sw");
    for way in [Way::Enabled, Way::Run] {
        for setup in ["", "site=relative::/absent:$PWD/sw/site/"] {
            assert_eq!(require_hit(&case, way, setup).success(), "1 1\n");
        }
    }
    // A user needs no cache of their own, and children find the site's too.
    let homeless = "as_user env -u HOME FORELINK=require forelink run --inherit -- ./prog";
    assert_eq!(case.sh(&format!("{USERS}; {homeless}")), "1 1 audited\n");
    assert_eq!(case.json(&format!("{USERS}; as_user forelink explain --json ./prog"))["hit"], true);
    assert_eq!((count_own_snapshots(&case), list_files(&case, "sw")), (0, before));
}

#[test]
fn a_stale_entry_gives_way_to_the_next_cache() {
    let case = create_site();
    case.sh("cp two.so libversion.so");
    let before = list_files(&case, "sw");
    assert_eq!(require_hit(&case, Way::Run, "").success(), "2 2\n");
    assert_eq!((count_own_snapshots(&case), list_files(&case, "sw")), (1, before));

    case.sh(&format!("{USERS}; cp one.so libversion.so; as_administrator forelink refresh"));
    let list_snapshots = || list_files(&case, "home/.cache/forelink/*/*.snapshot");
    let before = list_snapshots();
    assert_eq!(require_hit(&case, Way::Run, "").success(), "1 1\n");
    assert_eq!(list_snapshots(), before);
}

#[test]
fn bindings_come_from_a_site_cache_too() {
    let case = create_site();
    case.sh(&format!("{USERS}; as_administrator forelink prepare --portable ./prog"));
    assert_eq!(require_hit(&case, Way::Enabled, "").success(), "1 1\n");
}

#[test]
fn run_reads_the_system_cache_last() {
    let script = format!(
        "set -e; {USERS}; forelink prepare ./prog >/dev/null; site=
        as_user forelink run --require -- ./prog"
    );
    let case = create_site();
    assert_eq!(case.in_sandbox(&script).success(), "1 1\n");
    assert_eq!(count_own_snapshots(&case), 0);
}

#[test]
fn nobody_but_the_chosen_administrator_supplies_an_entry() {
    let case = create_site();
    case.sh("cp -a sw original; mkdir -m 1777 shared");
    for setup in [
        // The user has not chosen it as a site cache.
        "site=",
        "site=; export FORELINK_CACHE=$PWD/sw/site",
        "site=sw/site",
        // Another user can have written the entry.
        "chown 4002 sw/site/*/*.snapshot",
        "chmod g+w sw/site/*/*.snapshot",
        "chmod g+w sw/site/????????????????",
        "chmod o+w sw/site",
        // Another user can have put the directory at its path.
        "chmod g+w sw",
        "chmod 1777 sw",
        "ln -s ../sw shared/link; chown -h 4002 shared/link; chown 4001 sw; site=$PWD/shared/link/site",
        "mv sw/site shared; ln -s ../shared/site sw/site",
    ] {
        case.sh("rm -rf sw shared/*; cp -a original sw");
        assert_eq!(require_hit(&case, Way::Enabled, "").success(), "1 1\n");
        assert_eq!(require_hit(&case, Way::Enabled, setup).status, MISS, "{setup}");
    }
}

#[test]
fn run_does_not_load_an_untrusted_runtime() {
    let case = create_site();
    let list_runtimes = || {
        let start = "as_user forelink run --require --inherit -- sh -c 'echo $LD_AUDIT'";
        case.sh(&format!("{USERS}; {start}"))
    };
    assert!(list_runtimes().contains("/sw/site/runtime/"));
    case.sh("chown 4002 sw/site/runtime/*");
    assert!(list_runtimes().contains("/home/.cache/forelink/runtime/"));
}
