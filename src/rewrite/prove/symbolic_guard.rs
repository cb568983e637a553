//! Guards in SMT. What the compiler may know of a node, such as its bounds, is any value that is true of it.

use super::problem::{Problem, Theory};
use super::{bit_vectors, floats, integers};
use crate::rewrite::guard::{Binary, Class, Datum, Facts, Query, Term, Unary};
use crate::rewrite::instance::Instance;
use crate::rewrite::template;
use crate::uop::{Bounds, Id, Op, Scalar};

/// Guards compute in 128 bits, and fail where that overflows.
const GUARD_BITS: u32 = 128;

#[derive(Clone)]
pub(super) enum Symbol {
    Truth(String),
    /// A signed integer, with a width that holds it.
    Int(String, u32),
    Float(String, Scalar),
}

/// A value, and when it has one.
pub(super) struct Partial {
    pub symbol: Symbol,
    pub defined: String,
}

pub(super) fn total(symbol: Symbol) -> Partial {
    Partial { symbol, defined: "true".into() }
}

pub(super) fn never() -> Partial {
    Partial { symbol: Symbol::Truth("false".into()), defined: "false".into() }
}

impl Problem {
    /// Assumes the guard, and that each computed constant has its value.
    pub(super) fn assume_guard(&mut self, instance: &Instance) -> Option<()> {
        for leaf in instance.leaves.iter().filter(|leaf| leaf.is_const) {
            let flag = self.is_const(instance, leaf.var);
            self.assume(&flag);
        }
        for condition in &instance.rule.guard {
            let holds = self.holds(instance, &condition.term)?;
            self.assume(&holds);
        }
        for &(term, var) in &instance.computed {
            let (dtype, value) =
                (instance.graph.dtype(var), term.is_static().then(|| term.evaluate(instance)).flatten());
            let (encoded, defined) = match value.and_then(|value| template::encode(value, dtype)) {
                Some(lane) => (self.constant(dtype.scalar(), lane)?.term, "true".into()),
                None => {
                    let Partial { symbol, defined } = self.symbol(instance, term)?;
                    (self.encode(symbol, dtype.scalar())?, defined)
                }
            };
            let lanes: Vec<&str> = self.lanes[&var].iter().map(|lane| lane.term.as_str()).collect();
            self.assume(&format!("(and {defined} (= {encoded} {}))", lanes.join(" ")));
        }
        Some(())
    }

    /// A computed value as a lane. Where it does not fit, the rule does not fire.
    fn encode(&mut self, symbol: Symbol, kind: Scalar) -> Option<String> {
        match symbol {
            Symbol::Float(term, from) if kind == from || kind.is_float() && self.over_reals() => Some(term),
            Symbol::Float(term, _) if kind.is_float() => {
                Some(format!("((_ to_fp {}) RNE {term})", floats::format(kind)))
            }
            Symbol::Truth(term) if kind == Scalar::Bool => Some(term),
            _ if !kind.is_int() => None,
            _ => {
                let value = self.integer(symbol)?;
                let [least, most] = [Bounds::of(kind).min(), Bounds::of(kind).max()].map(|end| self.number(end));
                let outside = [self.compare(Op::Lt, &value, &least)?, self.compare(Op::Lt, &most, &value)?];
                self.assume(&format!("(not (or {}))", outside.join(" ")));
                Some(match self.theory {
                    Theory::BitVectors => bit_vectors::resize(&value.0, value.1, kind.bits(), true),
                    Theory::Integers => value.0,
                })
            }
        }
    }

    fn holds(&mut self, instance: &Instance, term: &Term) -> Option<String> {
        if term.is_static() {
            return Some(term.holds(instance).to_string());
        }
        let Partial { symbol, defined } = self.symbol(instance, term)?;
        let truth = match symbol {
            Symbol::Truth(truth) => truth,
            other => self.compare(Op::Eq, &self.integer(other)?, &self.number(1))?,
        };
        Some(format!("(and {defined} {truth})"))
    }

    pub(super) fn number(&self, value: i128) -> (String, u32) {
        let width = 129 - (value ^ value >> 127).leading_zeros();
        (
            if self.theory == Theory::Integers {
                integers::constant(value)
            } else {
                bit_vectors::constant(value, width)
            },
            width,
        )
    }

