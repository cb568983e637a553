//! Memory in SMT: each param is an array of any size, and a store is a write to it under a condition.
//!
//! Reads are unfolded over the writes, and reads of what was there before are equal where their indices are.

use std::time::Duration;

use super::bit_vectors::constant;
use super::problem::{Lane, Problem, Theory, parse_value};
use super::solver::{Answer, Solver};
use crate::rewrite::instance::Instance;
use crate::rewrite::sample::exactly;
use crate::uop::{Graph, Id, IdMap, Op, Scalar, limits};

const INDEX: &str = "(_ BitVec 64)";
/// The most elements of a param in a counterexample, tried in turn.
const SHOWN_SIZES: [u64; 3] = [16, 4096, 1 << 22];

#[derive(Clone)]
struct Write {
    param: Id,
    when: String,
    index: String,
    value: Lane,
}

/// Which contents of a param are meant. Statements may have run since those that a load sees.
#[derive(Clone, Copy, PartialEq)]
enum Time {
    Loads,
    Stores,
}

#[derive(Default)]
pub(super) struct Arrays {
    pub sizes: IdMap<String>,
    /// What each statement writes, and what has been written to each memory, in order.
    writes: IdMap<Vec<Write>>,
    reads: Vec<(Id, Time, String, Lane)>,
    /// For each lane of each access, that it is inside its memory if its gate holds.
    guards: Vec<String>,
}

impl Arrays {
    /// An instruction writes what its meaning does.
    pub fn stand_for(&mut self, instruction: Id, meaning: Id) {
        if let Some(writes) = self.writes.get(&meaning).cloned() {
            self.writes.insert(instruction, writes);
        }
    }
}

/// A node with no variables, and the elements that its params hold: a slot, an index and a lane.
pub(super) type Concrete = (Graph, Id, Vec<(u32, u64, u64)>);

/// Whether the order of all its loads and stores follows from the sources of each.
pub(super) fn has_plain_order(graph: &Graph, root: Id) -> bool {
    let nodes = graph.postorder(root);
    let listed = |id: Id| nodes.iter().flat_map(|&user| graph.sources(user)).filter(|&&source| source == id).count();
    let afters: Vec<Id> = nodes.iter().copied().filter(|&id| graph.op(id) == Op::After).collect();
    let runs_once = nodes.iter().all(|&id| !graph.op(id).is_statement() || listed(id) <= 1);
    match afters[..] {
        [] => runs_once,
        [after] if !graph.op(root).is_statement() => {
            let outside = graph.postorder_where(root, |id| id != after);
            runs_once && outside.iter().all(|&id| graph.op(id) != Op::Param)
        }
        _ => false,
    }
}

impl Problem {
    /// The lanes of a load. Memory and statements have none.
    pub(super) fn memory_node(&mut self, graph: &Graph, id: Id, lanes: &[&[Lane]]) -> Option<Vec<Lane>> {
        let (op, sources) = (graph.op(id), graph.sources(id));
        (self.theory == Theory::BitVectors).then_some(())?;
        let mut writes = Vec::new();
        match op {
            Op::Param => {
                let size = self.declare(INDEX);
                self.assume(&format!("(bvule {size} {})", constant(limits::ELEMENTS.into(), 64)));
                self.arrays.sizes.insert(id, size);
            }
            Op::After | Op::Group => {
                for source in sources {
                    writes.extend_from_slice(self.arrays.writes.get(source)?);
                }
            }
            _ => {
                let (param, is_load) = (graph.storage(sources[0]), op == Op::Load);
                let (count, gate) = if is_load {
                    (graph.dtype(id).lanes().into(), lanes.get(2))
                } else {
                    (lanes[2].len(), lanes.get(3))
                };
                let mut loaded = Vec::new();
                for lane in 0..count {
                    let index = match lanes[1] {
                        [first] => format!("(bvadd {} {})", first.term, constant(lane as i128, 64)),
                        each => each[lane].term.clone(),
                    };
                    let gate = gate.map_or("true", |gate| &gate[lane % gate.len()].term);
                    let when = format!("(and {gate} (bvult {index} {}))", self.arrays.sizes.get(&param)?);
                    self.arrays.guards.push(format!("(= {gate} {when})"));
                    if is_load {
                        let kind = graph.dtype(param).scalar();
                        let (there, zero) =
                            (self.read(graph, param, sources[0], Time::Loads, &index)?, self.constant(kind, 0)?);
                        loaded.push(self.lane(Op::Where, kind, kind, &[&when.into(), &there, &zero])?);
                    } else {
                        writes.push(Write { param, when, index, value: lanes[2][lane].clone() });
                    }
                }
                if is_load {
                    return Some(loaded);
                }
            }
        }
        self.arrays.writes.insert(id, writes);
        Some(Vec::new())
    }

