//! A glibc loader. It is the only code that preparing ever runs, beside the ifunc resolvers of the
//! glibc libraries next to it. Any loader but the system's must be trusted first.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use forelink_check::arch::{ENTRY_CODE, decode_loader_entry};
use forelink_check::start::is_loader_variable;
use forelink_check::system::interpreter;
use forelink_format::{Settings, StatCall, elf};
use forelink_install::glibc_library;
use forelink_trace::{Stop, Tracee, emulator};
use zerocopy::FromBytes;

use crate::elf::ElfFile;
use crate::machine::Machine;
use crate::traced::Traced;
use crate::{arch, decline};

/// Their resolvers look only at the processor and at the loader's variables.
const GLIBC_LIBRARIES: [&str; 5] =
    ["libc.so.6", "libm.so.6", "libmvec.so.1", "libpthread.so.0", "librt.so.1"];

const MAX_LOADER_SIZE: u64 = 16 << 20;

#[derive(Clone)]
pub struct Loader {
    pub digest: u64,
    /// The content of its file, which may be forelink's copy.
    bytes: Arc<Vec<u8>>,
    /// The stock loader's file.
    pub real: PathBuf,
    /// These are offsets from its base.
    pub(crate) end: u64,
    pub entry: u64,
    pub resume: u64,
    pub debug_state: u64,
    pub(crate) debug_probe: u64,
    /// `_r_debug`.
    pub debug: u64,
    /// Where its list of auditors should be, from glibc 2.35 on. Recording bindings proves it.
    pub auditors: Option<u64>,
    stat_call: OnceLock<StatCall>,
    /// For a loader other than the system's: a cryptographic hash of all code that preparing runs.
    pub fingerprint: Option<String>,
    /// Whether it may be executed.
    is_trusted: bool,
    /// The machine that snapshots are made and checked for, unless that is this one.
    pub machine: Option<Arc<Machine>>,
    processor_reads: OnceLock<Vec<(u64, arch::ProcessorRead)>>,
}

impl Loader {
    pub fn system() -> Result<Loader> {
        Loader::open(Path::new(interpreter()))
    }

