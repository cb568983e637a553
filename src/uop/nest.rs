//! Linearisation: a graph as straight-line steps in nested loops.
//!
//! A value is placed in the outermost loop that binds all its open ranges. A statement runs where its `end` or
//! `group` does. Reductions over the same ranges that do not need each other share one loop.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::anti_dependences::reads_ahead;
use super::{AxisKind, Graph, Id, IdMap, Op, Sources, limits};
use crate::error::{Result, bail, ensure};

/// What a [`NestStep`] does with its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepKind {
    /// Computes the node, or does its store. The inputs are its sources; a `local` has none, and an `after` stands
    /// for the memory under it and has no step. Sources that only say what runs earlier are left out.
    Compute,
    /// Opens the loop of a range, whose value it is. The input is the count.
    Open,
    /// Closes the loop that its input opened.
    Close,
    /// Sets a reduction's accumulator to the identity. Once the loops close, this step's value is the result.
    Start,
    /// Folds the second input into the accumulator that the first started.
    Fold,
    /// Comes before the steps of the statement that its node encloses, and stands for that among the node's inputs.
    /// That of a declared op has those inputs too.
    Enter,
}

/// One step of a [`Nest`].
#[derive(Clone, Debug)]
pub struct NestStep {
    kind: StepKind,
    node: Id,
    inputs: SmallVec<[u32; 4]>,
}

impl NestStep {
    /// What it does.
    pub fn kind(&self) -> StepKind {
        self.kind
    }

    /// The node that it is for. One node can have steps in several loops.
    pub fn node(&self) -> Id {
        self.node
    }

    /// The positions of the earlier steps whose values it uses.
    pub fn inputs(&self) -> &[u32] {
        &self.inputs
    }
}

/// The steps of a kernel or an expression, in order.
#[derive(Clone, Debug)]
pub struct Nest {
    steps: Vec<NestStep>,
    result: Option<u32>,
    /// The step that opens the outermost loop of each `reduce` and `end`, with that node.
    closers: Vec<(u32, Id)>,
}

impl Nest {
    /// Linearises a kernel, a statement or a value.
    pub fn new(graph: &Graph, root: Id) -> Result<Self> {
        let root = if graph.op(root) == Op::Kernel { graph.sources(root)[0] } else { root };
        ensure!(graph.open_ranges(root).is_empty(), Invalid, "a range is used but never closed");
        let (peers, nodes) = shared_loops(graph, root);
        let mut placer = Placer {
            graph,
            peers,
            steps: Vec::with_capacity(2 * nodes),
            scopes: vec![Scope { parent: 0, open: None, closer: None, depth: 0, item_loops: 0, items: Vec::new() }],
            placed: HashMap::with_capacity(2 * nodes),
            tasks: vec![Task::Place(root, 0)],
        };
        while let Some(task) = placer.tasks.pop() {
            placer.run(task)?;
            ensure!(placer.steps.len() <= limits::NODES, Limit, "the kernel has more than {} steps", limits::NODES);
        }
        Ok(placer.flatten(root))
    }

    /// The steps.
    pub fn steps(&self) -> &[NestStep] {
        &self.steps
    }

    /// The points of the loop that a step opens and the step that closes it, if it is an innermost plain loop so short
    /// that it should be written out. A schedule has done all other unrolling.
    pub fn short_loop(&self, graph: &Graph, open: usize) -> Option<(u64, usize)> {
        const MOST_POINTS: u64 = 7;
        const MOST_STEPS: usize = 512;
        let range = Some(&self.steps[open]).filter(|step| step.kind == StepKind::Open)?.node;
        let is_plain = matches!(graph.axis(range)?.1, AxisKind::Loop | AxisKind::Serial);
        let points = graph
            .const_bits(graph.sources(range)[0])
            .filter(|points| is_plain && (1..=MOST_POINTS).contains(points))?;
        let is_written = |(_, step): &(usize, &NestStep)| !matches!(graph.name(step.node), Some("total" | "fold"));
        let (steps, edge) = (self.steps[open + 1..].iter().enumerate().filter(is_written))
            .take(MOST_STEPS / points as usize + 1)
            .find(|(_, step)| matches!(step.kind, StepKind::Open | StepKind::Close))?;
        (edge.kind == StepKind::Close).then_some((points, open + 1 + steps))
    }

    /// The most points that one of its item loops has, and at least 1.
    pub fn items(&self, graph: &Graph) -> u64 {
        let ranges = self.steps.iter().filter(|step| matches!(graph.axis(step.node), Some((_, AxisKind::Item))));
        ranges.map(|step| graph.bounds(step.node).max() as u64 + 1).max().unwrap_or(1)
    }

