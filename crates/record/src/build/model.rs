//! The process that the loader makes, as a function of the regions' bases.
//!
//! It comes from comparing bytes, not from reading relocations: the loader's own data has none,
//! and a pointer can be unaligned, tagged, or outside its object.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use forelink_format::snapshot::{Answer, Call, Fill, Live, Resolver};
use forelink_format::{Bases, Place, Region};

use crate::decline;
use crate::inputs::Inputs;
use crate::record::{Memory, RawCall, Recording, Run, Source};

/// The regions that a 64-bit word can move with.
const MOVERS: [Region; 14] = [
    Region::Libraries,
    Region::Executable,
    Region::Loader,
    Region::Vdso,
    Region::Stack,
    Region::Environment,
    Region::AuxiliaryVector,
    Region::Platform,
    Region::Random,
    Region::Discarded,
    Region::Break,
    Region::Canary,
    Region::PointerGuard,
    Region::Resolved,
];
const COUNTS: [(Region, Live); 2] =
    [(Region::ThreadId, Live::ThreadId), (Region::ArgumentCount, Live::ArgumentCount)];

/// The word at `place` holds the address of `target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word {
    pub place: Place,
    pub target: Place,
}

pub struct Model {
    /// The written pages, with zeros where a word or a fill goes.
    pub constant: Memory,
    /// In the order of their places.
    pub words: Vec<Word>,
    pub fills: Vec<Fill>,
    pub calls: Vec<Call>,
    pub resolvers: Vec<Resolver>,
}

/// The bases of two recordings.
struct Pair<'a>(&'a Bases, &'a Bases);

impl Pair<'_> {
    /// What a value points into, given that it went from `before` to `after`.
    fn target(&self, before: u64, after: u64) -> Option<Place> {
        let distance = after.wrapping_sub(before);
        let moved_alike =
            |&region: &Region| self.1[region].wrapping_sub(self.0[region]) == distance;
        let region = [Region::Absolute].into_iter().chain(MOVERS).find(moved_alike)?;
        Some(region.at(before.wrapping_sub(self.0[region])))
    }

    /// Explains each difference between two runs and zeroes it in `constant`, or gives its place.
    fn explain(
        &self,
        constant: &mut Run,
        other: &[u8],
        words: &mut Vec<Word>,
        fills: &mut Vec<Fill>,
    ) -> Result<(), Place> {
        let word =
            |bytes: &[u8], at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let count = |bytes: &[u8], at: usize| {
            Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
        };
        let mut done = 0;
        while let Some(differs) = first_difference(&constant.bytes, other, done) {
            let bytes = &constant.bytes;
            let starts = [differs & !7].into_iter().chain(differs.saturating_sub(7)..=differs);
            let moving = |at| Some((at, self.target(word(bytes, at)?, word(other, at)?)?));
            let at = differs & !3;
            let counts = |(region, _): &(Region, Live)| {
                (count(bytes, at), count(other, at))
                    == (Some(self.0[*region]), Some(self.1[*region]))
            };
            let explained =
                if let Some((at, target)) = starts.filter(|&at| at >= done).find_map(moving) {
                    words.push(Word { place: constant.place.plus(at as u64), target });
                    at..at + 8
                } else if let Some((_, value)) = COUNTS.into_iter().find(counts) {
                    fills.push(Fill { place: constant.place.plus(at as u64), value, operand: 0 });
                    at..at + 4
                } else {
                    return Err(constant.place.plus(differs as u64));
                };
            done = explained.end;
            constant.bytes[explained].fill(0);
        }
        Ok(())
    }

    fn call(&self, before: &RawCall, after: &RawCall) -> Option<Call> {
        let mut call = Call { number: before.number as u32, ..Call::default() };
        for (argument, (&before, &after)) in
            call.arguments.iter_mut().zip(before.arguments.iter().zip(&after.arguments))
        {
            *argument = self.target(before, after)?;
        }
        match before.number {
            libc::SYS_set_tid_address => call.answer = Answer::ThreadId,
            libc::SYS_getrandom => call.answer = Answer::Any,
            _ => {
                call.result =
                    Some(before.result as i32).filter(|_| before.result == after.result)?
            }
        }
        (before.number == after.number).then_some(call)
    }
}

