//! Turns what the loader wrote during a load into a bindings file's tables.
//!
//! A slot is taken only if it holds the address of a plain symbol of the very name that its
//! relocation asks for. All else is left to ld.so: ifuncs, unique symbols, TLS and copies.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use forelink_check::arch::page_size;
use forelink_format::bindings::*;
use forelink_format::container::get_checksum;
use forelink_format::elf::{DT_RELACOUNT, Relocation};
use forelink_format::{Extent, Span, digest};
use forelink_trace::Tracee;
use zerocopy::IntoBytes;

use super::maps;
use super::object::{Mapped, STT_GNU_IFUNC};
use super::session::Session;
use crate::{arch, decline};

const STB_WEAK: u8 = 2;
const STB_GNU_UNIQUE: u8 = 10;
const SHN_ABS: u16 = 0xfff1;

/// How a load's scope comes about.
pub enum Kind<'a> {
    /// With the names in `LD_PRELOAD`.
    Start(&'a [&'a [u8]]),
    Dlopen,
}

#[derive(Default)]
pub struct Tables {
    draft: BindingsDraft,
    /// Whether an object may be known by its file's identity, which no other machine shares.
    is_local: bool,
    objects: HashMap<(u64, u64), u32>,
    /// For each object: the digests of the names that it gives a meaning beyond an address.
    special: Vec<HashSet<u64>>,
    /// One for each scope, in the order of their first loads.
    loads: Vec<LoadDraft>,
    load_indices: HashMap<u64, usize>,
}

/// An object's bindings depend on its scope, and not on which of the members were loaded before.
/// So all loads with one scope add to one record.
struct LoadDraft {
    load: Load,
    needs: Vec<Need>,
    members: Vec<MemberDraft>,
}

struct MemberDraft {
    object: u32,
    has_resolvers: bool,
    /// Whether an ifunc resolver may run before ld.so relocates this member, and use it.
    is_late_provider: bool,
    /// `None` until a load maps it.
    relocations: Option<Relocations>,
}

#[derive(Default)]
struct Relocations {
    /// The slots and the kept entries, of `DT_RELA` and of `DT_JMPREL`.
    tables: [(Vec<Slot>, Vec<Span>); 2],
    dense: Span,
    /// For each slot: the member that it binds to, and the GNU hash of its symbol.
    hashes: Vec<(u32, u32)>,
}

/// The members of one load.
struct Scope<'a> {
    members: Vec<&'a Mapped>,
    /// Their indices, by the address at which each begins.
    by_address: Vec<(u64, usize)>,
    special: HashSet<u64>,
    /// For each member that was asked about: its symbols' names and values, and which are defined.
    symbols: HashMap<usize, HashMap<(&'a [u8], u64), bool>>,
}

impl Tables {
    pub fn new(is_local: bool) -> Tables {
        Tables { is_local, ..Tables::default() }
    }

