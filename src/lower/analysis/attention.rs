//! Finds attention in a fused kernel: a softmax between two products.

use super::{
    Contraction, Linear, Masked, closed, count, fixed_count, is_uniform, nodes_under, outer_reductions, points,
    reads_memory,
};
use crate::lower::loops::substitute;
use crate::uop::{Bounds, DType, Graph, Id, IdMap, Op, Sources};

/// `sum(exp2(slope * (score - max(score))) * value) * factors` over the keys, where a score is made of a sum of products.
pub(crate) struct Attention {
    /// The nest's store with its stages written out, in terms of `sum` and what else is listed here.
    pub store: Id,
    pub sum: Id,
    pub factors: Sources,
    pub maxima: Sources,
    pub totals: Sources,
    pub slope: f64,
    /// What the program's scores are to `score`, which leaves out a constant factor.
    pub scale: f64,
    pub score: Id,
    pub dot: Id,
    pub key: Id,
    /// The query, the key and the value.
    pub operands: [Id; 3],
    pub queries: Sources,
    pub batch: Sources,
    pub depth: Sources,
}

pub(super) fn without_casts(graph: &Graph, mut value: Id) -> Id {
    while graph.op(value) == Op::Cast && graph.dtype(graph.sources(value)[0]).is_float() {
        value = graph.sources(value)[0];
    }
    value
}

/// The value under all casts and all factors that do not vary with the range, and those factors.
fn without_factors(graph: &Graph, mut value: Id, range: Id) -> (Id, Sources) {
    let mut factors = Sources::new();
    loop {
        value = without_casts(graph, value);
        match (graph.op(value), graph.sources(value)) {
            (Op::Mul, &[a, b]) if !graph.depends_on(a, range) || !graph.depends_on(b, range) => {
                let (varying, factor) = if graph.depends_on(a, range) { (a, b) } else { (b, a) };
                factors.push(factor);
                value = varying;
            }
            _ => return (value, factors),
        }
    }
}

fn is_point_of(graph: &Graph, index: Id, range: Id) -> bool {
    (graph.op(index) == Op::Range && count(graph, index) == count(graph, range))
        || fixed_count(graph, range).is_some_and(|count| graph.bounds(index).within(Bounds::new(0, (count - 1).into())))
}

/// The store with each load of a stage replaced by what the stage computes there.
fn written_out(graph: &mut Graph, store: Id) -> Option<Id> {
    let mut new = IdMap::<Id>::default();
    for id in graph.postorder(store) {
        let sources: Sources = graph.sources(id).iter().map(|source| new[source]).collect();
        let node = if graph.op(id) == Op::Load && graph.op(graph.storage(sources[0])) == Op::Local {
            let (&[_, index], fill) = (&sources[..], *graph.sources(sources[0]).get(1)?) else { return None };
            let &[_, position, value] = graph.sources(graph.sources(fill)[0]) else { return None };
            match closed(graph, fill)[..] {
                [] if index == position => value,
                [own] if own == position && is_point_of(graph, index, own) => {
                    substitute(graph, value, &[(own, index)])?
                }
                _ => return None,
            }
        } else {
            graph.with_sources(id, &sources)
        };
        new.insert(id, node);
    }
    Some(new[&store])
}

/// Whether a reduction folds `value` in this way over a range like `key`, casts aside.
fn folds(graph: &mut Graph, reduce: Id, fold: Op, value: Id, key: Id) -> bool {
    let (&[term, range], true) =
        (graph.sources(reduce), graph.op(reduce) == Op::Reduce && graph.fold_op(reduce) == Some(fold))
    else {
        return false;
    };
    count(graph, range) == count(graph, key)
        && substitute(graph, term, &[(range, key)])
            .is_some_and(|term| without_casts(graph, term) == without_casts(graph, value))
}

/// The two factors that a reduction sums; only the second varies with the range.
fn factors_along(graph: &Graph, reduce: Id, range: Id) -> Option<[Id; 2]> {
    let mut factors = Contraction::of(graph, reduce).filter(|found| found.mask.is_none())?.factors;
    factors.sort_by_key(|&factor| graph.depends_on(factor, range));
    (!graph.depends_on(factors[0], range)).then_some(factors)
}