fn first_difference(one: &[u8], other: &[u8], from: usize) -> Option<usize> {
    let (one, other) = (one.get(from..)?, other.get(from..)?);
    let same = 8 * one
        .as_chunks::<8>()
        .0
        .iter()
        .zip(other.as_chunks::<8>().0)
        .take_while(|(a, b)| a == b)
        .count();
    Some(from + same + one[same..].iter().zip(&other[same..]).position(|(a, b)| a != b)?)
}

fn has_same_pages(one: &Memory, other: &Memory) -> bool {
    let shape = |run: &Run| (run.place, run.bytes.len());
    one.runs.iter().map(shape).eq(other.runs.iter().map(shape))
}

fn unexplained<T>(place: Place, recording: &Recording, inputs: &Inputs) -> Result<T> {
    let owner = match (place.region, recording.area(place).map(|area| area.source)) {
        (_, Some(Source::File { input, .. })) => inputs.files[input].path.display().to_string(),
        (Region::Executable, _) => "the program".into(),
        _ => "the loader's data".into(),
    };
    decline!(
        "a word in {owner} differs between starts in a way that forelink cannot reproduce ({place:x?})"
    )
}

impl Model {
    pub fn compare(first: &Recording, second: &Recording, inputs: &Inputs) -> Result<Model> {
        let pair = Pair(&first.bases, &second.bases);
        let calls =
            first.calls.iter().zip(&second.calls).map(|(before, after)| pair.call(before, after));
        let calls: Option<Vec<Call>> = calls.collect();
        let is_alike = (&first.areas, &first.resolvers, first.calls.len())
            == (&second.areas, &second.resolvers, second.calls.len());
        let Some(calls) = calls.filter(|_| is_alike && has_same_pages(&first.dirty, &second.dirty))
        else {
            decline!("the loader does not do the same at each start");
        };
        let mut model = Model {
            constant: first.dirty.clone(),
            words: Vec::new(),
            fills: Vec::new(),
            calls,
            resolvers: Vec::new(),
        };
        for (constant, other) in model.constant.runs.iter_mut().zip(&second.dirty.runs) {
            if let Err(place) =
                pair.explain(constant, &other.bytes, &mut model.words, &mut model.fills)
            {
                return unexplained(place, first, inputs);
            }
        }
        Ok(model)
    }

    /// Predicts a recording that the model was not made from, and compares every byte. This is
    /// what makes a glibc that forelink has never seen safe.
    pub fn prove(&self, recording: &Recording, inputs: &Inputs) -> Result<()> {
        let bases = &recording.bases;
        let is_predicted = |(call, made): (&Call, &RawCall)| {
            call.arguments
                .iter()
                .zip(&made.arguments)
                .all(|(&place, &argument)| bases.address(place) == argument)
        };
        let same_calls = self.calls.len() == recording.calls.len()
            && self.calls.iter().zip(&recording.calls).all(is_predicted);
        if !same_calls || !has_same_pages(&self.constant, &recording.dirty) {
            decline!("the loader does not do the same at each start");
        }
        let mut predicted = self.constant.clone();
        for word in &self.words {
            put(&mut predicted, word.place, &bases.address(word.target).to_ne_bytes());
        }
        for fill in &self.fills {
            for (region, _) in COUNTS.into_iter().filter(|&(_, value)| value == fill.value) {
                put(&mut predicted, fill.place, &(bases[region] as u32).to_ne_bytes());
            }
        }
        for (run, recorded) in predicted.runs.iter().zip(&recording.dirty.runs) {
            if let Some(at) = first_difference(&run.bytes, &recorded.bytes, 0) {
                return unexplained(run.place.plus(at as u64), recording, inputs);
            }
        }
        Ok(())
    }

