//! What a device has, as far as kernels and their launches can tell.

use crate::error::{Result, ensure};

/// The groups that every device takes along each axis of a launch. A kernel that has more loops over them.
pub(super) const MOST_GROUPS: u64 = 65535;

/// What is used where a device has it. docs/vulkan.md says what each is, and what is done without it.
pub(super) const FEATURES: &str =
    "doubles bytes halves atomics warps matrices fma exp2 subnormals tiny nearest specials";

#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub items: u64,
    pub shared_bytes: u64,
    pub multiprocessors: u64,
    pub largest_buffer: u64,
    /// The most operations in one submission.
    pub slice: u64,
    pub is_cpu: bool,
    pub counts_passes: bool,
    pub features: Vec<&'static str>,
}

impl Limits {
    /// What desktop GPUs all have.
    pub fn generic() -> Self {
        let features = vec!["doubles", "bytes", "fma", "nearest", "specials"];
        let (items, shared_bytes, multiprocessors, largest_buffer) = (256, 32 << 10, 32, 1 << 30);
        Self { items, shared_bytes, multiprocessors, largest_buffer, slice: u64::MAX, features, ..Self::default() }
    }

    /// These, but no more than a device has.
    pub fn within(mut self, device: &Self) -> Self {
        self.features.retain(|&feature| device.has(feature));
        let (items, shared_bytes) = (self.items.min(device.items), self.shared_bytes.min(device.shared_bytes));
        let Self { multiprocessors, largest_buffer, features, .. } = self;
        Self { items, shared_bytes, multiprocessors, largest_buffer, features, ..*device }
    }

    pub fn has(&self, feature: &str) -> bool {
        debug_assert!(FEATURES.split(' ').any(|known| known == feature));
        self.features.contains(&feature)
    }

    /// Where its results may fall short, to follow its name.
    pub fn caveats(&self) -> String {
        let all = [
            ("tiny", if self.has("subnormals") { "; multiply-adds may flush subnormals" } else { "" }),
            ("subnormals", "; may flush subnormals"),
            ("nearest", "; may round toward zero"),
            ("specials", "; may lose infinities, NaN and the sign of zero"),
            ("doubles", "; no f64, sin or pow, and quotients past 2^±60 may be 2.5 ulp off"),
        ];
        let floats = all.into_iter().filter(|&(feature, _)| !self.has(feature)).map(|(_, caveat)| caveat);
        floats.chain(self.counts_passes.then_some("; ends an item's loops after 65535 passes")).collect()
    }

    /// What kernels that are lowered for it take for granted.
    pub fn requirements(&self) -> String {
        format!("items={},shared={},{}", self.items, self.shared_bytes, self.features.join(","))
    }

    pub fn check_requirements(&self, requirements: &str) -> Result<()> {
        let is_lacking = |word: &&str| match word.split_once('=').map(|(name, most)| (name, most.parse::<u64>())) {
            Some(("items", Ok(items))) => items > self.items,
            Some(("shared", Ok(bytes))) => bytes > self.shared_bytes,
            _ => !self.features.contains(word),
        };
        let lacking = requirements.split_terminator(',').filter(is_lacking).collect::<Vec<_>>().join(",");
        ensure!(lacking.is_empty(), Unsupported, "the kernels need {lacking}, but this has {}", self.requirements());
        Ok(())
    }
}
