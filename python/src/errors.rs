//! The exceptions of the package.

use pyo3::exceptions::PyRuntimeError;
use pyo3::{PyErr, create_exception};
use uopc::ErrorKind;

create_exception!(uopc, Error, PyRuntimeError, "A failure of uopc, with its cause.");
create_exception!(uopc, Unsupported, Error, "Something that uopc or the device cannot do.");
create_exception!(uopc, Unfit, Error, "An array that must be copied or converted before a program can read it.");

pub enum Failure {
    Library(uopc::Error),
    Python(PyErr),
}

pub type Outcome<T> = Result<T, Failure>;

impl From<uopc::Error> for Failure {
    fn from(error: uopc::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Library(error) if error.kind() == ErrorKind::Unsupported => {
                Unsupported::new_err(error.to_string())
            }
            Failure::Library(error) => Error::new_err(error.to_string()),
            Failure::Python(error) => error,
        }
    }
}

pub fn refuse<T>(cause: impl Into<String>) -> Outcome<T> {
    Err(Error::new_err(cause.into()).into())
}
