//! A block of queries on its way along the keys, as in attention and its gradient.

use super::group::{Group, Point, Space};
use super::matrix::{Fragment, Fragments};
use super::panels::{Factor, LINE, Panel, Source};
use super::plan::Tiling;
use crate::error::{Result, ensure};
use crate::lower::analysis::{Edge, Linear, conjunction, loads_under, minimum, negation, nodes_under, points};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Op, Sources, scalar};

/// The keys and values that groups which run together can share through the last cache.
const CACHED_BYTES: u64 = 16 << 20;

/// A side of a panel that holds this many halves.
pub(super) fn padded(points: u64) -> u64 {
    points.next_power_of_two().max(LINE / 2)
}

/// The part of such a side that tensor cores need.
pub(super) fn needed(points: u64) -> u64 {
    points.max(padded(points) / 2 + 1).next_multiple_of(16)
}

impl Edge {
    /// The greatest or the least of its sum over a block of queries, but for the key.
    fn over_block(&self, graph: &mut Graph, block: Id, rows: u64, pick: fn(i64, i64) -> i64) -> Id {
        let (rest, first) = (self.rest.clone().index(graph), graph.apply_int(Op::Mul, block, self.rise * rows as i64));
        let sum = graph.apply(Op::Add, &[rest, first]);
        let sum = graph.apply_int(Op::Add, sum, pick(self.rise, 0) * (rows as i64 - 1));
        Linear::of(graph, sum).index(graph)
    }
}

/// What one group works on.
pub(super) struct Sweep {
    edges: Vec<Edge>,
    pub tiling: Tiling,
    /// The ranges of the batch, the queries and the keys.
    batches: Sources,
    queries: Sources,
    keys: Sources,
    /// Its number among the blocks of queries, and its point of the batch.
    pub number: Id,
    pub batch: Point,
    pub key_count: Id,
    pub scores: Fragments,
}

impl Group<'_, '_> {
    /// Opens the loops over the groups, which read some `operands` along the keys.
    /// Returns a group's first block of keys too, and the number of those.
    pub fn open_sweep(
        &mut self,
        ranges: [&[Id]; 3],
        edges: Vec<Edge>,
        tiling: Tiling,
        operands: &[Id],
    ) -> Result<(Sweep, [Id; 2])> {
        ensure!(tiling.columns.is_power_of_two(), Schedule, "the keys of a step are a power of two");
        let [batch, query_count, key_count] = ranges.map(|own| self.runs(&Space::new(own, 1)));
        let (blocks, steps) = (self.rounded_up(query_count, tiling.rows), self.rounded_up(key_count, tiling.columns));
        let [batches, queries, keys] = ranges.map(Sources::from_slice);
        let (batch, number) = if edges.is_empty() {
            (self.launch(batch), self.launch(blocks))
        } else {
            // Heads may share their keys.
            let graph = self.read();
            let halves = |&operand: &Id| {
                let stored = loads_under(graph, operand).map(|load| graph.size(graph.sources(load)[0])).max();
                points(graph, graph.open_ranges(operand)).min(stored.unwrap_or(0))
            };
            let head_bytes = 2 * operands.iter().map(halves).sum::<u64>() / points(graph, &batches).max(1);
            let grow = edges.iter().any(|edge| edge.fall < 0);
            self.launch_longest_first([batch, blocks], CACHED_BYTES / head_bytes.max(1), grow)
        };
        let (first, steps) = self.unmasked_steps(&edges, number, tiling, steps);
        let (batch, scores) =
            (self.locate(&Space::new(&batches, 1), batch, None), self.fragments([tiling.rows, tiling.columns]));
        Ok((Sweep { edges, tiling, batches, queries, keys, number, batch, key_count, scores }, [first, steps]))
    }

