//! The contents of `backend.toml`.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use crate::error::{Error, ErrorKind, Place, Result};
use crate::uop::text::source::Source;

pub(crate) const FILE: &str = "backend.toml";
const VERSION: u32 = 1;

/// A string, with where it stands.
pub(super) type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    #[serde(rename = "version")]
    _version: u32,
    pub name: Text,
    pub summary: Option<String>,
    #[serde(default)]
    pub format: Format,
    #[serde(default)]
    pub target: Limits,
    /// The files for each stage, and for `queue`.
    #[serde(default)]
    pub rules: BTreeMap<Text, Vec<Text>>,
    #[serde(default)]
    pub schedule: Vec<Recipe>,
    #[serde(default)]
    pub types: BTreeMap<Text, Spanned<toml::Value>>,
    #[serde(default)]
    pub spellings: BTreeMap<Text, Text>,
    pub hardware: Option<Hardware>,
}

/// What spellings are written in.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Format {
    #[default]
    Text,
    LittleEndian,
    BigEndian,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Limits {
    pub registers: Option<usize>,
    pub local_bytes: Option<u64>,
    pub local_alignment: Option<Spanned<u64>>,
    pub cache_bytes: Option<u64>,
    pub vector_bytes: u64,
    pub vector_registers: Option<u64>,
    pub most_lanes: Option<Spanned<u64>>,
    pub most_arguments: Option<u64>,
    pub largest_buffer: Option<u64>,
    pub narrow_indices: bool,
    /// The dtypes of each op that it has beyond the basic ones.
    pub ops: BTreeMap<Text, Vec<Text>>,
    pub without: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Recipe {
    #[serde(rename = "for")]
    pub kind: KernelKind,
    pub steps: Text,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub(super) enum KernelKind {
    Map,
    Reduction,
    Product,
}

/// A library, and the names of those of its functions that uopc calls itself.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Hardware {
    pub library: String,
    pub explain: Option<String>,
    pub memory: Option<MemoryFunctions>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MemoryFunctions {
    pub allocate: String,
    pub free: String,
    pub write: String,
    pub read: String,
}

/// Whether a backend can be called so: in a device's name, after `on`, and in C.
pub(crate) fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// Points an error at a part of the file.
pub(super) fn blame<T>(source: Source, part: &Spanned<T>, error: Error) -> Error {
    error.at(Place::in_text(source.name, source.text, part.span()))
}

pub(super) fn fault<T>(source: Source, part: &Spanned<T>, cause: impl Into<String>) -> Error {
    blame(source, part, Error::new(ErrorKind::Parse, cause))
}

impl Manifest {
    pub fn parse(source: Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Spanned<u32>,
        }
        let located = |error: toml::de::Error| {
            let place = Place::in_text(source.name, source.text, error.span().unwrap_or_default());
            Error::new(ErrorKind::Parse, error.message()).at(place)
        };
        // Another version may have other keys, so this comes first.
        let Versioned { version } = toml::from_str(source.text).map_err(located)?;
        if *version.get_ref() != VERSION {
            return Err(fault(source, &version, format!("this release reads backends of version {VERSION}")));
        }
        let manifest: Self = toml::from_str(source.text).map_err(located)?;
        if !is_name(manifest.name.get_ref()) {
            return Err(fault(source, &manifest.name, "a name is a letter, and then letters, digits and `_`"));
        }
        for number in [&manifest.target.most_lanes, &manifest.target.local_alignment].into_iter().flatten() {
            if !number.get_ref().is_power_of_two() || *number.get_ref() > 1 << 20 {
                return Err(fault(source, number, "this must be a power of two, up to 2^20"));
            }
        }
        Ok(manifest)
    }
}
