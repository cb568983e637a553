//! Value ranges of integer nodes. A result that might wrap can be anything.

use super::{Arg, DType, Graph, Id, Op, Scalar, scalar};

/// An interval of integers, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bounds {
    min: i128,
    max: i128,
}

impl Bounds {
    /// From `min` to `max`.
    pub const fn new(min: i128, max: i128) -> Self {
        Self { min, max }
    }

    /// One value.
    pub const fn point(value: i128) -> Self {
        Self::new(value, value)
    }

    /// Every value of an integer type or `bool`.
    pub const fn of(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool => Self::new(0, 1),
            _ if scalar.is_signed() => Self::new(-(1 << (scalar.bits() - 1)), (1 << (scalar.bits() - 1)) - 1),
            _ => Self::new(0, (1 << scalar.bits()) - 1),
        }
    }

    /// The least value.
    pub const fn min(self) -> i128 {
        self.min
    }

    /// The greatest value.
    pub const fn max(self) -> i128 {
        self.max
    }

    /// The value, if there is only one.
    pub fn value(self) -> Option<i128> {
        (self.min == self.max).then_some(self.min)
    }

    /// Whether the value lies inside.
    pub const fn contains(self, value: i128) -> bool {
        self.min <= value && value <= self.max
    }

    /// Whether all of it lies inside `outer`.
    pub const fn within(self, outer: Bounds) -> bool {
        outer.min <= self.min && self.max <= outer.max
    }

    /// The least interval that holds both.
    #[must_use]
    pub fn hull(self, other: Bounds) -> Self {
        Self::new(self.min.min(other.min), self.max.max(other.max))
    }

    /// The bounds of a lanewise op or a bitcast, whose sources are integers or `bool` within `sources`.
    pub fn of_op(op: Op, result: Scalar, sources: &[Bounds]) -> Self {
        let all = Self::of(result);
        match unwrapped(op, result, sources) {
            Some(exact) if exact.within(all) => exact,
            Some(exact) if result == Scalar::Bool => Self::new((!exact.contains(0)).into(), 1),
            // Values that all wrap the same number of times stay an interval.
            Some(exact) if exact.max.checked_sub(exact.min).is_some_and(|span| span < all.max - all.min) => {
                let [min, max] =
                    [exact.min, exact.max].map(|end| scalar::to_int(result, scalar::from_int(result, end)));
                if min <= max { Self::new(min, max) } else { all }
            }
            _ => all,
        }
    }

    /// Whether a lanewise op on integers within `sources` might have a result that `result` cannot hold.
    pub fn might_wrap(op: Op, result: Scalar, sources: &[Bounds]) -> bool {
        !unwrapped(op, result, sources).is_some_and(|exact| exact.within(Self::of(result)))
    }

    fn corners(self, other: Bounds, op: impl Fn(i128, i128) -> Option<i128>) -> Option<Self> {
        let rest = [(self.min, other.max), (self.max, other.min), (self.max, other.max)];
        let first = Self::point(op(self.min, other.min)?);
        rest.into_iter().try_fold(first, |hull, (a, b)| Some(hull.hull(Self::point(op(a, b)?))))
    }
}

fn truth(always: bool, never: bool) -> Bounds {
    Bounds::new(always.into(), (!never).into())
}

/// The bounds over unbounded integers.
fn unwrapped(op: Op, result: Scalar, sources: &[Bounds]) -> Option<Bounds> {
    let a = *sources.first()?;
    let b = sources.get(1).copied().unwrap_or(a);
    let in_width = b.within(Bounds::new(0, i128::from(result.bits()) - 1));
    let differ = a.max < b.min || b.max < a.min;
    let same = a.value().is_some() && a == b;
    Some(match op {
        Op::Add => Bounds::new(a.min + b.min, a.max + b.max),
        Op::Sub => Bounds::new(a.min - b.max, a.max - b.min),
        Op::Neg => Bounds::new(-a.max, -a.min),
        Op::Mul => a.corners(b, i128::checked_mul)?,
        Op::Max => Bounds::new(a.min.max(b.min), a.max.max(b.max)),
        Op::CDiv if !b.contains(0) => a.corners(b, i128::checked_div)?,
        Op::FloorDiv if b.min > 0 => a.corners(b, i128::checked_div_euclid)?,
        Op::FloorDiv if b.max < 0 => a.corners(b, |a, b| (-a).checked_div_euclid(-b))?,
        Op::CDiv | Op::FloorDiv if b.min >= 0 => a.hull(Bounds::point(0)),
        Op::CMod | Op::FloorMod => remainder(op, a, b),
        Op::And | Op::Or | Op::Xor => bitwise(op, a, b)?,
        Op::Shl if in_width => a.corners(b, |a, b| a.checked_mul(1 << b))?,
        Op::Shr if in_width => a.corners(b, |a, b| Some(a >> b))?,
        Op::Shr => a.hull(Bounds::new(a.min.signum().min(0), a.max.signum().min(0))),
        Op::Lt => truth(a.max < b.min, a.min >= b.max),
        Op::Ne => truth(differ, same),
        Op::Eq => truth(same, differ),
        Op::Where => match a.value() {
            Some(0) => *sources.get(2)?,
            Some(_) => b,
            None => b.hull(*sources.get(2)?),
        },
        Op::Cast | Op::Bitcast => a,
        _ => return None,
    })
}

fn remainder(op: Op, a: Bounds, b: Bounds) -> Bounds {
    let largest = (b.min.abs().max(b.max.abs()) - 1).max(0);
    let by_nonzero = if op == Op::CMod || (a.min >= 0 && b.min >= 0) {
        Bounds::new(a.min.clamp(-largest, 0), a.max.clamp(0, largest))
    } else {
        Bounds::new((b.min + 1).min(0), (b.max - 1).max(0))
    };
    if b.contains(0) { by_nonzero.hull(a) } else { by_nonzero }
}

