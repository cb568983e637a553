//! Whether two tensors agree.

use super::HostTensor;
use crate::uop::{Program, Scalar, scalar};

/// How far floats may differ. Integers are always exact, NaN matches only NaN, and an infinity only itself.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Tolerance {
    /// Each element has `|got - want| <= atol + rtol * |want|`. Where both are 0, the sign of a zero counts.
    Each {
        /// Relative to the wanted value.
        rtol: f64,
        /// Absolute.
        atol: f64,
    },
    /// `norm(got - want) / norm(want)` is at most this.
    Norm(f64),
}

impl Tolerance {
    /// What two devices, or two stages, may differ by on this program. It follows the narrowest float involved.
    pub fn for_program(program: &Program) -> Self {
        let graph = program.graph();
        let limit = |id| Self::limit_for(graph.dtype(id).scalar());
        Self::Norm(graph.postorder(program.root()).into_iter().map(limit).fold(0.0, f64::max))
    }

    pub(super) fn limit_for(dtype: Scalar) -> f64 {
        match dtype {
            Scalar::BF16 | Scalar::F8E4M3 | Scalar::F8E5M2 => 2e-2,
            Scalar::F16 => 3e-3,
            _ => 1e-4,
        }
    }

    /// How the start of `got` differs from `want`; `None` if they agree.
    pub fn difference(self, got: &HostTensor, want: &HostTensor) -> Option<String> {
        let (dtype, count) = (got.dtype(), want.lanes().len());
        if !stores_alike(dtype, want.dtype()) || got.lanes().len() < count {
            return Some(format!("it is {dtype}{:?}, but {}{:?} is expected", got.shape(), want.dtype(), want.shape()));
        }
        let pairs = || got.lanes().zip(want.lanes());
        let mut wrong = pairs().enumerate().filter(|&(_, (got, want))| !self.admits(dtype, got, want));
        let show = |(at, (a, b))| format!("at {at}: got {}, expected {}", got.show(a), want.show(b));
        if let Some(first) = wrong.next() {
            return Some(format!("{} of {count} elements differ, the first {}", wrong.count() + 1, show(first)));
        }
        let (Self::Norm(limit), true) = (self, dtype.is_float()) else { return None };
        let values = || pairs().map(|(got, want)| (scalar::to_float(dtype, got), scalar::to_float(dtype, want)));
        let finite = || values().enumerate().filter(|(_, (_, want))| want.is_finite());
        // Squares of very large or very small doubles need scaling.
        let scale = finite().fold(f64::MIN_POSITIVE, |scale, (_, (got, want))| scale.max(got.abs()).max(want.abs()));
        let gap = |&(_, (got, want)): &(usize, (f64, f64))| (got / scale - want / scale).abs();
        let error = finite().map(|pair| gap(&pair).powi(2)).sum::<f64>().sqrt();
        let norm = finite().map(|(_, (_, want))| (want / scale).powi(2)).sum::<f64>().sqrt();
        if error <= limit * norm {
            return None;
        }
        let (worst, _) = finite().max_by(|a, b| gap(a).total_cmp(&gap(b)))?;
        let worst = show(pairs().enumerate().nth(worst)?);
        Some(format!("the relative error is {:.2e}, above {limit:e}; it is worst {worst}", error / norm))
    }

    fn admits(self, dtype: Scalar, got_lane: u64, want_lane: u64) -> bool {
        if got_lane == want_lane || !dtype.is_float() {
            return got_lane == want_lane;
        }
        let (got, want) = (scalar::to_float(dtype, got_lane), scalar::to_float(dtype, want_lane));
        match self {
            _ if !got.is_finite() || !want.is_finite() => got.is_nan() && want.is_nan(),
            Self::Each { rtol, atol } => (rtol, atol) != (0.0, 0.0) && (got - want).abs() <= atol + rtol * want.abs(),
            Self::Norm(_) => true,
        }
    }
}

/// Whether a tensor has elements, and all are NaN or infinite, so that a wrong result would be likely to match it.
pub(super) fn has_no_number(tensor: &HostTensor) -> bool {
    tensor.lanes().len() > 0 && tensor.lanes().all(|lane| !scalar::to_float(tensor.dtype(), lane).is_finite())
}

/// Whether two dtypes are the same in memory. Files hold `index` as `i64`.
pub(crate) fn stores_alike(a: Scalar, b: Scalar) -> bool {
    a == b || matches!((a, b), (Scalar::Index, Scalar::I64) | (Scalar::I64, Scalar::Index))
}
