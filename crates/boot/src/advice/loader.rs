//! Time before the kernel's clock starts. Only a serial capture shows it.

use super::{Advice, Facts};
use crate::line::{Line, parse_decimal};

/// What is printed just before a kernel is unpacked. The last two precede a decompressor that is
/// silent: U-Boot's `bootz` starts a zImage, and the real-mode part of a bzImage probes EDD.
const UNPACKING: [&str; 5] = [
    "Uncompressing Kernel",
    "Uncompressing Linux",
    "Decompressing Linux",
    "Kernel image @",
    "Probing EDD",
];

fn unpacks(line: &&Line) -> bool {
    UNPACKING.iter().any(|words| line.text.contains(words))
}

pub(super) fn countdown(facts: &mut Facts) -> Option<()> {
    let (line, count) =
        facts.boot.loader.iter().find_map(|line| {
            Some((line, line.text.strip_prefix("Hit any key to stop autoboot:")?))
        })?;
    let seconds =
        parse_decimal(count.split_whitespace().next()?).filter(|seconds| *seconds < 3600)?;
    facts.give(Advice {
        kind: "loader-countdown",
        title: "Do not count down in U-Boot".into(),
        saving_us: Some(seconds * 1_000_000),
        reason: "it waits this long for a key".into(),
        evidence: vec![line.quote()],
        build: Some("CONFIG_BOOTDELAY=0, or bootdelay=0 in U-Boot's environment".into()),
        gives_up: "the time to reach U-Boot's prompt, unless a key is held from reset".into(),
        ..Advice::default()
    });
    Some(())
}

pub(super) fn compression(facts: &mut Facts) -> Option<()> {
    let line = facts.boot.loader.iter().find(unpacks)?;
    let saving_us = facts.boot.get_time_until_kernel(line);
    facts.give(Advice {
        kind: "kernel-compression",
        title: "Boot an uncompressed kernel".into(),
        saving_us,
        reason: match saving_us {
            Some(_) => "the time from this line to the kernel's time 0".into(),
            None => "the kernel is compressed; capture with `grabserial -t` to time that".into(),
        },
        evidence: vec![line.quote()],
        build: Some(
            "Image on Arm, vmlinux with CONFIG_PVH=y in a VM; or CONFIG_KERNEL_LZ4=y".into(),
        ),
        gives_up: "size: several times more to read from storage; on x86 also KASLR".into(),
        ..Advice::default()
    });
    Some(())
}

/// Needs memory-mapped NOR flash, and an architecture that has `CONFIG_XIP_KERNEL`.
pub(super) fn execute_in_place(facts: &mut Facts) -> Option<()> {
    let boot = facts.boot;
    let (architecture, _) = ["CPU: ARM", "riscv: "].iter().find_map(|start| boot.find(start))?;
    // U-Boot's `Flash:` is parallel NOR, as are the kernel's physmap and CFI devices.
    let is_nor = |line: &&Line| {
        let size = line.text.strip_prefix("Flash: ");
        size.is_some_and(|size| size.ends_with("MiB"))
            || line.text.contains("physmap platform flash device")
            || line.text.contains("-bit bank")
    };
    let flash = boot.loader.iter().chain(&boot.kernel).find(is_nor)?;
    if boot.loader.iter().any(|line| line.text.contains("XIP Kernel Image")) {
        return None;
    }
    let copies = |line: &&Line| line.text.contains("Loading Kernel Image") || unpacks(line);
    let copy = boot.loader.iter().find(copies)?;
    // U-Boot times each read itself, and the kernel is the largest thing that it reads.
    let read = boot.loader.iter().filter_map(|line| Some((parse_read(line.text)?, line)));
    let read = read.max_by_key(|((bytes, _), _)| *bytes);
    let times =
        [boot.get_time_until_kernel(copy), read.map(|((_, milliseconds), _)| milliseconds * 1000)];
    let loader_lines = [copy].into_iter().chain(read.map(|(_, line)| line));
    facts.give(Advice {
        kind: "execute-in-place",
        title: "Run the kernel in place from NOR flash".into(),
        saving_us: times.into_iter().flatten().reduce(|unpacking, reading| unpacking + reading),
        reason: "the kernel is copied to RAM, and the board has memory-mapped flash".into(),
        evidence: loader_lines
            .chain([flash, &boot.kernel[architecture]])
            .map(Line::quote)
            .collect(),
        build: Some("CONFIG_XIP_KERNEL=y, with CONFIG_XIP_PHYS_ADDR in that flash".into()),
        gives_up: "flash space, code patching, and speed: flash is slower than RAM".into(),
        ..Advice::default()
    });
    Some(())
}

/// `4194304 bytes read in 350 ms (11.4 MiB/s)`
fn parse_read(text: &str) -> Option<(u64, u64)> {
    let (bytes, rest) = text.split_once(" bytes read in ")?;
    parse_decimal(bytes).zip(parse_decimal(rest.split_once(" ms")?.0))
}
