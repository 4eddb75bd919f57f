//! Finds the loader of each program, and parses each loader once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use forelink_check::system::interpreter;
use forelink_format::Identity;

use crate::inputs::identity;
use crate::{Loader, Machine, Program};

/// Which loaders, besides the system's, may be executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoaderTrust<'a> {
    SystemOnly,
    /// The one with this [`Loader::fingerprint`].
    Fingerprint(&'a str),
    /// The user runs the program anyway, or has said so.
    Any,
}

#[derive(Clone)]
struct OwnLoader {
    untrusted: Arc<Loader>,
    trusted: Arc<Loader>,
}

#[derive(Default)]
pub struct LoaderRegistry {
    /// NixOS and Guix System have none.
    system: OnceLock<Arc<Loader>>,
    /// See [`Loader::machine`].
    machine: Option<Arc<Machine>>,
    /// By `PT_INTERP`, with the identities of the files that the fingerprint covers.
    own: Mutex<HashMap<PathBuf, (FileIdentities, Option<OwnLoader>)>>,
}

type FileIdentities = Vec<Option<Identity>>;

impl LoaderRegistry {
    pub fn for_machine(machine: Option<Arc<Machine>>) -> LoaderRegistry {
        LoaderRegistry { machine, ..LoaderRegistry::default() }
    }

    /// Whether its loaders record under a machine profile.
    pub fn has_machine(&self) -> bool {
        self.machine.is_some()
    }

    pub fn get_system_loader(&self) -> Result<Arc<Loader>> {
        if let Some(loader) = self.system.get() {
            return Ok(loader.clone());
        }
        let loader = Loader::system()?.with_machine(self.machine.clone()).into();
        Ok(self.system.get_or_init(|| loader).clone())
    }

    /// Returns the loader to inspect and record `program` with. One that `trust` does not cover
    /// declines each recording, and so does the system's for a program with an unknown loader.
    pub fn get_loader(&self, program: &Program, trust: LoaderTrust) -> Result<Arc<Loader>> {
        let Some(own) = self.find_own_loader(&program.interpreter) else {
            return self.get_system_loader();
        };
        let is_trusted = match trust {
            LoaderTrust::SystemOnly => false,
            LoaderTrust::Fingerprint(chosen) => own.trusted.fingerprint.as_deref() == Some(chosen),
            LoaderTrust::Any => true,
        };
        Ok(if is_trusted { own.trusted } else { own.untrusted })
    }

    /// The same for the program at `path`.
    pub fn find_loader(&self, path: &Path, trust: LoaderTrust) -> Result<Arc<Loader>> {
        self.get_loader(&Program::open(path)?, trust)
    }

    fn find_own_loader(&self, path: &Path) -> Option<OwnLoader> {
        if path == Path::new(interpreter()) {
            return None;
        }
        let files = Loader::list_executed_files(path);
        let identities: FileIdentities =
            files.iter().map(|file| file.metadata().ok().as_ref().map(identity)).collect();
        let mut known = self.own.lock().expect("no holder panics");
        if let Some((_, loader)) = known.get(path).filter(|it| it.0 == identities) {
            return loader.clone();
        }
        let loader =
            Loader::open_own(path, self.get_system_loader().ok().as_deref()).ok().flatten();
        let loader = loader.map(|it| it.with_machine(self.machine.clone()));
        let loader =
            loader.map(|it| OwnLoader { trusted: it.to_trusted().into(), untrusted: it.into() });
        known.insert(path.to_owned(), (identities, loader.clone()));
        loader
    }
}
