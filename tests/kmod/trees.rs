//! The output tree: links, access rights, durability, and memory limits.

use crate::support::{Fixture, assert_contains};

const OPTIMIZE: &str = "optimize --kernel vmlinux --drop-signatures";

/// Has `vmlinux`, and `in/kernel/dummy.ko.xz`.
fn create_fixture() -> Fixture {
    let fixture = Fixture::with_vmlinux("6.12", "dummy");
    fixture.shell("mkdir -p in/kernel; cp stock/kernel/drivers/net/dummy.ko.xz in/kernel");
    fixture
}

#[test]
fn links_resolve_as_in_the_input_and_every_linked_module_is_signed() {
    let fixture = create_fixture();
    fixture.shell(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test-key -keyout key.pem -out cert.pem
         mkdir -p in/weak vendor/directory/sub headers private; chmod 700 private
         echo text | tee in/notes vendor/directory/README >headers/Makefile
         for copy in in/blob vendor/{one,directory/sub/two}.ko.xz {headers,private}/x.ko.xz; do
             cp in/kernel/dummy.ko.xz $copy
         done
         ln -s .. vendor/directory/sub/parent; ln -s $PWD/in vendor/directory/tree
         cd in
         ln -s ../../vendor/one.ko.xz weak/one.ko.xz; ln -s one.ko.xz weak/chain.ko.xz
         ln -s ../../private/x.ko.xz weak/private.ko.xz; ln -s ../blob weak/blob.ko
         ln -s $PWD/kernel/dummy.ko.xz weak/absolute.ko.xz; ln -s ../absent weak/dangling.ko
         ln -s dummy.ko.xz kernel/dummy.ko; ln -s kernel/dummy.ko.xz alias; ln -s loop loop
         ln -s $PWD/kernel absolute-directory; ln -s ../in/notes reentering
         ln -s ../vendor/directory updates; ln -s ../vendor/directory updates-again
         ln -s ../headers build; ln kernel/dummy.ko.xz kernel/hard.ko.xz; ln notes hard-notes",
    );
    let sign = "optimize --kernel vmlinux --sign key.pem cert.pem";
    let report = fixture.kmod(&format!("{sign} --out deep/er/out in"));
    assert_contains(&report, "Link copied but not followed: in/weak/dangling.ko");
    fixture.shell(
        "top=$PWD; cd deep/er/out; set -x
         for module in kernel/{dummy,hard} weak/{one,chain,private,blob,absolute} updates/sub/two; do
             test $(modinfo -F signer $module.ko) = test-key
         done
         for link in alias weak/absolute.ko kernel/hard.ko absolute-directory/dummy.ko; do
             test $link -ef kernel/dummy.ko
         done
         test reentering -ef notes; test hard-notes -ef notes; test build -ef $top/headers
         test updates-again -ef updates; test updates/sub/parent -ef updates; test updates/tree -ef .
         cmp updates/README notes; cmp blob $top/in/blob
         test $(readlink weak/dangling.ko) = ../absent; test $(readlink loop) = loop
         test $(stat -c %a weak/private.ko) = 600; test $(stat -c %a weak/one.ko) = 644",
    );

    let output = fixture.try_kmod(&format!("{OPTIMIZE} --out vendor/directory/new in"));
    assert_contains(&String::from_utf8_lossy(&output.stderr), "lies in the input");
    fixture.shell("ln -s .. in/up");
    fixture.refuses(&format!("{sign} in"), "in/up links to a directory that contains the input");
    fixture.write("vendor/directory/sub/two.ko.xz", "damaged");
    let output = fixture.try_kmod("explain in");
    assert_contains(&String::from_utf8_lossy(&output.stderr), "updates/sub/two.ko.xz: not an ELF");
}

#[test]
fn decompression_changes_the_target_of_no_link() {
    let fixture = create_fixture();
    fixture.shell(
        "mkdir -p root/lib/modules vendor; mv in root/lib/modules/release; ln -s root/lib/modules/release in
         cp in/kernel/dummy.ko.xz vendor/v.ko.xz; ln -s v.ko.xz vendor/v.ko
         ln -s $PWD/vendor in/updates; ln -s $PWD/vendor/v.ko.xz in; ln -s v.ko.xz in/v.ko
         ln -s /lib/modules/release/kernel/dummy.ko.xz in/staged.ko.xz
         ln -s /lib/modules/release/staged.ko.xz in/chain.ko.xz
         cp vendor/v.ko.xz in/blob; ln -s /lib/modules/release/blob in/blob.ko
         ln -s kernel/dummy.ko in/dangling.ko",
    );
    fixture.kmod(&format!("{OPTIMIZE} --out out in"));
    fixture.shell(
        "cd out; set -x; test v.ko -ef updates/v.ko; cmp v.ko kernel/dummy.ko
         test chain.ko -ef staged.ko; cmp blob.ko v.ko
         test $(readlink staged.ko) = kernel/dummy.ko; test -L dangling.ko -a ! -e dangling.ko",
    );
    assert_contains(&fixture.kmod("explain in"), "in/blob.ko\n");
    for create_twin in ["xz -dk dummy.ko.xz", "ln -sf absent dummy.ko"] {
        fixture.shell(&format!("cd in/kernel; {create_twin}"));
        let cause = "in/kernel/dummy.ko and in/kernel/dummy.ko.xz have the same name";
        fixture.refuses(&format!("{OPTIMIZE} in"), cause);
    }
}

