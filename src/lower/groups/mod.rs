//! What the items of a work group do together, brought into the form that a target has.

mod barriers;
mod fallbacks;
mod registers;
mod support;

pub(super) use barriers::place_barriers;
pub(super) use fallbacks::{Kept, without};
pub(super) use registers::promote;
pub(super) use support::{is_box_copy, kept_by};

use crate::uop::{AxisKind, Graph, Id, Nest, Op, StepKind};

/// The ops that only some targets have. A local counts once it has a space.
pub(super) const OPS: &[Op] =
    &[Op::Local, Op::Barrier, Op::Shuffle, Op::Tile, Op::TileBox, Op::TileCopy, Op::Mma, Op::Async, Op::Wait];

/// For each step, the outermost item loop around it: its *phase*. Outside phases all items run the same steps.
fn phases(graph: &Graph, nest: &Nest) -> Vec<Option<usize>> {
    let mut phase = None;
    let of_step = |(position, step): (usize, &crate::uop::NestStep)| {
        let around = phase;
        match step.kind() {
            StepKind::Open if super::analysis::kind(graph, step.node()) == AxisKind::Item => {
                phase = phase.or(Some(position))
            }
            StepKind::Close => phase = phase.filter(|&open| open != step.inputs()[0] as usize),
            _ => {}
        }
        around
    };
    nest.steps().iter().enumerate().map(of_step).collect()
}

/// The item range that is open in a node.
fn item_of(graph: &Graph, id: Id) -> Option<Id> {
    graph.open_ranges(id).iter().copied().find(|&range| super::analysis::kind(graph, range) == AxisKind::Item)
}
