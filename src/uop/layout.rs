//! Where the elements of a matrix lie: one algebra for swizzled panels and for fragments in registers.

use std::fmt;

use super::{DType, Graph, Id, Op};

/// A linear layout: each bit of a row's or a column's number flips some bits of the element's position.
///
/// In shared memory a position is an index. In registers it is `item * size + index`, where each item has `size`
/// elements. Both sides are powers of two, unless the layout is [cut](Self::cut_to).
///
/// ```
/// use uopc::uop::Layout;
///
/// // Lines of 64 halves, whose runs of 8 change places from one line to the next.
/// let panel = Layout::swizzled([16, 64], 64, 8);
/// assert_eq!((panel.position(0, 8), panel.position(1, 8)), (8, 64));
/// assert_eq!(Layout::row_major([16, 64]).position(1, 8), 72);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Layout {
    /// What each bit of the row flips, lowest bit first.
    pub rows: Vec<u32>,
    /// The same for the column.
    pub columns: Vec<u32>,
    /// Flipping any of these gives another position that holds the same element.
    pub copies: Vec<u32>,
    /// Its sides, if it has only the first of the rows and columns that the bits give. Each is more than half of those.
    pub first: Option<[u64; 2]>,
}

fn powers(first: u64, count: u64) -> impl Iterator<Item = u32> {
    (0..count.max(1).ilog2()).map(move |bit| (first << bit) as u32)
}

/// The exclusive or of the bases that the bits of `number` pick.
pub(crate) fn flipped(bases: &[u32], number: u64) -> u64 {
    bases.iter().zip(0..).fold(0, |all, (&base, bit)| all ^ (u64::from(base) * (number >> bit & 1)))
}

impl Layout {
    /// The one with these bases.
    pub fn new(rows: &[u32], columns: &[u32], copies: &[u32]) -> Self {
        Self { rows: rows.into(), columns: columns.into(), copies: copies.into(), first: None }
    }

    /// One row after another.
    pub fn row_major([rows, columns]: [u64; 2]) -> Self {
        Self::swizzled([rows, columns], columns, columns)
    }

    /// The first `line` columns of every row, then the next. Among those, run `n` of `run` columns stands at `n ^ row`,
    /// so that a column's elements lie in different banks.
    pub fn swizzled([rows, columns]: [u64; 2], line: u64, run: u64) -> Self {
        let flips = powers(run, line / run.max(1)).chain(std::iter::repeat(0));
        Self {
            rows: powers(line, rows).zip(flips).map(|(base, flip)| base | flip).collect(),
            columns: powers(1, line.min(columns)).chain(powers(rows * line, columns / line.max(1))).collect(),
            ..Self::default()
        }
    }

