//! `forelink run` leaves no trace in the program, whichever path it takes to it.

use crate::support::{Case, MISS, Way};

const STATE: &str = include_str!("state.c");

/// With `./prog`, which prints its state, and needs `libempty.so`.
fn reporting() -> Case {
    let case = Case::new();
    case.compile("libempty.so", "", "");
    case.compile("prog", STATE, "-Wl,--no-as-needed -lempty");
    case
}

#[test]
fn the_first_start_a_hit_and_a_stale_start_inherit_what_stock_inherits() {
    let case = reporting();
    case.write_executable("script", "#!./prog an option\n");
    for start in [
        "$LAUNCH ./prog",
        "$LAUNCH ./prog '' --require -- 'two words' <&- 2>&- 7<prog",
        "PATH=:$PATH $LAUNCH prog",
        "$LAUNCH ./script argument",
        "PATH=./:$PATH env $LAUNCH script",
        "env --ignore-signal=PIPE,CHLD,TRAP --block-signal=ALRM,SEGV,URG $LAUNCH ./prog",
        "env --block-signal=CHLD $LAUNCH ./prog",
        "ulimit -Sn 100; ulimit -s unlimited; $LAUNCH ./prog",
        "setarch -R taskset 1 setpriv --pdeathsig TERM $LAUNCH ./prog",
        "env -i PATH=$PATH FORELINK_CACHE=$FORELINK_CACHE =odd EMPTY= $LAUNCH ./prog",
        "LD_LIBRARY_PATH=/nowhere MALLOC_ARENA_MAX=2 $LAUNCH ./prog",
    ] {
        let stock = case.attempt(Way::Stock, &unmarked(start));
        assert_eq!(stock.status, 9, "{stock:?}");
        for change in ["rm -rf cache", ":", "touch libempty.so"] {
            case.sh(change);
            assert_eq!(stock, case.require(Way::Run, &unmarked(start)), "after {change}: {start}");
        }
    }
}

/// These tests compare the environment, which must not tell the way in.
fn unmarked(script: &str) -> String {
    format!("launch=$LAUNCH; unset LAUNCH; LAUNCH=$launch; {script}")
}

#[test]
fn a_start_that_is_not_accelerated_inherits_the_same() {
    let case = reporting();
    let auditor = "unsigned la_version(unsigned version) { return version; }";
    case.compile("auditor.so", auditor, "");
    for variables in [
        "FORELINK=off",
        "LD_AUDIT=./auditor.so",
        "LD_BIND_NOT=1",
        "GLIBC_TUNABLES=glibc.malloc.perturb=1:glibc.pthread.rseq=0",
    ] {
        let start = unmarked(&format!("{variables} $LAUNCH ./prog"));
        for _ in 0..2 {
            assert_eq!(case.assert_same(&start).status, 9);
        }
    }
}

#[test]
fn the_program_keeps_its_process_id_input_and_fatal_signals() {
    let case = Case::new();
    case.sh("forelink prepare sh cat yes");
    case.assert_hits("echo input | $LAUNCH cat");
    case.assert_hits("exec $LAUNCH sh -c 'echo $(($$ - $0))' $$");
    let ends = case.assert_hits(
        "for signal in TERM KILL SEGV; do $LAUNCH sh -c \"kill -$signal \\$\\$\"; echo $?; done
        { $LAUNCH yes; echo $? >status; } | head -1; cat status",
    );
    assert_eq!(ends.stdout, "143\n137\n139\ny\n141\n");
}

#[test]
fn children_are_covered_only_with_inherit() {
    let case = Case::with_versions();
    let programs = || case.json("forelink status --json")["entries"].to_string();
    assert_eq!(case.sh("forelink run --require -- sh -c './prog; :'"), "1 1\n");
    assert!(!programs().contains("/prog"));

    let inherited = "FORELINK=require forelink run --inherit -- sh -c 'sh -c ./prog; :'";
    assert_eq!(case.sh(inherited), "1 1 audited\n");
    assert!(programs().contains("/prog"));
    case.sh("cp two.so libversion.so");
    assert_eq!(case.sh(inherited), "2 2 audited\n");

    case.compile("declined", "int main() { return 5; }", "-z execstack");
    let child = "forelink run --inherit -- sh -c './declined; echo $?'";
    assert_eq!(case.sh(child), "5\n");
    assert_eq!(case.sh(&format!("FORELINK=require {child}")), "125\n");
}

