//! Tensors that have their elements, on the host or on a device.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use super::element::Element;
use crate::error::{Result, ensure};
use crate::exec::{element, lock};
use crate::frontend::HostTensor;
use crate::frontend::data::{element_count, zeroed};
use crate::uop::{DType, Scalar, scalar};
use crate::{Buffer, Device};

/// A tensor that a model takes or gives. Nothing changes it, and a clone is cheap.
///
/// An output stays on its device until it is read, and is not copied if it goes in again.
#[derive(Clone)]
pub struct Array {
    pub(super) element: Element,
    shape: Arc<[u64]>,
    storage: Option<Arc<Storage>>,
    /// It is there from the start where there is no storage.
    host: Arc<OnceLock<Arc<HostTensor>>>,
}

/// A buffer with the strides of a shape that is at least as large as its arrays.
pub(super) struct Storage {
    pub buffer: Buffer,
    room: Vec<u64>,
    /// The shape of its largest array. Only that one may grow in place, as the rest of the room is free.
    filled: Mutex<Vec<u64>>,
}

impl Storage {
    pub fn new(device: &Device, dtype: DType, room: &[u64]) -> Result<Arc<Self>> {
        Ok(Self::of(device.allocate(dtype, element_count(room))?, room))
    }

    pub fn of(buffer: Buffer, room: &[u64]) -> Arc<Self> {
        Arc::new(Self { buffer, room: room.to_vec(), filled: Mutex::default() })
    }

    pub fn write(&self, tensor: &HostTensor) -> Result<()> {
        let (shape, width) = (tensor.shape(), tensor.dtype().bytes());
        self.buffer.view(0, extent(shape, &self.room))?.write_with(|memory| {
            for_each_run(shape, &self.room, width, |dense, spaced| {
                memory[spaced].copy_from_slice(&tensor.bytes()[dense])
            });
            Ok(())
        })
    }

    fn read(&self, shape: &[u64]) -> Result<Vec<u8>> {
        let (spaced_bytes, width) =
            (self.buffer.view(0, extent(shape, &self.room))?.read_bytes()?, self.buffer.dtype().bytes());
        if spaced_bytes.len() as u64 == element_count(shape) * width as u64 {
            return Ok(spaced_bytes);
        }
        let mut bytes = zeroed(element_count(shape) * width as u64)?;
        for_each_run(shape, &self.room, width, |dense, spaced| bytes[dense].copy_from_slice(&spaced_bytes[spaced]));
        Ok(bytes)
    }
}

/// The elements of a room up to the last of a shape.
fn extent(shape: &[u64], room: &[u64]) -> u64 {
    if shape.contains(&0) {
        0
    } else {
        shape.iter().zip(room).fold(0, |last, (&size, &most)| last * most + size - 1) + 1
    }
}

/// Visits each run of neighbouring elements, as its bytes in a dense tensor and in one with the strides of a room.
fn for_each_run(
    shape: &[u64],
    room: &[u64],
    width: usize,
    mut visit: impl FnMut(std::ops::Range<usize>, std::ops::Range<usize>),
) {
    let outer = (0..shape.len()).rfind(|&axis| shape[axis] != room[axis]).unwrap_or(0);
    let [length, stride] = [shape, room].map(|sizes| element_count(&sizes[outer..]) as usize * width);
    for run in 0..if length == 0 { 0 } else { element_count(&shape[..outer]) as usize } {
        let (mut rest, mut start, mut step) = (run, 0, stride);
        for axis in (0..outer).rev() {
            let size = shape[axis] as usize;
            (rest, start, step) = (rest / size, start + rest % size * step, step * room[axis] as usize);
        }
        visit(run * length..(run + 1) * length, start..start + length);
    }
}

impl Array {
    /// An array of these elements, row by row.
    pub fn new<T: crate::Element>(shape: &[u64], elements: &[T]) -> Result<Self> {
        let count = element_count(shape);
        ensure!(
            count == elements.len() as u64,
            Binding,
            "shape {shape:?} has {count} elements, not {}",
            elements.len()
        );
        HostTensor::new(T::DTYPE.scalar(), shape, element::as_bytes(elements).to_vec()).map(Self::from)
    }

