//! Guards, and the constants that results compute: exact arithmetic over what is known of the bound nodes.

use super::known::{self, Bits};
use super::pattern::covers;
use super::template::Template;
use crate::uop::text::source::Span;
use crate::uop::{Arg, Bounds, DType, Graph, Id, Op, Scalar, Sources};

/// One of the comma-separated parts of a guard.
pub(super) struct Condition {
    pub term: Term,
    pub span: Span,
}

pub(super) enum Term {
    Datum(Datum),
    /// The value of a bound constant.
    Value(usize),
    Is(usize, Vec<Class>),
    Query(Query, [usize; 2]),
    Unary(Unary, Box<Term>),
    Binary(Binary, Box<[Term; 2]>),
    /// Whether every value of a node is known to be a multiple of a number.
    Multiple(usize, Box<Term>),
    OneUse(usize),
    /// The number of nodes of `name...`.
    Len(usize),
    /// Whether one of the ranges of `name...` is open in a node.
    DependsOnAny(usize, usize),
    /// An expression over constants, computed in their dtypes.
    Eval(Box<Template>),
    /// A Rust function, over bound nodes.
    Predicate(usize, Vec<usize>),
}

/// Truth is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Datum {
    Int(i128),
    Float(f64),
    Dtype(DType),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Int,
    Signed,
    Unsigned,
    Float,
    Scalar,
    Vector,
    Dtype(DType),
    Op(Op),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Query {
    Min,
    Max,
    Lowest,
    Highest,
    Bits,
    Lanes,
    Dtype,
    Same,
    Depends,
    Lossless,
    KnownZero,
    KnownOne,
    FloatMin,
    FloatMax,
    Size,
    FirstLane,
}

/// A dtype that follows from another, with the same lanes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Derived {
    Signed,
    Unsigned,
    Float,
    Wider,
    Narrower,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unary {
    Neg,
    Abs,
    IsPow2,
    Log2,
    Ctz,
    Popcount,
    Derive(Derived),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binary {
    Op(Op),
    Min,
    Gcd,
    AtMost,
    Both,
    Either,
}

/// The nodes that a guard asks about.
pub(super) trait Facts {
    fn graph(&self) -> &Graph;
    fn node(&self, slot: usize) -> Id;
    fn rest(&self, slot: usize) -> Sources;

    /// `None` where no Rust code can run.
    fn predicate(&self, _function: usize, _slots: &[usize]) -> Option<bool> {
        None
    }

    /// `None` where the rest of the graph is not in sight.
    fn uses(&self, _node: Id) -> Option<u32> {
        None
    }
}

impl Derived {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "signed" => Self::Signed,
            "unsigned" => Self::Unsigned,
            "float" => Self::Float,
            "wider" => Self::Wider,
            "narrower" => Self::Narrower,
            _ => return None,
        })
    }

    pub fn of(self, dtype: DType) -> Option<DType> {
        use Scalar::*;
        let (from, bits) = (dtype.scalar(), dtype.scalar().bits());
        let [signed, unsigned, floats]: [&[Scalar]; 3] = [&[I8, I16, I32, I64], &[U8, U16, U32, U64], &[F16, F32, F64]];
        let own = if from.is_signed() {
            signed
        } else if from.is_float() {
            floats
        } else {
            unsigned
        };
        let (family, bits) = match self {
            _ if !from.is_int() && !from.is_float() => return None,
            Self::Signed => (signed, bits),
            Self::Unsigned => (unsigned, bits),
            Self::Float if from.is_float() => return Some(dtype),
            Self::Float => (floats, bits),
            Self::Wider => (own, bits * 2),
            Self::Narrower => (own, bits / 2),
        };
        family.iter().find(|kind| kind.bits() == bits).map(|&kind| dtype.with_scalar(kind))
    }
}

impl Class {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "int" => Self::Int,
            "signed" => Self::Signed,
            "unsigned" => Self::Unsigned,
            "float" => Self::Float,
            "scalar" => Self::Scalar,
            "vector" => Self::Vector,
            _ => return DType::from_name(name).map(Self::Dtype).or_else(|| Op::from_name(name).map(Self::Op)),
        })
    }

    #[inline]
    pub fn has(self, op: Op, dtype: DType) -> bool {
        match self {
            Self::Int => dtype.is_int(),
            Self::Signed => dtype.scalar().is_signed(),
            Self::Unsigned => dtype.scalar().is_unsigned(),
            Self::Float => dtype.is_float(),
            Self::Scalar => !dtype.is_vector(),
            Self::Vector => dtype.is_vector(),
            Self::Dtype(stated) => covers(stated, dtype),
            Self::Op(stated) => stated == op,
        }
    }
}

