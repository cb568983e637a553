//! Runs two nodes on the same random inputs, and says how their results differ.

use std::sync::Arc;

use super::sample::{Random, lanes_of, magnitude, show_lanes, tolerance, ulp_distance};
use crate::error::{Result, ensure};
use crate::uop::eval::Evaluator;
use crate::uop::{Arg, DType, Graph, Id, IdMap, IdSet, Op, Scalar, Sources, VarDecl, scalar};

/// Params that are only read are folded onto this many elements: a prime, so that no stride hides a wrong index.
const FOLDED_SIZE: u64 = 251;

/// How close two floats must be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Closeness {
    /// On any input, NaN and signed zeros included.
    Ulp(u64),
    /// By the norm of the error, on standard normal inputs.
    Norm,
    /// The same, but a result that was no real number may become anything.
    Reals,
}

/// The lanes that evaluating the node computes, at most.
pub(crate) fn work(graph: &Graph, root: Id) -> u64 {
    let outer = graph.open_ranges(root);
    let points = |id: Id| {
        let ranges = graph.open_ranges(id).iter().filter(|range| !outer.contains(range));
        let sides = |at: usize| graph.layout(graph.sources(id)[at]).map_or([1; 2], |layout| layout.sides());
        let each = match graph.op(id) {
            Op::TileCopy => sides(0)[0] * sides(0)[1],
            Op::Mma => sides(0)[0] * sides(0)[1] * sides(1)[1],
            _ => graph.dtype(id).lanes().into(),
        };
        ranges.fold(each, |points: u64, &range| points.saturating_mul(graph.bounds(range).max() as u64 + 1))
    };
    graph.postorder(root).into_iter().map(points).fold(0, u64::saturating_add)
}

/// Two nodes that stand alone: the ranges that were open in them are variables.
pub(crate) struct Pair {
    graph: Graph,
    roots: [Id; 2],
    /// Whether those variables lie within their ranges' counts.
    in_loops: Id,
    /// What each variable is called in messages.
    vars: Vec<(Id, String)>,
    /// The same for each load that has one value.
    loads: Vec<(Id, String)>,
    params: Vec<Id>,
    /// The integer constants of both nodes.
    numbers: Vec<i128>,
    /// What each param that either node writes is called in messages.
    written: Vec<(Id, String)>,
    ulp_is_loose: bool,
    zeros_are_alike: bool,
    tolerance: f64,
    /// Of the terms, where the first node is a sum of floats.
    squares: Option<Id>,
}

fn sum_of_squares(graph: &mut Graph, sum: Id) -> Option<Id> {
    let sources = Sources::from_slice(graph.sources(sum));
    (graph.is_sum(sum) && graph.dtype(sum).is_float()).then(|| {
        let term = graph.cast(sources[0], DType::F64);
        let square = graph.apply(Op::Mul, &[term, term]);
        graph.reduce(Op::Add, square, &sources[1..])
    })
}

/// The locals whose contents are a result of the node: the one that it is, or those that it stores to as a statement.
fn result_locals(graph: &Graph, root: Id) -> Vec<Id> {
    let statements = graph.postorder_where(root, |id| graph.op(id).is_statement());
    let stores = statements.into_iter().filter(|&id| graph.op(id) == Op::Store).map(|id| graph.sources(id)[0]);
    let memories = stores.chain(graph.op(root).is_memory().then_some(root)).map(|memory| graph.storage(memory));
    let outlives = |local: Id| graph.open_ranges(local).iter().all(|&range| graph.depends_on(root, range));
    memories.filter(|&id| graph.op(id) == Op::Local && outlives(id)).collect()
}

