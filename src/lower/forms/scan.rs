//! A fold over a window that grows with an index: a scan, such as a cumulative sum.
//!
//! It runs in blocks. The totals of the blocks are scanned in turn, and each result adds the terms before it in its own
//! block. So it takes linear work, and its rounding errors grow as those of any other long sum. On cores, scans that lie
//! side by side in memory go through each block in one serial pass.

use super::{Draft, Table, own_reductions};
use crate::lower::analysis::{
    Linear, LoopNest, Masked, count, distinct_ranges, extent, fixed_count, identity, is_uniform, minimum, nodes_under,
    points, read_stride, stride,
};
use crate::lower::loops::substitute;
use crate::lower::symbolic::also_gated;
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// The terms of a block where neighbours in memory belong to one scan, and where each has its own.
const BLOCK: [u64; 2] = [8, 4];
/// The terms of a block that is one serial pass.
const SERIAL_BLOCK: u64 = 256;

/// `reduce` is the fold of `term` over the points of `source` up to `position + shift`.
struct Scan {
    reduce: Id,
    fold: Op,
    term: Id,
    source: Id,
    /// The range that the window grows with, and whether it does so as that falls.
    range: Id,
    is_reversed: bool,
    shift: i64,
}

fn mirrored(graph: &mut Graph, value: Id, extent: u64) -> Id {
    let negated = graph.apply_int(Op::Mul, value, -1);
    graph.apply_int(Op::Add, negated, extent - 1)
}

fn position(graph: &mut Graph, number: Id, block: u64, within: Id) -> Id {
    let first = graph.apply_int(Op::Mul, number, block);
    graph.apply(Op::Add, &[first, within])
}

impl Scan {
    fn of(draft: &mut Draft<'_>, reduce: Id) -> Option<Self> {
        let graph = &mut *draft.graph;
        let (fold, &[term, mut inner]) = (graph.fold_op(reduce)?, graph.sources(reduce)) else { return None };
        let mut masked = Masked::of(graph, term, fold);
        if fixed_count(graph, inner).is_none() {
            let whole = draft.range(extent(draft.graph, inner));
            let graph = &mut *draft.graph;
            let term = substitute(graph, term, &[(inner, whole)])?;
            masked = Masked::of(graph, term, fold);
            masked.conditions.push(graph.apply(Op::Lt, &[whole, count(graph, inner)]));
            inner = whole;
        }
        let results = Sources::from_slice(draft.graph.open_ranges(reduce));
        masked.conditions.iter().find_map(|&edge| {
            let graph = &mut *draft.graph;
            let (Op::Lt, &[a, b]) = (graph.op(edge), graph.sources(edge)) else { return None };
            // The term counts where this is not negative.
            let slack = Linear::widened(graph, b)?.plus(&Linear::widened(graph, a)?, -1)?.offset(-1)?;
            let (&[(range, rise @ (1 | -1))], fall @ (1 | -1)) =
                (&slack.without(inner).terms[..], slack.coefficient(inner))
            else {
                return None;
            };
            let lengths = [Some(range).filter(|range| results.contains(range))?, inner].map(|own| extent(graph, own));
            lengths.iter().all(|&length| (1..1 << 40).contains(&length)).then_some(())?;
            let [rows, terms] = lengths.map(|length| length as i64);
            let shift = slack.constant.checked_sub(if rise < 0 { rows - 1 } else { 0 })?;
            let shift =
                shift.checked_add(if fall > 0 { terms - 1 } else { 0 }).filter(|shift| shift.abs() < 1 << 40)?;
            let rest = masked.conditions.iter().copied().filter(|&other| other != edge).collect();
            let rest = Masked { conditions: rest, value: masked.value }.build(graph, fold);
            let source = draft.range(terms.min(rows + shift).try_into().ok().filter(|&length| length > 0)?);
            // The terms stay in place as the window grows, or slide with its end.
            [false, true].into_iter().filter(|&slides| !slides || rows + shift <= terms).find_map(|slides| {
                let graph = &mut *draft.graph;
                let mut point = source;
                if slides {
                    let position = if rise < 0 { mirrored(graph, range, lengths[0]) } else { range };
                    let end = graph.apply_int(Op::Add, position, shift);
                    point = graph.apply(Op::Sub, &[end, source]);
                }
                let point = if fall > 0 { mirrored(graph, point, lengths[1]) } else { point };
                let term = substitute(graph, rest, &[(inner, point)])?;
                let term = draft.simplified(term).filter(|&term| !draft.graph.depends_on(term, range))?;
                Some(Self { reduce, fold, term, source, range, is_reversed: rise < 0, shift })
            })
        })
    }

