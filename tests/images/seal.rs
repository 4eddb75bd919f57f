//! Sealed snapshots. These trees have no bindings, so each hit is a snapshot's.

use crate::run_script;

/// A start hashes a file through a window of 1 MiB.
const COUNT_HASHED_FILES: &str = r#"count_hashed_files() {
    TRACER='strace -o calls -e trace=mmap' start "$@" >&2
    grep -c '1048576, PROT_READ, .*DENYWRITE' calls || true
}"#;

#[test]
fn a_sealed_snapshot_hits_after_packing_without_hashing() {
    run_script(&format!(
        r#"{COUNT_HASHED_FILES}
        make_tree; ldconfig -r tree; finish_tree
        for format in squashfs erofs tar; do
            pack $format tree $format
            assert_equal '1 1' start $format /bin/prog
            assert_equal 0 count_hashed_files $format /bin/prog
            forelink check --root $format; forelink verify --root $format
        done
        assert_equal '1 1' start tree /bin/prog"#
    ));
}

#[test]
fn without_a_seal_a_packed_snapshot_misses() {
    run_script(
        "make_tree; forelink prepare --root tree /bin/prog; forelink enable --root tree
        pack erofs tree image
        assert_equal 'status 125' start image /bin/prog
        assert_fails /bin/prog forelink check --root image",
    );
}

#[test]
fn a_library_that_is_rebuilt_after_sealing_misses() {
    for build_id in ["sha1", "none", "0x1234"] {
        run_script(&format!(
            "make_tree -Wl,--build-id={build_id}; finish_tree
            pack squashfs tree before; assert_equal '1 1' start before /bin/prog
            cat two.so >tree/lib/libversion.so; pack squashfs tree after
            assert_equal 'status 125' start after /bin/prog
            assert_equal '2 2' start after FORELINK=auto /bin/prog
            assert_fails libversion.so forelink check --root after
            assert_fails libversion.so forelink seal --root tree"
        ));
    }
}

/// The replacement has the size, the build id and the mtime of the sealed file.
#[test]
fn a_file_in_another_layer_or_mount_misses() {
    run_script(
        r#"make_tree -Wl,--build-id=0x0123456789abcdef; finish_tree; touch -d @0 two.so
        pack squashfs tree image; pack tar tree unpacked
        mkdir -p patch/lib writable merged; cp -p two.so patch/lib/libversion.so
        pack squashfs patch layer; mount -t tmpfs tmpfs writable
        assert_misses() {
            assert_equal 'status 125' start $1 /bin/prog
            assert_equal '2 2' start $1 FORELINK=auto /bin/prog
        }
        for layers in image:writable/on:on image:writable/off:off unpacked.img:same:off; do
            IFS=: read -r lower upper xino <<END
$layers
END
            mkdir -p $upper/upper $upper/work
            mount -t overlay -o lowerdir=$lower,upperdir=$upper/upper,workdir=$upper/work,xino=$xino none merged
            assert_equal '1 1' start merged /bin/prog
            cp -p two.so merged/lib/libversion.so; assert_misses merged; umount merged
        done
        for xino in on off; do
            mount -t overlay -o lowerdir=layer:image,xino=$xino none merged
            assert_misses merged; umount merged
        done
        mount --bind layer/lib/libversion.so image/lib/libversion.so; assert_misses image
        cp -p two.so tree/lib/libversion.so; assert_misses tree"#,
    );
}

/// Without a build id, the two programs have the same directory in the cache.
#[test]
fn programs_with_equal_headers_and_sizes_get_their_own_snapshots() {
    run_script(
        r#"for number in 1 2; do
            echo "int from_data(void) { return $number; } int from_code(void) { return $number; }" >$number.c
            cc -shared -fPIC -o lib$number.so $number.c
            cc -o prog$number $SOURCES/versions/main.c -L. -l$number -Wl,--build-id=none
        done
        copy_programs tree prog1 prog2; cp lib?.so tree/lib; ln -s prog1 tree/bin/prog
        finish_tree /bin/prog1 /bin/prog2; pack erofs tree image
        assert_equal 2 sh -c 'ls image/var/cache/forelink/*/*.target | wc -l'
        assert_equal '1 1' start image /bin/prog; assert_equal '2 2' start image /bin/prog2"#,
    );
}

