//! Device `hsa`: AQL packets in the queues of the HSA runtime.

mod agent;
pub(crate) mod api;
mod queue;
mod rules;
mod signals;

use std::sync::Arc;

pub(super) use rules::queue_model;

use super::driver::driver;
use crate::error::Result;
use crate::exec::Driver;
use agent::Agent;

const RING_PACKETS: u32 = 4096;

pub(super) fn count() -> usize {
    api::system().and_then(|api| agent::agents(&*api)).map_or(0, |[_, gpus]| gpus.len())
}

pub(super) fn open(card: usize) -> Result<Arc<dyn Driver>> {
    open_on(api::system()?, card, None)
}

/// A ring's size must be a power of two, and at least 64 packets.
pub(crate) fn open_on(api: Arc<dyn api::Hsa>, card: usize, ring_packets: Option<u32>) -> Result<Arc<dyn Driver>> {
    let (agent, mut queues) = (Arc::new(Agent::open(api, card, ring_packets.unwrap_or(RING_PACKETS))?), queue_model()?);
    // What is encoded with no card present goes through the host, so that it is right on any machine.
    queues.peer_group = agent.all_are_peers.then(|| "hsa".into());
    driver(agent.clone(), &agent.architecture, "the HSA runtime", queues)
}
