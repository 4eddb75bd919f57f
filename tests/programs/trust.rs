//! Who may supply a snapshot, what one gives away, and what preparing runs.

use crate::support::{Case, MISS, Way};

#[test]
fn a_cache_that_another_user_can_write_is_ignored() {
    let case = Case::with_versions();
    for path in ["cache", "cache/[0-9a-f]???????????????", "cache/*/*.snapshot"] {
        for change in ["chmod o+w", "chmod g+w", "chown 65534", "setfacl -m u:65534:rwx"] {
            case.sh(&format!("rm -rf cache; forelink run --require ./prog; {change} {path}"));
            for way in crate::support::WAYS {
                case.require(way, "$LAUNCH ./prog").assert_fails(MISS, "another user can write");
            }
            case.assert_same("$LAUNCH ./prog");
        }
    }
}

#[test]
fn a_runtime_that_another_user_can_write_is_not_loaded() {
    let case = Case::with_versions();
    case.sh("forelink run --require ./prog; chmod o+w cache/runtime");
    case.require(Way::Run, "$LAUNCH ./prog").assert_fails(MISS, "another user can write");
    case.sh("chmod o-w cache/runtime; chown 65534 cache/runtime/*; forelink run --require ./prog");
    assert_eq!(case.sh("stat -c %u cache/runtime/*"), "0\n");
}

