//! Leaves out the constructors and destructors that provably do nothing.
//!
//! The compiler's start files give every library four of them. Calling them maps two stretches of
//! code and writes to a page of data, in libraries that the program often never uses. One counts as
//! idle only if its code is, byte for byte, a known stub, and what it reads makes it return at once.

#[cfg_attr(target_arch = "x86_64", path = "idle/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "idle/aarch64.rs")]
mod stubs;

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use forelink_format::elf::*;
use forelink_format::{Extent, Place, Region};

use super::model::Model;
use crate::elf::ElfFile;
use crate::inputs::Inputs;
use crate::record::{Recording, Source};

/// The functions by which a library gives `__cxa_finalize` something to do have these in their names.
const REGISTRARS: [&[u8]; 3] = [b"atexit", b"atfork", b"at_quick_exit"];

/// A library as the loader left it.
pub struct Library<'a> {
    elf: &'a ElfFile,
    base: Place,
    model: &'a Model,
    /// libc's own `__cxa_finalize`, if this library registers nothing with it.
    idle_finalizer: Option<Place>,
    examined: RefCell<Vec<Extent>>,
}

impl Library<'_> {
    pub fn code(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let is_text = |load: &Segment| {
            load.flags == PF_R | PF_X && (load.address..load.end()).contains(&address)
        };
        self.examined.borrow_mut().extend(self.elf.extent(address, length as u64));
        self.elf
            .read(address, length as u64)
            .ok()
            .filter(|_| loads(&self.elf.segments).any(is_text))
    }

    fn pointer(&self, address: u64) -> Option<Place> {
        Some(self.model.words[self.model.word_index(self.base.plus(address))?].target)
    }

    /// What a pointer at `address` points to, as an address in this library.
    pub fn own_pointer(&self, address: u64) -> Option<u64> {
        let target = self.pointer(address).filter(|target| target.region == Region::Libraries)?;
        Some(target.offset.wrapping_sub(self.base.offset))
    }

    pub fn is_null(&self, address: u64) -> bool {
        let place = self.base.plus(address);
        let is_deferred = self.model.resolvers.iter().any(|resolver| resolver.slot == place);
        self.model.constant.word(place) == Some(0)
            && self.pointer(address).is_none()
            && !is_deferred
    }

    pub fn is_idle_finalizer(&self, slot: u64) -> bool {
        self.idle_finalizer.is_some() && self.pointer(slot) == self.idle_finalizer
    }

    fn is_idle(&self, tag: u64) -> Option<bool> {
        let address = self.elf.value(tag)?;
        let only_entry =
            |size| self.own_pointer(address).filter(|_| self.elf.value(size) == Some(8));
        match tag {
            DT_INIT => stubs::is_idle_init(self, address),
            DT_FINI => stubs::is_idle_fini(self, address),
            DT_INIT_ARRAY => stubs::is_idle_constructor(self, only_entry(DT_INIT_ARRAYSZ)?),
            _ => stubs::is_idle_destructor(self, only_entry(DT_FINI_ARRAYSZ)?),
        }
    }
}

/// Clears the idle functions' entries in the loader's own index of each dynamic section. The
/// libraries' memory stays as it is.
pub fn leave_out(model: &mut Model, recording: &Recording, inputs: &mut Inputs) -> Result<()> {
    let is_loaders = |place: Place| match place.region {
        Region::Libraries => recording.area(place).is_some_and(|area| area.source == Source::Zero),
        region => region == Region::Loader,
    };
    let mut holders: HashMap<Place, Vec<Place>> = HashMap::new();
    for run in model.constant.runs.iter() {
        let words = model.words_in(run.place, run.place.plus(run.bytes.len() as u64));
        for word in words.iter().filter(|word| is_loaders(word.place)) {
            holders.entry(word.target).or_default().push(word.place);
        }
    }
    let objects = || {
        recording
            .objects
            .iter()
            .filter_map(|(&index, &base)| Some((index, inputs.files[index].elf.as_ref()?, base)))
    };
    let mut finalizer = None;
    for (_, elf, base) in objects().filter(|&(index, ..)| inputs.files[index].is_glibc) {
        finalizer = finalizer
            .or(elf.symbols()?.address("__cxa_finalize").map(|address| base.plus(address)));
    }

    let (mut cleared, mut examined) = (Vec::new(), Vec::new());
    for (index, elf, base) in objects().filter(|&(index, ..)| index != 0) {
        let registers =
            |name: &[u8]| REGISTRARS.iter().any(|part| memchr::memmem::find(name, part).is_some());
        let idle_finalizer = if elf.symbols()?.imports().any(registers) { None } else { finalizer };
        let library = Library { elf, base, model, idle_finalizer, examined: RefCell::default() };
        let holder = |tag| {
            let entry = elf.segment(PT_DYNAMIC)?.address
                + (dynamic_index(&elf.dynamic, tag)? * size_of::<Dynamic>()) as u64;
            holders
                .get(&base.plus(entry))
                .filter(|places| places.len() == 1)
                .map(|places| places[0])
        };
        for tag in [DT_INIT, DT_FINI, DT_INIT_ARRAY, DT_FINI_ARRAY] {
            // The index is an array by tag, which the place of another entry confirms.
            let expected = holder(DT_STRTAB).map(|place| place.plus(8 * (tag - DT_STRTAB)));
            cleared
                .extend(holder(tag).filter(|&place| {
                    Some(place) == expected && library.is_idle(tag) == Some(true)
                }));
        }
        examined.push((index, library.examined.take()));
    }
    for (index, extents) in examined {
        inputs.files[index].examined.extend(extents);
    }
    cleared.sort();
    model.words.retain(|word| cleared.binary_search(&word.place).is_err());
    Ok(())
}
