//! The parts of the queue rules that count: packets' sizes, long copies, and places in a ring.

use std::sync::LazyLock;

use super::packets::*;
use crate::backends::amd::batch::{Builder, Part, helpers, on_queue};
use crate::encode::{CopyQueue, Order, QueueKind, QueueModel};
use crate::error::Result;
use crate::rewrite::PatternMatcher;
use crate::uop::{Command, Id, Op};

/// Well within the 20 bits that count an indirect buffer's dwords.
const MOST_INDIRECT_BYTES: u64 = 1 << 20;
/// A run and the padding before it fit the smallest ring, which is a page.
pub(super) const MOST_RUN_BYTES: usize = 1 << 10;

pub(crate) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let mut helpers = helpers(CONSTANTS)
            .with_predicate("computes", |graph, _, nodes| {
                graph.name(nodes[0]).is_some_and(|name| name.ends_with(QueueKind::Compute.name()))
            })
            .with_function("pm4", |found, nodes| {
                let opcode = found.graph.const_bits(nodes[0])? as u32;
                Some(pm4(&mut Builder { graph: found.graph, queue: nodes[0] }, opcode, &nodes[1..]))
            });
        helpers = on_queue(helpers, "acquire", |build, nodes| acquire(build, nodes[0]));
        helpers = on_queue(helpers, "release", release);
        helpers = on_queue(helpers, "slot", slot);
        helpers = on_queue(helpers, "copies", copies);
        helpers = on_queue(helpers, "call_from_ring", |build, nodes| push(build, nodes, MOST_INDIRECT_BYTES, call));
        helpers = on_queue(helpers, "copy_into_ring", |build, nodes| push(build, nodes, MOST_RUN_BYTES as u64, copy));
        PatternMatcher::parse_with("amd/kfd/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    (model.order, model.copy_queue, model.alignment) = (Order::Barriers, CopyQueue::All, 256);
    model.handles_are_addresses = true;
    Ok(model)
}

fn pm4(build: &mut Builder, opcode: u32, body: &[Id]) -> Id {
    let dwords = body.iter().map(|&part| build.bytes(part)).sum::<u64>() as u32 / 4;
    let header = build.word(PM4 | (opcode * PM4_OPCODE) | ((dwords - 1) * PM4_COUNT));
    build.words(&[&[header], body].concat())
}

/// Makes these caches forget all addresses.
fn acquire(build: &mut Builder, caches: Id) -> Id {
    let (zero, size, base) = (build.word(0), build.number(u64::MAX), build.number(0));
    pm4(build, ACQUIRE_MEM, &[zero, size, base, zero, caches])
}

/// From what to do with the caches, what to send, where to, and the value.
fn release(build: &mut Builder, nodes: &[Id]) -> Id {
    let (event, zero) = (build.graph.apply_int(Op::Or, nodes[0], AT_END_OF_PIPE), build.word(0));
    pm4(build, RELEASE_MEM, &[event, nodes[1], nodes[2], nodes[3], zero])
}

fn slot(build: &mut Builder, value: &[Id]) -> Id {
    let [slots, mask] = ["slots", "slot_mask"].map(|name| build.symbol(name));
    let position = build.apply(Op::And, value[0], mask);
    let offset = build.graph.apply_int(Op::Mul, position, 8);
    build.apply(Op::Add, slots, offset)
}

/// From a destination, a source and a size.
fn copies(build: &mut Builder, nodes: &[Id]) -> Id {
    let bytes = build.graph.const_bits(nodes[2]).unwrap_or(0);
    let packet = |done: u64| {
        let count = (bytes - done).min(MOST_COPY_BYTES.into()) as u32 - 1;
        let [header, count, no_swap] = [SDMA_COPY, count, 0].map(|value| build.word(value));
        let [to, from] = [nodes[0], nodes[1]]
            .map(|start| if done == 0 { start } else { build.graph.apply_int(Op::Add, start, done) });
        build.words(&[header, count, no_swap, from, to])
    };
    let packets: Vec<Id> = (0..bytes).step_by(MOST_COPY_BYTES as usize).map(packet).collect();
    build.graph.apply(Op::Seq, &packets)
}

/// From packets, their size and a position: the steps that put them into the ring, and the position after them.
type Fill = fn(&mut Builder, Id, u64, Id) -> ([Id; 3], Id);

