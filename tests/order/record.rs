//! `order record` sees every first call, and the command runs as it does alone.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::Project;

fn family() -> Project {
    let plugin = "__attribute__((constructor)) static void constructor(void) {}
                  void first_load(void) {} void second_load(void) {} void unused(void) {}";
    let project = Project::new().with("app.c", include_str!("family.c")).with("plugin.c", plugin);
    project.run("cc -o app app.c && cc -shared -fPIC -o libplugin.so plugin.c");
    project
}

/// The recorded names that start with one of `prefixes`, in order.
fn called(project: &Project, options: &str, prefixes: &[&str]) -> Vec<String> {
    let names = project.run(&format!("forelink order emit --linker lld {options} start.order"));
    let has_prefix = |name: &&str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    names.lines().filter(has_prefix).map(String::from).collect()
}

#[test]
fn threads_children_and_libraries() {
    let project = family();
    let output = project.output("forelink order record -o start.order -- sh -c ./app");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(3), &b"800\n"[..]));
    assert_eq!(
        called(&project, "", &["main", "in_", "never"]),
        ["main", "in_fork", "in_vfork", "in_exec"]
    );
    let raced: Vec<_> = (0..100).map(|index| format!("raced{index:02}")).collect();
    assert_eq!(called(&project, "", &["raced"]), raced);
    let plugin =
        called(&project, "--object libplugin.so", &["con", "first", "second", "unused", "main"]);
    assert_eq!(plugin, ["constructor", "first_load", "second_load"]);
    // A static function of the stripped C library, which only libc6-dbg names.
    assert_eq!(called(&project, "--object libc.so", &["start_thread"]), ["start_thread"]);
    assert!(called(&project, "", &["start_thread"]).is_empty());
}

#[test]
fn static_and_fixed_address_programs() {
    let project = Project::generated(20);
    for option in ["-static", "-static-pie", "-no-pie", "-fuse-ld=gold"] {
        project.run(&format!("cc {option} *.c && forelink order record -o start.order ./a.out"));
        assert_eq!(called(&project, "", &["f0", "f1"]), ["f0", "f10"], "{option}");
    }
}

#[test]
fn the_programs_own_trap_reaches_it() {
    assert_eq!(family().run("forelink order record -o start.order ./app trap"), "handled\n");
}

#[test]
fn a_daemon_runs_on_without_breakpoints() {
    assert_eq!(
        family().run("forelink order record -o start.order ./app daemon; touch go"),
        "survived\n"
    );
}

#[test]
fn forelink_stops_continues_and_ends_with_the_command() {
    let project = Project::new();
    let mut command = project.command("exec forelink order record -o start.order cat");
    // In a group of its own, which is not orphaned and so obeys SIGTSTP.
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
    let pid = Pid::from_raw(child.id() as i32);
    for signal in [Signal::SIGTSTP, Signal::SIGTERM] {
        writeln!(input, "alive").unwrap();
        let mut echoed = String::new();
        output.read_line(&mut echoed).unwrap();
        assert_eq!(echoed, "alive\n");
        kill(pid, signal).unwrap();
        if signal == Signal::SIGTSTP {
            let status = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
            assert_eq!(status, Ok(WaitStatus::Stopped(pid, signal)));
            kill(pid, Signal::SIGCONT).unwrap();
        }
    }
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert_eq!(called(&project, "--object libc.so", &["_int_malloc"]), ["_int_malloc"]);
}

#[test]
fn a_stripped_program_needs_its_own_debug_file() {
    let record = "forelink order record -o start.order --debug-dir symbols ./app";
    let by_id = r#"id=$(readelf -n app | sed -n 's/.*Build ID: //p'); mkdir -p symbols/.build-id/${id::2}
                   debug=symbols/.build-id/${id::2}/${id:2}.debug; mv full $debug"#;
    let by_link = "debug=app.dbg; mv full $debug; objcopy --add-gnu-debuglink=$debug app";
    for (build_id, install) in [("sha1", by_id), ("none", by_link)] {
        let project = Project::generated(20);
        project.run(&format!(
            "cc -Wl,--build-id={build_id} -o app *.c; cc -O2 -Wl,--build-id={build_id} -o other *.c
             objcopy --only-keep-debug app full; strip app
             {install}; ln -s $debug debug; {record}"
        ));
        assert_eq!(called(&project, "", &["f0", "f1"]), ["f0", "f10"]);
        project.run("forelink order check --debug-dir symbols start.order app");

        let note = project.run(&format!("cat other > debug; {record} 2>&1"));
        assert!(note.contains("app has no function symbols: install"), "{note}");
        project.refuses("forelink order emit --linker bfd start.order", "-dbgsym");
    }
}

