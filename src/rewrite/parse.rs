//! Reads `.rules` files, and the patterns of rules that are written in Rust.

use std::borrow::Cow;
use std::panic::Location;
use std::sync::Arc;

use hashbrown::HashSet;

use super::guard::Condition;
use super::pattern::{Slot, Variant, within_limit};
use super::{Freedom, Rule};
use crate::error::Result;
use crate::uop::text::expr::{self, Expr, Head, Kind, Tree};
use crate::uop::text::lexer::{Lexer, Token};
use crate::uop::text::source::{Parsed, Source, Span};
use crate::uop::text::{DeclaredOps, declares_op, parse_op_decl};
use crate::uop::{Arg, Op};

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
    /// What each of its op variables stands for, in the case that is being read.
    op_variables: Vec<(&'a str, Op)>,
    /// The parts of the condition or result that is being read, with each `let` written out.
    parts: usize,
    pub has_lets: bool,
    pub counts_uses: bool,
}

/// The expression of a rule that was read last, behind those of its `let`s. A name that a `let` gives is that one's root.
#[derive(Default)]
struct Forest<'a> {
    tree: Tree,
    lets: Vec<(&'a str, u32)>,
    /// How deep each part is, once that matters.
    depths: Vec<usize>,
}

impl<'a> Compiler<'a> {
    pub fn new(source: Source<'a>, ops: DeclaredOps) -> Self {
        let (functions, predicates, names, variants, op_variables) = Default::default();
        Self {
            source,
            ops,
            functions,
            predicates,
            names,
            variants,
            op_variables,
            parts: 0,
            has_lets: false,
            counts_uses: false,
        }
    }

    /// What a part is, once an op variable is its op.
    pub fn kind<'e>(&self, expr: &'e Expr) -> Cow<'e, Kind> {
        let op =
            |name: Span| self.op_variables.iter().find(|known| known.0 == self.source.slice(name)).map(|known| known.1);
        let replaced = match &expr.kind {
            _ if self.op_variables.is_empty() => None,
            Kind::Call => op(expr.span).map(Kind::Operator),
            Kind::Op(outer, Some(head)) => head
                .like
                .and_then(op)
                .map(|op| Kind::Op(*outer, Some(Box::new(Head { arg: Some(Arg::Fold(op)), ..Head::default() })))),
            _ => None,
        };
        replaced.map_or(Cow::Borrowed(&expr.kind), Cow::Owned)
    }

    pub fn count_part(&mut self, expr: &Expr) -> Parsed<()> {
        self.parts += 1;
        within_size(expr.span, self.parts, 0)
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
            let cases = cases(&mut lexer)?;
            lexer.expect(":")?;
            rules.push(self.rule(&mut lexer, (name, &cases), (file.clone(), line), text.clone(), None)?);
        }
        Ok(rules)
    }

    /// A rule whose text is only its pattern and guard.
    pub fn headless(&mut self, name: &str, caller: &'static Location<'static>) -> Result<Rule> {
        let read = |this: &mut Self| {
            let mut lexer = Lexer::new(this.source)?;
            let rule = this.rule(
                &mut lexer,
                (name, &[Vec::new()]),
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
        lexer: &mut Lexer<'a>,
        (name, cases): (&str, &[Case<'a>]),
        place: (Arc<str>, u32),
        text: Arc<str>,
        caller: Option<&'static Location<'static>>,
    ) -> Parsed<Rule> {
        let start = lexer.span;
        self.names.clear();
        let mut forest = Forest::default();
        let (pattern, _) = forest.read(lexer, false)?;
        let mut patterns = Vec::new();
        for (case, ops) in cases.iter().enumerate() {
            self.op_variables.clone_from(ops);
            patterns.extend(self.patterns(&forest.tree, pattern)?.into_iter().map(|pattern| (pattern, case)));
            within_limit(start, patterns.len())?;
        }
        let variants = patterns.into_iter().map(|(pattern, case)| Variant::new(pattern, self.names.len(), case));
        self.variants = variants.collect::<Parsed<_>>()?;
        while lexer.eat("let")? {
            let name = lexer.word("a name")?;
            if self.names.iter().any(|known| known.0 == name) || forest.lets.iter().any(|known| known.0 == name) {
                return Err(lexer.previous.fault(format!("`{name}` is bound already")));
            }
            within_size(lexer.previous, forest.lets.len(), 0)?;
            lexer.expect("=")?;
            let (root, _) = forest.read(lexer, true)?;
            forest.lets.push((name, root));
        }
        self.has_lets = !forest.lets.is_empty();
        let (mut templates, mut needs) = (Vec::new(), Vec::new());
        if caller.is_none() {
            lexer.expect("=>")?;
            let (root, _) = forest.read(lexer, false)?;
            for ops in cases {
                (self.parts, self.op_variables) = (0, ops.clone());
                let template;
                (template, needs) = self.template(&forest.tree, root)?;
                templates.push(template);
            }
        }
        self.op_variables.clear();
        let (mut guard, mut freedoms, mut ulp) = (Vec::new(), Vec::new(), 0);
        while lexer.eat(if guard.is_empty() { "if" } else { "," })? {
            let (root, span) = forest.read(lexer, true)?;
            self.parts = 0;
            guard.push(Condition { term: self.term(&forest.tree, root)?, span });
        }
        let written = guard.len();
        guard.append(&mut needs);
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
        let (name, counts_uses) = (name.into(), std::mem::take(&mut self.counts_uses));
        Ok(Rule {
            name,
            file,
            line,
            caller,
            text,
            span,
            freedoms,
            ulp,
            names,
            variants,
            guard,
            written,
            templates,
            counts_uses,
        })
    }
}

/// An op for each op variable.
type Case<'a> = Vec<(&'a str, Op)>;

/// Reads `<f: add|mul, g: ..>`, if that comes next, and gives every way to choose among those ops.
fn cases<'a>(lexer: &mut Lexer<'a>) -> Parsed<Vec<Case<'a>>> {
    let mut cases = vec![Case::new()];
    if lexer.text != "<" {
        return Ok(cases);
    }
    lexer.list(["<", ">"], |lexer| {
        let name = lexer.word("the name of an op variable")?;
        if Op::from_name(name).is_some() || cases[0].iter().any(|known| known.0 == name) {
            return Err(lexer.previous.fault(format!("`{name}` names an op already")));
        }
        within_size(lexer.previous, 0, cases[0].len())?;
        lexer.expect(":")?;
        let mut longer = Vec::new();
        while longer.is_empty() || lexer.eat("|")? {
            let op = lexer.word_of("an op", Op::from_name)?;
            longer.extend(cases.iter().map(|case| [&case[..], &[(name, op)]].concat()));
            within_limit(lexer.previous, longer.len())?;
        }
        cases = longer;
        Ok(())
    })?;
    Ok(cases)
}

