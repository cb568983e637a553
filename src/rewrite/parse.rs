//! Reads `.rules` files, and the patterns of rules that are written in Rust.

use std::panic::Location;
use std::sync::Arc;

use hashbrown::HashSet;

use super::guard::Condition;
use super::pattern::{Slot, Variant};
use super::{Freedom, Rule};
use crate::error::Result;
use crate::uop::text::expr::{self, Tree};
use crate::uop::text::lexer::{Lexer, Token};
use crate::uop::text::source::{Parsed, Source, Span};
use crate::uop::text::{DeclaredOps, declares_op, parse_op_decl};

/// Parts in a pattern, a condition or a result, and how deep they nest. Rules are walked by recursion.
const MOST_PARTS: usize = 1024;
const MOST_DEPTH: usize = 64;

/// What the rule that is being read can name.
pub(super) struct Compiler<'a> {
    pub source: Source<'a>,
    pub ops: DeclaredOps,
    pub functions: Vec<&'a str>,
    pub predicates: Vec<&'a str>,
    /// The names of its pattern, each with whether it stands for several nodes.
    names: Vec<(&'a str, bool)>,
    variants: Vec<Variant>,
}

impl<'a> Compiler<'a> {
    pub fn new(source: Source<'a>, ops: DeclaredOps) -> Self {
        Self { source, ops, functions: Vec::new(), predicates: Vec::new(), names: Vec::new(), variants: Vec::new() }
    }

    /// The slot of a name in a pattern.
    pub fn bind(&mut self, span: Span, is_many: bool) -> Parsed<usize> {
        let name = self.source.slice(span);
        if self.names.iter().all(|known| known.0 != name) {
            self.names.push((name, is_many));
        }
        self.slot(span, is_many)
    }

    /// The slot of a name in a guard or a result.
    pub fn bound(&self, span: Span, is_many: bool) -> Parsed<usize> {
        let slot = self.slot(span, is_many)?;
        if self.variants.iter().any(|variant| variant.slots[slot] == Slot::Unbound) {
            return Err(span.fault(format!("not every alternative of the pattern binds `{}`", self.names[slot].0)));
        }
        Ok(slot)
    }

    fn slot(&self, span: Span, is_many: bool) -> Parsed<usize> {
        let name = self.source.slice(span);
        match self.names.iter().position(|known| known.0 == name) {
            Some(slot) if self.names[slot].1 == is_many => Ok(slot),
            Some(_) if is_many => Err(span.fault(format!("`{name}` is one node, and so takes no `...`"))),
            Some(_) => Err(span.fault(format!("`{name}` is several nodes, and so needs `...`"))),
            None => Err(span.fault(format!("the pattern does not bind `{name}`"))),
        }
    }

    pub fn file(&mut self) -> Result<Vec<Rule>> {
        self.items().map_err(|fault| self.source.error(fault))
    }

    fn items(&mut self) -> Parsed<Vec<Rule>> {
        let (file, text): (Arc<str>, Arc<str>) = (self.source.name.into(), self.source.text.into());
        let (mut lexer, mut rules, mut names) = (Lexer::new(self.source)?, Vec::new(), HashSet::new());
        let (mut line, mut counted) = (1, Span::default());
        lexer.version("rules")?;
        while lexer.token != Token::End {
            if declares_op(lexer.text) {
                parse_op_decl(&mut lexer, &mut self.ops)?;
                continue;
            }
            if !lexer.eat("rule")? {
                return Err(lexer.expected("`rule`, `op` or `instruction`"));
            }
            counted = Span { start: counted.end, end: lexer.previous.start };
            line += self.source.slice(counted).bytes().filter(|&byte| byte == b'\n').count() as u32;
            let name = lexer.word("the rule's name")?;
            if !names.insert(name) {
                return Err(lexer.previous.fault(format!("this file has a rule `{name}` already")));
            }
            lexer.expect(":")?;
            rules.push(self.rule(&mut lexer, name, (file.clone(), line), text.clone(), None)?);
        }
        Ok(rules)
    }

    /// A rule whose text is only its pattern and guard.
    pub fn headless(&mut self, name: &str, caller: &'static Location<'static>) -> Result<Rule> {
        let read = |this: &mut Self| {
            let mut lexer = Lexer::new(this.source)?;
            let rule = this.rule(
                &mut lexer,
                name,
                (caller.file().into(), caller.line()),
                this.source.text.into(),
                Some(caller),
            )?;
            if lexer.token == Token::End { Ok(rule) } else { Err(lexer.expected("`if`, `using` or the end")) }
        };
        read(self).map_err(|fault| {
            let (span, error) = *fault;
            error.context(format!("rule {name}")).at(self.source.place(span).with_note("in its pattern")).at(caller)
        })
    }

    fn rule(
        &mut self,
        lexer: &mut Lexer,
        name: &str,
        place: (Arc<str>, u32),
        text: Arc<str>,
        caller: Option<&'static Location<'static>>,
    ) -> Parsed<Rule> {
        let start = lexer.span;
        self.names.clear();
        let tree = small_tree(lexer, false)?;
        let patterns = self.patterns(&tree, tree.len() as u32 - 1)?;
        self.variants =
            patterns.into_iter().map(|pattern| Variant::new(pattern, self.names.len())).collect::<Parsed<_>>()?;
        let mut template = None;
        if caller.is_none() {
            lexer.expect("=>")?;
            template = Some(self.template(small_tree(lexer, false)?)?);
        }
        let (mut guard, mut freedoms, mut ulp) = (Vec::new(), Vec::new(), 0);
        while lexer.eat(if guard.is_empty() { "if" } else { "," })? {
            let tree = small_tree(lexer, true)?;
            guard.push(Condition { term: self.term(&tree, tree.len() as u32 - 1)?, span: tree[tree.len() - 1].whole });
        }
        while lexer.eat(if freedoms.is_empty() { "using" } else { "," })? {
            let known = "reorder, contract, divide, factor, mask, split, widen or fast_math";
            freedoms
                .push(lexer.word_of(known, |word| Freedom::ALL.into_iter().find(|freedom| freedom.name() == word))?);
        }
        if lexer.eat("within")? {
            ulp = lexer.integer("a number of ulp")?;
            lexer.expect("ulp")?;
        }
        let names = self.names.iter().map(|&(name, _)| name.into()).collect();
        let ((file, line), span, variants) = (place, start.to(lexer.previous), std::mem::take(&mut self.variants));
        Ok(Rule { name: name.into(), file, line, caller, text, span, freedoms, ulp, names, variants, guard, template })
    }
}

fn small_tree(lexer: &mut Lexer, in_guard: bool) -> Parsed<Tree> {
    let (start, mut tree) = (lexer.span, Tree::new());
    expr::parse(lexer, &mut tree, in_guard)?;
    let mut depths: Vec<usize> = Vec::with_capacity(tree.len());
    for part in &tree {
        depths.push(1 + part.children.iter().map(|&child| depths[child as usize]).max().unwrap_or(0));
    }
    if tree.len() > MOST_PARTS || depths.last() > Some(&MOST_DEPTH) {
        return Err(start.limit(format!("an expression in a rule has at most {MOST_PARTS} parts, {MOST_DEPTH} deep")));
    }
    Ok(tree)
}
