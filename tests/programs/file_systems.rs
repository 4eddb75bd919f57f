//! File systems on which equal inode numbers and times do not prove equal content.

use crate::support::{Case, MISS, Way};

/// Runs `setup`, prepares `./prog` with its library in `mount/`, and runs `change`, which must give
/// the library the content of `two.so` and leave its status as it was.
#[track_caller]
fn assert_change_is_seen(setup: &str, change: &str) {
    let case = Case::with_versions();
    case.sh("rm libversion.so; mkdir mount one two; cp one.so one/libversion.so; cp two.so two/libversion.so
        cc -o prog main.c -Lone -lversion -Wl,-rpath,$PWD/mount");
    case.write(
        "write_through_mapping.py",
        "import mmap
with open('mount/libversion.so', 'r+b') as file:
    data = mmap.mmap(file.fileno(), 0)
    # After a read fault, tmpfs takes no write fault and sets no times.
    assert data[:] != open('two.so', 'rb').read()
    data[:] = open('two.so', 'rb').read()",
    );
    let outcome = case.in_sandbox(&format!(
        "set -e
        get_status() {{ stat -c '%i %s %.9Y %.9Z' mount/libversion.so; }}
        {setup}
        trap 'umount -l mount' EXIT
        forelink enable >/dev/null; forelink prepare ./prog >/dev/null
        $LAUNCH ./prog
        before=$(get_status)
        {change}
        [ \"$before\" = \"$(get_status)\" ]
        ./prog
        $LAUNCH ./prog"
    ));
    outcome.assert_fails(MISS, "a file has changed");
    assert_eq!(outcome.stdout, "1 1\n2 2\n");
}

const SET_TIMES: &str = "touch -d '2024-01-01 00:00:00.123456789' one/* two/*";
const CREATE_EXT4_IMAGES: &str = "for it in one two; do
        mke2fs -q -t ext4 -I 256 -d $it $it.img 4M >/dev/null
        printf 'sif libversion.so %s\n' 'ctime @1700000000' 'mtime @1600000000' 'ctime_extra 4000' \
            'mtime_extra 0' | debugfs -w $it.img >/dev/null 2>&1
    done";

fn mount_below_overlay(image: &str) -> String {
    format!(
        "mount -o ro,loop {image}.img lower
        mount -t overlay -o lowerdir=lower:empty overlay mount"
    )
}

#[test]
fn erofs_images_with_nanoseconds() {
    assert_change_is_seen(
        &format!(
            "{SET_TIMES}; for it in one two; do mkfs.erofs $it.img $it >/dev/null; done
            mount -o ro,loop one.img mount"
        ),
        "umount mount; mount -o ro,loop two.img mount",
    );
}

#[test]
fn erofs_images_below_an_overlay() {
    assert_change_is_seen(
        &format!(
            "{SET_TIMES}; for it in one two; do mkfs.erofs $it.img $it >/dev/null; done
            mkdir lower empty; {}",
            mount_below_overlay("one")
        ),
        &format!("umount mount lower; {}", mount_below_overlay("two")),
    );
}

#[test]
fn ext4_images_with_equal_exact_times() {
    assert_change_is_seen(
        &format!("{CREATE_EXT4_IMAGES}; mount -o loop one.img mount"),
        "umount mount; mount -o loop two.img mount",
    );
}

#[test]
fn ext4_images_below_an_overlay() {
    assert_change_is_seen(
        &format!("{CREATE_EXT4_IMAGES}; mkdir lower empty; {}", mount_below_overlay("one")),
        &format!("umount mount lower; {}", mount_below_overlay("two")),
    );
}

#[test]
fn a_write_through_a_mapping_on_tmpfs() {
    assert_change_is_seen(
        "mount -t tmpfs tmpfs mount; cp one/* mount",
        "python3 write_through_mapping.py",
    );
}

#[test]
fn a_write_through_a_mapping_on_tmpfs_below_an_overlay() {
    assert_change_is_seen(
        "mkdir layer empty; mount -t tmpfs tmpfs layer; cp one/* layer; touch -m -d 2024-01-01 layer/*
        mount -t overlay -o lowerdir=layer:empty overlay mount",
        "sed -i s/mount/layer/ write_through_mapping.py; python3 write_through_mapping.py",
    );
}

/// Only the first write to a clean page sets the times, and here it comes before `prepare`.
#[test]
fn a_write_through_a_dirty_mapping_on_an_overlay() {
    let case = Case::with_versions();
    case.write(
        "write_twice.py",
        "import mmap, os, subprocess
with open('mount/libversion.so', 'r+b') as file:
    data = mmap.mmap(file.fileno(), 0)
# With a descriptor left open, a lease would reveal the writer.
os.closerange(3, 64)
data[:] = open('one.so', 'rb').read()
subprocess.run('touch -m -d 2020-01-01 mount/*; forelink prepare ./prog >&2', shell=True, check=True)
data[:] = open('two.so', 'rb').read()",
    );
    let outcome = case.in_sandbox(
        "set -e
        mkdir disk mount; mke2fs -q -t ext4 -I 256 disk.img 8M >/dev/null; mount -o loop disk.img disk
        mkdir disk/lower disk/upper disk/work
        mount -t overlay -o lowerdir=disk/lower,upperdir=disk/upper,workdir=disk/work overlay mount
        trap 'umount -l mount disk' EXIT
        mv libversion.so mount; cc -o prog main.c -Lmount -lversion -Wl,-rpath,$PWD/mount
        forelink enable >/dev/null; python3 write_twice.py
        ./prog
        $LAUNCH ./prog",
    );
    outcome.assert_fails(MISS, "a file has changed");
    assert_eq!(outcome.stdout, "2 2\n");
}

#[test]
fn a_loader_that_is_patched_in_place_takes_over_from_the_copy() {
    let case = Case::with_versions();
    let source = r#"int puts(const char *); __attribute__((constructor)) void greet(void) { puts("preloaded"); }"#;
    case.compile("libgreet.so", source, "");
    let outcome = case.in_sandbox(
        r#"set -e
        loader=$(realpath "$(ldd prog | grep -o '/.*/ld-linux[^ ]*')")
        cp "$loader" copy; mv copy "$loader"
        forelink enable >/dev/null; forelink prepare ./prog >/dev/null; $LAUNCH ./prog
        for offset in $(grep -abo /etc/ld.so.preload "$loader" | cut -d: -f1); do
            printf /etc/ld.so.patched | dd of="$loader" bs=1 seek=$offset conv=notrunc status=none
        done
        echo $PWD/libgreet.so >/etc/ld.so.patched
        ./prog"#,
    );
    assert_eq!(outcome.success(), "1 1\npreloaded\n1 1\n");
}

#[test]
fn fuse_that_fakes_the_ctime() {
    assert_change_is_seen(
        &format!("{SET_TIMES}; bindfs --ctime-from-mtime one mount"),
        &format!("cat two.so >one/libversion.so; {SET_TIMES}"),
    );
}

#[test]
fn a_new_ctime_alone_hits_until_the_content_changes() {
    let case = Case::with_versions();
    case.sh("forelink prepare ./prog; ln prog other-name; ln libversion.so other-name.so");
    let start = "FORELINK=require ./prog";
    assert_eq!(case.require(Way::Enabled, start).success(), "1 1\n");
    case.sh(
        "touch -r libversion.so times; cat two.so >libversion.so; touch -r times libversion.so",
    );
    case.require(Way::Enabled, start).assert_fails(MISS, "libversion.so");
    assert_eq!(case.assert_same("$LAUNCH ./prog").stdout, "2 2\n");
}

#[test]
fn a_patched_program_with_the_old_mtime_is_a_miss() {
    let case = Case::new();
    let source = r#"int puts(const char *);
        const struct { const char *pointer; char text[8]; } data = {data.text, "TAG-OLD"};
        int main(void) { puts(data.pointer); }"#;
    case.compile("prog", source, "");
    case.sh("forelink prepare ./prog
        touch -r prog times; sed s/TAG-OLD/TAG-NEW/ prog >new; cat new >prog; touch -r times prog");
    case.require(Way::Enabled, "$LAUNCH ./prog").assert_fails(MISS, "the program's file");
}

/// The snapshot holds the results of glibc's resolvers, so their code counts as content.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_patched_resolver_in_glibc_is_a_miss() {
    let case = Case::new();
    case.compile(
        "prog",
        "double cos(double); int main(int count) { return cos(count) > 1; }",
        "-lm",
    );
    let outcome = case.in_sandbox(
        r#"set -e
        libm=$(realpath "$(cc -print-file-name=libm.so.6)")
        touch "$libm" times; touch -r times "$libm"
        forelink enable >/dev/null; forelink prepare ./prog >/dev/null
        chmod u+w "$libm"; $LAUNCH ./prog; echo hit
        address=$(nm -D "$libm" | awk '$2 == "i" && $3 ~ /^cos@/ { print $1 }')
        printf '\377' | dd of="$libm" bs=1 seek=$((0x$address)) conv=notrunc status=none
        touch -r times "$libm"; $LAUNCH ./prog"#,
    );
    outcome.assert_fails(MISS, "libm.so.6");
    assert_eq!(outcome.stdout, "hit\n");
}