    /// With rows and columns exchanged.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            first: self.first.map(|[rows, columns]| [columns, rows]),
            ..self
        }
    }

    /// Its first rows and columns, which stay where they are.
    #[must_use]
    pub fn cut_to(mut self, sides: [u64; 2]) -> Self {
        for (bases, side) in [&mut self.rows, &mut self.columns].into_iter().zip(sides) {
            bases.truncate(side.next_power_of_two().ilog2() as usize);
        }
        Self { first: Some(sides).filter(|&sides| sides != self.whole_sides()), ..self }
    }

    /// The numbers of rows and of columns.
    pub fn sides(&self) -> [u64; 2] {
        self.first.unwrap_or(self.whole_sides())
    }

    /// The same before any cut.
    pub fn whole_sides(&self) -> [u64; 2] {
        [1 << self.rows.len(), 1 << self.columns.len()]
    }

    /// The position of an element's first copy.
    pub fn position(&self, row: u64, column: u64) -> u64 {
        flipped(&self.rows, row) ^ flipped(&self.columns, column)
    }

    /// All its bases.
    pub fn bases(&self) -> impl Iterator<Item = u32> {
        self.rows.iter().chain(&self.columns).chain(&self.copies).copied()
    }

    /// The power of two that every position is below.
    pub fn span(&self) -> u64 {
        (u64::from(self.bases().fold(0, |all, base| all | base)) + 1).next_power_of_two()
    }

    /// The row and the column whose position is the single bit `base`. A copy has those of the first element.
    pub fn coordinates(&self, base: u32) -> [u64; 2] {
        [&self.rows, &self.columns].map(|bases| bases.iter().position(|&own| own == base).map_or(0, |bit| 1 << bit))
    }

    /// Whether no two elements share a position.
    pub fn is_injective(&self) -> bool {
        let mut reduced: Vec<u32> = Vec::new();
        self.bases().all(|base| {
            let rest = reduced.iter().fold(base, |rest, &other| rest.min(rest ^ other));
            reduced.push(rest);
            rest != 0
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows {:?} columns {:?}", self.rows, self.columns)?;
        if !self.copies.is_empty() {
            write!(f, " copies {:?}", self.copies)?;
        }
        self.first.map_or(Ok(()), |[rows, columns]| write!(f, " first {rows} {columns}"))
    }
}

impl Graph {
    /// The exclusive or of the bases that the bits of some indices pick, as a sum of bit fields. An index is not
    /// negative, and has no more bits than bases.
    pub fn flipped(&mut self, inputs: &[(Id, &[u32])]) -> Id {
        // For each bit of the result, the inputs' bits that flip it.
        let flips = |bit: u32| -> Vec<(Id, u32)> {
            let bits = inputs.iter().flat_map(|&(input, bases)| bases.iter().zip(0..).map(move |own| (input, own)));
            bits.filter(|(_, (base, _))| *base >> bit & 1 == 1).map(|(input, (_, own))| (input, own)).collect()
        };
        let dtype = inputs.first().map_or(DType::INDEX, |&(input, _)| self.dtype(input));
        let (mut sum, mut low) = (self.constant(dtype, 0), 0);
        while low < u32::BITS {
            let first = flips(low);
            let goes_on = |bit: &u32| flips(*bit).into_iter().eq(first.iter().map(|&(id, own)| (id, own + bit - low)));
            let width = if first.is_empty() { 1 } else { (low..u32::BITS).take_while(goes_on).count() as u32 };
            let fields: Vec<Id> = first.iter().map(|&(input, own)| self.bit_field(input, own, width)).collect();
            if let Some(field) = fields.into_iter().reduce(|a, b| self.apply(Op::Xor, &[a, b])) {
                let field = self.apply_int(Op::Mul, field, 1u64 << low);
                sum = self.apply(Op::Add, &[field, sum]);
            }
            low += width;
        }
        sum
    }

    fn bit_field(&mut self, value: Id, low: u32, width: u32) -> Id {
        let high = if low == 0 { value } else { self.apply_int(Op::FloorDiv, value, 1u64 << low) };
        self.apply_int(Op::FloorMod, high, 1u64 << width)
    }

    /// The matrix that lies in this layout from element `start` of a local on.
    pub fn tile(&mut self, memory: Id, start: Id, layout: Layout) -> Id {
        let zero = self.constant(DType::INDEX, 0);
        self.apply_with(Op::Tile, &[memory, start, zero], super::Arg::Layout(layout.into()))
    }

    /// The layout of a `tile.view`.
    pub fn layout(&self, tile: Id) -> Option<&Layout> {
        if let super::Arg::Layout(layout) = self.arg(tile) { Some(layout) } else { None }
    }

    /// A tile's first rows and columns.
    pub(crate) fn cut_tile(&mut self, tile: Id, sides: [u64; 2]) -> Id {
        let Some(layout) = self.layout(tile).map(|layout| layout.clone().cut_to(sides)) else { return tile };
        self.apply_with(Op::Tile, &super::Sources::from_slice(self.sources(tile)), super::Arg::Layout(layout.into()))
    }

    /// One half of a tile's rows (axis 0) or of its columns (axis 1); `None` if it has only one. What is cut
    /// off is missing from the second half.
    pub fn half_tile(&mut self, tile: Id, axis: usize, is_second: bool) -> Option<Id> {
        let (layout, &[memory, start, flip]) = (self.layout(tile)?, self.sources(tile)) else { return None };
        let (base, half, mut sides) =
            (*[&layout.rows, &layout.columns][axis].last()?, layout.whole_sides()[axis] / 2, layout.sides());
        sides[axis] = if is_second { sides[axis] - half } else { half };
        let layout = layout.clone().cut_to(sides);
        let flip = self.index((self.const_bits(flip)? ^ (u64::from(base) * u64::from(is_second))) as i64);
        Some(self.apply_with(Op::Tile, &[memory, start, flip], super::Arg::Layout(layout.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uop::Pointwise;

    #[test]
    fn the_expression_of_a_layout_gives_its_positions() {
        let fragments = Layout::new(&[16, 32, 64, 2], &[1, 4, 8], &[]);
        for layout in [Layout::swizzled([16, 128], 64, 8), Layout::row_major([4, 8]).transposed(), fragments] {
            let (mut graph, [rows, columns]) = (Graph::new(), layout.sides());
            let (row, column) = (graph.var("row", 0, rows as i64 - 1), graph.var("column", 0, columns as i64 - 1));
            let position = graph.flipped(&[(row, &layout.rows), (column, &layout.columns)]);
            let mut position = Pointwise::of(&graph, position).unwrap();
            for (r, c) in (0..rows).flat_map(|r| (0..columns).map(move |c| (r, c))) {
                assert_eq!(position.at(|leaf| if leaf == row { r } else { c } as i64) as u64, layout.position(r, c));
            }
            assert!(layout.is_injective() && layout.span() == rows * columns);
        }
        assert!(!Layout::new(&[3, 5], &[6], &[]).is_injective());
    }

    #[test]
    fn the_halves_of_a_cut_tile_have_its_elements() {
        let (mut graph, layout) = (Graph::new(), Layout::swizzled([256, 64], 64, 8).cut_to([160, 64]));
        let (local, zero) = (graph.local(DType::F16, layout.span(), &[]), graph.index(0));
        let tile = graph.tile(local, zero, layout.clone());
        for (is_second, first, rows) in [(false, 0, 128), (true, 128, 32)] {
            let half = graph.half_tile(tile, 0, is_second).unwrap();
            let (own, flip) = (graph.layout(half).unwrap(), graph.const_bits(graph.sources(half)[2]).unwrap());
            assert_eq!((own.sides(), own.first), ([rows, 64], None));
            assert!((0..rows).all(|row| flip ^ own.position(row, 9) == layout.position(first + row, 9)));
        }
        let wide = graph.tile(local, zero, Layout { first: Some([257, 64]), ..layout });
        assert!(graph.take_error().is_err(), "{wide:?}");
    }
}
