//! `--for PROFILE`. The files lie outside the root, so they are read before it is entered.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use forelink_engine::Target;
use forelink_record::MAX_PROFILE_SIZE;
use forelink_trace::emulator::{MOUNT_POINT, is_emulated};

#[derive(Args, Default)]
pub struct Profiles {
    /// Work for the machine on which `forelink machine` printed PROFILE (may be repeated)
    #[arg(long = "for", id = "profiles", value_name = "PROFILE")]
    paths: Vec<PathBuf>,
}

/// Where an emulated forelink finds the content of the profile at `index`.
pub(super) fn get_handover_path(index: usize) -> PathBuf {
    Path::new(MOUNT_POINT).join(format!("profile-{index}"))
}

impl Profiles {
    pub(super) fn read_files(&self) -> Result<Vec<Vec<u8>>> {
        let read_file = |(index, path): (usize, &PathBuf)| {
            let source = if is_emulated() { &get_handover_path(index) } else { path };
            let (mut json, name) = (Vec::new(), path.display());
            File::open(source)
                .and_then(|file| file.take(MAX_PROFILE_SIZE + 1).read_to_end(&mut json))
                .with_context(|| format!("cannot read the profile {name}"))?;
            ensure!(
                json.len() as u64 <= MAX_PROFILE_SIZE,
                "{name} is larger than {MAX_PROFILE_SIZE} bytes, so it is not a machine profile; \
                 `forelink machine` prints one"
            );
            Ok(json)
        };
        self.paths.iter().enumerate().map(read_file).collect()
    }

    /// `contents` is from [`Profiles::read_files`].
    pub(super) fn parse(&self, contents: &[Vec<u8>]) -> Result<Vec<Target>> {
        let files = self.paths.iter().zip(contents);
        files.map(|(path, json)| Target::parse(path.display().to_string(), json)).collect()
    }
}
