//! The machines that only object files are made for.

use super::compiler::Machine;
use super::ir::Convention;
use crate::backends::cpu;
use crate::error::{Result, bail};
use crate::lower::{self, OpSet, Stage, Target};
use crate::uop::{Op, Scalar};

/// Those that every supported LLVM knows: it ends the process on a name that it does not.
const GPUS: [&str; 6] = ["gfx906", "gfx908", "gfx90a", "gfx1030", "gfx1100", "gfx1102"];
/// What a group can share, less room for the alignment of each local.
const GPU_LOCAL_BYTES: u64 = 63 << 10;

/// Each name with its variant of the CPU.
const ARMS: [(&str, &str); 3] = [("aarch64", "neon"), ("aarch64-dotprod", "dotprod"), ("aarch64-i8mm", "i8mm")];

#[derive(Clone, Copy)]
pub(super) enum Foreign {
    AArch64(&'static str),
    AmdGpu(&'static str),
}

impl Foreign {
    /// `None` for the host's variants.
    pub fn named(variant: Option<&str>) -> Result<Option<Self>> {
        if let Some(arm) = ARMS.into_iter().find(|arm| variant == Some(arm.0)) {
            return Ok(Some(Self::AArch64(arm.1)));
        }
        match (variant, GPUS.into_iter().find(|&gpu| variant == Some(gpu))) {
            (_, Some(gpu)) => Ok(Some(Self::AmdGpu(gpu))),
            (Some(name), _) => match cpu::variant(name) {
                Ok(_) => Ok(None),
                Err(error) => bail!(
                    Device,
                    "{error}, and for object files {}, {}",
                    ARMS.map(|arm| arm.0).join(", "),
                    GPUS.join(", ")
                ),
            },
            (None, _) => Ok(None),
        }
    }

    pub fn target(self) -> Result<Target> {
        let gpu = match self {
            Self::AArch64(variant) => return Ok(cpu::variant(variant)?.with_renderer(Convention::Tasks)),
            Self::AmdGpu(gpu) => gpu,
        };
        let ops = OpSet::basic().with(&[Op::Fma], &[Scalar::F32, Scalar::F64]).with_casts(Scalar::F16, Scalar::F32);
        Ok(Target::new(&format!("llvm:{gpu}"), Convention::AmdGpu)
            .with_work_groups(256)
            .with_vectors(16, 64)
            .with_local_bytes(GPU_LOCAL_BYTES)
            .with_narrow_indices()
            .with_ops(ops)
            .with_rules(Stage::Decompose, lower::library_rules()?))
    }

    pub fn machine(self) -> Machine {
        let (triple, processor, system, extensions) = match self {
            Self::AArch64(variant) => (
                "aarch64-unknown-linux-gnu",
                "generic",
                "aarch64 linux",
                cpu::extensions(variant).unwrap_or_default().1,
            ),
            Self::AmdGpu(gpu) => ("amdgcn-amd-amdhsa", gpu, gpu, &[][..]),
        };
        let requirements = [&[system], extensions].concat().join(" ");
        Machine { triple: Some(triple), processor: Some(processor), extensions, requirements }
    }
}
