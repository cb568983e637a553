//! Places in a text, and errors that point at them.

use crate::error::{Error, ErrorKind, Place, Result, ensure};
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

    /// The span of a slice of its text.
    pub fn span_of(self, part: &str) -> Span {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        Span { start: start as u32, end: (start + part.len()) as u32 }
    }

    pub fn place(self, span: Span) -> Place {
        Place::in_text(self.name, self.text, span.start as usize..span.end as usize)
    }

    /// Points an error at a slice of its text.
    pub fn blame(self, part: &str, error: Error) -> Error {
        error.at(self.place(self.span_of(part)))
    }

    #[allow(clippy::boxed_local)]
    pub fn error(self, fault: Fault) -> Error {
        let (span, cause) = *fault;
        cause.at(self.place(span))
    }
}
