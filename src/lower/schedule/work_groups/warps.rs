//! What a GPU has beyond plain work groups.

/// Says that a target's items run in warps of 32, and that its renderer keeps a local in registers where each element
/// belongs to one item: where every index is `item * width + constant`. Reading at `item ^ mask` instead, with a mask
/// below 32, is then a shuffle. Such locals count towards [`crate::lower::Target::local_bytes`], but take no shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Warps {
    pub(super) multiprocessors: u64,
    pub(super) shared_bytes: u64,
    pub(crate) has_matrix_units: bool,
}

impl Warps {
    /// A device with this many multiprocessors, where a group's items may share this many bytes.
    pub fn new(multiprocessors: u64, shared_bytes: u64) -> Self {
        Self { multiprocessors: multiprocessors.max(1), shared_bytes, has_matrix_units: false }
    }

    /// Its renderer runs nests of [`crate::uop::AxisKind::Matrix`] axes, over rows, columns and a summed depth, that
    /// multiply `f16` or `bf16` into `f32`, or bytes into `i32`.
    ///
    /// Each warp has 16 rows of the results. In every 8 of their columns, item `4 * (row % 8) + column % 8 / 2` has two
    /// neighbours of a row and then two of the row 8 below. The left factor may be held like that too. Otherwise a
    /// factor is a *panel* of lines, along the depth or for halves also across it. A panel holds the first 128 bytes of
    /// every line, then the next; among those, the 16 bytes of number `n` stand at `n ^ line % 8`.
    #[must_use]
    pub fn with_matrix_units(self) -> Self {
        Self { has_matrix_units: true, ..self }
    }
}
