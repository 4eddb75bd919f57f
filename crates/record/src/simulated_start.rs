//! Runs the runtime's own checks on a start that has not happened.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use forelink_check::start::{ProgramSource, Start};
use forelink_check::system::{self, Descriptor, Kernel, Status, Syscalls};
use forelink_check::{Entry, FileValidator, SnapshotPrefix, check_conditions};
use forelink_format::name::{ORIGIN_SUFFIX, SNAPSHOT_SUFFIX};
use forelink_format::snapshot::Snapshot;
use forelink_format::{Miss, Reason};
use zerocopy::IntoBytes;

use crate::host::get_machine_digest;
use crate::inputs::Inputs;
use crate::program::Program;
use crate::record::movable_programs;

pub const KERNEL: Kernel = Kernel::UNRESTRICTED;

/// The start of a program by this process.
pub struct SimulatedStart<'a> {
    program: &'a Program,
    variables: &'a [OsString],
    file: Descriptor,
    status: Status,
    machine_digest: u64,
    loader_digest: u64,
    has_profile: bool,
}

/// The paths of a snapshot's files, relative to the cache.
pub struct SnapshotPaths {
    pub snapshot: PathBuf,
    /// An empty file that must exist too, if the snapshot depends on the program's real path.
    pub origin_marker: Option<PathBuf>,
}

impl<'a> SimulatedStart<'a> {
    pub fn new(
        program: &'a Program,
        variables: &'a [OsString],
        loader_digest: u64,
    ) -> Result<Self> {
        let open = || {
            let file = Descriptor::open(&program.c_path())?;
            KERNEL.stat_file(&file).map(|status| (file, status))
        };
        let (file, status) = open()
            .map_err(|errno| std::io::Error::from_raw_os_error(errno as i32))
            .with_context(|| format!("cannot open {}", program.path.display()))?;
        let machine_digest = get_machine_digest()?;
        Ok(SimulatedStart {
            program,
            variables,
            file,
            status,
            machine_digest,
            loader_digest,
            has_profile: false,
        })
    }

    /// Returns the same start on the machine that `loader` records for.
    pub fn on_machine(self, loader: &crate::Loader) -> Self {
        let Some(machine) = &loader.machine else { return self };
        SimulatedStart { machine_digest: machine.digest, has_profile: true, ..self }
    }

    pub fn get_start(&self) -> Start<'_, impl Iterator<Item = &'a [u8]> + Clone + use<'a>> {
        Start {
            program: self.status,
            program_source: ProgramSource::File(&self.file),
            variables: self.variables.iter().map(|variable| variable.as_bytes()),
            machine_digest: self.machine_digest,
            loader_digest: self.loader_digest,
            program_is_below_loader: self.has_profile
                || !self.program.is_movable()
                || (get_mapping_address() > movable_programs() && !has_unlimited_stack()),
        }
    }

    /// Where the runtime looks for the snapshot that was built from `inputs`.
    pub fn get_snapshot_paths(&self, inputs: &Inputs) -> Result<SnapshotPaths> {
        let directory = inputs.depends_on_working_directory().then(|| std::fs::metadata("."));
        let directory_inode = directory.transpose()?.map(|status| status.ino());
        let (start, real_path) = (self.get_start(), inputs.get_program_path());
        Ok(SnapshotPaths {
            snapshot: self
                .program
                .entry(start.get_variant(directory_inode, real_path), SNAPSHOT_SUFFIX),
            origin_marker: real_path
                .map(|_| self.program.entry(start.get_variant(None, None), ORIGIN_SUFFIX)),
        })
    }

    /// After a hit, returns [`FileValidator::has_outdated_times`].
    pub fn check_snapshot<'s>(&self, snapshot: Snapshot<'s>) -> Result<bool, Miss<'s>>
    where
        'a: 's,
    {
        let mut validator = FileValidator::new(KERNEL, snapshot);
        validator.opens_directories = true;
        check_conditions(&mut validator, &self.get_start())?;
        validator.validate_files()?;
        Ok(validator.has_outdated_times)
    }
}

/// Where the kernel places new mappings, the loader among them.
fn get_mapping_address() -> u64 {
    // SAFETY: the kernel chooses a free range, which is never used.
    unsafe { system::map(0, 1, 0, 0, None).inspect(|&it| system::unmap(it, 1)).unwrap_or(u64::MAX) }
}

/// A worker takes the limit of the start that it prepares, which moves only its children's mappings.
fn has_unlimited_stack() -> bool {
    use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
    getrlimit(Resource::RLIMIT_STACK).is_ok_and(|(soft, _)| soft == RLIM_INFINITY)
}

/// Reads the tables of a snapshot that has just been opened into `buffer`.
pub fn read_tables<'a>(entry: &Entry, buffer: &'a mut Vec<u64>) -> Result<Snapshot<'a>, Reason> {
    let prefix = SnapshotPrefix::read(&KERNEL, entry)?;
    buffer.resize(prefix.tables_size / 8, 0);
    prefix.read_tables(&KERNEL, entry, buffer.as_mut_bytes())
}
