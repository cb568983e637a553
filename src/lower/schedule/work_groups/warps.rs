//! What a GPU has beyond plain work groups.

use crate::uop::{Layout, Scalar};

/// Says that a target's items run in warps. Its schedules then keep what belongs to one item in
/// [`crate::uop::Space::Registers`] and fold it with shuffles. Such locals count towards
/// [`crate::lower::Target::local_bytes`], but take no shared memory.
#[derive(Clone, Debug)]
pub struct Warps {
    pub(crate) multiprocessors: u64,
    pub(crate) shared_bytes: u64,
    pub(crate) matrix_unit: Option<MatrixUnit>,
}

impl Warps {
    /// The items in a warp.
    pub const ITEMS: u64 = 32;

    /// A device with this many multiprocessors, where a group's items may share this many bytes.
    pub fn new(multiprocessors: u64, shared_bytes: u64) -> Self {
        Self { multiprocessors: multiprocessors.max(1), shared_bytes, matrix_unit: None }
    }

    /// It has the default [`MatrixUnit`].
    #[must_use]
    pub fn with_matrix_units(self) -> Self {
        self.with_matrix_unit(MatrixUnit::default())
    }

    /// It has these tensor cores. Its schedules then use `tile.mma` for products and attention.
    #[must_use]
    pub fn with_matrix_unit(self, unit: MatrixUnit) -> Self {
        Self { matrix_unit: Some(unit), ..self }
    }
}

/// The dtypes and the layouts in which a target runs `tile.mma`. One in any other is rewritten as loops.
///
/// The results are [fragments](Self::fragments) in registers. A factor is a [panel](Self::panel) in shared memory, whose
/// lines run along the depth. Halves may also have their lines across it, and on the left they may be fragments.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MatrixUnit {
    /// The dtypes of its factors.
    pub factors: Vec<Scalar>,
    /// How one block of results is held.
    pub block: Layout,
    /// The items that hold it: a warp, or two that the hardware runs as one, and that shuffles then reach across.
    pub holders: u64,
    /// The bytes along the depth that one instruction takes.
    pub depth_bytes: u64,
    /// The bytes in a line of a panel; at most 128.
    pub line_bytes: u64,
}

/// Blocks of 16 by 8, of which each item has two neighbours in a row and the two that lie 8 rows below.
impl Default for MatrixUnit {
    fn default() -> Self {
        let factors = vec![Scalar::F16, Scalar::BF16, Scalar::F32, Scalar::I8, Scalar::U8];
        let block = Layout::new(&[16, 32, 64, 2], &[1, 4, 8], &[]);
        Self { factors, block, holders: Warps::ITEMS, depth_bytes: 32, line_bytes: 128 }
    }
}

impl MatrixUnit {
    /// The items of a group that has this many rows of results.
    pub fn items(&self, rows: u64) -> u64 {
        rows / self.block.sides()[0] * self.holders
    }

    /// Whether a group can have results of these sides.
    pub fn takes(&self, [rows, columns]: [u64; 2]) -> bool {
        [64, 128, 256].contains(&rows)
            && (16..=256).contains(&columns)
            && columns.is_multiple_of(16)
            && rows * columns <= 1 << 15
    }

    /// The layout of a group's results. Each warp has one row of blocks.
    pub fn fragments(&self, sides: [u64; 2]) -> Layout {
        let [rows, columns] = sides.map(u64::next_power_of_two);
        let ([block_rows, block_columns], own) = (self.block.sides(), (self.block.span() / self.holders).max(1) as u32);
        let blocks = (columns / block_columns).max(1) as u32;
        let spread = |bases: &[u32], first: u32, count: u32| {
            let moved = bases.iter().map(|&base| if base < own { base } else { base * blocks });
            moved.chain((0..count.max(1).ilog2()).map(|bit| first << bit)).collect::<Vec<u32>>()
        };
        let rows = spread(&self.block.rows, self.holders as u32 * own * blocks, (rows / block_rows) as u32);
        Layout::new(&rows, &spread(&self.block.columns, own, blocks), &[]).cut_to(sides)
    }

    /// The layout of some lines of elements of this many bytes, swizzled by runs of 16 bytes.
    pub fn panel(&self, sides: [u64; 2], bytes: u64) -> Layout {
        Layout::swizzled(sides.map(u64::next_power_of_two), self.line_bytes / bytes, 16 / bytes).cut_to(sides)
    }
}
