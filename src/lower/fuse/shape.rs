//! What fusion needs to know of a kernel.

use crate::lower::analysis::{Contraction, Facts, Linear, LoopNest, extent, is_unscheduled, points};
use crate::lower::symbolic::Divider;
use crate::uop::{DType, Graph, Id, Op, Sources};

#[derive(Default)]
pub(super) struct Slot {
    pub loads: Sources,
    pub is_written: bool,
    /// It is read as boxes or added to atomically. Fusion cannot see into those, so it counts as read and written.
    pub is_opaque: bool,
}

pub(super) struct Shape {
    pub slots: Vec<Slot>,
    pub nodes: usize,
    /// How often its nodes are computed in all.
    pub work: u64,
    pub reductions: Sources,
    pub has_vars: bool,
    /// `None` for a kernel that is more than one plain loop nest around one store.
    pub nest: Option<LoopNest>,
    /// `None` unless each element of the nest's buffer has its own point, in plain digits.
    pub layout: Option<Layout>,
}

/// An index as `offset + sum(range * stride)`, in which no range's digits reach into the next.
pub(super) struct Layout {
    /// From the largest stride to the smallest.
    pub digits: Vec<(Id, i64)>,
    offset: i64,
}

impl Shape {
    pub fn of(graph: &Graph, body: Id) -> Self {
        let order = graph.postorder(body);
        let mut slots: Vec<Slot> =
            order.iter().filter(|&&id| graph.op(id) == Op::Param).map(|_| Slot::default()).collect();
        for &access in
            order.iter().filter(|&&id| matches!(graph.op(id), Op::Load | Op::Store | Op::Atomic | Op::TileBox))
        {
            let param = Some(graph.storage(graph.sources(access)[0])).filter(|&memory| graph.op(memory) == Op::Param);
            let Some(slot) = param.and_then(|param| slots.get_mut(graph.slot(param)? as usize)) else { continue };
            slot.is_opaque |= matches!(graph.op(access), Op::TileBox | Op::Atomic);
            if graph.op(access) == Op::Load { slot.loads.push(access) } else { slot.is_written = true }
        }
        let is_plain = order.iter().all(|&id| is_unscheduled(graph, id) && graph.op(id) != Op::Local);
        let nest = is_plain.then(|| LoopNest::of(graph, body)).flatten();
        Self {
            slots,
            nodes: order.len(),
            work: order.iter().map(|&id| points(graph, graph.open_ranges(id))).fold(0, u64::saturating_add),
            reductions: order.iter().copied().filter(|&id| graph.op(id) == Op::Reduce).collect(),
            has_vars: order.iter().any(|&id| graph.op(id) == Op::Var),
            layout: nest.as_ref().and_then(|nest| Layout::of(graph, nest.store, &nest.ranges)),
            nest,
        }
    }

    pub fn written_slot(&self) -> Option<usize> {
        self.slots.iter().position(|slot| slot.is_written)
    }

    /// Its sums of products that are worth tiles.
    pub fn contractions<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = Contraction> + 'a {
        self.reductions
            .iter()
            .filter_map(|&reduce| Contraction::proper(graph, reduce))
            .filter(|found| found.has_reuse(graph))
    }
}

impl Layout {
    fn of(graph: &Graph, store: Id, ranges: &[Id]) -> Option<Self> {
        let mut index = Linear::exact(graph, graph.sources(store)[1]).filter(|_| graph.gate(store).is_none())?;
        index.sort(graph);
        let is_digit = |&(range, stride): &(Id, i64)| stride > 0 && ranges.contains(&range);
        let is_apart =
            |pair: &[(Id, i64)]| i128::from(pair[0].1) >= i128::from(pair[1].1) * i128::from(extent(graph, pair[1].0));
        let is_plain = index.terms.len() == ranges.len()
            && index.terms.iter().all(is_digit)
            && index.terms.windows(2).all(is_apart);
        is_plain.then(|| Self { digits: index.terms.to_vec(), offset: index.constant })
    }

    /// The number of points.
    pub fn size(&self, graph: &Graph) -> u64 {
        self.digits.iter().fold(1, |size, &(range, _)| size.saturating_mul(extent(graph, range)))
    }

    /// For each digit, its value at the element that a load reads, if that element is sure to be one of the layout's.
    pub fn coordinates(&self, graph: &mut Graph, load: Id) -> Option<Sources> {
        let (facts, size) = (Facts::under(graph, graph.gate(load)), graph.size(graph.sources(load)[0]) as i64);
        let index = Linear::exact(graph, graph.sources(load)[1])?;
        if !facts.proves(graph, &index) || !facts.proves_at_most(graph, &index, size - 1) {
            return None;
        }
        let (mut rest, mut coordinates) = (index.offset(self.offset.checked_neg()?)?, Sources::new());
        for &(range, stride) in &self.digits {
            let mut divider = Divider { graph, facts: &facts, dtype: DType::INDEX };
            let digit = divider.quotient(&rest, stride)?;
            rest = divider.remainder(&rest, stride)?;
            if !facts.proves(graph, &digit) || !facts.proves_at_most(graph, &digit, extent(graph, range) as i64 - 1) {
                return None;
            }
            coordinates.push(digit.index(graph));
        }
        (rest == Linear::default()).then_some(coordinates)
    }
}
