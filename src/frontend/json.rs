//! JSON whose errors point at their place.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::files::excerpt;
use crate::error::{Error, ErrorKind, Result};
use crate::uop::text::source::Source;

/// Reads `part`, which is a source's text or a slice of it.
pub(crate) fn parse<'a, T: Deserialize<'a>>(source: Source, part: &'a str) -> Result<T> {
    serde_json::from_str(part).map_err(|error| {
        // serde_json counts columns in bytes, up to and including the last that it read.
        let lines = part.split_inclusive('\n').take(error.line().saturating_sub(1));
        let last = (lines.map(str::len).sum::<usize>() + error.column().saturating_sub(1)).min(part.len());
        let rest = (0..=last).rev().find_map(|start| part.get(start..)).unwrap_or(part);
        let letter = &rest[..rest.chars().next().map_or(0, char::len_utf8)];
        source.blame(letter, cause(error))
    })
}

/// Reads a value whose caller gives its errors a place.
pub(crate) fn parse_part<'a, T: Deserialize<'a>>(part: &'a RawValue) -> Result<T> {
    serde_json::from_str(part.get()).map_err(cause)
}

fn cause(error: serde_json::Error) -> Error {
    // serde_json displays its cause only together with the position, which counts from the start of the part.
    let (shown, position) = (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
    let kind = if error.is_data() { "" } else { "broken JSON: " };
    let message = format!("{kind}{}", excerpt(shown.strip_suffix(&position).unwrap_or(&shown)));
    Error::new(ErrorKind::Parse, message).with_source(error)
}
