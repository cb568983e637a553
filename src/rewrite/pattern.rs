//! Patterns. Alternatives and commutative operators expand into variants, each a straight list of checks.

use std::sync::Arc;

use smallvec::SmallVec;

use super::chains;
use super::parse::Compiler;
use crate::uop::text::expr::{Expr, Head, Kind};
use crate::uop::text::literal::Literal;
use crate::uop::text::source::{Parsed, Span};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, Sources};

/// Variants of one rule.
const MOST_VARIANTS: usize = 4096;

/// A pattern with no alternatives, whose sources are in a fixed order.
pub(super) struct Pattern {
    pub shape: Shape,
    pub span: Span,
    /// Whether it differs from what was written by the order of some operands.
    pub swapped: bool,
}

impl Pattern {
    /// Its shape, and those that it wraps with a name or a dtype.
    pub fn layers(&self) -> impl Iterator<Item = &Shape> {
        std::iter::successors(Some(&self.shape), |shape| match shape {
            Shape::Bind(_, inner) | Shape::Typed(_, inner) | Shape::Like(_, inner) => Some(&inner.shape),
            _ => None,
        })
    }
}

pub(super) type Parts = SmallVec<[Arc<Pattern>; 3]>;

#[derive(Clone)]
pub(super) enum Shape {
    Any,
    Literal(Literal),
    Bind(usize, Arc<Pattern>),
    Typed(DType, Arc<Pattern>),
    /// Has the dtype of a bound name.
    Like(usize, Arc<Pattern>),
    Node(Node, Parts),
    /// Has these among the terms of a chain of the node's op, in any order.
    Chain(Node, Parts),
}

#[derive(Clone)]
pub(super) struct Node {
    pub op: Op,
    pub arg: Option<Arg>,
    pub kind: Option<AxisKind>,
    /// Whether more sources may follow, and the name that they get.
    pub rest: Option<Option<usize>>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Test {
    Any,
    Op {
        op: Op,
        sources: usize,
        or_more: bool,
    },
    Same(u16),
    Literal(Literal),
    Dtype(DType),
    Like(u16),
    Arg(Arg),
    Axis(AxisKind),
    Chain {
        op: Op,
        exactly: Option<usize>,
    },
    /// Takes in turn each term that is left of the chain in this register.
    Term(u16),
}

/// The position that stands for a register's own node, and not for one of its sources.
pub(super) const ITSELF: u16 = u16::MAX;

/// Tests one node, and leaves it in the register that has the check's number.
#[derive(Clone)]
pub(super) struct Check {
    /// The register of the node's user and the position among its sources; `None` for the root.
    pub place: Option<(u16, u16)>,
    pub test: Test,
    pub span: Span,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Unbound,
    Node(u16),
    /// The sources of a register's node from this position on.
    Rest(u16, u16),
    /// The terms that are left of the chain in a register.
    Others(u16),
}

pub(super) struct Variant {
    pub pattern: Arc<Pattern>,
    pub checks: Vec<Check>,
    /// Where each of the rule's names is found.
    pub slots: Vec<Slot>,
    /// The position of its result among those of the rule, which has one for each value of its op variables.
    pub case: usize,
    /// Whether it can match one node in several ways.
    pub has_chains: bool,
    /// The op that it needs at its root, if it needs one.
    pub root_op: Option<Op>,
}

pub(super) type Registers = SmallVec<[Id; 32]>;

/// A scalar dtype in a rule stands for its vectors too.
pub(super) fn covers(stated: DType, found: DType) -> bool {
    stated == found || stated == found.with_lanes(1)
}

/// The lane that a literal of a pattern matches. `0` matches only integers, and `0.0` only floats.
pub(super) fn literal_bits(literal: Literal, dtype: DType) -> Option<u64> {
    if matches!(literal, Literal::Int(_)) && !dtype.is_int() { None } else { literal.encode(dtype.scalar()) }
}

impl Variant {
    /// Whether one without chains matches. `registers` then holds the nodes of all checks that passed.
    #[inline]
    pub fn run(&self, graph: &Graph, root: Id, registers: &mut Registers) -> bool {
        registers.clear();
        self.checks.iter().all(|check| {
            let id = check.node(graph, root, registers);
            let passes = check.passes(graph, id, registers);
            if passes {
                registers.push(id);
            }
            passes
        })
    }

