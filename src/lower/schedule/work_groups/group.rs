//! Builds the code of one work group: phases that all its items run, with memory between them.

use super::super::Scheduler;
pub(super) use super::super::point::Point;
use crate::error::{Result, ensure};
use crate::lower::analysis::{conjunction, count, extent, fixed_count, minimum, number, points};
use crate::lower::loops::{after, numbered_range};
use crate::lower::symbolic::also_gated;
use crate::uop::{self, Arg, AxisKind, DType, Graph, Id, Op, Sources};

pub(super) const WARP: u64 = super::Warps::ITEMS;

/// Some ranges, outermost first, counted as one in runs of `lanes` points along the last.
#[derive(Clone)]
pub(super) struct Space {
    pub ranges: Sources,
    pub lanes: u64,
}

impl Space {
    pub fn new(ranges: &[Id], lanes: u64) -> Self {
        Self { ranges: ranges.into(), lanes }
    }

    /// With as many lanes, up to `most`, as divide the last range.
    pub fn widest(graph: &Graph, ranges: &[Id], most: u64) -> Self {
        let last = ranges.last().and_then(|&last| fixed_count(graph, last)).unwrap_or(1);
        Self::new(ranges, most.clamp(1, 1 << last.trailing_zeros()))
    }

    pub fn most_runs(&self, graph: &Graph) -> u64 {
        points(graph, &self.ranges) / self.lanes
    }
}

pub(super) struct Group<'s, 'a> {
    pub scheduler: &'s mut Scheduler<'a>,
    pub items: u64,
    /// The ranges around the group's code.
    pub scope: Sources,
}

impl<'s, 'a> Group<'s, 'a> {
    pub fn new(scheduler: &'s mut Scheduler<'a>, items: u64) -> Result<Self> {
        let most = scheduler.target().work_group_items();
        ensure!((2..=most).contains(&items), Schedule, "a group of {items} items is not between 2 and {most}");
        Ok(Self { scheduler, items, scope: Sources::new() })
    }

    pub fn graph(&mut self) -> &mut Graph {
        self.scheduler.graph
    }

    pub fn read(&self) -> &Graph {
        self.scheduler.graph
    }

    /// Closes the loops around the group's code.
    pub fn finish(&mut self, statement: Id) -> Id {
        let scope = self.scope.clone();
        match scope.split_last() {
            Some((&turn, groups)) if self.read().is_serial(turn) => {
                let turns = self.end(&[statement], &[turn]);
                self.end(&[turns], groups)
            }
            _ => self.end(&[statement], &scope),
        }
    }

    pub fn number(&mut self, value: u64) -> Id {
        self.graph().index(value as i64)
    }

    /// `a op b`, folded where bounds leave one value.
    pub fn apply(&mut self, op: Op, a: Id, b: Id) -> Id {
        let graph = self.graph();
        let node = graph.apply(op, &[a, b]);
        let value = (graph.dtype(node) == DType::INDEX).then(|| graph.bounds(node).value()).flatten();
        value.map_or(node, |value| graph.index(value as i64))
    }

    pub fn by(&mut self, op: Op, a: Id, constant: u64) -> Id {
        let constant = self.number(constant);
        self.apply(op, a, constant)
    }

    pub fn divide(&mut self, a: Id, by: u64) -> (Id, Id) {
        (self.by(Op::FloorDiv, a, by), self.by(Op::FloorMod, a, by))
    }

    pub fn rounded_up(&mut self, total: Id, step: u64) -> Id {
        let total = self.by(Op::Add, total, step - 1);
        self.by(Op::FloorDiv, total, step)
    }

    pub fn sum(&mut self, terms: &[(Id, u64)], constant: u64) -> Id {
        let start = self.number(constant);
        terms.iter().fold(start, |sum, &(term, scale)| {
            let term = self.by(Op::Mul, term, scale);
            self.apply(Op::Add, term, sum)
        })
    }

    pub fn range_to(&mut self, count: Id, kind: AxisKind) -> Id {
        let range = self.scheduler.new_range(count);
        let axis = number(self.read(), range);
        numbered_range(self.graph(), axis, kind, count)
    }

    pub fn range(&mut self, count: u64, kind: AxisKind) -> Id {
        let count = self.number(count);
        self.range_to(count, kind)
    }

    /// The range of a new phase.
    pub fn item(&mut self) -> Id {
        self.range(self.items, AxisKind::Item)
    }

    /// Opens the loop over the groups.
    pub fn launch(&mut self, groups: Id) -> Id {
        let group = self.range_to(groups, AxisKind::Thread);
        self.scope.push(group);
        group
    }

