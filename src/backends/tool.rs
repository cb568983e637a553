//! Finds and runs a backend's outside programs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::scratch::ScratchDir;

const MOST_LOG_LINES: usize = 30;

/// An outside program: the one that an environment variable names, or else the first of some names on the `PATH`.
pub(crate) struct Tool {
    pub variable: &'static str,
    pub names: &'static [&'static str],
    pub package: &'static str,
}

impl Tool {
    pub fn find(&self) -> Result<OsString> {
        let Self { variable, names, package } = self;
        let folders: Vec<PathBuf> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let mut candidates = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let named = std::env::var_os(variable).filter(|name| !name.is_empty());
        named.or_else(|| candidates.find(|path| path.is_file()).map(Into::into)).ok_or_else(|| {
            Error::new(
                ErrorKind::Device,
                format!("{} is missing; install {package}, or name it in {variable}", names[0]),
            )
        })
    }

    /// Runs it to its end, and returns what it has printed.
    pub fn run(&self, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<String> {
        let program = self.find()?;
        let output = prepare(&mut Command::new(&program)).stdin(Stdio::null()).output();
        let output =
            output.map_err(|error| Error::new(ErrorKind::Compile, format!("cannot run {program:?}: {error}")))?;
        let log = String::from_utf8_lossy(&output.stderr);
        let log: Vec<&str> = log.lines().take(MOST_LOG_LINES).collect();
        ensure!(output.status.success(), Compile, "{program:?} failed with {}\n{}", output.status, log.join("\n"));
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

pub(crate) fn io_error(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot use a temporary file: {error}"))
}

pub(crate) fn new_folder() -> Result<ScratchDir> {
    ScratchDir::in_temp_dir().map_err(io_error)
}