    /// The `reduce` or `end` whose outermost loop this step opens.
    pub fn closer(&self, open: usize) -> Option<Id> {
        self.closers.binary_search_by_key(&open, |&(step, _)| step as usize).ok().map(|at| self.closers[at].1)
    }

    /// The step that holds the root's value, if the root is a value.
    pub fn result(&self) -> Option<u32> {
        self.result
    }
}

/// For each reduction, those that share its loops (itself among them); and the number of nodes.
fn shared_loops(graph: &Graph, root: Id) -> (IdMap<std::rc::Rc<[Id]>>, usize) {
    let order = graph.postorder(root);
    // Reductions with equally long chains of loops under them cannot need each other.
    let mut level: IdMap<u32> = IdMap::default();
    let mut groups: HashMap<_, Vec<Id>> = HashMap::new();
    for &id in &order {
        let below = graph.sources(id).iter().filter_map(|source| level.get(source)).max().copied().unwrap_or(0);
        if graph.op(id) == Op::Reduce {
            groups.entry((&graph.sources(id)[1..], graph.open_ranges(id), below)).or_default().push(id);
            level.insert(id, below + 1);
        } else if below > 0 {
            level.insert(id, below);
        }
    }
    let mut peers = IdMap::default();
    for group in groups.into_values() {
        let group: std::rc::Rc<[Id]> = group.into();
        peers.extend(group.iter().map(|&id| (id, group.clone())));
    }
    (peers, order.len())
}

type ScopeId = u32;

struct Scope {
    parent: ScopeId,
    /// The range that it binds, and the step that opens it.
    open: Option<(Id, u32)>,
    closer: Option<Id>,
    depth: usize,
    item_loops: usize,
    items: Vec<Item>,
}

#[derive(Clone, Copy)]
enum Item {
    Step(u32),
    Loop(ScopeId),
}

enum Task {
    /// Makes sure that the node is available in the scope.
    Place(Id, ScopeId),
    /// Runs the statement in exactly this scope.
    Pin(Id, ScopeId),
    /// What the statement that it encloses needs is placed.
    Enclose(Id, ScopeId),
    /// Its sources are placed.
    Finish(Id, ScopeId),
    /// Opens the loop of source `next` of a `reduce` or an `end`, or places the body if there is none.
    Enter { node: Id, home: ScopeId, scope: ScopeId, next: usize },
    /// The count of source `next` is placed.
    Open { node: Id, home: ScopeId, scope: ScopeId, next: usize },
    /// The body is placed.
    Leave { node: Id, home: ScopeId, scope: ScopeId },
}

/// What `placed` holds for a node that has no value.
const DONE: u32 = u32::MAX;

struct Placer<'g> {
    graph: &'g Graph,
    peers: IdMap<std::rc::Rc<[Id]>>,
    steps: Vec<NestStep>,
    scopes: Vec<Scope>,
    placed: HashMap<(ScopeId, Id), u32>,
    tasks: Vec<Task>,
}

