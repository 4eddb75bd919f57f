//! What `emit` prints is taken by each linker, and `check` sees the result.

use std::process::Command;

use slowdisk::{Disk, FileSystem, Model, make_image};

use crate::{Project, recipe};

/// Each linker, with the driver and the option that link by `order.ld`.
const LINKERS: [(&str, &str, &str); 4] = [
    ("bfd", "cc", "-Wl,-T,order.ld"),
    ("gold", "cc", "-Wl,--section-ordering-file,order.ld"),
    ("lld", "cc", "-Wl,--symbol-ordering-file,order.ld"),
    ("mold", "./ordered-mold", "-g"),
];

/// Records `./plain`, then links `app-LINKER` by `link` with each linker, and checks it.
fn order_with_each_linker(project: Project, link: &str) -> Project {
    let project = project.with("ordered-mold", recipe("### mold", "bash"));
    let expected =
        project.run("chmod +x ordered-mold; forelink order record -o start.order ./plain");
    let layout = project.check("plain");
    let is_small = layout["all_pages"].as_u64().unwrap() <= 8;
    assert!(is_small || layout["verdict"] == "not_ordered", "{layout}");
    for (linker, driver, option) in LINKERS {
        let printed = project.run(&format!(
            "forelink order emit --linker {linker} start.order > order.ld
             driver={driver} options='-fuse-ld={linker} {option}' app=app-{linker}
             {link}
             ./$app"
        ));
        assert_eq!(printed, expected);
        let layout = project.check(&format!("app-{linker}"));
        assert_eq!(layout["verdict"], "ordered", "{linker}: {layout}");
    }
    project
}

#[test]
fn a_tenth_of_the_functions_span_under_a_fifth_of_the_pages_and_of_the_reads() {
    let project = Project::generated(10_000);
    project.run("cc -ffunction-sections -c main.c work.c && cc -o plain main.o work.o");
    let project = order_with_each_linker(project, "$driver $options -o $app main.o work.o");
    project.run("mkdir tree mnt && cp plain app-* tree");
    make_image(FileSystem::Ext4, &project.path("tree"), &project.path("image")).unwrap();
    let cost = |program: &str| {
        let disk = Disk::mount(&project.path("image"), &project.path("mnt"), Model::Instant, 0);
        let run = disk.unwrap().run(&mut Command::new(project.path("mnt").join(program))).unwrap();
        assert!(run.status.success());
        [project.check(program)["hot_pages"].as_u64().unwrap(), run.traffic.requests]
    };
    let before = cost("plain");
    for (size, share) in [("16k", 4), ("65536", 16)] {
        let pages = project.check(&format!("plain --page-size {size}"))["hot_pages"].clone();
        assert!(pages.as_u64().unwrap().abs_diff(before[0].div_ceil(share)) <= 1, "{pages}");
    }
    for (linker, ..) in LINKERS {
        let after = cost(&format!("app-{linker}"));
        let small = (0..2).all(|figure| after[figure] * 5 <= before[figure]);
        assert!(small, "{linker}: pages and requests went from {before:?} to {after:?}");
    }
}

#[test]
fn cpp_with_templates_constructors_and_exceptions() {
    let project = Project::new().with("a.cc", include_str!("templates.cc"));
    project.run("c++ -ffunction-sections -c a.cc && c++ -o plain a.o");
    order_with_each_linker(project, "$driver $options -o $app a.o -lstdc++");
}

#[test]
fn rust_also_after_its_hashes_change() {
    let source = r#"fn main() {
        let words: std::collections::BTreeSet<_> = "b a c".split(' ').map(String::from).collect();
        println!("{words:?} {}", std::panic::catch_unwind(|| panic!()).is_err());
    }"#;
    let project = Project::new().with("a.rs", source);
    project.run("rustc a.rs -o plain");
    let project = order_with_each_linker(
        project,
        r#"rustc a.rs -o $app -Clinker=$driver -Clink-args="$options""#,
    );
    for rustc in ["rustc", "rustc -Csymbol-mangling-version=v0"] {
        project
            .run(&format!("{rustc} a.rs -o plain; forelink order record -o start.order ./plain"));
        let layout = |option: &str| {
            project.run(&format!(
                "forelink order emit --linker lld {option} start.order > order.txt
                 {rustc} a.rs -o next -Cmetadata=next \
                     -Clink-args='-fuse-ld=lld -Wl,--symbol-ordering-file,order.txt'"
            ));
            project.check("next")
        };
        assert!(layout("")["in_sequence"].as_f64().unwrap() < 0.75, "{rustc}");
        let layout = layout("--for next");
        assert!(layout["verdict"] == "ordered" && layout["missing_functions"] == 0, "{layout}");
    }
}

#[test]
fn odd_names_and_section_kinds_are_ordered() {
    let names = ["a b", "x*y", "semi;colon)", "/*open", "[z]", "größe", "KEEP", "}"];
    let kinds = ["", "hot.", "unlikely.", "startup."];
    let (mut functions, mut calls) = (String::new(), String::new());
    for (name, kind) in names.iter().zip(kinds.iter().cycle()) {
        functions += &format!(
            ".section \".text.{kind}{name}\",\"ax\"\n.type \"{name}\",@function\n\
             \"{name}\": ret\n.size \"{name}\",1\n"
        );
        calls.insert_str(0, &format!("call \"{name}\"\n"));
    }
    let source = format!(
        "{functions}.section .text.main,\"ax\"\n.globl main\n.type main,@function\n\
         main: {calls}xor %eax,%eax\nret\n.size main,.-main\n.section .note.GNU-stack\n"
    );
    let project = Project::new().with("a.s", &source);
    project.run("cc -c a.s && cc -o plain a.o");
    let project = order_with_each_linker(project, "$driver $options -o $app a.o");
    for (linker, ..) in LINKERS {
        assert_eq!(project.check(&format!("app-{linker}"))["in_sequence"], 1.0, "{linker}");
    }
}

#[test]
fn a_link_without_function_sections_is_reported() {
    let project = Project::generated(300);
    let report =
        project.run(&recipe("# Function ordering", "sh").replace("-ffunction-sections", ""));
    assert!(
        report.contains("ordered nothing") && report.contains("-ffunction-sections"),
        "{report}"
    );
    assert_eq!(
        project.output("forelink order check --require start.order app").status.code(),
        Some(1)
    );

    project.refuses("forelink order check start.order main.c", "main.c: it is not a 64-bit ELF");
    project.refuses("forelink order check start.order main.o", "link it first");
    project.refuses("forelink order check app start.order", "start.order");
    project.refuses("forelink order emit --linker lld main.c", "main.c: it is not a recording");
    project.refuses("forelink order emit --linker lld --object ap start.order", "these were: app,");
}

#[test]
fn initializers_that_share_a_section_stay_together() {
    let project = Project::new().with("main.c", "int main() {}").with(
        "part.c",
        r#"__attribute__((constructor, section(".text.startup"))) static void early(void) {}
           __asm__(".text\n.skip 8192");"#,
    );
    project.run("cc -c main.c part.c; cc -o plain main.o part.o");
    project.run(
        "forelink order record -o start.order ./plain
         forelink order emit --linker gold start.order > order.txt
         cc -fuse-ld=gold -Wl,--section-ordering-file,order.txt -o app main.o $(yes part.o | head -20)",
    );
    assert!(project.check("app")["hot_pages"].as_u64().unwrap() <= 4);
}
