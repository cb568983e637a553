//! What printers share in laying a kernel out.

use hashbrown::HashMap;

use super::Kernel;
use crate::lower::analysis::kind;
use crate::uop::{Access, AxisKind, Id, IdMap, IdSet, NestStep, Op, Sources, Space, StepKind};

impl Kernel<'_> {
    /// The byte at which each local in [`Space::Shared`] starts, and the bytes of all. One that holds tiles starts at a
    /// multiple of `tile_alignment`, and any other at one of 16.
    pub fn shared_memory(&self, tile_alignment: u64) -> (IdMap<u64>, u64) {
        let (graph, nodes) = (self.graph, || self.nest.steps().iter().map(NestStep::node));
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

    /// The bytes that an item has in all locals in [`Space::Registers`].
    pub fn register_bytes(&self) -> u64 {
        let (graph, nodes) = (self.graph, self.nest.steps().iter().map(NestStep::node));
        let locals: IdSet =
            nodes.filter(|&id| graph.op(id) == Op::Local && graph.space(id) == Some(Space::Registers)).collect();
        locals.into_iter().map(|local| graph.size(local) * graph.dtype(local).bytes() as u64).sum()
    }

    /// For each step, an earlier one that has its value already, if each item runs a loop over all items as straight code.
    /// So what one phase has loaded or computed, such as a row or a pipeline's first fills, is not done again in the next.
    pub fn repeated_steps(&self) -> Vec<Option<usize>> {
        let (graph, steps) = (self.graph, self.nest.steps());
        let (mut known, mut scopes, mut in_phase) = (HashMap::new(), Vec::<Option<Vec<_>>>::new(), 0);
        // For each step, the first node that has its value.
        let (mut same, mut item) = (steps.iter().map(NestStep::node).collect::<Vec<_>>(), None);
        let (mut is_pure, mut repeated) = (vec![false; steps.len()], vec![None; steps.len()]);
        for (position, step) in steps.iter().enumerate() {
            let (node, op) = (step.node(), graph.op(step.node()));
            let is_item = usize::from(op == Op::Range && kind(graph, node) == AxisKind::Item);
            let is_fixed = |&(at, _): &(usize, Access)| self.params.contains(&(graph.sources(node)[at], Access::Read));
            match step.kind() {
                StepKind::Open => {
                    let is_straight = is_item > in_phase && self.points(node).value() == Some(self.items.into());
                    scopes.push((!is_straight).then(Vec::new));
                    same[position] = if is_straight { *item.get_or_insert(node) } else { node };
                    (is_pure[position], in_phase) = (true, in_phase + is_item);
                }
                StepKind::Close => {
                    scopes.pop().flatten().into_iter().flatten().for_each(|key| _ = known.remove(&key));
                    in_phase -= is_item;
                }
                StepKind::Compute if op == Op::Local => is_pure[position] = graph.space(node) == Some(Space::Shared),
                StepKind::Compute if !op.is_statement() && graph.name(node) != Some("total") => {
                    is_pure[position] = step.inputs().iter().all(|&input| is_pure[input as usize])
                        && graph.accesses(node).iter().all(is_fixed);
                    if is_pure[position] {
                        let inputs = || step.inputs().iter().map(|&input| input as usize);
                        let first_of = |&id| inputs().find(|&at| steps[at].node() == id).map_or(id, |at| same[at]);
                        let sources: Sources = graph.sources(node).iter().map(first_of).collect();
                        let key = (op, graph.dtype(node), graph.arg(node), sources);
                        if let Some(&first) = known.get(&key) {
                            (repeated[position], same[position]) = (Some(first), same[first]);
                        } else {
                            if let Some(scope) = scopes.iter_mut().flatten().last() {
                                scope.push(key.clone());
                            }
                            known.insert(key, position);
                        }
                    }
                }
                _ => {}
            }
        }
        repeated
    }

    /// For each step, whether it is one that `is_wanted` picks, or a value or a loop that such a step needs.
    pub fn slice(&self, is_wanted: impl Fn(&NestStep) -> bool) -> Vec<bool> {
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