    pub(super) fn widened(&self, (term, from): &(String, u32), to: u32) -> String {
        if self.theory == Theory::Integers { term.clone() } else { bit_vectors::resize(term, *from, to, true) }
    }

    pub(super) fn integer(&self, symbol: Symbol) -> Option<(String, u32)> {
        match symbol {
            Symbol::Int(term, width) => Some((term, width)),
            Symbol::Truth(term) => {
                Some((format!("(ite {term} {} {})", self.number(1).0, self.widened(&self.number(0), 2)), 2))
            }
            Symbol::Float(..) => None,
        }
    }

    fn arithmetic(&mut self, op: Op, a: &(String, u32), b: &(String, u32), width: u32) -> Option<String> {
        let (a, b) = (self.widened(a, width), self.widened(b, width));
        if self.theory == Theory::Integers {
            self.exact_op(op, &a, &b)
        } else {
            bit_vectors::same_width_op(op, width, true, &a, &b)
        }
    }

    pub(super) fn compare(&mut self, op: Op, a: &(String, u32), b: &(String, u32)) -> Option<String> {
        self.arithmetic(op, a, b, a.1.max(b.1))
    }

    /// The value of a lane, given as its term.
    pub(super) fn of_lane(&self, term: String, kind: Scalar) -> Symbol {
        match self.theory {
            _ if kind == Scalar::Bool => Symbol::Truth(term),
            _ if kind.is_float() => Symbol::Float(term, kind),
            Theory::BitVectors if kind.is_unsigned() => {
                Symbol::Int(format!("((_ zero_extend 1) {term})"), kind.bits() + 1)
            }
            _ => Symbol::Int(term, kind.bits() + u32::from(kind.is_unsigned())),
        }
    }

    pub(super) fn is_const(&mut self, instance: &Instance, node: Id) -> String {
        if instance.graph.op(node) != Op::Var {
            return (instance.graph.op(node) == Op::Const).to_string();
        }
        let flag = self.once(format!("is const {node:?}"), |problem| {
            let (flag, lanes) = (problem.declare("Bool"), &problem.lanes[&node]);
            let terms: Vec<&str> = lanes.iter().chain(&lanes[..1]).map(|lane| lane.term.as_str()).collect();
            problem.assume(&format!("(=> {flag} (= {}))", terms.join(" ")));
            flag
        });
        self.constants.insert(node, flag.clone());
        flag
    }

    fn bounds_of(&mut self, instance: &Instance, node: Id) -> Option<[String; 2]> {
        if let Some(known) = self.bounds.get(&node) {
            return Some(known.clone());
        }
        let kind = instance.graph.dtype(node).scalar();
        let ends = [self.unknown(kind).term, self.unknown(kind).term];
        let [min, max] = ends.clone().map(|end| self.integer(self.of_lane(end, kind)));
        let (min, max) = (min?, max?);
        for lane in self.lanes[&node].clone() {
            let value = self.settled(&lane, kind);
            let value = self.integer(self.of_lane(value, kind))?;
            let outside = [self.compare(Op::Lt, &value, &min)?, self.compare(Op::Lt, &max, &value)?];
            self.assume(&format!("(not (or {}))", outside.join(" ")));
        }
        let is_const = self.is_const(instance, node);
        self.assume(&format!("(=> {is_const} (= {} {}))", ends[0], ends[1]));
        self.bounds.insert(node, ends.clone());
        Some(ends)
    }

