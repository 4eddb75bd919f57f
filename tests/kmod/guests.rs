//! Rewritten modules in real kernels, with the stock modules as the oracle.

use std::collections::BTreeSet;

use forelink_kmod::{Tree, signature};

use crate::support::{Fixture, assert_contains};

/// Between them: trace enums in formats and in field types, per-cpu data, static calls, namespaces,
/// weak functions and BTF variables.
const MODULES: &str = "ext4 loop veth libata nfsv4 cfg80211 kvm nf_conntrack xhci-hcd f2fs";

impl Fixture {
    /// Boots `kernel` with the tree `modules`, and the whole directory `extra` as well if it exists.
    /// The guest counts instructions, so a busy host cannot set off its watchdogs or time limits.
    fn boot(&self, kernel: &str, modules: &str, append: &str, script: &str) -> String {
        self.write("script", script);
        self.shell(&format!(
            "$TESTS/kmod/guest-root \"$KERNEL\" {modules} root-{modules}
             mkdir -p extra
             $TESTS/guest/boot --icount --timeout 3000 --memory 2048 --root root-{modules} --root extra \
                 --append 'loglevel=1 cryptomgr.notests ipv6.disable_ipv6=1 {append}' \
                 {kernel} script"
        ))
    }

    /// Boots `kernel`, and tries to load each variant of `dummy` in `extra/try`.
    pub fn try_each_module(&self, kernel: &str, append: &str) -> String {
        self.boot(kernel, "stock", append, TRY_EACH)
    }
}

fn seen(log: &str) -> BTreeSet<&str> {
    log.lines().filter_map(|line| line.strip_prefix("seen ")).collect()
}

/// Returns the observations, one on each line.
fn behaves_as_stock(series: &str, names: &str) -> String {
    let fixture = Fixture::new(series, names);
    let report = fixture.kmod("optimize --kernel vmlinuz --drop-signatures --out new stock");
    assert!(!report.contains("Skipped"), "{report}");
    fixture.write("extra/names", names);
    fixture.shell("mkfs.ext4 -q extra/disk 4M");
    let observe = include_str!("observe");
    // An emulated guest would spend most of its time on xz and on verifying signatures.
    fixture.shell("cp -r stock plain; find plain -name '*.ko.xz' -exec xz -d {} +");
    for path in Tree::scan(&fixture.path("plain")).unwrap().modules() {
        let path = format!("plain/{}", path.display());
        fixture.write(&path, signature::split(&fixture.read(&path)).unwrap().0);
    }
    let [stock, new] = ["plain", "new"].map(|tree| fixture.boot("vmlinuz", tree, "", observe));

    let (stock, new) = (seen(&stock), seen(&new));
    let different: Vec<_> = stock.symmetric_difference(&new).collect();
    assert!(different.is_empty(), "{different:#?}");
    println!(
        "{series}: {} observations agree: {:?}",
        new.len(),
        new.iter().find(|line| line.starts_with("complaints"))
    );
    let loaded = ["module kvm ", "module nfsv4 ", "formats cfg80211 ", "formats ext4 ", "btf "];
    for start in [
        "ext4 written",
        "veth answered",
        "veth unloaded",
        "stacks through ext4",
        "stacks cut short 0",
    ]
    .iter()
    .chain(&loaded)
    {
        assert!(new.iter().any(|line| line.starts_with(start)), "no {start:?} in {new:#?}");
    }
    assert!(!new.iter().any(|line| line.starts_with("traceable 0")));
    // Some drivers warn when their hardware is absent, as stock modules too.
    assert!(names != MODULES || new.contains("complaints 0"));
    assert!(!new.contains("stacks through start-up code 0"));
    fixture.shell(
        "for file in dep alias symbols softdep devname; do
             diff root-{plain,new}/lib/modules/*/modules.$file
         done",
    );
    Vec::from_iter(new).join("\n")
}

#[test]
#[ignore = "it takes more than a minute; run it after changing a pass"]
fn optimized_modules_behave_as_stock_on_6_1() {
    behaves_as_stock("6.1", MODULES);
}

#[test]
fn optimized_modules_behave_as_stock_on_6_12() {
    behaves_as_stock("6.12", MODULES);
}

#[test]
#[ignore = "Debian's newest kernel changes every week; run it after changing a pass"]
fn optimized_modules_behave_as_stock_on_the_newest_kernel() {
    let observations = behaves_as_stock("newest", &format!("{MODULES} ax88796b_rust qt2025"));
    // These two are written in Rust, and their init functions register PHY drivers.
    for name in ["ax88796b_rust", "qt2025"] {
        assert_contains(&observations, &format!("module {name} "));
    }
    assert_contains(&observations, "phy driver Asix Electronics AX88796B");
    assert_contains(&observations, "phy driver QT2025");
    assert_contains(&observations, "complaints 0");
}

#[test]
#[ignore = "takes several minutes; run it after changing a pass"]
fn every_module_with_trace_enums_behaves_as_stock() {
    for series in ["6.1", "6.12"] {
        let fixture = Fixture::new(series, "loop");
        let with_enums = fixture.shell(
            "forelink kmod explain \"$KERNEL/modules\" |
                 awk '/^\\// { name = $0 } /left to load/ && $(NF - 2) { print name }' |
                 sed 's|.*/||; s|\\.ko.*||' | xargs",
        );
        let common = fixture.shell("sed 's/#.*//' $TESTS/kmod/*-modules | xargs");
        behaves_as_stock(series, &format!("{MODULES} {} {}", with_enums.trim(), common.trim()));
    }
}

