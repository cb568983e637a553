//! The parts of the queue rules that lay out packets, and put them into the ring.

use std::sync::LazyLock;

use super::api::{BARRIER_AND, BarrierPacket, CONSTANTS, DISPATCH, DispatchPacket};
use crate::backends::amd::batch::{Builder, Part, helpers, on_queue};
use crate::backends::amd::bindings::Layout;
use crate::encode::{CopyQueue, QueueModel};
use crate::error::Result;
use crate::rewrite::PatternMatcher;
use crate::uop::{Command, DType, Id, Op};

const PACKET_BYTES: u64 = size_of::<DispatchPacket>() as u64;
/// Half of the smallest ring that the runtime makes.
const MOST_RUN_PACKETS: u64 = 32;

pub(crate) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let mut helpers =
            on_queue(helpers(CONSTANTS), "dispatch", |build, nodes| dispatch(build, nodes[0], &nodes[1..]));
        helpers = on_queue(helpers, "barrier_and", |build, nodes| barrier_and(build, nodes[0], nodes[1]));
        helpers = on_queue(helpers, "completion", |build, nodes| pooled_signal(build, nodes[0], 1));
        helpers = on_queue(helpers, "firing", |build, nodes| {
            let last = build.graph.sources(nodes[0]).len() - 1;
            build.graph.with_source(nodes[0], last, nodes[1])
        });
        helpers = on_queue(helpers, "async_copy", |build, nodes| async_copy(build, nodes[0], &nodes[1..]));
        helpers = on_queue(helpers, "publish", publish);
        PatternMatcher::parse_with("amd/hsa/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    (model.copy_queue, model.alignment) = (CopyQueue::External, 256);
    model.handles_are_addresses = true;
    Ok(model)
}

/// These fields, each at the width that the header gives it.
fn packet(build: &mut Builder, Layout(_, _, widths): Layout, fields: &[Id]) -> Id {
    let fit = |(&field, &(_, _, bytes)): (&Id, &(&str, usize, usize))| match bytes {
        _ if build.bytes(field) == bytes as u64 => field,
        2 => build.graph.cast(field, DType::U16),
        4 => build.graph.cast(field, DType::U32),
        _ => build.graph.cast(field, DType::U64),
    };
    let fields: Vec<Id> = fields.iter().zip(widths).map(fit).collect();
    build.words(&fields)
}

/// From the fields after the header. No grid may be empty, so such a launch becomes a barrier with nothing to wait for.
fn dispatch(build: &mut Builder, has_work: Id, fields: &[Id]) -> Id {
    let mut fields = [&[build.word(DISPATCH)], fields].concat();
    if build.graph.bounds(has_work).min() == 0 {
        let last = fields.len() - 1;
        for (position, field) in fields[..last].iter_mut().enumerate() {
            let idle = build.graph.int(build.graph.dtype(*field), if position == 0 { BARRIER_AND } else { 0 });
            *field = build.graph.apply(Op::Where, &[has_work, *field, idle]);
        }
    }
    packet(build, DispatchPacket::LAYOUT, &fields)
}

fn barrier_and(build: &mut Builder, awaited: Id, fired: Id) -> Id {
    let (header, zero) = (build.word(BARRIER_AND), build.number(0));
    let awaited = build.words(&[awaited, zero, zero, zero, zero]);
    packet(build, BarrierPacket::LAYOUT, &[header, zero, zero, awaited, zero, fired])
}

/// One of the two signals that the command of this number has in each replay.
fn pooled_signal(build: &mut Builder, number: Id, which: u64) -> Id {
    let tag = build.number(2 * build.graph.const_bits(number).unwrap_or(0) + which);
    let replay_start = build.graph.command(Command::Timeline, &[build.queue]);
    build.value(Command::CCall, "take_signal", &[build.queue, replay_start, tag])
}

/// From the first five arguments of the runtime's function.
fn async_copy(build: &mut Builder, number: Id, arguments: &[Id]) -> Id {
    let ([start, done], [none, one]) =
        ([0, 1].map(|which| pooled_signal(build, number, which)), [0, 1].map(|n| build.number(n)));
    let (runtime, list) = (build.symbol("runtime"), build.words(&[start]));
    let arguments = [&[runtime], arguments, &[one, build.graph.command(Command::Pointer, &[list]), done]].concat();
    let steps = [
        barrier_and(build, none, start),
        build.call(Command::CCall, "hsa_amd_memory_async_copy", &arguments),
        build.call(Command::Invoke, "copy_started", &[build.queue, done]),
        barrier_and(build, done, none),
    ];
    build.graph.apply(Op::Seq, &steps)
}

/// Puts packets into the ring in runs, and leaves the calls between them where they are.
fn publish(build: &mut Builder, commands: &[Id]) -> Id {
    let parts = build.parts(commands);
    let is_packet = |part: &Part| build.graph.op(part.node) == Op::Command(Command::Words);
    let groups: Vec<_> =
        parts.chunk_by(|a, b| is_packet(a) && is_packet(b)).map(|group| (group, is_packet(&group[0]))).collect();
    let (mut position, mut statements) = (build.write_position(&parts), Vec::new());
    for (group, are_packets) in groups {
        for run in build.runs(group, MOST_RUN_PACKETS * PACKET_BYTES) {
            let node = if are_packets { publish_run(build, run, &mut position) } else { run[0].node };
            statements.push(build.marked(Part { node, ..run[0] }));
        }
    }
    build.graph.apply(Op::Seq, &statements)
}

/// The processor may take a packet as soon as its header is valid, so the first 32 bits go in last, and at once.
fn publish_run(build: &mut Builder, run: &[Part], position: &mut Id) -> Id {
    let (end, size) = (build.graph.apply_int(Op::Add, *position, run.len() as u64), build.symbol("ring_packets"));
    let marked: Vec<Id> = run.iter().map(|&packet| build.marked(packet)).collect();
    let words = build.words(&marked);
    let (source, body_bytes) = (build.graph.command(Command::Pointer, &[words]), build.number(PACKET_BYTES - 4));
    let (mut bodies, mut headers) = (vec![build.wait_for_room("read_pointer", end, size)], Vec::new());
    let start = build.graph.apply_int(Op::Mul, *position, PACKET_BYTES);
    for (packet, offset) in run.iter().zip((0u64..).step_by(PACKET_BYTES as usize)) {
        let at = build.graph.apply_int(Op::Add, start, offset);
        let ([slot, _], from) = (build.place(at), build.graph.apply_int(Op::Add, source, offset + 4));
        let body = build.graph.apply_int(Op::Add, slot, 4);
        bodies.push(build.graph.command(Command::Blit, &[body, from, body_bytes]));
        let [header, setup] = [0, 1].map(|field| build.graph.cast(build.graph.sources(packet.node)[field], DType::U32));
        let setup = build.graph.apply_int(Op::Shl, setup, 16);
        let first = build.apply(Op::Or, header, setup);
        headers.push(build.graph.command(Command::Poke, &[slot, first]));
    }
    let [write_pointer, runtime, doorbell] = ["write_pointer", "runtime", "doorbell"].map(|name| build.symbol(name));
    let (fence, last) = (build.graph.command(Command::Fence, &[]), build.graph.apply_int(Op::Sub, end, 1));
    let claim = build.graph.command(Command::Poke, &[write_pointer, end]);
    let ring = build.call(Command::Invoke, "hsa_signal_store_screlease", &[runtime, doorbell, last]);
    *position = end;
    build.graph.apply(Op::Seq, &[&bodies, &[claim, fence][..], &headers, &[fence, ring]].concat())
}
