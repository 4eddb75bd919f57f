//! What a start costs: the stock loader's time as measured, and a model of it and of a restore.
//! None of the program's code runs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use forelink_format::elf::*;

use crate::elf::ElfFile;
use crate::inputs::Inputs;
use crate::record::{Layout, Pin, Subject, record};
use crate::{Loader, Program};

const ROUNDS: usize = 3;
/// What `run` adds to the start that it executes itself, and to each that inherits the runtime.
pub const LAUNCH_MS: f64 = 0.5;
pub const INHERIT_MS: f64 = 0.28;

pub struct LoaderCost {
    pub total: Duration,
    /// Finding, mapping and relocating each object, the dearest first.
    pub objects: Vec<(PathBuf, Duration)>,
}

/// Times the loader between its system calls, taking the best of a few rounds for each interval.
pub fn loader_cost(key: &forelink_model::StartKey, loader: &Loader) -> Result<LoaderCost> {
    let program = Program::open(&key.program.canonicalize()?)?;
    let subject = Subject { program: &program, loader, variables: &key.variables };
    subject.vet()?;
    let (_pin, mut inputs) = (Pin::to(None)?, Inputs::new(&program)?);
    let mut best = record(subject, &mut inputs, Layout::FIRST)?;
    for _ in 1..ROUNDS {
        let again = record(subject, &mut inputs, Layout::FIRST)?;
        for (kept, (_, time)) in best.intervals.iter_mut().zip(again.intervals) {
            kept.1 = kept.1.min(time);
        }
    }
    // The cheapest call costs next to nothing, so its time is that of being watched.
    let watching = best.intervals.iter().map(|&(_, time)| time).min().unwrap_or_default();
    let mut times: HashMap<Option<usize>, Duration> = HashMap::new();
    for &(input, time) in &best.intervals {
        *times.entry(input).or_default() += time - watching;
    }
    let time = |index: usize| times.get(&Some(index)).copied().unwrap_or_default();
    let mut objects: Vec<_> =
        best.objects.keys().map(|&index| (inputs.files[index].path.clone(), time(index))).collect();
    objects.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
    Ok(LoaderCost { total: times.values().sum(), objects })
}

/// The amount of linking that a set of objects needs.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct LinkWork {
    pub object_count: u64,
    /// An estimate of the 4 KiB pages that relocation writes to.
    pub page_count: u64,
    /// The relocations that need a symbol look-up before the first constructor.
    pub lookup_count: u64,
}

impl LinkWork {
    /// Reads only the headers of `path`. A file that is no ELF object needs no work.
    pub fn read(path: &Path) -> LinkWork {
        const DT_FLAGS: u64 = 30;
        const DF_BIND_NOW: u64 = 8;
        const RELOCATION_SIZE: u64 = size_of::<Relocation>() as u64;
        let Ok(elf) = crate::program::open(path).and_then(|file| ElfFile::parse(file.into()))
        else {
            return LinkWork::default();
        };
        // A damaged size must not overflow the sums.
        let get_value = |tag| elf.value(tag).unwrap_or(0).min(u32::MAX.into());
        let data_count = get_value(DT_RELASZ) / RELOCATION_SIZE;
        let plt_count = get_value(DT_PLTRELSZ) / RELOCATION_SIZE;
        let is_lazy = get_value(DT_FLAGS) & DF_BIND_NOW == 0;
        let writable = loads(&elf.segments).filter(|segment| segment.is_writable());
        let writable_page_count =
            writable.map(|it| it.file_size / 4096).fold(0, u64::saturating_add);
        // Data without relocations stays shared. A page with any has about this many or more.
        let relocated_page_count = (data_count + plt_count) / 32 + get_value(DT_RELRSZ) / 32;
        LinkWork {
            object_count: 1,
            page_count: writable_page_count.min(relocated_page_count),
            lookup_count: data_count.saturating_sub(get_value(DT_RELACOUNT))
                + if is_lazy { 0 } else { plt_count },
        }
    }

    /// The coefficients are fitted to 24 of Debian 12's programs on a virtual AMD EPYC.
    pub fn estimate_cost(&self) -> StartCost {
        let (objects, pages) = (self.object_count as f64, self.page_count as f64);
        let lookups = self.lookup_count as f64;
        let from_microseconds = |time: f64| Duration::from_secs_f64(time / 1e6);
        // A large restore uses huge pages.
        let small_pages = pages.min(400.0);
        StartCost {
            stock: from_microseconds(
                220.0 + 88.0 * objects + 3.2 * pages + lookups * (0.11 + 0.002 * objects),
            ),
            restore: from_microseconds(250.0 + 32.0 * objects + 3.3 * small_pages + 0.7 * pages),
        }
    }
}

impl std::iter::Sum for LinkWork {
    fn sum<I: Iterator<Item = LinkWork>>(items: I) -> LinkWork {
        items.fold(LinkWork::default(), |sum, item| LinkWork {
            object_count: sum.object_count + item.object_count,
            page_count: sum.page_count + item.page_count,
            lookup_count: sum.lookup_count + item.lookup_count,
        })
    }
}

/// The estimated time from `execve` to the first constructor.
#[derive(Clone, Copy, Debug)]
pub struct StartCost {
    pub stock: Duration,
    /// From a snapshot, without what `run` adds.
    pub restore: Duration,
}

/// Estimates one start from the headers of its program and libraries, in about 10 µs for each.
/// Other files in `paths` are ignored.
pub fn estimate_start_cost(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> StartCost {
    paths.into_iter().map(|path| LinkWork::read(path.as_ref())).sum::<LinkWork>().estimate_cost()
}
