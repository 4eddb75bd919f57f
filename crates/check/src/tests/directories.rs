//! A search directory misses exactly when one of its absent names appears, whichever proof it has.

use std::collections::BTreeSet;
use std::format;
use std::prelude::rust_2024::*;

use forelink_format::snapshot::{Snapshot, SnapshotDraft};
use forelink_format::{SearchDirectory, Span};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::fake::{DEVICE, FakeSystem};
use crate::{check_path, digest_listing};

const NAME_COUNT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proof {
    LocalTimes,
    ServerTimes,
    Listing,
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn only_a_name_that_was_absent_is_a_miss(
        absent in prop::collection::btree_set(0..NAME_COUNT, 1..NAME_COUNT),
        added in prop::collection::btree_set(0..NAME_COUNT, 0..3),
        proof in prop::sample::select(&[Proof::LocalTimes, Proof::ServerTimes, Proof::Listing]),
        allows_optional_calls: bool,
    ) {
        let (mut system, mut draft) = (FakeSystem::default(), SnapshotDraft::default());
        system.add_directory("/lib");
        system.add_file("/lib/other", b"");
        let mut bitmap = [0u8; NAME_COUNT / 8];
        absent.iter().for_each(|index| bitmap[index / 8] |= 1 << (index % 8));
        for index in 0..NAME_COUNT {
            draft.names.push(Span::append_string(&mut draft.text, format!("{index}").as_bytes()));
        }
        let mut directory = SearchDirectory {
            path: Span::append_string(&mut draft.text, b"/lib/."),
            absent_names: Span::append(&mut draft.text, bitmap),
            ..SearchDirectory::default()
        };
        match proof {
            Proof::Listing => {
                directory.listing_digest = digest_listing(&&system, c"/lib/.", 1).unwrap()
            }
            _ => directory.identity = system.get_node("/lib").status.identity,
        }
        directory.device = if proof == Proof::LocalTimes { DEVICE } else { 0 };
        draft.directories.push(directory);

        for index in &added {
            system.add_file(&format!("/lib/{index}"), b"");
            system.get_node("/lib").status.identity.changed[1] += i64::from(proof != Proof::Listing);
        }
        let bytes = draft.to_bytes();
        let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        let snapshot = Snapshot::parse(words.as_bytes()).unwrap();
        let result = check_path(&&system, &snapshot, 0, allows_optional_calls);

        let is_proven = added.is_empty() && (proof == Proof::LocalTimes || allows_optional_calls);
        let expected = match BTreeSet::intersection(&absent, &added).next() {
            Some(index) => Err(format!("/lib/{index}").into_bytes()),
            None => Ok(if is_proven { 0 } else { absent.len() }),
        };
        prop_assert_eq!(result.map_err(|it| [it.detail, it.detail_suffix].concat()), expected);
    }
}
