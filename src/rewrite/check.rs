//! The checking mode: every firing is compared with the evaluator.

use std::fmt;

use hashbrown::HashSet;

use super::difference::{Closeness, Pair, work};
use super::sample::Random;
use super::steps::{self, State};
use super::{Observer, Rule, plain, readings};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{Graph, Id, Op, Role};

/// A firing is skipped where it takes more nodes, or more lanes of work, than this.
const MOST_NODES: usize = 4000;
const MOST_WORK: u64 = 1 << 19;
const MOST_SAMPLES: u64 = 256;
/// The work that the samples of one firing share, and what one costs beside its nodes.
const SHARED_WORK: u64 = 1 << 16;
const SETUP_WORK: u64 = 256;

/// An observer that evaluates each firing before and after, on random and edge values, and ends the rewrite at the
/// first that changes a result. This is how rules that are written in Rust are checked.
///
/// Floats must agree exactly, or within the ulp that the rule states. Where it names a freedom that applies to the
/// node, or a float reduction is involved, they are judged by their relative error on standard normal inputs.
///
/// ```
/// use uopc::rewrite::{Checker, PatternMatcher};
/// use uopc::uop::Graph;
///
/// let rules = PatternMatcher::default().with_rule("wrong", "max(x, 0)", |found| Some(found.get("x")))?;
/// let (mut graph, root) = Graph::parse("example", "var a: i8 \n max(a, 0)")?;
/// let error = rules.bottom_up(&mut graph, root, &mut (), &mut Checker::new()).unwrap_err();
/// assert!(error.to_string().contains("changes a result"));
/// # Ok::<(), uopc::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Checker {
    /// The fingerprints of the firings that have been looked at.
    seen: HashSet<[u64; 2]>,
    checked: usize,
    skipped: usize,
}

impl Checker {
    /// Nothing checked yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many different firings have been compared.
    pub fn checked(&self) -> usize {
        self.checked
    }

    /// How many were too large to evaluate, gave no number, or have no meaning that the evaluator knows.
    pub fn skipped(&self) -> usize {
        self.skipped
    }

    /// How the firing changes a result, if it does.
    pub(crate) fn fault(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Option<String> {
        if !self.seen.insert([before, after].map(|id| graph.fingerprint(id))) {
            return None;
        }
        let outcome = compare(rule, graph, [before, after]);
        *(if outcome.is_some() { &mut self.checked } else { &mut self.skipped }) += 1;
        outcome?
    }
}

/// `None` where the two cannot be compared.
fn compare(rule: &Rule, from: &Graph, roots: [Id; 2]) -> Option<Option<String>> {
    for root in roots {
        let mut room = 0..MOST_NODES;
        from.postorder_where(root, |_| room.next().is_some());
        // A range has a value only together with the node that closes it.
        if room.is_empty() || from.op(root) == Op::Range {
            return None;
        }
    }
    let mut graph = Graph::new();
    let before = plain::without_instructions(&mut graph, from, roots[0]).ok()?;
    let after = match plain::without_instructions(&mut graph, from, roots[1]) {
        Ok(after) if after == before => return Some(None),
        Ok(after) => after,
        Err(error) => return Some(Some(format!("it has no value now: {error}"))),
    };
    if steps::is_step(&graph, before) {
        return compare_steps(rule, &graph, [before, after]);
    }
    let (roots, graph) = (plain::outside_group(&mut graph, [before, after])?, &graph);
    let work = Some(work(graph, roots[0]).max(work(graph, roots[1]))).filter(|&work| work <= MOST_WORK)?;
    let closeness = closeness(rule, graph, roots[0]);
    let samples = (SHARED_WORK / (work + SETUP_WORK)).clamp(2, MOST_SAMPLES) as usize;
    let pair = Pair::new(graph, roots, MOST_WORK).ok()??;
    pair.difference(closeness, samples, &mut Random(graph.fingerprint(roots[0]))).ok()
}

/// How close the floats of a firing at this node must be.
pub(super) fn closeness(rule: &Rule, graph: &Graph, root: Id) -> Closeness {
    match &rule.freedoms[..] {
        _ if rule.is_fast_math() => Closeness::Reals,
        freedoms @ [_, ..] if readings::are_of_use(freedoms, graph, root) => Closeness::Norm,
        _ => Closeness::Ulp(rule.ulp),
    }
}

/// Temporaries are left out, as a rule may well stop writing one.
fn compare_steps(rule: &Rule, graph: &Graph, roots: [Id; 2]) -> Option<Option<String>> {
    (roots.iter().all(|&root| steps::step_work(graph, root) <= MOST_WORK)).then_some(())?;
    let state = State::drawn(graph, roots, false, &mut Random(graph.fingerprint(roots[0])));
    let [want, got] = [state.after(graph, roots[0]).ok()?, state.after(graph, roots[1]).ok()?];
    let is_kept = |&id: &Id| graph.buffer_decl(id).is_some_and(|decl| decl.role != Role::Temp);
    let kept: Vec<Id> = state.buffers.keys().copied().filter(is_kept).collect();
    let found = want.difference(graph, &got, &kept, &steps::judge(graph, roots[0], None, rule.is_fast_math()));
    (found.is_some() || want.has_the_events_of(&got) && !kept.is_empty()).then_some(found)
}

impl Observer for Checker {
    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        let Some(fault) = self.fault(rule, graph, before, after) else { return Ok(()) };
        let (before, after) = (graph.brief(before), graph.brief(after));
        let message = format!("rule {rule} changes a result: {fault}\n     {before}\n  => {after}");
        Err(Error::new(ErrorKind::Rewrite, message).at(rule.place()))
    }
}

impl fmt::Display for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} firings agree with the evaluator; {} could not be compared", self.checked, self.skipped)
    }
}
