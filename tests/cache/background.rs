//! `run` starts the program at once, and leaves preparing to a worker.

use crate::list_states;
use crate::support::{Case, MISS, SOURCES, Way};

/// Succeeds only if the start hits without preparing.
const MUST_HIT: &str = "FORELINK=cached forelink run --require";

#[test]
fn a_first_start_runs_on_the_stock_loader_and_the_second_hits() {
    let case = Case::with_versions();
    assert_eq!(case.sh("forelink run ./prog"), "1 1\n");
    assert_eq!(case.sh(&format!("{MUST_HIT} ./prog")), "1 1\n");
    assert_eq!(case.sh("cp two.so libversion.so; forelink run ./prog"), "2 2\n");
    assert_eq!(case.sh(&format!("{MUST_HIT} ./prog")), "2 2\n");
    assert_eq!(case.json("forelink stats --json")["misses"], 2);
}

#[test]
fn the_worker_is_idle_and_holds_nothing_of_the_caller() {
    let case = Case::new();
    // It follows the job, so it exists while the script looks at it.
    case.write(
        "inspect",
        r#"until worker=$(pgrep -f "worker $FORELINK_CACHE .*--job=$$\$"); do sleep 0.05; done
        worker=$(echo "$worker" | head -1)
        ps -o cls= -p $worker; ionice -p $worker; readlink /proc/$worker/cwd
        test $(ps -o sid= -p $worker) = $worker
        readlink /proc/$worker/fd/* | grep -c 'pipe\|inherited'; pgrep -c -P $$ -x forelink"#,
    );
    let outcome =
        case.attempt(Way::Stock, "timeout 300 forelink run --inherit -- sh inspect 7>inherited");
    assert_eq!(
        outcome.stdout.split_whitespace().collect::<Vec<_>>(),
        ["IDL", "idle", "/", "0", "0"]
    );
}

#[test]
fn the_worker_never_executes_the_programs_own_file() {
    let case = Case::with_versions();
    // It prints how many processes have executed `prog`.
    let watcher = r#"#include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <sys/fanotify.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            struct fanotify_event_metadata events[64];
            int group = fanotify_init(FAN_CLOEXEC | FAN_NONBLOCK, O_RDONLY);
            if (fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_EXEC, AT_FDCWD, "prog") || system(arguments[1]))
                return 1;
            printf("%zd\n", read(group, events, sizeof events) / sizeof *events);
        }"#;
    case.compile("count-executions", watcher, "");
    assert_eq!(case.sh("./count-executions 'forelink run ./prog; $WAIT'"), "1 1\n1\n");
    assert_eq!(list_states(&case, "verify"), ["prog verified"]);
}

#[test]
fn a_worker_does_not_bring_back_a_removed_cache() {
    let case = Case::with_versions();
    case.sh("forelink run --inherit -- sh -c './prog; mv cache removed'");
    assert!(!case.path("cache").exists());
}

#[test]
fn process_1_and_a_subreaper_get_no_child_and_hit_the_next_time() {
    let case = Case::new();
    let subreaper = r#"#include <sys/prctl.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            return prctl(PR_SET_CHILD_SUBREAPER, 1) || execvp(arguments[1], arguments + 1);
        }"#;
    case.compile("subreaper", subreaper, "-static");
    let reporter = r#"#include <signal.h>
        #include <stdio.h>
        #include <sys/wait.h>
        int main() {
            sigset_t pending;
            sigpending(&pending);
            printf("%d %d\n", waitpid(-1, 0, __WALL), sigismember(&pending, SIGCHLD));
        }"#;
    case.compile("prog", reporter, "");
    for wrapper in ["./subreaper", "unshare --pid --fork --mount-proc"] {
        for option in ["", "--inherit"] {
            let start = format!("{wrapper} env --block-signal=CHLD forelink run {option} ./prog");
            let script = format!("rm -rf cache; {start}; {MUST_HIT} ./prog");
            assert_eq!(case.sh(&script), "-1 0\n-1 0\n", "{start}");
        }
    }
}

#[test]
fn the_cached_mode_never_prepares() {
    let case = Case::with_versions();
    let starts =
        "export FORELINK=cached; forelink run ./prog; forelink run --inherit -- sh -c './prog; :'";
    case.sh(starts);
    case.attempt(Way::Stock, &format!("{MUST_HIT} ./prog")).assert_fails(MISS, "FORELINK=cached");
    case.sh("forelink refresh");
    assert_eq!(list_states(&case, "status"), [""; 0]);
    case.sh(&format!(
        "forelink prepare ./prog; {MUST_HIT} ./prog; cp two.so libversion.so; {starts}"
    ));
    assert_eq!(list_states(&case, "status"), ["prog stale"]);
}

#[test]
fn the_children_of_a_job_are_prepared_while_it_runs() {
    let case = Case::with_versions();
    case.sh(
        "echo '#!./prog' >script; chmod +x script; ln -s prog link; cp prog copy; cp prog other",
    );
    let children = "./script; ./copy; (ulimit -s unlimited; ./other); LD_BIND_NOW=1 ./link";
    case.write("job", format!("{children}; env -u LD_AUDIT $WAIT"));
    case.sh("forelink run --inherit -- sh job; forelink stats --zero");
    case.write("job", children);
    case.sh("FORELINK=cached forelink run --inherit -- sh job");
    let statistics = case.json("forelink stats --json");
    assert_eq!((&statistics["hits"], &statistics["misses"]), (&5.into(), &0.into()));
}

#[test]
fn a_start_that_keeps_going_stale_is_recorded_once_its_files_are_stable() {
    let case = Case::with_versions();
    let script = format!(
        "for version in one two one; do cp $version.so libversion.so; forelink run ./prog; $WAIT; done
        until {MUST_HIT} ./prog 2>/dev/null; do sleep 0.5; $WAIT; done
        echo $(($(stat -c %.3Y cache/*/*.snapshot | tr -d .) - $(stat -c %.3Z libversion.so | tr -d .)))"
    );
    let output = case.sh(&script);
    let (outputs, delay) = output.trim().rsplit_once('\n').unwrap();
    assert_eq!(outputs, "1 1\n2 2\n1 1\n1 1");
    assert!(delay.parse::<u64>().unwrap() >= 4000, "{delay} ms");
}

