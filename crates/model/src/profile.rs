//! What `learn` recorded for one start. Only running the workload again could reproduce it.

use std::collections::HashMap;
use std::path::PathBuf;

use forelink_format::plan::{ANY_JOB, Jobs};
use serde::{Deserialize, Serialize};

use crate::page_set::PageSet;
use crate::text;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadProfile {
    #[serde(rename = "starts")]
    pub start_count: u64,
    /// In the order of first use.
    pub files: Vec<ProfileFile>,
    /// What each process opened and closed with `dlopen`. The newest sequence is last.
    #[serde(rename = "histories")]
    pub dlopen_sequences: Vec<Vec<DlopenStep>>,
    /// How many sequences were dropped for [`Self::MAX_SEQUENCES`] since the profile was loaded.
    #[serde(skip)]
    pub dropped_sequence_count: usize,
}

/// The pages that were read of one version of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProfileFile {
    #[serde(with = "text::path")]
    pub path: PathBuf,
    pub fingerprint: u64,
    /// Whether it is a program or a library.
    pub is_code: bool,
    /// The workload classes that used it.
    #[serde(default = "get_default_jobs")]
    pub jobs: Jobs,
    pub pages: PageSet,
}

fn get_default_jobs() -> Jobs {
    ANY_JOB
}

/// One change that a process made to its set of libraries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DlopenStep {
    pub action: DlopenAction,
    #[serde(with = "text::path")]
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DlopenAction {
    Open,
    OpenDeep,
    MakeGlobal,
    Close,
}

impl WorkloadProfile {
    pub const FORMAT: u32 = 1;
    /// Beyond this count, the oldest sequence is dropped.
    pub const MAX_SEQUENCES: usize = 64;
    /// Later steps are not recorded. Only a loop around `dlopen` and `dlclose` has so many.
    pub const MAX_STEPS: usize = 2048;

    /// Adds `sequence` unless it is a prefix of a known one, and removes its own prefixes.
    pub fn add_sequence(&mut self, sequence: &[DlopenStep]) {
        let sequences = &mut self.dlopen_sequences;
        if !sequence.is_empty() && !sequences.iter().any(|old| old.starts_with(sequence)) {
            sequences.retain(|old| !sequence.starts_with(old));
            sequences.push(sequence.to_vec());
            let excess = sequences.len().saturating_sub(Self::MAX_SEQUENCES);
            self.dropped_sequence_count += sequences.drain(..excess).count();
        }
    }

    pub fn merge(&mut self, newer: &WorkloadProfile) {
        self.start_count = self.start_count.saturating_add(newer.start_count);
        self.dropped_sequence_count += newer.dropped_sequence_count;
        newer.dlopen_sequences.iter().for_each(|sequence| self.add_sequence(sequence));
        let indices: HashMap<PathBuf, usize> =
            self.files.iter().map(|file| file.path.clone()).zip(0..).collect();
        for file in &newer.files {
            match indices.get(&file.path).map(|&index| &mut self.files[index]) {
                Some(old) if old.fingerprint == file.fingerprint => {
                    old.pages.extend(&file.pages);
                    old.pages.compact();
                    old.is_code |= file.is_code;
                    old.jobs |= file.jobs;
                }
                Some(old) => *old = ProfileFile { jobs: old.jobs | file.jobs, ..file.clone() },
                None => self.files.push(file.clone()),
            }
        }
    }
}
