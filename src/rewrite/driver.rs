//! Applies a rule set all over a graph, without recursion, and stops one that never ends.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::firing::Pass;
use super::uses::Uses;
use super::{Observer, PatternMatcher, Rule};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{Graph, Id, IdMap, Op, Sources};

/// A rewrite is taken to be endless past this many firings, and this many more for each node that it began with.
const FIRINGS: usize = 50_000;
const FIRINGS_PER_NODE: usize = 64;
/// How many of the last firings an error looks at.
const RECENT: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    BottomUp,
    TopDown,
    SinglePass,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Open,
    Done(Id),
}

/// The state of each node: in a hash map while few of a large graph's nodes have one, and in a table otherwise.
struct States {
    sparse: Option<IdMap<State>>,
    dense: Vec<u32>,
}

impl States {
    /// Clearing this many entries of the table costs about as much as one entry of the map.
    const ENTRIES_PER_HASH: usize = 64;

    fn new(graph: &Graph) -> Self {
        let is_large = graph.len() > 64 * Self::ENTRIES_PER_HASH;
        Self { sparse: is_large.then(IdMap::default), dense: vec![0; if is_large { 0 } else { graph.len() + 64 }] }
    }

    #[inline]
    fn get(&self, id: Id) -> State {
        match (self.dense.get(id.index()), &self.sparse) {
            (Some(1), _) => State::Open,
            (Some(&done @ 2..), _) => State::Done(Id::from_index(done as usize - 2)),
            (None, Some(sparse)) => sparse.get(&id).copied().unwrap_or(State::New),
            _ => State::New,
        }
    }

    #[inline]
    fn set(&mut self, graph: &Graph, id: Id, state: State) {
        match self.dense.get_mut(id.index()) {
            Some(entry) => *entry = if let State::Done(result) = state { result.index() as u32 + 2 } else { 1 },
            None => self.set_outside(graph, id, state),
        }
    }

    fn set_outside(&mut self, graph: &Graph, id: Id, state: State) {
        if let Some(sparse) = self.sparse.as_mut().filter(|sparse| sparse.len() * Self::ENTRIES_PER_HASH < graph.len())
        {
            sparse.insert(id, state);
            return;
        }
        self.dense.resize(graph.len() + graph.len() / 4 + 64, 0);
        for (id, state) in self.sparse.take().into_iter().flatten().chain([(id, state)]) {
            self.set(graph, id, state);
        }
    }
}

#[derive(Clone, Copy)]
enum Task<'m> {
    /// Visits a node's sources from this position on, and then the node.
    Sources(Id, u32),
    /// Gives the first node the result of the second, which this rule made of it.
    Forward(Id, Id, Option<&'m Rule>),
}

struct Driver<'m, 'a, C> {
    matcher: &'m PatternMatcher<C>,
    order: Order,
    graph: &'a mut Graph,
    pass: Pass<'a, C>,
    states: States,
    tasks: SmallVec<[Task<'m>; 32]>,
    /// Nodes below this handle were there at the start.
    original: usize,
    firings: usize,
    budget: usize,
    recent: VecDeque<&'m Rule>,
}

pub(super) fn run<C>(
    matcher: &PatternMatcher<C>,
    order: Order,
    graph: &mut Graph,
    root: Id,
    context: &mut C,
    observer: &mut dyn Observer,
) -> Result<Id> {
    observer.runs(&mut matcher.entries().map(|entry| &entry.rule));
    graph.take_error()?;
    if matcher.rules().len() == 0 {
        return Ok(root);
    }
    let (states, original, watched) = (States::new(graph), graph.len(), observer.watches_tries());
    let pass = Pass { context, observer, watched, uses: matcher.counts_uses().then(|| Uses::under(graph, root)) };
    let (tasks, firings, recent) = Default::default();
    let mut driver = Driver { matcher, order, graph, pass, states, tasks, original, firings, budget: FIRINGS, recent };
    driver.enter(root)?;
    while let Some(task) = driver.tasks.pop() {
        match task {
            Task::Sources(id, next) => driver.resume(id, next)?,
            Task::Forward(id, to, _) => driver.states.set(driver.graph, id, driver.states.get(to)),
        }
    }
    Ok(driver.result(root))
}

impl<'m, C> Driver<'m, '_, C> {
    #[inline]
    fn result(&self, id: Id) -> Id {
        if let State::Done(result) = self.states.get(id) { result } else { id }
    }

    /// Starts on a node that has no result yet.
    fn enter(&mut self, mut id: Id) -> Result<()> {
        loop {
            match self.states.get(id) {
                State::Done(_) => return Ok(()),
                State::Open => return Err(self.cycle(id)),
                State::New => self.states.set(self.graph, id, State::Open),
            }
            if id.index() < self.original {
                self.budget += FIRINGS_PER_NODE;
            }
            match if self.order == Order::TopDown { self.fire(id)? } else { None } {
                Some((rule, new)) => {
                    self.tasks.push(Task::Forward(id, new, Some(rule)));
                    id = new;
                }
                None => {
                    self.tasks.push(Task::Sources(id, 0));
                    return Ok(());
                }
            }
        }
    }

