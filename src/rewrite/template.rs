//! The result of a text rule: an expression whose names are resolved.

use std::sync::Arc;

use super::guard::{Datum, Term};
use super::parse::Compiler;
use crate::uop::text::build::{Scope, Value, build};
use crate::uop::text::expr::{Expr, Head, Kind, Tree};
use crate::uop::text::literal::Literal;
use crate::uop::text::source::{Parsed, Span};
use crate::uop::{DType, Graph, Id, Op, OpDecl, Sources, scalar};

pub(super) struct Template {
    pub tree: Tree,
    /// What each resolved part of the tree stands for.
    pub holes: Vec<Hole>,
    /// The slots of the names in `xs...` and `op<x>`.
    mentions: Vec<(Span, usize)>,
}

pub(super) enum Hole {
    Node(usize),
    /// `const(term)`, with the dtype that it states.
    Constant(Term, Box<Head>),
    Function(usize),
    Op(Arc<OpDecl>),
}

/// What a result is built over. Where one of these gives `None`, the rule does not fire.
pub(super) trait Bindings<'r> {
    fn graph(&mut self) -> &mut Graph;
    fn node(&self, slot: usize) -> Id;
    fn rest(&self, slot: usize) -> &[Id];
    fn constant(&mut self, term: &'r Term, dtype: DType) -> Option<Id>;
    fn call(&mut self, function: usize, arguments: &[Id]) -> Option<Id>;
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
    pub fn build<'r>(&'r self, bindings: &mut impl Bindings<'r>, dtype: DType) -> Parsed<Option<Id>> {
        if let [Expr { kind: Kind::Resolved(hole), .. }] = self.tree[..]
            && let Hole::Node(slot) = self.holes[hole]
        {
            return Ok(Some(bindings.node(slot)));
        }
        let mut filler = Filler { template: self, bindings, declined: false };
        let result = build(&self.tree, &mut filler, Some(dtype));
        if filler.declined { Ok(None) } else { result.map(Some) }
    }

    pub fn span(&self) -> Span {
        self.tree.last().map_or(Span::default(), |root| root.whole)
    }

    fn hole(&self, expr: &Expr) -> Option<&Hole> {
        if let Kind::Resolved(hole) = expr.kind { self.holes.get(hole) } else { None }
    }

    fn slot(&self, name: Span) -> usize {
        self.mentions.iter().find(|mention| mention.0 == name).map_or(0, |mention| mention.1)
    }
}

struct Filler<'f, 'r, B> {
    template: &'r Template,
    bindings: &'f mut B,
    declined: bool,
}

impl<B> Filler<'_, '_, B> {
    fn or_decline(&mut self, expr: &Expr, node: Option<Id>) -> Parsed<Id> {
        self.declined = node.is_none();
        node.ok_or_else(|| expr.span.fault(""))
    }
}

impl<'r, B: Bindings<'r>> Scope for Filler<'_, 'r, B> {
    fn graph(&mut self) -> &mut Graph {
        self.bindings.graph()
    }

    fn value(&mut self, expr: &Expr, arguments: &[Id]) -> Parsed<Value> {
        let node = match self.template.hole(expr) {
            Some(Hole::Node(slot)) => Some(self.bindings.node(*slot)),
            Some(Hole::Function(function)) => self.bindings.call(*function, arguments),
            Some(Hole::Constant(term, head)) => {
                let stated = head.like.map(|name| self.dtype_of(name)).transpose()?.or(head.dtype);
                let Some(dtype) = stated else { return Ok(Value::Waiting(Some(DType::INDEX))) };
                self.bindings.constant(term, dtype)
            }
            _ => None,
        };
        self.or_decline(expr, node).map(Value::Node)
    }

    fn settle(&mut self, expr: &Expr, dtype: DType) -> Parsed<Id> {
        let node = match self.template.hole(expr) {
            Some(Hole::Constant(term, _)) => self.bindings.constant(term, dtype),
            _ => None,
        };
        self.or_decline(expr, node)
    }

    fn declared_op(&self, call: &Expr) -> Option<Arc<OpDecl>> {
        if let Some(Hole::Op(decl)) = self.template.hole(call) { Some(decl.clone()) } else { None }
    }

    fn spread(&mut self, name: Span, sources: &mut Sources) -> Parsed<()> {
        sources.extend_from_slice(self.bindings.rest(self.template.slot(name)));
        Ok(())
    }

    fn dtype_of(&mut self, name: Span) -> Parsed<DType> {
        let node = self.bindings.node(self.template.slot(name));
        Ok(self.graph().dtype(node))
    }

    fn number(&mut self, op: Op, stated: Option<u32>) -> u32 {
        stated.unwrap_or(if op == Op::Local { self.graph().unused_local() } else { self.graph().unused_axis() })
    }
}

impl Compiler<'_> {
    pub(super) fn template(&mut self, mut tree: Tree) -> Parsed<Template> {
        let (mut holes, mut mentions) = (Vec::new(), Vec::new());
        // From the root down, so that what stands inside `const(..)` is skipped before it is reached.
        for at in (0..tree.len()).rev() {
            let Expr { kind, span, children, .. } = tree[at].clone();
            let word = self.source.slice(span);
            if let Kind::Op(_, Some(head)) | Kind::Stated(head) = &kind
                && let Some(name) = head.like
            {
                mentions.push((name, self.bound(name, false)?));
            }
            let hole = match (kind, &children[..]) {
                (Kind::Name, _) => Hole::Node(self.bound(span, false)?),
                (Kind::Op(Op::Const, head), &[value]) => {
                    let term = self.term(&tree, value)?;
                    skip(&mut tree, value);
                    tree[at].children.clear();
                    Hole::Constant(term, head.unwrap_or_default())
                }
                (Kind::Call, _) => match (self.ops.get(word), self.functions.iter().position(|known| *known == word)) {
                    (Some((decl, _)), _) => Hole::Op(decl.clone()),
                    (_, Some(function)) => Hole::Function(function),
                    _ => return Err(span.fault(format!("unknown op or function `{word}`"))),
                },
                (Kind::Spread, _) => {
                    mentions.push((span, self.bound(span, true)?));
                    continue;
                }
                (Kind::AtMost | Kind::Both | Kind::Either | Kind::Bind, _) => {
                    return Err(span.fault("only a pattern or a guard can have this"));
                }
                _ => continue,
            };
            tree[at].kind = Kind::Resolved(holes.len());
            holes.push(hole);
        }
        Ok(Template { tree, holes, mentions })
    }
}

fn skip(tree: &mut Tree, at: u32) {
    tree[at as usize].kind = Kind::Skipped;
    std::mem::take(&mut tree[at as usize].children).into_iter().for_each(|child| skip(tree, child));
}
