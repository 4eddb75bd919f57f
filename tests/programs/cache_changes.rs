//! A running process does not depend on any cache file.

use crate::support::{Case, MISS, WAYS, Way};

/// What tools do to a cache while it is in use.
const CHANGES: [&str; 4] = [
    "cp -a backup/. cache/",
    "find cache -type f -exec truncate -s 0 {} +",
    "find cache -type f -exec shred -n 1 -x {} +",
    "rm -r cache",
];

/// Runs `command`, in which `$CHANGE` is run between two uses of the cache, with each change.
#[track_caller]
fn assert_unaffected(case: &Case, command: &str) {
    let expected = case.sh(&format!("CHANGE=true {command}"));
    case.sh(&format!("CHANGE=true forelink run --require -- {command}; cp -a cache current"));
    for way in WAYS {
        for change in CHANGES {
            let script =
                format!("rm -rf cache; cp -a current cache; CHANGE='{change}' $LAUNCH {command}");
            assert_eq!(case.require(way, &script).success(), expected, "{way:?}: {change}");
        }
    }
}

const RUN_CHANGE: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    #include <stdlib.h>
    static void change_cache(void) { unsetenv("FORELINK"); if (system(getenv("CHANGE"))) exit(9); }"#;

#[test]
fn a_later_dlopen_binds_as_on_stock() {
    let case = Case::new();
    let compile_base = |names: [&str; 2]| {
        let functions =
            names.map(|name| format!("const char *{name}(void) {{ return \"{name}\"; }}\n"));
        case.compile("libbase.so", &functions.concat(), "-fno-toplevel-reorder");
    };
    compile_base(["keep", "erase"]);
    for index in 1..=2 {
        let source = format!(
            "const char *keep(void), *erase(void), *(*table[])(void) = {{erase, keep, erase, keep}};
            int padding[{index}000] = {{1}};
            const char *call_table(void) {{ return table[3](); }}"
        );
        case.compile(&format!("libplugin{index}.so"), &source, "-lbase");
    }
    let main = r#"
        const char *keep(void);
        static void load(const char *path) {
            puts(((char *(*)(void))dlsym(dlopen(path, RTLD_NOW), "call_table"))());
        }
        int main(void) { keep(); load("./libplugin1.so"); change_cache(); load("./libplugin2.so"); }"#;
    case.compile("prog", &[RUN_CHANGE, main].concat(), "-lbase");
    case.sh("CHANGE=true forelink learn -- ./prog; cp -a cache backup");
    compile_base(["erase", "keep"]);
    case.sh("forelink refresh");
    for way in WAYS {
        let outcome = case.require(way, "CHANGE=true FORELINK_REPORT=dlopen $LAUNCH ./prog");
        assert_eq!(outcome.stderr.matches("dlopen hit").count(), 2, "{outcome:?}");
    }
    assert_unaffected(&case, "./prog");
}

fn prepare_fixed_layout() -> Case {
    let case = Case::with_versions();
    case.add_large();
    let main = r#"int from_data(void), from_code(void);
        int main(void) { change_cache(); printf("%d %d\n", from_data(), from_code()); }"#;
    case.compile("prog", &[RUN_CHANGE, main].concat(), "-ltable");
    case.sh("forelink prepare --fixed ./prog; cp -a cache backup; forelink prepare --fixed ./prog");
    case
}

#[test]
fn a_fixed_layout_keeps_its_pages() {
    assert_unaffected(&prepare_fixed_layout(), "./prog");
}

#[test]
fn a_fixed_layout_shares_the_pages_of_an_immutable_snapshot() {
    let case = prepare_fixed_layout();
    let start = "CHANGE='grep -c [.]snapshot /proc/$PPID/maps || true' $LAUNCH ./prog";
    assert_eq!(case.require(Way::Enabled, start).success(), "0\n1 1\n");
    let snapshot = case.snapshot();
    case.sh(&format!("chattr +i {}", snapshot.display()));
    let first = case.require(Way::Enabled, start);
    let refreshed = case.attempt(Way::Stock, "forelink refresh");
    let second = case.require(Way::Enabled, start);
    case.sh("forelink clean");
    assert!(!snapshot.exists());
    refreshed.success();
    for output in [first.success(), second.success()] {
        assert!(output.ends_with("\n1 1\n") && !output.starts_with('0'), "{output}");
    }
}

#[test]
fn a_stale_start_maps_no_library_before_the_stock_loader_does() {
    let case = Case::with_versions();
    case.sh("for n in $(seq 12); do cp one.so lib$n.so; done
        cc -o many main.c -L. -Wl,--no-as-needed,-rpath,$PWD $(seq -f -l%g 12)");
    for changed in ["lib1.so", "lib12.so"] {
        case.sh(&format!("forelink prepare ./many; touch {changed}"));
        let count_mappings = |mode| {
            let script =
                format!("FORELINK={mode} strace -e trace=mmap ./many 2>&1 | grep -c PROT_EXEC");
            case.attempt(Way::Enabled, &script).success()
        };
        assert_eq!(count_mappings("auto"), count_mappings("off"), "{changed}");
    }
}

#[test]
fn a_changed_library_with_a_whole_second_mtime_misses() {
    let case = Case::with_versions();
    case.add_large();
    for (program, library) in [("./prog", "libversion.so"), ("./large", "libtable.so")] {
        let set_mtime = format!("touch -d 2020-01-01 {library}");
        case.sh(&format!("{set_mtime}; forelink prepare {program}"));
        assert_eq!(case.require(Way::Enabled, &format!("$LAUNCH {program}")).success(), "1 1\n");
        case.sh(&format!("cp two.so new; mv new {library}; {set_mtime}"));
        case.attempt(Way::Enabled, &format!("FORELINK=require {program}"))
            .assert_fails(MISS, library);
        assert_eq!(case.attempt(Way::Enabled, program).success(), "2 2\n");
    }
}