/// Prints the status of loading each module in /extra, and unloads it again.
const TRY_EACH: &str = "
    for file in /try/*.ko; do
        insmod $file 2>/dev/null && echo loaded $file && rmmod dummy || echo refused $file
    done
    dmesg | grep -e relocation -e BUG: -e Oops -e 'Call Trace'
    true";

/// Runs `arguments` on the stock `dummy` module, and offers the result to [`TRY_EACH`].
fn offer(fixture: &Fixture, name: &str, arguments: &str) {
    fixture.kmod(&format!("{arguments} --out {name} stock"));
    fixture.write(&format!("extra/try/{name}.ko"), fixture.read(fixture.find(name, "dummy")));
}

#[test]
fn a_module_that_was_preresolved_for_another_build_gets_the_right_addresses() {
    let fixture = Fixture::new("6.12", "dummy");
    // The module's init function calls this export.
    fixture.write_other_build("other", "register_netdevice");
    offer(&fixture, "default", "preresolve --kernel other --drop-signatures");
    offer(&fixture, "absolute", "preresolve --absolute --kernel other --drop-signatures");
    let log = fixture.try_each_module("vmlinuz", "");
    assert_contains(&log, "loaded /try/default.ko");
    assert_contains(&log, "loaded /try/absolute.ko");
    assert!(!["BUG:", "Oops", "Call Trace"].iter().any(|word| log.contains(word)), "{log}");
}

fn enforces_signatures(series: &str, key: &str, digest: &str) {
    let fixture = Fixture::new(series, "dummy");
    fixture.shell(&format!("$TESTS/kmod/trust-key vmlinuz {key} trusted"));
    fixture.shell("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -keyout x.pem -out x.crt");
    let sign = format!("--kernel trusted/kernel --sign trusted/key.pem trusted/cert.der {digest}");
    offer(&fixture, "signed", &format!("preresolve {sign}"));
    offer(&fixture, "stranger", "optimize --kernel vmlinuz --sign x.pem x.crt");
    offer(&fixture, "unsigned", "optimize --kernel vmlinuz --drop-signatures");
    let log = fixture.try_each_module("trusted/kernel", "module.sig_enforce=1");
    for line in ["loaded /try/signed", "refused /try/stranger", "refused /try/unsigned"] {
        assert_contains(&log, line);
    }
}

#[test]
fn rsa_signatures_pass_enforcement_on_6_1() {
    enforces_signatures("6.1", "rsa", "");
}

#[test]
fn rsa_signatures_pass_enforcement_on_6_12() {
    enforces_signatures("6.12", "rsa", "--digest sha512");
}

#[test]
#[ignore = "Debian's newest kernel changes every week; run it after changing how modules are signed"]
fn rsa_signatures_pass_enforcement_on_the_newest_kernel() {
    enforces_signatures("newest", "rsa", "");
}

#[test]
fn ecdsa_signatures_pass_enforcement_on_6_12() {
    enforces_signatures("6.12", "p384", "");
}
