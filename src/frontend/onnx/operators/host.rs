//! The operators whose results have sizes that depend on data. They run on the host, between two programs.

use std::cmp::Ordering;

use super::Run::Host;
use super::{Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::HostTensor;
use crate::frontend::data::{element_count, zeroed};
use crate::frontend::onnx::graph::{Node, axis_among};
use crate::frontend::onnx::{Array, Value};
use crate::uop::{Scalar, scalar};

pub(super) static OPERATORS: &[Operator] = &[
    op("NonZero", 1, "", Host(non_zero)),
    op("Compress", 2, "axis", Host(compress)),
    op("Unique", 1, "axis sorted", Host(unique)),
    op("NonMaxSuppression", 5, "center_point_box", Host(suppress)),
];

fn host(inputs: &[Value], input: usize) -> Result<&HostTensor> {
    let Some(array) = inputs.get(input).and_then(|value| value.members().first()) else {
        bail!(Invalid, "input {input} is missing")
    };
    array.to_host()
}

fn singles(tensor: &HostTensor) -> Vec<f32> {
    match tensor.dtype() {
        Scalar::F32 => tensor.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        dtype => tensor.lanes().map(|lane| f32::from_bits(scalar::cast(dtype, Scalar::F32, lane) as u32)).collect(),
    }
}

fn true_positions(tensor: &HostTensor) -> Vec<u64> {
    /// The positions of the elements that have any of these bits. Each is written, and kept without a branch.
    fn having<const WIDTH: usize>(bytes: &[u8], bits: u64) -> Vec<u64> {
        const BLOCK: usize = 1024;
        let (mut found, mut block) = (Vec::new(), [0; BLOCK]);
        for (start, elements) in (0..).step_by(BLOCK).zip(bytes.as_chunks::<WIDTH>().0.chunks(BLOCK)) {
            let mut count = 0;
            for (position, element) in (start..).zip(elements) {
                let mut lane = [0; 8];
                lane[..WIDTH].copy_from_slice(element);
                block[count] = position;
                count += usize::from(u64::from_le_bytes(lane) & bits != 0);
            }
            found.extend_from_slice(&block[..count]);
        }
        found
    }
    let (width, bytes) = (tensor.dtype().bytes(), tensor.bytes());
    // A float's sign alone leaves it zero.
    let bits = u64::MAX >> (64 - 8 * width + usize::from(tensor.dtype().is_float()));
    [having::<1>, having::<2>, having::<4>, having::<8>][width.ilog2() as usize](bytes, bits)
}

fn integers(shape: &[u64], all: impl Iterator<Item = u64>) -> Result<Array> {
    HostTensor::from_lanes(Scalar::I64, shape, all).map(Array::from)
}

fn non_zero(_: &Node, inputs: &[Value]) -> Result<Vec<Array>> {
    let (shape, mut rest) = (host(inputs, 0)?.shape(), true_positions(host(inputs, 0)?));
    let mut bytes = zeroed(8 * shape.len() as u64 * rest.len() as u64)?;
    for (axis, row) in bytes.as_chunks_mut().0.chunks_mut(rest.len().max(1)).enumerate() {
        let (stride, mut coordinate) = (element_count(&shape[axis + 1..]), 0);
        for (written, position) in row.iter_mut().zip(&mut rest) {
            // Neighbours mostly share a coordinate, which spares its division.
            if stride == 1 {
                coordinate = *position;
            } else if position.wrapping_sub(coordinate * stride) >= stride {
                coordinate = *position / stride;
            }
            (*written, *position) = (coordinate.to_le_bytes(), *position - coordinate * stride);
        }
    }
    Ok(vec![HostTensor::new(Scalar::I64, &[shape.len() as u64, rest.len() as u64], bytes)?.into()])
}

/// A tensor's slices along the attribute `axis`, or its elements.
struct Slices<'a> {
    tensor: &'a HostTensor,
    shape: Vec<u64>,
    axis: usize,
}

impl<'a> Slices<'a> {
    fn of(node: &Node, tensor: &'a HostTensor) -> Result<Self> {
        Ok(match node.given_int("axis")? {
            Some(axis) => {
                Self { tensor, shape: tensor.shape().to_vec(), axis: axis_among(axis, tensor.shape().len())? as usize }
            }
            None => Self { tensor, shape: vec![element_count(tensor.shape())], axis: 0 },
        })
    }

    /// The lanes of these slices, as a tensor of them has them.
    fn lanes(&self, picked: &[u64]) -> impl Iterator<Item = u64> {
        let (count, inner) = (self.shape[self.axis], element_count(&self.shape[self.axis + 1..]));
        let outer = if self.shape.contains(&0) { 0 } else { element_count(&self.shape[..self.axis]) };
        let starts = (0..outer).flat_map(move |outer| picked.iter().map(move |slice| (outer * count + slice) * inner));
        starts.flat_map(move |start| start..start + inner).filter_map(|position| self.tensor.lane(position))
    }

