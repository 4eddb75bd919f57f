//! A Debian kernel, some of its modules, and a scratch directory.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use forelink_kmod::tree::plain_name;
use forelink_kmod::{Module, Tree};
use tempfile::TempDir;

pub const FORELINK: &str = env!("CARGO_BIN_EXE_forelink");

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The output of a command that must succeed.
#[track_caller]
pub fn stdout(output: Output) -> String {
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

pub struct Fixture {
    /// What tests/guest/kernel fetched.
    pub kernel: PathBuf,
    pub release: String,
    directory: TempDir,
}

impl Fixture {
    /// The scratch directory starts with `vmlinuz`, and with `names` and what they need in `stock`.
    pub fn new(series: &str, names: &str) -> Self {
        let fetched = Command::new(repository("tests/guest/kernel")).arg(series).output().unwrap();
        let kernel = PathBuf::from(stdout(fetched).trim());
        let release = fs::read_to_string(kernel.join("release")).unwrap().trim().to_owned();
        let fixture = Self { kernel, release, directory: TempDir::new().unwrap() };
        fs::copy(fixture.kernel.join("vmlinuz"), fixture.path("vmlinuz")).unwrap();
        fixture.shell(&format!("$TESTS/kmod/select \"$KERNEL\" stock {names}"));
        fixture
    }

    /// Also has `vmlinux`, which is faster to read than `vmlinuz`.
    pub fn with_vmlinux(series: &str, names: &str) -> Self {
        let fixture = Self::new(series, names);
        let image = fixture.read("vmlinuz");
        let payload = forelink_kmod::arch::boot_payload(&image).unwrap().unwrap();
        fixture.write("payload", payload);
        fixture.shell("zstd -d <payload >vmlinux");
        fixture
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// A command in the scratch directory, with forelink first in its path.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let binaries = Path::new(FORELINK).parent().unwrap().display();
        let mut command = Command::new(program);
        command
            .current_dir(self.directory.path())
            .env("PATH", format!("{binaries}:{}:/usr/sbin", std::env::var("PATH").unwrap()))
            .env("TESTS", repository("tests"))
            .env("KERNEL", &self.kernel)
            .env("RELEASE", &self.release);
        command
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        stdout(self.command("bash").args(["-euo", "pipefail", "-c", script]).output().unwrap())
    }

    pub fn try_kmod(&self, arguments: &str) -> Output {
        self.command(FORELINK).arg("kmod").args(arguments.split_whitespace()).output().unwrap()
    }

    #[track_caller]
    pub fn kmod(&self, arguments: &str) -> String {
        stdout(self.try_kmod(arguments))
    }

    /// Rewriting into `refused` must fail, say `cause`, and leave nothing behind.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, cause: &str) -> String {
        let before = self.shell("ls -A");
        let output = self.try_kmod(&format!("{arguments} --out refused/tree"));
        let message = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert_contains(&message, cause);
        assert_eq!(self.shell("ls -A"), before);
        message
    }

    /// Where the module `name` is in the tree `directory`, relative to the scratch directory.
    pub fn find(&self, directory: &str, name: &str) -> String {
        let tree = Tree::scan(&self.path(directory)).unwrap();
        let is_it = |path: &&PathBuf| plain_name(path).unwrap().file_stem().unwrap() == name;
        format!("{directory}/{}", tree.modules().iter().find(is_it).unwrap().display())
    }

    pub fn module(&self, directory: &str, name: &str) -> Module {
        Module::open(&self.path(self.find(directory, name))).unwrap()
    }

    /// Writes `directory/name.ko`: the stock module, unsigned, after `edit`.
    pub fn edited(&self, directory: &str, name: &str, edit: impl FnOnce(&mut Module)) {
        let mut module = self.module("stock", name);
        edit(&mut module);
        self.write(&format!("{directory}/{name}.ko"), module.to_bytes());
    }

    /// Writes the uncompressed kernel to `name`, after `edit`.
    pub fn edited_kernel(
        &self,
        name: &str,
        edit: impl FnOnce(&forelink_kmod::Kernel, &mut Vec<u8>),
    ) {
        let kernel = forelink_kmod::Kernel::open(&self.path("vmlinuz")).unwrap();
        let mut vmlinux = kernel.vmlinux().to_vec();
        edit(&kernel, &mut vmlinux);
        self.write(name, vmlinux);
    }

    /// Writes the kernel `name`, which exports the markers of `CONFIG_MODULE_PRERESOLVED`.
    pub fn write_patched_kernel(&self, name: &str, base: &str) {
        let entries = [("__module_preresolved", 0), ("__module_preresolved_gpl", 1)]
            .map(|(name, gpl)| [&[0xff; 12][..], &[gpl, 1], name.as_bytes(), b"\0\0"].concat());
        self.write("markers", entries.concat());
        self.shell(&format!("objcopy --add-section .ksymtab_dropped=markers {base} {name}"));
    }

    /// Writes the kernel `name` as a rebuild might be: the same interfaces, but another build id, and
    /// the export `moved_export` 16 bytes further on.
    pub fn write_other_build(&self, name: &str, moved_export: &str) {
        self.edited_kernel(name, |kernel, vmlinux| {
            let tables = ["__ksymtab", "__ksymtab_gpl"].map(|name| kernel.section(name).unwrap());
            let entries = tables.iter().flat_map(|table| table.file_range.clone().step_by(12));
            for (at, export) in entries.zip(kernel.exports().unwrap().all()) {
                if export.name == moved_export {
                    let value = vmlinux[at..].first_chunk_mut().unwrap();
                    *value = (i32::from_le_bytes(*value) + 16).to_le_bytes();
                }
            }
            let build_id = &kernel.build_id().unwrap().0;
            replace(
                &mut vmlinux[kernel.section(".notes").unwrap().file_range.clone()],
                build_id,
                &[7; 20],
            );
        });
    }
}

/// Overwrites the first `old` in `data`.
#[track_caller]
pub fn replace(data: &mut [u8], old: &[u8], new: &[u8]) {
    let at = memchr::memmem::find(data, old).unwrap();
    data[at..at + new.len()].copy_from_slice(new);
}

pub fn section_bytes<'module>(module: &'module mut Module, name: &str) -> &'module mut Vec<u8> {
    let index = module.section_index(name).unwrap();
    match &mut module.sections[index].contents {
        forelink_kmod::module::Contents::Bytes(bytes) => bytes,
        _ => panic!("{name} holds no bytes"),
    }
}
