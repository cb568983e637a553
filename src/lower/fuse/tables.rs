//! Values inside a kernel as calls of their own: costly ones that follow from weights alone, such as a batch norm's scale,
//! the normalised factor of a product or a softmax before one, which then fuse with the sums of their rows, and costly
//! functions of a chain's keys.

use hashbrown::HashMap;

use super::Fuser;
use super::inline::is_slow;
use crate::lower::Target;
use crate::lower::analysis::{
    Chain, Contraction, expands, extent, fixed_count, loads_under, nodes_under, number, outer_reductions, points,
    read_stride,
};
use crate::lower::calls::{Call, Calls, Entry, Slots, compacted};
use crate::lower::loops::row_major;
use crate::uop::{DType, Graph, Id, IdMap, Op, Role, Sources};

/// How many times a value must be used for each time that it is computed.
const REUSE: u64 = 8;
/// The same for a factor, which narrower products compute as they go.
const WIDE: u64 = 256;

/// Finds a value for a table under a store, given the slots that hold weights, with its ranges from the outermost on.
/// It may first rewrite the store.
type Finder = fn(&mut Graph, &Target, &mut Id, &[bool]) -> Option<(Id, Sources)>;

/// A kernel that fills one more slot, and the kernel that is left, which reads it.
struct Split {
    table: (DType, u64),
    fill: (Id, Slots),
    rest: (Id, Slots),
}

fn is_costly(op: Op) -> bool {
    is_slow(op) || op == Op::Reduce
}

/// The largest costly value of a plain kernel that needs only these slots and is worth a table.
fn costly_fixed_value(graph: &Graph, store: Id, is_fixed: &[bool]) -> Option<(Id, Sources)> {
    (is_fixed.contains(&true) && is_fixed.contains(&false)).then_some(())?;
    let uses = points(graph, graph.open_ranges(store));
    // For each fixed node, whether it is costly.
    let (mut fixed, mut found): (IdMap<bool>, _) = (IdMap::default(), None);
    for id in graph.postorder(store) {
        let is_own_fixed = match graph.op(id) {
            Op::Param => graph.slot(id).is_some_and(|slot| is_fixed[slot as usize]),
            op => op != Op::Var && op != Op::Store,
        };
        let sources = || graph.sources(id).iter().map(|source| fixed.get(source));
        if is_own_fixed && sources().all(|source| source.is_some()) {
            let is_costly = is_costly(graph.op(id)) || sources().any(|source| source == Some(&true));
            let open = graph.open_ranges(id);
            let is_table = open.iter().all(|&range| fixed_count(graph, range).is_some())
                && points(graph, open).saturating_mul(REUSE) <= uses;
            found = if is_costly
                && is_table
                && graph.dtype(id).is_float()
                && !expands(graph, id)
                && found.is_none_or(|found| graph.sources(id).contains(&found))
            {
                Some(id)
            } else {
                found
            };
            fixed.insert(id, is_costly);
        }
    }
    let mut ranges = Sources::from_slice(graph.open_ranges(found?));
    ranges.sort_unstable_by_key(|&range| number(graph, range));
    Some((found?, ranges))
}

/// A factor of halves that has a statistic of each row in it, and that tensor cores would need a copy of.
fn normalised_factor(graph: &Graph, target: &Target, store: Id, is_fixed: &[bool]) -> Option<(Id, Sources)> {
    target.matrix_unit()?;
    let is_weight = |load: Id| graph.slot(graph.sources(load)[0]).is_some_and(|slot| is_fixed[slot as usize]);
    Contraction::under(graph, store).find_map(|found| {
        let (depth, side) =
            (found.depth(graph), found.factors.iter().position(|&own| !loads_under(graph, own).all(is_weight))?);
        let (Op::Cast, &[value]) = (graph.op(found.factors[side]), graph.sources(found.factors[side])) else {
            return None;
        };
        let is_statistic = |load: Id| !is_weight(load) && depth.iter().all(|&range| !graph.depends_on(load, range));
        let ranges = rows_then_depth(graph, value, &depth);
        let pays = graph.dtype(value).scalar().is_narrow_float()
            && loads_under(graph, found.factors[1 - side]).all(is_weight)
            && loads_under(graph, value).any(|load| is_statistic(load) && graph.dtype(load).is_float())
            && points(graph, &ranges).saturating_mul(WIDE) <= found.size(graph)
            && !expands(graph, value);
        pays.then_some((value, ranges))
    })
}

/// The powers that are a factor of a product of `f32`, over the total that the product is divided by. No tile can fetch
/// those ahead while it has to compute them. The division moves to them in the store.
fn softmax_factor(graph: &mut Graph, store: &mut Id) -> Option<(Id, Sources)> {
    let as_softmax = |scaled: Id| {
        let (Op::Mul, &[a, b]) = (graph.op(scaled), graph.sources(scaled)) else { return None };
        let (found, scale) =
            [(a, b), (b, a)].into_iter().find_map(|(sum, scale)| Some((Contraction::proper(graph, sum)?, scale)))?;
        let side = found.factors.iter().position(|&factor| graph.op(factor) == Op::Exp2)?;
        let (powers, ranges) = (found.factors[side], graph.open_ranges(*store));
        let fits = (graph.dtype(powers) == DType::F32 && found.mask.is_none() && graph.op(scale) == Op::Recip)
            && graph.open_ranges(scale).iter().all(|&range| graph.depends_on(powers, range))
            && loads_under(graph, powers).any(|load| graph.open_ranges(load) == graph.open_ranges(powers))
            && (0..2).all(|side| points(graph, &found.own_ranges(graph, side, ranges)) >= 2 * REUSE);
        fits.then_some((scaled, scale, side, found))
    };
    let (scaled, scale, side, found) = nodes_under(graph, *store).into_iter().find_map(as_softmax)?;
    let (powers, depth) = (found.factors[side], found.depth(graph));
    let weights = graph.apply(Op::Mul, &[powers, scale]);
    let sum = graph.replace(found.reduce, &[(powers, weights)]);
    *store = graph.replace(*store, &[(scaled, sum)]);
    Some((weights, rows_then_depth(graph, weights, &depth)))
}

