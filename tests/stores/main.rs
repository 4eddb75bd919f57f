//! Package stores, site caches and shared file systems.

mod absence;
mod loaders;
mod nodes;
mod real_parts;
mod remote;
mod site;
#[allow(dead_code)]
#[path = "../programs/support.rs"]
mod support;

use support::Case;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
const PREFIX_COUNT: usize = 30;

/// Returns a case with the program `store/prog`, which prints `1 1`, or `2 2` if it finds a copy of
/// `two.so` as `libversion.so`. Its RPATH lists `store/N/lib` for each N up to [`PREFIX_COUNT`], with
/// one library each, and then `store/last/lib`.
fn create_store() -> Case {
    let case = Case::with_versions();
    case.compile("filler.so", "int filler;", "-Wl,--no-as-needed -nostdlib");
    case.sh(&format!(
        "rm prog; mkdir -p store/last/lib; mv libversion.so store/last/lib
        for index in $(seq {PREFIX_COUNT}); do
            install -D filler.so store/$index/lib/libfiller$index.so
            flags=\"$flags -Lstore/$index/lib -lfiller$index -Wl,-rpath,$PWD/store/$index/lib\"
        done
        cc -o store/prog main.c -Wl,--no-as-needed,--disable-new-dtags $flags \
            -Lstore/last/lib -lversion -Wl,-rpath,$PWD/store/last/lib"
    ));
    case
}

/// Returns a command that starts `program` under an allow-list of the calls that stock makes for it.
fn filter_by_stock_calls(case: &Case, program: &str) -> String {
    case.compile("filter", include_str!("../programs/filter.c"), "-static");
    let calls = case.sh(&format!(
        r"strace -n -o calls {program} >/dev/null; sed -n 's/^\[ *\([0-9]*\)\].*/\1/p' calls | sort -u"
    ));
    format!("./filter allow '{}' {program}", calls.replace('\n', " "))
}
