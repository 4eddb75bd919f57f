//! Finds recorded functions in another build.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};

use crate::{Binary, Function, Linker, MergedFunction};

/// `order` with the names that its functions have in `binary`. Those it lacks are left out.
pub fn respell(order: &[MergedFunction], binary: &Binary) -> Result<Vec<Function>> {
    let found = resolve(order, binary)?.0;
    Ok(found.into_iter().map(|index| binary.functions[index].function.clone()).collect())
}

/// The indexes in `binary` of the functions of `order`, and how many it does not have.
///
/// A name that matches nothing exactly matches every function that differs only by its hash.
pub(crate) fn resolve(order: &[MergedFunction], binary: &Binary) -> Result<(Vec<usize>, usize)> {
    let mut index: HashMap<Key, Vec<usize>> =
        order.iter().flat_map(|it| keys(&it.function)).map(|key| (key, Vec::new())).collect();
    for (at, located) in binary.functions.iter().enumerate() {
        for key in keys(&located.function) {
            index.get_mut(&key).into_iter().for_each(|matches| matches.push(at));
        }
    }
    index.retain(|_, matches| !matches.is_empty());
    let (mut found, mut seen, mut missing) = (Vec::new(), HashSet::new(), Vec::new());
    for merged in order {
        let key = keys(&merged.function).find(|key| index.contains_key(key));
        match key.and_then(|key| index.get_mut(&key)) {
            // Emptied, so that many instances of one generic do not each walk the same list.
            Some(matches) => found.extend(matches.drain(..).filter(|&at| seen.insert(at))),
            None => missing.push(merged),
        }
    }
    check_missing_functions(binary, &found, &missing)?;
    Ok((found, missing.len()))
}

/// Fails if the code of the `missing` functions may be anywhere in `binary`. Inlined functions are
/// harmless, since their callers are among those `found`. Under gold they can still fail the check,
/// because they cannot be told from static functions that lost their names to `--icf`.
fn check_missing_functions(
    binary: &Binary,
    found: &[usize],
    missing: &[&MergedFunction],
) -> Result<()> {
    /// A rebuild can lose this many names in any program.
    const TOLERATED_COUNT: usize = 8;
    let path = &binary.path;
    let found_count = found.iter().filter(|&&at| !binary.functions[at].is_start_file()).count();
    ensure!(found_count > 0, "{path} has none of the recorded functions");
    if missing.len() <= TOLERATED_COUNT {
        return Ok(());
    }
    let sources: HashSet<&String> =
        binary.functions.iter().filter_map(|it| it.function.source.as_ref()).collect();
    let missing_sources = || missing.iter().filter_map(|it| it.function.source.as_ref());
    ensure!(
        !sources.is_empty() || missing_sources().count() <= TOLERATED_COUNT,
        "{path} has no symbols for its static functions; use the file as it is before `strip -x`, \
         and do not link with -Wl,-x"
    );
    let lost_count = missing_sources().filter(|source| sources.contains(source)).count();
    ensure!(
        binary.toolchain.linker != Some(Linker::Gold)
            || lost_count <= found_count.max(TOLERATED_COUNT),
        "{path} lacks {lost_count} of the recorded static functions, which were inlined or lost \
         their names to gold's --icf; record this build"
    );
    let program_count = missing.iter().filter(|it| !it.is_from_library).count();
    ensure!(
        found_count > 1 || program_count <= TOLERATED_COUNT,
        "{path} has only one of the {} recorded functions; record this program",
        found_count + program_count
    );
    Ok(())
}

#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    AtPosition(&'a str, &'a str, [usize; 2]),
    InSource(&'a str, &'a str),
    Name(&'a str),
    Unhashed(String),
    Unnumbered(&'a str),
}

/// From the most to the least precise.
fn keys(function: &Function) -> impl Iterator<Item = Key<'_>> {
    let names = || function.names.iter().map(|name| without_module_hash(name));
    let at_position = names().filter_map(|name| {
        Some(Key::AtPosition(name, function.source.as_ref()?, function.position?))
    });
    let in_source = names().filter_map(|name| Some(Key::InSource(name, function.source.as_ref()?)));
    let unhashed = names().filter_map(without_rust_hash).map(Key::Unhashed);
    let unnumbered = names().map(without_lto_number).map(Key::Unnumbered);
    at_position.chain(in_source).chain(names().map(Key::Name)).chain(unhashed).chain(unnumbered)
}

/// ThinLTO adds `.llvm.NUMBER` to a static function that it exports to another module.
fn without_module_hash(name: &str) -> &str {
    name.split_once(".llvm.").map_or(name, |(stem, _)| stem)
}

/// GCC's LTO adds `.lto_priv.NUMBER` to static functions that share a name or cross a partition.
fn without_lto_number(name: &str) -> &str {
    name.split_once(".lto_priv.").map_or(name, |(stem, _)| stem)
}

/// Rust's legacy mangling has a hash for each function, and `v0` one for each crate.
fn without_rust_hash(name: &str) -> Option<String> {
    Some(format!("{:#}", rustc_demangle::try_demangle(name).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Symbols, symbols::Located, symbols::Section};

    fn function(name: &str) -> Function {
        let (name, source) = name.split_once(' ').map_or((name, None), |it| (it.0, Some(it.1)));
        Function { names: vec![name.into()], source: source.map(Into::into), ..Function::default() }
    }

    #[test]
    fn namesakes_go_by_source_and_changed_hashes_by_stem() {
        let linked = [
            "init a.c",
            "init b.c",
            "f.llvm.77",
            "_ZN1a1g17h0000000000000001E",
            "_ZN1a1g17h0000000000000002E",
            "_ZN1a1h17h0000000000000003E",
            "_RNvCs1234_1a1i",
        ];
        let located = |name| Located {
            function: function(name),
            offset: 0,
            size: 1,
            entry: Default::default(),
            section: Section::Text,
        };
        let functions = linked.map(located).into();
        let binary = Binary {
            path: String::new(),
            symbols: Symbols::Full,
            is_native: true,
            functions,
            toolchain: Default::default(),
        };
        let rebuilt = ["_ZN1a1h17hffffffffffffffffE", "_RNvCs567_1a1i"];
        let order = [rebuilt[0], linked[4], "gone", "init b.c", "f.llvm.12", rebuilt[1]];
        let order =
            order.map(|name| MergedFunction { function: function(name), is_from_library: false });
        assert_eq!(resolve(&order, &binary).unwrap(), (vec![5, 4, 1, 2, 6], 1));
    }
}
