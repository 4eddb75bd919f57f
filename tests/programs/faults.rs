//! Whatever happens to the cache or the disk, and whenever a library changes, the run is right.

use std::fs;

use forelink_format::container::Envelope;
use serde_json::Value;

use crate::support::{Case, KILL_AT_EACH_STEP, MISS, WAYS, Way};

/// Damages the snapshot: it must miss with `reason`, run right, and be repaired by `run`.
fn assert_survives(case: &Case, reason: &str, damage: impl FnOnce(&mut Vec<u8>)) {
    let path = case.snapshot();
    let mut bytes = fs::read(&path).unwrap();
    damage(&mut bytes);
    fs::write(&path, bytes).unwrap();
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, reason);
    assert_eq!(case.json("forelink status --json")["entries"][0]["state"], "stale");
    assert_eq!(case.assert_same("$LAUNCH ./prog").stdout, "1 1\n");
    // After the second damage, the back-off delays the worker.
    for way in [Way::Run, Way::Enabled] {
        assert_eq!(case.require(way, "$LAUNCH ./prog").success(), "1 1\n");
    }
}

#[test]
fn a_damaged_snapshot_is_a_miss() {
    let case = Case::with_versions();
    for option in ["", "--fixed"] {
        case.sh(&format!("forelink prepare {option} ./prog"));
        for length in [0, 7, 200, 4096] {
            assert_survives(&case, "damaged", |bytes| bytes.truncate(length));
        }
        assert_survives(&case, "damaged", |bytes| bytes.truncate(bytes.len() - 1));
        assert_survives(&case, "damaged", |bytes| bytes.push(0));
        assert_survives(&case, "damaged", |bytes| bytes.fill(0));
        assert_survives(&case, "damaged", |bytes| bytes[1024..2048].fill(0));
        assert_survives(&case, "damaged", |bytes| bytes[3000] ^= 4);
        let version = std::mem::offset_of!(Envelope, version);
        assert_survives(&case, "another version", |bytes| bytes[version] ^= 1);
    }
}

#[test]
fn damage_anywhere_in_a_large_snapshot_is_a_miss() {
    let case = Case::with_versions();
    case.add_large();
    case.sh("mv large prog; forelink prepare ./prog");
    for eighths in [1, 4, 8] {
        assert_survives(&case, "damaged", |bytes| {
            let index = bytes.len() * eighths / 8 - 1;
            bytes[index] ^= 1;
        });
    }
}

#[test]
fn anything_else_at_the_path_of_a_cache_file_is_a_miss() {
    let case = Case::with_versions();
    for file in [
        "cache/*/*.snapshot",
        "cache/recipes/*",
        "cache/manifests/*",
        "cache/runtime/*",
        "cache/forelink.lock",
        "cache/????????????????",
    ] {
        for make in ["mkfifo", "mkdir", "ln -s /dev/zero", "ln -s nowhere", "cp main.c"] {
            case.sh(&format!(
                "rm -rf cache; forelink run --require ./prog
                file=$(echo {file}); rm -r $file; {make} $file"
            ));
            assert_eq!(case.assert_same("$LAUNCH ./prog").stdout, "1 1\n", "{make} {file}");
        }
    }
}

#[test]
fn verify_finds_what_no_start_checks() {
    let case = Case::with_versions();
    case.sh("forelink prepare --fixed ./prog; forelink verify");
    let mut bytes = fs::read(case.snapshot()).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(case.snapshot(), bytes).unwrap();
    let outcome = case.attempt(Way::Stock, "forelink verify --json");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!((outcome.status, &report["entries"][0]["state"]), (1, &"failed".into()));
}

#[test]
fn a_snapshot_that_is_rewritten_during_starts_is_never_half_used() {
    let case = Case::with_versions();
    let script = "forelink prepare ./prog true >/dev/null
        ours=$(grep -l libversion cache/*/*.snapshot); cp $ours good
        cp $(grep -L libversion cache/*/*.snapshot) other
        while [ ! -e done ]; do cat other >$ours; cat good >$ours; cp good new; mv new $ours; done &
        for _ in $(seq 1000); do ./prog || echo failed; done | sort -u
        touch done; wait";
    assert_eq!(case.attempt(Way::Enabled, script).success(), "1 1\n");
}

#[test]
fn a_full_or_read_only_disk_costs_only_the_gain() {
    let case = Case::with_versions();
    let mount = |size| format!("mkdir -p cache; mount -t tmpfs -o size={size},mode=755 none cache");
    let (full, read_only) = ("No space left", "Read-only file system");
    for (setup, cause) in [
        (mount("4k"), full),
        (mount("1m") + "; cat /dev/zero >cache/filler 2>/dev/null", full),
        (mount("1m") + "; mount -o remount,ro cache", read_only),
    ] {
        let outcome = case.in_sandbox(&format!(
            "{setup}; forelink run ./prog 2>&1; forelink enable >/dev/null; forelink prepare ./prog
            echo $?; ./prog; find cache -name '.*'"
        ));
        assert_eq!(outcome.stdout, "1 1\n1\n1 1\n");
        assert!(outcome.stderr.contains(cause), "{outcome:?}");
    }
    let frozen =
        "; forelink run --require ./prog; mount -o remount,ro cache; forelink run --require ./prog
        cp two.so libversion.so; forelink run ./prog";
    assert_eq!(case.in_sandbox(&(mount("1m") + frozen)).success(), "1 1\n1 1\n2 2\n");
    let limited = "rm -rf cache; (ulimit -f 1; $LAUNCH ./prog) | cat";
    assert_eq!(case.assert_same(limited).stdout, "2 2\n");
}