impl Forest<'_> {
    /// Adds the expression that comes next, and returns its root and its span.
    fn read(&mut self, lexer: &mut Lexer, in_guard: bool) -> Parsed<(u32, Span)> {
        let (start, mut own) = (lexer.span, Tree::new());
        let tree = if self.lets.is_empty() { &mut self.tree } else { &mut own };
        expr::parse(lexer, tree, in_guard)?;
        within_size(start, tree.len(), 0)?;
        let (mut root, span) = (tree.len() as u32 - 1, tree[tree.len() - 1].whole);
        let mut places = Vec::<u32>::with_capacity(own.len());
        for mut part in own {
            let named = self.lets.iter().find(|known| known.0 == lexer.source.slice(part.span));
            root = named.filter(|_| matches!(part.kind, Kind::Name)).map(|known| known.1).unwrap_or_else(|| {
                part.children.iter_mut().for_each(|child| *child = places[*child as usize]);
                self.tree.push(part);
                self.tree.len() as u32 - 1
            });
            places.push(root);
        }
        if self.lets.is_empty() {
            self.depths.clear();
        }
        for part in self.tree.iter().skip(self.depths.len()).take_while(|_| self.tree.len() > MOST_DEPTH) {
            self.depths.push(1 + part.children.iter().map(|&child| self.depths[child as usize]).max().unwrap_or(0));
            within_size(start, 0, self.depths[self.depths.len() - 1])?;
        }
        Ok((root, span))
    }
}

pub(super) fn within_size(span: Span, parts: usize, depth: usize) -> Parsed<()> {
    if parts > MOST_PARTS || depth > MOST_DEPTH {
        return Err(span.limit(format!("an expression in a rule has at most {MOST_PARTS} parts, {MOST_DEPTH} deep")));
    }
    Ok(())
}
