//! No start waits for another process, and concurrent commands do not fail each other.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::support::{Case, Way};
use crate::{CREATE_ROOT, list_states};

/// Holds every lock of the cache, as a command that is stopped for good could.
fn lock_cache(case: &Case) -> File {
    let file = File::create(case.path("cache/forelink.lock")).unwrap();
    set_lock(&file, libc::F_WRLCK);
    file
}

fn set_lock(file: &File, lock_type: i32) {
    let (l_type, l_whence) = (lock_type as i16, libc::SEEK_SET as i16);
    let range = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: `range` outlives the call.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range) }, 0);
}

#[test]
fn a_stopped_command_holds_up_no_start_and_fails_no_command() {
    let case = Case::with_versions();
    case.sh("forelink prepare true");
    let lock = lock_cache(&case);
    let calls = case.sh("strace -f -o calls forelink run ./prog; cat calls");
    assert!(
        calls.starts_with("1 1\n") && !calls.contains("nanosleep") && !calls.contains("ptrace(")
    );
    assert_eq!(list_states(&case, "status"), ["true hit"]);

    assert_eq!(case.require(Way::Run, "$LAUNCH ./prog").success(), "1 1\n");
    case.sh("forelink learn ./prog; forelink prefetch ./prog");
    // Closing is not enough while a child that another test has forked shares the descriptor.
    set_lock(&lock, libc::F_UNLCK);
    case.sh("forelink learn ./prog");
    assert_eq!(case.json("cat cache/recipes/*.learned")["starts"], 2);
}

#[test]
fn refresh_builds_what_a_stalled_worker_has_locked() {
    let case = Case::with_versions();
    case.sh("forelink prepare true");
    let _lock = lock_cache(&case);
    case.sh("forelink run ./prog");
    assert_eq!(list_states(&case, "status"), ["true hit"]);
    case.sh("forelink refresh");
    assert_eq!(case.require(Way::Enabled, "$LAUNCH ./prog").success(), "1 1\n");
}

#[test]
fn simultaneous_first_starts_prepare_once() {
    let case = Case::with_versions();
    // Each build renames a manifest into place.
    let counter = r#"#include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #include <sys/inotify.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            static char buffer[1 << 20];
            int watcher = inotify_init1(IN_NONBLOCK | IN_CLOEXEC), builds = 0;
            inotify_add_watch(watcher, "cache/manifests", IN_MOVED_TO | IN_MOVED_FROM);
            system(arguments[1]);
            char *end = buffer + read(watcher, buffer, sizeof buffer);
            for (char *next = buffer; next < end;) {
                struct inotify_event *event = (void *)next;
                builds += strstr(event->name, "-snapshot-") != 0;
                next += sizeof *event + event->len;
            }
            printf("%d built\n", builds);
        }"#;
    case.compile("count", counter, "-w");
    case.sh("forelink prepare true");
    let starts = "./count 'for n in $(seq 16); do forelink run ./prog & done | sort -u; $WAIT'";
    assert_eq!(case.sh(starts), "1 1\n1 built\n");
    assert_eq!(case.sh(&format!("cp two.so libversion.so; {starts}")), "2 2\n1 built\n");
}

#[test]
fn concurrent_commands_on_one_root_all_succeed() {
    let script = format!(
        "{CREATE_ROOT}; for n in 1 2 3 4; do cp root/usr/bin/a root/usr/bin/a$n; done
        for command in 'prepare --all' 'prepare --all' refresh status 'clean --derived' clean; do
            for _ in 1 2 3 4; do log=$(forelink $command --root root 2>&1) || echo $command: $log; done &
        done; wait"
    );
    assert_eq!(Case::new().sh(&script), "");
}

#[test]
fn concurrent_learns_add_up() {
    let case = Case::with_versions();
    case.sh(
        "for _ in 1 2 3 4; do forelink learn --boot ./prog & done; wait; forelink learn ./prog",
    );
    assert_eq!(case.json("cat cache/recipes/*.learned")["starts"], 5);
}
