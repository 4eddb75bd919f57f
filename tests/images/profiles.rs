//! `forelink machine` and `--for`.

use std::process::Command;

use crate::run_script;

#[test]
fn a_profile_is_the_same_on_each_core_and_does_not_name_the_host() {
    run_script(
        "forelink machine >first.json
        unshare --uts sh -ec 'echo secret-host >/proc/sys/kernel/hostname
            taskset -c $(($(nproc) - 1)) $NOBODY forelink machine' | cmp - first.json",
    );
}

#[test]
fn recording_under_this_machines_profile_gives_the_native_snapshot() {
    run_script(
        r#"make_tree; forelink machine >own.json
        cc -no-pie -o fixed $SOURCES/versions/main.c -Ltree/lib -lversion -Wl,-rpath,'$ORIGIN'
        copy_programs tree fixed /usr/bin/curl; cp -a tree profile; mv tree native
        apic_id=$(sed -n 's/^initial apicid.*: //p' /proc/cpuinfo | head -n 1)
        taskset -c 0 forelink prepare --root native /bin/prog /bin/fixed /bin/curl
        forelink prepare --root profile --for own.json /bin/prog /bin/fixed /bin/curl
        for root in native profile; do
            forelink seal --root $root; (cd $root/var/cache/forelink; sha1sum */*.snapshot */*.part) >$root.sums
        done
        assert_equal 3 grep -c snapshot native.sums
        # A profile holds the id zero.
        [ "$apic_id" != 0 ] || cmp native.sums profile.sums"#,
    );
}

#[test]
fn a_machine_that_matches_no_profile_gets_bindings() {
    run_script(
        r#"make_tree; intel=$PROFILES/nehalem-6.1.json amd=$PROFILES/epyc-6.12.json
        finish_tree --for $intel --for $amd; pack squashfs tree image
        assert_equal 2 sh -c 'ls image/var/cache/forelink/*/*.snapshot | wc -l'
        assert_equal '1 1' start image /bin/prog
        forelink check --root image; forelink check --root image --for $amd --for $intel
        forelink machine >own.json; assert_fails 'bindings serve' forelink check --root image --for own.json
        rm tree/var/cache/forelink/*/*.bindings; assert_equal 'status 125' start tree /bin/prog"#,
    );
}

#[test]
fn learning_for_another_machine_leaves_only_its_snapshots() {
    run_script(
        r#"make_tree; forelink learn --root tree --for $PROFILES/nehalem-6.1.json -- /bin/prog
        forelink enable --root tree; forelink seal --root tree; forelink check --root tree
        assert_equal 'bindings plan snapshot' sh -c 'ls tree/var/cache/forelink/*/ | sed -n "s/.*\.//p" |
            grep -v "json\|learned\|manifest" | sort | xargs'
        forelink clean --root tree; [ ! -e tree/var/cache/forelink/machines ]"#,
    );
}

#[test]
fn two_builds_of_a_tree_give_the_same_entries() {
    run_script(
        r#"make_tree; mv tree source
        for copy in first second; do
            cp -r source tree; finish_tree --for $PROFILES/epyc-6.12.json; mv tree $copy
        done
        diff -r first/var/cache/forelink second/var/cache/forelink"#,
    );
}

#[test]
fn a_bad_profile_is_refused_with_its_cause() {
    run_script(
        r#"make_tree; forelink machine >own.json
        assert_refused() { assert_fails "$1" forelink prepare --root tree --for $2 /bin/prog; grep -F $2 errors; }
        assert_refused 'cannot read' absent.json; assert_refused 'larger than' /dev/zero
        head -c 999 own.json >cut.json; assert_refused 'not a machine profile' cut.json
        sed 's/"format": 1/"format": 2/' own.json >new.json; assert_refused 'has format 2' new.json
        sed 's/7f454c46/00000000/' own.json >vdso.json; assert_refused '`vdso` is damaged' vdso.json
        assert_refused 'an aarch64 machine' $PROFILES/cortex-a53-6.1.json
        [ ! -e tree/var ]"#,
    );
}

#[test]
#[ignore = "boots two guests for each processor and kernel"]
fn snapshots_equal_those_that_guests_record() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images/guests");
    let status =
        Command::new(script).env("FORELINK_BINARY", env!("CARGO_BIN_EXE_forelink")).status();
    assert!(status.unwrap().success());
}
