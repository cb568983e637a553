//! Binding DLPack tensors. The layouts here are those of DLPack 1.

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use uopc::uop::{Role, Scalar};
use uopc::{Error, ErrorKind, Result};

use crate::boundary::{UopcStatus, guard, invalid, required, start_of, text};
use crate::instance::UopcInstance;
use crate::memory::Foreign;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
pub struct DLManagedTensor {
    tensor: DLTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

#[repr(C)]
pub struct DLManagedTensorVersioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    flags: u64,
    tensor: DLTensor,
}

/// Calls a tensor's deleter when it is dropped.
struct Owner<T>(NonNull<T>, Option<unsafe extern "C" fn(*mut T)>);

// SAFETY: DLPack lets any thread call a deleter, and nothing else is done with the pointer.
unsafe impl<T> Send for Owner<T> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<T> Sync for Owner<T> {}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: the tensor was handed over, and this is its last use.
            unsafe { deleter(self.0.as_ptr()) }
        }
    }
}

fn type_code(dtype: Scalar) -> u8 {
    match dtype {
        Scalar::Bool => 6,
        Scalar::BF16 => 4,
        Scalar::F8E4M3 => 10,
        Scalar::F8E5M2 => 12,
        _ if dtype.is_float() => 2,
        _ => dtype.is_unsigned().into(),
    }
}

impl DLTensor {
    /// The number of its elements, which must lie row by row with no gaps.
    ///
    /// # Safety
    ///
    /// Its shape and strides are null, or have `rank` members.
    unsafe fn compact_size(&self) -> Result<usize> {
        if self.rank < 0 || (self.rank > 0 && self.shape.is_null()) {
            return Err(invalid("the tensor has no shape"));
        }
        let (mut size, mut is_compact) = (1usize, true);
        for axis in (0..self.rank as usize).rev() {
            // SAFETY: the axis is below the rank.
            let (side, stride) =
                unsafe { (*self.shape.add(axis), (!self.strides.is_null()).then(|| *self.strides.add(axis))) };
            is_compact &= side == 1 || stride.is_none_or(|stride| stride == size as i64);
            size = size.saturating_mul(side.try_into().map_err(|_| invalid("the tensor has a negative size"))?);
        }
        let scattered = || Error::new(ErrorKind::Binding, "the tensor is not contiguous in row-major order");
        (is_compact || size == 0).then_some(size).ok_or_else(scattered)
    }

    /// # Safety
    ///
    /// It is a valid tensor, and its memory lasts until the owner is dropped.
    unsafe fn bind<T: 'static>(
        self,
        instance: &mut UopcInstance,
        name: &str,
        owner: Owner<T>,
        flags: u64,
    ) -> Result<()> {
        let (port, device) = (instance.program.interface.buffer(name)?, instance.program.device.name());
        let refuse = |cause: String| Err(Error::new(ErrorKind::Binding, format!("{name:?}: {cause}")));
        let Self { type_code: code, bits, lanes, device_type, byte_offset, .. } = self;
        if (code, u32::from(bits), lanes) != (type_code(port.dtype), port.dtype.bits(), 1) {
            return refuse(format!(
                "it holds {}, but the tensor has type code {code}, {bits} bits and {lanes} lanes",
                port.dtype
            ));
        }
        let is_written = matches!(port.decl.role, Role::Output | Role::State);
        if is_written && flags & READ_ONLY != 0 {
            return refuse("the tensor is read-only".into());
        }
        if is_written && flags & IS_COPIED != 0 {
            return refuse("the tensor is a copy, so its producer would never see what is written".into());
        }
        // SAFETY: the caller vouches for the tensor.
        let bytes = unsafe { self.compact_size() }
            .map_err(|error| error.context(format!("{name:?}")))?
            .saturating_mul(port.dtype.bytes());
        let (backend, number) =
            device.split_once(':').map_or((device, 0), |(backend, variant)| (backend, variant.parse().unwrap_or(0)));
        let (is_on_host, offset) = match (device_type, backend) {
            // Plain memory, and memory that CUDA or ROCm has pinned.
            (1 | 3 | 11, _) => (true, byte_offset),
            (2, "cuda") | (10, "hip") if self.device_id == number => (false, byte_offset),
            (4, "opencl") if byte_offset == 0 => (false, 0),
            _ => {
                return refuse(format!(
                    "device {device} cannot use a tensor of device type {device_type} at offset {byte_offset}"
                ));
            }
        };
        let handle = (start_of(self.data, bytes)? as u64).wrapping_add(offset);
        // SAFETY: the owner keeps the memory.
        unsafe { instance.bind(name, Foreign { handle, bytes, is_on_host, _owner: owner }) }
    }
}

/// Uses a contiguous DLPack tensor for a buffer, without a copy. Its dtype and its number of elements must fit.
///
/// uopc owns the tensor from now on, also if this fails, and calls its deleter when no replay needs it any more.
///
/// For CUDA and ROCm, uopc's stream in DLPack's sense is the legacy default stream, so export the tensor with no
/// `stream`. A replay waits for the work that is on that stream when it starts, and later work there waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_bind_dlpack(
    instance: Option<&mut UopcInstance>,
    name: *const c_char,
    tensor: *mut DLManagedTensor,
) -> UopcStatus {
    // SAFETY: the caller passes a valid string, and hands over a valid tensor.
    guard(|| unsafe {
        let managed = required(NonNull::new(tensor), "tensor")?;
        let owner = Owner(managed, (*tensor).deleter);
        (*tensor).tensor.bind(required(instance, "instance")?, text(name, "name")?, owner, 0)
    })
}

/// Like `uopc_bind_dlpack`, for a tensor of DLPack 1. One that is read-only or a copy cannot be an output or state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_bind_dlpack_versioned(
    instance: Option<&mut UopcInstance>,
    name: *const c_char,
    tensor: *mut DLManagedTensorVersioned,
) -> UopcStatus {
    // SAFETY: the caller passes a valid string, and hands over a valid tensor. Every version has its deleter here.
    guard(|| unsafe {
        let managed = required(NonNull::new(tensor), "tensor")?;
        let (owner, major) = (Owner(managed, (*tensor).deleter), (*tensor).major);
        if major != 1 {
            return Err(Error::new(ErrorKind::Unsupported, format!("the tensor is of DLPack {major}, not 1")));
        }
        (*tensor).tensor.bind(required(instance, "instance")?, text(name, "name")?, owner, (*tensor).flags)
    })
}