#[test]
fn mistakes_are_refused_before_the_run_and_lose_nothing() {
    let project = Project::new().with("notes", "precious");
    project.refuses("forelink order record -o notes touch ran", "refusing to overwrite");
    project.refuses("forelink order record -o no/directory touch ran", "cannot write no/directory");
    project.refuses("forelink order record -o start.order ./absent", "cannot record ./absent");
    assert_eq!(project.run("ls; cat notes"), "notes\nprecious");
}

#[test]
fn a_table_that_is_called_a_function_gets_no_breakpoint() {
    let source = r#"__asm__(".pushsection .rodata\n.type table,@function\ntable: .long 7\n.popsection");
        extern const int table;
        int main(void) { return table != 7; }"#;
    let project = Project::new().with("a.c", source);
    project.run("cc a.c -Wl,-z,noseparate-code && forelink order record -o start.order ./a.out");
}

#[test]
fn code_for_another_processor_gets_no_breakpoints() {
    let emulator = r#"#include <fcntl.h>
        #include <string.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            int file = open("foreign.so", O_RDONLY), size = lseek(file, 0, SEEK_END);
            void *code = mmap(0, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
            return memcmp(code, mmap(0, size, PROT_READ, MAP_PRIVATE, file, 0), size) != 0;
        }"#;
    Project::new().with("a.c", emulator).run(
        r"cc a.c && cc -shared -fPIC -o foreign.so a.c
          printf '\363' | dd of=foreign.so bs=1 seek=18 conv=notrunc # RISC-V
          forelink order record -o start.order ./a.out",
    );
}

#[test]
fn code_that_moves_is_followed() {
    let source = r#"#define _GNU_SOURCE
        #include <fcntl.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        int main(int count, char **words) {
            char *code = mmap(0, 8192, PROT_READ | PROT_EXEC, MAP_PRIVATE, open("moved.so", O_RDONLY), 0);
            void *target = mmap(0, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            code = mremap(code, 8192, 8192, MREMAP_MAYMOVE | MREMAP_FIXED, target);
            return ((int (*)(void))(code + strtol(words[1], 0, 16)))();
        }"#;
    let project = Project::new().with("a.c", source).with("b.c", "int moved(void) { return 0; }");
    project.run(
        "cc a.c && cc -shared -o moved.so b.c
         forelink order record -o start.order ./a.out $(nm moved.so | sed -n 's/ T moved//p')",
    );
    assert_eq!(called(&project, "", &["moved"]), ["moved"]);
}

/// The same path leads to one loader here, and to another in the command's mount namespace.
#[test]
fn a_container_is_recorded_from_its_own_files() {
    let loader = |name| {
        format!(
            "__attribute__((noreturn)) void {name}(void) {{ {EXIT} }} void _start(void) {{ {name}(); }}"
        )
    };
    const EXIT: &str = r#"__asm__("syscall" :: "a"(60), "D"(0)); __builtin_unreachable();"#;
    let project =
        Project::new().with("host.c", &loader("outside")).with("own.c", &loader("inside"));
    project.run(
        "for name in host own; do cc -shared -nostdlib -Wl,-Bsymbolic,-e,_start -o $name.so $name.c; done
         echo 'int main() { return 1; }' | cc -xc - -o app -Wl,--dynamic-linker,$PWD/host.so
         forelink order record -o start.order unshare -m sh -ec 'mount --bind own.so host.so; ./app'",
    );
    assert_eq!(called(&project, "--object host.so", &["inside", "outside"]), ["inside"]);
}

#[test]
fn code_that_mprotect_makes_executable_is_recorded() {
    let source = r#"#include <fcntl.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            int file = open("late.so", O_RDONLY);
            char *code = mmap(0, 8192, PROT_READ, MAP_PRIVATE, file, 0);
            if (count > 2) unlink("late.so"); else close(file);
            mprotect(code, 8192, PROT_READ | PROT_EXEC);
            return ((int (*)(void))(code + strtol(arguments[1], 0, 16)))();
        }"#;
    let project = Project::new().with("a.c", source).with("b.c", "int late(void) { return 0; }");
    project.run("cc a.c && cc -shared -o late.so b.c");
    for option in ["", "unlink"] {
        project.run(&format!(
            "forelink order record -o start.order ./a.out $(nm late.so | sed -n 's/ T late//p') {option}"
        ));
        assert_eq!(called(&project, "", &["late"]), ["late"]);
    }
}

