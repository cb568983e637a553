//! Turns an expression into nodes. A literal, and what is made only of literals, waits for its dtype.

use std::sync::Arc;

use smallvec::SmallVec;

use super::expr::{Expr, Head, Kind};
use super::literal::Literal;
use super::source::{Parsed, Span};
use crate::uop::declared::{Operand, Returns};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, OpDecl, Scalar, Sources};

#[derive(Clone, Copy)]
pub(crate) enum Value {
    Node(Id),
    Literal(Literal),
    /// An op that waits for its dtype, with the one that it has if nothing says.
    Waiting(Option<DType>),
    Nothing,
}

/// What the names of an expression mean.
pub(crate) trait Scope {
    fn graph(&mut self) -> &mut Graph;
    /// The value of a name, or of a resolved part, over these arguments.
    fn value(&mut self, expr: &Expr, arguments: &[Id]) -> Parsed<Value>;
    /// The node of a resolved part that was waiting for its dtype.
    fn settle(&mut self, expr: &Expr, _dtype: DType) -> Parsed<Id> {
        Err(expr.span.fault("this has no value"))
    }
    fn declared_op(&self, call: &Expr) -> Option<Arc<OpDecl>>;
    /// What a load of this memory reads, given the stores that are written above it.
    fn view(&mut self, memory: Id) -> Id {
        memory
    }
    fn spread(&mut self, name: Span, sources: &mut Sources) -> Parsed<()>;
    fn dtype_of(&mut self, name: Span) -> Parsed<DType>;
    /// The number for a `range` or a `local`, which the text may have stated.
    fn number(&mut self, op: Op, stated: Option<u32>) -> u32;
}

/// The node of the tree's last part, which has the dtype `expected` if nothing else gives it one.
pub(crate) fn build(tree: &[Expr], scope: &mut impl Scope, expected: Option<DType>) -> Parsed<Id> {
    let mut builder = Builder { tree, scope, values: SmallVec::with_capacity(tree.len()) };
    for expr in tree {
        let value = builder.part(expr)?;
        builder.values.push(value);
    }
    builder.force(tree.len() as u32 - 1, expected)
}

/// The positions of the sources that have one dtype, for an op that is generic over it.
pub(crate) fn shared_operands(op: Op) -> std::ops::Range<usize> {
    if op == Op::Cast { 0..0 } else { usize::from(op == Op::Where)..op.lanewise_arity().unwrap_or(0) }
}

struct Builder<'b, S> {
    tree: &'b [Expr],
    scope: &'b mut S,
    values: SmallVec<[Value; 12]>,
}

