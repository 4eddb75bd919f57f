//! forelink accepts the modules that the kernel accepts, with the kernel as the oracle.

use forelink_kmod::compatibility::check_module;
use forelink_kmod::module::{Section, Symbol};
use forelink_kmod::{Kernel, Module, signature};
use object::elf;
use serde_json::Value;

use crate::support::{Fixture, assert_contains, replace, section_bytes};

type Versions = Vec<(String, u32)>;

fn edit_versions(module: &mut Module, edit: impl FnOnce(&mut Versions)) {
    let mut versions = module.versions().map(|(name, crc)| (name.to_owned(), crc)).collect();
    edit(&mut versions);
    module.set_versions(&versions).unwrap();
}

fn change_crc(module: &mut Module, name: &str) {
    edit_versions(module, |all| all.iter_mut().find(|entry| entry.0 == name).unwrap().1 ^= 1);
}

fn edit_modinfo(module: &mut Module, old: &str, new: &str) {
    replace(section_bytes(module, ".modinfo"), old.as_bytes(), new.as_bytes());
}

fn change_release(module: &mut Module) {
    edit_modinfo(module, "vermagic=6", "vermagic=5");
}

fn rename_section(module: &mut Module, name: &str) {
    let index = module.section_index(name).unwrap();
    module.sections[index].name += ".renamed";
}

fn add_import(module: &mut Module, kernel: &Kernel, name: &str, binding: elf::SymbolBind) {
    module.symbols.push(Symbol { binding, ..Symbol::import(name) });
    let crc = kernel.exports().unwrap().get(name).unwrap().crc.unwrap();
    edit_versions(module, |versions| versions.push((name.to_owned(), crc)));
}

/// Adds an extended version table with the entries of the basic one.
fn add_extended_versions(module: &mut Module) {
    for name in ["__version_ext_crcs", "__version_ext_names"] {
        module.set_section(Section { flags: elf::SHF_ALLOC, ..Section::new(name, Vec::new()) });
    }
    edit_versions(module, |_| {});
}

type Edit = fn(&mut Module, &Kernel);

/// Edits of `dummy.ko`, and whether Debian's 6.12 loads the result.
const CASES: &[(&str, bool, Edit)] = &[
    ("unchanged", true, |_, _| {}),
    ("other-release", true, |module, _| change_release(module)),
    ("other-options", false, |module, _| edit_modinfo(module, " SMP ", " XMP ")),
    ("no-vermagic", true, |module, _| edit_modinfo(module, "vermagic=", "xermagic=")),
    ("no-versions", true, |module, _| rename_section(module, "__versions")),
    ("other-release-no-versions", false, |module, _| {
        change_release(module);
        rename_section(module, "__versions");
    }),
    ("wrong-crc", false, |module, _| change_crc(module, "__fentry__")),
    ("wrong-layout-crc", false, |module, _| change_crc(module, "module_layout")),
    ("missing-crc", false, |module, _| {
        edit_versions(module, |versions| versions.retain(|(name, _)| name != "__fentry__"));
    }),
    ("unused-and-repeated-crcs", true, |module, _| {
        edit_versions(module, |all| all.extend([("vfree".into(), 1), ("__fentry__".into(), 1)]));
    }),
    ("ignored-extended-crc", true, |module, _| {
        add_extended_versions(module);
        section_bytes(module, "__version_ext_crcs").fill(1);
    }),
    ("proprietary", false, |module, _| edit_modinfo(module, "license=GPL", "license=XYZ")),
    ("missing-namespace", false, |module, kernel| {
        add_import(module, kernel, "dma_buf_export", elf::STB_WEAK);
    }),
    ("imported-namespace", true, |module, kernel| {
        add_import(module, kernel, "dma_buf_export", elf::STB_GLOBAL);
        section_bytes(module, ".modinfo").extend(b"import_ns=DMA_BUF\0");
    }),
    ("struct-size", false, |module, _| {
        section_bytes(module, ".gnu.linkonce.this_module").extend([0; 64]);
    }),
    ("common-symbol", false, |module, _| {
        module.symbols.push(Symbol { section: elf::SHN_COMMON, ..Symbol::import("common") });
    }),
    ("got-relocation", false, |module, _| {
        module.relocations_mut().next().unwrap().kind = elf::R_X86_64_GOTPCREL;
    }),
    ("section-group", true, |module, _| {
        let info =
            module.symbols.iter().rposition(|s| s.name.starts_with("__pfx_")).unwrap() as u32;
        let group = Section::new(".group", vec![1, 0, 0, 0]);
        module.set_section(Section { kind: elf::SHT_GROUP, info, ..group });
    }),
];

