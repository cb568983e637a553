//! What guards can ask of a node beyond its bounds: its bits, its divisors, and the bounds of a float.
//!
//! These are worked out when asked, from the few levels under the node.

use num_integer::gcd;

use crate::uop::{Bounds, Graph, Id, Op, Scalar, scalar};

const DEPTH: u32 = 6;

/// The bits of an integer that are the same in every value, as masks of unbounded two's complement numbers.
#[derive(Clone, Copy, Default)]
pub(super) struct Bits {
    pub zero: i128,
    pub one: i128,
}

impl Bits {
    pub fn of(graph: &Graph, id: Id) -> Self {
        Self::at(graph, id, DEPTH)
    }

    fn at(graph: &Graph, id: Id, depth: u32) -> Self {
        // Both ends share the bits above the highest in which they differ.
        let (min, max) = (graph.bounds(id).min(), graph.bounds(id).max());
        let shared = (-1i128).checked_shl(128 - (min ^ max).leading_zeros()).unwrap_or(0);
        let found = depth.checked_sub(1).and_then(|depth| Self::by_op(graph, id, depth)).unwrap_or_default();
        let kind = graph.dtype(id).scalar();
        let wrapped = |mask: i128| scalar::to_int(kind, scalar::wrap(kind, mask as u64));
        Self { zero: !min & shared | wrapped(found.zero), one: min & shared | wrapped(found.one) }
    }

    /// Right only within the node's width.
    fn by_op(graph: &Graph, id: Id, depth: u32) -> Option<Self> {
        let sources = graph.sources(id);
        let of = |position: usize| Self::at(graph, sources[position], depth);
        let low = |count: u32| Self { zero: (1 << count.min(64)) - 1, one: 0 };
        Some(match graph.op(id) {
            Op::And => of(0).join(of(1), |a, b| Self { zero: a.zero | b.zero, one: a.one & b.one }),
            Op::Or => of(0).join(of(1), |a, b| Self { zero: a.zero & b.zero, one: a.one | b.one }),
            Op::Xor => of(0).join(of(1), |a, b| Self {
                zero: a.zero & b.zero | a.one & b.one,
                one: a.zero & b.one | a.one & b.zero,
            }),
            Op::Where => of(1).join(of(2), Self::either),
            Op::Max => of(0).join(of(1), Self::either),
            Op::Shl => of(0).join(shift(graph, id)?, |a, by| Self { zero: !(!a.zero << by), one: a.one << by }),
            Op::Shr => of(0).join(shift(graph, id)?, |a, by| Self { zero: a.zero >> by, one: a.one >> by }),
            Op::Add | Op::Sub => low((of(0).zero & of(1).zero).trailing_ones()),
            Op::Mul => low(of(0).zero.trailing_ones() + of(1).zero.trailing_ones()),
            Op::Neg => low(of(0).zero.trailing_ones()),
            Op::Cast | Op::Splat | Op::Pick if graph.dtype(sources[0]).is_int() => of(0),
            _ => return None,
        })
    }

    fn join<T>(self, other: T, with: impl Fn(Self, T) -> Self) -> Self {
        with(self, other)
    }

    fn either(self, other: Self) -> Self {
        Self { zero: self.zero & other.zero, one: self.one & other.one }
    }
}

/// The count of a shift, if it is a constant within the width.
fn shift(graph: &Graph, id: Id) -> Option<u32> {
    let count = u32::try_from(graph.const_int(graph.sources(id)[1])?).ok()?;
    (count < graph.dtype(id).scalar().bits()).then_some(count)
}

/// A number that divides every value of an integer node. It is 0 for the constant 0.
pub(super) fn divisor(graph: &Graph, id: Id) -> u128 {
    let (by_ops, zeros) = (divisor_at(graph, id, DEPTH), Bits::of(graph, id).zero.trailing_ones().min(64));
    by_ops << zeros.saturating_sub(by_ops.trailing_zeros())
}