    /// The fold of `value` over the points of `range` up to and including `last`.
    fn fold_through(&self, graph: &mut Graph, value: Id, range: Id, last: Id) -> Id {
        self.fold_where(graph, value, range, [range, last])
    }

    /// The same over the points at which a position does not pass the last.
    fn fold_where(&self, graph: &mut Graph, value: Id, range: Id, [position, last]: [Id; 2]) -> Id {
        let past = graph.apply_int(Op::Add, last, 1);
        let conditions = Sources::from_slice(&[graph.apply(Op::Lt, &[position, past])]);
        let term = Masked { conditions, value }.build(graph, self.fold);
        graph.reduce(self.fold, term, &[range])
    }

    /// The fold of a block's terms through `place`: its own, and each half that comes before its half. Where lanes run
    /// along the block, the total of such a half is one shuffle of the totals of its own halves.
    fn by_halves(
        &self,
        graph: &mut Graph,
        place: Id,
        block: u64,
        term_at: &mut impl FnMut(&mut Graph, Id) -> Option<Id>,
    ) -> Option<Id> {
        let neighbour = |flip: u64| {
            let other = graph.apply_int(Op::Xor, place, flip);
            term_at(graph, other)
        };
        let mut totals = (0..block).map(neighbour).collect::<Option<Vec<Id>>>()?;
        let mut own = totals[0];
        for half in (0..block.ilog2()).map(|power| 1 << power) {
            let bit = graph.apply_int(Op::And, place, half);
            let conditions = Sources::from_slice(&[graph.apply_int(Op::Ne, bit, 0)]);
            let before = Masked { conditions, value: totals[1] }.build(graph, self.fold);
            own = graph.apply(self.fold, &[own, before]);
            totals = totals.chunks(2).map(|pair| graph.apply(self.fold, pair)).collect();
        }
        Some(own)
    }

    /// The value of a scan at a position, before whose start it has no terms.
    fn unless_negative(&self, graph: &mut Graph, position: Id, value: Id) -> Id {
        let before = graph.index(-1);
        let conditions = Sources::from_slice(&[graph.apply(Op::Lt, &[before, position])]);
        Masked { conditions, value }.build(graph, self.fold)
    }

    /// Its other ranges, those that lie outside its own in memory and those inside.
    fn around(&self, graph: &Graph) -> [Sources; 2] {
        let mut others: Sources =
            graph.open_ranges(self.term).iter().copied().filter(|&own| own != self.source).collect();
        others.sort_by_key(|&other| std::cmp::Reverse(read_stride(graph, self.term, other)));
        let own = read_stride(graph, self.term, self.source);
        let (outside, inside) = others.into_iter().partition(|&other| read_stride(graph, self.term, other) >= own);
        [outside, inside]
    }

    /// Has a kernel of its own scan the terms, for a nest that reads the scan at shifted or clamped positions.
    fn through_table(&self, draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
        let ([outside, inside], length) = (self.around(draft.graph), extent(draft.graph, self.source));
        let (last, graph) = (draft.range(length), &mut *draft.graph);
        let total = self.fold_through(graph, self.term, self.source, last);
        let (table, fill) = draft.tabulate(total, &[&outside[..], &[last], &inside].concat())?;
        Some(vec![fill, self.reading(draft, nest, &table)])
    }

