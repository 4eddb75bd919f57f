//! Images as people build and run them.

use crate::run_script;

#[test]
fn an_image_without_proc_is_built_checked_and_started() {
    run_script(
        "make_tree; rmdir tree/proc tree/dev; forelink learn --root tree -- /bin/prog; finish_tree
        [ ! -e tree/proc ]; pack squashfs tree image
        assert_equal '1 1' start image /bin/prog; forelink check --root image",
    );
}

#[test]
fn an_image_is_built_without_root() {
    run_script(
        "make_tree; forelink machine >own.json; chown -R 65534:65534 tree
        for command in 'learn --for own.json' enable seal check; do
            $NOBODY forelink $command --root tree $([ ${#command} -lt 9 ] || echo -- /bin/prog)
        done
        rm tree/var/cache/forelink/*/*.bindings; tar -C tree --owner=0 --group=0 -cf tree.tar .
        mkdir unpacked; tar -C unpacked -xf tree.tar; assert_equal '1 1' start unpacked /bin/prog",
    );
}

#[test]
fn run_uses_the_images_cache_for_a_user_without_a_writable_home() {
    run_script(
        "make_tree; cp $(command -v forelink) tree/bin; finish_tree; mount --bind -o ro tree tree
        mount --rbind /proc tree/proc
        for variable in HOME=/nonexistent TERM=dumb; do
            assert_equal '1 1' env -i $variable /usr/sbin/chroot --userspec=4321:4321 tree \\
                /bin/forelink run --require -- /bin/prog
        done",
    );
}

/// There all of root's files belong to the overflow user.
#[test]
fn the_system_cache_is_trusted_in_a_user_namespace_with_one_id() {
    run_script(
        r#"make_tree; finish_tree; assert_equal '1 1' start tree /bin/prog
        start_unmapped() {
            setpriv --reuid=4321 --regid=4321 --clear-groups unshare --user --map-root-user \
                env FORELINK=require "$@" ./chroot-exec tree /bin/prog || echo "status $?"
        }
        assert_equal '1 1' start_unmapped
        cp -a tree/var/cache/forelink tree/other
        assert_equal 'status 125' start_unmapped FORELINK_CACHE=/other
        chmod 1777 tree/var/cache; assert_equal 'status 125' start_unmapped
        chmod 755 tree/var/cache; chown -R 65534 tree/var/cache
        assert_equal 'status 125' start tree /bin/prog"#,
    );
}

#[test]
fn variables_that_do_not_affect_binding_keep_the_bindings() {
    run_script(
        "make_tree; forelink machine >own.json; finish_tree --for own.json; pack erofs tree image
        for variable in MALLOC_ARENA_MAX=2 LD_SDK_ENV=prod GLIBC_TUNABLES=glibc.malloc.arena_max=2; do
            assert_equal '1 1' start image $variable /bin/prog
        done
        assert_equal 'status 125' start image LD_DYNAMIC_WEAK=1 /bin/prog",
    );
}

#[test]
fn an_unsupported_system_is_named() {
    for (loader, class, machine, cause) in [
        ("lib/ld-linux-armhf.so.3", 1, 0o50, "32-bit Arm"),
        ("lib/ld-linux-riscv64-lp64d.so.1", 2, 0o363, "64-bit RISC-V"),
        ("lib/ld-musl-x86_64.so.1", 2, 0o76, "uses musl"),
        ("lib/ld-musl-aarch64.so.1", 2, 0o267, "aarch64 and uses musl"),
        ("bin/sh", 1, 0o3, "32-bit x86"),
    ] {
        run_script(&format!(
            r"mkdir -p tree/lib tree/bin
            printf '\177ELF\{class}\1\1\0\0\0\0\0\0\0\0\0\3\0\{machine:o}\0' >tree/{loader}
            for command in 'prepare --portable --all' enable seal check; do
                assert_fails '{cause}' forelink $command --root tree
            done"
        ));
    }
}
