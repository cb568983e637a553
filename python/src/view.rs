//! Looking at another library's array, through DLPack.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyCapsule, PyDict, PyFloat, PyInt, PyList, PyTuple};
use pyo3::{ffi, intern};
use smallvec::SmallVec;
use uopc::Device;
use uopc::exec::Foreign;
use uopc::exec::dlpack::{self, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use uopc::uop::{DType, Scalar};

use crate::errors::{Outcome, Unfit, refuse};

/// `DLPackExchangeAPI`, by which a library shows an array with no call into Python, and names its stream.
#[repr(C)]
struct Exchange {
    major: u32,
    minor: u32,
    older: *const c_void,
    unused: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut DLTensor) -> c_int>,
    stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

impl Exchange {
    fn of(array: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        static BY_TYPE: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let (py, class) = (array.py(), array.get_type());
        let known = BY_TYPE.get_or_init(py, || PyDict::new(py).unbind()).bind(py);
        let address = match known.get_item(&class)? {
            Some(address) => address.extract()?,
            None => {
                let capsule = class
                    .getattr_opt("__dlpack_c_exchange_api__")?
                    .and_then(|found| found.cast_into::<PyCapsule>().ok());
                let table = capsule.and_then(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok());
                let address = table.map_or(0, |table| table.as_ptr() as usize);
                known.set_item(class, address).map(|()| address)?
            }
        };
        let table = address as *const Self;
        // SAFETY: a table lasts as long as the process, and every version of it starts with its number.
        Ok(unsafe { (!table.is_null() && (*table).major == 1).then(|| &*table) })
    }
}

/// An array as it is now, and what keeps its memory.
pub struct View {
    tensor: DLTensor,
    /// From the last axis to the first.
    axes: SmallVec<[(u64, i64); 6]>,
    pub dtype: Scalar,
    pub is_writable: bool,
    exchange: Option<&'static Exchange>,
    pub owner: Py<PyAny>,
}

fn unfit<T>(cause: &'static str) -> Outcome<T> {
    Err(Unfit::new_err(cause).into())
}

/// The tensor of `__dlpack__`, its flags, and the capsule, which frees it.
fn lent<'py>(array: &Bound<'py, PyAny>) -> PyResult<(DLTensor, u64, Bound<'py, PyAny>)> {
    static VERSION: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let (py, method) = (array.py(), intern!(array.py(), "__dlpack__"));
    let version =
        VERSION.get_or_try_init(py, || [(intern!(py, "max_version"), (1, 0))].into_py_dict(py).map(Bound::unbind))?;
    let lent = match array.call_method(method, (), Some(version.bind(py))) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => array.call_method0(method),
        lent => lent,
    }?;
    let capsule = lent.cast::<PyCapsule>()?;
    // SAFETY: a capsule's name says what it holds.
    unsafe {
        if capsule.is_valid_checked(Some(c"dltensor")) {
            return Ok((
                capsule.pointer_checked(Some(c"dltensor"))?.cast::<DLManagedTensor>().as_ref().dl_tensor,
                0,
                lent,
            ));
        }
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<DLManagedTensorVersioned>().as_ptr();
        if (*managed).major != 1 {
            return Err(PyTypeError::new_err("the array is not of DLPack 1"));
        }
        Ok(((*managed).dl_tensor, (*managed).flags, lent))
    }
}

impl View {
    /// That of an array, or of a tuple of contiguous bytes, the dtype that they hold, and its shape.
    pub fn of(array: &Bound<'_, PyAny>) -> Outcome<Self> {
        if let Ok(parts) = array.cast_exact::<PyTuple>() {
            let Ok((bytes, dtype, shape)) = parts.extract::<(Bound<'_, PyAny>, String, Vec<u64>)>() else {
                return unfit("it is a tuple");
            };
            return Self::of(&bytes)?.holding(dtype.parse::<DType>()?.scalar(), &shape);
        }
        let exchange = Exchange::of(array)?;
        let described = match exchange.and_then(|exchange| exchange.describe) {
            Some(describe) => {
                let mut tensor = MaybeUninit::uninit();
                // SAFETY: the function is that of the array's type. It fills the tensor, or else raises.
                match unsafe { describe(array.as_ptr(), tensor.as_mut_ptr()) } {
                    // SAFETY: it has been filled.
                    0 => Ok((unsafe { tensor.assume_init() }, 0, array.clone())),
                    _ => Err(PyErr::fetch(array.py())),
                }
            }
            None => lent(array),
        };
        let (tensor, flags, owner) = described.map_err(|cause| Unfit::new_err(cause.to_string()))?;
        let Some(dtype) = tensor.dtype.scalar() else { return unfit("programs lack its dtype") };
        // SAFETY: its library has just described it, and no Python code has run since.
        let axes = unsafe { tensor.axes_backward() }?.collect();
        let is_writable = flags & (dlpack::READ_ONLY | dlpack::IS_COPIED) == 0;
        Ok(Self { tensor, axes, dtype, is_writable, exchange, owner: owner.unbind() })
    }