    /// Adds the load that `session` has just finished, and returns the digest of its scope if it
    /// mapped anything.
    pub fn add(&mut self, session: &Session, kind: Kind) -> Result<Option<u64>> {
        let (tracee, fresh, (maps, offsets)) = (&*session.tracee, &session.fresh, session.maps());
        let Some(&root) = fresh.first() else { return Ok(None) };
        let own = maps.search_list(tracee, root)?;
        let (global, is_deep, preloads) = match kind {
            Kind::Start(preloads) => (Vec::new(), false, preloads),
            Kind::Dlopen => {
                (maps.search_list(tracee, maps.program)?, maps.is_deep(tracee, root)?, &[][..])
            }
        };
        let mut order = if matches!(kind, Kind::Dlopen) { global.clone() } else { fresh.clone() };
        let listed: HashSet<u64> = order.iter().copied().collect();
        order.extend(own.iter().filter(|map| !listed.contains(map)));
        let object = |map: &u64| session.objects.get(map).map(|it| &**it);
        let Some(members) = order.iter().map(object).collect::<Option<Vec<_>>>() else {
            decline!("it names the vDSO as a dependency")
        };
        let mut names = preloads.to_vec();
        for member in own.iter().filter_map(object) {
            names.extend(member.needs()?);
        }
        let answers = answers(session)?;
        let mut needs = BTreeMap::new();
        for name in names {
            let found = answers.get(name).and_then(|map| order.iter().position(|it| it == map));
            let Some(member) = found else { decline!("{} was not loaded", name.escape_ascii()) };
            needs.insert(digest(name, 0), member);
        }

        let counts = [global.len(), is_deep.into()].map(|it| it as u64);
        let contents = members.iter().flat_map(|it| [it.shape, it.content]);
        let answered = needs.iter().flat_map(|(&name, &member)| [name, member as u64]);
        let scope_digest =
            digest(contents.chain(counts).chain(answered).collect::<Vec<_>>().as_bytes(), 0);
        let known = self.load_indices.get(&scope_digest).map(|&index| &self.loads[index]);
        let is_new = |&index: &usize| {
            fresh.contains(&order[index])
                && known.is_none_or(|it| it.members[index].relocations.is_none())
        };
        let new_indices: Vec<usize> = (global.len()..order.len()).filter(is_new).collect();
        let Some(&last) = new_indices.last() else { return Ok(Some(scope_digest)) };
        if self.objects.is_empty() {
            let file =
                self.is_local.then(|| maps.file_offset(tracee, order[last], members[last].file));
            self.draft.header.offsets = Offsets { file: file.flatten().unwrap_or(0), ..offsets };
        }
        let objects: Vec<u32> = members.iter().map(|member| self.object(member)).collect();
        let special = objects.iter().flat_map(|&it| &self.special[it as usize]).copied().collect();
        let mut scope = Scope::new(members, special);
        let (mut late_providers, mut recorded) = (HashSet::new(), Vec::new());
        for index in new_indices {
            late_providers.extend(scope.find_late_providers(tracee, index, &needs)?);
            let relocations = match kind {
                // ld.so relocates itself in its own way.
                Kind::Start(_) if index == 1 => Relocations::default(),
                Kind::Start(_) => scope.split(tracee, index, None)?,
                Kind::Dlopen => {
                    let needed = scope.members[index].needs()?;
                    let needed = needed.iter().filter_map(|name| needs.get(&digest(name, 0)));
                    // The program is never closed.
                    let held = needed.copied().chain([0, index, objects.len()]).collect();
                    scope.split(tracee, index, Some(held))?
                }
            };
            recorded.push((index, relocations));
        }

        if !self.load_indices.contains_key(&scope_digest) {
            let create_member = |(index, &object): (usize, &u32)| {
                let has_resolvers = index >= global.len()
                    && !fresh.contains(&order[index])
                    && scope.members[index].has_resolvers()?;
                Ok(MemberDraft {
                    object,
                    has_resolvers,
                    is_late_provider: false,
                    relocations: None,
                })
            };
            let members = objects.iter().enumerate().map(create_member).collect::<Result<_>>()?;
            let load = Load {
                root: scope.members[global.len()].shape,
                scope: scope_digest,
                global_count: global.len() as u32,
                local_count: (order.len() - global.len()) as u32,
                is_deep: is_deep.into(),
                ..Load::default()
            };
            let needs = needs.iter().map(|(&name, &at)| Need { name, member: at as u64 }).collect();
            self.load_indices.insert(scope_digest, self.loads.len());
            self.loads.push(LoadDraft { load, needs, members });
        }
        let members = &mut self.loads[self.load_indices[&scope_digest]].members;
        late_providers.into_iter().for_each(|index| members[index].is_late_provider = true);
        recorded.into_iter().for_each(|(index, it)| members[index].relocations = Some(it));
        Ok(Some(scope_digest))
    }

    /// Returns the index, and the bodies that its loads refer to.
    pub fn finish(self) -> (BindingsDraft, Vec<u8>) {
        let (mut draft, mut bodies) = (self.draft, Vec::new());
        for LoadDraft { load, needs, members } in self.loads {
            let mut body = BodyDraft { needs, ..BodyDraft::default() };
            members.into_iter().for_each(|member| member.append_to(&mut body, load.global_count));
            body.local_hashes.sort_unstable();
            body.local_hashes.dedup();
            let coverage: Vec<_> = body.members.iter().map(|member| member.coverage).collect();
            let key = digest(coverage.as_bytes(), load.scope);
            body.header = key;
            let most_entries = &mut draft.header.most_entries;
            *most_entries = (*most_entries).max((body.members.len() + body.needs.len()) as u64);
            let bytes = body.to_bytes();
            let body = Extent { offset: bodies.len() as u64, length: bytes.len() as u64 };
            let body_checksum = get_checksum(&bytes).expect("it has an envelope");
            draft.loads.push(Load { key, body, body_checksum, ..load });
            bodies.extend(bytes);
        }
        (draft, bodies)
    }

