//! Cuts a `tile.mma` into a target's matrix instructions, from the description of one.

use crate::lower::MatrixUnit;
use crate::uop::{Graph, Id, Layout, Scalar, Space};

/// A row and a column. Those of a factor are its own index and the depth.
type Point = [u64; 2];

/// Which elements of a matrix each item of a warp holds. A bit that adds nothing makes copies.
#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    /// What each bit of an item's number adds to the row and the column of its elements.
    pub items: &'static [Point],
    /// The same for an element's number among the item's own.
    pub elements: &'static [Point],
}

/// An instruction with which a warp adds the sum of `left[m, k] * right[n, k]` to `sums[m, n]`.
///
/// An index may have any bits, as long as the two operands that share it agree on which stands for which of the hardware's.
#[derive(Clone, Copy, Debug)]
pub struct MatrixInstruction {
    /// Of `f32`.
    pub sums: Fragment,
    /// With the depth as its columns.
    pub left: Fragment,
    /// So too.
    pub right: Fragment,
}

/// A `tile.mma` as instructions. Each fragment is the positions of the first item's elements in a tile.
#[derive(Debug)]
#[non_exhaustive]
pub struct Product {
    /// What each bit of an item's number flips in those, for the results and the two factors. In registers a position is
    /// `(holder ^ item) * size + index`, so nothing is flipped where items hold their own.
    pub flips: [Vec<u64>; 3],
    /// Those for one right fragment stand together, in the order of the left ones.
    pub sums: Vec<Vec<u64>>,
    /// For each step along the depth, the left and the right fragments. Each of those meets each of these.
    pub steps: Vec<[Vec<Vec<u64>>; 2]>,
}

impl Product {
    /// The bits in which the items' positions in a tile differ. The others can be added as an offset.
    pub fn moving(&self, tile: usize) -> u64 {
        self.flips[tile].iter().fold(0, |all, flip| all | flip)
    }
}

fn sum(bases: &[Point], number: u64) -> Point {
    [0, 1].map(|axis| bases.iter().zip(0..).map(|(base, bit)| base[axis] * (number >> bit & 1)).sum())
}

impl Fragment {
    /// The rows and columns of an item's elements.
    pub fn points(&self, item: u64) -> impl Iterator<Item = Point> {
        let [row, column] = sum(self.items, item);
        (0..1 << self.elements.len()).map(|own| sum(self.elements, own)).map(move |own| [row + own[0], column + own[1]])
    }

    /// The bits of a row (axis 0) or a column that it spans.
    fn bits(&self, axis: usize) -> u64 {
        self.items.iter().chain(self.elements).fold(0, |all, base| all | base[axis])
    }
}

impl MatrixInstruction {
    /// The unit on which a warp has this many rows of results. With more, each right fragment serves more instructions.
    pub fn unit(&self, factors: &[Scalar], rows: u64) -> MatrixUnit {
        let stacked = (0..rows.ilog2()).map(|bit| [1 << bit, 0]).filter(|base| self.sums.bits(0) & base[0] == 0);
        let bases = [self.sums.elements, &stacked.collect::<Vec<_>>(), self.sums.items].concat();
        let side = |axis: usize| -> Vec<u32> {
            (0..).map_while(|bit| bases.iter().position(|base| base[axis] == 1 << bit)).map(|at| 1 << at).collect()
        };
        let (block, holders) = (Layout::new(&side(0), &side(1), &[]), 1 << self.sums.items.len());
        MatrixUnit { factors: factors.into(), block, holders, ..MatrixUnit::default() }
    }

    /// Cuts a node whose first sources are the tiles of a product on such a [unit](Self::unit).
    pub fn product(&self, graph: &Graph, node: Id) -> Option<Product> {
        let (tiles, fragments) = (graph.sources(node).first_chunk::<3>()?, [self.sums, self.left, self.right]);
        let layouts = [graph.layout(tiles[0])?, graph.layout(tiles[1])?, graph.layout(tiles[2])?];
        let sizes =
            tiles.map(|tile| (graph.space(tile) == Some(Space::Registers)).then(|| graph.size(graph.storage(tile))));
        let size = sizes[0]?;
        // Each warp has rows of its own, and all columns.
        let warp_bits = self.sums.items.len() as u32..(layouts[0].span() / size).ilog2();
        let warps: Vec<Point> = warp_bits.map(|bit| layouts[0].coordinates((size << bit) as u32)).collect();
        let flips = [0, 1, 2].map(|at| {
            let bases = fragments[at].items.iter().chain(warps.iter().filter(|_| at < 2)).zip(0..);
            let flip = |(base, bit): (&Point, u32)| {
                layouts[at].position(base[0], base[1]) ^ sizes[at].map_or(0, |size| size << bit)
            };
            bases.map(flip).collect()
        });
        let starts = |count: u64, spanned: u64| (0..count).filter(move |start| start & spanned == 0);
        let rows = || starts(layouts[0].sides()[0], warps.iter().fold(self.sums.bits(0), |all, base| all | base[0]));
        let columns = || starts(layouts[0].sides()[1], self.sums.bits(1));
        let fragment = |at: usize, [row, column]: Point| -> Vec<u64> {
            let flip = graph.const_bits(graph.sources(tiles[at])[2]).unwrap_or(0);
            fragments[at].points(0).map(|own| flip ^ layouts[at].position(row + own[0], column + own[1])).collect()
        };
        let sums = columns().flat_map(|column| rows().map(move |row| fragment(0, [row, column]))).collect();
        let step = |deep: u64| {
            [
                rows().map(|row| fragment(1, [row, deep])).collect(),
                columns().map(|own| fragment(2, [own, deep])).collect(),
            ]
        };
        Some(Product { flips, sums, steps: starts(layouts[1].sides()[1], self.left.bits(1)).map(step).collect() })
    }
}
