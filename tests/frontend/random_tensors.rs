//! Random programs over tensors, with writes among them, against arrays that are computed at once.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uopc::frontend::{Builder, Tensor};
use uopc::uop::DType;

use crate::interpret;

const STATE: [usize; 3] = [2, 3, 4];

#[derive(Clone, Debug)]
struct Array {
    shape: Vec<usize>,
    elements: Vec<i32>,
}

impl Array {
    fn from_fn(shape: Vec<usize>, element: impl Fn(Vec<usize>) -> i32) -> Self {
        let indices = |flat: usize| {
            (0..shape.len()).map(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect()
        };
        Self { elements: (0..shape.iter().product()).map(|flat| element(indices(flat))).collect(), shape }
    }

    /// Broadcasts.
    fn at(&self, indices: &[usize]) -> i32 {
        let own = indices[indices.len() - self.shape.len()..].iter().zip(&self.shape);
        self.elements[own.fold(0, |flat, (index, size)| flat * size + index % size)]
    }

    /// With an axis of another size, whose element `i` is `element(this array along that axis, i)`.
    fn along(&self, axis: usize, size: usize, element: impl Fn(&[i32], usize) -> i32) -> Self {
        let with = |list: &[usize], value| [&list[..axis], &[value], &list[axis + 1..]].concat();
        Self::from_fn(with(&self.shape, size), |indices| {
            let line: Vec<i32> = (0..self.shape[axis]).map(|at| self.at(&with(&indices, at))).collect();
            element(&line, indices[axis])
        })
    }
}

type Pair<'b> = (Tensor<'b>, Array);

fn movement<'b>((tensor, array): Pair<'b>, kind: usize, [first, second, third]: [usize; 3]) -> Pair<'b> {
    let (axis, other) = (first % 3, second % 3);
    let size = array.shape[axis];
    match kind {
        0 => (tensor.flip(axis as isize), array.along(axis, size, |line, at| line[size - 1 - at])),
        1 => {
            let swapped = |mut list: Vec<usize>| (list.swap(axis, other), list).1;
            let moved = Array::from_fn(swapped(array.shape.clone()), |indices| array.at(&swapped(indices)));
            (tensor.transpose(axis as isize, other as isize), moved)
        }
        2 => {
            let mut shape = array.shape.clone();
            let factor = (2..=size).find(|factor| size % factor == 0).unwrap_or(1);
            shape[axis] /= factor;
            shape[other] *= factor;
            (tensor.reshape(&shape[..]), Array { shape, ..array })
        }
        _ => {
            let (start, step) = (second % size, 1 + third % 2);
            let length = (size - start).div_ceil(step);
            (
                tensor.slice_by(axis as isize, start, length, step as u32),
                array.along(axis, length, |line, at| line[start + at * step]),
            )
        }
    }
}

fn computation<'b>(
    builder: &'b Builder,
    (tensor, array): Pair<'b>,
    other: Pair<'b>,
    kind: usize,
    [first, second]: [usize; 2],
) -> Pair<'b> {
    let (axis, signed_axis, size) = (first % 3, (first % 3) as isize, array.shape[first % 3]);
    let sum = |line: &[i32]| line.iter().fold(0i32, |sum, &term| sum.wrapping_add(term));
    let fits = array.shape.iter().zip(&other.1.shape).all(|(&a, &b)| a == b || a == 1 || b == 1);
    match kind {
        0 => (tensor.sum(&[signed_axis]).unsqueeze(signed_axis), array.along(axis, 1, |line, _| sum(line))),
        1 if size < 6 => {
            let padded = array.along(axis, size + 2, |line, at| *line.get(at.wrapping_sub(second % 3)).unwrap_or(&9));
            (tensor.pad(signed_axis, second % 3, 2 - second % 3, 9), padded)
        }
        2 => {
            let gathered = array.along(axis, 3, |line, at| *line.get((at * 2).wrapping_sub(second % 2)).unwrap_or(&0));
            (tensor.gather(signed_axis, builder.arange(3) * 2 - second % 2), gathered)
        }
        3 if size > 1 => (
            tensor.unfold(signed_axis, 2, 1, 1).sum(&[-1]),
            array.along(axis, size - 1, |line, at| sum(&line[at..at + 2])),
        ),
        4 => (tensor.contiguous(), array),
        _ if fits => {
            let shape = array.shape.iter().zip(&other.1.shape).map(|(&a, &b)| a.max(b)).collect();
            (
                tensor * 3 - other.0,
                Array::from_fn(shape, |at| array.at(&at).wrapping_mul(3).wrapping_sub(other.1.at(&at))),
            )
        }
        _ => (tensor ^ 5, Array::from_fn(array.shape.clone(), |at| array.at(&at) ^ 5)),
    }
}

fn check(steps: Vec<[usize; 6]>) {
    let builder = Builder::new("random");
    let buffer = builder.state("state", DType::I32, &STATE.map(|side| side as u64));
    let positions = Array { shape: STATE.into(), elements: (0..24).collect() };
    let mut state = positions.clone();
    let mut pool = vec![(buffer.tensor(), state.clone())];
    for [kind, left, right, first, second, third] in steps {
        let [left, right] = [left, right].map(|back| pool[pool.len() - 1 - back % pool.len().min(4)].clone());
        pool.push(match kind % 15 {
            kind @ 0..4 => movement(left, kind, [first, second, third]),
            kind @ 4..12 => computation(&builder, left, right, kind - 4, [first, second]),
            _ => {
                let (view, places) =
                    movement((buffer.tensor(), positions.clone()), third % 4, [first, second, third / 4]);
                let (mut tensor, mut array) = left;
                for axis in 0..3 {
                    if array.shape[axis] != places.shape[axis] {
                        (tensor, array) = (tensor.slice(axis as isize, 0, 1), array.along(axis, 1, |line, _| line[0]));
                    }
                }
                view.assign(tensor);
                let written = Array::from_fn(places.shape.clone(), |at| array.at(&at));
                places
                    .elements
                    .iter()
                    .zip(written.elements)
                    .for_each(|(&place, value)| state.elements[place as usize] = value);
                (buffer.tensor(), state.clone())
            }
        });
    }
    let outputs: Vec<(String, &Pair<'_>)> =
        pool.iter().rev().step_by(5).zip(0..).map(|(pair, at)| (format!("out{at}"), pair)).collect();
    outputs.iter().for_each(|(name, (tensor, _))| _ = tensor.output(name));
    let mut instance = interpret(&builder);
    instance.write("state", &positions.elements).unwrap();
    instance.run().unwrap();
    assert_eq!(instance.read::<i32>("state").unwrap(), state.elements);
    for (name, (_, array)) in outputs {
        assert_eq!(instance.read::<i32>(&name).unwrap(), array.elements, "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn lazy_tensors_give_what_eager_arrays_do(steps in prop::collection::vec(prop::array::uniform6(0..120usize), 1..24)) {
        check(steps);
    }
}
