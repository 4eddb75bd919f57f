//! Starts from bindings alone: `prepare --portable`.

use std::fs;

use crate::conformance::{each_case, step};
use crate::support::{Case, MISS, SOURCES, Way};

fn conform(name: &str) {
    let case = Case::from_directory(&format!("cases/{name}"));
    let (expected, run) = (case.sh(&step("build >&2; printf %s $EXPECT")), step("run"));
    let prepared = case.attempt(Way::Stock, &step("prepare --portable"));
    // Snapshots take filter libraries, and bindings do not.
    if expected == "stale" && !prepared.stderr.contains("is a filter") {
        case.assert_hits(&run);
    }
    case.sh(&step("change"));
    if expected == "hit" {
        case.assert_hits(&run);
        case.sh("forelink verify; ! ls $FORELINK_CACHE/*/*.snapshot");
    } else {
        case.assert_same(&run);
    }
}

#[test]
fn every_case_matches_stock_on_bindings_alone() {
    each_case(conform);
}

const LIBRARY: &str = "int one(void) { return 1; } int two(void) { return 2; }";

/// `./prog` prints 1 and 2, and is prepared.
fn prepared() -> Case {
    let case = Case::new();
    case.compile("libn.so", LIBRARY, "-Wl,--build-id=0x1234");
    let main = r#"int one(void), two(void), printf(const char *, ...);
        int main() { printf("%d %d\n", one(), two()); }"#;
    case.compile("prog", main, "-ln");
    case.sh("forelink prepare --portable ./prog");
    case
}

