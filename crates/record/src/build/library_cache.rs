//! Takes out of a recording what ld.so holds of `ld.so.cache` besides its content.
//!
//! Each recording reports different `stat` fields for the file. A word that changes with a field is
//! where ld.so stores it, and a field that is kept in any other way is a word that nothing explains.
//!
//! Up to glibc 2.43, ld.so unmaps the file and keeps its size and a pointer into it. The next
//! look-up sets both before it reads them, so a snapshot stores neither, and is the same for all
//! versions of the file that give its start the same results. From 2.44 on, the file stays mapped,
//! and ld.so compares its device, inode and mtime at each look-up. Those are filled in at each start.

use forelink_format::snapshot::Fill;
use forelink_format::{Place, Region};

use super::model::{Model, put};
use crate::record::Recording;

/// The loader's words that hold a reported field, each with that field's index.
pub struct ReportedWords(Vec<(Place, usize)>);

impl ReportedWords {
    pub fn find(first: &Recording, second: &Recording) -> ReportedWords {
        let runs = first.dirty.runs.iter().filter(|run| run.place.region == Region::Loader);
        let words = runs
            .flat_map(|run| (0..run.bytes.len() as u64).step_by(8).map(|at| run.place.plus(at)));
        let find_field = |word| {
            let mut fields = 0..first.reported_fields.len();
            Some((
                word,
                fields.find(|&it| holds_field(first, word, it) && holds_field(second, word, it))?,
            ))
        };
        ReportedWords(words.filter_map(find_field).collect())
    }

    pub fn clear(&self, mut recording: Recording) -> Recording {
        for &(word, field) in &self.0 {
            if holds_field(&recording, word, field) {
                put(&mut recording.dirty, word, &[0; 8]);
            }
        }
        recording
    }

    /// `file_index` is that of `ld.so.cache` among the inputs.
    pub fn add_fills(&self, model: &mut Model, recording: &Recording, file_index: usize) {
        model.fills.extend(self.0.iter().filter_map(|&(place, field)| {
            let value = recording.reported_fields[field].live_value?;
            Some(Fill { place, value, operand: file_index as u32 })
        }));
    }
}

fn holds_field(recording: &Recording, word: Place, field: usize) -> bool {
    recording
        .reported_fields
        .get(field)
        .is_some_and(|it| recording.dirty.word(word) == Some(it.value))
}

/// In the format that glibc 2.31 writes, the pointer's offset depends on the number of entries.
pub fn normalize_dangling_pointers(model: &mut Model) {
    let dangling = model.words.iter_mut().filter(|word| word.target.region == Region::Discarded);
    dangling.for_each(|word| word.target.offset = 0);
}
