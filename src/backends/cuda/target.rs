//! What a device reports, and the target that follows from it.

use super::ptx::Ptx;
use crate::error::Result;
use crate::lower::{MatrixUnit, OpSet, Stage, Target, Warps, library_rules};
use crate::uop::{Engine, Op, Scalar, Space};

/// The first architecture with asynchronous copies.
pub(super) const OLDEST: u64 = 80;
/// What a work group can have on sm_86, sm_89 and sm_120. No card has less.
const LEAST_SHARED_BYTES: u64 = 99 << 10;
/// What a work group's items can keep in registers, beside what they compute with.
const REGISTER_BYTES: u64 = 160 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// 90 for sm_90.
    pub architecture: u64,
    pub multiprocessors: u64,
    pub shared_bytes: u64,
    /// Its kernels must also run on every later architecture.
    pub is_portable: bool,
}

impl Limits {
    /// Those of an A100 or an H100, and for other architectures what all their devices have.
    pub fn typical(architecture: u64) -> Self {
        let (multiprocessors, shared_bytes) = match architecture {
            80 => (108, 163 << 10),
            90 => (132, 227 << 10),
            _ => (64, LEAST_SHARED_BYTES),
        };
        Self { architecture, multiprocessors, shared_bytes, is_portable: false }
    }

    /// What every card from this architecture on has.
    pub fn portable(self) -> Self {
        Self { shared_bytes: self.shared_bytes.min(LEAST_SHARED_BYTES), is_portable: true, ..self }
    }

    /// Whether kernels may use sm_90a, which no other architecture runs.
    pub fn has_wgmma(self) -> bool {
        self.architecture == 90 && !self.is_portable
    }

    pub fn target(self) -> Result<Target> {
        let Self { architecture, multiprocessors, shared_bytes, is_portable } = self;
        // Tunings are kept under the name, and those for all of a card's shared memory do not fit a part of it.
        let onward = if is_portable { "+" } else { "" };
        // The hardware's logarithm and sine have too large an error.
        let ops = OpSet::basic().with(&[Op::Fma], &[Scalar::F32, Scalar::F64]).with(&[Op::Exp2], &[Scalar::F32]);
        let ops = ops.with_casts(Scalar::F16, Scalar::F32).with_casts(Scalar::BF16, Scalar::F32);
        let words = [Scalar::F32, Scalar::F64, Scalar::I32, Scalar::U32, Scalar::I64, Scalar::U64, Scalar::Index];
        let halves = &[Scalar::F16, Scalar::BF16][..1 + usize::from(architecture >= 90)];
        let ops = ops.with(&[Op::Atomic], &words).with(&[Op::Add, Op::Sub, Op::Mul], halves);
        let fp8 = [Scalar::F8E4M3, Scalar::F8E5M2];
        // The hardware's cast to `f8e5m2` gives no infinities.
        let ops = if architecture >= 90 { ops.with_storage(&fp8).with_casts(fp8[0], Scalar::F32) } else { ops };
        let mut unit = MatrixUnit::default();
        unit.factors.extend(fp8.into_iter().filter(|_| self.has_wgmma()));
        Ok(Target::new(&format!("cuda:sm_{architecture}{onward},{multiprocessors}"), Ptx(self))
            .with_work_groups(1024)
            .with_warps(Warps::new(multiprocessors, shared_bytes).with_matrix_unit(unit))
            .with_spaces(&[Space::Shared, Space::Registers])
            .with_engines(if self.has_wgmma() { &[Engine::Copy, Engine::Box, Engine::Matrix] } else { &[Engine::Copy] })
            .with_vectors(16, 64)
            // Arguments take at most 4 KiB, with the tensor maps that follow them.
            .with_most_arguments(448)
            .with_local_bytes(shared_bytes + REGISTER_BYTES.min(shared_bytes * 2 / 3))
            .with_narrow_indices()
            .with_ops(ops)
            .with_rules(Stage::Decompose, library_rules()?))
    }
}
