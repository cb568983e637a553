//! Counter-based random numbers: each element follows from a seed and its own position, on every device.

use std::f64::consts::TAU;

use super::{Builder, Operand, Operands, Tensor, Value};
use crate::uop::DType;

/// The rotations of Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011), for alternate groups of four rounds.
const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
const PARITY: u32 = 0x1bd1_1bda;

fn words(long: Value<'_>) -> [Value<'_>; 2] {
    [long, long >> 32].map(|half| half.cast(DType::U32))
}

/// Its 20 rounds.
fn threefry<'b>(key: [Value<'b>; 2], counter: [Value<'b>; 2]) -> [Value<'b>; 2] {
    let key = [key[0], key[1], key[0] ^ key[1] ^ PARITY];
    let [mut a, mut b] = [counter[0] + key[0], counter[1] + key[1]];
    for group in 1..=5 {
        for rotation in ROTATIONS[(group + 1) % 2] {
            a = a + b;
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a;
        }
        (a, b) = (a + key[group % 3], b + key[(group + 1) % 3] + group as u32);
    }
    [a, b]
}

/// The high 24 bits as an `f32` from 0 up to 1.
fn fraction(bits: Value<'_>) -> Value<'_> {
    (bits >> 8).cast(DType::I32).cast(DType::F32) * (1.0 / f64::from(1 << 24))
}

impl Builder {
    /// Random `u32`: the first word of Threefry-2x32-20, keyed by the seed, of each element's position in row-major order.
    ///
    /// The seed is a number or any integer value, such as a variable or an element of a `state` that a later step counts up.
    #[track_caller]
    pub fn random_bits<'b>(&'b self, shape: impl Operands<'b>, seed: impl Into<Operand<'b>>) -> Tensor<'b> {
        self.random(shape.into_operands(), seed.into(), |[bits, _]| bits)
    }

    /// Like [`Builder::random_bits`], as `f32` that are uniform from 0 up to 1.
    #[track_caller]
    pub fn random_uniform<'b>(&'b self, shape: impl Operands<'b>, seed: impl Into<Operand<'b>>) -> Tensor<'b> {
        self.random(shape.into_operands(), seed.into(), |[bits, _]| fraction(bits))
    }

    /// Like [`Builder::random_bits`], as standard normal `f32`, by the Box-Muller transform of both words.
    #[track_caller]
    pub fn random_normal<'b>(&'b self, shape: impl Operands<'b>, seed: impl Into<Operand<'b>>) -> Tensor<'b> {
        self.random(shape.into_operands(), seed.into(), |[radius, angle]| {
            ((1.0 - fraction(radius)).ln() * -2.0).sqrt() * (fraction(angle) * TAU).sin()
        })
    }

    #[track_caller]
    fn random<'b>(
        &'b self,
        shape: Vec<Operand<'b>>,
        seed: Operand<'b>,
        make: fn([Value<'b>; 2]) -> Value<'b>,
    ) -> Tensor<'b> {
        let like = self.full(DType::BOOL, shape, false);
        let (all, seed) = (like.reshape([-1]), self.constant(DType::U64, seed));
        let position = self.range(all.size(0));
        let value = make(threefry(words(seed), words(position.cast(DType::U64))));
        let buffer = self.temp(value.dtype(), &all.max_shape());
        buffer.store([position], value);
        buffer.tensor().slice(0, 0, all.size(0)).reshape(like.shape())
    }
}
