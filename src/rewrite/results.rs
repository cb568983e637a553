//! Reads the result of a rule.

use smallvec::SmallVec;

use super::chains;
use super::guard::{Binary, Condition, Derived, Query, Term, Unary};
use super::parse::{Compiler, within_size};
use super::template::{Hole, Mention, Template};
use crate::uop::Op;
use crate::uop::text::build::shared_operands;
use crate::uop::text::expr::{Expr, Kind};
use crate::uop::text::source::{Parsed, Span};

/// Copies an expression into a template.
struct Resolver<'c, 'a> {
    compiler: &'c mut Compiler<'a>,
    tree: &'c [Expr],
    template: Template,
    /// The copy of each part that has a dtype of its own, which all uses of a `let` then share. Empty if there is no `let`.
    copies: Vec<Option<u32>>,
    is_in_eval: bool,
    /// What must hold for the result to have a value: `eval` needs constants, and a derived dtype must exist.
    needs: Vec<Condition>,
}

impl Compiler<'_> {
    /// A result, and the conditions that it adds to the guard.
    pub(super) fn template(&mut self, tree: &[Expr], root: u32) -> Parsed<(Template, Vec<Condition>)> {
        self.resolved(tree, root, false)
    }

    /// What stands inside an `eval` of a guard.
    pub(super) fn evaluated(&mut self, tree: &[Expr], root: u32) -> Parsed<Template> {
        Ok(self.resolved(tree, root, true)?.0)
    }

    fn resolved(&mut self, tree: &[Expr], root: u32, is_in_eval: bool) -> Parsed<(Template, Vec<Condition>)> {
        let (mut template, copies) = (Template::default(), vec![None; if self.has_lets { tree.len() } else { 0 }]);
        template.tree.reserve(if self.has_lets { 0 } else { root as usize + 1 });
        let mut resolver = Resolver { compiler: self, tree, template, copies, is_in_eval, needs: Vec::new() };
        resolver.part(root)?;
        Ok((resolver.template, resolver.needs))
    }
}

impl Resolver<'_, '_> {
    fn push(&mut self, kind: Kind, like: &Expr, children: &[u32]) -> u32 {
        self.template.tree.push(Expr {
            kind,
            span: like.span,
            whole: like.whole,
            children: SmallVec::from_slice(children),
        });
        self.template.tree.len() as u32 - 1
    }

    fn hole(&mut self, hole: Hole, like: &Expr, children: &[u32]) -> u32 {
        self.template.holes.push(hole);
        self.push(Kind::Resolved(self.template.holes.len() - 1), like, children)
    }

    fn part(&mut self, at: u32) -> Parsed<u32> {
        if let Some(&Some(copy)) = self.copies.get(at as usize).filter(|_| !self.is_in_eval) {
            return Ok(copy);
        }
        let expr = &self.tree[at as usize];
        self.compiler.count_part(expr)?;
        let copy = self.copy(expr, self.compiler.kind(expr).into_owned())?;
        if !self.copies.is_empty() && self.has_dtype(expr) {
            self.copies[at as usize] = Some(copy);
        }
        Ok(copy)
    }

    /// Whether a part that has been copied takes no dtype from its user.
    fn has_dtype(&self, expr: &Expr) -> bool {
        match &*self.compiler.kind(expr) {
            Kind::Op(_, Some(head)) if head.dtype.is_some() || head.like.is_some() => true,
            Kind::Op(Op::Const | Op::Cast | Op::Bitcast | Op::Splat | Op::Iota, _) | Kind::Literal(_) => false,
            Kind::Op(op, _) | Kind::Operator(op) if op.lanewise_arity().is_some() && !op.is_comparison() => {
                let operands = expr.children.get(shared_operands(*op)).unwrap_or_default();
                operands.iter().any(|&operand| self.copies[operand as usize].is_some())
            }
            Kind::Call => !self.is_declared(expr) && chains::op_named(self.compiler.source.slice(expr.span)).is_none(),
            _ => true,
        }
    }

    fn parts(&mut self, children: &[u32]) -> Parsed<SmallVec<[u32; 4]>> {
        let mut copies = SmallVec::new();
        for &child in children {
            copies.push(self.part(child)?);
        }
        Ok(copies)
    }