impl Pair {
    /// `None` where a buffer that is written has more than `most_elements`, or the nodes are two different memories.
    pub fn new(from: &Graph, roots: [Id; 2], most_elements: u64) -> Result<Option<Self>> {
        let mut order = roots.map(|root| from.postorder(root)).concat();
        order.sort_unstable();
        order.dedup();
        if from.op(roots[0]).is_memory() && from.storage(roots[0]) != from.storage(roots[1]) {
            return Ok(None);
        }
        // These become params, so that they start with random contents and are compared afterwards.
        let locals = result_locals(from, roots[0]);
        let is_param = |id: &Id| from.op(*id) == Op::Param || locals.contains(id);
        let stored = order.iter().filter(|&&id| from.op(id) == Op::Store).map(|&id| from.storage(from.sources(id)[0]));
        let stored: IdSet = stored.filter(is_param).collect();
        // One store meets no other, so its buffer can be folded too.
        let is_lone_store = roots.iter().all(|&root| from.op(root) == Op::Store);
        if !is_lone_store && stored.iter().any(|&param| from.size(param) > most_elements) {
            return Ok(None);
        }
        let is_folded =
            |id: Id| is_param(&id) && from.size(id) > FOLDED_SIZE && (is_lone_store || !stored.contains(&id));
        let is_open = |id: Id| roots.iter().any(|&root| from.depends_on(root, id));
        let mut graph = Graph::new();
        let (mut new, mut in_loops, mut vars, mut params) =
            (IdMap::default(), graph.boolean(true), Vec::new(), Vec::new());
        for &id in &order {
            let (op, dtype, old) = (from.op(id), from.dtype(id), from.sources(id));
            let is_listed = |source: Id| op.lists_ranges() && from.op(source) == Op::Range && is_open(source);
            let mut sources: Sources =
                old.iter().filter(|&&source| !is_listed(source)).map(|source| new[source]).collect();
            let node = match op {
                Op::Range if is_open(id) => {
                    let decl = VarDecl::new(format!("range {id:?}"), Some((0, from.bounds(id).max() as i64)));
                    let var = graph.node(Op::Var, dtype, &[], Arg::Var(Arc::new(decl)));
                    let inside = graph.apply(Op::Lt, &[var, sources[0]]);
                    in_loops = graph.apply(Op::And, &[in_loops, inside]);
                    var
                }
                _ if is_param(&id) => {
                    let size = if is_folded(id) { FOLDED_SIZE } else { from.size(id) };
                    params.push(graph.param(dtype, params.len() as u32, size));
                    params[params.len() - 1]
                }
                _ => {
                    if matches!(op, Op::Load | Op::Store) && is_folded(from.storage(old[0])) {
                        let lanes = from.dtype(if op == Op::Load { id } else { old[2] }).lanes();
                        sources[1] = fold_index(&mut graph, sources[1], lanes, from.size(old[0]));
                    }
                    graph.node(op, dtype, &sources, from.arg(id).clone())
                }
            };
            vars.extend((graph.op(node) == Op::Var).then(|| (node, from.brief(id).to_string())));
            new.insert(id, node);
        }
        graph.take_error()?;
        let loads = order.iter().filter(|id| from.op(**id) == Op::Load && graph.open_ranges(new[*id]).is_empty());
        let loads = loads.take(4).map(|id| (new[id], from.brief(*id).to_string())).collect();
        let has_float = |ops: &[Op]| order.iter().any(|&id| ops.contains(&from.op(id)) && from.dtype(id).is_float());
        let folds_max = order.iter().any(|&id| from.fold_op(id) == Some(Op::Max));
        // A value that stops reading what a stage has filled no longer needs that stage.
        let is_value = !from.op(roots[0]).is_statement() && !from.op(roots[0]).is_memory();
        let kept: IdSet = from.postorder(roots[1]).into_iter().flat_map(|id| from.written(id)).collect();
        let squares = sum_of_squares(&mut graph, new[&roots[0]]);
        let written = |&id: &Id| {
            let kind = if from.op(id) == Op::Param { "p" } else { "local " };
            (stored.contains(&id) && (!is_value || kept.contains(&id)))
                .then(|| (new[&id], format!("{kind}{}", from.slot(id).unwrap_or(0))))
        };
        Ok(Some(Self {
            roots: roots.map(|root| new[&root]),
            written: order.iter().filter_map(written).collect(),
            ulp_is_loose: has_float(&[Op::Reduce, Op::Across]),
            zeros_are_alike: has_float(&[Op::Max]) || folds_max,
            tolerance: order.iter().map(|&id| tolerance(from.dtype(id).scalar())).fold(0.0, f64::max),
            squares,
            numbers: order.iter().filter_map(|&id| from.const_int(id)).collect(),
            graph,
            in_loops,
            vars,
            loads,
            params,
        }))
    }

