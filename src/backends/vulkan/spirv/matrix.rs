//! `tile.mma` as products of cooperative matrices of 16 by 8 by 16, on the default [`crate::lower::MatrixUnit`].

use hashbrown::HashMap;

use super::access::{Memory, Span};
use super::module::{Module, Value, set};
use crate::backends::vulkan::limits::Limits;
use crate::uop::{Layout, Scalar};

/// A row and a column.
type Point = [u64; 2];
/// Makes a matrix of a type out of this item's elements at some points past a corner.
type Reader<'a> = Box<dyn FnMut(&mut Module, &str, &[Point], Point) -> Value + 'a>;

/// What the bits of an item's number add to the row and the column of its elements, within a warp and past it.
const ITEMS: [Point; 9] = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [64, 0], [128, 0]];
/// The same for a right factor whose lines run across the depth. Of two products one takes its even rows and the other
/// its odd ones, so that both halves of each word are used.
const ACROSS: [Point; 5] = [[0, 2], [0, 4], [8, 0], [2, 0], [4, 0]];
/// An item's elements of a left factor, of a right one and of the sums, from its first.
const LEFT: [Point; 8] = [[0, 0], [0, 1], [0, 8], [0, 9], [8, 0], [8, 1], [8, 8], [8, 9]];
const RIGHT: [Point; 4] = [[0, 0], [0, 1], [0, 8], [0, 9]];
const SUMS: [Point; 4] = [[0, 0], [0, 1], [8, 0], [8, 1]];

/// A `tile.view`: its memory, the dtype and the layout of that, its start, and its flip.
pub(super) struct Tile<'a>(pub &'a Memory, pub Scalar, pub &'a Layout, pub Value, pub u64);

impl Tile<'_> {
    /// For items whose numbers' bits add this to their elements' places. It loads each word once.
    fn reader(&self, out: &mut Module, bits: &[Point]) -> Reader<'_> {
        let (&Tile(memory, scalar, layout, ref start, flip), mut known) = (self, HashMap::new());
        let bases = bits.iter().filter(|_| memory.class != "Function").map(|bit| layout.position(bit[0], bit[1]));
        let (own, moving) = bases.zip(0..).fold((Value::from("%u32_0"), 0), |(own, moving), (base, bit)| {
            let is_set = set!(out, "OpBitFieldUExtract %u32 %item %u32_{bit} %u32_1");
            (set!(out, "OpBitwiseXor %u32 {own} {}", out.word("IMul", &is_set, base as i64)), moving | base)
        });
        let lanes = if moving & 1 == 0 { 4 / scalar.bytes() as u64 } else { 1 };
        Box::new(move |out, kind, points, [row, column]| {
            let positions = points.iter().map(|near| flip ^ layout.position(row + near[0], column + near[1]));
            positions.zip(0..).fold(format!("%null_{kind}"), |matrix, (position, place)| {
                let word = known.entry(position & !(lanes - 1)).or_insert_with_key(|&first| {
                    let flipped = (moving > 0).then(|| out.word("BitwiseXor", &own, (first & moving) as i64));
                    let at = flipped.map_or(start.clone(), |flipped| set!(out, "OpIAdd %u32 {start} {flipped}"));
                    out.load(&Span { memory, at: &at, offset: (first & !moving) as i64, scalar, lanes }, "%true")
                });
                set!(out, "OpCompositeInsert %{kind} {} {matrix} {place}", word[(position % lanes) as usize])
            })
        })
    }
}

/// Each warp has 16 rows of the results, and all their columns.
pub(super) fn multiply(out: &mut Module, [results, left, right]: &[Tile; 3], adds: bool) {
    let ([rows, depth], is_across) = (left.2.sides(), right.2.rows[0] == 1);
    let (mut lefts, mut earlier) = (left.reader(out, &ITEMS[..1 + rows.ilog2() as usize]), results.reader(out, &[]));
    let mut rights = right.reader(out, if is_across { &ACROSS } else { &ITEMS[..5] });
    let [next, other] = if is_across { [8, 1] } else { [1, 8] };
    let (own, blocks) = (SUMS.map(|[row, near]| [row, near * next]), (0..right.2.sides()[0]).step_by(16));
    let start = |column| (column, earlier(out, "sums", if adds { &own } else { &[] }, [0, column]));
    let mut sums: Vec<(u64, Value)> = blocks.flat_map(|first| [first, first + other]).map(start).collect();
    for deep in (0..depth).step_by(16) {
        let a = lefts(out, "left", &LEFT, [0, deep]);
        for (column, sum) in &mut sums {
            let b = rights(out, "right", &RIGHT, [*column, deep]);
            *sum = set!(out, "OpCooperativeMatrixMulAddKHR %sums {a} {b} {sum}");
        }
    }
    let &Tile(memory, scalar, layout, ..) = results;
    for (column, sum) in sums {
        for ([row, near], place) in own.into_iter().zip(0..) {
            let offset = layout.position(row, column + near) as i64;
            let value = set!(out, "OpCompositeExtract %f32 {sum} {place}");
            out.store(&Span { memory, at: "%u32_0", offset, scalar, lanes: 1 }, &[value], "%true");
        }
    }
}

/// A kernel that loads a matrix of each kind whose elements are `16 * row + column`, and writes those of each item. With it
/// come the bytes that it reads, and those that it writes after them if the elements lie as [`multiply`] takes them.
pub(crate) fn probe(limits: &Limits) -> (String, Vec<u8>, Vec<u8>) {
    let (mut out, own) = (Module::new(limits), [&LEFT[..], &RIGHT, &SUMS].concat());
    out.lines(include_str!("probe.spvasm"));
    let halves = (0..=255u8).flat_map(|number| half::f16::from(number).to_le_bytes());
    let given = halves.chain((0..128u8).flat_map(|at| f32::from(at + at / 8 * 8).to_le_bytes())).collect();
    let of = |item: u64| own.iter().map(move |[row, column]| (16 * (item / 4 + row) + item % 4 * 2 + column) as f32);
    (out.finish("probe", 32, limits), given, (0..32).flat_map(of).flat_map(f32::to_le_bytes).collect())
}
