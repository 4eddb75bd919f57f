//! A bindings file in the cache. Copies of one program share its name, so it can hold the loads of
//! several starts; the runtime selects a load by the content of the mapped objects.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use forelink_format::bindings::{Bindings, BindingsDraft, Body, BodyDraft, Load, Object};
use forelink_format::container::get_checksum;
use forelink_format::{Extent, Reason, Span};
use zerocopy::IntoBytes;

use crate::entry::{EntryStatus, copy_aligned};

pub struct StoredBindings(Vec<u64>);

impl StoredBindings {
    /// The inner error is for a file that has been removed meanwhile.
    pub fn read(path: &Path) -> Result<Result<StoredBindings, EntryStatus>> {
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Err(Reason::NotPrepared.into()))
            }
            bytes => {
                let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
                Ok(Ok(StoredBindings(copy_aligned(&bytes))))
            }
        }
    }

    pub fn get_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Returns the index, after all checksums have been compared.
    fn parse(&self) -> Result<Bindings<'_>, Reason> {
        let bindings = Bindings::parse(self.0.as_bytes())?;
        bindings.loads.iter().try_for_each(|load| load.body(self.0.as_bytes()).map(drop))?;
        Ok(bindings)
    }

    /// Returns the scope digests of the loads that it serves under the loader with `loader_digest`.
    pub fn list_scopes(&self, loader_digest: u64) -> Result<Vec<u64>, Reason> {
        let Bindings { header, loads, .. } = self.parse()?;
        match header.seal == header.seal_for(loader_digest) {
            true => Ok(loads.iter().map(|load| load.scope).collect()),
            false => Err(Reason::LoaderChanged),
        }
    }

    /// Checks that it holds each load of the file `fresh`, with the same results.
    pub fn compare(&self, fresh: &[u8]) -> Result<(), Reason> {
        let fresh = StoredBindings(copy_aligned(fresh));
        let (old, new) = (self.parse()?, fresh.parse()?);
        if old.header.seal != new.header.seal {
            return Err(Reason::ObjectsChanged);
        }
        let old_loads: HashMap<_, _> = old.loads.iter().map(|load| (load.key, load)).collect();
        let (mut actual, mut expected) = (FileBuilder::default(), FileBuilder::default());
        for load in new.loads {
            actual.add_load(self, &old, old_loads.get(&load.key).ok_or(Reason::ObjectsChanged)?)?;
            expected.add_load(&fresh, &new, load)?;
        }
        if actual.into_bytes() == expected.into_bytes() { Ok(()) } else { Err(Reason::Damaged) }
    }
}

/// Copies loads from files into a new one.
#[derive(Default)]
struct FileBuilder {
    draft: BindingsDraft,
    bodies: Vec<u8>,
    object_indices: HashMap<(u64, u64), u32>,
    /// Whether objects keep the identities of their files.
    keeps_identities: bool,
}

impl FileBuilder {
    fn add_load(
        &mut self,
        file: &StoredBindings,
        index: &Bindings,
        load: &Load,
    ) -> Result<(), Reason> {
        let Body { header, members, needs, slots, kept, local_hashes } =
            load.body(file.0.as_bytes())?;
        let mut body = BodyDraft {
            header: *header,
            members: members.into(),
            needs: needs.into(),
            slots: slots.into(),
            kept: kept.into(),
            local_hashes: local_hashes.into(),
        };
        for member in &mut body.members {
            let object = index.objects.get(member.object as usize).ok_or(Reason::Damaged)?;
            let &Object { shape, content, .. } = object;
            member.object = *self.object_indices.entry((shape, content)).or_insert_with(|| {
                let extents = object.extents.of(index.extents).iter().copied();
                let extents = Span::append(&mut self.draft.extents, extents);
                let base = if self.keeps_identities { *object } else { Object::default() };
                self.draft.objects.push(Object { shape, content, extents, ..base });
                self.draft.objects.len() as u32 - 1
            });
        }
        let most_entries = &mut self.draft.header.most_entries;
        *most_entries = (*most_entries).max((body.members.len() + body.needs.len()) as u64);
        let bytes = body.to_bytes();
        let body_checksum = get_checksum(&bytes).expect("it has an envelope");
        let body = Extent { offset: self.bodies.len() as u64, length: bytes.len() as u64 };
        self.draft.loads.push(Load { body, body_checksum, ..*load });
        self.bodies.extend(bytes);
        Ok(())
    }

    fn into_bytes(self) -> Vec<u8> {
        serialize_bindings(self.draft, &self.bodies)
    }
}

/// Returns the file for the index `draft`, whose loads refer to `bodies`. The runtime cannot seek,
/// so the smallest bodies come first.
pub(super) fn serialize_bindings(mut draft: BindingsDraft, bodies: &[u8]) -> Vec<u8> {
    let mut extents: Vec<_> = draft.loads.iter_mut().map(|load| &mut load.body).collect();
    extents.sort_by_key(|extent| extent.length);
    let mut sorted_bodies = Vec::with_capacity(bodies.len());
    for extent in extents {
        let body = &bodies[extent.offset as usize..][..extent.length as usize];
        extent.offset = sorted_bodies.len() as u64;
        sorted_bodies.extend(body);
    }
    [draft.to_bytes(), sorted_bodies].concat()
}

/// Returns the file `fresh`, extended by those loads of the file `stored` that it lacks and that
/// `retained_keys` names. Returns `None` if `stored` has no such load that is usable.
pub fn merge_bindings(
    fresh: &[u8],
    stored: &[u8],
    loader_digest: u64,
    retained_keys: &HashSet<u64>,
) -> Option<Vec<u8>> {
    let [fresh, stored] = [fresh, stored].map(|bytes| StoredBindings(copy_aligned(bytes)));
    stored.list_scopes(loader_digest).ok()?;
    let (new, old) = (fresh.parse().ok()?, stored.parse().ok()?);
    let fresh_keys: HashSet<u64> = new.loads.iter().map(|load| load.key).collect();
    let is_retained = |it: &&Load| retained_keys.contains(&it.key) && !fresh_keys.contains(&it.key);
    old.loads.iter().find(is_retained)?;

    let keeps_identities = new.header.offsets.file != 0;
    let mut builder = FileBuilder { keeps_identities, ..FileBuilder::default() };
    builder.draft.header = *new.header;
    new.loads.iter().try_for_each(|load| builder.add_load(&fresh, &new, load)).ok()?;
    let mut retained_loads = old.loads.iter().filter(is_retained);
    retained_loads.try_for_each(|load| builder.add_load(&stored, &old, load)).ok()?;
    Some(builder.into_bytes())
}
