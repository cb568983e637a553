//! What `tile.copy` and `tile.mma` do.

use std::sync::Arc;

use super::memory::{Memories, Memory};
use crate::error::Result;
use crate::uop::layout::flipped;
use crate::uop::{Engine, Layout, Matrix, Scalar, scalar};

/// A `tile.view` or a `tile.box`, with the registers that hold its indices.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub memory: Memory,
    pub shape: Shape,
    pub indices: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Shape {
    Tile(Arc<Layout>),
    Box(Matrix),
}

impl View {
    fn sides(&self) -> [u64; 2] {
        if let Shape::Tile(layout) = &self.shape { layout.sides() } else { [0; 2] }
    }

    /// The element at each point of these sides, row by row. One that a box lacks is past every memory.
    fn elements(&self, registers: &[u64], [rows, columns]: [u64; 2], copy: u64) -> Vec<u64> {
        let index = |at: usize| registers[self.indices[at]];
        let element = |row: u64, column: u64| match &self.shape {
            Shape::Tile(layout) => {
                index(0).wrapping_add(index(1) ^ layout.position(row, column) ^ flipped(&layout.copies, copy))
            }
            Shape::Box(matrix) => match [index(1).wrapping_add(row), index(2).wrapping_add(column)] {
                [row, column] if row >= matrix.rows || column >= matrix.columns => u64::MAX,
                [row, column] => index(0).wrapping_add(row.wrapping_mul(matrix.pitch)).wrapping_add(column),
            },
        };
        (0..rows * columns).map(|point| element(point / columns, point % columns)).collect()
    }

    fn read(&self, memories: &mut Memories, registers: &[u64], sides: [u64; 2], engine: Engine) -> Result<Vec<u64>> {
        let mut memory = memories.open(self.memory, None, Some(engine))?;
        self.elements(registers, sides, 0).into_iter().map(|element| memory.read(element)).collect()
    }

    fn write(&self, memories: &mut Memories, registers: &[u64], lanes: &[u64], engine: Engine) -> Result<()> {
        let mut memory = memories.open(self.memory, None, Some(engine))?;
        let copies = if let Shape::Tile(layout) = &self.shape { 1 << layout.copies.len() } else { 1 };
        let mut all = (0..copies).flat_map(|copy| self.elements(registers, self.sides(), copy).into_iter().zip(lanes));
        all.try_for_each(|(element, &lane)| memory.write(element, lane))
    }
}

pub(super) fn copy(memories: &mut Memories, registers: &[u64], [to, from]: &[View; 2]) -> Result<()> {
    let lanes = from.read(memories, registers, to.sides(), Engine::Box)?;
    to.write(memories, registers, &lanes, Engine::Box)
}

pub(super) fn multiply(memories: &mut Memories, registers: &[u64], tiles: &[View; 3], adds: bool) -> Result<()> {
    let (kind, depth) = (tiles[0].memory.kind, tiles[1].sides()[1] as usize);
    // A double holds every product of these dtypes, and every sum of a tile's products of bytes.
    let mut numbers = |tile: &View, kept: u64| -> Result<Vec<f64>> {
        let lanes = tile.read(memories, registers, tile.sides(), Engine::Matrix)?;
        Ok(lanes.into_iter().map(|lane| scalar::to_float(tile.memory.kind, lane & kept)).collect())
    };
    let kept = if tiles[1].memory.kind == Scalar::F32 { scalar::TF32_BITS.into() } else { u64::MAX };
    let (left, right) = (numbers(&tiles[1], kept)?, numbers(&tiles[2], kept)?);
    let earlier = if adds { numbers(&tiles[0], u64::MAX)? } else { Vec::new() };
    let pairs = left.chunks(depth).flat_map(|row| right.chunks(depth).map(move |column| (row, column)));
    let result = |(point, (row, column)): (usize, (&[f64], &[f64]))| {
        let sum = row.iter().zip(column).fold(earlier.get(point).copied().unwrap_or(0.0), |sum, (a, b)| sum + a * b);
        if kind.is_float() { scalar::from_float(kind, sum) } else { scalar::wrap(kind, sum as i64 as u64) }
    };
    tiles[0].write(memories, registers, &pairs.enumerate().map(result).collect::<Vec<u64>>(), Engine::Matrix)
}