#[test]
fn a_module_from_a_private_directory_stays_private() {
    let fixture = create_fixture();
    fixture.shell(&format!(
        "mkdir -m 700 by-mode; mkdir -m 755 by-acl; setfacl -m u:1234:--- by-acl
         for name in by-mode by-acl; do
             install -m 644 -o 1234 in/kernel/dummy.ko.xz $name; ln -s ../$name/dummy.ko.xz in/$name.ko.xz
         done
         forelink kmod {OPTIMIZE} --out out in"
    ));
    assert_eq!(fixture.shell("stat -c %u:%a out/by-*"), "0:600\n0:600\n");
}

#[test]
fn the_output_grants_no_more_access_than_the_input() {
    let fixture = create_fixture();
    fixture.shell(&format!(
        "chmod 755 .; cp $(command -v forelink) .; mkdir -m 777 shared; mkdir in/read-only
         touch in/{{set-id,group-only,acl,read-only/file}}; chown -R 1000:1001 in
         chmod 6755 in/set-id; chmod 664 in/group-only; chmod 555 in/read-only
         setfacl -m u:1234:---,g::r,m::rw in/acl; setfacl -d -m u:1235:rwx shared
         ./forelink kmod {OPTIMIZE} --out shared/root in
         setpriv --reuid 1002 --regid 1002 --clear-groups ./forelink kmod {OPTIMIZE} --out shared/user in"
    ));
    let list_access = |directory: &str| {
        fixture.shell(&format!(
            "cd {directory}; getfacl -n . set-id group-only acl read-only kernel/dummy.ko* | sed s/.xz//"
        ))
    };
    assert_eq!(list_access("shared/root"), list_access("in"));
    assert_eq!(
        fixture.shell("cd shared/user; stat -c %u:%a set-id group-only acl read-only | xargs"),
        "1002:755 1002:644 1002:664 1002:555\n"
    );
    assert_contains(
        &list_access("shared/user"),
        "user:1234:---\ngroup::r--\nmask::rw-\nother::r--",
    );
    assert!(!list_access("shared/user").contains("1235"));
}

#[test]
fn the_tree_is_complete_after_a_power_cut() {
    let fixture = create_fixture();
    // A copy of the image has only what was written to the device.
    fixture.shell(&format!(
        "echo text >in/notes; mkdir volume; mkfs.ext4 -q disk.img 16M
         unshare -m sh -exc '
             mount -o loop disk.img volume
             forelink kmod {OPTIMIZE} --out volume/lib/out in
             cp disk.img power-cut.img; cp -r volume/lib/out expected; umount volume
             mount -o loop power-cut.img volume; diff -r expected volume/lib/out'"
    ));
}

#[test]
fn a_memory_limit_gives_an_error_that_names_the_file() {
    let fixture = create_fixture();
    fixture.shell(
        "mkdir plain zstd; xz -dc in/kernel/dummy.ko.xz >dummy.ko; truncate -s 150M padding
         objcopy --add-section .debug_padding=padding dummy.ko plain/large.ko
         zstd -q -1 --long=27 plain/large.ko -o zstd/large.ko.zst
         ln dummy.ko plain; ln dummy.ko zstd",
    );
    let mock_cgroup = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
        echo 300000000 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes";
    for (limit, input, expected_file) in [
        ("ulimit -v 80000", "plain", Some("vmlinux")),
        ("ulimit -v 220000", "plain", Some("plain/large.ko")),
        ("ulimit -v 350000", "plain", Some("plain/large.ko")),
        ("ulimit -d 350000", "plain", Some("plain/large.ko")),
        ("ulimit -v 350000", "zstd", Some("zstd/large.ko.zst")),
        (mock_cgroup, "plain", Some("plain/large.ko")),
        ("ulimit -v 500000", "plain", None),
    ] {
        let script = format!("{limit}; exec forelink kmod {OPTIMIZE} --out out {input}");
        let output =
            fixture.command("unshare").args(["-m", "sh", "-ec", &script]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            output.status.code(),
            Some(expected_file.is_some().into()),
            "{limit}: {message}"
        );
        if let Some(file) = expected_file {
            assert_contains(&message, &format!("{file}: out of memory under the limit of"));
        }
        assert!(!fixture.shell("ls -A").contains(".forelink-"));
    }
}
