//! The running system's log.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Input;

pub const KERNEL_LOG: &str = "/dev/kmsg";
/// Exists if systemd is init; see sd_booted(3).
const SYSTEMD_RUNTIME_DIRECTORY: &str = "/run/systemd/system";
/// The journal of a system that has run for months is not read to its end.
const MAX_UPTIME_US: u64 = 3_600_000_000;

pub fn read_running_system() -> Result<Input> {
    if !Path::new(SYSTEMD_RUNTIME_DIRECTORY).exists() {
        return read_kernel_log();
    }
    // The journal may have been rotated, may not store the kernel's lines, or may be unreadable.
    let journal = read_journal().ok().filter(|journal| journal.text.contains(" Linux version "));
    let mut input = journal.map_or_else(read_kernel_log, Ok)?;
    match read_unit_properties() {
        Ok(properties) => input.append(b"\n".chain(properties.as_slice()), u64::MAX)?,
        Err(error) => input.notes.push(format!("The units' dependencies are missing: {error:#}")),
    }
    Ok(input)
}

fn read_journal() -> Result<Input> {
    let mut child = Command::new("journalctl")
        .args(["--boot", "--output=export", "--quiet"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut input = Input::new("the running system's journal");
    // Closing the pipe ends journalctl, if it has more to write.
    let result = input.append(child.stdout.take().expect("stdout is piped"), MAX_UPTIME_US);
    child.wait()?;
    result.map(|()| input)
}

fn read_unit_properties() -> Result<Vec<u8>> {
    let output = Command::new("systemctl")
        .args(["show", "--all", "*"])
        .output()
        .context("cannot run systemctl")?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "systemctl show: {}", message.trim());
    Ok(output.stdout)
}

/// Reads the kernel's own records, which have timestamps even under `printk.time=0`.
pub fn read_kernel_log() -> Result<Input> {
    let records = read_records().context(
        "cannot read the running kernel's log from /dev/kmsg (run as root, or name a saved log)",
    )?;
    Input::read("the running kernel's log", records.as_slice())
}

fn read_records() -> io::Result<Vec<u8>> {
    let mut device = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(KERNEL_LOG)?;
    let mut records = Vec::new();
    // Each read gives one record, and fails if the buffer is too small for it.
    let mut record = [0; 16384];
    loop {
        match device.read(&mut record) {
            Ok(0) => return Ok(records),
            Ok(length) => records.extend_from_slice(&record[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(records),
            // The ring overwrote the next record; reading goes on at the oldest one left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
}
