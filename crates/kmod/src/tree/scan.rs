//! Listing a module tree as depmod sees it.
//!
//! depmod follows symbolic links, except those named `build` or `source`. So a link can add modules
//! that lie outside the tree. Those are listed as modules of the tree, to be rewritten and signed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use forelink_access::{follow_symlinks, is_searchable_by_all};
use walkdir::WalkDir;

/// depmod's output names modules by their old, compressed names, so it is not carried over.
const DEPMOD_OUTPUT: [&str; 11] = [
    "modules.alias",
    "modules.alias.bin",
    "modules.builtin.alias.bin",
    "modules.builtin.bin",
    "modules.dep",
    "modules.dep.bin",
    "modules.devname",
    "modules.softdep",
    "modules.symbols",
    "modules.symbols.bin",
    "modules.weakdep",
];

pub(super) struct Entry {
    /// The path to read it from, with links resolved.
    pub source: PathBuf,
    /// Relative to the input directory.
    pub input_path: PathBuf,
    /// Relative to the output directory.
    pub output_path: PathBuf,
    pub kind: Kind,
    /// Whether it is linked from a directory that some users cannot search.
    pub is_private: bool,
    /// The device and inode numbers, which hard links share; `None` for a dangling link.
    pub file_id: Option<(u64, u64)>,
}

pub(super) enum Kind {
    Directory,
    Module,
    File,
    /// A link to this path, relative to the output directory.
    InternalLink(PathBuf),
    ExternalLink(ExternalLink),
    /// A device, FIFO or socket.
    Special,
}

/// A link that leaves the tree, or is dangling.
pub(super) struct ExternalLink {
    /// The canonical path of the directory that holds the link.
    pub directory: PathBuf,
    /// What `readlink` returns.
    pub target: PathBuf,
    /// The canonical path of the target; `None` if the link is dangling.
    pub resolved_target: Option<PathBuf>,
}

#[derive(Default)]
pub(super) struct Listing {
    /// The canonical path of the input directory.
    pub root: PathBuf,
    /// A directory comes before its contents.
    pub entries: Vec<Entry>,
    /// The path in the tree of each linked directory that was scanned, by canonical path.
    pub linked_directories: HashMap<PathBuf, PathBuf>,
    /// Dangling links with the name of a module.
    pub dangling_links: Vec<PathBuf>,
    /// Links to a directory that contains the tree, which cannot be copied into it.
    pub ancestor_links: Vec<PathBuf>,
    /// The input paths of two different files with the same output path.
    pub collision: Option<[PathBuf; 2]>,
}

impl Listing {
    pub fn scan(root: &Path) -> Result<Self> {
        let root = root.canonicalize()?;
        let mut listing = Self { root: root.clone(), ..Self::default() };
        listing.scan_directory(&root, Path::new(""))?;
        listing.merge_duplicates();
        Ok(listing)
    }

    /// Leaves one entry for each file and output path. Without their compression suffixes, a link can
    /// have the name of its target or of another link to it.
    fn merge_duplicates(&mut self) {
        let mut indexes: HashMap<PathBuf, usize> = HashMap::new();
        for entry in std::mem::take(&mut self.entries) {
            let index = *indexes.entry(entry.output_path.clone()).or_insert(self.entries.len());
            match self.entries.get_mut(index) {
                None => self.entries.push(entry),
                Some(first) if first.file_id != entry.file_id => {
                    self.collision = Some([first.input_path.clone(), entry.input_path.clone()]);
                    self.entries.push(entry);
                }
                Some(first) if matches!(entry.kind, Kind::Module) => *first = entry,
                Some(_) => {}
            }
        }
    }

    /// Returns the canonical path that `link` leads to.
    fn resolve_link(&self, link: &Path) -> io::Result<PathBuf> {
        let paths = follow_symlinks(link, |target| self.find_staged_path(target));
        paths.last().expect("it yields at least `link`").canonicalize()
    }

    /// The tree may be staged below the root directory of another system. Returns the entry of the
    /// tree that the absolute `target` names there.
    fn find_staged_path(&self, target: &Path) -> Option<PathBuf> {
        let relative_target = target.strip_prefix("/").ok()?;
        self.root.ancestors().skip(1).find_map(|staging_root| {
            let path = staging_root.join(relative_target);
            let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
            (path.starts_with(&self.root) && path.symlink_metadata().is_ok()).then_some(path)
        })
    }

