//! The nodes that a pattern stands for: one for each way of giving dtypes to its parts.

use std::sync::Arc;

use super::Rule;
use super::guard::{Binary, Class, Facts, Query, Term};
use super::pattern::{Node, Pattern, Shape, Test, covers, literal_bits};
use super::template::Bindings;
use crate::uop::text::expr::Kind;
use crate::uop::text::source::Parsed;
use crate::uop::{Arg, DType, Graph, Id, Op, Scalar, Sources, VarDecl};

/// How many ways of typing one pattern are looked at.
const MOST_ATTEMPTS: usize = 200_000;

/// A pattern as a node, with a variable for each of its leaves.
pub(super) struct Instance<'r> {
    pub rule: &'r Rule,
    pub graph: Graph,
    pub root: Id,
    pub leaves: Vec<Leaf>,
    /// The node of each name.
    pub nodes: Vec<Option<Id>>,
    /// The variables that stand for `const(..)` in the result.
    pub computed: Vec<(&'r Term, Id)>,
}

#[derive(Clone, Copy)]
pub(super) struct Leaf {
    pub var: Id,
    /// Whether the pattern matches only a constant here.
    pub is_const: bool,
}

/// What [`for_each`] has covered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    Complete,
    Partial,
    /// The pattern has this op, which is no arithmetic.
    Foreign(Op),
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
    &[I32, F32, U8, Index, Bool, I8, I16, I64, U16, U32, U64, F16, BF16, F64]
};

/// The lane counts to try: one, and where the rule can tell vectors apart, a few more and all that it states.
fn lane_counts(rule: &Rule) -> Vec<u16> {
    let mut counts = vec![1];
    let of_arg = |arg: &Arg| match arg {
        Arg::Custom(decl) => decl.operands.iter().chain([&decl.result]).map(|dtype| dtype.lanes()).collect(),
        Arg::Lanes(lanes) => {
            vec![lanes.len() as u16, lanes.iter().max().and_then(|last| (last | 1).checked_add(1)).unwrap_or(2)]
        }
        _ => Vec::new(),
    };
    let of_op = |op| match op {
        Op::Splat | Op::Iota | Op::Concat | Op::Pick | Op::Across => &[2, 4][..],
        Op::Bitcast => &[2],
        _ => &[],
    };
    for check in rule.variants.iter().filter(|variant| !variant.pattern.swapped).flat_map(|variant| &variant.checks) {
        match &check.test {
            Test::Op { op, .. } => counts.extend(of_op(*op)),
            Test::Dtype(dtype) => counts.push(dtype.lanes()),
            Test::Arg(arg) => counts.extend(of_arg(arg)),
            _ => {}
        }
    }
    for part in rule.template.iter().flat_map(|template| &template.tree) {
        if let Kind::Op(op, head) = &part.kind {
            counts.extend(of_op(*op));
            counts.extend(head.iter().flat_map(|head| &head.arg).flat_map(of_arg));
        }
    }
    for term in rule.guard.iter().flat_map(|condition| condition.term.parts()) {
        match term {
            Term::Query(Query::Lanes, _) => counts.extend([2, 3, 4, 8, 16, 32, 64, 128]),
            Term::Is(_, classes) => counts.extend(classes.iter().map(|class| match class {
                Class::Dtype(dtype) => dtype.lanes(),
                Class::Vector => 2,
                _ => 1,
            })),
            _ => {}
        }
    }
    counts.retain(|&count| count > 0);
    counts.sort_unstable();
    counts.dedup();
    counts
}

