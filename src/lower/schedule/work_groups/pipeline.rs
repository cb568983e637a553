//! The `pipeline` step: a serial loop reads one stage of its locals while an engine fills a later one.

use super::super::Scheduler;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::lower::analysis::{count, extent, fixed_count, minimum, number};
use crate::lower::loops::{after, moved_access, numbered_range, substitute};
use crate::uop::{AxisKind, DType, Engine, Graph, Id, IdMap, IdSet, Op, Sources, Space};

/// A plain local that one statement fills, and that is read only as `view`, once that has run.
#[derive(Clone, Copy)]
struct Staged {
    view: Id,
    local: Id,
    fill: Id,
    /// Its `store` or its `tile.copy`.
    writer: Id,
}

impl Staged {
    fn of(graph: &Graph, view: Id, users: &IdMap<Sources>) -> Option<Self> {
        let (Op::After, &[local, fill]) = (graph.op(view), graph.sources(view)) else { return None };
        let writer = if graph.op(fill) == Op::End { graph.sources(fill)[0] } else { fill };
        let written = match (graph.op(writer), graph.sources(writer)) {
            (Op::Store, _) if writer != fill => writer,
            (Op::TileCopy, &[tile, _]) if writer == fill => tile,
            _ => return None,
        };
        let is_alone =
            graph.sources(written)[0] == local && users[&local].iter().all(|&user| user == view || user == written);
        let is_read = users[&view].iter().all(|&user| matches!(graph.op(user), Op::Load | Op::Tile));
        let is_plain = graph.op(local) == Op::Local && graph.space(local).is_none();
        (is_plain && is_alone && is_read).then_some(Self { view, local, fill, writer })
    }

    /// Its fill into `memory` from element `first` on, with `change` applied to all else. Where `is_needed` is false,
    /// a store reads nothing.
    fn moved(
        &self,
        graph: &mut Graph,
        [memory, first]: [Id; 2],
        change: &[(Id, Id)],
        is_needed: Option<Id>,
    ) -> Option<Id> {
        let mut sources = Sources::from_slice(graph.sources(self.writer));
        for source in &mut sources[1..] {
            *source = substitute(graph, *source, change)?;
        }
        if self.writer == self.fill {
            let start = substitute(graph, graph.sources(sources[0])[1], change)?;
            let start = graph.apply(Op::Add, &[first, start]);
            sources[0] = graph.with_sources(sources[0], &[memory, start, graph.sources(sources[0])[2]]);
            return Some(graph.with_sources(self.writer, &sources));
        }
        let (lanes, zero) = (graph.dtype(sources[2]).lanes(), graph.constant(graph.dtype(sources[2]), 0));
        sources[0] = memory;
        if let Some(is_needed) = is_needed.map(|is_needed| graph.splat(is_needed, lanes)) {
            sources[2] = graph.apply(Op::Where, &[is_needed, sources[2], zero]);
        }
        let store = moved_access(graph, self.writer, &sources, first);
        Some(graph.with_source(self.fill, 0, store))
    }
}

/// The loop while it is rebuilt.
struct Pipeline {
    step: Id,
    /// The range of a loop around it, from each of whose points the pipeline runs on into the next.
    turn: Option<Id>,
    stages: u64,
    engine: Engine,
    /// A free axis, for the loop that skips a batch.
    branch: u32,
    /// What is filled at each step, with the ring of stages that takes its place.
    rings: Vec<(Staged, Id)>,
}

impl Pipeline {
    /// The stage that a step of a turn takes.
    fn stage(&self, graph: &mut Graph, turn: Option<Id>, step: Id) -> Id {
        let earlier = turn.map(|turn| graph.apply_int(Op::Mul, turn, extent(graph, self.step) % self.stages));
        let number = earlier.map_or(step, |earlier| graph.apply(Op::Add, &[earlier, step]));
        graph.apply_int(Op::FloorMod, number, self.stages)
    }