    pub(super) fn symbol(&mut self, instance: &Instance, term: &Term) -> Option<Partial> {
        let kind = |slot: usize| instance.graph.dtype(instance.node(slot)).scalar();
        let symbol = match *term {
            _ if term.is_static() => match term.evaluate(instance) {
                Some(Datum::Int(value)) => Symbol::Int(self.number(value).0, self.number(value).1),
                Some(Datum::Float(value)) => {
                    Symbol::Float(self.constant(Scalar::F64, value.to_bits())?.term, Scalar::F64)
                }
                Some(Datum::Dtype(_)) => return None,
                None => return Some(never()),
            },
            Term::Value(slot) => {
                let value = self.settled(&self.lanes[&instance.node(slot)].first()?.clone(), kind(slot));
                return Some(Partial {
                    symbol: self.of_lane(value, kind(slot)),
                    defined: self.is_const(instance, instance.node(slot)),
                });
            }
            Term::Is(..)
                if term.holds(instance)
                    && !matches!(term, Term::Is(_, classes) if [Op::Var, Op::Param].iter().any(|&leaf| classes.contains(&Class::Op(leaf)))) =>
            {
                Symbol::Truth("true".into())
            }
            Term::Is(slot, ref classes) if classes[..] == [Class::Op(Op::Const)] => {
                Symbol::Truth(self.is_const(instance, instance.node(slot)))
            }
            Term::Query(Query::Min | Query::Max, [slot, _]) if kind(slot).is_float() => return Some(never()),
            Term::Query(query @ (Query::Min | Query::Max), [slot, _]) => {
                let [min, max] = self.bounds_of(instance, instance.node(slot))?;
                self.of_lane(if query == Query::Min { min } else { max }, kind(slot))
            }
            Term::Query(Query::Same, [slot, _]) if instance.graph.op(instance.node(slot)).is_memory() => {
                Symbol::Truth(term.holds(instance).to_string())
            }
            Term::Query(Query::Same, slots) => {
                let ([a, b], same) = (slots.map(|slot| instance.node(slot)), self.declare("Bool"));
                let pairs =
                    self.lanes[&a].iter().zip(&self.lanes[&b]).map(|(a, b)| format!(" (= {} {})", a.term, b.term));
                let equal = if instance.graph.dtype(a) == instance.graph.dtype(b) {
                    pairs.collect()
                } else {
                    " false".to_string()
                };
                self.assume(&format!("(=> {same} (and true{equal}))"));
                Symbol::Truth(same)
            }
            Term::Binary(op @ (Binary::Both | Binary::Either), ref terms) => {
                let (a, b) = (self.holds(instance, &terms[0])?, self.holds(instance, &terms[1])?);
                Symbol::Truth(format!("({} {a} {b})", if op == Binary::Both { "and" } else { "or" }))
            }
            Term::Unary(op, ref term) => {
                let Partial { symbol, defined } = self.symbol(instance, term)?;
                let result = self.unary(op, symbol)?;
                return Some(Partial { defined: format!("(and {defined} {})", result.defined), ..result });
            }
            Term::Binary(op, ref terms) => {
                let (a, b) = (self.symbol(instance, &terms[0])?, self.symbol(instance, &terms[1])?);
                let result = self.binary(op, a.symbol, b.symbol)?;
                return Some(Partial {
                    defined: format!("(and {} {} {})", a.defined, b.defined, result.defined),
                    ..result
                });
            }
            Term::Is(..)
            | Term::Predicate(..)
            | Term::OneUse(_)
            | Term::DependsOnAny(..)
            | Term::Query(Query::Depends, _) => Symbol::Truth(self.declare("Bool")),
            _ => return self.known_fact(instance, term),
        };
        Some(total(symbol))
    }

    fn unary(&mut self, op: Unary, symbol: Symbol) -> Option<Partial> {
        if let Symbol::Float(term, kind) = symbol {
            let name = match (op, self.over_reals()) {
                (Unary::Neg, false) => "fp.neg",
                (Unary::Neg, true) => "-",
                (Unary::Abs, false) => "fp.abs",
                _ => return None,
            };
            return Some(total(Symbol::Float(format!("({name} {term})"), kind)));
        }
        let (value, zero) = (self.integer(symbol)?, self.number(0));
        let powers: Vec<_> = (0..(value.1 - 1).min(GUARD_BITS - 1)).map(|count| self.number(1 << count)).collect();
        match op {
            Unary::Neg => self.integer_binary(Op::Sub, zero, value),
            Unary::Abs => {
                let negated = self.integer_binary(Op::Sub, zero, value.clone())?;
                let result = self.integer_binary(Op::Max, value, self.integer(negated.symbol)?)?;
                Some(Partial { defined: negated.defined, ..result })
            }
            Unary::IsPow2 => {
                let cases =
                    powers.iter().map(|power| self.compare(Op::Eq, &value, power)).collect::<Option<Vec<_>>>()?;
                let is_any = format!("(or false {})", cases.join(" "));
                if self.theory == Theory::Integers && self.cases.is_empty() {
                    self.cases = cases;
                }
                Some(total(Symbol::Truth(is_any)))
            }
            Unary::Ctz | Unary::Popcount => self.count_bits(op, &value),
            Unary::Derive(_) => Some(never()),
            Unary::Log2 => {
                let mut log = self.widened(&zero, 8);
                for (count, power) in powers.iter().enumerate() {
                    log = format!(
                        "(ite {} {log} {})",
                        self.compare(Op::Lt, &value, power)?,
                        self.widened(&self.number(count as i128), 8)
                    );
                }
                Some(Partial { symbol: Symbol::Int(log, 8), defined: self.compare(Op::Lt, &zero, &value)? })
            }
        }
    }

