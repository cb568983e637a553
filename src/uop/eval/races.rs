//! Tells, while the evaluator runs, when a point of a loop reads an element of a param that another point writes.
//!
//! Time advances with each point. Two accesses can run in either order if an open loop whose points are free began
//! before the first, and has moved on to another point since. A read counts once a store that needs it writes.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::error::{Result, bail};
use crate::uop::conflicts::Conflict;
use crate::uop::updates::Update;
use crate::uop::{Graph, Id, IdMap, Nest, Op, StepKind};

/// What is known of a step before any run.
#[derive(Debug, Default)]
struct Facts {
    inputs: SmallVec<[u32; 4]>,
    /// For a loop of an `end`, whether its points may run in any order.
    is_free: Option<bool>,
    /// The innermost `end` around it, and whether that is the only one.
    end: Option<(Id, bool)>,
    /// The slot of the param that it accesses, and whether it writes.
    access: Option<(usize, bool)>,
    /// For a load that a store may accumulate into, that store's slot.
    updated: Option<usize>,
}

/// What a load has read since the innermost `end` around it came to a new point.
#[derive(Debug, Default)]
struct Reads {
    point: u64,
    elements: Vec<usize>,
    uses: u8,
}

#[derive(Debug)]
pub(super) struct Races {
    steps: Vec<Facts>,
    /// For each store that has run, the loads that it needs.
    needs: HashMap<usize, Vec<usize>>,
    /// For each slot its buffer, if that is both read and written.
    watched: Vec<Option<usize>>,
    /// For each buffer and element, the time of a write and of a read.
    times: HashMap<usize, Vec<[u64; 2]>>,
    reads: Vec<Reads>,
    /// When each open loop of an `end` began, when its point did, and whether it is free.
    loops: Vec<(u64, u64, bool)>,
    now: u64,
}

impl Races {
    /// `None` where nothing is stored, and for vector code, which may read lanes that it does not use.
    pub fn new(graph: &Graph, root: Id, nest: &Nest, updates: &[Update]) -> Option<Self> {
        let nodes = || nest.steps().iter().map(|step| step.node());
        if nodes().any(|id| graph.dtype(id).is_vector()) || nodes().all(|id| graph.op(id) != Op::Store) {
            return None;
        }
        let ends = graph.postorder(root).into_iter().filter(|&id| graph.op(id) == Op::End);
        let end_of: IdMap<Id> =
            ends.flat_map(|end| graph.sources(end)[1..].iter().map(move |&range| (range, end))).collect();
        let slot = |access: Id| {
            let memory = graph.storage(graph.sources(access)[0]);
            graph.slot(memory).filter(|_| graph.op(memory) == Op::Param).map(|slot| slot as usize)
        };
        let updated: IdMap<_> = updates.iter().map(|update| (update.load, slot(update.store))).collect();
        let (mut steps, mut open) = (Vec::<Facts>::new(), Vec::<Option<(Id, bool)>>::new());
        let folds = nest.steps().iter().filter(|step| step.kind() == StepKind::Fold);
        for (step, node) in nest.steps().iter().zip(nodes()) {
            let end = open.last().copied().flatten();
            let mut facts = Facts { inputs: step.inputs().into(), end, ..Facts::default() };
            match (step.kind(), graph.op(node)) {
                (StepKind::Open, _) => {
                    let own = end_of.get(&node).copied();
                    facts.is_free = own.map(|own| !graph.sources(own)[1..].iter().any(|&range| graph.is_serial(range)));
                    open.push(own.map(|own| (own, end.is_none_or(|outer| outer == (own, true)))).or(end));
                }
                (StepKind::Close, _) => drop(open.pop()),
                (StepKind::Compute, op @ (Op::Load | Op::Store)) => {
                    facts.access = slot(node).map(|slot| (slot, op == Op::Store));
                    facts.updated = updated.get(&node).copied().flatten();
                }
                _ => {}
            }
            steps.push(facts);
        }
        folds.for_each(|fold| steps[fold.inputs()[0] as usize].inputs.push(fold.inputs()[1]));
        let (needs, times) = Default::default();
        Some(Self { steps, needs, watched: Vec::new(), times, reads: Vec::new(), loops: Vec::new(), now: 0 })
    }

