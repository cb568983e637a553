//! Tensor cores leave each item pairs of results. As halves those are too short for a good store, so the items of a row
//! trade them for runs.

use super::group::{Group, Point, Space, WARP};
use super::matrix::{Fragment, Fragments};
use super::panels::CHUNK;
use crate::error::Result;
use crate::lower::analysis::{is_update, stride};
use crate::uop::layout::flipped;
use crate::uop::{Arg, DType, Id, Layout, Op, Sources};

/// The halves of one wide access, and the fewest columns of which each item of a row can have that many.
const RUN: u64 = CHUNK / 2;
pub(super) const FEWEST_COLUMNS: u64 = 4 * RUN;
const FAR_AXIS: u32 = 1 << 16;

/// Two items swap half of their words, so that a bit of a word's number changes places with one of its item's.
#[derive(Clone, Copy)]
struct Trade {
    bit: u16,
    mask: u64,
}

/// The trades after which the items of a row have runs of halves where they had pairs, the layout that has each run in
/// order, and for each bit of an index in that the one that it was.
fn trades(fragments: &Fragments) -> (Vec<Trade>, Layout, Vec<u32>) {
    let (mut layout, slots, bits) = (fragments.layout.clone(), fragments.slots as u32, RUN.ilog2() as usize);
    let (is_own, mut trades) = (|bit: &usize| fragments.layout.columns[*bit] < slots, Vec::new());
    for (near, far) in (1..bits).filter(|bit| !is_own(bit)).zip((bits..layout.columns.len()).filter(is_own)) {
        let (mask, own) = (u64::from(layout.columns[near] / slots), layout.columns[far]);
        if mask < WARP && own > 1 {
            trades.push(Trade { bit: own as u16 / 2, mask });
            layout.columns.swap(near, far);
        }
    }
    let mut order: Vec<u32> = layout.bases().filter(|&base| base < slots).collect();
    order.sort_by_key(|base| layout.columns[..bits].iter().position(|own| own == base).unwrap_or(bits));
    for base in layout.rows.iter_mut().chain(&mut layout.columns) {
        *base = order.iter().position(|own| own == base).map_or(*base, |bit| 1 << bit);
    }
    (trades, layout, order)
}

impl Group<'_, '_> {
    /// Brings registers of halves into runs, by way of `sent`. Returns how they lie then, and what they must be read after.
    pub fn in_runs(&mut self, halves: &[Id], sent: Id, fragments: &Fragments, earlier: &[Id]) -> (Fragments, Sources) {
        let (trades, layout, order) = trades(fragments);
        let (mut earlier, slots) = (Sources::from_slice(earlier), fragments.used());
        for &registers in halves {
            for &trade in &trades {
                earlier = [self.trade([registers, sent], slots, trade, &earlier)][..].into();
            }
            let (registers, item) = (self.after(registers, &earlier), self.item());
            let own = self.first_own(registers, item, slots);
            let own = self.graph().pick(own, (0..slots).map(|slot| flipped(&order, slot) as u16));
            let ordered = self.set_own(registers, item, own);
            earlier = [self.end(&[ordered], &[item])][..].into();
        }
        (Fragments::new(layout, self.items), earlier)
    }

