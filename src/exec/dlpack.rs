//! The tensors of DLPack 1, by which array libraries lend each other memory. Names and layouts are those of `dlpack.h`.
#![allow(unsafe_code, missing_docs)]

use std::ffi::c_void;

use super::{Device, Foreign};
use crate::error::{Result, bail, ensure};
use crate::uop::Scalar;

/// A flag: the consumer must not write the tensor.
pub const READ_ONLY: u64 = 1;
/// A flag: the producer has made a copy for the consumer.
pub const IS_COPIED: u64 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDevice {
    pub device_type: i32,
    pub device_id: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device: DLDevice,
    pub ndim: i32,
    pub dtype: DLDataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    pub dl_tensor: DLTensor,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    pub major: u32,
    pub minor: u32,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    pub flags: u64,
    pub dl_tensor: DLTensor,
}

const OPENCL: i32 = 4;

impl DLDevice {
    /// The host's plain memory.
    pub const CPU: Self = Self { device_type: 1, device_id: 0 };

    /// Where a device's buffers lie, if DLPack has a name for that.
    pub fn of(device: &Device) -> Option<Self> {
        let (backend, variant) = device.name().split_once(':').unwrap_or((device.name(), ""));
        let device_type = match backend {
            _ if device.description().queues.host_memory => return Some(Self::CPU),
            "cuda" => 2,
            "opencl" => OPENCL,
            "hip" => 10,
            _ => return None,
        };
        Some(Self { device_type, device_id: variant.parse().unwrap_or(0) })
    }

    /// Whether it is plain memory, or memory that CUDA or ROCm has pinned.
    pub fn is_host(self) -> bool {
        matches!(self.device_type, 1 | 3 | 11)
    }
}

impl DLDataType {
    /// That of a dtype.
    pub fn of(dtype: Scalar) -> Self {
        let code = match dtype {
            Scalar::Bool => 6,
            Scalar::BF16 => 4,
            Scalar::F8E4M3 => 10,
            Scalar::F8E5M2 => 12,
            _ if dtype.is_float() => 2,
            _ => dtype.is_unsigned().into(),
        };
        Self { code, bits: dtype.bits() as u8, lanes: 1 }
    }

    /// The dtype that it names, if programs have that.
    pub fn scalar(self) -> Option<Scalar> {
        Scalar::ALL
            .iter()
            .copied()
            .find(|&dtype| !matches!(dtype, Scalar::Void | Scalar::Index) && Self::of(dtype) == self)
    }
}

impl DLTensor {
    /// The size and the stride of each axis, in elements, from the last axis to the first.
    ///
    /// # Safety
    ///
    /// Its shape and strides are null, or have `ndim` members while the result lasts.
    pub unsafe fn axes_backward(&self) -> Result<impl Iterator<Item = (u64, i64)> + Clone> {
        ensure!(self.ndim == 0 || (self.ndim > 0 && !self.shape.is_null()), Invalid, "the tensor has no shape");
        let [shape, strides] = [self.shape, self.strides].map(|list| match list.is_null() {
            true => &[],
            // SAFETY: the caller vouches for the members.
            false => unsafe { std::slice::from_raw_parts(list, self.ndim as usize) },
        });
        ensure!(shape.iter().all(|&size| size >= 0), Invalid, "the tensor has a negative size");
        Ok((0..shape.len()).rev().scan(1i64, move |dense, axis| {
            let stride = std::mem::replace(dense, dense.saturating_mul(shape[axis]));
            Some((shape[axis] as u64, strides.get(axis).copied().unwrap_or(stride)))
        }))
    }

    /// So many of its bytes, if they lie on the host or on this device.
    pub fn span(&self, device: &Device, bytes: usize) -> Result<Foreign> {
        let (DLDevice { device_type, device_id }, offset) = (self.device, self.byte_offset);
        let is_own = match DLDevice::of(device) {
            Some(own) if own.device_type == OPENCL => device_type == OPENCL && offset == 0,
            own => own == Some(self.device),
        };
        if !is_own && !self.device.is_host() {
            let name = device.name();
            bail!(
                Binding,
                "device {name} cannot use a tensor of device type {device_type}, number {device_id}, at offset {offset}"
            );
        }
        ensure!(bytes <= isize::MAX as usize, Invalid, "no memory has {bytes} bytes");
        ensure!(bytes == 0 || !self.data.is_null(), Invalid, "`data` is null");
        let handle = if bytes == 0 { align_of::<u64>() as u64 } else { (self.data as u64).wrapping_add(offset) };
        Ok(Foreign { handle, bytes, is_on_host: self.device.is_host() })
    }
}

/// The number of elements in these [axes](DLTensor::axes_backward), if they lie row by row with no gaps.
pub fn compact_size(axes_backward: impl Iterator<Item = (u64, i64)>) -> Option<u64> {
    let (size, is_compact) = axes_backward.fold((1u64, true), |(size, is_compact), (side, stride)| {
        (size.saturating_mul(side), is_compact && (side == 1 || stride == size as i64))
    });
    (is_compact || size == 0).then_some(size)
}
