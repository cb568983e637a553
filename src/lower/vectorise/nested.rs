//! Lanes over values that are short vectors already. Those of each point lie side by side.

use super::Widening;
use crate::lower::DotProduct;
use crate::lower::analysis::Linear;
use crate::lower::loops::substitute;
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Scalar, Sources, limits, scalar};

impl Widening<'_> {
    /// The wide form of a node that is a vector, or is made of one. `sources` have theirs.
    pub(super) fn nested(&self, graph: &mut Graph, id: Id, sources: &[Id]) -> Option<Id> {
        let (op, old, each) = (graph.op(id), Sources::from_slice(graph.sources(id)), graph.dtype(id).lanes());
        let dtype = graph.dtype(id).with_lanes(each.checked_mul(self.lanes).filter(|&all| all <= limits::LANES)?);
        let wide = |graph: &mut Graph, at: usize| self.operand(graph, old[at], sources[at], each);
        let whole = match op {
            Op::Splat => Some(wide(graph, 0)),
            Op::Across => self.dot_product(graph, id, sources[0]),
            Op::Prefetch => Some(wide(graph, 0)).map(|value| self.prefetch(graph, id, value, sources[1])),
            Op::Load => {
                let index = Linear::of(graph, old[1]);
                let is_run = !graph.dtype(old[1]).is_vector() && index.stride(graph, self.range) == Some(each.into());
                is_run.then(|| {
                    let (first, gate) =
                        (index.without(self.range).index(graph), (old.len() > 2).then(|| wide(graph, 2)));
                    graph.node(op, dtype, &[sources[0], first].into_iter().chain(gate).collect::<Sources>(), Arg::None)
                })
            }
            Op::Bitcast if graph.dtype(old[0]).lanes() == each => Some(graph.node(op, dtype, sources, Arg::None)),
            _ => op.lanewise_arity().map(|arity| {
                let operands: Sources = (0..arity).map(|at| wide(graph, at)).collect();
                graph.node(op, dtype, &operands, Arg::None)
            }),
        };
        whole.or_else(|| {
            let copy =
                |point: u16| Some(graph.index(point.into())).and_then(|at| substitute(graph, id, &[(self.range, at)]));
            let copies: Vec<Id> = (0..self.lanes).map(copy).collect::<Option<_>>()?;
            Some(graph.apply(Op::Concat, &copies))
        })
    }

    /// A source with `each` lanes for every point.
    fn operand(&self, graph: &mut Graph, old: Id, new: Id, each: u16) -> Id {
        let (dtype, all) = (graph.dtype(old), each * self.lanes);
        match (graph.depends_on(old, self.range), dtype.is_vector()) {
            (true, true) => new,
            (true, false) => graph.pick(new, (0..all).map(|lane| lane / each)),
            (false, false) => graph.splat(new, all),
            (false, true) => match graph.const_bits(old) {
                Some(bits) => graph.constant(dtype.with_lanes(all), bits),
                None => repeated(graph, old, self.lanes),
            },
        }
    }

    /// A sum across the products of widened factors, as an instruction of the target.
    fn dot_product(&self, graph: &mut Graph, sum: Id, wide: Id) -> Option<Id> {
        let product = graph.sources(sum)[0];
        let is_sum = *graph.arg(sum) == Arg::Fold(Op::Add) && graph.dtype(sum) == DType::I32;
        (is_sum && [product, wide].iter().all(|&id| graph.op(id) == Op::Mul)).then_some(())?;
        let factors = [0, 1].map(|side| [product, wide].map(|product| graph.sources(product)[side]));
        let fits =
            |dot: &DotProduct| [dot.terms(), dot.lanes()] == [graph.dtype(product).lanes(), self.lanes].map(u64::from);
        let orders = [factors, [factors[1], factors[0]]];
        let mut choices = self.dots.iter().filter(|dot| fits(dot)).flat_map(|dot| orders.map(|order| (dot, order)));
        let (dot, factors) = choices.find(|(dot, factors)| dot.takes(factors.map(|[old, _]| graph.bounds(old))))?;
        let [a, b] = [0, 1].map(|side| {
            let ([old, new], scalar) = (factors[side], dot.factors()[side]);
            let varies = graph.depends_on(old, self.range);
            let narrow = truncated(graph, if varies { new } else { old }, scalar);
            if varies { narrow } else { repeated(graph, narrow, self.lanes) }
        });
        let zero = graph.constant(dot.op.result, 0);
        Some(graph.node(Op::Custom, dot.op.result, &[zero, a, b], Arg::Custom(dot.op.clone())))
    }
}

/// A short vector, several times over. One word is broadcast as such.
fn repeated(graph: &mut Graph, vector: Id, times: u16) -> Id {
    let dtype = graph.dtype(vector);
    if graph.op(vector) == Op::Splat {
        return graph.splat(graph.sources(vector)[0], dtype.lanes() * times);
    }
    if dtype.bytes() != Scalar::I32.bytes() || dtype.is_bool() {
        return graph.pick(vector, (0..dtype.lanes() * times).map(|lane| lane % dtype.lanes()));
    }
    let word = graph.node(Op::Bitcast, DType::I32, &[vector], Arg::None);
    let words = graph.splat(word, times);
    graph.node(Op::Bitcast, dtype.with_lanes(dtype.lanes() * times), &[words], Arg::None)
}

/// The low bits of integers, computed in that width as far as their ops allow.
fn truncated(graph: &mut Graph, value: Id, to: Scalar) -> Id {
    let is_wide = |graph: &Graph, id: Id| graph.dtype(id).is_int() && graph.dtype(id).scalar().bytes() > to.bytes();
    let narrowed = |op: Op| match op {
        Op::Add | Op::Sub | Op::And | Op::Or | Op::Xor => 0..2,
        Op::Where => 1..3,
        Op::Cast | Op::Splat => 0..1,
        _ => 0..0,
    };
    let mut known = IdMap::default();
    for id in graph.postorder_where(value, |id| is_wide(graph, id)) {
        let (op, dtype, mut sources) = (graph.op(id), graph.dtype(id), Sources::from_slice(graph.sources(id)));
        let is_from_float = op == Op::Cast && !graph.dtype(sources[0]).is_int();
        let narrow = match graph.const_bits(id) {
            Some(bits) => graph.constant(dtype.with_scalar(to), scalar::cast(dtype.scalar(), to, bits)),
            None if narrowed(op).is_empty() || is_from_float => graph.cast(id, to),
            None => {
                for source in &mut sources[narrowed(op)] {
                    *source = known.get(source).copied().unwrap_or_else(|| graph.cast(*source, to));
                }
                if op == Op::Cast { sources[0] } else { graph.node(op, dtype.with_scalar(to), &sources, Arg::None) }
            }
        };
        known.insert(id, narrow);
    }
    known.get(&value).copied().unwrap_or_else(|| graph.cast(value, to))
}
