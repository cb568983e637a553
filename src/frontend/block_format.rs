//! The formats in which GGML keeps quantised weights.

use std::fmt;

/// A layout of quantised weights: each row of a matrix is a run of blocks, with a fixed number of elements in a fixed
/// number of bytes.
///
/// Those with a constant here are the ones that [`Tensor::unpack`](super::Tensor::unpack) knows. A file may have others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockFormat {
    name: &'static str,
    elements: u64,
    bytes: u64,
}

impl BlockFormat {
    /// 32 elements of 4 bits, and a scale.
    pub const Q4_0: Self = Self::new("Q4_0", 32, 18);
    /// 32 elements of 4 bits, a scale and an offset.
    pub const Q4_1: Self = Self::new("Q4_1", 32, 20);
    /// 32 elements of 5 bits, and a scale.
    pub const Q5_0: Self = Self::new("Q5_0", 32, 22);
    /// 32 elements of 5 bits, a scale and an offset.
    pub const Q5_1: Self = Self::new("Q5_1", 32, 24);
    /// 32 elements of 8 bits, and a scale.
    pub const Q8_0: Self = Self::new("Q8_0", 32, 34);
    /// 256 elements of 4 bits, with a scale and an offset for each 32.
    pub const Q4_K: Self = Self::new("Q4_K", 256, 144);
    /// 256 elements of 5 bits, with a scale and an offset for each 32.
    pub const Q5_K: Self = Self::new("Q5_K", 256, 176);
    /// 256 elements of 6 bits, with a scale for each 16.
    pub const Q6_K: Self = Self::new("Q6_K", 256, 210);

    pub(super) const fn new(name: &'static str, elements: u64, bytes: u64) -> Self {
        Self { name, elements, bytes }
    }

    /// The elements in a block.
    pub const fn elements(self) -> u64 {
        self.elements
    }

    /// The bytes of a block.
    pub const fn bytes(self) -> u64 {
        self.bytes
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
