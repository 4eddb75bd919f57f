//! The built runtime, and the settings that are written into it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use forelink_check::arch::LARGEST_PAGE;
use forelink_check::launch::Auditor;
use forelink_format::{RuntimeBuild, Settings, StatCall, elf};
use zerocopy::IntoBytes;

include!(concat!(env!("OUT_DIR"), "/runtime/facts.rs"));

/// It is aligned to the largest page, so that a process can map it from forelink's file.
#[repr(C, align(4096))]
#[cfg_attr(target_arch = "aarch64", repr(align(65536)))]
struct Image([u8; SIZE]);

#[unsafe(link_section = ".text.forelink_runtime")]
static IMAGE: Image = Image(*include_bytes!(env!("FORELINK_RUNTIME")));

/// With blank settings.
pub static RUNTIME: &[u8] = &IMAGE.0;

pub fn get_runtime_build() -> RuntimeBuild {
    let (size, address) = (SIZE as u64, &raw const IMAGE as u64);
    RuntimeBuild { digest: DIGEST, settings_position: SETTINGS_POSITION, size, address }
}

/// The part of a runtime that runs, and its size in memory, including its spare page.
pub fn runtime_code(runtime: &[u8]) -> (&[u8], u64) {
    let code = elf::headers(runtime).expect("the runtime is ELF").1[0];
    (&runtime[..code.file_size as usize], code.end().next_multiple_of(LARGEST_PAGE) + LARGEST_PAGE)
}

/// Blank settings that name `path`.
pub(crate) fn settings(path: &Path, stat_call: StatCall) -> Result<Settings> {
    let mut settings = Settings { stat_call, ..Settings::BLANK };
    let name = path.as_os_str().as_bytes();
    let buffer = settings.path.get_mut(..=name.len());
    buffer.with_context(|| format!("{}: the path is too long", path.display()))?[..name.len()]
        .copy_from_slice(name);
    Ok(settings)
}

pub(crate) fn runtime_with(settings: &Settings) -> Vec<u8> {
    let mut image = RUNTIME.to_vec();
    image[SETTINGS_POSITION..][..size_of::<Settings>()].copy_from_slice(settings.as_bytes());
    image
}

/// The runtime as the library that `auditor` describes.
pub fn auditor_bytes(auditor: &Auditor) -> Result<Vec<u8>> {
    let settings = settings(OsStr::from_bytes(auditor.launcher).as_ref(), auditor.stat_call)?;
    Ok(runtime_with(&Settings { build: auditor.build, ..settings }))
}

/// Has the runtime execute the program that `forelink run` names, if it is prepared. This needs no
/// libc.
///
/// # Safety
/// `stack` must be the first stack, as the kernel made it.
pub unsafe extern "C" fn launch_if_prepared(stack: *mut u64) {
    type Launch = unsafe extern "C" fn(*mut u64, &RuntimeBuild);
    let function = (&raw const IMAGE).cast::<u8>().wrapping_add(LAUNCH);
    // SAFETY: the runtime runs wherever it is, and its `forelink_launch` has this type.
    unsafe { std::mem::transmute::<*const u8, Launch>(function)(stack, &get_runtime_build()) }
}