    /// What the loops' ranges are at a step, which may lie in the turn after `turn`, and whether there is such a step.
    fn point(&self, graph: &mut Graph, turn: Option<Id>, step: Id) -> (Vec<(Id, Id)>, Id) {
        let Some((range, turn)) = self.turn.zip(turn) else {
            return (vec![(self.step, step)], graph.apply(Op::Lt, &[step, count(graph, self.step)]));
        };
        let (steps, last) = (extent(graph, self.step), graph.apply_int(Op::Add, count(graph, range), -1));
        let [more, within] = [Op::FloorDiv, Op::FloorMod].map(|op| graph.apply_int(op, step, steps));
        let wanted = graph.apply(Op::Add, &[turn, more]);
        let point = vec![(self.step, within), (range, minimum(graph, wanted, last))];
        (point, graph.apply(Op::Lt, &[wanted, count(graph, range)]))
    }

    /// The batch that fills the stage of a step in every ring, once `earlier` has run.
    fn batch(&self, graph: &mut Graph, turn: Option<Id>, step: Id, earlier: &[Id]) -> Option<Id> {
        let (stage, (point, is_needed)) = (self.stage(graph, turn, step), self.point(graph, turn, step));
        let fill = |(staged, ring): &(Staged, Id)| {
            let place = [after(graph, *ring, earlier), graph.apply_int(Op::Mul, stage, graph.size(staged.local))];
            staged.moved(graph, place, &point, Some(is_needed))
        };
        let fills = self.rings.iter().map(fill).collect::<Option<Sources>>()?;
        if self.engine != Engine::Box || graph.const_bits(step).is_some() {
            return Some(graph.start(self.engine, &fills));
        }
        // Past the last step the batch is empty, since a box outside its matrix takes longer than one inside.
        let (times, fills) = (graph.cast(is_needed, DType::INDEX), graph.apply(Op::Group, &fills));
        let branch = numbered_range(graph, self.branch, AxisKind::Loop, times);
        let fills = graph.end(fills, &[branch]);
        Some(graph.start(self.engine, &[fills]))
    }

    /// What a step waits for, and the fills that it must still start.
    fn head(&self, graph: &mut Graph, ahead: u64, mut earlier: Vec<Id>) -> Option<(Id, Option<Id>)> {
        let has_copies = !earlier.is_empty();
        for step in 0..ahead {
            let (turn, step) = (self.turn.map(|_| graph.index(0)), graph.index(step as i64));
            earlier = vec![self.batch(graph, turn, step, &earlier)?];
        }
        if has_copies && self.engine == Engine::Box {
            let arrived = graph.wait(Engine::Copy, 0, &earlier);
            earlier = vec![graph.apply(Op::Barrier, &[arrived])];
        }
        earlier.extend(self.turn.into_iter().chain([self.step]));
        let later = graph.apply_int(Op::Add, self.step, ahead);
        // The box engine waits for all items by itself. Fills by the items need a barrier, which also frees their stage.
        if self.engine == Engine::Box {
            let fills = self.batch(graph, self.turn, later, &earlier)?;
            return Some((graph.wait(self.engine, ahead, &[fills]), None));
        }
        let arrived = graph.wait(self.engine, ahead - 1, &earlier);
        let ready = graph.apply(Op::Barrier, &[arrived]);
        Some((ready, Some(self.batch(graph, None, later, &[ready])?)))
    }
}

