//! Descriptions of CPUs: the host's, and fixed ones that lower the same on every machine.

use super::render::HostC;
use crate::error::{Result, bail};
use crate::lower::render::CLike;
use crate::lower::{Stage, Target, zero_test_rules};
use crate::uop::{DType, Op, Scalar};

/// Locals live on the stack of whichever thread runs the kernel.
const LOCAL_BYTES: u64 = 512 << 10;

struct Variant {
    name: &'static str,
    vector_bytes: u64,
    registers: u64,
    cache_bytes: u64,
    has_fma: bool,
    has_f16c: bool,
}

const VARIANTS: [Variant; 4] = [
    Variant { name: "avx512", vector_bytes: 64, registers: 32, cache_bytes: 1 << 20, has_fma: true, has_f16c: true },
    Variant { name: "avx2", vector_bytes: 32, registers: 16, cache_bytes: 512 << 10, has_fma: true, has_f16c: true },
    Variant { name: "neon", vector_bytes: 16, registers: 32, cache_bytes: 1 << 20, has_fma: true, has_f16c: false },
    Variant {
        name: "generic",
        vector_bytes: 16,
        registers: 16,
        cache_bytes: 256 << 10,
        has_fma: false,
        has_f16c: false,
    },
];

impl Variant {
    fn target(&self) -> Target {
        let Self { has_fma, has_f16c, vector_bytes, .. } = *self;
        let lacks = move |op: Op, result: DType, operand: DType| {
            let scalars = [result.scalar(), operand.scalar()];
            let is_f16c = scalars.contains(&Scalar::F16)
                && scalars.contains(&Scalar::F32)
                && [8, vector_bytes / 4].contains(&result.lanes().into());
            match op {
                Op::Cast if has_f16c && is_f16c => false,
                _ if scalars.iter().any(|scalar| matches!(scalar, Scalar::F16 | Scalar::BF16)) => true,
                Op::Fma => !has_fma,
                _ => matches!(op, Op::Exp2 | Op::Log2 | Op::Sin | Op::FloorDiv | Op::FloorMod),
            }
        };
        Target::new(&format!("cpu:{}", self.name), CLike::new(HostC))
            .with_vectors(vector_bytes, self.registers)
            .with_threads()
            .with_local_bytes(LOCAL_BYTES)
            .with_cache_bytes(self.cache_bytes)
            .with_lacks(lacks)
    }
}

/// The CPU that this process runs on.
pub fn target() -> Target {
    #[cfg(target_arch = "x86_64")]
    let position = {
        use std::arch::is_x86_feature_detected as has;
        let has_avx2 = has!("avx2") && has!("fma") && has!("f16c");
        if has_avx2 && has!("avx512dq") && has!("avx512bw") && has!("avx512vl") {
            0
        } else if has_avx2 {
            1
        } else {
            3
        }
    };
    #[cfg(not(target_arch = "x86_64"))]
    let position = if cfg!(target_arch = "aarch64") { 2 } else { 3 };
    VARIANTS[position].target().with_rules(Stage::Decompose, zero_test_rules())
}

/// One of `avx512`, `avx2`, `neon` and `generic`, whatever the host is.
pub fn variant(name: &str) -> Result<Target> {
    Ok(processor(name)?.with_rules(Stage::Decompose, zero_test_rules()))
}

/// A variant without the rules that a compiler needs.
pub fn processor(name: &str) -> Result<Target> {
    let Some(variant) = VARIANTS.iter().find(|variant| variant.name == name) else {
        bail!(Device, "unknown CPU {name:?}; there are {}", VARIANTS.map(|variant| variant.name).join(", "))
    };
    Ok(variant.target())
}