#[test]
fn children_that_cannot_be_prepared_still_run() {
    let case = Case::with_versions();
    let start = "timeout 200 $NOBODY forelink run --inherit -- sh -c 'sh -c ./prog; :'";
    assert_eq!(case.sh(start), "1 1\n");
    case.sh("forelink run --require true");
    assert_eq!(case.sh(start), "1 1 audited\n");
}

#[test]
fn children_that_inherit_outlive_a_clean() {
    let case = Case::with_versions();
    let outcome = case.attempt(
        Way::Stock,
        "forelink run --inherit -- sh -c './prog; forelink clean >/dev/null; ./prog'",
    );
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("1 1 audited\n1 1 audited\n", ""));
}

/// Without `/proc` the runtime knows only the script's name, which is not the mapped program.
#[test]
fn a_long_script_that_inherits_runs_without_proc() {
    let case = Case::new();
    case.write_executable(
        "script",
        format!("#!/bin/sh\necho ran\nexit\n{}", "#\n".repeat(1 << 20)),
    );
    let start = "forelink run --inherit -- sh -c 'umount -l /proc; ./script'";
    assert_eq!(case.in_sandbox(start).success(), "ran\n");
}

#[test]
fn first_starts_may_race() {
    let case = Case::with_versions();
    let starts = "for _ in $(seq 12); do $LAUNCH ./prog & done; wait";
    assert_eq!(case.require(Way::Run, starts).success(), "1 1\n".repeat(12));
    assert!(case.snapshot().exists());
}

#[test]
fn a_prepared_program_is_executed_before_libc_starts() {
    let case = Case::with_versions();
    let executions = |name: &str| {
        case.sh(&format!(
            "strace -o calls -e trace=execve,set_tid_address forelink run --require ./{name} >&2
            head -2 calls | grep -c ^execve"
        ))
    };
    case.sh("echo '#!./prog' >script; chmod +x script; forelink run ./prog");
    assert_eq!([executions("prog"), executions("script")], ["2\n"; 2]);
    case.sh("rm -r cache/runtime");
    assert_eq!(executions("prog"), "1\n");
}

#[test]
fn the_search_and_its_errors_are_those_of_execvp() {
    let case = reporting();
    // Bindings serve any copy of the program, so only the kernel refuses `plain/prog`.
    case.sh("mkdir directory directory/prog plain pipe; cp prog plain; mkfifo pipe/prog
        forelink prepare --portable ./prog; chmod -x plain/prog");
    let long = "/.".repeat(600);
    for first in ["absent", "directory", "plain", "pipe", "prog", &format!("$PWD{long}")] {
        let start = unmarked(&format!("PATH={first}:.:$PATH env $LAUNCH prog"));
        assert_eq!(case.assert_same(&start).status, 9, "{first}");
    }
    assert_eq!(case.attempt(Way::Run, "$LAUNCH plain/prog").status, 126);
}

#[test]
fn a_cache_that_the_loader_cannot_name_is_not_used() {
    let case = Case::with_versions();
    case.sh("forelink run ./prog; mv cache ca:che");
    let outcome = case.attempt(Way::Stock, "FORELINK_CACHE=$PWD/ca:che forelink run ./prog");
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("1 1\n", ""));
}

/// Bindings are found by the program's headers, which such a copy shares.
#[test]
fn a_privileged_copy_of_a_program_with_bindings_takes_the_stock_path() {
    let case = Case::new();
    case.sh("cp /usr/bin/env prog; forelink prepare --portable ./prog");
    for grant in ["chgrp 65534 copy; chmod g+s copy", "setcap cap_net_raw+ep copy"] {
        case.sh(&format!("rm -f copy; cp prog copy; {grant}"));
        case.assert_same("$LAUNCH ./copy sh -c 'echo ran $LD_AUDIT'");
        assert_eq!(case.require(Way::Run, "$LAUNCH ./copy true").status, MISS, "{grant}");
    }
}