fn divisor_at(graph: &Graph, id: Id, depth: u32) -> u128 {
    if let Some(value) = graph.bounds(id).value() {
        return value.unsigned_abs();
    }
    let (op, kind, sources) = (graph.op(id), graph.dtype(id).scalar(), graph.sources(id));
    let of = |position: usize| divisor_at(graph, sources[position], depth - 1);
    let exact = match op {
        _ if depth == 0 => return 1,
        Op::Where => return gcd(of(1), of(2)),
        Op::Max | Op::CMod | Op::FloorMod => return gcd(of(0), of(1)),
        Op::Splat | Op::Pick => return of(0),
        Op::Add | Op::Sub => gcd(of(0), of(1)),
        Op::Mul => of(0).checked_mul(of(1)).unwrap_or(1),
        Op::Shl => of(0).checked_mul(1 << shift(graph, id).unwrap_or(0)).unwrap_or(1),
        Op::Neg | Op::Cast if graph.dtype(sources[0]).is_int() => of(0),
        _ => return 1,
    };
    let bounds = [0, sources.len() - 1].map(|position| graph.bounds(sources[position]));
    if Bounds::might_wrap(op, kind, &bounds) { gcd(exact, 1 << kind.bits()) } else { exact }
}

/// The least and greatest value of a float node, if it is never NaN.
pub(super) fn float_bounds(graph: &Graph, id: Id) -> Option<[f64; 2]> {
    float_bounds_at(graph, id, DEPTH)
}

fn float_bounds_at(graph: &Graph, id: Id, depth: u32) -> Option<[f64; 2]> {
    let (op, kind, sources) = (graph.op(id), graph.dtype(id).scalar(), graph.sources(id));
    let of = |source: Id| float_bounds_at(graph, source, depth.checked_sub(1)?);
    match (op, sources) {
        (Op::Const, _) => hull([graph.const_float(id)?]),
        (Op::Splat | Op::Pick, &[source]) => of(source),
        (Op::Cast, &[source]) if !graph.dtype(source).is_float() => {
            let bounds = graph.bounds(source);
            hull([bounds.min(), bounds.max()].map(|end| scalar::to_float(kind, scalar::from_int(kind, end))))
        }
        (Op::Cast, &[source]) => hull(of(source)?.map(|end| scalar::to_float(kind, scalar::from_float(kind, end)))),
        (Op::Neg | Op::Sqrt | Op::Trunc, &[source]) => corners(op, kind, of(source)?, [0.0; 2]),
        (Op::Add | Op::Sub | Op::Max, &[a, b]) => corners(op, kind, of(a)?, of(b)?),
        (Op::Mul, &[a, b]) => {
            // Zero times an infinity is NaN, and a zero need not lie at a corner.
            let (a, b) = (of(a)?, of(b)?);
            corners(op, kind, a, b).filter(|_| a.iter().chain(&b).all(|end| end.is_finite()))
        }
        (Op::Where, &[test, chosen, other]) => {
            // What has passed a comparison is no NaN.
            let passed = match (graph.op(test), graph.sources(test)) {
                (Op::Lt, &[a, b]) if a == chosen => Some([f64::NEG_INFINITY, of(b).map_or(f64::INFINITY, |b| b[1])]),
                (Op::Lt, &[a, b]) if b == chosen => Some([of(a).map_or(f64::NEG_INFINITY, |a| a[0]), f64::INFINITY]),
                _ => None,
            };
            let chosen = match (of(chosen), passed) {
                (Some(own), Some(passed)) => [own[0].max(passed[0]), own[1].min(passed[1])],
                (own, passed) => own.or(passed)?,
            };
            hull(chosen.into_iter().chain(of(other)?))
        }
        _ => None,
    }
}

fn hull(values: impl IntoIterator<Item = f64>) -> Option<[f64; 2]> {
    let none = [f64::INFINITY, f64::NEG_INFINITY];
    values.into_iter().try_fold(none, |[min, max], value| (!value.is_nan()).then(|| [min.min(value), max.max(value)]))
}

/// Rounding keeps the order of values, so an op that is monotonic in each source has its ends at the corners.
fn corners(op: Op, kind: Scalar, a: [f64; 2], b: [f64; 2]) -> Option<[f64; 2]> {
    hull([(0, 0), (0, 1), (1, 0), (1, 1)].map(|(i, j)| {
        let lanes = [a[i], b[j], 0.0].map(|value| scalar::from_float(kind, value));
        scalar::apply(op, kind, kind, lanes).map_or(f64::NAN, |lane| scalar::to_float(kind, lane))
    }))
}