    /// Like [`View::of`], for an array of which nothing is known. PyTorch may keep a negation apart from the elements.
    pub fn of_any(array: &Bound<'_, PyAny>) -> Outcome<Self> {
        let view = Self::of(array)?;
        let test = view.exchange.map(|_| array.getattr_opt(intern!(array.py(), "is_neg"))).transpose()?.flatten();
        if test.map_or(Ok(false), |test| test.call0()?.is_truthy())? { unfit("it is negated") } else { Ok(view) }
    }

    fn holding(self, dtype: Scalar, shape: &[u64]) -> Outcome<Self> {
        let dense =
            |stride: &mut i64, &size: &u64| Some((size, std::mem::replace(stride, stride.saturating_mul(size as i64))));
        let (bytes, view) =
            (self.bytes(false), Self { axes: shape.iter().rev().scan(1, dense).collect(), dtype, ..self });
        if bytes.is_none() || bytes != view.bytes(false) {
            return refuse(format!("the bytes are not those of {dtype}{shape:?}"));
        }
        Ok(view)
    }

    pub fn shape(&self) -> SmallVec<[u64; 6]> {
        self.axes.iter().rev().map(|&(size, _)| size).collect()
    }

    pub fn strides(&self) -> impl Iterator<Item = i64> {
        self.axes.iter().rev().map(|&(_, stride)| stride)
    }

    pub fn place(&self) -> DLDevice {
        self.tensor.device
    }

    pub fn address(&self) -> u64 {
        (self.tensor.data as u64).wrapping_add(self.tensor.byte_offset)
    }

    /// From its first element to its last, which `may_stride` or must lie row by row with no gaps.
    fn bytes(&self, may_stride: bool) -> Option<usize> {
        let reach = |last: u64, &(size, stride): &(u64, i64)| {
            last.checked_add((size - 1).checked_mul(stride.try_into().ok()?)?)
        };
        let size = match dlpack::compact_size(self.axes.iter().copied()) {
            None if may_stride => self.axes.iter().try_fold(1, reach),
            compact => compact,
        };
        usize::try_from(size?).ok()?.checked_mul(self.dtype.bytes())
    }

    pub fn span(&self, device: &Device, may_stride: bool) -> Outcome<Foreign> {
        let Some(bytes) = self.bytes(may_stride) else { return unfit("it is not contiguous") };
        let span = self.tensor.span(device, bytes)?;
        if span.handle.is_multiple_of(self.dtype.bytes() as u64) { Ok(span) } else { unfit("it is not aligned") }
    }

    pub fn has_stream(&self) -> bool {
        self.exchange.is_some_and(|exchange| exchange.stream.is_some())
    }

    /// The stream that its library now works on, if that says.
    pub fn stream(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        let (DLDevice { device_type, device_id }, mut stream) = (self.place(), std::ptr::null_mut());
        let Some(ask) = self.exchange.and_then(|exchange| exchange.stream) else { return Ok(None) };
        // SAFETY: it only writes the stream, or else raises.
        match unsafe { ask(device_type, device_id, &mut stream) } {
            0 => Ok(Some(stream as u64)),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// Bytes that differ where the numbers among the values do, or the dtypes, devices, shapes or strides of the arrays.
#[pyfunction]
pub fn signature<'py>(values: &Bound<'py, PyList>) -> Outcome<Bound<'py, PyBytes>> {
    let mut words: Vec<i64> = Vec::with_capacity(values.len() * 12);
    for value in values {
        if value.is_instance_of::<PyInt>() {
            words.extend([-1, value.extract()?]);
        } else if value.is_instance_of::<PyFloat>() {
            words.extend([-2, value.extract::<f64>()?.to_bits() as i64]);
        } else {
            let view = View::of(&value)?;
            let DLDevice { device_type, device_id } = view.place();
            words.push(
                (view.axes.len() as i64) << 48
                    | (view.dtype as i64) << 32
                    | i64::from(device_type) << 16
                    | i64::from(device_id as u16),
            );
            words.extend(view.axes.iter().flat_map(|&(size, stride)| [size as i64, stride]));
        }
    }
    let fill = |bytes: &mut [u8]| {
        bytes.chunks_exact_mut(8).zip(&words).for_each(|(bytes, word)| bytes.copy_from_slice(&word.to_ne_bytes()));
        Ok(())
    };
    Ok(PyBytes::new_with(values.py(), words.len() * 8, fill)?)
}
