//! What forelink cannot take: `prepare` names the cause, and the system still runs what it can.

use crate::support::{Case, MISS, Way};

const HELLO: &str = "#include <stdio.h>\nint main() { puts(\"hello\"); return 3; }";

#[track_caller]
fn assert_refused(case: &Case, name: &str, cause: &str) {
    let refusal = case.attempt(Way::Stock, &format!("forelink prepare ./{name}"));
    refusal.assert_fails(1, cause);
    assert!(refusal.stderr.contains(name), "{refusal:?}");
    let report = case.json(&format!("forelink prepare --json ./{name} || true"));
    assert!(report[0]["error"].as_str().unwrap().contains(cause));
}

#[test]
fn other_kinds_of_program_are_named_and_still_run() {
    let case = Case::new();
    case.write("hello.c", HELLO);
    for (name, build, cause) in [
        ("static", "cc -static -o static hello.c", "statically linked"),
        ("narrow", "cc -m32 -o narrow hello.c", "32-bit"),
        ("other", "musl-gcc -o other hello.c", "musl"),
        ("setuid", "cc -o setuid hello.c; chmod u+s setuid", "set-id"),
        ("setgid", "cc -o setgid hello.c; chmod g+s setgid", "set-id"),
        ("stack", "cc -z execstack -o stack hello.c", "executable stack"),
        ("bare", "echo 'echo hello; exit 3' >bare; chmod +x bare", "not an ELF file"),
    ] {
        case.sh(build);
        assert_refused(&case, name, cause);
        let start = format!("$LAUNCH ./{name}");
        let outcome = case.assert_same(&start);
        assert_eq!((outcome.stdout.as_str(), outcome.status), ("hello\n", 3));
        case.require(Way::Run, &start).assert_fails(MISS, cause);
        assert!(case.sh(&format!("forelink explain ./{name}")).contains(cause));
    }
}

#[test]
fn what_cannot_run_is_named_and_fails_with_the_stock_status() {
    let case = Case::with_versions();
    for (name, make, cause) in [
        ("missing", ":", "No such file"),
        ("directory", "mkdir directory", "not a regular file"),
        ("pipe", "mkfifo -m 755 pipe", "not a regular file"),
        ("loop", "ln -s loop loop", "symbolic links"),
        ("plain", "install -m 644 prog plain", "not executable"),
        ("cut", "head -c 3000 prog >cut; chmod +x cut", "damaged ELF"),
        ("orphan", "echo '#!/no/such/shell' >orphan; chmod +x orphan", "/no/such/shell"),
        ("dos", r"printf '#!/bin/sh\r\n' >dos; chmod +x dos", r"/bin/sh\r"),
        ("far/prog", "mkdir far; cp prog far", "libversion.so"),
        ("lost", "cc -o lost main.c one.so -Wl,-I,/no/such/loader", "/no/such/loader"),
    ] {
        case.sh(make);
        assert_refused(&case, name, cause);
        let status = case.assert_same(&format!("$LAUNCH ./{name} 2>/dev/null; echo $?")).stdout;
        assert_ne!(status, "0\n");
    }
    assert_refused(&case, "one.so", "librar");
}

#[test]
fn one_bad_program_does_not_stop_the_others() {
    let case = Case::with_versions();
    case.attempt(Way::Stock, "forelink prepare no-such-name ./prog")
        .assert_fails(1, "no-such-name");
    case.assert_hits("$LAUNCH ./prog");
}

#[test]
fn a_script_is_prepared_as_its_interpreter() {
    let case = Case::new();
    case.write_executable("inner", "#!/bin/sh -e\necho \"$0\" \"$@\"; exit 4\n");
    case.sh("echo \"#!$PWD/inner first word\" >outer; chmod +x outer");
    assert_eq!(case.json("forelink prepare --json ./outer")[0]["interpreter"], "/bin/sh");
    assert_eq!(case.assert_hits("$LAUNCH ./outer last").status, 4);
}

#[test]
fn a_cache_path_that_a_start_could_not_use_is_refused() {
    let case = Case::with_versions();
    let script = format!("FORELINK_CACHE=$PWD/{} forelink prepare ./prog", "long/".repeat(200));
    case.attempt(Way::Stock, &script).assert_fails(1, "is longer than 1000 bytes");
}
