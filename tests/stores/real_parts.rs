//! The recipes of `docs/clusters.md` with Lmod and Open MPI, conda-forge's programs, and NFS.

use std::process::Command;

use crate::TESTS;
use crate::support::Case;

/// Returns the code blocks of the section whose heading contains `keyword`.
fn list_code_blocks(keyword: &str) -> Vec<&'static str> {
    let guide = include_str!("../../docs/clusters.md");
    let has_keyword = |section: &&str| section.lines().next().unwrap().contains(keyword);
    let section = guide.split("\n## ").find(has_keyword).unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    blocks.map(|block| block.split_once('\n').unwrap().1).collect()
}

#[test]
fn the_recipes_for_lmod_and_mpirun_give_each_user_a_hit() {
    let case = Case::with_versions();
    let [site_module, solver_module, prepare_lmod, use_lmod] = list_code_blocks("Lmod")[..] else {
        panic!("the section has other code blocks");
    };
    let [prepare_mpi, use_mpi] = list_code_blocks("MPI")[..] else {
        panic!("the section has other code blocks");
    };
    for (name, text) in [
        ("forelink.lua", site_module),
        ("solver.lua", solver_module),
        ("prepare-lmod", prepare_lmod),
        ("use-lmod", use_lmod),
        ("prepare-mpi", prepare_mpi),
        ("use-mpi", use_mpi),
    ] {
        case.write(name, text);
    }
    let output = case.in_sandbox(&format!("unshare --net sh -e {TESTS}/stores/cluster")).success();
    assert_eq!(output, "1 ranks, library 1\n4 ranks, library 1\n");
}

#[test]
#[ignore = "installs conda-forge environments with micromamba"]
fn conda_forge_environments() {
    print!("{}", Case::new().sh(&format!("sh -e {TESTS}/stores/conda")));
}

#[test]
#[ignore = "boots QEMU guests"]
fn nfs_clients_never_have_a_wrong_hit() {
    let case = crate::create_store();
    let mut guests = Command::new(format!("{TESTS}/stores/nfs"));
    assert!(
        guests.arg(env!("CARGO_BIN_EXE_forelink")).arg(case.path("")).status().unwrap().success()
    );
}
