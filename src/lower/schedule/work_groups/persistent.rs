//! Persistent tiles: each group takes one after another, and stores one's results under the products of the next.
//!
//! Results wait in registers as halves, which fit beside the next tile's sums. A few columns of them leave at each step.

use super::Launch;
use super::group::Group;
use super::matrix::Fragments;
use super::runs::FEWEST_COLUMNS;
use super::tiles::{Matmul, Place, Tile};
use crate::error::{Error, ErrorKind, Result};
use crate::lower::analysis::{count, nodes_under};
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources};

/// The results of a group's last tile.
pub(super) struct Held {
    /// Nodes of the nest's value, each with its registers.
    halves: Vec<(Id, Id)>,
    /// The registers from which other items take their words.
    sent: Id,
    turn: Id,
    sides: [u64; 2],
}

/// The first half through which alone the nest's value depends on a reduction.
fn narrowed(graph: &Graph, nest: &Launch, reduce: Id) -> Option<Id> {
    let stored = graph.sources(nest.store)[2];
    let is_only_way = |&half: &Id| {
        graph.dtype(half).bytes() == 2
            && graph.open_ranges(half).iter().all(|range| nest.ranges.contains(range))
            && !graph.postorder_where(nest.store, |id| id != half && !graph.op(id).is_memory()).contains(&reduce)
    };
    nodes_under(graph, stored).into_iter().find(is_only_way)
}