    /// Opens the loops over heads and blocks of queries. Under a mask the blocks `grow` or shrink. The longest start
    /// first, in about `most` heads at a time.
    fn launch_longest_first(&mut self, [heads, blocks]: [Id; 2], most: u64, grow: bool) -> (Id, Id) {
        let count = self.read().const_int(heads).unwrap_or(1) as u64;
        let together =
            (1..=(most + most / 2).min(count)).rfind(|&together| count.is_multiple_of(together)).unwrap_or(1);
        let counts = [self.by(Op::FloorDiv, heads, together), self.by(Op::Mul, blocks, together)];
        let [section, within] = counts.map(|count| self.launch(count));
        let (earlier, head) = self.divide(within, together);
        let next = self.by(Op::Add, earlier, 1);
        (self.sum(&[(section, together), (head, 1)], 0), if grow { self.apply(Op::Sub, blocks, next) } else { earlier })
    }

    /// The first block of keys that the mask leaves to a block of queries, and the number of such blocks.
    fn unmasked_steps(&mut self, edges: &[Edge], block: Id, tiling: Tiling, steps: Id) -> (Id, Id) {
        let (mut first, mut end) = (self.number(0), steps);
        for edge in edges {
            let most = edge.over_block(self.graph(), block, tiling.rows, i64::max);
            let key = self.graph().apply_int(Op::Mul, most, -edge.fall);
            let step = self.by(Op::FloorDiv, key, tiling.columns);
            if edge.fall > 0 {
                first = self.apply(Op::Max, first, step);
            } else {
                let past = self.by(Op::Add, step, 1);
                end = minimum(self.graph(), end, past);
            }
        }
        if edges.is_empty() {
            return (first, end);
        }
        let count = self.apply(Op::Sub, end, first);
        (first, self.by(Op::Max, count, 0))
    }

    /// Whether every key of a step is there, and no edge hides it from any query. `None` if that is always so.
    fn is_inner(&mut self, sweep: &Sweep, step: Id) -> Option<Id> {
        let Tiling { rows, columns, .. } = sweep.tiling;
        let [first, last] = [0, columns - 1].map(|key| self.sum(&[(step, columns)], key));
        let is_even = self.read().const_int(sweep.key_count).is_some_and(|count| count % i128::from(columns) == 0);
        let mut tests = Sources::from_iter((!is_even).then(|| self.apply(Op::Lt, last, sweep.key_count)));
        for edge in &sweep.edges {
            let graph = self.graph();
            let least = edge.over_block(graph, sweep.number, rows, i64::min);
            let key = graph.apply_int(Op::Mul, if edge.fall > 0 { first } else { last }, edge.fall);
            let sides = [graph.index(-1), graph.apply(Op::Add, &[least, key])];
            tests.push(graph.apply(Op::Lt, &sides));
        }
        conjunction(self.graph(), tests)
    }

    /// An item's results folded into one lane for each of its rows.
    pub fn by_row(&mut self, results: Id, fragments: &Fragments, fold: Op) -> Id {
        let (graph, rows) = (self.graph(), fragments.rows());
        let folded = |row: u16| {
            let own = graph.pick(results, (0..).zip(&rows).filter(|&(_, &own)| own == row).map(|(slot, _)| slot));
            graph.apply_with(Op::Across, &[own], Arg::Fold(fold))
        };
        let folded: Sources = (0..fragments.own_rows()).map(folded).collect();
        graph.apply(Op::Concat, &folded)
    }

    pub fn query_at(&mut self, sweep: &Sweep, row: Id) -> Point {
        let row = self.sum(&[(sweep.number, sweep.tiling.rows), (row, 1)], 0);
        self.locate(&Space::new(&sweep.queries, 1), row, None).and(&sweep.batch)
    }

    /// The panel of an operand, given its own ranges and its depth. It is read from a copy if it is no run of vectors, or
    /// if it is to be a box and every block of queries would compute it again.
    pub fn swept_panel(
        &mut self,
        sweep: &Sweep,
        value: Id,
        [own, depth]: [&[Id]; 2],
        sides: [u64; 2],
        as_box: bool,
    ) -> Result<Panel> {
        let (factor, graph) = (Factor::new(self.read(), value, own, depth), self.read());
        let is_repeated =
            as_box && graph.op(value) != Op::Load && points(graph, &sweep.queries) > 2 * sweep.tiling.rows;
        let factor = if factor.lanes == 1 || is_repeated { self.packed(&factor, &sweep.batches, &[])? } else { factor };
        self.panel(factor, sides, true)
    }