/// Whether a cast keeps every value.
pub(super) fn is_lossless(from: Scalar, to: Scalar) -> bool {
    // The digits of the significand and of the exponent.
    let format = |kind| match kind {
        Scalar::F8E4M3 => (4, 4),
        Scalar::F8E5M2 => (3, 5),
        Scalar::F16 => (11, 5),
        Scalar::BF16 => (8, 8),
        Scalar::F32 => (24, 8),
        _ => (53, 11),
    };
    match (from.is_float(), to.is_float()) {
        (true, true) => format(from).0 <= format(to).0 && format(from).1 <= format(to).1,
        (false, true) => Bounds::of(from).within(Bounds::new(-(1 << format(to).0), 1 << format(to).0)),
        (false, false) => Bounds::of(from).within(Bounds::of(to)),
        (true, false) => false,
    }
}

impl Query {
    /// Whether it says how two nodes stand to each other.
    pub fn is_relation(self) -> bool {
        matches!(self, Self::Same | Self::Depends)
    }

    pub fn ask(self, graph: &Graph, [a, b]: [Id; 2]) -> Option<Datum> {
        let dtype = graph.dtype(a);
        Some(Datum::Int(match self {
            Self::Dtype => return Some(Datum::Dtype(dtype)),
            Self::Bits => dtype.scalar().bits().into(),
            Self::Lanes => dtype.lanes().into(),
            Self::Same => (a == b).into(),
            Self::Depends => graph.depends_on(a, b).into(),
            Self::Lossless => is_lossless(dtype.scalar(), graph.dtype(b).scalar()).into(),
            Self::Size => {
                Some(graph.size(a)).filter(|_| graph.op(a).is_memory() || graph.buffer_decl(a).is_some())?.into()
            }
            Self::FirstLane => {
                let Arg::Lanes(lanes) = graph.arg(a) else { return None };
                lanes[0].into()
            }
            Self::FloatMin | Self::FloatMax => {
                let ends = known::float_bounds(graph, Some(a).filter(|_| dtype.is_float())?)?;
                return Some(Datum::Float(ends[usize::from(self == Self::FloatMax)]));
            }
            Self::KnownZero => Bits::of(graph, Some(a).filter(|_| dtype.is_int())?).zero,
            Self::KnownOne => Bits::of(graph, Some(a).filter(|_| dtype.is_int())?).one,
            _ if !dtype.is_int() && !dtype.is_bool() => return None,
            Self::Min => graph.bounds(a).min(),
            Self::Max => graph.bounds(a).max(),
            Self::Lowest => Bounds::of(dtype.scalar()).min(),
            Self::Highest => Bounds::of(dtype.scalar()).max(),
        }))
    }
}

impl Datum {
    /// The value of a constant.
    pub fn of(graph: &Graph, id: Id) -> Option<Self> {
        graph.const_int(id).map(Self::Int).or_else(|| graph.const_float(id).map(Self::Float))
    }

    pub fn float(self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            Self::Dtype(_) => None,
        }
    }
}

impl std::fmt::Display for Datum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Dtype(dtype) => dtype.fmt(f),
        }
    }
}

impl Unary {
    pub fn apply(self, value: Datum) -> Option<Datum> {
        Some(match (self, value) {
            (Self::Neg, Datum::Int(value)) => Datum::Int(value.checked_neg()?),
            (Self::Abs, Datum::Int(value)) => Datum::Int(value.checked_abs()?),
            (Self::IsPow2, Datum::Int(value)) => Datum::Int((value > 0 && value.count_ones() == 1).into()),
            (Self::Log2, Datum::Int(value)) => Datum::Int(value.checked_ilog2()?.into()),
            (Self::Ctz, Datum::Int(value)) if value != 0 => Datum::Int(value.trailing_zeros().into()),
            (Self::Popcount, Datum::Int(value @ 0..)) => Datum::Int(value.count_ones().into()),
            (Self::Derive(derived), Datum::Dtype(dtype)) => Datum::Dtype(derived.of(dtype)?),
            (Self::Neg, Datum::Float(value)) => Datum::Float(-value),
            (Self::Abs, Datum::Float(value)) => Datum::Float(value.abs()),
            _ => return None,
        })
    }
}

