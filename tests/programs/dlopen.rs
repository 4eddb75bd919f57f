//! Bindings replayed at `dlopen`.

use std::fmt::Write;

use fastrand::Rng;
use rayon::prelude::*;

use crate::support::{Case, MISS, SOURCES, WAYS, Way, seeds};

const LIBRARIES: usize = 7;
const SYMBOLS: usize = 12;
/// These tests are about what `learn` has recorded.
const NO_LEARNING: &str = "export FORELINK=cached";

fn case() -> Case {
    let case = Case::new();
    case.sh(&format!("cc -o prog {SOURCES}/loads.c"));
    case
}

/// Checks that `./prog` with `words` behaves as under stock, and returns the loads that hit.
#[track_caller]
fn hits(case: &Case, words: &str) -> String {
    case.assert_hits(&format!("{NO_LEARNING}; $LAUNCH ./prog {words}")).success();
    let script = format!("{NO_LEARNING}; FORELINK_REPORT=dlopen $LAUNCH ./prog {words}");
    let [enabled, run] = WAYS.map(|way| case.require(way, &script).stderr);
    assert_eq!(enabled, run);
    run.replace("forelink: dlopen hit: ./lib", "").replace(".so\n", "")
}

struct Generator(Rng);

impl Generator {
    fn draw_index(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    fn choose_item<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.draw_index(choices.len())]
    }

    /// Library 0 defines all that the others need, and each of them a part. `report` mixes what
    /// each kind of relocation gave.
    fn generate_library(&mut self, id: usize) -> String {
        let (mut source, mut uses) =
            (String::from("int printf(const char *, ...);\n"), String::new());
        for n in 0..SYMBOLS {
            let _ =
                writeln!(source, "int f{n}(void); extern int d{n}[2]; extern __thread int t{n};");
            let _ = writeln!(source, "extern int w{n} __attribute__((weak));");
            if id == 0 || self.draw_index(3) == 0 {
                let _ = writeln!(source, "int d{n}[2] = {{0, {id}}}; __thread int t{n} = {id};");
                source += &match self.draw_index(5) {
                    0 => format!(
                        "static int g{n}(void) {{ return {id}; }} static void *h{n}(void) {{ return g{n}; }}
                         int i{n}(void) __attribute__((ifunc(\"h{n}\"), visibility(\"hidden\")));
                         int f{n}(void) {{ return i{n}(); }}\n"
                    ),
                    _ => format!("int f{n}(void) {{ return {id}; }}\n"),
                };
            }
            if self.draw_index(6) == 0 {
                let _ = writeln!(source, "int w{n} = {id};");
            }
            let _ = writeln!(source, "static int *volatile p{n} = &d{n}[1];");
            let _ = write!(uses, "f{n}(), d{n}[1], *p{n}, t{n}, &w{n} ? w{n} : -1,");
        }
        source
            + &format!(
                r#"unsigned report(void) {{
                unsigned sum = 0, values[] = {{{uses}}};
                for (int n = 0; n < sizeof values / 4; n++) sum = sum * 31 + values[n];
                return sum;
            }}
            __attribute__((constructor)) static void begin(void) {{ printf("+{id}"); }}
            __attribute__((destructor)) static void end(void) {{ printf("-{id}"); }}"#
            )
    }

    fn generate_step(&mut self) -> String {
        let action = self.choose_item(&["o", "o", "o", "o", "r", "r", "c", "c", "m"]);
        let flags = [["N", ""], ["G", ""], ["D", ""]].map(|flag| self.choose_item(&flag)).concat();
        format!("{action}{}{flags}", 1 + self.draw_index(LIBRARIES - 1))
    }
}

