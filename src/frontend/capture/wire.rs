//! The JSON of a capture, as it is written.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Check;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::frontend::files::{json_cause, parse_json};
use crate::uop::limits;

const FORMAT: &str = "uop-capture";
const VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(expecting = "a capture: an object with `format`, `version`, `buffers`, `kernels` and `calls`")]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct File<'a> {
    pub name: String,
    #[serde(default)]
    pub vars: Vec<Var>,
    pub buffers: Vec<Buffer>,
    #[serde(borrow)]
    pub kernels: Vec<Kernel<'a>>,
    pub calls: Vec<Call>,
    pub data: Option<String>,
    pub weights: Option<Weights>,
    #[serde(default)]
    pub checks: Vec<Check>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `hub` and `file`")]
pub(super) struct Weights {
    pub hub: String,
    pub file: String,
    pub revision: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a variable")]
pub(super) struct Var {
    pub name: String,
    pub min: i64,
    pub max: i64,
}

#[derive(Deserialize)]
#[serde(expecting = "a buffer")]
pub(super) struct Buffer {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub role: String,
}

#[derive(Deserialize)]
#[serde(expecting = "a kernel")]
pub(super) struct Kernel<'a> {
    pub name: String,
    /// Each is read on its own, so that an error can say which.
    #[serde(borrow)]
    pub nodes: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "a call")]
pub(super) struct Call {
    pub kernel: usize,
    pub args: Vec<usize>,
}

/// The argument stays text, so that integers of 64 bits are exact.
#[derive(Deserialize)]
#[serde(expecting = "[op, dtype, sources, argument?]")]
pub(super) struct Node<'a>(
    #[serde(borrow)] pub Cow<'a, str>,
    #[serde(borrow)] pub Cow<'a, str>,
    pub Vec<usize>,
    #[serde(borrow, default)] pub Option<&'a RawValue>,
);

#[derive(Deserialize)]
#[serde(expecting = "an object with `slot` and `size`")]
pub(super) struct Param {
    pub slot: u32,
    pub size: u64,
}

pub(super) fn parse(text: &str) -> Result<File<'_>> {
    ensure!(text.len() as u64 <= limits::FILE_BYTES, Limit, "the text is longer than {} MiB", limits::FILE_BYTES >> 20);
    // The header comes first, as another version may have other fields.
    let header: Header = parse_json(text)?;
    ensure!(header.format.as_deref() == Some(FORMAT), Parse, "not a capture: `format` must be {FORMAT:?}");
    match header.version {
        Some(VERSION) => {}
        Some(other) => bail!(Parse, "the capture has version {other}, and only version {VERSION} can be read"),
        None => bail!(Parse, "the capture has no `version`"),
    }
    let file: File<'_> = parse_json(text)?;
    let nodes = file.kernels.iter().map(|kernel| kernel.nodes.len()).sum::<usize>() + file.calls.len();
    ensure!(nodes <= limits::NODES, Limit, "the capture has more than {} nodes", limits::NODES);
    Ok(file)
}

/// Reads one part of a file. Its errors carry no position, which would count from the start of the part.
pub(super) fn parse_part<'a, T: Deserialize<'a>>(part: &'a RawValue) -> Result<T> {
    serde_json::from_str(part.get()).map_err(|error| Error::new(ErrorKind::Parse, json_cause(&error)))
}