impl Scheduler<'_> {
    /// The innermost serial loop that fills a local at each point, in the kernel that writes a param.
    fn staged_loop(&self, slot: u32) -> Option<Id> {
        let graph = &*self.graph;
        let is_hoisted = |id: Id| graph.op(id) == Op::After && self.is_hoisted(id);
        let hoisted = self.order.iter().find(|&&id| is_hoisted(id) && graph.slot(id) == Some(slot));
        let own =
            graph.postorder_where(hoisted.map_or(self.body, |&after| graph.sources(after)[1]), |id| !is_hoisted(id));
        let is_written = |memory: Id| graph.op(memory) == Op::Param && graph.slot(memory) == Some(slot);
        let is_staged = |step: Id| own.iter().any(|&id| graph.op(id) == Op::Local && graph.sources(id).contains(&step));
        let is_wanted = |&&end: &&Id| match (graph.op(end), graph.sources(end)) {
            (Op::End, &[_, step]) => graph.is_serial(step) && is_staged(step) && self.closers(step).count() == 1,
            _ => false,
        };
        own.iter().find(is_wanted).copied().filter(|_| own.iter().flat_map(|&id| graph.written(id)).any(is_written))
    }

    /// Whether the loop that `end` closes leaves alone all that a fill reads.
    fn can_start_early(&self, staged: &Staged, end: Id) -> bool {
        let (graph, range) = (&*self.graph, self.graph.sources(end)[1]);
        let inside = graph.postorder(end).into_iter().filter(|&id| graph.depends_on(id, range));
        let written: IdSet = inside.flat_map(|id| graph.written(id)).collect();
        let read = graph.postorder_where(staged.fill, |id| graph.op(id) != Op::After || !self.is_hoisted(id));
        let varies = |id: Id| graph.op(id) == Op::Range && id != range && graph.depends_on(id, range);
        read.into_iter().all(|id| id == staged.local || !(written.contains(&id) || varies(id)))
    }

    /// The serial loop around that of `end`, if each of its points, of which there is at least one, runs that once and
    /// for as many steps, and if these boxes can be fetched a point early.
    fn turns_around(&self, end: Id, users: &[Id], boxes: &[Staged]) -> Option<Id> {
        let (graph, step) = (&*self.graph, self.graph.sources(end)[1]);
        let &[.., turn, _] = graph.sources(boxes.first()?.local) else { return None };
        let [outer] = Vec::from_iter(self.closers(turn))[..] else { return None };
        let is_inner = |&range: &Id| range == turn || graph.depends_on(outer, range);
        let fits = (graph.op(outer) == Op::End && graph.sources(outer)[1..] == [turn] && graph.is_serial(turn))
            && (graph.bounds(count(graph, turn)).min() > 0 && fixed_count(graph, step).is_some_and(|steps| steps > 0))
            && (graph.depends_on(end, turn) && graph.open_ranges(end).iter().all(is_inner))
            && users.iter().all(|&user| user == outer || graph.op(user) == Op::After)
            && boxes.iter().all(|staged| staged.writer == staged.fill && self.can_start_early(staged, outer));
        fits.then_some(outer)
    }

    pub(in super::super) fn pipeline_loop(&mut self, slot: u32, stages: u64, ahead: u64) -> Result<Id> {
        let Some(end) = self.staged_loop(slot) else {
            bail!(Schedule, "no serial loop that leads to p{slot} fills a local")
        };
        let (graph, step) = (&*self.graph, self.graph.sources(end)[1]);
        let fits = (1..stages).contains(&ahead) && stages <= 8;
        ensure!(fits, Schedule, "it needs more stages than are ahead, and at most 8");
        let (mut users, inside) = (IdMap::<Sources>::default(), IdSet::from_iter(graph.postorder(end)));
        self.order
            .iter()
            .for_each(|&id| graph.sources(id).iter().for_each(|&source| users.entry(source).or_default().push(id)));
        let is_free = |staged: &Staged| self.can_start_early(staged, end);
        let all: Vec<Staged> = self.order.iter().filter_map(|&view| Staged::of(graph, view, &users)).collect();
        let is_factor =
            |tile: &Id| users[tile].iter().all(|&user| graph.op(user) == Op::Mma && graph.depends_on(user, step));
        let each_step = all.iter().filter(|staged| graph.sources(staged.local).contains(&step) && is_free(staged));
        let once = all.iter().filter(|staged| {
            let is_before = inside.contains(&staged.view) && !graph.depends_on(staged.view, step);
            is_before && staged.writer != staged.fill && users[&staged.view].iter().all(is_factor) && is_free(staged)
        });
        let later =
            all.iter().filter(|staged| !inside.contains(&staged.view) && graph.postorder(staged.fill).contains(&end));
        let [each_step, once, later]: [Vec<Staged>; 3] =
            [each_step.copied().collect(), once.copied().collect(), later.copied().collect()];
        ensure!(!each_step.is_empty(), Schedule, "the loop fills no local from memory that stays the same");
        let turns =
            self.turns_around(end, users.get(&end).map_or(&[], |own| own), &each_step).filter(|_| once.is_empty());
        let turn = turns.map(|turns| graph.sources(turns)[1]);
        let body = graph.sources(end)[0];
        // Products that are all of a step may run on into the next, if no stage that they read is filled there.
        let own = members(graph, body);
        let is_batch = |&id: &Id| members(graph, id).iter().all(|&member| graph.op(member) == Op::Mma);
        let products: Sources = own.iter().copied().filter(is_batch).collect();
        let in_step = |statement: Id| graph.postorder_where(statement, |id| graph.depends_on(id, step));
        let touched = |statement: Id| -> IdSet {
            let storage =
                |id: Id| graph.accesses(id).into_iter().map(move |(at, _)| graph.storage(graph.sources(id)[at]));
            in_step(statement).into_iter().flat_map(storage).collect()
        };
        // So may one batch of them and a statement that has nothing to do with it.
        let has_aside = matches!((&products[..], &own[..]), (&[only], &[first, aside])
            if only == first && touched(only).is_disjoint(&touched(aside)));
        let stores_else = |id: Id| graph.op(id) == Op::Store && all.iter().all(|staged| staged.writer != id);
        let are_apart = match products[..] {
            [first, second] => !in_step(second).contains(&first),
            _ => products.len() == 1,
        };
        let is_lone = are_apart && products == own;
        let overlaps = (is_lone || has_aside)
            && stages > ahead + 1
            && !products.iter().flat_map(|&product| in_step(product)).any(stores_else);

        let has_engine = self.target().has_engine(Engine::Matrix);
        let branch = self.new_range(count(self.graph, step));
        let (branch, graph) = (number(self.graph, branch), &mut *self.graph);
        let shared = |graph: &mut Graph, local: Id, stages: u64| {
            let scope: Sources =
                graph.sources(local).iter().copied().filter(|&range| range != step && Some(range) != turn).collect();
            graph.local_in(Some(Space::Shared), graph.dtype(local), stages * graph.size(local), &scope)
        };
        let are_boxes = each_step.iter().all(|staged| staged.writer == staged.fill);
        let rings = each_step.into_iter().map(|staged| (staged, shared(graph, staged.local, stages))).collect();
        let pipeline =
            Pipeline { step, turn, stages, engine: if are_boxes { Engine::Box } else { Engine::Copy }, branch, rings };
        let (zero, stage) = (graph.index(0), pipeline.stage(graph, turn, step));
        let once: Vec<(Staged, Id)> = once.into_iter().map(|staged| (staged, shared(graph, staged.local, 1))).collect();
        let mut start = || {
            let fills = once.iter().map(|(staged, local)| staged.moved(graph, [*local, zero], &[], None));
            let fills = fills.collect::<Option<Sources>>()?;
            let earlier = Vec::from_iter((!fills.is_empty()).then(|| graph.start(Engine::Copy, &fills)));
            pipeline.head(graph, ahead, earlier)
        };
        let (ready, fills) =
            start().ok_or_else(|| Error::new(ErrorKind::Schedule, "a loop inside a fill reuses its axis"))?;
        // For each view, the memory that stands for it and where in that it starts.
        let mut views = IdMap::<[Id; 2]>::default();
        for (staged, memory) in pipeline.rings.iter().chain(&once) {
            let first = if graph.depends_on(staged.local, step) {
                graph.apply_int(Op::Mul, stage, graph.size(staged.local))
            } else {
                zero
            };
            views.insert(staged.view, [after(graph, *memory, &[ready]), first]);
        }
        // A local that is filled after the loop takes the place of a ring, which is idle by then.
        let holds = |staged: &Staged, ring: Id| {
            (graph.dtype(ring), graph.sources(ring)) == (graph.dtype(staged.local), graph.sources(staged.local))
                && graph.size(ring) >= graph.size(staged.local)
        };
        let reused = (later.iter().filter(|_| turn.is_none()))
            .find_map(|staged| Some((*staged, pipeline.rings.iter().rfind(|ring| holds(staged, ring.1))?.1)));
        let products = if is_lone { Sources::from_slice(&[body]) } else { products };
        let oldest = pipeline
            .rings
            .iter()
            .chain(&once)
            .chain(&reused)
            .map(|(staged, _)| staged.local)
            .chain([step])
            .chain(turn)
            .min();
        let mut finished = None;
        Ok(self.rebuild(oldest.unwrap_or(step), |graph, id, sources| match (graph.op(id), graph.sources(id).first()) {
            (Op::Load | Op::Tile, Some(view)) if views.contains_key(view) => {
                let ([memory, first], mut sources) = (views[view], Sources::from_slice(sources));
                sources[0] = memory;
                if graph.op(id) == Op::Load {
                    return Some(moved_access(graph, id, &sources, first));
                }
                sources[1] = graph.apply(Op::Add, &[first, sources[1]]);
                Some(graph.with_sources(id, &sources))
            }
            (Op::Mma | Op::Group, _) if products.contains(&id) => {
                let product = graph.with_sources(id, sources);
                let product = graph.start(Engine::Matrix, &[product]);
                Some(graph.wait(Engine::Matrix, overlaps.into(), &[product]))
            }
            _ if id == end => {
                // The first product runs while the items start the fills, and that of the step before under an aside.
                // One that needs the items comes after the fills.
                let mut own = members(graph, sources[0]);
                own.rotate_left(usize::from(has_aside && overlaps));
                let first = own.first().filter(|&&first| has_engine && graph.op(first) == Op::Wait);
                let started = first.map(|&wait| graph.sources(wait)[1]);
                let all: Sources = [ready].into_iter().chain(started).chain(fills).chain(own).collect();
                let all = graph.apply(Op::Group, &all);
                let all = graph.end(all, &[step]);
                let all = if turn.is_some() { all } else { graph.wait(pipeline.engine, 0, &[all]) };
                Some(*finished.insert(if overlaps { graph.wait(Engine::Matrix, 0, &[all]) } else { all }))
            }
            _ if Some(id) == turns => {
                let all = graph.with_sources(id, sources);
                Some(graph.wait(pipeline.engine, 0, &[all]))
            }
            _ => {
                let (staged, ring) = reused.filter(|(staged, _)| staged.view == id)?;
                let (fill, is_idle) = (sources[1], graph.apply(Op::Barrier, &[finished?]));
                let writer = if staged.writer == staged.fill { fill } else { graph.sources(fill)[0] };
                let place = [after(graph, ring, &[is_idle]), zero];
                let fill = Staged { fill, writer, ..staged }.moved(graph, place, &[], None)?;
                let is_filled = graph.apply(Op::Barrier, &[fill]);
                views.insert(id, [after(graph, ring, &[is_filled]), zero]);
                None
            }
        }))
    }
}

fn members(graph: &Graph, statement: Id) -> Sources {
    Sources::from_slice(if graph.op(statement) == Op::Group {
        graph.sources(statement)
    } else {
        std::slice::from_ref(&statement)
    })
}
