//! The file that a command takes as its program. What it is, and a model in it, are found out once.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::model;
use crate::error::Result;
use crate::frontend::onnx::Model;

#[derive(Clone)]
pub(super) struct ProgramFile {
    path: PathBuf,
    is_model: OnceLock<bool>,
    model: OnceLock<Result<Model>>,
}

impl ProgramFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, is_model: OnceLock::new(), model: OnceLock::new() }
    }

    pub fn is_model(&self) -> bool {
        *self.is_model.get_or_init(|| Model::is_at(&self.path))
    }

    pub fn model(&self) -> Result<&Model> {
        self.model.get_or_init(|| model::open(&self.path)).as_ref().map_err(Clone::clone)
    }
}

impl From<OsString> for ProgramFile {
    fn from(path: OsString) -> Self {
        Self::new(path.into())
    }
}

impl Deref for ProgramFile {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl AsRef<Path> for ProgramFile {
    fn as_ref(&self) -> &Path {
        self
    }
}
