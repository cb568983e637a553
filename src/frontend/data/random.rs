//! Seeded random contents for buffers.

use std::f64::consts::TAU;

use crate::uop::{BufferDecl, Role, Scalar, scalar};

/// A larger buffer draws its elements from this many, which is several times faster than making each.
const POOL: usize = 1 << 16;
/// The longest vector of weights that is taken to hold one number for each channel.
const CHANNELS: u64 = 1 << 16;

/// Fills a buffer with values that depend only on the seed and its declaration.
///
/// Floats are standard normal, and integers lie in 0..100. Weights are scaled to keep a deep model's values near 1.
pub(crate) fn fill_random(memory: &mut [u8], dtype: Scalar, decl: &BufferDecl, seed: u64) {
    let mut random = SplitMix(decl.name.bytes().fold(seed, |state, byte| SplitMix(state ^ u64::from(byte)).next()));
    let (width, floats) = (dtype.bytes(), Floats::of(decl));
    let mut lane = || match dtype {
        Scalar::Bool => random.next() & 1,
        _ if dtype.is_float() => scalar::from_float(dtype, floats.draw(&mut random)),
        _ => random.next() % 100,
    };
    let (pool, rest) = memory.split_at_mut(memory.len().min(POOL * width));
    pool.chunks_exact_mut(width).for_each(|element| element.copy_from_slice(&lane().to_le_bytes()[..width]));
    match width {
        1 => resample::<1>(pool, rest, random),
        2 => resample::<2>(pool, rest, random),
        4 => resample::<4>(pool, rest, random),
        _ => resample::<8>(pool, rest, random),
    }
}

fn resample<const WIDTH: usize>(pool: &[u8], memory: &mut [u8], mut random: SplitMix) {
    let (pool, _) = pool.as_chunks::<WIDTH>();
    for elements in memory.as_chunks_mut::<WIDTH>().0.chunks_mut(4) {
        let draws = random.next();
        for (position, element) in elements.iter_mut().enumerate() {
            *element = pool[(draws >> (16 * position)) as usize % POOL];
        }
    }
}

#[derive(Clone, Copy)]
enum Floats {
    /// Normal, with this standard deviation.
    Normal(f64),
    /// From 0.5 to 1, which suits a variance, a gain and a bias alike.
    Positive,
}

impl Floats {
    fn of(decl: &BufferDecl) -> Self {
        let sides: Vec<u64> = decl.shape.iter().copied().filter(|&side| side > 1).collect();
        let size = decl.size().max(1);
        match sides[..] {
            _ if decl.role != Role::Weight => Self::Normal(1.0),
            [] | [0..=CHANNELS] => Self::Positive,
            [outputs, _, _, ..] => Self::Normal(((size / outputs).max(1) as f64).sqrt().recip()),
            // Either side of a matrix may be the one that is summed over, so take their geometric mean.
            _ => Self::Normal((size as f64).powf(-0.25)),
        }
    }

    fn draw(self, random: &mut SplitMix) -> f64 {
        let Self::Normal(deviation) = self else { return 0.5 + random.unit() / 2.0 };
        let value = (-2.0 * random.unit().ln()).sqrt() * (TAU * random.unit()).cos() * deviation;
        // Subnormals are slow on some devices, and f16 has the largest.
        value.abs().max(half::f16::MIN_POSITIVE.into()).copysign(value)
    }
}

/// Its sequence is fixed here rather than by a crate's version, so a seed means the same data in every release.
struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Above 0, up to 1.
    fn unit(&mut self) -> f64 {
        ((self.next() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }
}
