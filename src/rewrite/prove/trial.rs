//! Fires the real rule on real nodes, and compares what the evaluator makes of them.

use std::sync::Arc;

use super::inputs::{FloatValues, Input, Inputs, at_rank, rank, rank_limits};
use crate::rewrite::instance::Instance;
use crate::rewrite::matcher::Entry;
use crate::rewrite::readings::Readings;
use crate::rewrite::sample::{exactly, show_first_lanes, show_lanes, tolerance, ulp_distance};
use crate::uop::eval::{self, Evaluator};
use crate::uop::{Arg, Graph, Id, Op, Scalar, VarDecl, scalar};

/// All inputs are tried where they have at most this many bits.
const EXHAUSTIVE_BITS: u32 = 16;
/// How many inputs on which the rule has fired are kept to search from.
const MOST_STARTS: usize = 16;

#[derive(Default)]
pub(super) struct Tally {
    pub fired: usize,
    pub worst_ulp: u64,
    /// Whether floats were only held to a relative error.
    pub allows_rounding: bool,
    /// Whether the rule gave something that the evaluator cannot run.
    pub gave_no_meaning: bool,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        (self.fired, self.worst_ulp) = (self.fired + other.fired, self.worst_ulp.max(other.worst_ulp));
        self.allows_rounding |= other.allows_rounding;
        self.gave_no_meaning |= other.gave_no_meaning;
    }
}

/// What a rule has given, and evaluators for the node before and after.
type Fired = (Id, [Evaluator; 2]);

/// How an input has fared. Rules break where this changes.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Idle,
    Value,
    Truth(bool),
}

/// Its methods fail with a counterexample.
pub(super) struct Trial<'t, C> {
    instance: &'t Instance<'t>,
    entry: &'t Entry<C>,
    context: &'t mut C,
    graph: Graph,
    inputs: Inputs,
    /// For what the rule's freedoms allow beside the plain reading, over the instance's own variables.
    other_readings: Vec<Evaluator>,
    /// A float `max` may give either zero.
    zeros_are_alike: bool,
    /// Whether a zero can take the pattern through an infinity, which has no real value, to a finite result.
    has_poles: bool,
    /// The relative error that the narrowest float of the pattern may have.
    tolerance: f64,
    /// The last node that the rule was tried on, and what it gave.
    last: Option<(Id, Option<Fired>)>,
    starts: Vec<(Vec<Input>, Outcome)>,
    pub tally: Tally,
}

impl<'t, C> Trial<'t, C> {
    pub fn new(instance: &'t Instance<'t>, readings: &Readings, entry: &'t Entry<C>, context: &'t mut C) -> Self {
        let graph = instance.graph.clone();
        let mut floats = graph.postorder(instance.root);
        floats.retain(|&id| graph.dtype(id).is_float());
        let has = |ops: &[Op]| floats.iter().any(|&id| ops.contains(&graph.op(id)));
        let values = match readings.are_all {
            _ if instance.rule.is_fast_math() && !floats.is_empty() => FloatValues::ShortAndFinite,
            true => FloatValues::Any,
            false => FloatValues::Short,
        };
        Self {
            instance,
            entry,
            context,
            inputs: Inputs::new(instance, values),
            other_readings: readings.forms[1..].iter().filter_map(|&form| Evaluator::new(&graph, form).ok()).collect(),
            zeros_are_alike: has(&[Op::Max]) || floats.iter().any(|&id| graph.fold_op(id) == Some(Op::Max)),
            has_poles: has(&[Op::Div, Op::Recip, Op::Log2, Op::Pow]) && !has(&[Op::Where]),
            tolerance: floats.iter().map(|&id| tolerance(graph.dtype(id).scalar())).fold(0.0, f64::max),
            graph,
            last: None,
            starts: Vec::new(),
            tally: Tally { allows_rounding: values != FloatValues::Any, ..Tally::default() },
        }
    }

    /// Tries every input, if there are few enough.
    pub fn exhaust(&mut self) -> Result<bool, String> {
        let unknowns = self.inputs.unknowns.clone();
        let width = |kind: Scalar| if kind == Scalar::Bool { 1 } else { kind.bits() };
        let bits: u32 = unknowns.iter().map(|each| width(each.dtype.scalar()) * u32::from(each.dtype.lanes())).sum();
        if bits > EXHAUSTIVE_BITS || self.tally.allows_rounding {
            return Ok(false);
        }
        self.tally.fired = 0;
        for mut rest in 0..1u64 << bits {
            let mut inputs = Vec::new();
            for unknown in &unknowns {
                let kind = unknown.dtype.scalar();
                let lane = |_| {
                    let bits = rest & ((1 << width(kind)) - 1);
                    rest >>= width(kind);
                    scalar::wrap(kind, bits)
                };
                inputs.push(unknown.exactly((0..unknown.dtype.lanes()).map(lane).collect()));
            }
            self.run(&inputs)?;
        }
        Ok(true)
    }

