//! The descriptions of buffers that a kernel hands to the copy engine.
#![allow(unsafe_code)]

use std::fmt;

use super::api::{Api, Status, TensorMap, checked};

/// A buffer as matrices of lines, from which boxes of 128 bytes by some lines are copied, swizzled for the matrix units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MapShape {
    /// Its position among the kernel's arguments.
    pub param: usize,
    /// A line's length in chunks of 16 bytes, the number of lines, and the chunks at which a matrix may start.
    pub extents: [u64; 3],
    /// The bytes from one line to the next.
    pub pitch: u64,
    /// Those of a box.
    pub lines: u64,
}

impl MapShape {
    /// Reads what is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u64> = text.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let &[param, length, count, starts, pitch, lines] = &numbers[..] else { return None };
        Some(Self { param: param as usize, extents: [length, count, starts], pitch, lines })
    }

    /// The map of the buffer at this address, which is a multiple of 16.
    pub(super) fn encode(&self, api: &Api, address: u64) -> Result<TensorMap, Status> {
        const OF_BYTES: u32 = 0;
        const NOT_INTERLEAVED: u32 = 0;
        const SWIZZLE_128: u32 = 3;
        const NO_WIDER_FETCH: u32 = 0;
        const ZEROS_OUTSIDE: u32 = 0;
        let (mut map, [length, count, starts]) = (TensorMap::default(), self.extents);
        let (extents, strides, sides) = ([16 * length, count, starts], [self.pitch, 16], [128, self.lines as u32, 1]);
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
}

impl fmt::Display for MapShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { param, extents: [length, count, starts], pitch, lines } = self;
        write!(f, "{param} {length} {count} {starts} {pitch} {lines}")
    }
}
