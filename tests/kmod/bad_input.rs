//! Damaged and unsuitable input gets an error or a reported skip.

use forelink_kmod::compatibility::check_module;
use forelink_kmod::optimize::Optimizer;
use forelink_kmod::preresolve::Preresolver;
use forelink_kmod::{Kernel, Module};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::{Fixture, assert_contains, replace, section_bytes};

#[test]
fn the_kernels_rules_for_imports_are_enforced() {
    let fixture = Fixture::new("6.12", "veth dm-mod drm");
    fixture.edited_kernel("vmlinux", |_, _| {});
    let modinfo = |old: &'static [u8], new: &'static [u8]| {
        move |module: &mut Module| replace(section_bytes(module, ".modinfo"), old, new)
    };
    fixture.edited("closed", "veth", modinfo(b"license=GPL", b"license=XYZ"));
    fixture.refuses("preresolve --kernel vmlinux closed", "veth.ko: it uses the GPL-only symbol");
    fixture.edited("namespace", "drm", modinfo(b"import_ns=DMA_BUF", b"import_ns=XMA_BUF"));
    fixture.refuses("preresolve --kernel vmlinux namespace", "from the namespace DMA_BUF");
    fixture.edited_kernel("for-modules", |kernel, vmlinux| {
        let strings = kernel.section("__ksymtab_strings").unwrap().file_range.clone();
        replace(&mut vmlinux[strings], b"\0DMA_BUF\0", b"\0module:\0");
    });
    fixture.refuses("optimize --kernel for-modules namespace", "from the namespace module:");

    let versions = |edit: fn(&mut Vec<(String, u32)>, usize)| {
        move |module: &mut Module| {
            let mut all: Vec<_> =
                module.versions().map(|(name, crc)| (name.to_owned(), crc)).collect();
            let index = all.iter().position(|(name, _)| name == "__fentry__").unwrap();
            edit(&mut all, index);
            module.set_versions(&all).unwrap();
        }
    };
    fixture.edited("crc", "veth", versions(|all, index| all[index].1 ^= 1));
    fixture.refuses("preresolve --kernel vmlinux crc", "the CRC of __fentry__ differs");
    fixture.edited("no-crc", "veth", versions(|all, index| _ = all.remove(index)));
    fixture.refuses("preresolve --kernel vmlinux no-crc", "it has no CRC for __fentry__");
}

#[test]
fn modules_for_another_kernel_are_refused() {
    let fixture = Fixture::new("6.12", "veth");
    let older = Fixture::new("6.1", "veth");
    fixture.write("older", older.read("vmlinuz"));
    for choice in ["--drop-signatures", "--keep-signatures"] {
        let arguments = format!("optimize --kernel older {choice} stock");
        let message = fixture.refuses(&arguments, "veth.ko.xz: it was built for another kernel");
        assert_contains(&message, &older.release);
    }
    fixture.write_other_build("other", "kfree");
    fixture.write_patched_kernel("patched", "other");
    fixture.kmod("preresolve --kernel patched --drop-signatures --out tied stock");
    fixture.refuses("optimize --kernel vmlinuz tied", "it was preresolved for another kernel");

    fixture.edited("sampled", "veth", |module| {
        module.set_section(forelink_kmod::module::Section::new(".init.tripwire", vec![0; 16]));
    });
    fixture.refuses("optimize --kernel vmlinuz sampled", "start from the original");
}

#[test]
fn each_damaged_module_is_named() {
    let fixture = Fixture::new("6.12", "veth");
    fixture.edited_kernel("vmlinux", |_, _| {});
    let packed = fixture.read(fixture.find("stock", "veth"));
    let plain = fixture.module("stock", "veth").to_bytes();
    let mut risc_v = plain.clone();
    risc_v[18] = 243;
    fixture.write("plain.ko", &plain);
    fixture.shell("zstd plain.ko -o flipped.zst");
    let mut flipped = fixture.read("flipped.zst");
    *flipped.last_mut().unwrap() ^= 1;
    let signed = [&plain[..], &[0xff; 12], b"~Module signature appended~\n"].concat();
    for (name, contents, cause) in [
        ("empty.ko", &[][..], "not an ELF file"),
        ("short.ko", &plain[..plain.len() / 2], "cut short"),
        ("short.ko.xz", &packed[..packed.len() / 2], "damaged xz data"),
        ("flipped.ko.zst", &flipped, "damaged zstd data"),
        ("risc-v.ko", &risc_v, "built for neither x86-64 nor"),
        ("signed.ko", &signed, "its signature is damaged"),
    ] {
        fixture.write(&format!("bad/{name}"), contents);
        fixture.write("bad/intact.ko", &plain);
        let message = fixture.refuses("optimize --kernel vmlinux bad", cause);
        assert_contains(&message, "1 of 2 modules failed");
        assert_contains(&message, name);
        fixture.shell("rm -r bad");
    }
    fixture.refuses("optimize --kernel vmlinux plain.ko", "plain.ko is not a directory");
    fixture.shell("mkdir bad");
    fixture.refuses("optimize --kernel vmlinux bad", "there are no modules in bad");
}

