//! What printers share in laying a kernel out.

use super::Kernel;
use crate::uop::{Id, IdMap, IdSet, Op, Space, Step, StepKind};

impl Kernel<'_> {
    /// The byte at which each local in [`Space::Shared`] starts, and the bytes of all. One that holds tiles starts at a
    /// multiple of `tile_alignment`, and any other at one of 16.
    pub fn shared_memory(&self, tile_alignment: u64) -> (IdMap<u64>, u64) {
        let (graph, nodes) = (self.graph, || self.nest.steps().iter().map(Step::node));
        let tiled: IdSet = nodes().filter(|&id| graph.op(id) == Op::Tile).map(|tile| graph.storage(tile)).collect();
        let is_shared = |&id: &Id| graph.op(id) == Op::Local && graph.space(id) == Some(Space::Shared);
        let (mut locals, mut starts, mut bytes) = (Vec::from_iter(nodes().filter(is_shared)), IdMap::default(), 0u64);
        locals.sort_by_key(|local| !tiled.contains(local));
        for local in locals {
            let alignment = if tiled.contains(&local) { tile_alignment } else { 16 };
            let start = *starts.entry(local).or_insert(bytes.next_multiple_of(alignment));
            bytes = bytes.max(start + graph.size(local) * graph.dtype(local).bytes() as u64);
        }
        (starts, bytes)
    }

    /// For each step, whether it is one that `is_wanted` picks, or a value or a loop that such a step needs.
    pub fn slice(&self, is_wanted: impl Fn(&Step) -> bool) -> Vec<bool> {
        let steps = self.nest.steps();
        let (mut needed, mut closes) = (vec![false; steps.len()], Vec::new());
        for (position, step) in steps.iter().enumerate().rev() {
            match step.kind() {
                StepKind::Close => closes.push(position),
                StepKind::Open => needed[position] = closes.pop().is_some_and(|close| needed[close]),
                _ if is_wanted(step) => closes.iter().chain([&position]).for_each(|&step| needed[step] = true),
                _ => {}
            }
            if needed[position] {
                step.inputs().iter().for_each(|&input| needed[input as usize] = true);
            }
        }
        needed
    }
}
