//! Reads the lines of a `.uop` file: declarations, named values, statements and steps.

use std::sync::Arc;

use hashbrown::HashMap;

use super::build::{Scope, Value, build};
use super::declarations::{DeclaredOps, declares_op, parse_op_decl};
use super::expr::{self, Expr, Kind, Tree};
use super::lexer::{Lexer, Token};
use super::literal::Literal;
use super::order::Blocks;
use super::source::{Parsed, Source, Span};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, OpDecl, Role, Sources, VarDecl, limits};

/// Where the declarations, kernels, stores and steps of a file stand.
type Spans = Vec<(Id, Span)>;

pub(super) fn parse(graph: &mut Graph, source: Source, is_program: bool) -> Parsed<(Id, Spans)> {
    let (mut lexer, mut ops) = (Lexer::new(source)?, DeclaredOps::new());
    lexer.version("uop")?;
    Reader::new(&mut lexer, graph, &mut ops).file(is_program)
}

/// Whether `word(..)` is free to mean a kernel or a declared op.
pub(super) fn is_callable(word: &str) -> bool {
    Op::from_name(word).is_none() && DType::from_name(word).is_none()
}

pub(super) fn is_reserved(word: &str) -> bool {
    Literal::from_word(word).is_some() || matches!(word, "_" | "for" | "in" | "if")
}

struct Names<'r, 'a> {
    source: Source<'a>,
    graph: &'r mut Graph,
    ops: &'r mut DeclaredOps,
    /// Each name's node, and the depth of the block that defines it.
    values: HashMap<&'a str, (Id, usize)>,
    /// What the names of open blocks hide.
    hidden: Vec<(&'a str, Option<(Id, usize)>)>,
    depth: usize,
    /// The next numbers for a range and for a local.
    numbers: [u32; 2],
    meaning_nesting: std::cell::Cell<usize>,
    blocks: Blocks,
    /// What `name...` stands for in the meaning of a generic op.
    rest: Option<Sources>,
}

impl Names<'_, '_> {
    fn get(&self, span: Span) -> Option<Id> {
        self.values.get(self.source.slice(span)).map(|&(id, _)| id)
    }

    fn unknown(&self, span: Span, what: &str) -> super::source::Fault {
        span.fault(format!("unknown {what} `{:.80}`", self.source.slice(span)))
    }

    fn define(&mut self, span: Span, id: Id) -> Parsed<Id> {
        let name = self.source.slice(span);
        if is_reserved(name) {
            return Err(span.fault(format!("`{name}` cannot be a name")));
        }
        let old = self.values.insert(name, (id, self.depth));
        if old.is_some_and(|(_, depth)| depth == self.depth) {
            return Err(span.fault(format!("`{name}` is defined twice")));
        }
        if self.depth > 0 {
            self.hidden.push((name, old));
        }
        Ok(id)
    }

    fn node(&mut self, span: Span, op: Op, dtype: DType, sources: &[Id], arg: Arg) -> Parsed<Id> {
        self.graph.try_node(op, dtype, sources, arg).map_err(|error| span.blame(error))
    }
}

impl Scope for Names<'_, '_> {
    fn graph(&mut self) -> &mut Graph {
        self.graph
    }

    fn value(&mut self, expr: &Expr, arguments: &[Id]) -> Parsed<Value> {
        if !matches!(expr.kind, Kind::Call) {
            return self.get(expr.span).map(Value::Node).ok_or_else(|| self.unknown(expr.span, "name"));
        }
        let callee = self.get(expr.span).ok_or_else(|| self.unknown(expr.span, "op or kernel"))?;
        let sources: Sources = [callee].iter().chain(arguments).copied().collect();
        self.node(expr.span, Op::Call, DType::VOID, &sources, Arg::None).map(Value::Node)
    }

    fn declared_op(&self, call: &Expr) -> Option<Arc<OpDecl>> {
        let (decl, nesting) = matches!(call.kind, Kind::Call).then(|| self.ops.get(self.source.slice(call.span)))??;
        self.meaning_nesting.set(self.meaning_nesting.get().max(*nesting));
        Some(decl.clone())
    }

