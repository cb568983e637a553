//! Runs the steps of a program, and the commands of queues one after another, on the evaluator.

use std::collections::BTreeMap;
use std::ops::Range;

use super::difference::{Judge, work};
use super::sample::{Random, tolerance};
use crate::error::{Result, bail, ensure};
use crate::uop::eval::{self, Evaluator};
use crate::uop::{Arg, Command, Graph, Id, IdMap, Op, Scalar, scalar};

/// The steps of one run. Nested lists that share their parts can hold any number.
const MOST_STEPS: usize = 1024;

/// Whether the node is a step or a command.
pub(super) fn is_step(graph: &Graph, id: Id) -> bool {
    matches!(graph.op(id), Op::Call | Op::Copy | Op::Seq | Op::Command(_)) && graph.dtype(id).scalar() == Scalar::Void
}

/// The lanes that running a step computes and fills, at most, if each kernel runs once.
pub(super) fn step_work(graph: &Graph, step: Id) -> u64 {
    let cost = |id: Id| match graph.op(id) {
        Op::Kernel => work(graph, id),
        Op::Buffer => graph.size(id),
        _ => 0,
    };
    graph.postorder(step).into_iter().map(cost).fold(0, u64::saturating_add)
}

/// What the buffers and variables of a program hold.
#[derive(Clone, Default, PartialEq)]
pub(super) struct State {
    pub buffers: BTreeMap<Id, Vec<u8>>,
    vars: IdMap<u64>,
}

/// The state that a step leaves, and what it has done that a run in order cannot judge: each wait, signal and size of
/// a launch, with the state at that time.
pub(super) struct Outcome {
    state: State,
    events: Vec<(Vec<u64>, State)>,
}

impl Outcome {
    pub fn has_the_events_of(&self, other: &Self) -> bool {
        self.events == other.events
    }

    /// `NAME[INDEX]: WANT became GOT`, for the first of these buffers that differs.
    pub fn difference(&self, graph: &Graph, other: &Self, buffers: &[Id], judge: &Judge) -> Option<String> {
        buffers.iter().find_map(|buffer| {
            let [want, got] = [self, other].map(|outcome| &outcome.state.buffers[buffer]);
            let found = judge.compare_bytes(graph.dtype(*buffer).scalar(), want, got)?;
            Some(format!("{}{found}", graph.brief(*buffer)))
        })
    }
}

/// Floats agree within `ulp`, or without it by their relative error.
pub(super) fn judge(graph: &Graph, root: Id, ulp: Option<u64>, only_reals: bool) -> Judge {
    let nodes = graph.postorder(root);
    let is_max =
        |&id: &Id| graph.dtype(id).is_float() && (graph.op(id) == Op::Max || graph.fold_op(id) == Some(Op::Max));
    let tolerance = nodes.iter().map(|&id| tolerance(graph.dtype(id).scalar())).fold(0.0, f64::max);
    Judge { ulp, zeros_are_alike: nodes.iter().any(is_max), only_reals, tolerance, input_norm: 8.0 }
}

impl State {
    /// Random values for all that the steps use: ordinary ones, or ones at which arithmetic goes wrong.
    pub fn drawn(graph: &Graph, steps: [Id; 2], has_edges: bool, random: &mut Random) -> Self {
        let mut state = Self::default();
        for id in steps.into_iter().flat_map(|step| graph.postorder(step)) {
            let kind = graph.dtype(id).scalar();
            if graph.op(id) == Op::Var {
                state.vars.insert(id, scalar::from_int(kind, random.within(graph.bounds(id))));
            } else if graph.op(id) == Op::Buffer && !state.buffers.contains_key(&id) {
                let mut lane = || if has_edges { random.edge(kind) } else { random.ordinary(kind) };
                let bytes = (0..graph.size(id)).flat_map(|_| lane().to_le_bytes().into_iter().take(kind.bytes()));
                state.buffers.insert(id, bytes.collect());
            }
        }
        state
    }