    fn object(&mut self, mapped: &Mapped) -> u32 {
        let &Mapped { shape, content, .. } = mapped;
        *self.objects.entry((shape, content)).or_insert_with(|| {
            let special = mapped.symbols.definitions().filter(|(_, symbol)| {
                symbol.info >> 4 == STB_GNU_UNIQUE || symbol.info & 15 == STT_GNU_IFUNC
            });
            self.special.push(special.map(|(name, _)| digest(name, 0)).collect());
            let extents = Span::append(&mut self.draft.extents, mapped.extents.iter().copied());
            let identity = mapped.identity.filter(|_| self.draft.header.offsets.file != 0);
            let identity = identity.unwrap_or_default();
            let device = if identity.size == 0 { 0 } else { mapped.file[0] };
            self.draft.objects.push(Object { shape, content, extents, identity, device });
            self.draft.objects.len() as u32 - 1
        })
    }
}

impl MemberDraft {
    fn append_to(self, body: &mut BodyDraft, global_count: u32) {
        let coverage = match self.relocations {
            Some(_) => Coverage::Recorded,
            None if self.has_resolvers => Coverage::UnrecordedWithResolvers,
            None => Coverage::Unrecorded,
        };
        let Relocations { tables, dense, hashes } =
            self.relocations.filter(|_| !self.is_late_provider).unwrap_or_default();
        // A start has no global scope before its own.
        let local_hashes = hashes.iter().filter(|it| global_count != 0 && it.0 >= global_count);
        body.local_hashes.extend(local_hashes.map(|it| it.1));
        let [data, calls] = tables.map(|(slots, kept)| Table {
            slots: Span::append(&mut body.slots, slots),
            kept: Span::append(&mut body.kept, kept),
        });
        body.members.push(Member { object: self.object, data, calls, dense, coverage });
    }
}

/// For each name, the first object that answers to it.
fn answers(session: &Session) -> Result<HashMap<Vec<u8>, u64>> {
    let (tracee, mut answers) = (&*session.tracee, HashMap::new());
    for map in session.maps().0.all(tracee)? {
        let soname = session.objects.get(&map).and_then(|it| it.soname()).map(Vec::from);
        for name in
            maps::aliases(tracee, map)?.into_iter().chain([maps::name(tracee, map)?]).chain(soname)
        {
            answers.entry(name).or_insert(map);
        }
    }
    Ok(answers)
}

impl<'a> Scope<'a> {
    fn new(members: Vec<&'a Mapped>, special: HashSet<u64>) -> Self {
        let starts = members.iter().map(|it| it.bias.wrapping_add(it.elf.span().start));
        let mut by_address: Vec<_> = starts.zip(0..).collect();
        by_address.sort();
        Scope { members, by_address, special, symbols: HashMap::new() }
    }

    fn find_member(&self, address: u64) -> Option<usize> {
        let after = self.by_address.partition_point(|it| it.0 <= address);
        Some(self.by_address[after.checked_sub(1)?].1)
    }

    /// If member `index` has ifunc resolvers, returns the members that it imports from without
    /// depending on them. ld.so may relocate those after the resolvers have run, so a replay must
    /// not write their slots earlier. `needs` maps the digest of each needed name to a member.
    fn find_late_providers(
        &self,
        tracee: &Tracee,
        index: usize,
        needs: &BTreeMap<u64, usize>,
    ) -> Result<HashSet<usize>> {
        let (object, mut providers) = (self.members[index], HashSet::new());
        if !object.has_resolvers()? {
            return Ok(providers);
        }
        let relocations = object.read_all_relocations()?;
        let mut memory = Pages { tracee, pages: HashMap::new() };
        for relocation in
            relocations.iter().filter(|it| it.symbol != 0 && object.is_writable(it.address))
        {
            if object
                .symbols
                .entries
                .get(relocation.symbol as usize)
                .is_some_and(|it| it.section == 0)
            {
                let value = memory.word(object.bias.wrapping_add(relocation.address))?;
                providers.extend(value.and_then(|address| self.find_member(address)));
            }
        }
        let dependencies =
            object.needs()?.into_iter().filter_map(|name| needs.get(&digest(name, 0)));
        dependencies.chain([&index]).for_each(|member| _ = providers.remove(member));
        Ok(providers)
    }

