//! What a process opens and closes with `dlopen`, seen where a debugger sees it: ld.so calls
//! `_dl_debug_state`, an empty function, around each change, and holds its lock meanwhile.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use forelink_model::{DlopenAction, DlopenStep, WorkloadProfile};
use forelink_record::maps::{self, Maps};
use forelink_record::{Loader, arch};
use forelink_trace::arch::BREAKPOINT_ADVANCE;
use forelink_trace::{Breakpoint, Tracee};

/// In `r_debug`: the program's link map, and a state that is zero between changes.
const FIRST_MAP: u64 = 8;
const STATE: u64 = 24;

#[derive(Clone)]
pub struct Loads {
    breakpoint: Breakpoint,
    debug: u64,
    /// Absent until the start is complete.
    maps: Option<Maps>,
    loaded: Vec<u64>,
    global: Vec<u64>,
    /// The objects that `dlopen` was asked for.
    roots: Vec<(u64, PathBuf)>,
    pub sequence: Vec<DlopenStep>,
}

impl Loads {
    /// `None` unless the program is about to start under a loader that can take bindings.
    pub fn watch(thread: &Tracee, loader: &Loader) -> Option<Loads> {
        let vector = thread.auxiliary_vector().ok()?;
        let base = vector.iter().find(|entry| entry.0 == libc::AT_BASE)?.1;
        loader.auditors.and(loader.ensure_mapped(thread, base).ok())?;
        let breakpoint = thread.set_breakpoint(base + loader.debug_state).ok()?;
        let (maps, loaded, global, roots, sequence) = Default::default();
        Some(Loads {
            breakpoint,
            debug: base + loader.debug,
            maps,
            loaded,
            global,
            roots,
            sequence,
        })
    }

    /// Returns whether the trap was this one's.
    pub fn trap(&mut self, thread: &Tracee) -> Result<bool> {
        let mut registers = thread.registers()?;
        if registers.pc() - BREAKPOINT_ADVANCE != self.breakpoint.address {
            return Ok(false);
        }
        // What cannot be read is not learned, and the workload goes on.
        let _ = self.note(thread);
        let result = registers.result();
        arch::return_from_call(thread, &mut registers, result)?;
        thread.set_registers(&registers)?;
        Ok(true)
    }

    pub fn leave(&self, thread: &Tracee) {
        // It fails only if the process's memory is gone.
        let _ = thread.clear_breakpoint(&self.breakpoint);
    }

    fn note(&mut self, thread: &Tracee) -> Result<()> {
        if self.sequence.len() >= WorkloadProfile::MAX_STEPS
            || thread.read_word(self.debug + STATE)? as u32 != 0
        {
            return Ok(());
        }
        let observe = || Maps::observe(thread, thread.read_word(self.debug + FIRST_MAP)?);
        let maps = self.maps.map_or_else(observe, Ok)?;
        let (loaded, global) = (maps.all(thread)?, maps.search_list(thread, maps.program)?);
        global.first().context("the start is not complete")?;
        let before = std::mem::replace(&mut self.loaded, loaded);
        let global_before = std::mem::replace(&mut self.global, global);
        if self.maps.replace(maps).is_none() {
            return Ok(());
        }
        let path = |map| {
            let name = PathBuf::from(OsString::from_vec(maps::name(thread, map)?));
            let directory = PathBuf::from(format!("/proc/{}/cwd", thread.pid())).read_link()?;
            anyhow::Ok(directory.join(name))
        };
        for (_, path) in self.roots.extract_if(.., |root| !self.loaded.contains(&root.0)) {
            self.sequence.push(DlopenStep { action: DlopenAction::Close, path });
        }
        for &map in self.global.iter().filter(|map| !global_before.contains(map)) {
            self.sequence.push(DlopenStep { action: DlopenAction::MakeGlobal, path: path(map)? });
        }
        if let Some(&root) = self.loaded.iter().find(|map| !before.contains(map)) {
            let action = if maps.is_deep(thread, root)? {
                DlopenAction::OpenDeep
            } else {
                DlopenAction::Open
            };
            self.sequence.push(DlopenStep { action, path: path(root)? });
            self.roots.push((root, path(root)?));
        }
        Ok(())
    }
}