    pub fn after(&self, graph: &Graph, step: Id) -> Result<Outcome> {
        let (mut state, mut events, mut pending) = (self.clone(), Vec::new(), vec![step]);
        let mut room = 0..MOST_STEPS;
        while let Some(step) = pending.pop() {
            ensure!(room.next().is_some(), Limit, "it has more than {MOST_STEPS} steps");
            let sources = graph.sources(step);
            let mut note = |state: &State, ids: &[Id]| {
                events.push((ids.iter().map(|&id| graph.fingerprint(id)).collect(), state.clone()));
            };
            match graph.op(step) {
                Op::Seq => pending.extend(sources.iter().rev()),
                Op::Call => state.launch(graph, sources[0], &sources[1..])?,
                Op::Copy => state.copy(graph, sources[0], sources[1], None)?,
                Op::Command(Command::Submit | Command::Mark) => pending.extend(sources[1..].iter().rev()),
                Op::Command(Command::When) => {
                    pending.extend((state.number(graph, sources[0])? != 0).then_some(sources[1]))
                }
                Op::Command(Command::Transfer | Command::CopyIn | Command::CopyOut) => {
                    state.copy(graph, sources[1], sources[2], Some(state.number(graph, sources[3])?))?
                }
                Op::Command(Command::Exec) if graph.op(sources[2]) == Op::Command(Command::Entry) => {
                    note(&State::default(), &[&sources[..1], &sources[4..]].concat());
                    state.launch(graph, graph.sources(sources[2])[1], graph.sources(sources[3]))?
                }
                Op::Command(Command::Barrier | Command::Wait | Command::Signal | Command::Await) => {
                    note(&state, &[step])
                }
                Op::Command(Command::Timestamp) => {}
                op => bail!(Unsupported, "`{op}` has no meaning"),
            }
        }
        Ok(Outcome { state, events })
    }

    fn number(&self, graph: &Graph, id: Id) -> Result<usize> {
        Ok(eval::value(graph, id, |var| Some(vec![*self.vars.get(&var)?]))?[0] as usize)
    }

    /// The buffer and the bytes of a buffer, a view or a region.
    fn place(&self, graph: &Graph, id: Id) -> Result<(Id, Range<usize>)> {
        let (sources, width) = (graph.sources(id), graph.dtype(id).bytes());
        let (buffer, start, bytes) = match (graph.op(id), graph.arg(id)) {
            (Op::Buffer, _) => (id, 0, graph.size(id) as usize * width),
            (Op::View, &Arg::Span { offset, size }) => (sources[0], offset as usize * width, size as usize * width),
            (Op::Command(Command::Region), _) => {
                (sources[0], self.number(graph, sources[1])?, self.number(graph, sources[2])?)
            }
            (op, _) => bail!(Unsupported, "`{op}` has no meaning as memory"),
        };
        let end = start.saturating_add(bytes);
        ensure!(
            self.buffers.get(&buffer).is_some_and(|whole| end <= whole.len()),
            Invalid,
            "a region is outside its buffer"
        );
        Ok((buffer, start..end))
    }

    fn copy(&mut self, graph: &Graph, to: Id, from: Id, bytes: Option<usize>) -> Result<()> {
        let ((to, written), (from, read)) = (self.place(graph, to)?, self.place(graph, from)?);
        let bytes = bytes.unwrap_or(read.len());
        ensure!(bytes <= written.len().min(read.len()), Invalid, "a copy of {bytes} bytes is larger than its region");
        let moved = self.buffers[&from][read][..bytes].to_vec();
        self.buffers.entry(to).or_default()[written][..bytes].copy_from_slice(&moved);
        Ok(())
    }

    fn launch(&mut self, graph: &Graph, kernel: Id, arguments: &[Id]) -> Result<()> {
        ensure!(graph.op(kernel) == Op::Kernel, Unsupported, "`{}` has no meaning", graph.op(kernel));
        let (mut places, mut slots) = (Vec::new(), Vec::new());
        for &argument in arguments {
            let place = self.place(graph, argument)?;
            slots.push(places.iter().position(|known| *known == place).unwrap_or(places.len()));
            places.extend((!places.contains(&place)).then_some(place));
        }
        let old: Vec<Vec<u8>> =
            places.iter().map(|(buffer, bytes)| self.buffers[buffer][bytes.clone()].to_vec()).collect();
        let mut new = old.clone();
        let mut memory: Vec<&mut [u8]> = new.iter_mut().map(Vec::as_mut_slice).collect();
        Evaluator::new(graph, kernel)?.run(&mut memory, &slots, |var| Some(vec![*self.vars.get(&var)?]))?;
        for (((buffer, bytes), new), _) in places.into_iter().zip(&new).zip(&old).filter(|((_, new), old)| new != old) {
            self.buffers.entry(buffer).or_default()[bytes].copy_from_slice(new);
        }
        Ok(())
    }
}
