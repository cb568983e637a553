//! In SMT, what guards ask beyond bounds. Known bits, divisors and the bounds of floats are any that are true of a node.

use super::bit_vectors;
use super::problem::{Problem, Theory};
use super::symbolic_guard::{Partial, Symbol, never, total};
use crate::rewrite::guard::{Datum, Facts, Query, Term, Unary};
use crate::rewrite::instance::Instance;
use crate::uop::{Id, Op};

/// A signed integer, with a width that holds it.
type Int = (String, u32);

impl Problem {
    pub(super) fn known_fact(&mut self, instance: &Instance, term: &Term) -> Option<Partial> {
        let graph = &instance.graph;
        let symbol = match *term {
            Term::Query(Query::Size, [slot, _]) => {
                Symbol::Int(self.arrays.sizes.get(&graph.storage(instance.node(slot)))?.clone(), 64)
            }
            Term::Query(Query::FirstLane, _) => {
                let Datum::Int(lane) = term.evaluate(instance)? else { return None };
                Symbol::Int(self.number(lane).0, self.number(lane).1)
            }
            Term::Query(query @ (Query::KnownZero | Query::KnownOne), [slot, _]) => {
                return self.known_bits(instance, instance.node(slot), query);
            }
            Term::Query(query @ (Query::FloatMin | Query::FloatMax), [slot, _]) => {
                return self.float_bound(instance, instance.node(slot), query);
            }
            Term::Multiple(slot, ref factor) => return self.multiple(instance, instance.node(slot), factor),
            Term::Eval(ref template) => {
                let Some(&(_, node)) = instance.evaluated.iter().find(|known| std::ptr::eq(known.0, &**template))
                else {
                    return Some(never());
                };
                let (kind, lane) = (graph.dtype(node).scalar(), self.lanes[&node].first()?.clone());
                let flags: Vec<String> =
                    template.names().map(|slot| self.is_const(instance, instance.node(slot))).collect();
                let value = self.settled(&lane, kind);
                return Some(Partial {
                    symbol: self.of_lane(value, kind),
                    defined: format!("(and true {})", flags.join(" ")),
                });
            }
            _ => return None,
        };
        Some(total(symbol))
    }

    fn known_bits(&mut self, instance: &Instance, node: Id, query: Query) -> Option<Partial> {
        let (kind, are_zero) = (instance.graph.dtype(node).scalar(), query == Query::KnownZero);
        if !kind.is_int() {
            return Some(never());
        }
        (self.theory == Theory::BitVectors).then_some(())?;
        let mask = self.once(format!("known {are_zero} {node:?}"), |problem| {
            let mask = problem.unknown(kind).term;
            let wanted = if are_zero { bit_vectors::constant(0, kind.bits()) } else { mask.clone() };
            for lane in problem.lanes[&node].clone() {
                problem.assume(&format!("(= (bvand {} {mask}) {wanted})", lane.term));
            }
            mask
        });
        // Above its width, an unsigned value is all zeros.
        let is_extended = are_zero && kind.is_unsigned();
        Some(total(if is_extended {
            Symbol::Int(format!("(concat #b1 {mask})"), kind.bits() + 1)
        } else {
            self.of_lane(mask, kind)
        }))
    }

    fn float_bound(&mut self, instance: &Instance, node: Id, query: Query) -> Option<Partial> {
        let (kind, is_least) = (instance.graph.dtype(node).scalar(), query == Query::FloatMin);
        if !kind.is_float() {
            return Some(never());
        }
        let defined = self.once(format!("has bounds {node:?}"), |problem| problem.declare("Bool"));
        let end = self.once(format!("float bound {is_least} {node:?}"), |problem| {
            let (end, at_most) = (problem.unknown(kind).term, if problem.over_reals() { "<=" } else { "fp.leq" });
            for lane in problem.lanes[&node].clone() {
                let [low, high] = if is_least { [&end, &lane.term] } else { [&lane.term, &end] };
                problem.assume(&format!("(=> {defined} ({at_most} {low} {high}))"));
            }
            end
        });
        Some(Partial { symbol: Symbol::Float(end, kind), defined })
    }

    fn multiple(&mut self, instance: &Instance, node: Id, factor: &Term) -> Option<Partial> {
        let (kind, Partial { symbol, defined }) = (instance.graph.dtype(node).scalar(), self.symbol(instance, factor)?);
        if !kind.is_int() {
            return Some(never());
        }
        let (factor, is_known) = (self.integer(symbol)?, self.declare("Bool"));
        for lane in self.lanes[&node].clone() {
            let value = self.settled(&lane, kind);
            let divides = self.divides(&factor, &self.integer(self.of_lane(value, kind))?)?;
            self.assume(&format!("(=> {is_known} {divides})"));
        }
        let is_not_zero = self.compare(Op::Ne, &factor, &self.number(0))?;
        Some(Partial { symbol: Symbol::Truth(is_known), defined: format!("(and {defined} {is_not_zero})") })
    }

    fn divides(&mut self, factor: &Int, value: &Int) -> Option<String> {
        let rest = self.integer_binary(Op::FloorMod, value.clone(), factor.clone())?;
        self.compare(Op::Eq, &self.integer(rest.symbol)?, &self.number(0))
    }

    /// Any common divisor stands in for the greatest, so what is proved holds for that too.
    pub(super) fn common_divisor(&mut self, a: &Int, b: &Int) -> Option<Partial> {
        let width = a.1.max(b.1) + 1;
        let sort = if self.theory == Theory::Integers { "Int".into() } else { format!("(_ BitVec {width})") };
        let divisor = (self.once(format!("gcd {} {}", a.0, b.0), |problem| problem.declare(&sort)), width);
        let facts =
            [self.divides(&divisor, a)?, self.divides(&divisor, b)?, self.compare(Op::Lt, &self.number(-1), &divisor)?];
        self.assume(&format!("(and {})", facts.join(" ")));
        Some(total(Symbol::Int(divisor.0, width)))
    }

    pub(super) fn count_bits(&mut self, op: Unary, value: &Int) -> Option<Partial> {
        (self.theory == Theory::BitVectors).then_some(())?;
        let (zero, number) = (self.number(0), |count: u32| bit_vectors::constant(count.into(), 9));
        let bit = |at: u32| format!("((_ extract {at} {at}) {})", value.0);
        let (count, defined) = if op == Unary::Ctz {
            let lowest = |rest: String, at: u32| format!("(ite (= {} #b1) {} {rest})", bit(at), number(at));
            ((0..value.1).rev().fold(number(0), lowest), self.compare(Op::Ne, value, &zero)?)
        } else {
            let ones: String = (0..value.1).map(|at| format!(" ((_ zero_extend 8) {})", bit(at))).collect();
            (format!("(bvadd {}{ones})", number(0)), self.compare(Op::Lt, &self.number(-1), value)?)
        };
        Some(Partial { symbol: Symbol::Int(self.define("(_ BitVec 9)", count), 9), defined })
    }
}
