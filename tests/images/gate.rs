//! `forelink check`.

use crate::run_script;

#[test]
fn the_check_needs_an_enabled_loader_and_entries() {
    run_script(
        "make_tree; loader=tree/lib64/ld-linux-x86-64.so.2; cp $loader stock
        assert_fails 'holds no entry' forelink check --root tree
        assert_fails 'holds no entry' forelink seal --root tree
        forelink prepare --root tree --portable /bin/prog
        assert_fails 'not enabled' forelink check --root tree
        forelink enable --root tree; forelink check --root tree
        # What an upgrade of glibc does.
        cp --remove-destination stock $loader
        assert_fails 'no longer enabled' forelink check --root tree
        assert_fails 'is stale' forelink verify --root tree",
    );
}

#[test]
fn the_check_finds_damaged_entries_and_absent_programs() {
    run_script(
        r#"make_tree; forelink machine >own.json
        forelink learn --root tree --for own.json -- /bin/prog; finish_tree --for own.json
        for suffix in snapshot bindings plan; do
            cp -a tree $suffix; forelink check --root $suffix
            printf damage | dd of=$(ls $suffix/var/cache/forelink/*/*.$suffix) bs=1 seek=200 conv=notrunc
            assert_fails /bin/prog forelink check --root $suffix
            assert_fails damaged forelink seal --root $suffix
        done
        rm tree/bin/prog; assert_fails absent forelink check --root tree"#,
    );
}

#[test]
fn the_check_finds_a_program_that_was_installed_after_prepare_all() {
    run_script(
        "make_tree; forelink prepare --root tree --for $PROFILES/nehalem-6.1.json --all
        forelink enable --root tree; forelink seal --root tree; forelink check --root tree
        cp /bin/true tree/bin/late; assert_fails bin/late forelink check --root tree",
    );
}

/// The edit keeps the size and the build id, so the seal does not notice it.
#[test]
fn the_check_compares_content() {
    run_script(
        "make_tree -Wl,--build-id=0x0123456789abcdef; finish_tree
        cp two.so tree/lib/libversion.so; pack erofs tree image
        assert_fails libversion.so forelink check --root image",
    );
}