    /// Fills panels, as boxes if that is asked for and all are. Returns them as factors.
    pub fn filled_tiles(&mut self, panels: &[(&Panel, Source)], as_boxes: bool) -> Result<Sources> {
        let filled = self.all_filled(panels, as_boxes)?;
        Ok(panels.iter().zip(filled).map(|((panel, _), memory)| self.factor_tile(panel, memory)).collect())
    }

    /// A step with bounds that are known, which spare each load along the keys a clamp of its own.
    fn bounded_step(&mut self, sweep: &Sweep, step: Id) -> Id {
        let steps = self.rounded_up(sweep.key_count, sweep.tiling.columns);
        self.clamp(step, steps).0
    }

    /// Registers that hold, for each score of a step, a value that is the same for all queries.
    pub fn along_keys(&mut self, sweep: &Sweep, step: Id, value: Id) -> Result<Id> {
        let registers = self.registers(self.read().dtype(value), sweep.scores.slots);
        let step = self.bounded_step(sweep, step);
        let fill =
            self.over_results(&sweep.scores, &sweep.keys, step, |group, Fragment { item, index, point, .. }| {
                let (value, own) = (group.at(value, &point.and(&sweep.batch))?, group.of_item(registers, item));
                Ok(group.store(own, index, value, &[]))
            })?;
        Ok(self.after(registers, &[fill]))
    }

    /// The value of each test in a term where no edge hides a key. A mask may say which keys count, or which do not.
    fn inside_edges(&mut self, sweep: &Sweep, term: Id) -> Vec<(Id, Id)> {
        let (graph, mut known) = (self.graph(), Vec::new());
        for test in nodes_under(graph, term) {
            let spellings = if graph.op(test) == Op::Lt { [test, negation(graph, test)] } else { continue };
            let holds = spellings.map(|own| sweep.edges.iter().any(|edge| edge.test == own));
            known.extend(holds.contains(&true).then(|| (test, graph.boolean(holds[0]))));
        }
        known
    }

    /// Fills registers with a fold's terms at a step, given the registers of the dot products in them. Most steps lie
    /// inside the mask, and take a branch that tests nothing.
    pub fn map_scores(
        &mut self,
        sweep: &Sweep,
        step: Id,
        dots: &[(Id, Id)],
        (term, fold): (Id, Op),
        into: Id,
    ) -> Result<Id> {
        let (truth, dtype) = (self.graph().boolean(true), self.read().dtype(into));
        let (step, held) = (self.bounded_step(sweep, step), self.inside_edges(sweep, term));
        let phase = |group: &mut Self, is_inner: bool| {
            group.over_results(
                &sweep.scores,
                &sweep.keys,
                step,
                |group, Fragment { item, index, row, point: key, .. }| {
                    let mut known = if is_inner { held.clone() } else { Vec::new() };
                    known.extend(dots.iter().map(|&(dot, registers)| (dot, group.own_element(registers, item, index))));
                    let (term, point) = (group.graph().replace(term, &known), group.query_at(sweep, row).and(&key));
                    let term = group.at(term, &point)?;
                    let term = group.graph().cast(term, dtype);
                    let nothing = scalar::identity(fold, dtype.scalar());
                    let term = if is_inner { term } else { group.or_else(term, &key.inside, nothing) };
                    let terms = group.of_item(into, item);
                    Ok(group.store(terms, index, term, &[]))
                },
            )
        };
        // Both are built in any case, so that later axes have the same numbers.
        let (phases, is_inner) = ([phase(self, true)?, phase(self, false)?], self.is_inner(sweep, step));
        let (inner, one) = (self.graph().cast(is_inner.unwrap_or(truth), DType::INDEX), self.number(1));
        let branches = [inner, self.apply(Op::Sub, one, inner)].map(|count| self.range_to(count, AxisKind::Loop));
        let filled =
            [0, 1].map(|at| if is_inner.is_some() { self.end(&[phases[at]], &[branches[at]]) } else { phases[0] });
        Ok(self.after(into, &filled[..1 + usize::from(is_inner.is_some())]))
    }
}
