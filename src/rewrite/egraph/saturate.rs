//! Applies rules to an e-graph. A match is rebuilt as real nodes, over variables that stand for classes and have
//! their bounds, so guards and results mean just what they mean to the greedy drivers.

use std::sync::Arc;

use egg::Id as Class;
use hashbrown::{HashMap, HashSet};

use super::language::{EGraph, Head, Known, Term, is_arithmetic};
use super::{Search, Stop};
use crate::error::Result;
use crate::rewrite::pattern::{Check, Test, covers, literal_bits};
use crate::uop::{Arg, Graph, Id, IdMap, Op, Sources, VarDecl};

/// Checks of patterns that the search may make, for each term that it may hold.
const CHECKS_PER_TERM: usize = 500;

/// The class that a check has found, and the term in it if the check asks for an op.
type Register<'e> = (Class, Option<&'e Term>);

/// Nodes that stand for terms.
#[derive(Default)]
struct StandIns {
    graph: Graph,
    classes: IdMap<Class>,
    variables: HashMap<(Class, i128, i128), Id>,
}

impl StandIns {
    fn of_class(&mut self, egraph: &EGraph, class: Class) -> Id {
        let Known { dtype, bounds, constant } = egraph[class].data;
        if let Some(bits) = constant {
            return self.graph.constant(dtype, bits);
        }
        *self.variables.entry((class, bounds.min(), bounds.max())).or_insert_with(|| {
            let range = bounds.min().try_into().ok().zip(bounds.max().try_into().ok()).filter(|_| !dtype.is_float());
            let var = self.graph.node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(class.to_string(), range))));
            self.classes.insert(var, class);
            var
        })
    }

    fn of_match(&mut self, egraph: &EGraph, checks: &[Check], registers: &[Register], at: usize) -> Id {
        let (_, Some(term)) = registers[at] else { return self.of_class(egraph, registers[at].0) };
        let source = |(position, &source): (usize, &Class)| {
            let is_there = |&other: &usize| {
                checks[other].place == Some((at as u16, position as u16)) && registers[other].1.is_some()
            };
            match (at + 1..checks.len()).find(is_there) {
                Some(inner) => self.of_match(egraph, checks, registers, inner),
                None => self.of_class(egraph, source),
            }
        };
        let sources: Sources = term.sources.iter().enumerate().map(source).collect();
        term.node(&mut self.graph, &sources)
    }

    /// `None` for a node that holds more than arithmetic.
    fn add(&self, egraph: &mut EGraph, id: Id) -> Option<Class> {
        if let Some(&class) = self.classes.get(&id) {
            return Some(class);
        }
        let sources = self.graph.sources(id);
        (is_arithmetic(&self.graph, id) || self.graph.op(id) == Op::Const).then_some(())?;
        let classes = sources.iter().map(|&source| self.add(egraph, source)).collect::<Option<_>>()?;
        Some(egraph.add_uncanonical(Term { sources: classes, ..Term::of(&self.graph, id, |_| Class::default()) }))
    }
}

/// Finds every way in which the checks hold, given those that `registers` has passed.
fn each_match<'e>(
    egraph: &'e EGraph,
    (checks, root): (&[Check], Class),
    registers: &mut Vec<Register<'e>>,
    allowance: &mut usize,
    found: &mut dyn FnMut(&[Register]),
) {
    let Some(check) = checks.get(registers.len()) else { return found(registers) };
    let Some(left) = allowance.checked_sub(1) else { return };
    *allowance = left;
    let below = |(user, position): (u16, u16)| {
        registers[usize::from(user)].1.map_or(root, |term| term.sources[usize::from(position)])
    };
    let class = check.place.map_or(root, below);
    let Known { dtype, constant, .. } = egraph[class].data;
    let passes = match check.test {
        Test::Any => true,
        Test::Op { op: Op::Const, .. } => constant.is_some(),
        Test::Op { op, .. } => {
            for term in egraph[class].nodes.iter().filter(|term| term.head == Head::Op(op)) {
                registers.push((class, Some(term)));
                each_match(egraph, (checks, root), registers, allowance, found);
                registers.pop();
            }
            return;
        }
        Test::Same(register) => class == registers[usize::from(register)].0,
        Test::Literal(literal) => constant.is_some() && constant == literal_bits(literal, dtype),
        Test::Dtype(stated) => covers(stated, dtype),
        Test::Like(register) => dtype == egraph[registers[usize::from(register)].0].data.dtype,
        Test::Arg(_) | Test::Axis(_) | Test::Chain { .. } | Test::Term(_) => false,
    };
    if passes {
        registers.push((class, None));
        each_match(egraph, (checks, root), registers, allowance, found);
        registers.pop();
    }
}

impl Search {
    /// Grows the e-graph until nothing new follows, the budget is spent, or `is_done`.
    pub(super) fn saturate(&self, egraph: &mut EGraph, is_done: impl Fn(&EGraph) -> bool) -> Result<Stop> {
        // egg times each rebuild for its log, and its real clock takes up to 200 ms to calibrate.
        quanta::with_clock(&quanta::Clock::mock().0, || self.run_rounds(egraph, is_done))
    }

    fn run_rounds(&self, egraph: &mut EGraph, is_done: impl Fn(&EGraph) -> bool) -> Result<Stop> {
        let (mut stand_ins, mut tried) = (StandIns::default(), HashSet::new());
        let (entries, mut allowance) =
            (Vec::from_iter(self.rules.entries()), self.terms.saturating_mul(CHECKS_PER_TERM));
        egraph.rebuild();
        for _ in 0..self.rounds {
            let mut classes: Vec<Class> = egraph.classes().map(|class| class.id).collect();
            classes.sort_unstable();
            let (mut matches, mut registers) = (Vec::new(), Vec::new());
            for class in classes {
                for same_op in egraph[class].nodes.chunk_by(|a, b| a.head == b.head) {
                    let Head::Op(op) = same_op[0].head else { continue };
                    for &(rule, form) in &self.forms[op.position()] {
                        let checks = &entries[rule].rule.variants[form].checks[..];
                        each_match(egraph, (checks, class), &mut registers, &mut allowance, &mut |registers| {
                            let top = registers.iter().position(|register| register.1.is_some()).unwrap_or(0);
                            let node = stand_ins.of_match(egraph, checks, registers, top);
                            matches.extend(tried.insert((rule, node)).then_some((rule, node)));
                        });
                    }
                }
            }
            // Earlier rules go first, for the budget may not reach to all.
            matches.sort_by_key(|&(rule, _)| rule);
            let mut has_grown = false;
            for (rule, node) in matches {
                if egraph.total_size() >= self.terms {
                    egraph.rebuild();
                    return Ok(Stop::Terms);
                }
                if let Some(new) = entries[rule].apply(&mut stand_ins.graph, node, &mut ())?
                    && let (Some(before), Some(after)) = (stand_ins.add(egraph, node), stand_ins.add(egraph, new))
                {
                    has_grown |= egraph.union_trusted(before, after, entries[rule].rule.name());
                }
            }
            egraph.rebuild();
            if allowance == 0 {
                return Ok(Stop::Terms);
            }
            if !has_grown || is_done(egraph) {
                return Ok(Stop::Done);
            }
        }
        Ok(Stop::Rounds)
    }
}
