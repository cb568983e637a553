//! Where in a user's file an error lies.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

/// How many characters of a line are kept on each side of a place. A capture may be one line of many megabytes.
const CONTEXT: usize = 80;

/// A position in a `.uop`, `.rules`, tuning, JSON or Rust file. It displays as `file:line:column`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    file: String,
    line: u32,
    column: u32,
    /// The source line, and the bytes of it that are at fault.
    excerpt: Option<(String, Range<usize>)>,
    /// What it is to the error, for when it is not the first place.
    note: &'static str,
}

impl Place {
    /// The place of these bytes of a text, which start and end between characters.
    pub(crate) fn in_text(file: &str, text: &str, bytes: Range<usize>) -> Self {
        let (before, after) = text.split_at(bytes.start);
        let line = 1 + before.bytes().filter(|&byte| byte == b'\n').count() as u32;
        let before = before.rsplit('\n').next().unwrap_or_default();
        let column = 1 + before.chars().count() as u32;
        let before = &before[before.char_indices().nth_back(CONTEXT - 1).map_or(0, |(at, _)| at)..];
        let after = after.lines().next().unwrap_or_default();
        let after = &after[..after.char_indices().nth(CONTEXT).map_or(after.len(), |(at, _)| at)];
        let marked = before.len()..before.len() + bytes.len().min(after.len());
        Self { file: file.into(), line, column, excerpt: Some(([before, after].concat(), marked)), note: "see also" }
    }

    #[must_use]
    pub(crate) fn with_note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    pub(super) fn note(&self) -> &'static str {
        self.note
    }

    /// The name that the file was read under.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The line, counted from 1.
    pub fn line(&self) -> u32 {
        self.line
    }

    /// The column in characters, counted from 1.
    pub fn column(&self) -> u32 {
        self.column
    }

    /// The text of the line, up to 80 characters on each side of the column. A place in Rust code has none.
    pub fn source_line(&self) -> Option<&str> {
        self.excerpt.as_ref().map(|(line, _)| line.as_str())
    }

    /// The bytes of [`Place::source_line`] that are at fault.
    pub fn span(&self) -> Option<Range<usize>> {
        self.excerpt.as_ref().map(|(_, marked)| marked.clone())
    }
}

impl From<&Location<'_>> for Place {
    fn from(caller: &Location<'_>) -> Self {
        let (line, column) = (caller.line(), caller.column());
        Self { file: caller.file().into(), line, column, excerpt: None, note: "see also" }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}
