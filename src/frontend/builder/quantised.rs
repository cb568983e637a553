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
        let (blocks, layout) = match self.blocks("unpack", format) {
            Ok(found) => found,
            Err(failed) => return failed,
        };
        let elements = match layout {
            Layout::Centred(digits, 0) => float(digits(&blocks)) * blocks.half(0),
            // Each step is exact, so it can be spelt as one multiply-add.
            Layout::Centred(digits, middle) => float(digits(&blocks)) * blocks.half(0) + blocks.half(0) * -middle,
            Layout::Other(elements) => elements(&blocks),
        };
        let mut shape = self.shape();
        shape[self.rank() - 1] = blocks.outer[self.rank() - 1] * format.elements();
        elements.reshape(shape)
    }

    /// The product of `[..., k]` with the transpose of a matrix of quantised rows, as [`Tensor::unpack`] takes them.
    /// For `Q4_0`, `Q5_0` and `Q8_0` this tensor is rounded to bytes, as in [`Tensor::matmul_scaled`].
    #[track_caller]
    pub fn matmul_quantised(self, rows: Self, format: BlockFormat) -> Self {
        // The fields are cut out of bytes that are broadcast already, or they would be stored.
        let own = self.shape();
        let all = rows.expand([&own[..own.len().saturating_sub(1)], &rows.shape()].concat());
        match all.blocks("matmul_quantised", format) {
            Ok((blocks, Layout::Centred(digits, middle))) => {
                let scales = Blocks { sides: &[], outer: blocks.outer.clone(), ..blocks }.half(0);
                self.matmul_scaled(digits(&blocks).cast(DType::I32) - middle, scales)
            }
            Ok(_) => self.matmul(rows.unpack(format).transpose(0, 1)),
            Err(failed) => failed,
        }
    }

    /// The product of `[..., k]` with `n` rows that come as blocks of integers, each block with a scale. `scales` is
    /// `[n, blocks]`, and `digits` has further axes for a block; either may be broadcast to this tensor's leading axes.
    ///
    /// This tensor is first rounded to bytes, in such blocks: each element moves by up to 1/254 of the largest of its
    /// block. Processors then multiply integers, which is faster than [`Tensor::matmul`]. The result is `f32[..., n]`.
    #[track_caller]
    pub fn matmul_scaled(self, digits: Self, scales: Self) -> Self {
        /// Adding it rounds to an integer, and leaves that in the low bits.
        const ROUNDER: f64 = 12_582_912.0;
        let (own, sides, from) = (self.shape(), digits.shape(), scales.rank());
        let mut fits = false;
        let checked = self.derive("matmul_scaled", |graph, shape| {
            let are_integers = graph.dtype(digits.id).is_int() && graph.dtype(self.id).is_float();
            ensure!(are_integers, Invalid, "it takes floats and integers");
            fits = !shape.is_empty() && (2..sides.len()).contains(&from);
            ensure!(fits, Invalid, "it takes rows, scales for rows of blocks, and digits with more axes than those");
            Ok(self.id)
        });
        if !fits {
            return checked;
        }
        let one = self.builder.constant(DType::INDEX, 1);
        let (rows, block) = ([&own[..own.len() - 1], &[one, sides[from - 1]]].concat(), &sides[from..]);
        let length = block.iter().fold(one, |length, &side| length * side);
        let x = self.cast(DType::F32).reshape([&rows[..], &[length]].concat());
        let steps = (x.abs().max(&[-1]) / 127).maximum(f64::from(f32::MIN_POSITIVE));
        let bytes = (x / steps.unsqueeze(-1) + ROUNDER).bitcast(DType::I32).cast(DType::I8).contiguous();
        let bytes = bytes.reshape([&rows[..], block].concat()).cast(DType::I32);
        let within: Vec<isize> = (-(block.len() as isize)..0).collect();
        (float((bytes * digits.cast(DType::I32)).sum(&within)) * float(scales) * steps).sum(&[-1])
    }

    /// Or else the tensor that stands for the error.
    #[track_caller]
    fn blocks(self, what: &str, format: BlockFormat) -> Result<(Blocks<'b>, Layout), Self> {
        let mut found = None;
        let checked = self.derive(what, |graph, shape| {
            let Some(&(_, sides, layout)) = LAYOUTS.iter().find(|layout| layout.0 == format) else {
                bail!(Unsupported, "{format} blocks are not supported")
            };
            let (dtype, row) = (graph.dtype(self.id), shape.last().and_then(|&size| graph.const_int(size)));
            let (row, bytes, shape) = (row.map(|row| row as u64), format.bytes(), Shape(graph, shape));
            let fits = dtype == DType::U8 && row.is_some_and(|row| row.is_multiple_of(bytes));
            ensure!(fits, Invalid, "the rows of {dtype}{shape} are not whole {format} blocks, of {bytes} u8 each");
            found = row.map(|row| (row / bytes, sides, layout));
            Ok(self.id)
        });
        let (count, sides, layout) = found.ok_or(checked)?;
        let rows = self.shape()[..self.rank() - 1].into_operands();
        let bytes = self.reshape([rows, [count, format.bytes()].into_operands()].concat());
        Ok((Blocks { bytes, outer: bytes.shape()[..self.rank()].to_vec(), sides }, layout))
    }
}