    /// An array over all of a buffer, which must not change while a run uses it.
    pub fn in_buffer(shape: &[u64], buffer: Buffer) -> Result<Self> {
        let count = element_count(shape);
        ensure!(count == buffer.size(), Binding, "shape {shape:?} has {count} elements, not {}", buffer.size());
        Ok(Self::in_storage(buffer.dtype().into(), shape, Storage::of(buffer, shape)))
    }

    /// The buffer that it starts, and the shape whose strides it has there; `None` if it is only on the host. No run uses
    /// that part of the buffer again while a clone of the array lasts.
    pub fn buffer(&self) -> Option<(&Buffer, &[u64])> {
        self.storage.as_ref().map(|storage| (&storage.buffer, &*storage.room))
    }

    pub(super) fn on_host(element: Element, tensor: Arc<HostTensor>) -> Self {
        Self { element, shape: tensor.shape().into(), storage: None, host: Arc::new(tensor.into()) }
    }

    /// The start of each axis of a storage.
    pub(super) fn in_storage(element: Element, shape: &[u64], storage: Arc<Storage>) -> Self {
        shape.clone_into(&mut lock(&storage.filled));
        Self { element, shape: shape.into(), storage: Some(storage), host: Arc::default() }
    }

    pub(super) fn with_element(&self, element: Element) -> Self {
        Self { element, ..self.clone() }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Scalar {
        self.element.held
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Its elements on the host, where they then stay as long as it does.
    pub fn to_host(&self) -> Result<&HostTensor> {
        if let Some(tensor) = self.host.get() {
            return Ok(tensor);
        }
        let bytes = self.storage.as_ref().map_or(Ok(Vec::new()), |storage| storage.read(&self.shape))?;
        let tensor = HostTensor::new(self.dtype(), &self.shape, bytes)?;
        Ok(self.host.get_or_init(|| tensor.into()))
    }

    /// Its elements, row by row.
    pub fn to_vec<T: crate::Element>(&self) -> Result<Vec<T>> {
        let count = element_count(&self.shape);
        ensure!(T::DTYPE.scalar() == self.dtype(), Binding, "the array holds {}, not {}", self.dtype(), T::DTYPE);
        if let Some(storage) = self.storage.as_ref().filter(|storage| extent(&self.shape, &storage.room) == count) {
            return storage.buffer.view(0, count)?.read();
        }
        element::collect(count as usize, |bytes| self.to_host().map(|tensor| bytes.copy_from_slice(tensor.bytes())))
    }

    /// Its one element, as an integer.
    pub(super) fn number(&self) -> Result<i64> {
        ensure!(
            element_count(&self.shape) == 1,
            Invalid,
            "a single value is needed, not one of shape {:?}",
            self.shape
        );
        Ok(self.to_host()?.lanes().map(|lane| scalar::cast(self.dtype(), Scalar::I64, lane) as i64).sum())
    }

    /// The shape whose strides it has on a device.
    pub(super) fn room(&self) -> Option<&[u64]> {
        self.storage.as_ref().map(|storage| &*storage.room)
    }

    /// Its storage, if a program for this device can read it with the strides of this room.
    pub(super) fn storage_for(&self, device: &Device, room: &[u64]) -> Option<&Arc<Storage>> {
        self.storage.as_ref().filter(|storage| storage.room == room && device.can_use(storage.buffer.device()))
    }

    /// Storage that starts with its elements, and in which they may grow to a shape: its own, if no other array has the rest.
    pub(super) fn grown(&self, device: &Device, room: &[u64], shape: &[u64], may_share: bool) -> Result<Arc<Storage>> {
        if let Some(storage) = self.storage_for(device, room).filter(|_| may_share) {
            let mut filled = lock(&storage.filled);
            if **filled == *self.shape {
                shape.clone_into(&mut filled);
                return Ok(storage.clone());
            }
        }
        let storage = Storage::new(device, self.element.dtype(), room)?;
        storage.write(self.clone_unread().to_host()?).map(|()| storage)
    }

    /// The same array, but what is read of it goes when the clone does.
    pub fn clone_unread(&self) -> Self {
        Self { host: Arc::new((*self.host).clone()), ..self.clone() }
    }
}

impl From<HostTensor> for Array {
    fn from(tensor: HostTensor) -> Self {
        Self::on_host(DType::from(tensor.dtype()).into(), tensor.into())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element.name(), self.shape)
    }
}
