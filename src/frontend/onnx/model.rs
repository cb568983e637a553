//! A model that has been read.

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;

use super::constant::{self, Data, Files, Locate};
use super::graph::Graph;
use super::read::{Reader, Values, domain};
use super::{Port, Session, proto};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::MappedFile;
use crate::frontend::data::Source;
use crate::frontend::formats::{Format, has_onnx_name};
use crate::frontend::{HubFile, StoredTensor, TensorFiles};
use crate::{CompileOptions, Device};

/// Protocol buffers end here. Larger models keep their weights in other files.
const MOST_BYTES: u64 = 1 << 31;
const HUB: &str = "hf://";

/// An ONNX model. Its weights stay in their files, which must not change while it is used. A clone is cheap.
#[derive(Clone, Debug)]
pub struct Model(pub(super) Arc<Parts>);

#[derive(Debug)]
pub(super) struct Parts {
    pub graph: Graph,
    pub values: Values,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Its own file first.
    pub files: Vec<Arc<Source>>,
    producer: String,
    opsets: Vec<(String, i64)>,
    unsupported: Vec<Unsupported>,
}

/// Something that a model needs and uopc lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsupported {
    /// The operator, attribute or type, in a sentence.
    pub cause: String,
    /// The nodes and values that need it.
    pub users: Vec<String>,
}

/// A message from the whole of a file, whose elements stay slices of the mapping.
pub(super) fn decode_file<T: Message + Default>(path: &Path, what: &str) -> Result<(T, Arc<Source>, Bytes)> {
    let source = Source::open(path)?;
    ensure!(source.length <= MOST_BYTES, Limit, "the file is larger than the 2 GiB that {what} can have");
    let bytes = Bytes::from_owner(MappedFile::open(path)?);
    Ok((decode(bytes.clone(), what)?, source, bytes))
}

fn decode<T: Message + Default>(bytes: Bytes, what: &str) -> Result<T> {
    T::decode(bytes).map_err(|error| {
        // The path of fields before the cause grows with the nesting.
        let text = error.to_string();
        let cause = text.rsplit(": ").next().unwrap_or_default();
        match cause {
            "recursion limit reached" => Error::new(ErrorKind::Limit, "its graphs or types nest too deep"),
            "buffer underflow" => Error::new(ErrorKind::Parse, format!("the file is cut short, or is not {what}")),
            _ => Error::new(ErrorKind::Parse, format!("the file is damaged, or is not {what} ({cause})")),
        }
    })
}

