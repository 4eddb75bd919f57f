//! Reading arm64 kernels. tests/aarch64/checks/kmod loads the modules in a guest.

use forelink_kmod::Kernel;

use crate::support::{Fixture, assert_contains};

const SERIES: &str = "6.1-arm64";

#[test]
fn every_form_of_image_gives_the_same_result() {
    let fixture = Fixture::new(SERIES, "ext4");
    let text = fixture.kmod("optimize --kernel vmlinuz --drop-signatures --out expected stock");
    assert!(!text.contains("Skipped") && !text.contains("applied: 0"), "{text}");

    fixture.shell("gzip -1 <vmlinuz >Image.gz; zstd -1 <vmlinuz >Image.zst");
    let payload = fixture.read("Image.zst");
    let place = [16, payload.len() as u32].map(u32::to_le_bytes);
    fixture.write("efi", [b"MZ\0\0zimg", place.as_flattened(), &payload, b"padding"].concat());
    for kernel in ["Image.gz", "efi"] {
        fixture
            .kmod(&format!("optimize --kernel {kernel} --drop-signatures --out o/{kernel} stock"));
        fixture.shell(&format!("diff -r expected o/{kernel}"));
    }
    fixture.shell("head -c 20000000 vmlinuz >short; head -c 1000 efi >short.efi");
    fixture.refuses("optimize --kernel short stock", "the Image is cut short");
    fixture.refuses("optimize --kernel short.efi stock", "the EFI image is cut short");
}

#[test]
fn the_exports_found_in_an_image_are_all_that_modules_import_from_it() {
    let fixture = Fixture::new(SERIES, "ext4 btrfs nfsv4 cfg80211");
    let kernel = Kernel::open(&fixture.path("vmlinuz")).unwrap();
    let exports = kernel.exports().unwrap();
    let unresolved = fixture.shell(
        "names() { find stock -name '*.ko' | xargs nm \"$@\" -j | sort -u; }
         comm -23 <(names -u) <(names --defined-only)",
    );
    assert!(unresolved.lines().count() > 1000);
    for name in unresolved.lines() {
        assert!(exports.get(name).is_some_and(|export| export.crc.is_some()), "{name}");
    }
    assert!(exports.get("kthread_park").unwrap().gpl_only);
    assert!(!exports.get("kfree").unwrap().gpl_only);
    assert_contains(&fixture.kmod("explain --kernel vmlinuz stock"), "fits         yes");

    fixture.edited("crc", "jbd2", |module| {
        let changed =
            |(name, crc): (&str, u32)| (name.to_owned(), crc ^ u32::from(name == "kfree"));
        module.set_versions(&module.versions().map(changed).collect::<Vec<_>>()).unwrap();
    });
    fixture.refuses("optimize --kernel vmlinuz crc", "the CRC of kfree differs");
}

#[test]
fn what_cannot_be_done_is_refused_with_its_reason() {
    let fixture = Fixture::new(SERIES, "dummy");
    for (command, reason) in [
        ("preresolve", "nothing would stop another build"),
        ("preresolve --absolute", "nothing would stop another build"),
        ("hash", "only x86-64 kernels"),
    ] {
        fixture.refuses(&format!("{command} --kernel vmlinuz --drop-signatures stock"), reason);
    }
    fixture.write("x86-64", Fixture::new("6.1", "dummy").read("vmlinuz"));
    fixture.refuses("optimize --kernel x86-64 --drop-signatures stock", "built for another kernel");
}
