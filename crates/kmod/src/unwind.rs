//! Sorting a module's unwind table (ORC) ahead of time.
//!
//! A loading kernel heap-sorts the table, sorted or not, and then points `struct module` at it. It
//! finds the table by name. So this pass sorts it, renames it, and fills in the pointers itself.
//!
//! Code sections lie in the order of the file, with one exception: the start-up code has memory of
//! its own, which may be below the rest or above it. Its entries therefore go at both ends:
//!
//! ```text
//! start-up | first entry, repeated | other entries | last entry, repeated | start-up
//! ```
//!
//! The unwinder bisects. Each run of repeats is longer than the start-up part, so no halving can
//! jump over it, and a search enters an end only for an address that lies beyond the run.

use anyhow::{Context, Result, ensure};
use object::elf::SymbolSection;

use crate::arch::{POINTER_SIZE, x86_64};
use crate::btf::Btf;
use crate::kernel::Kernel;
use crate::module::{Contents, Module, Relocation, Symbol, THIS_MODULE};

/// The address at which each rule starts to hold, relative to the entry's own.
const ADDRESSES: &str = ".orc_unwind_ip";
const ADDRESS_SIZE: usize = 4;
const RULES: &str = ".orc_unwind";

/// The image does not tell how a kernel places sections and searches the table; its source does.
const KNOWN_RELEASES: std::ops::RangeInclusive<(u32, u32)> = (6, 1)..=(7, 3);

/// Where `struct module` describes the table.
pub struct Layout {
    module_size: u64,
    count: u64,
    addresses: u64,
    rules: u64,
    /// A kernel that cannot unload modules frees their exit code with the start-up code.
    frees_exit_code: bool,
}

impl Layout {
    pub fn of(kernel: &Kernel, btf: &Btf) -> Result<Self> {
        let mut numbers = kernel.release().split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let release = numbers.next().and_then(Result::ok).zip(numbers.next().and_then(Result::ok));
        ensure!(
            release.is_some_and(|release| KNOWN_RELEASES.contains(&release)),
            "only the unwinders of Linux 6.1 to 7.3 are known"
        );
        kernel.check_moves_as_one()?;
        let arch = btf.offset_of("module", "arch")?;
        let member =
            |name| Ok::<_, anyhow::Error>(arch + btf.offset_of("mod_arch_specific", name)?);
        Ok(Self {
            module_size: btf.size_of("module")?,
            count: member("num_orcs")?,
            addresses: member("orc_unwind_ip")?,
            rules: member("orc_unwind")?,
            frees_exit_code: !kernel.has_option("mod_unload"),
        })
    }
}

#[derive(Clone, Copy)]
struct Entry<'module> {
    section: usize,
    offset: u64,
    rule: &'module [u8],
    relocation: Relocation,
}

impl Entry<'_> {
    /// Such an entry ends a range of code, and gives way to another at the same address.
    fn is_terminator(&self) -> bool {
        self.rule.iter().all(|&byte| byte == 0)
    }
}

pub fn is_unsorted(module: &Module) -> bool {
    module.section(ADDRESSES).is_some_and(|section| !section.bytes().is_empty())
}

/// On an error the module is unchanged.
pub fn presort(module: &mut Module, layout: &Layout) -> Result<()> {
    let index = |name| module.section_index(name).with_context(|| format!("it has no {name}"));
    let (addresses, rules, this) = (index(ADDRESSES)?, index(RULES)?, index(THIS_MODULE)?);
    let description = module.sections[this].bytes();
    let is_blank = |at: u64, size: u64| {
        let field = description.get(at as usize..(at + size) as usize);
        field.is_some_and(|field| field.iter().all(|&byte| byte == 0))
    };
    ensure!(
        description.len() as u64 == layout.module_size
            && is_blank(layout.count, 4)
            && is_blank(layout.addresses, POINTER_SIZE)
            && is_blank(layout.rules, POINTER_SIZE),
        "its struct module is not the kernel's"
    );

    let table = arrange(module, layout, sorted_entries(module, addresses, rules)?)?;
    let count = table.len();
    let new_rules = table.iter().flat_map(|entry| entry.rule).copied().collect();
    let offsets = (0..).step_by(ADDRESS_SIZE);
    let relocations =
        table.iter().zip(offsets).map(|(e, offset)| Relocation { offset, ..e.relocation });
    let relocations = relocations.collect();

    module.sections[rules].contents = Contents::Bytes(new_rules);
    module.sections[addresses].contents = Contents::Bytes(vec![0; count * ADDRESS_SIZE]);
    module.set_relocations(addresses, relocations);
    for section in &mut module.sections {
        if [ADDRESSES, RULES].contains(&section.name.trim_start_matches(".rela")) {
            section.name += ".sorted";
        }
    }

    module.overwrite(this, layout.count, &(count as u32).to_le_bytes());
    let mut pointers = module.relocations_of(this).to_vec();
    for (offset, section) in [(layout.addresses, addresses), (layout.rules, rules)] {
        let symbol = module.symbols.len();
        module.symbols.push(Symbol::section_start(SymbolSection(section as u16)));
        pointers.push(Relocation { offset, kind: x86_64::POINTER, symbol, addend: 0 });
    }
    module.set_relocations(this, pointers);
    module.reorder_symbols(0..module.symbols.len())
}