    fn pick(&self, picked: &[u64]) -> Result<Array> {
        let mut shape = self.shape.clone();
        shape[self.axis] = picked.len() as u64;
        HostTensor::from_lanes(self.tensor.dtype(), &shape, self.lanes(picked)).map(Array::from)
    }

    /// By their elements in order, with NaN last.
    fn compare(&self, a: u64, b: u64) -> Ordering {
        let (dtype, a, b) = (self.tensor.dtype(), [a], [b]);
        let order = |(a, b): (u64, u64)| match [a, b].map(|lane| scalar::to_float(dtype, lane)) {
            [x, y] if dtype.is_float() => x.partial_cmp(&y).unwrap_or(x.is_nan().cmp(&y.is_nan())),
            _ => scalar::to_int(dtype, a).cmp(&scalar::to_int(dtype, b)),
        };
        self.lanes(&a).zip(self.lanes(&b)).map(order).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
}

fn compress(node: &Node, inputs: &[Value]) -> Result<Vec<Array>> {
    let (slices, mut picked) = (Slices::of(node, host(inputs, 0)?)?, true_positions(host(inputs, 1)?));
    picked.retain(|&slice| slice < slices.shape[slices.axis]);
    Ok(vec![slices.pick(&picked)?])
}

fn unique(node: &Node, inputs: &[Value]) -> Result<Vec<Array>> {
    let slices = Slices::of(node, host(inputs, 0)?)?;
    let count = slices.shape[slices.axis];
    ensure!(count <= 1 << 32, Limit, "{count} slices are past the limit of 2^32");
    let mut order: Vec<u64> = (0..count).collect();
    order.sort_by(|&a, &b| slices.compare(a, b));
    let mut groups: Vec<&[u64]> = order.chunk_by(|&a, &b| slices.compare(a, b).is_eq()).collect();
    if !node.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let (firsts, mut inverse): (Vec<u64>, _) = (groups.iter().map(|group| group[0]).collect(), vec![0; order.len()]);
    for (number, group) in (0..).zip(&groups) {
        group.iter().for_each(|&slice| inverse[slice as usize] = number);
    }
    let (length, counts) = ([firsts.len() as u64], groups.iter().map(|group| group.len() as u64));
    Ok(vec![
        slices.pick(&firsts)?,
        integers(&length, firsts.into_iter())?,
        integers(&[count], inverse.into_iter())?,
        integers(&length, counts)?,
    ])
}

fn suppress(node: &Node, inputs: &[Value]) -> Result<Vec<Array>> {
    let (boxes, scores) = (host(inputs, 0)?, host(inputs, 1)?);
    let (&[batches, count, 4], &[same, classes, alike]) = (boxes.shape(), scores.shape()) else {
        bail!(Invalid, "boxes of {:?} and scores of {:?} do not fit", boxes.shape(), scores.shape())
    };
    ensure!(
        (batches, count) == (same, alike),
        Invalid,
        "boxes of {:?} and scores of {:?} do not fit",
        boxes.shape(),
        scores.shape()
    );
    let setting = |input: usize| host(inputs, input).ok().and_then(|tensor| singles(tensor).first().copied());
    let (most, overlap, least) = (setting(2).unwrap_or(0.0) as usize, setting(3).unwrap_or(0.0), setting(4));
    let (corners, scores) = (singles(boxes), singles(scores));
    let is_centred = node.flag("center_point_box", false)?;
    let sides = |corners: &[f32; 4]| {
        [0, 1].map(|axis| match [corners[axis], corners[axis + 2]] {
            [centre, length] if is_centred => [centre - length / 2.0, centre + length / 2.0],
            [a, b] => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<[[f32; 2]; 2]> = corners.as_chunks().0.iter().map(sides).collect();
    let shared = |a: usize, b: usize| -> f32 {
        boxes[a].iter().zip(&boxes[b]).map(|(a, b)| (a[1].min(b[1]) - a[0].max(b[0])).max(0.0)).product()
    };
    let mut selected = Vec::new();
    for (row, scores) in (0..).zip(scores.chunks((count as usize).max(1))) {
        let (first, mut kept) = ((row / classes * count) as usize, Vec::<usize>::new());
        let mut order: Vec<usize> =
            (0..scores.len()).filter(|&at| least.is_none_or(|least| scores[at] > least)).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for own in order.into_iter().map(|at| first + at) {
            let hides = |&other: &usize| {
                shared(own, other) / (shared(own, own) + shared(other, other) - shared(own, other)) > overlap
            };
            if kept.len() == most {
                break;
            } else if !kept.iter().any(hides) {
                kept.push(own);
            }
        }
        selected.extend(kept.into_iter().flat_map(|own| [row / classes, row % classes, (own - first) as u64]));
    }
    Ok(vec![integers(&[selected.len() as u64 / 3, 3], selected.into_iter())?])
}
