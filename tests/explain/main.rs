//! `explain` on whole jobs, and `bench`. tests/tracer covers that the job is unaffected.

#[allow(dead_code)]
#[path = "../programs/support.rs"]
mod support;

use serde_json::{Value, json};
use support::{Case, Way};

/// Defines `burn`, which uses processor time, so that a busy machine does not change the result.
const BURN: &str = "#include <dlfcn.h>
    #include <time.h>
    #include <unistd.h>
    #define CONSTRUCTOR __attribute__((constructor)) static void
    static void burn(long ms) {
        for (clock_t end = clock() + ms * 1000; clock() < end;)
            for (volatile int count = 0; count < 2000000; count++);
    }\n";

fn explain_job(case: &Case, command: &str) -> Value {
    case.json(&format!("forelink explain --json -- {command}"))["job"].take()
}

#[track_caller]
fn find_row<'a>(rows: &'a Value, key: &str, file_name: &str) -> &'a Value {
    let is_match = |row: &&Value| row[key].as_str().unwrap().ends_with(&format!("/{file_name}"));
    rows.as_array().unwrap().iter().find(is_match).unwrap_or_else(|| panic!("{file_name}: {rows}"))
}

#[track_caller]
fn find_program<'a>(job: &'a Value, file_name: &str) -> &'a Value {
    find_row(&job["programs"], "program", file_name)
}

fn get_number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn list_unused_libraries(program: &Value) -> Vec<&str> {
    let paths = program["unused_libraries"].as_array().unwrap().iter();
    paths.map(|path| path.as_str().unwrap().rsplit('/').next().unwrap()).collect()
}

/// Creates `./heavy`, whose start is nearly all symbol look-ups, and a script that runs it 5 times.
fn create_heavy_job() -> Case {
    let case = Case::new();
    case.sh(r#"seq 50000 | awk '{ print ".data; .globl s" $1 "; s" $1 ": .quad s" $1 }' >heavy.s
        cc -shared -z noexecstack -o libheavy.so heavy.s
        echo 'for count in 1 2 3 4 5; do ./heavy; done' >job.sh"#);
    case.compile("heavy", "int main() {}", "-Wl,--no-as-needed -lheavy");
    case
}

#[test]
fn the_command_runs_once_with_its_own_input_output_and_status() {
    let case = Case::new();
    case.sh("printf '#!/bin/sh\\necho row >>log; cat; exit 7' >job; chmod +x job");
    for arguments in ["-- ./job", "./job argument", "--timeout 300 ./job"] {
        let script = format!("rm -f log; echo input | forelink explain {arguments}");
        let outcome = case.attempt(Way::Stock, &script);
        outcome.assert_fails(7, "The command exited with status 7");
        assert_eq!((&*outcome.stdout, &*case.sh("cat log")), ("input\n", "row\n"));
    }
    case.sh("rm log; forelink explain ./job; forelink explain ./job --json; test ! -e log");
    assert!(!case.path("cache").exists());
}

#[test]
fn json_is_alone_on_standard_output_or_in_its_file() {
    let case = Case::new();
    let outcome = case.attempt(Way::Stock, "forelink explain --json -- echo text");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!((&*outcome.stderr, &report["cost"]["ran_command"]), ("text\n", &json!(true)));
    assert_eq!(case.sh("seq 9999 >out; forelink explain --json -o out -- echo text"), "text\n");
    assert_eq!(case.json("cat out")["job"]["exit_code"], 0);

    let outcome = case.attempt(Way::Stock, "forelink explain --json -- ./missing");
    outcome.assert_fails(1, "cannot run ./missing");
    assert!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["error"].is_string());
}

#[test]
fn a_bad_option_is_refused_before_the_command_runs() {
    let case = Case::new();
    for (option, status, message) in [
        ("--trace absent/file", 1, "cannot write absent/file"),
        ("--output .", 1, "cannot write ."),
        ("--timeout soon", 2, "--timeout"),
        ("--timeout 0", 2, "above 0"),
        ("--timeout nan", 2, "--timeout"),
    ] {
        let outcome = case.attempt(Way::Stock, &format!("forelink explain {option} -- touch ran"));
        outcome.assert_fails(status, message);
        assert!(!case.path("ran").exists());
    }
}

