//! Each reason for a miss, on a file system in memory.

mod directories;
mod fake;

use std::ffi::CString;
use std::prelude::rust_2024::*;
use std::{format, vec};

use forelink_format::snapshot::{Answer, Call, Header, SnapshotDraft};
use forelink_format::{
    Bases, Extent, File, Miss, Probe, ProbeKind, Reason, Region, Span, ValidationMethod, bindings,
};
use linux_raw_sys::errno::EACCES;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use crate::process_status::ProcessStatus;
use crate::start::{ProgramSource, Start, is_loader_variable};
use crate::system::{Syscalls, WINDOW_SIZE};
use crate::*;
use fake::{DEVICE, FakeFile, FakeSystem};

const USER: u32 = 1000;
const DIRECTORY: &str = "/cache/0000000000000001";
const PROGRAM: &str = "/bin/app";
const LIBRARY: &str = "/lib/libapp.so";
const LIBRARY_CACHE: &str = "/etc/ld.so.cache";
const MARKER: &str = "/cache/marker";

/// A prepared program. A test changes one thing, and calls [`Fixture::check`].
struct Fixture {
    system: FakeSystem,
    draft: SnapshotDraft,
    program_path: &'static str,
    variables: Vec<&'static str>,
    machine_digest: u64,
    loader_digest: u64,
}

impl Fixture {
    /// The snapshot is not stored yet.
    fn new(method: ValidationMethod) -> Fixture {
        let mut system =
            FakeSystem { working_directory: "/home", kernel_release: "6.1", ..Default::default() };
        ["/cache", DIRECTORY, "/home", "/lib"].into_iter().for_each(|it| system.add_directory(it));
        let mut draft = SnapshotDraft::default();
        (draft.header.machine_digest, draft.header.loader_digest) = (1, 2);
        draft.header.marker_identity = system.add_file(MARKER, b"").status.identity;
        draft.header.marker = Span::append_string(&mut draft.text, MARKER.as_bytes());
        for path in [PROGRAM, LIBRARY_CACHE, LIBRARY] {
            let identity = system.add_file(path, b"tables|code").status.identity;
            let (opened, extents) = (open_file(&system, path), [Extent { offset: 0, length: 6 }]);
            draft.files.push(File {
                path: Span::append_string(&mut draft.text, path.as_bytes()),
                directory: Span::default(),
                identity,
                device: DEVICE,
                method,
                is_replaceable: (path == LIBRARY_CACHE).into(),
                content: digest_file(&&system, &opened, identity.size, &extents).unwrap(),
                extents: Span::append(&mut draft.extents, extents),
                ..File::default()
            });
        }
        system.view_count.set(0);
        let (machine_digest, loader_digest) = (1, 2);
        Fixture {
            system,
            draft,
            program_path: PROGRAM,
            variables: vec![],
            machine_digest,
            loader_digest,
        }
    }

    fn prepare() -> Fixture {
        Fixture::new(ValidationMethod::Times).store_snapshot()
    }

    fn prepare_with_probe(kind: ProbeKind, path: &str, expected: &str) -> Fixture {
        let mut fixture = Fixture::new(ValidationMethod::Times);
        fixture.add_probe(kind, path, expected);
        fixture.store_snapshot()
    }

    fn add_probe(&mut self, kind: ProbeKind, path: &str, expected: &str) {
        let [path, expected] =
            [path, expected].map(|it| Span::append_string(&mut self.draft.text, it.as_bytes()));
        self.draft.probes.push(Probe { kind, errno: EACCES, path, expected });
    }

