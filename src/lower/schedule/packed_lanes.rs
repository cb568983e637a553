//! Lanes over several axes, where the innermost ones are too short for a vector: pairs to interleave, or to compare.

use super::{Scheduler, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{LoopNest, by_stride, extent, fixed_count, gcd, number, points, stride};
use crate::lower::strided::windows;
use crate::uop::{AxisKind, Id, Op, Scalar, Sources};

/// Vectors after which the pattern of lanes must repeat.
const MOST_COPIES: u64 = 7;

/// Axes that a store walks as one. Lanes take all of the inner ones, and some points of the first.
pub(super) struct PackedLanes {
    ranges: Sources,
    counts: Vec<u64>,
    lanes: u64,
    /// What the nest then runs, roughly.
    pub instructions: f64,
}

impl Scheduler<'_> {
    pub(super) fn packed_lanes(&self, nest: &LoopNest, free: &[Id], lanes: u64) -> Option<PackedLanes> {
        let graph = &*self.graph;
        let (mut ranges, mut counts, mut inside) = (Sources::new(), Vec::new(), 1);
        for &range in by_stride(graph, nest.store, free).iter().rev() {
            let (length, wanted) = (fixed_count(graph, range)? as u64, lanes / gcd(inside as i64, lanes as i64) as u64);
            // A length that no vector holds evenly takes several of them.
            let count = if length * inside < lanes || ranges.is_empty() { length } else { length.min(wanted) };
            (stride(graph, nest.store, range) == Some(inside as i64) && count <= MOST_COPIES * lanes).then_some(())?;
            ranges.insert(0, range);
            counts.insert(0, count);
            inside *= count;
            if inside % lanes == 0 || inside > MOST_COPIES * lanes {
                break;
            }
        }
        let copies = inside / lanes;
        let varies = |id: Id| ranges.iter().any(|&range| graph.depends_on(id, range));
        let is_scalar =
            |&id: &Id| matches!(graph.op(id), Op::Custom | Op::Range) && !ranges.contains(&id) && varies(id);
        (ranges.len() > 1 && inside % lanes == 0 && copies <= MOST_COPIES && !nest.nodes.iter().any(is_scalar))
            .then_some(())?;
        let shuffles = |load: Id| {
            let mut offsets = vec![0];
            for (&range, &count) in ranges.iter().zip(&counts) {
                let step = stride(graph, load, range).filter(|step| step.abs() < 1 << 40)?;
                offsets =
                    offsets.iter().flat_map(|&first| (0..count as i64).map(move |at| first + at * step)).collect();
            }
            offsets
                .chunks(lanes as usize)
                .map(|offsets| Some(2 * windows(offsets)?.1.len() as u64))
                .sum::<Option<u64>>()
        };
        let cost = |&id: &Id| {
            let others = graph.open_ranges(id).iter().filter(|range| !ranges.contains(range));
            let runs = points(graph, &others.copied().collect::<Sources>()) as f64;
            let each = if graph.op(id) == Op::Load { shuffles(id).unwrap_or(3 * inside / 2) } else { copies };
            if varies(id) { runs * (each * extent(graph, ranges[0]).div_ceil(counts[0])) as f64 } else { runs }
        };
        let instructions = nest.nodes.iter().filter(|&&id| graph.dtype(id).scalar() != Scalar::Index).map(cost).sum();
        Some(PackedLanes { ranges, counts, lanes, instructions })
    }

    /// Returns the outermost axis.
    pub(super) fn pack_lanes(&mut self, packed: &PackedLanes) -> Result<u32> {
        let axes: Vec<u32> = packed.ranges.iter().map(|&range| number(self.graph, range)).collect();
        let lanes = self.split(axes[0], packed.counts[0], Tail::Mask)?;
        axes[1..].iter().try_for_each(|&inner| self.apply(Step::Merge(lanes, inner)))?;
        if self.extent(lanes) == packed.lanes {
            return self.apply(Step::Mark(lanes, AxisKind::Vector)).map(|()| axes[0]);
        }
        self.split_as(lanes, packed.lanes, Tail::Mask, AxisKind::Vector)?;
        self.apply(Step::Mark(lanes, AxisKind::Unroll)).map(|()| axes[0])
    }
}
