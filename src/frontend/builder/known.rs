//! The elements of small tensors that constants and variables decide, such as shapes, as values.

use super::tensor::dims;
use super::{Draft, Tensor, Value, index, rules};
use crate::uop::{Graph, Id, Op, Sources, TensorOp};

/// The lane at a position of the buffer of this name, if it is known while building.
pub(crate) type Contents<'a> = &'a dyn Fn(&str, u64) -> Option<u64>;

/// The most elements that are worked out at once, and the steps that each may take on average.
const MOST_ELEMENTS: usize = 1 << 12;
const STEPS: usize = 1 << 12;

enum Step {
    Done(Id),
    /// It is what this node is.
    Same(Id),
    Needs(Id),
}

impl Draft {
    /// The normal form of a value or an element, which holds no tensor. Only the arm that a `where` takes is followed.
    pub(super) fn fold(&mut self, root: Id, contents: Contents, mut steps: usize) -> Option<Id> {
        let mut pending = vec![(root, None)];
        while let Some(&(id, same)) = pending.last() {
            steps = steps.checked_sub(1)?;
            let step = match self.examples.folded.get(&same.unwrap_or(id)) {
                Some(&done) => Step::Done(done),
                None => self.step(id, contents)?,
            };
            match step {
                Step::Done(done) => {
                    self.examples.folded.insert(id, done);
                    pending.pop();
                }
                Step::Same(other) => {
                    pending.pop();
                    pending.extend([(id, Some(other)), (other, None)]);
                }
                Step::Needs(source) => pending.push((source, None)),
            }
        }
        self.examples.folded.get(&root).copied()
    }

    fn step(&mut self, id: Id, contents: Contents) -> Option<Step> {
        let (op, sources) = (self.graph.op(id), Sources::from(self.graph.sources(id)));
        let needed: Sources = match op {
            Op::Tensor(TensorOp::Element) => self.graph.sources(sources[1]).into(),
            Op::Tensor(TensorOp::Fetch) => sources[1..2].into(),
            Op::Where => sources[..1].into(),
            Op::Reduce => sources[1..].iter().map(|&range| self.graph.sources(range)[0]).collect(),
            Op::Range | Op::Invalid | Op::Tensor(_) => return None,
            _ => sources.clone(),
        };
        let mut folded = Sources::new();
        for source in needed {
            let Some(&done) = self.examples.folded.get(&source) else { return Some(Step::Needs(source)) };
            folded.push(done);
        }
        Some(match op {
            Op::Tensor(TensorOp::Element) => {
                let plain = element(&mut self.graph, sources[0], &folded);
                Step::Same(if plain == id { rules::step(&mut self.graph, id)? } else { plain })
            }
            Op::Tensor(TensorOp::Fetch) => {
                let position = self.fix(folded[0])?;
                let lane = contents(self.graph.name(sources[0])?, self.graph.const_bits(position)?)?;
                Step::Done(self.graph.constant(self.graph.dtype(id), lane))
            }
            Op::Where => Step::Same(sources[if index::is(&self.graph, folded[0], 1) { 1 } else { 2 }]),
            Op::Reduce => Step::Same(unrolled(&mut self.graph, id, &folded)?),
            _ => {
                let node = self.graph.with_sources(id, &folded);
                Step::Done(self.normalise(node)?)
            }
        })
    }
}

fn element(graph: &mut Graph, tensor: Id, indices: &[Id]) -> Id {
    let sources = [tensor, dims(graph, indices), graph.boolean(true)];
    graph.apply(Op::Tensor(TensorOp::Element), &sources)
}

/// Each point of a shape whose sizes are small constants, row by row.
fn points(graph: &mut Graph, sizes: &[Id]) -> Option<Vec<Sources>> {
    let mut points = vec![Sources::new()];
    for &size in sizes {
        let size = graph.const_int(size).filter(|&size| size * points.len() as i128 <= MOST_ELEMENTS as i128)?;
        let along: Vec<Id> = (0..size as i64).map(|at| graph.index(at)).collect();
        points = points.iter().flat_map(|point| along.iter().map(|&at| [point, &[at][..]].concat().into())).collect();
    }
    Some(points)
}

/// The fold of a tensor's elements as a chain of ops.
fn unrolled(graph: &mut Graph, reduce: Id, counts: &[Id]) -> Option<Id> {
    let (sources, fold, dtype) = (Sources::from(graph.sources(reduce)), graph.fold_op(reduce)?, graph.dtype(reduce));
    let (Op::Tensor(TensorOp::Element), &[tensor, indices, _]) = (graph.op(sources[0]), graph.sources(sources[0]))
    else {
        return None;
    };
    let mut total = graph.constant(dtype, crate::uop::scalar::identity(fold, dtype.scalar()));
    for point in points(graph, counts)? {
        let place = |index: &Id| sources[1..].iter().position(|range| range == index).map_or(*index, |at| point[at]);
        let indices: Sources = graph.sources(indices).iter().map(place).collect();
        let term = element(graph, tensor, &indices);
        total = graph.apply(fold, &[total, term]);
    }
    Some(total)
}

impl<'b> Tensor<'b> {
    /// Its elements, row by row, if they are few and follow from constants, variables and these contents.
    pub(crate) fn elements(self, contents: Contents) -> Option<Vec<Value<'b>>> {
        let sizes: Vec<Id> = self.shape().into_iter().map(|size| size.id).collect();
        let draft = &mut *self.builder.draft.borrow_mut();
        let sizes: Vec<Id> = sizes.into_iter().map(|size| draft.fix(size)).collect::<Option<_>>()?;
        let mut elements = Vec::new();
        for point in points(&mut draft.graph, &sizes)? {
            let element = element(&mut draft.graph, self.id, &point);
            elements.push(Value { builder: self.builder, id: draft.fold(element, contents, STEPS)? });
        }
        Some(elements)
    }
}
