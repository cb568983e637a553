//! The ways of giving dtypes to the parts of a pattern: all in turn, or one at random.

mod drawing;
mod memory;

use std::sync::Arc;

use super::guard::Term;
use super::instance::{Instance, Leaf};
use super::pattern::{Node, Pattern, Shape, Variant, literal_bits};
use super::template::Hole;
use super::{Rule, lanes};
use crate::uop::declared::{Generic, Operand, Returns};
use crate::uop::{Arg, DType, Graph, Id, Op, Scalar, Sources, VarDecl};
use drawing::Drawing;
pub(super) use drawing::draw;
use memory::Sort;

/// How many ways of typing one pattern are looked at.
const MOST_ATTEMPTS: usize = 200_000;

/// What [`for_each`] has covered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    Complete,
    /// Every typing, but with only the given counts where the rule leaves lanes open.
    GivenLanes,
    Partial,
    /// The pattern has this op, which can only be drawn.
    Foreign(Op),
}

impl Coverage {
    pub fn has_all_scalars(self) -> bool {
        matches!(self, Self::Complete | Self::GivenLanes)
    }
}

/// Counts through all sequences of choices, like an odometer whose wheels appear as they are asked for.
#[derive(Default)]
struct Choices {
    wheels: Vec<(usize, usize)>,
    used: usize,
}

impl Choices {
    fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        if self.used == self.wheels.len() {
            self.wheels.push((0, options.len()));
        }
        self.used += 1;
        options[self.wheels[self.used - 1].0]
    }

    fn advance(&mut self) -> bool {
        self.used = 0;
        while let Some((chosen, count)) = self.wheels.pop() {
            if chosen + 1 < count {
                self.wheels.push((chosen + 1, count));
                return true;
            }
        }
        false
    }
}

/// The common types first, so that a counterexample is in one of those.
const SCALARS: &[Scalar] = {
    use Scalar::*;
    &[I32, F32, U8, Index, Bool, I8, I16, I64, U16, U32, U64, F16, BF16, F64, F8E4M3, F8E5M2]
};

/// Visits each instance whose dtypes the guard admits, until `visit` returns `false`. Lanes that the rule leaves open
/// take each of `counts`.
pub(super) fn for_each<'r>(rule: &'r Rule, counts: &[u16], mut visit: impl FnMut(Instance<'r>) -> bool) -> Coverage {
    let (mut coverage, mut attempts) = (Coverage::Complete, 0..MOST_ATTEMPTS);
    for variant in rule.plain_variants() {
        let (mut choices, definitions) = (Choices::default(), definitions(rule, variant));
        loop {
            let mut maker =
                Maker::new(Instance::new(rule, variant.case), &mut choices, counts, &mut coverage, &definitions);
            let root = maker.root(variant);
            let Maker { mut instance, likes, .. } = maker;
            let root = root.filter(|_| instance.expand().is_ok());
            let is_like = |&(slot, node): &(usize, Id)| {
                instance.nodes[slot].is_some_and(|id| instance.graph.dtype(id) == instance.graph.dtype(node))
            };
            if let Some(root) = root
                && likes.iter().all(is_like)
                && rule.guard.iter().all(|condition| condition.term.may_hold(&instance))
                && !visit(Instance { root, ..instance })
            {
                return coverage;
            }
            if !choices.advance() {
                break;
            }
            if attempts.next().is_none() {
                return Coverage::Partial;
            }
        }
    }
    coverage
}

/// The first pattern that each name is given with `@` or `const(..)`, which may come after its first use.
fn definitions<'p>(rule: &Rule, variant: &'p Variant) -> Vec<Option<&'p Pattern>> {
    let mut definitions = vec![None; rule.names.len()];
    find_definitions(&variant.pattern, &mut definitions);
    definitions
}

fn find_definitions<'p>(pattern: &'p Pattern, definitions: &mut [Option<&'p Pattern>]) {
    match &pattern.shape {
        Shape::Any | Shape::Literal(_) => {}
        Shape::Bind(slot, inner) if !matches!(inner.shape, Shape::Any) => {
            definitions[*slot].get_or_insert(inner);
            find_definitions(inner, definitions);
        }
        Shape::Bind(_, inner) | Shape::Typed(_, inner) | Shape::Like(_, inner) => find_definitions(inner, definitions),
        Shape::Node(_, sources) | Shape::Chain(_, sources) => {
            sources.iter().for_each(|source| find_definitions(source, definitions))
        }
    }
}

