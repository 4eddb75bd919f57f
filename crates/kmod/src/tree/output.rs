//! The output tree, which is built in a private directory, synced, and then renamed into place.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use forelink_access::{copy_access, remove_default_acl};
use rustix::fs::syncfs;
use tempfile::TempDir;

use super::links::{get_external_target, get_internal_target};
use super::scan::{Entry, Kind, Listing};

pub(super) struct Output<'tree> {
    listing: &'tree Listing,
    /// The canonical path that the tree gets.
    destination: PathBuf,
    /// The tree while it is built, inside `_staging_directory`.
    root: PathBuf,
    /// Opened before the first write, since `syncfs` reports only the errors that occur afterwards.
    root_file: File,
    _staging_directory: TempDir,
}

impl<'tree> Output<'tree> {
    /// Creates every entry of `listing` but the modules.
    pub fn create(listing: &'tree Listing, output_directory: &Path) -> Result<Self> {
        let destination = check_destination(listing, output_directory)?;
        let parent = destination.parent().context("the output cannot be the root directory")?;
        let ancestor = parent.ancestors().find(|directory| directory.exists()).unwrap_or(parent);
        let create_staging = || -> io::Result<_> {
            let staging_directory = tempfile::Builder::new()
                .prefix(".forelink-")
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(ancestor)?;
            remove_default_acl(&File::open(&staging_directory)?)?;
            let root = staging_directory.path().join("tree");
            fs::create_dir(&root)?;
            Ok((File::open(&root)?, root, staging_directory))
        };
        let (root_file, root, _staging_directory) =
            create_staging().with_context(|| format!("cannot write in {}", ancestor.display()))?;
        let output = Self { listing, destination, root, root_file, _staging_directory };
        let resolvable_entries = listing.entries.iter().filter(|entry| entry.file_id.is_some());
        let new_paths: HashSet<PathBuf> =
            resolvable_entries.map(|entry| output.destination.join(&entry.output_path)).collect();
        for entry in &listing.entries {
            output.copy_entry(entry, &new_paths).with_context(|| output.describe_failure(entry))?;
        }
        Ok(output)
    }

    fn describe_failure(&self, entry: &Entry) -> String {
        format!("cannot copy {}", self.listing.root.join(&entry.input_path).display())
    }

    /// `new_paths` are those that will exist once the tree is at its destination.
    fn copy_entry(&self, entry: &Entry, new_paths: &HashSet<PathBuf>) -> Result<()> {
        let path = self.root.join(&entry.output_path);
        match &entry.kind {
            Kind::Directory => fs::create_dir(path)?,
            Kind::File => {
                let input = File::open(&entry.source)?;
                self.write_file(entry, &input, &input)?;
            }
            Kind::InternalLink(target) => {
                symlink(get_internal_target(&entry.output_path, target), path)?
            }
            Kind::ExternalLink(link) => {
                let output_link = self.destination.join(&entry.output_path);
                symlink(get_external_target(link, &output_link, new_paths), path)?;
            }
            Kind::Module => {}
            Kind::Special => bail!("it is not a regular file, a directory or a symbolic link"),
        }
        Ok(())
    }

    /// Writes `contents` as `entry`, with the access rights of `input`.
    pub fn write_file(&self, entry: &Entry, input: &File, mut contents: impl Read) -> Result<()> {
        let mut write = || {
            // Never through an existing name: a link there could lead out of the new tree.
            let mut file = File::create_new(self.root.join(&entry.output_path))?;
            io::copy(&mut contents, &mut file)?;
            copy_entry_access(entry, input, &file)
        };
        write().with_context(|| format!("cannot create {}", entry.output_path.display()))
    }

    /// Makes the tree durable, and then moves it to its destination.
    pub fn commit(self) -> Result<()> {
        self.restore_hard_links()?;
        // Last and innermost first, since a directory's mode may forbid writing in it.
        for entry in self.listing.entries.iter().rev().filter(|e| matches!(e.kind, Kind::Directory))
        {
            let copy = || {
                let directory = File::open(self.root.join(&entry.output_path))?;
                copy_entry_access(entry, &File::open(&entry.source)?, &directory)
            };
            copy().with_context(|| self.describe_failure(entry))?;
        }
        self.rename().with_context(|| format!("cannot create {}", self.destination.display()))
    }

    fn restore_hard_links(&self) -> Result<()> {
        let mut first_paths = HashMap::new();
        for entry in
            self.listing.entries.iter().filter(|e| matches!(e.kind, Kind::File | Kind::Module))
        {
            let key = (entry.file_id, entry.is_private, matches!(entry.kind, Kind::Module));
            let first_path = *first_paths.entry(key).or_insert(&entry.output_path);
            if *first_path != entry.output_path {
                let path = self.root.join(&entry.output_path);
                fs::remove_file(&path)
                    .and_then(|()| fs::hard_link(self.root.join(first_path), &path))
                    .with_context(|| self.describe_failure(entry))?;
            }
        }
        Ok(())
    }

    fn rename(&self) -> io::Result<()> {
        let mode_mask = self.destination.metadata().map_or(0o777, |existing| existing.mode());
        copy_access(&File::open(&self.listing.root)?, &self.root_file, mode_mask & 0o777)?;
        // Moving a directory to another parent needs write permission on it.
        let permissions = self.root_file.metadata()?.permissions();
        self.root_file.set_permissions(Permissions::from_mode(permissions.mode() | 0o200))?;
        self.destination.parent().map_or(Ok(()), fs::create_dir_all)?;
        // One call for the file system costs far less than an fsync for each of 4,000 modules.
        syncfs(&self.root_file)?;
        fs::rename(&self.root, &self.destination)?;
        self.root_file.set_permissions(permissions)?;
        Ok(syncfs(&self.root_file)?)
    }
}

fn copy_entry_access(entry: &Entry, input: &File, output: &File) -> io::Result<()> {
    if entry.is_private {
        // Even its owner may have been unable to reach `input`, so it stays the caller's.
        return output.set_permissions(Permissions::from_mode(input.metadata()?.mode() & 0o700));
    }
    copy_access(input, output, 0o777)
}

/// Returns `output_directory` with its links resolved.
fn check_destination(listing: &Listing, output_directory: &Path) -> Result<PathBuf> {
    let name = output_directory.display();
    let absolute = std::path::absolute(output_directory)?;
    let existing = absolute.ancestors().find(|directory| directory.exists()).unwrap_or(&absolute);
    let missing = absolute.strip_prefix(existing)?;
    ensure!(
        missing.iter().all(|component| component != ".."),
        "{name} goes through a directory that does not exist"
    );
    let resolved: PathBuf = existing.canonicalize()?.iter().chain(missing).collect();
    let mut inputs = listing.linked_directories.keys().chain([&listing.root]);
    ensure!(
        !inputs.any(|input| resolved.starts_with(input)),
        "{name} lies in the input, which is never changed; choose another --out"
    );
    ensure!(
        !resolved.exists() || resolved.read_dir().is_ok_and(|mut all| all.next().is_none()),
        "{name} exists and is not an empty directory; remove it or choose another --out"
    );
    let get_device = |directory: &Path| directory.metadata().ok().map(|found| found.dev());
    ensure!(
        !resolved.exists() || get_device(&resolved) == resolved.parent().and_then(get_device),
        "{name} is a mount point, which cannot be replaced whole; name a directory inside it"
    );
    Ok(resolved)
}
