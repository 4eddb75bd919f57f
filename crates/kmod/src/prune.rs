//! Dropping the symbols that nothing reads.
//!
//! For each traceable function, ftrace scans the module's whole symbol table, so loading takes time
//! in proportion to functions times symbols. Every function must keep its symbol, or ftrace takes it
//! for an overridden weak function and hides it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use object::elf;

use crate::module::{Module, Section, Symbol};

/// Holds the names of the dropped `__ksymtab_*` symbols, and is not loaded. BusyBox's depmod and
/// modprobe find a module's exports by searching the file's bytes for those names.
const EXPORT_NAMES: &str = ".forelink.exports";

/// Which names of private data and of bypassed trampolines stay.
pub enum DataNames<'a> {
    All,
    Only(HashSet<&'a str>),
}

/// Returns the number of symbols by which the table shrank.
pub fn prune(module: &mut Module, data: &DataNames) -> Result<usize> {
    let before = module.symbols.len();
    let mut keep: Vec<bool> = module.symbols.iter().map(|s| is_needed(module, s, data)).collect();

    for group in module.sections.iter().filter(|section| section.kind == elf::SHT_GROUP) {
        keep[group.info as usize] = true;
    }

    // A live patch tells symbols of one name apart by counting them, so they stay or go together.
    let kept =
        module.symbols.iter().zip(&keep).filter(|(symbol, keep)| **keep && !symbol.name.is_empty());
    let kept: HashSet<&str> = kept.map(|(symbol, _)| symbol.name.as_str()).collect();
    for (keep, symbol) in keep.iter_mut().zip(&module.symbols) {
        *keep |= symbol.kind == elf::STT_OBJECT && kept.contains(symbol.name.as_str());
    }

    // A relocation against a dropped symbol becomes one against the start of its section.
    let mut section_symbols: HashMap<_, _> = (module.symbols.iter().enumerate())
        .filter(|(_, symbol)| symbol.kind == elf::STT_SECTION && symbol.value == 0)
        .map(|(index, symbol)| (symbol.section, index))
        .collect();
    let mut still_used = Vec::new();
    for relocation in module.sections.iter_mut().flat_map(|section| section.relocations_mut()) {
        if keep[relocation.symbol] {
            continue;
        }
        let symbol = &module.symbols[relocation.symbol];
        if symbol.section_index().is_some() && module.arch.adds_to_symbol(relocation.kind) {
            let section = symbol.section;
            relocation.addend = relocation.addend.wrapping_add_unsigned(symbol.value);
            relocation.symbol = *section_symbols.entry(section).or_insert_with(|| {
                module.symbols.push(Symbol::section_start(section));
                module.symbols.len() - 1
            });
        }
        still_used.push(relocation.symbol);
    }
    keep.resize(module.symbols.len(), false);
    still_used.into_iter().for_each(|index| keep[index] = true);

    let dropped_exports = (module.symbols.iter().zip(&keep))
        .filter(|(symbol, keep)| !**keep && symbol.name.starts_with("__ksymtab_"));
    let names: Vec<u8> = dropped_exports.flat_map(|(it, _)| it.name.bytes().chain([0])).collect();
    if !names.is_empty() {
        let earlier_names = module.section(EXPORT_NAMES).map_or(&[][..], Section::bytes);
        module.set_section(Section::new(EXPORT_NAMES, [earlier_names, &names].concat()));
    }

    // The scan is quickest on rising addresses. The linker leaves local symbols nearly so, and the
    // others in the order of its hash table.
    let mut order: Vec<usize> = (0..keep.len()).filter(|&index| keep[index]).collect();
    order.sort_by_key(|&index| {
        let symbol = &module.symbols[index];
        (symbol.binding != elf::STB_LOCAL).then_some((symbol.section, symbol.value))
    });
    module.reorder_symbols(order)?;
    Ok(before.saturating_sub(module.symbols.len()))
}

fn is_needed(module: &Module, symbol: &Symbol, data: &DataNames) -> bool {
    let Some(index) = symbol.section_index() else { return symbol.kind != elf::STT_FILE };
    let (name, section) = (symbol.name.as_str(), &module.sections[index]);
    if symbol.kind == elf::STT_SECTION || name.starts_with(".L") {
        return false;
    }
    let is_requested = match data {
        DataNames::All => true,
        DataNames::Only(names) => names.contains(name),
    };
    if section.is_code() {
        // `__pfx_` names the padding before each function.
        return !name.starts_with("__pfx_")
            && (is_requested || !is_bypassed_trampoline(module, symbol));
    }
    let is_read_by_depmod = name.starts_with("__crc_");
    // Each tracepoint has these two, which are global only so that other files can reach them.
    let is_private = symbol.binding == elf::STB_LOCAL
        || name.starts_with("__tracepoint_")
        || name.starts_with("__SCK__tp_func_");
    !is_private || is_read_by_depmod || is_requested
}

/// Returns whether `symbol` is a tracepoint's static call trampoline, in a kernel that patches each
/// call site instead. No stack trace or sample can then show it. The first symbol of the section
/// stays, because it ends the preceding function.
fn is_bypassed_trampoline(module: &Module, symbol: &Symbol) -> bool {
    symbol.name.starts_with("__SCT__tp_func_")
        && symbol.value != 0
        && module.section(".static_call_sites").is_some()
}
