//! The result of a text rule: an expression whose names are resolved.

use std::fmt;
use std::sync::Arc;

use super::chains;
use super::guard::{Datum, Derived, Facts, Term};
use crate::lower::substitute;
use crate::uop::text::build::{Scope, Value, build};
use crate::uop::text::expr::{Expr, Head, Kind, Tree};
use crate::uop::text::literal::Literal;
use crate::uop::text::source::{Parsed, Span};
use crate::uop::{Bounds, DType, Graph, Id, Op, OpDecl, Sources, eval, scalar};

#[derive(Default)]
pub(super) struct Template {
    pub tree: Tree,
    /// What each resolved part of the tree stands for.
    pub holes: Vec<Hole>,
    /// The names in `xs...` and `op<x>`.
    pub mentions: Vec<Mention>,
}

pub(super) struct Mention {
    pub span: Span,
    pub slot: usize,
    /// What leads from the name's dtype to the one that is meant.
    pub steps: Vec<Derived>,
}

pub(super) enum Hole {
    Node(usize),
    /// `const(term)`, with the dtype that it states.
    Constant(Term, Box<Head>),
    Function(usize),
    Op(Arc<OpDecl>),
    /// `xs[term]`.
    Nth(usize, Term),
    Eval,
    Substitute,
    /// The nodes of `xs...` as a chain of this op.
    Chain(Op, usize),
    /// Over the op that joins such a chain to other terms: only those, if `xs...` has no nodes.
    Joined(usize),
}

impl Hole {
    pub fn may_decline(&self) -> bool {
        !matches!(self, Self::Node(_) | Self::Op(_) | Self::Chain(..) | Self::Joined(_))
    }
}

/// Why a part of a result has no node, so that the rule does not fire.
#[derive(Clone, Copy)]
pub(super) enum Decline {
    NoValue,
    Misfit(Datum, DType),
    Rust,
    Captured,
}

/// A result, or the part that has declined.
pub(super) type Built = Result<Id, (Span, Decline)>;

impl fmt::Display for Decline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoValue => f.write_str("has no value"),
            Self::Misfit(value @ Datum::Int(_), dtype) if dtype.is_int() => {
                let (min, max) = (Bounds::of(dtype.scalar()).min(), Bounds::of(dtype.scalar()).max());
                write!(f, "overflows: {value} does not fit {dtype}, which holds {min}..={max}; `eval(..)` wraps")
            }
            Self::Misfit(value, dtype) => write!(f, "is {value}, which does not fit {dtype}"),
            Self::Rust => f.write_str("is Rust code, which declines"),
            Self::Captured => f.write_str("needs a range, and no loop inside that closes it or one of its value's"),
        }
    }
}

/// What a result is built over.
pub(super) trait Bindings<'r>: Facts {
    fn graph_mut(&mut self) -> &mut Graph;

    fn constant(&mut self, term: &'r Term, dtype: DType) -> Result<Id, Decline>
    where
        Self: Sized,
    {
        let value = term.evaluate(self).ok_or(Decline::NoValue)?;
        let bits = encode(value, dtype).ok_or(Decline::Misfit(value, dtype))?;
        Ok(self.graph_mut().constant(dtype, bits))
    }

    /// The constant that an expression over constants is.
    fn folded(&mut self, node: Id) -> Option<Id> {
        let (lanes, dtype) = (eval::value(self.graph(), node, |_| None).ok()?, self.graph().dtype(node));
        let first = lanes.first().filter(|&first| lanes.iter().all(|lane| lane == first))?;
        Some(self.graph_mut().constant(dtype, *first))
    }

    fn call(&mut self, _function: usize, _arguments: &[Id]) -> Option<Id> {
        None
    }
}

/// The lane of a computed constant, if the value fits the dtype.
pub(super) fn encode(value: Datum, dtype: DType) -> Option<u64> {
    let kind = dtype.scalar();
    let (literal, is_finite) = match value {
        // A bare `-1` is all ones in an unsigned type, but a computed value must not wrap.
        Datum::Int(value) if value < 0 && kind.is_unsigned() => return None,
        Datum::Int(value) => (Literal::Int(value), true),
        Datum::Float(value) => (Literal::Float(value), value.is_finite()),
        Datum::Dtype(_) => return None,
    };
    literal.encode(kind).filter(|&lane| scalar::to_float(kind, lane).is_finite() == is_finite)
}

impl Template {
    /// The result, of which bare literals take `dtype`.
    pub fn build<'r>(&'r self, bindings: &mut impl Bindings<'r>, dtype: Option<DType>) -> Parsed<Built> {
        if let [Expr { kind: Kind::Resolved(hole), .. }] = self.tree[..]
            && let Hole::Node(slot) = self.holes[hole]
        {
            return Ok(Ok(bindings.node(slot)));
        }
        let mut filler = Filler { template: self, bindings, declined: None };
        let result = build(&self.tree, &mut filler, dtype);
        filler.declined.map_or(result.map(Ok), |declined| Ok(Err(declined)))
    }

    /// Its value, if its names are constants. A guard cannot add to the graph, so this is built in one of its own.
    pub fn value(&self, facts: &impl Facts) -> Option<Datum> {
        let (from, mut scratch) = (facts.graph(), Scratch::default());
        for slot in self.names().chain(self.mentions.iter().map(|mention| mention.slot)) {
            let (id, is_read) = (facts.node(slot), self.names().any(|name| name == slot));
            let bits = if is_read { from.const_bits(id)? } else { 0 };
            scratch.nodes.push((slot, scratch.graph.constant(from.dtype(id), bits)));
        }
        let node = self.build(&mut scratch, None).ok()?.ok()?;
        let node = scratch.folded(node)?;
        Datum::of(&scratch.graph, node)
    }

    /// The slots of the nodes that it reads.
    pub fn names(&self) -> impl Iterator<Item = usize> {
        self.holes.iter().filter_map(|hole| if let Hole::Node(slot) = hole { Some(*slot) } else { None })
    }

    /// The terms that it computes.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.holes.iter().filter_map(|hole| match hole {
            Hole::Constant(term, _) | Hole::Nth(_, term) => Some(term),
            _ => None,
        })
    }

    pub fn span(&self) -> Span {
        self.tree.last().map_or(Span::default(), |root| root.whole)
    }

    fn hole(&self, expr: &Expr) -> Option<&Hole> {
        if let Kind::Resolved(hole) = expr.kind { self.holes.get(hole) } else { None }
    }

    fn mention(&self, name: Span) -> Parsed<&Mention> {
        self.mentions.iter().find(|mention| mention.span == name).ok_or_else(|| name.fault("this is not bound"))
    }
}