    fn get_start<'a>(
        &'a self,
        file: &'a FakeFile,
    ) -> Start<'a, impl Iterator<Item = &'static [u8]> + Clone, FakeFile> {
        Start {
            program: (&self.system).stat_file(file).unwrap(),
            program_source: ProgramSource::File(file),
            variables: self.variables.iter().map(|variable| variable.as_bytes()),
            machine_digest: self.machine_digest,
            loader_digest: self.loader_digest,
            program_is_below_loader: true,
        }
    }

    fn get_entry_path(&self, real_path: Option<&str>, suffix: &str) -> String {
        let file = open_file(&self.system, self.program_path);
        let variant = self.get_start(&file).get_variant(None, real_path.map(str::as_bytes));
        format!("{DIRECTORY}/{variant:016x}.{suffix}")
    }

    fn store_snapshot_at(mut self, path: &str) -> Fixture {
        self.draft.header.file_size = self.draft.length() as u64;
        self.system.add_file(path, &self.draft.to_bytes());
        self
    }

    fn store_snapshot(self) -> Fixture {
        let path = self.get_entry_path(None, "snapshot");
        self.store_snapshot_at(&path)
    }

    fn get_snapshot_node(&mut self) -> &mut fake::Node {
        self.system.get_node(&self.get_entry_path(None, "snapshot"))
    }

    /// Returns `has_outdated_times` after a hit, or the reason and the detail of the miss.
    fn check(&self) -> Result<bool, (Reason, String)> {
        let (system, file) = (&self.system, open_file(&self.system, self.program_path));
        let (start, mut buffer) = (self.get_start(&file), vec![0u64; 512]);
        let describe = |miss: Miss| {
            (
                miss.reason,
                String::from_utf8_lossy(&[miss.detail, miss.detail_suffix].concat()).into_owned(),
            )
        };
        let directory = ProgramDirectory::open(&system, b"/cache", 1, USER).map_err(describe)?;
        let entry = directory.open_snapshot(&system, &start).map_err(describe)?;
        let snapshot = SnapshotPrefix::read(&system, &entry).and_then(|prefix| {
            prefix.read_tables(&system, &entry, &mut buffer.as_mut_bytes()[..prefix.tables_size])
        });
        let mut validator = FileValidator::new(system, snapshot.map_err(|it| describe(it.into()))?);
        check_conditions(&mut validator, &start).map_err(describe)?;
        validator.validate_files().map_err(describe)?;
        Ok(validator.has_outdated_times)
    }

    #[track_caller]
    fn assert_miss(&self, reason: Reason, detail: &str) {
        assert_eq!(self.check(), Err((reason, detail.into())));
    }
}

fn open_file(system: &FakeSystem, path: &str) -> FakeFile {
    system.open(&CString::new(path).unwrap()).unwrap()
}

#[test]
fn unchanged_files_hit_without_hashing() {
    let fixture = Fixture::prepare();
    assert_eq!((fixture.check(), fixture.system.view_count.get()), (Ok(false), 0));
}

#[test]
fn not_prepared() {
    let mut fixture = Fixture::prepare();
    fixture.machine_digest += 1;
    fixture.assert_miss(Reason::NotPrepared, "no snapshot for this file, processor and kernel");
    fixture.system.nodes.remove(DIRECTORY);
    fixture.assert_miss(Reason::NotPrepared, "");
}

#[test]
fn not_prepared_for_variables() {
    let mut fixture = Fixture::prepare();
    fixture.variables.push("LD_BIND_NOW=1");
    fixture.assert_miss(Reason::NotPreparedForVariables, "LD_BIND_NOW=1");
}

#[test]
fn declined_until_a_file_changes() {
    let mut fixture = Fixture::new(ValidationMethod::Times);
    fixture.draft.header.declined = Span::append_string(&mut fixture.draft.text, b"the cause");
    let mut fixture = fixture.store_snapshot();
    fixture.assert_miss(Reason::Declined, "the cause");
    fixture.system.get_node(LIBRARY).status.identity.modified[0] += 1;
    fixture.assert_miss(Reason::FileChanged, LIBRARY);
}

#[test]
fn untrusted() {
    let snapshot_path = Fixture::prepare().get_entry_path(None, "snapshot");
    for (path, detail) in [("/cache", "/cache"), (DIRECTORY, "/cache"), (&snapshot_path, "")] {
        for (owner, write_bits) in [(USER + 1, 0), (0, 0o020), (USER, 0o002)] {
            let mut fixture = Fixture::prepare();
            let status = &mut fixture.system.get_node(path).status;
            (status.owner, status.mode) = (owner, status.mode | write_bits);
            fixture.assert_miss(Reason::Untrusted, detail);
        }
    }
}