    #[inline]
    fn resume(&mut self, id: Id, next: u32) -> Result<()> {
        let sources = self.graph.sources(id);
        let is_pending = |&source: &Id| !matches!(self.states.get(source), State::Done(_));
        if let Some(skipped) = sources[next as usize..].iter().position(is_pending) {
            let source = sources[next as usize + skipped];
            self.tasks.push(Task::Sources(id, next + skipped as u32 + 1));
            return self.enter(source);
        }
        let rebuilt = if sources.iter().all(|&source| self.result(source) == source) { id } else { self.rebuild(id)? };
        let (rule, new) = match self.order {
            Order::SinglePass => {
                let result = self.fire(rebuilt)?.map_or(rebuilt, |(_, new)| new);
                self.states.set(self.graph, id, State::Done(result));
                return Ok(());
            }
            Order::BottomUp if rebuilt == id => self.fire(id)?.map_or((None, id), |(rule, new)| (Some(rule), new)),
            _ => (None, rebuilt),
        };
        if new == id {
            self.states.set(self.graph, id, State::Done(id));
            return Ok(());
        }
        self.tasks.push(Task::Forward(id, new, rule));
        self.enter(new)
    }

    fn rebuild(&mut self, id: Id) -> Result<Id> {
        let (op, old) = (self.graph.op(id), Sources::from_slice(self.graph.sources(id)));
        let mut sources: Sources = old.iter().map(|&source| self.result(source)).collect();
        if op.lists_ranges() || op.closes_ranges() {
            for position in usize::from(op.closes_ranges())..old.len() {
                if self.graph.op(old[position]) == Op::Range && self.graph.op(sources[position]) != Op::Range {
                    let count = self.result(self.graph.sources(old[position])[0]);
                    sources[position] = self.graph.with_sources(old[position], &[count]);
                }
            }
        }
        let rebuilt = self.graph.with_sources(id, &sources);
        self.note_replacement(id, rebuilt);
        self.graph.take_error().map(|()| rebuilt).map_err(|error| {
            let (rules, user) = (named(self.recent.iter().copied()), self.graph.brief(id));
            let kind = if error.kind() == ErrorKind::Limit { ErrorKind::Limit } else { ErrorKind::Rewrite };
            let cause = error.message();
            let message =
                format!("a result does not fit its user: {cause}\n  at `{user}`\n  the last rules to fire: {rules}");
            self.blame_last_rule(Error::new(kind, message).because(error))
        })
    }

    #[inline]
    fn fire(&mut self, id: Id) -> Result<Option<(&'m Rule, Id)>> {
        let fired = self.matcher.first(self.graph, id, &mut self.pass)?;
        if let Some((rule, new)) = fired {
            self.note_replacement(id, new);
            if self.recent.len() == RECENT {
                self.recent.pop_front();
            }
            self.recent.push_back(rule);
            self.firings += 1;
            if self.firings > self.budget {
                let (rules, shown) = (named(self.recent.iter().copied()), self.graph.brief(new));
                let message = format!(
                    "the rewrite never ends: {rules} still going after {} firings\n  at `{shown}`",
                    self.budget
                );
                return Err(self.blame_last_rule(Error::new(ErrorKind::Rewrite, message)));
            }
        }
        Ok(fired)
    }

    #[inline]
    fn note_replacement(&mut self, old: Id, new: Id) {
        if let Some(uses) = &mut self.pass.uses {
            uses.replace(self.graph, old, new);
        }
    }

    /// The error for a node that turns up in what it is being rewritten to.
    #[cold]
    fn cycle(&self, id: Id) -> Error {
        let first = self.tasks.iter().position(|&(Task::Sources(node, _) | Task::Forward(node, ..))| node == id);
        let rules = self.tasks[first.unwrap_or(0)..].iter().filter_map(|task| match task {
            Task::Forward(_, _, rule) => *rule,
            Task::Sources(..) => None,
        });
        // A rule that has fired under the node is part of the circle too, though its task is done.
        let rules = named(rules.chain(self.recent.back().copied()));
        let message = format!("the rewrite never ends: `{}` comes back through {rules}", self.graph.brief(id));
        self.blame_last_rule(Error::new(ErrorKind::Rewrite, message))
    }

    fn blame_last_rule(&self, error: Error) -> Error {
        match self.recent.back() {
            Some(rule) => error.at(rule.place()),
            None => error,
        }
    }
}

/// Each of the rules once.
fn named<'m>(rules: impl Iterator<Item = &'m Rule>) -> String {
    let mut distinct: Vec<&Rule> = Vec::new();
    for rule in rules {
        if !distinct.iter().any(|&known| std::ptr::eq(known, rule)) {
            distinct.push(rule);
        }
    }
    distinct.iter().map(|rule| format!("rule {rule}")).collect::<Vec<_>>().join(", ")
}