    /// Parses the loader that a program brings along, without running it. Returns `None` for the
    /// system's loader, forelink's copy of it, and a loader with no libc beside it.
    pub(crate) fn open_own(path: &Path, system: Option<&Loader>) -> Result<Option<Loader>> {
        let loader = Loader::open(path)?;
        let has_own_libc = glibc_library(&loader.real, "libc.so.6").exists();
        let is_system = system.is_some_and(|it| it.real == loader.real);
        if is_system || !has_own_libc || Settings::find(&loader.bytes).is_some() {
            return Ok(None);
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(blake3::hash(&loader.bytes).as_bytes());
        for name in GLIBC_LIBRARIES {
            let mut library_hasher = blake3::Hasher::new();
            if let Ok(file) = crate::program::open(&glibc_library(&loader.real, name)) {
                library_hasher.update_reader(file)?;
            }
            hasher.update(library_hasher.finalize().as_bytes());
        }
        let fingerprint = Some(hasher.finalize().to_hex().to_string());
        Ok(Some(Loader { fingerprint, is_trusted: false, ..loader }))
    }

    pub(crate) fn with_machine(self, machine: Option<Arc<Machine>>) -> Loader {
        Loader { machine, ..self }
    }

    pub(crate) fn to_trusted(&self) -> Loader {
        Loader { is_trusted: true, ..self.clone() }
    }

    /// Lists the files whose content [`Loader::fingerprint`] covers, for the loader at `path`.
    pub(crate) fn list_executed_files(path: &Path) -> Vec<PathBuf> {
        let real = path.canonicalize().unwrap_or_default();
        GLIBC_LIBRARIES.iter().map(|name| glibc_library(&real, name)).chain([path.into()]).collect()
    }

    /// Declines a loader that nobody has chosen to run.
    pub fn ensure_trusted(&self) -> Result<()> {
        if !self.is_trusted {
            decline!(
                "its loader {} is not this system's glibc loader, and preparing would run it; \
                 start the program with `forelink run`, or pass `--trust-loader` to `prepare`",
                self.real.display()
            );
        }
        Ok(())
    }

    fn open(loader_path: &Path) -> Result<Loader> {
        let path = loader_path.display();
        let read_file = || {
            let (file, mut bytes) = (crate::program::open(loader_path)?, Vec::new());
            (&file).take(MAX_LOADER_SIZE).read_to_end(&mut bytes)?;
            anyhow::Ok((file, bytes))
        };
        let (file, bytes) = read_file().with_context(|| format!("{path}: no glibc loader here"))?;
        let unknown =
            || crate::Declined(format!("{path} is not a glibc loader that forelink understands"));
        let image = elf::loader_image(&bytes).ok_or_else(unknown)?;
        let (header, segments) = elf::headers(image).ok_or_else(unknown)?;
        let file = ElfFile::parse(Arc::new(file)).map_err(|_| unknown())?;
        let symbols = file.symbols()?;
        let code = file.read::<[u8; ENTRY_CODE]>(header.entry, ENTRY_CODE as u64)?;
        let (_, resume) = code.first().and_then(decode_loader_entry).ok_or_else(unknown)?;
        let constants = symbols.definitions().find(|(name, _)| *name == b"_rtld_global_ro");
        let (_, constants) = constants.ok_or_else(unknown)?;

        if let Some(name) = find_unknown_variable(&bytes) {
            decline!("{path} reads the variable {name}, which forelink does not know");
        }

        let settings = Settings::find(&bytes);
        let real = settings.as_ref().map(|it| Path::new(OsStr::from_bytes(it.path().to_bytes())));
        Ok(Loader {
            digest: elf::loader_digest(&bytes).ok_or_else(unknown)?,
            bytes: bytes.clone().into(),
            real: real.unwrap_or(loader_path).canonicalize().context("the stock loader is gone")?,
            end: elf::loads(segments).map(elf::Segment::end).max().ok_or_else(unknown)?,
            entry: header.entry,
            resume: header.entry + resume,
            debug_state: symbols.address("_dl_debug_state").ok_or_else(unknown)?,
            debug_probe: completion_probe(&bytes).unwrap_or(0),
            debug: symbols.address("_r_debug").ok_or_else(unknown)?,
            auditors: symbols
                .address("_dl_audit_preinit")
                .map(|_| constants.value + constants.size - 16),
            stat_call: OnceLock::new(),
            fingerprint: None,
            is_trusted: true,
            machine: None,
            processor_reads: OnceLock::new(),
        })
    }

    /// Declines any other interpreter: it could be untrusted code.
    pub(crate) fn vet(&self, interpreter: &Path) -> Result<()> {
        self.ensure_trusted()?;
        let name = interpreter.display();
        let Ok(status) = interpreter.metadata() else { bail!("its loader {name} does not exist") };
        let is_plausible = status.is_file() && status.len() < MAX_LOADER_SIZE;
        if is_plausible && elf::loader_digest(&fs::read(interpreter)?) == Some(self.digest) {
            return Ok(());
        }
        if name.to_string().contains("ld-musl") {
            decline!("it is a musl program; forelink works with glibc");
        }
        decline!("its loader {name} is not this system's glibc loader")
    }

    /// Checks that the interpreter which the kernel mapped at `base` is this loader.
    pub fn ensure_mapped(&self, tracee: &Tracee, base: u64) -> Result<()> {
        let headers = elf::loader_image(&self.bytes).and_then(elf::headers);
        for segment in headers.into_iter().flat_map(|(_, segments)| elf::loads(segments)) {
            let mut mapped = vec![0; segment.file_size as usize];
            tracee.read(base + segment.address, &mut mapped)?;
            if elf::loader_bytes(&self.bytes, segment.address, segment.file_size) != Some(&mapped) {
                bail!("its loader changed while it was being recorded; try again");
            }
        }
        Ok(())
    }

    /// Whether a library that was opened as `path` is part of this glibc.
    pub(crate) fn is_glibc_library(&self, path: &Path, opened: &Metadata) -> bool {
        let name = GLIBC_LIBRARIES.iter().find(|&&name| path.file_name() == Some(name.as_ref()));
        let own = name.and_then(|name| glibc_library(&self.real, name).metadata().ok());
        own.is_some_and(|own| (own.dev(), own.ino()) == (opened.dev(), opened.ino()))
    }

    /// Returns the digest of the machine that snapshots are made and checked for.
    pub fn get_machine_digest(&self) -> Result<u64> {
        self.machine.as_ref().map_or_else(crate::get_machine_digest, |machine| Ok(machine.digest))
    }

    /// Returns the stock loader's program headers.
    pub(crate) fn get_segments(&self) -> &[elf::Segment] {
        elf::loader_image(&self.bytes).and_then(elf::headers).map_or(&[], |(_, segments)| segments)
    }

    /// Returns the address and the content of the section that holds its code, and no data.
    pub(crate) fn get_code(&self) -> Result<(u64, &[u8])> {
        let find_code = || {
            let (header, _) = elf::headers(&self.bytes)?;
            let table = self.bytes.get(header.sections_offset as usize..)?;
            let count = header.section_count.into();
            let (sections, _) = <[elf::Section]>::ref_from_prefix_with_elems(table, count).ok()?;
            let is_code = |it: &&elf::Section| {
                it.flags & object::elf::SHF_EXECINSTR.0 != 0
                    && self.entry.wrapping_sub(it.address) < it.size
            };
            let code = sections.iter().find(is_code)?;
            Some((code.address, elf::loader_bytes(&self.bytes, code.address, code.size)?))
        };
        let reason = "recording for another machine needs the loader's section headers";
        find_code().ok_or_else(|| crate::Declined(reason.into()).into())
    }

    /// Returns the instructions that read the processor's properties, by offset in its code.
    pub(crate) fn find_processor_reads(&self) -> Result<&[(u64, arch::ProcessorRead)]> {
        let (_, code) = self.get_code()?;
        Ok(self.processor_reads.get_or_init(|| arch::find_processor_reads(code)))
    }

    /// Watches the loader examine a file.
    pub fn stat_call(&self) -> Result<StatCall> {
        if let Some(&known) = self.stat_call.get() {
            return Ok(known);
        }
        self.ensure_trusted()?;
        let mut command = emulator::command(&self.real);
        // It examines only libraries, and libc may be the only one. Under another name it is both.
        let [program, library] =
            ["libc.so.6", "./libc.so.6"].map(|it| glibc_library(&self.real, it));
        command.env_clear().env("LD_PRELOAD", library).arg("--list").arg(program);
        let watch = if emulator::is_emulated() { logged_stat_call } else { traced_stat_call };
        let Some(call) = watch(&mut command)? else {
            bail!("{} examined no file, so forelink does not understand it", self.real.display())
        };
        Ok(*self.stat_call.get_or_init(|| call))
    }
}

/// Finds a string in the loader's `file` that names a variable which starts would not compare.
fn find_unknown_variable(file: &[u8]) -> Option<String> {
    /// ld.so names it only to remove it from the environment of a set-id program.
    const UNREAD: &[u8] = b"MALLOC_TRACE";
    let (_, segments) = elf::headers(elf::loader_image(file)?)?;
    let segments =
        elf::loads(segments).filter_map(|it| elf::loader_bytes(file, it.address, it.file_size));
    let is_unknown = |text: &&[u8]| {
        let suffix =
            text.strip_prefix(b"LD_").or(text.strip_prefix(b"MALLOC_")).unwrap_or_default();
        suffix.len() > 2
            && suffix.iter().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
            && *text != UNREAD
            && !is_loader_variable(text)
    };
    let mut strings = segments.flat_map(|bytes| bytes.split(|&byte| byte == 0));
    strings.find(is_unknown).map(|name| name.escape_ascii().to_string())
}

fn traced_stat_call(command: &mut Command) -> Result<Option<StatCall>> {
    let tracee = Traced::launch(command)?;
    while tracee.run_to_syscall(None)? == Stop::Syscall {
        match tracee.registers()?.syscall_number() {
            libc::SYS_fstat => return Ok(Some(StatCall::Fstat)),
            libc::SYS_newfstatat => return Ok(Some(StatCall::Fstatat)),
            _ => {}
        }
    }
    Ok(None)
}

/// qemu's stub does not stop at system calls, but qemu can log them, each as `PID NAME(...`.
fn logged_stat_call(command: &mut Command) -> Result<Option<StatCall>> {
    let log = command.env("QEMU_STRACE", "1").stdin(Stdio::piped()).output()?.stderr;
    Ok(String::from_utf8_lossy(&log).lines().find_map(|line| {
        match line.split([' ', '(']).nth(1)? {
            "fstat" => Some(StatCall::Fstat),
            "newfstatat" => Some(StatCall::Fstatat),
            _ => None,
        }
    }))
}

/// The address of the SystemTap probe at which gdb reads the list of libraries.
///
/// Its note holds three addresses, then the provider's and the probe's name.
fn completion_probe(file: &[u8]) -> Option<u64> {
    let names = memchr::memmem::find(file, b"rtld\0init_complete\0")?;
    Some(u64::from_ne_bytes(*file.get(names.checked_sub(24)?..)?.first_chunk()?))
}
