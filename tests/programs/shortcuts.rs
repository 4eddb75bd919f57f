//! Each shortcut that a restore takes for speed must leave the program as it is.

use std::collections::HashSet;

use crate::support::{Case, MISS, WAYS, Way};

/// Enough relocated constants to be staged in a huge page and streamed in chunks.
const LARGE_TABLE: &str = r#"
    static const char target[] = "target";
    const char *const table[200000] = {[0 ... 199999] = target};
    int wrong_entries(void) {
        int wrong = 0;
        for (int i = 0; i < 200000; i++) wrong += ((const char *volatile *)table)[i] != target;
        return wrong;
    }"#;

fn with_large_table(main: &str) -> Case {
    let case = Case::new();
    case.compile("libtable.so", LARGE_TABLE, "");
    case.compile(
        "prog",
        &format!("#include <stdio.h>\nint wrong_entries(void);\n{main}"),
        "-fPIC -ltable",
    );
    case.sh("forelink prepare ./prog");
    case
}

#[test]
fn an_unused_library_has_none_of_its_code_mapped() {
    let case = Case::new();
    case.compile("libunused.so", "int unused(void) { return 1; }", "");
    let main = r#"
        #include <stdio.h>
        #include <string.h>
        int main(void) {
            char line[4400];
            FILE *maps = fopen("/proc/self/smaps", "r");
            for (int found = 0, kib; fgets(line, sizeof line, maps);) {
                found |= strstr(line, "r-xp") && strstr(line, "libunused");
                if (found && sscanf(line, "Rss: %d", &kib)) return printf("%d", kib > 0) < 0;
            }
        }"#;
    case.compile("prog", main, "-Wl,--no-as-needed -lunused");
    case.sh("forelink prepare ./prog");
    assert_eq!(case.attempt(Way::Stock, "./prog").success(), "1");
    for way in WAYS {
        assert_eq!(case.require(way, "$LAUNCH ./prog").success(), "0");
    }
}

#[test]
fn the_compilers_stubs_still_run_where_they_have_work() {
    let case = Case::new();
    let registers = r#"
        #include <stdio.h>
        #include <stdlib.h>
        static void handler(void) { puts("handler"); }
        __attribute__((constructor)) static void set_up(void) { atexit(handler); }"#;
    let last = r#"int puts(const char *); __attribute__((destructor)) static void end(void) { puts("last"); }"#;
    case.compile("liblast.so", last, "");
    case.compile("libregisters.so", registers, "-Wl,--no-as-needed -llast");
    case.compile("libplain.so", "int plain;", "");
    let hooks = r#"void __gmon_start__(void) { puts("gmon"); } void __cxa_finalize(void *handle) { puts("finalize"); }"#;
    for (name, extra) in [("ordinary", ""), ("hooked", hooks)] {
        let source =
            format!("int puts(const char *); {extra} int main(void) {{ puts(\"main\"); }}");
        case.compile(name, &source, "-rdynamic -Wl,--no-as-needed -lplain -lregisters");
    }
    case.sh("forelink prepare ./ordinary ./hooked");
    assert_eq!(case.assert_hits("$LAUNCH ./ordinary").stdout, "main\nhandler\nlast\n");
    let hooked = case.assert_hits("$LAUNCH ./hooked").stdout;
    assert!(
        hooked.matches("gmon").count() >= 3 && hooked.matches("finalize").count() >= 3,
        "{hooked}"
    );
}

const COUNT_WRONG: &str = r#"int main(void) { printf("%d wrong", wrong_entries()); }"#;

#[test]
fn a_bad_part_is_a_miss_until_it_is_stored_again() {
    let case = with_large_table(COUNT_WRONG);
    for (harm, reason) in [
        ("printf x | dd of=$part bs=1 seek=20001 conv=notrunc status=none", "damaged"),
        ("truncate -s -8 $part", "damaged"),
        ("rm $part", "damaged"),
        ("chmod 666 $part", "another user"),
        ("chown nobody $part", "another user"),
    ] {
        assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "0 wrong");
        case.sh(&format!("part=$(ls $FORELINK_CACHE/*/*.part); {harm}"));
        assert!(case.sh("forelink status").contains(reason), "{harm}");
        case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, reason);
        assert_eq!(case.attempt(Way::Enabled, "$LAUNCH ./prog").success(), "0 wrong");
        if reason != "damaged" {
            case.sh("forelink prepare ./prog");
        }
        assert_eq!(case.require(Way::Run, "$LAUNCH ./prog").success(), "0 wrong", "{harm}");
    }
}

#[test]
fn a_damaged_chunk_of_the_snapshots_own_is_a_miss() {
    let case = Case::new();
    case.compile(
        "prog",
        &format!("#include <stdio.h>\n{LARGE_TABLE}\n{COUNT_WRONG}"),
        "-fPIC -pie",
    );
    case.sh("forelink prepare ./prog");
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "0 wrong");
    let mut bytes = std::fs::read(case.snapshot()).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(case.snapshot(), bytes).unwrap();
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "damaged");
    assert_eq!(case.require(Way::Run, "$LAUNCH ./prog").success(), "0 wrong");
}

