//! Follows a command only to see its `dlopen` calls. Nothing is prepared or stored.

use std::process::Command;

use anyhow::Result;
use forelink_model::{StartKey, WorkloadProfile};
use forelink_record::{LoaderRegistry, LoaderTrust};
use forelink_trace::{Observer, Tracee, follow};

use crate::loads::Loads;
use crate::starts::read_start_key;

struct Watcher<'a> {
    loaders: &'a LoaderRegistry,
    programs: Vec<(StartKey, WorkloadProfile)>,
}

impl Observer for Watcher<'_> {
    /// With the program's index in [`Watcher::programs`].
    type Space = Option<(usize, Loads)>;

    fn exec(&mut self, thread: &Tracee) -> Result<Self::Space> {
        let Ok((key, _)) = read_start_key(thread) else { return Ok(None) };
        let Ok(loader) = self.loaders.find_loader(&key.program, LoaderTrust::Any) else {
            return Ok(None);
        };
        let index = self.programs.iter().position(|it| it.0 == key).unwrap_or_else(|| {
            self.programs.push((key, WorkloadProfile::default()));
            self.programs.len() - 1
        });
        self.programs[index].1.start_count += 1;
        Ok(Loads::watch(thread, &loader).map(|loads| (index, loads)))
    }

    fn fork(&mut self, parent: &Self::Space, _: &Tracee) -> Result<Self::Space> {
        Ok(parent.clone())
    }

    fn trap(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<bool> {
        let Some((index, loads)) = space else { return Ok(false) };
        let is_ours = loads.trap(thread)?;
        self.programs[*index].1.add_sequence(&loads.sequence);
        Ok(is_ours)
    }

    fn leave(&mut self, space: &mut Self::Space, thread: &Tracee) -> Result<()> {
        space.iter().for_each(|(_, loads)| loads.leave(thread));
        Ok(())
    }
}

/// Runs `command` once, and returns the `dlopen` sequences of each of its starts.
pub fn trace_dlopen_calls(
    command: &mut Command,
    loaders: &LoaderRegistry,
) -> Result<Vec<(StartKey, WorkloadProfile)>> {
    let mut watcher = Watcher { loaders, programs: Vec::new() };
    follow(command, &mut watcher)?;
    Ok(watcher.programs)
}
