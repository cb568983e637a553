//! Parts of a temporary that nothing reads are not computed, as where a program keeps only a slice of a result.

use super::Fuser;
use crate::error::Result;
use crate::lower::Stage;
use crate::lower::analysis::{extent, fixed_count, points};
use crate::lower::calls::{Call, Entry, compacted};
use crate::lower::loops::substitute;
use crate::uop::{AxisKind, Bounds, Id, Op, Sources};

impl Fuser<'_> {
    /// From the last call to the first, so that what one call no longer reads shrinks those before it.
    pub(super) fn drop_unread_points(&mut self) -> Result<()> {
        let usage = self.usage();
        for position in (0..self.calls.entries.len()).rev() {
            let Some(((_, result), call)) = self.own_result(&usage, position).zip(self.call(position).cloned()) else {
                continue;
            };
            let Some(body) = self.shrunk(call.body, result, &usage[&result].readers) else { continue };
            let (graph, name) = (&mut self.calls.graph, call.name.clone());
            let body = self.devices.passes(graph, &call).rewrite(Stage::Fuse, graph, body, self.observer);
            let (body, slots) = compacted(graph, body.map_err(|error| name.blame(error))?);
            self.calls.entries[position] = Entry::Call(Call::new(name, body, &slots, &call.args));
        }
        Ok(())
    }

    /// A kernel over the box that its readers read, if that is much smaller.
    fn shrunk(&mut self, body: Id, result: Id, readers: &[usize]) -> Option<Id> {
        let (made, mut loads) = (self.shape(body), Sources::new());
        for &reader in readers {
            let call = self.call(reader)?;
            let (slot, shape) = (call.args.iter().position(|&arg| arg == result), self.shape(call.body));
            let is_scalar = |&&load: &&Id| !self.calls.graph.dtype(load).is_vector();
            let own = slot.map(|slot| &shape.slots[slot]).filter(|slot| shape.nest.is_some() && !slot.is_opaque)?;
            loads.extend(own.loads.iter().filter(is_scalar).copied());
        }
        let (graph, (nest, layout)) = (&mut self.calls.graph, made.nest.as_ref().zip(made.layout.as_ref())?);
        let read = loads.iter().map(|&load| points(graph, graph.open_ranges(load))).fold(0, u64::saturating_add);
        (read <= layout.size(graph) / 2).then_some(())?;
        let places: Vec<Sources> = loads.iter().map(|&load| layout.coordinates(graph, load)).collect::<Option<_>>()?;
        let (mut ranges, mut pairs) = (nest.ranges.clone(), Vec::new());
        for (digit, &(range, _)) in layout.digits.iter().enumerate() {
            let all = places.iter().map(|place| graph.bounds(place[digit])).reduce(Bounds::hull)?;
            let (first, last) = (all.min().max(0), all.max().min(i128::from(extent(graph, range)) - 1));
            if fixed_count(graph, range).is_some_and(|count| 2 * (last + 1 - first) <= count.into()) {
                let count = graph.index((last + 1 - first) as i64);
                let own = graph.range(count, AxisKind::Loop);
                pairs.push((range, graph.apply_int(Op::Add, own, first)));
                ranges.iter_mut().filter(|other| **other == range).for_each(|other| *other = own);
            }
        }
        let store = substitute(graph, nest.store, &pairs).filter(|_| !pairs.is_empty())?;
        Some(graph.end(store, &ranges))
    }
}
