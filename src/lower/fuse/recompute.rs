//! Large results of short products, such as the scores in attention's gradient, which every fold over them computes again.
//! Tensor cores do that sooner than memory gives them back, and nothing of their size is stored.

use std::collections::{BTreeMap, BTreeSet};

use super::inline::{Memo, Reason};
use super::{Fuser, Usage};
use crate::error::Result;
use crate::lower::analysis::{Chain, divided_range, outer_reductions, points};
use crate::lower::calls::{Call, Entry};
use crate::uop::{Id, IdMap, Op};

/// The bytes of a result that stay in a multiprocessor's share of the last cache.
const CACHED_BYTES: u64 = 128 << 10;
/// Calls that would compute one product again.
const MOST_READERS: usize = 16;

/// The calls that depend on a product's whole result, by their position.
struct Family {
    /// It and the elementwise functions of it, with their results.
    maps: BTreeMap<usize, Id>,
    folds: BTreeSet<usize>,
    /// The elements of each of those results.
    size: u64,
}

impl Fuser<'_> {
    pub(super) fn recompute_short_products(&mut self) -> Result<()> {
        // A product can have a later one among its maps, which must have gone into the folds first.
        for _ in 0..Chain::MOST_DOTS {
            if !self.devices.have_tensor_cores() || !self.recompute_families()? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether any call is gone.
    fn recompute_families(&mut self) -> Result<bool> {
        let (mut usage, mut memo) = (self.usage(), Memo::new());
        let mut is_gone = vec![false; self.calls.entries.len()];
        for position in 0..is_gone.len() {
            let Some(family) = (!is_gone[position]).then(|| self.family(&usage, position)).flatten() else { continue };
            let Some(folds) = self.recomputed(&usage, &mut memo, &family)? else { continue };
            for &map in family.maps.keys() {
                is_gone[map] = true;
                for (buffer, ..) in self.touched(map) {
                    usage.entry(self.calls.graph.storage(buffer)).or_default().readers.retain(|&reader| reader != map);
                }
            }
            for (position, call) in folds {
                self.calls.entries[position] = Entry::Call(call);
                for (buffer, ..) in self.touched(position).into_iter().filter(|&(_, reads, _)| reads) {
                    usage.entry(self.calls.graph.storage(buffer)).or_default().add_reader(position);
                }
            }
        }
        self.remove(&is_gone);
        Ok(is_gone.contains(&true))
    }

    /// Those of a call's device, if that has tensor cores.
    fn multiprocessors(&self, position: usize) -> Option<u64> {
        let target = &self.devices.passes(&self.calls.graph, self.call(position)?).target;
        Some(target.matrix_unit().and(target.warps())?.multiprocessors)
    }

    fn family(&mut self, usage: &IdMap<Usage>, product: usize) -> Option<Family> {
        let (cached, (_, result)) = (CACHED_BYTES * self.multiprocessors(product)?, self.own_result(usage, product)?);
        let (shape, graph) = (self.shape(self.call(product)?.body), &self.calls.graph);
        let (size, depth) = (graph.size(result), shape.contractions(graph).next()?.depth(graph));
        (size * graph.dtype(result).bytes() as u64 > cached && points(graph, &depth) <= Chain::WIDEST).then_some(())?;
        let mut family = Family { maps: [(product, result)].into(), folds: BTreeSet::new(), size };
        let mut pending = BTreeSet::from_iter(usage[&result].readers.clone());
        let (mut products, mut other_folds, mut maxima) = (0, 0, 0);
        while let Some(reader) = pending.pop_first().filter(|_| family.maps.len() + family.folds.len() < MOST_READERS) {
            let (shape, result) = (self.shape(self.call(reader)?.body), self.own_result(usage, reader));
            let graph = &self.calls.graph;
            if let Some((_, result)) =
                result.filter(|&(_, result)| graph.size(result) == size && shape.reductions.is_empty())
            {
                family.maps.insert(reader, result);
                pending.extend(&usage[&result].readers);
                continue;
            }
            family.folds.insert(reader);
            let own = shape.contractions(graph).count();
            products += own;
            other_folds += shape.reductions.len() - own;
            maxima += shape.reductions.iter().filter(|&&reduce| graph.fold_op(reduce) == Some(Op::Max)).count();
        }
        // A softmax and one product are flash attention, which needs only one pass.
        (pending.is_empty()
            && family.maps.len() + family.folds.len() < MOST_READERS
            && !matches!((products, other_folds, maxima), (1, 1..=2, 1)))
        .then_some(family)
    }

    /// The folds with the maps inside them, if each is then one that tensor cores can run.
    fn recomputed(
        &mut self,
        usage: &IdMap<Usage>,
        memo: &mut Memo,
        family: &Family,
    ) -> Result<Option<Vec<(usize, Call)>>> {
        let mut folds = Vec::new();
        for &position in &family.folds {
            let Some(mut call) = self.call(position).cloned() else { return Ok(None) };
            for (&map, result) in family.maps.iter().rev() {
                let (Some(slot), Some(producer)) =
                    (call.args.iter().position(|arg| arg == result), self.call(map).cloned())
                else {
                    continue;
                };
                let can_move = self.can_move(usage, map, position);
                match self.merged(memo, &producer, &call, slot, Reason::Recomputes)?.filter(|_| can_move) {
                    Some(merged) => call = merged,
                    None => return Ok(None),
                }
            }
            let mut forms = self.with_heads_apart(&call)?.into_iter().chain([call]);
            let Some(call) = forms.find(|call| self.has_only_chains(position, call, family.size) == Some(true)) else {
                return Ok(None);
            };
            folds.push((position, call));
        }
        Ok(Some(folds))
    }

    /// A call with two axes for one in which a reshape has merged the heads with their values.
    fn with_heads_apart(&mut self, call: &Call) -> Result<Option<Call>> {
        let shape = self.shape(call.body);
        let Some(nest) = &shape.nest else { return Ok(None) };
        let division = divided_range(&self.calls.graph, &nest.nodes, |range| nest.ranges.contains(&range));
        division.map_or(Ok(None), |division| self.with_split_axis(call, division))
    }

    /// Whether a call for this position has products inside its folds, and each such fold is a large chain.
    fn has_only_chains(&mut self, position: usize, call: &Call, size: u64) -> Option<bool> {
        let (multiprocessors, shape, graph) =
            (self.multiprocessors(position)?, self.shape(call.body), &self.calls.graph);
        let nest = shape.nest.as_ref()?;
        let (nested, plain): (Vec<Id>, Vec<Id>) = outer_reductions(graph, nest.store)
            .into_iter()
            .partition(|&outer| !outer_reductions(graph, graph.sources(outer)[0]).is_empty());
        // An axis that is still merged with a value's repeats the products, until the scheduler splits it.
        let is_chain = |&reduce: &Id| {
            let most = size.saturating_mul(Chain::WIDEST);
            Chain::of(graph, reduce, &nest.ranges).is_some_and(|chain| {
                chain.is_large(graph, multiprocessors)
                    && chain.dots.iter().all(|dot| points(graph, graph.open_ranges(dot.reduce)) <= most)
            })
        };
        let before = self.shapes.get(&self.call(position)?.body)?.reductions.len();
        Some(!nested.is_empty() && nested.iter().all(is_chain) && nested.len() + plain.len() <= before)
    }
}