#[test]
fn damage_to_any_byte_is_a_miss() {
    const VERSION_RANGE: core::ops::Range<usize> = 8..16;
    for index in 0..Fixture::prepare().draft.length() {
        let mut fixture = Fixture::prepare();
        fixture.get_snapshot_node().content[index] ^= 0x10;
        let is_version = VERSION_RANGE.contains(&index);
        fixture.assert_miss(if is_version { Reason::OtherVersion } else { Reason::Damaged }, "");
    }
}

#[test]
fn a_truncated_snapshot_is_damaged() {
    let mut fixture = Fixture::prepare();
    let node = fixture.get_snapshot_node();
    node.content.pop();
    node.status.identity.size -= 1;
    fixture.assert_miss(Reason::Damaged, "");
}

#[test]
fn program_changed() {
    let mut fixture = Fixture::prepare();
    fixture.system.get_node(PROGRAM).status.identity.modified[1] += 1;
    fixture.assert_miss(Reason::ProgramChanged, PROGRAM);
}

#[test]
fn loader_changed() {
    let mut fixture = Fixture::prepare();
    fixture.loader_digest += 1;
    fixture.assert_miss(Reason::LoaderChanged, "");

    let mut header = bindings::Header::default();
    header.seal = header.seal_for(1);
    assert_eq!([1, 2].map(|it| header.check_loader(it)), [Ok(()), Err(Reason::LoaderChanged)]);
}

#[test]
fn machine_changed() {
    let mut fixture = Fixture::prepare_with_probe(ProbeKind::KernelRelease, "", "6.1");
    assert_eq!(fixture.check(), Ok(false));
    fixture.system.kernel_release = "6.12";
    fixture.assert_miss(Reason::MachineChanged, "");

    let mut fixture = Fixture::new(ValidationMethod::Times);
    fixture.draft.header.machine_digest += 1;
    fixture.store_snapshot().assert_miss(Reason::MachineChanged, "");
}

#[test]
fn variable_changed() {
    let mut fixture = Fixture::new(ValidationMethod::Times);
    fixture.draft.header.variables = Span::append_string(&mut fixture.draft.text, b"LD_WARN=1");
    fixture.store_snapshot().assert_miss(Reason::VariableChanged, "LD_WARN=1");
}

#[test]
fn file_unreadable() {
    let mut fixture = Fixture::prepare();
    fixture.system.get_node(LIBRARY).status.mode &= !0o004;
    fixture.assert_miss(Reason::FileUnreadable, LIBRARY);
}

#[test]
fn a_new_ctime_falls_back_to_the_content() {
    for (path, reason) in [(PROGRAM, Reason::ProgramChanged), (LIBRARY, Reason::FileChanged)] {
        let mut fixture = Fixture::prepare();
        fixture.system.get_node(path).status.identity.changed[1] += 1;
        assert_eq!(fixture.check(), Ok(true));
        fixture.system.get_node(path).content[0] ^= 1;
        fixture.assert_miss(reason, path);
    }
}

#[test]
fn only_a_replaceable_file_may_have_another_inode() {
    let mut fixture = Fixture::prepare();
    fixture.system.get_node(LIBRARY_CACHE).status.identity.inode += 100;
    assert_eq!(fixture.check(), Ok(false));
    fixture.system.get_node(LIBRARY).status.identity.inode += 100;
    fixture.assert_miss(Reason::FileChanged, LIBRARY);
}

#[test]
fn equal_times_prove_content_only_on_the_recorded_file_system() {
    use ValidationMethod::*;
    const OTHER: u64 = DEVICE + 1;
    // The method, the library's device, the marker's if that is intact, and whether times suffice.
    let table = [
        (Times, DEVICE, None, true),
        (Times, OTHER, Some(OTHER), true),
        (Times, OTHER, Some(DEVICE), false),
        (Times, OTHER, None, false),
        (TimesWithMarker, OTHER, Some(OTHER), true),
        (TimesWithMarker, DEVICE, Some(OTHER), false),
        (TimesWithMarker, DEVICE, None, false),
        (Content, DEVICE, Some(DEVICE), false),
    ];
    for row @ (method, device, marker_device, do_times_suffice) in table {
        let mut fixture = Fixture::new(method).store_snapshot();
        let marker = &mut fixture.system.get_node(MARKER).status;
        marker.device = marker_device.unwrap_or(device);
        marker.identity.changed[1] += i64::from(marker_device.is_none());
        fixture.system.get_node(LIBRARY).status.device = device;
        assert!(fixture.check().is_ok(), "{row:?}");
        fixture.system.get_node(LIBRARY).content[0] ^= 1;
        assert_eq!(fixture.check().is_ok(), do_times_suffice, "{row:?}");
    }
}

