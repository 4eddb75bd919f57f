//! A change to `ld.so.cache`, by the real `ldconfig`: `refresh` records again only what it concerns.

use crate::support::Case;

/// `/usr/lib/libversion.so` is `one.so`, and `./plain` needs it. `step CMD...` runs `ldconfig` and
/// `refresh`, and prints what became of the one entry, and what `CMD` prints on stock and on a hit.
const START: &str = r#"set -e; forelink enable >/dev/null
    cp one.so /usr/lib/libversion.so; cc -o plain main.c -lversion; ldconfig
    library() { file=$1; shift; mkdir -p "${file%/*}"; echo | cc -shared -xc -o "$file" - "$@"; }
    step() {
        ldconfig $FORMAT
        state=$(forelink refresh --json | sed -n 's/.*"state": "\(.*\)".*/\1/p')
        forelink verify | grep -q ': 1 verified'
        ours=$($LAUNCH "$@"); [ "$(FORELINK=off "$@")" = "$ours" ]
        echo $state $ours
    }
"#;

#[track_caller]
fn assert_steps(script: &str, expected: &[&str]) {
    let printed = Case::with_versions().in_sandbox(&format!("{START}{script}")).success();
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn another_library_costs_no_recording() {
    for format in ["new", "compat"] {
        let script = format!(
            "FORMAT='-c {format}'; ldconfig $FORMAT; forelink prepare ./plain >/dev/null
            library /usr/local/lib/libother.so; ldconfig $FORMAT
            $LAUNCH ./plain 2>&1 | grep -o ld.so.cache
            step ./plain
            step ./plain
            for n in $(seq 200); do ln /usr/local/lib/libother.so /usr/local/lib/libother$n.so; done
            step ./plain
            rm /usr/local/lib/libother*; step ./plain"
        );
        assert_steps(&script, &[&["ld.so.cache"][..], &["renewed 1 1"; 4]].concat());
    }
}

#[test]
fn a_library_that_hides_a_needed_one_or_goes_away_is_followed() {
    // The loader takes the last name for `libversion.so.1`.
    for (needed, path) in [
        ("libversion.so", "/usr/local/lib/libversion.so"),
        ("libversion.so.1", "/usr/local/lib/libversion.so.01"),
    ] {
        let script = format!(
            "cp one.so /usr/lib/{needed}; cc -o plain main.c -l:{needed}; ldconfig
            forelink prepare ./plain >/dev/null
            cp two.so {path}; step ./plain
            rm {path}; ldconfig; step ./plain"
        );
        assert_steps(&script, &["refreshed 2 2", "refreshed 1 1"]);
    }
}

#[test]
fn hwcaps_directories_count() {
    let script = "forelink prepare ./plain >/dev/null; hwcaps=/usr/local/lib/glibc-hwcaps
        library $hwcaps/x86-64-v2/libother.so; step ./plain
        cc -shared -fPIC -DVERSION=two -Wl,-soname,libversion.so -o $hwcaps/x86-64-v2/libtwo.so lib.c
        step ./plain
        library /usr/local/lib/libother.so; step ./plain
        library $hwcaps/another/libother.so; step ./plain
        mv $hwcaps/x86-64-v2 $hwcaps/unknown; step ./plain";
    let expected =
        ["renewed 1 1", "refreshed 2 2", "renewed 2 2", "refreshed 2 2", "refreshed 1 1"];
    assert_steps(script, &expected);
}

#[test]
fn a_name_counts_however_the_loader_came_to_seek_it() {
    for cause in [
        "library /usr/lib/libversion.so -Wl,--no-as-needed -lsought",
        "library /usr/lib/libversion.so -Wl,--filter,libsought.so",
        "export LD_PRELOAD=libsought.so",
        "echo libsought.so >/etc/ld.so.preload; export LD_PRELOAD=libm.so.6",
    ] {
        // It is first found in a default directory, with no entry.
        let script = format!(
            "cp one.so /usr/lib/libsought.so; {cause}; forelink prepare ./plain >/dev/null
            step ./plain
            library /usr/local/lib/libother.so; step ./plain
            cp two.so /usr/local/lib/libsought.so; step ./plain"
        );
        assert_steps(&script, &["refreshed 1 1", "renewed 1 1", "refreshed 2 2"]);
    }
}

#[test]
fn a_library_that_was_missing_is_found() {
    let optional = "library /usr/lib/libmiddle.so -Wl,--auxiliary,libsought.so; ldconfig
        cc -o plain main.c -Wl,--no-as-needed -lmiddle -lversion; forelink prepare ./plain >/dev/null
        cp two.so /usr/local/lib/libsought.so; step ./plain";
    assert_steps(optional, &["refreshed 2 2"]);
    let needed =
        "rm /usr/lib/libversion.so; ldconfig; forelink prepare ./plain 2>&1 | grep -o 'cannot open'
        cp two.so /usr/local/lib/libversion.so; step ./plain";
    assert_steps(needed, &["cannot open", "refreshed 2 2"]);
}

#[test]
fn all_else_is_still_checked() {
    let script = "forelink prepare ./plain >/dev/null
        library /usr/local/lib/liba1.so; cp two.so /usr/lib/libversion.so; step ./plain
        forelink prepare --fixed ./plain >/dev/null
        library /usr/local/lib/liba2.so; step ./plain
        forelink prepare ./plain >/dev/null
        rm /usr/local/lib/liba2.so; ldconfig; ldconfig() { :; }
        chmod 600 /etc/ld.so.cache; step ./plain; stat -c %a $FORELINK_CACHE/*/*.snapshot
        for size in 1000 0; do truncate -s $size /etc/ld.so.cache; step ./plain; done";
    let refreshed = "refreshed 2 2";
    assert_steps(script, &[refreshed, refreshed, refreshed, "600", refreshed, refreshed]);
}

#[test]
fn what_was_learned_still_serves() {
    let script = r#"forelink learn -- perl -MPOSIX -e 1 >/dev/null 2>&1
        library /usr/local/lib/libother.so; step perl -MPOSIX -e 'print floor(2.5)'
        FORELINK_REPORT=dlopen perl -MPOSIX -e 1 2>&1 | grep -c 'dlopen hit: .*POSIX.so'
        ls $FORELINK_CACHE/*/*.plan | wc -l"#;
    assert_steps(script, &["renewed 2", "1", "1"]);
}

/// A renewal writes in place, and a recording makes a new file.
#[test]
fn run_renews_too() {
    let script = "forelink run --require ./plain; before=$(ls -i cache/*/*.snapshot)
        library /usr/local/lib/libother.so; ldconfig
        forelink run --require ./plain; [ \"$(ls -i cache/*/*.snapshot)\" = \"$before\" ]";
    assert_steps(script, &["1 1", "1 1"]);
}
