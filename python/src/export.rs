//! Lending results to array libraries, through DLPack.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;
use uopc::Buffer;
use uopc::exec::dlpack::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use uopc::uop::Scalar;

/// A result that the caller alone uses.
#[pyclass(frozen)]
#[derive(Clone)]
pub struct Export {
    pub address: u64,
    pub place: DLDevice,
    dtype: Scalar,
    pub shape: SmallVec<[i64; 4]>,
    pub strides: SmallVec<[i64; 4]>,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Export {
    fn new(
        address: u64,
        place: DLDevice,
        dtype: Scalar,
        [shape, room]: [&[u64]; 2],
        _owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let strides = (0..room.len()).map(|axis| room[axis + 1..].iter().product::<u64>() as i64).collect();
        Self { address, place, dtype, shape: shape.iter().map(|&size| size as i64).collect(), strides, _owner }
    }

    /// The start of a buffer, with the strides of the shape `room`, if that lies in this place.
    pub fn in_place(
        buffer: &Buffer,
        place: DLDevice,
        shape: &[u64],
        room: &[u64],
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Option<Self> {
        let address = buffer.address().filter(|_| DLDevice::of(buffer.device()) == Some(place))?;
        Some(Self::new(address, place, buffer.dtype().scalar(), [shape, room], owner))
    }

    pub fn on_host(dtype: Scalar, shape: &[u64], mut bytes: Vec<u8>) -> Self {
        // An empty vector has no aligned address.
        bytes.reserve_exact(16usize.saturating_sub(bytes.len()));
        Self::new(bytes.as_mut_ptr() as u64, DLDevice::CPU, dtype, [shape, shape], Arc::new(bytes))
    }

    /// A capsule whose tensor keeps the memory until its consumer, or else the capsule, deletes it.
    fn lend<'py, M: Managed>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let context = Box::into_raw(Box::new(self.clone()));
        // SAFETY: the context lasts until `delete`, and the capsule's destructor knows what it holds.
        unsafe {
            let tensor = DLTensor {
                data: self.address as *mut c_void,
                device: self.place,
                ndim: self.shape.len() as i32,
                dtype: DLDataType::of(self.dtype),
                shape: (*context).shape.as_ptr(),
                strides: (*context).strides.as_ptr(),
                byte_offset: 0,
            };
            let managed = NonNull::from(Box::leak(Box::new(M::new(tensor, context.cast()))));
            PyCapsule::new_with_pointer_and_destructor(py, managed.cast(), M::NAME, Some(delete_unless_taken::<M>))
        }
    }
}

trait Managed {
    const NAME: &'static CStr;
    fn new(tensor: DLTensor, context: *mut c_void) -> Self;
    fn context(&self) -> *mut c_void;
}

impl Managed for DLManagedTensor {
    const NAME: &'static CStr = c"dltensor";

    fn new(dl_tensor: DLTensor, manager_ctx: *mut c_void) -> Self {
        Self { dl_tensor, manager_ctx, deleter: Some(delete) }
    }

    fn context(&self) -> *mut c_void {
        self.manager_ctx
    }
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &'static CStr = c"dltensor_versioned";

    fn new(dl_tensor: DLTensor, manager_ctx: *mut c_void) -> Self {
        Self { major: 1, minor: 0, manager_ctx, deleter: Some(delete), flags: 0, dl_tensor }
    }

    fn context(&self) -> *mut c_void {
        self.manager_ctx
    }
}

unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: `lend` has boxed both, and DLPack deletes a tensor once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context().cast::<Export>()) });
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer that takes the tensor renames the capsule.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}

#[pymethods]
impl Export {
    /// It is only ever taken by the caller's own library, on the caller's stream or after a wait.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        _ = (stream, dl_device, copy);
        match max_version {
            Some((1.., _)) => self.lend::<DLManagedTensorVersioned>(py),
            _ => self.lend::<DLManagedTensor>(py),
        }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.place.device_type, self.place.device_id)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name()
    }

    /// The same memory as unsigned integers.
    fn bits(&self) -> Self {
        Self { dtype: self.dtype.to_int(false), ..self.clone() }
    }
}
