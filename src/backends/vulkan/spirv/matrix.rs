//! `tile.mma` as products of cooperative matrices of 16 by 8 by 16, whose elements lie as the target's matrix unit says.

use hashbrown::HashMap;

use super::access::{Memory, Span};
use super::module::{Module, TRUE, Value};
use crate::uop::{Layout, Scalar};

/// A row and a column.
type Point = [u64; 2];

/// What the bits of an item's number add to the row and the column of its elements, within a warp and past it.
const ITEMS: [Point; 9] = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [64, 0], [128, 0]];
/// The same for a right factor whose lines run across the depth. Of two products one takes its even rows and the other
/// its odd ones, so that both halves of each word are used.
const ACROSS: [Point; 5] = [[0, 2], [0, 4], [8, 0], [2, 0], [4, 0]];

/// A `tile.view`.
pub(super) struct Tile<'a> {
    pub memory: &'a Memory,
    pub scalar: Scalar,
    pub layout: &'a Layout,
    pub start: Value,
    pub flip: u64,
}

impl Tile<'_> {
    /// This item's elements, by their distance from its first. Each word is loaded once.
    fn reader(&self, item: &str, bits: &[Point], out: &mut Module) -> impl FnMut(&mut Module, Point) -> Value {
        let bits = if self.memory.is_private() { &[] } else { bits };
        let (mut own, mut moving, mut known) = (Value::from("%u32_0"), 0, HashMap::new());
        for (base, bit) in bits.iter().map(|&[row, column]| self.layout.position(row, column)).zip(0..) {
            let is_set = out.set(&format!("OpBitFieldUExtract %u32 {item} %u32_{bit} %u32_1"));
            let flipped = out.word("OpIMul", &is_set, base as i64);
            (own, moving) = (out.set(&format!("OpBitwiseXor %u32 {own} {flipped}")), moving | base);
        }
        let size = self.scalar.bytes() as u64;
        let lanes = if moving & 1 == 0 { 4 / size } else { 1 };
        move |out, [row, column]| {
            let position = self.flip ^ self.layout.position(row, column);
            let word = known.entry(position & !(lanes - 1)).or_insert_with_key(|&first| {
                let flipped = out.word("OpBitwiseXor", &own, (first & moving) as i64);
                let index = if moving == 0 { self.start.clone() } else { out.set(&format!("OpIAdd %u32 {} {flipped}", self.start)) };
                let span = Span { at: index, offset: (first & !moving) as i64, scalar: self.scalar, lanes };
                out.load(self.memory, &span, TRUE)
            });
            word[(position % lanes) as usize].clone()
        }
    }
}

impl Module {
    fn matrix(&mut self, kind: &str, points: &[Point], [row, column]: Point, read: &mut impl FnMut(&mut Self, Point) -> Value) -> Value {
        points.iter().zip(0..).fold(format!("%null_{kind}"), |matrix, (own, at)| {
            let element = read(self, [row + own[0], column + own[1]]);
            self.set(&format!("OpCompositeInsert %{kind} {element} {matrix} {at}"))
        })
    }

    /// Each warp has 16 rows of the results, and all their columns.
    pub fn multiply(&mut self, [results, left, right]: &[Tile; 3], adds: bool, item: &str) {
        const KINDS: [&str; 3] = ["matrix_f16_16_16_0", "matrix_f16_16_8_1", "matrix_f32_16_8_2"];
        let ([rows, depth], is_across) = (left.layout.sides(), right.layout.rows[0] == 1);
        let mut read_left = left.reader(item, &ITEMS[..1 + rows.ilog2() as usize], self);
        let mut read_right = right.reader(item, if is_across { &ACROSS } else { &ITEMS[..5] }, self);
        let (mut read_results, [next, other]) = (results.reader(item, &[], self), if is_across { [8, 1] } else { [1, 8] });
        let own = [[0, 0], [0, next], [8, 0], [8, next]];
        let columns: Vec<u64> = (0..right.layout.sides()[0]).step_by(16).flat_map(|first| [first, first + other]).collect();
        let start = |&column: &u64| self.matrix(KINDS[2], if adds { &own } else { &[] }, [0, column], &mut read_results);
        let mut sums: Vec<Value> = columns.iter().map(start).collect();
        for deep in (0..depth).step_by(16) {
            let points = [[0, 0], [0, 1], [8, 0], [8, 1], [0, 8], [0, 9], [8, 8], [8, 9]];
            let a = self.matrix(KINDS[0], &points, [0, deep], &mut read_left);
            for (&column, sum) in columns.iter().zip(&mut sums) {
                let b = self.matrix(KINDS[1], &[[0, 0], [0, 1], [0, 8], [0, 9]], [column, deep], &mut read_right);
                *sum = self.set(&format!("OpCooperativeMatrixMulAddKHR %{} {a} {b} {sum}", KINDS[2]));
            }
        }
        for (column, sum) in columns.iter().zip(sums) {
            for ([row, near], at) in own.into_iter().zip(0..) {
                let (value, offset) = (self.set(&format!("OpCompositeExtract %f32 {sum} {at}")), results.layout.position(row, column + near));
                self.store(results.memory, &Span { at: "%u32_0".into(), offset: offset as i64, scalar: Scalar::F32, lanes: 1 }, &[value]);
            }
        }
    }
}
