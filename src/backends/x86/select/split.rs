//! Rebuilds a kernel with its vectors in parts, its accesses through address nodes, and its folds spelled out.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::address::address;
use super::parts::{
    Parts, chunks, condition_of, converted, gather, lanes_of, locate, mask_of, picked, scalar_of, slice,
};
use super::{chains, instruction, is_spelled, moves, shuffle, streams};
use crate::backends::x86::isa::Isa;
use crate::error::{Result, bail};
use crate::lower::Selection;
use crate::uop::{Access, Arg, DType, Graph, Id, IdMap, IdSet, Op, Scalar, Sources, scalar};

/// The width of a mask that no comparison has made.
const MASK: Scalar = Scalar::I32;

/// The new body.
pub(super) fn split(selection: &mut Selection<'_>, isa: Isa) -> Result<Id> {
    let mut order = with_only_assembly(selection.graph, selection.body, isa)?;
    if !isa.has_evex()
        && let Some(body) = with_whole_loads(selection.graph, selection.params, &order)
    {
        order = selection.graph.postorder(body);
    }
    let parts = IdMap::with_capacity_and_hasher(order.len(), Default::default());
    let streamed = streams::stores(selection, &order, isa);
    let mut splitter = Splitter { isa, streamed, params: selection.params, graph: selection.graph, parts, folds: 0 };
    for &id in &order {
        let parts = splitter.node(id)?;
        splitter.graph.take_error()?;
        splitter.parts.insert(id, parts);
    }
    Ok(splitter.parts[&order[order.len() - 1]][0])
}

/// The nodes of the body in postorder, once its meaning stands for each declared op that is no assembly.
fn with_only_assembly(graph: &mut Graph, mut body: Id, isa: Isa) -> Result<Vec<Id>> {
    let is_foreign = |graph: &Graph, id: Id| graph.declared(id).is_some_and(|op| !is_spelled(graph, id, op, isa));
    loop {
        let order = graph.postorder(body);
        let Some(&first) = order.iter().find(|&&id| is_foreign(graph, id)) else { return Ok(order) };
        if let Some(op) = graph.declared(first).filter(|op| !op.has_meaning()) {
            bail!(Unsupported, "op `{}` has neither a meaning nor assembly; device cc takes C", op.name)
        }
        let expand = |graph: &mut Graph, id: Id, sources: &[Id]| match graph.with_sources(id, sources) {
            node if is_foreign(graph, node) => graph.meaning(node).unwrap_or_else(|error| graph.fail(error)),
            node => node,
        };
        body = graph.transform(body, |_, _| true, expand);
        graph.take_error()?;
    }
}

/// AVX2 masks no load of bytes or halves, but one that lies inside a constant buffer can read all and drop some.
fn with_whole_loads(graph: &mut Graph, params: &[(Id, Access)], order: &[Id]) -> Option<Id> {
    let is_partial = |graph: &Graph, id: Id| match (graph.op(id), graph.sources(id)) {
        (Op::Load, &[memory, index, gate]) => {
            graph.dtype(id).scalar().bytes() < 4
                && graph.dtype(gate).is_vector()
                && !graph.dtype(index).is_vector()
                && params.contains(&(memory, Access::Read))
        }
        _ => false,
    };
    let whole = |graph: &mut Graph, id: Id, sources: &[Id]| {
        let (&[memory, index, gate], true) = (sources, is_partial(graph, id)) else {
            return graph.with_sources(id, sources);
        };
        let (dtype, before) = (graph.dtype(id), graph.index(-1));
        let end = graph.size(memory) as i64 - i64::from(dtype.lanes()) + 1;
        let tests = [graph.apply(Op::Lt, &[before, index]), graph.apply_int(Op::Lt, index, end)];
        let is_inside = graph.apply(Op::And, &tests);
        let is_inside = graph.splat(is_inside, dtype.lanes());
        let wider = graph.apply(Op::Or, &[gate, is_inside]);
        let (load, zero) = (graph.with_sources(id, &[memory, index, wider]), graph.constant(dtype, 0));
        graph.apply(Op::Where, &[gate, load, zero])
    };
    order.iter().any(|&id| is_partial(graph, id)).then(|| graph.transform(order[order.len() - 1], |_, _| true, whole))
}

