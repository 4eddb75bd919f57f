//! Many machines on one cache. Each has a FUSE mount of its own, whose locks no other mount sees.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;

use crate::support::Case;

const NODE_COUNT: usize = 6;

/// Runs `script`, in which `on_node N CMD...` uses node N's view of `cache`.
#[track_caller]
fn run_on_nodes(case: &Case, script: &str) -> String {
    case.write(
        "nodes",
        format!(
            "trap 'umount -l node[0-9]' EXIT
            for node in $(seq {NODE_COUNT}); do
                mkdir -p node$node; bindfs -o entry_timeout=0,attr_timeout=0 cache node$node
            done
            on_node() {{ view=$PWD/node$1; shift; FORELINK_CACHE=$view \"$@\"; }}
            {script}"
        ),
    );
    case.sh("unshare --mount sh -e nodes")
}

/// Returns how many snapshots were built during `work`. Each build replaces a manifest.
fn count_builds(case: &Case, work: impl FnOnce()) -> usize {
    case.sh("mkdir -p cache/manifests");
    let path = CString::new(case.path("cache/manifests").as_os_str().as_bytes()).unwrap();
    // SAFETY: the descriptor is new, and the kernel only reads the path.
    let mut events = unsafe {
        let descriptor = libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC);
        assert!(libc::inotify_add_watch(descriptor, path.as_ptr(), libc::IN_MOVED_TO) >= 0);
        File::from_raw_fd(descriptor)
    };
    work();
    let mut bytes = vec![0; 1 << 16];
    let length = events.read(&mut bytes).unwrap_or(0);
    memchr::memmem::find_iter(&bytes[..length], b"-snapshot-").count()
}

#[test]
fn simultaneous_starts_build_once_and_leave_a_valid_cache() {
    let case = Case::with_versions();
    let script = format!(
        "for node in $(seq {NODE_COUNT}); do on_node $node forelink run -- ./prog & done; wait
        $WAIT
        for node in $(seq {NODE_COUNT}); do on_node $node forelink run --require -- ./prog; done"
    );
    let run_starts = || assert_eq!(run_on_nodes(&case, &script), "1 1\n".repeat(2 * NODE_COUNT));
    assert_eq!(count_builds(&case, run_starts), 1);
    assert_eq!(case.json("forelink verify --json")["entries"][0]["state"], "verified");
}

/// Kills a `prepare` at its first rename, and sets `claim` to the path of what it leaves.
const KILL_BUILD: &str = "
    on_node 1 strace -f -o /dev/null -e inject=rename,renameat,renameat2:signal=KILL forelink prepare ./prog || true
    claim=$(ls cache/forelink.claim-*)";

#[test]
fn a_claim_excludes_other_machines_until_it_expires() {
    let case = Case::with_versions();
    let script = format!(
        "{KILL_BUILD}
        echo 'another machine 1' >$claim
        on_node 2 forelink run -- ./prog; $WAIT; on_node 2 forelink refresh >/dev/null; cat $claim"
    );
    let run_blocked = || assert_eq!(run_on_nodes(&case, &script), "1 1\nanother machine 1\n");
    assert_eq!(count_builds(&case, run_blocked), 0);
    let script = "touch -d '3 minutes ago' cache/forelink.claim-*
        on_node 2 forelink prepare ./prog >/dev/null; find cache -name '*claim*'";
    assert_eq!(run_on_nodes(&case, script), "");
}

#[test]
fn each_node_may_have_its_own_copy_of_a_library_outside_the_store() {
    let case = Case::with_versions();
    let script = "set -e; mkdir local; mount -t tmpfs tmpfs local; rm libversion.so
        cp one.so local/libversion.so; cp one.so local/libother.so
        cc -o prog main.c -Llocal -Wl,--no-as-needed -lversion -lother -Wl,-rpath,$PWD/local
        forelink enable >/dev/null; forelink prepare ./prog >/dev/null
        replace_library() {
            touch -r local/libversion.so local/new; mv local/new local/libversion.so
            $LAUNCH ./prog 2>/dev/null || echo miss
        }
        cp one.so local/new; replace_library
        cp two.so local/new; replace_library
        # The loader would map one library for both names.
        cp one.so local/new; touch -r local/libother.so local/new; mv local/new local/libversion.so
        forelink prepare ./prog >/dev/null
        ln -f local/libother.so local/libversion.so; $LAUNCH ./prog 2>/dev/null || echo miss";
    assert_eq!(case.in_sandbox(script).success(), "1 1\nmiss\nmiss\n");
}
