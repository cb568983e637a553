//! The values that cases run on, and how results are judged.

use crate::uop::{Bounds, Scalar, scalar};

/// Edge values of each dtype. Every pair of them meets in each binary op.
const EDGES: usize = 40;
/// Elements in an operand: all pairs of edges, then random ones. Each tested number of lanes divides it.
pub(super) const ELEMENTS: usize = 2304;

/// A number that looks random, and depends only on its arguments.
pub(super) fn noise(stream: u64, position: usize) -> u64 {
    let mix = |state: u64| (state ^ (state >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mix(mix(mix((stream << 32) + position as u64 + 1))).rotate_left(32)
}

fn edges(dtype: Scalar) -> Vec<u64> {
    if !dtype.is_float() {
        let (min, max) = (Bounds::of(dtype).min(), Bounds::of(dtype).max());
        let small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 127, 128, 255, 256, -1, -2, -7, -8, -129];
        // Each of these lies just past a tie of f16, bf16, f32 or f64, where rounding twice shows.
        let ties = [2049, 65519, 65520, (1 << 24) + 1, (1 << 30) + (1 << 22) + 1, (1 << 53) + 1];
        let wide = [(1 << 62) + (1 << 38) + 1, (1 << 62) + (1 << 54) + 1, 1 << 31, 1 << 32, -(1 << 31) - 1];
        let limits = [min, min + 1, max, max - 1, max / 2, max / 2 + 1];
        return [&small[..], &ties, &wide, &limits].concat().iter().map(|&n| scalar::wrap(dtype, n as u64)).collect();
    }
    let (infinity, sign) = (scalar::from_float(dtype, f64::INFINITY), 1 << (dtype.bits() - 1));
    let least_normal = 1 << infinity.trailing_zeros();
    let by_bits = [1, least_normal - 1, least_normal, infinity - 1, scalar::from_float(dtype, 1.0) + 1];
    let two = |power| 2f64.powi(power);
    let both_signs = [0.0, 0.5, 1.0, 2.0, 3.0, 128.5, two(31), two(63), f64::INFINITY];
    let ties = [1.0 + two(-11) + two(-40), 1.0 + two(-8) + two(-40), 65520.0];
    let others = [f64::NAN, 0.1, 2.5, std::f64::consts::PI, 255.5, -140.25, two(32), two(64), 1e22];
    let values = both_signs.iter().flat_map(|&value| [value, -value]).chain(ties).chain(others);
    values.map(|value| scalar::from_float(dtype, value)).chain(by_bits).chain(by_bits.map(|bits| bits | sign)).collect()
}

/// The first, second or third operand of ops on this dtype.
pub(super) fn operand(dtype: Scalar, which: usize) -> Vec<u64> {
    let edges = edges(dtype);
    debug_assert_eq!(edges.len(), EDGES);
    let lane = |position: usize| {
        let (row, column, random) = (position / EDGES, position % EDGES, noise(which as u64, position));
        match position % 3 {
            _ if dtype == Scalar::Bool => random & 1,
            _ if row < EDGES => edges[[row, column, (row * 7 + column * 3) % EDGES][which]],
            0 => scalar::wrap(dtype, random),
            _ if dtype.is_float() => scalar::from_float(dtype, random as i64 as f64 / 2f64.powi(60)),
            _ => scalar::wrap(dtype, (random as i64 >> (random % 64)) as u64),
        }
    };
    (0..ELEMENTS).map(lane).collect()
}

/// Terms whose sums and products of a few dozen are exact in any order. Integers take any value.
pub(super) fn terms(dtype: Scalar, stream: u64, count: usize) -> Vec<u64> {
    let lane = |position| match noise(stream, position) {
        random if dtype == Scalar::Bool => u64::from(random % 32 == 0),
        random if dtype.is_float() => {
            let size = [2.0, 0.5].get((random % 16) as usize).unwrap_or(&1.0);
            scalar::from_float(dtype, if random & 16 == 0 { *size } else { -size })
        }
        random => scalar::wrap(dtype, random),
    };
    (0..count).map(lane).collect()
}

/// How a float may differ from the evaluator's. Any NaN matches any other, and an infinity only itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Slack {
    /// By this many units in the last place. Zeros keep their signs.
    Ulps(u64),
    /// In the sign of a zero.
    ZeroSign,
}

impl Slack {
    pub const NONE: Self = Self::Ulps(0);

    pub fn admits(self, dtype: Scalar, got: u64, want: u64) -> bool {
        if got == want || !dtype.is_float() {
            return got == want;
        }
        let values = [got, want].map(|lane| scalar::to_float(dtype, lane));
        match self {
            _ if values.iter().any(|value| !value.is_finite()) => values.iter().all(|value| value.is_nan()),
            Self::ZeroSign => values == [0.0; 2],
            Self::Ulps(ulps) => got.abs_diff(want) <= ulps,
        }
    }
}

pub(super) fn show(dtype: Scalar, lane: u64) -> String {
    match dtype {
        Scalar::F64 => format!("{:?}", f64::from_bits(lane)),
        _ if dtype.is_float() => format!("{:?}", scalar::to_float(dtype, lane) as f32),
        _ => scalar::to_int(dtype, lane).to_string(),
    }
}

pub(super) fn to_bytes(dtype: Scalar, lanes: &[u64]) -> Vec<u8> {
    lanes.iter().flat_map(|lane| lane.to_le_bytes().into_iter().take(dtype.bytes())).collect()
}

/// A `bool` keeps its whole byte, so that one which is neither 0 nor 1 shows.
pub(super) fn to_lanes(dtype: Scalar, bytes: &[u8]) -> Vec<u64> {
    let held = if dtype == Scalar::Bool { Scalar::U8 } else { dtype };
    let lane = |bytes: &[u8]| scalar::wrap(held, bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte)));
    bytes.chunks(dtype.bytes()).map(lane).collect()
}
