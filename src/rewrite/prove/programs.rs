//! Tries a rule on memory, loops or commands: puts a node that fires it into a small program, and runs that before and after.

use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::lower::substitute;
use crate::rewrite::check::closeness;
use crate::rewrite::difference::{Closeness, Judge};
use crate::rewrite::matcher::Entry;
use crate::rewrite::sample::{Random, lanes_of, show_first_lanes};
use crate::rewrite::steps::{self, Outcome, State, is_step};
use crate::rewrite::typings;
use crate::uop::{Arg, AxisKind, Bounds, BufferDecl, DType, Graph, Id, Op, Role, Sources};

/// Drawing ends after this many tries, or once this many firings have been compared.
const MOST_DRAWINGS: usize = 10_000;
const ENOUGH_FIRINGS: usize = 1000;
/// The most lanes that a drawn program may compute and fill, and one that the solver has found.
const MOST_DRAWN_WORK: u64 = 1 << 16;
const MOST_SOLVED_WORK: u64 = 1 << 25;

/// What the programs of one rule have shown.
#[derive(Default)]
pub(super) struct Runs {
    pub compared: usize,
    pub allow_rounding: bool,
    /// Why some firing could not be judged.
    pub doubt: Option<String>,
    /// Whether one has changed how queues wait, which the agreement of others does not make up for.
    pub change_events: bool,
    pub undrawn: Option<Op>,
}

/// The error is a counterexample.
pub(super) fn run_drawn<C>(
    entry: &Entry<C>,
    counts: &[u16],
    are_accesses_guarded: bool,
    context: &mut C,
) -> Result<Runs, String> {
    let (mut runs, mut outcome) = (Runs::default(), Ok(()));
    let counts: Vec<u16> = counts.iter().copied().chain([2, 3, 4, 8]).collect();
    let undrawn = typings::draw(&entry.rule, &counts, MOST_DRAWINGS, |instance, random| {
        if are_accesses_guarded && !stays_inside(&instance.graph, instance.root) {
            return true;
        }
        let (mut graph, has_earlier_store) = (instance.graph, random.below(3) == 0);
        let case = Case::new(entry, context, &mut graph, instance.root, has_earlier_store, &mut runs);
        if let Some(case) = case.filter(|case| case.work(&graph) <= MOST_DRAWN_WORK) {
            outcome = case.try_drawn_states(&mut graph, random, &mut runs);
        }
        outcome.is_ok() && runs.compared < ENOUGH_FIRINGS
    });
    outcome.map(|()| Runs { undrawn, ..runs })
}

/// Whether bounds alone keep each load and store under the node inside its memory.
fn stays_inside(graph: &Graph, root: Id) -> bool {
    graph.postorder(root).into_iter().filter(|&id| graph.op(id) == Op::Load || graph.op(id).is_store()).all(|access| {
        let (sources, is_load) = (graph.sources(access), graph.op(access) == Op::Load);
        let run = graph.dtype(if is_load { access } else { sources[2] }).lanes() / graph.dtype(sources[1]).lanes();
        graph.bounds(sources[1]).within(Bounds::new(0, i128::from(graph.size(sources[0])) - i128::from(run)))
    })
}

/// Tries a node whose params hold zeros but for these elements: a slot, an index and a lane. The error is a counterexample.
pub(super) fn confirm<C>(
    entry: &Entry<C>,
    context: &mut C,
    graph: &mut Graph,
    root: Id,
    contents: &[(u32, u64, u64)],
) -> Result<(), String> {
    let case = Case::new(entry, context, graph, root, false, &mut Runs::default());
    let Some(case) = case.filter(|case| case.work(graph) <= MOST_SOLVED_WORK) else { return Ok(()) };
    let mut state = State::default();
    for &buffer in &graph.sources(case.before)[1..] {
        state.buffers.insert(buffer, vec![0; graph.size(buffer) as usize * graph.dtype(buffer).bytes()]);
    }
    for &(slot, index, lane) in contents {
        let Some(&buffer) = graph.sources(case.before).get(slot as usize + 1) else { continue };
        let width = graph.dtype(buffer).bytes();
        let element = state.buffers.get_mut(&buffer).and_then(|bytes| bytes.chunks_mut(width).nth(index as usize));
        element.into_iter().for_each(|element| element.copy_from_slice(&lane.to_le_bytes()[..width]));
    }
    if case.judge.ulp.is_some() { case.try_state(graph, state, &mut Runs::default()).map(drop) } else { Ok(()) }
}