    fn copy(&mut self, expr: &Expr, kind: Kind) -> Parsed<u32> {
        let (tree, span) = (self.tree, expr.span);
        if let Kind::Op(_, Some(head)) | Kind::Stated(head) = &kind
            && let Some(name) = head.like
        {
            self.dtype(name)?;
        }
        let hole = match (kind, &expr.children[..]) {
            (Kind::Name, _) => {
                let slot = self.compiler.bound(span, false)?;
                self.needs.extend(self.is_in_eval.then(|| Condition { term: Term::is_const(slot), span }));
                Hole::Node(slot)
            }
            (Kind::Op(Op::Const, head), &[value]) if !self.is_in_eval => {
                Hole::Constant(self.compiler.term(tree, value)?, head.unwrap_or_default())
            }
            (Kind::Op(Op::Const, _) | Kind::Spread | Kind::Call, _) if self.is_in_eval && !self.is_declared(expr) => {
                return Err(expr.whole.fault("`eval` takes names, literals and ops"));
            }
            (Kind::Operator(Op::Load), &[list, at]) if self.is_list(list) => {
                Hole::Nth(self.compiler.bound(tree[list as usize].span, true)?, self.compiler.term(tree, at)?)
            }
            (Kind::Call, _) => return self.call(expr),
            (Kind::AtMost | Kind::Both | Kind::Either | Kind::Bind | Kind::Is, _) => {
                return Err(span.fault("only a pattern or a guard can have this"));
            }
            (kind, children) => {
                if matches!(kind, Kind::Spread) {
                    let slot = self.compiler.bound(span, true)?;
                    self.template.mentions.push(Mention { span, slot, steps: Vec::new() });
                }
                let children = self.parts(children)?;
                return Ok(self.push(kind, expr, &children));
            }
        };
        Ok(self.hole(hole, expr, &[]))
    }

    fn is_declared(&self, call: &Expr) -> bool {
        matches!(call.kind, Kind::Call) && self.compiler.ops.contains_key(self.compiler.source.slice(call.span))
    }

    fn is_list(&self, at: u32) -> bool {
        let expr = &self.tree[at as usize];
        !self.is_in_eval && matches!(expr.kind, Kind::Name) && self.compiler.bound(expr.span, true).is_ok()
    }

    /// The `x` of `op<x>`, or the `wider(x)` of `op<wider(x)>`.
    fn dtype(&mut self, span: Span) -> Parsed<()> {
        let source = self.compiler.source;
        let mut words = source.slice(span).trim_end_matches(')').rsplit('(');
        let slot = self.compiler.bound(words.next().map_or(span, |name| source.span_of(name)), false)?;
        let step = |word: &str| {
            let unknown = || source.span_of(word).fault("expected signed, unsigned, float, wider or narrower");
            Derived::from_name(word).ok_or_else(unknown)
        };
        let steps = words.map(step).collect::<Parsed<Vec<_>>>()?;
        within_size(span, 0, steps.len())?;
        if !steps.is_empty() {
            let derive = |term, &step| Term::Unary(Unary::Derive(step), Box::new(term));
            let derived = || steps.iter().fold(Term::Query(Query::Dtype, [slot; 2]), derive);
            self.needs
                .push(Condition { term: Term::Binary(Binary::Op(Op::Eq), Box::new([derived(), derived()])), span });
        }
        self.template.mentions.push(Mention { span, slot, steps });
        Ok(())
    }

    /// A declared op or a Rust function hides a built-in function of its name.
    fn call(&mut self, call: &Expr) -> Parsed<u32> {
        let (word, count) = (self.compiler.source.slice(call.span), call.children.len());
        let takes = |wanted: usize, hole: Hole| match count == wanted {
            true => Ok(hole),
            false => Err(call.span.fault(format!("`{word}` takes {wanted} arguments, not {count}"))),
        };
        let function = self.compiler.functions.iter().position(|known| *known == word);
        let hole = match (self.compiler.ops.get(word), function, chains::op_named(word)) {
            (Some((decl, _)), ..) => Hole::Op(decl.clone()),
            (_, Some(function), _) => Hole::Function(function),
            (.., Some(op)) => return self.chain(call, op),
            _ if word == "eval" => takes(1, Hole::Eval)?,
            _ if word == "substitute" => takes(3, Hole::Substitute)?,
            _ => return Err(call.span.fault(format!("unknown op or function `{word}`"))),
        };
        let outer = self.is_in_eval;
        self.is_in_eval |= matches!(hole, Hole::Eval);
        let children = self.parts(&call.children)?;
        self.is_in_eval = outer;
        Ok(self.hole(hole, call, &children))
    }

    /// The terms of `name...` come first, and then the others from left to right.
    fn chain(&mut self, call: &Expr, op: Op) -> Parsed<u32> {
        let is_spread = |&at: &u32| matches!(self.tree[at as usize].kind, Kind::Spread);
        let (lists, terms): (Vec<u32>, Vec<u32>) = call.children.iter().copied().partition(is_spread);
        let mut terms = self.parts(&terms)?.into_iter();
        let mut chain = terms.next();
        for list in lists.into_iter().rev() {
            let slot = self.compiler.bound(self.tree[list as usize].span, true)?;
            let others = self.hole(Hole::Chain(op, slot), call, &[]);
            chain = Some(chain.map_or(others, |chain| {
                let joined = self.push(Kind::Operator(op), call, &[others, chain]);
                self.hole(Hole::Joined(slot), call, &[joined])
            }));
        }
        let first = chain.ok_or_else(|| call.whole.fault("this needs a term"))?;
        Ok(terms.fold(first, |chain, term| self.push(Kind::Operator(op), call, &[chain, term])))
    }
}