#[test]
fn generated_loads_match_stock_whether_learned_or_not() {
    seeds(1..4).into_par_iter().for_each(|seed| {
        let (case, mut generator) = (case(), Generator(Rng::with_seed(seed)));
        for id in 0..LIBRARIES {
            let needed = (0..id).rev().filter(|&other| other == 0 || generator.draw_index(3) == 0);
            let needed: String = needed.map(|other| format!(" -l{other}")).collect();
            let flags = generator.choose_item(&[
                "",
                "",
                "-Wl,-z,now",
                "-fno-plt",
                "-Wl,-Bsymbolic",
                "-mtls-dialect=gnu2",
            ]);
            let flags = format!("{flags} -Wl,-soname,lib{id}.so,--no-as-needed{needed}");
            case.compile(&format!("lib{id}.so"), &generator.generate_library(id), &flags);
        }
        let reports: String = (1..LIBRARIES).map(|id| format!(" r{id}")).collect();
        let text = |words: &[String]| words.join(" ") + &reports;
        let learned: Vec<Vec<String>> =
            (0..3).map(|_| (0..14).map(|_| generator.generate_step()).collect()).collect();
        for words in &learned {
            case.sh(&format!("forelink learn -- ./prog {}", text(words)));
        }
        if seed.is_multiple_of(2) {
            case.sh("forelink prepare --portable ./prog");
        }
        let mut script = String::from("set -e\n");
        for words in &learned {
            assert_ne!(hits(&case, &text(words)), "", "seed {seed}: {}", text(words));
            for _ in 0..25 {
                let mut changed = words.clone();
                let (at, other) =
                    (generator.draw_index(words.len()), generator.draw_index(words.len()));
                match generator.draw_index(3) {
                    0 => changed.swap(at, other),
                    1 => {
                        changed[at] =
                            format!("{}{}", &words[at][..2], &generator.generate_step()[2..])
                    }
                    _ => changed.insert(at, generator.generate_step()),
                }
                let _ = writeln!(script, "$LAUNCH ./prog {}", text(&changed));
            }
        }
        case.assert_hits(&script).success();
        case.sh("forelink learn -- ./prog t6N");
        case.assert_hits("$LAUNCH ./prog t6N").success();
    });
}

/// Libraries 1 and 2 both define `a`, `b` and `c`, and 3 calls them and depends on 2.
fn rivals() -> Case {
    let case = case();
    for id in [1, 2] {
        let source =
            ["a", "b", "c", "report"].map(|it| format!("int {it}(void) {{ return {id}; }}"));
        case.compile(&format!("lib{id}.so"), &source.concat(), "");
    }
    let caller = "int a(), b(), c(); int report(void) { return a() << 8 | b() << 4 | c(); }";
    case.compile("lib3.so", caller, "-l2");
    case
}

#[test]
fn only_a_learned_scope_hits_and_runs_add_up() {
    let case = rivals();
    case.sh("forelink learn -- ./prog o3N");
    assert_eq!(hits(&case, "o3N r3 c3 o3N r3"), "33");
    assert_eq!(hits(&case, "o1 o3N r3"), "3");
    assert_eq!(hits(&case, "o1G o3N r3"), "");
    assert_eq!(hits(&case, "o3ND r3 m3"), "");
    // A lazy call must still find what was made global after the load.
    assert_eq!(hits(&case, "o3 o1G r3"), "3");
    assert!(case.sh("./prog o3 o1G r3").contains("r3: 111"));

    case.sh("forelink learn -- sh -c './prog o1G o3N; ./prog o1G o3ND'");
    assert_eq!(hits(&case, "o3N r3"), "3");
    assert_eq!(hits(&case, "o1G o3ND r3"), "13");
    // Library 3 is bound to 1, which must therefore outlive its handle.
    assert_eq!(hits(&case, "o1G o3N c1 r3 c3"), "13");
}

#[test]
fn a_load_hits_whichever_of_its_dependencies_were_loaded_before() {
    for learned in ["o5N", "o2N o5N", "o2N o3N o4N o5N"] {
        let case = rivals();
        let source = ["a", "b", "c", "report"].map(|it| format!("int {it}(void) {{ return 2; }}"));
        case.compile("lib2.so", &source.concat(), "-Wl,-soname,lib2.so");
        let caller = "int a(), b(), c(); int report(void) { return a() << 8 | b() << 4 | c(); }";
        case.compile("lib3.so", caller, "-Wl,-soname,lib3.so -l2");
        // In the scope of 5 it comes first, so it provides `b` to 3 unless that is bound already.
        case.compile("lib4.so", "int b(void) { return 4; }", "-Wl,-soname,lib4.so");
        case.compile("lib5.so", caller, "-Wl,--no-as-needed -l4 -l3");
        case.sh(&format!("forelink learn -- ./prog {learned}"));
        for earlier in ["", "o2N", "o3N", "o4N o3", "o3N c3"] {
            let arguments = format!("{earlier} o5N r5 o3N r3");
            assert!(hits(&case, &arguments).ends_with('5'), "{learned}: {arguments}");
        }
    }
}