#[test]
fn the_starts_of_children_count_and_the_recommended_command_hits() {
    let case = create_heavy_job();
    let job = explain_job(&case, "sh job.sh");
    let program = &job["programs"][0];
    assert_eq!(program, find_program(&job, "heavy"));
    assert_eq!((&program["start_count"], &job["start_count"]), (&json!(5), &json!(6)));
    assert_eq!(program["reason"], "it has not been prepared");
    assert!(program["objects"][0]["path"].as_str().unwrap().ends_with("/libheavy.so"));
    assert_eq!(job["gain"]["command"], "forelink run --inherit -- sh job.sh", "{job}");
    assert_eq!(explain_job(&case, "./heavy")["gain"]["command"], "forelink run -- ./heavy");

    case.sh("forelink bench --runs 1 -- sh job.sh");
    assert_eq!(find_program(&explain_job(&case, "sh job.sh"), "heavy")["hit"], false);
    let report = case.json("forelink bench --json --inherit --runs 1 -- sh job.sh");
    assert_eq!((&report["inherit"], &report["start_count"]), (&json!(true), &json!(6)));
    assert_eq!(find_program(&explain_job(&case, "sh job.sh"), "heavy")["kind"], "snapshot");
    case.sh("FORELINK=require forelink run --inherit -- sh job.sh");

    // An enabled system's hit must not pass for the stock loader's time.
    let text = case.attempt(Way::Enabled, "forelink explain -- sh job.sh 2>&1").success();
    assert!(text.ends_with("after:\n  forelink learn -- sh job.sh\n"), "{text}");
    let text = case.sh("forelink explain -- forelink run --require -- ./heavy 2>&1");
    assert!(text.contains("not measured: `forelink run` has started it"), "{text}");
}