type Unpack = for<'b> fn(&Blocks<'b>) -> Tensor<'b>;

#[derive(Clone, Copy)]
enum Layout {
    /// These digits less their middle value, times the half that a block starts with.
    Centred(Unpack, i32),
    Other(Unpack),
}

/// Each format with the axes that its elements form within a block. Along those, every field is at a linear position.
const LAYOUTS: [(BlockFormat, &[u64], Layout); 8] = [
    (BlockFormat::Q4_0, &[2, 16], Layout::Centred(|b| b.nibbles(2, &[1, 16], 0), 8)),
    (BlockFormat::Q4_1, &[2, 16], Layout::Other(|b| float(b.nibbles(4, &[1, 16], 0)) * b.half(0) + b.half(2))),
    (BlockFormat::Q5_0, &[2, 16], Layout::Centred(|b| b.five_bits(2), 16)),
    (BlockFormat::Q5_1, &[2, 16], Layout::Other(|b| float(b.five_bits(4)) * b.half(0) + b.half(2))),
    (BlockFormat::Q8_0, &[32], Layout::Centred(|b| b.field(2, DType::I8, &[32]), 0)),
    (BlockFormat::Q4_K, &[2, 2, 2, 32], Layout::Other(|b| b.scaled_in_eight(b.nibbles(16, &[2, 2, 1, 32], 2)))),
    (BlockFormat::Q5_K, &[2, 2, 2, 32], Layout::Other(five_bits_in_eight)),
    (BlockFormat::Q6_K, &[2, 2, 2, 2, 16], Layout::Other(six_bits_in_sixteen)),
];

fn five_bits_in_eight<'b>(b: &Blocks<'b>) -> Tensor<'b> {
    let high = (b.field(16, DType::U8, &[32]) >> b.count(&[2, 2, 2, 1]).cast(DType::U8)) & 1;
    b.scaled_in_eight(b.nibbles(48, &[2, 2, 1, 32], 2) | (high << 4))
}

fn six_bits_in_sixteen<'b>(b: &Blocks<'b>) -> Tensor<'b> {
    let high = (b.field(128, DType::U8, &[2, 1, 1, 2, 16]) >> (b.count(&[2, 2, 1, 1]).cast(DType::U8) * 2)) & 3;
    let scale = b.half(208) * float(b.field(192, DType::I8, &[2, 2, 2, 2, 1]));
    (float(b.nibbles(0, &[2, 1, 2, 2, 16], 1) | (high << 4)) - 32) * scale
}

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