#[test]
fn a_further_global_library_matters_only_if_it_defines_a_symbol_of_the_load() {
    let case = rivals();
    case.compile("lib4.so", "int unrelated(void) { return 4; }", "");
    case.compile("lib5.so", "int unrelated(void) { return 5; }", "-Wl,--hash-style=sysv");
    case.sh("forelink learn -- ./prog o3N");
    for (global, expected) in [("o4G", "3"), ("o4G o1G", ""), ("o5G", "")] {
        assert_eq!(hits(&case, &format!("{global} o3N r3")), expected, "{global}");
    }
}

/// ld.so learns from the binding of `a` that `dlclose` must keep library 2.
#[test]
fn a_further_global_library_does_not_take_a_dependency_away() {
    let case = rivals();
    let source =
        "int a(), b(); int (*volatile all[])() = {a, b}; int report() { return all[1](); }";
    case.compile("lib4.so", source, "");
    case.compile("lib5.so", "", "-Wl,--no-as-needed -l4 -l2");
    case.compile("lib6.so", "int a(void) { return 6; }", "");
    case.compile("lib7.so", "int b(void) { return 7; }", "");
    case.sh("forelink learn -- ./prog o5N");
    assert_eq!(hits(&case, "o5N o4N c5 r4"), "5");
    assert_eq!(["o6G", "o7G"].map(|it| hits(&case, &format!("{it} o5N o4N c5 r4"))), ["", ""]);
}

#[test]
fn a_changed_library_misses_until_refresh_which_runs_none_of_its_code() {
    let case = rivals();
    case.sh("forelink learn -- ./prog o3N");
    let source = r#"int c(void) { return 7; } int b(void) { return 6; } int a(void) { return 5; }
        int creat(const char *, int);
        __attribute__((constructor)) static void begin(void) { creat("ran", 0600); }"#;
    case.compile("lib2.so", source, "");
    assert_eq!(hits(&case, "o3N r3"), "");
    let load = || case.json("forelink explain --json ./prog")["loads"][0].clone();
    assert!(load()["miss"].as_str().unwrap().contains("has changed"));
    case.sh("rm ran; forelink refresh; test ! -e ran");
    assert!(load()["miss"].is_null() && load()["objects"] == 2);
    assert_eq!(hits(&case, "o3N r3"), "3");
}

#[test]
fn a_load_that_fails_does_so_as_under_stock_and_later_ones_hit() {
    let case = rivals();
    let source = "int a(), b(), c(), nowhere(); int (*all[])() = {a, b, c};
        int report(void) { return all[1]() + all[2](); } int fail(void) { return nowhere(); }";
    case.compile("lib4.so", source, "-Wl,--no-as-needed -l3 -l2");
    case.compile("lib5.so", source, "-Wl,--no-as-needed -l4 -l2");
    case.sh("forelink learn -- ./prog o5 c5 o3N");
    assert_eq!(hits(&case, "o5N o5 r5 c5 o5N o3N r3"), "5553");
}

#[test]
fn unique_symbols_and_ifuncs_are_left_to_the_loader() {
    let case = case();
    let source = r#"template <int N> int &counter() { static int count; return count; }
        static int chosen() { return 1; }
        extern "C" {
        static void *choose() { return (void *)chosen; }
        int one() __attribute__((ifunc("choose")));
        int two() __attribute__((ifunc("choose")));
        int report() { return (counter<0>() += one()) << 8 | (counter<1>() += two()) << 4 | ++counter<2>(); }
        }"#;
    case.write("unique.cc", source);
    case.sh("c++ -shared -fPIC -o lib1.so unique.cc; c++ -O1 -shared -fPIC -o lib2.so unique.cc");
    case.sh("forelink learn -- ./prog o2N");
    assert_eq!(hits(&case, "o1N r1 o2N r2 c2 c1"), "2");
    assert!(case.sh("./prog o1N r1 o2N r2").contains("r2: 222"));
}

