//! Any interleaving of commands, kills and file changes loses no user data, and leaves only hits and
//! misses. `SEEDS=FROM..TO` tries other seeds.

use std::fmt::Write;

use fastrand::Rng;

use crate::support::{Case, seeds};
use crate::{list_states, run_json};

const ROUND_COUNT: usize = 6;
const COMMANDS: [&str; 10] = [
    "run learned/prog",
    "run portable/prog",
    "run ./prog",
    "prepare learned/prog",
    "prepare --fixed ./prog",
    "prepare --limit 1K",
    "prepare --limit 100M",
    "learn --boot learned/prog",
    "refresh",
    "clean --derived",
];
/// The calls that change a file, or take a lock.
const KILL_POINTS: [&str; 8] =
    ["mkdir", "write", "fchmod", "fdatasync", "renameat", "unlink", "fcntl", "ptrace"];
const CHANGES: [&str; 7] = [
    "for it in . learned portable; do cp one.so new; mv new $it/libversion.so; done",
    "for it in . learned portable; do cp two.so new; mv new $it/libversion.so; done",
    "mv learned away; forelink refresh; mv away learned",
    "mv portable away; forelink prepare ./prog; mv away portable",
    "truncate -c -s 100 cache/????????????????/* cache/manifests/*",
    "rm -rf cache/manifests",
    "find cache -type f -exec touch -c -d '+20 years' {} +",
];

/// Each round runs three commands and one change at once. Some of the commands are killed.
fn generate_round(random: &mut Rng) -> String {
    let mut script = String::from("set +e; {\n");
    for _ in 0..3 {
        let (call, count) = (random.choice(KILL_POINTS).unwrap(), random.u32(1..6));
        let killer = format!("strace -o /dev/null -e inject={call}:signal=KILL:when={count}");
        let prefix = if random.bool() { &*killer } else { "" };
        writeln!(script, "{prefix} forelink {} &", random.choice(COMMANDS).unwrap()).unwrap();
    }
    script + random.choice(CHANGES).unwrap() + "\nwait; } >/dev/null 2>&1; true"
}

#[test]
fn no_interleaving_loses_user_data_or_gives_a_wrong_result() {
    for seed in seeds(0..4) {
        let (case, mut random, mut history) =
            (Case::with_versions(), Rng::with_seed(seed), String::new());
        case.sh("for it in learned portable; do mkdir $it; cp prog libversion.so $it; done
            forelink learn --boot learned/prog; forelink prepare --portable portable/prog");
        let mut start_count = 1;
        for _ in 0..ROUND_COUNT {
            let round = generate_round(&mut random);
            history += &format!("seed {seed}: {round}\n");
            case.sh(&round);
            case.assert_same("for it in . learned portable; do $LAUNCH $it/prog; done");
            let new_count = case.json("cat cache/recipes/*.learned")["starts"].as_u64().unwrap();
            assert!(new_count >= start_count, "{history}");
            start_count = new_count;
            let (status, report) = run_json(&case, "forelink status --json portable");
            assert!(status == 0 && report["entries"][0]["portable"] == true, "{history}{report}");
        }
        case.sh("forelink prepare --limit 100M; forelink refresh");
        let states = list_states(&case, "verify");
        assert!(
            states.len() >= 2 && states.iter().all(|it| it == "prog verified"),
            "{history}{states:?}"
        );
        case.assert_hits("for it in learned portable; do $LAUNCH $it/prog; done");
        assert_eq!(
            case.json("forelink prefetch --boot --json").as_array().unwrap().len(),
            1,
            "{history}"
        );
        assert_eq!(case.sh("find cache -name '.*'"), "", "{history}");
    }
}