impl Group<'_, '_> {
    /// Opens the loop over at most one group for each multiprocessor, and in it the loop over a group's turns. Returns a
    /// turn's point among these counts.
    pub fn launch_in_turns(&mut self, counts: [Id; 4]) -> Result<[Id; 4]> {
        let fixed = |&count: &Id| self.read().const_bits(count).filter(|&count| count > 0);
        let counts: Vec<u64> = (counts.iter().map(fixed).collect::<Option<_>>())
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "persistent tiles need fixed sizes"))?;
        let tasks: u64 = counts.iter().product();
        // No more groups than it takes to be done in the fewest turns.
        let groups = tasks.div_ceil(tasks.div_ceil(self.scheduler.multiprocessors()));
        let [tasks, count] = [tasks, groups].map(|count| self.number(count));
        let group = self.launch(count);
        let task = self.open_turns(tasks, (group, groups), AxisKind::Serial);
        let (mut rest, mut point) = (self.clamp(task, tasks).0, [task; 4]);
        for (coordinate, &count) in point.iter_mut().zip(&counts).rev() {
            (rest, *coordinate) = self.divide(rest, count);
        }
        Ok(point)
    }

    /// Registers that outlast a turn, if the nest has halves to keep in them and a tile has steps to store them under.
    pub fn hold(&mut self, nest: &Launch, tile: &Tile, reductions: &[Id]) -> Option<Held> {
        let sides = [0, 1].map(|side| tile.panels[side].width);
        let mut nodes: Sources =
            reductions.iter().map(|&reduce| narrowed(self.read(), nest, reduce)).collect::<Option<_>>()?;
        nodes.dedup();
        (sides[1].is_multiple_of(FEWEST_COLUMNS) && self.read().const_bits(tile.steps)? > 1).then_some(())?;
        let (slots, turn) = (self.fragments(sides).slots, self.scope.pop()?);
        let halves = nodes.into_iter().map(|node| (node, self.registers(self.read().dtype(node), slots))).collect();
        let sent = self.registers(DType::U32, slots / 4);
        self.scope.push(turn);
        Some(Held { halves, sent, turn, sides })
    }

    /// What a step stores of the tile before: the first of the columns that are left, whose place the others then take.
    pub fn store_earlier(&mut self, nest: &Launch, found: &Matmul, tile: &Tile, held: &Held, step: Id) -> Result<Id> {
        // No product runs before the first step's.
        let steps = self.read().const_bits(tile.steps).unwrap_or(2) - 1;
        let most = held.sides[1] / FEWEST_COLUMNS;
        let parts = (1..=most.min(steps)).rfind(|&parts| most.is_multiple_of(parts)).unwrap_or(1);
        let [part, turn] = [step, held.turn].map(|range| self.graph().apply_int(Op::Add, range, -1));
        let (zero, one) = (self.number(0), self.number(1));
        let tests = [self.apply(Op::Lt, zero, held.turn), self.apply(Op::Lt, zero, step), self.by(Op::Lt, part, parts)];
        let (is_due, turn, part) =
            (self.or_else(one, &tests, 0), self.by(Op::Max, turn, 0), self.by(Op::FloorMod, part, parts));
        let (branch, mut place) = (self.range_to(is_due, AxisKind::Loop), self.place_in_turn(tile, held, turn));
        place.position[1] = self.sum(&[(place.position[1], parts), (part, 1)], 0);
        let fragments = self.fragments([held.sides[0], held.sides[1] / parts]);
        let stored = self.store_halves((nest, found), &place, held, &fragments, &[held.turn, step, branch])?;
        let mut statements = Sources::from_slice(&[stored]);
        for &(_, registers) in held.halves.iter().filter(|_| parts > 1) {
            let (registers, item) = (self.after(registers, &[stored]), self.item());
            let (own, start) = (self.of_item(registers, item), self.number(fragments.used()));
            let rest = self.load(own, start, (parts - 1) * fragments.used());
            let moved = self.set_own(registers, item, rest);
            statements.push(self.end(&[moved], &[item]));
        }
        Ok(self.end(&statements, &[branch]))
    }

    /// Ends each turn by keeping its results, which the loop `steps` has made. The last turn's are stored at once.
    pub fn finish_turns(
        &mut self,
        nest: &Launch,
        found: &Matmul,
        tile: &Tile,
        held: &Held,
        (steps, results): (Id, &[(Id, Id)]),
    ) -> Result<Id> {
        let fragments = self.fragments(held.sides);
        let kept = self.over_tile(found, &tile.place, &fragments, results, |group, fragment, point, known| {
            let mut stores = Sources::new();
            for &(node, registers) in &held.halves {
                let (value, registers) = (group.graph().replace(node, known), group.after(registers, &[steps]));
                let (value, own) = (group.at(value, point)?, group.of_item(registers, fragment.item));
                stores.push(group.store(own, fragment.index, value, &[]));
            }
            Ok(group.together(&stores))
        })?;
        self.scope.pop();
        let (turns, count) = (self.end(&[kept], &[held.turn]), count(self.read(), held.turn));
        let last = self.graph().apply_int(Op::Add, count, -1);
        let place = self.place_in_turn(tile, held, last);
        let stored = self.store_halves((nest, found), &place, held, &fragments, &[turns])?;
        Ok(self.finish(stored))
    }

    fn place_in_turn(&mut self, tile: &Tile, held: &Held, turn: Id) -> Place {
        let mut place = tile.place.clone();
        let batch = place.batch.pairs.iter_mut().map(|pair| &mut pair.1).chain(&mut place.batch.inside);
        batch.chain(&mut place.position).for_each(|node| *node = self.graph().replace(*node, &[(held.turn, turn)]));
        place
    }

    /// The nest's store, in wide accesses, for the first of the held columns.
    fn store_halves(
        &mut self,
        (nest, found): (&Launch, &Matmul),
        place: &Place,
        held: &Held,
        fragments: &Fragments,
        earlier: &[Id],
    ) -> Result<Id> {
        let halves: Sources = held.halves.iter().map(|&(_, registers)| registers).collect();
        let (fragments, earlier) = self.in_runs(&halves, held.sent, fragments, earlier);
        let runs: Vec<_> = held.halves.iter().map(|&(node, own)| (node, self.after(own, &earlier))).collect();
        self.over_tile(found, place, &fragments, &runs, |group, _, point, known| {
            group.store_at(nest.store, point, known)
        })
    }
}
