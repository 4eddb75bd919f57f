//! Compares the pages that the recorded functions span with the fewest that a link could reach.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use crate::diagnosis::{Evidence, diagnose_link};
use crate::resolve::resolve;
use crate::symbols::{Located, Section};
use crate::{Binary, Function, Linker, MergedFunction};

/// An unordered link keeps a caller next to its helpers, but rarely this many functions.
const MIN_RUN_LENGTH: usize = 8;
const MAIN: &str = "main";

#[derive(Debug, Serialize)]
pub struct Layout {
    /// Recorded functions that the file has.
    pub hot_functions: usize,
    /// Recorded functions that it does not have.
    pub missing_functions: usize,
    pub all_functions: usize,
    /// In bytes.
    pub page_size: u64,
    /// The pages that hold any part of a hot function.
    pub hot_pages: usize,
    /// What `hot_pages` would be if the linker had followed the order.
    pub best_pages: usize,
    /// The pages that the hot functions would fill, packed without padding.
    pub fewest_pages: u64,
    pub all_pages: usize,
    /// The share of hot functions that lie right behind the one called before them.
    pub in_sequence: f64,
    pub verdict: Verdict,
    /// The causes and their fixes, unless the link is ordered.
    pub advice: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ordered,
    PartlyOrdered,
    NotOrdered,
}

pub fn check(order: &[MergedFunction], binary: &Binary, page_size: u64) -> Result<Layout> {
    let functions = &binary.functions;
    let (hot, missing_functions) = resolve(order, binary)?;
    // libc.a has no section for each function. Its other hot functions share pages with these.
    let libc_offset = find_static_libc(functions).unwrap_or(u64::MAX);
    let (in_libc, others): (Vec<usize>, Vec<usize>) = hot.iter().partition(|&&index| {
        functions[index].offset >= libc_offset && has_reserved_name(&functions[index].function)
    });
    let movable: Vec<usize> = others.into_iter().filter(|&it| functions[it].is_movable()).collect();
    let count_spanned = |indexes: &[usize]| {
        count_pages(indexes.iter().map(|&index| functions[index].get_range()), page_size)
    };
    let hot_pages = count_spanned(&hot);
    let movable_pages = count_spanned(&[&movable[..], &in_libc].concat()) - count_spanned(&in_libc);
    let recorded_names: HashSet<&String> = order.iter().flat_map(|it| &it.function.names).collect();
    let placement = list_placement(functions, &movable, &recorded_names);
    let reachable_pages = count_pages(simulate_link(functions, &placement), page_size);

    // The ordered code starts anywhere in a page, and its padding varies.
    let verdict = if movable_pages <= reachable_pages + reachable_pages / 4 + 1 {
        Verdict::Ordered
    } else if 4 * count_placed(binary, &placement, page_size) >= movable.len() {
        Verdict::PartlyOrdered
    } else {
        Verdict::NotOrdered
    };
    let count_with_names = |predicate: fn(usize, usize) -> bool| {
        let names = movable.iter().map(|&index| &functions[index].function.names);
        let count_recorded =
            |names: &[String]| names.iter().filter(|it| recorded_names.contains(it)).count();
        names.filter(|names| predicate(count_recorded(names), names.len())).count()
    };
    let evidence = Evidence {
        renamed_count: count_with_names(|recorded_count, _| recorded_count == 0),
        folded_count: count_with_names(|recorded_count, count| {
            (1..count).contains(&recorded_count)
        }),
        is_partly_ordered: verdict == Verdict::PartlyOrdered,
    };
    let step_count = movable.len().saturating_sub(1);
    let adjacent_count = movable.windows(2).filter(|pair| pair[1] == pair[0] + 1).count();
    Ok(Layout {
        hot_functions: hot.len(),
        missing_functions,
        all_functions: functions.len(),
        page_size,
        hot_pages,
        best_pages: hot_pages.min(reachable_pages + hot_pages - movable_pages),
        fewest_pages: hot.iter().map(|&it| functions[it].size).sum::<u64>().div_ceil(page_size),
        all_pages: count_pages(functions.iter().map(Located::get_range), page_size),
        in_sequence: if step_count == 0 { 1.0 } else { adjacent_count as f64 / step_count as f64 },
        verdict,
        advice: match verdict {
            Verdict::Ordered => Vec::new(),
            _ => diagnose_link(binary, &evidence),
        },
    })
}

/// Returns the file offset from which a statically linked glibc can have functions.
fn find_static_libc(functions: &[Located]) -> Option<u64> {
    /// libc.a follows the program's objects, and `__libc_start_main` lies this near its start.
    const MAX_DISTANCE: u64 = 16 << 10;
    let find = |name| functions.iter().find(|it| it.function.names.iter().any(|own| own == name));
    Some(find(MAIN).and(find("__libc_start_main"))?.offset.saturating_sub(MAX_DISTANCE))
}