#[test]
fn bench_starts_no_worker_even_for_a_program_that_is_new_in_each_run() {
    let case = Case::with_versions();
    case.sh("echo 'cp prog new; ./new; rm new; echo $FORELINK >>modes' >job.sh
        forelink bench --inherit --runs 2 -- sh job.sh");
    assert_eq!(case.sh("sort modes | uniq -c | xargs"), "4 cached 5 off\n");
    assert_eq!(case.sh("forelink status --json | grep -c /new || true"), "0\n");
}

#[test]
fn a_program_behind_a_wrapper_is_reported_with_its_own_variables() {
    let case = Case::with_versions();
    case.sh("printf '#!/bin/sh\\nLD_LIBRARY_PATH=/opt exec ./prog' >wrapper; chmod +x wrapper
        forelink prepare ./wrapper ./prog");
    assert!(case.sh("forelink explain ./wrapper").contains("only the script's interpreter"));
    let job = explain_job(&case, "sh -c './prog; ./wrapper'");
    let programs = job["programs"].as_array().unwrap().iter();
    let mut rows: Vec<_> = programs
        .filter(|row| row["program"].as_str().unwrap().ends_with("/prog"))
        .map(|row| json!([row["variables"], row["reason"]]))
        .collect();
    rows.sort_by_key(|row| row[1].is_string());
    let variable = "LD_LIBRARY_PATH=/opt";
    let reason = format!("it was prepared without {variable}");
    assert_eq!(rows, [json!([[], null]), json!([[variable], reason])]);
}

#[test]
fn programs_that_cannot_hit_add_nothing_to_the_gain() {
    let case = create_heavy_job();
    case.compile("static", "int main() {}", "-static");
    let script =
        "cp heavy new; cp heavy gone; sleep 0.02; touch new; ./new; ./gone; rm gone; ./static";
    let job = explain_job(&case, &format!("sh -c '{script}'"));
    for (name, expected) in [("new", "changed"), ("gone", "removed"), ("static", "statically")] {
        let program = find_program(&job, name);
        assert!(program["reason"].as_str().unwrap().contains(expected), "{program}");
        assert_eq!(program["saved_ms"], 0.0);
    }
}

#[test]
fn constructors_are_charged_to_their_libraries() {
    let case = Case::new();
    let compile = |name, code: &str, flags| case.compile(name, &format!("{BURN}{code}"), flags);
    compile("libbusy.so", "CONSTRUCTOR a() { burn(30); } CONSTRUCTOR b() { burn(30); }", "");
    compile("libsleepy.so", "CONSTRUCTOR a() { sleep(2); }", "");
    compile("libbare.so", "CONSTRUCTOR a() { burn(60); }", "-nostartfiles");
    compile("libinner.so", "CONSTRUCTOR a() { burn(60); }", "");
    let outer = r#"CONSTRUCTOR a() { dlopen("./libinner.so", RTLD_NOW); burn(30); }
        CONSTRUCTOR b() { burn(30); }"#;
    compile("libouter.so", outer, "-fuse-ld=lld");
    compile("libbroken.so", "extern int absent; int *address = &absent;", "");
    let main = r#"CONSTRUCTOR a() { burn(60); }
        int main() {
            if (dlopen("./libbroken.so", RTLD_NOW) || dlopen("./absent.so", RTLD_NOW)) return 1;
            burn(100); dlclose(dlopen("./libouter.so", RTLD_NOW)); burn(100);
        }"#;
    compile("prog", main, "-Wl,--no-as-needed -lbusy -lsleepy -lbare");
    let job = explain_job(&case, "./prog");
    let program = find_program(&job, "prog");
    let get_ms = |name| get_number(&find_row(&program["constructors"], "path", name)["ms"]);
    for name in ["libbusy.so", "libbare.so", "libinner.so", "libouter.so", "prog"] {
        assert!((45.0..88.0).contains(&get_ms(name)), "{name}: {program}");
    }
    assert!(get_ms("libsleepy.so") > 1000.0 && get_number(&job["waiting_ms"]) > 1000.0, "{job}");
    assert!(get_number(&program["dlopen_ms"]) < 45.0 && job["exit_code"] == 0, "{job}");
    assert_eq!(find_row(&program["loads"], "path", "libinner.so")["miss"], "not learned yet");
}

#[test]
fn a_library_is_unused_only_if_no_start_thread_or_child_ran_its_code() {
    let case = Case::new();
    let names = ["always", "second", "thread", "child", "never", "data"];
    for name in names {
        let source = format!("int {name}_value; int {name}() {{ return 0; }}");
        case.compile(&format!("lib{name}.so"), &source, "-Wl,-z,separate-code");
    }
    let main = "#include <pthread.h>
        extern int data_value;
        int main(int count) {
            pthread_t id; extern void *thread(void *);
            always(); if (count == 2) second(); if (count == 9) never();
            pthread_create(&id, 0, thread, 0); pthread_join(id, 0);
            if (!fork()) child(), execl(\"/bin/true\", \"true\", 0);
            wait(0); return data_value;
        }";
    case.compile("prog", main, &format!("-w -l{}", names.join(" -l")));
    let job = explain_job(&case, "sh -c './prog; ./prog 2; ./prog'");
    assert_eq!(list_unused_libraries(find_program(&job, "prog")), ["libnever.so", "libdata.so"]);
}

#[test]
fn the_search_for_unused_libraries_keeps_patched_code_and_respects_seccomp() {
    let case = Case::new();
    let library = r#"#include <sys/mman.h>
        const volatile char byte __attribute__((section(".text#"))) = 1;
        __attribute__((constructor)) static void patch() {
            void *page = (void *)((long)&byte & -getpagesize());
            mprotect(page, 1, 7); *(char *)&byte = 0; mprotect(page, 1, 5);
        }
        int get_byte() { return byte; }"#;
    let library =
        if cfg!(target_arch = "aarch64") { library.replace("t#", "t//") } else { library.into() };
    case.compile("libpatched.so", &library, "-w");
    case.compile("libidle.so", "int idle;", "");
    let flags = "-w -Wl,--no-as-needed -lpatched -lidle";
    case.compile("prog", "int main() { return get_byte(); }", flags);
    assert_eq!(
        list_unused_libraries(find_program(&explain_job(&case, "./prog"), "prog"))[0],
        "libidle.so"
    );
    case.compile("filter", include_str!("../programs/filter.c"), "-static");
    case.compile("plain", "int main() {}", "-Wl,--no-as-needed -lidle");
    let calls =
        case.sh("strace -n -qq ./plain 2>&1 | tr -d '[' | awk '{ print $1 + 0 }' | sort -u");
    let job = explain_job(&case, &format!("./filter allow '{calls}' ./plain"));
    assert!(list_unused_libraries(find_program(&job, "plain")).is_empty());
}

#[test]
fn threads_can_load_unload_fork_and_execute_at_once() {
    let case = Case::new();
    case.write(
        "plugin.c",
        "int value; __attribute__((constructor)) static void a() { value = 1; }",
    );
    case.sh("for index in 0 1 2; do cc -shared -fPIC -o lib$index.so plugin.c; done");
    case.compile("prog", include_str!("threads.c"), "");
    let outcome = case.attempt(Way::Stock, "forelink explain --json -o report -- ./prog");
    assert_eq!((&*outcome.stdout, &*outcome.stderr, outcome.status), ("150 loads\n", "", 0));
    let job = &case.json("cat report")["job"];
    assert_eq!((&job["process_count"], &job["start_count"]), (&json!(151), &json!(2)), "{job}");
}

#[test]
fn the_time_of_system_call_stops_is_not_the_jobs() {
    let case = Case::new();
    case.compile("prog", "int main() { for (int i = 0; i < 20000; i++) getppid(); }", "-w");
    let job = explain_job(&case, "./prog");
    assert!(get_number(&job["stop_count"]) > 40_000.0);
    assert!(get_number(&job["stock_ms"]) < get_number(&job["stop_overhead_ms"]), "{job}");
}

#[test]
fn a_timeout_ends_every_process_of_the_job_and_reports() {
    let case = Case::new();
    // `cat` returns only once no process holds the pipe.
    let job = r#"sh -c '(trap "" TERM; exec sleep 600) & sleep 600'"#;
    let report = case.json(&format!("forelink explain --json --timeout 5s -- {job} 2>&1 | cat"));
    assert_eq!((&report["job"]["timed_out"], &report["job"]["signal"]), (&json!(true), &json!(15)));

    case.compile("filter", include_str!("../programs/filter.c"), "-static");
    let script =
        format!("./filter deny {} forelink explain --timeout 0.2 sleep 60", libc::SYS_ptrace);
    assert_eq!(case.attempt(Way::Stock, &script).status, 143);
    // strace is detached, and ends only with its child.
    let script = "forelink explain --timeout 1 strace -o /dev/null sh -c 'sleep 60; echo late'";
    assert_eq!(case.attempt(Way::Stock, script).stdout, "");
}

#[test]
fn the_timeline_has_each_phase_in_order() {
    let case = Case::new();
    case.compile("libplugin.so", &format!("{BURN} CONSTRUCTOR a() {{ burn(20); }}"), "");
    let main = r#"int main() { return !dlopen("./libplugin.so", RTLD_NOW); }"#;
    case.compile("prog", &format!("{BURN}{main}"), "");
    let timeline = case.json(
        r#"mv prog 'a "b\'; seq 99999 >trace.json
        forelink explain --trace trace.json -- sh -c '"$0"; :' './a "b\'; cat trace.json"#,
    );
    let events = timeline["traceEvents"].as_array().unwrap();
    let process = &events.iter().find(|it| it["args"]["name"] == r#"a "b\"#).unwrap()["pid"];
    let slices: Vec<_> =
        events.iter().filter(|it| it["ph"] == "X" && it["pid"] == *process).collect();
    for pair in slices.windows(2) {
        assert!(
            get_number(&pair[0]["ts"]) + get_number(&pair[0]["dur"]) <= get_number(&pair[1]["ts"])
        );
    }
    let find_index = |name: &str| slices.iter().position(|it| it["name"] == name).expect(name);
    let indices =
        [r#"loader a "b\"#, "dlopen libplugin.so", "constructors libplugin.so"].map(find_index);
    assert!(indices.is_sorted() && get_number(&slices[indices[2]]["dur"]) > 10_000.0, "{slices:?}");
}
