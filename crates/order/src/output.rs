//! Writes a recording: atomically to a regular file, or as a stream to anything else.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use forelink_access::{MAX_SYMLINK_COUNT, copy_access, follow_symlinks};
use tempfile::NamedTempFile;

use crate::Recording;

pub struct RecordingOutput {
    /// As the user gave it.
    path: PathBuf,
    target: Target,
}

enum Target {
    /// A path whose last component is no symbolic link. The file need not exist.
    RegularFile(PathBuf),
    /// A pipe, a device, or an inherited descriptor such as `/dev/stdout`.
    Stream(File),
}

impl RecordingOutput {
    /// Fails if `path` cannot be written, or holds something other than a recording.
    pub fn open(path: &Path) -> Result<RecordingOutput> {
        let target =
            open_target(path).with_context(|| format!("cannot write {}", path.display()))?;
        if matches!(&target, Target::RegularFile(file) if file.metadata().is_ok_and(|it| it.len() > 0))
        {
            Recording::load(path).context("refusing to overwrite it; choose another --output")?;
        }
        Ok(RecordingOutput { path: path.into(), target })
    }

    /// After an error, a regular file has its earlier content.
    pub fn write(&mut self, recording: &Recording) -> Result<()> {
        ensure!(
            !recording.objects.is_empty(),
            "nothing was recorded: it loaded no readable 64-bit file for this processor, or none \
             that --object names"
        );
        let json = recording.to_json();
        let result = match &mut self.target {
            Target::RegularFile(path) => replace_file(path, json.as_bytes()),
            Target::Stream(stream) => write_stream(stream, json.as_bytes()),
        };
        result.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn get_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

fn open_target(path: &Path) -> Result<Target> {
    let open_existing = || File::options().append(true).open(path);
    for resolved in follow_symlinks(path, |_| None) {
        let directory = get_directory(&resolved);
        match fs::symlink_metadata(&resolved) {
            Ok(metadata) if metadata.is_symlink() => {
                let canonical_directory = directory.canonicalize()?;
                if canonical_directory == Path::new(&format!("/proc/{}/fd", std::process::id())) {
                    let number = resolved.file_name().unwrap_or_default().to_string_lossy();
                    return Ok(Target::Stream(duplicate_descriptor(number.parse()?, &metadata)?));
                }
                if canonical_directory.starts_with("/proc") {
                    return Ok(Target::Stream(open_existing()?));
                }
                continue;
            }
            Ok(metadata) if !metadata.is_file() => return Ok(Target::Stream(open_existing()?)),
            // A rename would replace a write-protected file.
            Ok(_) => drop(open_existing()?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        ensure!(!resolved.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a directory");
        create_temporary_file(directory).context("cannot create a file in its directory")?;
        return Ok(Target::RegularFile(resolved));
    }
    bail!("it leads through more than {MAX_SYMLINK_COUNT} symbolic links")
}

/// Opening a link in `/proc/self/fd` fails for a socket and for another user's pipe, and gives a
/// regular file a second offset, so that other output would overwrite the recording.
fn duplicate_descriptor(descriptor: RawFd, link_metadata: &fs::Metadata) -> Result<File> {
    ensure!(link_metadata.permissions().mode() & 0o200 != 0, "it is not open for writing");
    // SAFETY: its link exists, so the descriptor is open, and no other thread is running to close it.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}

/// The recorded command may have set `O_NONBLOCK` on a descriptor that it shares with `stream`.
fn write_stream(stream: &mut File, mut content: &[u8]) -> io::Result<()> {
    while !content.is_empty() {
        match stream.write(content) {
            Ok(length) => content = &content[length..],
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                std::thread::sleep(Duration::from_millis(1))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn create_temporary_file(directory: &Path) -> io::Result<NamedTempFile> {
    let permissions = Permissions::from_mode(0o666);
    tempfile::Builder::new().prefix(".forelink-").permissions(permissions).tempfile_in(directory)
}

fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = create_temporary_file(get_directory(path))?;
    let mut file = temporary.as_file();
    if let Ok(previous) = File::options().append(true).open(path) {
        copy_access(&previous, file, 0o777)?;
    }
    file.write_all(content)?;
    file.sync_all()?;
    temporary.persist(path)?;
    Ok(())
}
