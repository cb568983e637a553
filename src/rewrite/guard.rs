//! Guards, and the constants that results compute: exact arithmetic over what is known of the bound nodes.

use super::parse::Compiler;
use super::pattern::covers;
use crate::uop::text::expr::{Expr, Kind};
use crate::uop::text::literal::Literal;
use crate::uop::text::source::{Parsed, Span};
use crate::uop::{Bounds, DType, Graph, Id, Op, Scalar};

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
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unary {
    Neg,
    Abs,
    IsPow2,
    Log2,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binary {
    Op(Op),
    AtMost,
    Both,
    Either,
}

/// The nodes that a guard asks about.
pub(super) trait Facts {
    fn graph(&self) -> &Graph;
    fn node(&self, slot: usize) -> Id;
    fn predicate(&self, function: usize, slots: &[usize]) -> Option<bool>;
}

impl Class {
    fn from_name(name: &str) -> Option<Self> {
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
    pub fn ask(self, graph: &Graph, [a, b]: [Id; 2]) -> Option<Datum> {
        let dtype = graph.dtype(a);
        Some(Datum::Int(match self {
            Self::Dtype => return Some(Datum::Dtype(dtype)),
            Self::Bits => dtype.scalar().bits().into(),
            Self::Lanes => dtype.lanes().into(),
            Self::Same => (a == b).into(),
            Self::Depends => graph.depends_on(a, b).into(),
            Self::Lossless => is_lossless(dtype.scalar(), graph.dtype(b).scalar()).into(),
            _ if !dtype.is_int() && !dtype.is_bool() => return None,
            Self::Min => graph.bounds(a).min(),
            Self::Max => graph.bounds(a).max(),
            Self::Lowest => Bounds::of(dtype.scalar()).min(),
            Self::Highest => Bounds::of(dtype.scalar()).max(),
        }))
    }
}

impl Datum {
    pub fn float(self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            Self::Dtype(_) => None,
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
            Self::Value(slot) => {
                let id = facts.node(*slot);
                graph.const_int(id).map(Datum::Int).or_else(|| graph.const_float(id).map(Datum::Float))
            }
            Self::Is(slot, classes) => {
                let id = facts.node(*slot);
                truth(classes.iter().any(|class| class.has(graph.op(id), graph.dtype(id))))
            }
            Self::Query(query, slots) => query.ask(graph, slots.map(|slot| facts.node(slot))),
            Self::Unary(op, term) => op.apply(term.evaluate(facts)?),
            Self::Binary(Binary::Both, terms) => truth(terms.iter().all(|term| term.holds(facts))),
            Self::Binary(Binary::Either, terms) => truth(terms.iter().any(|term| term.holds(facts))),
            Self::Binary(op, terms) => op.apply(terms[0].evaluate(facts)?, terms[1].evaluate(facts)?),
            Self::Predicate(function, slots) => truth(facts.predicate(*function, slots)?),
        }
    }
}

impl Compiler<'_> {
    pub(super) fn term(&mut self, tree: &[Expr], at: u32) -> Parsed<Term> {
        let expr = &tree[at as usize];
        let word = self.source.slice(expr.span);
        let binary = match (&expr.kind, &expr.children[..]) {
            (Kind::Literal(Literal::Bool(value)), _) => return Ok(Term::Datum(Datum::Int((*value).into()))),
            (Kind::Literal(Literal::Int(value)), _) => return Ok(Term::Datum(Datum::Int(*value))),
            (Kind::Literal(Literal::Float(value)), _) => return Ok(Term::Datum(Datum::Float(*value))),
            (Kind::Name, _) => {
                let dtype = |fault| word.parse().map(|dtype| Term::Datum(Datum::Dtype(dtype))).map_err(|_| fault);
                return self.bound(expr.span, false).map(Term::Value).or_else(dtype);
            }
            (Kind::Is, classes) => {
                let class = |&at: &u32| {
                    let span = tree[at as usize].span;
                    let known = "expected a dtype, an op, int, signed, unsigned, float, scalar or vector";
                    Class::from_name(self.source.slice(span)).ok_or_else(|| span.fault(known))
                };
                let classes = classes.iter().map(class).collect::<Parsed<_>>()?;
                return Ok(Term::Is(self.bound(expr.span, false)?, classes));
            }
            (Kind::Operator(Op::Neg), &[value]) => {
                return Ok(Term::Unary(Unary::Neg, Box::new(self.term(tree, value)?)));
            }
            (Kind::Operator(Op::Div | Op::Load), _) => return Err(expr.span.fault(format!("guards have no `{word}`"))),
            (Kind::Operator(op) | Kind::Op(op @ Op::Max, None), [_, _]) => Binary::Op(*op),
            (Kind::AtMost, _) => Binary::AtMost,
            (Kind::Both, _) => Binary::Both,
            (Kind::Either, _) => Binary::Either,
            _ => return self.function_term(tree, expr, word),
        };
        Ok(Term::Binary(binary, Box::new([self.term(tree, expr.children[0])?, self.term(tree, expr.children[1])?])))
    }

    fn function_term(&mut self, tree: &[Expr], call: &Expr, name: &str) -> Parsed<Term> {
        let takes = |count: usize| match call.children.len() {
            given if given == count => Ok(()),
            given => Err(call.span.fault(format!("`{name}` takes {count} arguments, not {given}"))),
        };
        let unary = [("abs", Unary::Abs), ("is_pow2", Unary::IsPow2), ("log2", Unary::Log2)];
        if let Some(&(_, op)) = unary.iter().find(|entry| entry.0 == name) {
            takes(1)?;
            return Ok(Term::Unary(op, Box::new(self.term(tree, call.children[0])?)));
        }
        let slot = |&at: &u32| match &tree[at as usize] {
            Expr { kind: Kind::Name, span, .. } => self.bound(*span, false),
            other => Err(other.whole.fault(format!("`{name}` takes names that the pattern binds"))),
        };
        let slots = call.children.iter().map(slot).collect::<Parsed<Vec<_>>>();
        let (query, count) = match name {
            "min" => (Query::Min, 1),
            "max" => (Query::Max, 1),
            "lowest" => (Query::Lowest, 1),
            "highest" => (Query::Highest, 1),
            "bits" => (Query::Bits, 1),
            "lanes" => (Query::Lanes, 1),
            "dtype" => (Query::Dtype, 1),
            "same" => (Query::Same, 2),
            "depends" => (Query::Depends, 2),
            "lossless" => (Query::Lossless, 2),
            "is_const" => return takes(1).and(slots).map(|slots| Term::Is(slots[0], vec![Class::Op(Op::Const)])),
            _ => {
                let function = self.predicates.iter().position(|known| *known == name);
                let function = function.ok_or_else(|| call.span.fault(format!("unknown guard function `{name}`")))?;
                return Ok(Term::Predicate(function, slots?));
            }
        };
        takes(count).and(slots).map(|slots| Term::Query(query, [slots[0], slots[count - 1]]))
    }
}
