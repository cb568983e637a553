//! Rewrites each tensor of a draft as one rank's part of it. Where an op needs more than that, the ranks exchange it.

use std::cell::RefCell;

use hashbrown::HashMap;

use super::Split;
use super::carry::carried;
use crate::error::{Error, ErrorKind, Result};
use crate::frontend::builder::cut::{kind, operands, tensors_under};
use crate::frontend::builder::tensor::{contents, dims};
use crate::frontend::builder::{Buffer, Builder, Draft, Step, Tensor, Value};
use crate::sort::Sort;
use crate::uop::tensor::shape;
use crate::uop::{BufferDecl, DType, Graph, Id, IdMap, Op, Shard, TensorOp, scalar};

/// What a rank has of a tensor.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Whole,
    Part(Split),
    /// A tensor of the whole shape, which is still to be folded with those of the other ranks.
    Term(Op),
}

impl From<Option<Split>> for Layout {
    fn from(split: Option<Split>) -> Self {
        split.map_or(Self::Whole, Self::Part)
    }
}

struct Partition<'b> {
    /// The draft's graph. That of `out` starts as a copy, so its ids are good there too.
    graph: &'b Graph,
    out: &'b Builder,
    ranks: u64,
    /// For each sharded buffer, that of the part.
    buffers: IdMap<(Id, Split)>,
    /// For each number of the draft's steps, that of the steps which stand for them.
    steps: Vec<usize>,
    users: IdMap<usize>,
    locals: IdMap<(Tensor<'b>, Layout)>,
    converted: HashMap<(Id, Option<Split>), Tensor<'b>>,
}

/// The draft of one rank.
pub(in crate::frontend::builder) fn partition(draft: &Draft, ranks: u64) -> Result<Draft> {
    let (mut graph, mut buffers, mut devices) = (draft.graph.clone(), IdMap::default(), draft.devices.clone());
    let mut part = |&id: &Id| {
        let Some((&split, decl)) = draft.splits.get(&id).zip(draft.graph.buffer_decl(id)) else { return id };
        let mut own =
            BufferDecl { shard: Some(Shard { axis: split.axis, size: decl.shape[split.axis] }), ..decl.clone() };
        own.shape[split.axis] = split.block;
        let own = graph.buffer(draft.graph.dtype(id), own);
        devices.extend(draft.devices.get(&id).map(|device| (own, device.clone())));
        buffers.insert(id, (own, split));
        own
    };
    let declarations = draft.declarations.iter().map(&mut part).collect();
    let callers = draft.callers.iter().map(|&(nodes, _, caller)| (nodes, 0, caller)).collect();
    let own = Draft {
        name: draft.name.clone(),
        graph,
        declarations,
        ranks: Some(ranks),
        devices,
        callers,
        ..Draft::default()
    };
    let out = Builder { draft: RefCell::new(own) };
    let (users, locals, converted) = Default::default();
    Partition { graph: &draft.graph, out: &out, ranks, buffers, steps: vec![0], users, locals, converted }
        .rewrite(draft)?;
    let mut own = out.draft.into_inner();
    own.mistake.take().map_or(Ok(own), Err)
}

impl<'b> Partition<'b> {
    fn rewrite(mut self, draft: &Draft) -> Result<()> {
        let graph = self.graph;
        let assigns: Vec<Id> = draft.steps.iter().filter_map(Step::assign).collect();
        for user in tensors_under(graph, &assigns).into_iter().chain(assigns) {
            operands(graph, user).for_each(|operand| *self.users.entry(operand).or_default() += 1);
        }
        for (position, step) in draft.steps.iter().enumerate() {
            let known = self.out.draft.borrow().callers.len();
            match step {
                Step::Assign(id) => self.assign(graph.sources(*id)[0], graph.sources(*id)[1]),
                Step::Store(store) => self
                    .keep(step, &[store.place, store.value])
                    .map_err(|error| draft.step_origin(position).blame(error))?,
                Step::Whole(id) => self.keep(step, &[*id]).map_err(|error| draft.step_origin(position).blame(error))?,
            }
            // All of this stands for the user's one call.
            let out = &mut *self.out.draft.borrow_mut();
            let caller = draft.callers.get(draft.callers.partition_point(|&(_, steps, _)| steps <= position));
            out.callers.truncate(known);
            out.callers.extend(caller.map(|&(.., caller)| (out.graph.len(), out.steps.len(), caller)));
            self.steps.push(out.steps.len());
        }
        Ok(())
    }