#[test]
fn an_unknown_kernel_is_an_error_or_a_reported_skip() {
    let fixture = Fixture::new("6.12", "jbd2 ext4");
    fixture.shell("head -c 2000000 vmlinuz >short; cp /bin/true program");
    for (kernel, cause) in [
        ("short", "the bzImage is cut short"),
        ("program", "not a Linux kernel"),
        ("stock/modules.order", "neither a vmlinux nor"),
        ("absent", "cannot read the kernel absent"),
    ] {
        fixture.refuses(&format!("optimize --kernel {kernel} stock"), cause);
    }

    fixture.edited_kernel("unknown", |kernel, vmlinux| {
        let range = |name| kernel.section(name).unwrap().file_range.clone();
        vmlinux[range("__ksymtab")].rotate_left(4);
        replace(&mut vmlinux[range(".BTF")], b"\0print_fmt\0", b"\0print_new\0");
    });
    fixture.refuses("preresolve --kernel unknown --drop-signatures stock", "unknown layout");
    let text = fixture.kmod("optimize --kernel unknown --drop-signatures --out new stock");
    assert_contains(&text, "Skipped trace enums for ext4.ko: the kernel's trace_event_call has no");
    assert_contains(&fixture.kmod("explain new"), "has no member print_fmt");
    let maps =
        |directory| section_bytes(&mut fixture.module(directory, "ext4"), "_ftrace_eval_map").len();
    assert_eq!(maps("new"), maps("stock"));
}

/// Overwrites a few bytes, mostly in the tables that get parsed.
fn mutate(file: &mut [u8], tables: &[std::ops::Range<usize>], random: &mut TestRng) {
    for _ in 0..random.random_range(1..4) {
        let table = tables[random.random_range(0..tables.len())].clone();
        let byte = [0, 0xff, random.random()][random.random_range(0..3)];
        let start = random.random_range(table);
        let end = file.len().min(start + [1, 1, 4, 8][random.random_range(0..4)]);
        file[start..end].fill(byte);
    }
}

#[test]
fn mutated_modules_never_panic_and_what_is_written_reads_back() {
    let fixture = Fixture::with_vmlinux("6.12", "9pnet");
    fixture.write_patched_kernel("patched", "vmlinux");
    let kernel = Kernel::open(&fixture.path("patched")).unwrap();
    let optimizer = Optimizer::new(&kernel, false, &[]);
    let preresolver = Preresolver::new(&kernel).unwrap();
    let original = fixture.module("stock", "9pnet").to_bytes();
    let word = |at: usize| usize::from_le_bytes(*original[at..].first_chunk().unwrap());
    let mut tables = vec![0..64, word(40)..original.len()];
    for header in (word(40)..original.len()).step_by(64) {
        let start = word(header + 24);
        tables.extend([word(40)..original.len(), start..start + word(header + 32).clamp(1, 4096)]);
    }

    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut accepted, rounds) = (0, 3000);
    for _ in 0..rounds {
        let mut file = original.clone();
        mutate(&mut file, &tables, &mut random);
        let _ = forelink_kmod::signature::split(&file);
        let Ok(mut module) = Module::parse(&file) else { continue };
        if check_module(&kernel, &module).is_ok()
            && optimizer.optimize(&mut module, Some(&preresolver)).is_ok()
        {
            let again = Module::parse(&module.to_bytes()).unwrap();
            assert!(again.symbols == module.symbols);
            accepted += 1;
        }
    }
    assert!((rounds / 10..rounds).contains(&accepted), "{accepted}");
}

#[test]
fn mutated_kernels_never_panic() {
    let fixture = Fixture::new("6.1", "dummy");
    let kernel = Kernel::open(&fixture.path("vmlinuz")).unwrap();
    let module = fixture.module("stock", "dummy");
    let headers = usize::from_le_bytes(*kernel.vmlinux()[40..].first_chunk().unwrap());
    let range = |name| kernel.section(name).unwrap().file_range.clone();
    let btf = range(".BTF").start;
    let tables = [
        0..64,
        headers..headers + 1024,
        range("__ksymtab"),
        range(".notes"),
        btf..btf + 24,
        range(".BTF"),
    ];

    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut refused = 0;
    for _ in 0..100 {
        let mut file = kernel.vmlinux().to_vec();
        mutate(&mut file, &tables, &mut random);
        let result = Kernel::parse(file).and_then(|kernel| {
            check_module(&kernel, &module)?;
            let preresolver = Preresolver::new(&kernel)?;
            Optimizer::new(&kernel, false, &[]).optimize(&mut module.clone(), Some(&preresolver))
        });
        refused += usize::from(result.is_err());
    }
    assert!((1..100).contains(&refused), "{refused}");
}

#[test]
fn mutated_arm64_images_never_panic() {
    let fixture = Fixture::new("6.1-arm64", "dummy");
    let kernel = Kernel::open(&fixture.path("vmlinuz")).unwrap();
    let module = fixture.module("stock", "dummy");
    let range = |name| kernel.section(name).unwrap().file_range.clone();
    let btf = range(".BTF").start;
    let tables = [0..64, 64..400, range("__ksymtab"), range("__ksymtab_gpl"), btf..btf + 24];

    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut refused = 0;
    for _ in 0..60 {
        let mut file = kernel.vmlinux().to_vec();
        mutate(&mut file, &tables, &mut random);
        let result = Kernel::parse(file).and_then(|kernel| {
            check_module(&kernel, &module)?;
            Optimizer::new(&kernel, false, &[]).optimize(&mut module.clone(), None)
        });
        refused += usize::from(result.is_err());
    }
    assert!((1..60).contains(&refused), "{refused}");
}
