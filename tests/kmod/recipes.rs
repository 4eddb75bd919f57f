//! The manual's example, and the scripts in contrib/kmod, called as Kbuild's user and mkinitramfs call them.

use crate::support::{Fixture, assert_contains};

#[test]
fn the_manuals_first_example_runs_as_written() {
    let fixture = Fixture::new("6.12", "ext4");
    let manual = include_str!("../../docs/kernel-modules.md");
    let example = manual.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    let here = example
        .replace("/boot/vmlinuz-$release", "vmlinuz")
        .replace(" /lib/modules/$release", " stock");
    fixture.shell(&format!("uname() {{ echo $RELEASE; }}\n{here}"));
    assert_eq!(fixture.shell("modinfo -b root -k $RELEASE -F signer ext4"), "modules\n");
}

#[test]
fn modules_install_leaves_a_tree_that_modprobe_can_use() {
    let fixture = Fixture::new("6.12", "ext4");
    fixture.edited_kernel("build/vmlinux", |_, _| {});
    fixture.write("build/include/config/kernel.release", &fixture.release);
    fixture.write(
        "build/Makefile",
        "modules_install:\n\tmkdir -p $(INSTALL_MOD_PATH)/lib/modules\n\
         \tcp -r ../stock $(INSTALL_MOD_PATH)/lib/modules/$(RELEASE)\n",
    );
    let plan = fixture.shell(
        "$TESTS/../contrib/kmod/modules-install build root preresolve --drop-signatures
         modprobe -C /dev/null -d root -S $RELEASE --show-depends ext4",
    );
    assert_contains(&plan, "kernel/fs/jbd2/jbd2.ko \n");
    assert_contains(&fixture.kmod("explain --kernel vmlinuz root"), "symbols dropped");
}

#[test]
fn the_initramfs_hook_rewrites_the_modules_or_leaves_them_alone() {
    let fixture = Fixture::new("6.12", "ext4");
    fixture.shell("mkdir -p image/lib/modules; cp -r stock image/lib/modules/$RELEASE");
    let hook =
        "version=$RELEASE CONFDIR=$PWD DESTDIR=image $TESTS/../contrib/kmod/initramfs-hook 2>&1";

    fixture.write("forelink.conf", "FORELINK_KERNEL=vmlinuz\n");
    assert_contains(&fixture.shell(hook), "as they were");
    fixture.shell("diff -r stock image/lib/modules/*");

    fixture.write(
        "forelink.conf",
        "FORELINK_KERNEL=vmlinuz\nFORELINK_KMOD='optimize --drop-signatures'\n",
    );
    assert_eq!(fixture.shell(hook), "");
    assert_eq!(fixture.shell("ls image/lib/modules").trim(), fixture.release);
    assert!(!fixture.kmod("explain image").contains("optimized    no"));
}