    /// A step that every rank runs as it is.
    fn keep(&self, step: &Step, roots: &[Id]) -> Result<()> {
        let (graph, out) = (self.graph, &mut *self.out.draft.borrow_mut());
        if let Some(buffer) =
            roots.iter().flat_map(|&root| graph.postorder(root)).find(|id| self.buffers.contains_key(id))
        {
            let name = graph.name(buffer).unwrap_or_default();
            let cause = format!(
                "loops cannot index {name:?}, which is sharded; use its `tensor`, or that tensor's `to_buffer`"
            );
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        match graph.op(roots[0]) {
            Op::Send => out.steps.push(step.clone()),
            _ => _ = out.push_step(graph.sources(roots[0])[0], step.clone())?,
        }
        Ok(())
    }

    fn value(&self, id: Id) -> Value<'b> {
        Value { builder: self.out, id }
    }

    fn number(&self, number: u64) -> Value<'b> {
        self.out.constant(DType::INDEX, number)
    }

    /// The shape of a rank's part of a tensor.
    fn part_shape(&self, graph: &mut Graph, id: Id, split: Option<Split>) -> Vec<Id> {
        let mut sizes = shape(self.graph, id).to_vec();
        if let Some(Split { axis, block }) = split {
            sizes[axis] = graph.index(block as i64);
        }
        sizes
    }

    /// The node over other tensors, in the shape of a part.
    fn rebuilt(&self, id: Id, split: Option<Split>, tensors: &[Tensor<'b>]) -> Tensor<'b> {
        let id = self.out.make("shard", |draft| {
            let (sizes, mut sources) = (self.part_shape(&mut draft.graph, id, split), self.graph.sources(id).to_vec());
            sources[0] = dims(&mut draft.graph, &sizes);
            sources[1..].iter_mut().zip(tensors).for_each(|(source, tensor)| *source = tensor.id);
            Ok(draft.graph.with_sources(id, &sources))
        });
        Tensor { builder: self.out, id }
    }

    fn contents(&self, id: Id, buffer: Id, split: Option<Split>, step: usize) -> Tensor<'b> {
        let id = self.out.make("shard", |draft| {
            let sizes = self.part_shape(&mut draft.graph, id, split);
            Ok(contents(&mut draft.graph, &sizes, buffer, step))
        });
        Tensor { builder: self.out, id }
    }

    fn own_part(&self, whole: Tensor<'b>, Split { axis, block }: Split) -> Tensor<'b> {
        whole.window(axis, self.out.rank() * block, self.number(block))
    }

    fn gathered(&self, part: Tensor<'b>, axis: usize, size: Value<'b>) -> Tensor<'b> {
        part.all_gather(axis as isize).window(axis, self.number(0), size)
    }

    /// A tensor that has been rewritten, as a whole or as this part.
    fn get(&mut self, id: Id, wanted: Option<Split>) -> Tensor<'b> {
        let graph = self.graph;
        match kind(graph, id) {
            _ if self.locals[&id].1 == wanted.into() => self.locals[&id].0,
            Some(TensorOp::Full) => self.rebuilt(id, wanted, &[]),
            // What is repeated is moved before it is repeated.
            Some(TensorOp::Expand) => {
                let source = graph.sources(id)[1];
                let inner = self.convert(
                    source,
                    wanted.filter(|split| shape(graph, source)[split.axis] == shape(graph, id)[split.axis]),
                );
                self.rebuilt(id, wanted, &[inner])
            }
            _ => self.convert(id, wanted),
        }
    }

    fn convert(&mut self, id: Id, wanted: Option<Split>) -> Tensor<'b> {
        let (own, layout) = self.locals[&id];
        if let Some(&known) = self.converted.get(&(id, wanted)).or((layout == wanted.into()).then_some(&own)) {
            return known;
        }
        let converted = match (layout, wanted) {
            (Layout::Term(fold), Some(Split { axis, block })) if self.users[&id] == 1 => {
                own.window(axis, self.number(0), self.number(block * self.ranks)).reduce_scatter(axis as isize, fold)
            }
            (_, Some(split)) => {
                let whole = self.convert(id, None);
                self.own_part(whole, split)
            }
            (Layout::Term(fold), None) => own.all_reduce(fold),
            (Layout::Part(Split { axis, .. }), None) => {
                self.gathered(own, axis, self.value(shape(self.graph, id)[axis]))
            }
            (Layout::Whole, None) => own,
        };
        *self.converted.entry((id, wanted)).or_insert(converted)
    }

    fn split_of(&self, id: Id) -> Option<Split> {
        if let Layout::Part(split) = self.locals[&id].1 { Some(split) } else { None }
    }

    /// Rewrites the tensors under one, in the order in which they were built.
    fn visit(&mut self, root: Id) {
        let is_new = |id: Id| kind(self.graph, id).is_some_and(TensorOp::is_tensor) && !self.locals.contains_key(&id);
        let mut tensors = self.graph.postorder_where(root, is_new);
        tensors.order();
        for id in tensors {
            let local = self.local(id);
            self.locals.insert(id, local);
        }
    }

    fn local(&mut self, id: Id) -> (Tensor<'b>, Layout) {
        use TensorOp::*;
        let (graph, sources) = (self.graph, self.graph.sources(id));
        let number = |id: Id| graph.const_int(id).unwrap_or(0) as usize;
        match kind(graph, id) {
            Some(Contents) => {
                let (buffer, split) =
                    self.buffers.get(&sources[1]).map_or((sources[1], None), |&(own, split)| (own, Some(split)));
                (self.contents(id, buffer, split, self.steps[number(sources[2])]), split.into())
            }
            Some(Shard) => {
                let split = graph
                    .sources(sources[2])
                    .split_first()
                    .map(|(&axis, block)| Split { axis: number(axis), block: number(block[0]) as u64 });
                (self.get(sources[1], split), split.into())
            }
            Some(Map) => {
                // The largest operand stays where it is.
                let stored = |id: Id| if kind(graph, id) == Some(Expand) { graph.sources(id)[1] } else { id };
                let size = |id: Id| {
                    shape(graph, stored(id)).iter().map(|&size| graph.bounds(size).max()).fold(1, i128::saturating_mul)
                };
                let parts = operands(graph, id).filter_map(|operand| Some((size(operand), self.split_of(operand)?)));
                let split = parts.max_by_key(|&(size, _)| size).map(|(_, split)| split);
                let tensors: Vec<Tensor<'b>> = operands(graph, id).map(|operand| self.get(operand, split)).collect();
                (self.rebuilt(id, split, &tensors), split.into())
            }
            Some(Fold) => self.fold(id, sources[1]),
            Some(Gather) => self.gather(id, sources[1], sources[2]),
            Some(Full | Arange) => (self.rebuilt(id, None, &[]), Layout::Whole),
            op => match self.locals[&sources[1]] {
                (term, layout @ Layout::Term(_))
                    if matches!(op, Some(Reshape | Permute)) && self.users[&sources[1]] == 1 =>
                {
                    (self.rebuilt(id, None, &[term]), layout)
                }
                _ => {
                    let splits =
                        self.split_of(sources[1]).and_then(|inner| Some((inner, carried(graph, id, inner, false)?)));
                    let (inner, outer) = splits.unzip();
                    let source = self.get(sources[1], inner);
                    (self.rebuilt(id, outer, &[source]), outer.into())
                }
            },
        }
    }

    fn fold(&mut self, id: Id, source: Id) -> (Tensor<'b>, Layout) {
        let (graph, split) = (self.graph, self.split_of(source));
        let (mut terms, op) = (self.get(source, split), graph.fold_op(id).unwrap_or(Op::Add));
        let Some(Split { axis, block }) =
            split.filter(|split| shape(graph, source)[split.axis] != shape(graph, id)[split.axis])
        else {
            return (self.rebuilt(id, split, &[terms]), split.into());
        };
        let size = shape(graph, source)[axis];
        if graph.bounds(size).min() < i128::from(block * self.ranks) {
            let dtype = graph.dtype(id);
            let is_real = (self.out.arange(block) + self.out.rank() * block).lt(self.value(size));
            terms = is_real
                .along(axis as isize, terms.rank())
                .select(terms, self.out.of_lane(dtype, scalar::identity(op, dtype.scalar())));
        }
        let is_folded = terms.shape().iter().map(|size| size.id).eq(shape(graph, id).iter().copied());
        (if is_folded { terms } else { self.rebuilt(id, None, &[terms]) }, Layout::Term(op))
    }

    fn gather(&mut self, id: Id, table: Id, indices: Id) -> (Tensor<'b>, Layout) {
        let (graph, of_table) = (self.graph, self.split_of(table));
        let of_indices = self.split_of(indices).filter(|_| of_table.is_none());
        let (rows, wanted) = (self.get(table, of_table), self.get(indices, of_indices));
        let Some(Split { axis: 0, block }) = of_table else {
            let split = of_indices.or(of_table.map(|split| Split { axis: split.axis - 1 + wanted.rank(), ..split }));
            return (self.rebuilt(id, split, &[rows, wanted]), split.into());
        };
        // One rank has each row, and the others give zeros. As integers those add up to the very bits.
        let (wanted, dtype) = (wanted.cast(DType::INDEX), graph.dtype(id));
        let own = wanted.lt(self.value(shape(graph, table)[0])).select(wanted - self.out.rank() * block, -1);
        let found = self.rebuilt(id, None, &[rows, own]);
        match dtype.is_float() {
            true => {
                (found.bitcast(dtype.scalar().to_int(false).into()).all_reduce(Op::Add).bitcast(dtype), Layout::Whole)
            }
            false => (found, Layout::Term(Op::Add)),
        }
    }

    fn assign(&mut self, view: Id, value: Id) {
        let graph = self.graph;
        self.visit(value);
        let inner = |&id: &Id| (kind(graph, id) != Some(TensorOp::Contents)).then(|| graph.sources(id)[1]);
        let mut views: Vec<Id> = std::iter::successors(Some(view), inner).collect();
        let base = views.pop().unwrap_or(view);
        let Some(&(own, split)) = self.buffers.get(&graph.sources(base)[1]) else {
            return Tensor { builder: self.out, id: view }.assign(self.get(value, None));
        };
        let through = |(part, inner): (Tensor<'b>, Split), &view: &Id| {
            carried(graph, view, inner, true).map(|outer| (self.rebuilt(view, Some(outer), &[part]), outer))
        };
        if let Some((part, split)) =
            views.iter().rev().try_fold((self.contents(base, own, Some(split), 0), split), through)
        {
            return part.assign(self.get(value, Some(split)));
        }
        // Which rank gets an element depends on more than its place in the value, so each writes into a whole copy.
        let (buffer, size) = (
            Buffer { builder: self.out, id: own },
            Buffer { builder: self.out, id: graph.sources(base)[1] }.shape()[split.axis],
        );
        let (value, copy) =
            (self.get(value, None), self.gathered(buffer.tensor(), split.axis, self.number(size)).to_buffer());
        views
            .iter()
            .rev()
            .fold(self.contents(base, copy.id, None, 0), |inner, &view| self.rebuilt(view, None, &[inner]))
            .assign(value);
        buffer.assign(self.own_part(copy.tensor(), split));
    }
}
