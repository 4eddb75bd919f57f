//! Explains why a link is not ordered, from the marks that compilers and linkers leave in a file.
//!
//! Linking discards input sections and options, so where two causes look alike, both are named.

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::symbols::{Elf, Section};
use crate::{Binary, Linker};

const FUNCTION_SECTIONS: &str = "Each function needs its own section: compile every object and \
                                 static library with -ffunction-sections.";

#[derive(Clone, Copy, Default)]
pub(crate) struct Toolchain {
    /// `None` for GNU ld, which leaves no mark.
    pub linker: Option<Linker>,
    has_clang: bool,
    has_rustc: bool,
    has_gcc_lto: bool,
    /// Whether the linker read the script from `order emit --linker bfd`.
    has_ordered_section: bool,
}

impl Toolchain {
    /// `elf` is the file that has the symbol table.
    pub(crate) fn detect(elf: &Elf) -> Toolchain {
        let comment = elf.section_by_name(".comment").and_then(|section| section.data().ok());
        let comment = String::from_utf8_lossy(comment.unwrap_or_default());
        let has_comment = |words: &[&str]| {
            comment.split('\0').any(|line| words.iter().all(|word| line.contains(word)))
        };
        let linkers = [
            (Linker::Lld, has_comment(&["Linker: ", "LLD"])),
            (Linker::Mold, has_comment(&["mold ", "compatible with"])),
            (Linker::Gold, elf.section_by_name(".note.gnu.gold-version").is_some()),
        ];
        let count_sources = |name: &[u8]| {
            elf.symbols()
                .filter(|it| it.kind() == SymbolKind::File && it.name_bytes() == Ok(name))
                .count()
        };
        Toolchain {
            linker: linkers.into_iter().find(|it| it.1).map(|it| it.0),
            has_clang: has_comment(&["clang version"]),
            has_rustc: has_comment(&["rustc version"]),
            // GNU ld drops the name `<artificial>`, and adds one unnamed source of its own.
            has_gcc_lto: count_sources(b"<artificial>") > 0 || count_sources(b"") > 1,
            has_ordered_section: elf.section_by_name(".text.ordered").is_some(),
        }
    }
}

/// What the comparison of the recording with the file has shown.
pub(crate) struct Evidence {
    /// Hot functions that have none of their recorded names.
    pub renamed_count: usize,
    /// Hot functions that have a recorded name and a new one.
    pub folded_count: usize,
    pub is_partly_ordered: bool,
}

/// Returns one sentence or two for each possible cause, with its fix.
pub(crate) fn diagnose_link(binary: &Binary, evidence: &Evidence) -> Vec<String> {
    let toolchain = binary.toolchain;
    let linker = toolchain.linker.unwrap_or(Linker::Bfd);
    let mut advice = Vec::new();
    if evidence.renamed_count > 0 {
        advice.push(format!(
            "{} hot functions have other names than in the recording. Give `forelink order emit` \
             the option --for with this build, or record again.",
            evidence.renamed_count
        ));
    }
    if evidence.folded_count > 0 && linker != Linker::Lld {
        advice.push(format!(
            "Identical code folding (--icf) has merged {} hot functions into others, whose \
             sections the ordering file may not name. Give `forelink order emit` the option --for \
             with this build, or record this build.",
            evidence.folded_count
        ));
    }
    let is_script_effective = binary
        .functions
        .iter()
        .filter(|it| it.section == Section::Ordered && it.is_movable())
        .count()
        > 1;
    if evidence.is_partly_ordered || is_script_effective {
        advice.push(
            "If the ordering file comes from other recordings, emit it again from these.".into(),
        );
    } else if !toolchain.has_ordered_section {
        advice.push(describe_missing_file(linker).into());
    }
    advice.extend(describe_section_flags(toolchain, linker));
    advice
}

fn describe_missing_file(linker: Linker) -> &'static str {
    match linker {
        Linker::Bfd => {
            "GNU ld was not given the ordering file. Link with -Wl,-T,FILE, where FILE comes from \
             `forelink order emit --linker bfd`."
        }
        Linker::Gold => {
            "gold needs -Wl,--section-ordering-file,FILE, where FILE comes from `forelink order \
             emit --linker gold`."
        }
        Linker::Lld => {
            "lld needs -Wl,--symbol-ordering-file,FILE, where FILE comes from `forelink order emit \
             --linker lld`."
        }
        Linker::Mold => {
            "mold takes no order. First merge the objects with `ld -r -T FILE`, where FILE comes \
             from `forelink order emit --linker mold`."
        }
    }
}

fn describe_section_flags(toolchain: Toolchain, linker: Linker) -> Option<String> {
    let lto_flag = "with -flto, GCC generates code at link time, so the link command needs \
                    -ffunction-sections too";
    let unique_names = " Do not use -fno-unique-section-names: this linker selects sections by \
                        name. Add -funique-section-names, or link with lld.";
    Some(match toolchain {
        Toolchain { has_gcc_lto: true, .. } if linker == Linker::Mold => format!(
            "This build uses LTO: {lto_flag}. mold cannot order that code; link with -fuse-ld=bfd."
        ),
        Toolchain { has_gcc_lto: true, .. } => format!("This build uses LTO: {lto_flag}."),
        // Clang's LTO leaves no reliable mark.
        Toolchain { has_clang: true, .. } if linker == Linker::Mold => format!(
            "{FUNCTION_SECTIONS}{unique_names} With -flto, link with lld too: `ld -r` cannot merge \
             bitcode."
        ),
        // rustc gives each function a section by default.
        Toolchain { has_rustc: true, has_clang: false, .. } => return None,
        _ => format!(
            "{FUNCTION_SECTIONS}{}",
            if toolchain.has_clang && linker != Linker::Lld { unique_names } else { "" }
        ),
    })
}
