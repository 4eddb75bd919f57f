//! Names the processor or libc of a root that forelink cannot work on.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use forelink_check::arch::ELF_MACHINE;
use forelink_check::system::interpreter;
use forelink_format::elf::MAGIC;

const LOADER_DIRECTORIES: [&str; 5] = ["/lib", "/lib64", "/lib32", "/usr/lib", "/system/bin"];
const PROGRAMS: [&str; 3] = ["/bin/sh", "/bin/busybox", "/sbin/init"];
/// The start of a loader's name, and its libc.
const OTHER_LOADERS: [(&str, &str); 4] = [
    ("ld-musl", "musl"),
    ("ld-uClibc", "uClibc"),
    ("ld64-uClibc", "uClibc"),
    ("linker", "Android's bionic"),
];
const PROCESSORS: [(u16, &str); 12] = [
    (3, "x86"),
    (4, "m68k"),
    (8, "MIPS"),
    (20, "PowerPC"),
    (21, "PowerPC"),
    (22, "s390"),
    (40, "Arm"),
    (43, "SPARC"),
    (62, "x86-64"),
    (183, "aarch64"),
    (243, "RISC-V"),
    (258, "LoongArch"),
];

/// Fails if the entered root has no glibc loader for this processor, and shows what it is for.
pub fn ensure_supported_root() -> Result<()> {
    if Path::new(interpreter()).is_symlink() || Path::new(interpreter()).exists() {
        return Ok(());
    }
    let entries = LOADER_DIRECTORIES.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut loaders: Vec<PathBuf> = entries.filter(is_loader).map(|entry| entry.path()).collect();
    loaders.sort();
    for path in loaders.iter().map(PathBuf::as_path).chain(PROGRAMS.map(Path::new)) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let libc = OTHER_LOADERS.iter().find(|(prefix, _)| name.starts_with(prefix));
        let libc = libc.map(|(_, libc)| format!("uses {libc}"));
        let causes: Vec<_> = describe_other_processor(path).into_iter().chain(libc).collect();
        if !causes.is_empty() {
            bail!(
                "it {} ({}), which is unsupported. forelink prepares glibc systems: x86-64 ones \
                 on x86-64, and aarch64 ones on x86-64 or aarch64",
                causes.join(" and "),
                path.display()
            );
        }
    }
    Ok(())
}

fn is_loader(entry: &fs::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    (name.starts_with("ld") && name.contains(".so")) || ["linker", "linker64"].contains(&&*name)
}

/// Returns `None` unless `path` is an ELF file for another processor.
fn describe_other_processor(path: &Path) -> Option<String> {
    let mut header = [0; 20];
    path.is_file().then(|| File::open(path))?.ok()?.read_exact(&mut header).ok()?;
    let [.., first, second] = header;
    let (bit_count, is_big_endian) = (32 * u32::from(header[4]), header[5] == 2);
    let machine = u16::from_le_bytes(if is_big_endian { [second, first] } else { [first, second] });
    if !header.starts_with(&MAGIC)
        || (machine, bit_count, is_big_endian) == (ELF_MACHINE, 64, false)
    {
        return None;
    }
    let name = PROCESSORS.iter().find(|&&(known, _)| known == machine);
    let name = name.map_or(format!("ELF machine {machine}"), |(_, name)| name.to_string());
    let byte_order = if is_big_endian { " big-endian" } else { "" };
    Some(format!("is for another processor, {bit_count}-bit{byte_order} {name}"))
}
