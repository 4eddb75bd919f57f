//! The cache engine, through the commands.

mod background;
mod compatibility;
mod concurrency;
mod environments;
mod interleavings;
mod kept_bindings;
mod launches;
mod recipes;
mod reports;
#[allow(dead_code)]
#[path = "../programs/support.rs"]
mod support;
mod user_data;
mod visibility;

use serde_json::Value;
use support::{Case, Way};

/// Creates `./root`, which holds only the loader, libc and `/usr/bin/a`.
const CREATE_ROOT: &str = "unset FORELINK_CACHE; mkdir -p root/usr/bin root/etc root/var/cache
    cp /usr/bin/true root/usr/bin/a
    for file in $(ldd root/usr/bin/a | grep -o '/[^ ]*'); do
        install -D $file root$(realpath $file)
        test -e root$file || { mkdir -p root${file%/*}; ln -s $(realpath $file) root$file; }
    done";

/// Runs a script that prints JSON, whatever its status.
#[track_caller]
fn run_json(case: &Case, script: &str) -> (i32, Value) {
    let outcome = case.attempt(Way::Stock, script);
    (
        outcome.status,
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}")),
    )
}

/// Returns `FILE_NAME STATE` for each of `rows`, sorted.
fn summarize_rows(rows: &Value) -> Vec<String> {
    let summarize = |row: &Value| {
        let name = row["program"].as_str().unwrap().rsplit('/').next().unwrap();
        format!("{name} {}", row["state"].as_str().unwrap())
    };
    let mut summaries: Vec<_> = rows.as_array().unwrap().iter().map(summarize).collect();
    summaries.sort();
    summaries
}

#[track_caller]
fn list_states(case: &Case, command: &str) -> Vec<String> {
    summarize_rows(&run_json(case, &format!("forelink {command} --json")).1["entries"])
}

/// Returns the names, inodes and times of all entry files, which change with each build.
fn list_entry_files(case: &Case) -> String {
    case.sh("find cache/???????????????? -type f -printf '%p %i %T@\\n' | sort")
}

/// Counts the children that `command` itself creates.
fn count_forks(case: &Case, command: &str) -> usize {
    let script =
        format!("strace -o calls -e trace=clone,clone3,fork,vfork {command} >/dev/null; cat calls");
    case.sh(&script).lines().filter(|line| line.contains("clone") || line.contains("fork(")).count()
}
