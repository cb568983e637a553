//! A kernel in the GPU's memory, and the values that its descriptors take from it.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::cubin::{Cubin, Entry, KEPT_LOCAL_BYTES, SHARED_SUFFIX, UNALIGNED_SUFFIX};
use super::gpu::Family;
use super::memory::Memories;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{Kernel, Memory};

/// The instruction cache fetches past the end of a kernel.
const FETCHED_AHEAD: usize = 4 << 10;
/// The system keeps this much of each group's shared memory.
const KEPT_SHARED_BYTES: u64 = 1 << 10;
const MOST_LOCAL_BYTES: u64 = 512 << 10;
const REGISTER_FILE: u64 = 64 << 10;

/// How a descriptor names a size of shared memory, given in KiB.
pub(super) fn shared_config(kibibytes: u64) -> u64 {
    kibibytes / 4 + 1
}

/// One entry point of a cubin. Its places count from the start of the kernel's memory.
pub(super) struct Version {
    base: u64,
    code: u64,
    /// The place and the size of each constant buffer.
    banks: [[u64; 2]; 2],
    arguments: u64,
    registers: u64,
    barriers: u64,
    local_bytes: u64,
    shared_bytes: u64,
    /// The least that holds one group, and the least that holds as many as the registers allow.
    shared_configs: [u64; 2],
}

impl Version {
    fn place(entry: &Entry, dynamic_shared_bytes: u64, family: Family, image: &mut Vec<u8>) -> Result<Self> {
        let mut append = |bytes: &[u8]| {
            let start = image.len();
            image.extend(bytes);
            image.resize(image.len().next_multiple_of(256), 0);
            [start as u64, bytes.len() as u64]
        };
        let local_bytes = (entry.stack_bytes + KEPT_LOCAL_BYTES).next_multiple_of(32);
        ensure!(local_bytes <= MOST_LOCAL_BYTES, Unsupported, "its stack takes {} bytes", entry.stack_bytes);
        let shared_bytes = (entry.shared_bytes + dynamic_shared_bytes + KEPT_SHARED_BYTES).next_multiple_of(128);
        let holding = |bytes: u64| family.shared_sizes.iter().copied().find(|size| size << 10 >= bytes);
        let least = holding(shared_bytes).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("the GPU has no {shared_bytes} bytes of shared memory"))
        })?;
        let warps = entry.items.map_or(1, |items| items.div_ceil(32).max(1));
        let groups = family.warps.min(REGISTER_FILE / (32 * entry.registers.max(1).next_multiple_of(8))) / warps;
        let best = holding(shared_bytes * groups.clamp(1, 16)).or(family.shared_sizes.last().copied());
        Ok(Self {
            base: 0,
            code: append(entry.code)[0],
            banks: entry.banks.map(append),
            arguments: entry.arguments,
            registers: entry.registers,
            barriers: entry.barriers,
            local_bytes,
            shared_bytes,
            shared_configs: [least, best.unwrap_or(least)].map(shared_config),
        })
    }

    /// The address of the function that the queue rules ask for one of its values by this name.
    pub fn getter(name: &str) -> Option<u64> {
        macro_rules! getters {
            ($version:ident: $($name:literal => $value:expr,)*) => {
                match name {
                    $($name => {
                        extern "C" fn get($version: &Version, value: &mut u64) -> i32 {
                            *value = $value;
                            0
                        }
                        Some(get as *const () as u64)
                    })*
                    _ => None,
                }
            };
        }
        getters! { version:
            "code_address" => version.base + version.code,
            "registers" => version.registers,
            "barriers" => version.barriers,
            "local_bytes" => version.local_bytes,
            "shared_bytes" => version.shared_bytes,
            "least_shared_config" => version.shared_configs[0],
            "best_shared_config" => version.shared_configs[1],
            "bank2_address" => version.base + version.banks[0][0],
            "bank2_rows" => version.banks[0][1].div_ceil(16),
            "bank3_address" => version.base + version.banks[1][0],
            "bank3_rows" => version.banks[1][1].div_ceil(16),
        }
    }
}

pub(super) struct Loaded {
    name: String,
    /// The second, if there is one, is for buffers that do not start at multiples of 16.
    versions: Vec<Version>,
    _memory: Box<dyn Memory>,
}

impl Loaded {
    pub fn new(memories: &Arc<Memories>, name: &str, binary: &[u8]) -> Result<Self> {
        let (cubin, mut image, mut versions) = (Cubin::parse(binary)?, Vec::new(), Vec::new());
        let shared_bytes = cubin.constant(&format!("{name}{SHARED_SUFFIX}")).unwrap_or(0);
        let main = cubin.entry(name)?.ok_or_else(|| Error::new(ErrorKind::Compile, "the cubin has no such entry"))?;
        for entry in [main].into_iter().chain(cubin.entry(&format!("{name}{UNALIGNED_SUFFIX}"))?) {
            versions.push(Version::place(&entry, shared_bytes, memories.family, &mut image)?);
        }
        memories.reserve_local(versions.iter().map(|version| version.local_bytes).max().unwrap_or(0))?;
        let memory = memories.allocate_with(&image, FETCHED_AHEAD)?;
        versions.iter_mut().for_each(|version| version.base = memory.handle());
        Ok(Self { name: name.into(), versions, _memory: memory })
    }

    pub fn version(&self, arguments: u64, is_unaligned: bool) -> Result<&Version> {
        let version = self.versions.get(usize::from(is_unaligned)).unwrap_or(&self.versions[0]);
        let (name, wanted) = (&self.name, version.arguments);
        ensure!(wanted == arguments, Invalid, "kernel {name:?} takes {wanted} arguments, and its call has {arguments}");
        Ok(version)
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}