    fn view(&mut self, memory: Id) -> Id {
        self.blocks.view(self.graph, memory)
    }

    fn spread(&mut self, name: Span, sources: &mut Sources) -> Parsed<()> {
        let rest = self.rest.as_ref().ok_or_else(|| name.fault("only rules have `...`"))?;
        sources.extend_from_slice(rest);
        Ok(())
    }

    fn dtype_of(&mut self, name: Span) -> Parsed<DType> {
        self.get(name).map(|id| self.graph.dtype(id)).ok_or_else(|| self.unknown(name, "dtype"))
    }

    fn number(&mut self, op: Op, stated: Option<u32>) -> u32 {
        let next = &mut self.numbers[usize::from(op == Op::Local)];
        let number = stated.unwrap_or(*next);
        *next = number.saturating_add(1).max(*next);
        number
    }
}

pub(super) struct Reader<'r, 'a> {
    pub lexer: &'r mut Lexer<'a>,
    names: Names<'r, 'a>,
    tree: Tree,
    spans: Spans,
}

impl<'r, 'a> Reader<'r, 'a> {
    pub fn new(lexer: &'r mut Lexer<'a>, graph: &'r mut Graph, ops: &'r mut DeclaredOps) -> Self {
        let (source, values, meaning_nesting) = (lexer.source, HashMap::new(), Default::default());
        let names = Names {
            source,
            graph,
            ops,
            values,
            hidden: Vec::new(),
            depth: 0,
            numbers: [0; 2],
            meaning_nesting,
            blocks: Blocks::default(),
            rest: None,
        };
        Self { lexer, names, tree: Tree::new(), spans: Spans::new() }
    }

