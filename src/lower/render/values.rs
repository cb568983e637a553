//! The C-like renderer's constants, and the ops that only move lanes.

use super::c_like::Writer;
use crate::uop::{DType, Scalar, scalar};

/// Vectors are held with a power of two of lanes.
pub(super) fn padded(dtype: DType) -> DType {
    dtype.with_lanes(dtype.lanes().next_power_of_two())
}

impl Writer<'_> {
    pub fn constant(&mut self, dtype: DType, bits: u64) -> String {
        let lane = dtype.scalar();
        if dtype.is_vector() {
            let held = self.held_as(dtype);
            let one = self.constant(held.with_lanes(1), if dtype.is_bool() { bits.wrapping_neg() } else { bits });
            return self.dialect.splat(&mut self.prelude, held, &one);
        }
        if let Some(own) = self.dialect.literal(lane, bits) {
            return own;
        }
        let text = match lane {
            Scalar::F32 | Scalar::F64 if !scalar::to_float(lane, bits).is_finite() => {
                let raw = DType::from(lane.to_int(false));
                let digits = format!("(({}){bits}u)", self.dialect.scalar_type(raw.scalar()));
                return self.dialect.bitcast(&mut self.prelude, raw, dtype, &digits);
            }
            Scalar::F32 => format!("{:?}f", f32::from_bits(bits as u32)),
            Scalar::F64 => format!("{:?}", f64::from_bits(bits)),
            Scalar::U32 | Scalar::U64 => format!("{bits}u"),
            _ if bits as i64 == i64::MIN => format!("{} - 1", i64::MIN + 1),
            _ => (bits as i64).to_string(),
        };
        if text.starts_with('-') { format!("({text})") } else { text }
    }

    /// One lane of a step's value; a scalar stands for every lane.
    pub fn lane_of(&mut self, step: u32, lane: u16) -> String {
        match (self.dtype_of(step), self.mention(step)) {
            (dtype, text) if !dtype.is_vector() => text.to_string(),
            (dtype, text) if dtype.is_bool() => format!("({} != 0)", self.dialect.lane(&text, lane)),
            (_, text) => self.dialect.lane(&text, lane),
        }
    }

    /// A value of these lanes.
    pub fn assemble(&mut self, dtype: DType, mut lanes: Vec<String>) -> String {
        let held = self.held_as(dtype);
        if !dtype.is_vector() {
            return lanes.swap_remove(0);
        }
        if dtype.is_bool() {
            lanes.iter_mut().for_each(|lane| *lane = format!("-({lane})"));
        }
        lanes.resize(held.lanes().into(), "0".into());
        self.dialect.vector(&mut self.prelude, held, &lanes)
    }

    pub fn splat(&mut self, dtype: DType, step: u32) -> String {
        let (held, sign, scalar) = (self.held_as(dtype), if dtype.is_bool() { "-" } else { "" }, self.mention(step));
        self.dialect.splat(&mut self.prelude, held, &format!("{sign}{scalar}"))
    }

    pub fn iota(&mut self, dtype: DType) -> String {
        let number = |lane: u16| (scalar::wrap(dtype.scalar(), lane.into()) as i64).to_string();
        self.assemble(dtype, (0..dtype.lanes()).map(number).collect())
    }

    /// These lanes of the steps' values, counted through all of them.
    pub fn pick(&mut self, dtype: DType, parts: &[u32], lanes: &[u16]) -> String {
        let ends = [parts[0], parts[parts.len() - 1]];
        let [first, last] = ends.map(|part| self.dtype_of(part));
        if dtype.is_vector() && first.is_vector() && parts.len() <= 2 && first == last {
            let (size, from, [low, high]) = (first.lanes(), self.held_as(first), ends.map(|part| self.mention(part)));
            let mut lanes: Vec<u16> = lanes.iter().map(|&lane| lane / size * from.lanes() + lane % size).collect();
            lanes.resize(self.held_as(dtype).lanes().into(), 0);
            return self.dialect.shuffle(&mut self.prelude, from, [&low, &high], &lanes);
        }
        let all: Vec<(u32, u16)> =
            parts.iter().flat_map(|&part| (0..self.dtype_of(part).lanes()).map(move |lane| (part, lane))).collect();
        let lanes =
            lanes.iter().map(|&lane| all[usize::from(lane)]).map(|(part, lane)| self.lane_of(part, lane)).collect();
        self.assemble(dtype, lanes)
    }
}