    /// `directory` is the canonical path of `tree_path`.
    fn scan_directory(&mut self, directory: &Path, tree_path: &Path) -> Result<()> {
        let mut names = fs::read_dir(directory)
            .and_then(|entries| entries.map(|e| Ok(e?.file_name())).collect::<Result<Vec<_>, _>>())
            .with_context(|| format!("cannot list {}", directory.display()))?;
        names.sort();
        for name in names {
            let input_path = tree_path.join(&name);
            if !DEPMOD_OUTPUT.iter().any(|output| input_path == Path::new(output)) {
                self.scan_entry(directory, &name, input_path)?;
            }
        }
        Ok(())
    }

    fn scan_entry(&mut self, directory: &Path, name: &OsStr, input_path: PathBuf) -> Result<()> {
        let path = directory.join(name);
        let module_path = plain_name(&input_path);
        let is_link = path.is_symlink();
        let make_link = |resolved_target| -> Result<Kind> {
            // Entries of a linked directory that are not modules become links to the originals.
            let target = if is_link { path.read_link()? } else { path.clone() };
            let directory = directory.to_owned();
            Ok(Kind::ExternalLink(ExternalLink { directory, target, resolved_target }))
        };
        let source = if is_link { self.resolve_link(&path) } else { Ok(path.clone()) };
        let (metadata, source) = match source.and_then(|source| Ok((source.metadata()?, source))) {
            Ok(found) => found,
            Err(error)
                if is_link
                    && (error.kind() != ErrorKind::PermissionDenied || is_build_link(name)) =>
            {
                self.dangling_links.extend(module_path.map(|_| input_path.clone()));
                let (output_path, kind) = (input_path.clone(), make_link(None)?);
                let entry = Entry {
                    source: path,
                    input_path,
                    output_path,
                    kind,
                    is_private: false,
                    file_id: None,
                };
                self.entries.push(entry);
                return Ok(());
            }
            Err(error) => return Err(error).context(format!("cannot read {}", path.display())),
        };

        let module_path = module_path.filter(|_| metadata.is_file());
        let kind = match source.strip_prefix(&self.root) {
            Ok(target) if target != input_path => {
                match plain_name(target).filter(|_| metadata.is_file()) {
                    Some(module) => Kind::InternalLink(module),
                    None if module_path.is_some() => Kind::Module,
                    None => Kind::InternalLink(target.to_owned()),
                }
            }
            _ if module_path.is_some() => Kind::Module,
            Ok(_) if metadata.is_dir() => Kind::Directory,
            Ok(_) if metadata.is_file() => Kind::File,
            Ok(_) => Kind::Special,
            Err(_) if !metadata.is_dir() || is_build_link(name) => make_link(Some(source.clone()))?,
            Err(_) if self.linked_directories.contains_key(&source) => {
                Kind::InternalLink(self.linked_directories[&source].clone())
            }
            Err(_) if self.root.starts_with(&source) => {
                self.ancestor_links.push(input_path.clone());
                make_link(Some(source.clone()))?
            }
            Err(_) if may_contain_modules(&source) => {
                self.linked_directories.insert(source.clone(), input_path.clone());
                Kind::Directory
            }
            Err(_) => make_link(Some(source.clone()))?,
        };

        let is_directory = matches!(kind, Kind::Directory);
        let is_moved = source != self.root.join(&input_path);
        self.entries.push(Entry {
            source: source.clone(),
            input_path: input_path.clone(),
            output_path: module_path.unwrap_or_else(|| input_path.clone()),
            kind,
            is_private: is_moved && self.has_private_ancestor(&source),
            file_id: Some((metadata.dev(), metadata.ino())),
        });
        if is_directory { self.scan_directory(&source, &input_path) } else { Ok(()) }
    }

    /// Whether a directory above `source`, but not above the whole tree, keeps other users out.
    fn has_private_ancestor(&self, source: &Path) -> bool {
        let mut ancestors = source.ancestors().skip(1).take_while(|a| !self.root.starts_with(a));
        !ancestors.all(is_searchable_by_all)
    }
}

fn is_build_link(name: &OsStr) -> bool {
    name == "build" || name == "source"
}

fn may_contain_modules(directory: &Path) -> bool {
    let entries = WalkDir::new(directory).follow_links(true).min_depth(1).into_iter();
    entries.filter_entry(|entry| !is_build_link(entry.file_name())).any(|entry| match entry {
        Ok(entry) => entry.file_type().is_file() && plain_name(entry.path()).is_some(),
        Err(error) => error.io_error().is_some_and(|e| e.kind() == ErrorKind::PermissionDenied),
    })
}

/// Returns the name of a module without its compression suffix; `None` for other files.
pub fn plain_name(path: &Path) -> Option<PathBuf> {
    let compressed = ["gz", "xz", "zst"].iter().any(|&end| path.extension() == Some(end.as_ref()));
    let plain = if compressed { path.with_extension("") } else { path.to_owned() };
    (plain.extension()? == "ko").then_some(plain)
}
