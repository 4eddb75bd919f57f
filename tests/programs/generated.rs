//! Generated programs start as they do on stock. `SEEDS=100..5000` in the environment tries others.

use std::panic::catch_unwind;

use fastrand::Rng;
use rayon::prelude::*;

use crate::graph::Graph;
use crate::support::{Case, Way, seeds};

fn check(seed: u64) {
    let (case, mut random) = (Case::new(), Rng::with_seed(seed));
    let mut graph = Graph::random(&mut random);
    let mut step = |path| {
        let scope = random.choice(["RTLD_LOCAL", "RTLD_GLOBAL", "RTLD_DEEPBIND"]).unwrap();
        let binding = random.choice(["RTLD_LAZY", "RTLD_NOW"]).unwrap();
        let end = if random.bool() { "report_all(NULL); if (it) dlclose(it);" } else { "" };
        format!("{{ void *it = load(\"./{path}\", {scope} | {binding}); {end} }}")
    };
    graph.steps = graph.plugins().iter().map(|plugin| step(plugin.path())).collect();
    graph.build(&case);
    for option in ["", "--fixed"] {
        case.sh(&format!("forelink prepare {option} ./prog"));
        case.assert_hits("$LAUNCH ./prog").success();
    }
    // Now with the loads replayed: after a snapshot, and after a start from bindings.
    for command in ["learn --", "prepare --portable"] {
        case.sh(&format!("forelink {command} ./prog"));
        case.assert_hits("$LAUNCH ./prog").success();
        let report = case.require(Way::Enabled, "FORELINK_REPORT=dlopen $LAUNCH ./prog");
        assert_eq!(report.stderr.contains("dlopen hit"), report.stdout.contains(": loaded"));
    }
}

#[test]
fn generated_library_graphs_match_stock() {
    let failed: Vec<u64> = seeds(0..32)
        .into_par_iter()
        .filter(|&seed| catch_unwind(|| check(seed)).is_err())
        .collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}