    /// The nest with the scan read from a table that has it for every term.
    fn reading(&self, draft: &mut Draft<'_>, nest: &LoopNest, table: &Table) -> Id {
        let graph = &mut *draft.graph;
        let ([outside, inside], length) = (self.around(graph), extent(graph, self.source));
        let position =
            if self.is_reversed { mirrored(graph, self.range, extent(graph, self.range)) } else { self.range };
        let (position, last) = (graph.apply_int(Op::Add, position, self.shift), graph.index(length as i64 - 1));
        let clamped = minimum(graph, position, last);
        let value = table.at(graph, &[&outside[..], &[clamped], &inside].concat());
        let value = self.unless_negative(graph, position, value);
        draft.with(nest, self.reduce, value)
    }

    /// The fold of all terms before a block, from the totals of the first `count`. Adds the nests that compute it.
    fn carry(
        &self,
        draft: &mut Draft<'_>,
        term: Id,
        [block, count]: [u64; 2],
        number: Id,
        parts: &mut Vec<Id>,
    ) -> Option<Id> {
        let [outside, inside] = self.around(draft.graph);
        if count == 0 {
            return Some(identity(draft.graph, self.fold, draft.graph.dtype(term)));
        }
        let along = |range: Id| [&outside[..], &[range], &inside].concat();
        let [full, last, within] = [count, count, block].map(|count| draft.range(count));
        let in_full = position(draft.graph, full, block, within);
        let total = substitute(draft.graph, term, &[(self.source, in_full)])?;
        let total = draft.graph.reduce(self.fold, total, &[within]);
        let (totals, fill) = draft.tabulate(total, &along(full))?;
        let total = totals.at(draft.graph, &along(full));
        let carry = self.fold_through(draft.graph, total, full, last);
        let (carries, carrying) = draft.tabulate(carry, &along(last))?;
        parts.extend([fill, carrying]);
        let before = draft.graph.apply_int(Op::Add, number, -1);
        let carry = carries.at(draft.graph, &along(before));
        Some(self.unless_negative(draft.graph, before, carry))
    }

    /// Each result from the one before it, which is read back. `is_direct` says that the nest's own buffer can hold them.
    fn serially(&self, draft: &mut Draft<'_>, nest: &LoopNest, is_direct: bool) -> Option<Vec<Id>> {
        let ([outside, inside], length) = (self.around(draft.graph), extent(draft.graph, self.source));
        let along = |range: Id| [&outside[..], &[range], &inside].concat();
        let (blocks, mut parts) = (length.div_ceil(SERIAL_BLOCK), Vec::new());
        let (number, block) = (draft.range(blocks), length.div_ceil(blocks));
        let carry = self.carry(draft, self.term, [block, blocks - 1], number, &mut parts)?;
        let extents = along(self.source).iter().map(|&range| extent(draft.graph, range)).collect();
        let table = if is_direct { None } else { Some(draft.table(draft.graph.dtype(self.reduce), extents)?) };
        let graph = &mut *draft.graph;
        let count = graph.index(block as i64);
        let within = graph.range(count, AxisKind::Serial);
        let here = position(graph, number, block, within);
        let [there, before] = [here, graph.apply_int(Op::Add, here, -1)].map(|at| match &table {
            Some(table) => Some(table.index(graph, &along(at))),
            None => {
                let at = if self.is_reversed { mirrored(graph, at, length) } else { at };
                substitute(graph, graph.sources(nest.store)[1], &[(self.range, at)])
            }
        });
        let (memory, zero) = (table.as_ref().map_or(graph.sources(nest.store)[0], |table| table.param), graph.index(0));
        let (is_later, is_real) = (graph.apply(Op::Lt, &[zero, within]), graph.apply_int(Op::Lt, here, length));
        let (so_far, gate) = (graph.apply(Op::After, &[memory, within]), graph.apply(Op::And, &[is_later, is_real]));
        let previous = graph.apply(Op::Load, &[so_far, before?, gate]);
        let previous = graph.apply(Op::Where, &[is_later, previous, carry]);
        let term = substitute(graph, self.term, &[(self.source, here)])?;
        let value = graph.apply(self.fold, &[previous, term]);
        let store = graph.apply(Op::Store, &[memory, there?, value, is_real]);
        let pass = graph.end(store, &[within]);
        parts.push(graph.end(pass, &along(number)));
        parts.extend(table.map(|table| self.reading(draft, nest, &table)));
        Some(parts)
    }