impl Placer<'_> {
    /// The innermost scope around `scope` that binds one of the node's open ranges.
    fn home(&self, node: Id, mut scope: ScopeId) -> ScopeId {
        let open = self.graph.open_ranges(node);
        if open.is_empty() {
            return 0;
        }
        while let Scope { open: Some((range, _)), parent, .. } = &self.scopes[scope as usize]
            && !open.contains(range)
        {
            scope = *parent;
        }
        scope
    }

    /// Whether a statement has run in this scope or one around it.
    fn has_run(&self, statement: Id, scope: ScopeId) -> bool {
        let mut scopes =
            std::iter::successors(Some(scope), |&inner| (inner > 0).then(|| self.scopes[inner as usize].parent));
        scopes.any(|scope| self.placed.contains_key(&(scope, statement)))
    }

    fn value(&self, node: Id, scope: ScopeId) -> u32 {
        self.placed[&(self.home(node, scope), node)]
    }

    fn step(&mut self, kind: StepKind, node: Id, inputs: SmallVec<[u32; 4]>) -> u32 {
        self.steps.push(NestStep { kind, node, inputs });
        self.steps.len() as u32 - 1
    }

    fn append(&mut self, scope: ScopeId, kind: StepKind, node: Id, inputs: SmallVec<[u32; 4]>) -> u32 {
        let step = self.step(kind, node, inputs);
        self.scopes[scope as usize].items.push(Item::Step(step));
        step
    }

    fn run(&mut self, task: Task) -> Result<()> {
        let graph = self.graph;
        match task {
            Task::Place(node, scope) if graph.op(node).is_statement() && self.has_run(node, scope) => {}
            Task::Place(node, scope) => self.visit(node, self.home(node, scope))?,
            Task::Pin(node, scope) => self.visit(node, scope)?,
            Task::Enclose(node, scope) => {
                self.placed.insert((scope, node), self.steps.len() as u32);
                let inputs = if graph.op(node) == Op::Effect { self.inputs(node, scope) } else { SmallVec::new() };
                self.append(scope, StepKind::Enter, node, inputs);
            }
            Task::Finish(node, scope) => {
                self.check_items(node, scope)?;
                let step = match graph.op(node) {
                    Op::Group | Op::Order => DONE,
                    Op::After => self.value(graph.sources(node)[0], scope),
                    _ => self.append(scope, StepKind::Compute, node, self.inputs(node, scope)),
                };
                self.placed.insert((scope, node), step);
            }
            Task::Enter { node, home, scope, next } => match graph.sources(node).get(next) {
                Some(&range) => {
                    self.tasks.push(Task::Open { node, home, scope, next });
                    self.tasks.push(Task::Place(graph.sources(range)[0], scope));
                }
                None => self.place_body(node, home, scope),
            },
            Task::Open { node, home, scope, next } => {
                let range = graph.sources(node)[next];
                let depth = self.scopes[scope as usize].depth + 1;
                ensure!(depth <= limits::LOOP_NESTING, Limit, "loops nest more than {} deep", limits::LOOP_NESTING);
                let count = self.value(graph.sources(range)[0], scope);
                let (open, inner) =
                    (self.step(StepKind::Open, range, smallvec::smallvec![count]), self.scopes.len() as ScopeId);
                let is_item = graph.axis(range).is_some_and(|(_, kind)| kind == AxisKind::Item);
                let (closer, item_loops) =
                    ((next == 1).then_some(node), self.scopes[scope as usize].item_loops + usize::from(is_item));
                let open_range = Some((range, open));
                self.scopes.push(Scope {
                    parent: scope,
                    open: open_range,
                    closer,
                    depth,
                    item_loops,
                    items: Vec::new(),
                });
                self.placed.insert((inner, range), open);
                self.tasks.push(Task::Enter { node, home, scope: inner, next: next + 1 });
            }
            Task::Leave { node, home, scope } => self.leave(node, home, scope),
        }
        Ok(())
    }

    fn inputs(&self, node: Id, scope: ScopeId) -> SmallVec<[u32; 4]> {
        let (graph, sources) = (self.graph, self.graph.sources(node));
        let used = match graph.op(node) {
            Op::Local | Op::Barrier => 0,
            Op::Wait => 1,
            Op::Effect => graph.generic(node).map_or(0, |generic| generic.operands.len()),
            _ => sources.len(),
        };
        let input = |&source: &Id| match graph.op(source).is_statement() {
            true => self.placed[&(scope, node)],
            false => self.value(source, scope),
        };
        sources[..used].iter().map(input).collect()
    }

    fn check_items(&self, node: Id, scope: ScopeId) -> Result<()> {
        let (graph, item_loops) = (self.graph, self.scopes[scope as usize].item_loops);
        let op = graph.op(node);
        ensure!(
            item_loops == 0 || !op.is_collective(),
            Invalid,
            "{op} is for the whole group, and stands in an item loop"
        );
        let is_own = |memory: Id| graph.space(memory) == Some(super::Space::Registers);
        let is_ambiguous =
            item_loops > 1 && matches!(op, Op::Load | Op::Store | Op::Shuffle) && is_own(graph.sources(node)[0]);
        ensure!(!is_ambiguous, Invalid, "registers are used inside more than one item loop");
        Ok(())
    }

    /// Runs the statement between an `Enter` step and the node's own, and whatever that waits for ahead of both.
    fn enclose(&mut self, node: Id, statement: Id, scope: ScopeId) {
        let (graph, mut earlier) = (self.graph, Sources::from_slice(&self.graph.sources(node)[1..]));
        graph.postorder_where(statement, |id| {
            let is_outside = || graph.open_ranges(id).iter().all(|&range| graph.depends_on(node, range));
            earlier.extend((graph.op(id).is_memory() && is_outside()).then_some(id));
            !graph.op(id).is_memory()
        });
        self.tasks.extend([Task::Finish(node, scope), Task::Pin(statement, scope), Task::Enclose(node, scope)]);
        self.tasks.extend(earlier.into_iter().rev().map(|source| Task::Place(source, scope)));
    }

    fn visit(&mut self, node: Id, scope: ScopeId) -> Result<()> {
        if self.placed.contains_key(&(scope, node)) {
            return Ok(());
        }
        if let Some(statement) = self.graph.enclosed(node) {
            self.enclose(node, statement, scope);
            return Ok(());
        }
        let sources = self.graph.sources(node).iter().rev();
        match self.graph.op(node) {
            Op::Range => bail!(Invalid, "a range is used inside a second loop over a range that its count depends on"),
            Op::Reduce | Op::End => self.tasks.push(Task::Enter { node, home: scope, scope, next: 1 }),
            Op::Group => {
                let mut ahead = reads_ahead(self.graph, node);
                self.tasks.push(Task::Finish(node, scope));
                for &statement in sources {
                    self.tasks.push(Task::Pin(statement, scope));
                    self.tasks.extend(ahead.pop().into_iter().flatten().rev().map(|read| Task::Place(read, scope)));
                }
            }
            _ => {
                self.tasks.push(Task::Finish(node, scope));
                self.tasks.extend(sources.map(|&source| Task::Place(source, scope)));
            }
        }
        Ok(())
    }

    fn place_body(&mut self, node: Id, home: ScopeId, scope: ScopeId) {
        self.tasks.push(Task::Leave { node, home, scope });
        let body = |node: Id| self.graph.sources(node)[0];
        match self.peers.get(&node) {
            Some(peers) => self.tasks.extend(peers.iter().rev().map(|&peer| Task::Place(body(peer), scope))),
            None => self.tasks.push(Task::Pin(body(node), scope)),
        }
    }

    /// A loop joins its parent only now, so that all that was hoisted out of it stands before it.
    fn leave(&mut self, node: Id, home: ScopeId, mut scope: ScopeId) {
        let peers = self.peers.get(&node).map_or(Sources::new(), |peers| Sources::from_slice(peers));
        self.placed.insert((home, node), DONE);
        for peer in peers {
            let value = self.value(self.graph.sources(peer)[0], scope);
            let start = self.append(home, StepKind::Start, peer, SmallVec::new());
            self.placed.insert((home, peer), start);
            self.fold_after(scope, value, start, peer);
        }
        while scope != home {
            let parent = self.scopes[scope as usize].parent;
            self.scopes[parent as usize].items.push(Item::Loop(scope));
            scope = parent;
        }
    }

    /// Folds a value as soon as it is made, which keeps few values alive in a register tile.
    fn fold_after(&mut self, scope: ScopeId, value: u32, start: u32, reduce: Id) {
        const LOOK_BACK: usize = 512;
        let fold = self.step(StepKind::Fold, reduce, smallvec::smallvec![start, value]);
        let has_loops = self.graph.sources(reduce).len() > 1;
        let items = &mut self.scopes[scope as usize].items;
        let made =
            items.iter().rev().take(LOOK_BACK).position(|item| matches!(item, Item::Step(step) if *step == value));
        let is_plain = has_loops && self.steps[value as usize].kind == StepKind::Compute;
        items.insert(items.len() - made.filter(|_| is_plain).unwrap_or(0), Item::Step(fold));
    }

    fn flatten(mut self, root: Id) -> Nest {
        let mut position = vec![DONE; self.steps.len()];
        let mut steps: Vec<NestStep> = Vec::with_capacity(self.steps.len() + self.scopes.len());
        let (mut stack, mut closers) = (vec![(0, 0)], Vec::new());
        while let Some((scope, next)) = stack.pop() {
            let Scope { items, open, .. } = &self.scopes[scope as usize];
            let Some(&item) = items.get(next) else {
                if let Some((node, open)) = *open {
                    steps.push(NestStep {
                        kind: StepKind::Close,
                        node,
                        inputs: smallvec::smallvec![position[open as usize]],
                    });
                }
                continue;
            };
            stack.push((scope, next + 1));
            let step = match item {
                Item::Step(step) => step,
                Item::Loop(inner) => {
                    stack.push((inner, 0));
                    closers.extend(self.scopes[inner as usize].closer.map(|closer| (steps.len() as u32, closer)));
                    self.scopes[inner as usize].open.map_or(DONE, |(_, open)| open)
                }
            };
            position[step as usize] = steps.len() as u32;
            let NestStep { kind, node, inputs } = &mut self.steps[step as usize];
            inputs.iter_mut().for_each(|input| *input = position[*input as usize]);
            steps.push(NestStep { kind: *kind, node: *node, inputs: std::mem::take(inputs) });
        }
        let result = (!self.graph.op(root).is_statement()).then(|| position[self.placed[&(0, root)] as usize]);
        Nest { steps, result, closers }
    }
}