#[derive(Default)]
struct Scratch {
    graph: Graph,
    nodes: Vec<(usize, Id)>,
}

impl Facts for Scratch {
    fn graph(&self) -> &Graph {
        &self.graph
    }

    fn node(&self, slot: usize) -> Id {
        self.nodes.iter().find(|node| node.0 == slot).map_or(Id::from_index(0), |node| node.1)
    }

    fn rest(&self, _: usize) -> Sources {
        Sources::new()
    }
}

impl Bindings<'_> for Scratch {
    fn graph_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}

struct Filler<'f, 'r, B> {
    template: &'r Template,
    bindings: &'f mut B,
    declined: Option<(Span, Decline)>,
}

impl<B> Filler<'_, '_, B> {
    fn or_decline<T>(&mut self, span: Span, outcome: Result<T, Decline>) -> Parsed<T> {
        outcome.map_err(|cause| {
            self.declined = Some((span, cause));
            span.fault("")
        })
    }
}

impl<'r, B: Bindings<'r>> Scope for Filler<'_, 'r, B> {
    fn graph(&mut self) -> &mut Graph {
        self.bindings.graph_mut()
    }

    fn value(&mut self, expr: &Expr, arguments: &[Id]) -> Parsed<Value> {
        let node = match (self.template.hole(expr), arguments) {
            (Some(Hole::Node(slot)), _) => return Ok(Value::Node(self.bindings.node(*slot))),
            (Some(Hole::Function(function)), _) => self.bindings.call(*function, arguments).ok_or(Decline::Rust),
            (Some(Hole::Constant(term, head)), _) => {
                let stated = head.like.map(|name| self.dtype_of(name)).transpose()?.or(head.dtype);
                let Some(dtype) = stated else { return Ok(Value::Waiting(Some(DType::INDEX))) };
                self.bindings.constant(term, dtype)
            }
            (Some(Hole::Nth(slot, term)), _) => match term.evaluate(self.bindings) {
                Some(Datum::Int(at)) => {
                    usize::try_from(at).ok().and_then(|at| self.bindings.rest(*slot).get(at).copied())
                }
                _ => None,
            }
            .ok_or(Decline::NoValue),
            (Some(Hole::Eval), &[node]) => self.bindings.folded(node).ok_or(Decline::NoValue),
            (Some(Hole::Substitute), &[root, range, value]) => {
                let graph = self.graph();
                if graph.dtype(value) != DType::INDEX {
                    return Err(expr.whole.fault(format!("a range becomes an index, not {}", graph.dtype(value))));
                }
                let is_range = graph.op(range) == Op::Range;
                is_range.then(|| substitute(graph, root, &[(range, value)])).flatten().ok_or(Decline::Captured)
            }
            (Some(&Hole::Chain(op, slot)), _) => {
                let (terms, whole) = (self.bindings.rest(slot), self.bindings.node(slot));
                let graph = self.graph();
                let chain = terms.into_iter().reduce(|chain, term| graph.apply(op, &[chain, term]));
                let chain = chain.unwrap_or_else(|| chains::identity(graph, op, whole));
                graph.take_error().map_err(|error| expr.span.blame(error))?;
                Ok(chain)
            }
            (Some(&Hole::Joined(slot)), &[joined]) => {
                Ok(if self.bindings.rest(slot).is_empty() { self.graph().sources(joined)[1] } else { joined })
            }
            _ => Err(Decline::NoValue),
        };
        self.or_decline(expr.whole, node).map(Value::Node)
    }

    fn settle(&mut self, expr: &Expr, dtype: DType) -> Parsed<Id> {
        let node = match self.template.hole(expr) {
            Some(Hole::Constant(term, _)) => self.bindings.constant(term, dtype),
            _ => Err(Decline::NoValue),
        };
        self.or_decline(expr.whole, node)
    }

    fn declared_op(&self, call: &Expr) -> Option<Arc<OpDecl>> {
        if let Some(Hole::Op(decl)) = self.template.hole(call) { Some(decl.clone()) } else { None }
    }

    fn spread(&mut self, name: Span, sources: &mut Sources) -> Parsed<()> {
        sources.extend(self.bindings.rest(self.template.mention(name)?.slot));
        Ok(())
    }

    fn dtype_of(&mut self, name: Span) -> Parsed<DType> {
        let Mention { slot, steps, .. } = self.template.mention(name)?;
        let dtype = self.bindings.graph().dtype(self.bindings.node(*slot));
        self.or_decline(name, steps.iter().try_fold(dtype, |dtype, step| step.of(dtype)).ok_or(Decline::NoValue))
    }

    fn number(&mut self, op: Op, stated: Option<u32>) -> u32 {
        stated.unwrap_or(if op == Op::Local { self.graph().unused_local() } else { self.graph().unused_axis() })
    }
}