/// Whether one of its names is reserved for the C library, and is no compiler's mangled name.
fn has_reserved_name(function: &Function) -> bool {
    let is_generated = |name: &str| ["_Z", "_R", "_GLOBAL_"].iter().any(|it| name.starts_with(it));
    function.names.iter().any(|name| name.starts_with('_') && !is_generated(name))
}

/// A function that an ordering file moves.
#[derive(Clone, Copy)]
struct PlacedFunction {
    index: usize,
    /// `false` for a function that only shares a name with a hot one.
    is_hot: bool,
}

/// The `hot` functions in order, each with its namesakes, which no linker can tell from it.
fn list_placement(
    functions: &[Located],
    hot: &[usize],
    recorded_names: &HashSet<&String>,
) -> Vec<PlacedFunction> {
    let mut namesakes: HashMap<&String, Vec<usize>> = HashMap::new();
    for (index, located) in functions.iter().enumerate().filter(|it| it.1.is_movable()) {
        for name in located.function.names.iter().filter(|name| recorded_names.contains(name)) {
            namesakes.entry(name).or_default().push(index);
        }
    }
    let (hot_set, mut seen) = (HashSet::<&usize>::from_iter(hot), HashSet::new());
    let mut placement = Vec::new();
    for &index in hot {
        let names = functions[index].function.names.iter();
        let group = names.filter_map(|name| namesakes.remove(name)).flatten().chain([index]);
        let unseen = group.filter(|&index| seen.insert(index));
        placement
            .extend(unseen.map(|index| PlacedFunction { index, is_hot: hot_set.contains(&index) }));
    }
    placement
}

/// The byte ranges of the hot functions, with `placement` laid out from offset 0.
fn simulate_link(
    functions: &[Located],
    placement: &[PlacedFunction],
) -> impl Iterator<Item = Range<u64>> {
    let mut offset = 0;
    placement.iter().filter_map(move |&PlacedFunction { index, is_hot }| {
        let range = offset..offset + functions[index].size;
        offset = range.end + get_padding(functions, index);
        is_hot.then_some(range)
    })
}

/// The gap after a function, if the alignment of the next one explains it.
fn get_padding(functions: &[Located], index: usize) -> u64 {
    const MAX_ALIGNMENT: u64 = 4 << 10;
    let Some(next) = functions.get(index + 1) else { return 0 };
    let gap = next.offset.saturating_sub(functions[index].get_range().end);
    if gap < 1 << (next.offset | MAX_ALIGNMENT).trailing_zeros() { gap } else { 0 }
}

/// Counts the hot functions that a linker has evidently moved: those in the linker script's own
/// section, and those in a long run of functions that are adjacent both in order and in the file.
fn count_placed(binary: &Binary, placement: &[PlacedFunction], page_size: u64) -> usize {
    let functions = &binary.functions;
    let get_size =
        |run: &[PlacedFunction]| run.iter().map(|it| functions[it.index].size).sum::<u64>();
    let total_size = get_size(placement);
    // Source code can define functions in the order of their calls too. But a linker gathers the
    // ordered functions on one side of the C start-up files: gold at the end, the others with `main`.
    let is_main = |it: &&PlacedFunction| functions[it.index].function.names == [MAIN];
    let anchor = match binary.toolchain.linker {
        Some(Linker::Gold) => functions.iter().rposition(Located::is_movable),
        _ => placement.iter().find(is_main).or(placement.first()).map(|it| it.index),
    };
    let Some(anchor) = anchor else { return 0 };
    let start_files = (0..functions.len()).filter(|&index| functions[index].is_start_file());
    let start_files: Vec<usize> = start_files.collect();
    let get_side = |index: usize| start_files.partition_point(|&it| it < index);
    let is_beside_anchor = |index: usize| {
        get_side(index) == get_side(anchor)
            && functions[index].offset.abs_diff(functions[anchor].offset) <= 4 * total_size
    };
    let is_moved_run = |run: &[PlacedFunction]| {
        // GNU ld orders only through the script.
        binary.toolchain.linker.is_some()
            && get_size(run) >= page_size.min(total_size / 4)
            && is_beside_anchor(run[0].index)
    };
    let count_in_run = |run: &[PlacedFunction]| {
        let hot = || run.iter().filter(|it| it.is_hot);
        match hot().count() {
            count if count >= MIN_RUN_LENGTH && is_moved_run(run) => count,
            _ => hot().filter(|it| functions[it.index].section == Section::Ordered).count(),
        }
    };
    placement.chunk_by(|one, next| next.index == one.index + 1).map(count_in_run).sum()
}

fn count_pages(ranges: impl Iterator<Item = Range<u64>>, page_size: u64) -> usize {
    let get_pages = |range: Range<u64>| {
        range.start / page_size..range.end.max(range.start + 1).div_ceil(page_size)
    };
    ranges.flat_map(get_pages).collect::<HashSet<u64>>().len()
}