/// Where a part's lanes come from. Of the sources of a lanewise op, the least in this order sets those of the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LanesFrom {
    Rule,
    Sources,
    Choice,
}

/// Its methods take the lanes that a part must have, or `None` where the part decides.
struct Maker<'m, 'r> {
    instance: Instance<'r>,
    choices: &'m mut Choices,
    counts: &'m [u16],
    coverage: &'m mut Coverage,
    definitions: &'m [Option<&'r Pattern>],
    /// The names whose nodes have been begun.
    begun: Vec<usize>,
    likes: Vec<(usize, Id)>,
    /// What a leaf must be in the place that is being made.
    sort: Sort,
    /// With one, choices are random and leaves are real nodes.
    drawing: Option<Drawing<'m>>,
}

impl<'m, 'r> Maker<'m, 'r> {
    fn new(
        instance: Instance<'r>,
        choices: &'m mut Choices,
        counts: &'m [u16],
        coverage: &'m mut Coverage,
        definitions: &'m [Option<&'r Pattern>],
    ) -> Self {
        let (begun, likes) = Default::default();
        Self { instance, choices, counts, coverage, definitions, begun, likes, sort: Sort::Value, drawing: None }
    }

    fn root(&mut self, variant: &Variant) -> Option<Id> {
        let fixed = variant.root_op.filter(|&op| op == Op::Range || op.lanewise_arity().is_none());
        let fixed = fixed.and_then(|op| Graph::new().infer_dtype(op, &[], &Arg::None));
        let scalar = fixed.map_or_else(|| self.scalar(), DType::scalar);
        self.make(&variant.pattern, scalar, None, None)
    }

    fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        match &mut self.drawing {
            Some(drawing) => options[drawing.random.below(options.len())],
            None => self.choices.choose(options),
        }
    }

    fn scalar(&mut self) -> Scalar {
        self.drawing.as_mut().and_then(Drawing::usual_scalar).unwrap_or_else(|| self.choose(SCALARS))
    }

    fn give_up(&mut self, coverage: Coverage) -> Option<Id> {
        if !matches!(self.coverage, Coverage::Foreign(_)) {
            *self.coverage = coverage;
        }
        None
    }

    fn dtype(&mut self, scalar: Scalar, lanes: Option<u16>) -> DType {
        DType::from(scalar).with_lanes(lanes.unwrap_or_else(|| {
            let count =
                self.drawing.as_mut().and_then(Drawing::usual_lanes).unwrap_or_else(|| self.choose(self.counts));
            self.instance.open_lanes.push(count);
            if *self.coverage == Coverage::Complete {
                *self.coverage = Coverage::GivenLanes;
            }
            count
        }))
    }

    fn lanes(&self, id: Id) -> u16 {
        self.instance.graph.dtype(id).lanes()
    }

    fn lanes_from(&self, pattern: &Pattern) -> LanesFrom {
        match &pattern.shape {
            Shape::Typed(dtype, _) if dtype.is_vector() => LanesFrom::Rule,
            Shape::Bind(slot, _) if lanes::listed(self.instance.rule, *slot).is_some() => LanesFrom::Rule,
            Shape::Bind(_, inner) | Shape::Typed(_, inner) | Shape::Like(_, inner) => self.lanes_from(inner),
            Shape::Node(Node { op: Op::Pick | Op::Across | Op::Custom, .. }, _) => LanesFrom::Rule,
            Shape::Node(Node { op: Op::Concat | Op::Bitcast, .. }, _) => LanesFrom::Sources,
            Shape::Node(node, sources) | Shape::Chain(node, sources) if !matches!(node.op, Op::Splat | Op::Load) => {
                sources.iter().map(|source| self.lanes_from(source)).min().unwrap_or(LanesFrom::Choice)
            }
            _ => LanesFrom::Choice,
        }
    }

    fn leaf(&mut self, scalar: Scalar, lanes: Option<u16>, name: Option<usize>, is_const: bool) -> Option<Id> {
        if self.sort != Sort::Value && !is_const {
            return self.other_leaf(scalar);
        }
        let dtype = self.dtype(scalar, lanes);
        if self.drawing.is_some() {
            return if is_const { self.drawn_constant(dtype) } else { self.drawn_value(dtype) };
        }
        let Instance { rule, graph, leaves, .. } = &mut self.instance;
        let name = name.map_or_else(|| format!("_{}", leaves.len() + 1), |slot| rule.names[slot].to_string());
        let var = graph.try_node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(name, None)))).ok()?;
        leaves.push(Leaf { var, is_const });
        Some(var)
    }

    fn make(&mut self, pattern: &Pattern, scalar: Scalar, lanes: Option<u16>, name: Option<usize>) -> Option<Id> {
        let id = match &pattern.shape {
            Shape::Any => self.leaf(scalar, lanes, name, false)?,
            Shape::Literal(literal) => {
                let (bits, dtype) = (literal_bits(*literal, scalar.into())?, self.dtype(scalar, lanes));
                self.instance.graph.try_node(Op::Const, dtype, &[], Arg::Bits(bits)).ok()?
            }
            Shape::Typed(stated, _) if stated.scalar() != scalar => return None,
            Shape::Typed(stated, inner) => {
                self.make(inner, scalar, stated.is_vector().then_some(stated.lanes()).or(lanes), name)?
            }
            Shape::Like(slot, inner) => {
                let id = self.make(inner, scalar, lanes, name)?;
                self.likes.push((*slot, id));
                id
            }
            Shape::Bind(slot, inner) => self.named(*slot, inner, scalar, lanes)?,
            Shape::Node(Node { op: Op::Const, arg: None, .. }, _) => self.leaf(scalar, lanes, name, true)?,
            Shape::Node(node, sources) => {
                self.sorted(Sort::Value, |this| this.node_with_rest(node, sources, scalar, lanes))?
            }
            Shape::Chain(node, terms) => self.sorted(Sort::Value, |this| this.chain(node, terms, scalar, lanes))?,
        };
        let dtype = self.instance.graph.dtype(id);
        (dtype.scalar() == scalar && lanes.is_none_or(|lanes| lanes == dtype.lanes())).then_some(id)
    }

    fn named(&mut self, slot: usize, inner: &Pattern, scalar: Scalar, lanes: Option<u16>) -> Option<Id> {
        let definition = self.definitions[slot].unwrap_or(inner);
        if !self.begun.contains(&slot) {
            self.begun.push(slot);
            let lanes = lanes.or_else(|| Some(self.choose(&lanes::listed(self.instance.rule, slot)?)));
            self.instance.nodes[slot] = Some(self.make(definition, scalar, lanes, Some(slot))?);
        }
        // A name that stands inside its own pattern has no node yet.
        let Some(id) = self.instance.nodes[slot] else { return self.give_up(Coverage::Partial) };
        match (&inner.shape, self.instance.leaves.iter_mut().find(|leaf| leaf.var == id)) {
            (Shape::Any, _) => {}
            _ if std::ptr::eq(inner, definition) => {}
            (Shape::Node(Node { op: Op::Const, arg: None, .. }, _), Some(leaf)) => leaf.is_const = true,
            _ => return self.give_up(Coverage::Partial),
        }
        Some(id)
    }

    fn sorted(&mut self, sort: Sort, make: impl FnOnce(&mut Self) -> Option<Id>) -> Option<Id> {
        let outer = std::mem::replace(&mut self.sort, sort);
        let made = make(self);
        self.sort = outer;
        made
    }

    fn name_rest(&mut self, node: &Node, whole: Id, rest: &[Id]) {
        if let Some(Some(slot)) = node.rest {
            (self.instance.nodes[slot], self.instance.lists[slot]) = (Some(whole), rest.into());
        }
    }

    /// Of integers, one more term stands for any number where the result only puts them in such a chain again.
    fn chain(&mut self, node: &Node, patterns: &[Arc<Pattern>], scalar: Scalar, lanes: Option<u16>) -> Option<Id> {
        let is_whole = !scalar.is_float() && node.rest.flatten().is_none_or(|slot| self.is_one_term(node.op, slot));
        self.instance.is_example |= !is_whole;
        let more = if node.rest.is_none() { 0 } else { self.choose(if is_whole { &[0, 1] } else { &[0, 1, 2] }) };
        let mut terms = self.lanewise_sources(node.op, &padded(patterns, patterns.len() + more), scalar, lanes)?;
        let rest = Sources::from_slice(&terms[patterns.len()..]);
        if !is_whole && terms.len() > 2 {
            let turn = self.choose(&[0, 1, 2]);
            terms.rotate_left(turn);
        }
        let (dtype, graph) = (self.instance.graph.dtype(terms[0]), &mut self.instance.graph);
        let whole = terms[1..]
            .iter()
            .try_fold(terms[0], |chain, &term| graph.try_node(node.op, dtype, &[chain, term], Arg::None).ok())?;
        self.name_rest(node, whole, &rest);
        Some(whole)
    }

    fn is_one_term(&self, op: Op, list: usize) -> bool {
        let rule = self.instance.rule;
        let is_split = |hole: &Hole| match *hole {
            Hole::Nth(slot, _) => slot == list,
            Hole::Chain(own, slot) => slot == list && own != op,
            _ => false,
        };
        let template = rule.templates.get(self.instance.case);
        template.is_some_and(|own| !own.holes.iter().any(is_split) && own.mentions.iter().all(|name| name.slot != list))
            && !rule.terms().any(|term| matches!(*term, Term::Len(slot) | Term::DependsOnAny(_, slot) if slot == list))
    }

    fn node_with_rest(
        &mut self,
        node: &Node,
        patterns: &[Arc<Pattern>],
        scalar: Scalar,
        lanes: Option<u16>,
    ) -> Option<Id> {
        if node.rest.is_none() {
            return self.node(node, patterns, scalar, lanes);
        }
        let count = self.source_count(node, patterns.len())?;
        let id = self.node(node, &padded(patterns, count), scalar, lanes)?;
        let rest = Sources::from_slice(self.instance.graph.sources(id).get(patterns.len()..)?);
        self.name_rest(node, id, &rest);
        Some(id)
    }

    fn node(&mut self, node: &Node, patterns: &[Arc<Pattern>], scalar: Scalar, lanes: Option<u16>) -> Option<Id> {
        let op = node.op;
        let arg = match (op, &node.arg) {
            (_, Some(arg)) => arg.clone(),
            (Op::Pick, None) if self.drawing.is_some() => return self.drawn_pick(patterns.first()?, scalar, lanes),
            (Op::Atomic, None) => Arg::Fold(self.choose(&[Op::Add, Op::Max])),
            (Op::Across | Op::Reduce, None) => Arg::Fold(self.choose(&[Op::Add, Op::Mul, Op::Max])),
            (Op::Pick | Op::Custom, None) => return self.give_up(Coverage::Foreign(op)),
            _ => Arg::None,
        };
        let mut sources = Sources::new();
        let dtype = match (op, &arg) {
            (_, Arg::Custom(decl)) if decl.is_generic() => {
                let generic = decl.generic.as_ref()?;
                let is_value = |operand: &Operand| !matches!(operand, Operand::Memory(_) | Operand::Statement);
                if self.drawing.is_none() && (op == Op::Effect || !generic.operands.iter().all(is_value)) {
                    return self.give_up(Coverage::Foreign(op));
                }
                sources = self.generic_sources(generic, patterns, scalar, lanes)?;
                decl.dtype(&self.instance.graph, &sources).unwrap_or_else(|| self.dtype(scalar, lanes))
            }
            (_, Arg::Custom(decl)) if decl.result.scalar() != scalar || decl.operands.len() != patterns.len() => {
                return None;
            }
            (_, Arg::Custom(decl)) => {
                for (pattern, operand) in patterns.iter().zip(&decl.operands) {
                    sources.push(self.make(pattern, operand.scalar(), Some(operand.lanes()), None)?);
                }
                decl.result
            }
            (Op::Const | Op::Iota | Op::Splat, _) => {
                for pattern in patterns {
                    sources.push(self.make(pattern, scalar, Some(1), None)?);
                }
                self.dtype(scalar, lanes)
            }
            (Op::Pick | Op::Across | Op::Concat, _) => {
                let mut left = lanes.filter(|_| op == Op::Concat);
                for (position, pattern) in patterns.iter().enumerate() {
                    let source = self.make(pattern, scalar, left.filter(|_| position + 1 == patterns.len()), None)?;
                    left = left.map(|left| left.saturating_sub(self.lanes(source)));
                    sources.push(source);
                }
                self.instance.graph.infer_dtype(op, &sources, &arg)?
            }
            (Op::Bitcast, _) => {
                let from = self.scalar();
                // A count that does not divide evenly gives a node that the graph refuses.
                let converted =
                    |lanes: u16, from: Scalar, to: Scalar| (usize::from(lanes) * from.bytes() / to.bytes()) as u16;
                let source =
                    self.make(patterns.first()?, from, lanes.map(|lanes| converted(lanes, scalar, from)), None)?;
                sources.extend(std::iter::repeat_n(source, patterns.len()));
                DType::from(scalar).with_lanes(converted(self.lanes(source), from, scalar))
            }
            _ if op.lanewise_arity().is_some() => {
                sources = self.lanewise_sources(op, patterns, scalar, lanes)?;
                DType::from(scalar).with_lanes(self.lanes(sources[0]))
            }
            (Op::Load | Op::Store | Op::Atomic, _) => return self.access(op, arg, patterns, scalar, lanes),
            _ => return self.other_node(node, arg, patterns, scalar, lanes),
        };
        self.instance.graph.try_node(op, dtype, &sources, arg).ok()
    }

    fn generic_sources(
        &mut self,
        generic: &Generic,
        patterns: &[Arc<Pattern>],
        scalar: Scalar,
        lanes: Option<u16>,
    ) -> Option<Sources> {
        let mut sources = Sources::new();
        for (position, pattern) in patterns.iter().enumerate() {
            let (scalar, lanes) = match *generic.operands.get(position)? {
                Operand::Like(earlier) => {
                    let dtype = self.instance.graph.dtype(sources[earlier]);
                    (dtype.scalar(), Some(dtype.lanes()))
                }
                Operand::Of(dtype) => (dtype.scalar(), dtype.is_vector().then_some(dtype.lanes())),
                _ if generic.returns == Returns::Like(position) => (scalar, lanes),
                _ => (self.scalar(), None),
            };
            let sort = match generic.operands[position] {
                Operand::Memory(_) => Sort::Memory,
                Operand::Statement => Sort::Statement,
                _ => Sort::Value,
            };
            sources.push(self.source(pattern, sort, scalar, lanes)?);
        }
        Some(sources)
    }

    fn lanewise_sources(
        &mut self,
        op: Op,
        patterns: &[Arc<Pattern>],
        scalar: Scalar,
        mut lanes: Option<u16>,
    ) -> Option<Sources> {
        let operand = match op {
            Op::Lt | Op::Ne | Op::Eq if scalar != Scalar::Bool => return None,
            Op::Lt | Op::Ne | Op::Eq | Op::Cast => self.scalar(),
            _ => scalar,
        };
        let mut order: Vec<usize> = (0..patterns.len()).collect();
        if lanes.is_none() {
            order.sort_by_cached_key(|&position| self.lanes_from(&patterns[position]));
        }
        let mut sources = Sources::from_elem(self.instance.root, patterns.len());
        for position in order {
            let scalar = if op == Op::Where && position == 0 { Scalar::Bool } else { operand };
            sources[position] = self.make(&patterns[position], scalar, lanes, None)?;
            lanes = Some(self.lanes(sources[position]));
        }
        Some(sources)
    }
}

/// The patterns, and then `_` up to this count.
fn padded(patterns: &[Arc<Pattern>], count: usize) -> Vec<Arc<Pattern>> {
    let any = Arc::new(Pattern { shape: Shape::Any, span: Default::default(), swapped: false });
    patterns.iter().cloned().chain(std::iter::repeat(any)).take(count.max(patterns.len())).collect()
}