    /// The first of some random inputs on which the second node differs from the first. It is an error if none of
    /// them gives anything to compare.
    pub fn difference(&self, closeness: Closeness, samples: usize, random: &mut Random) -> Result<Option<String>> {
        let graph = &self.graph;
        let mut evaluators = [Evaluator::new(graph, self.roots[0])?, Evaluator::new(graph, self.roots[1])?];
        let mut in_loops = Evaluator::new(graph, self.in_loops)?;
        let mut squares = self.squares.map(|squares| Evaluator::new(graph, squares)).transpose()?;
        let (slots, mut has_compared) = (Vec::from_iter(0..self.params.len()), false);
        for sample in 0..samples {
            // Reductions may run in any order, which edge values would make plain.
            let is_exact = matches!(closeness, Closeness::Ulp(_)) && !self.ulp_is_loose;
            let mut lane = |random: &mut Random, kind: Scalar| match sample % 4 != 1 && (is_exact || !kind.is_float()) {
                true => random.edge(kind),
                false if sample % 8 == 1 => magnitude(kind, random.ordinary(kind)),
                false => random.ordinary(kind),
            };
            let values: IdMap<Vec<u64>> =
                self.vars.iter().map(|&(var, _)| (var, self.var_lanes(var, random, &mut lane))).collect();
            let value = |var: Id| values.get(&var).cloned();
            let mut memory = vec![Vec::new(); slots.len()];
            for &param in &self.params {
                let kind = graph.dtype(param).scalar();
                let bytes = (0..graph.size(param))
                    .flat_map(|_| lane(random, kind).to_le_bytes().into_iter().take(kind.bytes()));
                memory[graph.slot(param).unwrap_or(0) as usize] = bytes.collect();
            }
            let run = |evaluator: &mut Evaluator| {
                let mut memory = memory.clone();
                let mut buffers: Vec<&mut [u8]> = memory.iter_mut().map(Vec::as_mut_slice).collect();
                evaluator.run(&mut buffers, &slots, value).map(<[u64]>::to_vec).map(|lanes| (lanes, memory))
            };
            if run(&mut in_loops)?.0 == [0] {
                continue;
            }
            let want = run(&mut evaluators[0])?;
            let got = match run(&mut evaluators[1]) {
                Ok(got) => got,
                Err(error) => return Ok(Some(format!("it now fails: {error}"))),
            };
            let squares = squares.as_mut().map(run).transpose()?.map_or(Vec::new(), |(lanes, _)| lanes);
            let judge = Judge {
                ulp: if let (Closeness::Ulp(ulp), true) = (closeness, is_exact) { Some(ulp) } else { None },
                zeros_are_alike: self.zeros_are_alike,
                only_reals: closeness == Closeness::Reals,
                tolerance: self.tolerance,
                input_norm: squares.iter().map(|&lane| f64::from_bits(lane)).sum::<f64>().sqrt().max(1.0),
            };
            let kind = graph.dtype(self.roots[0]).scalar();
            has_compared |=
                is_exact || want.0.is_empty() || want.0.iter().any(|&lane| scalar::to_float(kind, lane).is_finite());
            let mut found = judge
                .worst(kind, &want.0, &got.0)
                .map(|_| format!("{} became {}", show_lanes(kind, &want.0), show_lanes(kind, &got.0)));
            for (param, name) in &self.written {
                let (slot, kind) = (graph.slot(*param).unwrap_or(0) as usize, graph.dtype(*param).scalar());
                found = found
                    .or_else(|| Some(format!("{name}{}", judge.compare_bytes(kind, &want.1[slot], &got.1[slot])?)));
            }
            if let Some(found) = found {
                let inputs = self
                    .vars
                    .iter()
                    .map(|(var, name)| format!("{name} = {}", show_lanes(graph.dtype(*var).scalar(), &values[var])));
                let mut inputs: Vec<String> = inputs.take(8).collect();
                for (load, name) in &self.loads {
                    let lanes = run(&mut Evaluator::new(graph, *load)?)?.0;
                    inputs.push(format!("{name} = {}", show_lanes(graph.dtype(*load).scalar(), &lanes)));
                }
                return Ok(Some(if inputs.is_empty() { found } else { format!("{found}, at {}", inputs.join(", ")) }));
            }
        }
        ensure!(has_compared, Unsupported, "no input gave anything to compare");
        Ok(None)
    }

