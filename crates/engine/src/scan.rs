//! Finds the programs in directories, and groups those that link with the same libraries.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forelink_format::elf::{DT_NEEDED, MAGIC};
use forelink_record::{Loader, Program};
use rayon::prelude::*;

use crate::planner::State;
use crate::report::{Row, Skipped};

const DT_RPATH: u64 = 15;
const DT_RUNPATH: u64 = 29;

/// What `prepare --all` scans.
pub const SYSTEM_DIRECTORIES: [&str; 12] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/games",
    "/usr/libexec",
    "/usr/local/libexec",
    "/usr/lib",
    "/lib",
    "/opt",
];

/// Below this depth most files are sources and data, and their names spare a `stat` for each.
const DATA_DEPTH: usize = 4;
const DATA_EXTENSIONS: [&str; 27] = [
    "a", "bc", "c", "conf", "gz", "h", "hpp", "html", "jar", "js", "json", "ko", "md", "mo", "o",
    "pm", "png", "py", "pyc", "pyi", "rb", "rst", "txt", "xml", "xz", "yaml", "zst",
];

#[derive(Default)]
pub struct Scan {
    /// The members of a group have snapshots of about the same size.
    pub groups: Vec<Vec<PathBuf>>,
    /// The ELF programs that cannot be prepared.
    pub rejected: Vec<Row>,
    pub skipped: Vec<Skipped>,
}

pub type LoaderLookup<'a> = dyn Fn(&Program) -> anyhow::Result<Arc<Loader>> + Sync + 'a;

enum Finding {
    Executable(PathBuf),
    DirectoryLink { link: PathBuf, target: PathBuf },
    Unreadable(PathBuf, io::Error),
}

enum Class {
    Eligible { needed: Vec<Vec<u8>>, file_id: (u64, u64), uses_origin: bool },
    Declined(String),
    Skipped(&'static str),
}

/// Scans `directories` to any depth. Links to files are followed, and links to directories are not.
/// `variables_use_origin` tells that each program's libraries depend on its path.
pub fn scan_directories(
    directories: &[&Path],
    get_loader: &LoaderLookup,
    variables_use_origin: bool,
) -> Scan {
    let mut roots: Vec<_> = directories.iter().filter_map(|it| it.canonicalize().ok()).collect();
    roots.sort();
    roots.dedup_by(|inner, outer| inner.starts_with(outer));
    let (mut scan, mut paths) = (Scan::default(), HashSet::new());
    let mut skip = |path, reason| scan.skipped.push(Skipped { path, reason });
    for finding in roots.par_iter().flat_map(|root| walk_directory(root, 1)).collect::<Vec<_>>() {
        match finding {
            Finding::Executable(path) => drop(paths.insert(path)),
            Finding::DirectoryLink { target, .. }
                if roots.iter().any(|it| target.starts_with(it)) => {}
            Finding::DirectoryLink { link, target } => {
                skip(link, format!("it is a link to the directory {}", target.display()))
            }
            Finding::Unreadable(path, error) => skip(path, format!("it cannot be read: {error}")),
        }
    }
    let mut classified: Vec<_> =
        paths.into_par_iter().map(|it| (classify_file(&it, get_loader), it)).collect();
    classified.sort_by(|one, other| one.1.cmp(&other.1));

    let (mut groups, mut first_links) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for (class, path) in classified {
        match class {
            Class::Eligible { needed, file_id, uses_origin } => {
                let first_link = first_links.entry(file_id).or_insert_with(|| path.clone());
                match *first_link == path || uses_origin || variables_use_origin {
                    true => groups.entry(needed).or_default().push(path),
                    false => skip(
                        path,
                        format!(
                            "it is a hard link to {}, whose entry it uses",
                            first_link.display()
                        ),
                    ),
                }
            }
            Class::Declined(reason) => {
                scan.rejected.push(Row::new(&path, State::Declined, Some(reason)))
            }
            Class::Skipped(reason) => skip(path, reason.into()),
        }
    }
    scan.skipped.sort_by(|one, other| one.path.cmp(&other.path));
    Scan { groups: groups.into_values().collect(), ..scan }
}

fn is_library_or_data(name: &[u8], depth: usize) -> bool {
    let extension = name.rsplit(|&byte| byte == b'.').next().filter(|it| it.len() < name.len());
    let is_data = || DATA_EXTENSIONS.iter().any(|known| Some(known.as_bytes()) == extension);
    name.ends_with(b".so")
        || name.windows(4).any(|window| window == b".so.")
        || (depth > DATA_DEPTH && is_data())
}

/// `directory` is a real path, and so is each executable that is found. `depth` is that of its entries.
fn walk_directory(directory: &Path, depth: usize) -> Vec<Finding> {
    let (mut findings, mut subdirectories) = (Vec::new(), Vec::new());
    let is_executable = |status: &std::fs::Metadata| status.is_file() && status.mode() & 0o111 != 0;
    let mut list_entries = || {
        for entry in std::fs::read_dir(directory)? {
            let entry = entry?;
            let Ok(file_type) = entry.file_type() else { continue };
            if file_type.is_dir() {
                subdirectories.extend((entry.file_name() != "__pycache__").then(|| entry.path()));
            } else if is_library_or_data(entry.file_name().as_bytes(), depth) {
                continue;
            } else if !file_type.is_symlink() {
                let is_program = entry.metadata().is_ok_and(|status| is_executable(&status));
                findings.extend(is_program.then(|| Finding::Executable(entry.path())));
            } else if let Ok(status) = entry.path().metadata()
                && (status.is_dir() || is_executable(&status))
                && let Ok(target) = entry.path().canonicalize()
            {
                findings.push(match status.is_dir() {
                    true => Finding::DirectoryLink { link: entry.path(), target },
                    false => Finding::Executable(target),
                });
            }
        }
        io::Result::Ok(())
    };
    if let Err(error) = list_entries() {
        findings.push(Finding::Unreadable(directory.to_owned(), error));
    }
    findings.par_extend(subdirectories.par_iter().flat_map(|it| walk_directory(it, depth + 1)));
    findings
}

fn classify_file(path: &Path, get_loader: &LoaderLookup) -> Class {
    let mut magic = [0; 4];
    match File::open(path).and_then(|mut file| file.read(&mut magic)) {
        Err(_) => return Class::Skipped("it cannot be read"),
        Ok(_) if magic.starts_with(b"#!") => return Class::Skipped("it is a script"),
        Ok(_) if magic != MAGIC => return Class::Skipped("it is not an ELF file"),
        Ok(_) => {}
    }
    let classify_program = || {
        let program = Program::open(path)?;
        program.check_eligibility(&*get_loader(&program)?)?;
        let (status, needed) =
            (program.file.metadata()?, program.get_dynamic_strings(&[DT_NEEDED]));
        let search_paths = program.get_dynamic_strings(&[DT_RPATH, DT_RUNPATH]);
        let uses_origin = search_paths.iter().chain(&needed).any(|text| text.contains(&b'$'));
        anyhow::Ok(Class::Eligible { needed, file_id: (status.dev(), status.ino()), uses_origin })
    };
    classify_program().unwrap_or_else(|error| Class::Declined(format!("{error:#}")))
}
