//! What an embedder supplies.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::Channel;
use super::classes::{ADA_COMPUTE_A, AMPERE_COMPUTE_A, AMPERE_COMPUTE_B, AMPERE_DMA_COPY_A, AMPERE_DMA_COPY_B};
use crate::encode::QueueKind;
use crate::error::{Result, bail};
use crate::exec::Memory;

/// A GPU whose address space and channels the embedder has set up.
///
/// # Safety
///
/// The handle of each [`Memory`] must be its address for both channels, and the properties must be the GPU's own.
pub unsafe trait Gpu: Send + Sync {
    /// What it is.
    fn properties(&self) -> Properties;

    /// The channel that has the compute class on subchannel 1, or the copy class on subchannel 4. One can serve both.
    fn channel(&self, kind: QueueKind) -> &Channel;

    /// Memory at a multiple of 256. Where the host cannot reach it, it is read and written through the copy channel.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Memory at a multiple of 256 and below 2^40, which the host reaches too, with no cache between the two.
    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Maps the host's own memory, for a program that copies to or from another device.
    ///
    /// # Safety
    ///
    /// The bytes must be valid whenever a command uses them. They may be freed before the result is dropped.
    unsafe fn map(&self, _start: NonNull<u8>, _bytes: usize, _writable: bool) -> Result<Box<dyn Memory>> {
        bail!(Unsupported, "the GPU cannot map the host's memory")
    }

    /// Fails if a channel has faulted. Every wait asks now and then.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// What a [`Gpu`] is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// 80, 86 or 89, for sm_80, sm_86 or sm_89.
    pub architecture: u64,
    /// How many multiprocessors it has.
    pub multiprocessors: u64,
    /// How many pairs of them (TPCs) the chip has room for, with those that are switched off. Each gets local memory.
    pub pairs: u64,
    /// Where shared memory appears among a kernel's addresses: 4 GiB in which nothing is mapped.
    pub shared_window: u64,
    /// The same for local memory.
    pub local_window: u64,
}

impl Properties {
    /// A chip with none of its multiprocessors switched off, and the windows at the end of the 47-bit addresses.
    pub fn new(architecture: u64, multiprocessors: u64) -> Self {
        let (shared_window, local_window) = (0x7ffe_0000_0000, 0x7ffd_0000_0000);
        Self { architecture, multiprocessors, pairs: multiprocessors.div_ceil(2), shared_window, local_window }
    }
}

/// What follows from an architecture.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub compute_class: u32,
    pub copy_class: u32,
    /// The most warps that a multiprocessor holds.
    pub warps: u64,
    /// The KiB of a multiprocessor's cache that can be set aside as shared memory.
    pub shared_sizes: &'static [u64],
}

impl Family {
    pub fn of(architecture: u64) -> Result<Self> {
        const SIZES: &[u64] = &[8, 16, 32, 64, 100, 132, 164];
        let (compute_class, copy_class, warps, shared_sizes) = match architecture {
            80 => (AMPERE_COMPUTE_A, AMPERE_DMA_COPY_A, 64, SIZES),
            86 => (AMPERE_COMPUTE_B, AMPERE_DMA_COPY_B, 48, &SIZES[..5]),
            89 => (ADA_COMPUTE_A, AMPERE_DMA_COPY_B, 48, &SIZES[..5]),
            _ => bail!(Unsupported, "nv encodes for sm_80, sm_86 and sm_89, and not for sm_{architecture}"),
        };
        Ok(Self { compute_class, copy_class, warps, shared_sizes })
    }
}
