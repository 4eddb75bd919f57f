//! Serde adapters that store OS strings as JSON strings, or as byte arrays if they are not UTF-8.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Text {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl From<&OsStr> for Text {
    fn from(text: &OsStr) -> Text {
        text.to_str().map_or_else(
            || Text::Bytes(text.as_bytes().to_vec()),
            |text| Text::Unicode(text.to_owned()),
        )
    }
}

impl From<Text> for OsString {
    fn from(text: Text) -> OsString {
        match text {
            Text::Unicode(text) => text.into(),
            Text::Bytes(bytes) => OsString::from_vec(bytes),
        }
    }
}

pub mod path {
    use std::path::{Path, PathBuf};

    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        Text::from(path.as_os_str()).serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from(Text::deserialize(deserializer)?).into())
    }
}

pub mod list {
    use super::*;

    pub fn serialize<S: Serializer>(texts: &[OsString], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(texts.iter().map(|text| Text::from(text.as_os_str())))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Vec<OsString>, D::Error> {
        Ok(Vec::<Text>::deserialize(input)?.into_iter().map(Into::into).collect())
    }
}
