//! `forelink kmod hash`, with the patch series' own reader as the oracle. No kernel is built here;
//! `kernel/guest/check` does that.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use forelink_kmod::hash::{self, Bindings, EXPORTS_SECTION, IMPORTS_SECTION, Method};
use forelink_kmod::{Kernel, Module};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

static DEBIAN: LazyLock<PathBuf> = LazyLock::new(|| {
    succeed(Command::new(format!("{PROJECT}/tests/guest/kernel")).arg("6.12")).trim().into()
});

/// Debian's vmlinux, with one section renamed to be the space that the patches reserve.
static VMLINUX: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut file = Kernel::open(&DEBIAN.join("vmlinuz")).unwrap().vmlinux().to_vec();
    let name = file.windows(12).rposition(|bytes| bytes == b".orc_unwind\0").unwrap();
    file[name..name + 11].copy_from_slice(b"__ksymhash\0");
    file
});

static READERS: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
    [build_reader("patches", &[]), build_reader("patches-7.3", &["-DHAS_FLAGS_TABLE"])]
});

/// Compiles reader.c around the symhash.c in `kernel/{series}`, with the sanitizers on.
fn build_reader(series: &str, defines: &[&str]) -> PathBuf {
    let source = TempDir::new().unwrap();
    let patches = fs::read_dir(format!("{PROJECT}/kernel/{series}")).unwrap();
    let mut patches: Vec<PathBuf> = patches.map(|entry| entry.unwrap().path()).collect();
    patches.sort();
    let file = "kernel/module/symhash.c";
    let only = format!("--include={file}");
    succeed(Command::new("git").current_dir(&source).args(["apply", &only]).args(patches));
    let file = source.path().join(file);
    let code = fs::read_to_string(&file).unwrap();
    fs::write(file, code.replace("#include <linux/", "// ")).unwrap();

    let here = format!("{PROJECT}/tests/kernel_patch");
    let reader = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("symhash-reader-{series}"));
    let mut gcc = Command::new("gcc");
    // Where a kernel randomizes more bits, a PIE can land in the range that gcc 12's sanitizer needs.
    gcc.arg("-no-pie").args(defines);
    gcc.args(["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover", "-I", &here, "-I"]);
    succeed(gcc.arg(source.path()).arg(format!("{here}/reader.c")).arg("-o").arg(&reader));
    reader
}

/// Runs the reader of each series on pairs of names and a table: the exports, then optionally the
/// imports. Returns the output, on which the readers must agree.
fn read(exporter: &str, tables: &[(&[String], &[u8])]) -> String {
    let directory = TempDir::new().unwrap();
    let mut arguments = vec![exporter.to_owned()];
    for (index, (names, table)) in tables.iter().enumerate() {
        let files = [format!("names{index}"), format!("table{index}")];
        fs::write(directory.path().join(&files[0]), names.join("\n")).unwrap();
        fs::write(directory.path().join(&files[1]), table).unwrap();
        arguments.extend(files);
    }
    let [output, other_output] = READERS.each_ref().map(|reader| {
        let mut command = Command::new(reader);
        command.current_dir(&directory).env("ASAN_OPTIONS", "detect_leaks=0");
        succeed(command.args(&arguments))
    });
    assert_eq!(output, other_output);
    output
}

/// A directory with `vmlinux`, and fat and vfat in `in/`, compressed and signed as Debian ships them.
struct Build(TempDir);