#[test]
fn the_kernel_and_forelink_accept_the_same_modules() {
    let fixture = Fixture::with_vmlinux("6.12", "dummy");
    let kernel = Kernel::open(&fixture.path("vmlinux")).unwrap();
    let stock = fixture.module("stock", "dummy");
    let mut expected_results = Vec::new();
    for &(name, is_accepted, edit) in CASES {
        let mut module = stock.clone();
        edit(&mut module, &kernel);
        assert_eq!(check_module(&kernel, &module).is_ok(), is_accepted, "{name}");
        fixture.write(&format!("extra/try/{name}.ko"), module.to_bytes());
        expected_results.push((name.to_owned(), is_accepted));
        if is_accepted {
            fixture.write(&format!("accepted/{name}.ko"), module.to_bytes());
            expected_results.push((format!("optimized-{name}"), true));
        }
    }
    fixture.kmod("optimize --kernel vmlinux --out new accepted");
    fixture.shell("cd new; for file in *; do cp $file ../extra/try/optimized-$file; done");
    let log = fixture.try_each_module("vmlinuz", "");
    for (name, is_accepted) in expected_results {
        let result = if is_accepted { "loaded" } else { "refused" };
        assert_contains(&log, &format!("{result} /try/{name}.ko"));
    }
    let get_group_signature = |directory| {
        let module = fixture.module(directory, "section-group");
        module.symbols[module.section(".group").unwrap().info as usize].name.clone()
    };
    assert_eq!(get_group_signature("new"), get_group_signature("accepted"));
}

/// No Debian kernel has `CONFIG_EXTENDED_MODVERSIONS`, so 6.12 gets the string that marks it.
/// `kernel/guest/check 7.3` builds a kernel with the option, and uses it as the oracle.
#[test]
fn extended_versions_replace_the_basic_table_where_the_kernel_reads_them() {
    let fixture = Fixture::with_vmlinux("6.12", "dummy");
    let mut vmlinux = fixture.read("vmlinux");
    replace(&mut vmlinux, b"disagrees about version", b"__version_ext_crcs\0");
    let kernel = Kernel::parse(vmlinux).unwrap();
    let mut extended = fixture.module("stock", "dummy");
    add_extended_versions(&mut extended);
    let long_name = format!("_RNvNtCs_6kernel{}", "x".repeat(200));
    edit_versions(&mut extended, |versions| versions.insert(0, (long_name.clone(), 7)));
    assert_eq!(extended.read_extended_versions().unwrap().unwrap()[0], (&*long_name, 7));

    let check = |edit: fn(&mut Module)| {
        let mut module = extended.clone();
        edit(&mut module);
        check_module(&kernel, &module).map_or_else(|error| format!("{error:#}"), |_| "ok".into())
    };
    assert_eq!(check(change_release), "ok");
    assert_eq!(check(|module| section_bytes(module, "__versions").fill(1)), "ok");
    assert_eq!(check(|module| section_bytes(module, "__version_ext_crcs").truncate(8)), "ok");
    assert_contains(
        &check(|module| section_bytes(module, "__version_ext_crcs").fill(1)),
        "the CRC of",
    );
    assert_contains(&check(|module| rename_section(module, "__version_ext_names")), "only one of");
    assert_contains(
        &check(|module| section_bytes(module, "__version_ext_names").truncate(9)),
        "0 names for",
    );
}

/// Debian's 6.12 has `CONFIG_MODULE_FORCE_LOAD` and no `__kflagstab`, so its image is edited.
#[test]
fn exports_need_the_tables_that_the_kernel_reads() {
    let fixture = Fixture::with_vmlinux("6.12", "llc");
    let mut vmlinux = fixture.read("vmlinux");
    let mut module = fixture.module("stock", "llc");
    let check = |vmlinux: &[u8], module: &Module| {
        let result = check_module(&Kernel::parse(vmlinux.to_vec()).unwrap(), module);
        result.map_or_else(|error| format!("{error:#}"), |_| "ok".into())
    };
    let mut flags_vmlinux = vmlinux.clone();
    let name_offset = memchr::memmem::rfind(&vmlinux, b".orc_unwind\0").unwrap();
    flags_vmlinux[name_offset..][..11].copy_from_slice(b"__kflagstab");
    assert_contains(&check(&flags_vmlinux, &module), "no __kflagstab section");

    rename_section(&mut module, "__kcrctab");
    assert_eq!(check(&vmlinux, &module), "ok");
    replace(&mut vmlinux, b"%s: %s: kernel tainted.\n", b"?");
    assert_contains(&check(&vmlinux, &module), "no CRCs for its exports");
    assert_eq!(check(&vmlinux, &fixture.module("stock", "llc")), "ok");
}

