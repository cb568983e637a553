//! The one error type of the library.

#[cfg(feature = "diagnostics")]
mod draw;
mod place;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;

pub use place::Place;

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

/// An error: its kind, a message that names its cause, and where in the user's files it lies.
///
/// It displays as `file:line:column: message`, or as the message alone if it has no place. With the feature
/// `diagnostics`, the source line is drawn below that.
///
/// ```
/// let error = uopc::uop::Graph::parse("sum.uop", "var a: i32 \n a + b").unwrap_err();
/// let place = error.place().unwrap();
/// assert_eq!((place.file(), place.line(), place.column()), ("sum.uop", 2, 6));
/// assert_eq!((error.message(), place.source_line()), ("unknown name `b`", Some(" a + b")));
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    places: Vec<Place>,
    /// The fingerprints of the nodes that it is about, innermost first, until a program turns them into places.
    subjects: Vec<u64>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// `Result` with [`Error`] as the default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of this kind.
    #[cold]
    #[inline(never)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, message, places: Vec::new(), subjects: Vec::new(), source: None }))
    }

    /// For `bail!`, which is in hundreds of places and should leave no more than a call in each.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }

    /// The broad class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause in words, without the place. It includes what the [source](std::error::Error::source) says.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Where it lies. For an error from lowering, compiling or encoding, that is where the kernel was written.
    pub fn place(&self) -> Option<&Place> {
        self.0.places.first()
    }

    /// [`Error::place`], and then the others that take part: the rest of a fused kernel, or the rule that failed.
    pub fn places(&self) -> &[Place] {
        &self.0.places
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    #[cold]
    #[inline(never)]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Makes this its place, ahead of any that it has.
    #[must_use]
    pub fn at(mut self, place: impl Into<Place>) -> Self {
        self.0.places.insert(0, place.into());
        self
    }

    /// Keeps the underlying error, for [`std::error::Error::source`].
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Like [`Error::with_source`], and takes over the places of `cause`.
    pub(crate) fn because(mut self, cause: Error) -> Self {
        self.0.places.extend_from_slice(&cause.0.places);
        self.0.subjects.extend_from_slice(&cause.0.subjects);
        self.with_source(cause)
    }

    /// Names a file in the message, unless the place does.
    pub(crate) fn in_file(self, path: impl AsRef<Path>) -> Self {
        let name = path.as_ref().to_string_lossy();
        if self.place().is_some_and(|place| place.file() == name) { self } else { self.context(name) }
    }

    /// Says that it is about the node with this fingerprint, for code that does not know where that was written.
    pub fn about(mut self, fingerprint: u64) -> Self {
        self.0.subjects.push(fingerprint);
        self
    }

    pub(crate) fn without_place(&self) -> Self {
        Self::new(self.kind(), self.message())
    }

    pub(crate) fn take_subjects(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.0.subjects)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.places.is_empty() {
            return f.write_str(self.message());
        }
        for (position, place) in self.0.places.iter().enumerate() {
            match position {
                0 => write!(f, "{place}: {}", self.message())?,
                _ => write!(f, "\n{place}: note: {}", place.note())?,
            }
            #[cfg(feature = "diagnostics")]
            if let Some(snippet) = draw::snippet(place) {
                write!(f, "\n{snippet}")?;
            }
        }
        Ok(())
    }
}

// `main` and `unwrap` print `Debug`, and multi-line messages must stay readable there.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

// The message has what the source says.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.message(), self.places()) == (other.kind(), other.message(), other.places())
    }
}

impl Eq for Error {}

// The source is only ever read. Without these, no `Graph` or `Program` could cross `catch_unwind`.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// Returns early with an error of the named kind and a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message)*)))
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