    pub fn sample(&mut self, count: usize) -> Result<(), String> {
        for _ in 0..count {
            let inputs = self.inputs.draw();
            let outcome = self.run(&inputs)?;
            if outcome != Outcome::Idle && self.starts.len() < MOST_STARTS {
                self.starts.push((inputs, outcome));
            }
        }
        Ok(())
    }

    /// From some inputs on which the rule has fired, moves each leaf to where the guard ends or a comparison turns.
    pub fn probe_ends(&mut self, starts: usize) -> Result<(), String> {
        if self.tally.allows_rounding {
            return Ok(());
        }
        for (start, outcome) in std::mem::take(&mut self.starts).into_iter().take(starts) {
            for (position, unknown) in self.inputs.unknowns.clone().into_iter().enumerate() {
                let (kind, mut inputs) = (unknown.dtype.scalar(), start.clone());
                let mut is_alike_at = |rank: i128| {
                    let lanes = vec![at_rank(kind, rank); unknown.dtype.lanes().into()];
                    inputs[position] = Input { is_const: start[position].is_const, ..unknown.exactly(lanes) };
                    self.run(&inputs).map(|found| found == outcome)
                };
                for limit in rank_limits(kind) {
                    let (mut inside, mut outside) = (rank(kind, start[position].lanes[0]), limit);
                    if is_alike_at(limit)? {
                        continue;
                    }
                    while inside.abs_diff(outside) > 1 {
                        let middle = inside.midpoint(outside);
                        *(if is_alike_at(middle)? { &mut inside } else { &mut outside }) = middle;
                    }
                    (inside - 3..=inside + 3).try_for_each(|rank| is_alike_at(rank).map(drop))?;
                }
            }
        }
        Ok(())
    }

    /// Tries what the solver takes for a counterexample.
    pub fn confirm(&mut self, inputs: &[Input]) -> Result<(), String> {
        // On such values, an order of a sum that is not among the readings could give anything.
        if self.tally.allows_rounding && !self.instance.rule.is_fast_math() {
            return Ok(());
        }
        self.run(inputs)?;
        // The guard may have asked what no variable can say of itself.
        let constant =
            |input: &Input| Input { is_const: input.lanes.iter().all(|&lane| lane == input.lanes[0]), ..input.clone() };
        self.run(&inputs.iter().map(constant).collect::<Vec<_>>()).map(drop)
    }