    /// Finds each library's device and inode numbers, which ld.so keeps to recognise the file under
    /// another name. A reboot changes the first, and packing an image changes the second.
    pub fn take_devices(&mut self, recording: &Recording, inputs: &Inputs) -> Result<()> {
        let numbers =
            |index: usize| [inputs.files[index].status.dev(), inputs.files[index].status.ino()];
        let mut missing: HashMap<_, _> =
            recording.objects.keys().filter(|&&it| it != 0).map(|&it| (numbers(it), it)).collect();
        let own = |area: &&crate::record::Area| match area.place.region {
            Region::Libraries => area.source == Source::Zero,
            region => region == Region::Loader,
        };
        let page = crate::machine::page_size();
        for area in recording.areas.iter().filter(own) {
            let pages =
                (0..area.length).step_by(page as usize).map(|offset| area.place.plus(offset));
            let written = pages.filter(|&place| recording.dirty.get(place, page).is_some());
            for place in
                written.flat_map(|start| (0..page).step_by(8).map(move |offset| start.plus(offset)))
            {
                let Some(device) =
                    recording.dirty.word(place).filter(|&it| it != 0 && it >> 44 == 0)
                else {
                    continue;
                };
                if let Some(index) = recording
                    .dirty
                    .word(place.plus(8))
                    .and_then(|inode| missing.remove(&[device, inode]))
                {
                    for (place, value) in [(place, Live::Device), (place.plus(8), Live::Inode)] {
                        self.fills.push(Fill { place, value, operand: index as u32 });
                        put(&mut self.constant, place, &[0; 8]);
                    }
                }
            }
        }
        if !missing.is_empty() {
            decline!("the loader identifies libraries in a way that forelink does not know");
        }
        Ok(())
    }

    pub fn word_index(&self, place: Place) -> Option<usize> {
        self.words.binary_search_by_key(&place, |word| word.place).ok()
    }

    /// The words that start from `start` and before `end`.
    pub fn words_in(&self, start: Place, end: Place) -> &[Word] {
        let index = |place| self.words.partition_point(|word| word.place < place);
        &self.words[index(start)..index(end)]
    }
}

/// Overwrites bytes that the model knows to be in `memory`.
pub fn put(memory: &mut Memory, place: Place, bytes: &[u8]) {
    memory.get_mut(place, bytes.len() as u64).expect("it was found there").copy_from_slice(bytes);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// Pointers at any alignment, with any tag, among any other bytes.
        #[test]
        fn finds_exactly_the_planted_pointers(
            pieces in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..20), 0..4usize, any::<u64>()), 1..40),
        ) {
            let mut bases = [Bases::default(); 2];
            for (region, distance) in Region::OBJECTS.into_iter().zip([0x12_3457_1000, 0x7_6543_3000, 0x3f_0f0f_5000, 0x1_1111_7000]) {
                bases[0][region] = 0x3000_0000_0000;
                bases[1][region] = 0x3000_0000_0000 + distance;
            }
            let (mut images, mut planted) = ([Vec::new(), Vec::new()], Vec::new());
            for (filler, region, offset) in pieces {
                let target = Region::OBJECTS[region].at(offset);
                planted.push(Word { place: Region::Libraries.at((images[0].len() + filler.len()) as u64), target });
                for (image, bases) in images.iter_mut().zip(&bases) {
                    image.extend(filler.iter().chain(&bases.address(target).to_ne_bytes()));
                }
            }
            let mut constant = Run { place: Region::Libraries.at(0), bytes: images[0].clone() };
            let mut words = Vec::new();
            prop_assert_eq!(Pair(&bases[0], &bases[1]).explain(&mut constant, &images[1], &mut words, &mut Vec::new()), Ok(()));
            prop_assert_eq!(words, planted);
        }
    }

    #[test]
    fn a_random_word_is_not_explained() {
        let bases = Bases::default();
        let mut constant = Run { place: Region::Loader.at(0), bytes: [[0; 8], [7; 8]].concat() };
        let outcome = Pair(&bases, &bases).explain(
            &mut constant,
            &[[0; 8], [9; 8]].concat(),
            &mut Vec::new(),
            &mut Vec::new(),
        );
        assert_eq!(outcome, Err(Region::Loader.at(8)));
    }
}
