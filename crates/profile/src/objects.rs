//! The objects that ld.so has loaded into a traced process, from the public part of its link maps.

use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use forelink_format::bindings::link_map::{BIAS, DYNAMIC, NEXT};
use forelink_format::elf::{DT_INIT, DT_INIT_ARRAY, DT_INIT_ARRAYSZ, DT_NULL};
use forelink_record::maps;
use forelink_trace::Tracee;
use zerocopy::IntoBytes;

/// Offsets in `r_debug`.
const FIRST_MAP: u64 = 8;
const STATE: u64 = 24;
/// These end a walk through damaged memory.
const MAX_OBJECT_COUNT: usize = 1 << 16;
const MAX_DYNAMIC_SIZE: u64 = 1 << 20;

/// `r_state`: what ld.so is doing when it calls `_dl_debug_state`.
#[derive(Clone, Copy, PartialEq)]
pub enum LoaderState {
    Consistent,
    Adding,
    Deleting,
}

pub fn read_loader_state(thread: &Tracee, debug_address: u64) -> Result<LoaderState> {
    Ok(match thread.read_word(debug_address + STATE)? as u32 {
        0 => LoaderState::Consistent,
        1 => LoaderState::Adding,
        _ => LoaderState::Deleting,
    })
}

#[derive(Clone)]
pub struct Object {
    link_map: u64,
    /// Absolute.
    pub path: Arc<Path>,
    /// The address of its dynamic section, which also identifies it.
    pub dynamic: u64,
    bias: u64,
    /// The function of `DT_INIT`, which is known before relocation.
    pub init_function: Option<u64>,
    init_array: Range<u64>,
}

impl Object {
    fn read(thread: &Tracee, link_map: u64, path: Arc<Path>) -> Result<Object> {
        let (bias, dynamic) =
            (thread.read_word(link_map + BIAS)?, thread.read_word(link_map + DYNAMIC)?);
        let (mut init_function, mut array_start, mut array_size) = (None, 0, 0);
        let mut address = dynamic;
        'entries: while address - dynamic < MAX_DYNAMIC_SIZE {
            // A read that stays within a 512-byte block cannot reach an unmapped page.
            let mut buffer = [[0u64; 2]; 32];
            let entries = &mut buffer[..((512 - address % 512) as usize / 16).max(1)];
            thread.read(address, entries.as_mut_bytes())?;
            for &[tag, value] in &*entries {
                match tag {
                    DT_NULL => break 'entries,
                    DT_INIT => init_function = Some(bias.wrapping_add(value)),
                    DT_INIT_ARRAY => array_start = bias.wrapping_add(value),
                    DT_INIT_ARRAYSZ => array_size = value,
                    _ => {}
                }
            }
            address += size_of_val(entries) as u64;
        }
        let init_array = array_start..array_start.saturating_add(array_size);
        Ok(Object { link_map, path, dynamic, bias, init_function, init_array })
    }

    /// Returns the addresses of its first and its last constructor. It must have been relocated.
    pub fn read_constructors(&self, thread: &Tracee) -> Option<[u64; 2]> {
        let Range { start, end } = self.init_array;
        let read_entry = |address| (end - start >= 8).then(|| thread.read_word(address).ok())?;
        let first = self.init_function.or_else(|| read_entry(start))?;
        Some([first, read_entry(end.wrapping_sub(8)).unwrap_or(first)])
    }
}

/// The first namespace's objects, without the vDSO and ld.so. The program comes first.
#[derive(Clone, Default)]
pub struct ObjectList {
    pub objects: Vec<Object>,
    known_maps: HashSet<u64>,
}

impl ObjectList {
    /// Reads the list again. Returns the objects that are new, and those that are gone.
    pub fn update(
        &mut self,
        thread: &Tracee,
        debug_address: u64,
        loader_base: u64,
        program: &Path,
    ) -> Result<[Vec<Object>; 2]> {
        let (mut current_maps, mut added) = (HashSet::new(), Vec::new());
        let mut link_map = thread.read_word(debug_address + FIRST_MAP)?;
        while link_map != 0 && current_maps.len() < MAX_OBJECT_COUNT {
            if !current_maps.insert(link_map) {
                break;
            }
            if !self.known_maps.contains(&link_map) {
                let name = PathBuf::from(OsString::from_vec(maps::name(thread, link_map)?));
                let path = match name {
                    _ if current_maps.len() == 1 => program.to_owned(),
                    name if name.is_absolute() => name,
                    name => std::fs::read_link(format!("/proc/{}/cwd", thread.pid()))?.join(name),
                };
                let object = Object::read(thread, link_map, path.into())?;
                if object.bias != loader_base && !object.path.ends_with("linux-vdso.so.1") {
                    added.push(object);
                }
            }
            link_map = thread.read_word(link_map + NEXT)?;
        }
        let is_gone = |object: &mut Object| !current_maps.contains(&object.link_map);
        let removed = self.objects.extract_if(.., is_gone).collect();
        self.objects.extend(added.iter().cloned());
        self.known_maps = current_maps;
        Ok([added, removed])
    }
}
