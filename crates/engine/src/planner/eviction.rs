//! Which entries to remove, for absent programs and for the size limit.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::SystemTime;

use forelink_model::{Origin, StartId};

/// The entries of one start, either for this machine or for another one.
#[derive(Clone, Debug)]
pub struct Owner {
    pub start: StartId,
    /// `None` if the recipe cannot be read.
    pub origin: Option<Origin>,
    pub is_other_machine: bool,
    pub is_program_absent: bool,
    pub has_profile: bool,
    /// Each file once, with its size.
    pub files: Vec<(PathBuf, u64)>,
    pub modified: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub owner_index: usize,
    /// False if the cause is an absent program.
    pub is_for_limit: bool,
    /// The size of the files that no other owner lists.
    pub freed_bytes: u64,
    pub removes_recipe: bool,
}

/// Returns the evictions, and the size that is left. The entries of `newest` stay, however large;
/// without it, those that were built last do. With `drops_absent`, all entries of absent programs go.
///
/// A recipe goes only if it holds nothing of the user's: a later command would create the same one.
pub fn plan_evictions(
    owners: &[Owner],
    limit: u64,
    newest: Option<StartId>,
    drops_absent: bool,
) -> (Vec<Eviction>, u64) {
    let (mut reference_counts, mut total) = (HashMap::<&PathBuf, usize>::new(), 0);
    let mut owner_counts = HashMap::<StartId, usize>::new();
    for owner in owners {
        *owner_counts.entry(owner.start).or_default() += 1;
        for (path, size) in &owner.files {
            let count = reference_counts.entry(path).or_default();
            total += if *count == 0 { *size } else { 0 };
            *count += 1;
        }
    }
    let is_from_policy = |owner: &Owner| owner.origin == Some(Origin::AllPolicy);
    let newest = newest.or_else(|| {
        let is_candidate =
            |it: &&Owner| !is_from_policy(it) && !it.is_other_machine && !it.files.is_empty();
        Some(owners.iter().filter(is_candidate).max_by_key(|it| it.modified)?.start)
    });
    let mut order: Vec<usize> = (0..owners.len()).collect();
    order.sort_by_cached_key(|&index| {
        let owner = &owners[index];
        let policy_size =
            is_from_policy(owner).then(|| owner.files.iter().map(|it| it.1).sum::<u64>());
        (!owner.is_program_absent, !owner.is_other_machine, Reverse(policy_size), owner.modified)
    });

    let mut evictions = Vec::new();
    for owner_index in order {
        let owner = &owners[owner_index];
        let removes_recipe = matches!(owner.origin, Some(Origin::AllPolicy | Origin::FirstRun))
            && !owner.has_profile
            && owner_counts[&owner.start] == 1;
        // A page plan and `dlopen` bindings are the reason why the user ran `learn`.
        let is_pinned =
            !owner.is_other_machine && (owner.has_profile || Some(owner.start) == newest);
        let is_evicted = match owner.is_program_absent {
            true => drops_absent || removes_recipe || total > limit,
            false => total > limit && !is_pinned && !owner.files.is_empty(),
        };
        if is_evicted {
            let mut freed_bytes = 0;
            for (path, size) in &owner.files {
                let count = reference_counts.get_mut(path).expect("each file was counted");
                *count -= 1;
                freed_bytes += if *count == 0 { *size } else { 0 };
            }
            total = total.saturating_sub(freed_bytes);
            *owner_counts.get_mut(&owner.start).expect("each start was counted") -= 1;
            let is_for_limit = !owner.is_program_absent;
            evictions.push(Eviction { owner_index, is_for_limit, freed_bytes, removes_recipe });
        }
    }
    (evictions, total)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use Origin::*;

    use super::*;

    /// Each owner has a file of its own, and shares one of 5 bytes. A higher `id` is newer.
    fn create_owner(id: u64, origin: Origin, size: u64) -> Owner {
        Owner {
            start: StartId(id),
            origin: Some(origin),
            is_other_machine: false,
            is_program_absent: false,
            has_profile: false,
            files: vec![(format!("{id}-{size}").into(), size), ("shared".into(), 5)],
            modified: Some(SystemTime::UNIX_EPOCH + Duration::from_secs(id)),
        }
    }

    #[test]
    fn entries_go_in_order_and_user_data_stays() {
        let owners = [
            create_owner(0, Explicit, 10),
            create_owner(1, FirstRun, 10),
            create_owner(2, AllPolicy, 10),
            create_owner(3, AllPolicy, 20),
            Owner { has_profile: true, ..create_owner(4, FirstRun, 10) },
            Owner { is_program_absent: true, ..create_owner(5, Explicit, 10) },
            Owner { is_other_machine: true, ..create_owner(2, AllPolicy, 11) },
            Owner { origin: None, ..create_owner(7, Explicit, 10) },
            create_owner(8, Explicit, 10),
        ];
        // The index of each evicted owner, and whether its recipe goes too.
        let all = [(5, false), (6, false), (3, true), (2, true), (0, false), (1, true), (7, false)];
        for (limit, newest, drops_absent, expected, expected_total) in [
            (106, None, false, &all[..0], 106),
            (106, None, true, &all[..1], 96),
            (105, None, false, &all[..1], 96),
            (84, None, false, &all[..3], 65),
            (0, None, false, &all[..], 25),
            (0, Some(StartId(7)), false, &[&all[..6], &[(8, false)]].concat(), 25),
        ] {
            let (evictions, total) = plan_evictions(&owners, limit, newest, drops_absent);
            let actual: Vec<_> =
                evictions.iter().map(|it| (it.owner_index, it.removes_recipe)).collect();
            assert_eq!((&actual[..], total), (expected, expected_total), "limit {limit}");
        }
    }

    #[test]
    fn an_absent_program_loses_only_a_recipe_that_holds_nothing() {
        for (origin, has_profile, has_other_machine, expected) in [
            (Explicit, false, false, false),
            (FirstRun, true, false, false),
            (AllPolicy, true, false, false),
            (AllPolicy, false, true, false),
            (AllPolicy, false, false, true),
            (FirstRun, false, false, true),
        ] {
            let owner = Owner { has_profile, ..create_owner(1, origin, 10) };
            let mut owners = vec![Owner { is_program_absent: true, ..owner.clone() }];
            owners.extend(has_other_machine.then_some(Owner { is_other_machine: true, ..owner }));
            let (evictions, _) = plan_evictions(&owners, u64::MAX, None, true);
            let actual: Vec<_> = evictions.iter().map(|it| it.removes_recipe).collect();
            assert_eq!(actual, [expected], "{origin:?} {has_profile} {has_other_machine}");
        }
    }
}
