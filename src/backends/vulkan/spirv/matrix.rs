//! `tile.mma` as products of cooperative matrices of 16 by 8 by 16.

use hashbrown::HashMap;

use super::access::Span;
use super::module::{Module, Value, set};
use crate::backends::vulkan::limits::Limits;
use crate::lower::render::{Fragment, MatrixInstruction};
use crate::uop::{Graph, Id};

const ITEMS: &[[u64; 2]] = &[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]];
pub(super) const ALONG: MatrixInstruction = MatrixInstruction {
    sums: Fragment { items: ITEMS, elements: &[[0, 1], [8, 0]] },
    left: Fragment { items: ITEMS, elements: &[[0, 1], [0, 8], [8, 0]] },
    right: Fragment { items: ITEMS, elements: &[[0, 1], [0, 8]] },
};
/// For a right factor whose lines run across the depth. Of two products one takes its even rows and the other its odd
/// ones, so that both halves of each word are used.
const ACROSS: MatrixInstruction = MatrixInstruction {
    sums: Fragment { elements: &[[0, 8], [8, 0]], ..ALONG.sums },
    right: Fragment { items: &[[0, 2], [0, 4], [8, 0], [2, 0], [4, 0]], ..ALONG.right },
    ..ALONG
};

/// `tiles` are the first elements of the node's results and factors.
pub(super) fn multiply(out: &mut Module, graph: &Graph, node: Id, tiles: [Span; 3], adds: bool) -> Option<()> {
    let is_across = graph.layout(graph.sources(node)[2])?.rows[0] == 1;
    let product = if is_across { ACROSS } else { ALONG }.product(graph, node)?;
    let (mut own, mut words) = (["%u32_0"; 3].map(Value::from), HashMap::new());
    for (own, flips) in own.iter_mut().zip(&product.flips) {
        for (&flip, bit) in flips.iter().zip(0..).filter(|&(&flip, _)| flip > 0) {
            let is_set = set!(out, "OpBitFieldUExtract %u32 %item %u32_{bit} %u32_1");
            *own = set!(out, "OpBitwiseXor %u32 {own} {}", out.word("IMul", &is_set, flip as i64));
        }
    }
    // Each word is loaded once.
    let mut read = |out: &mut Module, at: usize, fragment: &[u64]| {
        let (kind, moving, tile) = (["sums", "left", "right"][at], product.moving(at), &tiles[at]);
        let lanes = if moving & 1 == 0 { 4 / tile.scalar.bytes() as u64 } else { 1 };
        fragment.iter().zip(0..).fold(format!("%null_{kind}"), |matrix, (position, place)| {
            let word = words.entry((at, position & !(lanes - 1))).or_insert_with_key(|&(_, first)| {
                let flipped = (moving > 0).then(|| out.word("BitwiseXor", &own[at], (first & moving) as i64));
                let at = flipped.map_or("%u32_0".into(), |flipped| set!(out, "OpIAdd %u32 {} {flipped}", tile.at));
                out.load(&Span { at: &at, offset: (first & !moving) as i64, lanes, ..*tile }, "%true")
            });
            set!(out, "OpCompositeInsert %{kind} {} {matrix} {place}", word[(position % lanes) as usize])
        })
    };
    let mut sums = Vec::from_iter(product.sums.iter().map(|own| read(out, 0, if adds { own } else { &[] })));
    for [lefts, rights] in &product.steps {
        let lefts = Vec::from_iter(lefts.iter().map(|left| read(out, 1, left)));
        for (right, sums) in rights.iter().zip(sums.chunks_mut(lefts.len())) {
            let b = read(out, 2, right);
            for (a, sum) in lefts.iter().zip(sums) {
                *sum = set!(out, "OpCooperativeMatrixMulAddKHR %sums {a} {b} {sum}");
            }
        }
    }
    for (fragment, sum) in product.sums.iter().zip(sums) {
        for (&position, place) in fragment.iter().zip(0..) {
            let value = set!(out, "OpCompositeExtract %f32 {sum} {place}");
            out.store(&Span { at: "%u32_0", offset: position as i64, ..tiles[0] }, &[value], "%true");
        }
    }
    Some(())
}

/// A kernel that loads a matrix of each kind whose elements are `16 * row + column`, and writes those of each item. With it
/// come the bytes that it reads, and those that it writes after them if the elements lie as [`multiply`] takes them.
pub(crate) fn probe(limits: &Limits) -> (String, Vec<u8>, Vec<u8>) {
    let (mut out, own) = (Module::new(limits), [ALONG.left, ALONG.right, ALONG.sums]);
    out.lines(include_str!("probe.spvasm"));
    let halves = (0..=255u8).flat_map(|number| half::f16::from(number).to_le_bytes());
    let given = halves.chain((0..128u8).flat_map(|at| f32::from(at + at / 8 * 8).to_le_bytes())).collect();
    let points = (0..32).flat_map(|item| own.iter().flat_map(move |own| own.points(item)));
    let wanted = points.flat_map(|[row, column]| ((16 * row + column) as f32).to_le_bytes()).collect();
    (out.finish("probe", 32, limits), given, wanted)
}
