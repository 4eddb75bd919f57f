//! Machine profiles: capturing this machine's, and validating one to record under.

use std::cell::Cell;
use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};
use forelink_check::start::{auxiliary_value, digest_machine, is_per_process, vdso};
use forelink_format::elf;
use forelink_model::{HexNumber, KernelProfile, MachineProfile};
use forelink_trace::{MMapPath, Pid, read_maps};
use linux_raw_sys::auxvec::*;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use crate::arch;
use crate::entry::copy_aligned;
use crate::host::own_auxiliary_vector;
use crate::record::Pin;

/// A real profile has about 30 KiB.
pub const MAX_PROFILE_SIZE: u64 = 1 << 20;
const MAX_AUXILIARY_COUNT: usize = 64;

/// A profile that is valid for this build of forelink.
pub struct Machine {
    pub profile: MachineProfile,
    /// What a start on that machine computes.
    pub digest: u64,
    pub(crate) page_size: u64,
    pub(crate) auxiliary_vector: Vec<[u64; 2]>,
}

impl Machine {
    /// Parses and validates the JSON that `forelink machine` prints.
    pub fn parse(json: &[u8]) -> Result<Machine> {
        #[derive(serde::Deserialize)]
        struct Version {
            format: u32,
        }
        const INVALID: &str = "it is not a machine profile; `forelink machine` prints one";
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let Version { format } = serde_json::from_slice(json).context(INVALID)?;
        ensure!(
            format == MachineProfile::FORMAT,
            "it has format {format}, and this forelink reads format {}; upgrade forelink, or \
             run this version's `forelink machine` on that machine",
            MachineProfile::FORMAT
        );
        Machine::new(serde_json::from_slice(json).context(INVALID)?)
    }

    fn new(profile: MachineProfile) -> Result<Machine> {
        let (architecture, own) = (profile.processor.get_architecture(), std::env::consts::ARCH);
        ensure!(
            architecture == own,
            "it describes an {architecture} machine, and the system is for {own}; \
             name an {architecture} system with --root"
        );
        let kernel = &profile.kernel;
        let auxiliary_vector: Vec<_> =
            kernel.auxiliary_vector.iter().map(|&(kind, value)| [kind.into(), value.0]).collect();
        let page_size = auxiliary_value(&auxiliary_vector, AT_PAGESZ).unwrap_or(0);
        let is_machine_entry = |&(kind, value): &(u32, HexNumber)| {
            kind != AT_NULL && !is_per_process(kind) && (kind != AT_SECURE || value.0 == 0)
        };
        let aligned_vdso = copy_aligned(&kernel.vdso);
        let vdso_end = elf::headers(aligned_vdso.as_bytes())
            .and_then(|(_, segments)| Some(elf::loads(segments).next_back()?.file_end()));
        let fields = [
            (
                "auxiliary_vector",
                page_size.is_power_of_two()
                    && (4096..=forelink_check::arch::LARGEST_PAGE).contains(&page_size)
                    && auxiliary_vector.len() <= MAX_AUXILIARY_COUNT
                    && kernel.auxiliary_vector.iter().all(is_machine_entry),
            ),
            ("vdso", vdso_end == Some(kernel.vdso.len() as u64)),
            ("vdso_mapping_size", kernel.vdso_mapping_size as usize >= kernel.vdso.len()),
            ("rseq_errno", kernel.rseq_errno < 4096),
        ];
        let describe = |field| format!("its `{field}` is damaged; run `forelink machine` again");
        if let Some((field, _)) = fields.iter().find(|(_, is_valid)| !is_valid) {
            bail!(describe(*field));
        }
        let processor = arch::digest_processor(&profile.processor);
        let processor = processor.with_context(|| describe("processor"))?;
        let digest = digest_machine(processor, &kernel.vdso, &auxiliary_vector);
        Ok(Machine { profile, digest, page_size, auxiliary_vector })
    }

    /// Returns the machine that this process runs on.
    pub fn capture() -> Result<Machine> {
        // The cores of one machine can differ, and the result must not depend on the scheduler.
        let pin = Pin::to(Some(0)).or_else(|_| Pin::to(None))?;
        let processor = arch::capture_processor();
        drop(pin);
        let format = MachineProfile::FORMAT;
        Machine::new(MachineProfile { format, processor, kernel: capture_kernel()? })
    }
}

