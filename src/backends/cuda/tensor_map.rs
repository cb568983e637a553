//! The descriptions of buffers that a kernel hands to the copy engine.
#![allow(unsafe_code)]

use super::api::{Api, Status, TensorMap, checked};
use crate::uop;

/// The map of the buffer at this address, which is a multiple of 16. Its boxes are swizzled for the tensor cores.
pub(super) fn encode(shape: &uop::TensorMap, api: &Api, address: u64) -> Result<TensorMap, Status> {
    const OF_BYTES: u32 = 0;
    const NOT_INTERLEAVED: u32 = 0;
    const SWIZZLE_128: u32 = 3;
    const NO_WIDER_FETCH: u32 = 0;
    const ZEROS_OUTSIDE: u32 = 0;
    let (mut map, [length, count, starts]) = (TensorMap::default(), shape.extents);
    let (extents, strides, sides) = ([16 * length, count, starts], [shape.pitch, 16], [128, shape.lines as u32, 1]);
    // SAFETY: it only writes the map, and the arrays are those of three axes.
    checked(unsafe {
        (api.encode_map)(
            &mut map,
            OF_BYTES,
            3,
            address,
            &extents,
            &strides,
            &sides,
            &[1; 3],
            NOT_INTERLEAVED,
            SWIZZLE_128,
            NO_WIDER_FETCH,
            ZEROS_OUTSIDE,
        )
    })?;
    Ok(map)
}
