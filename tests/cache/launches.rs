//! What `run` does where it cannot prepare.

use crate::support::{Case, MISS, Way};
use crate::{count_forks, list_states};

/// usage: filter kill|trap NUMBER PROG ARG...
const FILTER: &str = r#"#include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <stdlib.h>
    #include <sys/prctl.h>
    #include <unistd.h>
    int main(int count, char **arguments) {
        struct sock_filter code[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, atoi(arguments[2]), 0, 1),
            BPF_STMT(BPF_RET, *arguments[1] == 'k' ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_TRAP),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog program = {4, code};
        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
            return 99;
        return execvp(arguments[3], arguments + 3);
    }"#;

#[test]
fn a_filter_that_kills_a_call_of_preparing_costs_one_silent_attempt() {
    use libc::*;
    let case = Case::with_versions();
    case.compile("filter", FILTER, "-static");
    let calls =
        [SYS_ptrace, SYS_sched_setaffinity, SYS_fdatasync, SYS_fchmod, SYS_flock, SYS_statfs];
    for (action, call) in calls.map(|call| ("kill", call)).into_iter().chain([("trap", SYS_ptrace)])
    {
        let start = format!("./filter {action} {call} forelink run ./prog");
        let outcome = case
            .attempt(Way::Stock, &format!("rm -rf cache; ulimit -c unlimited; {start}; ls core*"));
        assert_eq!(outcome.stdout, "1 1\n", "{start}");
        assert!(outcome.stderr.starts_with("ls: "), "{start}: {outcome:?}");
        // A tracer is one of the inputs, so the first traced start is another attempt.
        assert_ne!(count_forks(&case, &start), 0, "{start}");
        assert_eq!(count_forks(&case, &start), 0, "{start}");
        case.sh("forelink run ./prog");
        assert_eq!(list_states(&case, "status"), ["prog hit"]);
    }
    let required = format!("rm -r cache; ./filter kill {SYS_ptrace} forelink run --require ./prog");
    case.attempt(Way::Stock, &required).assert_fails(MISS, "ptrace");
}

#[test]
fn a_failure_is_not_repeated_until_its_inputs_change() {
    let case = Case::with_versions();
    case.compile("static", "int main() {}", "-static");
    assert_eq!([0; 2].map(|_| count_forks(&case, "forelink run ./static")), [2, 0]);
    case.sh("cp prog static");
    assert_eq!(count_forks(&case, "forelink run ./static"), 2);
    assert_eq!(list_states(&case, "status"), ["static hit"]);

    case.sh("forelink clean; exec 3>>libversion.so; forelink run ./prog; $WAIT");
    let list_records = || case.sh("stat -c %y cache/manifests/*.failure");
    let expected = list_records();
    case.sh("exec 3>>libversion.so; forelink run ./prog; $WAIT");
    assert_eq!((list_records(), list_states(&case, "status")), (expected, vec![]));
    case.sh("forelink run ./prog");
    assert_eq!(list_states(&case, "status"), ["prog hit"]);

    case.sh("forelink clean; mv libversion.so away; ! forelink run ./prog");
    assert_eq!(list_states(&case, "status"), ["prog declined"]);
    case.sh("mv away libversion.so; forelink run ./prog");
    assert_eq!(list_states(&case, "status"), ["prog hit"]);
}

#[test]
fn a_search_path_that_cannot_be_searched_is_recorded_once() {
    let case = Case::with_versions();
    case.sh("touch file; ln -s loop loop");
    for name in ["file", "loop", &"long".repeat(100)] {
        let start = format!("env LD_LIBRARY_PATH=$PWD/{name} forelink run ./prog");
        let stock = case.attempt(Way::Stock, &start.replace("forelink run", ""));
        assert_eq!(case.attempt(Way::Stock, &start), stock);
        let start = format!("sh -c 'exec {start}' 2>/dev/null || : ");
        count_forks(&case, &start);
        assert_eq!(count_forks(&case, &start), 0, "{name}");
    }
}

#[test]
fn run_leaves_fallback_bindings_when_a_snapshot_is_possible_again() {
    let case = Case::with_versions();
    case.sh(
        "cc -shared -fPIC -DVERSION=two -z execstack -o libversion.so lib.c; forelink run ./prog",
    );
    let get_kind = || case.json("forelink status --json")["entries"][0]["kind"].clone();
    assert_eq!(get_kind(), "bindings");
    case.sh("cp two.so libversion.so; forelink run ./prog");
    assert_eq!(get_kind(), "snapshot");
}

#[test]
fn run_creates_no_child_in_a_new_pid_namespace() {
    let case = Case::new();
    let start = "unshare --pid $LAUNCH timeout 60 sh -c 'echo $$'";
    assert_eq!(case.assert_same(start).stdout, "1\n");
    case.require(Way::Run, start).assert_fails(MISS, "PID namespace");
    case.sh("forelink prepare timeout");
    assert_eq!(case.require(Way::Run, start).success(), "1\n");
}

#[test]
fn the_program_keeps_the_record_lock_that_it_inherits_on_its_own_file() {
    let case = Case::new();
    let holder = r#"#include <fcntl.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            struct flock range = {F_RDLCK};
            return fcntl(open("prog", O_RDONLY), F_SETLK, &range) || execvp(arguments[1], arguments + 1);
        }"#;
    case.compile("hold", holder, "-static");
    let reporter = r#"#define _GNU_SOURCE
        #include <fcntl.h>
        #include <stdio.h>
        int main() {
            struct flock range = {F_WRLCK};
            fcntl(open("prog", O_RDONLY), F_OFD_GETLK, &range);
            puts(range.l_type == F_RDLCK ? "locked" : "unlocked");
        }"#;
    case.compile("libempty.so", "", "");
    case.compile("prog", reporter, "-Wl,--no-as-needed -lempty");
    case.sh("echo '#!./prog' >script; chmod +x script");
    for command in ["./prog ./prog", "./script"] {
        for change in ["rm -rf cache", ":", "touch libempty.so"] {
            let outcome = case.require(Way::Run, &format!("{change}; ./hold $LAUNCH {command}"));
            assert_eq!(outcome.success(), "locked\n", "{change}; {command}");
        }
    }
}

#[test]
fn nothing_is_recorded_while_the_disk_is_full() {
    let script = "set -e; mkdir cache; mount -t tmpfs -o size=2m,mode=755 none cache
        forelink run --require true; cat /dev/zero >cache/filler || :
        strace -f -o calls -e trace=ptrace forelink run ./prog; grep -c 'ptrace(' calls || :
        rm cache/filler; forelink run ./prog; $WAIT; forelink status | grep -o '2 hit'";
    assert_eq!(Case::with_versions().in_sandbox(script).success(), "1 1\n0\n1 1\n2 hit\n");
}
