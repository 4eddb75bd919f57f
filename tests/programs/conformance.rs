//! Each directory in `cases` stands for a kind of fault. Its `case.sh` defines `build`, perhaps
//! `run` and `change`, and sets `EXPECT`:
//!
//! | `EXPECT` | `run` gives what stock gives, and |
//! |---|---|
//! | `hit` | each start hits, from a snapshot unless `SNAPSHOT=no`, and with a fixed layout unless `FIXED=no` |
//! | `stale` | it hits until `change`, and then misses |
//! | `declined` | `prepare` refuses it with `REASON` |
//! | `any` | some starts may miss |
//!
//! `prepare` may be defined too, if more than `./prog` has to be prepared.
//! `$COMMON` holds the sources of a program that prints which copy of a library it got.
//! `CASE='NAME...'` in the tests' environment selects some.

use std::fs;
use std::panic::catch_unwind;

use rayon::prelude::*;

use crate::support::{Case, MISS, SOURCES, Way};

const PRELUDE: &str = r#"
    run() { $LAUNCH ./prog; }
    change() { :; }
    prepare() { forelink prepare "$@" ./prog; }
    . ./case.sh
"#;

/// A script that has the case's functions and settings.
pub fn step(step: &str) -> String {
    format!("COMMON='{SOURCES}/common'{PRELUDE}{step}")
}

fn check(name: &str) {
    let case = Case::from_directory(&format!("cases/{name}"));
    let setting = |name: &str| case.sh(&step(&format!("printf %s \"${name}\"")));
    let run = step("run");
    case.sh(&step("build"));
    let prepared = case.attempt(Way::Stock, &step("prepare"));
    match setting("EXPECT").as_str() {
        "hit" => {
            let has_snapshot = !prepared.success().contains("no snapshot");
            assert_eq!(has_snapshot, setting("SNAPSHOT") != "no", "{name}");
            case.sh(&step("change"));
            case.assert_hits(&run);
            case.sh("forelink verify");
            if setting("FIXED") != "no" {
                case.sh(&step("prepare --fixed"));
                case.assert_hits(&run);
            }
        }
        "stale" => {
            case.assert_hits(&run);
            case.sh(&step("change"));
            let start = case.require(Way::Enabled, &step("run 2>&1 | grep 'is not accelerated'"));
            start.success();
            case.assert_same(&run);
        }
        "declined" => {
            prepared.assert_fails(1, &setting("REASON"));
            case.require(Way::Run, "$LAUNCH ./prog").assert_fails(MISS, &setting("REASON"));
            case.assert_same(&run);
        }
        "any" => {
            case.assert_same(&run);
            case.sh(&step("change"));
            case.assert_same(&run);
        }
        other => panic!("EXPECT={other}"),
    }
}

#[test]
fn every_case_matches_stock_through_both_ways_in() {
    each_case(check);
}

pub fn each_case(check: fn(&str)) {
    let directories = fs::read_dir(format!("{SOURCES}/cases")).unwrap();
    let mut names: Vec<_> =
        directories.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| {
        std::env::var("CASE")
            .ok()
            .is_none_or(|chosen| chosen.split_whitespace().any(|it| it == name))
    });
    assert!(!names.is_empty());
    let failed: Vec<_> =
        names.par_iter().filter(|name| catch_unwind(|| check(name)).is_err()).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

/// Without this, a root on which the runtime never ran would pass every other test.
#[test]
fn a_miss_exits_125_where_a_hit_is_required() {
    let case = Case::new();
    case.compile("prog", "int main() { return 7; }", "");
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "has not been prepared");
    assert_eq!(case.attempt(Way::Enabled, "$LAUNCH ./prog").status, 7);
    case.require(Way::Run, "FORELINK=off $LAUNCH ./prog").assert_fails(MISS, "FORELINK=off");
    assert_eq!(case.require(Way::Run, "$LAUNCH ./prog").status, 7);
    assert!(case.snapshot().exists());
    assert_eq!(case.require(Way::Enabled, "$LAUNCH ./prog").status, 7);
    assert_eq!(case.in_sandbox("$LAUNCH ./prog").status, 7);
    assert_eq!(case.json("forelink status --json")["entries"][0]["state"], "hit");
}
