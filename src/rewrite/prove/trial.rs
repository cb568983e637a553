//! Fires the real rule on real nodes, and compares what the evaluator makes of them.

use std::sync::Arc;

use crate::rewrite::guard::{Class, Facts, Query, Term};
use crate::rewrite::instance::{Instance, Leaf};
use crate::rewrite::matcher::Entry;
use crate::rewrite::sample::{Random, show_lanes, tolerance, ulp_distance};
use crate::uop::eval::Evaluator;
use crate::uop::{Arg, Bounds, Graph, Id, Op, Scalar, VarDecl, scalar};

/// All inputs are tried where they have at most this many bits.
const EXHAUSTIVE_BITS: u32 = 16;

/// The value of a leaf, and what the compiler knows of it.
#[derive(Clone)]
pub(super) struct Input {
    pub lanes: Vec<u64>,
    pub range: Option<(i64, i64)>,
    pub is_const: bool,
}

#[derive(Default)]
pub(super) struct Tally {
    pub fired: usize,
    pub worst_ulp: u64,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        (self.fired, self.worst_ulp) = (self.fired + other.fired, self.worst_ulp.max(other.worst_ulp));
    }
}

/// What a guard or a closure can ask of a leaf.
#[derive(Clone, Copy)]
struct Interest {
    value: bool,
    bounds: bool,
}

/// What a rule has given, and evaluators for the node before and after.
type Fired = (Id, [Evaluator; 2]);

/// Its methods fail with a counterexample.
pub(super) struct Trial<'t, C> {
    instance: &'t Instance<'t>,
    entry: &'t Entry<C>,
    context: &'t mut C,
    graph: Graph,
    random: Random,
    interests: Vec<Interest>,
    /// A float `max` may give either zero.
    zeros_are_alike: bool,
    /// The last node that the rule was tried on, and what it gave.
    last: Option<(Id, Option<Fired>)>,
    pub tally: Tally,
}

impl<'t, C> Trial<'t, C> {
    pub fn new(instance: &'t Instance<'t>, entry: &'t Entry<C>, context: &'t mut C) -> Self {
        let terms = instance
            .rule
            .guard
            .iter()
            .map(|condition| &condition.term)
            .chain(instance.computed.iter().map(|pair| pair.0));
        let terms: Vec<&Term> = terms.flat_map(Term::parts).collect();
        let asks_rust = !instance.rule.is_text() || terms.iter().any(|term| matches!(term, Term::Predicate(..)));
        let interest = |leaf: &Leaf| Interest {
            value: asks_rust
                || terms.iter().any(|term| match term {
                    Term::Value(slot) => instance.node(*slot) == leaf.var,
                    Term::Is(slot, classes) => {
                        instance.node(*slot) == leaf.var && classes.contains(&Class::Op(Op::Const))
                    }
                    _ => false,
                }),
            bounds: asks_rust || terms.iter().any(|term| matches!(term, Term::Query(Query::Min | Query::Max, _))),
        };
        let graph = instance.graph.clone();
        let zeros_are_alike =
            graph.postorder(instance.root).into_iter().any(|id| graph.op(id) == Op::Max && graph.dtype(id).is_float());
        let interests = instance.leaves.iter().map(interest).collect();
        Self {
            instance,
            entry,
            context,
            graph,
            random: Random(1),
            interests,
            zeros_are_alike,
            last: None,
            tally: Tally::default(),
        }
    }

    /// Tries every input, if there are few enough.
    pub fn exhaust(&mut self) -> Result<bool, String> {
        let dtypes: Vec<_> = self.instance.leaves.iter().map(|leaf| self.graph.dtype(leaf.var)).collect();
        let width = |kind: Scalar| if kind == Scalar::Bool { 1 } else { kind.bits() };
        let bits: u32 = dtypes.iter().map(|dtype| width(dtype.scalar()) * u32::from(dtype.lanes())).sum();
        if bits > EXHAUSTIVE_BITS || !self.instance.rule.freedoms.is_empty() {
            return Ok(false);
        }
        self.tally.fired = 0;
        for mut rest in 0..1u64 << bits {
            let mut inputs = Vec::new();
            for ((dtype, leaf), interest) in dtypes.iter().zip(&self.instance.leaves).zip(&self.interests) {
                let lane = |_| {
                    let bits = rest & ((1 << width(dtype.scalar())) - 1);
                    rest >>= width(dtype.scalar());
                    scalar::wrap(dtype.scalar(), bits)
                };
                let lanes: Vec<u64> = (0..dtype.lanes()).map(lane).collect();
                let range = hull(dtype.scalar(), &lanes).filter(|_| interest.bounds);
                inputs.push(Input { lanes, range, is_const: leaf.is_const || interest.value });
            }
            self.run(&inputs)?;
        }
        Ok(true)
    }