impl<S: Scope> Builder<'_, S> {
    fn part(&mut self, expr: &Expr) -> Parsed<Value> {
        match &expr.kind {
            Kind::Literal(literal) => Ok(Value::Literal(*literal)),
            Kind::Spread => Ok(Value::Nothing),
            Kind::Operator(op) => self.op(expr, *op, None),
            Kind::Op(op, head) => self.op(expr, *op, head.as_deref()),
            Kind::Typed(dtype) => {
                let id = self.force(expr.children[0], Some(*dtype))?;
                match self.scope.graph().dtype(id) {
                    found if found == *dtype => Ok(Value::Node(id)),
                    found => {
                        Err(expr.span.fault(format!("this is {found}, not {dtype}; `cast<{dtype}>(..)` converts")))
                    }
                }
            }
            Kind::Stated(head) => {
                let call = &self.tree[expr.children[0] as usize];
                let decl = self.scope.declared_op(call).ok_or_else(|| expr.span.fault("only an op takes a dtype"))?;
                let like = head.like.map(|name| self.scope.dtype_of(name)).transpose()?;
                let first = call.children.first().and_then(|&first| self.dtype(first));
                let lanes = |dtype: DType| {
                    first.filter(|_| !dtype.is_vector()).map_or(dtype, |first| dtype.with_lanes(first.lanes()))
                };
                self.declared(call, decl, like.or(head.dtype.map(lanes))).map(Value::Node)
            }
            Kind::Name | Kind::Call | Kind::Resolved(_) => match self.scope.declared_op(expr) {
                Some(decl) if decl.generic.as_ref().is_some_and(|generic| generic.returns == Returns::Stated) => {
                    Ok(Value::Waiting(None))
                }
                Some(decl) => self.declared(expr, decl, None).map(Value::Node),
                None => {
                    let arguments = self.sources(expr, |_| None)?;
                    self.scope.value(expr, &arguments)
                }
            },
            Kind::AtMost => Err(expr.span.fault("only guards have `<=` and `>=`; write it with `<`")),
            Kind::Both | Kind::Either => Err(expr.span.fault("values are joined with `&` and `|`")),
            Kind::Bind | Kind::Is => Err(expr.span.fault("only a pattern can bind a name with `@`")),
        }
    }

    fn declared(&mut self, call: &Expr, decl: Arc<OpDecl>, stated: Option<DType>) -> Parsed<Id> {
        let Some(generic) = &decl.generic else {
            let sources = self.sources(call, |position| decl.operands.get(position).copied())?;
            return self.node(call, Op::Custom, stated.or(Some(decl.result)), &sources, Arg::Custom(decl));
        };
        let known: SmallVec<[Option<DType>; 6]> = call.children.iter().map(|&child| self.dtype(child)).collect();
        let sources = self.sources(call, |position| match *generic.operands.get(position)? {
            Operand::Of(dtype) => Some(dtype),
            Operand::Like(earlier) => *known.get(earlier)?,
            _ => {
                generic.operands.iter().zip(&known).find(|(later, _)| **later == Operand::Like(position))?.1.to_owned()
            }
        })?;
        self.node(call, decl.op(), stated, &sources, Arg::Custom(decl))
    }

    fn dtype(&mut self, at: u32) -> Option<DType> {
        if let Value::Node(id) = self.values[at as usize] { Some(self.scope.graph().dtype(id)) } else { None }
    }

    fn default_dtype(&self, at: u32) -> Option<DType> {
        match self.values[at as usize] {
            Value::Literal(literal) => Some(literal.default_dtype()),
            Value::Waiting(dtype) => dtype,
            _ => None,
        }
    }

    fn op(&mut self, expr: &Expr, op: Op, head: Option<&Head>) -> Parsed<Value> {
        let children = &expr.children[..];
        let mut stated = head.and_then(|head| head.dtype);
        if let Some(name) = head.and_then(|head| head.like) {
            stated = Some(self.scope.dtype_of(name)?);
        }
        let shared = shared_operands(op);
        let operands = children.get(shared.clone()).unwrap_or_default();
        let mut operand =
            operands.iter().find_map(|&child| self.dtype(child)).or(stated.filter(|_| !op.is_comparison()));
        if operand.is_none() && !operands.is_empty() {
            let defaults = operands.iter().filter_map(|&child| self.default_dtype(child));
            operand = defaults.max_by_key(|dtype| (dtype.is_float(), dtype.lanes()));
            if op == Op::Where {
                let condition = self.force(children[0], None)?;
                operand = operand.map(|dtype| dtype.with_lanes(self.scope.graph().dtype(condition).lanes()));
            }
            if !op.is_comparison() {
                return Ok(Value::Waiting(operand));
            }
        }
        let memory = children.first().filter(|_| op.is_store()).and_then(|&memory| self.dtype(memory));
        let mut sources = self.sources(expr, |position| match op {
            _ if shared.contains(&position) => operand,
            Op::Where => operand.map(|dtype| dtype.with_scalar(Scalar::Bool)),
            Op::Store | Op::Atomic if position == 2 => memory,
            Op::Load | Op::Store | Op::Atomic if position == 1 => Some(DType::INDEX),
            Op::Range => Some(DType::INDEX),
            _ => None,
        })?;
        if let Some(memory) = sources.first_mut().filter(|_| op == Op::Load) {
            *memory = self.scope.view(*memory);
        }
        if head.is_none() && matches!(op, Op::Cast | Op::Bitcast | Op::Splat | Op::Iota) {
            return Ok(Value::Waiting(None));
        }
        let arg = self.argument(op, head);
        self.node(expr, op, stated, &sources, arg).map(Value::Node)
    }

    fn argument(&mut self, op: Op, head: Option<&Head>) -> Arg {
        let numbered = head.is_some_and(|head| !head.unnumbered);
        match (op, head.and_then(|head| head.arg.clone())) {
            (Op::Range, None) => Arg::Axis { id: self.scope.number(op, None), kind: AxisKind::Loop },
            (Op::Range, Some(Arg::Axis { id, kind })) => {
                Arg::Axis { id: self.scope.number(op, numbered.then_some(id)), kind }
            }
            (Op::Local, Some(Arg::Memory { slot, size })) => {
                Arg::Memory { slot: self.scope.number(op, numbered.then_some(slot)), size }
            }
            (Op::Local, Some(Arg::Placed { slot, size, space })) => {
                Arg::Placed { slot: self.scope.number(op, numbered.then_some(slot)), size, space }
            }
            (_, arg) => arg.unwrap_or_default(),
        }
    }

    fn sources(&mut self, expr: &Expr, expected: impl Fn(usize) -> Option<DType>) -> Parsed<Sources> {
        let mut sources = Sources::new();
        for &child in &expr.children {
            match &self.tree[child as usize] {
                Expr { kind: Kind::Spread, span, .. } => self.scope.spread(*span, &mut sources)?,
                _ => sources.push(self.force(child, expected(sources.len()))?),
            }
        }
        Ok(sources)
    }

    fn node(&mut self, expr: &Expr, op: Op, stated: Option<DType>, sources: &[Id], arg: Arg) -> Parsed<Id> {
        let graph = self.scope.graph();
        let first = sources.first().map(|&source| graph.dtype(source));
        let dtype = match (op, stated, first) {
            (Op::Cast, Some(to), Some(from)) if !to.is_vector() => to.with_lanes(from.lanes()),
            (Op::Bitcast, Some(to), Some(from)) if !to.is_vector() && from.bytes() > to.bytes() && to.bytes() > 0 => {
                to.with_lanes((from.bytes() / to.bytes()) as u16)
            }
            (_, Some(dtype), _) => dtype,
            // With too few sources, any dtype serves to get the graph's own message.
            _ => (graph.infer_dtype(op, sources, &arg).or(first.filter(|_| op != Op::Local)))
                .ok_or_else(|| expr.span.fault(format!("`{op}` needs sources or a dtype, as in `{op}<f32>(..)`")))?,
        };
        graph.try_node(op, dtype, sources, arg).map_err(|error| expr.span.blame(error))
    }

    /// The node of a part, building it now if it was waiting for a dtype.
    fn force(&mut self, at: u32, expected: Option<DType>) -> Parsed<Id> {
        if let Value::Node(id) = self.values[at as usize] {
            return Ok(id);
        }
        let tree = self.tree;
        let span = tree[at as usize].span;
        if matches!(self.values[at as usize], Value::Nothing) {
            return Err(span.fault("`...` can stand only among the sources of an op"));
        }
        let dtype = expected.filter(|&dtype| dtype != DType::VOID).or(self.default_dtype(at));
        let dtype = dtype.ok_or_else(|| span.fault("nothing gives this a dtype; state one, as in `cast<f32>(..)`"))?;
        let mut waiting = SmallVec::<[u32; 8]>::from_slice(&[at]);
        let mut next = 0;
        while let Some(&part) = waiting.get(next) {
            let waits = |child: &&u32| matches!(self.values[**child as usize], Value::Waiting(_) | Value::Literal(_));
            // A declared op says itself which dtypes its sources have.
            if self.scope.declared_op(&tree[part as usize]).is_none() {
                waiting.extend(tree[part as usize].children.iter().filter(waits).copied());
            }
            next += 1;
        }
        for &part in waiting.iter().rev() {
            let expr = &tree[part as usize];
            let id = match (self.values[part as usize], &expr.kind) {
                (Value::Literal(literal), _) => {
                    let bits = literal.encode(dtype.scalar());
                    let bits = bits.ok_or_else(|| expr.span.fault(format!("{literal} is not a value of {dtype}")))?;
                    self.node(expr, Op::Const, Some(dtype), &[], Arg::Bits(bits))?
                }
                (_, Kind::Op(op, _) | Kind::Operator(op)) => {
                    let sources = self.sources(expr, |_| None)?;
                    self.node(expr, *op, Some(dtype), &sources, Arg::None)?
                }
                _ => match self.scope.declared_op(expr) {
                    Some(decl) => self.declared(expr, decl, Some(dtype))?,
                    None => self.scope.settle(expr, dtype)?,
                },
            };
            self.values[part as usize] = Value::Node(id);
        }
        self.force(at, None)
    }
}
