//! Equality saturation with egg, over the same rules that the greedy drivers use.

mod language;
mod saturate;

use std::fmt::{self, Write};

use egg::{Extractor, FlatTerm, Id as Class};

use super::guard::{Query, Term as Guard};
use super::{PatternMatcher, Rule};
use crate::error::Result;
use crate::uop::{Graph, Id, IdMap, Op, Scalar, Sources};
use language::{EGraph, Ranges, Term, TreeCost, is_arithmetic, node_cost};

/// An explanation is written out as trees, which can be far larger than the graph. Expressions are refused past this size.
const MOST_EXPLAINED_PARTS: u64 = 500;

/// Why a search has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stop {
    /// Nothing more follows from the rules, or what was sought is found.
    Done,
    /// It has made as many rounds as it may.
    Rounds,
    /// It holds as many terms as it may.
    Terms,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Done => "nothing more follows from the rules",
            Self::Rounds => "the budget of rounds is spent",
            Self::Terms => "the budget of terms is spent",
        })
    }
}

/// Looks for cheaper forms of expressions. Its budget counts terms and rounds, so results do not depend on time.
///
/// ```
/// use uopc::rewrite::Search;
/// use uopc::uop::Graph;
///
/// let (mut graph, root) = Graph::parse("example", "var i; var j \n (i % 7 + j) + i // 7 * 7")?;
/// let (best, _) = Search::new(&Search::index_rules()?).improve(&mut graph, root)?;
/// assert_eq!(Search::cost(&graph, best), 1);
/// # Ok::<(), uopc::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Search {
    rules: PatternMatcher,
    /// For each op, the rules and variants that have it at their root.
    forms: Vec<Vec<(usize, usize)>>,
    terms: usize,
    rounds: usize,
}

/// A variable that stands for a class depends on no range and has no one user, and closures and chains look deeper than
/// their patterns.
fn can_search_with(rule: &Rule) -> bool {
    let mut terms = rule.guard.iter().flat_map(|condition| condition.term.parts());
    let is_shallow = rule.is_text() && !rule.counts_uses && !rule.variants.iter().any(|variant| variant.has_chains);
    is_shallow && !terms.any(|term| matches!(term, Guard::Query(Query::Depends, _)))
}

impl Search {
    /// A search with the text rules of the set that are about lanewise arithmetic, within 2000 terms and 8 rounds.
    pub fn new(rules: &PatternMatcher) -> Self {
        let (rules, mut forms) = (rules.filter(can_search_with), vec![Vec::new(); Op::COUNT]);
        for (position, rule) in rules.rules().enumerate() {
            for (form, variant) in rule.variants.iter().enumerate() {
                forms[variant.root_op.unwrap_or(Op::Invalid).position()].push((position, form));
            }
        }
        Self { rules, forms, terms: 2000, rounds: 8 }
    }

    /// The built-in equalities of sums, quotients and remainders. They are for a search alone, as some undo others.
    pub fn index_rules() -> Result<PatternMatcher> {
        PatternMatcher::parse("index.rules", include_str!("index.rules"))
    }

    /// How many terms the e-graph of one expression may hold, and how often all rules are applied to it.
    #[must_use]
    pub fn with_budget(self, terms: usize, rounds: usize) -> Self {
        Self { terms, rounds, ..self }
    }

    /// Roughly the instructions that all arithmetic under the node takes, each shared part counted once.
    pub fn cost(graph: &Graph, root: Id) -> u64 {
        graph.postorder(root).into_iter().map(|id| node_cost(graph, id)).sum()
    }

    /// Replaces each expression under `root` for which a cheaper one is found. The result is never costlier.
    pub fn improve(&self, graph: &mut Graph, root: Id) -> Result<(Id, Stop)> {
        self.improve_where(graph, root, |_, _| true)
    }

    /// Like [`Search::improve`], but only for indices and conditions that hold a division or a remainder of indices.
    pub fn improve_divisions(&self, graph: &mut Graph, root: Id) -> Result<(Id, Stop)> {
        self.improve_where(graph, root, |graph, parts| {
            let has_kind = |id: Id, kinds: &[Scalar]| kinds.contains(&graph.dtype(id).scalar());
            let divides =
                |&id: &Id| matches!(graph.op(id), Op::FloorDiv | Op::FloorMod) && has_kind(id, &[Scalar::Index]);
            has_kind(parts[parts.len() - 1], &[Scalar::Index, Scalar::Bool]) && parts.iter().any(divides)
        })
    }