    pub fn sample(&mut self, count: usize) -> Result<(), String> {
        (0..count).try_for_each(|_| {
            let inputs: Vec<Input> = (0..self.interests.len()).map(|position| self.random_input(position)).collect();
            self.run(&inputs)
        })
    }

    fn random_input(&mut self, position: usize) -> Input {
        let (leaf, interest, random) = (self.instance.leaves[position], self.interests[position], &mut self.random);
        let dtype = self.graph.dtype(leaf.var);
        let kind = dtype.scalar();
        let lane = |_| match kind.is_float() && !self.instance.rule.freedoms.is_empty() {
            // Few digits and no extremes, so that rounding cannot pass for a fault.
            true => scalar::from_float(kind, (random.below(33) as f64 - 16.0) / 4.0),
            false => random.edge(kind),
        };
        let lanes: Vec<u64> = (0..dtype.lanes()).map(lane).collect();
        let range = hull(kind, &lanes).filter(|_| interest.bounds).map(|(min, max)| {
            let all = Bounds::of(kind);
            let lower = random.within(Bounds::new(all.min(), min.into())) as i64;
            let upper = random.within(Bounds::new(max.into(), all.max().min(i64::MAX.into()))) as i64;
            (if random.below(4) == 0 { lower } else { min }, if random.below(4) == 0 { upper } else { max })
        });
        Input { lanes, range, is_const: leaf.is_const || interest.value && random.below(3) > 0 }
    }

    pub fn run(&mut self, inputs: &[Input]) -> Result<(), String> {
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
            self.last = Some((before, after.and_then(|after| Some((after, [evaluator(before)?, evaluator(after)?])))));
        }
        let Some((_, Some((after, evaluators)))) = &mut self.last else { return Ok(()) };
        let lanes = |var| Some(inputs[pairs.iter().position(|pair| pair.1 == var)?].lanes.clone());
        let [Ok(want), Ok(got)] =
            evaluators.each_mut().map(|evaluator| evaluator.run(&mut [], &[], lanes).map(<[u64]>::to_vec))
        else {
            return Ok(());
        };
        let (after, kind) = (*after, self.graph.dtype(before).scalar());
        self.tally.fired += 1;
        if want.iter().zip(&got).all(|(&want, &got)| self.agree(kind, want, got, inputs)) {
            return Ok(());
        }
        let mut text = String::from(" by");
        for (leaf, input) in self.instance.leaves.iter().zip(inputs) {
            let (name, dtype) = (self.graph.brief(leaf.var), self.graph.dtype(leaf.var));
            let range = input.range.filter(|_| !input.is_const).map(|(min, max)| format!(" in {min}..={max}"));
            text += &format!(
                "\n    {name}: {dtype}{} = {}",
                range.unwrap_or_default(),
                show_lanes(dtype.scalar(), &input.lanes)
            );
        }
        for (node, lanes) in [(before, want), (after, got)] {
            text += &format!("\n    `{}` evaluates to {}", self.graph.brief(node), show_lanes(kind, &lanes));
        }
        Err(text)
    }

    fn agree(&mut self, kind: Scalar, want: u64, got: u64, inputs: &[Input]) -> bool {
        let [a, b] = [want, got].map(|lane| scalar::to_float(kind, lane));
        if kind.is_float() && !self.instance.rule.freedoms.is_empty() {
            let leaves = self.instance.leaves.iter().map(|leaf| self.graph.dtype(leaf.var).scalar()).zip(inputs);
            let (mut scale, mut allowed) = (a.abs().max(1.0), tolerance(kind));
            for (kind, input) in leaves.filter(|(kind, _)| kind.is_float()) {
                scale = input.lanes.iter().fold(scale, |scale, &lane| scale.max(scalar::to_float(kind, lane).abs()));
                allowed = allowed.max(tolerance(kind));
            }
            return !a.is_finite()
                || !b.is_finite() && self.passes_infinity(inputs)
                || (a - b).abs() <= 4.0 * allowed * scale;
        }
        let distance =
            if kind.is_float() && self.zeros_are_alike && a == b { 0 } else { ulp_distance(kind, want, got) };
        self.tally.worst_ulp = self.tally.worst_ulp.max(distance);
        distance <= self.instance.rule.ulp && distance != u64::MAX
    }

    /// Whether an input is zero, so that a step on the way may have had no real value.
    fn passes_infinity(&self, inputs: &[Input]) -> bool {
        inputs.iter().any(|input| input.lanes.contains(&0))
    }
}

/// The least and greatest of integer lanes, if a variable can have that range.
fn hull(kind: Scalar, lanes: &[u64]) -> Option<(i64, i64)> {
    let values = lanes.iter().map(|&lane| scalar::to_int(kind, lane)).filter(|_| !kind.is_float());
    values.clone().min()?.try_into().ok().zip(values.max()?.try_into().ok())
}
