//! Descriptions of CPUs: the host's, and fixed ones that lower the same on every machine.

use std::sync::{Arc, LazyLock};

use super::features;
use super::render::HostC;
use crate::error::{Result, bail};
use crate::lower::render::CLike;
use crate::lower::{DotProduct, OpSet, Stage, Target, library_rules, zero_test_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{Op, OpDecl, Scalar};

/// Locals live on the stack of whichever thread runs the kernel.
const LOCAL_BYTES: u64 = 512 << 10;

struct Variant {
    name: &'static str,
    /// `None` for any.
    architecture: Option<&'static str>,
    /// What it has beyond that one's baseline.
    extensions: &'static [&'static str],
    vector_bytes: u64,
    registers: u64,
    cache_bytes: u64,
    /// A vector times 256 MiB of packed weights took a fifth less time with four on Zen 3, and more on a Xeon.
    panel_streams: u64,
    has_fma: bool,
    has_f16c: bool,
    /// Of the ops in `neon.rules`.
    dot_products: &'static [&'static str],
}

const GENERIC: Variant = Variant {
    name: "generic",
    architecture: None,
    extensions: &[],
    vector_bytes: 16,
    registers: 16,
    cache_bytes: 256 << 10,
    panel_streams: 1,
    has_fma: false,
    has_f16c: false,
    dot_products: &[],
};
const AVX2: Variant = Variant {
    name: "avx2",
    architecture: Some("x86_64"),
    extensions: &["avx2", "fma", "f16c"],
    vector_bytes: 32,
    cache_bytes: 512 << 10,
    panel_streams: 4,
    has_fma: true,
    has_f16c: true,
    ..GENERIC
};
const NEON: Variant = Variant {
    name: "neon",
    architecture: Some("aarch64"),
    registers: 32,
    cache_bytes: 1 << 20,
    has_fma: true,
    ..GENERIC
};

/// Each comes before those that it extends.
const VARIANTS: [Variant; 6] = [
    Variant {
        name: "avx512",
        panel_streams: 1,
        extensions: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"],
        vector_bytes: 64,
        registers: 32,
        cache_bytes: 1 << 20,
        ..AVX2
    },
    AVX2,
    Variant { name: "i8mm", extensions: &["dotprod", "i8mm"], dot_products: &["sdot", "udot", "usdot"], ..NEON },
    Variant { name: "dotprod", extensions: &["dotprod"], dot_products: &["sdot", "udot"], ..NEON },
    NEON,
    GENERIC,
];

/// The architecture of a variant, and its extensions.
pub(crate) fn extensions(name: &str) -> Option<(Option<&'static str>, &'static [&'static str])> {
    VARIANTS.iter().find(|variant| variant.name == name).map(|variant| (variant.architecture, variant.extensions))
}

/// Arm's dot products, spelled in C.
pub(crate) fn neon_ops() -> &'static [Arc<OpDecl>] {
    static RULES: LazyLock<PatternMatcher> = LazyLock::new(|| {
        PatternMatcher::parse("cpu/neon.rules", include_str!("neon.rules")).expect("the built-in rules parse")
    });
    RULES.declared_ops()
}

impl Variant {
    fn target(&self) -> Target {
        let (floats, vector_bytes) = ([Scalar::F32, Scalar::F64], self.vector_bytes);
        // The C library has these, lane by lane. A formula on vectors is faster for `f32`.
        let mut ops = OpSet::basic().with(&[Op::Exp2, Op::Log2], &[Scalar::F64]).with(&[Op::Pow], &floats);
        ops = if self.has_fma { ops.with(&[Op::Fma], &floats) } else { ops.with_emulated(&[Op::Fma], &floats) };
        if self.has_f16c {
            ops = ops.with_casts(Scalar::F16, Scalar::F32).with_half_cast_lanes(&[8, vector_bytes as u16 / 4]);
        }
        let named = |name: &&str| neon_ops().iter().find(|op| op.name == *name);
        let dots = self.dot_products.iter().filter_map(named).filter_map(|op| DotProduct::new(op.clone()).ok());
        let target = Target::new(&format!("cpu:{}", self.name), CLike::new(HostC))
            .with_language("cc")
            .with_vectors(vector_bytes, self.registers)
            .with_threads()
            .with_partitioned_loops()
            .with_local_bytes(LOCAL_BYTES)
            .with_cache_bytes(self.cache_bytes)
            .with_panel_streams(self.panel_streams)
            .with_ops(ops);
        dots.fold(target, Target::with_dot_product)
    }
}

/// With its own `sin` of `f64`, as some builds of glibc are 9 ulp off for huge arguments.
fn for_compilers(target: Target) -> Target {
    let sine = library_rules().expect("the built-in rules parse").filter(|rule| rule.name() == "sin_f64");
    target.with_rules(Stage::Decompose, sine + zero_test_rules())
}

/// The CPU that this process runs on.
pub fn target() -> Target {
    let is_present = |variant: &&Variant| {
        features::of_variant(variant.name).is_ok_and(|needed| features::lacking(needed.iter().copied()).is_empty())
    };
    for_compilers(VARIANTS.iter().find(is_present).unwrap_or(&GENERIC).target())
}

/// One of `avx512`, `avx2`, `i8mm`, `dotprod`, `neon` and `generic`, whatever the host is.
pub fn variant(name: &str) -> Result<Target> {
    processor(name).map(for_compilers)
}

/// A variant without the rules that a compiler needs.
pub fn processor(name: &str) -> Result<Target> {
    let Some(variant) = VARIANTS.iter().find(|variant| variant.name == name) else {
        bail!(Device, "unknown CPU {name:?}; there are {}", VARIANTS.map(|variant| variant.name).join(", "))
    };
    Ok(variant.target())
}