fn rows_then_depth(graph: &Graph, factor: Id, depth: &[Id]) -> Sources {
    let mut ranges = Sources::from_slice(graph.open_ranges(factor));
    ranges.sort_by_key(|&range| (depth.contains(&range), std::cmp::Reverse(read_stride(graph, factor, range))));
    ranges
}

/// A costly value of a chain's keys alone, which every item would compute at every step.
fn costly_value_of_keys(graph: &Graph, target: &Target, store: Id) -> Option<(Id, Sources)> {
    let (multiprocessors, ranges) =
        (target.matrix_unit().and(target.warps())?.multiprocessors, graph.open_ranges(store));
    let chains = outer_reductions(graph, store).into_iter().filter_map(|reduce| Chain::of(graph, reduce, ranges));
    chains.filter(|chain| chain.is_large(graph, multiprocessors)).find_map(|Chain { term, keys, batch, .. }| {
        let is_wanted = |&id: &Id| {
            is_costly(graph.op(id))
                && keys.iter().any(|&key| graph.depends_on(id, key))
                && graph.open_ranges(id).iter().all(|range| keys.contains(range) || batch.contains(range))
        };
        let value = nodes_under(graph, term).into_iter().rfind(is_wanted)?;
        Some((value, batch.into_iter().chain(keys).filter(|&range| graph.depends_on(value, range)).collect()))
    })
}

fn split(graph: &mut Graph, body: Id, (value, ranges): (Id, Sources), slot: u32) -> Split {
    let table = (graph.dtype(value), points(graph, &ranges));
    let coordinates: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(graph, range))).collect();
    let (param, index) = (graph.param(table.0, slot, table.1), row_major(graph, &coordinates));
    let (store, load) = (graph.apply(Op::Store, &[param, index, value]), graph.apply(Op::Load, &[param, index]));
    let (fill, rest) = (graph.end(store, &ranges), graph.replace(body, &[(value, load)]));
    Split { table, fill: compacted(graph, fill), rest: compacted(graph, rest) }
}

impl Fuser<'_> {
    pub(super) fn precompute_from_weights(&mut self) {
        self.tabulate(
            |graph, _, store, is_fixed| costly_fixed_value(graph, *store, is_fixed),
            "derived",
            Role::Derived,
        );
    }

    pub(super) fn tabulate_for_tensor_cores(&mut self) {
        let find: Finder = |graph, target, store, is_fixed| {
            normalised_factor(graph, target, *store, is_fixed)
                .or_else(|| costly_value_of_keys(graph, target, *store))
                .or_else(|| target.matrix_unit().and_then(|_| softmax_factor(graph, store)))
        };
        if self.devices.have_tensor_cores() && self.tabulate(find, "table", Role::Temp) {
            self.drop_repeated_calls();
        }
    }

    /// Returns whether it has added a table.
    fn tabulate(&mut self, find: Finder, stem: &str, role: Role) -> bool {
        const MOST_TABLES: usize = 8;
        let mut splits: HashMap<(Id, Vec<bool>, usize), Option<Split>> = HashMap::new();
        let count = self.calls.entries.len();
        for entry in std::mem::take(&mut self.calls.entries) {
            let Entry::Call(mut call) = entry else {
                self.calls.entries.push(entry);
                continue;
            };
            for _ in 0..MOST_TABLES {
                let is_fixed: Vec<bool> = call.args.iter().map(|&buffer| self.calls.is_fixed(buffer)).collect();
                let store = self.shape(call.body).nest.as_ref().map(|nest| nest.store);
                let Some(store) = store else { break };
                let graph = &mut self.calls.graph;
                let target = &self.devices.passes(graph, &call).target;
                let key = (call.body, is_fixed, self.devices.position(graph, &call));
                let known = splits.entry(key).or_insert_with_key(|(body, is_fixed, _)| {
                    let mut rewritten = store;
                    let found = find(graph, target, &mut rewritten, is_fixed)?;
                    let body = graph.replace(*body, &[(store, rewritten)]);
                    Some(split(graph, body, found, is_fixed.len() as u32))
                });
                let Some(Split { table: (dtype, size), fill, rest }) = known else { break };
                let device = Calls::device(&self.calls.graph, &call).map(String::from);
                call.args.push(self.calls.add_buffer(stem, *dtype, *size, role, device.as_deref()));
                self.calls.entries.push(Entry::Call(Call::new(
                    call.name.of_part("table"),
                    fill.0,
                    &fill.1,
                    &call.args,
                )));
                call = Call::new(call.name.clone(), rest.0, &rest.1, &call.args);
            }
            self.calls.entries.push(Entry::Call(call));
        }
        self.calls.entries.len() > count
    }
}