    pub fn new(pattern: Arc<Pattern>, names: usize, case: usize) -> Parsed<Self> {
        let (checks, slots) = (Vec::with_capacity(8), vec![Slot::Unbound; names]);
        let mut variant = Self { pattern: pattern.clone(), checks, slots, case, has_chains: false, root_op: None };
        let mut likes = Vec::new();
        variant.flatten(&pattern, None, &mut likes)?;
        for (slot, place, span) in likes {
            let Slot::Node(register) = variant.slots[slot] else {
                return Err(span.fault("its dtype is neither a dtype nor a name that the pattern binds"));
            };
            variant.checks.push(Check { place, test: Test::Like(register), span });
        }
        let mut at_root = variant.checks.iter().filter(|check| check.place.is_none());
        variant.root_op = at_root.find_map(|check| match check.test {
            Test::Op { op, .. } => Some(op),
            Test::Literal(_) => Some(Op::Const),
            _ => None,
        });
        Ok(variant)
    }

    fn flatten(&mut self, pattern: &Pattern, place: Place, likes: &mut Vec<(usize, Place, Span)>) -> Parsed<()> {
        let (span, register) = (pattern.span, self.checks.len() as u16);
        let mut check = |test| self.checks.push(Check { place, test, span });
        match &pattern.shape {
            Shape::Any => {}
            Shape::Literal(literal) => check(Test::Literal(*literal)),
            Shape::Typed(dtype, inner) => {
                check(Test::Dtype(*dtype));
                self.flatten(inner, place, likes)?;
            }
            Shape::Like(slot, inner) => {
                likes.push((*slot, place, span));
                self.flatten(inner, place, likes)?;
            }
            Shape::Bind(slot, inner) => {
                match self.slots[*slot] {
                    Slot::Node(earlier) => check(Test::Same(earlier)),
                    _ => {
                        check(Test::Any);
                        self.slots[*slot] = Slot::Node(register);
                    }
                }
                self.flatten(inner, place, likes)?;
            }
            Shape::Node(node, sources) => {
                check(Test::Op { op: node.op, sources: sources.len(), or_more: node.rest.is_some() });
                node.arg.clone().map(Test::Arg).into_iter().chain(node.kind.map(Test::Axis)).for_each(check);
                self.name_rest(node, Slot::Rest(register, sources.len() as u16), span)?;
                for (position, source) in sources.iter().enumerate() {
                    self.flatten(source, Some((register, position as u16)), likes)?;
                }
            }
            Shape::Chain(node, terms) => {
                if terms.len() > 1 {
                    check(Test::Op { op: node.op, sources: 2, or_more: false });
                }
                check(Test::Chain { op: node.op, exactly: node.rest.is_none().then_some(terms.len()) });
                let chain = self.checks.len() as u16 - 1;
                self.name_rest(node, Slot::Others(chain), span)?;
                self.has_chains = true;
                for term in terms {
                    self.checks.push(Check { place: Some((chain, ITSELF)), test: Test::Term(chain), span });
                    self.flatten(term, Some((self.checks.len() as u16 - 1, ITSELF)), likes)?;
                }
            }
        }
        Ok(())
    }

    fn name_rest(&mut self, node: &Node, rest: Slot, span: Span) -> Parsed<()> {
        match node.rest.flatten().map(|slot| std::mem::replace(&mut self.slots[slot], rest)) {
            None | Some(Slot::Unbound) => Ok(()),
            _ => Err(span.fault("a name with `...` can stand only once in a pattern")),
        }
    }

    /// The node of a name. That of `name...` is the node whose sources or terms it has.
    #[inline]
    pub fn node(&self, slot: usize, root: Id, registers: &[Id]) -> Id {
        match self.slots[slot] {
            Slot::Node(register) | Slot::Rest(register, _) | Slot::Others(register) => registers[usize::from(register)],
            Slot::Unbound => root,
        }
    }

    /// The nodes of `name...`.
    pub fn nodes(&self, slot: usize, graph: &Graph, registers: &[Id]) -> Sources {
        match self.slots[slot] {
            Slot::Rest(user, first) => graph.sources(registers[usize::from(user)])[usize::from(first)..].into(),
            Slot::Others(chain) => self.terms_left(graph, registers, chain),
            _ => Sources::new(),
        }
    }
}

type Place = Option<(u16, u16)>;

impl Check {
    #[inline]
    pub fn node(&self, graph: &Graph, root: Id, registers: &[Id]) -> Id {
        let Some((user, position)) = self.place else { return root };
        let user = registers[usize::from(user)];
        if position == ITSELF { user } else { graph.sources(user)[usize::from(position)] }
    }