/// The rows that pick other `operands`, and those that share them. Where a score compares the keys with one long range
/// of those, as a causal mask does, only that one counts as queries. A block of them then sees a run of the keys.
pub(super) fn batch_and_queries(
    graph: &Graph,
    rows: &[Id],
    operands: &[Id],
    score: Id,
    keys: &[Id],
) -> (Sources, Sources) {
    const LONG: u64 = 64;
    let shares = |row: Id| operands.iter().all(|&operand| !graph.depends_on(operand, row));
    let is_test = |&id: &Id| {
        graph.op(id) == Op::Lt && keys.iter().any(|&key| graph.depends_on(id, key)) && !reads_memory(graph, id)
    };
    let tests: Sources = nodes_under(graph, score).into_iter().filter(is_test).collect();
    let is_compared = |&row: &Id| shares(row) && tests.iter().any(|&test| graph.depends_on(test, row));
    match rows.iter().copied().filter(is_compared).collect::<Sources>()[..] {
        [query] if points(graph, &[query]) >= LONG => rows.iter().copied().partition(|&row| row != query),
        _ => rows.iter().copied().partition(|&row| !shares(row)),
    }
}

impl Attention {
    pub fn keys(&self, graph: &Graph) -> u64 {
        points(graph, &[self.key])
    }

    /// `rows` are the ranges that the store's stages are redone for, and `columns` the others.
    pub fn of(graph: &mut Graph, store: Id, rows: &[Id], columns: &[Id]) -> Option<Self> {
        let (&column, store) = (columns.last()?, written_out(graph, store)?);
        let sum = outer_reductions(graph, store).into_iter().find(|&reduce| graph.depends_on(reduce, column))?;
        let ([weight, value], &[_, key]) = (factors_along(graph, sum, column)?, graph.sources(sum)) else {
            return None;
        };
        let (power, factors) = without_factors(graph, weight, key);
        let (difference, slopes) =
            without_factors(graph, *graph.sources(power).first().filter(|_| graph.op(power) == Op::Exp2)?, key);
        let slope = slopes
            .iter()
            .map(|&slope| graph.const_float(slope))
            .product::<Option<f64>>()
            .filter(|slope| (1e-6..1e6).contains(slope))?;
        let (Op::Sub, &[score, maximum]) = (graph.op(difference), graph.sources(difference)) else { return None };
        let &[dot] = &outer_reductions(graph, score)[..] else { return None };
        let [query, keys] = factors_along(graph, dot, key)?;
        let operands = [query, keys, value];
        let (mut maxima, mut totals) = (Sources::new(), Sources::new());
        for reduce in factors.iter().chain([&store]).flat_map(|&root| outer_reductions(graph, root)).collect::<Vec<_>>()
        {
            match reduce {
                _ if reduce == sum => {}
                _ if folds(graph, reduce, Op::Max, score, key) => maxima.push(reduce),
                _ if folds(graph, reduce, Op::Add, power, key) => totals.push(reduce),
                _ => return None,
            }
        }
        let (batch, queries) = batch_and_queries(graph, rows, &[keys, value], score, &[key]);
        let is_apart = columns.iter().all(|&column| !graph.depends_on(weight, column));
        let is_sound = is_apart
            && closed(graph, dot).iter().chain([&key]).all(|&range| is_uniform(graph, range))
            && folds(graph, without_casts(graph, maximum), Op::Max, score, key);
        let depth = closed(graph, dot);
        // Fusion has removed the temporary that the scores were rounded for.
        let (score, scale) = match scaled_dot(graph, unrounded(graph, score), dot, 4) {
            Some((scale, conditions)) if (1e-6..1e6).contains(&scale) => {
                (Masked { conditions, value: dot }.build(graph, Op::Max), scale)
            }
            _ => (unrounded(graph, score), 1.0),
        };
        let slope = slope * scale;
        is_sound.then_some(Self {
            scale,
            store,
            sum,
            factors,
            maxima,
            totals,
            slope,
            score,
            dot,
            key,
            operands,
            queries,
            batch,
            depth,
        })
    }
}