    /// Opens a loop over `each` groups for each multiprocessor, and in it one over a group's tasks. Returns the task.
    pub fn launch_persistent(&mut self, tasks: Id, each: u64) -> Id {
        let count = each * self.scheduler.multiprocessors();
        let groups = self.number(count);
        let groups = minimum(self.graph(), groups, tasks);
        let group = self.launch(groups);
        self.open_turns(tasks, (group, count), AxisKind::Loop)
    }

    /// Opens the loop over the tasks that fall to one of `count` groups. Returns the task.
    pub fn open_turns(&mut self, tasks: Id, (group, count): (Id, u64), kind: AxisKind) -> Id {
        let left = self.apply(Op::Sub, tasks, group);
        let turns = self.rounded_up(left, count);
        let turn = self.range_to(turns, kind);
        self.scope.push(turn);
        self.sum(&[(turn, count), (group, 1)], 0)
    }

    /// A local that all items see.
    pub fn shared(&mut self, dtype: DType, size: u64) -> Id {
        let scope = self.scope.clone();
        self.graph().local(dtype, size, &scope)
    }

    /// A local with this many elements for each item.
    pub fn registers(&mut self, dtype: DType, slots: u64) -> Id {
        let scope = self.scope.clone();
        self.graph().local_in(Some(uop::Space::Registers), dtype, slots, &scope)
    }

    pub fn load(&mut self, memory: Id, index: Id, lanes: u64) -> Id {
        let dtype = self.read().dtype(memory).with_lanes(lanes as u16);
        self.graph().node(Op::Load, dtype, &[memory, index], Arg::None)
    }

    /// An item's part of a local in registers.
    pub fn of_item(&mut self, registers: Id, item: Id) -> Id {
        self.graph().apply(Op::After, &[registers, item])
    }

    /// All of an item's elements of a local in registers.
    pub fn own(&mut self, registers: Id, item: Id) -> Id {
        self.first_own(registers, item, self.read().size(registers))
    }

    pub fn first_own(&mut self, registers: Id, item: Id, count: u64) -> Id {
        let (memory, zero) = (self.of_item(registers, item), self.number(0));
        self.load(memory, zero, count)
    }

    pub fn set_own(&mut self, registers: Id, item: Id, value: Id) -> Id {
        let (memory, zero) = (self.of_item(registers, item), self.number(0));
        self.store(memory, zero, value, &[])
    }

    pub fn store(&mut self, memory: Id, index: Id, value: Id, conditions: &[Id]) -> Id {
        let store = self.graph().apply(Op::Store, &[memory, index, value]);
        self.gated(store, conditions)
    }

    pub fn gated(&mut self, access: Id, conditions: &[Id]) -> Id {
        conditions.iter().fold(access, |access, &condition| also_gated(self.graph(), access, condition))
    }

    /// `value` where the conditions hold, and the constant of these bits elsewhere.
    pub fn or_else(&mut self, value: Id, conditions: &[Id], bits: u64) -> Id {
        let graph = self.graph();
        let Some(condition) = conjunction(graph, conditions.iter().copied()) else { return value };
        let other = graph.constant(graph.dtype(value), bits);
        graph.apply(Op::Where, &[condition, value, other])
    }

    /// The statements as one.
    pub fn together(&mut self, statements: &[Id]) -> Id {
        if let [only] = statements { *only } else { self.graph().apply(Op::Group, statements) }
    }

    pub fn end(&mut self, statements: &[Id], ranges: &[Id]) -> Id {
        let statement = self.together(statements);
        self.graph().end(statement, ranges)
    }

    pub fn after(&mut self, memory: Id, dependencies: &[Id]) -> Id {
        let storage = self.read().storage(memory);
        after(self.graph(), storage, dependencies)
    }

    /// Registers that hold what `value` makes of each item.
    pub fn keep(&mut self, value: impl FnOnce(&mut Self, Id) -> Id) -> Id {
        let item = self.item();
        let value = value(self, item);
        let dtype = self.read().dtype(value);
        let local = self.registers(dtype.with_lanes(1), dtype.lanes().into());
        let store = self.set_own(local, item, value);
        let fill = self.end(&[store], &[item]);
        self.after(local, &[fill])
    }

    /// The first elements that item `item ^ mask` has of a local in registers.
    pub fn shuffled(&mut self, registers: Id, item: Id, mask: u64, count: u64) -> Id {
        let sources = [self.of_item(registers, item), self.number(0), self.number(mask)];
        let dtype = self.read().dtype(registers).with_lanes(count as u16);
        self.graph().node(Op::Shuffle, dtype, &sources, Arg::None)
    }

