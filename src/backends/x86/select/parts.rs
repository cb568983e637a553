//! A vector as parts that each fit a register and have a power of two of lanes.
//!
//! The parts of a vector of `bool` are masks: signed integers of one width that are -1 or 0. A mask that is
//! only made from a condition, and turned back into one, takes no instruction.

use std::ops::Range;

use smallvec::SmallVec;

use super::{instruction, shuffle};
use crate::backends::x86::isa::Isa;
use crate::uop::{Arg, DType, Graph, Id, Op, Scalar, scalar};

pub(super) type Parts = SmallVec<[Id; 2]>;

/// Cuts lanes of this many bytes into the lanes of parts.
pub(super) fn chunks(isa: Isa, lanes: u16, lane_bytes: usize) -> impl Iterator<Item = Range<u16>> {
    let (most, mut start) = ((isa.register_bytes() / lane_bytes) as u16, 0);
    std::iter::from_fn(move || {
        let count = most.min(1 << (lanes - start).checked_ilog2()?);
        start += count;
        Some(start - count..start)
    })
}

pub(super) fn lanes_of(graph: &Graph, parts: &[Id]) -> u16 {
    parts.iter().map(|&part| graph.dtype(part).lanes()).sum()
}

pub(super) fn scalar_of(graph: &Graph, parts: &[Id]) -> Scalar {
    graph.dtype(parts[0]).scalar()
}

/// The part that has this unit, and where. `units` says how many a dtype has.
pub(super) fn locate(graph: &Graph, parts: &[Id], mut unit: usize, units: fn(DType) -> usize) -> (Id, usize) {
    for &part in parts {
        match unit.checked_sub(units(graph.dtype(part))) {
            Some(rest) => unit = rest,
            None => return (part, unit),
        }
    }
    (parts[0], 0)
}

fn locate_lane(graph: &Graph, parts: &[Id], lane: u16) -> (Id, usize) {
    locate(graph, parts, lane.into(), |dtype| dtype.lanes().into())
}

/// One part of these consecutive lanes.
pub(super) fn slice(graph: &mut Graph, parts: &[Id], lanes: Range<u16>) -> Id {
    match locate_lane(graph, parts, lanes.start) {
        (part, 0) if usize::from(graph.dtype(part).lanes()) == lanes.len() => part,
        _ => gather(graph, parts, &lanes.collect::<SmallVec<[u16; 32]>>()),
    }
}

/// One part of these lanes.
pub(super) fn gather(graph: &mut Graph, parts: &[Id], lanes: &[u16]) -> Id {
    let dtype = graph.dtype(parts[0]).with_lanes(lanes.len() as u16);
    let places: SmallVec<[(Id, usize); 8]> = lanes.iter().map(|&lane| locate_lane(graph, parts, lane)).collect();
    let first = places[0].0;
    if places.iter().all(|&(part, _)| part == first) {
        match (graph.op(first), graph.const_bits(first)) {
            (_, Some(bits)) => return graph.constant(dtype, bits),
            (Op::Splat, _) => return graph.splat(graph.sources(first)[0], dtype.lanes()),
            _ if !graph.dtype(first).is_vector() => return graph.splat(first, dtype.lanes()),
            _ => {}
        }
    }
    let width = dtype.scalar().bytes();
    let bytes = places.iter().flat_map(|&(part, lane)| (0..width).map(move |byte| (part, (lane * width + byte) as u8)));
    shuffle::from_bytes(graph, dtype, &bytes.collect::<SmallVec<[_; 32]>>())
}

/// The parts of these lanes.
pub(super) fn picked(graph: &mut Graph, isa: Isa, parts: &[Id], lanes: &[u16]) -> Parts {
    chunks(isa, lanes.len() as u16, scalar_of(graph, parts).bytes())
        .map(|chunk| gather(graph, parts, &lanes[chunk.start.into()..chunk.end.into()]))
        .collect()
}

/// Each lane cast to another type, which is not `bool`.
pub(super) fn converted(graph: &mut Graph, isa: Isa, parts: &[Id], to: Scalar) -> Parts {
    let (from, lanes) = (scalar_of(graph, parts), lanes_of(graph, parts));
    if from == to {
        return parts.into();
    }
    let convert = |chunk: Range<u16>| {
        let part = slice(graph, parts, chunk);
        let dtype = graph.dtype(part).with_scalar(to);
        match (graph.op(part), graph.const_bits(part)) {
            (_, Some(bits)) => graph.constant(dtype, scalar::cast(from, to, bits)),
            (Op::Splat, _) => {
                let lane = graph.cast(graph.sources(part)[0], to);
                graph.splat(lane, dtype.lanes())
            }
            // A mask register serves lanes of any width.
            _ => match made_from(graph, part).filter(|_| isa.has_evex() && to == to.to_int(true)) {
                Some(condition) => mask_of(graph, condition, to),
                None => graph.cast(part, to),
            },
        }
    };
    chunks(isa, lanes, from.bytes().max(to.bytes())).map(convert).collect()
}

/// The mask of a comparison or a scalar `bool`, as wide as `data`.
pub(super) fn mask_of(graph: &mut Graph, condition: Id, data: Scalar) -> Id {
    let dtype = graph.dtype(condition).with_scalar(data.to_int(true));
    if let Some(bits) = graph.const_bits(condition) {
        return graph.int(dtype, -i128::from(bits));
    }
    let ones = graph.node(Op::Cast, dtype, &[condition], Arg::None);
    graph.apply(Op::Neg, &[ones])
}

/// The condition that [`mask_of`] made a mask from.
fn made_from(graph: &Graph, mask: Id) -> Option<Id> {
    let (Op::Neg, &[ones]) = (graph.op(mask), graph.sources(mask)) else { return None };
    let (Op::Cast, &[condition]) = (graph.op(ones), graph.sources(ones)) else { return None };
    Some(condition).filter(|&condition| graph.dtype(condition).is_bool() && graph.dtype(mask).scalar().is_signed())
}

/// The `bool` for which a mask stands. The lanes of a vector keep their width.
pub(super) fn condition_of(graph: &mut Graph, mask: Id) -> Id {
    let dtype = graph.dtype(mask).with_scalar(Scalar::Bool);
    if let Some(condition) = made_from(graph, mask) {
        return condition;
    }
    if dtype.is_vector() {
        instruction(graph, "as_condition", dtype, &[mask])
    } else {
        graph.apply_int(Op::Ne, mask, 0)
    }
}