    /// Starts a run with these buffers in the slots, and returns whether there is anything to watch.
    pub fn start(&mut self, slots: &[usize]) -> bool {
        let mut uses: HashMap<usize, [bool; 2]> = HashMap::new();
        for Facts { access, updated, .. } in &mut self.steps {
            let Some((buffer, writes)) = access.and_then(|(slot, writes)| Some((*slots.get(slot)?, writes))) else {
                continue;
            };
            uses.entry(buffer).or_default()[usize::from(writes)] |=
                updated.and_then(|slot| slots.get(slot)) != Some(&buffer);
        }
        self.watched = slots.iter().map(|buffer| (uses.get(buffer) == Some(&[true; 2])).then_some(*buffer)).collect();
        (self.times, self.now) = (HashMap::new(), 0);
        self.loops.clear();
        self.reads.clear();
        let is_watching = self.watched.iter().any(Option::is_some);
        self.reads.resize_with(if is_watching { self.steps.len() } else { 0 }, Reads::default);
        is_watching
    }

    /// The loop that this step opens comes to its first point, or to a later one.
    pub fn enter(&mut self, open: usize, is_first: bool) {
        let Some(is_free) = self.steps[open].is_free else { return };
        self.now += 1;
        let began = if is_first { None } else { self.loops.pop() }.map_or(self.now, |(began, ..)| began);
        self.loops.push((began, self.now, is_free));
    }

    pub fn leave(&mut self, open: usize) {
        self.loops.pop_if(|_| self.steps[open].is_free.is_some());
    }

    fn buffer(&self, slot: usize) -> Option<usize> {
        *self.watched.get(slot)?
    }

    /// A load or a store has run, and has touched this element unless it is gated off.
    pub fn touch(&mut self, step: usize, element: Option<usize>) -> Result<()> {
        let Facts { access, updated, end, .. } = self.steps[step];
        if let Some((slot, false)) = access {
            let (point, is_update) =
                (self.loops.last().map_or(0, |open| open.1), updated.map(|slot| self.buffer(slot)));
            if self.buffer(slot).is_some() && is_update != Some(self.buffer(slot)) {
                let reads = &mut self.reads[step];
                if reads.point != point {
                    reads.elements.clear();
                    (reads.point, reads.uses) = (point, 0);
                }
                reads.elements.extend(element);
            }
            return Ok(());
        }
        let Some(((slot, _), element)) = access.zip(element) else { return Ok(()) };
        let needed = self.needs.remove(&step).unwrap_or_else(|| self.loads_under(step));
        for &load in &needed {
            // What is hoisted out of a loop is still read by each of its points, unless it belongs to an outer loop.
            let own = self.steps[load].end;
            let is_each_point = own == end || (own.is_none() && end.is_some_and(|(_, is_outermost)| is_outermost));
            let mut reads = std::mem::take(&mut self.reads[load]);
            if reads.uses < 1 + u8::from(is_each_point) {
                let slot = self.steps[load].access.map_or(0, |(slot, _)| slot);
                let time = if is_each_point { self.now } else { reads.point };
                reads.elements.iter().try_for_each(|&element| self.note(slot, element, false, time))?;
                reads.uses += 1;
            }
            self.reads[load] = reads;
        }
        self.needs.insert(step, needed);
        self.note(slot, element, true, self.now)
    }

    fn loads_under(&self, store: usize) -> Vec<usize> {
        let (mut seen, mut stack, mut loads) = (hashbrown::HashSet::new(), vec![store], Vec::new());
        while let Some(step) = stack.pop() {
            loads.extend(matches!(self.steps[step].access, Some((_, false))).then_some(step));
            stack.extend(
                self.steps[step].inputs.iter().map(|&input| input as usize).filter(|&input| seen.insert(input)),
            );
        }
        loads
    }

    fn note(&mut self, slot: usize, element: usize, writes: bool, time: u64) -> Result<()> {
        let Some(buffer) = self.buffer(slot) else { return Ok(()) };
        let times = self.times.entry(buffer).or_default();
        times.resize(times.len().max(element + 1), [0; 2]);
        let is_unordered =
            |time: u64| self.loops.iter().any(|&(began, point, is_free)| is_free && (began..point).contains(&time));
        let (own, other) = (usize::from(!writes), usize::from(writes));
        if is_unordered(times[element][other]) {
            bail!(Invalid, "{}", Conflict::cause(format_args!("the buffer in slot {slot}"), element));
        }
        if !is_unordered(times[element][own]) {
            times[element][own] = time;
        }
        Ok(())
    }
}
