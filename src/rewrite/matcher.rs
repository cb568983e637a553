//! A set of rules.

use std::fmt;
use std::ops::Add;
use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::decision::Decision;
use super::driver::{self, Order};
use super::firing::Pass;
use super::parse::Compiler;
use super::pattern::{Registers, Variant};
use super::{Helpers, Match, Observer, Rule};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::text::DeclaredOps;
use crate::uop::text::source::Source;
use crate::uop::{Graph, Id, Op, OpDecl};

type Closure<C> = Box<dyn Fn(&mut Match<C>) -> Option<Id> + Send + Sync>;

/// A rule, and the Rust code that it calls.
pub(super) struct Entry<C> {
    pub rule: Arc<Rule>,
    pub closure: Option<Closure<C>>,
    pub helpers: Option<Arc<Helpers<C>>>,
}

impl<C> Entry<C> {
    /// What this rule alone gives for the node.
    pub fn apply(&self, graph: &mut Graph, node: Id, context: &mut C) -> Result<Option<Id>> {
        let mut pass = Pass { context, observer: &mut (), watched: false, uses: None };
        for variant in &self.rule.variants {
            if let Some(new) = self.try_variant(variant, graph, node, &mut pass)? {
                return Ok(Some(new));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn try_variant(&self, variant: &Variant, graph: &mut Graph, node: Id, pass: &mut Pass<C>) -> Result<Option<Id>> {
        if variant.has_chains {
            return if variant.may_match(graph, node) { self.try_chains(variant, graph, node, pass) } else { Ok(None) };
        }
        let mut registers = Registers::new();
        if !variant.run(graph, node, &mut registers) {
            return Ok(None);
        }
        Match::fire(graph, pass, node, (self, variant), &registers)
    }

    fn try_chains(&self, variant: &Variant, graph: &mut Graph, node: Id, pass: &mut Pass<C>) -> Result<Option<Id>> {
        let mut matches = Vec::new();
        variant.search(graph, node, &mut |registers, failed| {
            if failed.is_none() {
                matches.extend_from_slice(registers);
            }
        });
        let fire = |registers| Match::fire(graph, pass, node, (self, variant), registers).transpose();
        matches.chunks(variant.checks.len()).find_map(fire).transpose()
    }
}

/// Rules in order, of which the first that applies wins. `C` is the context that their Rust parts get.
///
/// Sets are joined with `+`, and a clone shares its rules.
pub struct PatternMatcher<C = ()>(Arc<Compiled<C>>);

struct Compiled<C> {
    entries: Vec<Arc<Entry<C>>>,
    ops: Vec<Arc<OpDecl>>,
    counts_uses: bool,
    /// For each op, made when a node of it is first seen.
    decisions: [OnceLock<Box<Decision>>; Op::COUNT],
}

fn by_name(ops: &[Arc<OpDecl>]) -> DeclaredOps {
    ops.iter().map(|decl| (decl.name.clone(), (decl.clone(), 0))).collect()
}

impl<C> PatternMatcher<C> {
    fn new(entries: Vec<Arc<Entry<C>>>, ops: Vec<Arc<OpDecl>>) -> Self {
        let counts_uses = entries.iter().any(|entry| entry.rule.counts_uses);
        Self(Arc::new(Compiled { entries, ops, counts_uses, decisions: [const { OnceLock::new() }; Op::COUNT] }))
    }

    /// Reads a `.rules` text. `file_name` is for messages and traces.
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        Self::parse_with(file_name, text, Helpers::new())
    }

    /// Reads a `.rules` text that calls Rust functions, or ops that are declared elsewhere.
    pub fn parse_with(file_name: &str, text: &str, helpers: Helpers<C>) -> Result<Self> {
        let helpers = Arc::new(helpers);
        let mut compiler = Compiler::new(Source::new(file_name, text)?, by_name(&helpers.ops));
        compiler.functions.extend(helpers.functions.iter().map(|(name, _)| name.as_str()));
        compiler.predicates.extend(helpers.predicates.iter().map(|(name, _)| name.as_str()));
        let entry = |rule| Arc::new(Entry { rule: Arc::new(rule), closure: None, helpers: Some(helpers.clone()) });
        let entries = compiler.file()?.into_iter().map(entry).collect();
        let mut ops: Vec<_> = compiler.ops.into_iter().collect();
        ops.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Self::new(entries, ops.into_iter().map(|(_, (decl, _))| decl).collect()))
    }

    /// Adds a last rule, whose result a closure gives. One that returns `None`, or the node itself, has not fired.
    ///
    /// ```
    /// use uopc::rewrite::PatternMatcher;
    /// use uopc::uop::{Graph, Op};
    ///
    /// let rules = PatternMatcher::default().with_rule("shift", "x * const(c) if is_pow2(c)", |found| {
    ///     let count = found.graph.const_int(found.get("c"))?.ilog2();
    ///     Some(found.graph.apply_int(Op::Shl, found.get("x"), count))
    /// })?;
    /// let (mut graph, root) = Graph::parse("example", "var a: i32 \n 8 * a")?;
    /// let result = rules.bottom_up(&mut graph, root, &mut (), &mut ())?;
    /// assert_eq!(graph.brief(result).to_string(), "a << 3");
    /// # Ok::<(), uopc::Error>(())
    /// ```
    #[track_caller]
    pub fn with_rule(
        self,
        name: &str,
        pattern_and_guard: &str,
        result: impl Fn(&mut Match<C>) -> Option<Id> + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut compiler = Compiler::new(Source::new("pattern", pattern_and_guard)?, by_name(&self.0.ops));
        let rule = Arc::new(compiler.headless(name, Location::caller())?);
        let entry = Arc::new(Entry { rule, closure: Some(Box::new(result)), helpers: None });
        Ok(Self::new(self.0.entries.iter().cloned().chain([entry]).collect(), self.0.ops.clone()))
    }

    /// Its rules, in order.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.0.entries.iter().map(|entry| &*entry.rule)
    }