impl Binary {
    pub fn apply(self, a: Datum, b: Datum) -> Option<Datum> {
        let truth = |holds: bool| Some(Datum::Int(holds.into()));
        match (self, a, b) {
            (Self::AtMost, Datum::Int(a), Datum::Int(b)) => truth(a <= b),
            (Self::Min, Datum::Int(a), Datum::Int(b)) => Some(Datum::Int(a.min(b))),
            (Self::Gcd, Datum::Int(a), Datum::Int(b)) => {
                num_integer::gcd(a.unsigned_abs(), b.unsigned_abs()).try_into().ok().map(Datum::Int)
            }
            (Self::Op(op), Datum::Int(a), Datum::Int(b)) => exact(op, a, b).map(Datum::Int),
            (Self::Op(op @ (Op::Eq | Op::Ne)), Datum::Dtype(a), Datum::Dtype(b)) => truth((a == b) == (op == Op::Eq)),
            _ => match (self, a.float()?, b.float()?) {
                (Self::AtMost, a, b) => truth(a <= b),
                (Self::Op(Op::Lt), a, b) => truth(a < b),
                (Self::Op(Op::Eq), a, b) => truth(a == b),
                (Self::Op(Op::Ne), a, b) => truth(a != b),
                _ => None,
            },
        }
    }
}

/// Integer arithmetic that has no value where it would overflow 128 bits or divide by zero.
fn exact(op: Op, a: i128, b: i128) -> Option<i128> {
    let floor_div = || Some(a.checked_div(b)? - i128::from(a % b != 0 && (a < 0) != (b < 0)));
    match op {
        Op::Add => a.checked_add(b),
        Op::Sub => a.checked_sub(b),
        Op::Mul => a.checked_mul(b),
        Op::FloorDiv => floor_div(),
        Op::FloorMod => a.checked_sub(floor_div()?.checked_mul(b)?),
        Op::Max => Some(a.max(b)),
        Op::And => Some(a & b),
        Op::Or => Some(a | b),
        Op::Xor => Some(a ^ b),
        Op::Shl if (0..127).contains(&b) => a.checked_mul(1 << b),
        Op::Shr if (0..127).contains(&b) => Some(a >> b),
        Op::Lt => Some((a < b).into()),
        Op::Eq => Some((a == b).into()),
        Op::Ne => Some((a != b).into()),
        _ => None,
    }
}

impl Term {
    #[inline]
    pub fn holds(&self, facts: &impl Facts) -> bool {
        matches!(self.evaluate(facts), Some(Datum::Int(1)))
    }

    /// `None` where it asks for the value of what is no constant, or the bounds of what is no integer.
    pub fn evaluate(&self, facts: &impl Facts) -> Option<Datum> {
        let (graph, truth) = (facts.graph(), |holds: bool| Some(Datum::Int(holds.into())));
        match self {
            Self::Datum(datum) => Some(*datum),
            Self::Value(slot) => Datum::of(graph, facts.node(*slot)),
            Self::Is(slot, classes) => {
                let id = facts.node(*slot);
                truth(classes.iter().any(|class| class.has(graph.op(id), graph.dtype(id))))
            }
            Self::Query(query, slots) => query.ask(graph, slots.map(|slot| facts.node(slot))),
            Self::Unary(op, term) => op.apply(term.evaluate(facts)?),
            Self::Binary(Binary::Both, terms) => truth(terms.iter().all(|term| term.holds(facts))),
            Self::Binary(Binary::Either, terms) => truth(terms.iter().any(|term| term.holds(facts))),
            Self::Binary(op, terms) => op.apply(terms[0].evaluate(facts)?, terms[1].evaluate(facts)?),
            Self::Multiple(slot, factor) => {
                let id = Some(facts.node(*slot)).filter(|&id| graph.dtype(id).is_int())?;
                let Datum::Int(factor) = factor.evaluate(facts)? else { return None };
                truth(known::divisor(graph, id).checked_rem(factor.unsigned_abs())? == 0)
            }
            Self::OneUse(slot) => truth(facts.uses(facts.node(*slot))? == 1),
            Self::Len(slot) => Some(Datum::Int(facts.rest(*slot).len() as i128)),
            Self::DependsOnAny(slot, ranges) => {
                truth(facts.rest(*ranges).iter().any(|&range| graph.depends_on(facts.node(*slot), range)))
            }
            Self::Eval(template) => template.value(facts),
            Self::Predicate(function, slots) => truth(facts.predicate(*function, slots)?),
        }
    }

    /// Itself and every term inside it.
    pub fn parts(&self) -> Vec<&Term> {
        let inner: Vec<&Term> = match self {
            Self::Unary(_, term) | Self::Multiple(_, term) => vec![term],
            Self::Binary(_, terms) => terms.iter().collect(),
            Self::Eval(template) => template.terms().collect(),
            _ => Vec::new(),
        };
        [self].into_iter().chain(inner.into_iter().flat_map(Term::parts)).collect()
    }
}