fn bitwise(op: Op, a: Bounds, b: Bounds) -> Option<Bounds> {
    let ones = |value: i128| (1 << (128 - value.leading_zeros())) - 1;
    Some(match (op, a.value(), b.value()) {
        (Op::And, Some(a), Some(b)) => Bounds::point(a & b),
        (Op::Xor, Some(a), Some(b)) => Bounds::point(a ^ b),
        (Op::Xor, _, Some(-1)) => Bounds::new(!a.max, !a.min),
        (Op::Xor, Some(-1), _) => Bounds::new(!b.max, !b.min),
        (Op::And, ..) => Bounds::new(0, [a, b].iter().filter(|side| side.min >= 0).map(|side| side.max).min()?),
        _ if a.min < 0 || b.min < 0 => return None,
        (Op::Or, ..) => Bounds::new(a.min.max(b.min), ones(a.max | b.max)),
        _ => Bounds::new(0, ones(a.max | b.max)),
    })
}

/// The bounds of a well-typed node.
pub(super) fn of_node(graph: &Graph, op: Op, dtype: DType, sources: &[Id], arg: &Arg) -> Bounds {
    let result = dtype.scalar();
    let all = Bounds::of(result);
    if !result.is_int() && result != Scalar::Bool {
        return all;
    }
    let of = |position: usize| graph.bounds(sources[position]);
    match (op, arg) {
        (Op::Const, Arg::Bits(bits)) => Bounds::point(scalar::to_int(result, *bits)),
        (Op::Var, Arg::Var(var)) => var.range.map_or(all, |(min, max)| Bounds::new(min.into(), max.into())),
        (Op::Range, _) => Bounds::new(0, (of(0).max - 1).max(0)),
        (Op::Iota, _) => Bounds::of_op(Op::Cast, result, &[Bounds::new(0, i128::from(dtype.lanes()) - 1)]),
        (Op::Splat | Op::Pick | Op::Prefetch, _) | (Op::Across, Arg::Fold(Op::Max)) => of(0),
        (Op::Concat, _) => (1..sources.len()).map(of).fold(of(0), Bounds::hull),
        (Op::Reduce, Arg::Fold(fold)) => of_reduce(graph, *fold, result, sources),
        (Op::Where, _) if is_open_comparison(graph, sources[0]) => of_choice(graph, sources),
        _ if op.lanewise_arity().is_none() && op != Op::Bitcast => all,
        _ => {
            let operand = graph.dtype(sources[sources.len() - 1]);
            if operand.is_float() || operand.lanes() != dtype.lanes() {
                return all;
            }
            let mut bounds = [all; 3];
            bounds.iter_mut().zip(sources).for_each(|(bounds, &source)| *bounds = graph.bounds(source));
            Bounds::of_op(op, result, &bounds[..sources.len()])
        }
    }
}

/// Whether it is a `<` of integers that their bounds do not decide.
fn is_open_comparison(graph: &Graph, test: Id) -> bool {
    graph.op(test) == Op::Lt && graph.dtype(graph.sources(test)[0]).is_int() && graph.bounds(test).value().is_none()
}

/// Each arm of a `where` on a comparison counts only for the operands that choose it, as in a clamp.
fn of_choice(graph: &Graph, sources: &[Id]) -> Bounds {
    let [a, b] = [0, 1].map(|side| graph.sources(sources[0])[side]);
    let (x, y) = (graph.bounds(a), graph.bounds(b));
    let (less, other) = (
        [(a, Bounds::new(x.min, x.max.min(y.max - 1))), (b, Bounds::new(y.min.max(x.min + 1), y.max))],
        [(a, Bounds::new(x.min.max(y.min), x.max)), (b, Bounds::new(y.min, y.max.min(x.max)))],
    );
    given(graph, sources[1], &less, 3).hull(given(graph, sources[2], &other, 3))
}

/// The bounds of a value if some nodes, at most `depth` affine steps under it, have these.
fn given(graph: &Graph, id: Id, known: &[(Id, Bounds)], depth: u32) -> Bounds {
    let (own, op, sources) = (graph.bounds(id), graph.op(id), graph.sources(id));
    let narrower = match known.iter().find(|&&(node, _)| node == id) {
        Some(&(_, bounds)) => bounds,
        None if depth > 0 && matches!(op, Op::Add | Op::Mul | Op::Cast) && !graph.dtype(sources[0]).is_float() => {
            let of = |position: usize| given(graph, sources[position], known, depth - 1);
            let operands = [of(0), if op == Op::Cast { own } else { of(1) }];
            Bounds::of_op(op, graph.dtype(id).scalar(), &operands[..sources.len()])
        }
        None => own,
    };
    if narrower.min <= narrower.max && narrower.within(own) { narrower } else { own }
}

fn of_reduce(graph: &Graph, fold: Op, result: Scalar, sources: &[Id]) -> Bounds {
    let (all, value) = (Bounds::of(result), graph.bounds(sources[0]));
    let counts = sources[1..].iter().map(|&range| graph.bounds(graph.sources(range)[0]));
    let points = counts.fold(Bounds::point(1), |points, count| {
        Bounds::new(points.min.saturating_mul(count.min.max(0)), points.max.saturating_mul(count.max.max(0)))
    });
    match fold {
        Op::Add => Bounds::of_op(Op::Mul, result, &[value, points]),
        Op::Max if points.min > 0 => value,
        _ => all,
    }
}