/// Visits each instance whose dtypes the guard admits, until `visit` returns `false`.
pub(super) fn for_each<'r>(rule: &'r Rule, mut visit: impl FnMut(Instance<'r>) -> bool) -> Coverage {
    let (lanes, mut coverage) = (lane_counts(rule), Coverage::Complete);
    let mut attempts = 0..MOST_ATTEMPTS;
    for variant in rule.variants.iter().filter(|variant| !variant.pattern.swapped) {
        let mut choices = Choices::default();
        loop {
            let (graph, nodes, root) = (Graph::new(), vec![None; rule.names.len()], Id::from_index(0));
            let instance = Instance { rule, graph, root, leaves: Vec::new(), nodes, computed: Vec::new() };
            let mut maker =
                Maker { instance, choices: &mut choices, lanes: &lanes, coverage: &mut coverage, likes: Vec::new() };
            let dtype = maker.any_dtype();
            let root = maker.make(&variant.pattern, dtype, None);
            let Maker { instance, likes, .. } = maker;
            let is_like = |&(slot, dtype): &(usize, DType)| {
                instance.nodes[slot].is_some_and(|id| instance.graph.dtype(id) == dtype)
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

struct Maker<'m, 'r> {
    instance: Instance<'r>,
    choices: &'m mut Choices,
    lanes: &'m [u16],
    coverage: &'m mut Coverage,
    likes: Vec<(usize, DType)>,
}

impl Maker<'_, '_> {
    fn any_dtype(&mut self) -> DType {
        DType::from(self.choices.choose(SCALARS)).with_lanes(self.choices.choose(self.lanes))
    }

    fn give_up(&mut self, coverage: Coverage) -> Option<Id> {
        *self.coverage = coverage;
        None
    }

    fn leaf(&mut self, dtype: DType, name: Option<usize>, is_const: bool) -> Option<Id> {
        let Instance { rule, graph, leaves, .. } = &mut self.instance;
        let name = name.map_or_else(|| format!("_{}", leaves.len() + 1), |slot| rule.names[slot].to_string());
        let var = graph.try_node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(name, None)))).ok()?;
        leaves.push(Leaf { var, is_const });
        Some(var)
    }

    fn make(&mut self, pattern: &Pattern, dtype: DType, name: Option<usize>) -> Option<Id> {
        match &pattern.shape {
            Shape::Any => self.leaf(dtype, name, false),
            Shape::Literal(literal) => Some(self.instance.graph.constant(dtype, literal_bits(*literal, dtype)?)),
            Shape::Typed(stated, inner) => covers(*stated, dtype).then(|| self.make(inner, dtype, name))?,
            Shape::Like(slot, inner) => {
                self.likes.push((*slot, dtype));
                self.make(inner, dtype, name)
            }
            Shape::Bind(slot, inner) => {
                let Some(earlier) = self.instance.nodes[*slot] else {
                    self.instance.nodes[*slot] = self.make(inner, dtype, Some(*slot));
                    return self.instance.nodes[*slot];
                };
                let leaf = self.instance.leaves.iter_mut().find(|leaf| leaf.var == earlier);
                match (&inner.shape, leaf) {
                    (Shape::Any, _) => {}
                    (Shape::Node(Node { op: Op::Const, arg: None, .. }, _), Some(leaf)) => leaf.is_const = true,
                    _ => return self.give_up(Coverage::Partial),
                }
                (self.instance.graph.dtype(earlier) == dtype).then_some(earlier)
            }
            Shape::Node(Node { op: Op::Const, arg: None, .. }, _) => self.leaf(dtype, name, true),
            Shape::Node(node, sources) => self.node(node, sources, dtype),
        }
    }

    fn node(&mut self, node: &Node, patterns: &[Arc<Pattern>], dtype: DType) -> Option<Id> {
        let op = node.op;
        let arg = match (op, &node.arg) {
            _ if node.rest.is_some() => return self.give_up(Coverage::Foreign(op)),
            (_, Some(arg)) => arg.clone(),
            (Op::Across, None) => Arg::Fold(self.choices.choose(&[Op::Add, Op::Mul, Op::Max])),
            (Op::Pick | Op::Custom, None) => return self.give_up(Coverage::Foreign(op)),
            _ => Arg::None,
        };
        let operand = match op {
            Op::Lt | Op::Ne | Op::Eq if !dtype.is_bool() => return None,
            Op::Lt | Op::Ne | Op::Eq | Op::Cast => dtype.with_scalar(self.choices.choose(SCALARS)),
            Op::Bitcast => Some(self.any_dtype()).filter(|from| from.bytes() == dtype.bytes())?,
            Op::Splat => dtype.with_lanes(1),
            Op::Const | Op::Iota | Op::Custom | Op::Pick | Op::Across | Op::Concat => dtype,
            _ if op.lanewise_arity().is_some() => dtype,
            _ => return self.give_up(Coverage::Foreign(op)),
        };
        let mut sources = Sources::new();
        for (position, pattern) in patterns.iter().enumerate() {
            let dtype = match (op, &arg) {
                (Op::Where, _) if position == 0 => dtype.with_scalar(Scalar::Bool),
                (Op::Pick | Op::Across | Op::Concat, _) => dtype.with_lanes(self.choices.choose(self.lanes)),
                (_, Arg::Custom(decl)) => *decl.operands.get(position).filter(|_| decl.result == dtype)?,
                _ => operand,
            };
            sources.push(self.make(pattern, dtype, None)?);
        }
        self.instance.graph.try_node(op, dtype, &sources, arg).ok()
    }
}

impl Instance<'_> {
    /// The rule's result over the same variables; `None` where Rust gives it.
    pub fn result(&mut self) -> Parsed<Option<Id>> {
        let (Some(template), dtype) = (&self.rule.template, self.graph.dtype(self.root)) else { return Ok(None) };
        let result = template.build(self, dtype)?;
        match result.map(|id| self.graph.dtype(id)) {
            Some(found) if found != dtype => {
                Err(template.span().fault(format!("the result is {found}, and the pattern {dtype}")))
            }
            _ => Ok(result),
        }
    }

    /// The dtypes of its leaves, for messages.
    pub fn typing(&self) -> String {
        let show = |leaf: &Leaf| format!("{}: {}", self.graph.brief(leaf.var), self.graph.dtype(leaf.var));
        self.leaves.iter().map(show).collect::<Vec<_>>().join(", ")
    }
}

