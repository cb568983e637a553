//! Tensors in files. Only headers are read at first; elements go straight to where they are wanted.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use super::{HostTensor, element_count, npy, safetensors, zeroed};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::Instance;
use crate::frontend::files::io_error;
use crate::uop::Scalar;

/// Named tensors in safetensors and `.npy` files. A tensor that is added later hides one of the same name.
#[derive(Clone, Debug, Default)]
pub struct TensorFiles {
    tensors: BTreeMap<String, StoredTensor>,
}

impl TensorFiles {
    /// The tensors of a safetensors file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let tensors = Source::open(path).and_then(|source| safetensors::read_header(&source));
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
    pub(super) source: Arc<Source>,
    pub(super) offset: u64,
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
        Source::open(path).and_then(npy::read_header).map_err(|error| error.context(path.display()))
    }

    /// The file that holds it.
    pub fn path(&self) -> &Path {
        &self.source.path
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

    /// Reads it straight into a buffer of an instance, which has its dtype and size.
    pub(crate) fn load(&self, instance: &mut Instance, name: &str) -> Result<()> {
        if self.big_endian || self.column_major {
            return instance.write_with(name, |memory| self.read_into(memory));
        }
        instance.load(name, &self.source.lock(), self.offset).map_err(|error| error.context(self.path().display()))
    }

    /// Reads it, little-endian and row-major, into memory of exactly its size.
    pub fn read_into(&self, memory: &mut [u8]) -> Result<()> {
        let dtype = self.dtype()?;
        let bytes = self.size() * dtype.bytes() as u64;
        ensure!(memory.len() as u64 == bytes, Binding, "the tensor takes {bytes} bytes, not {}", memory.len());
        self.source.read_at(self.offset, memory).map_err(|error| error.context(self.path().display()))?;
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

#[derive(Debug)]
pub(super) struct Source {
    path: PathBuf,
    file: Mutex<File>,
    pub length: u64,
}

impl Source {
    fn open(path: &Path) -> Result<Arc<Self>> {
        // Opening a pipe would wait for its writer.
        let metadata = path.metadata().map_err(io_error)?;
        ensure!(metadata.is_file(), Io, "it is not a regular file");
        let file = Mutex::new(File::open(path).map_err(io_error)?);
        Ok(Arc::new(Self { path: path.into(), file, length: metadata.len() }))
    }

    fn lock(&self) -> MutexGuard<'_, File> {
        crate::exec::lock(&self.file)
    }

    fn read_at(&self, offset: u64, memory: &mut [u8]) -> Result<()> {
        let mut file = self.lock();
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(memory)).map_err(io_error)
    }

    /// Checks that the file reaches as far as `what` needs.
    pub fn require(&self, end: u64, what: &str) -> Result<()> {
        ensure!(
            end <= self.length,
            Parse,
            "the file is cut short: it has {} bytes, and {what} needs {end}",
            self.length
        );
        Ok(())
    }

    pub fn read_header(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.require(offset.saturating_add(length), "its header")?;
        let mut bytes = zeroed(length)?;
        self.read_at(offset, &mut bytes).map(|()| bytes)
    }

    /// A little-endian integer of the header.
    pub fn read_number(&self, offset: u64, length: u64) -> Result<u64> {
        Ok(self.read_header(offset, length)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}
