//! The recipes of docs/programs.md and docs/builds.md, with the real tools.

use crate::list_states;
use crate::support::Case;

/// Returns the shell code under the heading `title`.
fn read_recipe(title: &str) -> &'static str {
    let manual =
        concat!(include_str!("../../docs/programs.md"), include_str!("../../docs/builds.md"));
    let section = manual.split_once(&format!("\n### {title}\n")).unwrap().1;
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

fn count_misses_and_hits(case: &Case, script: &str) -> [u64; 2] {
    case.sh(&format!("forelink stats --zero\n{script}"));
    let statistics = case.json("forelink stats --json");
    ["misses", "hits"].map(|key| statistics[key].as_u64().unwrap())
}

#[test]
fn ctest() {
    let case = Case::with_versions();
    case.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.13)\nproject(example NONE)\nenable_testing()
        add_test(NAME first COMMAND ${CMAKE_SOURCE_DIR}/prog)
        add_test(NAME second COMMAND ${CMAKE_SOURCE_DIR}/prog)",
    );
    case.sh("cmake -S . -B build");
    assert_eq!(count_misses_and_hits(&case, read_recipe("CTest")).iter().sum::<u64>(), 3);
    assert_eq!(count_misses_and_hits(&case, read_recipe("CTest")), [0, 3]);
}

#[test]
fn a_desktop_launcher() {
    let case = Case::with_versions();
    let program = case.path("prog").display().to_string();
    case.write(
        "org.inkscape.Inkscape.desktop",
        format!("[Desktop Entry]\nType=Application\nName=A\nExec={program} %F\n"),
    );
    let directory = case.path("").display().to_string();
    case.sh(&read_recipe("A desktop launcher").replace("/usr/share/applications/", &directory));
    // `cat` waits for the program, which `gio` does not.
    let launch = "gio launch ~/.local/share/applications/*.desktop | cat >output; $WAIT; grep -qx '1 1' output";
    assert_eq!([(); 2].map(|()| count_misses_and_hits(&case, launch)), [[1, 0], [0, 1]]);
    assert_eq!(list_states(&case, "status"), ["prog hit"]);
}

#[test]
#[ignore = "it needs micromamba, and downloads an environment"]
fn a_conda_environment() {
    let case = Case::new();
    let prefix = case.path("geo");
    let mut create = std::process::Command::new("micromamba");
    create.args(["create", "-qy", "-c", "conda-forge", "python", "-p"]).arg(&prefix);
    assert!(create.status().unwrap().success());
    case.sh(&format!("CONDA_PREFIX=$PWD/geo\n{}", read_recipe("A conda environment")));
    let executable = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|directory| directory.join("micromamba"))
        .find(|path| path.exists());
    let executable = executable.unwrap().display().to_string();
    let activated = |script: &str| {
        let activation =
            format!("eval \"$({executable} shell hook -s posix)\"; micromamba activate $PWD/geo");
        case.sh(&format!("set +e; {activation}\n{script}; $WAIT"))
    };
    let import = "FORELINK_REPORT=dlopen python -c 'import ssl, sqlite3' 2>&1";
    let outputs = [(); 4].map(|()| activated(import));
    assert!(outputs[3].contains("dlopen hit") && outputs[3].contains("_ssl"), "{outputs:?}");
    assert!(!activated("micromamba deactivate; type python").contains("function"));
}