#[test]
fn starts_from_temporary_directories_are_recorded_once_and_expire() {
    for start in ["LD_LIBRARY_PATH=$directory forelink run ./prog", "forelink run $directory/prog"]
    {
        let case = Case::with_versions();
        let unpack = "directory=$(mktemp -d -p $PWD); cp prog libversion.so $directory";
        let script = format!(
            "for _ in 1 2 3 4; do
                {unpack}; {start} >/dev/null; $WAIT; rm -r $directory; ls cache/recipes
            done | sort -u | wc -l"
        );
        assert_eq!(case.sh(&script), "1\n", "{start}");
        case.sh("forelink refresh");
        assert_eq!(list_states(&case, "status"), [""; 0], "{start}");
        // One that stays is prepared at its second start.
        case.sh(&format!("{unpack}; {start}; $WAIT; {start}"));
        assert_eq!(list_states(&case, "status"), ["prog hit"], "{start}");
    }
}

const SONAME: &str = "-Wl,-soname,lib2.so";

/// With `./prog` of `loads.c`, and `lib1.so`, which depends on `lib2.so`.
fn create_plugin_case() -> Case {
    let case = Case::new();
    // The worker executes a copy of the program, whose `$ORIGIN` must be that of the original.
    case.compile("libown.so", "", "");
    case.sh(&format!("cc -o prog {SOURCES}/loads.c -L. -Wl,--no-as-needed,-rpath,'$ORIGIN' -lown"));
    case.compile("lib2.so", "int a(void) { return 2; } int b(void) { return 3; }", SONAME);
    case.compile("lib1.so", "int a(), b(); int report(void) { return a() << 4 | b(); }", "-l2");
    case
}

/// Starts `./prog` until `start_count` starts are done, and returns what the last one printed.
fn repeat_start(case: &Case, start_count: usize, arguments: &str) -> String {
    let start = format!("FORELINK_REPORT=dlopen forelink run ./prog {arguments} 2>&1");
    (1..start_count).for_each(|_| drop(case.sh(&start)));
    case.sh(&start)
}