    fn run(&mut self, inputs: &[Input]) -> Result<Outcome, String> {
        let mut pairs = Vec::new();
        for (leaf, input) in self.instance.leaves.iter().zip(inputs) {
            let (dtype, name) = (self.graph.dtype(leaf.var), self.instance.graph.name(leaf.var).unwrap_or_default());
            pairs.push(match input.is_const {
                true => (leaf.var, self.graph.constant(dtype, input.lanes[0])),
                false => (
                    leaf.var,
                    self.graph.node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(name, input.range)))),
                ),
            });
        }
        let before = self.graph.replace(self.instance.root, &pairs);
        if self.last.as_ref().is_none_or(|last| last.0 != before) {
            let after = self.entry.apply(&mut self.graph, before, self.context).ok().flatten();
            let evaluator = |id| Evaluator::new(&self.graph, id).ok();
            let fired = after.and_then(|after| Some((after, [evaluator(before)?, evaluator(after)?])));
            self.tally.gave_no_meaning |= after.is_some() && fired.is_none();
            self.last = Some((before, fired));
        }
        let Some((_, Some((after, evaluators)))) = &mut self.last else { return Ok(Outcome::Idle) };
        let lanes = |var| {
            let position = pairs.iter().position(|pair| pair.0 == var || pair.1 == var)?;
            let Input { lanes, is_const, .. } = &inputs[position];
            Some(if *is_const { vec![lanes[0]; lanes.len()] } else { lanes.clone() })
        };
        let evaluate = |evaluator: &mut Evaluator| evaluator.run(&mut [], &[], lanes).map(<[u64]>::to_vec).ok();
        let [Some(want), Some(got)] = evaluators.each_mut().map(evaluate) else { return Ok(Outcome::Idle) };
        let (after, kind) = (*after, self.graph.dtype(before).scalar());
        if self.instance.rule.is_fast_math() && want.iter().all(|&lane| !scalar::to_float(kind, lane).is_finite()) {
            return Ok(Outcome::Idle);
        }
        self.tally.fired += 1;
        let others: Vec<Vec<u64>> =
            self.other_readings.iter_mut().filter(|_| want != got).filter_map(evaluate).collect();
        let scale = if self.tally.allows_rounding { self.scale(inputs) } else { 0.0 };
        let is_at_pole = self.has_poles && inputs.iter().any(|input| input.lanes.contains(&0));
        let is_wrong = |&lane: &usize| {
            let mut allowed = [&want].into_iter().chain(&others).map(|reading| reading[lane]);
            !allowed.any(|want| self.agree(kind, [want, got[lane]], scale, is_at_pole))
        };
        match (0..want.len()).find(is_wrong) {
            Some(lane) => Err(self.counterexample(inputs, [(before, want), (after, got)], lane)),
            None if kind == Scalar::Bool => Ok(Outcome::Truth(want[0] != 0)),
            None => Ok(Outcome::Value),
        }
    }

    /// The largest finite magnitude among the rule's constants and these inputs, and at least 1.
    fn scale(&self, inputs: &[Input]) -> f64 {
        let floats = self.inputs.unknowns.iter().zip(inputs).filter(|(unknown, _)| unknown.dtype.is_float());
        let values = floats.flat_map(|(unknown, input)| {
            input.lanes.iter().map(|&lane| scalar::to_float(unknown.dtype.scalar(), lane))
        });
        let constants = self.inputs.constants.iter().filter_map(|constant| constant.float());
        values.chain(constants).map(f64::abs).filter(|value| value.is_finite()).fold(1.0, f64::max)
    }

    fn agree(&mut self, kind: Scalar, [want, got]: [u64; 2], scale: f64, is_at_pole: bool) -> bool {
        let [a, b] = [want, got].map(|lane| scalar::to_float(kind, lane));
        if kind.is_float() && self.tally.allows_rounding {
            return match (a.is_finite(), b.is_finite()) {
                (true, true) => (a - b).abs() <= 4.0 * self.tolerance * scale.max(a.abs()),
                (false, false) => true,
                (was_finite, _) => self.instance.rule.is_fast_math() && (!was_finite || is_at_pole),
            };
        }
        let distance =
            if kind.is_float() && self.zeros_are_alike && a == b { 0 } else { ulp_distance(kind, want, got) };
        let agrees = distance <= self.instance.rule.ulp && distance != u64::MAX;
        self.tally.worst_ulp = self.tally.worst_ulp.max(if agrees { distance } else { 0 });
        agrees
    }

    /// A `.uop` file, whose comments say what goes wrong.
    fn counterexample(&mut self, inputs: &[Input], sides: [(Id, Vec<u64>); 2], lane: usize) -> String {
        let (mut text, mut pairs) = (String::new(), Vec::new());
        for (leaf, input) in self.instance.leaves.iter().zip(inputs) {
            let (name, dtype) = (self.graph.brief(leaf.var).to_string(), self.graph.dtype(leaf.var));
            let lanes = if input.is_const { &input.lanes[..1] } else { &input.lanes };
            let range = input.range.filter(|_| !input.is_const).map(|(min, max)| format!(" in {min}..={max}"));
            let value = show_first_lanes(dtype.scalar(), lanes, usize::MAX);
            text += &format!("# {name}: {dtype}{} = {value}\n", range.unwrap_or_default());
            pairs.push((leaf.var, exactly(&mut self.graph, dtype, lanes)));
        }
        for (node, lanes) in &sides {
            let kind = self.graph.dtype(*node).scalar();
            text += &format!("# `{}` evaluates to {}", self.graph.brief(*node), show_lanes(kind, lanes));
            if lane > 0 {
                text += &format!(", with {} in lane {lane}", show_lanes(kind, &lanes[lane..=lane]));
            }
            text += "\n";
        }
        if !self.instance.rule.freedoms.is_empty() && !self.instance.rule.is_fast_math() {
            text += "# and nothing that its freedoms allow gives that\n";
        }
        // With its values put in, the expression needs no inputs. A guard may not take constants, though.
        let closed = self.graph.replace(self.instance.root, &pairs);
        let result = self.entry.apply(&mut self.graph, closed, self.context).ok().flatten();
        let is_wrong =
            result.is_some_and(|result| eval::value(&self.graph, result, |_| None).is_ok_and(|got| got == sides[1].1));
        format!("{text}{}", self.graph.display(if is_wrong { closed } else { sides[0].0 }))
    }
}