    fn in_blocks(&self, draft: &mut Draft<'_>, nest: &LoopNest, block: u64) -> Option<Vec<Id>> {
        let ([outside, inside], length) = (self.around(draft.graph), extent(draft.graph, self.source));
        let along = |range: Id| [&outside[..], &[range], &inside].concat();
        let (mut parts, mut term) = (Vec::new(), self.term);
        // Each term is computed once for every result of its block.
        let is_work =
            |&&id: &&Id| draft.graph.dtype(id).is_float() && !matches!(draft.graph.op(id), Op::Const | Op::Where);
        if nodes_under(draft.graph, term).iter().filter(is_work).count() > 3 {
            let (table, fill) = draft.tabulate(term, &along(self.source))?;
            term = table.at(draft.graph, &along(self.source));
            parts.push(fill);
        }
        let [number, within, place] = [length.div_ceil(block), block, block].map(|count| draft.range(count));
        let (carry, has_groups) =
            (self.carry(draft, term, [block, length / block], number, &mut parts)?, draft.has_work_groups());
        let graph = &mut *draft.graph;
        let result = position(graph, number, block, place);
        let mut term_at = |graph: &mut Graph, within: Id| {
            let earlier = position(graph, number, block, within);
            substitute(graph, term, &[(self.source, earlier)])
        };
        let own = if has_groups {
            let term = term_at(graph, within)?;
            self.fold_where(graph, term, within, [within, place])
        } else {
            self.by_halves(graph, place, block, &mut term_at)?
        };
        let value = graph.apply(self.fold, &[carry, own]);
        let is_real = graph.apply_int(Op::Lt, result, length);
        let result = if self.is_reversed { mirrored(graph, result, length) } else { result };
        let store = graph.replace(nest.store, &[(self.reduce, value)]);
        let store = substitute(graph, store, &[(self.range, result)])?;
        let store = also_gated(graph, store, is_real);
        let mut ranges = nest.ranges.clone();
        let at = ranges.iter().position(|&range| range == self.range)?;
        ranges[at] = place;
        ranges.insert(at, number);
        parts.push(graph.end(store, &ranges));
        Some(parts)
    }
}

pub(super) fn scan(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| {
        let found = Scan::of(draft, reduce)?;
        let graph = &*draft.graph;
        let (length, dtype) = (extent(graph, found.source), graph.dtype(reduce));
        let inside = &found.around(graph)[1];
        let (is_across, row) =
            (points(graph, inside) >= if draft.has_work_groups() { 8 } else { 2 }, inside.last().copied());
        let block = BLOCK[usize::from(is_across)];
        let work = points(graph, graph.open_ranges(reduce)).saturating_mul(length);
        let is_wide = !dtype.is_float() || dtype.bytes() >= 4 || found.fold == Op::Max;
        let are_uniform = nest.ranges.iter().all(|&range| is_uniform(graph, range));
        (length > 2 * block && work > 8 * draft.launch_cost() && is_wide && are_uniform).then_some(())?;
        let written = graph.sources(nest.store)[0];
        let is_direct = found.shift == 0
            && fixed_count(graph, found.range) == Some(length as i64)
            && graph.open_ranges(reduce).len() == graph.open_ranges(found.term).len()
            && nest.ranges.len() == graph.open_ranges(reduce).len()
            && nest.with_op(graph, Op::Load).all(|load| graph.sources(load)[0] != written);
        if is_across && !draft.has_work_groups() {
            let is_stored = graph.sources(nest.store)[2] == reduce && graph.gate(nest.store).is_none();
            let is_apart =
                distinct_ranges(graph, graph.sources(nest.store)[1], None, &nest.ranges).len() == nest.ranges.len();
            let is_row = row.is_some_and(|row| stride(graph, nest.store, row) == Some(1));
            return found.serially(draft, nest, is_direct && is_stored && is_apart && is_row);
        }
        if is_direct { found.in_blocks(draft, nest, block) } else { found.through_table(draft, nest) }
    })
}