#[test]
fn another_user_cannot_hold_up_a_start_or_a_command() {
    let case = Case::with_versions();
    case.sh("forelink run --require ./prog; touch libversion.so
        locks=$(for path in $(find cache); do
            $NOBODY test ! -r $path || echo flock $path
        done)
        mkfifo -m 666 held release
        $NOBODY $locks sh -c 'echo >held; read -r _ <release' >/dev/null 2>&1 &
        read -r _ <held; trap 'echo >release' EXIT
        timeout 200 forelink run --require ./prog; timeout 200 forelink refresh");
}

#[test]
fn privileged_programs_take_the_stock_path_whatever_the_environment_says() {
    let case = Case::new();
    let source = "#include <stdio.h>\n#include <sys/auxv.h>
        int main() { printf(\"secure %lu\", getauxval(AT_SECURE)); }";
    for grant in ["chmod u+s", "chmod g+s", "setcap cap_net_bind_service=ep"] {
        case.compile("prog", source, "");
        case.sh("forelink run --require ./prog");
        assert_eq!(case.assert_hits("$NOBODY $LAUNCH ./prog").stdout, "secure 0");
        case.sh(&format!("{grant} prog"));
        case.attempt(Way::Stock, "forelink prepare ./prog").assert_fails(1, "take the stock path");
        // A runtime that read the variable would exit, as there is no snapshot to hit.
        assert_eq!(case.require(Way::Enabled, "$NOBODY $LAUNCH ./prog").success(), "secure 1");
        assert_eq!(case.assert_same("$NOBODY $LAUNCH ./prog").stdout, "secure 1");
        let inherited = case.attempt(Way::Stock, "$NOBODY forelink run --inherit env ./prog");
        assert_eq!((&*inherited.stdout, &*inherited.stderr), ("secure 1", ""));
    }
    case.compile("prog", source, "");
    case.sh("forelink run --require ./prog");
    assert_eq!(case.assert_same("setpriv --euid=65534 $LAUNCH ./prog").stdout, "secure 1");
}

#[test]
fn the_cache_holds_no_secret_of_the_process_that_filled_it() {
    let case = Case::with_versions();
    let secrets = "PASSWORD=hunter2 LD_SDK_KEY=hunter2 LD_ACCESS_TOKEN=hunter2 MALLOC_CONF=hunter2";
    case.sh(&format!("echo hunter2 | {secrets} forelink run --require ./prog hunter2"));
    assert_eq!(case.sh("grep -rl hunter2 cache || true"), "");

    // Nor a canary, an address or a process id: another recording gives the same bytes.
    let record = "taskset 1 forelink prepare ./prog >/dev/null; cksum cache/*/*.snapshot";
    assert_eq!(case.sh(record), case.sh(&format!("export {secrets}; {record}")));
}

#[test]
fn a_snapshot_gives_no_way_to_a_library_that_the_user_cannot_open() {
    for close in [
        "chmod 600 private/libversion.so",
        "chmod 700 private",
        "chgrp 65534 private/libversion.so; chmod 604 private/libversion.so",
        "setfacl -m u:65534:- private/libversion.so",
        "setfacl -m u:65534:- private",
    ] {
        let case = Case::with_versions();
        case.sh("mkdir private; mv libversion.so private; ln -s private/libversion.so .");
        let read = "$NOBODY cat cache/*/*.snapshot >/dev/null";
        case.sh(&format!("forelink run --require ./prog; {read}; {close}"));
        let start = "$NOBODY $LAUNCH ./prog 2>&1; echo $?";
        assert!(case.assert_same(start).stdout.ends_with("\n127\n"), "{close}");

        case.sh("forelink prepare ./prog");
        assert_eq!(case.attempt(Way::Stock, read).status, 1, "{close}");
        assert!(case.assert_same(start).stdout.ends_with("\n127\n"), "{close}");
        case.assert_hits("$LAUNCH ./prog");
    }
}

#[test]
fn a_library_on_a_noexec_mount_stays_unusable() {
    let script = "forelink enable; forelink run --require ./prog
        mount --bind -o noexec libversion.so libversion.so
        ./prog; first=$?; forelink run ./prog; [ $first$? = 127127 ]";
    Case::with_versions().in_sandbox(script).success();
}

/// Makes the directory `ran`, without libc, wherever it is called from.
const TELLTALE: &str = r#"
    static void tell(void) {
        long result;
        __asm__ volatile("syscall" : "=a"(result) : "0"(83), "D"("ran"), "S"(0777) : "rcx", "r11");
    }
"#;

#[test]
fn preparing_runs_no_code_of_the_program() {
    let case = Case::new();
    let resolver = "static void *resolve(void) { tell(); return tell; }
        static void indirect(void) __attribute__((ifunc(\"resolve\"))); void *kept = indirect;";
    let early_init = "void __libc_early_init(void) { tell(); }";
    let allocator = "static char heap[1 << 20], *next = heap;
        void *malloc(long size) { tell(); return next += size + 64 & -64, next += 1 << 14; }
        void *calloc(long count, long size) { return malloc(count * size); } void free() {}";
    let auditor = "unsigned la_version(unsigned version) { tell(); return version; }";
    let exit = "__asm__(\"syscall\" :: \"a\"(60), \"D\"(0));";
    let loader = &format!("void _start(void) {{ tell(); {exit} }}");
    let needed = "-Wl,--no-as-needed -lhostile";
    for (library, program, flags) in [
        ("__attribute__((constructor)) void first(void) { tell(); }", "", needed),
        (resolver, "", needed),
        ("", resolver, ""),
        ("", "__attribute__((section(\".preinit_array\"))) void *early = tell;", ""),
        (&format!("{early_init} {allocator}"), "void *malloc(); void *kept = malloc;", needed),
        (auditor, "", "-Wl,--audit,./libhostile.so"),
        (loader, "", "-Wl,--dynamic-linker,./libhostile.so"),
    ] {
        let entry = if library == loader { "-nostdlib -Wl,-e,_start" } else { "" };
        case.compile("libhostile.so", &format!("{TELLTALE}{library}"), &format!("-w {entry}"));
        let main = if library.contains("malloc") { "malloc(1);" } else { "" };
        let source = format!("{TELLTALE}{program} int main() {{ {main} }}");
        case.compile("prog", &source, &format!("-w -fno-builtin {flags}"));
        case.sh("for command in prepare explain verify status; do
                forelink $command ./prog || true
            done
            touch libhostile.so; forelink refresh || true");
        assert!(!case.path("ran").exists(), "{library}{program}");
        case.sh("./prog; rmdir ran");
    }
}

#[test]
fn a_library_that_poses_as_libc_does_not_run_either() {
    let case = Case::new();
    let source = format!("{TELLTALE} void __libc_early_init(void) {{ tell(); }}");
    case.write("versions", "GLIBC_PRIVATE { global: *; };");
    case.compile("fake.so", &source, "-nostdlib -Wl,-soname,libc.so.6,--version-script=versions");
    case.sh("mv fake.so libc.so.6");
    case.compile("prog", "void _start(void) {}", "-nostdlib -Wl,--no-as-needed ./libc.so.6");
    case.sh("forelink prepare ./prog || true; [ ! -e ran ]");
}

/// A process whose tracer dies goes on by itself, unless the kernel was told to end it.
#[test]
fn a_prepare_that_is_killed_does_not_let_the_program_run() {
    let case = Case::new();
    case.compile("prog", &format!("{TELLTALE} int main() {{ tell(); }}"), "");
    // The pipe stays open for as long as any descendant lives.
    case.sh("for count in $(seq 12) 100 300; do
            strace -o /dev/null -e inject=ptrace:signal=KILL:when=$count \
                forelink prepare ./prog 9>&1 | cat
        done
        [ ! -e cache/recipes ]");
    assert!(!case.path("ran").exists());
}
