//! Tensors in files. Only headers are read at first; elements go straight to where they are wanted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::shards::Layout;
use super::source::{Place, Source};
use super::{HostTensor, element_count, npy, safetensors, zeroed};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::{Instance, lock};
use crate::frontend::formats::Format;
use crate::uop::{Scalar, scalar};

/// Named tensors in files. A tensor that is added later hides one of the same name.
#[derive(Clone, Debug, Default)]
pub struct TensorFiles {
    tensors: BTreeMap<String, StoredTensor>,
}

impl TensorFiles {
    /// The tensors of a safetensors file, a NumPy `.npz` archive, a sharded model's `index.json`, or a folder.
    ///
    /// A folder stands for its `*.safetensors.index.json`, or else for all its `*.safetensors` files.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Layout::of(path.as_ref())?.open()
    }

    /// The files that [`TensorFiles::open`] reads for this path, as far as it gets.
    pub(crate) fn paths(path: &Path) -> Vec<PathBuf> {
        Layout::of(path).map_or_else(|_| vec![path.into()], Layout::paths)
    }

    pub(super) fn open_file(path: &Path) -> Result<Self> {
        let tensors = Source::open(path).and_then(|source| match source.format()? {
            Some(Format::Safetensors) | None => safetensors::read_tensors(&source),
            Some(Format::Zip) => npy::read_npz(&source),
            Some(Format::Npy) => bail!(Parse, "this is a .npy file, whose tensor needs a name: NAME=FILE.npy"),
            Some(Format::Other(name)) => {
                bail!(Parse, "this is {name}; tensors are read from safetensors, .npz and .npy")
            }
        });
        Ok(Self { tensors: tensors.map_err(|error| error.context(path.display()))? })
    }

    /// Adds one tensor.
    pub fn insert(&mut self, name: impl Into<String>, tensor: StoredTensor) {
        self.tensors.insert(name.into(), tensor);
    }

    /// Adds all of another set's tensors.
    pub fn extend(&mut self, other: Self) {
        self.tensors.extend(other.tensors);
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name)
    }

    /// Each tensor, by rising name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &StoredTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

/// A tensor in an open file.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub(super) place: Place,
    /// The file's own word for a type that programs lack. A file may hold such tensors if nothing asks for them.
    pub(super) dtype: Result<Scalar, String>,
    pub(super) shape: Vec<u64>,
    pub(super) big_endian: bool,
    pub(super) column_major: bool,
}

impl StoredTensor {
    /// The tensor of a NumPy `.npy` file.
    pub fn open_npy(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Source::open(path).and_then(npy::read_npy).map_err(|error| error.context(path.display()))
    }

    /// The file that holds it.
    pub fn path(&self) -> &Path {
        &self.place.source.path
    }

    /// The type of its elements; an error for a type that programs lack.
    pub fn dtype(&self) -> Result<Scalar> {
        self.dtype.clone().map_err(|name| {
            Error::new(ErrorKind::Unsupported, format!("{}: dtype {name} is not supported", self.path().display()))
        })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The number of elements.
    pub fn size(&self) -> u64 {
        element_count(&self.shape)
    }

    /// Reads it into new memory.
    pub fn read(&self) -> Result<HostTensor> {
        let dtype = self.dtype()?;
        let mut bytes = zeroed(self.size() * dtype.bytes() as u64)?;
        self.read_into(&mut bytes)?;
        HostTensor::new(dtype, &self.shape, bytes)
    }

    /// Reads it into a buffer of an instance, which has its size. Floats of another dtype are cast.
    pub(crate) fn load(&self, instance: &mut Instance, name: &str, dtype: Scalar) -> Result<()> {
        let own = self.dtype()?;
        if own != dtype && own.is_float() {
            let tensor = self.read()?;
            return instance.write_with(name, |memory| {
                cast_floats(&tensor, dtype, memory);
                Ok(())
            });
        }
        let Place { source, member, offset } = &self.place;
        if self.big_endian || self.column_major || member.is_some() {
            return instance.write_with(name, |memory| self.read_into(memory));
        }
        instance.load(name, &lock(&source.file), *offset).map_err(|error| error.context(self.path().display()))
    }

    /// Reads it, little-endian and row-major, into memory of exactly its size.
    pub fn read_into(&self, memory: &mut [u8]) -> Result<()> {
        let dtype = self.dtype()?;
        let bytes = self.size() * dtype.bytes() as u64;
        ensure!(memory.len() as u64 == bytes, Binding, "the tensor takes {bytes} bytes, not {}", memory.len());
        self.place.read(memory).map_err(|error| error.context(self.path().display()))?;
        if self.big_endian {
            memory.chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
        }
        if dtype == Scalar::Bool {
            // Kernels take a bool to be 0 or 1.
            memory.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        if self.column_major && bytes > 0 { to_row_major(memory, &self.shape, dtype.bytes()) } else { Ok(()) }
    }
}

fn to_row_major(memory: &mut [u8], shape: &[u64], width: usize) -> Result<()> {
    let mut columns = zeroed(memory.len() as u64)?;
    columns.copy_from_slice(memory);
    let sides: Vec<usize> = shape.iter().map(|&side| side as usize).filter(|&side| side > 1).collect();
    for (position, element) in memory.chunks_exact_mut(width).enumerate() {
        let (_, from) =
            sides.iter().rev().fold((position, 0), |(rest, from), &side| (rest / side, from * side + rest % side));
        element.copy_from_slice(&columns[from * width..][..width]);
    }
    Ok(())
}

fn cast_floats(tensor: &HostTensor, to: Scalar, memory: &mut [u8]) {
    let from = tensor.dtype();
    let cast = |lane| scalar::from_float(to, scalar::to_float(from, lane));
    // A large tensor of halves has far more elements than there are halves.
    let has_table = from.bytes() == 2 && tensor.lanes().len() > 1 << 16;
    let table: Vec<u64> = if has_table { (0..1 << 16).map(cast).collect() } else { Vec::new() };
    let lanes = tensor.lanes().map(|lane| if has_table { table[lane as usize] } else { cast(lane) });
    for (element, lane) in memory.chunks_exact_mut(to.bytes()).zip(lanes) {
        element.copy_from_slice(&lane.to_le_bytes()[..element.len()]);
    }
}
