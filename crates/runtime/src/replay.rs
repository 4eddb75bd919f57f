//! Writes a load's slots, and gives ld.so shorter relocation tables with the rest.
//!
//! An object's tables gain three entries, by which ld.so tells when it gets to them: one that
//! stores which object it is, and two whose "ifunc resolvers" are [`on_relocation`] and [`on_done`].
//! ld.so has noted where the tables are by then, so the link map is put right at once.

use core::{ptr, slice};

use forelink_check::arch::LARGEST_PAGE;
use forelink_format::Span;
use forelink_format::bindings::{Body, Member, Slot};
use forelink_format::elf::*;

use crate::arch::{self, R_IRELATIVE, R_RELATIVE};
use crate::link_map::LinkMap;
use crate::memory::allocate_permanently;
use crate::scope::{FoundMember, list_new_members};

const DT_BIND_NOW: u64 = 24;
const TABLE_TAGS: [u64; 4] = [DT_RELA, DT_RELASZ, DT_JMPREL, DT_PLTRELSZ];
/// Where a link map points at `DT_RELACOUNT` depends on how many plain tags its glibc knows.
const VERSION_TAGS: core::ops::Range<u64> = 35..64;
/// The three added entries, and one that keeps the two tables apart.
const ADDED_ENTRIES: usize = 4;

#[derive(Default)]
pub struct Replay {
    /// Each load uses it again.
    memory: &'static mut [u8],
    root: u64,
    /// How many objects ld.so has yet to finish.
    pending: usize,
    /// ld.so writes these two as it works through the added relocations.
    current: u64,
    discarded: u64,
}

/// An object whose link map points at other tables than its own.
struct Diversion {
    map: LinkMap,
    entries: [Dynamic; 4],
    /// The link map's pointers that were changed, and what they were.
    originals: [(*mut *const Dynamic, *const Dynamic); 5],
    /// PLT slots with their first contents, for a `dlopen` that turns out to be lazy.
    calls: &'static [Slot],
    unbound: *mut u64,
}

/// Hands out the replay's memory, in multiples of eight bytes.
struct Room(u64);

impl Room {
    fn take<T>(&mut self, count: usize) -> *mut T {
        let start = self.0;
        self.0 += (count * size_of::<T>()) as u64;
        start as *mut T
    }

    /// # Safety
    /// There must be room, and `table` must hold the runs.
    unsafe fn copy(&mut self, table: u64, runs: &[Span]) {
        for run in runs {
            let (first, count) = (run.start as usize, run.count as usize);
            // SAFETY: the caller vouches for both ends.
            unsafe {
                ptr::copy_nonoverlapping(
                    (table as *const Relocation).add(first),
                    self.take(count),
                    count,
                )
            }
        }
    }

    /// Adds a relocation whose place and addend are `slot` and `value` in an object at `bias`.
    ///
    /// # Safety
    /// There must be room.
    unsafe fn add(&mut self, kind: u32, bias: u64, slot: *mut u64, value: u64) {
        let (address, addend) = ((slot as u64).wrapping_sub(bias), value.wrapping_sub(bias) as i64);
        // SAFETY: the caller vouches for the room.
        unsafe { self.take::<Relocation>(1).write(Relocation { address, kind, symbol: 0, addend }) }
    }
}

impl Replay {
    /// Returns the one instance, which lies at the start of the spare page.
    ///
    /// # Safety
    /// It must have been written there, and only the holder of ld.so's lock may use it.
    pub unsafe fn get() -> &'static mut Replay {
        // SAFETY: guaranteed by the caller.
        unsafe { &mut *(arch::spare_page() as *mut Replay) }
    }

    pub fn has_begun(&self) -> bool {
        self.root != 0
    }

    pub fn is_in_use(&self) -> bool {
        self.pending != 0
    }

    /// A load that fails is closed again, with some of its objects never relocated.
    pub fn closed(&mut self, map: u64) {
        if map == self.root {
            self.pending = 0;
        }
    }

    /// # Safety
    /// `found` must be the load's members, and the new ones must not be relocated yet.
    pub unsafe fn begin(
        &mut self,
        body: &Body<'static>,
        found: &[FoundMember],
        root: LinkMap,
        is_start: bool,
    ) -> Option<()> {
        let members = list_new_members(body.members, found).filter(|it| it.0.has_slots());
        let size = |(member, map): (&Member, LinkMap)| {
            let runs = [member.data, member.calls].map(|table| table.kept.of(body.kept));
            let kept: usize = runs.into_iter().flatten().map(|run| run.count as usize).sum();
            let saved = restorable(body, member, map, is_start).len();
            size_of::<Diversion>() + (kept + ADDED_ENTRIES) * size_of::<Relocation>() + 8 * saved
        };
        let size = 8 * found.len() + members.clone().map(size).sum::<usize>();
        if self.memory.len() < size {
            let size = size.max(2 * self.memory.len()).next_multiple_of(LARGEST_PAGE as usize);
            self.memory = allocate_permanently(size as u64).ok()?;
        }
        let mut room = Room(self.memory.as_mut_ptr() as u64);
        // SAFETY: the memory was measured for all this.
        unsafe {
            crate::relro::make_private(members.clone());
            let biases = slice::from_raw_parts_mut(room.take(found.len()), found.len());
            biases.iter_mut().zip(found).for_each(|(bias, it)| *bias = it.get_map().bias());
            let diverted = members
                .filter_map(|(member, map)| divert(body, member, map, biases, is_start, &mut room));
            (self.pending, self.root) = (diverted.count(), root.address());
        }
        Some(())
    }
}

