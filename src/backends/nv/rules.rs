//! The functions that the queue rules call.

use std::sync::LazyLock;

use super::packets::{self, LAUNCH_DMA, LINE_LENGTH, OFFSETS, ONE_LINE};
use super::qmd::qmd;
use crate::encode::{CopyQueue, Order, QueueKind, QueueModel};
use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Command, DType, Graph, Id, Op};

/// A line's length has 32 bits.
const MOST_LINE_BYTES: u64 = 1 << 31;
/// A long batch is cut into push buffers of this size, so that the GPU starts while the host patches the rest.
const PUSH_BUFFER_BYTES: u64 = 64 << 10;

pub(super) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let is_for_copies = |name: &str| name.rsplit('/').next() == Some(QueueKind::Copy.name());
        let mut helpers = Helpers::new()
            .with_predicate("copies", move |graph, _, nodes| graph.name(nodes[0]).is_some_and(is_for_copies))
            .with_function("send", |found, nodes| {
                Some(send(found.graph, found.graph.const_bits(nodes[0])? as u32, &nodes[1..]))
            })
            .with_function("upper_first", |found, nodes| Some(upper_first(found.graph, nodes[0])))
            .with_function("qmd", |found, nodes| qmd(found.graph, nodes))
            .with_function("lines", |found, nodes| lines(found.graph, nodes))
            .with_function("mapped", |found, nodes| Some(mapped(found.graph, nodes)))
            .with_function("pushed", |found, nodes| Some(pushed(found.graph, nodes[0], nodes[1], &nodes[2..])));
        for &(name, word) in packets::NAMED {
            helpers = helpers.with_function(name, move |found, _| Some(found.graph.int(DType::U32, word)));
        }
        PatternMatcher::parse_with("nv/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    (model.order, model.copy_queue, model.alignment) = (Order::Barriers, CopyQueue::All, 256);
    model.handles_are_addresses = true;
    Ok(model)
}

/// The bytes that a node takes among `words`.
pub(super) fn length(graph: &Graph, node: Id) -> u64 {
    let (mut stack, mut bytes) = (vec![node], 0);
    while let Some(id) = stack.pop() {
        match graph.op(id) {
            Op::Seq | Op::Command(Command::Words) => stack.extend(graph.sources(id)),
            Op::Command(Command::Mark) => stack.extend(&graph.sources(id)[1..]),
            _ => bytes += graph.dtype(id).bytes() as u64,
        }
    }
    bytes
}

/// What one of the queue's functions gives for these arguments, when linking or after they have changed.
pub(super) fn prepared(graph: &mut Graph, queue: Id, function: &str, arguments: &[Id]) -> Id {
    let (function, result) = (graph.symbol(queue, function), graph.command(Command::Result, &[]));
    graph.command(Command::Prepare, &[&[function], arguments, &[result]].concat())
}

fn send(graph: &mut Graph, method: u32, operands: &[Id]) -> Id {
    let bytes: u64 = operands.iter().map(|&operand| length(graph, operand)).sum();
    let header = graph.int(DType::U32, packets::header(method, (bytes / 4) as u32));
    graph.command(Command::Words, &[&[header], operands].concat())
}

/// The engines take the upper half of an address first.
fn upper_first(graph: &mut Graph, address: Id) -> Id {
    let halves = [graph.apply_int(Op::Shr, address, 32), address].map(|half| graph.cast(half, DType::U32));
    graph.command(Command::Words, &halves)
}

/// A copy, as lines that the copy engine can take.
fn lines(graph: &mut Graph, nodes: &[Id]) -> Option<Id> {
    let &[to, from, bytes] = nodes else { return None };
    let (bytes, mut methods) = (graph.const_bits(bytes)?, Vec::new());
    for start in (0..bytes).step_by(MOST_LINE_BYTES as usize) {
        let offsets = [from, to].map(|base| {
            let address = if start == 0 { base } else { graph.apply_int(Op::Add, base, start) };
            upper_first(graph, address)
        });
        let [line, flags] = [(bytes - start).min(MOST_LINE_BYTES), ONE_LINE.into()].map(|n| graph.int(DType::U32, n));
        methods.extend([
            send(graph, OFFSETS, &offsets),
            send(graph, LINE_LENGTH, &[line]),
            send(graph, LAUNCH_DMA, &[flags]),
        ]);
    }
    Some(graph.command(Command::Words, &methods))
}

/// Where the GPU has a region of the host, from the queue, the region, its size and whether it is written.
fn mapped(graph: &mut Graph, nodes: &[Id]) -> Id {
    let (mapping, release) = (prepared(graph, nodes[0], "map", nodes), graph.symbol(nodes[0], "unmap"));
    let mapping = graph.command(Command::Owned, &[mapping, release]);
    prepared(graph, nodes[0], "mapped_address", &[mapping])
}

/// Gives the commands to the channel, in push buffers that each start with `opening`.
fn pushed(graph: &mut Graph, queue: Id, opening: Id, mut commands: &[Id]) -> Id {
    let (push, finished) = (graph.symbol(queue, "push"), graph.command(Command::Timeline, &[queue]));
    let mut calls = Vec::new();
    while !commands.is_empty() {
        let (mut bytes, mut taken) = (length(graph, opening), 0);
        while taken < commands.len() && bytes < PUSH_BUFFER_BYTES {
            (bytes, taken) = (bytes + length(graph, commands[taken]), taken + 1);
        }
        let words = graph.command(Command::Words, &[&[opening], &commands[..taken]].concat());
        let address = graph.command(Command::Upload, &[queue, words]);
        let entry = graph.apply_int(Op::Or, address, packets::entry_length(bytes));
        calls.push(graph.command(Command::CCall, &[push, queue, entry, finished]));
        commands = &commands[taken..];
    }
    graph.apply(Op::Seq, &calls)
}
