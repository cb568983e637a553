//! Device `hsa`: AQL packets in the queues of the HSA runtime.

mod agent;
pub(crate) mod api;
mod queue;
mod rules;
mod signals;

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

pub(super) use rules::queue_model;

use super::code_object::CodeObject;
use super::driver::{Card, driver};
use super::services::Loaded;
use crate::error::{Result, ensure};
use crate::exec::kit::{CopyEngine, StagedCopier, StatusCodes};
use crate::exec::{Driver, Queue, QueueRequest};
use agent::{Agent, AsyncCopies, call};
use api::*;
use queue::HsaQueue;

const RING_PACKETS: u32 = 4096;

pub(super) fn count() -> usize {
    system().and_then(|api| agent::agents(&*api)).map_or(0, |[_, gpus]| gpus.len())
}

pub(super) fn open(card: usize) -> Result<Arc<dyn Driver>> {
    open_on(system()?, card, None)
}

/// A ring's size must be a power of two, and at least 64 packets.
pub(crate) fn open_on(api: Arc<dyn Hsa>, card: usize, ring_packets: Option<u32>) -> Result<Arc<dyn Driver>> {
    let (agent, mut queues) = (Arc::new(Agent::open(api, card, ring_packets.unwrap_or(RING_PACKETS))?), queue_model()?);
    // What is encoded with no card present goes through the host, so that it is right on any machine.
    queues.peer_group = agent.all_are_peers.then(|| "hsa".into());
    driver(agent.clone(), &agent.architecture, "the HSA runtime", queues)
}

impl Card for Agent {
    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>> {
        Ok(Box::new(AsyncCopies::new(self)?))
    }

    fn load(self: &Arc<Self>, code: CodeObject, _: &Arc<StagedCopier>) -> Result<Loaded> {
        let (api, file) = (&*self.api, code.file.to_vec());
        let name = CString::new(format!("{}.kd", code.signature.name)).unwrap_or_default();
        // SAFETY: the file outlasts its reader, and the reader the executable.
        unsafe {
            let reader = call!(api, hsa_code_object_reader_create_from_memory(file.as_ptr(), file.len(); _))?;
            let reader = self.own(reader, Hsa::hsa_code_object_reader_destroy);
            let rounding = HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT;
            let handle = call!(api, hsa_executable_create_alt(HSA_PROFILE_FULL, rounding, null(); _))?;
            let executable = self.own(handle, Hsa::hsa_executable_destroy);
            call!(api, hsa_executable_load_agent_code_object(handle, self.gpu, reader.handle, null(), null_mut()))?;
            call!(api, hsa_executable_freeze(handle, null()))?;
            let symbol = call!(api, hsa_executable_get_symbol_by_name(handle, name.as_ptr(), &self.gpu; _))?;
            let info = |attribute| call!(api, hsa_executable_symbol_get_info[symbol, attribute]);
            let (loaded, stated) =
                (info(HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE)?, code.signature.argument_bytes);
            let agrees = loaded.next_multiple_of(16) == stated.next_multiple_of(16);
            ensure!(agrees, Compile, "the runtime finds {loaded} bytes of arguments, and the metadata {stated}");
            Ok(Loaded::new(code, info(HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?, (executable, reader, file)))
        }
    }

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HsaQueue::new(self, request)?))
    }
}
