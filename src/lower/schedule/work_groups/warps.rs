//! What a GPU has beyond plain work groups.

/// Says that a target's items run in warps of 32, and that its renderer keeps a local in registers where each element
/// belongs to one item: where every index is `item * width + constant`. Reading at `item ^ mask` instead, with a mask
/// below 32, is then a shuffle. Such locals count towards [`crate::lower::Target::local_bytes`], but take no shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Warps {
    pub(crate) multiprocessors: u64,
    pub(crate) shared_bytes: u64,
    pub(crate) has_matrix_units: bool,
    /// From the user's options.
    pub(crate) allows_tf32: bool,
}

impl Warps {
    /// The bits of an `f32` that matrix units read.
    pub const TF32_BITS: u32 = 0xffff_e000;

    /// A device with this many multiprocessors, where a group's items may share this many bytes.
    pub fn new(multiprocessors: u64, shared_bytes: u64) -> Self {
        Self { multiprocessors: multiprocessors.max(1), shared_bytes, has_matrix_units: false, allows_tf32: false }
    }

    /// Its renderer runs nests of [`crate::uop::AxisKind::Matrix`] axes, over rows, columns and a summed depth, that
    /// multiply `f16` or `bf16` into `f32`, or bytes into `i32`. Under [`crate::lower::Options::with_tf32`] the factors may
    /// also be `f32`, of which the nest keeps [`Self::TF32_BITS`].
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
