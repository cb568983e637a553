//! The files that a command reads, which nothing that it writes may replace.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::args::LowerArgs;
use super::program_file::ProgramFile;
use crate::error::{Result, bail};
use crate::frontend::{Capture, HubFile, TensorFiles};

/// Each file, and what it is to the command.
pub(super) struct Sources(Vec<(PathBuf, &'static str)>);

impl Sources {
    pub fn new(program: &ProgramFile, lowering: &LowerArgs) -> Self {
        let model = program.is_model().then(|| program.model().ok()).flatten();
        Self(vec![(program.to_path_buf(), "the program")])
            .with(model.into_iter().flat_map(|model| model.paths()).map(PathBuf::from), "the model")
            .with(lowering.rule_files(), "the rules")
            .with(lowering.tuning_files(), "the tuning file")
    }

    /// With the files that a capture names, whether or not the command needs them.
    pub fn with_capture(self, capture: &Capture) -> Self {
        self.with_tensors(capture.data(), "the capture's data").with_weights(capture.weights())
    }

    pub fn with_weights(self, weights: Option<&HubFile>) -> Self {
        self.with_tensors(weights.and_then(HubFile::cached_alone).as_deref(), "the published weights")
    }

    pub fn with_tensors<'a>(self, paths: impl IntoIterator<Item = &'a Path>, what: &'static str) -> Self {
        // A model is its own programs' data, and its files are listed already.
        let new: Vec<&Path> = paths.into_iter().filter(|path| self.0.iter().all(|(known, _)| known != path)).collect();
        self.with(new.into_iter().flat_map(TensorFiles::paths), what)
    }

    fn with(mut self, paths: impl IntoIterator<Item = PathBuf>, what: &'static str) -> Self {
        self.0.extend(paths.into_iter().map(|path| (path, what)));
        self
    }

    /// Refuses to let this path be written if it is one of them.
    pub fn protect(&self, output: &Path) -> Result<()> {
        match self.0.iter().find(|(path, _)| is_same_file(path, output)) {
            Some((path, what)) => bail!(Io, "writing {} would destroy {what}, {}", output.display(), path.display()),
            None => Ok(()),
        }
    }
}

/// Whether two paths lead to one regular file, or will once it is written. A pipe or a device loses nothing.
pub(super) fn is_same_file(a: &Path, b: &Path) -> bool {
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    match (a.metadata(), b.metadata()) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        (Err(_), Err(_)) => place(a).is_some_and(|a| Some(a) == place(b)),
        _ => false,
    }
}
