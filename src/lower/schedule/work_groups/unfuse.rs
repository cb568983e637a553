//! The stages of a fused kernel as kernels of their own again.

use super::super::Scheduler;
use super::Launch;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::analysis::{count, extent, points};
use crate::lower::loops::{row_major, substitute};
use crate::uop::{Bounds, Id, IdMap, Op, Sources};

impl Scheduler<'_> {
    /// The nest's statement, with each local replaced by a param that has all its rows.
    pub(super) fn unfuse(&mut self, nest: &Launch) -> Result<Id> {
        let mut new = IdMap::<Id>::default();
        for id in self.graph.postorder(nest.statement) {
            let mut sources: Sources = self.graph.sources(id).iter().map(|source| new[source]).collect();
            let (op, local) =
                (self.graph.op(id), self.graph.sources(id).first().map_or(id, |&memory| self.graph.storage(memory)));
            let node = match op {
                Op::Local => self.new_param(
                    self.graph.dtype(id),
                    self.graph.size(id).saturating_mul(points(self.graph, &nest.rows)),
                )?,
                Op::Load | Op::Store if self.graph.op(local) == Op::Local => {
                    let size = self.graph.size(local);
                    let is_inside = self.graph.bounds(sources[1]).within(Bounds::new(0, i128::from(size) - 1));
                    ensure!(is_inside, Schedule, "an access could stray from its row of a stage");
                    let rows = nest.rows.iter().map(|&row| (row, extent(self.graph, row)));
                    let coordinates: Vec<(Id, u64)> = rows.chain([(sources[1], size)]).collect();
                    sources[1] = row_major(self.graph, &coordinates);
                    self.graph.with_sources(id, &sources)
                }
                Op::End if nest.stages.iter().any(|&stage| self.graph.sources(stage)[1] == id) => {
                    let pairs: Vec<(Id, Id)> =
                        nest.rows.iter().map(|&row| (row, self.new_range(count(self.graph, row)))).collect();
                    let store = substitute(self.graph, sources[0], &pairs)
                        .ok_or_else(|| Error::new(ErrorKind::Schedule, "a loop inside a stage reuses a row's axis"))?;
                    let ranges: Sources =
                        pairs.iter().map(|&(_, own)| own).chain(sources[1..].iter().copied()).collect();
                    self.graph.end(store, &ranges)
                }
                _ => self.graph.with_sources(id, &sources),
            };
            new.insert(id, node);
        }
        Ok(new[&nest.statement])
    }
}