#[test]
fn a_destructor_does_not_bind_to_what_is_being_closed() {
    let case = rivals();
    let source = r#"void *dlopen(const char *, int); int printf(const char *, ...);
        int (*dlsym(void *, const char *))(void);
        __attribute__((destructor)) static void end(void) {
            printf("%x", dlsym(dlopen("./lib3.so", 2), "report")());
        }"#;
    case.compile("lib4.so", source, "-fno-builtin");
    case.compile("lib5.so", "int report(void) { return 5; }", "-Wl,--no-as-needed -l1 -l4");
    case.sh("forelink learn -- ./prog o5G o3N");
    assert_eq!(hits(&case, "o5G o3N r3"), "53");
    assert_eq!(hits(&case, "o5G c5"), "5");
}

#[test]
fn status_and_verify_cover_the_loads() {
    let case = rivals();
    case.sh("forelink learn -- ./prog o3N");
    let entry =
        |command| case.json(&format!("forelink {command} --json || :"))["entries"][0].clone();
    assert_eq!(entry("verify")["state"], "verified");
    case.sh("touch lib2.so");
    assert_eq!(entry("status")["state"], "hit");

    case.compile(
        "lib2.so",
        "int c() { return 7; } int b() { return 6; } int a() { return 5; }",
        "",
    );
    assert_eq!(entry("status")["state"], "stale");
    assert!(entry("verify")["reason"].as_str().unwrap().contains("lib3.so"));
    case.sh("forelink refresh");
    assert_eq!(entry("verify")["state"], "verified");

    let path = case.sh("ls $FORELINK_CACHE/*/*.dlopen");
    let intact = std::fs::read(path.trim()).unwrap();
    for at in (16..intact.len()).step_by(intact.len() / 16) {
        let mut damaged = intact.clone();
        damaged[at] ^= 0x10;
        std::fs::write(path.trim(), damaged).unwrap();
        assert_eq!(hits(&case, "o3N r3"), "", "at {at}");
        assert_eq!(entry("verify")["state"], "failed", "at {at}");
    }
}

#[test]
fn bench_and_explain_tell_which_loads_of_a_command_hit() {
    let case = rivals();
    case.sh("forelink learn -- ./prog o3N");
    for command in ["explain", "bench --runs 1"] {
        for way in [Way::Stock, Way::Enabled] {
            let script = format!("forelink {command} --json -- ./prog o3N o1N");
            let report: serde_json::Value =
                serde_json::from_str(&case.attempt(way, &script).success()).unwrap();
            let [learned, new] = &report["loads"].as_array().unwrap()[..] else {
                panic!("{report}")
            };
            assert!(learned["miss"].is_null() && learned["objects"] == 2, "{learned}");
            assert!(learned["ms"].as_f64().unwrap() > 0.0);
            // `bench` learns before it measures.
            let expected = (command == "explain").then_some("not learned yet");
            assert_eq!(new["miss"].as_str(), expected, "{new}");
        }
        let text = case.sh(&format!("forelink {command} -- ./prog o1G o3N 2>&1"));
        let expected = if command == "explain" { "Misses: 2," } else { "dlopen hits: 2," };
        assert!(text.contains(expected), "{text}");
    }
    case.compile("filter", include_str!("filter.c"), "-static");
    let script = format!("./filter deny {} forelink bench --runs 1 ./prog o3N", libc::SYS_ptrace);
    let outcome = case.attempt(Way::Stock, &script);
    assert!(outcome.stderr.contains("ptrace") && outcome.success().contains("median"));
}

/// Libraries with large tables are known by their files, while those are unchanged.
#[test]
fn a_large_library_is_examined_once_its_file_has_changed() {
    let case = rivals();
    let padding: String = (0..1500).map(|n| format!("int padding{n};")).collect();
    let functions = ["a", "b", "c"].map(|it| format!("int {it}(void) {{ return '{it}' - 96; }}"));
    let [a, b, c] = functions.each_ref().map(String::as_str);
    case.compile("other.so", &[&padding, c, b, a].concat(), "-Wl,--build-id=none");
    case.compile("lib2.so", &[&padding, a, b, c].concat(), "-Wl,--build-id=none");
    case.sh("touch -r lib2.so other.so; sleep 0.1; forelink learn -- ./prog o3N");
    // A page plan examines the library too.
    case.sh("rm cache/*/*.plan");
    let examined =
        "strace -o calls $LAUNCH ./prog o3N >&2; grep -cE 'stat.*lib2.so|lib2.so.*O_PATH' calls";
    assert_eq!(case.require(Way::Enabled, examined).success(), "1\n");
    assert_eq!(hits(&case, "o3N r3"), "3");
    case.sh("cp -p lib2.so first.so; cp -p other.so lib2.so");
    assert_eq!(hits(&case, "o3N r3"), "");
    case.sh("mv first.so lib2.so");
    assert_eq!(hits(&case, "o3N r3"), "3");
}

