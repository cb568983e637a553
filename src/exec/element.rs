//! The Rust types that buffers are read and written as.
#![allow(unsafe_code)]

use crate::error::{Error, ErrorKind, Result};
use crate::uop::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type with the layout of a dtype. `i64` also stands for `index`, and `u8` for the bits of fp8.
pub trait Element: Copy + Default + sealed::Sealed {
    /// That dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool: BOOL, i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);
elements!(half::f16: F16, half::bf16: BF16, f32: F32, f64: F64);

pub(super) fn same_layout(a: DType, b: DType) -> bool {
    a == b || [a, b].iter().all(|dtype| [DType::I64, DType::INDEX].contains(dtype))
}

pub(crate) fn as_bytes<T: Element>(elements: &[T]) -> &[u8] {
    // SAFETY: no element type has padding.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}

/// Makes every byte that is not 0 a 1.
pub(super) fn normalise_bools(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
}

/// `count` elements whose bytes `fill` gives.
pub(crate) fn collect<T: Element>(count: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Vec<T>> {
    let mut elements = Vec::<T>::new();
    elements.try_reserve_exact(count).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, format!("out of memory: cannot allocate {count} elements of {}", T::DTYPE))
    })?;
    // SAFETY: the room is reserved, and is zeroed before a slice is made of it.
    let bytes = unsafe {
        elements.as_mut_ptr().write_bytes(0, count);
        std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), count * size_of::<T>())
    };
    fill(bytes)?;
    if T::DTYPE == DType::BOOL {
        normalise_bools(bytes);
    }
    // SAFETY: every pattern of bits is a value of every element type but `bool`, whose bytes are 0 or 1 by now.
    unsafe { elements.set_len(count) };
    Ok(elements)
}
