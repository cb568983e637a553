//! Captures: whole programs as JSON, as a framework hands them over. `docs/captures.md` states the format.

mod kernel;
mod wire;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use serde::Deserialize;

use super::{HubFile, TensorFiles, files};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::uop::{BufferDecl, Graph, Id, Op, Program, Role};

/// A program, with the files that hold its weights and the checks that it must pass.
#[derive(Clone, Debug)]
pub struct Capture {
    program: Program,
    data: Option<PathBuf>,
    weights: Option<HubFile>,
    checks: Vec<Check>,
}

/// One replay of a capture, and what it must give.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a check")]
#[non_exhaustive]
pub struct Check {
    /// The value of each variable.
    pub vars: BTreeMap<String, i64>,
    /// From the name of an input or state buffer to the name of the tensor that fills it.
    pub inputs: BTreeMap<String, String>,
    /// From the name of a buffer to the name of the tensor that its start must match.
    pub expect: BTreeMap<String, String>,
    /// The tolerance relative to the expected value.
    pub rtol: f64,
    /// The absolute tolerance.
    pub atol: f64,
}

impl Capture {
    /// Reads and verifies a capture file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(path, &files::read_text(path)?)
    }

    /// Reads and verifies the text of a capture. `path` names it in errors, and its `data` file lies beside that.
    pub fn parse(path: impl AsRef<Path>, text: &str) -> Result<Self> {
        let path = path.as_ref();
        wire::parse(text).and_then(|file| Self::from_wire(path, file)).map_err(|error| error.context(path.display()))
    }

    /// Reads a capture, or a `.uop` file as a capture that has only a program.
    pub fn load_any(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse_any(path, &files::read_text(path)?)
    }

    /// Like [`Capture::load_any`], from text. The text decides which of the two it is, unless the path's extension does.
    pub fn parse_any(path: impl AsRef<Path>, text: &str) -> Result<Self> {
        let path = path.as_ref();
        let content = text.trim_start_matches('\u{feff}').trim_start();
        ensure!(!content.is_empty(), Parse, "{}: the file is empty", path.display());
        let is_capture = match path.extension().and_then(|extension| extension.to_str()) {
            Some("json") => true,
            Some("uop") => false,
            _ => content.starts_with('{'),
        };
        if is_capture { Self::parse(path, text) } else { Program::parse(&path.to_string_lossy(), text).map(Self::from) }
    }

    /// Its program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Its program, without the rest.
    pub fn into_program(self) -> Program {
        self.program
    }

    /// The file that holds its constants and the tensors of its checks.
    pub fn data(&self) -> Option<&Path> {
        self.data.as_deref()
    }

    /// Where its published weights are.
    pub fn weights(&self) -> Option<&HubFile> {
        self.weights.as_ref()
    }

    /// Its checks, to be replayed in order on one instance.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    fn from_wire(path: &Path, file: wire::File<'_>) -> Result<Self> {
        let program = build_program(&file)?;
        let data = file.data.as_deref().map(|name| data_path(path, name)).transpose()?;
        let weights =
            file.weights.map(|weights| HubFile::at(&weights.hub, &weights.file, weights.revision)).transpose()?;
        let graph = program.graph();
        let roles = program.buffers().filter_map(|id| graph.buffer_decl(id));
        let roles = roles.map(|decl| (decl.name.as_str(), decl.role)).collect();
        for (position, check) in file.checks.iter().enumerate() {
            check.verify(&roles, data.is_some()).map_err(|error| error.context(format!("check {position}")))?;
        }
        drop(roles);
        Ok(Self { program, data, weights, checks: file.checks })
    }
}

impl From<Program> for Capture {
    /// A capture with no data, weights or checks.
    fn from(program: Program) -> Self {
        Self { program, data: None, weights: None, checks: Vec::new() }
    }
}

