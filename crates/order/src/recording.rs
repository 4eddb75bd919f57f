//! What one run called, as it is stored: JSON that every later release must still read.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: &str = "forelink-order";
const VERSION: u32 = 1;
/// Enough for some millions of C++ names.
const LARGEST: u64 = 1 << 30;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    #[serde(flatten)]
    header: Header,
    /// Each program and library, in the order of loading.
    pub objects: Vec<Object>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub path: String,
    /// Whether it was started, rather than loaded.
    pub program: bool,
    pub symbols: Symbols,
    /// How many functions were watched.
    pub functions: usize,
    /// Those that ran, in the order of their first calls.
    pub calls: Vec<Function>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Symbols {
    Full,
    /// Stripped, so only the dynamic symbol table names functions.
    Exported,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// Every alias, sorted. Any of them may be the one that names its section.
    pub names: Vec<String>,
    /// The source file of a static function, which tells it from its namesakes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// If several functions have that name and source, as with `a/util.c` and `b/util.c`: its index
    /// among them, and their count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<[usize; 2]>,
    /// Whether the compiler moved its unlikely paths out to `NAME.cold`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub split: bool,
}

impl Recording {
    pub fn new(objects: Vec<Object>) -> Recording {
        Recording { header: Header { format: FORMAT.into(), version: VERSION }, objects }
    }

    pub fn load(path: &Path) -> Result<Recording> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes))
            .map_err(anyhow::Error::from)
            .and_then(|_| Recording::parse(&bytes))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Recording> {
        const FOREIGN: &str = "it is not a recording made by `forelink order record`";
        ensure!(bytes.len() as u64 <= LARGEST, "it is larger than 1 GiB");
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Header { format, version } = serde_json::from_slice(bytes).context(FOREIGN)?;
        ensure!(format == FORMAT, FOREIGN);
        ensure!(version <= VERSION, "it has format version {version}; upgrade forelink");
        let recording: Recording = serde_json::from_slice(bytes).context("it is damaged")?;
        let mut calls = recording.objects.iter().flat_map(|object| &object.calls);
        ensure!(calls.all(|call| !call.names.is_empty()), "it is damaged: a function has no name");
        Ok(recording)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has no map keys that are not strings") + "\n"
    }
}

impl Object {
    /// Whether `name` is its path, the end of its path, or its file name without a version.
    pub fn is_named(&self, name: &str) -> bool {
        is_named(&self.path, name)
    }

    /// Whether the distribution installed it, in which case the user is unlikely to relink it.
    pub(crate) fn is_from_system(&self) -> bool {
        let path = self.path.strip_prefix("/usr").unwrap_or(&self.path);
        let system_directories = ["/bin/", "/sbin/", "/lib/", "/lib64/", "/libexec/"];
        system_directories.iter().any(|directory| path.starts_with(directory))
    }

    /// What to do about missing symbols.
    pub(crate) fn advice(&self) -> Option<String> {
        self.symbols.advice(&self.path)
    }
}

pub(crate) fn is_named(path: &str, name: &str) -> bool {
    let file = path.rsplit('/').next().unwrap_or(path);
    let version = file.strip_prefix(name).filter(|_| name.contains(".so"));
    Path::new(path).ends_with(name.trim_start_matches("./"))
        || version.is_some_and(|version| version.starts_with('.'))
}

impl Symbols {
    pub(crate) fn advice(self, path: &str) -> Option<String> {
        let problem = match self {
            Symbols::Full => return None,
            Symbols::Exported => "is stripped, and names only the functions that it exports",
            Symbols::None => "has no function symbols",
        };
        Some(format!(
            "{path} {problem}: install its debug symbols (PACKAGE-dbgsym on Debian and Ubuntu, \
             PACKAGE-debuginfo on Fedora), give their directory with --debug-dir, or rebuild it \
             without `-s` or `strip` (cargo: strip = false)"
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIRST_RELEASE: &str = r#"{"format":"forelink-order","version":1,"objects":[
        {"path":"/opt/libx.so.1.2","program":false,"symbols":"full","functions":9,
         "calls":[{"names":["a","b"]},{"names":["c"],"source":"c.c","split":true}]}]}"#;

    #[test]
    fn version_1_opens_however_it_was_saved() {
        let recording = Recording::parse(FIRST_RELEASE.as_bytes()).unwrap();
        assert_eq!(recording.objects[0].calls[1].source.as_deref(), Some("c.c"));
        let edited = format!("\u{feff}\r\n{}\r\n", FIRST_RELEASE.replace('\n', "\r\n"));
        assert_eq!(Recording::parse(edited.as_bytes()).unwrap(), recording);
        assert_eq!(Recording::parse(recording.to_json().as_bytes()).unwrap(), recording);
    }

    #[test]
    fn a_later_version_asks_for_an_upgrade() {
        let error = Recording::parse(br#"{"format":"forelink-order","version":2}"#).unwrap_err();
        assert!(error.to_string().contains("upgrade"));
    }

    #[test]
    fn objects_go_by_file_name_with_or_without_version() {
        for name in ["libx.so", "libx.so.1", "./libx.so.1.2", "opt/libx.so.1.2"] {
            assert!(is_named("/opt/libx.so.1.2", name), "{name}");
        }
        assert!(!is_named("/opt/libx.so.12", "libx.so.1") && !is_named("/opt/app.old", "app"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_damaged_recording_is_refused_or_usable(at in 0..FIRST_RELEASE.len(), cut in 0..8usize, byte: u8) {
            let mut bytes = FIRST_RELEASE.as_bytes().to_vec();
            bytes.splice(at..(at + cut).min(bytes.len()), [byte]);
            if let Ok(recording) = Recording::parse(&bytes) {
                for merged in crate::merge(&[recording], &["libx.so".into()]).unwrap_or_default() {
                    prop_assert!(crate::emit(&[merged.function], crate::Linker::Bfd).contains("*(\".text."));
                }
            }
        }
    }
}