    /// Folds registers among the items whose numbers differ only in the bits of `masks`.
    pub fn butterfly(&mut self, mut registers: Id, fold: Op, masks: u64) -> Id {
        for mask in (0..u64::BITS).map(|bit| 1 << bit).filter(|mask| masks & mask != 0) {
            registers = self.keep(|group, item| {
                let own = group.own(registers, item);
                let other = group.shuffled(registers, item, mask, group.read().size(registers));
                group.apply(fold, own, other)
            });
        }
        registers
    }

    fn runs_along(&mut self, space: &Space, position: usize) -> Id {
        let total = count(self.read(), space.ranges[position]);
        let total = if self.read().bounds(total).min() < 0 { self.by(Op::Max, total, 0) } else { total };
        if position + 1 == space.ranges.len() && space.lanes > 1 {
            self.by(Op::FloorDiv, total, space.lanes)
        } else {
            total
        }
    }

    pub fn runs(&mut self, space: &Space) -> Id {
        let one = self.number(1);
        (0..space.ranges.len()).fold(one, |total, position| {
            let runs = self.runs_along(space, position);
            self.apply(Op::Mul, total, runs)
        })
    }

    /// The position, or the last one below `total` if it is past that, with the condition that it is not.
    pub fn clamp(&mut self, position: Id, total: Id) -> (Id, Option<Id>) {
        if self.read().bounds(position).max() < self.read().bounds(total).min() {
            return (position, None);
        }
        let (inside, last) = (self.apply(Op::Lt, position, total), self.graph().apply_int(Op::Add, total, -1));
        let position = minimum(self.graph(), position, last);
        (if self.read().bounds(position).min() < 0 { self.by(Op::Max, position, 0) } else { position }, Some(inside))
    }

    /// Lane `lane` of a run. A run past the end stands for the last, so that what is read there lies inside its buffer.
    pub fn locate(&mut self, space: &Space, run: Id, lane: Option<Id>) -> Point {
        let total = self.runs(space);
        let (mut rest, inside) = self.clamp(run, total);
        let mut point = Point { pairs: Vec::new(), inside: inside.into_iter().collect() };
        for (position, &range) in space.ranges.iter().enumerate().rev() {
            let (mut coordinate, mut runs) = (rest, self.runs_along(space, position));
            if self.read().bounds(runs).min() < 1 {
                runs = self.by(Op::Max, runs, 1);
            }
            if position > 0 {
                (rest, coordinate) = (self.apply(Op::FloorDiv, rest, runs), self.apply(Op::FloorMod, rest, runs));
            } else if self.read().const_int(total).is_none() {
                let lanes = if space.ranges.len() == 1 { space.lanes } else { 1 };
                let most = self.number(extent(self.read(), range) / lanes);
                coordinate = self.clamp(coordinate, most).0;
            }
            if let Some(lane) = lane.filter(|_| position + 1 == space.ranges.len()) {
                coordinate = self.sum(&[(coordinate, space.lanes), (lane, 1)], 0);
            }
            point.pairs.push((range, coordinate));
        }
        point
    }

    pub fn is_one_fixed_range(&self, ranges: &[Id]) -> bool {
        matches!(*ranges, [range] if fixed_count(self.read(), range).is_some())
    }

    /// Like [`Self::locate`], for what is used only where the point is inside. Along one fixed range it needs no clamp.
    pub fn locate_gated(&mut self, space: &Space, run: Id, lane: Option<Id>) -> Point {
        if !self.is_one_fixed_range(&space.ranges) {
            return self.locate(space, run, lane);
        }
        let (range, total) = (space.ranges[0], self.runs(space));
        let coordinate = lane.map_or(run, |lane| self.sum(&[(run, space.lanes), (lane, 1)], 0));
        Point { pairs: vec![(range, coordinate)], inside: self.clamp(run, total).1.into_iter().collect() }
    }

    pub fn at(&mut self, node: Id, point: &Point) -> Result<Id> {
        point.value(self.graph(), node)
    }

    /// A nest's store at a point, with a value for one of its nodes.
    pub fn store_at(&mut self, store: Id, point: &Point, replaced: &[(Id, Id)]) -> Result<Id> {
        let store = self.graph().replace(store, replaced);
        let store = self.at(store, point)?;
        // A point past the end must not read what the last one is updating.
        let (written, enter) = (self.read().sources(store)[0], |graph: &Graph, id: Id| !graph.op(id).is_memory());
        let store = self.graph().transform(store, enter, |graph, id, sources| {
            let (node, is_update) =
                (graph.with_sources(id, sources), graph.op(id) == Op::Load && sources[0] == written);
            point.inside.iter().filter(|_| is_update).fold(node, |load, &inside| also_gated(graph, load, inside))
        });
        Ok(self.gated(store, &point.inside))
    }
}
