//! Seccomp filters and resource limits that a stock start gets through.

use crate::support::{Case, MISS, SOURCES, WAYS, Way};

/// With `./filter` and `./large` as well.
fn restricted() -> Case {
    let case = Case::with_versions();
    case.compile("filter", include_str!("filter.c"), "-static");
    case.add_large();
    case
}

/// A script that starts `program` under an allow-list of the calls that stock makes for it.
fn under_its_own_calls(case: &Case, program: &str) -> String {
    let calls = case.sh(&format!(
        r"strace -n -o calls {program} >/dev/null; sed -n 's/^\[ *\([0-9]*\)\].*/\1/p' calls | sort -u"
    ));
    format!("$LAUNCH ./filter allow '{calls}' {program}")
}

#[test]
fn an_allow_list_of_the_stock_calls_lets_hits_and_misses_through() {
    let case = restricted();
    for (program, library) in [("./prog", "libversion.so"), ("./large", "libtable.so")] {
        let start = under_its_own_calls(&case, program);
        let assert_runs = || assert_eq!(case.attempt(Way::Enabled, &start).success(), "1 1\n");
        assert_runs();
        for option in ["", "--fixed"] {
            case.sh(&format!("forelink prepare {option} {program}"));
            assert_eq!(case.require(Way::Enabled, &start).success(), "1 1\n");
            case.sh(&format!("touch {library}"));
            assert_runs();
        }
        case.sh("truncate -s 5000 cache/*/*.snapshot");
        assert_runs();
    }
    let killed = case.attempt(Way::Enabled, "./filter allow 59 ./prog");
    assert_eq!(killed.status, 128 + libc::SIGSYS);
}

/// ld.so calls `munmap` only for `ld.so.cache`, unless it has to align libraries as on aarch64.
#[cfg(target_arch = "x86_64")]
#[test]
fn an_allow_list_may_lack_munmap() {
    let case = restricted();
    case.sh("cc -o direct main.c -L. -lversion -Wl,-rpath,'$ORIGIN':/usr/lib/x86_64-linux-gnu
        forelink prepare ./direct");
    let start = under_its_own_calls(&case, "./direct");
    assert!(!case.sh("cat calls").contains("munmap"));
    assert_eq!(case.require(Way::Enabled, &start).success(), "1 1\n");
    case.assert_hits("$LAUNCH ./direct");
    // A snapshot from when the loader did call it is no proof.
    case.sh("forelink prepare ./prog; cp /usr/lib/x86_64-linux-gnu/libc.so.6 .");
    let start = under_its_own_calls(&case, "./prog");
    assert!(!case.sh("cat calls").contains("munmap"));
    assert_eq!(case.attempt(Way::Enabled, &start).success(), "1 1\n");
}

#[test]
fn an_allow_list_may_lack_getcwd_once_no_relative_library_is_loaded() {
    // The loader skips a library of another ELF class.
    let change_class = r"printf '\1' | dd bs=1 seek=4 conv=notrunc of=";
    for change in ["rm ", change_class] {
        let case = restricted();
        case.sh(&format!(
            "for name in skipped sub; do mkdir $name; cp libversion.so $name; done
            {change_class}skipped/libversion.so
            cc -o prog main.c -L. -lversion -Wl,-rpath,skipped:sub:$PWD; forelink prepare ./prog"
        ));
        case.assert_hits("$LAUNCH ./prog");
        case.sh(&format!("{change}sub/libversion.so"));
        let start = under_its_own_calls(&case, "./prog");
        assert!(!case.sh("cat calls").contains("getcwd"));
        assert_eq!(case.attempt(Way::Enabled, &start).success(), "1 1\n");
    }
}

/// A filter can test a call's flags. ld.so maps inaccessible memory only to align a library.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_gap_after_writable_data_is_protected_as_by_the_loader() {
    let case = Case::new();
    let library = "int value = 1; int get_value(void) { return value; }";
    case.compile("libgap.so", library, "-Wl,--section-start=.data=0x900000");
    case.compile("prog", "int get_value(void); int main() { return get_value() - 1; }", "-lgap");
    case.sh("forelink prepare ./prog");
    for way in [Way::Stock, Way::Enabled] {
        let script = "strace -o calls $LAUNCH ./prog && sed -n '/PROT_NONE/s/(.*//p' calls | uniq";
        assert_eq!(case.require(way, script).success(), "mprotect\n", "{way:?}");
    }
}