fn sorted_entries(module: &Module, addresses: usize, rules: usize) -> Result<Vec<Entry<'_>>> {
    let mut relocations = module.relocations_of(addresses).to_vec();
    relocations.sort_by_key(|relocation| relocation.offset);
    let (count, rules) = (relocations.len(), module.sections[rules].bytes());
    ensure!(
        module.sections[addresses].bytes() == vec![0; count * ADDRESS_SIZE]
            && rules.len() == count * x86_64::UNWIND_RULE_SIZE,
        "its unwind table has an unknown layout"
    );

    let mut entries = Vec::with_capacity(count);
    let rules = rules.chunks_exact(x86_64::UNWIND_RULE_SIZE);
    for ((relocation, rule), at) in
        relocations.into_iter().zip(rules).zip((0..).step_by(ADDRESS_SIZE))
    {
        let symbol = &module.symbols[relocation.symbol];
        let section = symbol.section_index().filter(|&index| module.sections[index].is_code());
        let section = section.context("an unwind entry is not for code")?;
        let offset = symbol.value.wrapping_add_signed(relocation.addend);
        let entry = Entry { section, offset, rule, relocation };
        // The end of one section may be the start of the next.
        let size = module.sections[section].bytes().len() as u64;
        ensure!(
            (relocation.offset, relocation.kind) == (at, x86_64::RELATIVE_POINTER)
                && (offset < size || (offset == size && entry.is_terminator())),
            "an unwind entry is out of place"
        );
        entries.push(entry);
    }
    entries.sort_by_key(|entry| (entry.section, entry.offset, !entry.is_terminator()));
    let ambiguous = entries.windows(2).any(|pair| {
        let (a, b) = (pair[0], pair[1]);
        (a.section, a.offset) == (b.section, b.offset) && !a.is_terminator() && a.rule != b.rule
    });
    ensure!(!ambiguous, "two unwind entries have one address");
    Ok(entries)
}

fn arrange<'m>(module: &Module, layout: &Layout, sorted: Vec<Entry<'m>>) -> Result<Vec<Entry<'m>>> {
    let is_start_up = |index: usize| {
        let name = &module.sections[index].name;
        name.starts_with(".init") || (layout.frees_exit_code && name.starts_with(".exit"))
    };
    let (start_up, lasting): (Vec<_>, Vec<_>) = sorted.iter().partition(|e| is_start_up(e.section));
    if let (Some(start_up_end), Some(end)) = (start_up.last(), lasting.last()) {
        // Code past the last entry has no rule, and a search for it may end at either of these.
        let both_end = Entry::is_terminator(start_up_end) && Entry::is_terminator(end);
        ensure!(both_end, "its unwind table has no end");
        // Before the first entry, the unwinder takes the table's first rule.
        let first: &Entry = &lasting[0];
        let mut earlier = module.sections[..first.section].iter().enumerate();
        let uncovered = first.offset > 0
            || earlier.any(|(i, s)| s.is_code() && !s.bytes().is_empty() && !is_start_up(i));
        ensure!(!uncovered || first.rule == start_up[0].rule, "its unwind table starts late");
    }
    Ok(at_both_ends(&start_up, &lasting))
}

fn at_both_ends<T: Copy>(start_up: &[T], lasting: &[T]) -> Vec<T> {
    match (lasting.first(), lasting.last()) {
        (Some(&first), Some(&last)) if !start_up.is_empty() => {
            let run = |entry| vec![entry; start_up.len() + 1];
            [start_up, &run(first), lasting, &run(last), start_up].concat()
        }
        _ => [start_up, lasting].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::at_both_ends;

    /// The last entry at or below `address`, with the middle rounded down or up.
    fn bisect(table: &[usize], address: usize, round_up: usize) -> usize {
        let (mut low, mut end, mut found) = (0, table.len(), 0);
        while low < end {
            let middle = (low + end - 1 + round_up) / 2;
            if table[middle] <= address {
                (found, low) = (middle, middle + 1);
            } else {
                end = middle;
            }
        }
        table[found]
    }

    #[test]
    fn a_search_finds_each_entry_wherever_the_start_up_code_lies() {
        for (start_up_count, lasting_count) in (0..40).flat_map(|a| (0..70).map(move |b| (a, b))) {
            for (base, round_up) in [(0, 0), (0, 1), (2000, 0), (2000, 1)] {
                let start_up: Vec<usize> = (base..base + start_up_count).collect();
                let lasting: Vec<usize> = (1000..1000 + lasting_count).collect();
                let table = at_both_ends(&start_up, &lasting);
                // The last of the lasting entries is a terminator, which no code lies after.
                for &address in start_up.iter().chain(lasting.iter().rev().skip(1)) {
                    assert_eq!(bisect(&table, address, round_up), address);
                }
            }
        }
    }
}