/// The PLT slots that must be unbound again if ld.so turns out to be lazy.
fn restorable(
    body: &Body<'static>,
    member: &Member,
    map: LinkMap,
    is_start: bool,
) -> &'static [Slot] {
    // ld.so points this entry at the flags, if that is where the object asks for it.
    let is_eager = is_start || map.value(DT_BIND_NOW).is_some();
    if is_eager { &[] } else { member.calls.slots.of(body.slots) }
}

/// `None` leaves the object as it was, to ld.so.
///
/// # Safety
/// As for [`Replay::begin`], and there must be room.
unsafe fn divert(
    body: &Body<'static>,
    member: &Member,
    map: LinkMap,
    biases: &[u64],
    is_start: bool,
    room: &mut Room,
) -> Option<()> {
    let bias = map.bias();
    let [data, data_size, calls, _] = TABLE_TAGS.map(|tag| map.value(tag).unwrap_or(0));
    let call_slots = member.calls.slots.of(body.slots);
    let dynamic = map.dynamic();
    let count_entry = dynamic_index(dynamic, DT_RELACOUNT).and_then(|index| dynamic.get(index));
    let at = |address: u64| bias.wrapping_add(address) as *mut u64;

    // SAFETY: the object's tables are the recorded ones, in which each slot is writable, and
    // `prepare` saw that its dynamic section is one that ld.so adds the bias to.
    unsafe {
        let count_pointer = match count_entry {
            Some(entry) => VERSION_TAGS.map(|it| map.info(it)).find(|it| ptr::eq(**it, entry))?,
            None => map.info(DT_RELA),
        };
        // prelink left something there, and ld.so then fills lazy slots in another way.
        if calls != 0 && arch::lazy_marker(map.value(DT_PLTGOT)?) != 0 {
            return None;
        }
        let restorable = restorable(body, member, map, is_start);
        let (diversion, unbound) = (room.take::<Diversion>(1), room.take::<u64>(restorable.len()));
        for index in 0..count_entry.map_or(0, |entry| entry.value as usize) {
            let relative = &*(data as *const Relocation).add(index);
            at(relative.address).write_unaligned(bias.wrapping_add_signed(relative.addend));
        }
        let write = |slots: &[Slot]| {
            for slot in slots {
                let base = biases.get(slot.member as usize).copied().unwrap_or(0);
                at(slot.address.into()).write_unaligned(base.wrapping_add(slot.offset.into()));
            }
        };
        write(member.data.slots.of(body.slots));
        // A page that is read before it is written faults twice, so this comes late.
        for (index, slot) in restorable.iter().enumerate() {
            unbound.add(index).write(at(slot.address.into()).read_unaligned());
        }
        write(call_slots);

        let replay = arch::spare_page() as *mut Replay;
        let (current, discarded) = (&raw mut (*replay).current, &raw mut (*replay).discarded);
        let new_data = room.0;
        room.add(R_RELATIVE, bias, current, diversion as u64);
        room.add(R_IRELATIVE, bias, discarded, on_relocation as *const () as u64);
        room.copy(data, member.data.kept.of(body.kept));
        let data_end = room.0;
        // ld.so takes tables that touch as one, which changes when it calls their resolvers.
        room.take::<Relocation>(usize::from(calls != 0 && data + data_size != calls));
        let new_calls = room.0;
        room.copy(calls, member.calls.kept.of(body.kept));
        room.add(R_IRELATIVE, bias, discarded, on_done as *const () as u64);
        let data_end = if calls == 0 { room.0 } else { data_end };

        let values = [new_data, data_end - new_data, new_calls, room.0 - new_calls];
        let [a, b, c, d] = TABLE_TAGS.map(|tag| map.info(tag));
        diversion.write(Diversion {
            map,
            entries: core::array::from_fn(|it| Dynamic { tag: TABLE_TAGS[it], value: values[it] }),
            originals: [a, b, c, d, count_pointer].map(|pointer| (pointer, *pointer)),
            calls: restorable,
            unbound,
        });
        *count_pointer = ptr::null();
        for entry in (*diversion).entries.iter().take(if calls == 0 { 2 } else { 4 }) {
            *map.info(entry.tag) = entry;
        }
    }
    Some(())
}

extern "C" fn on_relocation() -> u64 {
    // SAFETY: ld.so has just stored the diversion's address, and has not protected the slots yet.
    unsafe {
        let Diversion { map, originals, calls, unbound, .. } =
            *(Replay::get().current as *const Diversion);
        for (pointer, original) in originals {
            *pointer = original;
        }
        // A lazy slot may bind to something that is loaded later, so it must wait for its call.
        if !calls.is_empty() && map.value(DT_PLTGOT).is_some_and(|it| arch::lazy_marker(it) != 0) {
            for (index, slot) in calls.iter().enumerate() {
                let place = map.bias().wrapping_add(slot.address.into()) as *mut u64;
                place.write_unaligned(map.bias().wrapping_add(*unbound.add(index)));
            }
        }
    }
    0
}

extern "C" fn on_done() -> u64 {
    // SAFETY: only installed hooks make the entry that leads here.
    let replay = unsafe { Replay::get() };
    replay.pending = replay.pending.saturating_sub(1);
    0
}