#[test]
fn path_appeared() {
    let mut fixture = Fixture::prepare_with_probe(ProbeKind::Absent, "/opt", "");
    assert_eq!(fixture.check(), Ok(false));
    fixture.system.add_directory("/opt");
    fixture.assert_miss(Reason::PathAppeared, "/opt");
}

#[test]
fn path_changed() {
    for kind in
        [ProbeKind::Directory, ProbeKind::NotDirectory, ProbeKind::Link, ProbeKind::OpenFails]
    {
        let mut fixture = Fixture::prepare_with_probe(kind, "/probed", "target");
        match kind {
            ProbeKind::Directory => fixture.system.add_directory("/probed"),
            _ => fixture.system.add_file("/probed", b"target").status.mode &= !0o004,
        }
        assert_eq!(fixture.check(), Ok(false), "{kind:?}");
        match kind {
            ProbeKind::NotDirectory => fixture.system.add_directory("/probed"),
            _ => drop(fixture.system.add_file("/probed", b"another target")),
        }
        fixture.assert_miss(Reason::PathChanged, "/probed");
    }
}

#[test]
fn working_directory_changed() {
    let mut fixture = Fixture::prepare_with_probe(ProbeKind::WorkingDirectory, "", "/home");
    assert_eq!(fixture.check(), Ok(false));
    fixture.system.working_directory = "/lib";
    fixture.assert_miss(Reason::WorkingDirectoryChanged, "/home");
}

#[test]
fn each_hard_link_has_its_own_snapshot_if_the_loader_reads_the_path() {
    let mut fixture = Fixture::new(ValidationMethod::Times);
    fixture.add_probe(ProbeKind::Link, "/proc/self/exe", PROGRAM);
    let path = fixture.get_entry_path(Some(PROGRAM), "snapshot");
    let mut fixture = fixture.store_snapshot_at(&path);
    assert!(matches!(fixture.check(), Err((Reason::NotPrepared, _))));
    fixture.system.add_file(&fixture.get_entry_path(None, "origin"), b"");
    assert_eq!(fixture.check(), Ok(false));

    let status = fixture.system.get_node(PROGRAM).status;
    fixture.system.add_file("/other/app", b"tables|code").status = status;
    fixture.program_path = "/other/app";
    assert!(matches!(fixture.check(), Err((Reason::NotPrepared, _))));
}

#[test]
fn layout_changed() {
    let mut bases = Bases::default();
    (1..).zip(Region::OBJECTS).for_each(|(index, region)| bases[region] = index << 32);
    let header = Header { order: bases.order(), loader_size: 1 << 20, ..Header::default() };
    assert_eq!(check_layout(&header, &bases), Ok(()));
    for (region, address) in [(Region::Libraries, 5 << 32), (Region::Vdso, (3 << 32) + 4096)] {
        let mut moved = bases;
        moved[region] = address;
        assert_eq!(check_layout(&header, &moved), Err(Reason::LayoutChanged));
    }
}

#[test]
fn debugger() {
    let header = Header { debug_probe: 0x1234, ..Header::default() };
    assert_eq!(check_debugger(&header, |offset| offset == 0x1234), Err(Reason::Debugger));
    assert_eq!(check_debugger(&header, |_| false), Ok(()));
    assert_eq!(check_debugger(&Header::default(), |_| true), Ok(()));
}

#[test]
fn call_failed() {
    let is_accepted =
        |answer, result| check_call_result(&Call { answer, ..Call::default() }, result);
    assert_eq!(is_accepted(Answer::Exact, 0), Ok(()));
    assert_eq!(is_accepted(Answer::Exact, -1), Err(Reason::CallFailed));
    assert_eq!(is_accepted(Answer::ThreadId, 77), Ok(()));
    assert_eq!(is_accepted(Answer::ThreadId, -38), Err(Reason::CallFailed));
    assert_eq!(is_accepted(Answer::Any, -11), Ok(()));
}