    /// Chains are left to the search.
    #[inline(always)]
    pub fn passes(&self, graph: &Graph, id: Id, registers: &[Id]) -> bool {
        match &self.test {
            Test::Any | Test::Chain { .. } | Test::Term(_) => true,
            &Test::Op { op, sources, or_more } => {
                let count = graph.sources(id).len();
                graph.op(id) == op && (count == sources || or_more && count > sources)
            }
            &Test::Same(register) => id == registers[usize::from(register)],
            &Test::Literal(literal) => {
                graph.const_bits(id).is_some_and(|bits| literal_bits(literal, graph.dtype(id)) == Some(bits))
            }
            &Test::Dtype(dtype) => covers(dtype, graph.dtype(id)),
            &Test::Like(register) => graph.dtype(id) == graph.dtype(registers[usize::from(register)]),
            Test::Arg(arg) => graph.arg(id) == arg,
            &Test::Axis(kind) => graph.axis(id).is_some_and(|(_, found)| found == kind),
        }
    }
}

fn wrapped(span: Span, inner: Vec<Arc<Pattern>>, wrap: impl Fn(Arc<Pattern>) -> Shape) -> Vec<Arc<Pattern>> {
    inner.into_iter().map(|inner| Arc::new(Pattern { swapped: inner.swapped, shape: wrap(inner), span })).collect()
}

impl Compiler<'_> {
    /// Every form of a pattern, in the order of trial.
    pub(super) fn patterns(&mut self, tree: &[Expr], at: u32) -> Parsed<Vec<Arc<Pattern>>> {
        let expr = &tree[at as usize];
        let (span, word) = (expr.whole, self.source.slice(expr.span));
        let leaf = |shape| vec![Arc::new(Pattern { shape, span, swapped: false })];
        let node = |op, arg| Node { op, arg, kind: None, rest: None };
        let forms = match &*self.kind(expr) {
            Kind::Literal(literal) => leaf(Shape::Literal(*literal)),
            Kind::Name if word == "_" => leaf(Shape::Any),
            Kind::Name | Kind::Bind => {
                let slot = self.bind(expr.span, false)?;
                let inner = expr.children.first().map_or(Ok(leaf(Shape::Any)), |&inner| self.patterns(tree, inner))?;
                wrapped(span, inner, |inner| Shape::Bind(slot, inner))
            }
            Kind::Typed(dtype) => {
                wrapped(span, self.patterns(tree, expr.children[0])?, |inner| Shape::Typed(*dtype, inner))
            }
            Kind::Either => {
                let mut forms = self.patterns(tree, expr.children[0])?;
                forms.append(&mut self.patterns(tree, expr.children[1])?);
                forms
            }
            Kind::Operator(op) => self.node_patterns(tree, expr, node(*op, None), op.is_commutative())?,
            Kind::Op(op, head) => self.op_patterns(tree, expr, *op, head.as_deref().unwrap_or(&Head::default()))?,
            Kind::Call if !self.ops.contains_key(word) && chains::op_named(word).is_some() => {
                let chain = node(chains::op_named(word).unwrap_or(Op::Add), None);
                let lists = self.source_lists(tree, expr, chain)?;
                if lists.1[0].is_empty() {
                    return Err(span.fault(format!("`{word}` needs a term to look for")));
                }
                lists.1.into_iter().map(|terms| form(Shape::Chain, &lists.0, terms, span, false)).collect()
            }
            Kind::Call => {
                let unknown = || expr.span.fault(format!("unknown op `{word}`"));
                let decl = self.ops.get(word).ok_or_else(unknown)?.0.clone();
                self.node_patterns(tree, expr, node(decl.op(), Some(Arg::Custom(decl))), false)?
            }
            Kind::Stated(head) => {
                let forms = self.patterns(tree, expr.children[0])?;
                self.with_dtype(forms, span, head)?
            }
            Kind::Spread => return Err(span.fault("`...` can stand only last among the sources of an op")),
            _ => return Err(expr.span.fault(format!("only guards have `{word}`"))),
        };
        within_limit(span, forms.len()).map(|()| forms)
    }