#[test]
fn imports_from_other_modules_are_checked() {
    let fixture = Fixture::with_vmlinux("6.12", "stp");
    fixture.edited("in", "stp", |module| change_crc(module, "llc_sap_open"));
    fixture.kmod("optimize --kernel vmlinux --out alone in");
    fixture.edited("in", "llc", |_| {});
    let cause = "it cannot be linked to the module llc: the CRC of llc_sap_open differs";
    fixture.refuses("optimize --kernel vmlinux in", &format!("in/stp.ko: {cause}"));
    let report = fixture.try_kmod("explain --json --kernel vmlinux in").stdout;
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(report[0]["fits"], true);
    assert_contains(report[1]["misfit"].as_str().unwrap(), cause);
}

#[test]
fn a_module_that_depends_on_a_proprietary_one_cannot_use_gpl_only_symbols() {
    // bridge imports from stp, which imports from llc.
    let fixture = Fixture::with_vmlinux("6.12", "bridge");
    let kernel = Kernel::open(&fixture.path("vmlinux")).unwrap();
    let is_gpl_only =
        |name: &str| kernel.exports().unwrap().get(name).is_some_and(|it| it.gpl_only);
    let hide_imports = |module: &mut Module, is_hidden: &dyn Fn(&str) -> bool| {
        let imports = module.symbols.iter_mut().filter(|it| it.is_import() && is_hidden(&it.name));
        imports.for_each(|import| import.name += "_hidden");
    };
    fixture.edited("in", "llc", |module| {
        edit_modinfo(module, "license=GPL", "license=XYZ");
        hide_imports(module, &is_gpl_only);
    });
    fixture.edited("in", "stp", |module| hide_imports(module, &is_gpl_only));
    fixture.kmod("optimize --kernel vmlinux --out out in");
    fixture.edited("in", "bridge", |module| hide_imports(module, &|name| name.starts_with("llc_")));
    let cause = "but depends on the module llc, whose licence is \"XYZ\"";
    assert_contains(&fixture.refuses("optimize --kernel vmlinux in", cause), "in/bridge.ko");
}

#[test]
fn a_damaged_signature_is_an_error() {
    let fixture = Fixture::with_vmlinux("6.12", "dummy");
    fixture.shell(
        "xz -dc stock/kernel/drivers/net/dummy.ko.xz >dummy.ko
         openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -keyout key.pem -out cert.pem",
    );
    let signed = fixture.read("dummy.ko");
    let (unsigned, _) = signature::split(&signed).unwrap();
    for length in unsigned.len() + 1..signed.len() {
        assert!(signature::split(&signed[..length]).is_err(), "{length}");
    }
    let flip_bit = |offset: usize| {
        let mut file = signed.clone();
        file[offset] ^= 1;
        file
    };
    for offset in (signed.len() - 40..signed.len()).chain(unsigned.len()..unsigned.len() + 15) {
        assert!(signature::split(&flip_bit(offset)).is_err(), "{offset}");
    }
    assert!(signature::split(&[&signed[..], b"\n"].concat()).is_err());
    assert!(signature::split(&[unsigned, &[0; 512]].concat()).unwrap().1.is_none());

    // Only verification with the kernel's certificate finds these two.
    fixture.write("in/signature.ko", flip_bit(signed.len() - 41));
    let mut changed = signed.clone();
    replace(&mut changed, b"description=", b"Description=");
    fixture.write("in/contents.ko", changed);
    fixture.write("in/intact.ko", &signed);
    for choice in ["--keep-signatures", "--sign key.pem cert.pem"] {
        let arguments = format!("optimize --kernel vmlinux {choice} in");
        let message = fixture.refuses(&arguments, "2 of 3 modules failed");
        assert_contains(
            &message,
            "contents.ko: its signature is damaged, or the module was changed",
        );
    }

    let sign = "optimize --kernel vmlinux --sign key.pem cert.pem";
    fixture.shell("rm in/{signature,contents}.ko");
    fixture.kmod(&format!("{sign} --out own in"));
    let mut changed = fixture.read("own/intact.ko");
    replace(&mut changed, b"description=", b"Description=");
    fixture.write("own/contents.ko", changed);
    fixture.refuses(&format!("{sign} own"), "1 of 2 modules failed");
}