    fn improve_where(&self, graph: &mut Graph, root: Id, wanted: impl Fn(&Graph, &[Id]) -> bool) -> Result<(Id, Stop)> {
        let (mut improved, mut stop) = (IdMap::default(), Ok(Stop::Done));
        let mut best = |graph: &mut Graph, id: Id| {
            if !is_arithmetic(graph, id) || stop.is_err() {
                return id;
            }
            *improved.entry(id).or_insert_with(|| {
                let found = match self.parts(graph, id) {
                    Some(parts) if wanted(graph, &parts) => self.cheapest(graph, &parts),
                    Some(_) => Ok((id, Stop::Done)),
                    None => Ok((id, Stop::Terms)),
                };
                stop = stop.clone().and_then(|earlier: Stop| found.clone().map(|found| earlier.max(found.1)));
                found.map_or(id, |found| found.0)
            })
        };
        let rebuilt = graph.transform(
            root,
            |_, _| true,
            |graph, id, sources| {
                let is_inner = is_arithmetic(graph, id);
                let sources: Sources =
                    sources.iter().map(|&source| if is_inner { source } else { best(graph, source) }).collect();
                graph.with_sources(id, &sources)
            },
        );
        let result = best(graph, rebuilt);
        graph.take_error()?;
        // Expressions that are each cheaper may share less with one another.
        Ok((if result != root && Self::cost(graph, result) < Self::cost(graph, root) { result } else { root }, stop?))
    }

    /// The arithmetic nodes of an expression, unless they are too many.
    fn parts(&self, graph: &Graph, root: Id) -> Option<Vec<Id>> {
        let mut room = 0..=self.terms;
        let parts = graph.postorder_where(root, |id| is_arithmetic(graph, id) && room.next().is_some());
        (!room.is_empty()).then_some(parts)
    }

    fn cheapest(&self, graph: &mut Graph, parts: &[Id]) -> Result<(Id, Stop)> {
        let (mut egraph, root) = (EGraph::new(Ranges), parts[parts.len() - 1]);
        let class = add(&mut egraph, graph, parts, root);
        let stop = self.saturate(&mut egraph, |_| false)?;
        let mut nodes: Vec<Id> = Vec::new();
        for term in Extractor::new(&egraph, TreeCost(&egraph)).find_best(class).1.iter() {
            let sources: Sources = term.sources.iter().map(|&source| nodes[usize::from(source)]).collect();
            nodes.push(term.node(graph, &sources));
        }
        let cost = |parts: &[Id]| parts.iter().map(|&id| node_cost(graph, id)).sum::<u64>();
        let best = nodes[nodes.len() - 1];
        let is_cheaper = self.parts(graph, best).is_some_and(|new| cost(&new) < cost(parts));
        Ok((if is_cheaper { best } else { root }, stop))
    }

    /// The steps from one expression to another, one rule a line; or why the search has stopped without finding any.
    pub fn explain(&self, graph: &mut Graph, from: Id, to: Id) -> Result<Result<String, Stop>> {
        let mut egraph = EGraph::new(Ranges).with_explanations_enabled();
        let mut class = |root| {
            Some(add(&mut egraph, graph, &self.parts(graph, root).filter(|parts| is_small_tree(graph, parts))?, root))
        };
        let (Some(start), Some(goal)) = (class(from), class(to)) else { return Ok(Err(Stop::Terms)) };
        let are_equal = |egraph: &EGraph| egraph.find(start) == egraph.find(goal);
        let stop = self.saturate(&mut egraph, are_equal)?;
        if !are_equal(&egraph) {
            return Ok(Err(stop));
        }
        let mut text = String::new();
        for step in egraph.explain_id_equivalence(start, goal).make_flat_explanation() {
            let mut reason = None;
            let node = rebuild(graph, step, &mut reason);
            let _ = match reason {
                Some(reason) => writeln!(text, "= {}    # {reason}", graph.brief(node)),
                None => writeln!(text, "  {}", graph.brief(node)),
            };
        }
        graph.take_error().map(|()| Ok(text))
    }
}

fn add(egraph: &mut EGraph, graph: &Graph, parts: &[Id], root: Id) -> Class {
    let mut classes: IdMap<Class> = IdMap::default();
    for id in parts.iter().flat_map(|part| graph.sources(*part).iter().chain([part])).chain([&root]) {
        if !classes.contains_key(id) {
            classes.insert(*id, egraph.add_uncanonical(Term::of(graph, *id, |source| classes[&source])));
        }
    }
    classes[&root]
}

fn is_small_tree(graph: &Graph, parts: &[Id]) -> bool {
    let mut sizes: IdMap<u64> = IdMap::default();
    parts.iter().all(|&id| {
        let size = 1 + graph.sources(id).iter().map(|source| sizes.get(source).unwrap_or(&1)).sum::<u64>();
        sizes.insert(id, size);
        size <= MOST_EXPLAINED_PARTS
    })
}

fn rebuild(graph: &mut Graph, step: &FlatTerm<Term>, reason: &mut Option<String>) -> Id {
    let backward = step.backward_rule.map(|rule| format!("{rule}, backwards"));
    *reason = reason.take().or(step.forward_rule.map(|rule| rule.to_string())).or(backward);
    let sources: Sources = step.children.iter().map(|child| rebuild(graph, child, reason)).collect();
    step.node.node(graph, &sources)
}