/// One firing, as two steps.
struct Case {
    firing: [Id; 2],
    before: Id,
    after: Result<Id, Error>,
    /// The buffer that gets a value. Without one, all buffers are compared.
    output: Option<Id>,
    judge: Judge,
}

impl Case {
    fn new<C>(
        entry: &Entry<C>,
        context: &mut C,
        graph: &mut Graph,
        root: Id,
        has_earlier_store: bool,
        runs: &mut Runs,
    ) -> Option<Self> {
        let result = match entry.apply(graph, root, context) {
            Ok(result) => result?,
            Err(error) => {
                runs.doubt.get_or_insert_with(|| error.message().lines().next().unwrap_or_default().into());
                return None;
            }
        };
        let ulp = if let Closeness::Ulp(ulp) = closeness(&entry.rule, graph, root) { Some(ulp) } else { None };
        // A freedom may spare a result an overflow, and fp8 has too few digits to tell rounding from a fault.
        let judge = steps::judge(graph, root, ulp, ulp.is_none());
        if ulp.is_none() && graph.postorder(root).into_iter().any(|id| graph.dtype(id).scalar().is_fp8()) {
            return None;
        }
        let (mut before, mut after, mut output) = (root, Ok(result), None);
        if !is_step(graph, root) {
            let frame = Frame::around(graph, root, has_earlier_store)?;
            (before, output) = (frame.call(graph, root), frame.output.map(|slot| frame.buffers[slot]));
            graph.take_error().ok()?;
            // The loop of a range that becomes another is that one's loop.
            let step = if graph.op(root) == Op::Range && graph.op(result) == Op::Range {
                graph.replace(before, &[(root, result)])
            } else {
                frame.call(graph, result)
            };
            after = graph.take_error().map(|()| step);
        }
        Some(Self { firing: [root, result], before, after, output, judge })
    }

    fn work(&self, graph: &Graph) -> u64 {
        [self.before].iter().chain(&self.after).map(|&step| steps::step_work(graph, step)).max().unwrap_or(0)
    }

    fn try_drawn_states(&self, graph: &mut Graph, random: &mut Random, runs: &mut Runs) -> Result<(), String> {
        let (steps, mut has_compared) = ([self.before, *self.after.as_ref().unwrap_or(&self.before)], false);
        for has_edges in [false, self.judge.ulp.is_some()] {
            let state = State::drawn(graph, steps, has_edges, random);
            has_compared |= self.try_state(graph, state, runs)?;
        }
        runs.compared += usize::from(has_compared);
        runs.allow_rounding |= has_compared && self.judge.ulp.is_none();
        Ok(())
    }

    /// Whether the two could be compared.
    fn try_state(&self, graph: &mut Graph, mut state: State, runs: &mut Runs) -> Result<bool, String> {
        let Some(found) = self.fault(graph, &state, runs) else { return Ok(false) };
        let Some(mut fault) = found else { return Ok(true) };
        // A program shows as few elements as it needs. The others start as zeros.
        let is_needed = |graph: &mut Graph, state: &State| self.fault(graph, state, &mut Runs::default()).flatten();
        for (buffer, bytes) in state.buffers.clone() {
            let width = graph.dtype(buffer).bytes();
            for (at, _) in bytes.chunks(width).enumerate().filter(|(_, element)| element.iter().any(|&byte| byte != 0))
            {
                let mut plainer = state.clone();
                plainer.buffers.entry(buffer).or_default()[at * width..][..width].fill(0);
                if let Some(still) = is_needed(graph, &plainer) {
                    (state, fault) = (plainer, still);
                }
            }
        }
        let [before, after] = self.firing.map(|id| graph.brief(id).to_string());
        Err(format!(
            "# `{before}` becomes `{after}`\n# {}\n{}",
            fault.replace('\n', " "),
            program(graph, &state, self.before)
        ))
    }

