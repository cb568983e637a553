//! Hints at the row that a persistent group will take next, so that memory works while the group computes.

use super::Launch;
use super::group::{Group, Space};
use super::panels::LINE;
use crate::error::Result;
use crate::lower::analysis::{extent, loads_under, stride};
use crate::uop::{DType, Id, Op, Sources};

/// The elements of a row that are asked for, at most. The rows of all groups must fit the last cache.
const LONGEST: u64 = 1 << 17;

/// Consecutive elements of a param.
pub(super) struct Run {
    param: Id,
    first: Id,
    length: u64,
}

impl Group<'_, '_> {
    /// What the first stage of a fused nest reads of the row that follows `row` in this group.
    pub fn next_row(&mut self, nest: &Launch, row: Id) -> Result<Vec<Run>> {
        let (next, zero) = (self.by(Op::Add, row, self.scheduler.multiprocessors()), self.number(0));
        let next = self.locate(&Space::new(&nest.rows, 1), next, None);
        let loads: Sources = loads_under(self.read(), self.read().sources(nest.stages[0])[1]).collect();
        let mut runs = Vec::new();
        for load in loads {
            let (graph, &[param, index, ..]) = (self.read(), self.read().sources(load)) else { continue };
            let (rows, own): (Sources, Sources) =
                graph.open_ranges(index).iter().copied().partition(|range| nest.rows.contains(range));
            let &[along] = &own[..] else { continue };
            if graph.op(param) == Op::Param && !rows.is_empty() && stride(graph, load, along) == Some(1) {
                let (length, mut start) = (extent(graph, along).min(LONGEST), next.clone());
                start.pairs.push((along, zero));
                runs.push(Run { param, first: self.at(index, &start)?, length });
            }
        }
        Ok(runs)
    }

    /// The phase in which the items ask for some runs, once `earlier` has run.
    pub fn ask_for(&mut self, runs: &[Run], earlier: Id) -> Id {
        let (item, mut hinted) = (self.item(), self.graph().constant(DType::F32, 0));
        for &Run { param, first, length } in runs {
            let (step, end) = (LINE / self.read().dtype(param).bytes() as u64, self.number(length));
            for start in (0..length).step_by((step * self.items) as usize) {
                let position = self.sum(&[(item, step)], start);
                let position = self.clamp(position, end).0;
                let index = self.apply(Op::Add, first, position);
                hinted = self.graph().apply(Op::Prefetch, &[hinted, param, index]);
            }
        }
        // A hint is part of a value, which must go somewhere.
        let unread = self.registers(DType::F32, 1);
        let unread = self.after(unread, &[earlier]);
        let store = self.set_own(unread, item, hinted);
        self.end(&[store], &[item])
    }
}