#[test]
fn libraries_are_recorded_on_an_enabled_system() {
    let project = Project::new()
        .with("library.c", "int in_library(void) { return 0; }")
        .with("main.c", "int in_library(void); int main(void) { return in_library(); }");
    let names = project.run(&format!(
        "cc -shared -o libq.so library.c; cc -o app main.c -L. -lq -Wl,-rpath,$PWD
         '{}/tests/sandbox' sh -ec 'forelink enable >&2; forelink prepare ./app >&2
             FORELINK=require forelink order record -o start.order ./app
             forelink order emit --linker lld start.order'",
        env!("CARGO_MANIFEST_DIR")
    ));
    assert!(names.lines().any(|name| name == "in_library"), "{names}");
}

#[test]
fn a_failed_write_keeps_the_earlier_recording_and_fails_the_command() {
    let output = Project::new().run(
        "mkdir disk; unshare --mount bash -ec 'mount -t tmpfs -o size=256k tmpfs disk
             forelink order record -o disk/start.order true; cp disk/start.order earlier
             cat /dev/zero > disk/filler || true
             forelink order record -o disk/start.order ls disk || echo $?
             forelink order record -o disk/start.order sh -c \"exit 7\" || echo $?
             cmp earlier disk/start.order; ls -A disk'",
    );
    assert_eq!(output, "filler\nstart.order\n1\n7\nfiller\nstart.order\n");
}

#[test]
fn a_replaced_recording_keeps_its_mode_and_its_symbolic_link() {
    let output = Project::new().run(
        "mkdir real; ln -s real/start.order link; umask 027
         forelink order record -o link true; stat -Lc %a link; chmod 604 link
         forelink order record -o link true; stat -c '%F %a' link real/start.order",
    );
    assert_eq!(output, "640\nsymbolic link 777\nregular file 604\n");
}

#[test]
fn a_recording_can_be_written_to_a_pipe() {
    let project = Project::generated(20);
    project.run("cc -o app *.c; mkfifo fifo");
    let emit = "forelink order emit --linker lld";
    for script in [
        format!("forelink order record -o /dev/stdout ./app | {emit} /dev/stdin"),
        format!("forelink order record -o >({emit} /dev/stdin) ./app"),
        format!("{emit} fifo & forelink order record -o fifo ./app"),
        format!("forelink order record -o /dev/stdout ./app > file; {emit} file"),
    ] {
        assert!(project.run(&script).contains("main\nf0\nf10\n"), "{script}");
    }
}

#[test]
fn a_recording_shares_the_callers_descriptor() {
    let project = Project::generated(20).with(
        "pair.py",
        "import socket, subprocess
reader, writer = socket.socketpair()
subprocess.run('forelink order record -o /dev/stdout ./app'.split(), stdout=writer.fileno())
print(reader.recv(26).decode())",
    );
    let output = project.run(
        "cc -o app *.c; python3 - <pair.py
         { echo first; forelink order record -o /dev/stdout ./app; echo last; } >file; cut -c -26 file",
    );
    let start = r#"{"format":"forelink-order""#;
    assert_eq!(output, format!("{start}\nfirst\n{start}\nlast\n"));
    project.refuses("forelink order record -o /dev/stdin ./app <file", "not open for writing");
}

#[test]
fn a_replaced_recording_keeps_its_acl() {
    Project::new().run(
        "touch with-acl without-acl; chmod 640 *-acl; setfacl -m u:1234:rw,g::--- with-acl
         setfacl -d -m u:1235:rw .; getfacl *-acl >expected
         for file in *-acl; do forelink order record -o $file true; done
         getfacl *-acl | diff expected -",
    );
}

#[test]
fn users_who_share_a_recording_by_an_acl_keep_their_access() {
    Project::new().run(
        "cp $(command -v forelink) .; chmod 755 .; setfacl -m u:1234:rwx,u:1235:rwx,d:u:1234:rw,d:u:1235:rw .
         for user in 1234 1235 1234; do
             setpriv --reuid $user --regid $user --clear-groups ./forelink order record -o shared /bin/true
         done",
    );
}
