//! The part of the queue rules that gives each launch of a batch its place in an indirect command buffer.

use std::sync::LazyLock;

use super::render::{DIRECT_BUFFERS, STEPS_THROUGH_GROUPS};
use crate::encode::QueueModel;
use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Access, Arg, Command, DType, Graph, Id, Op};

/// The most commands that one call may execute.
const MOST_IN_RANGE: usize = 1 << 14;
/// A grid's threads are counted in 32 bits.
const MOST_GROUPS: i64 = 1 << 22;
/// What any GPU asks of the offset of a buffer in the constant address space.
const REST_ALIGNMENT: usize = 256;

pub(super) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new()
            .with_function("on_host", |found, nodes| {
                Some(Calls { graph: found.graph, queue: nodes[0] }.on_host(nodes[1]))
            })
            .with_function("recorded", |found, nodes| Calls { graph: found.graph, queue: nodes[0] }.batch(&nodes[1..]));
        PatternMatcher::parse_with("metal/queue.rules", include_str!("queue.rules"), helpers)
    });
    RULES.clone().map(QueueModel::new)
}

struct Calls<'a> {
    graph: &'a mut Graph,
    queue: Id,
}

impl Calls<'_> {
    fn numbers<const N: usize>(&mut self, values: [usize; N]) -> [Id; N] {
        values.map(|value| self.graph.constant(DType::U64, value as u64))
    }

    fn call(&mut self, command: Command, function: &str, arguments: &[Id]) -> Id {
        let function = self.graph.symbol(self.queue, function);
        self.graph.command(command, &[&[function], arguments].concat())
    }

    fn place(&mut self, region: Id) -> [Id; 2] {
        [Command::Handle, Command::Offset].map(|part| self.graph.command(part, &[region]))
    }

    fn on_host(&mut self, region: Id) -> Id {
        let ([handle, offset], result) = (self.place(region), self.graph.command(Command::Result, &[]));
        let contents = self.call(Command::Prepare, "contents", &[self.queue, handle, result]);
        self.graph.apply(Op::Add, &[contents, offset])
    }

    fn is_launch(&self, id: Id) -> bool {
        self.graph.op(id) == Op::Command(Command::Exec)
    }

    /// The launches out of their marks, among the other statements. A profile has put timestamps around each.
    fn statements(&self, marks: &[Id]) -> Vec<Id> {
        let parts = |&mark: &Id| {
            let inner = self.graph.sources(mark)[1];
            let parts = if self.graph.op(inner) == Op::Seq { self.graph.sources(inner).to_vec() } else { vec![inner] };
            if parts.iter().any(|&part| self.is_launch(part)) { parts } else { vec![mark] }
        };
        marks.iter().flat_map(parts).collect()
    }

    /// The bytes that a launch's variables and further buffers take.
    fn rest_bytes(&self, launch: Id) -> usize {
        let [buffers, variables] = [3, 4].map(|at| self.graph.sources(self.graph.sources(launch)[at]).len());
        (8 * (buffers.saturating_sub(DIRECT_BUFFERS) + variables)).next_multiple_of(REST_ALIGNMENT)
    }

    /// The calls that set one command. Each is made again only when its arguments change.
    fn record(&mut self, recording: Id, [position, rest_offset]: [usize; 2], launch: Id) -> Option<Vec<Id>> {
        let sources = self.graph.sources(launch).to_vec();
        let (&[_, _, kernel, buffers, variables], sizes) = sources.split_first_chunk()?;
        let Arg::Code(code) = self.graph.arg(self.graph.sources(kernel)[1]).clone() else { return None };
        let ([buffers, variables], mut sizes) =
            ([buffers, variables].map(|list| self.graph.sources(list).to_vec()), sizes.to_vec());
        let [position, rest_offset, buffer_count, variable_count] =
            self.numbers([position, rest_offset, buffers.len(), variables.len()]);
        let arguments = [recording, position, kernel, buffer_count, variable_count, rest_offset];
        let mut calls = vec![self.call(Command::Prepare, "set_kernel", &arguments)];
        for (number, (&region, &access)) in buffers.iter().zip(&code.params).enumerate() {
            let ([number, writes], [handle, offset]) =
                (self.numbers([number, usize::from(access != Access::Read)]), self.place(region));
            calls.push(self.call(
                Command::Prepare,
                "set_buffer",
                &[recording, position, number, handle, offset, writes],
            ));
        }
        for (number, variable) in variables.into_iter().enumerate() {
            let [number] = self.numbers([buffers.len() + number]);
            calls.push(self.call(Command::Prepare, "set_variable", &[recording, position, number, variable]));
        }
        if self.graph.bounds(sizes[0]).max() > MOST_GROUPS.into() && code.source.contains(STEPS_THROUGH_GROUPS) {
            let (fits, most) = (self.graph.apply_int(Op::Lt, sizes[0], MOST_GROUPS), self.graph.index(MOST_GROUPS));
            sizes[0] = self.graph.apply(Op::Where, &[fits, sizes[0], most]);
        }
        calls.push(self.call(Command::Prepare, "set_sizes", &[&[recording, position], &sizes[..]].concat()));
        Some(calls)
    }

    /// A recording of these launches, once each is set. The batch's first number tells it from others of its size.
    fn recording(&mut self, first_number: Id, launches: &[Id]) -> Option<Id> {
        let [count, rest_bytes] = self.numbers([launches.len(), launches.iter().map(|&id| self.rest_bytes(id)).sum()]);
        let result = self.graph.command(Command::Result, &[]);
        let made = self.call(Command::Prepare, "new_recording", &[self.queue, first_number, count, rest_bytes, result]);
        let release = self.graph.symbol(self.queue, "release_recording");
        let (recording, mut rest_offset) = (self.graph.command(Command::Owned, &[made, release]), 0);
        let mut sources = vec![recording];
        for (position, &launch) in launches.iter().enumerate() {
            sources.extend(self.record(recording, [position, rest_offset], launch)?);
            rest_offset += self.rest_bytes(launch);
        }
        Some(self.graph.command(Command::With, &sources))
    }

    fn batch(&mut self, marks: &[Id]) -> Option<Id> {
        let statements = self.statements(marks);
        let launches: Vec<Id> = statements.iter().copied().filter(|&id| self.is_launch(id)).collect();
        if launches.is_empty() {
            return Some(self.graph.apply(Op::Seq, &statements));
        }
        let recording = self.recording(self.graph.sources(marks[0])[0], &launches)?;
        let runs: Vec<&[Id]> = statements.chunk_by(|&a, &b| self.is_launch(a) && self.is_launch(b)).collect();
        let (mut steps, mut next) = (Vec::new(), 0);
        for run in runs.into_iter().flat_map(|run| run.chunks(MOST_IN_RANGE)) {
            if self.is_launch(run[0]) {
                let [first, count] = self.numbers([next, run.len()]);
                steps.push(self.call(Command::CCall, "execute", &[recording, first, count]));
                next += run.len();
            } else {
                steps.extend(run);
            }
        }
        Some(self.graph.apply(Op::Seq, &steps))
    }
}