struct Splitter<'a> {
    isa: Isa,
    streamed: IdSet,
    params: &'a [(Id, Access)],
    graph: &'a mut Graph,
    /// What each node of the old body has become.
    parts: IdMap<Parts>,
    folds: i64,
}

/// Where some lanes of a load or a store go.
struct Place {
    lanes: Range<u16>,
    address: Id,
    gate: Option<Id>,
}

fn is_mask(dtype: DType) -> bool {
    dtype.is_bool() && dtype.is_vector()
}

/// What an op on `bool` is on masks.
fn on_masks(op: Op) -> Op {
    match op {
        Op::Add | Op::Max => Op::Or,
        Op::Mul => Op::And,
        Op::Ne => Op::Xor,
        _ => op,
    }
}

impl Splitter<'_> {
    fn of(&self, old: Id) -> Parts {
        self.parts[&old].clone()
    }

    fn whole(&mut self, old: Id) -> Id {
        match &self.parts[&old][..] {
            &[one] => one,
            parts => {
                let lanes = self.graph.dtype(old).lanes();
                slice(self.graph, parts, 0..lanes)
            }
        }
    }

    /// The parts of a value, with a scalar `bool` as a mask too.
    fn masked(&mut self, old: Id) -> Parts {
        let parts = self.of(old);
        if self.graph.dtype(old) == DType::BOOL { smallvec![mask_of(self.graph, parts[0], MASK)] } else { parts }
    }

    fn node(&mut self, id: Id) -> Result<Parts> {
        let (op, dtype, arg) = (self.graph.op(id), self.graph.dtype(id), self.graph.arg(id));
        let sources = &Sources::from_slice(self.graph.sources(id))[..];
        let is_scalar = !dtype.is_vector() && sources.iter().all(|&source| !self.graph.dtype(source).is_vector());
        let mut parts = match (op, arg) {
            (Op::Load, _) => return Ok(self.load(id)),
            (Op::Store, _) => return Ok(smallvec![self.store(id)]),
            (Op::Reduce, &Arg::Fold(fold)) => return Ok(self.reduce(id, fold)),
            (Op::Prefetch, _) => {
                let (mut parts, memory, index) = (self.of(sources[0]), self.whole(sources[1]), self.of(sources[2]));
                let first = slice(self.graph, &index, 0..1);
                let address = address(self.graph, first, 0);
                parts[0] = self.graph.apply(op, &[parts[0], memory, address]);
                return Ok(parts);
            }
            (Op::Group, _) => {
                let statements: Sources = sources.iter().map(|source| self.parts[source][0]).collect();
                let statements = chains::side_by_side(self.graph, &statements);
                return Ok(smallvec![self.graph.with_sources(id, &statements)]);
            }
            (Op::Custom, _) => {
                let operands: Sources = sources.iter().map(|&source| self.whole(source)).collect();
                return Ok(smallvec![self.graph.with_sources(id, &operands)]);
            }
            (Op::Across, &Arg::Fold(fold)) => self.across(sources[0], fold),
            (Op::Pick, Arg::Lanes(lanes)) => {
                let (lanes, parts) = (lanes.clone(), self.masked(sources[0]));
                picked(self.graph, self.isa, &parts, &lanes)
            }
            (Op::Concat, _) => {
                let all: Vec<Parts> = sources.iter().map(|&source| self.masked(source)).collect();
                let lane = scalar_of(self.graph, &all[0]);
                all.iter().flat_map(|parts| converted(self.graph, self.isa, parts, lane)).collect()
            }
            _ if is_scalar => return Ok(smallvec![self.copied(id)]),
            (Op::Const, &Arg::Bits(bits)) => {
                let lane = self.graph.constant(dtype.with_lanes(1), bits);
                self.splat(lane, dtype.lanes())
            }
            (Op::Splat, _) => self.splat(self.parts[&sources[0]][0], dtype.lanes()),
            (Op::Iota, _) => self.iota(dtype),
            (Op::Bitcast, _) => self.bitcast(sources[0], dtype),
            (Op::Cast, _) => self.cast(self.of(sources[0]), self.graph.dtype(sources[0]), dtype.scalar()),
            _ if op.lanewise_arity().is_none() => {
                bail!(Unsupported, "no rule selects an instruction for `{}`", self.graph.brief(id))
            }
            _ => {
                let operands: SmallVec<[Parts; 3]> = sources.iter().map(|&source| self.of(source)).collect();
                self.lanewise(op, self.graph.dtype(sources[sources.len() - 1]).is_bool(), &operands)
            }
        };
        if dtype == DType::BOOL {
            parts[0] = condition_of(self.graph, parts[0]);
        }
        Ok(parts)
    }

    /// A node on scalars.
    fn copied(&mut self, id: Id) -> Id {
        let sources: Sources = self.graph.sources(id).iter().map(|source| self.parts[source][0]).collect();
        self.graph.with_sources(id, &sources)
    }

    fn splat(&mut self, lane: Id, lanes: u16) -> Parts {
        let lane = if self.graph.dtype(lane).is_bool() { mask_of(self.graph, lane, MASK) } else { lane };
        let bytes = self.graph.dtype(lane).bytes();
        chunks(self.isa, lanes, bytes).map(|chunk| self.graph.splat(lane, chunk.len() as u16)).collect()
    }

    fn iota(&mut self, dtype: DType) -> Parts {
        let width = dtype.scalar().bytes();
        let part = |chunk: Range<u16>| match dtype.with_lanes(chunk.len() as u16) {
            part if !part.is_vector() => self.graph.int(part, chunk.start),
            part => {
                let bytes = chunk.flat_map(|lane| u64::from(lane).to_le_bytes().into_iter().take(width));
                moves::constant(self.graph, part, &bytes.collect::<SmallVec<[u8; 32]>>())
            }
        };
        chunks(self.isa, dtype.lanes(), width).map(part).collect()
    }

    fn bitcast(&mut self, source: Id, to: DType) -> Parts {
        let (from, width) = (self.graph.dtype(source), to.scalar().bytes());
        if to.is_bool() {
            return self.of(source);
        }
        let parts = if from.is_bool() { self.cast(self.of(source), from, Scalar::U8) } else { self.of(source) };
        let part = |chunk: Range<u16>| {
            let bytes = (usize::from(chunk.start) * width..usize::from(chunk.end) * width)
                .map(|byte| locate(self.graph, &parts, byte, DType::bytes))
                .map(|(part, byte)| (part, byte as u8));
            let bytes: SmallVec<[_; 32]> = bytes.collect();
            shuffle::from_bytes(self.graph, to.with_lanes(chunk.len() as u16), &bytes)
        };
        chunks(self.isa, to.lanes(), width).map(part).collect()
    }

    fn cast(&mut self, parts: Parts, from: DType, to: Scalar) -> Parts {
        let mut filled = |lane: Scalar, value: i128| {
            let lane = self.graph.int(lane.into(), value);
            self.splat(lane, from.lanes())
        };
        match (from.is_bool(), to == Scalar::Bool) {
            (true, true) => parts,
            (false, false) => converted(self.graph, self.isa, &parts, to),
            (false, true) => {
                let zero = filled(from.scalar(), 0);
                self.lanewise(Op::Ne, false, &[parts, zero])
            }
            (true, false) => {
                let (one, zero) = (filled(to, 1), filled(to, 0));
                self.lanewise(Op::Where, false, &[parts, one, zero])
            }
        }
    }

    fn lanewise(&mut self, op: Op, are_masks: bool, operands: &[Parts]) -> Parts {
        let (graph, data) = (&mut *self.graph, &operands[usize::from(op == Op::Where)..]);
        let varies = |parts: &&Parts| !matches!(graph.op(parts[0]), Op::Const | Op::Splat);
        let lane = scalar_of(graph, data.iter().find(varies).unwrap_or(&data[0]));
        let mut operands: SmallVec<[Parts; 3]> = operands.into();
        for (position, parts) in operands.iter_mut().enumerate() {
            if are_masks || (op, position) == (Op::Where, 0) {
                *parts = converted(graph, self.isa, parts, lane.to_int(true));
            }
        }
        let lanes = lanes_of(graph, &operands[0]);
        let part = |chunk: Range<u16>| {
            let mut sources: Sources = operands.iter().map(|parts| slice(graph, parts, chunk.clone())).collect();
            let op = if are_masks { on_masks(op) } else { op };
            match op {
                Op::Where => sources[0] = condition_of(graph, sources[0]),
                // True is -1 in a mask.
                Op::Lt if are_masks => sources.swap(0, 1),
                Op::And | Op::Or | Op::Xor if are_masks && self.isa.has_evex() && chunk.len() > 1 => {
                    sources.iter_mut().for_each(|mask| *mask = condition_of(graph, *mask));
                }
                _ => {}
            }
            let result = graph.apply(op, &sources);
            if graph.dtype(result).is_bool() { mask_of(graph, result, lane) } else { result }
        };
        chunks(self.isa, lanes, lane.bytes()).map(part).collect()
    }

    /// Folds halves onto each other.
    fn across(&mut self, source: Id, fold: Op) -> Parts {
        let (mut parts, are_masks) = (self.masked(source), self.graph.dtype(source).is_bool());
        while let lanes @ 2.. = lanes_of(self.graph, &parts) {
            let half = lanes / 2;
            let halves =
                [0, half].map(|first| picked(self.graph, self.isa, &parts, &(first..first + half).collect::<Vec<_>>()));
            let odd = (lanes % 2 == 1).then(|| gather(self.graph, &parts, &[lanes - 1]));
            parts = self.lanewise(fold, are_masks, &halves).into_iter().chain(odd).collect();
        }
        parts
    }

    fn reduce(&mut self, id: Id, fold: Op) -> Parts {
        let (value, dtype) = (self.graph.sources(id)[0], self.graph.dtype(id));
        let ranges: Sources = self.graph.sources(id)[1..].iter().map(|range| self.parts[range][0]).collect();
        if is_mask(dtype) {
            return self.reduce_masks(self.of(value), on_masks(fold), &ranges);
        }
        let identity = scalar::identity(fold, dtype.scalar());
        match *self.graph.sources(value) {
            [a, b] if self.graph.op(value) == Op::Mul && fold == Op::Add && dtype.is_float() => {
                self.folded(fold, Op::Fma, &[self.of(a), self.of(b)], identity, &ranges)
            }
            _ => self.folded(fold, fold, &[self.of(value)], identity, &ranges),
        }
    }

    /// An `or` of masks is their unsigned maximum, and an `and` is not 0 where their signed maximum is not.
    fn reduce_masks(&mut self, masks: Parts, op: Op, ranges: &[Id]) -> Parts {
        let signed = scalar_of(self.graph, &masks);
        if op == Op::Or {
            let unsigned = converted(self.graph, self.isa, &masks, signed.to_int(false));
            let any = self.folded(Op::Max, op, &[unsigned], 0, ranges);
            return converted(self.graph, self.isa, &any, signed);
        }
        let all = self.folded(Op::Max, op, &[masks], u64::MAX, ranges);
        let as_mask = |&part: &Id| {
            let condition = condition_of(self.graph, part);
            mask_of(self.graph, condition, signed)
        };
        all.iter().map(as_mask).collect()
    }

    /// A reduction for each register, whose accumulator starts as `identity` and becomes `op(operands..., accumulator)`.
    fn folded(&mut self, fold: Op, op: Op, operands: &[Parts], identity: u64, ranges: &[Id]) -> Parts {
        let (lane, lanes) = (scalar_of(self.graph, &operands[0]), lanes_of(self.graph, &operands[0]));
        let part = |chunk: Range<u16>| {
            let (graph, dtype) = (&mut *self.graph, DType::from(lane).with_lanes(chunk.len() as u16));
            self.folds += 1;
            let (number, identity) = (graph.index(self.folds), graph.constant(dtype, identity));
            let mut sources: Sources = operands.iter().map(|parts| slice(graph, parts, chunk.clone())).collect();
            let Some(&innermost) = ranges.last() else {
                sources.push(identity);
                return graph.apply(op, &sources);
            };
            sources.push(instruction(graph, "accumulator", dtype, &[identity, number, innermost]));
            let folded = match sources[..] {
                [term, total] if op == Op::Add && Selection::accumulates(graph, term) => {
                    graph.with_source(term, 0, total)
                }
                _ => graph.apply(op, &sources),
            };
            let body = instruction(graph, "next_total", dtype, &[folded, number, identity]);
            graph.reduce(fold, body, ranges)
        };
        chunks(self.isa, lanes, lane.bytes()).map(part).collect()
    }

    /// Whether an access is a load that gather instructions can do.
    fn is_gather(&self, access: Id) -> bool {
        let (graph, dtype) = (&*self.graph, self.graph.dtype(access));
        self.isa.has_evex()
            && graph.op(access) == Op::Load
            && graph.sources(access)[1..].iter().all(|&source| graph.dtype(source).is_vector())
            && dtype.scalar().bytes() >= 4
            && dtype.lanes().is_multiple_of(4)
            && graph.size(graph.sources(access)[0]) <= i32::MAX as u64
    }

    /// The pieces of an access: whole parts, or single lanes where each has its own index and it is no gather.
    /// With `is_redirected`, a lane that is gated off goes to element 0 and no piece has a gate.
    fn places(&mut self, access: Id, lanes: u16, stored: Scalar, is_redirected: bool) -> SmallVec<[Place; 2]> {
        let (old, mut index) = (&*self.graph, self.graph.sources(access)[1]);
        let (is_scattered, is_gather) = (old.dtype(index).is_vector(), self.is_gather(access));
        if is_scattered && old.op(index) == Op::Cast && old.dtype(old.sources(index)[0]).is_int() {
            index = old.sources(index)[0];
        }
        let (mut gate, mut index) = (old.gate(access), self.of(index));
        if let Some(gate) = gate.take_if(|_| is_redirected) {
            index = self.unless_off(gate, index);
        }
        if is_gather {
            index = converted(self.graph, self.isa, &index, Scalar::I32);
        }
        let gate = gate.map(|gate| match (self.graph.dtype(gate).is_vector(), self.of(gate)) {
            (true, mask) if !is_scattered || is_gather => {
                (true, converted(self.graph, self.isa, &mask, stored.to_int(true)))
            }
            gate => gate,
        });
        let (graph, index) = (&mut *self.graph, &index);
        let place = |lanes: Range<u16>| {
            let (first, offset) =
                if is_scattered { (slice(graph, index, lanes.clone()), 0) } else { (index[0], lanes.start) };
            let address = if is_gather {
                instruction(graph, "offsets", DType::INDEX.with_lanes(lanes.len() as u16), &[first])
            } else {
                let first = graph.cast(first, DType::INDEX);
                address(graph, first, offset.into())
            };
            let gate = gate.as_ref().map(|(is_mask, parts)| match is_mask {
                true => {
                    let mask = slice(graph, parts, lanes.clone());
                    condition_of(graph, mask)
                }
                false => parts[0],
            });
            Place { lanes, address, gate }
        };
        chunks(self.isa, lanes, if is_scattered && !is_gather { self.isa.register_bytes() } else { stored.bytes() })
            .map(place)
            .collect()
    }

    /// The lanes whose gate is true, and zeros.
    fn unless_off(&mut self, gate: Id, parts: Parts) -> Parts {
        let zero = self.graph.constant(scalar_of(self.graph, &parts).into(), 0);
        let zeros = self.splat(zero, lanes_of(self.graph, &parts));
        self.lanewise(Op::Where, false, &[self.of(gate), parts, zeros])
    }

    fn load(&mut self, id: Id) -> Parts {
        let (dtype, old_memory) = (self.graph.dtype(id), self.graph.sources(id)[0]);
        let (memory, mut parts) = (self.whole(old_memory), Parts::new());
        let is_constant = self.params.contains(&(self.graph.storage(old_memory), Access::Read));
        // A load lane by lane is masked all at once, where reading the first element does no harm.
        let mask = self.graph.gate(id).filter(|&gate| {
            let are_vectors = [gate, self.graph.sources(id)[1]].iter().all(|&id| self.graph.dtype(id).is_vector());
            are_vectors && is_constant && !self.is_gather(id) && self.graph.size(old_memory) > 0
        });
        for Place { lanes, address, gate } in self.places(id, dtype.lanes(), dtype.scalar(), mask.is_some()) {
            let (dtype, sources) = (dtype.with_lanes(lanes.len() as u16), [memory, address].into_iter().chain(gate));
            let load = self.graph.node(Op::Load, dtype, &sources.collect::<Sources>(), Arg::None);
            parts.push(match dtype.is_bool() {
                true => instruction(self.graph, "as_bytes", dtype.with_scalar(Scalar::U8), &[load]),
                false => load,
            });
        }
        // No store may come between the parts of one load.
        if parts.len() > 1 && !is_constant {
            let all = self.after(parts[0], &parts);
            parts = parts.iter().map(|&part| self.after(part, &[all])).collect();
        }
        if let Some(mask) = mask {
            parts = self.unless_off(mask, parts);
        }
        match dtype {
            DType::BOOL => smallvec![self.graph.cast(parts[0], DType::BOOL)],
            _ if dtype.is_bool() => self.cast(parts, dtype.with_scalar(Scalar::U8), Scalar::Bool),
            _ => parts,
        }
    }

    fn store(&mut self, id: Id) -> Id {
        let &[memory, _, value, ..] = self.graph.sources(id) else { return self.copied(id) };
        let (memory, dtype) = (self.whole(memory), self.graph.dtype(value));
        let parts = match dtype {
            DType::BOOL => smallvec![self.graph.cast(self.parts[&value][0], DType::U8)],
            _ if dtype.is_bool() => self.cast(self.of(value), dtype, Scalar::U8),
            _ => self.of(value),
        };
        let mut pieces: SmallVec<[Sources; 2]> = SmallVec::new();
        for Place { lanes, address, gate } in self.places(id, dtype.lanes(), dtype.scalar(), false) {
            pieces.push([memory, address, slice(self.graph, &parts, lanes)].into_iter().chain(gate).collect());
        }
        // All that the store reads is read before its first piece is written.
        if pieces.len() > 1 {
            let operands: Vec<Id> = pieces.iter().flat_map(|piece| piece[1..].iter().copied()).collect();
            pieces[0][2] = self.after(pieces[0][2], &operands);
        }
        let store = |piece: &mut Sources| {
            if dtype.is_bool() {
                let stored = self.graph.dtype(piece[2]).with_scalar(Scalar::Bool);
                piece[2] = instruction(self.graph, "as_stored", stored, &[piece[2]]);
            } else if self.streamed.contains(&id) {
                piece[2] = instruction(self.graph, "streamed", self.graph.dtype(piece[2]), &[piece[2]]);
            }
            self.graph.apply(Op::Store, piece)
        };
        match pieces.iter_mut().map(store).collect::<Sources>()[..] {
            [only] => only,
            ref stores => self.graph.apply(Op::Group, stores),
        }
    }

    /// The value, once these others have been made.
    fn after(&mut self, value: Id, others: &[Id]) -> Id {
        let dtype = self.graph.dtype(value);
        others.chunks(4).fold(value, |value, others| match *others {
            [only] => instruction(self.graph, "made_after", dtype, &[value, only]),
            _ => {
                let [a, b, c, d] = std::array::from_fn(|at| others[at.min(others.len() - 1)]);
                instruction(self.graph, "made_after4", dtype, &[value, a, b, c, d])
            }
        })
    }
}
