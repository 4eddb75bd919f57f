//! Links forelink statically, so that it can repair a system whose loader is gone and so that
//! `LD_AUDIT` does not apply to it.
//!
//! The usual switch, `crt-static`, lives in Cargo's configuration, which `cargo install` does not
//! read. So each shared library that std asks for is shadowed by a linker script naming archives.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let everything = "GROUP(-l:libc.a -l:libm.a -l:libgcc_eh.a -l:libgcc.a)";
    for library in ["c", "m", "gcc_s"] {
        fs::write(output_directory.join(format!("lib{library}.so")), everything)
            .expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{}", output_directory.display());
    // Relocating itself would be a quarter of what `forelink run` costs.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    println!("cargo::rustc-link-arg-bins=-static");
    // See src/launcher.rs.
    println!("cargo::rustc-link-arg-bins=-Wl,--entry=forelink_entry");
    println!("cargo::rustc-link-arg-bins=-Wl,--wrap=__tunables_init");
    println!("cargo::rerun-if-changed=build.rs");
}