/// Hands the commands over in runs. The engine may read the write pointer at any time, and does after the doorbell.
fn push(build: &mut Builder, commands: &[Id], most_bytes: u64, fill: Fill) -> Id {
    let packets = build.parts(commands);
    let (mut position, mut statements) = (build.write_position(&packets), Vec::new());
    for run in build.runs(&packets, most_bytes) {
        let bytes = run.iter().map(|packet| build.bytes(packet.node)).sum();
        let marked: Vec<Id> = run.iter().map(|&packet| build.marked(packet)).collect();
        let words = build.words(&marked);
        let (steps, end) = fill(build, words, bytes, position);
        let mut steps = steps.to_vec();
        for register in ["write_pointer", "doorbell"].map(|name| build.symbol(name)) {
            steps.extend([
                build.graph.command(Command::Fence, &[]),
                build.graph.command(Command::Poke, &[register, end]),
            ]);
        }
        let node = build.graph.apply(Op::Seq, &steps);
        statements.push(build.marked(Part { node, ..run[0] }));
        position = end;
    }
    build.graph.apply(Op::Seq, &statements)
}

fn lesser(build: &mut Builder, a: Id, b: Id, otherwise: Id) -> Id {
    let is_less = build.apply(Op::Lt, a, b);
    build.graph.apply(Op::Where, &[is_less, a, otherwise])
}

/// A compute ring gets a call of the packets, which may wrap around its end. Before it the caches forget what the host
/// has changed, and after it the queue says how far it is.
fn call(build: &mut Builder, packets: Id, bytes: u64, position: Id) -> ([Id; 3], Id) {
    const ENTRY_DWORDS: u64 = 20;
    let end = build.graph.apply_int(Op::Add, position, ENTRY_DWORDS);
    let buffer = build.graph.command(Command::Upload, &[build.queue, packets]);
    let [caches, size, nothing, send] =
        [NEAR_CACHES | SHARED_CACHE | INSTRUCTION_CACHE, (bytes as u32 / 4) | INDIRECT_BUFFER_VALID, 0, SEND_VALUE]
            .map(|value| build.word(value));
    let [finished, ring, ring_bytes] = ["finished", "ring", "ring_bytes"].map(|name| build.symbol(name));
    let entry = [
        acquire(build, caches),
        pm4(build, INDIRECT_BUFFER, &[buffer, size]),
        release(build, &[nothing, send, finished, end]),
    ];
    let entry = build.words(&entry);
    debug_assert_eq!(build.bytes(entry), 4 * ENTRY_DWORDS);
    let (source, whole) = (build.graph.command(Command::Pointer, &[entry]), build.number(4 * ENTRY_DWORDS));
    let (start, ring_dwords) =
        (build.graph.apply_int(Op::Mul, position, 4), build.graph.apply_int(Op::Shr, ring_bytes, 2));
    let [place, left] = build.place(start);
    let head = lesser(build, left, whole, whole);
    let (rest, tail) = (build.apply(Op::Add, source, head), build.apply(Op::Sub, whole, head));
    let steps = [
        build.wait_for_room("finished", end, ring_dwords),
        build.graph.command(Command::Blit, &[place, source, head]),
        build.graph.command(Command::Blit, &[ring, rest, tail]),
    ];
    (steps, end)
}

/// A copy ring gets the packets themselves. None may wrap, so a run that does not fit is put after padding.
fn copy(build: &mut Builder, packets: Id, bytes: u64, position: Id) -> ([Id; 3], Id) {
    let ([gap, left], bytes, none) = (build.place(position), build.number(bytes), build.number(0));
    let padding = lesser(build, left, bytes, none);
    let start = build.apply(Op::Add, position, padding);
    let ([place, _], end) = (build.place(start), build.apply(Op::Add, start, bytes));
    let [no_ops, ring_bytes] = ["no_ops", "ring_bytes"].map(|name| build.symbol(name));
    let source = build.graph.command(Command::Pointer, &[packets]);
    let steps = [
        build.wait_for_room("read_pointer", end, ring_bytes),
        build.graph.command(Command::Blit, &[gap, no_ops, padding]),
        build.graph.command(Command::Blit, &[place, source, bytes]),
    ];
    (steps, end)
}