    /// Reads on in a graph that has nodes already, some of which have names.
    pub fn over(mut self, named: impl Iterator<Item = (&'a str, Id)>, rest: &[Id]) -> Self {
        let names = &mut self.names;
        names.values.extend(named.map(|(name, id)| (name, (id, 0))));
        (names.rest, names.numbers) = (Some(rest.into()), [names.graph.unused_axis(), names.graph.unused_local()]);
        self
    }

    /// How deep the meanings of the declared ops that it has met nest.
    pub fn meaning_nesting(&self) -> usize {
        self.names.meaning_nesting.get()
    }

    fn file(mut self, mut is_program: bool) -> Parsed<(Id, Spans)> {
        let (mut declarations, mut steps, mut places) = (Vec::new(), Vec::new(), Vec::new());
        let (mut name, mut last_kernel) = (None, None);
        while self.lexer.token != Token::End {
            let (word, start) = (self.lexer.text, self.lexer.span);
            let role = Role::from_name(word);
            let declares = (role.is_some() || declares_op(word) || matches!(word, "program" | "var" | "kernel"))
                && self
                    .lexer
                    .peek()
                    .is_ok_and(|next| !next.starts_line && matches!(next.token, Token::Word | Token::String));
            if !declares {
                if let Some(step) = self.statement(None)? {
                    steps.push(step);
                    places.push(start.to(self.lexer.previous));
                }
            } else if declares_op(word) {
                parse_op_decl(self.lexer, self.names.ops)?;
            } else {
                self.lexer.advance()?;
                is_program |= role.is_some() || word == "program";
                match (word, role) {
                    (_, Some(role)) => declarations.push(self.buffer(role)?),
                    ("var", _) => declarations.push(self.variable()?),
                    ("kernel", _) => last_kernel = Some(self.kernel()?),
                    _ if name.is_some() => return Err(start.fault("a file holds one program")),
                    _ if self.lexer.token == Token::String => name = Some(self.lexer.string()?),
                    _ => name = Some(self.lexer.word("a name")?.into()),
                }
            }
            self.end_of_line()?;
        }
        let root = match (&steps[..], last_kernel) {
            _ if is_program => {
                let void = |&step: &Id| self.names.graph.dtype(step) == DType::VOID;
                let place = steps.iter().position(|step| !void(step)).map_or(self.lexer.previous, |at| places[at]);
                declarations.insert(0, self.names.node(place, Op::Seq, DType::VOID, &steps, Arg::None)?);
                let name = Arg::Name(name.as_deref().unwrap_or("main").into());
                self.names.node(place, Op::Program, DType::VOID, &declarations, name)?
            }
            (&[root], _) | (&[], Some(root)) => root,
            ([], None) => return Err(self.lexer.expected("a program, a kernel or an expression")),
            _ => return Err(places[1].fault("a file that is no program has one result, and this is a second")),
        };
        self.spans.extend(steps.into_iter().zip(places));
        Ok((root, self.spans))
    }

    fn end_of_line(&mut self) -> Parsed<()> {
        let ends = self.lexer.starts_line || self.lexer.token == Token::End || self.lexer.text == "}";
        if self.lexer.eat(";")? || ends { Ok(()) } else { Err(self.lexer.expected("the end of the line")) }
    }

    pub fn list(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<()>) -> Parsed<()> {
        self.lexer.open("(")?;
        while self.lexer.text != ")" {
            item(self)?;
            if !self.lexer.eat(",")? {
                break;
            }
        }
        self.lexer.close(")")
    }

    fn declare(&mut self, word: Span, node: Id) -> Parsed<Id> {
        self.spans.push((node, word));
        self.names.define(word, node)
    }

    pub fn variable(&mut self) -> Parsed<Id> {
        let (word, name) = self.lexer.declared_name()?;
        let dtype = if self.lexer.eat(":")? { self.lexer.dtype()? } else { DType::INDEX };
        let arg = Arg::Var(Arc::new(VarDecl::new(name, self.lexer.var_range()?)));
        let var = self.names.node(word, Op::Var, dtype, &[], arg)?;
        self.declare(word, var)
    }

    fn buffer(&mut self, role: Role) -> Parsed<Id> {
        let (word, name) = self.lexer.declared_name()?;
        self.lexer.expect(":")?;
        let dtype = self.lexer.dtype()?;
        let arg = Arg::Buffer(Arc::new(self.lexer.buffer_decl(name, role)?));
        let buffer = self.names.node(word, Op::Buffer, dtype, &[], arg)?;
        self.declare(word, buffer)
    }

    fn kernel(&mut self) -> Parsed<Id> {
        let (word, name) = self.lexer.declared_name()?;
        if !is_callable(self.lexer.source.slice(word)) {
            return Err(word.fault(format!("this names an op or a dtype; write `kernel other {name:?}(..)`")));
        }
        // Kernels number their own ranges, which must then differ from any that they can see.
        let outer = self.names.numbers;
        let body = self.scoped(|reader| {
            let mut slots = 0..;
            reader.list(|reader| reader.param(slots.next().unwrap_or(limits::PARAMS)))?;
            reader.block(None, &[])
        })?;
        self.names.numbers = outer;
        let kernel = self.names.node(word, Op::Kernel, DType::VOID, &[body], Arg::Name(name.into()))?;
        self.declare(word, kernel)
    }

    fn param(&mut self, slot: u32) -> Parsed<()> {
        if self.lexer.word("a param")? == "_" {
            return Ok(());
        }
        let word = self.lexer.previous;
        self.lexer.expect(":")?;
        let dtype = self.lexer.dtype()?;
        let size = self.lexer.shape()?.into_iter().fold(1, u64::saturating_mul);
        let param = self.names.node(word, Op::Param, dtype, &[], Arg::Memory { slot, size })?;
        self.names.define(word, param).map(drop)
    }

    fn scoped(&mut self, read: impl FnOnce(&mut Self) -> Parsed<Id>) -> Parsed<Id> {
        let outer = self.names.hidden.len();
        self.names.depth += 1;
        let result = read(self)?;
        self.names.depth -= 1;
        for (name, old) in self.names.hidden.drain(outer..).rev() {
            match old {
                Some(old) => self.names.values.insert(name, old),
                None => self.names.values.remove(name),
            };
        }
        Ok(result)
    }

    /// The one result between braces, or else the group of them all. `ranges` are those of its `for`.
    pub fn block(&mut self, expected: Option<DType>, ranges: &[Id]) -> Parsed<Id> {
        let (start, mut results) = (self.lexer.span, Sources::new());
        self.lexer.open("{")?;
        self.names.blocks.open(ranges);
        while self.lexer.text != "}" && self.lexer.token != Token::End {
            let first = self.lexer.span;
            if let Some(result) = self.statement(expected)? {
                let is_store = self.names.graph.op(result) == Op::Store;
                self.spans.extend(is_store.then(|| (result, first.to(self.lexer.previous))));
                self.names.blocks.add(self.names.graph, result);
                results.push(result);
            }
            self.end_of_line()?;
        }
        self.lexer.close("}")?;
        let body = match results[..] {
            [only] => only,
            _ => self.names.node(start, Op::Group, DType::VOID, &results, Arg::None)?,
        };
        let body = self.names.blocks.close(self.names.graph, body);
        self.names.graph.take_error().map(|()| body).map_err(|error| start.blame(error))
    }

    fn expression(&mut self, expected: Option<DType>) -> Parsed<Id> {
        expr::parse(self.lexer, &mut self.tree, false)?;
        build(&self.tree, &mut self.names, expected)
    }

    /// Returns `None` for a line that only names a value.
    fn statement(&mut self, expected: Option<DType>) -> Parsed<Option<Id>> {
        if self.lexer.text == "for" {
            return self.scoped(Self::for_loop).map(Some);
        }
        expr::parse(self.lexer, &mut self.tree, false)?;
        if !self.lexer.eat("=")? {
            return build(&self.tree, &mut self.names, expected).map(Some);
        }
        match self.tree.pop() {
            Some(Expr { kind: Kind::Name, span, .. }) => {
                let value =
                    if self.lexer.text == "for" { self.scoped(Self::for_loop)? } else { self.expression(None)? };
                self.names.define(span, value).map(|_| None)
            }
            Some(mut target @ Expr { kind: Kind::Operator(Op::Load), .. }) => {
                let (mut value, offset) = (Tree::new(), self.tree.len() as u32);
                expr::parse(self.lexer, &mut value, false)?;
                value.iter_mut().flat_map(|part| &mut part.children).for_each(|child| *child += offset);
                self.tree.append(&mut value);
                target.kind = Kind::Operator(Op::Store);
                target.children.insert(2, self.tree.len() as u32 - 1);
                self.tree.push(target);
                build(&self.tree, &mut self.names, None).map(Some)
            }
            _ => Err(self.lexer.previous.fault("only a name or `buffer[index]` can stand before `=`")),
        }
    }

    /// `for i in COUNT, r { ... }`, where `r` is a range that has a name already.
    fn for_loop(&mut self) -> Parsed<Id> {
        let (start, mut sources) = (self.lexer.advance()?, Sources::new());
        while sources.is_empty() || self.lexer.eat(",")? {
            self.lexer.word("the name of a range")?;
            let word = self.lexer.previous;
            sources.push(if self.lexer.eat("in")? {
                let mut range = self.expression(Some(DType::INDEX))?;
                if !matches!(self.tree.last(), Some(Expr { kind: Kind::Op(Op::Range, _), .. })) {
                    let axis = Arg::Axis { id: self.names.number(Op::Range, None), kind: AxisKind::Loop };
                    range = self.names.node(word, Op::Range, DType::INDEX, &[range], axis)?;
                }
                self.names.define(word, range)?
            } else {
                self.names.get(word).ok_or_else(|| self.names.unknown(word, "range"))?
            });
        }
        let body = self.block(None, &sources)?;
        sources.insert(0, body);
        self.names.node(start, Op::End, DType::VOID, &sources, Arg::None)
    }
}
