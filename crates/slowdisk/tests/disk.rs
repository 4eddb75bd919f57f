//! Reads real file systems through the simulated device.

use std::fs;
use std::path::Path;
use std::process::Command;

use slowdisk::{Disk, FileSystem, Model, make_image};
use tempfile::TempDir;

const SIZE: u64 = 1 << 20;

/// A directory with `tree/data`, which does not compress, its `image`, and an empty `mnt`.
fn fixture(file_system: FileSystem) -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name| scratch.path().join(name);
    for name in ["tree", "mnt"] {
        fs::create_dir(at(name)).unwrap();
    }
    let next = |x: &u64| Some(x.wrapping_mul(6364136223846793005).wrapping_add(1));
    let noise = std::iter::successors(Some(1), next).map(|x| (x >> 56) as u8);
    fs::write(at("tree/data"), noise.take(SIZE as usize).collect::<Vec<u8>>()).unwrap();
    make_image(file_system, &at("tree"), &at("image")).unwrap();
    scratch
}

fn mount(scratch: &Path, read_ahead: u32) -> Disk {
    Disk::mount(&scratch.join("image"), &scratch.join("mnt"), Model::Instant, read_ahead).unwrap()
}

fn compare(scratch: &Path) -> Command {
    let mut command = Command::new("cmp");
    command.args(["tree/data", "mnt/data"]).current_dir(scratch);
    command
}

#[test]
fn each_mount_starts_cold_and_then_is_warm() {
    for file_system in [FileSystem::Ext4, FileSystem::Squashfs, FileSystem::Erofs] {
        let scratch = fixture(file_system);
        for _ in 0..2 {
            let disk = mount(scratch.path(), 128);
            let run = disk.run(&mut compare(scratch.path())).unwrap();
            assert!(run.status.success());
            let near = SIZE * 9 / 10..SIZE * 11 / 10;
            assert!(near.contains(&run.traffic.bytes), "{file_system:?}: {run:?}");
            let warm = disk.run(&mut compare(scratch.path())).unwrap_err();
            assert!(warm.to_string().contains("read nothing"));
        }
        assert!(!scratch.path().join("mnt/data").exists());
    }
}

#[test]
fn without_read_ahead_each_page_is_a_request() {
    let scratch = fixture(FileSystem::Ext4);
    let requests = |read_ahead| {
        mount(scratch.path(), read_ahead)
            .run(&mut compare(scratch.path()))
            .unwrap()
            .traffic
            .requests
    };
    assert!(requests(0) >= SIZE / 4096);
    assert!(requests(128) < 32);
}

#[test]
fn the_command_line_reports_and_leaves_no_device() {
    let scratch = fixture(FileSystem::Ext4);
    let slowdisk = |arguments: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_slowdisk"));
        command.args(arguments.split(' ')).env("TMPDIR", scratch.path()).current_dir(&scratch);
        command.output().unwrap()
    };
    let output = slowdisk("run image mnt -- cmp tree/data mnt/data");
    assert!(output.status.success(), "{output:?}");
    let report: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
    assert!(report["bytes"].as_u64().unwrap() >= SIZE);

    let output = slowdisk("run tree/data mnt -- true");
    assert!(String::from_utf8_lossy(&output.stderr).contains("is no ext4, squashfs or erofs"));

    let output = slowdisk("run image mnt -- grep mnt /proc/self/mounts mnt/data");
    let mounts = String::from_utf8_lossy(&output.stdout);
    let line = mounts
        .lines()
        .find(|line| line.contains(scratch.path().to_str().unwrap()) && line.contains("/dev/loop"));
    let device = line.unwrap().split(['/', ' ']).find(|word| word.starts_with("loop")).unwrap();
    // The device is released at its last close, and each `mount -o loop` briefly opens all of them.
    let backing_file = format!("/sys/block/{device}/loop/backing_file");
    let script = r#"while grep -qsF "$0" "$1"; do sleep 0.05; done"#;
    let mut waiter = Command::new("timeout");
    waiter.args(["60", "sh", "-c", script]).arg(scratch.path()).arg(backing_file);
    assert!(waiter.status().unwrap().success(), "{device} is still attached");
}
