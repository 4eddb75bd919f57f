//! Each command reports all that happened, in its text, its JSON and its exit status.

use serde_json::Value;

use crate::support::{Case, Way};
use crate::{CREATE_ROOT, list_states, run_json, summarize_rows};

#[test]
fn an_ignored_cache_is_named_with_the_cause() {
    let case = Case::with_versions();
    case.sh("mkdir -m 775 cache; forelink run ./prog");
    for (command, status) in [
        ("status", 1),
        ("verify", 1),
        ("refresh", 1),
        ("prepare ./prog", 1),
        ("prepare --all", 1),
        ("prefetch --boot", 1),
        ("explain ./prog", 0),
    ] {
        let (actual_status, report) = run_json(&case, &format!("forelink {command} --json"));
        let text = case.attempt(Way::Stock, &format!("forelink {command} 2>&1")).stdout;
        let expected = "/cache is ignored: another user can write to it";
        assert!(
            report.to_string().contains(expected) && text.contains(expected),
            "{report} {text}"
        );
        assert_eq!(actual_status, status, "{command}");
    }
}

#[test]
fn the_error_for_an_uncached_program_is_printed_once() {
    let case = Case::new();
    case.sh("forelink prepare true");
    for command in ["status", "verify", "refresh"] {
        let outcome = case.attempt(Way::Stock, &format!("forelink {command} cat"));
        outcome.assert_fails(1, "holds nothing for cat");
        assert_eq!((outcome.stderr.matches("holds nothing").count(), &*outcome.stdout), (1, ""));
    }
    let (status, report) = run_json(&case, "forelink status --json cat");
    assert_eq!((status, report["entries"][0]["state"].as_str()), (1, Some("failed")));
}

#[test]
fn a_new_program_that_fails_is_in_the_json_and_the_status() {
    let case = Case::new();
    case.sh(&format!(
        "{CREATE_ROOT}; forelink prepare --all --root root; cp /usr/bin/false root/usr/bin/b"
    ));
    let run = |command| {
        run_json(
            &case,
            &format!(
                "unset FORELINK_CACHE; forelink {command} --root root --json 3>>root/usr/bin/b"
            ),
        )
    };
    let (status, report) = run("refresh");
    assert_eq!(
        (status, summarize_rows(&report["entries"])),
        (1, vec!["a hit".into(), "b failed".into()])
    );
    let (status, report) = run("prepare --all");
    assert_eq!(status, 1);
    assert!(summarize_rows(&report["programs"]).contains(&"b failed".into()), "{report}");
}

#[test]
fn prepare_all_takes_or_reports_every_executable() {
    let case = Case::new();
    let report = case.json(&format!(
        "{CREATE_ROOT}; cd root; deep=usr/lib/triplet/editor/3.0/plug-ins/png; mkdir -p $deep opt srv
        cp usr/bin/a $deep/deep; ln usr/bin/a usr/bin/link; ln -s ../srv opt/elsewhere
        echo '#!/bin/sh' >usr/bin/script; chmod +x usr/bin/script; install -m 4755 usr/bin/a usr/bin/set-id
        forelink prepare --all --root . --json"
    ));
    assert_eq!(
        summarize_rows(&report["programs"]),
        ["a prepared", "deep prepared", "set-id declined"]
    );
    let skipped: Vec<_> =
        report["skipped"].as_array().unwrap().iter().map(|it| &it["path"]).collect();
    assert_eq!(skipped, ["/opt/elsewhere", "/usr/bin/link", "/usr/bin/script"]);
}

#[test]
fn prepare_takes_the_programs_in_a_directory() {
    let case = Case::with_versions();
    case.compile("static", "int main() {}", "-static");
    case.sh("mkdir -p env/bin env/libexec; mv static env/bin; cp /usr/bin/true env/libexec
        cp prog libversion.so env/bin; echo '#!/bin/sh' >env/bin/script; chmod +x env/bin/script");
    let report = case.json("forelink prepare --json ./env");
    let list_names = |key: &str| {
        let rows = report.as_array().unwrap().iter().filter(|row| !row[key].is_null());
        rows.map(|row| row["program"].as_str().unwrap().rsplit('/').next().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [list_names("kind"), list_names("skipped")],
        [["prog", "true"], ["static", "script"]]
    );
    case.assert_hits("$LAUNCH env/bin/prog");
    assert_eq!(list_states(&case, "status env/libexec"), ["true hit"]);
}

#[test]
fn each_report_names_the_kind_of_entry_and_the_cause_of_a_fallback() {
    let case = Case::with_versions();
    for (flags, kind, words) in
        [("", "snapshot", "snapshot"), ("-z execstack", "bindings", "executable stack")]
    {
        let rebuild = format!("cc -shared -fPIC -DVERSION=one {flags} -o libversion.so lib.c");
        for (setup, command, pointer) in [
            (&*rebuild, "prepare ./prog", "/0"),
            (":", "status", "/entries/0"),
            (&*rebuild, "refresh", "/entries/0"),
            (":", "explain ./prog", ""),
            (":", "bench --runs 1 ./prog", ""),
        ] {
            let text = case.sh(&format!("{setup}; forelink {command}"));
            assert!(text.contains(kind) && text.contains(words), "{text}");
            let (name, rest) = command.split_once(' ').unwrap_or((command, ""));
            let report = case.json(&format!("forelink {name} --json {rest}"));
            let row: &Value = report.pointer(pointer).unwrap();
            assert_eq!(row["kind"], kind, "{command}");
            assert_eq!(
                row["declined"].to_string().contains("executable stack"),
                kind == "bindings",
                "{row}"
            );
        }
    }
}

#[test]
fn refresh_of_one_program_labels_the_size_of_the_whole_cache() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog true");
    let get_bytes = |command| case.json(&format!("forelink {command} --json"))["bytes"].as_u64();
    assert_eq!(get_bytes("refresh ./prog"), get_bytes("status"));
    assert!(get_bytes("status ./prog") < get_bytes("status"));
    let total = case.sh("forelink refresh");
    let expected = total.trim_end().replace(": 2 hit;", ": 1 hit;") + " in the whole cache";
    assert_eq!(case.sh("forelink refresh ./prog").trim_end(), expected);
}