    /// `None` where the two cannot be compared.
    fn fault(&self, graph: &mut Graph, state: &State, runs: &mut Runs) -> Option<Option<String>> {
        let mut doubted = |error: &Error| {
            let has_no_meaning = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Limit | ErrorKind::Binding);
            has_no_meaning
                .then(|| runs.doubt.get_or_insert_with(|| format!("it has no meaning to compare: {}", error.message())))
                .is_some()
        };
        let want = state.after(graph, self.before).inspect_err(|error| _ = doubted(error)).ok()?;
        let found = match self.after.clone().and_then(|after| state.after(graph, after)) {
            Err(error) if doubted(&error) => return None,
            Err(error) => Some(format!("it now fails: {}", error.message())),
            Ok(got) => {
                runs.change_events |= !want.has_the_events_of(&got);
                self.difference(graph, state, &want, &got)
            }
        };
        if found.is_some() && self.depends_on_order(graph, state, &want) { None } else { Some(found) }
    }

    fn difference(&self, graph: &Graph, state: &State, want: &Outcome, got: &Outcome) -> Option<String> {
        let buffers = self.output.map_or_else(|| state.buffers.keys().copied().collect(), |output| vec![output]);
        want.difference(graph, got, &buffers, &self.judge)
    }

    /// Where points of a loop store to one element, any of them may come last, and a rule may change which.
    fn depends_on_order(&self, graph: &mut Graph, state: &State, want: &Outcome) -> bool {
        (1..16).any(|turns: u32| {
            let turned = graph.transform(
                self.before,
                |_, _| true,
                |graph, id, sources| {
                    let node = graph.with_sources(id, sources);
                    turned(graph, node, turns).unwrap_or(node)
                },
            );
            let got = graph.take_error().and_then(|()| state.after(graph, turned));
            got.is_ok_and(|got| self.difference(graph, state, want, &got).is_some())
        })
    }
}

/// An `end` with no serial range, with those backwards that have a bit in `turns`. The fourth bit reverses their nesting.
fn turned(graph: &mut Graph, end: Id, turns: u32) -> Option<Id> {
    let mut sources = Sources::from_slice(graph.sources(end));
    let is_free = |&range: &Id| !graph.is_serial(range) && graph.open_ranges(range).len() == 1;
    (graph.op(end) == Op::End && sources[1..].iter().all(is_free)).then_some(())?;
    for position in (1..sources.len().min(4)).filter(|position| turns >> (position - 1) & 1 == 1) {
        let (range, count) = (sources[position], graph.sources(sources[position])[0]);
        let last = graph.apply_int(Op::Add, count, -1);
        let backwards = graph.apply(Op::Sub, &[last, range]);
        sources[0] = substitute(graph, sources[0], &[(range, backwards)])?;
    }
    if turns >= 8 {
        sources[1..].reverse();
    }
    Some(graph.with_sources(end, &sources))
}

/// What makes a call of a value, a memory, a statement or a kernel.
struct Frame {
    /// The loops that it stands in.
    ranges: Sources,
    /// The range over the elements of a memory.
    element: Option<Id>,
    /// A statement finds other contents than its loads do, if one has run before it.
    earlier: Option<Id>,
    buffers: Vec<Id>,
    /// The slot that a value is stored to.
    output: Option<usize>,
}

