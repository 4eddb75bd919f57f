//! The simulated slow device, for scripts.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use slowdisk::{
    DEFAULT_READ_AHEAD_KIB, Disk, FileSystem, Model, Run, Share, make_image, measure_command,
};

/// Runs commands cold from a simulated slow device, and counts what they read.
#[derive(Parser)]
#[command(after_help = "Example:
  slowdisk image --fs erofs tree/ tree.img
  slowdisk run --model network tree.img /mnt -- /mnt/bin/tool --version")]
enum Arguments {
    /// Pack a directory into an image
    Image {
        #[arg(long, default_value = "ext4")]
        fs: FileSystem,
        directory: PathBuf,
        image: PathBuf,
    },
    /// Mount an image where only the command sees it, run the command, and report in JSON
    Run {
        #[arg(long, default_value = "emmc")]
        model: Model,
        /// The device's read-ahead; 0 turns it off
        #[arg(long, value_name = "KIB", default_value_t = DEFAULT_READ_AHEAD_KIB)]
        read_ahead: u32,
        /// Write bytes, requests and seconds here instead of to standard error
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
        image: PathBuf,
        mount_point: PathBuf,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// The same with a read-only view of a directory, as a cold client of a file server has it
    Share {
        /// The delay of each request
        #[arg(long, value_name = "MICROSECONDS", default_value_t = 250)]
        latency: u64,
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
        source: PathBuf,
        mount_point: PathBuf,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> Result<ExitCode> {
    match Arguments::parse() {
        Arguments::Image { fs, directory, image } => {
            make_image(fs, &directory, &image).map(|()| ExitCode::SUCCESS)
        }
        Arguments::Run { model, read_ahead, report, image, mount_point, command } => {
            let disk = Disk::mount(&image, &mount_point, model, read_ahead)?;
            write_report(disk.run(Command::new(&command[0]).args(&command[1..]))?, report)
        }
        Arguments::Share { latency, report, source, mount_point, command } => {
            let share = Share::mount(&source, &mount_point, Duration::from_micros(latency))?;
            let mut child = Command::new(&command[0]);
            write_report(
                measure_command(child.args(&command[1..]), || share.get_traffic())?,
                report,
            )
        }
    }
}

/// Returns the command's exit code.
fn write_report(run: Run, report_path: Option<PathBuf>) -> Result<ExitCode> {
    let json = serde_json::to_string(&run)?;
    match report_path {
        Some(path) => {
            fs::write(&path, json).with_context(|| format!("cannot write {}", path.display()))?
        }
        None => eprintln!("{json}"),
    }
    Ok(run.status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
