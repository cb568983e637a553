//! Device `dsp`: Hexagon with HVX, under QEMU or, as `dsp:fastrpc`, on the hardware.
#![allow(unsafe_code)]
// Elsewhere kernels can be lowered and built, but not run.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(target_os = "linux")]
mod arena;
mod dialect;
#[cfg(target_os = "linux")]
mod emulator;
#[cfg(target_os = "linux")]
mod fastrpc;
mod queue;
mod schedule;
mod target;
mod toolchain;

use std::sync::Arc;

use queue::{DspQueue, Machine};
use toolchain::Toolchain;

use crate::encode::QueueModel;
use crate::error::{Result, bail, ensure};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};
use crate::rewrite::PatternMatcher;

/// A call's shape has four bits for its files.
const FASTRPC_BUFFERS: usize = 15;

pub(super) struct Dsp;

fn is_hardware(variant: Option<&str>) -> Result<bool> {
    match variant {
        None => Ok(false),
        Some("fastrpc") => Ok(true),
        Some(other) => bail!(Device, "unknown variant {other:?}; there are `dsp` and `dsp:fastrpc`"),
    }
}

#[cfg(target_os = "linux")]
fn open_machine(is_hardware: bool) -> Result<Arc<dyn Machine>> {
    Ok(if is_hardware { Arc::new(fastrpc::FastRpc::open()?) } else { Arc::new(emulator::Emulator::open()?) })
}

#[cfg(not(target_os = "linux"))]
fn open_machine(_: bool) -> Result<Arc<dyn Machine>> {
    bail!(Device, "both QEMU's user mode and FastRPC need Linux")
}

// SAFETY: the rules write what `run_batch` reads, and the lowering keeps kernels inside their buffers. Masked loads
// also read margins, which all of the device's memory has.
unsafe impl Backend for Dsp {
    fn name(&self) -> &str {
        "dsp"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let mut queues = QueueModel::new(PatternMatcher::parse("dsp/queue.rules", include_str!("rules/queue.rules"))?);
        (queues.blocking, queues.alignment) = (true, target::VECTOR_BYTES);
        let is_hardware = is_hardware(variant)?;
        let target = target::target()?.with_most_arguments(if is_hardware { FASTRPC_BUFFERS as u64 } else { u64::MAX });
        Ok(Description::new(Toolchain::requirement(is_hardware), Some(target), queues))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let (description, is_hardware) = (self.describe(variant)?, is_hardware(variant)?);
        let (machine, toolchain) = (open_machine(is_hardware)?, Arc::new(Toolchain::new(is_hardware)));
        Ok(Arc::new(DspDriver { description, machine, toolchain }))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        Ok(Some(Arc::new(Toolchain::new(is_hardware(variant)?))))
    }

    fn variants(&self) -> Vec<String> {
        vec!["fastrpc".into()]
    }
}

struct DspDriver {
    description: Description,
    machine: Arc<dyn Machine>,
    toolchain: Arc<Toolchain>,
}

impl Driver for DspDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.machine.allocate(bytes)
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.toolchain.clone())
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        ensure!(requirements == self.toolchain.requirements(), Unsupported, "the kernels need {requirements}");
        Ok(())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.machine.load(name, binary)?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(DspQueue::new(self.machine.clone(), request)))
    }
}