#[test]
fn a_repacked_cache_hits_read_only_for_another_user_on_another_processor() {
    let case = prepared();
    case.sh("mkdir old; mv prog libn.so cache old; cp -r old/* .; touch -d 2001-01-01 prog *.so");
    let script = "mount --bind -o ro cache cache && $NOBODY $LAUNCH ./prog";
    assert_eq!(case.assert_hits(&format!("unshare --mount sh -c '{script}'")).stdout, "1 2\n");

    // This hides features from glibc, so it chooses other string functions.
    let lesser = "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2,-AVX512VL,-SSE4_2,-SSSE3,-ERMS";
    case.sh(&format!(
        "forelink clean; {lesser} forelink prepare --portable ls; cp cache/*/*.bindings lesser
        forelink clean; forelink prepare --portable ls; cmp lesser cache/*/*.bindings"
    ));
    case.assert_hits(&format!("{lesser} $LAUNCH ls /usr"));
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let case = prepared();
    case.sh("mv cache first; touch prog libn.so; forelink prepare --portable ./prog");
    case.sh("diff -r first cache");
}

#[test]
fn a_library_that_keeps_its_size_times_and_build_id_but_not_its_symbols_misses() {
    let case = prepared();
    case.sh("cp -p libn.so before");
    let swapped = "int two(void) { return 2; } int one(void) { return 1; }";
    case.compile("libn.so", swapped, "-Wl,--build-id=0x1234");
    case.sh("touch -r before libn.so; test $(wc -c <before) = $(wc -c <libn.so)");
    case.require(Way::Enabled, "$LAUNCH ./prog")
        .assert_fails(MISS, "differs from its recorded bindings");
    assert_eq!(case.attempt(Way::Enabled, "$LAUNCH ./prog").success(), "1 2\n");
    assert_eq!(case.json("forelink status --json")["entries"][0]["state"], "stale");
    assert_eq!(case.json("forelink refresh --json")["entries"][0]["state"], "refreshed");
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "1 2\n");
    assert_eq!(case.json("forelink explain --json ./prog")["portable"], true);

    case.sh("cp before libn.so");
    assert_eq!(case.require(Way::Run, "$LAUNCH ./prog").success(), "1 2\n");
    assert_eq!(case.json("forelink verify --json")["entries"][0]["portable"], true);
}

#[test]
fn a_start_takes_its_snapshot_then_its_bindings_then_the_stock_loader() {
    let case = prepared();
    let served_by_bindings = || case.json("forelink explain --json ./prog")["portable"] == true;
    let state =
        |command| case.json(&format!("forelink {command} --json"))["entries"][0]["state"].clone();
    case.sh("forelink prepare ./prog");
    for _ in 0..2 {
        assert!(!served_by_bindings());
        case.sh("touch libn.so");
        assert_eq!(case.require(Way::Enabled, "$LAUNCH ./prog").success(), "1 2\n");
        assert!(served_by_bindings());
        assert_eq!(
            [state("status"), state("refresh"), state("status")],
            ["stale", "refreshed", "hit"]
        );
    }
    case.compile("libn.so", "int two(void) { return 4; } int one(void) { return 3; }", "");
    case.require(Way::Enabled, "$LAUNCH ./prog")
        .assert_fails(MISS, "differs from its recorded bindings");
    assert_eq!(case.assert_same("$LAUNCH ./prog").stdout, "3 4\n");
    case.sh("forelink clean ./prog; forelink prepare ./prog; ! ls $FORELINK_CACHE/*/*.bindings");
}

#[test]
fn a_preloaded_library_takes_its_symbols() {
    let case = prepared();
    case.compile("libp.so", "int two(void) { return 9; }", "");
    case.sh("LD_PRELOAD=./libp.so forelink prepare --portable ./prog");
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "1 2\n");
    let preloaded = "export LD_PRELOAD=./libp.so; $LAUNCH ./prog";
    assert_eq!(case.assert_hits(preloaded).stdout, "1 9\n");
    let listed = "forelink enable >&2; echo $PWD/libp.so >/etc/ld.so.preload; ./prog";
    assert_eq!(case.in_sandbox(listed).success(), "1 9\n");
}

#[test]
fn a_damaged_file_is_never_used() {
    let case = prepared();
    let path = case.sh("ls $FORELINK_CACHE/*/*.bindings");
    let intact = fs::read(path.trim()).unwrap();
    for at in (0..intact.len()).step_by(intact.len() / 12).chain((0..160).step_by(8)) {
        let mut damaged = intact.clone();
        if at % 3 == 0 {
            damaged.truncate(at)
        } else {
            damaged[at] ^= 0x10
        }
        fs::write(path.trim(), damaged).unwrap();
        let outcome = case.attempt(Way::Enabled, "./prog; $LAUNCH FORELINK=require ./prog");
        assert_eq!((&*outcome.stdout, outcome.status), ("1 2\n", MISS), "at {at}");
    }
}

#[test]
fn a_program_whose_snapshot_is_declined_gets_bindings() {
    let case = prepared();
    case.compile("libn.so", LIBRARY, "-Wl,-z,execstack");
    assert!(
        case.sh("forelink clean; forelink prepare ./prog").contains("bindings, and no snapshot")
    );
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "1 2\n");
    let explained = case.json("forelink explain --json ./prog");
    assert!(explained["declined"].as_str().unwrap().contains("executable stack"));
    assert_eq!(case.json("forelink verify --json")["entries"][0]["state"], "verified");

    case.compile("libn.so", &format!("int zero; {LIBRARY}"), "");
    assert_eq!(case.json("forelink refresh --json")["entries"][0]["state"], "refreshed");
    assert!(case.sh("forelink explain ./prog").contains("hit, from a snapshot"));
}

#[test]
fn a_miss_names_each_of_the_loaders_variables() {
    let outcome =
        prepared().require(Way::Enabled, "$LAUNCH LD_BIND_NOW=1 MALLOC_PERTURB_=2 ./prog");
    outcome.assert_fails(MISS, "variables: LD_BIND_NOW=1, MALLOC_PERTURB_=2;");
}

#[test]
fn the_warning_about_a_protected_function_is_kept() {
    let case = prepared();
    let main = r#"int one(void), two(void), printf(const char *, ...);
        int main() { printf("%d %d\n", two(), (long)one % 2 < 2); return printf("%.0s", (char *)one); }"#;
    case.compile("prog", main, "-ln -fno-pie -no-pie -Wl,-z,now");
    case.compile("libn.so", LIBRARY, "-fvisibility=protected");
    case.sh("forelink prepare --portable ./prog");
    assert!(case.assert_hits("$LAUNCH ./prog").stderr.contains("protected function `one'"));
}

