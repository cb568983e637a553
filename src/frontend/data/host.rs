//! A tensor in the host's memory.

use std::fmt;

use super::element_count;
use crate::error::{Result, ensure};
use crate::uop::{Scalar, scalar};

/// A tensor in the host's memory, with little-endian elements in row-major order. It displays as a summary.
#[derive(Clone, PartialEq, Eq)]
pub struct HostTensor {
    dtype: Scalar,
    shape: Vec<u64>,
    bytes: Vec<u8>,
}

impl HostTensor {
    /// A tensor of these bytes, which must fill the shape.
    pub fn new(dtype: Scalar, shape: &[u64], bytes: Vec<u8>) -> Result<Self> {
        ensure!(dtype != Scalar::Void, Binding, "a tensor cannot be void");
        let wanted = element_count(shape).saturating_mul(dtype.bytes() as u64);
        ensure!(wanted == bytes.len() as u64, Binding, "{dtype}{shape:?} takes {wanted} bytes, not {}", bytes.len());
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// A tensor of these elements, as [`crate::uop::scalar`] encodes them.
    pub fn from_lanes(dtype: Scalar, shape: &[u64], lanes: impl IntoIterator<Item = u64>) -> Result<Self> {
        let (lanes, width) = (lanes.into_iter(), dtype.bytes().min(8));
        let mut bytes = Vec::with_capacity(lanes.size_hint().0.saturating_mul(width).min(1 << 30) + 8);
        // A copy of a constant size is one store.
        lanes.for_each(|lane| {
            bytes.extend_from_slice(&lane.to_le_bytes());
            bytes.truncate(bytes.len() - 8 + width);
        });
        Self::new(dtype, shape, bytes)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Scalar {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Its elements.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its elements, as [`crate::uop::scalar`] encodes them.
    pub fn lanes(&self) -> impl ExactSizeIterator<Item = u64> {
        self.bytes.chunks_exact(self.dtype.bytes()).map(|element| self.lane_of(element))
    }

    /// One of those.
    pub fn lane(&self, position: u64) -> Option<u64> {
        self.bytes.chunks_exact(self.dtype.bytes()).nth(position.try_into().ok()?).map(|element| self.lane_of(element))
    }

    fn lane_of(&self, element: &[u8]) -> u64 {
        scalar::wrap(self.dtype, element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    /// Its elements, without a copy.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// One of its lanes as text, in the fewest digits that tell it apart.
    pub(crate) fn show(&self, lane: u64) -> String {
        match self.dtype {
            Scalar::Bool => (lane != 0).to_string(),
            Scalar::F64 => format!("{:?}", f64::from_bits(lane)),
            float if float.is_float() => format!("{:?}", scalar::to_float(float, lane) as f32),
            integer => scalar::to_int(integer, lane).to_string(),
        }
    }
}

impl fmt::Display for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let (dtype, count) = (self.dtype, self.lanes().len());
        let shown = if count > SHOWN { SHOWN / 2 } else { count };
        let first: Vec<String> = self.lanes().take(shown).map(|lane| self.show(lane)).collect();
        write!(f, "{dtype}{:?} = [{}", self.shape, first.join(", "))?;
        if count == shown {
            return f.write_str("]");
        }
        f.write_str(", ...]")?;
        let value = |lane: u64| scalar::to_float(dtype, lane);
        let order = |&a: &u64, &b: &u64| match dtype.is_float() {
            true => value(a).total_cmp(&value(b)),
            false => scalar::to_int(dtype, a).cmp(&scalar::to_int(dtype, b)),
        };
        let numbers = || self.lanes().filter(|&lane| !value(lane).is_nan());
        let nans = count - numbers().count();
        if let (Some(min), Some(max)) = (numbers().min_by(order), numbers().max_by(order)) {
            let mean = numbers().map(value).sum::<f64>() / (count - nans) as f64;
            write!(f, "  min {}  max {}  mean {:?}", self.show(min), self.show(max), mean as f32)?;
        }
        if nans > 0 { write!(f, "  NaN {nans}") } else { Ok(()) }
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