#[test]
fn twin_libraries_are_both_restored() {
    let case = Case::new();
    let main = r#"#include <dlfcn.h>
        #include <stdio.h>
        static int wrong(char *name) {
            return ((int (*)(void))dlsym(dlopen(name, RTLD_NOW | RTLD_NOLOAD), "wrong_entries"))();
        }
        int main(void) { printf("%d %d %d", wrong("liba.so"), wrong("libb.so"), wrong("libc3.so")); }"#;
    case.compile("liba.so", &format!("#pragma GCC visibility push(protected)\n{LARGE_TABLE}"), "");
    case.sh("cp liba.so libb.so && cp liba.so libc3.so");
    case.compile("twins", main, "-Wl,--no-as-needed -la -lb -lc3");
    case.sh("forelink prepare ./twins");
    assert_eq!(case.assert_hits("$LAUNCH ./twins").stdout, "0 0 0");
}

/// One program interposes a function in the table, and loads another library before it.
#[test]
fn programs_share_a_librarys_part_until_the_last_is_gone() {
    let case = Case::new();
    let library = format!(
        r#"{LARGE_TABLE}
        const char *who(void) {{ return "library"; }}
        const char *(*const askers[100])(void) = {{[0 ... 99] = who}};
        const char *ask(int i) {{ return askers[i](); }}"#
    );
    case.compile("libtable.so", &library, "");
    case.compile("libother.so", "__thread int other; char padding[1 << 16];", "");
    let main = r#"#include <stdio.h>
        int wrong_entries(void); const char *ask(int);
        int main(int count) { printf("%d %s", wrong_entries(), ask(count)); }"#;
    case.compile("plain", main, "-ltable");
    let interposing = format!(r#"{main} const char *who(void) {{ return "program"; }}"#);
    case.compile("interposing", &interposing, "-Wl,--no-as-needed -lother -ltable");
    case.sh("forelink prepare ./plain ./interposing && forelink verify");
    let parts = || case.sh("find $FORELINK_CACHE -name '*.part'").lines().count();
    assert_eq!(parts(), 1);
    assert_eq!(case.assert_hits("$LAUNCH ./plain").stdout, "0 library");
    case.sh("rm plain && forelink refresh");
    assert_eq!(case.assert_hits("$LAUNCH ./interposing").stdout, "0 program");

    case.sh("chmod 600 libtable.so && forelink prepare ./interposing");
    assert_eq!(case.sh("stat -c %a $FORELINK_CACHE/*/*.part"), "600\n");
    case.sh("forelink clean ./interposing");
    assert_eq!(parts(), 0);
}

#[test]
fn huge_pages_do_not_align_the_libraries() {
    let case =
        with_large_table(r#"int main(void) { printf("%ld\n", (long)wrong_entries >> 12 & 511); }"#);
    for way in WAYS {
        let offsets = case.require(way, "for _ in $(seq 20); do $LAUNCH ./prog; done").success();
        assert!(offsets.lines().collect::<HashSet<_>>().len() > 10, "{way:?}: {offsets}");
    }
}

/// The two libraries have one inode number, size, time and build id. The first is trusted by the
/// marker in its own image, which must not vouch for the second.
#[test]
fn a_marker_vouches_only_for_its_own_file_system() {
    let case = Case::new();
    for name in ["old", "new"] {
        let source = format!(
            "static const char *const names[] = {{\"old\", \"new\"}}; const char *const *const name = names + {};",
            u8::from(name == "new")
        );
        case.compile("libname.so", &source, "-Wl,--build-id=0x0123456789abcdef");
        case.sh(&format!(
            "mkdir {name}; mv libname.so {name}; touch -d @1000 {name}/libname.so
             mkfs.ext4 -q -d {name} {name}.img 8M
             debugfs -w -R 'set_inode_field libname.so ctime @1000' {name}.img
             debugfs -w -R 'set_inode_field libname.so ctime_extra 0' {name}.img"
        ));
    }
    let main = "int puts(const char *); extern const char *const *const name; int main(void) { puts(*name); }";
    case.compile("prog", main, "-fPIC -Lold -lname -Wl,-rpath,$PWD/image");
    let outcome = case.in_sandbox(
        "set -e; mkdir image twin; forelink enable >/dev/null; export FORELINK_CACHE=$PWD/image/cache
         mount -o loop old.img image; forelink prepare ./prog >/dev/null; ls image/cache | grep marker
         $LAUNCH ./prog; stat -c '%i %s %y %z' image/libname.so >before
         mount -o loop new.img twin; cp -a image/cache twin; umount image; mount --move twin image
         stat -c '%i %s %y %z' image/libname.so | cmp - before
         ./prog; $LAUNCH ./prog",
    );
    outcome.assert_fails(MISS, "libname.so");
    assert_eq!(outcome.stdout, "forelink.marker\nold\nnew\n");
}
