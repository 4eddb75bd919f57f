//! `order check` judges by pages, and names the cause when a link is not ordered.

use std::fmt::Write;

use crate::Project;

/// Three units whose static functions share names. One chain of calls in eight runs, in one unit.
fn create_project_with_namesakes() -> Project {
    let mut project = Project::new();
    let body = |factor: usize| format!("v = v * {factor} + x; v ^= v >> 3; v += v * {factor};");
    for unit in 0..3 {
        let mut source =
            "extern volatile int v;\n#define KEEP __attribute__((noinline))\n".to_owned();
        for index in 0..200 {
            let body = body(3 * index + unit + 2);
            writeln!(
                source,
                "KEEP static int inner{index}(int x) {{ {body} return v; }}
                 KEEP static int outer{index}(int x) {{ {body} return inner{index}(x) + 1; }}
                 KEEP int f{unit}_{index}(int x) {{ {body} return outer{index}(x) + 1; }}"
            )
            .unwrap();
        }
        project = project.with(&format!("unit{unit}.c"), &source);
    }
    let call = |unit, index| format!("{{ int f{unit}_{index}(int); f{unit}_{index}(count); }}\n");
    let hot_calls: String = (0..25).map(|index| call(1, index * 7 % 25 * 8)).collect();
    let all_calls: String = (0..600).map(|index| call(index % 3, index / 3)).collect();
    project.with(
        "main.c",
        &format!(
            "volatile int v;
             __attribute__((noinline)) void call_all(int count) {{ {all_calls} }}
             int main(int count, char **arguments) {{ {hot_calls} if (count > 1) call_all(count); }}"
        ),
    )
}

/// Records `./app`, and writes each linker's file as `order.LINKER`.
const RECORD_AND_EMIT: &str = "forelink order record --object app -o start.order ./app
    for linker in bfd gold lld; do forelink order emit --linker $linker start.order > order.$linker; done";
const BFD: &str = "-fuse-ld=bfd -Wl,-T,order.bfd";
const GOLD: &str = "-fuse-ld=gold -Wl,--section-ordering-file,order.gold";
const LLD: &str = "-fuse-ld=lld -Wl,--symbol-ordering-file,order.lld";

/// Links `app` by `link`, and asserts its verdict and a part of the advice.
fn assert_verdict(project: &Project, link: &str, verdict: &str, expected_advice: &str) -> String {
    project.run(&format!("{link} -o app *.o"));
    let layout = project.check("app");
    let advice = layout["advice"].to_string();
    assert!(layout["verdict"] == verdict && advice.contains(expected_advice), "{link}: {layout}");
    let status = project.output("forelink order check --require start.order app").status;
    assert_eq!(status.success(), verdict != "not_ordered");
    advice
}

#[test]
fn namesakes_and_adjacent_helpers_do_not_change_the_verdict() {
    let project = create_project_with_namesakes();
    project.run(&format!("cc -ffunction-sections -c *.c; cc -o app *.o; {RECORD_AND_EMIT}"));
    let best_pages = project.check("app")["best_pages"].as_u64().unwrap();
    for options in [BFD, GOLD, LLD] {
        assert_verdict(&project, &format!("cc {options}"), "ordered", "[]");
        assert!(project.check("app")["hot_pages"].as_u64().unwrap().abs_diff(best_pages) <= 2);
    }
    for (linker, flag) in [
        ("bfd", "was not given the ordering file. Link with -Wl,-T,"),
        ("gold", "--section-ordering-file"),
        ("lld", "--symbol-ordering-file"),
        ("mold", "ld -r -T"),
    ] {
        let advice =
            assert_verdict(&project, &format!("cc -fuse-ld={linker}"), "not_ordered", flag);
        assert!(!advice.contains("LTO") && !advice.contains("unique"), "{advice}");
    }
}

#[test]
fn a_half_applied_order_is_partly_ordered() {
    let project = Project::generated(1000);
    project.run(&format!(
        "cc -ffunction-sections -c *.c; cc -o app *.o; {RECORD_AND_EMIT}
         sed -i -E '/f[5-9][0-9][0-9]\\b/d' order.bfd; sed -i '55,$d' order.lld"
    ));
    for options in [BFD, LLD] {
        assert_verdict(&project, &format!("cc {options}"), "partly_ordered", "other recordings");
    }
}

#[test]
fn gcc_with_lto_needs_the_flag_on_the_link_command() {
    let project = create_project_with_namesakes();
    project.run(&format!(
        "cc -flto -ffunction-sections -c *.c; cc -flto -o app *.o; {RECORD_AND_EMIT}"
    ));
    for options in [BFD, GOLD] {
        let link = format!("cc -flto {options}");
        assert_verdict(
            &project,
            &link,
            "not_ordered",
            "the link command needs -ffunction-sections",
        );
        assert_verdict(&project, &format!("{link} -ffunction-sections"), "ordered", "[]");
    }
}

#[test]
fn clang_without_unique_section_names_needs_lld() {
    let project = create_project_with_namesakes();
    project.run(&format!(
        "clang-16 -ffunction-sections -fno-unique-section-names -c *.c; cc -o app *.o; {RECORD_AND_EMIT}"
    ));
    for options in [BFD, GOLD] {
        assert_verdict(&project, &format!("cc {options}"), "not_ordered", "-funique-section-names");
    }
    assert_verdict(&project, "cc -fuse-ld=mold", "not_ordered", "With -flto, link with lld");
    assert_verdict(&project, &format!("cc {LLD}"), "ordered", "[]");
}