    /// The first rule of this name.
    pub fn rule(&self, name: &str) -> Result<&Rule> {
        self.entry(name).map(|entry| &*entry.rule)
    }

    pub(super) fn entry(&self, name: &str) -> Result<&Entry<C>> {
        let entry = self.entries().find(|entry| entry.rule.name == name);
        entry.ok_or_else(|| Error::new(ErrorKind::Rewrite, format!("there is no rule `{}`", name.escape_debug())))
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<C>> {
        self.0.entries.iter().map(|entry| &**entry)
    }

    pub(super) fn counts_uses(&self) -> bool {
        self.0.counts_uses
    }

    /// The ops that its texts declare.
    pub fn declared_ops(&self) -> &[Arc<OpDecl>] {
        &self.0.ops
    }

    /// The rules that `keep` accepts.
    #[must_use]
    pub fn filter(&self, mut keep: impl FnMut(&Rule) -> bool) -> Self {
        Self::new(self.0.entries.iter().filter(|entry| keep(&entry.rule)).cloned().collect(), self.0.ops.clone())
    }

    /// The same rules with no context, for tools such as the prover. Their Rust parts get one that `context` makes.
    pub fn with_context(&self, context: fn() -> C) -> PatternMatcher
    where
        C: 'static,
    {
        let bound = |entry: &Arc<Entry<C>>| {
            let mut helpers = Helpers::new();
            for (name, function) in entry.helpers.iter().flat_map(|own| own.functions.clone()) {
                let entry = entry.clone();
                helpers = helpers.with_function(&name, move |found, nodes| {
                    found.lend(&entry, &mut context(), |found| function(found, nodes))
                });
            }
            for (name, predicate) in entry.helpers.iter().flat_map(|own| own.predicates.clone()) {
                helpers = helpers.with_predicate(&name, move |graph, (), nodes| predicate(graph, &context(), nodes));
            }
            let own = entry.clone();
            let closure = move |found: &mut Match| found.lend(&own, &mut context(), own.closure.as_ref()?);
            let closure = entry.closure.as_ref().map(|_| Box::new(closure) as Closure<()>);
            Arc::new(Entry { rule: entry.rule.clone(), closure, helpers: Some(Arc::new(helpers)) })
        };
        PatternMatcher::new(self.0.entries.iter().map(bound).collect(), self.0.ops.clone())
    }

    /// Rewrites until no rule applies anywhere, trying a node only once its sources are done.
    pub fn bottom_up(&self, graph: &mut Graph, root: Id, context: &mut C, observer: &mut dyn Observer) -> Result<Id> {
        driver::run(self, Order::BottomUp, graph, root, context, observer)
    }

    /// Rewrites until no rule applies anywhere, trying a node before its sources, and again if those change.
    pub fn top_down(&self, graph: &mut Graph, root: Id, context: &mut C, observer: &mut dyn Observer) -> Result<Id> {
        driver::run(self, Order::TopDown, graph, root, context, observer)
    }

    /// Tries each node once, after its sources, and does not look into what a rule gives.
    pub fn single_pass(&self, graph: &mut Graph, root: Id, context: &mut C, observer: &mut dyn Observer) -> Result<Id> {
        driver::run(self, Order::SinglePass, graph, root, context, observer)
    }

    /// What the first rule that fires at this one node gives.
    pub(crate) fn step(&self, graph: &mut Graph, node: Id, context: &mut C) -> Result<Option<Id>> {
        let mut pass = Pass { context, observer: &mut (), watched: false, uses: None };
        Ok(self.first(graph, node, &mut pass)?.map(|(_, new)| new))
    }

    /// The first rule that fires at the node, and what it gives.
    #[inline]
    pub(super) fn first(&self, graph: &mut Graph, node: Id, pass: &mut Pass<C>) -> Result<Option<(&Rule, Id)>> {
        if pass.watched {
            pass.observer.visited(graph, node);
        }
        let op = graph.op(node);
        let decision = self.0.decisions[op.position()].get_or_init(|| Box::new(Decision::new(op, self.rules())));
        for &(position, form) in decision.candidates(graph, node) {
            let entry = &*self.0.entries[position as usize];
            let (variant, start) = (&entry.rule.variants[form as usize], pass.watched.then(Instant::now));
            let result = entry.try_variant(variant, graph, node, pass)?;
            if let Some(start) = start {
                pass.observer.tried(&entry.rule, start.elapsed());
            }
            if let Some(new) = result {
                pass.observer.fired(&entry.rule, graph, node, new)?;
                return Ok(Some((&entry.rule, new)));
            }
        }
        Ok(None)
    }
}

impl<C> Default for PatternMatcher<C> {
    fn default() -> Self {
        Self::new(Vec::new(), Vec::new())
    }
}

impl<C> Clone for PatternMatcher<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> Add for PatternMatcher<C> {
    type Output = Self;

    fn add(self, later: Self) -> Self {
        &self + &later
    }
}

impl<C> Add for &PatternMatcher<C> {
    type Output = PatternMatcher<C>;

    fn add(self, later: Self) -> PatternMatcher<C> {
        let (first, second) = (&self.0, &later.0);
        // A set that gains nothing keeps the trees that it has made.
        match [first, second].map(|set| set.entries.is_empty() && set.ops.is_empty()) {
            [true, _] => later.clone(),
            [_, true] => self.clone(),
            _ => PatternMatcher::new(
                [&first.entries[..], &second.entries].concat(),
                [&first.ops[..], &second.ops].concat(),
            ),
        }
    }
}

impl<C> fmt::Debug for PatternMatcher<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rules().map(Rule::name)).finish()
    }
}
