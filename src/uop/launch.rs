//! What a driver must know of a rendered kernel beside its source.

use serde::{Deserialize, Serialize};

/// How a rendered kernel is launched. The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LaunchNeeds {
    /// The shared memory that the launch must allocate for each group.
    pub shared_bytes: u32,
    /// It waits by itself for the launches before it, so it may be started early.
    pub starts_early: bool,
    /// It can be launched with fewer groups than it has.
    pub loops_over_groups: bool,
    /// The arguments that it takes to be multiples of 16.
    pub aligned: Vec<usize>,
    /// The source to use where one of those is not. That takes no tensor maps.
    pub unaligned: String,
    /// What follows its other arguments. A kernel that has any runs one more warp, which starts the copies.
    pub tensor_maps: Vec<TensorMap>,
    /// With that warp it runs these too, which only hand their registers to the others.
    pub idle_warps: u32,
}

/// A buffer as matrices of lines, out of which a copy engine takes boxes of 128 bytes by some lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorMap {
    /// Its position among the kernel's arguments.
    pub param: usize,
    /// A line's length in chunks of 16 bytes, the number of lines, and the chunks at which a matrix may start.
    pub extents: [u64; 3],
    /// The bytes from one line to the next.
    pub pitch: u64,
    /// The lines of a box.
    pub lines: u64,
}

impl TensorMap {
    /// The one with these fields.
    pub fn new(param: usize, extents: [u64; 3], pitch: u64, lines: u64) -> Self {
        Self { param, extents, pitch, lines }
    }
}
