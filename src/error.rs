//! The one error type of the library.

use std::fmt;

/// What went wrong, broadly. The message has the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Text, JSON or tensor data that cannot be read.
    Parse,
    /// A graph that breaks a typing or scoping rule.
    Invalid,
    /// Input past one of the stated limits.
    Limit,
    /// A rule that is ill-typed or never ends.
    Rewrite,
    /// A schedule step that does not fit its kernel.
    Schedule,
    /// Something that the target cannot do.
    Unsupported,
    /// A missing or failing compiler.
    Compile,
    /// A buffer or variable that is missing, or does not fit its declaration.
    Binding,
    /// Memory that cannot be had.
    OutOfMemory,
    /// A missing or failing device or driver.
    Device,
    /// A wait that ran out of time.
    Timeout,
    /// A file or network operation that failed.
    Io,
}

/// An error with a message that names its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// `Result` with [`Error`] as the default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The broad class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the place where it happened in front of the message.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{place}: {}", self.message) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print `Debug`, and multi-line messages must stay readable there.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// Returns early with an error of the named kind and a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)*)))
    };
}

/// Bails unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($kind, $($message)*);
        }
    }};
}

pub(crate) use {bail, ensure};
