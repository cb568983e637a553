//! Reads the terms of guards and of computed constants.

use super::guard::{Binary, Class, Datum, Derived, Query, Term, Unary};
use super::parse::Compiler;
use crate::uop::Op;
use crate::uop::text::expr::{Expr, Kind};
use crate::uop::text::literal::Literal;
use crate::uop::text::source::Parsed;

/// The functions of nodes, each with the number of names that it takes.
pub(super) const QUERIES: &[(&str, Query, usize)] = &[
    ("min", Query::Min, 1),
    ("max", Query::Max, 1),
    ("lowest", Query::Lowest, 1),
    ("highest", Query::Highest, 1),
    ("bits", Query::Bits, 1),
    ("lanes", Query::Lanes, 1),
    ("dtype", Query::Dtype, 1),
    ("same", Query::Same, 2),
    ("depends", Query::Depends, 2),
    ("lossless", Query::Lossless, 2),
    ("known_zero", Query::KnownZero, 1),
    ("known_one", Query::KnownOne, 1),
    ("fmin", Query::FloatMin, 1),
    ("fmax", Query::FloatMax, 1),
    ("size", Query::Size, 1),
    ("first_lane", Query::FirstLane, 1),
];

const UNARY: &[(&str, Unary)] = &[
    ("abs", Unary::Abs),
    ("is_pow2", Unary::IsPow2),
    ("log2", Unary::Log2),
    ("ctz", Unary::Ctz),
    ("popcount", Unary::Popcount),
];

impl Compiler<'_> {
    pub(super) fn term(&mut self, tree: &[Expr], at: u32) -> Parsed<Term> {
        let expr = &tree[at as usize];
        let word = self.source.slice(expr.span);
        self.count_part(expr)?;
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
            (Kind::Operator(Op::Div), _) => {
                return Err(expr.span.fault("guards have no `/`; `eval(a / b)` divides floats, and `//` integers"));
            }
            (Kind::Operator(Op::Load), _) => return Err(expr.span.fault(format!("guards have no `{word}`"))),
            (Kind::Operator(op) | Kind::Op(op @ Op::Max, None), [_, _]) => Binary::Op(*op),
            (Kind::AtMost, _) => Binary::AtMost,
            (Kind::Both, _) => Binary::Both,
            (Kind::Either, _) => Binary::Either,
            _ => return self.function_term(tree, expr, word),
        };
        self.binary_term(tree, binary, expr)
    }

    fn binary_term(&mut self, tree: &[Expr], op: Binary, expr: &Expr) -> Parsed<Term> {
        Ok(Term::Binary(op, Box::new([self.term(tree, expr.children[0])?, self.term(tree, expr.children[1])?])))
    }

    /// A Rust function hides a built-in one of its name.
    fn function_term(&mut self, tree: &[Expr], call: &Expr, name: &str) -> Parsed<Term> {
        let arguments = &call.children[..];
        let takes = |count: usize| match arguments.len() {
            given if given == count => Ok(()),
            given => Err(call.span.fault(format!("`{name}` takes {count} arguments, not {given}"))),
        };
        let slot = |this: &Self, at: u32, is_many: bool| match &tree[at as usize] {
            Expr { kind: Kind::Name, span, .. } => this.bound(*span, is_many),
            Expr { kind: Kind::Spread, span, .. } if is_many => this.bound(*span, true),
            other => Err(other.whole.fault(format!("`{name}` takes names that the pattern binds"))),
        };
        if let Some(function) = self.predicates.iter().position(|known| *known == name) {
            let slots = arguments.iter().map(|&at| slot(self, at, false));
            return Ok(Term::Predicate(function, slots.collect::<Parsed<_>>()?));
        }
        if let Some(&(_, op)) = UNARY.iter().find(|entry| entry.0 == name) {
            takes(1)?;
            return Ok(Term::Unary(op, Box::new(self.term(tree, arguments[0])?)));
        }
        if let Some(derived) = Derived::from_name(name) {
            takes(1)?;
            let from = match self.term(tree, arguments[0])? {
                Term::Value(slot) => Term::Query(Query::Dtype, [slot; 2]),
                other => other,
            };
            return Ok(Term::Unary(Unary::Derive(derived), Box::new(from)));
        }
        match (name, arguments) {
            ("min", [_, _]) => self.binary_term(tree, Binary::Min, call),
            ("gcd", _) => takes(2).and_then(|()| self.binary_term(tree, Binary::Gcd, call)),
            ("multiple_of", _) => {
                takes(2)?;
                Ok(Term::Multiple(slot(self, arguments[0], false)?, Box::new(self.term(tree, arguments[1])?)))
            }
            ("depends", &[node, ranges]) if matches!(tree[ranges as usize].kind, Kind::Spread) => {
                Ok(Term::DependsOnAny(slot(self, node, false)?, slot(self, ranges, true)?))
            }
            ("one_use", _) => {
                self.counts_uses = true;
                takes(1).and_then(|()| slot(self, arguments[0], false)).map(Term::OneUse)
            }
            ("len", _) => takes(1).and_then(|()| slot(self, arguments[0], true)).map(Term::Len),
            ("is_const", _) => takes(1).and_then(|()| slot(self, arguments[0], false)).map(Term::is_const),
            ("eval", _) => takes(1).and_then(|()| self.evaluated(tree, arguments[0])).map(Box::new).map(Term::Eval),
            _ => {
                let unknown = || call.span.fault(format!("unknown guard function `{name}`"));
                let &(_, query, count) = QUERIES.iter().find(|entry| entry.0 == name).ok_or_else(unknown)?;
                takes(count)?;
                Ok(Term::Query(query, [slot(self, arguments[0], false)?, slot(self, arguments[count - 1], false)?]))
            }
        }
    }
}

impl Term {
    pub(super) fn is_const(slot: usize) -> Self {
        Self::Is(slot, vec![Class::Op(Op::Const)])
    }
}
