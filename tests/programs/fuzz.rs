//! Seeded damage to snapshots and to ELF files. `SEEDS=FROM..TO` in the environment tries others.

use std::fs;
use std::process::Command;

use fastrand::Rng;
use forelink_format::container::Envelope;
use forelink_format::digest;
use forelink_format::elf::{self, PT_DYNAMIC};
use forelink_format::snapshot::Snapshot;
use rayon::prelude::*;

use crate::support::{Case, MISS, Way, seeds};

/// Changes a few bytes or words in `bytes`.
fn mutate(bytes: &mut [u8], random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let width = random.choice([1, 2, 4, 8]).unwrap();
        let index = random.usize(..bytes.len() / width);
        let field = &mut bytes[index * width..];
        let mut old = [0; 8];
        old[..width].copy_from_slice(&field[..width]);
        let old = u64::from_le_bytes(old);
        let new = match random.u8(..6) {
            0 => 0,
            1 => u64::MAX,
            2 => 1 << random.u32(..8 * width as u32),
            3 => old.wrapping_add(random.choice([1, 8, 4096, u64::MAX]).unwrap()),
            4 => random.u64(..),
            _ => old ^ 1 << random.u32(..8 * width as u32),
        };
        field[..width].copy_from_slice(&new.to_le_bytes()[..width]);
    }
}

/// Mutants of the case's snapshot as `mutants/SEED`. Half of them have their damage near the start,
/// where the header and the conditions are.
fn write_mutants(case: &Case, usual: u64, finish: impl Fn(&mut [u8])) {
    let original = fs::read(case.snapshot()).unwrap();
    case.sh("mkdir mutants");
    for seed in seeds(0..usual) {
        let mut bytes = original.clone();
        let length = if seed % 2 == 0 { 1024 } else { bytes.len() };
        mutate(&mut bytes[..length], &mut Rng::with_seed(seed));
        finish(&mut bytes);
        if bytes != original {
            case.write(&format!("mutants/{seed}"), bytes);
        }
    }
}

#[test]
fn every_damaged_snapshot_misses() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog");
    write_mutants(&case, 600, |_| {});
    let script = "snapshot=$(echo cache/*/*.snapshot); for mutant in mutants/*; do
            cat $mutant 1<>$snapshot; ./prog; FORELINK=require ./prog 2>/dev/null; echo $?
        done | sort -u";
    assert_eq!(case.attempt(Way::Enabled, script).success(), format!("1 1\n{MISS}\n"));
}

/// Steps that pass the checksum are trusted as a library's code is, so no start is made from these.
#[test]
fn the_parser_and_the_checks_survive_damage_behind_a_right_checksum() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog");
    write_mutants(&case, 800, |bytes| {
        let length = Snapshot::peek(bytes).map_or(0, |(length, _)| length);
        let body = bytes.get(size_of::<Envelope>()..length).unwrap_or_default();
        let checksum = digest(body, 0).to_ne_bytes();
        bytes[std::mem::offset_of!(Envelope, checksum)..][..8].copy_from_slice(&checksum);
    });
    let states = case.sh("snapshot=$(echo cache/*/*.snapshot); for mutant in mutants/*; do
            cat $mutant 1<>$snapshot; forelink status --json || echo \"state $mutant: $?\"
        done | grep state | tr -d ' \",' | sort -u");
    let states: Vec<_> = states.lines().filter(|&state| state != "state:declined").collect();
    assert_eq!(states, ["state:hit", "state:stale"]);
}

/// Damages what the loader reads of the program or its library. Returns whether it still hit.
fn check_elf(originals: &Case, seed: u64) -> bool {
    let (case, mut random) = (Case::new(), Rng::with_seed(seed));
    let names = ["prog", "libversion.so"];
    // Copied by a child: this process's other threads could keep a descriptor open for writing.
    let mut copy = Command::new("cp");
    copy.args(names.map(|name| originals.path(name))).arg(case.path("."));
    assert!(copy.status().unwrap().success());

    let name = random.choice(names).unwrap();
    let mut bytes = fs::read(originals.path(name)).unwrap();
    let (_, segments) = elf::headers(&bytes).unwrap();
    let (first, dynamic) = (elf::loads(segments).next(), elf::find(segments, PT_DYNAMIC));
    let [tables, dynamic] =
        [first, dynamic].map(Option::unwrap).map(|it| it.offset as usize..it.file_end() as usize);
    let headers = 0..size_of::<elf::FileHeader>() + size_of_val(segments);
    mutate(&mut bytes[random.choice([headers, tables, dynamic]).unwrap()], &mut random);
    case.write("mutant", bytes);

    // A damaged hash table can keep the loader busy for ever.
    let start = "prlimit --cpu=2 $LAUNCH ./prog 2>&1";
    let stock = case.attempt(Way::Stock, &format!("cp mutant {name}; {start}"));
    if stock.status == 128 + libc::SIGKILL {
        return false;
    }
    let prepared = case.attempt(Way::Stock, "forelink prepare ./prog");
    let is_clear = prepared.status == 1 && prepared.stderr.contains("./prog: not prepared: ");
    assert!(prepared.status == 0 || is_clear, "seed {seed}: {prepared:?}");
    // What a program does once it has gone astray depends on its addresses.
    if stock.stdout != "1 1\n" || stock.status != 0 {
        return false;
    }
    let start = "$LAUNCH ./prog 2>&1";
    assert_eq!(stock, case.attempt(Way::Run, start), "seed {seed}");
    let required = case.require(Way::Enabled, start);
    assert!(required.status == MISS || required == stock, "seed {seed}: {required:?}");
    required == stock
}

#[test]
fn damaged_elf_files_are_refused_or_run_as_on_stock() {
    let (originals, seeds) = (Case::with_versions(), seeds(0..200));
    let hits = seeds.clone().into_par_iter().filter(|&seed| check_elf(&originals, seed)).count();
    assert!(hits > 0 && hits < seeds.count(), "{hits}");
}
