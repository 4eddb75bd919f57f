//! Ifunc resolvers from outside glibc. They returned markers while recording, and run for real at
//! each restore.

use std::collections::HashSet;

use anyhow::Result;
use forelink_format::elf::{DT_JMPREL, DT_RELA, PT_GNU_RELRO, PT_TLS, Relocation, loads};
use forelink_format::snapshot::{Resolver, SnapshotDraft};
use forelink_format::{Extent, Region};

use super::model::Model;
use crate::inputs::Inputs;
use crate::record::{RESOLVER_STRIDE, Recording, Source};
use crate::{arch, decline};

/// Takes the markers out of the model, and lists the resolvers with their slots.
pub fn defer(model: &mut Model, recording: &Recording, inputs: &Inputs) -> Result<()> {
    let mut marked: Vec<_> =
        model.words.extract_if(.., |word| word.target.region == Region::Resolved).collect();
    marked.sort_by_key(|word| word.target.offset as i64);
    let is_whole = marked.len() == recording.resolvers.len();
    for ((index, &function), word) in (0..).zip(&recording.resolvers).zip(marked) {
        let addend = word.target.offset.wrapping_sub(index * RESOLVER_STRIDE) as i64;
        if addend.unsigned_abs() < RESOLVER_STRIDE / 2 {
            model.resolvers.push(Resolver { function, slot: word.place, addend });
        }
    }
    if !is_whole || model.resolvers.len() != recording.resolvers.len() {
        decline!("the loader calls into a library for more than the result of an ifunc resolver");
    }
    if recording.resolvers.is_empty() {
        return Ok(());
    }
    let sources = recording.resolvers.iter().filter_map(|&function| recording.area(function));
    let owners: Vec<usize> = sources
        .filter_map(
            |area| if let Source::File { input, .. } = area.source { Some(input) } else { None },
        )
        .collect();
    // The copy would be made before the resolver has run, and not after.
    if let Some((input, _)) = copied_data(inputs, owners)?.first() {
        decline!(
            "it copies data from {}, which has ifunc resolvers",
            inputs.files[*input].path.display()
        );
    }
    Ok(())
}

/// A restore runs the resolvers when all objects are relocated, and ld.so runs them earlier. So
/// this declines a library with resolvers if it imports a symbol from an object that ld.so has not
/// relocated by then. The `model` must have its PLT slots bound.
pub fn check_relocation_order(model: &Model, recording: &Recording, inputs: &Inputs) -> Result<()> {
    let copied_names = get_copied_names(inputs)?;
    for &owner in recording.relocated_before_resolvers.keys() {
        let Some(elf) = &inputs.files[owner].elf else { continue };
        let tls =
            elf.segment(PT_TLS).map(|it| elf.read::<u8>(it.address, it.file_size)).transpose()?;
        // Whether ld.so copies the initial values before the resolvers run differs by version.
        if tls.is_some_and(|bytes| bytes.iter().any(|&byte| byte != 0)) {
            decline!(
                "{} has ifunc resolvers and initialized thread-local data",
                inputs.files[owner].path.display()
            );
        }
    }
    // The program is relocated last.
    for (&owner, relocated) in recording.relocated_before_resolvers.iter().filter(|it| *it.0 != 0) {
        let Some(elf) = &inputs.files[owner].elf else { continue };
        let symbols = elf.symbols()?;
        for relocation in [elf.table::<Relocation>(DT_RELA)?, elf.table(DT_JMPREL)?].concat() {
            let is_import =
                symbols.entries.get(relocation.symbol as usize).is_some_and(|it| it.section == 0);
            let name = symbols.name(relocation.symbol);
            let word = model.word_index(recording.objects[&owner].plus(relocation.address));
            let target = word.filter(|_| is_import).map(|index| model.words[index].target);
            let provider = target.and_then(|target| match recording.area(target)?.source {
                Source::File { input, .. } => Some(input),
                // A restore hides the program's copies from the resolvers.
                _ => (target.region == Region::Executable && !copied_names.contains(name))
                    .then_some(0),
            });
            if let Some(provider) = provider.filter(|it| *it != owner && !relocated.contains(it)) {
                decline!(
                    "{} has ifunc resolvers and takes {} from {}, which is relocated after them",
                    inputs.files[owner].path.display(),
                    name.escape_ascii(),
                    inputs.files[provider].path.display()
                );
            }
        }
    }
    Ok(())
}

/// The names of the symbols that the program has copy relocations for.
fn get_copied_names(inputs: &Inputs) -> Result<HashSet<Vec<u8>>> {
    let Some(program) = &inputs.files[0].elf else { return Ok(HashSet::new()) };
    let (symbols, relocations) = (program.symbols()?, program.table::<Relocation>(DT_RELA)?);
    let copies = relocations.iter().filter(|relocation| relocation.kind == arch::R_COPY);
    Ok(copies.map(|relocation| symbols.name(relocation.symbol).to_vec()).collect())
}

/// Lists the variables that the program copies, so that a restore can hide them from libraries'
/// resolvers. Constants are left out: their pages may be read-only by then.
pub fn list_copies(draft: &mut SnapshotDraft, inputs: &Inputs) -> Result<()> {
    let is_needed = draft.resolvers.iter().any(|it| { it.slot }.region == Region::Libraries);
    let Some(program) = inputs.files[0].elf.as_ref().filter(|_| is_needed) else { return Ok(()) };
    let symbols = program.symbols()?;
    for copy in program.table::<Relocation>(DT_RELA)?.iter().filter(|it| it.kind == arch::R_COPY) {
        let length = symbols.entries.get(copy.symbol as usize).map_or(0, |symbol| symbol.size);
        let end = copy.address.saturating_add(length);
        if !loads(&program.segments)
            .any(|it| it.is_writable() && it.address <= copy.address && end <= it.end())
        {
            decline!("it is a damaged ELF file: copied data lies outside its writable segments");
        }
        let relro = program.segment(PT_GNU_RELRO);
        if relro.is_some_and(|it| (it.address..it.end()).contains(&copy.address)) {
            continue;
        }
        draft.copies.push(Extent { offset: copy.address, length });
        draft.header.buffer_size += length;
    }
    Ok(())
}

/// The data in the given inputs that the program's copy relocations may take. Any definition of
/// the name counts, so nothing here has to know which one the loader chooses.
pub fn copied_data(inputs: &Inputs, mut candidates: Vec<usize>) -> Result<Vec<(usize, Extent)>> {
    let names = get_copied_names(inputs)?;
    candidates.sort();
    candidates.dedup();
    let mut copied = Vec::new();
    for index in candidates.into_iter().filter(|&index| index != 0 && !names.is_empty()) {
        let Some(library) = &inputs.files[index].elf else { continue };
        for (_, symbol) in
            library.symbols()?.definitions().filter(|(name, _)| names.contains(*name))
        {
            copied.push((index, library.extent(symbol.value, symbol.size).unwrap_or_default()));
        }
    }
    Ok(copied)
}
