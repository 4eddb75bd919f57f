//! From a command's name to the ELF program that the kernel would start, and whether it is one
//! that forelink can take.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use forelink_check::launch::{SCRIPT_DEPTH, SCRIPT_LINE, candidates, is_privileged, script_words};
use forelink_check::start::file_key;
use forelink_format::elf::*;
use nix::unistd::{AccessFlags, eaccess};

use crate::decline;
use crate::elf::ElfFile;

/// The file that `execvp` would run for `name`.
pub fn find_command(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let search_path = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut paths = candidates(name.as_bytes(), search_path.as_bytes())
        .map(|pieces| PathBuf::from(OsStr::from_bytes(&pieces.concat())));
    paths.find(|path| path.is_file() && eaccess(path, AccessFlags::X_OK).is_ok())
}

pub fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        bail!("it is not a regular file");
    }
    Ok(file)
}

/// The interpreter at the end of `path`'s `#!` lines, or `path` itself, and how many arguments the
/// kernel puts in front of the script's.
pub fn follow_scripts(path: &Path) -> Result<(PathBuf, usize)> {
    let (mut current, mut inserted) = (path.to_owned(), 0);
    for _ in 0..=SCRIPT_DEPTH {
        let mut start = Vec::with_capacity(SCRIPT_LINE);
        let read = open(&current)
            .and_then(|file| Ok(file.take(SCRIPT_LINE as u64).read_to_end(&mut start)?));
        match inserted {
            0 => read?,
            _ => read.with_context(|| format!("it is a script for {:?}", current.display()))?,
        };
        let Some(mut words) = script_words(&start) else { return Ok((current, inserted)) };
        current =
            OsStr::from_bytes(words.next().context("it is a script that names no interpreter")?)
                .into();
        inserted += 1 + usize::from(words.next().is_some());
    }
    bail!("it is a script whose interpreters are scripts, more than {SCRIPT_DEPTH} deep")
}

/// An ELF program for this processor that names a loader.
pub struct Program {
    pub path: PathBuf,
    pub file: Arc<File>,
    pub(crate) elf: ElfFile,
    pub interpreter: PathBuf,
    pub key: u64,
    /// What a background worker executes instead of it.
    pub(crate) copy: std::sync::OnceLock<File>,
}

impl Program {
    pub fn open(path: &Path) -> Result<Program> {
        let file = Arc::new(open(path)?);
        let elf = ElfFile::parse(file.clone())?;
        let Some(interpreter) = elf.segment(PT_INTERP) else {
            match elf.value(DT_NEEDED).is_some() || elf.header.entry == 0 {
                true => decline!("it is a library, not a program"),
                false => decline!("it is statically linked, so there is no linking to save"),
            }
        };
        let name: Vec<u8> = elf.read(interpreter.address, interpreter.file_size.min(4096))?;
        let interpreter =
            OsStr::from_bytes(name.split(|&byte| byte == 0).next().unwrap_or_default()).into();
        let mut first_page = [0; 4096];
        let length = file.read_at(&mut first_page, 0)?;
        let key = file_key(&elf.segments, &first_page[..length]);
        Ok(Program { path: path.to_owned(), file, elf, interpreter, key, copy: Default::default() })
    }

    /// Returns its directory, relative to the cache.
    pub(crate) fn get_cache_directory(&self) -> PathBuf {
        format!("{:016x}", self.key).into()
    }

    /// One of its cache files, relative to the cache.
    pub(crate) fn entry(&self, variant: u64, suffix: &str) -> PathBuf {
        let name = forelink_format::name::entry(variant, suffix);
        self.get_cache_directory().join(OsStr::from_bytes(name.as_c_str().to_bytes()))
    }

    pub(crate) fn c_path(&self) -> CString {
        CString::new(self.path.as_os_str().as_bytes()).expect("it has been opened")
    }

    pub fn is_movable(&self) -> bool {
        self.elf.is_movable()
    }

    /// Declines what the program's own file rules out.
    pub(crate) fn vet(&self) -> Result<()> {
        if is_privileged(&self.c_path()) {
            decline!("it is set-id or has file capabilities, and those always take the stock path");
        }
        if eaccess(&self.path, AccessFlags::X_OK).is_err() {
            bail!("it is not executable");
        }
        if self.elf.segment(PT_PHDR).is_none() || self.elf.dynamic.is_empty() {
            decline!("it is a damaged ELF file: no dynamic section or no header segment");
        }
        if self.elf.value(DT_AUDIT).or(self.elf.value(DT_DEPAUDIT)).is_some() {
            decline!("it names an auditor");
        }
        if self.elf.segment(PT_GNU_STACK).is_none_or(|stack| stack.flags & PF_X != 0) {
            decline!("it needs an executable stack");
        }
        Ok(())
    }
}

impl Program {
    /// Declines a program that the loader need not be run to rule out.
    pub fn check_eligibility(&self, loader: &crate::Loader) -> Result<()> {
        loader.vet(&self.interpreter)?;
        self.vet()
    }

    /// Returns the strings of the dynamic entries whose tag is in `tags`, sorted.
    pub fn get_dynamic_strings(&self, tags: &[u64]) -> Vec<Vec<u8>> {
        const MAX_LENGTH: u64 = 4096;
        let table = self.elf.value(DT_STRTAB).unwrap_or(0);
        let read_string = |offset: u64| {
            let bytes: Vec<u8> = self.elf.read(table.wrapping_add(offset), MAX_LENGTH).ok()?;
            Some(bytes.split(|&byte| byte == 0).next()?.to_vec())
        };
        let entries = self.elf.dynamic.iter().filter(|entry| tags.contains(&entry.tag));
        let mut strings: Vec<_> = entries.filter_map(|entry| read_string(entry.value)).collect();
        strings.sort();
        strings
    }
}