impl Frame {
    fn around(graph: &mut Graph, root: Id, has_earlier_store: bool) -> Option<Self> {
        let (op, dtype, mut ranges) = (graph.op(root), graph.dtype(root), Sources::from_slice(graph.open_ranges(root)));
        (!matches!(op, Op::Command(_) | Op::Buffer | Op::View)).then_some(())?;
        let each_element = |graph: &mut Graph, memory: Id| {
            let count = graph.index(graph.size(memory) as i64);
            graph.range(count, AxisKind::Loop)
        };
        let element = op.is_memory().then(|| each_element(graph, root));
        ranges.extend(element);
        let written = graph.writers(root).first().and_then(|&writer| graph.written(writer).next());
        let earlier = written.filter(|_| has_earlier_store && op.is_statement() && ranges.is_empty()).map(|memory| {
            let (at, value) = (each_element(graph, memory), graph.int(graph.dtype(memory), 7));
            let store = graph.apply(Op::Store, &[memory, at, value]);
            graph.end(store, &[at])
        });
        let mut slots: Vec<(DType, u64)> = Vec::new();
        for param in graph.postorder(root).into_iter().filter(|&id| graph.op(id) == Op::Param) {
            let slot = graph.slot(param)? as usize;
            slots.resize(slots.len().max(slot + 1), (DType::U8, 1));
            slots[slot] = (graph.dtype(param), graph.size(param));
        }
        let output = (dtype != DType::VOID).then_some(slots.len());
        let points =
            ranges.iter().try_fold(1u64, |points, &range| points.checked_mul(graph.bounds(range).max() as u64 + 1))?;
        slots.extend(output.map(|_| (dtype.with_lanes(1), points.saturating_mul(dtype.lanes().into()))));
        let buffer = |(slot, (dtype, size)): (usize, (DType, u64))| {
            let name = if Some(slot) == output { "result".into() } else { format!("b{slot}") };
            graph
                .try_node(Op::Buffer, dtype, &[], Arg::Buffer(Arc::new(BufferDecl::new(name, Role::State, &[size]))))
                .ok()
        };
        let buffers = slots.into_iter().enumerate().map(buffer).collect::<Option<_>>()?;
        Some(Self { ranges, element, earlier, buffers, output })
    }

    fn call(&self, graph: &mut Graph, mut node: Id) -> Id {
        if let Some(element) = self.element {
            node = graph.apply(Op::Load, &[node, element]);
        }
        if let Some(slot) = self.output {
            let (mut index, mut stride) = (None, i128::from(graph.dtype(node).lanes()));
            for &range in self.ranges.iter().rev() {
                let term = if stride == 1 { range } else { graph.apply_int(Op::Mul, range, stride) };
                index = Some(index.map_or(term, |index| graph.apply(Op::Add, &[term, index])));
                stride *= graph.bounds(range).max() + 1;
            }
            let index = index.unwrap_or_else(|| graph.index(0));
            let param = graph.param(graph.dtype(self.buffers[slot]), slot as u32, graph.size(self.buffers[slot]));
            node = graph.apply(Op::Store, &[param, index, node]);
        }
        if let Some(earlier) = self.earlier {
            node = graph.apply(Op::Group, &[earlier, node]);
        }
        if !self.ranges.is_empty() {
            node = graph.end(node, &self.ranges);
        }
        let kernel = if graph.op(node) == Op::Kernel { node } else { graph.kernel("fault", node) };
        graph.apply(Op::Call, &[&[kernel], &self.buffers[..]].concat())
    }
}

/// A program that fills its buffers as the state has them, and then does the step. A `seq` is the whole program, so what
/// its buffers start with is said in comments.
fn program(graph: &mut Graph, state: &State, step: Id) -> String {
    let (mut filled, mut stores, mut comments) = (Vec::new(), Vec::new(), String::new());
    for (&buffer, bytes) in state.buffers.iter().filter(|(_, bytes)| bytes.iter().any(|&byte| byte != 0)) {
        let (dtype, kind) = (graph.dtype(buffer), graph.dtype(buffer).scalar());
        let (param, lanes) = (graph.param(dtype, filled.len() as u32, graph.size(buffer)), lanes_of(kind, bytes));
        filled.push(buffer);
        comments += &format!("# {} starts as {}\n", graph.brief(buffer), show_first_lanes(kind, &lanes, usize::MAX));
        for (at, &lane) in lanes.iter().enumerate().filter(|(_, lane)| **lane != 0) {
            let sources = [param, graph.index(at as i64), graph.constant(dtype, lane)];
            stores.push(graph.apply(Op::Store, &sources));
        }
    }
    let mut seq = step;
    if graph.op(step) != Op::Seq {
        let body = if let [only] = stores[..] { only } else { graph.apply(Op::Group, &stores) };
        filled.insert(0, graph.kernel("fill", body));
        let steps = [graph.apply(Op::Call, &filled), step];
        (seq, comments) = (graph.apply(Op::Seq, &steps[usize::from(stores.is_empty())..]), String::new());
    }
    let sources: Vec<Id> = [seq].into_iter().chain(state.buffers.keys().copied()).collect();
    let program = graph.apply_with(Op::Program, &sources, Arg::Name("counterexample".into()));
    format!("{comments}{}", graph.display(program))
}