impl Facts for Instance<'_> {
    fn graph(&self) -> &Graph {
        &self.graph
    }

    fn node(&self, slot: usize) -> Id {
        self.nodes[slot].unwrap_or(self.root)
    }

    fn predicate(&self, _: usize, _: &[usize]) -> Option<bool> {
        None
    }
}

impl<'r> Bindings<'r> for Instance<'r> {
    fn graph(&mut self) -> &mut Graph {
        &mut self.graph
    }

    fn node(&self, slot: usize) -> Id {
        Facts::node(self, slot)
    }

    fn rest(&self, _: usize) -> &[Id] {
        &[]
    }

    fn constant(&mut self, term: &'r Term, dtype: DType) -> Option<Id> {
        let decl = VarDecl::new(format!("const {}", self.computed.len()), None);
        let var = self.graph.try_node(Op::Var, dtype, &[], Arg::Var(Arc::new(decl))).ok()?;
        self.computed.push((term, var));
        Some(var)
    }

    fn call(&mut self, _: usize, _: &[Id]) -> Option<Id> {
        None
    }
}

impl Term {
    /// Itself and every term inside it.
    pub(super) fn parts(&self) -> Vec<&Term> {
        let inner: &[Term] = match self {
            Self::Unary(_, term) => std::slice::from_ref(term),
            Self::Binary(_, terms) => &terms[..],
            _ => &[],
        };
        [self].into_iter().chain(inner.iter().flat_map(Term::parts)).collect()
    }

    /// Whether dtypes alone decide it.
    pub(super) fn is_static(&self) -> bool {
        self.parts().into_iter().all(|part| match part {
            Self::Value(_) | Self::Predicate(..) => false,
            Self::Query(query, _) => !matches!(query, Query::Min | Query::Max | Query::Same | Query::Depends),
            Self::Is(_, classes) => !classes.iter().any(|class| matches!(class, Class::Op(_))),
            _ => true,
        })
    }

    fn may_hold(&self, instance: &Instance) -> bool {
        match self {
            Self::Binary(Binary::Both, terms) => terms.iter().all(|term| term.may_hold(instance)),
            Self::Binary(Binary::Either, terms) => terms.iter().any(|term| term.may_hold(instance)),
            _ if self.is_static() => self.holds(instance),
            _ => self.may_have_value(instance),
        }
    }

    fn may_have_value(&self, instance: &Instance) -> bool {
        match self {
            Self::Query(..) => self.evaluate(instance).is_some(),
            Self::Unary(_, term) => term.may_have_value(instance),
            Self::Binary(Binary::Both | Binary::Either, _) => true,
            Self::Binary(_, terms) => terms.iter().all(|term| term.may_have_value(instance)),
            _ => true,
        }
    }
}
