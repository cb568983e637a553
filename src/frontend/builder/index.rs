//! Arithmetic on indices and sizes.

use std::collections::BTreeMap;

use num_integer::gcd;

use crate::uop::{DType, Graph, Id, Op};

pub(super) fn is(graph: &Graph, id: Id, number: i128) -> bool {
    graph.const_int(id) == Some(number)
}

pub(super) fn add(graph: &mut Graph, a: Id, b: Id) -> Id {
    match (graph.const_int(a), graph.const_int(b)) {
        (Some(a), Some(b)) => graph.int(DType::INDEX, a + b),
        (Some(0), _) => b,
        (_, Some(0)) => a,
        _ => graph.apply(Op::Add, &[a, b]),
    }
}

pub(super) fn mul(graph: &mut Graph, a: Id, b: Id) -> Id {
    match (graph.const_int(a), graph.const_int(b)) {
        (Some(a), Some(b)) => graph.int(DType::INDEX, a * b),
        (Some(1), _) => b,
        (_, Some(1)) => a,
        _ => graph.apply(Op::Mul, &[a, b]),
    }
}

pub(super) fn and(graph: &mut Graph, a: Id, b: Id) -> Id {
    match (is(graph, a, 1), is(graph, b, 1)) {
        (true, _) => b,
        (_, true) => a,
        _ => graph.apply(Op::And, &[a, b]),
    }
}

/// The position of an element among those of a shape, counted row by row.
pub(super) fn flatten(graph: &mut Graph, indices: &[Id], shape: &[Id]) -> Id {
    let (mut flat, mut stride) = (graph.index(0), graph.index(1));
    for (&index, &size) in indices.iter().zip(shape).rev() {
        let term = mul(graph, index, stride);
        flat = add(graph, term, flat);
        stride = mul(graph, stride, size);
    }
    flat
}

/// The position of an element in a buffer.
pub(super) fn in_buffer(graph: &mut Graph, buffer: Id, indices: &[Id]) -> Id {
    let sides = graph.buffer_decl(buffer).map(|decl| decl.shape.clone()).unwrap_or_default();
    let shape: Vec<Id> = sides.into_iter().map(|side| graph.int(DType::INDEX, side)).collect();
    flatten(graph, indices, &shape)
}

/// `constant` plus each size times its factor, in a normal form: sums that are equal as polynomials of degree one are
/// one node, which is how shapes are compared.
pub(super) fn linear(graph: &mut Graph, terms: &[(Id, i64)], mut constant: i64) -> Id {
    let mut pending: BTreeMap<Id, i64> = BTreeMap::new();
    let push = |pending: &mut BTreeMap<Id, i64>, id: Id, factor: i64| {
        pending.entry(id).and_modify(|sum| *sum = sum.wrapping_add(factor)).or_insert(factor);
    };
    terms.iter().for_each(|&(id, factor)| push(&mut pending, id, factor));
    let mut atoms = Vec::new();
    // Users come before their sources, so each node is visited once.
    while let Some((id, factor)) = pending.pop_last() {
        let times = |id: Id| graph.const_int(id).map(|number| factor.wrapping_mul(number as i64));
        match (graph.op(id), graph.sources(id)) {
            _ if factor == 0 => {}
            (Op::Const, _) => constant = constant.wrapping_add(times(id).unwrap_or(0)),
            (Op::Neg, &[a]) => push(&mut pending, a, factor.wrapping_neg()),
            (op @ (Op::Add | Op::Sub), &[a, b]) => {
                push(&mut pending, a, factor);
                push(&mut pending, b, if op == Op::Add { factor } else { factor.wrapping_neg() });
            }
            (Op::Mul, &[a, b]) => match (times(a), times(b)) {
                (_, Some(factor)) => push(&mut pending, a, factor),
                (Some(factor), _) => push(&mut pending, b, factor),
                _ => atoms.push((id, factor)),
            },
            _ => atoms.push((id, factor)),
        }
    }
    // A common factor stays outside, where a reshape can see it.
    let common = atoms.iter().fold(constant.unsigned_abs(), |common, atom| gcd(common, atom.1.unsigned_abs()));
    let common = i64::try_from(common).unwrap_or(1).max(1);
    let mut sum = graph.index(0);
    let one = graph.index(1);
    for (atom, factor) in atoms.into_iter().rev().chain([(one, constant)]) {
        let factor = graph.index(factor / common);
        let term = mul(graph, atom, factor);
        sum = add(graph, sum, term);
    }
    let common = graph.index(common);
    mul(graph, sum, common)
}

/// The axes of both shapes that a reshape regroups: those left when axes of size 1 and a common start and end are set
/// aside. Also the pairs of axes, old and new, that it keeps.
pub(super) struct Regrouping {
    pub old: Vec<usize>,
    pub new: Vec<usize>,
    pub kept: Vec<(usize, usize)>,
}

impl Regrouping {
    pub fn of(graph: &Graph, old_shape: &[Id], new_shape: &[Id]) -> Self {
        let axes = |shape: &[Id]| (0..shape.len()).filter(|&axis| !is(graph, shape[axis], 1)).collect::<Vec<_>>();
        let (mut old, mut new, mut kept) = (axes(old_shape), axes(new_shape), Vec::new());
        for _ in ["end", "start"] {
            while let (Some(&from), Some(&to)) = (old.last(), new.last())
                && old_shape[from] == new_shape[to]
            {
                kept.extend(old.pop().zip(new.pop()));
            }
            old.reverse();
            new.reverse();
        }
        Self { old, new, kept }
    }
}
