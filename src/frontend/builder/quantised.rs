//! GGML's quantised blocks, as operations on their bytes.

use super::{Operands, Tensor, Value};
use crate::error::{bail, ensure};
use crate::frontend::BlockFormat;
use crate::uop::DType;
use crate::uop::tensor::Shape;

impl<'b> Tensor<'b> {
    /// The `f32` elements of quantised rows: the last axis of this `u8` tensor holds whole blocks, and that of the result
    /// their elements. A product with unpacked weights reads only their bytes.
    #[track_caller]
    pub fn unpack(self, format: BlockFormat) -> Self {
        let mut found = None;
        let checked = self.derive("unpack", |graph, shape| {
            let Some(&(_, sides, unpack)) = LAYOUTS.iter().find(|layout| layout.0 == format) else {
                bail!(Unsupported, "{format} blocks are not supported")
            };
            let (dtype, row) = (graph.dtype(self.id), shape.last().and_then(|&size| graph.const_int(size)));
            let (row, bytes, shape) = (row.map(|row| row as u64), format.bytes(), Shape(graph, shape));
            let fits = dtype == DType::U8 && row.is_some_and(|row| row.is_multiple_of(bytes));
            ensure!(fits, Invalid, "the rows of {dtype}{shape} are not whole {format} blocks, of {bytes} u8 each");
            found = row.map(|row| (row / bytes, sides, unpack));
            Ok(self.id)
        });
        let Some((count, sides, unpack)) = found else { return checked };
        let rows = &self.shape()[..self.rank() - 1];
        let shape = |inner: &[u64]| [rows.into_operands(), inner.into_operands()].concat();
        let bytes = self.reshape(shape(&[count, format.bytes()]));
        let blocks = Blocks { bytes, outer: bytes.shape()[..self.rank()].to_vec(), sides };
        unpack(&blocks).reshape(shape(&[count * format.elements()]))
    }
}

type Unpack = for<'b> fn(&Blocks<'b>) -> Tensor<'b>;

/// Each format with the axes that its elements form within a block. Along those, every field is at a linear position.
const LAYOUTS: [(BlockFormat, &[u64], Unpack); 8] = [
    (BlockFormat::Q4_0, &[2, 16], |b| b.centred(b.nibbles(2, &[1, 16], 0), 8)),
    (BlockFormat::Q4_1, &[2, 16], |b| float(b.nibbles(4, &[1, 16], 0)) * b.half(0) + b.half(2)),
    (BlockFormat::Q5_0, &[2, 16], |b| b.centred(b.five_bits(2), 16)),
    (BlockFormat::Q5_1, &[2, 16], |b| float(b.five_bits(4)) * b.half(0) + b.half(2)),
    (BlockFormat::Q8_0, &[32], |b| float(b.field(2, DType::I8, &[32])) * b.half(0)),
    (BlockFormat::Q4_K, &[2, 2, 2, 32], |b| b.scaled_in_eight(b.nibbles(16, &[2, 2, 1, 32], 2))),
    (BlockFormat::Q5_K, &[2, 2, 2, 32], |b| {
        let high = (b.field(16, DType::U8, &[32]) >> b.count(&[2, 2, 2, 1]).cast(DType::U8)) & 1;
        b.scaled_in_eight(b.nibbles(48, &[2, 2, 1, 32], 2) | (high << 4))
    }),
    (BlockFormat::Q6_K, &[2, 2, 2, 2, 16], |b| {
        let high = (b.field(128, DType::U8, &[2, 1, 1, 2, 16]) >> (b.count(&[2, 2, 1, 1]).cast(DType::U8) * 2)) & 3;
        let scale = b.half(208) * float(b.field(192, DType::I8, &[2, 2, 2, 2, 1]));
        (float(b.nibbles(0, &[2, 1, 2, 2, 16], 1) | (high << 4)) - 32) * scale
    }),
];

fn float(numbers: Tensor<'_>) -> Tensor<'_> {
    numbers.cast(DType::F32)
}

/// Its fields come broadcast to every element. Arithmetic before a broadcast would be stored, beside the weights.
struct Blocks<'b> {
    bytes: Tensor<'b>,
    /// The axes that count blocks, and those within one.
    outer: Vec<Value<'b>>,
    sides: &'static [u64],
}

impl<'b> Blocks<'b> {
    /// The array of this dtype and shape that starts at a byte of each block.
    fn field(&self, start: u64, dtype: DType, sides: &[u64]) -> Tensor<'b> {
        let (width, missing) = (dtype.bytes() as u64, vec![1; self.sides.len() - sides.len()]);
        let shape =
            |sides: &[u64]| [self.outer[..].into_operands(), [sides, &[width]].concat().into_operands()].concat();
        let bytes = self.bytes.slice(-1, start, sides.iter().product::<u64>() * width);
        bytes.reshape(shape(&[&missing, sides].concat())).expand(shape(self.sides)).bitcast(dtype).squeeze(-1)
    }

    fn half(&self, start: u64) -> Tensor<'b> {
        float(self.field(start, DType::F16, &[]))
    }

    /// Digits less their middle value, times the scale. Each step is exact, so it can be spelt as one multiply-add.
    fn centred(&self, digits: Tensor<'b>, middle: i32) -> Tensor<'b> {
        float(digits) * self.half(0) + self.half(0) * -middle
    }

    /// 0, 1, 2, ... in this shape.
    fn count(&self, sides: &[u64]) -> Tensor<'b> {
        self.bytes.builder.arange(sides.iter().product::<u64>()).reshape(sides)
    }

    /// Whether an element is the first along an axis of two.
    fn is_first(&self, axis: usize) -> Tensor<'b> {
        self.count(&[2]).eq(0).along(axis as isize, self.sides.len())
    }

    /// The low halves of some bytes, and then along an axis their high halves.
    fn nibbles(&self, start: u64, sides: &[u64], axis: usize) -> Tensor<'b> {
        let bytes = self.field(start, DType::U8, sides);
        self.is_first(axis).select(bytes & 15, bytes >> 4)
    }

    /// A word with the fifth bit of each element, and then their nibbles.
    fn five_bits(&self, start: u64) -> Tensor<'b> {
        let high = (self.field(start, DType::U32, &[]) >> self.count(&[2, 16]).cast(DType::U32)) & 1;
        self.nibbles(start + 4, &[1, 16], 0).cast(DType::U32) | (high << 4)
    }

    /// Eight runs each have a scale and an offset of 6 bits, in units of two halves. The first four of each are the low
    /// bits of four bytes. The others have their top bits above those, and the rest in the nibbles of four more.
    fn scaled_in_eight(&self, digits: Tensor<'b>) -> Tensor<'b> {
        let [scales, offsets, rest] = [4, 8, 12].map(|start| self.field(start, DType::U8, &[2, 2, 1]));
        let six_bits = |own: Tensor<'b>, low| float(self.is_first(0).select(own & 63, (own >> 6 << 4) | low));
        float(digits) * (self.half(0) * six_bits(scales, rest & 15)) - self.half(2) * six_bits(offsets, rest >> 4)
    }
}
