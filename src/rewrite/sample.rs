//! Seeded values to test with, and how far apart two results are.

use crate::uop::{Bounds, DType, Graph, Id, Op, Scalar, Sources, scalar};

/// SplitMix64. Checks must give the same answer on every machine and in every release.
pub(crate) struct Random(pub u64);

const FLOAT_EDGES: &[f64] = &[
    0.0,
    1.0,
    f64::INFINITY,
    f64::NAN,
    2.0,
    0.5,
    3.0,
    1.5,
    0.1,
    127.0,
    255.5,
    256.0,
    65504.0,
    2147483648.0,
    1e19,
    1e-7,
];

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.next() % count as u64) as usize
    }

    /// An integer within the bounds, often at or near an end or zero.
    pub fn within(&mut self, bounds: Bounds) -> i128 {
        let step = self.below(3) as i128;
        match self.below(8) {
            0 => bounds.min() + step,
            1 => bounds.max() - step,
            2 => step - 1,
            _ => bounds.min() + i128::from(self.next()) % (bounds.max() - bounds.min() + 1),
        }
        .clamp(bounds.min(), bounds.max())
    }

    /// A lane that is often one where arithmetic goes wrong: a limit, a zero, a power of two, a NaN, a subnormal.
    pub fn edge(&mut self, kind: Scalar) -> u64 {
        let (sign, near) = (if self.below(2) == 0 { 1 } else { -1 }, self.below(3) as i128 - 1);
        let limit = if sign < 0 { Bounds::of(kind).min() } else { Bounds::of(kind).max() };
        match self.below(8) {
            _ if kind == Scalar::Bool => self.next() & 1,
            0 | 1 => scalar::wrap(kind, self.next()),
            2 if kind.is_float() => {
                let base = scalar::from_float(kind, [0.0, 1.0, f64::INFINITY, -0.0][self.below(4)]);
                scalar::wrap(kind, base.wrapping_add(near as u64))
            }
            3 if kind.is_float() => self.ordinary(kind),
            _ if kind.is_float() => scalar::from_float(kind, FLOAT_EDGES[self.below(FLOAT_EDGES.len())] * sign as f64),
            2 => scalar::from_int(kind, limit),
            5 => scalar::from_int(kind, limit + near),
            3 => scalar::from_int(kind, sign * (1 << self.below(kind.bits() as usize)) + near),
            4 => scalar::from_int(kind, near),
            _ => scalar::from_int(kind, self.below(21) as i128 - 4),
        }
    }

    /// A standard normal float, or a small integer.
    pub fn ordinary(&mut self, kind: Scalar) -> u64 {
        if !kind.is_float() {
            return scalar::from_int(kind, self.below(if kind == Scalar::Bool { 2 } else { 16 }) as i128);
        }
        let uniform_sum: f64 = (0..12).map(|_| (self.next() >> 40) as f64 / f64::from(1 << 24)).sum();
        scalar::from_float(kind, uniform_sum - 6.0)
    }
}

/// The lane without its sign, if it is a float. Signed inputs can make every logarithm's or root's sum NaN.
pub(crate) fn magnitude(kind: Scalar, lane: u64) -> u64 {
    if kind.is_float() { lane & !(1 << (kind.bits() - 1)) } else { lane }
}

/// How many values of the type lie between two lanes. NaNs are all alike, and zeros of two signs are not.
pub(crate) fn ulp_distance(kind: Scalar, a: u64, b: u64) -> u64 {
    let [x, y] = [a, b].map(|lane| scalar::to_float(kind, lane));
    if a == b || x.is_nan() && y.is_nan() {
        return 0;
    }
    if !kind.is_float() || !x.is_finite() || !y.is_finite() || x == y {
        return u64::MAX;
    }
    let sign = 1 << (kind.bits() - 1);
    let [a, b] = [a, b].map(|lane| i128::from(lane & !sign) * if lane & sign == 0 { 1 } else { -1 });
    u64::try_from(a.abs_diff(b)).unwrap_or(u64::MAX)
}

/// The relative error that two stages or devices may differ by.
pub(crate) fn tolerance(kind: Scalar) -> f64 {
    match kind {
        Scalar::F8E4M3 => 0.3,
        Scalar::F8E5M2 => 0.6,
        Scalar::BF16 => 2e-2,
        Scalar::F16 => 3e-3,
        Scalar::F32 | Scalar::F64 => 1e-4,
        _ => 0.0,
    }
}

/// Lanes as text: one value if all are the same, and otherwise the first few.
pub(crate) fn show_lanes(kind: Scalar, lanes: &[u64]) -> String {
    show_first_lanes(kind, lanes, 16)
}

pub(super) fn show_first_lanes(kind: Scalar, lanes: &[u64], most: usize) -> String {
    let show = |&lane: &u64| {
        let literal = crate::uop::text::literal::Literal::decode(kind, lane);
        literal.map_or_else(|| format!("nan (bits {lane:#x})"), |literal| literal.to_string())
    };
    match lanes {
        [first, rest @ ..] if rest.iter().all(|lane| lane == first) => show(first),
        _ => {
            let shown: Vec<String> = lanes.iter().take(most).map(show).collect();
            format!("[{}{}]", shown.join(", "), if lanes.len() > most { ", …" } else { "" })
        }
    }
}

/// The elements of a buffer.
pub(super) fn lanes_of(kind: Scalar, bytes: &[u8]) -> Vec<u64> {
    let lane = |bytes: &[u8]| scalar::wrap(kind, bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte)));
    bytes.chunks(kind.bytes()).map(lane).collect()
}

/// The node that has just these lanes.
pub(super) fn exactly(graph: &mut Graph, dtype: DType, lanes: &[u64]) -> Id {
    if lanes.iter().all(|&lane| lane == lanes[0]) {
        return graph.constant(dtype, lanes[0]);
    }
    let parts: Sources = lanes.iter().map(|&lane| graph.constant(dtype.with_lanes(1), lane)).collect();
    graph.apply(Op::Concat, &parts)
}