#[test]
fn run_alone_learns_dlopen_calls_and_rebuilds_them_when_stale() {
    let case = create_plugin_case();
    let output = repeat_start(&case, 4, "o2G o1N r1");
    assert!(output.matches("dlopen hit").count() == 2 && output.contains("r1: 23"), "{output}");
    case.compile("lib2.so", "int b(void) { return 5; } int c; int a(void) { return 4; }", SONAME);
    let output = repeat_start(&case, 1, "o2G o1N r1");
    assert!(!output.contains("dlopen hit") && output.contains("r1: 45"), "{output}");
    let output = repeat_start(&case, 2, "o2G o1N r1");
    assert!(output.matches("dlopen hit").count() == 2 && output.contains("r1: 45"), "{output}");
    assert_eq!(list_states(&case, "verify"), ["prog verified"]);
    // What `run` has learned is derived, and no user data.
    assert_eq!(
        case.sh("ls cache/recipes | wc -l; forelink clean >/dev/null; ls cache"),
        "1\nruntime\n"
    );
}

#[test]
fn a_load_that_cannot_be_recorded_is_tried_once() {
    let case = create_plugin_case();
    case.compile("lib3.so", "int report(void) { return 3; }", "-Wl,-F,lib2.so");
    repeat_start(&case, 3, "o1N o3N");
    let list_histories = || case.sh("stat -c %y cache/activity/*.history");
    let expected = list_histories();
    assert_eq!(repeat_start(&case, 3, "o1N o3N").matches("dlopen hit").count(), 1);
    assert_eq!(list_histories(), expected);
}

#[test]
fn a_program_that_restricts_itself_is_not_harmed_by_learning() {
    let case = create_plugin_case();
    let source = r#"#include <dlfcn.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <pthread.h>
        #include <sys/prctl.h>
        #include <sys/resource.h>
        #include <sys/syscall.h>
        static void *load_filtered(void *path) {
            struct sock_filter code[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_prlimit64, 0, 1),
                BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
                BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
            };
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code});
            return dlopen(path, RTLD_NOW);
        }
        int main() {
            pthread_t thread;
            void *handle;
            pthread_create(&thread, 0, load_filtered, "./lib2.so");
            pthread_join(thread, &handle);
            setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0});
            return !handle || !dlopen("./lib1.so", RTLD_NOW);
        }"#;
    case.compile("prog", source, "-pthread");
    case.sh("forelink run --require ./prog; FORELINK_OPTIONAL_CALLS=allow forelink run --require ./prog");
    case.sh("! ls cache/activity/*.calls");
}

#[test]
fn a_declared_filter_allows_counting_and_learning() {
    let case = create_plugin_case();
    case.compile("filter", include_str!("../programs/filter.c"), "-static");
    let start = format!("./filter deny {} forelink run --require ./prog o1N", libc::SYS_acct);
    for (declaration, expected) in [("", 0), ("allow", 1)] {
        case.sh(&format!("FORELINK_OPTIONAL_CALLS={declaration} {start}; forelink refresh"));
        assert_eq!(case.json("forelink stats --json")["hits"], expected);
        assert_eq!(case.sh("find cache -name '*.dlopen'").lines().count(), expected);
    }
}

#[test]
fn stats_counts_each_start_once() {
    let case = Case::with_versions();
    case.sh("forelink run ./prog");
    case.sh(
        "for _ in $(seq 20); do forelink run ./prog & done; wait; FORELINK=off forelink run ./prog",
    );
    case.sh("touch libversion.so; forelink run ./prog");
    let statistics = case.json("forelink stats --json");
    let misses = serde_json::json!([
        { "reason": "a file has changed", "count": 1 },
        { "reason": "it has not been prepared", "count": 1 },
    ]);
    assert_eq!((&statistics["hits"], &statistics["misses_by_reason"]), (&20.into(), &misses));
    assert!(case.sh("forelink stats").contains("20 (91%)"));
    assert_eq!(case.json("forelink stats --zero --json")["starts"], 0);
    let statistics =
        case.json("forelink run --require ffprobe -version >&2; forelink stats --json");
    assert!(statistics["saved_ms"].as_f64().unwrap() > 5.0, "{statistics}");
}

#[test]
fn status_opens_with_a_summary_that_fits_a_screen() {
    let case = Case::with_versions();
    case.sh("mkdir many; for n in $(seq 40); do cp /usr/bin/true many/$n; done
        forelink prepare many ./prog; touch libversion.so");
    let summary = case.sh("script -qec 'forelink status' /dev/null");
    assert!(summary.contains("40 hit, 1 stale"), "{summary}");
    assert!(summary.lines().count() <= 24 && summary.contains("/prog"), "{summary}");
    let listing = case.sh("forelink status");
    assert!(listing.lines().next().unwrap().contains("40 hit, 1 stale"), "{listing}");
    assert_eq!(listing.matches("many/").count(), 40);
}