    /// Divides a member's relocations into slots, and those that ld.so keeps.
    ///
    /// From the first binding to an object that is not `held` anyway, a `dlopen` learns that
    /// `dlclose` must keep that one, and in which order destructors run. So it keeps those too.
    fn split(
        &mut self,
        tracee: &Tracee,
        index: usize,
        mut held: Option<HashSet<usize>>,
    ) -> Result<Relocations> {
        let object = self.members[index];
        let Some(tables) = object.relocations()? else { return Ok(Relocations::default()) };
        let relative = object.elf.value(DT_RELACOUNT).unwrap_or(0) as usize;
        let packed = object.list_packed_addresses()?;
        let addresses = tables.iter().flatten().map(|it| it.address).chain(packed.iter().copied());
        let mut later: Vec<u64> = addresses.clone().skip(relative).collect();
        later.sort_unstable();
        // Two relocations of one address would depend on their order.
        if later.windows(2).any(|pair| pair[1] - pair[0] < 8) {
            return Ok(Relocations::default());
        }
        let mut memory = Pages { tracee, pages: HashMap::new() };
        let mut result = Relocations::default();
        for ((table, skipped), (slots, kept)) in
            tables.iter().zip([relative, 0]).zip(&mut result.tables)
        {
            for (position, relocation) in (0..).zip(table).skip(skipped) {
                let slot = match object.is_writable(relocation.address) {
                    true => memory.word(object.bias.wrapping_add(relocation.address))?,
                    false => None,
                };
                let slot = slot.and_then(|value| self.slot(object, relocation, value));
                // A kept entry counts too: bound elsewhere, it would not hold its member for the others.
                let get_hash = || object::elf::gnu_hash(object.symbols.name(relocation.symbol));
                result.hashes.extend(slot.map(|slot| (slot.member, get_hash())));
                let slot = slot
                    .filter(|it| held.as_mut().is_none_or(|all| !all.insert(it.member as usize)));
                match (slot, kept.last_mut()) {
                    (Some(slot), _) => slots.push(slot),
                    (None, Some(run)) if run.start + run.count == position => run.count += 1,
                    (None, _) => kept.push(Span { start: position, count: 1 }),
                }
            }
            slots.sort_by_key(|slot| slot.address);
        }
        Ok(Relocations { dense: object.dense_range(addresses).unwrap_or_default(), ..result })
    }

    /// The slot that gives `value` in any layout, if there is one.
    fn slot(&mut self, object: &'a Mapped, relocation: &Relocation, value: u64) -> Option<Slot> {
        let is_call = relocation.kind == arch::R_JUMP_SLOT;
        let symbol = object.symbols.entries.get(relocation.symbol as usize)?;
        let target = value.wrapping_sub(arch::address_addend(relocation, symbol)? as u64);
        let name = object.symbols.name(relocation.symbol);
        // ld.so warns if a program takes the address of a protected function in this way.
        let stands_in = is_call && symbol.section == 0 && symbol.value != 0;
        if name.is_empty() || stands_in || self.special.contains(&digest(name, 0)) {
            return None;
        }
        let (member, bias) = if target == 0 {
            let is_absent = symbol.info >> 4 == STB_WEAK && symbol.section == 0 && !is_call;
            is_absent.then_some((self.members.len(), 0))?
        } else {
            let member = self.find_member(target)?;
            let Mapped { symbols, bias, .. } = self.members[member];
            let known = self.symbols.entry(member).or_insert_with(|| {
                let entries = symbols.entries.iter().filter(|it| it.section != SHN_ABS);
                entries
                    .map(|it| ((symbols.string(it.name.into()), it.value), it.section != 0))
                    .collect()
            });
            // An undefined symbol with a value is a program's PLT entry, which stands for the function.
            let is_defined = *known.get(&(name, target.wrapping_sub(*bias)))?;
            ((is_defined || !is_call) && target != *bias).then_some((member, *bias))?
        };
        Some(Slot {
            address: relocation.address.try_into().ok()?,
            member: member as u32,
            offset: value.wrapping_sub(bias).try_into().ok()?,
        })
    }
}

/// Reads the process a page at a time.
struct Pages<'a> {
    tracee: &'a Tracee,
    pages: HashMap<u64, Vec<u8>>,
}

impl Pages<'_> {
    /// `None` for a word that straddles two pages.
    fn word(&mut self, address: u64) -> Result<Option<u64>> {
        let lead = address % page_size();
        let page = self.pages.entry(address - lead).or_default();
        if page.is_empty() {
            page.resize(page_size() as usize, 0);
            self.tracee.read(address - lead, page)?;
        }
        Ok(page[lead as usize..].first_chunk().copied().map(u64::from_ne_bytes))
    }
}