    fn op_patterns(&mut self, tree: &[Expr], expr: &Expr, op: Op, head: &Head) -> Parsed<Vec<Arc<Pattern>>> {
        let span = expr.whole;
        let node = match &head.arg {
            Some(Arg::Axis { kind, .. }) if head.unnumbered => Node { op, arg: None, kind: Some(*kind), rest: None },
            _ if head.unnumbered => return Err(span.fault("a pattern states both the slot and the size, or neither")),
            arg => Node { op, arg: arg.clone(), kind: None, rest: None },
        };
        let forms = match (op, &expr.children[..]) {
            (Op::Const, &[name]) if matches!(tree[name as usize].kind, Kind::Name) => {
                let slot = self.bind(tree[name as usize].span, false)?;
                let constant = Pattern { shape: Shape::Node(node, SmallVec::new()), span, swapped: false };
                wrapped(span, vec![Arc::new(constant)], |inner| Shape::Bind(slot, inner))
            }
            (Op::Const, [_, ..]) => return Err(span.fault("in a pattern, `const(..)` takes one name")),
            _ => self.node_patterns(tree, expr, node, op == Op::Max)?,
        };
        self.with_dtype(forms, span, head)
    }

    fn with_dtype(&mut self, mut forms: Vec<Arc<Pattern>>, span: Span, head: &Head) -> Parsed<Vec<Arc<Pattern>>> {
        if let Some(dtype) = head.dtype {
            forms = wrapped(span, forms, |inner| Shape::Typed(dtype, inner));
        }
        if let Some(name) = head.like {
            if self.source.slice(name).contains('(') {
                return Err(name.fault("a pattern has no derived dtypes; compare one with `dtype(..)` in the guard"));
            }
            let slot = self.bind(name, false)?;
            forms = wrapped(name, forms, |inner| Shape::Like(slot, inner));
        }
        Ok(forms)
    }

    fn node_patterns(&mut self, tree: &[Expr], expr: &Expr, node: Node, commutes: bool) -> Parsed<Vec<Arc<Pattern>>> {
        let (node, lists) = self.source_lists(tree, expr, node)?;
        let count = lists[0].len();
        if let Some(arity) = node.op.lanewise_arity()
            && (count > arity || count < arity && node.rest.is_none())
        {
            return Err(expr.span.fault(format!("`{}` has {arity} sources, not {count}", node.op)));
        }
        let text = |position: usize| self.source.slice(tree[expr.children[position] as usize].whole);
        let swaps = commutes && count == 2 && text(0) != text(1);
        let form = |sources: Parts, swapped| form(Shape::Node, &node, sources, expr.whole, swapped);
        let reversed = lists.iter().filter(|_| swaps).map(|list| form(list.iter().rev().cloned().collect(), true));
        Ok(lists.iter().map(|list| form(list.clone(), false)).chain(reversed).collect())
    }

    /// The node with what its `...` says, and every form of the list of its other sources.
    fn source_lists(&mut self, tree: &[Expr], expr: &Expr, mut node: Node) -> Parsed<(Node, Vec<Parts>)> {
        let mut children = &expr.children[..];
        if let [fixed @ .., last] = children
            && let Expr { kind: Kind::Spread, span, .. } = tree[*last as usize]
        {
            let is_named = self.source.slice(span) != "...";
            (children, node.rest) = (fixed, Some(is_named.then(|| self.bind(span, true)).transpose()?));
        }
        let mut lists = vec![Parts::new()];
        for &child in children {
            let forms = self.patterns(tree, child)?;
            within_limit(expr.whole, lists.len() * forms.len())?;
            if let [only] = &forms[..] {
                lists.iter_mut().for_each(|list| list.push(only.clone()));
                continue;
            }
            let extended = |list: &Parts, form: &Arc<Pattern>| list.iter().chain([form]).cloned().collect();
            lists = lists.iter().flat_map(|list| forms.iter().map(|form| extended(list, form))).collect();
        }
        Ok((node, lists))
    }
}

fn form(shape: fn(Node, Parts) -> Shape, node: &Node, parts: Parts, span: Span, swapped: bool) -> Arc<Pattern> {
    let swapped = swapped || parts.iter().any(|part| part.swapped);
    Arc::new(Pattern { shape: shape(node.clone(), parts), span, swapped })
}

pub(super) fn within_limit(span: Span, forms: usize) -> Parsed<()> {
    if forms <= MOST_VARIANTS {
        return Ok(());
    }
    Err(span.limit(format!("this has more than {MOST_VARIANTS} forms; `add(a, b)` has one where `a + b` has two")))
}