    fn var_lanes(&self, var: Id, random: &mut Random, lane: &mut impl FnMut(&mut Random, Scalar) -> u64) -> Vec<u64> {
        let (dtype, bounds) = (self.graph.dtype(var), self.graph.bounds(var));
        let has_range = matches!(self.graph.arg(var), Arg::Var(decl) if decl.range.is_some());
        let mut next = || {
            // A gate may turn at one point of a long loop, and one of the constants says where.
            if has_range && !self.numbers.is_empty() && random.below(4) == 0 {
                let near = self.numbers[random.below(self.numbers.len())] + random.below(3) as i128 - 1;
                scalar::from_int(dtype.scalar(), near.clamp(bounds.min(), bounds.max()))
            } else if has_range {
                scalar::from_int(dtype.scalar(), random.within(bounds))
            } else {
                lane(random, dtype.scalar())
            }
        };
        (0..dtype.lanes()).map(|_| next()).collect()
    }
}

/// An index for each lane, which is inside the folded buffer just where the old one was inside the whole.
fn fold_index(graph: &mut Graph, index: Id, lanes: u16, size: u64) -> Id {
    let mut each = graph.splat(index, lanes);
    if each != index {
        let steps = graph.node(Op::Iota, DType::INDEX.with_lanes(lanes), &[], Arg::None);
        each = graph.apply(Op::Add, &[each, steps]);
    }
    let (whole, folded) = (graph.apply_int(Op::FloorDiv, each, size), graph.apply_int(Op::FloorMod, each, FOLDED_SIZE));
    let (inside, outside) = (graph.apply_int(Op::Eq, whole, 0), graph.int(graph.dtype(each), -1));
    graph.apply(Op::Where, &[inside, folded, outside])
}

/// Decides whether two results are the same.
pub(crate) struct Judge {
    /// Without one, floats are judged by `tolerance`.
    pub ulp: Option<u64>,
    pub zeros_are_alike: bool,
    pub only_reals: bool,
    pub tolerance: f64,
    /// The norm of the terms that the results are sums of, or else 1.
    pub input_norm: f64,
}

impl Judge {
    /// The position of the lane that is most at fault, if they differ.
    fn worst(&self, kind: Scalar, want: &[u64], got: &[u64]) -> Option<usize> {
        let floats = |at: usize| [want[at], got[at]].map(|lane| scalar::to_float(kind, lane));
        let by_norm = kind.is_float() && self.ulp.is_none();
        let differs = |&at: &usize| match floats(at) {
            [a, _] if self.only_reals && !a.is_finite() => false,
            [a, b]
                if kind.is_float() && (by_norm && a.is_finite() && b.is_finite() || self.zeros_are_alike && a == b) =>
            {
                false
            }
            _ => ulp_distance(kind, want[at], got[at]) > self.ulp.unwrap_or(0).min(u64::MAX - 1),
        };
        (0..want.len()).find(differs).or_else(|| {
            let finite = (0..want.len()).filter(|&at| by_norm && floats(at)[0].is_finite());
            let error = |at: usize| (floats(at)[0] - floats(at)[1]).abs();
            let (errors, norm) = finite.clone().fold((0.0, 0.0), |(errors, norm): (f64, f64), at| {
                (errors.hypot(error(at)), norm.hypot(floats(at)[0]))
            });
            // A lone value may be small by cancellation, and is then measured against its inputs.
            let scale = if want.len() < 64 { norm.max(self.input_norm) } else { norm };
            finite.max_by(|&a, &b| error(a).total_cmp(&error(b))).filter(|_| errors > self.tolerance * scale)
        })
    }

    /// `[INDEX]: WANT became GOT`, if two buffers differ.
    pub fn compare_bytes(&self, kind: Scalar, want: &[u8], got: &[u8]) -> Option<String> {
        let [want, got] = [want, got].map(|bytes| lanes_of(kind, bytes));
        let at = self.worst(kind, &want, &got)?;
        Some(format!("[{at}]: {} became {}", show_lanes(kind, &want[at..=at]), show_lanes(kind, &got[at..=at])))
    }
}