impl Build {
    fn new() -> Self {
        let build = Self(TempDir::new().unwrap());
        fs::write(build.path("vmlinux"), &*VMLINUX).unwrap();
        fs::create_dir(build.path("in")).unwrap();
        for name in ["fat.ko.xz", "vfat.ko.xz"] {
            fs::copy(DEBIAN.join("modules/kernel/fs/fat").join(name), build.path("in").join(name))
                .unwrap();
        }
        build
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn kmod(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_forelink"));
        command.current_dir(&self.0).arg("kmod").args(arguments.split(' '));
        command
    }

    fn hash(&self, arguments: &str) -> Command {
        self.kmod(&format!("hash {arguments}"))
    }

    /// Writes the kernel `name`, which has the markers and `more` among its dropped exports.
    fn with_markers(&self, name: &str, more: &[&str]) {
        let mut section = Vec::new();
        for name in ["__module_preresolved", "__module_preresolved_gpl"].iter().chain(more) {
            let flags = [u8::from(name.ends_with("_gpl")), 1];
            section.extend([&[0xff; 12][..], &flags, name.as_bytes(), b"\0\0"].concat());
        }
        fs::write(self.path("dropped"), section).unwrap();
        let arguments = ["--add-section", ".ksymtab_dropped=dropped", "vmlinux", name];
        succeed(Command::new("objcopy").current_dir(&self.0).args(arguments));
    }

    fn refuses(&self, arguments: &str, cause: &str) {
        let output = self.hash(arguments).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{arguments}: {message}");
        assert!(!self.path("out").exists());
    }

    fn section(&self, module: &str, name: &str) -> Vec<u8> {
        Module::open(&self.path(module)).unwrap().section(name).unwrap().bytes().to_vec()
    }

    fn nm(&self, arguments: &[&str]) -> Vec<String> {
        let listing = succeed(Command::new("nm").current_dir(&self.0).args(arguments));
        listing.lines().map(str::to_owned).collect()
    }
}

#[test]
fn the_kernel_finds_every_export_of_a_filled_vmlinux_and_nothing_else_changes() {
    let build = Build::new();
    for method in Method::ALL {
        let arguments = format!("--kernel vmlinux --fill --json --method {}", method.name());
        let report: serde_json::Value =
            serde_json::from_str(&succeed(&mut build.hash(&arguments))).unwrap();
        let kernel = Kernel::open(&build.path("vmlinux")).unwrap();
        let exports = kernel.exports().unwrap().all();
        let names: Vec<String> = exports.iter().map(|export| export.name.clone()).collect();
        assert!(names.len() > 10_000 && report["exports"] == names.len());

        let reserved_range = kernel.section("__ksymhash").unwrap().file_range.clone();
        let size = report["bytes"].as_u64().unwrap() as usize;
        read("any", &[(&names, &kernel.vmlinux()[reserved_range.clone()][..size])]);
        assert_eq!(hash::kernel_method(&kernel).unwrap(), method);
        assert!(kernel.vmlinux()[..reserved_range.start] == VMLINUX[..reserved_range.start]);
        assert!(kernel.vmlinux()[reserved_range.end..] == VMLINUX[reserved_range.end..]);
    }
}

#[test]
fn the_kernel_binds_one_module_to_another() {
    let build = Build::new();
    for method in Method::ALL.map(Method::name) {
        let arguments =
            format!("--kernel vmlinux --drop-signatures --method {method} --out {method}");
        succeed(build.hash(&arguments).arg("in"));
        let [fat, vfat] = ["fat", "vfat"].map(|name| format!("{method}/{name}.ko"));
        // All of fat's exports are GPL-only, so they are one table in the order of their names.
        let listing = build.nm(&["-j", "-n", &fat]);
        let exports = listing.iter().filter_map(|name| name.strip_prefix("__ksymtab_"));
        let exports: Vec<String> = exports.map(str::to_owned).collect();
        let imports = build.nm(&["-j", "-p", "-u", &vfat]);
        let shared = imports.iter().filter(|name| exports.contains(name)).count();
        assert!(shared > 10);

        let export_table = build.section(&fat, EXPORTS_SECTION);
        let import_table = build.section(&vfat, IMPORTS_SECTION);
        let tables = [(&exports[..], &export_table[..]), (&imports, &import_table)];
        assert_eq!(read("fat", &tables), shared.to_string());
        assert_eq!(read("other", &tables), "0");

        let module = Module::open(&build.path(&vfat)).unwrap();
        let versions: Vec<&str> = module.versions().map(|(name, _)| name).collect();
        for (name, entry) in imports.iter().zip(import_table[16..].chunks(16)) {
            assert_eq!(versions[usize::from(u16::from_le_bytes([entry[14], entry[15]]))], name);
        }
    }
}

#[test]
fn modules_follow_the_kernels_method_and_a_second_run_replaces_the_tables() {
    let build = Build::new();
    let first = "--kernel vmlinux --drop-signatures --no-direct-binding --out first in";
    assert!(succeed(&mut build.hash(first)).contains("bound directly: 0\n"));
    succeed(&mut build.hash("--kernel vmlinux --fill --method Perfect"));
    succeed(&mut build.hash("--kernel vmlinux --out second first"));
    succeed(&mut build.hash("--kernel vmlinux --drop-signatures --out once in"));
    let table = build.section("second/fat.ko", EXPORTS_SECTION);
    assert_eq!(Method::of_table(&table), Some(Method::Perfect));
    let [twice, once] = ["second/fat.ko", "once/fat.ko"].map(|f| fs::read(build.path(f)).unwrap());
    assert!(twice == once);
    let explanation = succeed(&mut build.kmod("explain once/vfat.ko"));
    assert!(explanation.contains("hash tables  perfect"), "{explanation}");
}

#[test]
fn preresolving_for_a_patched_kernel_leaves_only_a_marker_to_look_up() {
    let build = Build::new();
    build.with_markers("patched", &[]);
    succeed(&mut build.kmod("preresolve --kernel patched --drop-signatures --out tied in"));
    // Image builders strip modules, and the marker has to survive that.
    succeed(Command::new("strip").arg("--strip-unneeded").arg(build.path("tied/fat.ko")));
    assert_eq!(build.nm(&["-j", "-u", "tied/fat.ko"]), ["__module_preresolved_gpl"]);
    let kernel = Kernel::open(&build.path("patched")).unwrap();
    let symbols = build.nm(&["tied/fat.ko"]);
    for name in ["kfree", "const_pcpu_hot"] {
        let address = kernel.exports().unwrap().get(name).unwrap().address;
        assert!(symbols.contains(&format!("{address:016x} A {name}")), "{name}");
    }

    build.with_markers("clashing", &["fat_attach"]);
    let mut preresolve = build.kmod("preresolve --kernel clashing --drop-signatures --out out in");
    let message = String::from_utf8(preresolve.output().unwrap().stderr).unwrap();
    assert!(message.contains("it exports fat_attach, which the kernel exports too"), "{message}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let build = Build::new();
    std::os::unix::fs::symlink(DEBIAN.join("vmlinuz"), build.path("unpatched")).unwrap();
    build.refuses("--kernel unpatched --drop-signatures --out out in", "CONFIG_MODULE_SYMHASH");
    build.refuses("--kernel vmlinux --out out in", "signed");
    build.refuses("--kernel vmlinux --fill --method md5", "simple, sysv, gnu and perfect");
    build.refuses("--kernel vmlinux --fill --out out in", "cannot be used with");
    build.refuses("--kernel vmlinux in", "--out");
    succeed(Command::new("gzip").args(["-1", "--keep"]).arg(build.path("vmlinux")));
    build.refuses("--kernel vmlinux.gz --fill", "vmlinux.gz: it is compressed");

    let mut module = Module::open(&build.path("in/fat.ko.xz")).unwrap();
    let table = module.section_index("__ksymtab_gpl").unwrap();
    module.set_relocations(table, Vec::new());
    fs::write(build.path("in/broken.ko"), module.to_bytes()).unwrap();
    let cause = "broken.ko: its __ksymtab_gpl section is damaged";
    build.refuses("--kernel vmlinux --drop-signatures --out out in", cause);
}

#[test]
fn names_with_one_hash_value_are_told_apart() {
    // Each pair has one GNU hash or one SysV hash.
    let names = ["aaz", "abY", "aq", "ba"].map(str::to_owned);
    assert_eq!(Method::Gnu.hash(&names[0]), Method::Gnu.hash(&names[1]));
    assert_eq!(Method::Sysv.hash(&names[2]), Method::Sysv.hash(&names[3]));
    for method in Method::ALL {
        read("any", &[(&names, &method.table(&names).unwrap())]);
    }
}

#[test]
fn every_table_fits_the_room_that_the_kernel_reserves() {
    for count in (1..300).chain([4100, 8196, 100_000]) {
        let names: Vec<String> = (0..count).map(|number| format!("symbol_{number}")).collect();
        for method in Method::ALL {
            assert!(method.table(&names).unwrap().len() <= 12 * count + 64, "{method:?}, {count}");
        }
    }
}

static FAT: LazyLock<Module> =
    LazyLock::new(|| Module::open(&DEBIAN.join("modules/kernel/fs/fat/fat.ko.xz")).unwrap());

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 30,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_kernel_reads_any_set_of_names(
        names in prop::collection::btree_set("[a-c_]{1,6}|[a-z0-9_]{20,80}", 1..120),
    ) {
        let names: Vec<String> = names.into_iter().collect();
        for method in Method::ALL {
            read("any", &[(&names, &method.table(&names).unwrap())]);
        }
    }

    #[test]
    fn a_name_that_points_anywhere_is_read_or_reported(entry in 0..10usize, addend: i64, shift in 0..64) {
        let mut module = FAT.clone();
        let table = module.section_index(".rela__ksymtab_gpl").unwrap();
        let mut relocations = module.sections[table].relocations_mut().iter_mut();
        relocations.find(|r| r.offset == entry as u64 * 12 + 4).unwrap().addend = addend >> shift;
        match hash::add_tables(&mut module, Method::Gnu, &Bindings::default()) {
            Ok(hashed) => assert_eq!(hashed.exports, hash::module_exports(&FAT).unwrap().len()),
            Err(error) => assert!(error.to_string().contains("__ksymtab_gpl section is damaged")),
        }
    }
}