impl Check {
    fn verify(&self, roles: &HashMap<&str, Role>, has_data: bool) -> Result<()> {
        ensure!(self.rtol >= 0.0 && self.atol >= 0.0, Parse, "a tolerance is negative");
        let names_tensors = !(self.inputs.is_empty() && self.expect.is_empty());
        ensure!(has_data || !names_tensors, Parse, "it names tensors, but the capture has no `data` file");
        for name in self.inputs.keys().chain(self.expect.keys()) {
            let Some(&role) = roles.get(name.as_str()) else { bail!(Invalid, "there is no buffer {name:?}") };
            ensure!(role != Role::Temp, Invalid, "buffer {name:?} is a temp, which cannot be set or read");
        }
        Ok(())
    }
}

fn build_program(file: &wire::File<'_>) -> Result<Program> {
    let mut graph =
        Graph::with_capacity(file.kernels.iter().map(|kernel| kernel.nodes.len()).sum::<usize>().min(1 << 20));
    let mut buffers = Vec::with_capacity(file.buffers.len());
    for buffer in &file.buffers {
        let id = declare_buffer(&mut graph, buffer);
        buffers.push(id.map_err(|error| error.context(format!("buffer {:?}", buffer.name)))?);
    }
    let mut declarations = buffers.clone();
    let mut vars = HashMap::new();
    for var in &file.vars {
        let id = graph.var(&var.name, var.min, var.max);
        graph.take_error()?;
        vars.insert(var.name.as_str(), id);
        declarations.push(id);
    }
    let mut kernels = Vec::with_capacity(file.kernels.len());
    for (position, source) in file.kernels.iter().enumerate() {
        let id = kernel::build(&mut graph, &vars, source);
        kernels.push(id.map_err(|error| error.context(format!("kernel {position} ({:?})", source.name)))?);
    }
    let mut calls = Vec::with_capacity(file.calls.len());
    for (position, call) in file.calls.iter().enumerate() {
        let pick = |what: &str, list: &[Id], at: usize| {
            list.get(at).copied().ok_or_else(|| {
                Error::new(
                    ErrorKind::Invalid,
                    format!("call {position}: there is no {what} {at}; the file has {}", list.len()),
                )
            })
        };
        let mut sources = vec![pick("kernel", &kernels, call.kernel)?];
        for &arg in &call.args {
            sources.push(pick("buffer", &buffers, arg)?);
        }
        calls.push(graph.apply(Op::Call, &sources));
    }
    Program::new(graph, &file.name, &declarations, &calls)
}

fn declare_buffer(graph: &mut Graph, buffer: &wire::Buffer) -> Result<Id> {
    let Some(role @ (Role::Input | Role::Output | Role::Weight | Role::State | Role::Temp)) =
        Role::from_name(&buffer.role)
    else {
        bail!(Parse, "unknown role {:?}; it must be input, output, weight, state or temp", buffer.role)
    };
    let id = graph.buffer(kernel::dtype(&buffer.dtype)?, BufferDecl::new(&buffer.name, role, &buffer.shape));
    graph.take_error().map(|()| id)
}

/// The path of the `data` file, which with any shards must stay in the capture's folder, also through links.
fn data_path(capture: &Path, name: &str) -> Result<PathBuf> {
    let path = capture.parent().unwrap_or(Path::new("")).join(name);
    ensure!(!name.is_empty(), Parse, "the `data` path is empty");
    ensure!(files::descends(name), Parse, "the `data` path {name:?} leaves the capture's folder");
    for real in TensorFiles::paths(&path).iter().chain([&path]).filter_map(|path| path.canonicalize().ok()) {
        // A capture that is itself a link has two folders.
        let folders = [
            std::path::absolute(capture).ok().and_then(|capture| capture.parent()?.canonicalize().ok()),
            capture.canonicalize().ok().and_then(|capture| Some(capture.parent()?.to_owned())),
        ];
        let inside = folders.iter().flatten().any(|folder| real.starts_with(folder));
        ensure!(inside, Parse, "the `data` path {name:?} leaves the capture's folder through a link");
    }
    Ok(path)
}
