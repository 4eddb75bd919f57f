//! The manual's recipes, run as they are written.

use crate::{Project, recipe};

#[test]
fn first_example() {
    let report = Project::generated(300).run(recipe("# Function ordering", "sh"));
    assert!(report.contains("The link is ordered"), "{report}");
}

#[test]
fn make() {
    let project = Project::generated(300).with("Makefile", recipe("### make", "make"));
    project.run("make && ./app");
    assert_eq!(project.check("app")["verdict"], "ordered");
}

#[test]
fn cmake() {
    let project = Project::generated(300).with("CMakeLists.txt", recipe("### CMake", "cmake"));
    project.run("cmake -B 'a build' && cmake --build 'a build'");
    project.run("forelink order record -o start.order -- a*/app");
    assert_eq!(project.check("a*/app")["verdict"], "not_ordered");
    project.run("cmake --build 'a build' && a*/app");
    assert_eq!(project.check("a*/app")["verdict"], "ordered");
}

#[test]
fn cargo() {
    let project = Project::new();
    project.run("cargo init --name app --vcs none");
    let project = project.with("build.rs", recipe("### cargo", "rust"));
    project.run(recipe("### cargo", "sh"));
    assert_eq!(project.check("target/release/app")["verdict"], "ordered");
}
