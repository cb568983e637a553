//! Finds and runs a backend's outside programs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::scratch::Scratch;

const MOST_LOG_LINES: usize = 30;

/// An outside program, such as a compiler.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    /// The environment variable in which a user may name it.
    pub variable: &'static str,
    /// Otherwise it is the first of these on the `PATH`.
    pub names: &'static [&'static str],
    /// What to install if it is missing.
    pub package: &'static str,
}

impl Tool {
    /// What to run. The error says what to install.
    pub fn find(&self) -> Result<OsString> {
        let Self { variable, names, package } = self;
        let named = std::env::var_os(variable).filter(|name| !name.is_empty());
        named.or_else(|| names.iter().find_map(find_program).map(Into::into)).ok_or_else(|| {
            let name = names.first().unwrap_or(&"a tool");
            Error::new(ErrorKind::Device, format!("{name} is missing; install {package}, or name it in {variable}"))
        })
    }

    /// Runs it to its end, and returns what it has printed. If it fails, the error holds its [`failure_log`].
    pub fn run(&self, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<String> {
        let program = self.find()?;
        let output = prepare(&mut Command::new(&program)).stdin(Stdio::null()).output();
        let output =
            output.map_err(|error| Error::new(ErrorKind::Compile, format!("cannot run {program:?}: {error}")))?;
        ensure!(output.status.success(), Compile, "{program:?} failed with {}", failure_log(&output));
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    /// Writes `source` to a temporary file of this name, runs it, and returns the file that it has made. `prepare` is
    /// given the paths of both.
    pub fn compile(
        &self,
        file_name: &str,
        source: &str,
        prepare: impl for<'a> FnOnce(&'a mut Command, &Path, &Path) -> &'a mut Command,
    ) -> Result<Vec<u8>> {
        let (folder, output) = (ScratchDir::new()?, format!("{file_name}.out"));
        let input = folder.write(file_name, source)?;
        self.run(|command| prepare(command, &input, &folder.path().join(&output)))?;
        folder.read(&output)
    }
}

/// The first file of this name on the `PATH`.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).map(|folder| folder.join(&name)).find(|path| path.is_file())
}

/// How a program has ended, and the first lines of its standard error.
pub fn failure_log(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    text.lines().take(MOST_LOG_LINES).fold(output.status.to_string(), |log, line| log + "\n" + line)
}

/// A temporary folder. It is removed when this is dropped, and when a signal ends the command line.
pub struct ScratchDir(Scratch<TempDir>);

impl ScratchDir {
    /// A new, empty one.
    pub fn new() -> Result<Self> {
        let folder = Scratch::new(|| TempDir::with_prefix("uopc-"));
        folder.map(Self).map_err(|error| Error::new(ErrorKind::Io, format!("cannot use a temporary folder: {error}")))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file in it, and returns that file's path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        std::fs::write(&path, contents).map(|()| path).map_err(unusable(name))
    }

    /// Reads a file in it.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        std::fs::read(self.path().join(name)).map_err(unusable(name))
    }
}

fn unusable(name: &str) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::new(ErrorKind::Io, format!("cannot use the temporary file {name}: {error}"))
}
