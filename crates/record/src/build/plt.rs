//! Binds lazy PLT slots ahead of time, with the answers that the loader gives under `LD_BIND_NOW`.
//!
//! A later `dlopen` only appends to the scope, so a symbol that is found now would be found in the
//! same place at its first call. One that is not found might appear, and its slot stays lazy.

use anyhow::Result;
use forelink_format::elf::{DT_JMPREL, Relocation};
use forelink_format::{Place, Region};

use super::model::{Model, Word, put};
use crate::inputs::Inputs;
use crate::record::{Layout, Recording, Subject, record};
use crate::{Declined, arch};

pub fn bind(
    model: &mut Model,
    subject: Subject,
    lazy: &Recording,
    inputs: &mut Inputs,
) -> Result<()> {
    let bound = match record(subject, inputs, Layout { bind_now: true, ..Layout::FIRST }) {
        Ok(bound) if bound.objects == lazy.objects && bound.span == lazy.span => bound,
        // Some function exists nowhere. It does no harm until it is called.
        Err(error) if !error.is::<Declined>() => return Err(error),
        _ => return Ok(()),
    };
    let mut added = Vec::new();
    for (&index, object) in &lazy.objects {
        let Some(elf) = &inputs.files[index].elf else { continue };
        for relocation in
            elf.table::<Relocation>(DT_JMPREL)?.iter().filter(|it| it.kind == arch::R_JUMP_SLOT)
        {
            let place = object.plus(relocation.address);
            let (Some(before), Some(after)) = (lazy.dirty.word(place), bound.dirty.word(place))
            else {
                continue;
            };
            let Some(target) = (before != after).then(|| function(&bound, after)).flatten() else {
                continue;
            };
            match model.word_index(place) {
                Some(known) => model.words[known].target = target,
                None => {
                    put(&mut model.constant, place, &[0; 8]);
                    added.push(Word { place, target });
                }
            }
        }
    }
    model.words.extend(added);
    model.words.sort_by_key(|word| word.place);
    Ok(())
}

/// The place of code at `address`. Null and a deferred resolver's marker have none.
fn function(recording: &Recording, address: u64) -> Option<Place> {
    let place = recording.place(address);
    let is_code =
        || recording.area(place).is_some_and(|area| area.protection & libc::PROT_EXEC as u32 != 0);
    (place.region == Region::Vdso || is_code()).then_some(place)
}