/// Large RELRO ranges are moved in from huge pages, with calls that the loader never makes.
#[test]
fn large_relro_ranges_are_whole_and_protected_and_get_through_a_filter() {
    let case = rivals();
    case.compile("filter", include_str!("filter.c"), "-static");
    let source = r#"#include <unistd.h>
        int a(), b(); static int own(void) { return 1; }
        static int (*const table[SIZE])() = {[0 ... SIZE / 2] = own, [SIZE / 2 + 1 ... SIZE - 1] = b};
        int report(void) {
            int sum = a(), ends[2];
            for (volatile int n = 0; n < SIZE; n++) sum += table[n]();
            pipe(ends), write(ends[1], "", 1);
            return sum * 16 + (read(ends[0], (char *)&table[SIZE / 2], 1) < 0);
        }"#;
    case.compile("lib4.so", source, "-w -DSIZE=4000 -l2");
    case.compile("lib5.so", source, "-w -DSIZE=300000 -Wl,--no-as-needed -l4 -l2");
    case.sh("forelink learn -- ./prog o5N");
    assert_eq!(hits(&case, "o5N r5 o4 r4 c4 c5 o5 r5"), "55");
    assert!(case.sh("./prog o5N r5").contains("r5: 6ddd11"));
    let moved = "strace -o calls $LAUNCH ./prog o5N >&2; grep -c 'mremap.*FIXED' calls";
    assert_eq!(case.require(Way::Enabled, moved).success(), "1\n");

    let calls = case.sh(
        r"strace -n -o calls ./prog o5N r5 >&2; sed -n 's/^\[ *\([0-9]*\)\].*/\1/p' calls | sort -u",
    );
    let filtered = format!("FORELINK_REPORT=dlopen $LAUNCH ./filter allow '{calls}' ./prog o5N r5");
    let outcome = case.require(Way::Enabled, &filtered);
    assert!(outcome.stderr.contains("dlopen hit"), "{outcome:?} under {calls}");
    assert!(outcome.success().contains("r5: 6ddd11"));
}

#[test]
fn loads_hit_after_a_start_that_misses() {
    let case = rivals();
    case.sh(&format!("cc -o prog {SOURCES}/loads.c -Wl,--no-as-needed,-rpath,$PWD -L. -l1"));
    for changed in ["lib1.so", "prog"] {
        case.sh(&format!("forelink learn -- ./prog o3N; touch {changed}"));
        case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "has changed");
        let outcome = case.attempt(Way::Enabled, "FORELINK_REPORT=dlopen ./prog o3N r3");
        assert!(outcome.stderr.contains("dlopen hit") && outcome.success().contains("r3: 111"));
    }
    case.compile("libp.so", "int a(void) { return 9; }", "");
    let preloaded = "forelink enable >&2; echo $PWD/libp.so >/etc/ld.so.preload; ./prog o3N r3";
    assert!(case.in_sandbox(preloaded).success().contains("r3: 911"));
}

/// The second library cannot have the address that it is linked for, so its bias is negative.
#[test]
fn libraries_below_their_own_addresses_do_not_disturb_later_loads() {
    let case = rivals();
    let high = (&raw const case as u64).next_power_of_two() - (20 << 30);
    for id in [4, 5] {
        let flags = format!("-Wl,-soname,lib{id}.so,-Ttext-segment={high:#x}");
        case.compile(&format!("lib{id}.so"), "int report(void) { return 4; }", &flags);
    }
    case.sh("forelink learn -- sh -c './prog o3N; ./prog o4N o5N'; forelink verify");
    assert_eq!(hits(&case, "o4N o5N r5 o3N r3"), "43");
}