impl Model {
    /// Reads a model, whose external data must lie in its folder. One that needs what is [not supported](Model::unsupported)
    /// opens, but gives no session.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_file(path.as_ref()).map_err(|error| error.in_file(path))
    }

    pub(crate) fn read_file(path: &Path) -> Result<Self> {
        Self::open_with(path, &|name| constant::beside(path, name))
    }

    /// Whether a path names a model: by its extension, by how its file starts, or as `hf://OWNER/NAME/FILE.onnx`.
    pub fn is_at(path: &Path) -> bool {
        let format = || Source::open(path).and_then(|source| source.format());
        path.to_string_lossy().starts_with(HUB)
            || (has_onnx_name(path) && !path.is_dir())
            || format() == Ok(Some(Format::Onnx))
    }

    /// [`Model::open`], or for `hf://OWNER/NAME[@REVISION]/FILE.onnx` [`Model::open_published`].
    pub fn open_at(path: &Path, fetch: impl Fn(&HubFile) -> Result<PathBuf>) -> Result<Self> {
        let Some(address) = path.to_str().and_then(|text| text.strip_prefix(HUB)) else { return Self::open(path) };
        let Some((end, _)) = address.match_indices('/').nth(1) else {
            bail!(Parse, "{}: a published model is {HUB}OWNER/NAME/FILE.onnx", path.display())
        };
        let (repository, revision) =
            address[..end].split_once('@').map_or((&address[..end], None), |(name, at)| (name, Some(at.into())));
        Self::open_published(&HubFile::at(repository, &address[end + 1..], revision)?, fetch)
    }

    /// Reads a published model. `fetch` gives the path of each of its files, as [`HubFile::fetch`] does.
    pub fn open_published(file: &HubFile, fetch: impl Fn(&HubFile) -> Result<PathBuf>) -> Result<Self> {
        let sibling = |name: &str| {
            let path = Path::new(file.file()).with_file_name(name.trim_start_matches("./"));
            fetch(&HubFile::new(file.repository(), &path.to_string_lossy())?.with_revision(file.revision())?)
        };
        Self::open_with(&fetch(file)?, &sibling).map_err(|error| error.context(file))
    }

    /// Reads a model from the bytes of its file. It can have no external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::read(&decode(Bytes::from_owner(bytes), "an ONNX model")?, Files::new(None, &constant::nowhere))
    }

    fn open_with(path: &Path, locate: Locate) -> Result<Self> {
        if let Some(format) = Source::open(path)?.format()?.filter(|&format| format != Format::Onnx) {
            bail!(Parse, "this is {}", format.name());
        }
        let (model, source, bytes) = decode_file(path, "an ONNX model")?;
        Self::read(&model, Files::new(Some((source, bytes)), locate))
    }

    fn read(model: &proto::Model, files: Files) -> Result<Self> {
        let Some(main) = &model.graph else {
            bail!(Parse, "the file holds no graph, so it is empty or not an ONNX model")
        };
        ensure!(!model.opset_import.is_empty(), Parse, "the model imports no opset; the file may be cut short");
        let mut reader = Reader::new(model, files);
        let graph = reader.main_graph(main)?;
        let mut ports = [Vec::new(), Vec::new()];
        for ((ports, infos), side) in ports.iter_mut().zip([&main.input, &main.output]).zip(["input", "output"]) {
            for (port, outcome) in infos.iter().map(Port::read) {
                reader.noting(&format!("{side} {:?}", port.name()), outcome)?;
                ports.push(port);
            }
        }
        let [mut inputs, outputs] = ports;
        for (port, &slot) in inputs.iter_mut().zip(&graph.inputs) {
            port.has_default = reader.values.constants[slot].is_some();
        }
        let mut users = std::collections::BTreeMap::<String, Vec<String>>::new();
        reader.missing.into_iter().for_each(|(cause, user)| users.entry(cause).or_default().push(user));
        let Files { own, external, .. } = reader.files;
        Ok(Self(Arc::new(Parts {
            graph,
            values: reader.values,
            inputs,
            outputs,
            files: own.map(|(source, _)| source).into_iter().chain(external.into_values()).collect(),
            producer: format!("{} {}", model.producer_name, model.producer_version).trim().into(),
            opsets: model.opset_import.iter().map(|opset| (domain(&opset.domain).into(), opset.version)).collect(),
            unsupported: users.into_iter().map(|(cause, users)| Unsupported { cause, users }).collect(),
        })))
    }

    /// Its inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// Its outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The version of each domain that it imports. The default domain's name is empty.
    pub fn opsets(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.opsets.iter().map(|(domain, version)| (&**domain, *version))
    }

    /// The program that wrote it, and that one's version.
    pub fn producer(&self) -> &str {
        &self.0.producer
    }

    /// Its own file, and then those of its external data.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.files.iter().map(|source| &*source.path)
    }

    /// All that keeps it from running.
    pub fn unsupported(&self) -> &[Unsupported] {
        &self.0.unsupported
    }

    /// Readies it to run on a device, with the usual options. Nothing is compiled until sizes are known.
    pub fn session(&self, device: &Device) -> Result<Session> {
        self.session_with(device, &CompileOptions::default())
    }

    /// Like [`Model::session`], with these options for its programs.
    pub fn session_with(&self, device: &Device, options: &CompileOptions) -> Result<Session> {
        let mut text = String::from("the model cannot run:");
        self.unsupported().iter().for_each(|missing| _ = write!(text, "\n  {missing}"));
        if self.unsupported().is_empty() {
            return Ok(Session::new(self, device, options));
        }
        Err(self.blame(Error::new(ErrorKind::Unsupported, text)))
    }

    /// Puts its file's name in front of an error.
    pub(super) fn blame(&self, error: Error) -> Error {
        self.paths().next().into_iter().fold(error, Error::in_file)
    }

    /// Its constants, under the names of their buffers in its programs.
    pub(crate) fn tensors(&self) -> TensorFiles {
        let (mut tensors, Values { names, constants, .. }) = (TensorFiles::default(), &self.0.values);
        for (name, constant) in names.iter().zip(constants) {
            match (constant.as_ref().map(|constant| &constant.data), self.0.files.first()) {
                (Some(Data::Stored(stored)), _) => tensors.insert(name, stored.clone()),
                (Some(Data::Held(held)), Some(own)) => {
                    tensors.insert(name, StoredTensor::decoded(own.clone(), held.clone()))
                }
                _ => {}
            }
        }
        tensors
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        write!(f, "{}: {}", self.cause, self.users[..self.users.len().min(SHOWN)].join(", "))?;
        if self.users.len() > SHOWN { write!(f, " and {} more", self.users.len() - SHOWN) } else { Ok(()) }
    }
}