/// A filter can test a call's protection and flags together.
#[cfg(target_arch = "x86_64")]
#[test]
fn memory_is_mapped_with_the_loaders_combinations_of_arguments() {
    let case = restricted();
    case.sh(&format!(
        "cc -o host {SOURCES}/loads.c -Wl,-rpath,/usr/lib/x86_64-linux-gnu
        cc -o direct main.c -L. -lversion -Wl,-rpath,'$ORIGIN':/usr/lib/x86_64-linux-gnu"
    ));
    case.compile("lib0.so", "int report(void) { return 0; }", "");
    for (preparation, command) in [
        ("prepare", "./direct"),
        ("prepare", "./large"),
        ("prepare --fixed", "./large"),
        ("prepare --portable", "./direct"),
        ("learn --", "./host o0N"),
    ] {
        let script = format!(
            r"strace -o calls -e mmap ./filter deny '' $LAUNCH {command} >/dev/null &&
            grep ^mmap calls | cut -d, -f3,4 | sort -u"
        );
        let stock = case.attempt(Way::Stock, &script).success();
        case.sh(&format!("rm -rf cache; forelink {preparation} {command}"));
        let hit = case.require(Way::Enabled, &script).success();
        case.sh("for name in libversion libtable lib0; do echo >>$name.so; done");
        let miss = case.attempt(Way::Enabled, &script).success();
        for arguments in hit.lines().chain(miss.lines()) {
            let is_stock = stock.lines().any(|line| line == arguments);
            assert!(is_stock, "{preparation} {command}: {arguments} is not among\n{stock}");
        }
    }
}

#[test]
fn an_allow_list_is_respected_wherever_the_seccomp_mode_is_hard_to_read() {
    let case = restricted();
    let without_proc =
        r#"unshare --mount --propagation unchanged sh -c 'umount -l /proc; exec "$@"' sh"#;
    let many_groups = "setpriv --groups $(seq -s, 1500000000 1500000400)";
    let start = under_its_own_calls(&case, "./large");
    let start_with = |wrapper: &str| start.replace("$LAUNCH", &format!("{wrapper} $LAUNCH"));
    // Without /proc, the loader cannot expand $ORIGIN.
    case.sh("cc -o large main.c -L. -ltable -Wl,-rpath,$PWD");
    for preparation in
        ["true", "forelink prepare ./large", "./filter deny '' forelink prepare ./large"]
    {
        case.sh(preparation);
        for wrapper in ["", without_proc, many_groups] {
            let launch = if preparation == "true" { Case::attempt } else { Case::require };
            assert_eq!(launch(&case, Way::Enabled, &start_with(wrapper)).success(), "1 1\n");
            let off = start_with(&format!("FORELINK=off {wrapper}"));
            assert_eq!(case.attempt(Way::Enabled, &off).success(), "1 1\n");
        }
    }
}

#[test]
fn an_allow_list_is_respected_by_bindings_plans_and_inherited_runtimes() {
    let case = restricted();
    case.sh(&format!("cc -o host {SOURCES}/loads.c"));
    case.compile(
        "lib0.so",
        "int from_data(void); int report(void) { return from_data(); }",
        "-ltable",
    );
    for (preparation, command) in [
        ("forelink prepare --portable ./large", "./large"),
        ("forelink learn -- ./host o0N", "./host o0N"),
    ] {
        case.sh(preparation);
        let (expected, start) = (case.sh(command), under_its_own_calls(&case, command));
        assert_eq!(case.require(Way::Enabled, &start).success(), expected);
        let inherited = start.replace("$LAUNCH", "forelink run --inherit -- env FORELINK=require");
        assert_eq!(case.sh(&inherited).replace(" audited", ""), expected);
    }
}

#[test]
fn optional_calls_need_no_filter_or_a_declaration() {
    let case = restricted();
    case.sh("forelink prepare ./large");
    for (variable, filter, is_expected) in [
        ("", "", true),
        ("", "./filter deny ''", false),
        ("FORELINK_OPTIONAL_CALLS=no", "./filter deny ''", false),
        ("FORELINK_OPTIONAL_CALLS=allow", "./filter deny ''", true),
    ] {
        let script = format!("{variable} strace -e mremap -E FORELINK=require {filter} ./large");
        let outcome = case.attempt(Way::Enabled, &script);
        assert_eq!(outcome.stderr.contains("mremap("), is_expected, "{script}: {outcome:?}");
        assert_eq!(outcome.success(), "1 1\n");
    }
}