    /// Runs a nest's store for a tile of results, which holds block `block` of the columns. `place` gives a fragment's
    /// point of the nest, and `known` the values of the nest's nodes there.
    pub fn store_results(
        &mut self,
        store: Id,
        (results, columns, block): (&Fragments, &[Id], Id),
        place: impl Fn(&mut Self, &Fragment) -> Point,
        known: impl Fn(&mut Self, &Fragment) -> Vec<(Id, Id)>,
    ) -> Result<Id> {
        let first_axis = self.scheduler.next_axis;
        // This is built in any case, so that later axes have the same numbers.
        let in_pairs = self.over_results(results, columns, block, |group, fragment| {
            let (known, point) = (known(group, &fragment), place(group, &fragment));
            group.store_at(store, &point, &known)
        })?;
        let ([rows, width], stored) = (results.layout.sides(), self.read().sources(store)[2]);
        let part = self.fragments([rows, FEWEST_COLUMNS]);
        let is_whole = width.is_multiple_of(FEWEST_COLUMNS) || self.read().const_bits(block) == Some(0);
        if !(is_whole && results.repeats(&part) && self.has_runs(store, columns)) {
            return Ok(in_pairs);
        }
        // Stored tuning files name later axes by number, so those of this choice lie far past them.
        let next_axis = std::mem::replace(&mut self.scheduler.next_axis, first_axis + FAR_AXIS);
        let halves = self.registers(self.read().dtype(stored), part.slots);
        let (sent, parts) = (self.registers(DType::U32, part.slots / 4), width.div_ceil(FEWEST_COLUMNS));
        let mut stores = Sources::new();
        for at in 0..parts {
            let (block, free) =
                (self.sum(&[(block, parts)], at), self.after(halves, stores.last().copied().as_slice()));
            let kept = self.over_results(&part, columns, block, |group, fragment| {
                let whole = Fragment { index: group.by(Op::Add, fragment.index, at * part.slots), ..fragment };
                let (known, point) = (known(group, &whole), place(group, &whole));
                let value = group.graph().replace(stored, &known);
                let (value, own) = (group.at(value, &point)?, group.of_item(free, whole.item));
                Ok(group.store(own, fragment.index, value, &[]))
            })?;
            let (runs, earlier) = self.in_runs(&[halves], sent, &part, &[kept]);
            let halves = self.after(halves, &earlier);
            stores.push(self.over_results(&runs, columns, block, |group, fragment| {
                let (value, point) =
                    (group.own_element(halves, fragment.item, fragment.index), place(group, &fragment));
                group.store_at(store, &point, &[(stored, value)])
            })?);
        }
        self.scheduler.next_axis = next_axis;
        Ok(self.together(&stores))
    }

    /// Whether a store writes halves in runs along some columns, and reads nothing of its own buffer.
    fn has_runs(&self, store: Id, columns: &[Id]) -> bool {
        let (graph, stored) = (self.read(), self.read().sources(store)[2]);
        (self.scheduler.target().warps().is_some() && graph.dtype(stored).bytes() == 2)
            && Space::widest(graph, columns, RUN).lanes == RUN
            && columns.last().is_some_and(|&last| stride(graph, store, last) == Some(1))
            && !is_update(graph, store)
    }

    /// Does a trade among the first `slots` halves of each item, by way of `sent`.
    fn trade(&mut self, [halves, sent]: [Id; 2], slots: u64, Trade { bit, mask }: Trade, earlier: &[Id]) -> Id {
        let words = slots as u16 / 2;
        let low_words: Vec<u16> = (0..words).filter(|word| word & bit == 0).collect();
        // Whether an item's number lacks its bit, its words without theirs, and those with it.
        let parts = |group: &mut Self, halves: Id, item: Id| {
            let (own, turn) = (group.first_own(halves, item, slots), group.by(Op::FloorMod, item, 2 * mask));
            let (is_low, graph) = (group.by(Op::Lt, turn, mask), group.graph());
            let own = graph.node(Op::Bitcast, DType::U32.with_lanes(words), &[own], Arg::None);
            let [low, high] = [0, bit].map(|bit| graph.pick(own, low_words.iter().map(|word| word | bit)));
            [graph.splat(is_low, words / 2), low, high]
        };
        let ([halves, sent], item) = ([halves, sent].map(|memory| self.after(memory, earlier)), self.item());
        let [is_low, low, high] = parts(self, halves, item);
        let leaving = self.graph().apply(Op::Where, &[is_low, high, low]);
        let offered = self.set_own(sent, item, leaving);
        let offered = self.end(&[offered], &[item]);
        let ([halves, sent], item) = ([halves, sent].map(|memory| self.after(memory, &[offered])), self.item());
        let ([is_low, low, high], got) = (parts(self, halves, item), self.shuffled(sent, item, mask, slots / 4));
        let graph = self.graph();
        let both = [[is_low, low, got], [is_low, got, high]].map(|sources| graph.apply(Op::Where, &sources));
        let place = |word: u16| low_words.partition_point(|&low| low < word & !bit) as u16;
        let both = graph.apply(Op::Concat, &both);
        let own = graph.pick(both, (0..words).map(|word| place(word) + u16::from(word & bit != 0) * words / 2));
        let own = graph.node(Op::Bitcast, graph.dtype(halves).with_lanes(2 * words), &[own], Arg::None);
        let taken = self.set_own(halves, item, own);
        self.end(&[taken], &[item])
    }
}
