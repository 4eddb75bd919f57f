//! All conditions of a snapshot except its libraries, which a restore validates as it opens them.

use forelink_format::snapshot::{Answer, Call, Header, Snapshot};
use forelink_format::{Bases, File, Miss, Probe, ProbeKind, Reason};
use linux_raw_sys::errno::ENOENT;

use crate::directories::check_directory;
use crate::files::FileValidator;
use crate::start::{PROGRAM_LINK, Start};
use crate::system::{self, PathBuffer, Syscalls};

/// A snapshot is rebuilt when changed directories cost each start this many single probes.
const MIN_PROBES_FOR_REBUILD: usize = 64;

/// Checks `start` against the snapshot of `validator`. A declined snapshot always gives a miss.
pub fn check_conditions<'a, 'v: 'a, System: Syscalls>(
    validator: &mut FileValidator<'a, System>,
    start: &Start<'_, impl Iterator<Item = &'v [u8]> + Clone, System::File>,
) -> Result<(), Miss<'a>> {
    check_conditions_with(validator, start, |_| false)
}

/// The same, where `are_paths_valid` can do the work of each [`check_path`] in a faster way.
pub fn check_conditions_with<'a, 'v: 'a, System: Syscalls>(
    validator: &mut FileValidator<'a, System>,
    start: &Start<'_, impl Iterator<Item = &'v [u8]> + Clone, System::File>,
    are_paths_valid: impl FnOnce(&Snapshot) -> bool,
) -> Result<(), Miss<'a>> {
    let (snapshot, header) = (validator.snapshot, validator.snapshot.header);
    validator.validate_program(&start.program, &start.program_source)?;
    if header.loader_digest != start.loader_digest {
        return Err(Reason::LoaderChanged.into());
    }
    if header.machine_digest != start.machine_digest {
        return Err(Reason::MachineChanged.into());
    }
    let recorded =
        header.variables.of(snapshot.text).split(|&byte| byte == 0).filter(|text| !text.is_empty());
    let live = start.variables.clone().map(|variable| -> &'a [u8] { variable });
    if let Some(variable) =
        find_missing(live.clone(), recorded.clone()).or(find_missing(recorded, live))
    {
        return Err(Reason::VariableChanged.about(variable));
    }
    if !are_paths_valid(&snapshot) {
        let (system, allows_optional_calls) = (&validator.system, validator.opens_directories);
        let check = |index| check_path(system, &snapshot, index, allows_optional_calls);
        let probe_count: usize = (0..count_paths(&snapshot)).map(check).sum::<Result<_, _>>()?;
        validator.has_outdated_times |= probe_count >= MIN_PROBES_FOR_REBUILD;
    }
    for probe in snapshot.probes {
        if probe.kind == ProbeKind::WorkingDirectory && !validator.opens_directories {
            validate_up_to_last_relative_path(validator)?;
        }
        check_process_probe(&validator.system, start, probe, &snapshot)?;
    }
    if header.declined.count != 0 {
        validator.validate_files()?;
        return Err(Reason::Declined.about(header.declined.string(snapshot.text).to_bytes()));
    }
    Ok(())
}

/// Proves that the stock start calls `getcwd`, which ld.so does only after it has accepted a file by
/// a relative path. The program, the variables and the loader decide its other probes.
fn validate_up_to_last_relative_path<'a>(
    validator: &mut FileValidator<'a, impl Syscalls>,
) -> Result<(), Miss<'a>> {
    let Snapshot { files, text, .. } = validator.snapshot;
    let is_relative = |file: &File| !file.path.string(text).to_bytes().starts_with(b"/");
    let file_count = files.iter().skip(1).rposition(is_relative).map_or(0, |index| index + 1);
    (1..=file_count).try_for_each(|index| validator.open_file(index, None).map(drop))
}

fn find_missing<'a>(
    mut expected: impl Iterator<Item = &'a [u8]>,
    present: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<&'a [u8]> {
    expected.find(|&variable| !present.clone().any(|other| other == variable))
}

/// Returns the number of indices that [`check_path`] takes.
pub fn count_paths(snapshot: &Snapshot) -> usize {
    snapshot.directories.len() + snapshot.probes.len()
}

