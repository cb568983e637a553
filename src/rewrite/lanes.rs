//! The lane counts at which a rule is examined.

use std::sync::Arc;

use super::Rule;
use super::guard::{Class, Datum, Query, Term};
use super::meanings;
use super::pattern::Test;
use super::template::Hole;
use crate::uop::text::expr::Kind;
use crate::uop::{Arg, DType, Op, OpDecl, limits};

/// Where a rule that looks across lanes is tested too: odd counts, and those at which a lane's number outgrows a dtype.
pub(super) const FURTHER: &[u16] = &[3, 5, 6, 7, 8, 16, 17, 32, 64, 128, 129, 256, 257, 512, 2049, limits::LANES];

/// What a rule says about lanes.
pub(super) struct Lanes {
    /// The counts to give a node whose pattern leaves them open.
    pub counts: Vec<u16>,
    /// Whether it works lane by lane, so that those counts stand for all others.
    pub stand_for_all: bool,
    /// Whether it computes with `lanes(..)`, and so may fire at none of those counts.
    pub are_computed_with: bool,
}

/// The ops and the lane counts that a rule's text has.
#[derive(Default)]
struct Mentions {
    ops: Vec<Op>,
    counts: Vec<u16>,
}

impl Mentions {
    fn declared(&mut self, decl: &Arc<OpDecl>) {
        self.counts.extend(decl.operands.iter().chain([&decl.result]).map(|dtype| dtype.lanes()));
        for part in meanings::with_parts([decl].into_iter()).iter().filter(|part| part.is_generic()) {
            self.ops.extend(meanings::ops(part));
            self.counts.extend(meanings::dtypes(part).map(DType::lanes));
        }
    }

    fn argument(&mut self, arg: &Arg) {
        match arg {
            Arg::Custom(decl) => self.declared(decl),
            Arg::Lanes(lanes) => {
                self.counts.push(lanes.len() as u16);
                self.counts.extend(lanes.iter().max().and_then(|last| (last | 1).checked_add(1)));
            }
            _ => {}
        }
    }

    fn of(rule: &Rule) -> Self {
        let mut found = Self::default();
        for check in rule.plain_variants().flat_map(|variant| &variant.checks) {
            match &check.test {
                Test::Op { op, .. } => found.ops.push(*op),
                Test::Dtype(dtype) => found.counts.extend(dtype.is_vector().then_some(dtype.lanes())),
                Test::Arg(arg) => found.argument(arg),
                _ => {}
            }
        }
        for part in rule.templates.iter().flat_map(|template| &template.tree) {
            match &part.kind {
                Kind::Op(op, head) => {
                    found.ops.push(*op);
                    found.counts.extend(head.iter().flat_map(|head| head.dtype).map(DType::lanes));
                    head.iter().flat_map(|head| &head.arg).for_each(|arg| found.argument(arg));
                }
                Kind::Operator(op) => found.ops.push(*op),
                Kind::Stated(head) => found.counts.extend(head.dtype.map(DType::lanes)),
                Kind::Typed(dtype) => found.counts.push(dtype.lanes()),
                _ => {}
            }
        }
        for hole in rule.templates.iter().flat_map(|template| &template.holes) {
            match hole {
                Hole::Op(decl) => found.declared(decl),
                Hole::Constant(_, head) => found.counts.extend(head.dtype.map(DType::lanes)),
                _ => {}
            }
        }
        found.counts.retain(|&count| count > 1);
        for term in rule.terms() {
            match term {
                Term::Datum(Datum::Dtype(dtype)) => found.counts.push(dtype.lanes()),
                Term::Is(_, classes) => found.counts.extend(classes.iter().filter_map(|class| match class {
                    Class::Dtype(dtype) => dtype.is_vector().then_some(dtype.lanes()),
                    Class::Scalar | Class::Vector => Some(1),
                    _ => None,
                })),
                _ => {}
            }
        }
        found
    }
}

impl Lanes {
    pub fn of(rule: &Rule) -> Self {
        let Mentions { ops, counts: stated } = Mentions::of(rule);
        let are_computed_with = rule.terms().any(|term| matches!(term, Term::Query(Query::Lanes, _)));
        let mut counts = vec![1];
        counts.extend(&stated);
        // One count that the rule does not name does what every other such count does.
        counts.extend((2..).find(|count| !stated.contains(count)).filter(|_| !stated.is_empty()));
        let mut stand_for_all = !are_computed_with;
        for op in ops {
            match op {
                Op::Splat | Op::Iota | Op::Pick | Op::Across => counts.extend([2, 3, 4]),
                Op::Load | Op::Store => counts.extend([2, 3]),
                Op::Concat => counts.extend(stated.iter().flat_map(|whole| [whole / 2, whole / 4]).chain([2, 3])),
                Op::Bitcast => counts.extend([2, 8]),
                _ => continue,
            }
            stand_for_all = false;
        }
        if are_computed_with {
            let numbers = rule.terms().filter_map(|term| match term {
                Term::Datum(Datum::Int(number)) => u16::try_from(*number).ok().filter(|&count| count <= limits::LANES),
                _ => None,
            });
            counts.extend(numbers.flat_map(|count| [count.saturating_sub(1), count, count + 1]));
            counts.extend([2, 3, 4, 8, 16, 32, 64, 128]);
        }
        counts.retain(|count| (1..=limits::LANES).contains(count));
        counts.sort_unstable();
        counts.dedup();
        Self { counts, stand_for_all, are_computed_with }
    }
}

/// The only lane counts that the guard admits for a name, if it lists them.
pub(super) fn listed(rule: &Rule, name: usize) -> Option<Vec<u16>> {
    let count = |class: &Class| match class {
        Class::Scalar => Some(1),
        Class::Dtype(dtype) if dtype.is_vector() => Some(dtype.lanes()),
        _ => None,
    };
    let mut counts: Vec<u16> = rule.guard.iter().find_map(|condition| match &condition.term {
        Term::Is(slot, classes) if *slot == name => classes.iter().map(count).collect(),
        _ => None,
    })?;
    counts.sort_unstable();
    counts.dedup();
    Some(counts)
}
