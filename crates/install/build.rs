//! Builds the runtime, which needs its own profile and linker script, for `image.rs` to embed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use forelink_format::{Settings, elf};

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let crates = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let (target, output_directory) =
        (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("runtime"));
    let (assembly, image) =
        (output_directory.join("runtime.s"), output_directory.join("runtime.so"));

    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(crates.join("runtime"));
    cargo.args([
        "rustc",
        "--profile=runtime",
        "--features=image",
        "--crate-type=staticlib",
        "--target",
        &target,
    ]);
    cargo
        .arg("--target-dir")
        .arg(&output_directory)
        .arg("--")
        .arg(format!("--emit=asm={}", assembly.display()));
    // The user's flags could select instructions or instrumentation that cannot run here.
    // On aarch64, a jump table's targets would need landing pads.
    let is_aarch64 = variable("CARGO_CFG_TARGET_ARCH") == "aarch64";
    let flags = if is_aarch64 { "-Cjump-tables=no" } else { "" };
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags).env_remove("RUSTC_WORKSPACE_WRAPPER");
    run(&mut cargo);
    let text = fs::read_to_string(&assembly).expect("it was just written");
    // Code from `core` brings line numbers, in a form that not every assembler takes.
    let is_code = |line: &&str| !line.starts_with("\t.file\t") && !line.starts_with("\t.loc\t");
    let text: String = text.split_inclusive('\n').filter(is_code).collect();
    let assembly = output_directory.join("image.s");
    fs::write(&assembly, if is_aarch64 { with_landing_pads(&text) } else { text })
        .expect("OUT_DIR is writable");

    // rustc's own object code calls `memcpy` through a table that nobody would fill in. The
    // system's assembler lets the linker make those calls direct.
    let mut link = Command::new(env::var("RUSTC_LINKER").unwrap_or("cc".into()));
    link.args(["-shared", "-nostdlib", "-T"]).arg(crates.join("runtime/image.ld"));
    link.arg("-Wl,-e,forelink_start,-init=forelink_init,-z,defs,--gc-sections,--hash-style=gnu,--build-id=none");
    run(link.arg(&assembly).arg("-o").arg(&image));

    let bytes = fs::read(&image).expect("it was just linked");
    assert!(!has_relocations(&bytes), "{} needs relocating; see `readelf -r`", image.display());
    println!("cargo::rustc-env=FORELINK_RUNTIME={}", image.display());
    let position = Settings::position(&bytes).expect("it holds its settings");
    let (_, digest) = Settings::split(&bytes, position).expect("they are whole");
    let code = elf::headers(&bytes).expect("it is ELF").1[0].file_size as usize;
    let launch = u32::from_le_bytes(*bytes[..code].last_chunk().expect("image.ld put it there"));
    let facts = format!(
        "const DIGEST: u64 = {digest};
        pub(crate) const SETTINGS_POSITION: usize = {position};
        const LAUNCH: usize = {launch};
        const SIZE: usize = {};",
        bytes.len()
    );
    fs::write(output_directory.join("facts.rs"), facts).expect("OUT_DIR is writable");
    for part in ["format", "check", "runtime", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", crates.join(part).display());
    }
}

/// Starts each function with `bti jc`, which stable rustc has no option for. Where ld.so is guarded
/// by BTI, so is the runtime in its copy, and ld.so calls the runtime's hooks through pointers.
fn with_landing_pads(assembly: &str) -> String {
    let (mut padded, mut function) = (String::new(), None);
    for line in assembly.lines() {
        padded.extend([line, "\n"]);
        if let Some(declared) = line.trim().strip_prefix(".type") {
            function = declared.trim().strip_suffix(",@function");
        } else if function.is_some() && line.strip_suffix(':') == function {
            padded.push_str("\tbti jc\n");
        }
    }
    padded
}

fn run(command: &mut Command) {
    assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
}

fn has_relocations(image: &[u8]) -> bool {
    use zerocopy::FromBytes;
    let dynamic = elf::find(elf::headers(image).expect("it is ELF").1, elf::PT_DYNAMIC)
        .expect("it is a library");
    let entries = <[elf::Dynamic]>::ref_from_bytes(
        &image[dynamic.offset as usize..dynamic.file_end() as usize],
    );
    let entries = entries.expect("they are whole");
    [elf::DT_RELA, elf::DT_JMPREL, elf::DT_RELR]
        .iter()
        .any(|&tag| elf::dynamic_value(entries, tag).is_some())
}
