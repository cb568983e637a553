//! Ops that only move or hold bytes. Their immediates decide what they mean, so each is declared as it is needed.

use std::sync::Arc;

use smallvec::SmallVec;

use super::BYTES;
use crate::backends::x86::isa::WIDEST;
use crate::uop::{Arg, DType, Graph, Id, Meaning, Op, OpDecl, Scalar, Sources, VarDecl};

/// What a register holds past the end of its value. Nothing may rely on it.
const LEFT_OVER: u64 = 0xa5;

/// An instruction, and the byte that it puts in each place of its result: those of a second source count from [`WIDEST`].
pub(super) struct Move {
    name: String,
    spelling: String,
    bytes: [usize; WIDEST],
}

impl Move {
    pub fn new(name: impl Into<String>, spelling: impl Into<String>, byte: impl Fn(usize) -> usize) -> Self {
        Self { name: name.into(), spelling: spelling.into(), bytes: std::array::from_fn(byte) }
    }

    /// With this letter for each `#` in its spelling.
    pub fn with_width(self, letter: &str) -> Self {
        Self { spelling: self.spelling.replace('#', letter), ..self }
    }

    /// Its node. `table` is the constant that its bytes were read from, if it takes one after its sources.
    pub fn node(self, graph: &mut Graph, dtype: DType, sources: &[Id], table: Option<Id>) -> Id {
        let all: Sources = sources.iter().copied().chain(table).collect();
        let dtypes: Vec<DType> = all.iter().map(|&source| graph.dtype(source)).collect();
        let mut meaning = Graph::with_capacity(12);
        let var = |(&dtype, name)| meaning.node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(name, None))));
        let operands: Vec<Id> = dtypes.iter().zip(["a", "b", "c"]).map(var).collect();
        let sizes: SmallVec<[usize; 2]> = dtypes[..sources.len()].iter().map(|dtype| dtype.bytes()).collect();
        let as_bytes =
            |(&operand, &size)| meaning.node(Op::Bitcast, DType::U8.with_lanes(size as u16), &[operand], Arg::None);
        let mut parts: Sources = operands.iter().zip(&sizes).map(as_bytes).collect();
        parts.push(meaning.constant(DType::U8, LEFT_OVER));
        let lane = |&byte: &usize| {
            let (source, byte) = (byte / WIDEST, byte % WIDEST);
            let lane =
                if byte < sizes[source] { sizes[..source].iter().sum::<usize>() + byte } else { sizes.iter().sum() };
            lane as u16
        };
        let joined = meaning.apply(Op::Concat, &parts);
        let picked = meaning.pick(joined, self.bytes[..dtype.bytes()].iter().map(lane));
        declared(
            graph,
            OpDecl::new(self.name, dtypes, dtype, self.spelling),
            Meaning::new(meaning, operands, picked),
            &all,
        )
    }
}

/// A node of an op that has the bits of this meaning.
fn declared(graph: &mut Graph, mut op: OpDecl, mut meaning: Meaning, sources: &[Id]) -> Id {
    if meaning.graph.dtype(meaning.result) != op.result {
        meaning.result = meaning.graph.node(Op::Bitcast, op.result, &[meaning.result], Arg::None);
    }
    if let Err(error) = meaning.graph.take_error() {
        return graph.fail(error);
    }
    op.meaning = Some(meaning);
    graph.node(Op::Custom, op.result, sources, Arg::Custom(Arc::new(op)))
}

/// A vector with these bytes.
pub(super) fn constant(graph: &mut Graph, dtype: DType, bytes: &[u8]) -> Id {
    let mut meaning = Graph::with_capacity(6);
    let word = [Scalar::U8, Scalar::U16, Scalar::U32, Scalar::U64][bytes.len().min(8).ilog2() as usize];
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let words: Sources = bytes.chunks(8).map(|bytes| meaning.constant(word.into(), bits(bytes))).collect();
    let joined = meaning.apply(Op::Concat, &words);
    let digits = bytes.iter().copied().fold(String::new(), super::super::write::with_hex);
    let op = OpDecl::new(["bytes.", &digits].concat(), Vec::new(), dtype, [BYTES, &digits].concat());
    declared(graph, op, Meaning::new(meaning, Vec::new(), joined), &[])
}