/// The loader applies packed relocations first, and would add its base to a slot that is written.
#[test]
fn an_address_with_a_packed_and_a_symbolic_relocation_gets_the_symbol() {
    let case = prepared();
    let library = r#"int two(void) { return 2; } static int wrong(void) { return 0; }
        static int (*volatile chosen)(void) = wrong;
        int one(void) { asm(".pushsection .data.rel.local; .reloc chosen, BFD_RELOC_64, two; .popsection");
            return chosen() - 1; }"#;
    case.compile("libn.so", library, "-Wl,-z,pack-relative-relocs");
    case.sh("forelink prepare --portable ./prog");
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "1 2\n");
}

/// The image is made here, and packed into the initramfs of a guest whose Intel processor has no AVX.
#[test]
fn an_image_with_all_programs_prepared_hits_on_another_processor_and_kernel() {
    let case = Case::new();
    let plugin = "double exp(double), sin(double); unsigned long strlen(const char *);
        int report(void) { volatile double x = 2; char *volatile s = \"four\";
            return exp(x) * sin(x) * 1000 + strlen(s); }";
    case.compile("lib1.so", plugin, "-lm");
    let checks = "cd /usr/bin; export FORELINK=require FORELINK_REPORT=dlopen
        ./setpriv --reuid=7 ./loads o1N r1; echo; ./ls -d /usr/bin; echo b a | ./sed s/a/c/ | ./sort";
    case.write("checks", checks);
    let log = case.sh(&format!(
        r#"cc -o loads {SOURCES}/loads.c
        mkdir -p image/usr/bin image/usr/lib image/usr/lib64 image/proc image/dev image/var/cache
        ln -s usr/lib usr/lib64 image
        cp loads lib1.so $(which ls sed setpriv sort) image/usr/bin
        cp --parents $(ldd image/usr/bin/* | grep -o '\s/[^ ]*' | sort -u) image
        cp -P /lib64/ld-* image/lib64 --remove-destination
        cp --parents $(realpath /lib64/ld-*) image
        unset FORELINK_CACHE
        forelink prepare --root image --portable --all >&2; forelink enable --root image >&2
        cp $(which forelink) image
        unshare --root=image --wd=/usr/bin --mount-proc /forelink learn -- ./loads o1N >&2
        rm image/forelink
        test -z "$(find image -name '*.snapshot')"
        guest={SOURCES}/../guest
        $guest/boot --root image --append quiet $($guest/kernel 6.1)/vmlinuz checks -- -cpu Nehalem"#
    ));
    for expected in ["dlopen hit: ./lib1.so", "r1: 1a42", "\n/usr/bin\n", "\nb c\n"] {
        assert!(log.contains(expected), "{expected}: {log}");
    }
}

#[test]
fn an_ordinary_user_is_told_which_cache_serves_which_start() {
    let case = prepared();
    let script = r#"set -e; unset FORELINK_CACHE; mkdir -m 777 home; export HOME=$PWD/home
        forelink enable >&2; forelink prepare --portable ./prog >&2
        $NOBODY forelink explain ./prog | head -2
        $NOBODY forelink explain --json ./prog | grep '^  "hit"'
        $NOBODY forelink prepare ls 2>&1
        $NOBODY forelink explain ls | head -2
        $NOBODY forelink bench --runs 1 ls
        forelink prepare --limit 100MB"#;
    let output = case.in_sandbox(script).success();
    for expected in [
        "prog (system cache): hit",
        "\"hit\": true",
        "serves only `forelink run`",
        "ls, started directly (system cache): miss: it has not been prepared",
        "ls, through `forelink run` (your cache): hit",
        "\n forelink run ",
        "of at most 95.37 MiB",
    ] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
}

#[test]
fn bindings_stand_in_for_a_warning_and_a_fixed_address() {
    let case = prepared();
    case.compile("libn.so", LIBRARY, "-Wl,-Ttext-segment=0x20000000");
    assert!(case.sh("forelink prepare ./prog").contains("fixed address"));
    assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "1 2\n");

    case.write("versions", "V1 { one; };");
    case.compile("libn.so", LIBRARY, "-Wl,--version-script=versions");
    case.sh("cc -o prog prog.c -L. -ln -Wl,-rpath,'$ORIGIN'");
    case.compile("libn.so", &format!("{LIBRARY} int getpid(), (*p)() = getpid;"), "");
    assert!(case.sh("forelink prepare ./prog").contains("the loader says"));
    assert!(case.assert_hits("$LAUNCH ./prog").stderr.contains("no version information"));
}