fn unrounded(graph: &Graph, score: Id) -> Id {
    let is_rounded = graph.op(score) == Op::Cast && graph.dtype(graph.sources(score)[0]) == DType::F32;
    if is_rounded { graph.sources(score)[0] } else { score }
}

/// The factor and the conditions on indices, if a score is the dot product times a constant where its mask lets it through.
fn scaled_dot(graph: &mut Graph, score: Id, dot: Id, depth: u32) -> Option<(f64, Sources)> {
    let (Masked { mut conditions, value }, depth) = (Masked::of(graph, score, Op::Max), depth.checked_sub(1)?);
    let (scale, more) = match (graph.op(value), graph.sources(value)) {
        _ if value == dot => (1.0, Sources::new()),
        (op @ (Op::Add | Op::Mul), &[a, b]) => [(a, b), (b, a)].into_iter().find_map(|(inner, other)| {
            let (scale, more) = scaled_dot(graph, inner, dot, depth)?;
            let other = Masked::of(graph, other, Op::Max);
            match (op, graph.const_float(other.value)?) {
                (Op::Add, 0.0) => Some((scale, more.into_iter().chain(other.conditions).collect())),
                (Op::Mul, factor) if other.conditions.is_empty() && factor > 0.0 => Some((scale * factor, more)),
                _ => None,
            }
        })?,
        _ => return None,
    };
    conditions.extend(more);
    conditions.iter().all(|&condition| !reads_memory(graph, condition)).then_some((scale, conditions))
}

/// The conditions on indices without which a score is minus infinity, whether a mask chooses that or adds it.
pub(super) fn mask(graph: &mut Graph, score: Id, depth: u32) -> Sources {
    let score = without_casts(graph, score);
    let is_positive = |id: Id| graph.const_float(id).is_some_and(|scale| scale > 0.0);
    let parts = match (graph.op(score), graph.sources(score)) {
        (Op::Add, &[a, b]) => vec![a, b],
        (Op::Sub, &[a, _]) => vec![a],
        (Op::Mul, &[a, b]) if is_positive(a) || is_positive(b) => vec![a, b],
        _ => Vec::new(),
    };
    let mut found = Masked::of(graph, score, Op::Max).conditions;
    found.extend(parts.into_iter().filter(|_| depth > 0).flat_map(|part| mask(graph, part, depth - 1)));
    found
}

/// A condition of the mask, which holds where `rest + rise * query + fall * key` is not negative. `fall` is 1 or -1.
pub(crate) struct Edge {
    pub test: Id,
    pub rest: Linear,
    pub rise: i64,
    pub fall: i64,
}

impl Attention {
    /// Those of a causal or a window mask.
    pub fn edges(&self, graph: &mut Graph) -> Vec<Edge> {
        let tests = mask(graph, self.score, 3);
        Edge::all(graph, &tests, &self.queries, &[self.key])
    }
}

impl Edge {
    /// Those among a mask's conditions.
    pub(super) fn all(graph: &mut Graph, tests: &[Id], queries: &[Id], keys: &[Id]) -> Vec<Self> {
        let (&[query], &[key]) = (queries, keys) else { return Vec::new() };
        let edge =
            |test: Id| {
                let (Op::Lt, &[a, b]) = (graph.op(test), graph.sources(test)) else { return None };
                let slack = Linear::widened(graph, b)?.plus(&Linear::widened(graph, a)?, -1)?.offset(-1)?;
                let (rise, fall, rest) =
                    (slack.coefficient(query), slack.coefficient(key), slack.without(query).without(key));
                let is_uniform = rest.terms.iter().all(|&(term, _)| graph.op(term) == Op::Var);
                (is_uniform && fall.abs() == 1 && rise.abs() <= 1 << 16 && rest.fits(graph, DType::I32))
                    .then_some(Edge { test, rest, rise, fall })
            };
        tests.iter().copied().filter_map(edge).collect()
    }
}
