//! Packs a directory into a file system image.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::output_of;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum FileSystem {
    Ext4,
    /// Compressed with gzip, in blocks of 128 KiB
    Squashfs,
    /// Compressed with LZ4
    Erofs,
}

/// Writes `image`, replacing any file of that name, with the contents of the directory `source`.
pub fn make_image(file_system: FileSystem, source: &Path, image: &Path) -> Result<()> {
    let (bytes, files) =
        measure(source).with_context(|| format!("cannot read {}", source.display()))?;
    let file = File::create(image).with_context(|| format!("cannot write {}", image.display()))?;
    match file_system {
        FileSystem::Ext4 => {
            file.set_len((bytes + bytes / 8 + (16 << 20)).next_multiple_of(4096))?;
            let options = format!("-q -b 4096 -O ^has_journal -N {} -d", files + 64);
            output_of(Command::new("mkfs.ext4").args(options.split(' ')).args([source, image]))
        }
        FileSystem::Squashfs => {
            output_of(Command::new("mksquashfs").args([source, image]).arg("-noappend"))
        }
        FileSystem::Erofs => {
            output_of(Command::new("mkfs.erofs").arg("-zlz4").args([image, source]))
        }
    }?;
    Ok(())
}

/// Bytes in whole blocks, and files.
fn measure(source: &Path) -> Result<(u64, u64)> {
    let mut total = (0, 0);
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let inside = if metadata.is_dir() { measure(&entry.path())? } else { (0, 0) };
        total.0 += inside.0 + metadata.len().next_multiple_of(4096) + 4096;
        total.1 += inside.1 + 1;
    }
    Ok(total)
}