#[test]
fn a_search_path_may_hold_a_file_or_a_link_loop() {
    let case = Case::with_versions();
    case.sh("touch file; ln -s loop loop");
    for name in ["file", "loop"] {
        let variable = format!("LD_LIBRARY_PATH=$PWD/{name}");
        assert!(!case.sh(&format!("{variable} forelink prepare ./prog")).contains("no snapshot"));
        let start = format!("{variable} $LAUNCH ./prog");
        assert_eq!(case.assert_hits(&start).stdout, "1 1\n");
        case.sh(&format!("rm {name}; mkdir {name}; cp two.so {name}/libversion.so"));
        assert_eq!(case.assert_same(&start).stdout, "2 2\n");
    }
}

#[test]
fn without_ptrace_run_is_stock_and_explain_says_why() {
    let case = restricted();
    let forbidden = format!("./filter deny {}", libc::SYS_ptrace);
    let start = format!("{forbidden} $LAUNCH ./prog");
    assert_eq!(case.assert_same(&start).stdout, "1 1\n");
    case.require(Way::Run, &start).assert_fails(MISS, "ptrace");
    assert!(case.sh(&format!("{forbidden} forelink explain ./prog")).contains("ptrace"));
    case.sh("forelink prepare ./prog");
    case.assert_hits(&start);
}

#[test]
fn a_filter_that_refuses_one_call_changes_nothing() {
    use libc::*;
    let case = restricted();
    for call in [SYS_rseq, SYS_madvise, SYS_mremap, SYS_set_robust_list, SYS_flock] {
        let start = format!("./filter deny {call} $LAUNCH ./large");
        case.sh("forelink prepare ./large");
        case.assert_same(&start);
        case.sh("rm -r cache");
        case.assert_same(&start);
    }
}

#[test]
fn few_descriptors_are_enough() {
    let case = restricted();
    for state in ["rm -rf cache", "forelink run ./prog", "touch libversion.so"] {
        for limit in 4..12 {
            case.sh(state);
            let outcome = case.assert_same(&format!("prlimit --nofile={limit} $LAUNCH ./prog"));
            assert_eq!(outcome.stdout, "1 1\n");
        }
    }
}

#[test]
fn a_memory_limit_that_stock_fits_in_is_enough() {
    // The loader's copy is larger than the loader, by the runtime.
    let allowance_kib = (forelink_install::runtime_code(forelink_install::RUNTIME).1 >> 10) as u32;
    let case = restricted();
    for option in ["", "--fixed"] {
        case.sh(&format!("forelink prepare {option} ./large"));
        for resource in ["as", "data"] {
            let starts = |from: u32, to: u32| {
                format!(
                    "for limit in $(seq {from} 64 {to}); do
                        echo $limit $(prlimit --{resource}=$((limit * 1024)) ./large 2>&1)
                    done"
                )
            };
            let search = format!("{} 2>&1 | grep -m1 ' 1 1$' | cut -d' ' -f1", starts(1024, 32768));
            let least: u32 = case.sh(&search).trim().parse().unwrap();
            let sweep = starts(least + allowance_kib, least + 8192);
            let outcome = case.attempt(Way::Enabled, &sweep).success();
            let failed: Vec<_> = outcome.lines().filter(|line| !line.ends_with(" 1 1")).collect();
            assert!(failed.is_empty(), "{option} {resource}: stock needs {least}: {failed:#?}");
        }
    }
    for way in WAYS {
        let start = "prlimit --as=64000000 --stack=100000 $LAUNCH ./large";
        assert_eq!(case.require(way, start).success(), "1 1\n");
    }
}

#[test]
fn a_data_limit_does_not_count_read_only_data() {
    let case = restricted();
    let library = "const char table[32 << 20] = {1}; int get_value(void) { return *table; }";
    case.compile("libconstant.so", library, "");
    let program = "int get_value(void); int main() { return get_value() - 1; }";
    case.compile("constant", program, "-lconstant");
    case.sh("forelink prepare ./constant");
    let start = "prlimit --data=16000000 $LAUNCH ./constant && echo started";
    case.assert_hits(start);
    case.assert_same(&format!("./filter deny '' {start}"));
}

#[test]
fn learn_lets_go_of_a_process_that_hides_its_memory() {
    let case = Case::new();
    let source = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        #include <sys/prctl.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int main(void) {
            int status;
            prctl(PR_SET_DUMPABLE, 0);
            if (fork() == 0) _exit(dlopen("libm.so.6", RTLD_NOW) ? 7 : 1);
            wait(&status);
            printf("child %d\n", WEXITSTATUS(status));
            return 3;
        }"#;
    case.compile("prog", source, "");
    let script =
        "mkdir own; chown nobody own; FORELINK_CACHE=$PWD/own $NOBODY forelink learn -- ./prog";
    let outcome = case.attempt(Way::Stock, script);
    assert_eq!((outcome.stdout.as_str(), outcome.status), ("child 7\n", 3), "{outcome:?}");
}