fn capture_kernel() -> Result<KernelProfile> {
    let vector = own_auxiliary_vector()?;
    let vdso_address = auxiliary_value(vector, AT_SYSINFO_EHDR)
        .context("the kernel has no vDSO, so this machine can use only `prepare --portable`")?;
    let maps = read_maps(Pid::this())?;
    let data_mappings = maps.iter().filter(|it| match &it.pathname {
        MMapPath::Other(name) => name.starts_with("vvar"),
        name => *name == MMapPath::Vvar,
    });
    let get_mapping_size = |address| {
        let mapping = maps.iter().find(|it| it.address.0 == address)?;
        Some((mapping.address.1 - address) as u32)
    };
    // SAFETY: the kernel refuses a null area, and `AT_PLATFORM` is a C string on the first stack.
    let (rseq_result, stack_address, platform) = unsafe {
        let platform = Some(libc::getauxval(AT_PLATFORM.into())).filter(|&it| it != 0);
        (
            Errno::result(libc::syscall(libc::SYS_rseq, 0, 0, 0, 0)),
            libc::getauxval(AT_RANDOM.into()),
            platform.map_or(c"", |address| CStr::from_ptr(address as _)),
        )
    };
    let entries = vector.iter().map(|&[kind, value]| (kind as u32, HexNumber(value)));
    Ok(KernelProfile {
        auxiliary_vector: entries.filter(|&(kind, _)| !is_per_process(kind)).collect(),
        platform: platform.to_string_lossy().into_owned(),
        rseq_errno: rseq_result.err().filter(|&it| it != Errno::EINVAL).map_or(0, |it| it as u16),
        vdso_is_above_stack: vdso_address > stack_address,
        vdso_mapping_size: get_mapping_size(vdso_address).context("the vDSO is not mapped")?,
        vdso_data_size: data_mappings.map(|it| (it.address.1 - it.address.0) as u32).sum(),
        vdso: get_own_vdso().to_vec(),
    })
}

/// The kernel's vDSO, which is the same in every process.
pub(crate) fn get_own_vdso() -> &'static [u8] {
    // SAFETY: it is this process's own vector.
    unsafe { vdso(own_auxiliary_vector().unwrap_or_default()) }
}

thread_local! {
    /// The page size and vDSO size of the machine that this thread builds a snapshot for.
    static TARGET_SIZES: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// Calls `build`, during which [`page_size`] and [`get_vdso_size`] describe `machine`.
pub(crate) fn build_for<T>(machine: Option<&Machine>, build: impl FnOnce() -> T) -> T {
    let sizes = machine.map(|it| (it.page_size, it.profile.kernel.vdso.len() as u64));
    let previous = TARGET_SIZES.replace(sizes);
    let result = build();
    TARGET_SIZES.set(previous);
    result
}

pub(crate) fn page_size() -> u64 {
    TARGET_SIZES.get().map_or_else(forelink_check::arch::page_size, |(size, _)| size)
}

pub(crate) fn get_vdso_size() -> u64 {
    TARGET_SIZES.get().map_or_else(|| get_own_vdso().len() as u64, |(_, size)| size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture_json() -> Vec<u8> {
        serde_json::to_vec_pretty(&Machine::capture().unwrap().profile).unwrap()
    }

    #[test]
    fn a_stored_profile_has_the_digest_that_a_start_computes() {
        let json = String::from_utf8(capture_json()).unwrap().replace('\n', "\r\n");
        let machine = Machine::parse(format!("\u{feff}\r\n{json}\r\n").as_bytes()).unwrap();
        assert_eq!(machine.digest, crate::get_machine_digest().unwrap());
    }

    #[test]
    fn damaged_profiles_are_parsed_or_refused_without_a_panic() {
        let (json, mut random) = (capture_json(), fastrand::Rng::with_seed(1));
        let vdso_offset = memchr::memmem::find(&json, b"7f454c46").unwrap();
        let is_refused = |_: &usize| {
            let mut damaged = json.clone();
            // The vDSO's headers are the only part of it that is parsed.
            damaged[random.usize(..vdso_offset + 512)] = random.choice(*b"0179f\",x").unwrap();
            Machine::parse(&damaged).is_err()
        };
        assert!((1..2000).contains(&(0..2000).filter(is_refused).count()));
    }
}
