//! What a kernel that was built for this processor needs of another.

use std::env::consts::{ARCH, OS};

use crate::error::{Result, bail, ensure};

#[allow(unused_macros)]
macro_rules! detected {
    ($detect:ident: $($feature:tt)*) => {
        [$(std::arch::$detect!($feature).then_some($feature)),*].into_iter().flatten()
    };
}

/// What an image for `cpu:VARIANT` may use beyond its architecture's baseline.
pub fn of_variant(variant: &str) -> Result<&'static [&'static str]> {
    match super::target::extensions(variant) {
        Some((None | Some(ARCH), extensions)) => Ok(extensions),
        _ => bail!(Unsupported, "a compiler for {ARCH} cannot build an image for cpu:{variant}"),
    }
}

/// The architecture, the system, and these extensions or else all of the host's.
pub fn requirements(extensions: Option<&[&str]>) -> String {
    extensions.map_or_else(of_host, |extensions| [&[ARCH, OS], extensions].concat()).join(" ")
}

/// The architecture, the system, and the extensions that a C compiler uses unasked.
fn of_host<'a>() -> Vec<&'a str> {
    #[allow(unused_mut)]
    let mut features = vec![ARCH, OS];
    #[cfg(target_arch = "x86_64")]
    features.extend(detected!(is_x86_feature_detected:
        "sse3" "ssse3" "sse4.1" "sse4.2" "sse4a" "popcnt" "lzcnt" "bmi1" "bmi2" "tbm" "movbe" "adx" "f16c" "fma" "avx"
        "avx2" "gfni" "avxvnni" "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512ifma" "avx512vbmi"
        "avx512vbmi2" "avx512vnni" "avx512bitalg" "avx512vpopcntdq" "avx512bf16" "avx512fp16"));
    #[cfg(target_arch = "aarch64")]
    features.extend(detected!(is_aarch64_feature_detected:
        "neon" "fp16" "fhm" "bf16" "dotprod" "i8mm" "rdm" "fcma" "frintts" "sha3" "lse" "sve" "sve2"));
    features
}

/// Those of the features that the host does not have.
pub fn lacking<'a>(features: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let present = of_host();
    features.filter(|feature| !present.contains(feature)).collect()
}

pub(super) fn check(requirements: &str) -> Result<()> {
    let missing = lacking(requirements.split_whitespace());
    ensure!(
        missing.is_empty(),
        Unsupported,
        "the kernels were built for another processor: this one lacks {}",
        missing.join(", ")
    );
    Ok(())
}
