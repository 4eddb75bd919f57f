//! Says what an input is, when it is no boot.

use crate::log::Boot;

/// The first entry whose text occurs in the input explains it.
const CAUSES: [(&[&str], &str); 7] = [
    (
        &["dmesg: read kernel buffer failed", "dmesg: klogctl"],
        "it holds dmesg's error message; on most systems only root can run dmesg",
    ),
    (
        &["No journal files were", "-- No entries --", "not seeing messages from other users"],
        "it holds none of the system's journal; run journalctl as root, and choose a boot from --list-boots",
    ),
    (
        &[
            "Startup finished in ",
            "The time when unit became active",
            "The time after the unit is active",
        ],
        "it holds systemd's totals, as systemd-analyze prints them, but no kernel messages; \
         save `journalctl -b -o json`",
    ),
    (
        &["--------- beginning of "],
        "it is a logcat without the kernel's buffer; save `adb logcat -b all -d` or `adb shell dmesg`",
    ),
    (
        &["[  OK  ] ", " login:"],
        "it holds user space's console output but no kernel messages; boot without quiet",
    ),
    (
        &["Starting kernel", "Uncompressing Linux", "Decompressing Linux"],
        "the boot loader started a kernel, but no kernel messages follow; check console=, remove \
         quiet, and add earlycon",
    ),
    (
        &["U-Boot ", "barebox "],
        "it holds only a boot loader's output; capture on until the kernel has booted",
    ),
];

pub fn explain_missing_boot(text: &str, boot: &Boot) -> &'static str {
    if text.trim().is_empty() {
        return "it is empty; on most systems only root can run dmesg";
    }
    if boot.is_overwritten() {
        return "it starts after the boot: it is an excerpt, or later messages have replaced the boot; \
                use `journalctl -b -o json`, or boot with log_buf_len=4M and save the log early";
    }
    let cause = CAUSES.iter().find(|(signs, _)| signs.iter().any(|sign| text.contains(sign)));
    match cause {
        Some((_, explanation)) => explanation,
        None if !boot.user.is_empty() => {
            "it holds messages of processes but no kernel messages; save the whole boot as root, \
             with `journalctl -b -o json` and no filter"
        }
        None => {
            "no kernel messages in it; expected the uncompressed text of dmesg, journalctl, logcat \
             or a serial console"
        }
    }
}