/// Checks one search directory or one probe, as far as it depends on the file system alone. Returns
/// how many names of a directory had to be probed singly.
pub fn check_path<'a>(
    system: &impl Syscalls,
    snapshot: &Snapshot<'a>,
    index: usize,
    allows_optional_calls: bool,
) -> Result<usize, Miss<'a>> {
    if let Some(directory) = snapshot.directories.get(index) {
        return check_directory(system, snapshot, directory, allows_optional_calls);
    }
    let probe = snapshot.probes.get(index - snapshot.directories.len()).ok_or(Reason::Damaged)?;
    let path = probe.path.string(snapshot.text);
    let is_directory = || system.stat_path(path).map(|status| status.is_directory());
    let (is_valid, reason) = match probe.kind {
        ProbeKind::Absent => (is_directory() == Err(ENOENT), Reason::PathAppeared),
        ProbeKind::OpenFails => (system.open(path).err() == Some(probe.errno), Reason::PathChanged),
        ProbeKind::Directory => (is_directory() == Ok(true), Reason::PathChanged),
        ProbeKind::NotDirectory => (is_directory() == Ok(false), Reason::PathChanged),
        ProbeKind::Link | ProbeKind::WorkingDirectory | ProbeKind::KernelRelease => return Ok(0),
    };
    if is_valid { Ok(0) } else { Err(reason.about(path.to_bytes())) }
}

/// Checks the probes that [`check_path`] leaves out.
fn check_process_probe<'a, 'v, System: Syscalls>(
    system: &System,
    start: &Start<'_, impl Iterator<Item = &'v [u8]> + Clone, System::File>,
    probe: &Probe,
    snapshot: &Snapshot<'a>,
) -> Result<(), Miss<'a>> {
    let text = snapshot.text;
    let (path, expected) = (probe.path.string(text), probe.expected.string(text).to_bytes());
    let changed = Reason::PathChanged.about(path.to_bytes());
    let (is_valid, miss) = match probe.kind {
        ProbeKind::Absent
        | ProbeKind::OpenFails
        | ProbeKind::Directory
        | ProbeKind::NotDirectory => {
            return Ok(());
        }
        ProbeKind::Link if path == PROGRAM_LINK => (
            is_result(expected, |buffer| start.get_real_path(system, buffer)),
            Reason::PathChanged.about(expected),
        ),
        ProbeKind::Link => (is_result(expected, |buffer| system.read_link(path, buffer)), changed),
        ProbeKind::WorkingDirectory => (
            is_result(expected, |buffer| system.get_working_directory(buffer)),
            Reason::WorkingDirectoryChanged.about(expected),
        ),
        ProbeKind::KernelRelease => (
            is_result(expected, |buffer| system.get_kernel_release(buffer)),
            Reason::MachineChanged.into(),
        ),
    };
    if is_valid { Ok(()) } else { Err(miss) }
}

// Not inlined, so that only the starts that need the buffer touch its page of stack.
#[inline(never)]
fn is_result(expected: &[u8], call: impl FnOnce(&mut PathBuffer) -> system::Result<&[u8]>) -> bool {
    call(&mut [0; _]) == Ok(expected)
}

/// glibc keeps a table of the objects sorted by address, so their order must be the recorded one.
pub fn check_layout(header: &Header, bases: &Bases) -> Result<(), Reason> {
    let is_vdso_in_loader = bases.vdso_is_in_loader(header.loader_size.into());
    let is_same =
        bases.order() == header.order && is_vdso_in_loader == (header.vdso_is_in_loader != 0);
    if is_same { Ok(()) } else { Err(Reason::LayoutChanged) }
}

/// A restore never reaches the loader's SystemTap probe, at which a debugger may wait.
/// `has_breakpoint` tests the code at an offset in the loader.
pub fn check_debugger(
    header: &Header,
    has_breakpoint: impl FnOnce(u64) -> bool,
) -> Result<(), Reason> {
    let is_watched = header.debug_probe != 0 && has_breakpoint(header.debug_probe);
    if is_watched { Err(Reason::Debugger) } else { Ok(()) }
}

/// Checks the `result` of a replayed system call.
pub fn check_call_result(call: &Call, result: i64) -> Result<(), Reason> {
    let is_expected = match call.answer {
        Answer::Exact => result == i64::from(call.result),
        Answer::ThreadId => result > 0,
        Answer::Any => true,
    };
    if is_expected { Ok(()) } else { Err(Reason::CallFailed) }
}
