//! A machine's profile: all that ld.so learns from the processor and the kernel.
//!
//! Users keep profiles beside their image's build, so this is a stored format. Numbers of 64 bits
//! are hexadecimal strings, since many JSON tools would round them.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineProfile {
    pub format: u32,
    pub processor: Processor,
    pub kernel: KernelProfile,
}

impl MachineProfile {
    pub const FORMAT: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "architecture", rename_all = "snake_case")]
pub enum Processor {
    X86_64 { xcr0: HexNumber, cpuid: Vec<CpuidResult> },
    Aarch64 { midr: HexNumber, dczid: HexNumber },
}

impl Processor {
    /// Returns the name that `std::env::consts::ARCH` has on it.
    pub fn get_architecture(&self) -> &'static str {
        match self {
            Processor::X86_64 { .. } => "x86_64",
            Processor::Aarch64 { .. } => "aarch64",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuidResult {
    pub leaf: u32,
    pub subleaf: u32,
    /// EAX, EBX, ECX and EDX.
    pub registers: [u32; 4],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelProfile {
    /// The types and values that are the same in every process, in the kernel's order.
    pub auxiliary_vector: Vec<(u32, HexNumber)>,
    /// The string of `AT_PLATFORM`.
    pub platform: String,
    /// Zero if a thread can register an rseq area.
    pub rseq_errno: u16,
    /// If false, the vDSO goes into the first unmapped range that fits, as a library does.
    pub vdso_is_above_stack: bool,
    /// The size of the vDSO's mapping, and that of its data pages, which precede it.
    pub vdso_mapping_size: u32,
    pub vdso_data_size: u32,
    #[serde(with = "hex")]
    pub vdso: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HexNumber(pub u64);

impl Serialize for HexNumber {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'de> Deserialize<'de> for HexNumber {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?.to_ascii_lowercase();
        let number = text.strip_prefix("0x").and_then(|it| u64::from_str_radix(it, 16).ok());
        number.map(HexNumber).ok_or_else(|| D::Error::custom("expected a number such as \"0x1f\""))
    }
}
