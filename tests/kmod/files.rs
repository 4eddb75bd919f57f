//! What the commands read, write and print.

use std::collections::BTreeSet;

use forelink_kmod::Module;
use forelink_kmod::module::Symbol;
use serde_json::Value;

use crate::support::{Fixture, assert_contains, section_bytes};

const OPTIMIZE: &str = "optimize --kernel vmlinuz --drop-signatures";
const PRERESOLVE: &str = "preresolve --kernel patched --drop-signatures";

fn names(module: &Module) -> BTreeSet<&str> {
    module.symbols.iter().map(|symbol| symbol.name.as_str()).collect()
}

#[test]
fn every_compression_of_module_and_kernel_gives_the_same_result() {
    let fixture = Fixture::new("6.1", "veth");
    fixture.edited_kernel("vmlinux", |_, _| {});
    fixture.shell(&format!(
        "mkdir mixed && cp {} mixed/plain.ko && cd mixed
         xz <plain.ko >x.ko.xz; zstd <plain.ko >z.ko.zst; gzip <plain.ko >g.ko.gz; cd ..
         # A vmlinuz is its setup code, then the payload and, but for gzip, its expanded size.
         for tool in 'gzip -1' 'lz4 -l' 'zstd -1' 'lzma -0'; do
             $tool <vmlinux >payload
             [ \"$tool\" = 'gzip -1' ] || printf '\\0\\0\\0\\4' >>payload
             python3 -c 'import struct, sys
setup = bytearray(open(\"vmlinuz\", \"rb\").read(1024))
payload = open(\"payload\", \"rb\").read()
setup[0x1F1] = 1
struct.pack_into(\"<II\", setup, 0x248, 0, len(payload))
sys.stdout.buffer.write(setup + payload)' >vmlinuz-${{tool% *}}
         done",
        fixture.find("stock", "veth")
    ));
    fixture.kmod(&format!("{OPTIMIZE} --out expected stock"));
    let expected = fixture.read(fixture.find("expected", "veth"));
    for kernel in ["vmlinux", "vmlinuz-gzip", "vmlinuz-lz4", "vmlinuz-zstd", "vmlinuz-lzma"] {
        fixture
            .kmod(&format!("optimize --kernel {kernel} --drop-signatures --out o/{kernel} mixed"));
        for name in ["plain", "x", "z", "g"] {
            assert!(fixture.read(format!("o/{kernel}/{name}.ko")) == expected, "{kernel} {name}");
        }
    }
}

#[test]
fn the_tree_is_carried_over_and_the_input_is_not_changed() {
    let fixture = Fixture::new("6.12", "veth");
    fixture.shell(
        "cd stock; mkdir 'an empty directory' weak; ln -s /nowhere build; echo old >modules.dep
         ln -s ../kernel/drivers/net/veth.ko.xz weak/veth.ko.xz; chmod 600 kernel/drivers/net/*
         chmod 750 . weak",
    );
    let listing = "find stock -printf '%p %m %s %T@ %l\\n' -type f -exec md5sum {} +";
    let before = fixture.shell(listing);
    fixture
        .shell(&format!("mkdir -m 700 new; umask 077; forelink kmod {OPTIMIZE} --out made stock"));
    fixture.kmod(&format!("{OPTIMIZE} --out new/ stock/"));
    assert_eq!(fixture.shell(listing), before);
    fixture.shell(
        "cd new; cmp modules.order ../stock/modules.order; test -d 'an empty directory'
         test ! -e modules.dep; test $(readlink build) = /nowhere
         test weak/veth.ko -ef kernel/drivers/net/veth.ko
         test \"$(stat -c %a kernel/drivers/net/veth.ko . weak ../made | xargs)\" = '600 700 750 750'
         test $(stat -c %a ../made/kernel) = $(stat -c %a ../stock/kernel)
         test -z \"$(readelf -aW kernel/drivers/net/veth.ko 2>&1 >/dev/null)\"",
    );

    fixture.shell("ln -s stock alias");
    for (out, cause) in [
        ("new", "is not an empty directory"),
        ("stock", "lies in the input"),
        ("alias/deep/er", "lies in the input"),
        ("absent/../stock/new", "does not exist"),
    ] {
        let output = fixture.try_kmod(&format!("{OPTIMIZE} --out {out} stock"));
        assert_contains(&String::from_utf8_lossy(&output.stderr), cause);
    }
    assert_eq!(fixture.shell(listing), before);

    let mounted =
        format!("mount -t tmpfs none volume; ! forelink kmod {OPTIMIZE} --out volume stock");
    let message = fixture.shell(&format!("mkdir volume; unshare -m sh -ec '{mounted}' 2>&1"));
    assert_contains(&message, "volume is a mount point");
}

#[test]
fn a_second_run_changes_nothing() {
    let fixture = Fixture::with_vmlinux("6.12", "ext4");
    fixture.write_patched_kernel("patched", "vmlinux");
    fixture.kmod(&format!("{OPTIMIZE} --out once stock"));
    fixture.kmod(&format!("{OPTIMIZE} --out twice once"));
    fixture.kmod(&format!("{PRERESOLVE} --out direct stock"));
    fixture.kmod(&format!("{PRERESOLVE} --out stepwise once"));
    fixture.shell("diff -r once twice; diff -r direct stepwise");
}

#[test]
fn counts_agree_with_nm_and_with_explain() {
    let fixture = Fixture::with_vmlinux("6.1", "libata crc16");
    fixture.write_patched_kernel("patched", "vmlinux");
    let text = fixture.kmod(&format!("{PRERESOLVE} --out new stock"));
    let imports =
        |name| fixture.shell(&format!("nm -u {}", fixture.find("stock", name))).lines().count();
    assert_contains(&text, &format!("crc16.ko {0}/{0} fully preresolved\n", imports("crc16")));
    assert_contains(&text, &format!("/{} preresolved (", imports("libata")));

    let report = fixture.kmod(&format!("{PRERESOLVE} --json --out again stock"));
    let report: Value = serde_json::from_str(&report).unwrap();
    let path = fixture.find("new", "libata");
    let modules = report["modules"].as_array().unwrap();
    let reported = modules.iter().find(|module| module["path"] == path["new/".len()..]).unwrap();
    let explained = fixture.kmod(&format!("explain --json --kernel vmlinuz {path}"));
    let explained = &serde_json::from_str::<Value>(&explained).unwrap()[0];
    assert_eq!(explained["preresolved"], reported["preresolved"]);
    assert_eq!(explained["fits"], true);
    assert!(explained["imports"].as_u64().unwrap() < imports("libata") as u64 / 2);

    let build_id = fixture.shell("readelf -n vmlinux | sed -n 's/.*Build ID: //p'");
    assert_contains(&fixture.kmod(&format!("explain {path}")), build_id.trim());
    assert_contains(&fixture.kmod("explain stock"), "optimized    no");
    fixture.write_other_build("other", "kfree");
    let output = fixture.try_kmod(&format!("explain --kernel other {path}"));
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&String::from_utf8_lossy(&output.stdout), "no: it was preresolved for another");
}

#[test]
fn an_unpatched_kernel_looks_up_every_import() {
    let fixture = Fixture::with_vmlinux("6.12", "veth");
    let stock = fixture.module("stock", "veth");
    let list_imports = |module: &Module| -> BTreeSet<String> {
        module.symbols.iter().filter(|s| s.is_import()).map(|s| s.name.clone()).collect()
    };
    for (output_directory, option) in [("default", ""), ("absolute", "--absolute")] {
        let report = fixture.kmod(&format!(
            "preresolve {option} --kernel vmlinux --drop-signatures --out {output_directory} stock"
        ));
        assert_contains(&report, "Skipped preresolve for veth.ko: the kernel lacks CONFIG_");
        assert_eq!(list_imports(&fixture.module(output_directory, "veth")), list_imports(&stock));
    }
}

#[test]
fn functions_and_the_data_names_that_others_need_are_kept() {
    let fixture = Fixture::with_vmlinux("6.12", "nf_conntrack dummy");
    fixture.write_patched_kernel("patched", "vmlinux");
    fixture.kmod(&format!("{OPTIMIZE} --out new stock"));
    let (stock, new) =
        (fixture.module("stock", "nf_conntrack"), fixture.module("new", "nf_conntrack"));
    let kept = names(&new);
    fixture.shell(&format!("xz -dc {} >plain.ko", fixture.find("stock", "nf_conntrack")));
    let needed = fixture.shell("nm plain.ko | grep -e ' [tT] ' -e ' __crc_' | cut -c 20-");
    assert!(needed.lines().all(|name| kept.contains(name) != name.starts_with("__pfx_")));
    let variable = "nf_conntrack_locks_all";
    assert!(names(&stock).contains(variable) && !kept.contains(variable));

    fixture.kmod(&format!("{OPTIMIZE} --keep-data-symbols --out all stock"));
    assert!(names(&fixture.module("all", "nf_conntrack")).contains(variable));

    fixture.edited("stock/updates", "dummy", |module| {
        section_bytes(module, ".modinfo").extend(b"livepatch=Y\0");
        module.symbols.push(Symbol::import(&format!(".klp.sym.nf_conntrack.{variable},0")));
    });
    let text = fixture.kmod(&format!("{PRERESOLVE} --out with-patch stock"));
    assert_contains(&text, "Skipped preresolve for dummy.ko: it is a live patch");
    assert!(names(&fixture.module("with-patch", "nf_conntrack")).contains(variable));
    assert!(fixture.read("with-patch/updates/dummy.ko") == fixture.read("stock/updates/dummy.ko"));
}

#[test]
fn busybox_finds_the_exports_without_their_symbols() {
    let fixture = Fixture::new("6.12", "vfat");
    fixture.kmod(&format!("{OPTIMIZE} --out once stock"));
    fixture.kmod(&format!("{OPTIMIZE} --out twice once"));
    assert!(!names(&fixture.module("once", "fat")).contains("__ksymtab_fat_scan"));
    let [stock, once, twice] = ["stock", "once", "twice"].map(|tree| {
        fixture.shell(&format!(
            "mkdir -p root-{tree}/lib/modules; cp -r {tree} root-{tree}/lib/modules/$RELEASE
             find root-{tree} -name '*.xz' -exec xz -d {{}} +
             busybox depmod -n -b root-{tree} $RELEASE | grep symbol: | sort"
        ))
    });
    assert_contains(&stock, "alias symbol:fat_scan fat");
    assert_eq!([&once, &twice], [&stock; 2]);
}

#[test]
fn trampolines_keep_their_names_unless_call_sites_are_patched() {
    let fixture = Fixture::new("6.12", "jbd2");
    let count_trampolines = |tree| {
        let module = fixture.module(tree, "jbd2");
        names(&module).iter().filter(|name| name.starts_with("__SCT__tp_func_")).count()
    };
    fixture.edited("outline", "jbd2", |module| {
        let index = module.section_index(".static_call_sites").unwrap();
        module.sections[index].name = ".other_sites".to_owned();
    });
    fixture.kmod(&format!("{OPTIMIZE} --out new stock"));
    fixture.kmod(&format!("{OPTIMIZE} --out new-outline outline"));
    fixture.kmod(&format!("{OPTIMIZE} --keep-data-symbols --out all stock"));
    let stock_count = count_trampolines("stock");
    assert!(stock_count > 10);
    assert_eq!(["new", "new-outline", "all"].map(count_trampolines), [1, stock_count, stock_count]);
}

#[test]
fn a_trace_enum_stays_if_a_field_type_has_an_attribute() {
    let fixture = Fixture::new("6.12", "f2fs");
    fixture.edited("attribute", "f2fs", |module| {
        let strings = section_bytes(module, ".rodata.str1.1");
        let offset = memchr::memmem::find(strings, b"\0unsigned long long\0").unwrap() + 1;
        strings[offset..][..18].copy_from_slice(b"__attribute__((a))");
    });
    let map_counts = ["stock", "attribute"].map(|tree| {
        fixture.kmod(&format!("{OPTIMIZE} --out new-{tree} {tree}"));
        let mut module = fixture.module(&format!("new-{tree}"), "f2fs");
        section_bytes(&mut module, "_ftrace_eval_map").len() / size_of::<u64>()
    });
    assert_eq!(map_counts, [0, 1]);
}

#[test]
fn variables_that_btf_describes_keep_their_names() {
    let fixture = Fixture::new("6.12", "kvm");
    fixture.kmod(&format!("{OPTIMIZE} --out new stock"));
    // A static per-cpu variable.
    assert!(names(&fixture.module("new", "kvm")).contains("kvm_running_vcpu"));
}

#[test]
fn signed_input_needs_a_choice() {
    let fixture = Fixture::new("6.12", "veth");
    let message = fixture.refuses("optimize --kernel vmlinuz stock", "veth.ko.xz: it is signed");
    for option in ["--sign KEY CERT", "--drop-signatures", "--keep-signatures"] {
        assert_contains(&message, option);
    }
    let both = fixture.try_kmod(&format!("{OPTIMIZE} --keep-signatures --out new stock"));
    assert_eq!(both.status.code(), Some(2));

    let text = fixture.kmod("preresolve --kernel vmlinuz --keep-signatures --out kept stock");
    assert_contains(&text, "Only decompressed, to keep their signatures: 1");
    let (stock, kept) = (fixture.find("stock", "veth"), fixture.find("kept", "veth"));
    fixture.shell(&format!("xz -dc {stock} | cmp - {kept}"));

    fixture.kmod(&format!("{OPTIMIZE} --out dropped stock"));
    assert_eq!(
        fixture.shell(&format!("modinfo -F signer {}", fixture.find("dropped", "veth"))),
        ""
    );
    fixture.kmod("preresolve --kernel vmlinuz --out unsigned dropped");
}

#[test]
fn openssl_verifies_signatures_from_keys_in_every_form() {
    let fixture = Fixture::new("6.12", "dummy");
    fixture.edited_kernel("vmlinux", |_, _| {});
    fixture.shell(
        "make() { openssl req -x509 -nodes -subj /CN=$1 -keyout $1.key -out $1.crt -newkey \"${@:2}\"; }
         make rsa rsa:2048
         make p256 ec -pkeyopt ec_paramgen_curve:P-256
         make p384 ec -pkeyopt ec_paramgen_curve:P-384
         openssl pkey -in rsa.key -outform DER -out rsa.der
         openssl x509 -in rsa.crt -outform DER -out rsa.x509
         openssl ec -in p384.key -out old.key
         openssl pkey -in rsa.key -aes128 -passout pass:secret -out locked.key
         (echo My key; echo; cat p256.crt rsa.key; openssl x509 -text -in rsa.crt) | sed 's/$/\\r/' >both.pem",
    );
    for (files, name) in [
        ("rsa.key rsa.crt", "rsa"),
        ("rsa.der rsa.x509 --digest SHA384", "rsa"),
        ("both.pem both.pem", "rsa"),
        ("p256.key p256.crt --digest sha512", "p256"),
        ("old.key p384.crt", "p384"),
    ] {
        fixture.shell("rm -rf new");
        fixture.kmod(&format!("optimize --kernel vmlinux --sign {files} --out new stock"));
        let path = fixture.find("new", "dummy");
        let file = fixture.read(&path);
        let (module, message) = forelink_kmod::signature::split(&file).unwrap();
        fixture.write("module", module);
        fixture.write("message", message.unwrap());
        fixture.shell(&format!(
            "openssl cms -verify -binary -inform DER -in message -content module \
                 -certfile {name}.crt -CAfile {name}.crt -out /dev/null
             test $(modinfo -F signer {path}) = {name}"
        ));
        assert_contains(&fixture.kmod(&format!("explain {path}")), &format!("CN={name}"));
    }
    for (files, cause) in [
        ("rsa.key p256.crt", "p256.crt is not the certificate of rsa.key"),
        ("rsa.crt rsa.key", "rsa.crt: it holds no private key"),
        ("locked.key rsa.crt", "passphrase"),
        ("rsa.key rsa.der", "not an X.509 certificate"),
        ("absent rsa.crt", "cannot read the key absent"),
    ] {
        fixture.refuses(&format!("optimize --kernel vmlinux stock --sign {files}"), cause);
    }
}