#[test]
fn identical_code_folding_is_recognized() {
    // Each function of work.c has a twin that comes first in the link, and never runs.
    let project = Project::generated(1000);
    project.run(&format!(
        "sed 's/unsigned f/unsigned twin/' work.c > twins.c
         cc -ffunction-sections -c *.c; cc -o app *.o; {RECORD_AND_EMIT}"
    ));
    assert_verdict(&project, "cc -fuse-ld=lld -Wl,--icf=all", "not_ordered", "lld needs");
    assert_verdict(&project, &format!("cc {LLD} -Wl,--icf=all"), "ordered", "[]");
    let link = format!("cc {GOLD} -Wl,--icf=all");
    assert_verdict(&project, &link, "not_ordered", "Identical code folding");
    project.run("forelink order emit --linker gold --for app start.order > order.gold");
    assert_verdict(&project, &link, "ordered", "[]");
}

/// Has 300 static functions of 400 bytes, of which `f{N}` and `f{N + 150}` are identical. `main` is in
/// a unit of its own, and calls those with the `hot_indexes` through a table.
fn create_project_with_table(hot_indexes: impl Iterator<Item = usize>) -> Project {
    let define = |index: usize| {
        let body = format!(r#"v = {}; asm volatile(".fill 400, 1, 0x90");"#, index % 150);
        format!("static void f{index}(void) {{ {body} }}\n")
    };
    let definitions: String = (0..300).map(define).collect();
    let entries: String = (0..300).map(|index| format!("f{index},")).collect();
    let calls: String = hot_indexes.map(|index| format!("table[{index}]();")).collect();
    Project::new()
        .with(
            "all.c",
            &format!("volatile int v; {definitions} void (*table[])(void) = {{{entries}}};"),
        )
        .with("main.c", &format!("extern void (*table[])(void); int main() {{ {calls} }}"))
}

#[test]
fn functions_that_are_defined_in_call_order_prove_no_ordering() {
    let project = create_project_with_table((0..12).chain((20..300).step_by(10)));
    project.run(&format!(
        "cc -O2 -fno-ipa-icf -ffunction-sections -c *.c; cc -o app *.o; {RECORD_AND_EMIT}"
    ));
    for linker in ["bfd", "gold", "lld", "mold"] {
        assert_verdict(&project, &format!("cc -fuse-ld={linker}"), "not_ordered", "order emit");
    }
}

#[test]
fn a_static_c_library_does_not_change_the_verdict() {
    let project = create_project_with_table((0..300).step_by(25));
    // Programs use reserved names too.
    project.run(r"sed -i -E 's/\bf([0-9])/_f\1/g' all.c");
    project
        .run(&format!("cc -ffunction-sections -c *.c; cc -static -o app *.o; {RECORD_AND_EMIT}"));
    assert_verdict(&project, "cc -static", "not_ordered", "was not given the ordering file");
    for options in [BFD, GOLD, LLD] {
        assert_verdict(&project, &format!("cc -static {options}"), "ordered", "[]");
    }
}

#[test]
fn a_file_that_has_lost_the_recorded_names_is_refused() {
    let project = create_project_with_table((150..300).step_by(5));
    project.run(&format!(
        "cc -ffunction-sections -c *.c; cc -o app *.o; {RECORD_AND_EMIT}
         strip -x app -o stripped; cc -fuse-ld=gold -Wl,--icf=all -o folded *.o
         echo 'int main() {{}}' | cc -xc -o unrelated -"
    ));
    for (program, cause) in
        [("stripped", "strip -x"), ("folded", "gold's --icf"), ("unrelated", "only one of the 31")]
    {
        project.refuses(&format!("forelink order check start.order {program}"), cause);
        project.refuses(
            &format!("forelink order emit --linker gold --for {program} start.order"),
            cause,
        );
    }
}

#[test]
fn a_program_that_only_calls_its_own_library_is_ordered() {
    let project = create_project_with_table((0..300).step_by(10));
    project.run(
        "cc -shared -fPIC -o liball.so all.c; cc -o app-plain main.c ./liball.so; cp app-plain app
         forelink order record -o start.order ./app-plain",
    );
    assert_eq!(project.check("app")["verdict"], "ordered");
}

#[test]
fn main_may_stay_behind_in_a_partly_ordered_link() {
    let project = create_project_with_table((0..300).step_by(10));
    // Ten more hot functions lie on pages of their own, in the one section of main.c.
    project.run(&format!(
        r#"for n in $(seq 10); do
             echo "void g$n(void) {{}} asm(\".text; .fill 8000\");"; calls="$calls g$n();"
         done >a.c
         sed "s/ }}$/ $calls }}/" main.c >>a.c
         cc -c a.c; cc -ffunction-sections -c all.c; cc -o app *.o; {RECORD_AND_EMIT}"#
    ));
    for options in [BFD, GOLD, LLD] {
        assert_verdict(&project, &format!("cc {options}"), "partly_ordered", "-ffunction-sections");
    }
}

#[test]
fn static_functions_in_files_of_one_name_are_told_apart() {
    let project = Project::new().with("main.c", "extern void (*t2)(void); int main() { t2(); }");
    project.run(&format!(
        r#"for n in 1 2 3 4; do
             mkdir $n; echo "static void init(void) {{}} void (*t$n)(void) = init;" >$n/util.c
             echo 'asm(".text; .fill 9000");' >>$n/util.c
         done
         cc -o app main.c */util.c; {RECORD_AND_EMIT}
         sed -E 's/,"position":\[1,4\]//' start.order >earlier-release.order"#
    ));
    let report = project.run("forelink order check --json earlier-release.order app");
    let hot_count =
        serde_json::from_str::<serde_json::Value>(&report).unwrap()["hot_functions"].as_u64();
    assert_eq!(project.check("app")["hot_functions"], hot_count.unwrap() - 3);
}
