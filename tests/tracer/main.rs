//! A workload behaves under `learn`, `explain` and `order record` as it does untraced.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

/// Each command that traces, and a shell test for whether it has stored its result.
const TRACERS: [(&str, &str); 3] = [
    ("forelink learn --", "grep -qs files cache/recipes/*.learned"),
    ("forelink explain -o start.order --", "grep -qs Expect start.order"),
    ("forelink order record -o start.order --", "grep -qs calls start.order"),
];

const PRELUDE: &str = "wait_for_file() { until [ -e $1 ]; do sleep 0.01; done; }";

/// A directory that every user can write to, with `./workload`.
fn create_directory() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777)).unwrap();
    fs::write(directory.path().join("workload.c"), include_str!("workload.c")).unwrap();
    run_script(&directory, "cc -w -o workload workload.c", ("", ""));
    directory
}

/// Runs `script` with `$TRACER` and `assert_stored` defined, and returns its standard output.
fn run_script(directory: &TempDir, script: &str, (tracer, stored_test): (&str, &str)) -> String {
    let binary = std::path::Path::new(env!("CARGO_BIN_EXE_forelink"));
    let path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let script = format!(
        "{PRELUDE}
         assert_stored() {{ true; {stored_test}
         }}
         rm -rf ready cache start.order
         {script}"
    );
    let output = Command::new("timeout")
        .args(["--signal=KILL", "300", "bash", "-ec", &script])
        .current_dir(directory)
        .envs([("PATH", &*path), ("TRACER", tracer), ("FORELINK_BINARY", binary.to_str().unwrap())])
        .env("FORELINK_CACHE", directory.path().join("cache"))
        .env_remove("LD_LIBRARY_PATH")
        .output()
        .unwrap();
    assert!(output.status.success(), "{tracer}: {script}\n{output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Asserts that `script` prints the same with each tracer as with none, including `expected`.
fn assert_transparent(script: &str, expected: &str) {
    let directory = create_directory();
    let untraced_output = run_script(&directory, script, ("", ""));
    assert!(untraced_output.contains(expected), "{untraced_output}");
    for tracer in TRACERS {
        assert_eq!(run_script(&directory, script, tracer), untraced_output, "{}", tracer.0);
    }
}

#[test]
fn the_command_keeps_its_process_id_parent_and_descriptors() {
    assert_transparent(
        r#"sh -c 'LISTEN_PID=$$ PARENT=$PPID exec $TRACER sh -c "
               echo \$((LISTEN_PID - \$\$)) \$((PARENT - PPID)); ls /proc/self/fd"' 7</dev/null <&-
           assert_stored"#,
        "0 0\n",
    );
}

#[test]
fn the_command_keeps_its_dispositions_mask_and_limits() {
    assert_transparent(
        "ulimit -Sn 100
         for option in --default-signal --ignore-signal=PIPE,CHLD,TRAP,INT --block-signal; do
             env $option $TRACER grep -hE '^Sig[BI]|open files' /proc/self/status /proc/self/limits
             assert_stored
         done",
        "SigBlk:\tffff",
    );
}

#[test]
fn the_tracer_holds_no_descriptor_that_the_command_closes() {
    assert_transparent(
        "$TRACER sh -c 'exec >&- 5>&-; until [ -e ready ]; do sleep 0.01; done' 5>&1 |
             { cat; touch ready; echo closed; }",
        "closed",
    );
}

#[test]
fn a_signal_to_the_process_or_its_group_arrives_once() {
    assert_transparent(
        "set -m; $TRACER ./workload queued-signals &
         wait_for_file ready; kill -RTMIN+3 $!; kill -RTMIN+3 -- -$!; kill -RTMIN+4 $!; wait $!",
        "from the parent: 1\nfrom the parent: 1\n",
    );
}

#[test]
fn the_result_is_stored_before_the_caller_sees_a_fatal_signal() {
    assert_transparent(
        "set -m
         for signal in INT TERM KILL PWR ALRM; do
             rm -rf ready cache start.order; env --default-signal $TRACER ./workload pause &
             pid=$!; set +m; wait_for_file ready; kill -$signal -- -$pid
             wait $pid || echo $signal $?
             assert_stored; set -m
         done",
        "INT 130\nTERM 143\nKILL 137\n",
    );
}

#[test]
fn a_signal_to_every_process_of_a_service_spares_the_tracer() {
    assert_transparent(
        r"$TRACER ./workload pause & wait_for_file ready
          kill $(sed -n 's/^TracerPid:\t\([1-9]\)/\1/p' /proc/$!/status) $!
          wait $! || echo $?; assert_stored",
        "143",
    );
}

#[test]
fn the_command_outlives_a_killed_tracer() {
    assert_transparent(
        r"mkfifo input; $TRACER head -c 1 input >/dev/null & exec 5>input; rm input
          until grep -q '^State:.S' /proc/$!/status; do sleep 0.01; done
          for tracer in $(sed -n 's/^TracerPid:\t\([1-9]\)/\1/p' /proc/$!/status); do
              kill -KILL $tracer
          done
          until grep -q '^TracerPid:.0' /proc/$!/status; do sleep 0.01; done
          grep -c '^State:.[SR]' /proc/$!/status; kill $!; wait $! || echo $?",
        "1\n143\n",
    );
}

#[test]
fn a_kill_during_start_up_leaves_no_process_holding_the_output() {
    assert_transparent(
        "for delay in $(seq 0 0.001 0.02); do
             { $TRACER sleep 600 & sleep $delay; kill -KILL $!; } 2>&1 | cat >/dev/null
         done; echo done",
        "done",
    );
}

#[test]
fn breakpoints_leave_the_handler_and_mask_of_sigtrap_unchanged() {
    assert_transparent("$TRACER ./workload trap", "after exec: ignored, blocked 0");
}

#[test]
fn an_ignored_signal_interrupts_no_system_call() {
    assert_transparent("$TRACER ./workload ignored-signal", "timeout_ms): 0 , early 0");
    assert_transparent("$TRACER ./workload long-write", "wrote 1048576\nreader's status 0");
}

#[test]
fn a_handled_signal_still_interrupts_system_calls() {
    assert_transparent("$TRACER ./workload handled-signal", "-1 Interrupted system call");
}

#[test]
fn detaching_from_a_daemon_interrupts_no_system_call() {
    assert_transparent("$TRACER ./workload daemon", "epoll_wait 0");
}

#[test]
fn the_descriptor_limit_does_not_bound_the_process_count() {
    assert_transparent(
        "ulimit -n 64; $TRACER ./workload many-processes 2>errors
         assert_stored; grep -E 'unobserved|Too many' errors || true",
        "200",
    );
}

#[test]
fn the_tracer_is_no_visible_child_even_of_a_reaper() {
    assert_transparent(
        "for launcher in env './workload subreaper' 'unshare --pid --fork --mount-proc'; do
             rm -rf cache start.order; $launcher $TRACER ./workload wait; assert_stored
         done
         unshare --pid $TRACER sh -c '/bin/echo in a new namespace'",
        "wait -1\nwait -1\nwait -1\nin a new namespace\n",
    );
}

#[test]
fn the_workload_can_use_ptrace() {
    assert_transparent("$TRACER ./workload ptrace; assert_stored", "status 0\nPTRACE_SEIZE: 0");
}

#[test]
fn an_untraced_thread_meets_no_breakpoint() {
    for scenario in ["untraced-thread", "untraced-clone3"] {
        assert_transparent(&format!("$TRACER ./workload {scenario}; echo $?; assert_stored"), "0");
    }
}

#[test]
fn the_command_runs_untraced_where_ptrace_is_unavailable() {
    assert_transparent(
        "strace -f -o /dev/null $TRACER sh -c 'echo ran; exit 7' || echo $?",
        "ran\n7",
    );
}

#[test]
fn an_ordinary_user_can_run_set_id_and_undumpable_programs() {
    assert_transparent(
        r#"cp "$FORELINK_BINARY" /usr/bin/id .; chmod u+s id
           export PATH=$PWD:/usr/bin:/bin
           for command in 'id -u' './workload undumpable'; do
               setpriv --reuid=65534 --regid=65534 --clear-groups $TRACER sh -c "$command; exec $command"
               assert_stored
           done"#,
        "0\n0\nundumpable",
    );
}

#[test]
fn a_workload_can_run_a_program_from_its_own_fuse_server() {
    assert_transparent(
        r#"mkdir -p tree mount; cp workload tree
           mksquashfs tree image -noappend -quiet -no-progress -processors 1
           for option in -f ''; do
               unshare --mount $TRACER sh -ec "squashfuse $option image mount &
                   until mountpoint -q mount; do sleep 0.05; done
                   mount/workload wait; umount mount"
               assert_stored
           done"#,
        "wait -1\nwait -1\n",
    );
}

#[test]
fn a_path_may_hold_any_bytes() {
    assert_transparent(
        r#"for name in $'new\nline' $'latin\xe9' 'back\012slash' 'space ' 'app (deleted)'; do
               rm -rf cache start.order; mkdir -p "$name"; cp workload "$name/$name"
               (cd "$name"; ${TRACER/start.order/..\/start.order} "./$name" wait); assert_stored
           done"#,
        "wait -1",
    );
}

#[test]
fn learn_runs_the_command_whatever_is_wrong_with_the_cache() {
    let script = "mkdir read-only full; touch file
        unshare --mount sh -ec 'mount -t tmpfs -o ro,mode=755 tmpfs read-only
            mount -t tmpfs -o size=4k,mode=755 tmpfs full
            for cache in read-only full file/cache; do
                FORELINK_CACHE=$PWD/$cache forelink learn --boot -- sh -c \"echo ran; exit 7\" || echo $?
            done'
        forelink learn -- true 2>/dev/full
        (ulimit -f 0; forelink learn -- cat </dev/null)";
    assert_eq!(run_script(&create_directory(), script, ("", "")), "ran\n7\n".repeat(3));
}

/// Scope 1 lets only an ancestor or a named process attach, and scope 3 lets none.
#[test]
#[ignore = "boots a guest, since few kernels that run the tests have Yama"]
fn an_ordinary_user_can_trace_under_yama() {
    let mut guest_script =
        String::from("set -e; mkdir -m 777 /work; cd /work; export HOME=/work\n");
    for (scope, expected) in [(1, "stored"), (3, "untraced")] {
        guest_script += &format!("echo {scope} >/proc/sys/kernel/yama/ptrace_scope\n");
        for (tracer, stored_test) in TRACERS {
            guest_script += &format!(
                "rm -rf cache start.order; status=0; result=untraced
                 FORELINK_CACHE=/work/cache /usr/bin/setpriv --reuid=65534 --regid=65534 \\
                     --clear-groups {tracer} dash -c '/usr/bin/true; exit 7' 2>log || status=$?
                 cat log; if {stored_test}; then result=stored; fi
                 test $status-$result = 7-{expected}
                 if grep -q unobserved log; then exit 1; fi\n"
            );
        }
    }
    let directory = create_directory();
    fs::write(directory.path().join("guest-script"), guest_script).unwrap();
    let guest = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest");
    let script = format!(
        r#"install -D "$FORELINK_BINARY" root/usr/bin/forelink
           ln -s usr/lib root/lib
           programs='/usr/bin/setpriv /usr/bin/dash /usr/bin/true'
           for file in $programs $(ldd $programs | grep -o '/lib[^ ]*'); do
               install -D $file root$(realpath $file)
               test -e root$file || {{ mkdir -p root${{file%/*}}; ln -sr root$(realpath $file) root$file; }}
           done
           {guest}/boot --timeout 280 --root root "$({guest}/kernel 6.1)/vmlinuz" guest-script"#
    );
    assert!(run_script(&directory, &script, ("", "")).contains("guest: exit 0"));
}