#[test]
fn snapshots_that_depend_on_a_path_are_sealed() {
    run_script(
        r#"make_tree; mkdir tree/opt tree/one tree/two; mv tree/lib/libversion.so tree/one
        cp two.so tree/two/libversion.so
        cc -o tree/one/prog $SOURCES/versions/main.c -Ltree/one -lversion -Wl,-rpath,'$ORIGIN'
        ln tree/one/prog tree/two/prog; cp /usr/bin/env tree/bin
        for directory in one two; do
            forelink learn --root tree -- /bin/env -C /$directory LD_LIBRARY_PATH=. /bin/prog
        done
        forelink prepare --root tree /one/prog /two/prog
        forelink enable --root tree; forelink seal --root tree; pack squashfs tree image
        assert_equal '1 1' start image /one/prog; assert_equal '2 2' start image /two/prog
        assert_equal '1 1' start image START_DIRECTORY=/one LD_LIBRARY_PATH=. /bin/prog
        assert_equal '2 2' start image START_DIRECTORY=/two LD_LIBRARY_PATH=. /bin/prog
        forelink check --root image"#,
    );
}

/// ld.so loads two names of one inode once, and so runs their constructor once.
#[test]
fn hard_links_that_packing_splits_miss() {
    run_script(
        r#"echo '__attribute__((constructor)) void greet(void) { __builtin_puts("loaded"); }' >lib.c
        cc -shared -fPIC -o liba.so lib.c; ln liba.so libb.so; echo 'int main(void) {}' >main.c
        cc -o prog main.c -L. -Wl,--no-as-needed -la -lb
        copy_programs tree prog; cp -a liba.so libb.so tree/lib; finish_tree
        pack squashfs tree linked; assert_equal loaded start linked /bin/prog
        cp --remove-destination liba.so tree/lib/libb.so; pack squashfs tree split
        assert_equal 'status 125' start split /bin/prog"#,
    );
}

#[test]
fn a_library_that_appears_in_a_search_directory_misses() {
    run_script(
        r#"make_tree; mkdir tree/opt; cp /lib/x86_64-linux-gnu/libm.so.6 tree/lib
        cc -o tree/bin/prog $SOURCES/versions/main.c -Ltree/lib -Wl,--no-as-needed,-rpath,/opt$(seq -f :/opt/%g 30 | tr -d '\n') -lversion -lm
        (cd tree/opt; mkdir $(seq 30)); forelink learn --root tree -- /bin/prog
        finish_tree; pack erofs tree before; assert_equal '1 1' start before /bin/prog
        cp two.so tree/opt/libversion.so; pack erofs tree after
        assert_equal 'status 125' start after /bin/prog
        assert_fails /opt/libversion.so forelink check --root after"#,
    );
}

#[test]
fn a_sealed_tree_can_be_changed_and_sealed_again() {
    run_script(&format!(
        r#"{COUNT_HASHED_FILES}
        make_tree; finish_tree; touch tree/lib/libversion.so
        assert_equal 1 count_hashed_files tree /bin/prog
        forelink seal --root tree; assert_equal 0 count_hashed_files tree /bin/prog
        cp two.so tree/lib/libversion.so; forelink refresh --root tree; forelink seal --root tree
        pack erofs tree image; assert_equal '2 2' start image /bin/prog
        assert_equal 1 sh -c 'ls image/var/cache/forelink/*/*.snapshot | wc -l'"#
    ));
}

#[test]
fn a_cold_start_from_a_sealed_image_replays_its_page_plan() {
    run_script(
        r#"make_tree; forelink machine >own.json; cp /bin/dash tree/bin/sh
        assert_equal '1 1' forelink learn --root tree --for own.json -- /bin/sh -c '/bin/prog 2>/dev/null'
        [ ! -e tree/dev/null ]; forelink enable --root tree; forelink seal --root tree
        rm tree/var/cache/forelink/*/*.bindings; pack erofs tree image
        TRACER='strace -fo calls -e trace=openat' assert_equal '1 1' start image /bin/prog
        grep '\.plan", .* = [0-9]' calls"#,
    );
}
