//! Spells an order for each linker.
//!
//! lld takes symbols. The others take sections, whose names have to be guessed from the symbols,
//! since linking discards them. A guess that names no section is ignored.

use std::collections::HashSet;

use crate::Function;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Linker {
    Bfd,
    Gold,
    Lld,
    /// mold takes no order, so this is a script for a `ld -r` that runs before it.
    Mold,
}

/// The start-up files, which every run calls, are built without -ffunction-sections.
const START_FILES: &str = "    *crt1.o(.text)\n    *crti.o(.text)\n    *crtbegin*.o(.text)\n";

pub fn emit(order: &[Function], linker: Linker) -> String {
    let spell = |function: &Function| match linker {
        Linker::Lld => function.names.iter().filter(|it| fits_a_line(it)).cloned().collect(),
        _ => sections(function),
    };
    let spellings: Vec<Vec<String>> = order.iter().map(spell).collect();
    let mut seen = HashSet::with_capacity(spellings.iter().map(Vec::len).sum());
    let mut text = String::new();
    for entries in &spellings {
        let entries: Vec<_> =
            entries.iter().map(String::as_str).filter(|&it| seen.insert(it)).collect();
        if entries.is_empty() {
            continue;
        }
        text += &match linker {
            Linker::Lld | Linker::Gold => entries.join("\n") + "\n",
            // One statement for each function: within one, sections keep their input order.
            Linker::Bfd | Linker::Mold => format!("    *(\"{}\")\n", entries.join("\" \"")),
        };
    }
    let script = |start| format!("SECTIONS {{\n  .text.ordered : {{\n{start}{text}  }}\n}}");
    match linker {
        Linker::Lld => text,
        // Clang keeps static initializers in plain `.text.startup`, which gold stops gathering
        // once it is given an order.
        Linker::Gold => text + ".text.startup\n",
        Linker::Bfd => script(START_FILES) + " INSERT BEFORE .text;\n",
        // `ld -r` otherwise leaves alone the COMDAT groups that hold inline functions and templates.
        Linker::Mold => format!("FORCE_GROUP_ALLOCATION\n{}\n", script("")),
    }
}

/// Patterns for the sections that may hold `function`.
fn sections(function: &Function) -> Vec<String> {
    let mut patterns = Vec::new();
    for name in &function.names {
        // The `unlikely` section of a split function holds its cold part, not the function.
        let (name, kinds): (_, &[_]) = match name.strip_suffix(".cold") {
            Some(whole) => (whole, &["unlikely.", "split."]),
            None if function.split => (name, &["", "startup.", "hot.", "exit."]),
            None => (name, &["", "startup.", "hot.", "exit.", "unlikely."]),
        };
        // Neither linker has escapes, and even quoted names are patterns. `?` matches the character.
        let special = |it: char| it.is_ascii_control() || " \"*?[]\\\u{fffd}".contains(it);
        let name = name.replace(special, "?");
        patterns.extend(kinds.iter().map(|kind| format!(".text.{kind}{name}")));
    }
    patterns
}

/// lld trims each line, and takes `#` for a comment.
fn fits_a_line(name: &str) -> bool {
    !name.is_empty()
        && name.trim() == name
        && !name.starts_with('#')
        && !name.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn function(name: &str, split: bool) -> Function {
        Function { names: vec![name.into()], split, ..Function::default() }
    }

    #[test]
    fn a_cold_part_moves_only_when_it_ran() {
        let hot = emit(&[function("f.part.0", true)], Linker::Gold);
        assert!(hot.starts_with(".text.f.part.0\n") && !hot.contains("unlikely"));
        assert!(emit(&[function("f.cold", false)], Linker::Gold).starts_with(".text.unlikely.f\n"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn no_name_escapes_its_quotes_or_its_line(name in "[a\"*?\\[\\]\\\\ \n\r\0#;(){}/é]{1,12}") {
            let shape = |name, linker| {
                let mut text = emit(&[function(name, false)], linker);
                text.retain(|it| "\"\n*[\\".contains(it));
                text
            };
            for linker in [Linker::Bfd, Linker::Gold, Linker::Mold] {
                prop_assert_eq!(shape(&name, linker), shape("plain", linker));
            }
            let listed = emit(&[function(&name, false)], Linker::Lld);
            prop_assert!(listed.is_empty() || listed.lines().eq([&name]));
        }
    }
}