#[test]
fn only_the_names_that_the_loader_reads_count() {
    for variable in ["LD_PRELOAD=x", "LD_LIBRARY_PATH=", "MALLOC_CHECK_=3", "GLIBC_TUNABLES=a=b"] {
        assert!(is_loader_variable(variable.as_bytes()), "{variable}");
    }
    for variable in ["LD_RELAY_URL=x", "LD_PRELOAD_=x", "LD_=", "MALLOC_CONF=x", "X=LD_PRELOAD", ""]
    {
        assert!(!is_loader_variable(variable.as_bytes()), "{variable}");
    }
}

#[test]
fn an_unknown_seccomp_mode_counts_as_a_filter() {
    let mut system = FakeSystem::default();
    assert!(!ProcessStatus::read(&&system).is_unfiltered());
    for text in ["", "Name:\tSeccomp:\t0\n", "Seccomp:\t", "Seccomp_filters:\t0\n"] {
        system.add_file("/proc/self/status", text.as_bytes());
        assert!(!ProcessStatus::read(&&system).is_unfiltered(), "{text:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn the_seccomp_mode_is_found_after_any_number_of_groups(
        group_count in 0..2000usize, read_limit in 1..3000usize, mode in 0..3u64,
    ) {
        let mut system = FakeSystem { read_limit: Some(read_limit), ..Default::default() };
        let groups = "1500000000 ".repeat(group_count);
        let text = format!("TracerPid:\t42\nGroups:\t{groups}\nThreads:\t3\nSeccomp:\t{mode}\nMore:\t1\n");
        system.add_file("/proc/self/status", text.as_bytes());
        let expected = ProcessStatus { tracer_pid: Some(42), descriptor_table_size: None, thread_count: Some(3), seccomp_mode: Some(mode), filter_count: None };
        prop_assert_eq!(ProcessStatus::read(&&system), expected);
    }

    #[test]
    fn any_status_text_is_parsed_without_a_panic(text in prop::collection::vec(any::<u8>(), 0..5000)) {
        let mut system = FakeSystem::default();
        system.add_file("/proc/self/status", &text);
        prop_assert!(!ProcessStatus::read(&&system).is_unfiltered());
    }

    #[test]
    fn a_digest_is_the_same_for_each_read_capacity(
        gaps_and_lengths in prop::collection::vec((0..40_000u64, 1..150_000u64), 0..20),
        read_capacity in 1..200_000u64,
    ) {
        const SIZE: u64 = 3 * WINDOW_SIZE / 2;
        let mut end = 0;
        let extents: Vec<_> = gaps_and_lengths.into_iter().map(|(gap, length)| {
            end += gap + length;
            Extent { offset: end - length, length }
        }).collect();
        let mut system = FakeSystem::default();
        system.add_file(LIBRARY, &(0..=250).collect::<Vec<u8>>().repeat(7000)[..SIZE as usize]);
        let get_digest = |system: &FakeSystem| digest_file(&system, &open_file(system, LIBRARY), SIZE, &extents);
        let mapped = get_digest(&system);
        system.read_capacity = read_capacity;
        prop_assert_eq!(mapped.is_some(), end <= SIZE);
        prop_assert_eq!(get_digest(&system), mapped);
    }

    #[test]
    fn a_digest_covers_exactly_its_extents(
        offset in 0..2 * WINDOW_SIZE, length in 1..WINDOW_SIZE, is_at_end: bool, distance in -1..1i64,
    ) {
        let mut system = FakeSystem::default();
        system.add_file(LIBRARY, &vec![0; 3 * WINDOW_SIZE as usize + 1]);
        let extent = Extent { offset: offset + 1, length };
        let get_digest = |system: &FakeSystem| {
            digest_file(&system, &open_file(system, LIBRARY), 3 * WINDOW_SIZE + 1, &[extent]).unwrap()
        };
        let before = get_digest(&system);
        let index = (extent.offset + if is_at_end { length } else { 0 }).wrapping_add_signed(distance);
        system.get_node(LIBRARY).content[index as usize] = 1;
        let is_covered = (extent.offset..extent.offset + length).contains(&index);
        prop_assert_eq!(get_digest(&system) != before, is_covered);
    }
}
