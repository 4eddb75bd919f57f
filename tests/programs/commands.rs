//! The commands that fill, report on and empty the cache.

use serde_json::{Value, json};

use crate::support::{Case, MISS, Way};

fn states(case: &Case, command: &str) -> Vec<Value> {
    let report = case.json(&format!("forelink {command} --json"));
    report["entries"].as_array().unwrap().iter().map(|entry| entry["state"].clone()).collect()
}

fn reason(case: &Case, variables: &str) -> String {
    let report = case.json(&format!("{variables} forelink explain ./prog --json"));
    assert_eq!(report["hit"], false);
    report["reason"].as_str().unwrap().into()
}

#[test]
fn an_entry_is_prepared_goes_stale_is_refreshed_and_is_dropped() {
    let case = Case::with_versions();
    assert!(case.sh("forelink status").contains("empty"));
    let prepared = &case.json("forelink prepare --json ./prog")[0];
    assert_eq!((&prepared["libraries"], &prepared["error"]), (&json!(2), &Value::Null));
    assert_eq!(prepared["bytes"], case.snapshot().metadata().unwrap().len());
    assert_eq!(states(&case, "status"), ["hit"]);
    assert_eq!(states(&case, "verify"), ["verified"]);

    case.sh("cp two.so libversion.so");
    assert_eq!(states(&case, "status"), ["stale"]);
    assert!(case.sh("forelink status").contains("libversion.so"));
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "libversion.so");
    assert_eq!(states(&case, "refresh"), ["refreshed"]);
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "2 2\n");
    assert_eq!(states(&case, "refresh"), ["hit"]);

    case.sh("cp prog new; mv new prog");
    assert_eq!(states(&case, "refresh"), ["refreshed"]);
    assert!(case.snapshot().exists());
    case.sh("rm prog");
    assert_eq!(states(&case, "refresh"), ["removed"]);
    assert_eq!(case.sh("find cache -name '*.snapshot' -o -name '*.manifest'"), "");
    assert_eq!(states(&case, "status"), ["removed"]);
}

#[test]
fn refresh_keeps_the_variables_the_working_directory_and_the_kind_of_layout() {
    let case = Case::with_versions();
    let start = "cd sub; LD_LIBRARY_PATH=. $LAUNCH ../prog";
    case.sh("mkdir sub; cp one.so sub/libversion.so; cd sub
        LD_LIBRARY_PATH=. forelink prepare --fixed ../prog
        cp ../two.so libversion.so; cd /; forelink refresh");
    assert_eq!(case.assert_hits(start).stdout, "2 2\n");
    assert_eq!(case.json("forelink status --json")["entries"][0]["fixed"], true);

    case.sh("cp one.so sub/libversion.so");
    assert_eq!(case.require(Way::Run, start).success(), "1 1\n");
    assert_eq!(case.json("forelink status --json")["entries"][0]["fixed"], true);
}

#[test]
fn clean_removes_the_named_program_or_all_and_nothing_of_the_users() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog true
        mkdir cache/0123456789abcdef; echo mine | tee cache/notes cache/0123456789abcdef/notes");
    assert_eq!(case.json("forelink clean --json ./prog")["removed"], 1);
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "not been prepared");
    case.require(Way::Enabled, "$LAUNCH true").success();
    case.attempt(Way::Stock, "forelink clean ./prog").assert_fails(1, "holds nothing");
    assert_eq!(case.json("forelink clean --json")["removed"], 1);
    assert_eq!(
        case.sh("find cache -type f -size +0 ! -path '*/runtime/*' -exec cat {} +"),
        "mine\nmine\n"
    );
}

#[test]
fn explain_names_the_file_or_variable_behind_a_miss() {
    let case = Case::with_versions();
    assert!(reason(&case, "").contains("not been prepared"));
    case.sh("forelink prepare ./prog");
    let report = case.json("forelink explain --json ./prog");
    assert_eq!(report["hit"], true);
    assert!(report["cost"]["objects"].to_string().contains("libversion.so"));
    assert!((0.0..=1.0).contains(&report["cost"]["loader_share"].as_f64().unwrap()));
    assert!(case.sh("forelink explain ./prog").contains("hit, from a snapshot"));

    assert!(reason(&case, "LD_LIBRARY_PATH=/opt").contains("LD_LIBRARY_PATH=/opt"));
    case.sh("touch libc.so.6");
    assert!(reason(&case, "").contains(case.path("libc.so.6").to_str().unwrap()));
    case.sh("rm libc.so.6; touch libversion.so");
    assert!(reason(&case, "").contains(case.path("libversion.so").to_str().unwrap()));
    case.sh("touch prog");
    assert!(reason(&case, "").contains("the program's file has changed"));
}

#[test]
fn bench_names_its_way_in_and_says_when_nothing_is_accelerated() {
    let case = Case::with_versions();
    for (way, name) in [(Way::Stock, "run"), (Way::Enabled, "enable")] {
        let report = case.attempt(way, "forelink bench --json --runs 5 -- ./prog").success();
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_eq!((&report["way_in"], &report["runs"]), (&json!(name), &json!(5)));
        assert_eq!(report["miss"], Value::Null);
        assert!(report["speedup"]["low"].as_f64() <= report["speedup"]["high"].as_f64());
    }
    case.compile("alone", "int main() {}", "-static");
    let text = case.sh("forelink bench --runs 5 -- ./alone");
    assert!(text.contains("No gain") && text.contains("statically linked"), "{text}");
    case.attempt(Way::Stock, "forelink bench -- ./missing").assert_fails(1, "./missing");
}

#[test]
fn odd_names_of_programs_and_directories_stay_text() {
    let case = Case::with_versions();
    let name = r#"name=$(printf 'a b"$x;\\\n\377é'); "#;
    case.sh(&format!(
        r#"{name}mkdir "$name"; cp prog "$name/$name"; cp two.so "$name/libversion.so"
        forelink prepare "$name/$name"; touch "$name/libversion.so""#
    ));
    assert_eq!(states(&case, "refresh"), ["refreshed"]);
    assert_eq!(case.assert_hits(&format!(r#"{name}$LAUNCH "$name/$name""#)).stdout, "2 2\n");
    for cache in ["with space", "with:colon", "with$LIB", &"long/".repeat(300)] {
        case.assert_same(&format!("FORELINK_CACHE='{cache}' $LAUNCH ./prog"));
    }
}

#[test]
fn a_user_needs_no_root_and_gets_a_cache_at_home() {
    let case = Case::with_versions();
    case.sh("mkdir home; chown 65534 home");
    let start = "unset FORELINK_CACHE; HOME=$PWD/home $NOBODY $LAUNCH ./prog";
    assert_eq!(case.require(Way::Run, start).success(), "1 1\n");
    case.sh("ls home/.cache/forelink/*/*.snapshot");
    let homeless = "unset FORELINK_CACHE HOME; $NOBODY $LAUNCH ./prog";
    assert_eq!(case.attempt(Way::Run, homeless).success(), "1 1\n");
}