    fn binary(&mut self, op: Binary, a: Symbol, b: Symbol) -> Option<Partial> {
        if matches!(a, Symbol::Float(..)) || matches!(b, Symbol::Float(..)) {
            let (a, b) = (self.double(a)?, self.double(b)?);
            let [less, at_most, equal] =
                if self.over_reals() { ["<", "<=", "="] } else { ["fp.lt", "fp.leq", "fp.eq"] };
            return Some(total(Symbol::Truth(match op {
                Binary::AtMost => format!("({at_most} {a} {b})"),
                Binary::Op(Op::Lt) => format!("({less} {a} {b})"),
                Binary::Op(Op::Eq) => format!("({equal} {a} {b})"),
                Binary::Op(Op::Ne) => format!("(not ({equal} {a} {b}))"),
                _ => return None,
            })));
        }
        let (a, b) = (self.integer(a)?, self.integer(b)?);
        match op {
            Binary::Gcd => self.common_divisor(&a, &b),
            Binary::Min => {
                let (width, is_less) = (a.1.max(b.1), self.compare(Op::Lt, &a, &b)?);
                Some(total(Symbol::Int(
                    format!("(ite {is_less} {} {})", self.widened(&a, width), self.widened(&b, width)),
                    width,
                )))
            }
            Binary::Op(op) if !op.is_comparison() => self.integer_binary(op, a, b),
            Binary::Op(op) => Some(total(Symbol::Truth(self.compare(op, &a, &b)?))),
            _ => Some(total(Symbol::Truth(format!("(not {})", self.compare(Op::Lt, &b, &a)?)))),
        }
    }

    fn double(&mut self, symbol: Symbol) -> Option<String> {
        match (symbol, self.theory, self.over_reals()) {
            (Symbol::Float(term, _), _, true) => Some(term),
            (Symbol::Int(term, _), Theory::Integers, true) => Some(format!("(to_real {term})")),
            (Symbol::Float(term, _) | Symbol::Int(term, _), Theory::BitVectors, false) => {
                Some(format!("((_ to_fp {}) RNE {term})", floats::format(Scalar::F64)))
            }
            _ => None,
        }
    }

    pub(super) fn integer_binary(&mut self, op: Op, a: (String, u32), b: (String, u32)) -> Option<Partial> {
        let (zero, widest) = (self.number(0), a.1.max(b.1));
        let (width, mut defined) = match op {
            Op::Add | Op::Sub => (widest + 1, "true".into()),
            Op::Mul => (a.1 + b.1, "true".into()),
            Op::FloorDiv | Op::FloorMod => (widest + 1, self.compare(Op::Ne, &b, &zero)?),
            Op::Shl | Op::Shr => {
                let (negative, small) =
                    (self.compare(Op::Lt, &b, &zero)?, self.compare(Op::Lt, &b, &self.number(127))?);
                (widest + if op == Op::Shl { GUARD_BITS } else { 0 }, format!("(and (not {negative}) {small})"))
            }
            _ => (widest, "true".into()),
        };
        let mut value = (self.arithmetic(op, &a, &b, width)?, width);
        if width > GUARD_BITS {
            let outside = [
                self.compare(Op::Lt, &value, &self.number(i128::MIN))?,
                self.compare(Op::Lt, &self.number(i128::MAX), &value)?,
            ];
            defined = format!("(and {defined} (not (or {})))", outside.join(" "));
            value = (self.widened(&value, GUARD_BITS), GUARD_BITS);
        }
        let sort = if self.theory == Theory::Integers { "Int".into() } else { format!("(_ BitVec {})", value.1) };
        Some(Partial { symbol: Symbol::Int(self.define(&sort, value.0), value.1), defined })
    }
}