    /// Assumes that the accesses so far are guarded.
    pub(super) fn assume_guards(&mut self) {
        std::mem::take(&mut self.arrays.guards).iter().for_each(|guard| self.assume(guard));
    }

    /// An element of a param, once the writes of a memory or a statement are done.
    fn read(&mut self, graph: &Graph, param: Id, writer: Id, time: Time, index: &str) -> Option<Lane> {
        let kind = graph.dtype(param).scalar();
        let mut lane = self.unknown(kind);
        let bits = |lane: &Lane| lane.bits.clone().unwrap_or_else(|| lane.term.clone());
        for (.., other, known) in self.arrays.reads.clone().iter().filter(|read| (read.0, read.1) == (param, time)) {
            self.assume(&format!("(=> (= {index} {other}) (= {} {}))", bits(&lane), bits(known)));
        }
        self.arrays.reads.push((param, time, index.into(), lane.clone()));
        for write in self.arrays.writes.get(&writer)?.clone().iter().filter(|write| write.param == param) {
            let hits = format!("(and {} (= {index} {}))", write.when, write.index);
            lane = self.lane(Op::Where, kind, kind, &[&hits.into(), &write.value, &lane])?;
        }
        Some(lane)
    }

    /// What can be seen of a memory or a statement: one element, anywhere, of each param that it may change.
    pub(super) fn seen(&mut self, instance: &Instance, node: Id) -> Option<Vec<(Scalar, Lane)>> {
        let (graph, index) = (&instance.graph, self.once("any element".into(), |problem| problem.declare(INDEX)));
        let (own, is_memory) = ([graph.storage(instance.root)], graph.op(node).is_memory());
        (!is_memory || graph.storage(node) == own[0]).then_some(())?;
        let (params, time) = if is_memory { (&own[..], Time::Loads) } else { (&instance.params[..], Time::Stores) };
        let element = |&param: &Id| Some((graph.dtype(param).scalar(), self.read(graph, param, node, time, &index)?));
        params.iter().map(element).collect()
    }

    /// A solution with constants for leaves and with small params, if there is one.
    pub(super) fn concrete(&mut self, instance: &Instance, solver: &mut Solver, timeout: Duration) -> Option<Concrete> {
        self.constants.clone().values().for_each(|is_const| self.assume(is_const));
        let whole = self.script.clone();
        SHOWN_SIZES.into_iter().find(|&most| {
            self.script.clone_from(&whole);
            for size in self.arrays.sizes.clone().values() {
                self.assume(&format!("(bvule {size} {})", constant(most.into(), 64)));
            }
            self.solve(solver, timeout) == Answer::Sat
        })?;
        let (mut graph, mut pairs) = (instance.graph.clone(), Vec::new());
        for (leaf, input) in instance.leaves.iter().zip(self.model(instance, solver)?) {
            pairs.push((leaf.var, exactly(&mut graph, instance.graph.dtype(leaf.var), &input.lanes)));
        }
        let mut value = |term: &str, kind| parse_value(kind, &solver.value(term)?);
        for &param in &instance.params {
            let size = value(self.arrays.sizes.get(&param)?, Scalar::U64)?;
            pairs.push((param, graph.param(graph.dtype(param), graph.slot(param)?, size)));
        }
        let mut contents = Vec::new();
        for time in [Time::Stores, Time::Loads] {
            for (param, _, index, lane) in self.arrays.reads.iter().filter(|read| read.1 == time) {
                let lane = value(lane.bits.as_ref().unwrap_or(&lane.term), graph.dtype(*param).scalar())?;
                contents.push((graph.slot(*param)?, value(index, Scalar::U64)?, lane));
            }
        }
        let root = graph.replace(instance.root, &pairs);
        Some((graph, root, contents))
    }
}