#[test]
fn prepare_may_be_killed_at_any_step() {
    let case = Case::with_versions();
    let script = format!(
        r#"{KILL_AT_EACH_STEP}
        before() {{ cp one.so libversion.so; forelink prepare ./prog; cp two.so libversion.so; }}
        after() {{
            [ "$(./prog)" = "2 2" ]
            forelink refresh
            [ "$(FORELINK=require ./prog)" = "2 2" ]
            [ -z "$(find cache -name '.*')" ]
        }}
        kill_at_each_step forelink prepare ./prog"#
    );
    let kills: u32 = case.attempt(Way::Enabled, &script).success().trim().parse().unwrap();
    assert!(kills >= 8, "{kills}");
}

#[test]
fn ten_thousand_starts_race_with_upgrades_refresh_and_clean() {
    let case = Case::with_versions();
    let script = "repeat() { count=$1; shift; for _ in $(seq $count); do \"$@\" 2>&1 || echo $?; done; }
        until [ -e done ]; do for version in two one; do
            cp $version.so new; mv new libversion.so; sleep 0.2
            # On a busy machine the first hit needs a longer interval.
            grep -qs '^. .$' required || sleep $((extra_seconds += 1))
        done; done &
        until [ -e done ]; do forelink refresh; sleep 0.05; done >/dev/null 2>&1 &
        until [ -e done ]; do forelink clean; forelink prepare ./prog; sleep 0.3; done >/dev/null 2>&1 &
        {
            repeat 2000 forelink run ./prog &
            repeat 8000 ./prog &
            until grep -qs '^. .$' required; do repeat 1000 env FORELINK=require ./prog >>required; done
            wait
        } | sort | uniq -c
        touch done; wait";
    let counts = case.attempt(Way::Enabled, script).success();
    let counts: Vec<_> = counts.lines().map(|line| line.trim().split_once(' ').unwrap()).collect();
    assert_eq!(counts.iter().map(|it| it.1).collect::<Vec<_>>(), ["1 1", "2 2"]);
    assert_eq!(counts.iter().map(|it| it.0.parse::<u32>().unwrap()).sum::<u32>(), 10_000);
    let hits = case.sh("grep -v -e '^125$' -e 'is not accelerated' required | sort -u");
    assert!(["1 1\n2 2\n", "1 1\n", "2 2\n"].contains(&hits.as_str()), "{hits}");
}

#[test]
fn a_library_that_changes_while_it_is_recorded_is_not_trusted() {
    let case = Case::with_versions();
    // The last write falls on each part of `prepare` in turn, and just after it.
    let script = "put() { dd if=$1.so of=libversion.so conv=notrunc status=none; }
        for delay in $(seq -f 0.%03g 0 6 120); do
            put one; forelink prepare ./prog >/dev/null 2>&1 &
            sleep $delay; put two; wait; ./prog
            put one; forelink prepare ./prog >/dev/null; put two; ./prog
        done | sort -u";
    assert_eq!(case.attempt(Way::Enabled, script).success(), "2 2\n");
}

/// A writer that has the file mapped can change it and leave its times as they are.
#[test]
fn a_library_that_is_open_for_writing_is_not_recorded() {
    let case = Case::with_versions();
    let refused = case.attempt(Way::Stock, "forelink prepare ./prog 3<>libversion.so");
    refused.assert_fails(1, "libversion.so is being written");
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "not been prepared");
}

#[test]
fn reproducible_images_that_differ_only_in_content_are_told_apart() {
    let case = Case::with_versions();
    case.sh("mkdir tree image; for version in one two; do
            cp prog tree; cp $version.so tree/libversion.so
            SOURCE_DATE_EPOCH=1 mksquashfs tree $version.squashfs -quiet -no-progress -all-root
        done");
    for way in WAYS {
        let start = match way {
            Way::Enabled => "forelink enable >/dev/null; start() { image/prog; }",
            _ => "start() { forelink run image/prog; }",
        };
        let script = format!(
            "set -e; {start}
            use() {{ mount -o loop,ro $1.squashfs image; stat -c '%i %s %y %z' image/* >$1.times; }}
            use one; forelink prepare image/prog >/dev/null; umount image
            use one; (export FORELINK=require; start); umount image
            use two; cmp one.times two.times; start"
        );
        assert_eq!(case.in_sandbox(&script).success(), "1 1\n2 2\n");
    }
}
