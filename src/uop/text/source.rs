//! Places in a text, and errors that point at them.

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::uop::limits;

/// A run of bytes in a source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn to(self, last: Span) -> Span {
        Span { start: self.start, end: last.end }
    }

    pub fn fault(self, message: impl Into<String>) -> Fault {
        self.blame(Error::new(ErrorKind::Parse, message))
    }

    pub fn limit(self, message: impl Into<String>) -> Fault {
        self.blame(Error::new(ErrorKind::Limit, message))
    }

    pub fn blame(self, error: Error) -> Fault {
        Box::new((self, error))
    }
}

/// An error and its place. Boxed, so that the results of the recursive parser stay small.
pub(crate) type Fault = Box<(Span, Error)>;
pub(crate) type Parsed<T> = Result<T, Fault>;

/// A named text.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

impl<'a> Source<'a> {
    pub fn new(name: &'a str, text: &'a str) -> Result<Self> {
        let limit = limits::FILE_BYTES;
        ensure!(text.len() as u64 <= limit, Limit, "{name}: the text is past the limit of {limit} bytes");
        Ok(Self { name, text: text.strip_prefix('\u{feff}').unwrap_or(text) })
    }

    pub fn slice(self, span: Span) -> &'a str {
        &self.text[span.start as usize..span.end as usize]
    }

    /// `file:line:column: cause`, and under it the line with the span marked.
    #[allow(clippy::boxed_local)]
    pub fn error(self, fault: Fault) -> Error {
        const CONTEXT: usize = 80;
        let (span, cause) = *fault;
        let (before, after) = self.text.split_at(span.start as usize);
        let line = 1 + before.bytes().filter(|&byte| byte == b'\n').count();
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = after.lines().next().unwrap_or_default();
        let column = before.chars().count();
        let skipped = column.saturating_sub(CONTEXT);
        let visible = |letter: char| if letter.is_control() { ' ' } else { letter };
        let shown: String = before.chars().skip(skipped).chain(after.chars().take(CONTEXT)).map(visible).collect();
        let width = self.slice(span).chars().take(CONTEXT).count().min(after.chars().count()).max(1);
        let (indent, marks) = (" ".repeat(column - skipped), "^".repeat(width));
        let place = format!("{}:{line}:{}", self.name, column + 1);
        Error::new(cause.kind(), format!("{place}: {cause}\n  | {}\n  | {indent}{marks}", shown.trim_end()))
    }
}
