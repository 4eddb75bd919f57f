//! Matches the objects of a load that is under way with the members of a recorded one.
//!
//! A binding depends on the global scope, and on the order and content of the load's own scope.
//! That order follows from which object answers to each needed name. Which of those objects were
//! loaded before makes no difference, nor does a further global object that has none of the symbols.

use forelink_format::bindings::{Bindings, Body, Coverage, Member};
use forelink_format::{Reason, digest};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bindings_file::BindingsFile;
use crate::link_map::LinkMap;
use crate::memory::allocate_permanently;

pub struct Matcher {
    pub bindings: Bindings<'static>,
    /// For each object, the link map that is known to be it.
    known: &'static mut [u64],
    /// A buffer for the members of one load, and for its needs.
    found: &'static mut [FoundMember],
}

/// The address of a link map, or zero. Its lowest bit tells whether the present load mapped it.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct FoundMember(u64);

pub struct LiveLoad {
    /// The global scope, as far as the record has one, and the rest of it.
    pub global: &'static [LinkMap],
    pub added_global: &'static [LinkMap],
    pub root: LinkMap,
    /// How many files the load has mapped so far.
    pub count: usize,
}

pub enum Match<'a> {
    /// Each needed name leads to a loaded object, so ld.so maps nothing more.
    Complete(&'a [FoundMember]),
    /// It can still match after this many more objects.
    Incomplete { missing_count: usize },
}

impl FoundMember {
    const NONE: FoundMember = FoundMember(0);

    fn new(map: LinkMap, is_new: bool) -> FoundMember {
        FoundMember(map.address() | u64::from(is_new))
    }

    fn is_new(self) -> bool {
        self.0 & 1 != 0
    }

    pub fn get_map(self) -> LinkMap {
        // SAFETY: a `Match::Complete` holds only link maps of the present load.
        unsafe { LinkMap::from_address(self.0 & !1) }
    }
}

/// Returns the members that the present load has mapped, with their link maps.
pub fn list_new_members<'a>(
    members: &'a [Member],
    found: &'a [FoundMember],
) -> impl Iterator<Item = (&'a Member, LinkMap)> + Clone {
    members.iter().zip(found).filter(|it| it.1.is_new()).map(|(member, it)| (member, it.get_map()))
}

impl Matcher {
    pub fn read(file: &mut BindingsFile, cache: &[u8]) -> Result<Matcher, Reason> {
        let bindings = file.read_index(cache)?;
        let size = 8 * (bindings.objects.len() as u64 + bindings.header.most_entries);
        let memory = allocate_permanently(size).or(Err(Reason::CallFailed))?;
        let (known, rest) = <[u64]>::mut_from_prefix_with_elems(memory, bindings.objects.len())
            .or(Err(Reason::Damaged))?;
        let found = <[FoundMember]>::mut_from_bytes(rest).or(Err(Reason::Damaged))?;
        Ok(Matcher { bindings, known, found })
    }

    /// The address of the new object `map` may have been another object's.
    pub fn forget_address(&mut self, map: LinkMap) {
        self.known.iter_mut().filter(|it| **it == map.address()).for_each(|it| *it = 0);
    }

    /// Finds the link map of each member of `body`. `ordered` are those that follow the global
    /// scope. Returns `None` if `live` is another load.
    pub fn find_members(
        &mut self,
        body: &Body,
        live: &LiveLoad,
        ordered: impl Iterator<Item = LinkMap>,
    ) -> Option<Match<'_>> {
        let (Body { members, needs, .. }, offsets) = (*body, &self.bindings.header.offsets);
        let buffer = self.found.get_mut(..members.len() + needs.len())?;
        buffer.fill(FoundMember::NONE);
        let (found, answers) = buffer.split_at_mut_checked(members.len())?;
        let mut assign = |index: usize, candidate: FoundMember| {
            let (member, chosen) = (members.get(index)?, found.get_mut(index)?);
            if *chosen != FoundMember::NONE {
                return (*chosen == candidate).then_some(());
            }
            let (map, object) = (candidate.get_map(), member.object as usize);
            let (known, object) = (self.known.get_mut(object)?, self.bindings.objects.get(object)?);
            let is_same = *known == map.address() || map.has_content(object, &self.bindings);
            let is_unsafe =
                candidate.is_new() && member.coverage == Coverage::UnrecordedWithResolvers;
            (is_same && !is_unsafe).then(|| (*known, *chosen) = (map.address(), candidate))
        };
        let global = live.global.iter().map(|&map| FoundMember::new(map, false));
        let leading = global.chain(ordered.map(|map| FoundMember::new(map, true)));
        leading.enumerate().try_for_each(|(index, it)| assign(index, it))?;

        let (mut unanswered_count, mut is_new) = (needs.len(), false);
        for map in live.root.head().onwards() {
            if unanswered_count == 0 {
                break;
            }
            is_new |= map == live.root;
            let (candidate, mut assigned_member) = (FoundMember::new(map, is_new), None);
            for name in map.names(offsets) {
                // ld.so takes the first object that answers to a name.
                if let Ok(index) = needs.binary_search_by_key(&digest(name, 0), |need| need.name)
                    && let answer @ &mut FoundMember::NONE = answers.get_mut(index)?
                {
                    (*answer, unanswered_count) = (candidate, unanswered_count - 1);
                    let member = needs.get(index)?.member as usize;
                    // Two members with equal content are still two objects.
                    (*assigned_member.get_or_insert(member) == member).then_some(())?;
                    assign(member, candidate)?;
                }
            }
        }
        let missing_count = found.iter().filter(|&&it| it == FoundMember::NONE).count();
        let new_count = found.iter().filter(|it| it.is_new()).count();
        let is_interposed =
            || live.added_global.iter().any(|map| map.may_define_any(body.local_hashes, offsets));
        match (unanswered_count, missing_count) {
            (0, 0) if new_count == live.count && !is_interposed() => Some(Match::Complete(found)),
            (0, _) => None,
            _ => Some(Match::Incomplete { missing_count: missing_count.max(1) }),
        }
    }
}
